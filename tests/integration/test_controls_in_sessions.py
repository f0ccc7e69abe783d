"""Refusing on estimates, the wait notice, and the cache and replicas inside a transaction."""

import psycopg
import pytest

from tests.harness import background, wait_until, wire
from tests.harness.policy import rule
from tests.integration import differing
from tests.integration.monitoring import firings, watched
from tests.integration.test_cache import CACHING, COUNT, hits
from tests.integration.test_replicas import SCALING, site  # noqa: F401

CARTESIAN = rule("cartesian", "refuse", "nested_loop_join_row_count > 1e6")
JOIN = "SELECT a.n FROM big a, big b"


@pytest.fixture
def big(db):
    db.execute("""
        CREATE TABLE big AS SELECT generate_series(1, 2000) n; CREATE TABLE t (n int);
        CREATE SCHEMA small; CREATE TABLE small.big AS SELECT 1 AS n; ANALYZE big, small.big;
        GRANT USAGE ON SCHEMA small TO PUBLIC; GRANT SELECT ON small.big TO PUBLIC""")


def test_a_cartesian_join_is_refused_before_anything_of_it_runs(db, proxy, big):
    client = proxy(watched(CARTESIAN)).wire()
    for number in range(60):  # being quick so far is no excuse
        assert client.query(f"{JOIN} LIMIT {number}").error is None
    for request in (
        wire.query(f"{JOIN} LIMIT 4000000"),
        wire.query(f"{JOIN} LIMIT 4000000"),
        wire.extended(f"{JOIN} LIMIT $1", [b"4000000"]) + wire.SYNC,
        wire.query(f"COPY ({JOIN}) TO STDOUT (FORMAT csv)"),
        wire.query(f"SET query_group = 'x'; SET statement_timeout = 0; {JOIN}"),
        wire.query(f"SET search_path = small; SET search_path = public; {JOIN};"),
        wire.query(f"INSERT INTO t VALUES (1); select 1; {JOIN}"),
        wire.query(f"EXPLAIN (ANALYZE, BUFFERS) {JOIN}"),
        wire.query(f"CREATE TEMP TABLE copy AS {JOIN}"),
        wire.query(f"begin; {JOIN}; commit"),
    ):
        reply = client.exchange(request)
        assert (reply.tags, reply.sqlstate) == ("EZ", "57014"), request
        assert "estimates that the query will compare 4 million pairs" in reply.error["D"]
    assert reply.status == "E" and client.query("ROLLBACK; SHOW search_path").rows[0] != ("small",)
    client.query("BEGIN")
    assert client.query(f"SET LOCAL work_mem = '9MB'; {JOIN}").sqlstate == "57014"
    client.query("ROLLBACK")
    client.query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert client.query(f"{JOIN} LIMIT 4000000").sqlstate == "57014"
    client.query("ROLLBACK")
    assert db.value("SELECT count(*) FROM t") == 0
    assert client.query(f"EXPLAIN {JOIN}").error is None
    assert len(client.query(f"SET search_path = small; {JOIN}").rows) == 1


def test_estimating_the_parts_of_a_string_changes_nothing_for_the_client(db, proxy, big):
    strings = [
        "SET TimeZone = 'Asia/Tokyo'; SET app.x = 1; SELECT count(*) FROM big; SELECT oops",
        "SHOW TimeZone",
        "BEGIN; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM big; COMMIT",
        "BEGIN",
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM big",
        "SET nonsense = 1; SELECT count(*) FROM big",
        "ROLLBACK",
        "BEGIN; SELECT 1; COMMIT; BEGIN",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM big; COMMIT",
        "CREATE TEMP SEQUENCE s; COPY (SELECT nextval('s') FROM small.big) TO STDOUT",
        "COPY (SELECT nextval('s') FROM small.big) TO STDOUT",
    ]
    direct, proxied = db.wire(), proxy(watched(CARTESIAN)).wire()
    for each in strings:
        assert proxied.query(each) == direct.query(each), each


def test_an_observed_refusal_lets_the_statement_run(proxy, big):
    p = proxy(watched(CARTESIAN), "--observe")
    assert p.connect().execute(f"SELECT count(*) FROM ({JOIN}) j").fetchone() == (4_000_000,)
    assert firings(p, "cartesian") == 1 and "rule would have acted" in p.log()


def test_the_wait_notice_counts_those_ahead_and_respects_client_min_messages(proxy, table, gate):
    p = proxy("wait_notice_after = '10ms'\n[[queue]]\nname = 'q'\nquery_concurrency = 1")
    quiet, told = p.wire(options="-c client_min_messages=warning"), p.wire()
    gate.hold(p.connect())
    quiet.send(wire.query(COUNT))
    wait_until(lambda: p.waiting("q"))
    told.send(wire.query(COUNT))
    assert "with 1 waiting ahead of it and 1 running" in told.read_until("N").notices[0]["M"]
    gate.open()
    assert quiet.read_until("Z").tags == told.read_until("Z").tags == "TDCZ"


def test_reads_in_transactions_get_the_answers_of_their_own_backend(db, proxy):
    differing.create(db)
    p = proxy(CACHING)
    for user, setup in [*differing.SITUATIONS[:-3], differing.SITUATIONS[-1]]:
        transcripts = []
        for endpoint in (db, p, p):
            client = differing.enter(endpoint.wire(user), setup)
            transcripts.append([])
            for each in differing.REQUESTS:
                client.query("BEGIN")
                transcripts[-1].append(client.exchange(each))
                client.query("ROLLBACK")
        assert transcripts[0] == transcripts[1] == transcripts[2], setup
    assert hits(p) > 70


def test_a_transaction_is_served_only_while_it_reads_committed_and_has_not_written(db, proxy):
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    db.execute("CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (1)'")
    p = proxy(CACHING + rule("slow", "abort", "query_execution_time > 60"))

    def count(client, *before):
        for each in before:
            client.execute(each)
        return client.execute(COUNT).fetchone()[0]

    other = p.connect()
    assert count(other) == 1
    db.execute("INSERT INTO t VALUES (1)")  # so a count of 1 can only be the cache's
    tool = p.connect(autocommit=False, prepare_threshold=None)
    for _ in range(2):
        assert count(tool, "select pg_catalog.version()", "select current_schema()") == 1
        assert tool.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
        tool.commit()
    assert count(tool, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ") == 2
    tool.rollback()
    assert (count(tool, "SELECT add()"), count(tool), count(other)) == (3, 3, 1)
    tool.commit()
    assert count(tool) == 3


def test_a_replica_serves_a_transaction_and_leaves_it_open_or_failed(site):  # noqa: F811
    s = site(f"wait_notice_after = 0\n{SCALING}")
    client, direct = s.wire(), s.db.wire()
    late_error = "SELECT 1 / (3000 - g) FROM t, generate_series(1, 3000) g WHERE n = 1"
    for each in ("BEGIN", differing.PLAIN, COUNT, late_error, COUNT, "COMMIT", "BEGIN", COUNT):
        assert client.query(each) == direct.query(each), each
    assert s.served() == 4
    assert client.query("SHOW transaction_isolation").status == "T"
    s.gate.open()
    client.query("UPDATE t SET n = 7")
    gate = s.db.gate()
    gate.hold(s.proxy.connect("postgres"))
    after_write = background(client.query, "SELECT max(n) FROM t")
    wait_until(lambda: s.proxy.waiting("q"))
    gate.open()
    assert after_write.result(20).rows == [("7",)] and s.served() == 4
