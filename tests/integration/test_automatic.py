"""Automatic WLM, acceleration, priorities and service classes, through a real proxy."""

import psycopg
import pytest

from tests.harness import background, wait_until, wire

DEFAULT = "Default queue"
LANE = "short query queue"
ACCELERATED = 'short_query_queue = true\n[[queue]]\nname = "q"\nquery_concurrency = 1\n'
ONE_SLOT = '[[queue]]\nname = "q"\nquery_concurrency = 1\nmax_priority = "highest"\n'
ENDLESS = "SELECT count(*) FROM numbers a, numbers b, numbers c"
CLASSES = """
loosest_limits = true

[[queue]]
name = "high"
user_group = ["executives"]
max_concurrent_queries = 1
max_rows_returned = 10
max_columns_in_result_set = 3
max_elapsed_time = 60
low_latency = true

[[queue]]
name = "medium"
user_group = ["analysts"]
max_concurrent_queries = 1
max_rows_returned = 20
max_columns_in_result_set = 2

[[queue]]
name = "exports"
statement_text = "from exports"
max_temp_disk_usage = "1MB"

[[queue]]
name = "low"
max_concurrent_queries = 1
max_elapsed_time = 0.2
"""


@pytest.fixture
def numbers(db):
    db.execute("CREATE TABLE numbers AS SELECT generate_series(1, 10000) n")
    db.execute("CREATE INDEX ON numbers (n); ANALYZE numbers")


def finished(proxy, queue, outcome="completed"):
    return proxy.metric("pgwlm_queries_total", queue=queue, outcome=outcome)


def starts(db, text):
    """When each of the statements with this text in them started on the server."""
    return db.rows(
        "SELECT query_start FROM pg_stat_activity WHERE pid = ANY(%s) ORDER BY 1", [db.active(text)]
    )


def test_with_no_file_short_statements_pass_heavy_ones_of_the_same_login(db, proxy, numbers):
    p = proxy("", "--cores", "1")
    heavy = [p.connect() for _ in range(3)]
    runs = {each: background(each.execute, ENDLESS) for each in heavy}
    p.wait_for_metric("pgwlm_queue_waiting", 2, queue=DEFAULT)
    client = p.connect()
    for n in range(1, 6):
        assert client.execute("SELECT sum(n) FROM numbers WHERE n = %s", [n]).fetchone() == (n,)
    with client.transaction():
        assert client.execute("UPDATE numbers SET n = 0 WHERE n = 1").rowcount == 1
    (running,) = wait_until(lambda: db.active(ENDLESS))
    assert p.waiting(DEFAULT) == 2
    # The waiters first: the server drops a cancel that comes just as a statement does.
    for each in sorted(heavy, key=lambda each: each.info.backend_pid == running):
        each.cancel_safe()
        assert isinstance(runs[each].exception(), psycopg.errors.QueryCanceled)


def test_statements_that_run_little_of_a_heavy_plan_do_not_wait(db, proxy, numbers):
    p = proxy("", "--cores", "1")
    heavy, client = p.connect(), p.wire()
    holder = background(heavy.execute, ENDLESS)
    wait_until(lambda: db.active(ENDLESS), "the server to be full")
    rows = "SELECT a.n FROM numbers a, numbers b, numbers c"
    for request in [
        wire.query(f"SELECT * FROM ({ENDLESS}) probe LIMIT 0;"),
        wire.query(f"CREATE TABLE shape AS {ENDLESS} WITH NO DATA"),
        wire.parse(rows) + wire.bind() + wire.execute("", 1) + wire.SYNC,
        *map(wire.query, ["BEGIN", f"DECLARE c CURSOR FOR {rows}", "FETCH c", "COMMIT"]),
    ]:
        assert client.exchange(request).error is None
    client = p.wire()  # with no record of quick statements, which would earn it a try
    client.send(wire.query(f"{ENDLESS} WHERE true -- LIMIT 0"))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue=DEFAULT)
    client.cancel()
    heavy.cancel_safe()
    assert isinstance(holder.exception(), psycopg.errors.QueryCanceled)


def heavy_by_its_plan(value):
    return f"SELECT CASE n WHEN 1 THEN {value} ELSE ({ENDLESS})::text END FROM numbers WHERE n = 1"


def after_a_full_server(db, p, clients, sql):
    """The row that each client gets, once all of them have waited for it together."""
    heavy = p.connect()
    holder = background(heavy.execute, ENDLESS)
    wait_until(lambda: db.active(ENDLESS), "the server to be full")
    runs = [background(client.execute, sql) for client in clients]
    p.wait_for_metric("pgwlm_queue_waiting", len(clients), queue=DEFAULT)
    heavy.cancel_safe()
    assert isinstance(holder.exception(), psycopg.errors.QueryCanceled)
    return [run.result().fetchone() for run in runs]


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("own", [None, "3"])
def test_only_the_read_that_others_wait_behind_goes_without_workers(
    db, proxy, numbers, own, in_transaction
):
    p = proxy("", "--cores", "1")
    clients = [p.connect() for _ in range(2)]
    oracle = db.connect()
    for client in (oracle, *clients):
        if own:
            client.execute(f"SET max_parallel_workers = {own}")
        client.autocommit = not in_transaction
    read = heavy_by_its_plan("current_setting('max_parallel_workers')")
    usual = oracle.execute(read).fetchone()
    assert sorted(after_a_full_server(db, p, clients, read)) == [("0",), usual]

    origin = "SELECT setting, source FROM pg_settings WHERE name = 'max_parallel_workers'"
    for client in clients:
        assert client.execute("SHOW max_parallel_workers").fetchone() == usual
        client.commit()
        assert client.execute(origin).fetchone() == oracle.execute(origin).fetchone()


def test_a_client_that_gives_up_its_workers_while_others_wait_is_not_given_them_back(
    db, proxy, numbers
):
    p = proxy("short_query_queue = false", "--cores", "1")
    clients = [p.connect() for _ in range(2)]
    db.execute(
        "CREATE FUNCTION spin(span interval) RETURNS void LANGUAGE plpgsql"
        " AS $$ BEGIN WHILE clock_timestamp() < now() + span LOOP END LOOP; END $$"
    )
    giving_up = "SELECT set_config('max_parallel_workers', '0', false), spin('{} s')"
    p.connect().execute(giving_up.format(2))  # its plan isn't asked for, so this is the evidence
    after_a_full_server(db, p, clients, giving_up.format(0))
    assert [each.execute("SHOW max_parallel_workers").fetchone() for each in clients] == [
        ("0",)
    ] * 2


def test_fifty_statements_that_wait_on_a_lock_keep_nobody_out(db, proxy, gate):
    p = proxy("", "--cores", "1")
    runs = [background(p.connect().execute, gate.sql) for _ in range(50)]
    gate.wait(50)
    p.connect().execute("DO $$ BEGIN PERFORM count(*) FROM generate_series(1, 100000); END $$")
    gate.open()
    assert [run.result().rowcount for run in runs] == [1] * 50


def test_the_plan_decides_whether_a_new_statement_may_try_the_lane(db, proxy, gate, numbers):
    p = proxy(ACCELERATED)
    holder = gate.hold(p.connect())
    heavy = p.connect()
    run = background(heavy.execute, ENDLESS)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    client = p.connect(autocommit=False)
    assert client.execute("SELECT max(n) FROM numbers WHERE n < %s", [5]).fetchone() == (4,)
    with pytest.raises(psycopg.errors.UndefinedColumn) as caught:
        client.execute("SELECT missing FROM numbers")
    assert caught.value.diag.statement_position == "8"
    assert (p.waiting("q"), p.running(LANE)) == (1, 0)
    heavy.cancel_safe()
    assert isinstance(run.exception(), psycopg.errors.QueryCanceled)
    gate.open()
    holder.result()


def test_a_wrong_guess_goes_back_in_line_and_gives_one_ordinary_result(db, proxy, gate, numbers):
    p = proxy(f"short_query_max_time = 50\n{ACCELERATED}")
    sql = "SELECT length(md5(repeat(n::text, %s))) FROM numbers WHERE n < 10 ORDER BY 1"
    client = p.connect()
    client.execute(sql, [100_000])
    for _ in range(10):
        client.execute(sql, [1])
    holder = gate.hold(p.connect())
    run = background(client.execute, sql, [10_000_000])
    wait_until(lambda: starts(db, "repeat(") or p.waiting("q"), "it to arrive")
    wait_until(lambda: p.waiting("q") == 1 and not p.running(LANE), "it to go back in line")
    assert not run.done()
    gate.open()
    holder.result()
    assert run.result().fetchall() == [(32,)] * 9


def test_a_low_priority_read_is_restarted_for_a_higher_one(db, proxy, numbers):
    p = proxy('[[queue]]\nname = "q"\nqueue_type = "auto"\nmax_priority = "high"', "--cores", "1")
    low, high = p.connect(), p.connect()
    first = background(low.execute, ENDLESS)
    (before,) = wait_until(lambda: starts(db, ENDLESS), "the first run")
    second = background(high.execute, f"/* priority='high' */ {ENDLESS}")
    wait_until(lambda: db.active(ENDLESS) == [high.info.backend_pid] and p.waiting("q"), "a swap")
    high.cancel_safe()
    assert isinstance(second.exception(), psycopg.errors.QueryCanceled)
    wait_until(lambda: db.active(ENDLESS) == [low.info.backend_pid], "the second run")
    assert starts(db, ENDLESS) > [before]
    assert not first.done()
    low.cancel_safe()
    assert "user request" in str(first.exception())


def order_of_starts(db, p, gate, *senders):
    """Each sender is the statements that one client sends first, and a comment for its last."""
    db.execute("CREATE TABLE started (id serial, who int); GRANT ALL ON started_id_seq TO PUBLIC")
    runs = [gate.hold(p.connect())]
    for who, (*before, comment) in enumerate(senders):
        client = p.connect()
        for statement in before:
            client.execute(statement)
        runs.append(background(client.execute, f"{comment} INSERT INTO started (who) SELECT {who}"))
        p.wait_for_metric("pgwlm_queue_waiting", who + 1, queue="q")
    gate.open()
    for run in runs:
        run.result()
    return [who for (who,) in db.rows("SELECT who FROM started ORDER BY id")]


def test_clients_set_their_priority_for_the_session_or_one_statement(db, proxy, gate):
    senders = [
        ["SET priority = 'lowest'", ""],
        ["SET priority = 4", "RESET priority", ""],
        ["SET priority = 'lowest'", "/* priority='high' */"],
        ["SET priority TO 4.0", ""],
        ["SET priority = critical", ""],  # no more than max_priority
    ]
    assert order_of_starts(db, proxy(ONE_SLOT), gate, *senders) == [3, 4, 2, 1, 0]


def test_without_max_priority_a_client_can_only_lower_its_own(db, proxy, gate):
    p = proxy('[[queue]]\nname = "q"\nquery_concurrency = 1\n')
    senders = [["/* priority='low' */"], [""], ["SET priority = 'highest'", ""]]
    assert order_of_starts(db, p, gate, *senders) == [1, 2, 0]


def abort_below(priority):
    predicate = f'predicate = ["query_priority < {priority}"]'
    return f'[[queue.rules]]\nrule_name = "sunk"\n{predicate}\naction = "abort"\n'


def test_a_rule_changes_a_priority_and_another_sees_it(proxy):
    demote = (
        '[[queue.rules]]\nrule_name = "demote"\npredicate = ["query_execution_time > 0.1"]\n'
        'action = "change_query_priority"\nvalue = "lowest"\n'
    )
    p = proxy(ONE_SLOT + demote + abort_below(0.5))
    with pytest.raises(psycopg.errors.QueryCanceled, match=r'(?s)"sunk".*query_priority = 0.25'):
        p.connect().execute("SELECT pg_sleep(30)")
    assert p.metric("pgwlm_rule_actions_total", rule="demote", action="change_query_priority") == 1


def test_priority_is_adjusted_by_the_class_the_session_or_a_comment(proxy):
    decay = "priority_adjustment_factor = 0.5\npriority_adjustment_time = 0.05\n"
    decaying = f'[[queue]]\nname = "d"\nquery_group = ["d"]\n{decay}{abort_below(0.3)}'
    p = proxy(decaying + ONE_SLOT + abort_below(0.3))
    for *before, comment in (
        ["SET query_group TO d", ""],
        ["SET adjustfactor = 0.5", "SET adjusttime = 0.05", ""],
        ["/* adjustfactor='0.5', adjusttime='0.05' */"],
    ):
        client = p.connect()
        for statement in before:
            client.execute(statement)
        with pytest.raises(psycopg.errors.QueryCanceled, match="sunk"):
            client.execute(f"{comment} SELECT pg_sleep(30)")
    client.execute("SELECT pg_sleep(0.3)")
    client.execute("SET adjustfactor = 'fast'")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match='adjustfactor "fast"'):
        client.execute("SELECT 1")


def refusal(client, sql):
    with pytest.raises(psycopg.Error) as caught:
        client.execute(sql)
    return str(caught.value)


def test_service_classes(db, proxy, gate):
    db.role("eve", "executives")
    db.role("bob", "executives", "analysts")
    db.execute("CREATE TABLE exports AS SELECT generate_series(1, 10) n")
    p = proxy(CLASSES)
    alice, eve, bob = p.connect(), p.connect("eve"), p.connect("bob")
    rows = "SELECT generate_series(1, {})".format

    assert "max_elapsed_time" in refusal(alice, "SELECT pg_sleep(30)")
    spill = "SELECT pg_sleep(30) FROM (SELECT g FROM exports, generate_series(1, 200000) g) spilled"
    assert "max_temp_disk_usage" in refusal(alice, spill)
    assert eve.execute(rows(10)).rowcount == 10
    assert "max_rows_returned" in refusal(eve, rows(11))
    assert "max_columns_in_result_set" in refusal(eve, "SELECT 1, 2, 3, 4")
    assert eve.execute("SELECT current_setting('jit')").fetchone() == ("off",)

    # The loosest of each limit, and a slot from either class.
    assert bob.execute(f"{rows(20)}, 2, 3").rowcount == 20
    assert "max_rows_returned" in refusal(bob, rows(21))
    holder = gate.hold(eve)
    assert bob.execute(f"{rows(20)}, 2, 3").rowcount == 20
    assert finished(p, "medium") == 1
    gate.open()
    holder.result()

    assert 'queue "high"' in refusal(bob, f"/* serviceclass='high' */ {rows(11)}")
    bob.execute("SET serviceclass = 'Medium'")
    assert 'queue "medium"' in refusal(bob, "SELECT 1, 2, 3")
    alice.execute("SET serviceclass = high")
    assert "is not one of yours" in refusal(alice, "SELECT 1")
    alice.execute("RESET serviceclass")
    alice.execute("SELECT 1")
