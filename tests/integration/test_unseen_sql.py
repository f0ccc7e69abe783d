"""The proxy's own questions and settings change nothing that a client can see."""

import psycopg
import pytest

from tests.harness import wait_until, wire

PLAN_RULE = """
[[queue]]
name = "q"
query_concurrency = 1
[[queue.rules]]
rule_name = "plan"
predicate = "scan_row_count > 1000000"
action = "log"
"""
BI = """
[[queue]]
name = "bi"
query_group = "bi"
query_concurrency = 1
settings = { statement_timeout = "1min", jit = "off", temp_tablespaces = "pg_default" }
[[queue]]
name = "rest"
query_concurrency = 1
"""
IN_BI = "/* query_group='bi' */ SELECT 1"


def test_a_function_that_the_planner_folds_writes_once(db, proxy, table):
    db.execute("""
        CREATE FUNCTION note() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING 1';
        CREATE FUNCTION noted() RETURNS int LANGUAGE plpgsql IMMUTABLE
            AS 'BEGIN RETURN note(); END';
        CREATE SEQUENCE s;
        CREATE FUNCTION next() RETURNS int LANGUAGE plpgsql IMMUTABLE
            AS $$BEGIN RETURN nextval('s'); END$$""")
    client = proxy(PLAN_RULE).wire()
    for count, begin in enumerate(("SELECT 1", "BEGIN"), 1):
        client.query(begin)
        assert client.query(f"SELECT noted(), next(), {count} FROM t LIMIT 0").error is None
        client.query("COMMIT")
        assert (table(), db.value("SELECT last_value FROM s")) == (count, count)


def test_plans_leave_no_constants_in_the_statistics(new_db, proxy):
    db = new_db(
        {"shared_preload_libraries": "pg_stat_statements", "pg_stat_statements.track": "all"}
    )
    db.execute("CREATE EXTENSION pg_stat_statements")
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 2000) n; ANALYZE t")
    p = proxy(PLAN_RULE.replace("scan_row_count", "nested_loop_join_row_count"), db=db)
    client = p.connect()
    heavy = "SELECT pg_sleep(1.1), count(*) FROM t a, t b WHERE a.n < b.n AND a.n::text <> 'S01'"
    client.execute(f"{heavy} AND b.n > %s AND b.n <> ALL (%s) AND %s", [0, [1, 2], True])
    p.wait_for_log('rule="plan"')
    assert db.rows("SELECT query FROM pg_stat_statements WHERE strpos(query, 'S0' || 1) > 0") == []
    assert client.execute("SELECT count(*) FROM pg_prepared_statements").fetchone() == (0,)


def test_a_plan_that_fails_leaves_no_constants_in_the_servers_log(db, proxy, table):
    client, locker = proxy(PLAN_RULE).wire(), db.wire()
    locker.query("BEGIN; LOCK t")
    client.send(wire.query("UPDATE t SET n = 7654321"))
    wait_until(lambda: db.rows("SELECT FROM pg_stat_activity WHERE query ^@ 'UPDATE t'"))
    locker.query("COMMIT")
    assert (client.read_until().error, "7654321" in db.cluster.log()) == (None, False)


def test_set_transaction_still_comes_first(db, proxy):
    db.install()
    db.execute("CREATE TABLE service_classes AS SELECT 'mine' AS name")
    client = proxy(BI).wire(options="-c query_group=bi")
    client.query("SET temp_tablespaces = ''")
    client.query("BEGIN")
    sql = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT name FROM service_classes"
    assert client.query(sql).rows == [("mine",)]


def test_a_users_own_table_is_never_answered_with_the_proxys_rows(db, proxy):
    db.install()
    db.execute("""
        CREATE SCHEMA tenant; GRANT ALL ON SCHEMA tenant TO PUBLIC;
        CREATE FUNCTION enter() RETURNS text LANGUAGE sql
            AS $$SELECT set_config('search_path', 'tenant', false)$$""")
    p = proxy(BI)
    db.execute("CREATE TABLE tenant.service_classes AS SELECT 'mine' AS name")
    db.execute("GRANT SELECT ON tenant.service_classes TO PUBLIC")
    assert p.wire().query("SELECT enter(); SELECT name FROM service_classes").rows[1:] == [
        ("mine",)
    ]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        (["SET statement_timeout = '1min'"], "1min"),
        (["SELECT set_config('statement_timeout', '1min', false)"], "1min"),
        (["DO $$BEGIN SET statement_timeout = '1min'; END$$"], "1min"),
        (["BEGIN", "SET statement_timeout = '1min'", IN_BI, "COMMIT"], "1min"),
        (["BEGIN", IN_BI, "SET statement_timeout = '1min'", "COMMIT"], "1min"),
        (["BEGIN", "SET statement_timeout = '1min'", "ROLLBACK"], "0"),
        (["BEGIN", "SET LOCAL statement_timeout = '1min'", IN_BI, "COMMIT"], "0"),
        (["BEGIN; SAVEPOINT a", "SET statement_timeout = '1min'", "ROLLBACK TO a; COMMIT"], "0"),
        (["SET statement_timeout FROM CURRENT"], "0"),
        (["SET statement_timeout = '2min'", IN_BI, "RESET ALL", IN_BI], "0"),
    ],
)
def test_a_clients_set_lasts_as_it_would_directly_even_if_it_equals_the_queues(proxy, steps, kept):
    client = proxy(BI).wire()
    for sql in (IN_BI, *steps):
        assert client.query(sql).error is None
    assert client.query("SELECT current_setting('statement_timeout')").rows == [(kept,)]


def test_a_definition_captures_the_clients_value_and_not_the_queues(db, proxy):
    client = proxy(BI).connect(options="-c query_group=bi")
    assert client.execute("SELECT current_setting('jit')").fetchone() == ("off",)
    client.execute(
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql SET jit FROM CURRENT AS 'SELECT 1'"
    )
    assert db.value("SELECT proconfig FROM pg_proc WHERE proname = 'f'") == ["jit=on"]


def test_a_parameter_may_name_the_query_group(proxy):
    client = proxy(BI).connect()
    for binary in ("%t", "%b"):
        with client.transaction():
            client.execute(f"SELECT set_config({binary}, %s, true)", ["Query_Group", "bi"])
            shown = client.execute(
                "SELECT current_setting(%s), current_setting('jit')", ["query_group"]
            )
            assert shown.fetchone() == ("bi", "off")
    with pytest.raises(psycopg.errors.UndefinedObject):  # its value is also the client's to see
        client.execute("SELECT %(name)s::text, current_setting(%(name)s)", {"name": "query_group"})
