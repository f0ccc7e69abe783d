"""Ocient's statements, as typed: service classes in SQL, USING clauses and SET PRIORITY."""

import json

import psycopg
import pytest

from pgwlm.cli.sandbox.cluster import connection_url
from tests.harness import CONTROL_ROLE, PASSWORD, background, wait_until
from tests.harness.programs import run_pgwlm
from tests.harness.wire import SYNC, bind, describe, execute, extended, parse

FILE = 'temp_disk = "1GB"\n[[queue]]\nname = "rest"\nquery_concurrency = 5\n'
THREE_CLASSES = """
CREATE SERVICE CLASS "High" scheduling_priority = 4.0, max_concurrent_queries = 8,
    max_rows_returned = 10, low_latency = true;
create service class medium  -- no commas, and no equals signs
    MAX_CONCURRENT_QUERIES 1 MAX_ROWS_RETURNED '20' scheduling_priority "2.0" max_priority 3
    max_temp_disk_usage 25;
CREATE SERVICE CLASS low scheduling_priority = 0.5, max_elapsed_time = 0.2, max_rows_returned = -1;
ALTER GROUP executives SET SERVICE CLASS = high;
ALTER GROUP analysts SET SERVICE CLASS "medium";
ALTER GROUP interns SET SERVICE CLASS = 'low';
"""
rows = "SELECT generate_series(1, {})".format


def refusal(client, sql):
    with pytest.raises(psycopg.Error) as caught:
        client.execute(sql)
    return f"{caught.value.sqlstate} {caught.value}"


def queues(p):
    return [each["name"] for each in state(p)["queues"] if not each["builtin"]]


def state(p):
    return json.loads(p.get("/api/state")[1])


def listening(connection):
    heard = []
    connection.add_notice_handler(lambda notice: heard.append(notice.message_primary))
    return heard


@pytest.fixture
def staff(db):
    db.install()
    db.role("eve", "executives")
    db.role("ann", "analysts")
    db.role("ian", "interns")
    db.role("bob", "executives", "analysts")


def test_three_classes_typed_in_psql_bind_every_proxy_and_outlast_a_restart(db, proxy, gate, staff):
    first, second = proxy(FILE), proxy(FILE)
    early = second.connect("eve")
    typed = first.psql("-v", "ON_ERROR_STOP=1", user="postgres", input=THREE_CLASSES)
    assert (typed.returncode, typed.stderr) == (0, "")
    wait_until(lambda: len(state(second)["changes"]) == 6, "the second proxy", timeout=5)
    assert "max_rows_returned" in refusal(early, rows(11))
    first.stop()
    second.stop()

    p = proxy(FILE)
    assert queues(p) == ["rest", "High", "medium", "low"]
    eve, ann, bob = p.connect("eve"), p.connect("ann"), p.connect("bob")
    assert eve.execute(rows(10)).rowcount == 10
    assert "max_rows_returned" in refusal(eve, rows(11))
    assert eve.execute("SELECT current_setting('jit')").fetchone() == ("off",)
    assert "max_elapsed_time" in refusal(p.connect("ian"), "SELECT pg_sleep(30)")
    assert p.connect().execute(rows(50)).rowcount == 50
    assert bob.execute(rows(20)).rowcount == 20  # the loosest of his two
    assert 'queue "High"' in refusal(bob, f"{rows(11)} USING SERVICE CLASS high")
    for other in ("high", "rest"):
        said = refusal(ann, f"{rows(21)} USING SERVICE CLASS {other}")
        assert 'not one of yours: "medium"' in said and "remove the USING clause" in said

    holder = gate.hold(ann)
    waiter = background(p.connect("ann").execute, gate.sql)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="medium")
    p.connect("postgres").execute("ALTER SERVICE CLASS medium SET max_concurrent_queries = 2")
    gate.wait(2)
    gate.open()
    holder.result(), waiter.result()

    assert ann.execute(
        "SELECT name, max_concurrent_queries, scheduling_priority, max_priority,"
        " max_temp_disk_usage, low_latency ->> 'jit' FROM sys.service_classes ORDER BY id"
    ).fetchall() == [
        ("rest", 5, 1, 1, -1, None),
        ("High", 8, 4, 4, -1, "off"),
        ("medium", 2, 2, 3, 256 << 20, None),
        ("low", -1, 0.5, 0.5, -1, None),
    ]


def test_the_server_decides_who_may_and_what_commits(db, proxy, staff):
    p = proxy(FILE)
    admin, alice = p.connect("postgres"), p.connect()
    heard = listening(admin)

    def classes():
        return [name for (name,) in alice.execute("SELECT name FROM sys.service_classes")][1:]

    assert refusal(alice, "CREATE SERVICE CLASS a nonsense = 1").startswith("42501")
    elsewhere = p.wire("postgres", database="postgres").query("DROP SERVICE CLASS a")
    assert elsewhere.error["H"] == 'Connect to database "test".'

    with admin.transaction(force_rollback=True):
        admin.execute("CREATE SERVICE CLASS a min_priority = 1")
        assert classes() == []
        assert "is above max_priority" in refusal(admin, "ALTER SERVICE CLASS a max_priority 0.5")
    assert refusal(admin, "CREATE SERVICE CLASS a; SELECT 1 / 0").startswith("22012")
    assert classes() == []

    odd = """é'; DROP TABLE "t" \\ %s"""
    name = '"' + odd.replace('"', '""') + '"'
    admin.execute(
        f"CREATE SERVICE CLASS {name} cache_max_time = 0, max_priority = -1", prepare=True
    )
    admin.execute(f"ALTER GROUP analysts SET SERVICE CLASS {name}")
    assert classes() == [odd]
    limits = "SELECT cache_max_time, cache_max_bytes, max_priority FROM sys.service_classes"
    assert alice.execute(limits).fetchall()[1] == (0, -1, -1)
    both = admin.execute(f"ALTER SERVICE CLASS {name} RENAME TO a; TABLE sys.service_classes")
    assert both.nextset() and classes() == ["a"]
    p.connect("ann").execute("SELECT 1 USING SERVICE CLASS a")

    for sql, says in {
        "CREATE SERVICE CLASS A": '42710 service class "a" already exists',
        "CREATE SERVICE CLASS rest": "42710",
        "CREATE SERVICE CLASS superuser": "built-in queue",
        "CREATE SERVICE CLASS b max_row_returned = 1": "did you mean 'max_rows_returned'",
        "CREATE SERVICE CLASS b max_rows_returned = many": "expected a whole number",
        "CREATE SERVICE CLASS b max_rows_returned =": "42601 syntax error at end of input",
        "ALTER SERVICE CLASS b SET max_rows_returned = 1": "42704",
        "ALTER SERVICE CLASS rest SET max_rows_returned = 1": "change it there",
        "ALTER SERVICE CLASS a RENAME TO rest": "the file has a queue of this name",
        "ALTER GROUP nobody SET SERVICE CLASS a": 'role "nobody" does not exist',
        "ALTER GROUP analysts SET SERVICE CLASS b": "42704",
        "DROP SERVICE CLASS a": 'is set for group "analysts"',
    }.items():
        assert says in refusal(admin, sql), sql

    admin.execute("CREATE SERVICE CLASS IF NOT EXISTS a; DROP SERVICE CLASS IF EXISTS b")
    admin.execute("CREATE OR REPLACE SERVICE CLASS a max_rows_returned = 1, half_parallelism true")
    assert ["skipping" in each for each in heard] == [True, True, False] and "no effect" in heard[2]
    ann = p.connect("ann")
    assert classes() == ["a"] and "max_rows_returned" in refusal(ann, rows(2))
    admin.execute("ALTER SERVICE CLASS a RESET max_rows_returned")
    assert classes() == ["a"] and ann.execute(rows(2)).rowcount == 2
    admin.execute("ALTER GROUP analysts UNSET SERVICE CLASS; ALTER GROUP ann SET SERVICE CLASS a")
    db.execute("GRANT EXECUTE ON PROCEDURE wlm.change_service_class TO alice")
    alice.execute("DROP SERVICE CLASS a FORCE")
    assert classes() == [] and db.rows("TABLE wlm.changes") == []

    db.execute("CREATE SCHEMA sys; CREATE TABLE sys.service_classes AS SELECT 'mine' AS name")
    assert admin.execute("TABLE sys.service_classes").fetchall() == [("mine",)]


def test_an_alter_that_was_prepared_earlier_cannot_spoil_a_class(db, proxy, staff):
    admin = proxy(FILE).connect("postgres")
    admin.execute("CREATE SERVICE CLASS a")
    floor = "ALTER SERVICE CLASS a SET min_priority = 0.5"
    admin.execute(floor, prepare=True)
    admin.execute("ALTER SERVICE CLASS a SET min_priority = 0.1, max_rows_returned = 1")
    admin.execute(floor, prepare=True)
    admin.execute("ALTER SERVICE CLASS a SET min_priority = 0.1, max_priority = 0.2")
    with pytest.raises(psycopg.Error, match="Give max_priority in the same statement"):
        admin.execute(floor, prepare=True)
    admin.execute("ALTER SERVICE CLASS a SET min_priority = 0.15")
    bounds = "SELECT min_priority, max_priority FROM sys.service_classes WHERE name = 'a'"
    assert admin.execute(bounds).fetchall() == [(0.15, 0.2)]


def test_a_class_that_a_reload_spoils_is_set_aside_in_plain_sight(db, proxy, staff, tmp_path):
    p = proxy(FILE)
    p.connect("postgres").execute(THREE_CLASSES)
    wait_until(lambda: len(queues(p)) == 4)
    without_total = FILE.partition("\n")[2]
    p.reload(without_total)
    assert queues(p) == ["rest", "High", "low"]
    assert p.connect("ann").execute(rows(21)).rowcount == 21

    (tmp_path / "wlm.toml").write_text(without_total)
    upstream = connection_url(db.port, CONTROL_ROLE, db.name, PASSWORD)
    checked = run_pgwlm("check", tmp_path / "wlm.toml", "--upstream", upstream).stdout
    status = run_pgwlm("status", "--http", p.http_url, env={"COLUMNS": "400"}).stdout
    for said in (checked, status, p.settled_log()):
        assert "is defined in SQL, but this is not in force" in said and "set temp_disk" in said
    assert "High: 8 slots\n  from  CREATE SERVICE CLASS" in checked
    assert 'Group "interns" has service class "low" (by postgres' in checked
    assert state(p)["queues"][1]["origins"] == {"limits": "CREATE SERVICE CLASS"}

    p.reload(FILE)
    assert "max_rows_returned" in refusal(p.connect("ann"), rows(21))


def test_postgresqls_own_using_means_what_it_did(db, proxy):
    db.execute(
        "CREATE TABLE service AS SELECT 1 n, 2 class; CREATE TABLE t AS SELECT 1 n, 1"
        " scheduling_priority; CREATE TABLE scheduling_priority AS SELECT 1 n"
    )
    direct, proxied = db.wire("postgres"), proxy().wire("postgres")
    for sql in (
        "DELETE FROM t USING service class",
        "DELETE FROM t USING service class WHERE",
        "DELETE FROM t USING service class RETURNING class",
        "DELETE FROM t USING scheduling_priority high",
        "SELECT * FROM t JOIN service USING (n) ORDER BY n USING >",
        "SELECT 1 using, scheduling_priority = 1 FROM t",
        "ALTER TABLE t ALTER n TYPE bool USING scheduling_priority = 1; SELECT n FROM t",
        "SELECT 'a USING SERVICE CLASS b', $$ USING scheduling_priority = 1$$",
        "SELECT 1 -- USING SERVICE CLASS b",
        "DO 'BEGIN EXECUTE ''SELECT $1'' USING scheduling_priority = 1 FROM t; END'",
        "SELECT (SELECT 1 USING SERVICE CLASS b)",
    ):
        whole = f"BEGIN; {sql}\n; ROLLBACK"
        assert proxied.query(whole) == direct.query(whole), sql
        assert proxied.query("ROLLBACK").status == direct.query("ROLLBACK").status


@pytest.mark.parametrize("inside", [" USING SERVICE CLASS b --", "; CANCEL 5; --"])
def test_a_string_stays_whole_after_its_pipeline_has_changed_the_quoting(db, proxy, inside):
    pipeline = extended("SET standard_conforming_strings = off") + extended(rf"SELECT '\'{inside}'")
    assert proxy().wire().exchange(pipeline, SYNC).rows == [("'" + inside,)]


def test_a_using_clause_holds_for_its_statement_alone(db, proxy):
    sunk = 'rule_name = "sunk"\npredicate = ["query_priority < 0.3"]\naction = "abort"'
    p = proxy(
        '[[queue]]\nname = "café"\nrestrict_to = ["alice"]\nmax_rows_returned = 1\n'
        f'[[queue]]\nname = "rest"\nquery_concurrency = 5\n[[queue.rules]]\n{sunk}\n'
    )
    alice, wire = p.connect(), p.wire()
    for _ in range(2):
        with pytest.raises(psycopg.errors.QueryCanceled, match="café"):
            alice.execute(
                "SELECT generate_series(1, %s) using Service Class café ;", [2], prepare=True
            )
        assert alice.execute(rows(2)).rowcount == 2
    assert "sunk" in refusal(alice, "SELECT pg_sleep(30) USING SCHEDULING_PRIORITY = 0.25")
    assert alice.execute("SELECT 7 USING SCHEDULING_PRIORITY = 0.35").fetchall() == [(7,)]
    decaying = "USING priority_adjustment_factor = 0.5, priority_adjustment_time = 0.05"
    assert "sunk" in refusal(alice, f"SELECT pg_sleep(30) {decaying}")

    sql = "SELECT 1 USING SERVICE CLASS café; SELECT nothing"
    assert int(wire.query(sql).error["P"]) == sql.index("nothing") + 1


def test_a_capped_priority_is_announced_and_shown(proxy):
    p = proxy(
        '[[queue]]\nname = "roomy"\nrestrict_to = ["alice"]\nmax_priority = 4\n'
        '[[queue]]\nname = "q"\nquery_concurrency = 5\n'
    )
    alice, wire = p.connect(), p.wire()
    heard = listening(alice)

    def shown(**options):
        return alice.execute("SHOW priority", **options).fetchone()[0]

    alice.execute('SET PRIORITY "5.0"')
    assert heard == ['priority 5 is capped at 1, the max_priority of queue "q"']
    alice.execute("SELECT 1")
    assert [shown(), shown(prepare=True), shown(prepare=True, binary=True)] == ["1"] * 3
    alice.execute("SET SERVICECLASS roomy")
    assert shown() == "4" and len(heard) == 2
    alice.execute('SET PRIORITY 2.50; SET ADJUSTFACTOR "0.5"; SET ADJUSTTIME 10')
    assert shown() == "2.50"
    alice.execute("SET PRIORITY RESET; SET ADJUSTFACTOR RESET; set serviceclass reset;")
    assert shown() == alice.execute("SHOW adjustfactor").fetchone()[0] == ""
    alice.execute("SELECT 1 USING SCHEDULING_PRIORITY = 3")
    assert heard[2:] == ['priority 3 is capped at 1, the max_priority of queue "q"']

    mixed = wire.query("SET PRIORITY 5; SELECT '5'; SHOW priority; SELECT '5' AS priority")
    assert [row[0] for row in mixed.rows] == ["5", "1", "5"]
    wire.exchange(parse("SELECT '5'", "five"), parse("SHOW priority", "show"), SYNC)
    five = bind(statement="five") + execute()
    assert (
        wire.exchange(describe("S", "show"), five, extended("SHOW priority"), SYNC).rows[0][0]
        == "5"
    )
