"""The result cache."""

import psycopg
import pytest

from tests.harness import background, wait_until, wire
from tests.integration import differing

CACHING = '[[queue]]\nname = "q"\nquery_concurrency = 1\ncache_max_time = 60\n'
COUNT = "SELECT count(*) FROM t"


def hits(proxy):
    return proxy.metric("pgwlm_cache_hits_total")


def test_no_connection_gets_an_answer_that_is_not_its_own(db, proxy):
    differing.create(db)
    p = proxy(CACHING)
    for user, setup in differing.SITUATIONS:
        transcripts = []
        for endpoint in (db, p, p):
            client = differing.enter(endpoint.wire(user), setup)
            transcripts.append([client.exchange(each) for each in differing.REQUESTS])
            client.query("ROLLBACK")
        if "TEMP" in setup or "shadow" in setup:  # a temporary table's OID is in the description
            transcripts = [[reply.rows for reply in each] for each in transcripts]
        assert transcripts[0] == transcripts[1] == transcripts[2], setup
    assert hits(p) > 70
    for request in differing.UNREPEATABLE:
        assert p.wire().exchange(request).rows != p.wire().exchange(request).rows


def test_a_client_that_gets_only_hits_is_not_idle_to_the_server(db, proxy, table):
    client = proxy(CACHING).wire()
    client.query("SET idle_session_timeout = '2s'")
    for _ in range(25):
        assert client.query(COUNT).rows == [("0",)]
        db.execute("SELECT pg_sleep(0.1)")


def test_a_hit_takes_no_slot(db, proxy, gate):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(CACHING)
    p.connect().execute(COUNT)
    gate.hold(p.connect())
    assert p.connect().execute(COUNT).fetchone() == (1,)
    assert hits(p) == 1


def test_a_connection_sees_its_own_writes_and_everyone_sees_ddl(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    db.execute("CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (1)'")
    p = proxy(CACHING)
    reader, writer = p.connect(prepare_threshold=None), p.connect()
    admin = p.connect("postgres")
    for count, write in enumerate(
        ["INSERT INTO t VALUES (1)", "SELECT add()", "BEGIN; SELECT add(); COMMIT"], start=1
    ):
        assert reader.execute(COUNT).fetchone() == (count,)
        writer.execute(write)
        assert reader.execute(COUNT).fetchone() == (count,)
        assert writer.execute(COUNT).fetchone() == (count + 1,)
    admin.execute("REVOKE ALL ON t FROM PUBLIC")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        reader.execute(COUNT)


def test_an_entry_expires(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    client = proxy(CACHING.replace("60", "'200ms'")).connect()
    client.execute(COUNT)
    db.execute("INSERT INTO t VALUES (2)")
    wait_until(lambda: client.execute(COUNT).fetchone() == (2,))


def test_identical_statements_that_arrive_together_run_once(db, proxy, gate):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(CACHING)
    gate.hold(p.connect())
    clients = [p.connect() for _ in range(6)]
    runs = [background(each.execute, COUNT) for each in clients]
    asked = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'alice' AND query !~ 'RESET'"
    wait_until(lambda: db.value(asked) == 7 and p.waiting("q") == 1)
    clients[3].cancel_safe()
    assert isinstance(runs.pop(3).exception(), psycopg.errors.QueryCanceled)
    gate.open()
    assert [run.result().fetchone() for run in runs] == [(1,)] * 5
    assert (hits(p), p.metric("pgwlm_queries_total", outcome="completed")) == (4, 6)


def test_those_that_wait_for_an_identical_statement_keep_to_max_queue_time(db, proxy, gate):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(f"{CACHING}max_queue_time = '300ms'")
    clients = [p.wire() for _ in range(10)]
    for client in clients:  # so that the proxy has nothing left to ask of their backends
        assert client.query(f"{COUNT} WHERE n > 0").error is None
    gate.hold(p.connect())
    for client in clients:
        client.send(wire.query(f"{COUNT} WHERE n > 1"))
    other = p.wire()
    for _ in range(5):  # half of what they would wait one after another
        assert "max_queue_time" in other.query("DELETE FROM t").error["M"]
    assert not any(client.is_silent(0) for client in clients)
    assert all("max_queue_time" in client.read_until().error["M"] for client in clients)


def test_pipelined_requests_behind_a_hit_keep_their_order(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(f"{CACHING}settings = {{ cursor_tuple_fraction = 0.5 }}")
    reads = [wire.query(COUNT), wire.extended(COUNT) + wire.SYNC] * 2
    requests = [*reads, wire.query("INSERT INTO t VALUES (2)"), *reads, wire.query("DELETE FROM t")]
    transcripts = []
    for client in (db.wire(), p.wire()):
        client.send(*requests)
        transcripts.append([client.read_until() for _ in requests])
        db.execute("INSERT INTO t VALUES (1)")
    assert transcripts[0] == transcripts[1]
    assert hits(p) == 4


def test_a_result_that_a_reload_overtakes_is_not_kept(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(CACHING)
    with db.admin.transaction():
        db.execute("LOCK t")
        run = background(p.connect().execute, COUNT)
        p.wait_for_metric("pgwlm_queue_running", 1, queue="q")
        assert p.reload(CACHING.replace('"q"', '"renamed"'))
    assert run.result().fetchone() == (1,)
    assert p.metric("pgwlm_cache_bytes") == 0


def test_memory_stays_within_its_bounds(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(f'cache_memory = "100kB"\n{CACHING}cache_max_bytes = 20000')
    client = p.connect()
    for size in [*range(5000, 5100), 5099, 30000, 30000]:
        assert len(client.execute(f"SELECT repeat('x', {size}) FROM t").fetchone()[0]) == size
    assert hits(p) == 1
    assert 80_000 < p.metric("pgwlm_cache_bytes") <= 102_400


def test_a_hit_cannot_evade_a_row_limit(db, proxy):
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 3) AS n")
    client = proxy(f"{CACHING}max_rows_returned = 2").connect()
    for _ in range(2):
        with pytest.raises(psycopg.errors.QueryCanceled):
            client.execute("SELECT * FROM t")


def test_a_query_past_its_time_may_run_on_for_the_cache(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    p = proxy(f"{CACHING}max_elapsed_time = '200ms'\nmax_elapsed_time_for_caching = 60")
    client = p.connect()
    with db.admin.transaction():
        db.execute("LOCK t")
        with pytest.raises(psycopg.errors.QueryCanceled, match="max_elapsed_time"):
            client.execute(COUNT)
        assert p.running("q") == 1
    assert client.execute(COUNT).fetchone() == (1,)
    assert hits(p) == 1


def test_a_revoke_that_goes_straight_to_the_server_ends_the_hits(db, proxy, table):
    client = proxy('[[queue]]\nname = "q"\ncache_max_time = "1h"\n').wire()
    assert client.query("SELECT n FROM t").error is None
    db.execute("REVOKE ALL ON t FROM PUBLIC")
    wait_until(lambda: client.query("SELECT n FROM t").sqlstate == "42501")


def test_a_write_by_a_function_with_a_built_in_name_is_seen_and_a_reset_costs_no_hit(
    db, proxy, table
):
    db.execute("CREATE FUNCTION sign(text) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (1)'")
    p = proxy('[[queue]]\nname = "q"\ncache_max_time = "1h"\n')
    client, pooled = p.wire(), p.wire()
    p.wait_for_log("history is not being stored")
    for between in ("SELECT 1", "SELECT 1", "SELECT sign('a'::text)"):
        assert client.query("SELECT count(*) FROM t").rows == [("0",)]
        pooled.query("DISCARD ALL")
        client.query(between)
    assert client.query("SELECT count(*) FROM t").rows == [("1",)]
    assert p.metric("pgwlm_cache_hits_total") == 2
