"""Redshift's sys_ views, and those of texts, alerts and steps."""

import psycopg
import pytest

from pgwlm.sql.lexer import names
from tests.harness import background, wait_until

POLICY = """
[[queue]]
name = "narrow"
query_group = ["narrow"]
query_concurrency = 1
cache_max_time = "1h"
rules = [
    { rule_name = "loops", predicate = ["nested_loop_join_row_count > 1e9"], action = "log" },
    { rule_name = "many", predicate = ["return_row_count > 1000"], action = "abort" },
]

[[queue]]
name = "rest"
query_concurrency = 5
"""
VIEWS = names(
    """
    sys_query_history sys_query_text sys_query_detail stl_querytext stl_utilitytext stl_ddltext
    svl_statementtext svl_qlog stl_error stl_alert_event_log svl_query_report stl_scan
    stv_exec_state
    """
)


@pytest.fixture
def p(db, proxy):
    db.install()
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 50) n; ANALYZE t")
    started = proxy(POLICY)
    wait_until(lambda: db.rows("TABLE wlm.service_classes"), "the store")
    return started


def narrow(p):
    return p.connect(options="-c query_group=narrow")


def test_each_statement_shows_as_it_went_and_only_to_its_user(db, p, gate):
    alice, reader = narrow(p), p.connect()
    long = "SELECT " + ", ".join(f"n AS é{at}" for at in range(45)) + " FROM t"
    loop = "SELECT count(*) FROM t a, t b WHERE a.n < b.n"
    for sql in (long, loop, loop, "CREATE TABLE u ()", "NOTIFY somebody"):
        alice.execute(sql)
    for sql in ("SELECT n / 0 FROM t", "SELECT generate_series(1, 2000000) FROM t"):
        with pytest.raises(psycopg.Error):
            alice.execute(sql)
    running = gate.hold(alice)
    waiting = background(narrow(p).execute, "DELETE FROM t")
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="narrow")

    def rows(sql):
        return reader.execute(sql).fetchall()

    history = rows(
        "SELECT query_id, query_type, status, result_cache_hit, error_message LIKE '%many%'"
        " FROM sys_query_history WHERE query_label = 'narrow' ORDER BY start_time"
    )
    assert [row[1:] for row in history] == [
        ("SELECT", "success", False, None),
        ("SELECT", "success", False, None),
        ("SELECT", "success", True, None),
        ("DDL", "success", False, None),
        ("UTILITY", "success", False, None),
        ("SELECT", "failed", False, None),
        ("SELECT", "failed", False, True),
        ("SELECT", "running", False, None),
        ("DELETE", "queued", False, None),
    ]
    first, looped, *_, held, queued = [row[0] for row in history]
    whole = "SELECT listagg(text) WITHIN GROUP (ORDER BY sequence), count(*), max(len(text))"
    assert rows(f"{whole} FROM stl_querytext WHERE query = {first}") == [(long, 3, 200)]
    assert rows(f"SELECT text FROM stl_querytext WHERE query = {queued}") == [("DELETE FROM t",)]
    assert rows(f"SELECT text FROM sys_query_text WHERE query_id = {first}") == [(long,)]
    assert rows("SELECT text FROM stl_ddltext") == [("CREATE TABLE u ()",)]
    assert rows("SELECT text FROM stl_utilitytext") == [("NOTIFY somebody",)]
    assert rows(f"SELECT substring, aborted FROM svl_qlog WHERE query = {first}") == [
        (long[:60], 0)
    ]
    assert rows("SELECT error LIKE '%many%' FROM stl_error") == [(True,)]
    assert rows("SELECT query, event FROM stl_alert_event_log") == [
        (looped, "Nested Loop Join in the query plan")
    ]
    assert rows(
        "SELECT input_rows, output_rows, s.rows_pre_filter, r.rows, duration = elapsed_time"
        " FROM sys_query_detail JOIN stl_scan s ON query_id = query"
        f" JOIN svl_query_report r USING (query) WHERE query = {first}"
    ) == [(50, 50, 50, 50, True)]
    assert rows(
        "SELECT max(abs(datediff(us, queue_start_time, queue_end_time) - total_queue_time)) < 5"
        " FROM stl_wlm_query"
    ) == [(True,)]
    assert rows(f"SELECT query FROM stv_exec_state WHERE query IN ({held}, {queued})") == [(held,)]

    bob = p.connect(db.role("bob"))
    for view in VIEWS:
        user = "user_id" if view.startswith("sys_") else "userid"
        assert rows(f"SELECT FROM {view} LIMIT 1"), view
        assert not bob.execute(f"SELECT FROM {view} WHERE {user} <> current_user_id").fetchall()
    gate.open()
    running.result(), waiting.result()


def test_a_resize_shows_until_the_statements_from_before_it_end(db, proxy, gate):
    db.install()
    policy = "[[queue]]\nname = 'q'\nquery_concurrency = {}\nmemory_percent_to_use = 100"
    p = proxy(policy.format(3), "--memory", "60MB")
    admin = p.connect("postgres")

    def sizes():
        return admin.execute(
            "SELECT num_query_tasks, target_num_query_tasks, query_working_mem,"
            " target_query_working_mem FROM stv_wlm_service_class_config WHERE name = 'q'"
        ).fetchall()

    running = [gate.hold(p.connect()) for _ in range(2)]
    wait_until(lambda: sizes() == [(3, 3, 20, 20)], "the first sizes")
    assert p.reload(policy.format(1))
    wait_until(lambda: sizes() == [(2, 1, 20, 60)], "the resize")
    gate.open()
    for each in running:
        each.result()
    wait_until(lambda: sizes() == [(1, 1, 60, 60)], "the new sizes")


def test_statements_of_one_transaction_share_an_xid(p):
    client = p.wire()
    for sql in (
        *("NOTIFY a", "BEGIN", "NOTIFY b", "SAVEPOINT s", "ROLLBACK TO s", "NOTIFY c"),
        *("COMMIT AND CHAIN", "NOTIFY d", "ROLLBACK", "BEGIN; NOTIFY e", "NOTIFY f", "COMMIT"),
        "NOTIFY g",
    ):
        assert client.query(sql).error is None
    assert client.query(
        "SELECT listagg(right(text, 1)) WITHIN GROUP (ORDER BY starttime)"
        " FROM stl_utilitytext GROUP BY xid ORDER BY xid"
    ).rows == [("a",), ("bc",), ("d",), ("ef",), ("g",)]


def test_a_plan_that_was_fetched_for_its_cost_gives_scan_counts(db, proxy, gate):
    db.install()
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 50) n; ANALYZE t")
    p = proxy("short_query_queue = true\n[[queue]]\nname = 'q'\nquery_concurrency = 1")
    wait_until(lambda: db.rows("TABLE wlm.service_classes"), "the store")
    running, client = gate.hold(p.connect()), p.connect()
    client.execute("SELECT count(*) FROM t a, t b WHERE a.n < b.n AND a.n < 0")
    gate.open()
    running.result()
    assert client.execute(
        "SELECT service_class, scan_row_count, perm_table_name FROM stl_alert_event_log"
        " JOIN stl_scan USING (query, slice, segment, step)"
        " JOIN svl_query_metrics_summary USING (query)"
    ).fetchall() == [(14, 50, "t")]


def test_each_stay_of_a_statement_that_hopped_has_its_own_priority(db, proxy, gate):
    db.install()
    queue = "[[queue]]\nname = '{0}'\npriority = '{0}'\nquery_concurrency = 1\n"
    group = "query_group = ['narrow']\n"
    p = proxy(
        queue.format("high") + group + "max_execution_time = 50\n" + queue.format("low") + group
    )
    wait_until(lambda: db.rows("TABLE wlm.service_classes"), "the store")
    running, reader = gate.hold(narrow(p)), p.connect()
    live = "SELECT query_priority FROM stv_wlm_query_state WHERE task = 1"
    wait_until(lambda: reader.execute(live).fetchall() == [("Low",)], "the hop")
    gate.open()
    running.result()
    assert reader.execute(
        "SELECT task, query_priority, xid = query FROM stl_wlm_query"
        " WHERE query IN (SELECT query FROM stl_wlm_query WHERE task = 1) ORDER BY task"
    ).fetchall() == [(0, "High", True), (1, "Low", True)]
