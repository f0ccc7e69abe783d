"""Ctrl-C and pg_cancel_backend."""

from contextlib import nullcontext

import psycopg
import pytest

from tests.harness import background, wait_until, wire

ONE_SLOT = '[[queue]]\nname = "q"\nquery_concurrency = 1\n'
INSERT = "INSERT INTO t VALUES (1)"
BY_NAME = "FROM pg_stat_activity a WHERE application_name = 'it'"


@pytest.mark.parametrize("parameters", [None, [1]], ids=["simple", "extended"])
def test_cancelling_a_waiting_insert(proxy, gate, table, parameters):
    p = proxy(ONE_SLOT)
    held = gate.hold(p.connect())
    client = p.connect()
    sql = "INSERT INTO t VALUES (%s)" if parameters else INSERT
    waiting = background(client.execute, sql, parameters)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    client.cancel_safe()
    with pytest.raises(psycopg.errors.QueryCanceled):
        waiting.result()
    gate.open()
    held.result()
    assert client.execute("SELECT count(*) FROM t").fetchone() == (0,)


def test_pg_cancel_backend_reaches_a_waiting_statement_if_the_server_allows(db, proxy, gate, table):
    p = proxy(ONE_SLOT)
    gate.hold(p.connect())
    waiter, caller, stranger = (
        p.wire(application_name="it"),
        p.connect(),
        p.wire(db.role("stranger")),
    )
    for call, parameters in (
        (f"/* a tool */ select pg_catalog.PG_CANCEL_BACKEND({waiter.pid}) AS done;", None),
        (f"SELECT pg_cancel_backend(('{waiter.pid}'::int4))", None),
        ("SELECT pg_cancel_backend(%s)", [waiter.pid]),
        (f"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE pid = {waiter.pid}", None),
        (f"SELECT bool_and(pg_cancel_backend(a.pid)) {BY_NAME} AND %s", [True]),
        (f"SELECT * FROM pg_cancel_backend((SELECT pid {BY_NAME}))", None),
        (f'SELECT true {BY_NAME} AND "pg_cancel_backend"(pid + 0); SELECT 2', None),
        (f"SELECT pg_cancel_backend({waiter.pid}); ROLLBACK", None),
    ):
        waiter.send(wire.query(INSERT), wire.query("SELECT 1"))
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
        with nullcontext() if parameters is None else caller.transaction():
            assert caller.execute(call, parameters).fetchall() == [(True,)]
        assert waiter.read_until().sqlstate == "57014"
        assert waiter.read_until().rows == [("1",)]

    waiter.send(wire.query(INSERT))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    call = f"SELECT pg_cancel_backend({waiter.pid})"
    assert stranger.query(call).sqlstate == "42501"
    db.execute("CREATE FUNCTION pg_cancel_backend(int) RETURNS bool RETURN true")
    stranger.query("SET search_path = public, pg_catalog; BEGIN")
    assert stranger.query(call).rows == [("t",)]
    assert stranger.query("SELECT 1").error is None
    gate.open()
    assert (waiter.read_until().error, table()) == (None, 1)


def test_only_the_statement_that_missed_the_signal_is_cancelled(db, proxy, table):
    p = proxy(ONE_SLOT.replace("= 1", "= 2"))
    first, second = db.gate(), db.gate()
    first.hold(p.connect())
    waiter, caller = p.wire(), p.wire()
    assert caller.query("SELECT pg_cancel_backend(NULL)").rows == [(None,)]
    caller.send(wire.query(f"SELECT pg_cancel_backend({waiter.pid}); {second.sql}"))
    second.wait()
    waiter.send(wire.query(INSERT))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    second.open()
    assert (waiter.read_until().error, caller.read_until().error, table()) == (None, None, 1)


def test_a_stored_cancel_call_keeps_its_text_and_a_prepared_one_works(db, proxy, gate, table):
    p = proxy(ONE_SLOT)
    waiter, caller = p.wire(), p.wire()
    caller.query("CREATE VIEW v AS SELECT pg_cancel_backend(1)")
    assert "set_config" not in db.value("SELECT pg_get_viewdef('v')")
    caller.query("PREPARE stop(int) AS SELECT pg_cancel_backend($1)")
    p.reload('[[queue]]\nname = "free"\nstatement_kind = "execute"\n' + ONE_SLOT)
    gate.hold(p.connect())
    waiter.send(wire.query(INSERT))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    assert caller.query(f"EXECUTE stop({waiter.pid})").rows == [("t",)]
    assert waiter.read_until().sqlstate == "57014"


def test_a_held_cursor_whose_commit_or_fetch_is_cancelled_while_it_waits(db, proxy):
    p = proxy(ONE_SLOT)
    client, other = p.wire(), p.connect()
    declare = "DECLARE c CURSOR WITH HOLD FOR SELECT generate_series(1, 5000)"

    def cancelled(sql):
        gate = db.gate()
        held = gate.hold(other)
        client.send(wire.query(sql))
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
        client.cancel()
        reply = client.read_until()
        gate.open()
        held.result()
        return reply.sqlstate, reply.status

    client.query("BEGIN; CREATE TABLE t ()")
    client.query(declare)
    assert cancelled("COMMIT") == ("57014", "I")
    assert db.value("SELECT to_regclass('t')") is None

    client.query(declare)
    assert cancelled("FETCH c") == ("57014", "I")
    assert client.query("FETCH c").rows == [("1",)]


def test_a_slow_cancel_cannot_hit_the_next_statement(db, proxy, gate, tcp_relay):
    relay = tcp_relay(db.port)
    p = proxy(ONE_SLOT, via=relay)
    p.wait_for_log("history is not being stored")  # it has made all its own connections
    client = p.wire()
    client.send(wire.query(gate.sql), wire.query("SELECT pg_sleep(0.5)"))
    gate.wait()
    relay.connect_delay, before = 0.3, relay.accepted
    cancelling = background(client.cancel)
    wait_until(lambda: relay.accepted > before, "the cancel to be on its way")
    gate.open()
    client.read_until()
    assert client.read_until().error is None
    cancelling.result()


def test_a_cancel_during_the_proxys_own_settings_shows_as_a_cancel(db, proxy, tcp_relay):
    relay = tcp_relay(db.port)
    p = proxy(ONE_SLOT + 'settings = { work_mem = "7MB" }', via=relay)
    client = p.wire()
    relay.stall()
    client.send(wire.query("SELECT pg_sleep(60)"))
    p.wait_for_metric("pgwlm_queue_running", 1, queue="q")
    client.cancel()
    relay.resume()
    assert client.read_until().sqlstate == "57014"
    assert client.query("SELECT current_setting('work_mem')").rows == [("7MB",)]


def test_cancels_at_the_moment_of_admission_lose_no_slot(proxy):
    p = proxy(ONE_SLOT)

    def run(pause):
        client = p.wire()
        for _ in range(30):
            for sql in ("BEGIN", "DECLARE c CURSOR FOR SELECT generate_series(1, 9)", "FETCH c"):
                assert client.query(sql).error is None
            client.send(wire.query(f"SELECT pg_sleep({pause})"))
            client.cancel()
            assert client.read_until().sqlstate in (None, "57014")
            assert client.query("ROLLBACK").status == "I"

    for each in [background(run, pause) for pause in (0, 0.002, 0.005)]:
        each.result()
