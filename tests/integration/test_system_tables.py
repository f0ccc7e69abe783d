"""Reading the system tables through the proxy: names, freshness, privacy and Redshift's SQL."""

import asyncio
import datetime as dt
import re

import asyncpg
import psycopg
import pytest

from pgwlm.sql.system_names import SYSTEM_TABLES
from tests.harness import background, wait_until, wire
from tests.harness.programs import REPOSITORY

FULL_TEXT = {"PGWLM_HISTORY_TEXT": "full"}
POLICY = """
[[queue]]
name = "narrow"
query_group = ["narrow"]
query_concurrency = 1

[[queue.rules]]
rule_name = "many_rows"
predicate = ["return_row_count > 10"]
action = "log"

[[queue.rules]]
rule_name = "too_many_rows"
predicate = ["return_row_count > 1000"]
action = "abort"

[[queue]]
name = "brief"
query_group = ["brief"]
query_concurrency = 2

[[queue.rules]]
rule_name = "slow"
predicate = ["query_execution_time > 50ms"]
action = "hop"
hop_to = "rest"

[[queue]]
name = "rest"
query_concurrency = 5
"""


@pytest.fixture
def p(db, proxy):
    db.install()
    db.role("bob")
    started = proxy(POLICY, env=FULL_TEXT)
    wait_for_store(db)
    return started


def wait_for_store(db):
    """A reader waits only briefly for fresh rows, which is not enough for the store to open."""
    wait_until(lambda: db.rows("SELECT FROM wlm.stv_wlm_service_class_config"), "the store")


def rows(connection, sql, parameters=None, **options):
    return connection.execute(sql, parameters, **options).fetchall()


def labelled(p, label, user="alice"):
    connection = p.connect(user)
    connection.execute(f"SET query_group TO {label}")
    return connection


def test_a_finished_query_is_there_for_the_next_statement_and_only_for_its_user(db, p):
    db.role("watcher", "pg_monitor")
    alice, bob = labelled(p, "narrow"), p.connect("bob")
    find = (
        "SELECT trim(label), service_class, service_class_name, final_state, aborted, userid,"
        " total_exec_time >= 10000, abs(datediff(s, endtime, now())) < 60"
        " FROM stl_wlm_query JOIN stl_query USING (query, userid) WHERE querytxt = %s"
    )
    expected = [("narrow", 6, "narrow", "Completed", 0, db.value("SELECT 'alice'::regrole::int"))]
    for n in range(8):  # psycopg prepares `find` on the way
        sql = f"SELECT pg_sleep(0.01), 'secret {n}'"
        alice.execute(sql)
        assert rows(alice, find, [sql]) == [(*expected[0], True, True)]
    assert rows(bob, find, [sql]) == []
    assert len(rows(p.connect("watcher"), find, [sql])) == 1
    assert len(rows(p.connect("postgres"), find, [sql])) == 1

    seen = []
    bob.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    bob.execute(
        "CREATE FUNCTION peek(text) RETURNS bool LANGUAGE plpgsql COST 0.0001"
        " AS $$ BEGIN RAISE NOTICE '%', $1; RETURN true; END $$"
    )
    for view, column in [
        ("stl_query", "querytxt"),
        ("stv_recents", "query"),
        ("wlm.query_log", "querytxt"),
    ]:
        bob.execute(f"SELECT count(*) FROM {view} WHERE peek({column})")
    assert seen
    assert not [text for text in seen if "secret" in text]
    for closed in ("wlm.query_intake", "wlm.live_queries", "stv_wlm_qmr_config"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            bob.execute(f"TABLE {closed}")


def test_every_view_answers_and_shows_the_policy(db, p):
    admin = p.connect("postgres")
    granted = db.rows(
        "SELECT relname FROM pg_class WHERE relnamespace = 'wlm'::regnamespace AND relkind = 'v'"
        " AND has_table_privilege('pg_monitor', oid, 'SELECT')"
    )
    assert {name for (name,) in granted} == SYSTEM_TABLES | {"visible_role_sets"}
    for name in SYSTEM_TABLES:
        admin.execute(f"SELECT * FROM {name}")
    slots = "SELECT service_class, num_query_tasks FROM stv_wlm_service_class_config"
    assert rows(admin, slots) == [(5, 1), (6, 1), (7, 2), (8, 5)]
    assert rows(
        admin, "SELECT condition, action_service_class FROM stv_wlm_classification_config"
    ) == [
        ("(super user) and (query group: superuser)", 5),
        ("(query group: narrow)", 6),
        ("(query group: brief)", 7),
        ("(querytype: any)", 8),
    ]
    assert rows(admin, "SELECT * FROM stv_wlm_qmr_config WHERE service_class = 7") == [
        (7, "slow", "hop", "query_execution_time", ">", 0.05, "")
    ]
    limits = "SELECT max_concurrent_queries, max_rows_returned FROM service_classes WHERE id = 6"
    assert rows(admin, limits) == [(1, 1000)]
    assert p.reload(POLICY.replace("query_concurrency = 1", "query_concurrency = 3"))
    assert rows(admin, limits) == [(3, 1000)]
    assert p.reload(f"short_query_queue = true\nshort_query_max_time = '5s'\n{POLICY}")
    lane = (
        "SELECT name, max_execution_time FROM stv_wlm_service_class_config WHERE service_class = 14"
    )
    assert rows(admin, lane) == [("Short query queue", 5000)]


def test_row_estimates_tell_nothing_of_other_users_sql(db, p, gate):
    alice, bob = p.connect(), p.connect("bob")
    for _ in range(20):
        alice.execute("SELECT 'secret'")
    held = gate.hold(alice)
    bob.execute("TABLE stv_recents")
    db.execute("ANALYZE wlm.query_log, wlm.live_queries")
    gate.open()
    held.result()

    def estimate(text):
        plan = f"EXPLAIN (FORMAT JSON) SELECT * FROM wlm.query_log WHERE querytxt = $${text}$$"
        return rows(bob, plan)[0][0][0]["Plan"]["Plan Rows"]

    assert estimate("SELECT 'secret'") == estimate("SELECT 'public'")
    known = "SELECT tablename FROM pg_stats WHERE schemaname = 'wlm' AND attname = %s ORDER BY 1"
    admin = db.connect("postgres")
    assert rows(admin, known, ["user_name"]) == [("live_queries",), ("query_log",)]
    assert rows(admin, known, ["querytxt"]) == []


def test_the_manuals_queries_run(p):
    manual = (REPOSITORY / "docs" / "system-tables.md").read_text("utf-8")
    queries = [sql for sql in re.findall(r"```sql\n(.*?)```", manual, re.S) if "FROM" in sql]
    alice = p.connect()
    alice.execute("SELECT pg_sleep(0)")
    assert [bool(rows(alice, sql)) for sql in queries] == [True] * 3


def test_rule_actions_hops_and_passwords(p, gate):
    alice = labelled(p, "narrow")
    alice.execute("SELECT generate_series(1, 20)")
    with pytest.raises(psycopg.errors.QueryCanceled):
        alice.execute("SELECT generate_series(1, 2000000)")
    alice.execute("SET query_group TO brief")
    held = gate.hold(alice)
    p.wait_for_log("slow")
    gate.open()
    held.result()
    alice.execute("RESET query_group")
    alice.execute("ALTER ROLE alice PASSWORD 'hunter2'")
    alice.execute("SELECT 1 /* password='hunter2', dsn='postgresql://u:hunter2@h', job='a' */")

    actions = rows(alice, "SELECT rule, action, service_class FROM stl_wlm_rule_action")
    assert {("many_rows", "log", 6), ("too_many_rows", "abort", 6)} <= set(actions)
    assert actions[-1] == ("slow", "hop(reassign)", 7)
    attempts = (
        "SELECT task, w.service_class, final_state FROM stl_wlm_query w"
        " JOIN stl_wlm_rule_action USING (query) WHERE rule = %s ORDER BY task"
    )
    assert rows(alice, attempts, ["slow"]) == [(0, 7, "Evicted"), (1, 8, "Completed")]
    assert rows(alice, "SELECT DISTINCT query_priority FROM stl_wlm_query") == [("Normal",)]
    assert rows(alice, attempts, ["too_many_rows"]) == [(0, 6, "Evicted")]
    [(error,)] = rows(alice, "SELECT error_string FROM stl_wlm_error")
    assert "too_many_rows" in error
    assert rows(alice, "SELECT querytxt FROM svv_wlm_query_history WHERE kind = 'alter'") == [
        ("ALTER ROLE alice PASSWORD '********'",)
    ]
    assert rows(alice, "SELECT tags FROM svv_wlm_query_history WHERE tags IS NOT NULL") == [
        ({"password": "********", "dsn": "postgresql://u:********", "job": "a"},)
    ]


def test_a_waiter_sees_who_is_ahead_but_not_their_sql(db, p, gate):
    db.role("carol")
    running = gate.hold(labelled(p, "narrow", "bob"))
    waiting = background(labelled(p, "narrow").execute, f"{gate.sql} /*a='b'*/")
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="narrow")

    alice = p.connect(autocommit=False)
    queue = (
        "SELECT user_name, state, position, client_address IS NULL, tags, left(querytxt, 10),"
        " reason LIKE '%narrow%' FROM svv_wlm_queue WHERE queue_name = 'narrow' ORDER BY 1"
    )
    assert rows(alice, queue) == [
        ("alice", "QueuedWaiting", 1, False, {"a": "b"}, "SELECT pg_", True),
        ("bob", "Running", None, True, None, None, None),
    ]
    assert rows(p.connect("carol"), queue) == []
    assert rows(alice, "SELECT service_class, position FROM stv_wlm_query_queue_state") == [(6, 1)]
    assert rows(
        p.connect("postgres"),
        "SELECT num_queued_queries, num_executing_queries FROM stv_wlm_service_class_state"
        " WHERE service_class = 6",
    ) == [(1, 1)]
    gate.open()
    running.result(), waiting.result()
    assert rows(alice, queue) == []  # in the same transaction

    alice.rollback()
    alice.execute("SELECT 'before the snapshot', pg_sleep(0)")
    alice.commit()
    alice.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    assert rows(alice, "SELECT 1 FROM stl_query WHERE querytxt LIKE 'SELECT ''before%'") == [(1,)]


def test_a_users_own_table_wins(db, p):
    alice = p.connect()
    alice.execute("CREATE TEMP TABLE stl_query AS SELECT 'mine' AS whose")
    assert rows(alice, "TABLE stl_query") == rows(alice, "TABLE stl_query", prepare=True)
    assert rows(alice, "TABLE stl_query") == [("mine",)]
    assert rows(alice, "SELECT count(*) > 0 FROM wlm.stl_query") == [(True,)]

    db.execute(
        "CREATE SCHEMA app; CREATE TABLE app.service_classes AS SELECT 'gold' AS name;"
        "GRANT USAGE ON SCHEMA app TO alice; GRANT SELECT ON app.service_classes TO alice"
    )
    client = p.wire()
    names = "SELECT name FROM service_classes"
    assert len(client.query(names).rows) == 3
    assert (
        client.query(f"SET search_path = app; {names}").rows
        == db.wire().query("TABLE app.service_classes").rows
    )

    # Once part of a pipeline has run, the proxy can ask the server nothing.
    for sql, count in [(names, 1), ("SELECT DISTINCT 1 FROM stl_wlm_query", 1)]:
        client.send(wire.parse("SELECT 1"), wire.bind(), wire.execute(), wire.FLUSH)
        client.read_until("C")
        reply = client.exchange(wire.parse(sql), wire.bind(), wire.execute(), wire.SYNC)
        assert (reply.error, len(reply.rows)) == (None, count)


def test_a_prepared_statement_sees_new_rows_each_time(p):
    async def counts():
        connection = await asyncpg.connect(p.url())
        count = await connection.prepare("SELECT count(*) FROM stl_query WHERE pid IN ($1,$2)")
        found = [await count.fetchval(connection.get_server_pid(), 0) for _ in range(3)]
        await connection.close()
        return found

    first, *later = asyncio.run(counts())
    assert later == [first + 1, first + 2]


def test_without_the_schema_or_elsewhere_the_error_says_what_to_do(db, proxy):
    p = proxy(POLICY)
    alice = p.connect()
    with pytest.raises(psycopg.errors.UndefinedTable, match="pgwlm install"):
        alice.execute("TABLE stl_query")
    with pytest.raises(psycopg.errors.UndefinedFunction, match="pgwlm install"):
        alice.execute("SELECT change_user_priority(%s, 'low')", ["alice"])
    alice.execute("CREATE TABLE service_classes AS SELECT 1 AS service_classes")
    assert rows(alice, "SELECT service_classes FROM service_classes") == [(1,)]
    assert db.value("SELECT to_regnamespace('wlm')") is None

    db.install()
    assert rows(alice, "SELECT count(*) >= 0 FROM stl_query") == [(True,)]
    with pytest.raises(psycopg.errors.UndefinedTable, match='Connect to database "test"'):
        p.connect(dbname="postgres").execute("TABLE stl_query")


def test_a_sort_spills_with_one_slot_and_not_with_three(db, proxy):
    db.install()
    db.execute("CREATE TABLE t AS SELECT n, md5(n::text) v FROM generate_series(1, 100000) n")
    policy = "sample_interval = 0.05\n[[queue]]\nname = 'q'\nquery_concurrency = 3\n"
    p = proxy(policy + "memory_percent_to_use = 100", "--memory", "60MB", env=FULL_TEXT)
    alice = p.connect()
    wait_for_store(db)
    spilled = []
    for slots in (1, 3):
        alice.execute(f"SET wlm_query_slot_count TO {slots}")
        # "f" is said only of a statement that was sampled for half of its time or more.
        gate, pause = db.gate(), 0 if slots == 1 else 1
        sort = "TABLE t ORDER BY v, n OFFSET 1"
        sql = f"SELECT pg_sleep({pause}), {gate.call} FROM ({sort}) s LIMIT 1"
        held = gate.hold(alice, sql)
        p.wait_for_sample()
        gate.open()
        held.result()
        spilled += rows(
            alice,
            "SELECT is_diskbased, workmem >> 20, query_temp_blocks_to_disk > 0, cpu_time >= 0"
            " FROM stl_query JOIN svl_query_summary USING (query)"
            " JOIN svl_query_metrics_summary USING (query) JOIN stl_query_metrics USING (query)"
            " WHERE querytxt = %s",
            [sql],
        )
    assert spilled == [("t", 20, True, True), ("f", 60, False, True)]


ONE_ROW = "FROM service_classes WHERE id = 6"
REDSHIFT_SQL = {
    f"SELECT dateadd(month, 1, '2024-01-31'), DATEADD('h', -2, date '2024-01-01') {ONE_ROW}": [
        (dt.datetime(2024, 2, 29), dt.datetime(2023, 12, 31, 22))
    ],
    "SELECT datediff(y, a, b), datediff(qtr, a, b), datediff(mon, a, b), datediff(w, a, b),"
    " datediff(day, a, b), datediff(hour, a, b), datediff(m, b, a), datediff(ms, a, b),"
    " datediff(microsecond, a, b) FROM service_classes, (SELECT timestamp '2022-12-31 23:59:59' a,"
    " timestamp '2023-01-01' b) t WHERE id = 6": [(1, 1, 1, 1, 1, 1, -1, 1000, 1000000)],
    f"SELECT sysdate = now() AT TIME ZONE 'UTC', datediff(h, getdate(), now()) < 2 {ONE_ROW}": [
        (True, True)
    ],
    "SELECT trunc(timestamp '2024-03-04 05:06'), date_part(hr, timestamp '2024-03-04 05:06')"
    f" {ONE_ROW}": [(dt.date(2024, 3, 4), 5)],
    "SELECT decode(id, 1, 'a', 2, 'b', 3, 'c', 4, 'd', 6, 'six', 'other'),"
    f" decode(database_id, NULL, 'none'), nvl(database_id, id), nvl2(id, 1, 2) {ONE_ROW}": [
        ("six", "none", 6, 1)
    ],
    "SELECT listagg(id, ',') WITHIN GROUP (ORDER BY id DESC), listagg(DISTINCT id / 2)"
    " WITHIN GROUP (ORDER BY id / 2) FROM service_classes": [("8,7,6", "34")],
    "SELECT DISTINCT listagg(id) WITHIN GROUP (ORDER BY -id) OVER () FROM service_classes": [
        ("876",)
    ],
    "SELECT TOP 2 id FROM service_classes ORDER BY id DESC -- the last two": [(8,), (7,)],
    "SELECT * FROM (SELECT top 1 id FROM service_classes ORDER BY 1) a;": [(6,)],
    "SELECT top 1 0 FROM service_classes UNION ALL SELECT top 2 1 FROM service_classes"
    " ORDER BY 1 DESC": [(1,), (1,), (0,)],
    f"SELECT top 1 id + 1 AS a, a * 2 b, b - a AS c, c {ONE_ROW} AND c > 0": [(7, 14, 7, 7)],
    "SELECT id / 2 AS half, count(*) n, n * 10 FROM service_classes GROUP BY half HAVING n > 1"
    " ORDER BY -half": [(3, 2, 20)],
    "WITH a AS (SELECT id * 2 AS x, x + 1 AS y FROM service_classes), b AS (SELECT 1 AS x)"
    " SELECT min(y) FROM a, b": [(13,)],
    "SELECT trim(id), rtrim(id > 0), left(id * 2.5, 1), right(id::bigint << 50, 3), len(id * 10),"
    " length(id / 4::float), substring(timestamp '2024-03-04 05:06', 1, 13),"
    f" trim(date '2024-03-04') {ONE_ROW}": [
        ("6", "true", "1", "744", 2, 3, "2024-03-04 05", "2024-03-04")
    ],
    "SELECT median(id) p50, APPROXIMATE percentile_disc(0.9) WITHIN GROUP (ORDER BY id) p90,"
    " round(p50 / 3, 2)::text, isnull(max(database_id), p90) FROM service_classes": [
        (7, 8, "2.33", 8)
    ],
    "SELECT sysdate - 1 = sysdate - interval '1 day', getdate()+0.5 - getdate(), 1,"
    f" sysdate -2 * interval '1 hour' - sysdate, (sysdate -7) - sysdate {ONE_ROW}": [
        (True, dt.timedelta(hours=12), 1, dt.timedelta(hours=-2), dt.timedelta(days=-7))
    ],
    "SELECT convert_timezone('Asia/Tokyo', t), convert_timezone('Asia/Tokyo', 'UTC', t),"
    " datepart(hr, t), datepart('day', t), charindex('r', name)"
    " FROM service_classes, (SELECT timestamp '2024-03-04 10:00' t) t WHERE id = 6": [
        (dt.datetime(2024, 3, 4, 19), dt.datetime(2024, 3, 4, 1), 10, 4, 3)
    ],
}

# Each looks a little like Redshift's SQL, and is not.
POSTGRESQL_SQL = [
    "SELECT id * 2 AS id, id + 1, 7 / 2, 2 ^ 3, concat(name, NULL), log(100) FROM {} ORDER BY 1",
    "SELECT trunc(1.9), trunc(id), trunc(1.25, 1), decode('YQ==', 'base64') FROM {}",
    "SELECT 0 AS x, x + 1 FROM {}, generate_series(1, 2) x",
    "SELECT 0 AS x, x + 1 FROM {}, (VALUES (5)) v (x), unnest(ARRAY[1]) u",
    "SELECT 0 AS max, max + 1 FROM (SELECT * FROM (SELECT max(id) FROM {}) a) b",
    "SELECT (SELECT a + b FROM (SELECT 0 AS id, id AS a, 1 AS b) i) FROM {}",
    "SELECT l.* FROM {}, LATERAL (SELECT 0 AS id, id AS a) l",
    "SELECT 'x' AS key, key FROM {}, jsonb_each('{{\"k\": 1}}')",
    "SELECT sysdate, top, date_part(h, date '2024-01-02') FROM {},"
    " (SELECT 1 AS sysdate, 2 AS top, 'day'::text AS h) t",
    "SELECT id AS len, name top FROM {} ORDER BY len USING >",
    "SELECT trim(' a '), trim(BOTH 'n' FROM name), trim(LEADING name), rtrim(name, 'w'),"
    " substring(name FROM 2 FOR 2), substring(name, '.r'), left(current_user, 2), length(NULL),"
    " length('ab'::bytea), substring('ab'::bytea, 2), length(B'101'), length('a '::char(3)),"
    " length(name::varchar), length('a b'::tsvector), round(id, 2), round(2.5::float) FROM {}",
]


def test_redshift_sql_works_and_postgresql_sql_keeps_its_meaning(db, p):
    alice, direct = p.connect(options="-c timezone=Asia/Tokyo"), db.connect()
    for sql, expected in REDSHIFT_SQL.items():
        assert rows(alice, sql) == expected, sql
    for sql in POSTGRESQL_SQL:
        ours = alice.execute(sql.format("service_classes"))
        theirs = direct.execute(sql.format("wlm.service_classes"))
        assert repr(ours.description) == repr(theirs.description), sql
        assert ours.fetchall() == theirs.fetchall(), sql
    reused = f"SELECT id + %s AS a,%s,a, dateadd(day,%s,%s) {ONE_ROW}"
    cursor = alice.execute(reused, [1, 2, 3, dt.datetime(2024, 1, 1)])
    assert cursor.fetchall() == [(7, 2, 7, dt.datetime(2024, 1, 4))]
    assert [column.name for column in cursor.description][2:] == ["a", "date_add"]
    assert p.psql("-c", f"COPY (SELECT id AS a, a + 1 {ONE_ROW}) TO STDOUT").stdout == "6\t7\n"


def test_priorities_reach_every_proxy_and_one_holder_is_critical(db, p, proxy, gate):
    other = proxy(POLICY)
    admin, alice = p.connect("postgres"), other.connect()

    def call(function, *arguments):
        return rows(admin, f"SELECT change_{function}_priority(%s, %s)", arguments)[0][0]

    def wait_for_priority(name):
        state = "SELECT query, query_priority FROM wlm.svv_wlm_queue WHERE user_name = 'alice'"
        return wait_until(lambda: [query for query, now in db.rows(state) if now == name])[0]

    held = gate.hold(alice)
    query, pid = wait_for_priority("Normal"), alice.info.backend_pid
    assert call("user", "alice", "Lowest") == (
        "Succeeded to change user priority. Changed user (alice) priority to lowest."
    )
    wait_for_priority("Lowest")
    assert call("query", query, "CRITICAL") == (
        "Succeeded to change query priority. Priority changed from Lowest to Critical."
    )
    wait_for_priority("Critical")
    with pytest.raises(psycopg.errors.ObjectInUse, match=f"query {query} already"):
        call("session", pid, "critical")
    gate.open()
    held.result()

    own = "SELECT query_priority FROM stv_wlm_query_state"
    assert rows(alice, own) == [("Lowest",)]
    call("session", pid, "critical")
    assert call("session", pid, "high") == (
        "Succeeded to change session priority."
        f" Changed session (pid:{pid}) priority from critical to high."
    )
    assert rows(alice, own) == [("High",)]
    call("session", pid, "reset")
    assert call("user", "alice", "reset") == "Succeeded to reset priority for user (alice)."
    alice.execute("NOTIFY wlm_priorities, 'user alice critical'")
    assert rows(alice, own) == [("Normal",)]

    for forbidden in (
        "SELECT change_session_priority(-1, 'highest')",
        "SELECT wlm.set_priority('user', 10, 'low')",
        "INSERT INTO wlm.priorities VALUES ('user', 10, 'low')",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            alice.execute(forbidden)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="not a priority"):
        call("user", "alice", "urgent")
    with pytest.raises(psycopg.errors.UndefinedObject):
        call("query", query, "low")
