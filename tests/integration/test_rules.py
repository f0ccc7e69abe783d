"""Monitoring rules: log, hop and abort."""

import random
import re

import psycopg
import pytest

from tests.harness import background, wait_until, wire
from tests.harness.policy import rule

MANY_ROWS = "SELECT generate_series(1, 5000)"


def queue(name, slots, *rules, label=None, extra=""):
    selector = f'query_group = "{label}"\n' if label else ""
    head = f'[[queue]]\nname = "{name}"\nquery_concurrency = {slots}\n'
    return f"{head}{selector}{extra}\n{''.join(rules)}"


def hopping(limit="100ms", target_label="x"):
    """Label x starts in `first` and hops to `second`, which label y enters directly."""
    too_slow = rule("too_slow", "hop", f"query_execution_time > {limit}")
    second = (
        f'[[queue]]\nname = "second"\nquery_concurrency = 1\nquery_group = {[target_label, "y"]}\n'
    )
    return queue("first", 1, too_slow, label="x") + second + queue("rest", 5)


def actions(proxy):
    return re.findall(r'rule fired rule="(\w+)" action="([^"]+)"', proxy.settled_log())


def test_a_time_rule_aborts_and_the_connection_lives_on(proxy):
    p = proxy(queue("q", 1, rule("too_slow", "abort", "query_execution_time > 200ms")))
    client = p.connect()
    with pytest.raises(psycopg.errors.QueryCanceled, match='"too_slow" in queue "q"') as caught:
        client.execute("SELECT pg_sleep(60)")
    measured = re.search(r"query_execution_time = (\d+\.?\d*)", caught.value.diag.message_detail)
    assert float(measured[1]) >= 0.2
    assert client.execute("SELECT 1").fetchone() == (1,)
    assert actions(p) == [("too_slow", "abort")]
    assert p.metric("pgwlm_rule_actions_total", queue="q", rule="too_slow", action="abort") == 1
    assert p.metric("pgwlm_queries_total", queue="q", outcome="aborted") == 1


def test_predicates_are_anded_and_the_most_severe_action_wins(proxy):
    slow = "query_execution_time > 1"
    p = proxy(
        queue(
            "q",
            1,
            rule("early", "log", "query_execution_time > 0"),
            rule("a_log", "log", slow),
            rule("b_abort", "abort", slow),
            rule("never", "abort", "query_execution_time > 0", "return_row_count > 5"),
        )
    )
    with pytest.raises(psycopg.errors.QueryCanceled, match="b_abort"):
        p.connect().execute("SELECT pg_sleep(60)")
    assert sorted(actions(p)) == [("a_log", "none"), ("b_abort", "abort"), ("early", "log")]


def test_a_row_rule_cannot_be_outrun(db, proxy):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(queue("q", 1, rule("too_many", "abort", "return_row_count > 100")))
    client = p.wire()
    assert len(client.query("SELECT generate_series(1, 100)").rows) == 100
    for request in (
        wire.query("SELECT generate_series(1, 101)"),
        wire.query(MANY_ROWS),
        wire.query("SELECT generate_series(1, 1000000000)"),
        wire.extended(MANY_ROWS) + wire.SYNC,
    ):
        reply = client.exchange(request)
        assert (len(reply.rows), reply.tags[-2:], reply.status) == (100, "EZ", "I")
        assert (reply.sqlstate, "too_many" in reply.error["M"]) == ("57014", True)
    reply = client.query(f"COPY ({MANY_ROWS}) TO STDOUT")
    assert (reply.tags.count("d"), reply.sqlstate) == (100, "57014")

    insert = "INSERT INTO t SELECT generate_series(1, 101) RETURNING n"
    client.query("BEGIN")
    reply = client.query(insert)
    assert (len(reply.rows), reply.sqlstate, reply.status) == (100, "57014", "E")
    client.query("COMMIT")
    client.send(wire.extended(insert), wire.FLUSH)
    assert len(client.read_until("E").rows) == 100
    assert client.exchange(wire.SYNC).tags == "Z"
    assert db.value("SELECT count(*) FROM t") == 0

    # In autocommit the server has the last word, and the client hears what it was.
    begin_that_never_runs = wire.parse("BEGIN") + wire.bind(portal="unused")
    for request in (wire.query(insert), begin_that_never_runs + wire.extended(insert) + wire.SYNC):
        db.execute("TRUNCATE t")
        reply = client.exchange(request)
        assert db.value("SELECT count(*) FROM t") == (0 if reply.error else 101)
        assert reply.error or len(reply.rows) == 101


def test_rules_on_bytes_and_columns(proxy):
    wide = rule("wide", "abort", "return_column_count > 2")
    client = proxy(queue("q", 1, wide, rule("big", "abort", "return_mb > 1"))).wire()
    assert client.query("SELECT 1, 2").rows == [("1", "2")]
    assert client.query("SELECT 1, 2, 3 WHERE false").tags == "EZ"
    assert client.exchange(wire.extended("SELECT 1, 2, 3"), wire.SYNC).tags == "12EZ"
    reply = client.query("SELECT repeat('x', 100000) FROM generate_series(1, 20)")
    assert (len(reply.rows), "big" in reply.error["M"]) == (10, True)


@pytest.mark.parametrize("kind", ["cursor", "portal", "portal without Sync"])
def test_fetches_add_up_and_hold_no_slot_in_between(proxy, kind):
    p = proxy(queue("q", 1, rule("too_many", "abort", "return_row_count > 100")))
    client = p.wire()
    client.query("BEGIN")
    if kind == "cursor":
        client.query(f"DECLARE c CURSOR FOR {MANY_ROWS}")
        fetch, ends = wire.query("FETCH 40 FROM c"), "Z"
    else:
        client.send(wire.parse(MANY_ROWS), wire.bind(portal="c"))
        ending, ends = (wire.SYNC, "Z") if kind == "portal" else (wire.FLUSH, "sE")
        fetch = wire.execute("c", 40) + ending
    counts = []
    for _ in range(3):
        client.send(fetch)
        reply = client.read_until(ends)
        counts.append(len(reply.rows))
        assert p.connect().execute("SELECT pg_sleep(0)").rowcount == 1
    assert (counts, reply.sqlstate) == ([40, 40, 20], "57014")
    assert client.exchange(wire.SYNC).status == "E"


def test_the_commit_that_fills_a_held_cursor_is_watched(proxy):
    p = proxy(queue("q", 1, rule("too_slow", "abort", "query_execution_time > 300ms")))
    client = p.connect()
    client.execute("BEGIN")
    client.execute("DECLARE c CURSOR WITH HOLD FOR SELECT pg_sleep(60)")
    with pytest.raises(psycopg.errors.QueryCanceled, match="too_slow"):
        client.execute("COMMIT")
    client.execute("BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT 7")
    client.execute("COMMIT")
    assert client.execute("FETCH c").fetchall() == [(7,)]


def test_a_held_cursor_is_still_watched_after_a_fetch_was_refused(proxy, gate):
    too_many = rule("too_many", "abort", "return_row_count > 100")
    p = proxy(queue("q", 1, too_many, extra='max_queue_time = "100ms"'))
    client = p.wire()
    client.query(f"DECLARE c CURSOR WITH HOLD FOR {MANY_ROWS}")
    held = gate.hold(p.connect())
    assert "max_queue_time" in client.query("FETCH c").error["M"]
    gate.open()
    held.result()
    client.query("BEGIN")
    assert len(client.query("FETCH ALL c").rows) == 100


@pytest.mark.parametrize(
    ("opening", "recovery"),
    [
        ("DECLARE c CURSOR WITH HOLD FOR {}", "SELECT"),
        ("DECLARE c CURSOR WITH HOLD FOR {}|BEGIN", "ROLLBACK"),
        ("BEGIN|DECLARE c CURSOR FOR {}|SAVEPOINT s", "ROLLBACK TO s"),
    ],
)
@pytest.mark.parametrize("extended", [False, True])
def test_a_cursor_does_not_go_on_past_the_rows_that_a_limit_held_back(
    proxy, opening, recovery, extended
):
    client = proxy(queue("q", 1, rule("too_many", "abort", "return_row_count > 100"))).wire()

    def fetch(count):
        sql = f"FETCH {count} FROM c"
        return client.exchange(wire.extended(sql), wire.SYNC) if extended else client.query(sql)

    for sql in opening.format("SELECT generate_series(1, 1000)").split("|"):
        client.query(sql)
    assert fetch(200).sqlstate == "57014"
    for _ in range(2):
        client.query(recovery)
        assert fetch(1).sqlstate == "55000"
    client.query(recovery)
    assert client.query("CLOSE c").sqlstate is None
    client.query("DECLARE c CURSOR WITH HOLD FOR SELECT 7")
    assert fetch(1).rows == [("7",)]


def test_a_function_may_reopen_a_cursor_that_a_limit_stopped_in_an_earlier_transaction(db, proxy):
    db.execute(
        "CREATE FUNCTION numbers(c refcursor) RETURNS void LANGUAGE plpgsql"
        " AS 'BEGIN OPEN c FOR SELECT generate_series(1, 1000); END'"
    )
    client = proxy(queue("q", 1, rule("too_many", "abort", "return_row_count > 100"))).wire()
    for count, sqlstate in [(200, "57014"), (50, None)]:
        client.query("BEGIN; SELECT numbers('c')")
        assert client.query(f"FETCH {count} FROM c").sqlstate == sqlstate
        client.query("ROLLBACK")


def test_abort_spares_loads_unless_the_rule_asks(db, proxy):
    db.execute("CREATE TABLE t (n int)")
    slow = "query_execution_time > 50ms"
    harsh = rule("harsh", "abort", slow, extra="include_maintenance = true")
    p = proxy(queue("x", 1, harsh, label="x") + queue("q", 1, rule("mild", "abort", slow)))
    client = p.wire()
    client.send(wire.query("COPY t FROM STDIN"))
    client.read_until("G")
    p.wait_for_log('rule="mild" action="none"')
    assert client.exchange(wire.copy_data("1\n"), wire.COPY_DONE).tags == "CZ"

    client.send(wire.query("/* query_group='x' */ COPY t FROM STDIN"))
    client.read_until("G")
    while client.is_silent(0.02):
        client.send(wire.copy_data("2\n"))
    assert "harsh" in client.read_until().error["M"]
    assert db.rows("SELECT * FROM t") == [(1,)]


def test_a_backend_that_traps_cancels_is_terminated(db, proxy, gate):
    too_slow = rule("too_slow", "abort", "query_execution_time > 50ms")
    p = proxy(queue("q", 1))
    trap = f"PERFORM {gate.call}"
    for _ in range(10):  # a cancel that lands in one handler is caught by the next
        trap = f"LOOP BEGIN {trap}; EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP"
    trapping = gate.hold(p.connect(), f"DO $$ BEGIN {trap}; END $$")
    assert p.reload("cancel_grace = '200ms'\n" + queue("q", 1, too_slow))
    assert isinstance(trapping.exception(), psycopg.errors.AdminShutdown)
    wait_until(lambda: not db.active("query_canceled"))


def test_an_abort_recovers_the_slot_from_a_client_that_does_not_read(db, proxy):
    too_slow = rule("too_slow", "abort", "query_execution_time > 500ms")
    p = proxy("cancel_grace = '200ms'\n" + queue("q", 1, too_slow))
    p.wire().send(wire.query("SELECT repeat('x', 100000), generate_series(1, 20000)"))
    p.wait_for_metric("pgwlm_queries_total", 1, outcome="aborted")
    wait_until(lambda: not db.active("repeat('x'"))


def test_a_hop_keeps_the_work_when_the_target_has_room(db, proxy, gate):
    p = proxy(hopping())
    client = p.connect(options="-c query_group=x")
    held = gate.hold(client)
    started = "SELECT query_start FROM pg_stat_activity WHERE pid = %s"
    before = db.value(started, [client.info.backend_pid])
    p.wait_for_metric("pgwlm_queue_running", 1, queue="second")
    assert p.running("first") == 0
    assert db.value(started, [client.info.backend_pid]) == before
    gate.open()
    assert held.result().rowcount == 1
    assert actions(p) == [("too_slow", "hop(reassign)")]


@pytest.mark.parametrize(
    ("request_", "tags"),
    [
        (wire.query("SELECT n, pg_sleep(n) FROM t"), "TDCZ"),
        (wire.parse("SELECT n, pg_sleep(n) FROM t", "s") + wire.bind((), "s"), "12DCZ"),
        (wire.query("CREATE TABLE copy AS SELECT n FROM t, pg_sleep(n)"), "CZ"),
    ],
    ids=["simple", "named statement", "create table as"],
)
def test_a_hop_replays_a_plain_read_when_the_target_is_full(db, proxy, gate, request_, tags):
    db.execute("CREATE TABLE t AS SELECT 60 AS n; GRANT CREATE ON SCHEMA public TO alice")
    p = proxy(hopping())
    held = gate.hold(p.connect(options="-c query_group=y"))
    client = p.wire(query_group="x")
    client.send(request_, b"" if request_[:1] == b"Q" else wire.execute() + wire.SYNC)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="second")
    assert (p.running("first"), db.active("pg_sleep(n)")) == (0, [])
    db.execute("UPDATE t SET n = 0")  # only a second run can see this
    gate.open()
    held.result()
    assert client.read_until().tags == tags
    assert actions(p) == [("too_slow", "hop(restart)")]


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t SELECT nextval('s') FROM pg_sleep(1)",
        "SELECT nextval('s'), pg_sleep(1)",
        "SELECT *, pg_sleep(1) FROM sneaky",
    ],
)
def test_a_hop_never_runs_a_side_effect_twice(db, proxy, gate, sql):
    db.execute("CREATE TABLE t (n int); CREATE SEQUENCE s; GRANT ALL ON s TO alice")
    db.execute("CREATE VIEW sneaky AS SELECT nextval('s')")
    p = proxy(hopping())
    held = gate.hold(p.connect(options="-c query_group=y"))
    assert p.connect(options="-c query_group=x").execute(sql).rowcount == 1
    assert db.value("SELECT last_value FROM s") == 1
    assert actions(p) == [("too_slow", "hop(pending)")]
    gate.open()
    held.result()


def test_a_write_that_could_not_hop_moves_when_there_is_room(db, proxy, gate):
    p = proxy(hopping())
    occupant = p.connect(options="-c query_group=y")
    occupying = gate.hold(occupant)
    moving = gate.hold(p.connect(options="-c query_group=x"))
    p.wait_for_log(r"hop\(pending\)")
    occupant.cancel_safe()
    p.wait_for_metric("pgwlm_queue_running", 0, queue="first")
    assert p.running("second") == 1
    gate.open()
    assert moving.result().rowcount == 1
    assert isinstance(occupying.exception(), psycopg.errors.QueryCanceled)


def test_a_hop_with_nowhere_to_go_cancels(proxy):
    client = proxy(hopping(target_label="z")).connect(options="-c query_group=x")
    with pytest.raises(psycopg.errors.QueryCanceled, match=r'"too_slow" in queue "first".*ran out'):
        client.execute("SELECT pg_sleep(60)")


def test_the_timeout_hops_reads_and_cancels_writes_and_functions(db, proxy):
    db.execute("CREATE TABLE t (n int)")
    first = queue("first", 1, label="x", extra="max_execution_time = 100")
    p = proxy(first + queue("second", 1, label="x") + queue("rest", 1))
    client = p.connect(options="-c query_group=x")

    def run_past_the_timeout(sql):
        before = actions(p)
        with db.admin.transaction():
            db.execute("LOCK t")
            run = background(client.execute, sql)
            wait_until(lambda: actions(p) != before, "the timeout")
        run.result()

    run_past_the_timeout("SELECT pg_sleep(0) FROM t")
    with pytest.raises(psycopg.errors.QueryCanceled, match='"max_execution_time" in queue "first"'):
        client.execute("INSERT INTO t SELECT 1 FROM pg_sleep(60)")
    run_past_the_timeout("SELECT random() FROM t")
    run_past_the_timeout("CREATE TEMP TABLE copied AS SELECT 1 FROM t")
    db.execute("CREATE FUNCTION nap() RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(60)'")
    with pytest.raises(psycopg.errors.QueryCanceled, match="max_execution_time"):
        client.execute("SELECT nap()")
    hop = "hop(reassign)"
    assert [action for _, action in actions(p)] == [hop, "abort", hop, hop, "abort"]


def test_hops_raced_against_the_end_of_statements_leak_nothing(db, proxy):
    p = proxy(hopping("20ms").replace("query_concurrency = 1", "query_concurrency = 3", 1))

    def hopped_both_ways():
        return {"hop(reassign)", "hop(restart)"} <= {action for _, action in actions(p)}

    def run(seed):
        chance = random.Random(seed)
        client = p.wire(query_group="x")
        for number in range(400):
            if number >= 40 and hopped_both_ways():
                break
            client.send(wire.query(f"SELECT {number}, pg_sleep({chance.uniform(0.015, 0.04):.4f})"))
            if chance.random() < 0.05:
                client.close()
                client = p.wire(query_group="x")
            else:
                reply = client.read_until()
                assert (reply.tags, reply.rows) == ("TDCZ", [(str(number), "")])

    for each in [background(run, seed) for seed in range(4)]:
        each.result()
    assert hopped_both_ways()


def test_aborts_raced_against_commits_hit_nothing_else_and_hide_nothing(db, proxy):
    db.execute("CREATE TABLE t (n int)")
    too_slow = rule("too_slow", "abort", "query_execution_time > 5ms")
    p = proxy(queue("raced", 10, too_slow, label="raced") + queue("safe", 10))
    acknowledged, aborted = set(), set()

    def race(worker):
        chance = random.Random(worker)
        client = p.wire()
        number = worker
        while len(aborted) < 1000 or len(acknowledged) < 200:
            number += 5
            pause = f"pg_sleep({chance.uniform(0, 0.03):.4f})"
            sql = f"/* query_group='raced' */ INSERT INTO t SELECT {number} FROM {pause}"
            request = wire.query(sql) if number % 2 else wire.extended(sql) + wire.SYNC
            reply = client.exchange(request, wire.query("SELECT pg_sleep(0.003)"))
            assert reply.sqlstate in (None, "57014")
            (aborted if reply.error else acknowledged).add(number)
            assert client.read_until().error is None

    for each in [background(race, worker) for worker in range(5)]:
        each.result(100)
    assert sorted(row[0] for row in db.rows("SELECT n FROM t")) == sorted(acknowledged)
    assert "came too late" in p.settled_log()
