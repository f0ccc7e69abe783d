"""A limit holds however a statement is dressed, and an error still never hides a commit."""

import pytest

from tests.harness import wire

QUEUE = """
[[queue]]
name = "q"
query_concurrency = 1
[[queue.rules]]
rule_name = "limit"
action = "abort"
predicate = "{}"
"""
SCHEMA = """
CREATE FUNCTION same(n int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN n; END';
CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"""
OVER = "generate_series(1, 11)"


def test_no_quick_statement_outruns_a_limit_on_rows(db, proxy, table):
    db.execute(SCHEMA)
    client = proxy(QUEUE.format("return_row_count > 10")).wire()
    insert = f"INSERT INTO t SELECT {OVER} RETURNING n"
    for request in [
        wire.query(f"SELECT 1; SELECT {OVER}"),
        wire.query(f"SET work_mem = '9MB'; SELECT {OVER}"),
        wire.query(f"BEGIN; SELECT {OVER}; COMMIT"),
        wire.query(f"INSERT INTO t VALUES (1); SELECT {OVER}"),
        wire.query(f"SELECT same(n) FROM {OVER} n"),
        wire.query(insert),
        wire.extended(insert) + wire.SYNC,
        wire.extended("SELECT 1") + wire.extended(f"SELECT {OVER}") + wire.SYNC,
    ]:
        reply = client.exchange(request)
        assert (reply.sqlstate, len(reply.rows), reply.status, table()) == ("57014", 10, "I", 0)
    assert client.query("SHOW work_mem").rows == [("4MB",)]
    reply = client.exchange(*map(wire.extended, ["BEGIN", f"SELECT {OVER}", "COMMIT"]), wire.SYNC)
    assert (reply.sqlstate, reply.status, client.query("ROLLBACK").status) == ("57014", "E", "I")
    client.query(f"DECLARE held CURSOR WITH HOLD FOR SELECT {OVER}")
    assert client.query("FETCH ALL FROM held").sqlstate == "57014"


def test_the_proxys_own_transaction_is_not_idle_while_its_client_reads_slowly(db, proxy, table):
    client = proxy(QUEUE.format("return_row_count > 1000000")).wire()
    client.query("SET idle_in_transaction_session_timeout = '100ms'")
    for rows in (3000, 4500, 6000):  # one of them ends within the sockets' buffers
        fill = f"INSERT INTO t SELECT generate_series(1, {rows}) RETURNING repeat('x', 1000)"
        client.send(wire.query(fill))
        db.execute("SELECT pg_sleep(0.4)")
        assert len(client.read_until().rows) == rows
    assert table() == 13500


def test_statements_within_a_limit_on_rows_end_as_they_would_directly(db, proxy, table):
    db.execute(SCHEMA)
    clients = [db.wire(), proxy(QUEUE.format("return_row_count > 10")).wire()]
    for sql in [
        "INSERT INTO t VALUES (1) RETURNING n",
        "INSERT INTO t VALUES (2); SELECT 1 / 0",
        "SELECT same(1); BEGIN",
        "ROLLBACK",
        "INSERT INTO once VALUES (1), (1) RETURNING n",
    ]:
        direct, proxied = [client.query(sql) for client in clients]
        assert proxied == direct
    assert table() == 2


@pytest.mark.parametrize("firing", ["SET CONSTRAINTS ALL IMMEDIATE", "COMMIT", "Sync"])
def test_a_limit_on_time_holds_for_deferred_triggers(db, proxy, table, firing):
    db.execute("""
        CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER x AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION nap()""")
    client = proxy(QUEUE.format("query_execution_time > 1")).wire()
    if firing == "Sync":
        client.send(wire.extended("INSERT INTO t VALUES (1)"), wire.FLUSH)
        client.read_until("C")
    else:
        assert client.query("BEGIN; INSERT INTO t VALUES (1)").error is None
    reply = client.exchange(wire.SYNC if firing == "Sync" else wire.query(firing))
    assert ('Rule "limit"' in reply.error["M"], table()) == (True, 0)
