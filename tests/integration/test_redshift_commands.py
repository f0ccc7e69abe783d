"""CANCEL, pg_last_query_id() and enable_result_cache_for_session."""

import psycopg
import pytest

from tests.harness import wait_until, wire

POLICY = """
[[queue]]
name = "narrow"
query_group = ["narrow"]
query_concurrency = 1

[[queue]]
name = "rest"
query_concurrency = 5
cache_max_time = "1h"
"""
POOLED = 'pool_mode = "transaction"\npool_size = {}\n' + POLICY
LAST = "SELECT pg_last_query_id()"
SLEEP = wire.query("SET query_group = narrow; SELECT pg_sleep(60)")


def value(client, sql):
    reply = client.query(sql)
    assert reply.error is None, reply.error
    return reply.rows[0][0]


def recording(db, proxy, policy=POLICY):
    db.install()
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 50) n")
    p = proxy(policy)
    wait_until(lambda: db.rows("TABLE wlm.service_classes"), "the store")
    return p


def test_cancel_stops_a_running_or_waiting_statement_with_its_message(db, proxy):
    p = recording(db, proxy)
    running, waiting, caller = p.wire(), p.wire(), p.wire(options="-c query_group=narrow")
    running.send(SLEEP)
    wait_until(lambda: db.active("pg_sleep"))
    message = "it's $pgwlm$ trop long, désolé"
    quoted = message.replace("'", "''")
    for cancel in (
        wire.query(f"cancel {waiting.pid} '{quoted}';"),
        wire.extended(f"CANCEL {waiting.pid} $${message}$$") + wire.SYNC,
    ):
        waiting.send(SLEEP)
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="narrow")
        reply = caller.exchange(cancel)  # though its own queue is full
        assert (reply[-2].body, reply.notices) == (b"CANCEL\0", [])
        error = waiting.read_until().error
        assert (error["C"], error["M"]) == ("57014", message)
    reply = caller.query(f"RESET query_group; CANCEL {running.pid}; SELECT 1")
    assert [each.body for each in reply if each.tag == "C"] == [
        b"RESET\0",
        b"CANCEL\0",
        b"SELECT 1\0",
    ]
    error = running.read_until().error
    ended = running.query(
        "SELECT query_id, status FROM sys_query_history WHERE query_id = pg_last_query_id()"
    )
    assert ended.rows[0][1] == "canceled"
    assert error["M"] == f"Query ({ended.rows[0][0]}) cancelled on user's request"


def test_cancel_has_the_servers_permissions_and_says_what_is_wrong(db, proxy):
    p = proxy(POLICY)
    running, waiting, bob = p.wire(), p.wire(), p.wire(db.role("bob"))
    running.send(SLEEP)
    wait_until(lambda: db.active("pg_sleep"))
    waiting.send(SLEEP)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="narrow")
    refusal = db.wire("bob").query(f"SELECT pg_cancel_backend({running.pid})").error
    admin = p.wire("postgres")
    admin.query("SET ROLE bob")
    for caller in (bob, admin):
        for target in (running, waiting):
            error = caller.query(f"CANCEL {target.pid} 'denied'").error
            assert (error["C"], error["M"], "W" in error) == ("42501", refusal["M"], False)
    for pid in (2**31 - 1, 10**15):
        reply = bob.query(f"CANCEL {pid}")
        assert (reply.tags, reply.error["M"]) == ("EZ", f"Session {pid} does not exist")
    for bad in ("CANCEL", "CANCEL all", "CANCEL 1.5", "CANCEL -1", "CANCEL 1 why", "CANCEL '1'"):
        assert "CANCEL takes a pid" in bob.query(bad).error["M"], bad
    assert bob.query("SELECT 1 AS cancel").rows == [("1",)]

    admin.query("RESET ROLE; BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert admin.query(f"CANCEL {waiting.pid}").error is None
    assert waiting.read_until().sqlstate == "57014"
    db.execute(f"SELECT pg_cancel_backend({running.pid})")
    assert "user request" in running.read_until().error["M"]


def test_cancel_follows_a_client_to_another_backend(db, proxy):
    p = proxy(POOLED.format(2))
    *idle, moved, caller = (p.wire() for _ in range(4))
    moved.send(SLEEP)
    wait_until(lambda: db.active("pg_sleep"))
    assert db.value("SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'") != moved.pid
    assert caller.query(f"CANCEL {moved.pid} 'enough'").tags == "CZ"
    assert moved.read_until().error["M"] == "enough"
    assert [value(each, "SELECT 1") for each in idle] == ["1", "1"]


def test_cancel_reaches_a_waiter_whose_backend_the_caller_has_taken(db, proxy):
    p = proxy(POOLED.format(2))
    running, waiting = p.wire(), p.wire()
    running.send(SLEEP)
    wait_until(lambda: db.active("pg_sleep"))
    waiting.send(SLEEP)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="narrow")
    assert p.wire().query(f"CANCEL {waiting.pid} 'enough'").error is None
    assert waiting.read_until().error["M"] == "enough"
    assert p.wire().query(f"CANCEL {running.pid} 'you too'").error is None
    assert running.read_until().error["M"] == "you too"


@pytest.mark.parametrize("policy", [POLICY, POOLED.format(1)], ids=["own", "shared"])
def test_the_last_query_id_is_each_clients_own(db, proxy, policy):
    p = recording(db, proxy, policy)
    first, second = p.wire(), p.wire()
    run = wire.bind((), "s") + wire.execute() + wire.SYNC
    for client in (first, second):
        assert client.exchange(wire.parse(LAST, "s"), wire.SYNC).error is None
    reply = first.query(LAST)
    assert (reply[0].body[2:].split(b"\0")[0], reply.rows) == (b"pg_last_query_id", [("-1",)])
    ids = {}
    for name, client in (("a", first), ("b", second), ("c", first)):
        client.query(f"SELECT count(*) AS {name} FROM t")
        for unnumbered in ("SELECT 1", "TABLE pg_am", "SET jit = off", "NOTIFY somebody"):
            client.query(unnumbered)
        ids[name] = value(client, LAST)
    for _ in range(2):
        assert [each.exchange(run).rows[0][0] for each in (first, second)] == [ids["c"], ids["b"]]
    assert p.metric("pgwlm_backends", state="pinned") == 0
    text = "SELECT querytxt FROM stl_query WHERE query = "
    assert value(second, f"{text} pg_last_query_id()") == "SELECT count(*) AS b FROM t"
    for name, number in ids.items():
        assert value(second, text + number) == f"SELECT count(*) AS {name} FROM t"

    both = f"SELECT n FROM t LIMIT 0; {LAST}"
    number = value(first, both)
    assert value(first, LAST) == number and value(second, text + number).endswith(LAST)
    pipeline = wire.extended("SELECT FROM t LIMIT 0") + run
    assert first.exchange(pipeline).rows == [(value(first, LAST),)] != [(number,)]
    assert first.query(f"{LAST}; {both}").sqlstate == "55000"

    beside = "SELECT pg_last_query_id() FROM t LIMIT 1"  # never from the cache
    assert len({value(first, beside) for _ in range(3)}) == 3
    first.query(f"PREPARE p AS {LAST}")
    first.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert value(first, f"{text} pg_last_query_id()").startswith(LAST + " FROM t")
    for _ in range(2):
        number = value(first, LAST)
        assert value(first, "EXECUTE p") == number
    first.query("SELECT n / 0 FROM t")
    assert first.exchange(run).sqlstate == "25P02"


def test_the_last_query_id_needs_no_schema_and_yields_to_a_users_function(db, proxy):
    client = proxy().wire()
    client.query("SELECT pg_sleep(0)")
    assert int(value(client, LAST)) > 0
    define = "CREATE FUNCTION pg_last_query_id() RETURNS text RETURN 'mine'"
    assert value(client, f"{define}; {LAST}") == "mine"
    assert value(client, LAST) == "mine"
    assert client.exchange(wire.extended(LAST), wire.SYNC).rows == [("mine",)]


def test_a_session_can_do_without_the_cache_and_a_hit_names_its_source(db, proxy):
    p = recording(db, proxy)
    name, count = "enable_result_cache_for_session", "SELECT count(*) FROM t"
    client = p.wire()

    def seen(reader=client):
        return value(reader, f"SHOW {name}"), value(reader, count)

    assert seen() == ("on", "50")
    source = value(client, LAST)
    db.execute("DELETE FROM t")
    assert client.query(f"SHOW {name}")[0].body[2:].startswith(name.encode() + b"\0")
    assert seen() == ("on", "50")
    assert p.wire().query(
        "SELECT source_query, result_cache_query_id, returned_bytes FROM svl_qlog JOIN"
        f" sys_query_history ON query_id = query WHERE substring = '{count}' ORDER BY starttime"
    ).rows == [(None, "0", "13"), (source, source, "13")]
    for off in ("TO off", "= false", "TO 'OFF'", "= 0"):
        client.query(f"SET {name} {off}")
        assert seen() == ("off", "0")
    assert seen(p.wire()) == ("on", "50")
    assert seen(p.wire(options=f"-c {name}=off")) == ("off", "0")
    client.query(f"RESET {name}")
    kept = seen()
    db.execute("INSERT INTO t VALUES (1)")
    assert seen() == kept and kept[0] == "on"
    client.query(f"BEGIN; SET LOCAL {name} = off")
    assert seen() == ("off", "1")
    client.query("ROLLBACK")
    assert value(client, f"SHOW {name}") == "on"
    with p.connect() as other, pytest.raises(psycopg.Error, match='"maybe" is not on or off'):
        other.execute(f"SET {name} = maybe")
        other.execute(count)
