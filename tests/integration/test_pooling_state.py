"""Statements and settings that depend on the transaction or the role that they were made under."""

import pytest

from tests.harness import wait_until, wire
from tests.integration.test_pooling import BOTH, pinned, pool, value

TENANTS = """CREATE SCHEMA a; CREATE SCHEMA b; CREATE SCHEMA c;
    CREATE TABLE a.orders AS SELECT 1 AS id, 7 AS v;
    CREATE TABLE b.orders AS SELECT 1::int8 AS id, 8 AS v;
    CREATE TABLE c.orders AS SELECT 1 AS id, 9::float4 AS v;
    GRANT USAGE ON SCHEMA a, b, c TO PUBLIC;
    GRANT ALL ON a.orders, b.orders, c.orders TO PUBLIC"""
PARSE = wire.parse("SELECT v FROM orders WHERE id = $1", "s")
BIND = wire.bind([b"\0\0\0\1"], "s", formats=[1])
RUN = wire.execute() + wire.SYNC


def as_direct(db, p, script):
    """Another client takes the only backend after each of the script's transactions."""
    direct, moved, other = db.wire(), p.wire(), p.wire()
    for transaction in script:
        for step in transaction:
            data = wire.query(step) if isinstance(step, str) else step
            want, got = direct.exchange(data), moved.exchange(data)
            assert (got.rows, got.sqlstate) == (want.rows, want.sqlstate), step
        assert value(other, "SELECT 1") == "1"


@pytest.mark.parametrize(
    "first",
    [PARSE + wire.describe("S", "s") + BIND + RUN, PARSE + BIND + wire.describe() + RUN],
    ids=["statement", "portal"],
)
@pytest.mark.parametrize(
    "setups",
    [
        [f"SET LOCAL search_path = {schema}" for schema in "abca"],
        [f"CREATE TEMP TABLE orders ON COMMIT DROP AS TABLE {schema}.orders" for schema in "abca"],
    ],
    ids=["search_path", "temporary"],
)
def test_a_statement_on_a_table_of_its_transaction_moves_with_its_types(db, proxy, first, setups):
    db.execute(TENANTS)
    runs = [first, *[BIND + RUN] * 3]
    script = [["BEGIN", setup, run, "COMMIT"] for setup, run in zip(setups, runs, strict=True)]
    script += [[BIND + RUN], ["DEALLOCATE s"], [BIND + RUN]]
    as_direct(db, proxy(pool("transaction", 1)), script)


def test_a_statement_that_nobody_could_describe_moves(db, proxy):
    db.execute(TENANTS)
    script = [
        ["BEGIN", "SET LOCAL search_path = a", PARSE + wire.SYNC, "COMMIT"],
        ["BEGIN", "SET LOCAL search_path = b", BIND + wire.describe() + RUN, "COMMIT"],
        ["BEGIN", "SET LOCAL search_path = c", BIND + RUN, "COMMIT"],
    ]
    as_direct(db, proxy(pool("transaction", 1)), script)


def test_a_fetch_that_outlives_its_cursor_moves(db, proxy):
    fetch = wire.bind((), "f") + wire.describe() + RUN
    runs = {"1": wire.parse("FETCH k", "f") + fetch, "'a'": fetch}
    script = [
        ["BEGIN", f"DECLARE k CURSOR FOR SELECT {what}", run, "END"] for what, run in runs.items()
    ]
    as_direct(db, proxy(pool("transaction", 1)), script)


def pipeline(*steps):
    return b"".join(wire.extended(it) if isinstance(it, str) else it for it in steps) + wire.SYNC


USE = BIND + wire.execute()
IN_PIPELINES = {
    "after its search_path": pipeline("BEGIN", "SET LOCAL search_path = b", USE, "COMMIT"),
    "after its table": pipeline("CREATE TEMP TABLE orders ON COMMIT DROP AS TABLE b.orders", USE),
    "after an isolation level": pipeline(
        "BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", USE, USE, "COMMIT"
    ),
    "after an error": pipeline("SELECT 1", "SELECT 1/0", USE),
    "in error": pipeline("SELECT 1", "SELECT set_config('search_path', '', true)", USE, "SELECT 2"),
    "changed": pipeline("UPDATE a.orders SET v = 0", "SET LOCAL search_path = c", USE, "COMMIT"),
    "deallocated and made again": pipeline("SELECT 1", "DEALLOCATE s", PARSE, USE),
    "made twice": pipeline("SELECT 1", PARSE),
    "by name": pipeline("SELECT 1", "EXECUTE s (1)"),
    "explained": "EXPLAIN (COSTS OFF) EXECUTE s (1)",
}


@pytest.mark.parametrize("case", IN_PIPELINES)
def test_a_statement_is_prepared_again_just_where_it_is_used(db, proxy, case):
    db.execute(f"{TENANTS}; ALTER DATABASE {db.name} SET search_path = a")
    script = [[PARSE + wire.describe("S", "s") + wire.SYNC], [IN_PIPELINES[case]], [BIND + RUN]]
    script.append(["BEGIN", "SAVEPOINT p", "SELECT 1/0", pipeline("ROLLBACK TO p", USE, "END")])
    as_direct(db, proxy(pool("transaction", 1)), script)


@pytest.mark.parametrize("change", ["SET", "SET LOCAL"])
def test_constants_are_read_as_at_first_and_no_sooner_than_they_are_used(db, proxy, change):
    db.execute(TENANTS)
    dated = wire.parse("SELECT '01/02/2020 03:00'::timestamptz, current_setting('TimeZone')", "d")
    use = wire.bind((), "d") + wire.execute()
    settings = [f"{change} TimeZone = 'Asia/Tokyo'", f"{change} DateStyle = DMY"]
    script = [
        [dated + wire.SYNC],
        ["BEGIN", "SET LOCAL search_path = a", PARSE + wire.SYNC, "COMMIT"],
        ["BEGIN", pipeline(*settings, use, "SHOW DateStyle"), "COMMIT"],
        ["BEGIN", *settings, pipeline("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", use), "END"],
        ["BEGIN", *settings, pipeline("SET LOCAL search_path = a", USE), "COMMIT"],
        [pipeline(use, "SHOW TimeZone")],
        ["EXECUTE d"],
        [pipeline("DEALLOCATE d", "SET TimeZone = 'Europe/Paris'", dated)],
        [pipeline(use)],
    ]
    as_direct(db, proxy(pool("transaction", 1)), script)


@BOTH
def test_a_moved_statement_takes_its_locks_and_its_snapshot_only_when_it_runs(db, proxy, mode):
    db.execute(f"{TENANTS}; ALTER DATABASE {db.name} SET search_path = a")
    p, locker = proxy(pool(mode, 1)), db.wire()
    client, other = p.wire(), p.wire()
    client.exchange(PARSE, wire.parse("TABLE b.orders", "t"), BIND, RUN)
    assert value(other, "SELECT 1") == "1"
    blocked = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    locker.query("BEGIN; LOCK b.orders")
    client.send(wire.bind((), "t") + RUN)
    wait_until(lambda: db.rows(blocked))
    client.cancel()
    assert client.read_until().sqlstate == "57014"

    writer = db.wire()
    writer.query("BEGIN; UPDATE a.orders SET v = 70")
    client.query("BEGIN ISOLATION LEVEL REPEATABLE READ")
    client.send(wire.extended("LOCK orders IN SHARE MODE") + USE + wire.FLUSH)
    wait_until(lambda: db.rows(blocked))
    writer.query("COMMIT")
    assert client.read_until("D").rows == [("70",)]
    assert client.exchange(wire.SYNC).error is None
    assert client.query("ROLLBACK; DEALLOCATE t; DEALLOCATE ALL").error is None


@BOTH
def test_a_word_of_the_clock_in_a_statement_pins_nobody(db, proxy, mode):
    run = wire.bind((), "s") + RUN
    as_direct(db, proxy(pool(mode, 1)), [[wire.parse("SELECT 'today'", "s") + run], [run]])


@pytest.mark.parametrize(
    ("mode", "sql"),
    [
        ("auto", "SET ROLE mighty; SET session_replication_role = replica"),
        ("transaction", "SET ROLE mighty; SET session_replication_role = replica; RESET ROLE"),
        ("transaction", "SELECT bulk()"),
    ],
)
def test_a_setting_made_with_borrowed_rights_pins_its_client_while_it_lasts(db, proxy, mode, sql):
    db.role("borrower", "mighty")
    db.execute("""ALTER ROLE mighty SUPERUSER; CREATE FUNCTION bulk() RETURNS text SECURITY DEFINER
        RETURN set_config('session_replication_role', 'replica', false)""")
    p = proxy(pool(mode, 2))
    owner, *others = (p.wire("borrower") for _ in range(4))
    show = "SHOW session_replication_role"
    for end in (lambda: owner.query("RESET ALL"), owner.close):
        assert owner.query(sql).error is None
        wait_until(lambda: pinned(p) == 1)
        assert [value(each, show) for each in [*others, owner]] == ["origin"] * 3 + ["replica"]
        end()
        wait_until(lambda: pinned(p) == 0)
        assert [value(each, show) for each in others] == ["origin"] * 3


def test_a_setting_that_the_login_may_make_itself_moves(db, proxy):
    db.role("loader")
    db.execute("ALTER ROLE loader SUPERUSER")
    p = proxy(pool("auto", 1))
    first, second = p.wire("loader"), p.wire("loader")
    first.query("SET session_replication_role = replica")
    shown = [value(each, "SHOW session_replication_role") for each in (second, first)]
    assert shown == ["origin", "replica"]
