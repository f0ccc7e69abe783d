"""Backends that pass between clients: nothing is lost, and nothing reaches the next client."""

import asyncio

import asyncpg
import psycopg
import pytest

from tests.harness import background, run_pgwlm, wait_until, wire

BOTH = pytest.mark.parametrize("mode", ["auto", "transaction"])
QUEUE = '[[queue]]\nname = "q"\nquery_concurrency = 4\n'


def pool(mode, size, rest=QUEUE, seconds=10):
    return f'pool_mode = "{mode}"\npool_size = {size}\nlogin_timeout = {seconds}\n{rest}'


def value(client, sql):
    reply = client.query(sql)
    assert reply.error is None, reply.error
    return reply.rows[0][0]


def backends(db):
    return db.value("SELECT count(*) FROM pg_stat_activity WHERE usename = 'alice'")


def pinned(p):
    return p.metric("pgwlm_backends", state="pinned")


def test_below_the_limit_each_client_has_the_backend_that_it_was_told(proxy):
    p = proxy(pool("transaction", 4))
    clients = [p.wire() for _ in range(3)]
    for client in clients * 2:
        assert (
            int(value(client, "SELECT pid FROM pg_stat_activity WHERE state = 'active'"))
            == client.pid
        )
    assert p.metric("pgwlm_backend_handovers_total") == 0


def test_with_no_configuration_more_clients_than_connections_all_get_in(new_db, proxy):
    db = new_db({"max_connections": 20})
    p = proxy(db=db)
    clients = [p.connect() for _ in range(30)]

    def report(client):
        with client.transaction():
            return client.execute("SELECT count(*) FROM generate_series(1, 200000)").fetchone()

    assert [each.result() for each in [background(report, c) for c in clients]] == [(200000,)] * 30
    assert p.connect().execute("SELECT 1").fetchone() == (1,)


@BOTH
def test_settings_go_with_their_client_and_reach_no_other(db, proxy, mode):
    db.role("bob", "keeper")
    db.execute("CREATE SCHEMA other; GRANT USAGE ON SCHEMA other TO PUBLIC")
    p = proxy(pool(mode, 1))
    first, second = p.wire("bob", application_name="one"), p.wire("bob", application_name="two")
    show = """SELECT concat_ws(' ', current_user, current_setting('search_path'), 1.5::numeric,
        current_setting('application_name'), current_setting('work_mem'), '2020-02-03'::date)"""
    usual = value(second, show)
    first.query(
        "SET ROLE keeper; SET search_path = other; SET work_mem = '9MB'; SET DateStyle = German"
    )
    for _ in range(2):
        assert value(first, show) == "keeper other 1.5 one 9MB 03.02.2020"
        assert second.query(show).tags == "TDCZ"
        assert value(second, show) == usual
    second.query("RESET ALL")
    first.query("DISCARD ALL")
    assert (value(second, show), value(first, show)) == (usual, usual.replace("two", "one"))
    assert (backends(db), second.parameters["application_name"]) == (0, "two")


@BOTH
def test_asyncpg_sets_a_tenant_by_a_parameter_and_survives_a_new_column(db, proxy, table, mode):
    async def work(url):
        clients = [await asyncpg.connect(url) for _ in range(6)]
        for number, client in enumerate(clients):
            async with client.transaction():
                await client.fetch("SELECT set_config($1, $2, true)", "app.tenant", str(number))
                assert await client.fetchval("SHOW app.tenant") == str(number)
            await client.fetch("SELECT * FROM t")
        db.execute("ALTER TABLE t ADD m int; INSERT INTO t VALUES (1, 2)")
        assert [len(await each.fetchrow("SELECT * FROM t")) for each in clients] == [2] * 6
        for client in clients:
            await client.close()

    asyncio.run(work(proxy(pool(mode, 3)).url()))


def test_in_auto_mode_a_view_that_was_changed_unseen_leaves_nothing_for_others(db, proxy):
    db.execute("CREATE VIEW v AS SELECT 'a'::text AS n")
    p = proxy(pool("auto", 1))
    first, second = p.wire(), p.wire()
    assert [value(each, "TABLE v") for each in (first, second)] == ["a", "a"]
    db.execute("CREATE OR REPLACE VIEW v AS SELECT set_config('work_mem', '77kB', false) AS n")
    first.query("TABLE v")
    assert value(second, "SHOW work_mem") == "4MB"


@BOTH
def test_row_security_on_a_custom_setting(db, proxy, mode):
    db.execute("""CREATE TABLE docs AS SELECT unnest('{a,b}'::text[]) AS tenant;
        ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON docs USING (tenant = current_setting('app.tenant', true))""")
    p = proxy(pool(mode, 1 if mode == "transaction" else 3))
    clients = {name: p.connect() for name in ("a", "b", "nobody")}
    clients["a"].execute("SET app.tenant = 'a'")
    clients["b"].execute("SELECT set_config(%s, %s, false)", ["app.tenant", "b"])
    for name, client in [*clients.items()] * 2:
        rows = client.execute("SELECT tenant FROM docs").fetchall()
        assert rows == ([] if name == "nobody" else [(name,)])
    assert pinned(p) == 0


@pytest.mark.parametrize(
    ("using", "pins"),
    [("true", 0), ("mine()", 1), ("nextval('s') > 0", 1), ("EXISTS (TABLE v)", 1)],
)
def test_in_auto_mode_a_read_under_row_security_pins_only_if_a_policy_might(db, proxy, using, pins):
    db.execute(f"""CREATE TABLE docs AS SELECT 1 AS n; ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
        CREATE FUNCTION mine() RETURNS bool RETURN true; CREATE VIEW v AS SELECT mine();
        CREATE SEQUENCE s; GRANT ALL ON s TO PUBLIC; CREATE POLICY own ON docs USING ({using})""")
    p = proxy(pool("auto", 3))
    clients = [p.wire() for _ in range(5)]
    assert value(clients[0], "TABLE docs") == value(clients[0], "SELECT 1") == "1"
    assert pinned(p) == pins


@pytest.mark.parametrize(
    "body",
    [
        "PERFORM set_config('App.Tenant', 'a', false)",
        "PERFORM set_config( /* who */ 'app.tenant', 'a', false)",
        "SET SESSION app.tenant = 'a'",
        """SET "app"."tenant" = 'a'""",
    ],
)
def test_a_custom_setting_that_a_function_makes_goes_with_its_client(db, proxy, body):
    db.execute(f"CREATE FUNCTION enter() RETURNS void LANGUAGE plpgsql AS $$BEGIN {body}; END$$")
    p = proxy(pool("transaction", 1))
    first, second = p.wire(), p.wire()
    first.query("SELECT enter()")
    shown = [value(each, "SELECT current_setting('app.tenant')") for each in [second, first] * 2]
    assert shown == ["", "a"] * 2


@pytest.mark.parametrize(
    "opening",
    [
        ["SET LOCAL app.tenant = '{}'"],
        ["SET LOCAL work_mem = '5MB'", "SET LOCAL app.tenant = '{}'", "SET LOCAL app.plan = 'a'"],
        ["SELECT set_config('app.plan', 'a', true)", "SELECT set_config('app.tenant', '{}', true)"],
    ],
)
def test_in_auto_mode_clients_that_all_set_the_same_names_all_find_a_backend(proxy, opening):
    p = proxy(pool("auto", 3))
    for number, client in enumerate([p.wire() for _ in range(7)]):
        for sql in ["BEGIN", *opening]:
            assert "E" not in client.query(sql.format(number)).tags
        assert client.query("SELECT current_setting('app.tenant')").rows == [(str(number),)]
        client.query("COMMIT")


def test_in_auto_mode_a_client_that_would_find_anothers_parameter_gets_an_error_instead(proxy):
    p = proxy(pool("auto", 1))
    first, second = p.connect(), p.connect()
    first.execute("BEGIN; SELECT 1")
    first.execute("SET LOCAL app.tenant = '1'")
    first.execute("COMMIT")
    second.execute("BEGIN")
    second.execute("SET LOCAL work_mem = '5MB'")
    with pytest.raises(psycopg.OperationalError, match=r"others have set app\.tenant"):
        second.execute("SELECT current_setting('app.tenant', true)")


def test_in_auto_mode_a_client_never_finds_a_custom_parameter_that_it_has_not_set(proxy):
    p = proxy(pool("auto", 2))
    clients = [p.wire() for _ in range(5)]
    for number, client in enumerate(clients[:3]):
        assert client.query(f"SET app.n = {number}").error is None
    shown = [value(each, "SELECT current_setting('app.n', true)") for each in clients * 2]
    assert shown == ["0", "1", "2", None, None] * 2


@BOTH
def test_prepared_statements_of_one_name_stay_apart_and_keep_their_meaning(db, proxy, table, mode):
    p = proxy(pool(mode, 1))
    first, second = p.wire(), p.wire()
    run = wire.bind((), "s") + wire.execute() + wire.SYNC
    first.exchange(wire.parse("SELECT extract(month FROM '01/02/2020'::date)", "s"), wire.SYNC)
    first.query("SET DateStyle = DMY")
    first.exchange(wire.parse("SELECT 'unnamed'"), wire.SYNC)
    if mode == "transaction":  # in auto mode, running what the proxy doesn't know pins a client
        assert second.exchange(run).sqlstate == "26000"
        assert second.exchange(wire.bind(), wire.execute(), wire.SYNC).sqlstate == "26000"
    second.exchange(wire.parse("SELECT * FROM t", "s"), wire.SYNC)
    assert first.exchange(wire.bind(), wire.execute(), wire.SYNC).rows == [("unnamed",)]
    assert (second.exchange(run).tags, first.exchange(run).rows) == ("2CZ", [("1",)])
    assert second.exchange(wire.parse("SELECT 1", "s"), wire.SYNC).sqlstate == "42P05"
    first.query("SELECT 1")
    db.execute("ALTER TABLE t ADD m int")
    assert second.exchange(run).sqlstate == "0A000"
    assert second.exchange(wire.close("S", "s"), wire.parse("TABLE t", "s"), run).error is None
    first.query("SELECT 1")
    db.execute("ALTER TABLE t DROP m")
    assert [second.query("DEALLOCATE s").sqlstate, second.exchange(run).sqlstate] == [None, "26000"]


@pytest.mark.parametrize(
    ("make", "check", "undo"),
    [
        ("SELECT make_table()", "SELECT count(*) + 1 FROM mine", "DROP TABLE mine"),
        ("SELECT take_lock()", "SELECT pg_advisory_unlock(1)::int", "SELECT 1"),
        ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()", "UNLISTEN *"),
        ("PREPARE mine AS SELECT 1", "EXECUTE mine", "DEALLOCATE mine"),
        ("DECLARE mine CURSOR WITH HOLD FOR SELECT 1", "FETCH mine", "CLOSE mine"),
    ],
)
@BOTH
def test_what_cannot_be_carried_pins_its_client(db, proxy, mode, make, check, undo):
    db.execute("""
        CREATE FUNCTION make_table() RETURNS void LANGUAGE sql AS 'CREATE TEMP TABLE mine ()';
        CREATE FUNCTION take_lock() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)'""")
    p = proxy(pool(mode, 2))
    owner, *others = (p.wire() for _ in range(3))
    assert owner.query(make).error is None
    wait_until(lambda: pinned(p) == 1)
    if make.startswith("LISTEN"):
        status = run_pgwlm("status", "--http", f"127.0.0.1:{p.http_port}").stdout
        assert "1 pinned (1 by " in " ".join(status.split())
    held = "SELECT count(*) FROM pg_listening_channels()"
    assert [value(each, held) for each in others * 2] == ["0"] * 4
    assert others[0].query("TABLE mine").sqlstate == "42P01"
    assert value(owner, check) == "1"
    assert owner.query(undo).error is None
    if mode == "transaction":
        wait_until(lambda: pinned(p) == 0)


@BOTH
def test_lastval_is_never_another_clients(db, proxy, mode):
    db.execute("CREATE SEQUENCE s")
    p = proxy(pool(mode, 1 if mode == "transaction" else 2))
    first, second, third = (p.wire() for _ in range(3))
    first.query("SELECT nextval('s')")
    assert second.query("SELECT lastval()").sqlstate == "55000"
    if mode == "auto":
        assert value(first, "SELECT lastval()") == "1"
    else:
        assert value(third, "BEGIN; SELECT nextval('s'); SELECT lastval()") == "2"


def test_lastval_is_not_an_earlier_one_after_a_return_to_a_backend(db, proxy, table):
    db.execute("CREATE SEQUENCE s; CREATE FUNCTION draw() RETURNS int RETURN nextval('s')")
    p = proxy(pool("transaction", 3, ""))
    draw, hold = "SELECT draw()", "BEGIN; INSERT INTO t VALUES (0)"
    owner, blocker, second_blocker, other = (p.wire() for _ in range(4))
    blocker.query(hold)
    second_blocker.query(hold)
    assert value(owner, draw) == "1"  # on the backend that is kept for short statements
    wait_until(lambda: p.metric("pgwlm_backends", state="free") == 1)
    write = background(value, owner, f"INSERT INTO t {draw} RETURNING *")
    wait_until(lambda: p.metric("pgwlm_backend_waiting") == 1)
    blocker.query("COMMIT")
    assert write.result() == "2"
    wait_until(lambda: p.metric("pgwlm_backends", state="free") == 2)
    blocker.query(hold)
    assert owner.query("SELECT lastval()").rows in ([], [("2",)])
    assert other.query("SELECT lastval()").rows == []


@BOTH
def test_a_changed_default_a_changed_password_and_a_dropped_role_act_as_they_do_directly(
    db, proxy, mode
):
    p = proxy(pool(mode, 2))
    db.role("bob")
    db.execute("ALTER ROLE bob SET app.tenant = 'old'")
    earlier = [p.wire("bob") for _ in range(3)]
    db.execute("ALTER ROLE bob SET app.tenant = 'new'")
    later = [p.wire("bob") for _ in range(2)]
    shown = [value(each, "SHOW app.tenant") for each in [*earlier, *later] * 2]
    assert shown == (["old"] * 3 + ["new"] * 2) * 2
    db.execute("ALTER ROLE bob PASSWORD 'another'")
    with pytest.raises(ConnectionRefusedError, match="28P01"):
        p.wire("bob")
    db.execute("DROP ROLE bob")
    with pytest.raises(ConnectionRefusedError, match="28P01"):
        p.wire("bob")
    assert [value(each, "SELECT 1") for each in earlier] == ["1"] * 3


def test_a_transaction_that_has_only_begun_moves_while_it_waits(db, proxy, gate):
    p = proxy(pool("auto", 2, QUEUE.replace("4", "1")))
    holder, *waiters = (p.wire() for _ in range(4))
    holder.send(wire.query(gate.sql))
    gate.wait()
    for count, client in enumerate(waiters, 1):
        client.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
        client.send(
            wire.query("SELECT current_setting('transaction_isolation'), pg_sleep(0); COMMIT")
        )
        p.wait_for_metric("pgwlm_queue_waiting", count, queue="q")
    gate.open()
    assert [each.read_until().rows for each in waiters] == [[("repeatable read", "")]] * 3


def test_signals_follow_the_client_and_never_hit_the_next_user_of_its_backend(db, proxy, gate):
    p = proxy(pool("transaction", 2))
    first, second, moved, caller = (p.wire() for _ in range(4))
    moved.send(wire.query(gate.sql))
    gate.wait()
    (pid,) = gate.held()
    assert pid in (first.pid, second.pid)
    (first if pid == first.pid else second).cancel()
    refused = caller.query(f"SELECT pg_terminate_backend({pid})")
    assert (refused.sqlstate, refused.error["M"].count("query ") >= 1) == ("55000", True)
    assert moved.is_silent()
    assert value(caller, f"SELECT pg_cancel_backend({moved.pid})") == "t"
    assert moved.read_until().sqlstate == "57014"
    moved.send(wire.query(gate.sql))
    gate.wait()
    moved.cancel()
    assert moved.read_until().sqlstate == "57014"
    assert value(caller, f"SELECT pg_terminate_backend(timeout := 9, pid => {moved.pid})") == "t"
    assert moved.read_to_end().sqlstate == "57P01"
    assert value(caller, "SELECT pg_terminate_backend(PID=>1, timeout=>9)") == "f"
    stranger = p.wire(db.role("stranger"))
    assert stranger.query(f"SELECT pg_terminate_backend({caller.pid})").sqlstate == "42501"
    assert value(caller, "SELECT 1") == "1"


def test_a_pid_that_the_server_listed_means_the_client_that_has_that_backend(db, proxy, gate):
    p = proxy(pool("transaction", 2))
    admin = p.wire(db.role("dba", options="LOGIN SUPERUSER"))
    value(admin, "SELECT pg_backend_pid()")
    clients = {name: p.wire(application_name=name) for name in "abc"}
    listed = "FROM pg_stat_activity WHERE usename = 'alice'"
    pid = int(value(admin, f"SELECT pid {listed}"))
    name = next(name for name, each in clients.items() if each.pid != pid)
    holder = clients.pop(name)
    holder.send(wire.query(gate.sql))
    gate.wait()
    assert value(admin, f"SELECT pg_cancel_backend(pid) {listed}") == "t"
    assert holder.read_until().sqlstate == "57014"
    for call in (f"({pid})", f"(pid) {listed} AND pid = {pid}"):
        assert admin.query(f"SELECT pg_terminate_backend{call}").sqlstate == "55000"
    by_name = f"SELECT pg_terminate_backend(pid) {listed} AND application_name = '{name}'"
    assert value(admin, by_name) == "t"
    assert holder.read_to_end().sqlstate == "57P01"
    assert [value(each, "SELECT 1") for each in clients.values()] == ["1", "1"]


@BOTH
def test_terminating_a_roles_backends_also_ends_its_clients_that_have_none(db, proxy, gate, mode):
    p = proxy(pool(mode, 5))
    admin, bystander = p.wire(db.role("dba", options="LOGIN SUPERUSER")), p.wire(db.role("bob"))
    clients = [p.wire() for _ in range(8)]
    clients[0].send(wire.query(gate.sql))
    gate.wait()
    sweep = """SELECT pg_terminate_backend(pid), state FROM pg_stat_activity
        WHERE usename = 'alice' AND pid <> pg_backend_pid()
        AND coalesce(backend_type, 'client backend') = 'client backend'"""
    assert bystander.query(sweep).sqlstate == "42501"
    assert value(clients[7], "SELECT 1") == "1"
    assert [row[0] for row in admin.query(sweep).rows] == ["t"] * 3
    assert [each.read_to_end().sqlstate for each in clients] == ["57P01"] * 8
    wait_until(lambda: backends(db) == 0)
    assert value(bystander, "SELECT 1") == "1"


def test_rules_samples_and_history_follow_the_client(db, proxy, gate):
    db.install()
    rule = (
        '[[queue.rules]]\nrule_name = "r"\npredicate = "query_blocked_time > 0.1"\naction = "abort"'
    )
    p = proxy(pool("transaction", 1, 'sample_interval = "50ms"\n' + QUEUE + rule))
    other, moved = p.wire(), p.wire()
    assert 'Rule "r"' in moved.query(gate.sql).error["M"]
    assert value(other, "SELECT pid FROM stl_query WHERE aborted = 1") == str(moved.pid)


def test_pinned_clients_leave_a_backend_for_short_statements_and_the_rest_get_an_error(
    proxy, table
):
    p = proxy(pool("auto", 3, seconds=1))
    clients = [p.wire() for _ in range(5)]
    replies = [each.query("INSERT INTO t VALUES (1)") for each in clients[:2]]
    clients[2].send(wire.query("INSERT INTO t VALUES (1)"))
    assert value(clients[3], "SELECT count(*) FROM t") == "2"
    assert [each.sqlstate for each in [*replies, clients[2].read_to_end()]] == [None, None, "53300"]


def test_logins_that_no_backend_can_be_given_up_for_are_refused_and_failed_ones_cost_none(
    db, proxy
):
    p = proxy(pool("auto", 2, seconds=1))
    clients = [p.wire(), p.wire(db.role("bob"))]
    for _ in range(10):
        with pytest.raises(ConnectionRefusedError, match="28P01"):
            p.wire(login=False).login("alice", "wrong", database="test")
    with pytest.raises(ConnectionRefusedError, match="53300"):
        p.wire(db.role("carol"))
    assert [value(each, "SELECT user") for each in clients] == ["alice", "bob"]


def test_clients_whose_backends_have_all_been_killed_are_told_to_connect_again(db, proxy):
    p = proxy(pool("auto", 1))
    _, other = p.wire(), p.wire()
    db.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'alice'"
    )
    wait_until(lambda: p.metric("pgwlm_backends") == 0)
    other.send(wire.query("SELECT 1"))
    assert other.read_to_end().sqlstate == "57P01"


def test_where_no_password_is_needed_the_proxy_opens_backends_itself(new_db, proxy):
    db = new_db(hba=["host all alice,bob 127.0.0.1/32 trust"])
    p = proxy(pool("auto", 1), db=db)
    clients = {user: p.wire(user) for user in ("alice", db.role("bob"))}
    clients["alice"].query("SET work_mem = '9MB'")
    for user, client in [*clients.items()] * 2:
        assert value(client, "SELECT user") == user
    assert value(clients["alice"], "SHOW work_mem") == "9MB"


def test_a_leaving_client_hands_its_backend_on_clean_and_the_last_one_closes_it(db, proxy, table):
    p = proxy(pool("transaction", 1))
    leaver, stayer = p.wire(), p.wire()
    leaver.query("CREATE TEMP TABLE mine (); SET work_mem = '9MB'")
    leaver.query("BEGIN; INSERT INTO t VALUES (1)")
    leaver.close()
    sql = "SELECT concat(count(*), to_regclass('mine'), current_setting('work_mem')) FROM t"
    assert value(stayer, sql) == "04MB"
    stayer.close()
    wait_until(lambda: backends(db) == 0)


@BOTH
def test_pinned_clients_that_leave_do_not_take_the_pool_with_them(proxy, table, mode):
    p = proxy(pool(mode, 3))
    drawn = set()
    for client in [p.wire() for _ in range(8)]:
        drawn.add(value(client, "SELECT random()"))
        client.query("INSERT INTO t SELECT pg_backend_pid(); SET seed = 0.5")
        client.close()
    assert (table(), len(drawn)) == (8, 8)


@pytest.mark.parametrize(
    ("make", "check"),
    [
        ("SELECT set_config('app.' || 'x', 'kept', false)", "SHOW app.x"),
        ('SET "app"."Ä" = kept', 'SHOW "app"."Ä"'),
        (r'SET U&"app.\0078" = kept', "SHOW app.x"),
        ("SELECT seed()", "SELECT random()"),
        ("INSERT INTO t VALUES (1)", "SELECT pg_advisory_unlock(7)"),
    ],
)
def test_state_that_hides_in_functions_or_names_stays_with_its_client(db, proxy, make, check):
    db.execute("CREATE TABLE t (n int)")
    if "seed" in make:
        db.execute("CREATE FUNCTION seed() RETURNS void RETURN setseed(0.5)")
    db.execute("""CREATE FUNCTION lock() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_try_advisory_lock(7); RETURN NEW; END';
        CREATE TRIGGER lock BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION lock()""")
    direct = db.wire()
    direct.query(make)
    expected = value(direct, check)
    p = proxy(pool("transaction", 2))
    owner, *others = (p.wire() for _ in range(3))
    owner.query(make)
    wait_until(lambda: pinned(p) == 1)
    assert [each.query(check).rows == [(expected,)] for each in [*others, owner]] == [0, 0, 1]


@pytest.mark.parametrize(
    ("definition", "write"),
    [
        ("CREATE VIEW v AS SELECT 1 WHERE pg_try_advisory_lock(7)", "INSERT INTO t TABLE v"),
        ("ALTER TABLE t ADD taken bool DEFAULT pg_try_advisory_lock(7)", "INSERT INTO t SELECT 1"),
        ("ALTER TABLE t ADD CHECK (pg_try_advisory_lock(7))", "INSERT INTO t SELECT 1"),
    ],
)
def test_a_lock_that_a_plain_write_takes_unseen_stays_with_its_client(
    db, proxy, table, definition, write
):
    db.execute(definition)
    p = proxy(pool("transaction", 2))
    owner, *others = (p.wire() for _ in range(3))
    assert owner.query(write).error is None
    wait_until(lambda: pinned(p) == 1)
    freed = [value(each, "SELECT pg_advisory_unlock(7)") for each in [*others, owner]]
    assert freed == ["f", "f", "t"]


def test_a_custom_setting_that_a_prepared_statement_made_goes_with_its_client(proxy):
    p = proxy(pool("transaction", 1))
    owner, other = p.wire(), p.wire()
    owner.query("PREPARE p AS SELECT set_config('app.x', $1, false)")
    wait_until(lambda: pinned(p) == 1)
    owner.query("EXECUTE p('kept')")
    owner.query("DEALLOCATE p")
    assert [value(each, "SHOW app.x") for each in (other, owner)] == ["", "kept"]


@BOTH
@pytest.mark.parametrize(
    "last_words",
    [
        ["SET idle_session_timeout = '1s'"],
        ["SET idle_in_transaction_session_timeout = '1s'", "BEGIN"],
    ],
)
def test_the_idle_timeout_of_a_client_that_has_left_ends_no_backend(db, proxy, mode, last_words):
    p = proxy(pool(mode, 1))
    stayer, leaver, witness = p.wire(), p.wire(), db.wire()
    for sql in last_words:
        leaver.query(sql)
    wait_until(lambda: p.metric("pgwlm_backends", state="free") == 1)
    leaver.close()
    witness.query("SET idle_session_timeout = '1500ms'")
    wait_until(lambda: not db.value(f"SELECT count(*) FROM pg_stat_get_activity({witness.pid})"))
    assert value(stayer, "SELECT 1") == "1"


def test_words_that_keep_state_only_in_other_languages_pin_no_writer(db, proxy):
    db.execute("""CREATE TABLE t (n int);
        CREATE FUNCTION is_plains(s text) RETURNS bool RETURN s IN ('ND', 'SD', 'setseed')""")
    p = proxy(pool("transaction", 1))
    for client in [p.wire(), p.wire()] * 2:
        assert client.query("INSERT INTO t VALUES (1)").error is None
    assert pinned(p) == 0


def test_a_setting_that_a_domains_check_makes_stays_with_its_client(db, proxy):
    db.execute("CREATE DOMAIN d AS text CHECK (set_config('app.x', VALUE, false) IS NOT NULL)")
    p = proxy(pool("auto", 2))
    owner, *others = (p.wire() for _ in range(3))
    owner.query("SELECT 'kept'::d")
    seen = [value(each, "SELECT current_setting('app.x', true)") for each in [*others, owner]]
    assert (seen, pinned(p)) == ([None, None, "kept"], 1)


def test_an_unnamed_statement_that_is_run_again_and_again_notices_changed_columns(db, proxy, table):
    p = proxy(pool("transaction", 1))
    client, other = p.wire(), p.wire()
    run = wire.bind() + wire.execute() + wire.SYNC
    for request in (wire.parse("TABLE t") + run, run):
        assert client.exchange(request).error is None
        other.query("SELECT 1")
    db.execute("ALTER TABLE t ADD m int")
    assert client.exchange(run).sqlstate == "0A000"


def test_in_session_mode_nobody_moves(proxy):
    p = proxy(pool("session", 1))
    p.wire()
    with pytest.raises(ConnectionRefusedError, match="53300"):
        p.wire()


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench_balances_on_a_pool_smaller_than_its_clients(db, proxy, protocol):
    p = proxy(pool("transaction", 3, QUEUE.replace("4", "2")))
    db.pgbench("-iq", check=True)
    p.pgbench("-n", "-c12", "-t15", "-M", protocol, check=True)
    balance = db.value("SELECT sum(bbalance) FROM pgbench_branches")
    ((deltas, count),) = db.rows("SELECT sum(delta), count(*) FROM pgbench_history")
    assert (deltas, count) == (balance, 180)
    assert p.metric("pgwlm_backend_handovers_total") > 10
