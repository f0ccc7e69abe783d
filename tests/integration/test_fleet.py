"""Several proxies under one set of limits."""

import signal
import threading

import psycopg
import pytest

from pgwlm.cli.sandbox.host import SandboxError
from tests.harness import CONTROL_ROLE, background, wait_until, wire
from tests.harness.overlap import SPAN, most_at_once

TOKEN = {"Authorization": "Bearer t", "Content-Type": "application/json"}


def slots(count):
    return f'[[queue]]\nname = "q"\nquery_concurrency = {count}\n'


@pytest.fixture
def member(db, proxy):
    db.install()
    return lambda policy, **options: proxy(
        policy, "--fleet", "f", env={"PGWLM_HTTP_TOKEN": "t"}, **options
    )


def leased(each):
    return each.metric("pgwlm_fleet_leased_slots", queue="q")


def queued(each, connection, statement):
    before = each.waiting("q")
    future = background(connection.execute, statement)
    each.wait_for_metric("pgwlm_queue_waiting", before + 1, queue="q")
    return future


def stays_waiting(each, future):
    """Through several more reports, each of which could have started it."""
    enough = each.metric("pgwlm_fleet_exchanges_total") + 3
    wait_until(lambda: each.metric("pgwlm_fleet_exchanges_total") >= enough)
    return each.waiting("q") > 0 and not future.done()


def test_three_proxies_share_two_slots_through_a_rolling_restart(db, member):
    db.execute("CREATE TABLE work (place int, n int, began timestamptz, ended timestamptz)")
    insert = f"INSERT INTO work SELECT %s, %s, {SPAN} FROM pg_sleep(0.005)"
    fleet = [member(slots(2)) for _ in range(3)]
    acknowledged, stop = [set() for _ in fleet], threading.Event()

    def client(place, numbers):
        while not stop.is_set():
            try:
                with psycopg.connect(fleet[place].url(), autocommit=True) as connection:
                    while not stop.is_set():
                        connection.execute(insert, [place, number := next(numbers)])
                        acknowledged[place].add(number)
            except psycopg.OperationalError:
                stop.wait(0.05)

    def all_get_work_done():
        before = [len(each) for each in acknowledged]
        wait_until(lambda: all(len(a) > b + 20 for a, b in zip(acknowledged, before, strict=True)))

    clients = [background(client, n % 3, iter(range(n, 10**9, 9))) for n in range(9)]
    try:
        all_get_work_done()
        for place in range(3):
            assert fleet[place].stop() == 0
            fleet[place] = member(slots(2))
            all_get_work_done()
    finally:
        stop.set()
    for each in clients:
        each.result()
    assert sorted(db.rows("SELECT place, n FROM work")) == sorted(
        (place, number) for place, numbers in enumerate(acknowledged) for number in numbers
    )
    assert most_at_once(db.rows("SELECT began, ended FROM work")) == 2


def test_a_fleet_acts_as_one_proxy(db, member):
    """One test, as each start of a proxy takes a second."""
    a, b = member(slots(1)), member(slots(1))
    for check in (
        no_query_costs_a_round_trip,
        the_tables_show_all_proxies,
        a_cancel_finds_its_proxy,
        a_lock_holder_is_admitted_for_another_proxy,
        ordinary_users_are_kept_out,
        limits_follow_reload_and_resize,
        a_revoke_empties_every_cache,
        a_draining_proxy_hands_back_idle_slots,
    ):
        check(db, a, b)


def no_query_costs_a_round_trip(_db, a, _b):
    a.wait_for_metric("pgwlm_fleet_proxies", 2)
    client = a.connect()
    before = a.metric("pgwlm_fleet_exchanges_total")
    for _ in range(500):
        client.execute("SELECT random()")
    assert a.metric("pgwlm_fleet_exchanges_total") - before < 100


def the_tables_show_all_proxies(db, a, b):
    gate = db.gate()
    sql = f"{gate.sql} AS shown"
    first = gate.hold(a.connect(), sql)
    second = queued(b, b.connect(), sql)
    assert stays_waiting(b, second)
    mine = "querytxt ~ 'AS shown$'"
    live = f"SELECT state FROM wlm.svv_wlm_queue WHERE {mine} ORDER BY 1"
    wait_until(lambda: db.rows(live) == [("QueuedWaiting",), ("Running",)])
    assert db.rows("SELECT num_query_tasks FROM wlm.stv_wlm_service_class_config"
                   " WHERE name = 'q'") == [(1,)]  # fmt: skip
    gate.open()
    first.result(), second.result()
    history = f"SELECT count(DISTINCT query), count(DISTINCT proxy) FROM wlm.query_log WHERE {mine}"
    wait_until(lambda: db.rows(history) == [(2, 2)])


def a_cancel_finds_its_proxy(db, a, b):
    def cancel_at_b(key):
        socket = b.wire(login=False)
        socket.send(wire.cancel_request(key))
        socket.read_to_end()

    gate, running, waiting = db.gate(), a.wire(), a.wire()
    running.send(wire.query(gate.sql))
    gate.wait(1)
    waiting.send(wire.query(gate.sql))
    a.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    cancel_at_b(waiting.key[:4] + running.key[4:])
    assert a.waiting("q") == 1
    for client in (waiting, running):
        cancel_at_b(client.key)
        assert client.read_until().sqlstate == "57014"
    assert a.metric("pgwlm_fleet_cancels_total") == 2
    assert not gate.held()


def a_lock_holder_is_admitted_for_another_proxy(db, a, b):
    db.execute("CREATE TABLE account AS SELECT 0 AS n")
    holder, between = a.connect(autocommit=False), db.connect()
    holder.execute("UPDATE account SET n = n + 1")
    direct = background(between.execute, "UPDATE account SET n = n + 10")
    wait_until(lambda: db.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
    blocked = background(b.connect().execute, "UPDATE account SET n = n + 100")
    wait_until(lambda: db.active("n + 100"))
    holder.execute("UPDATE account SET n = n + 1")
    holder.commit()
    blocked.result(), direct.result()
    assert db.value("SELECT n FROM account") == 112
    assert a.metric("pgwlm_admitted_over_limit_total") == 1


def ordinary_users_are_kept_out(db, a, b):
    alice = db.connect()
    for statement in (
        "SELECT channel FROM wlm.fleets",
        "SELECT report FROM wlm.fleet_members",
        "DELETE FROM wlm.fleet_members",
        "SELECT wlm.fleet_exchange('f', 1, '0', '{}', 0, NULL, NULL, NULL, true)",
        "SELECT wlm.fleet_compact()",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            alice.execute(statement)
    reader = db.connect(db.role("reader", "pg_read_all_data"))
    seen = "SELECT fleet FROM wlm.fleets UNION ALL SELECT fleet FROM wlm.fleet_members"
    assert reader.execute(seen).fetchall() == []
    assert len(db.rows(seen)) == 3
    with reader.transaction():  # as a dump would
        reader.execute("LOCK wlm.fleets, wlm.fleet_members IN ACCESS SHARE MODE")
        for each in (a, b, a):
            each.connect().execute("SELECT random()")


def limits_follow_reload_and_resize(db, a, b):
    assert a.reload(slots(4))
    for each in (a, b):
        each.wait_for_metric("pgwlm_fleet_differing_policies", 1)
        each.wait_for_log("has a different policy")
    gate = db.gate()
    first = gate.hold(a.connect())
    second = queued(a, a.connect(), gate.sql)
    assert stays_waiting(a, second)
    assert b.reload("# the same, differently written\n" + slots('"4"'))
    gate.wait(2)
    a.wait_for_metric("pgwlm_fleet_differing_policies", 0)

    wide = b.connect()
    wide.execute("SET wlm_query_slot_count = 4")
    third = queued(b, wide, "SELECT random()")
    assert stays_waiting(b, third)
    gate.open()
    first.result(), second.result(), third.result()

    assert b.get("/api/queues/q/resize", TOKEN, b'{"slots": 1}')[0] == 200
    wait_until(lambda: leased(a) + leased(b) == 1)
    assert a.get("/api/queues/q/restore", TOKEN, b"{}")[0] == 200
    wait_until(lambda: leased(a) == leased(b) == 2)


def a_revoke_empties_every_cache(db, a, b):
    db.execute("CREATE TABLE secret AS SELECT 1 AS n")
    for each in (a, b):
        assert each.reload(slots(4) + "cache_max_time = 600")
    reader = b.connect()

    def is_refused():
        try:
            reader.execute("SELECT n FROM secret")
        except psycopg.errors.InsufficientPrivilege:
            return True
        return False

    wait_until(lambda: not is_refused() and b.metric("pgwlm_cache_hits_total"))
    a.connect("postgres").execute("REVOKE ALL ON secret FROM PUBLIC")
    wait_until(is_refused)


def a_draining_proxy_hands_back_idle_slots(db, a, b):
    gate = db.gate()
    last = gate.hold(a.connect())
    a.signal(signal.SIGTERM)
    wait_until(lambda: leased(b) == 3)
    gate.open()
    last.result()
    assert a.process.wait(20) == 0
    assert db.value("SELECT count(*) FROM wlm.fleet_members") == 1
    wait_until(lambda: leased(b) == 4)


def test_a_dead_proxys_slots_come_back_once_its_statements_have_stopped(db, member):
    a, b = member(slots(2)), member(slots(2))
    gate, lingering = db.gate(), db.gate()
    deaf = a.connect()
    deaf.execute("SET client_connection_check_interval = 0")
    lingering.hold(deaf)
    gate.hold(a.connect())
    survivors = db.gate()
    waiters = [queued(b, b.connect(), survivors.sql) for _ in range(2)]
    assert stays_waiting(b, waiters[0])
    a.signal(signal.SIGKILL)
    survivors.wait(1)
    assert not gate.held()
    assert lingering.held()
    assert stays_waiting(b, waiters[1])
    lingering.open()
    survivors.wait(2)
    b.wait_for_metric("pgwlm_fleet_proxies", 1)
    wait_until(lambda: db.value("SELECT count(*) FROM wlm.fleet_members") == 1)
    survivors.open()


def test_a_proxy_without_its_coordinator_serves_on_and_rejoins(db, member):
    policy = '[[queue]]\nname = "one"\nquery_group = "one"\nquery_concurrency = 1\n' + slots(4)
    a, b = member(policy), member(policy)
    wait_until(lambda: leased(a) == leased(b) == 2)
    db.execute(f"ALTER ROLE {CONTROL_ROLE} NOLOGIN")
    db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE application_name = 'pgwlm fleet'"
    )
    gate, futures = db.gate(), []
    for each in (a, b):
        each.wait_for_log("cut off from fleet")
        each.wait_for_metric("pgwlm_fleet_cut_off", 1)
        each.connect().execute("/* query_group='one' */ SELECT random()")
        futures += [gate.hold(each.connect()) for _ in range(2)]
        futures.append(queued(each, each.connect(), gate.sql))
    db.execute("DELETE FROM wlm.fleet_members")  # as after a crash of the server
    db.execute(f"ALTER ROLE {CONTROL_ROLE} LOGIN")
    for each in (a, b):
        each.wait_for_metric("pgwlm_fleet_proxies", 2)
    gate.open()
    for future in futures:
        future.result()
    wait_until(lambda: sum(p.metric("pgwlm_fleet_leased_slots") for p in (a, b)) == 4 + 1 + 1)


def test_a_member_whose_clients_share_backends_stays_in_its_fleet(member):
    one = member('pool_mode = "transaction"\npool_size = 2\n' + slots(2))
    clients = [one.wire() for _ in range(5)]
    enough = one.metric("pgwlm_fleet_exchanges_total") + 2
    wait_until(lambda: one.metric("pgwlm_fleet_exchanges_total") >= enough)
    assert [each.query("SELECT 1 FROM pg_sleep(0)").rows for each in clients] == [[("1",)]] * 5
    assert "coordinator" not in one.log()


def test_the_members_table_stays_small_beside_a_long_transaction(db):
    db.install()
    old = db.connect(autocommit=False)
    old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    control = db.connect(CONTROL_ROLE)
    control.execute("SET synchronous_commit = off; INSERT INTO wlm.fleets VALUES ('f')")
    report = "SELECT * FROM wlm.fleet_exchange('f', %s, '1h', %s, %s, %s, '{1}', %s, false)"
    many = db.value("SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n")
    control.execute(report, [1, "first", 1, None, many])
    for _ in range(800):
        control.execute(report, [2, "x" * 1500, 0, None, "{}"])
    assert db.value("SELECT pg_relation_size('wlm.fleet_members')") < 600_000
    assert db.value("SELECT backends FROM wlm.fleet_members WHERE proxy = 1") == many
    # A take holds only against the takes that its proxy has seen.
    for seen, stored in (('{"1": 0}', 0), ('{"1": 1}', 1)):
        control.execute(report, [2, "took", 1, seen, "{}"])
        assert db.value("SELECT takes FROM wlm.fleet_members WHERE proxy = 2") == stored


def test_a_fleet_needs_the_schema_and_can_be_joined_by_a_reload(db, proxy):
    with pytest.raises(SandboxError, match=r"schema wlm, which is missing.*pgwlm install"):
        proxy(slots(1), "--fleet", "f")
    alone = proxy(slots(1))
    assert not alone.reload('fleet = "f"\n' + slots(1))
    assert alone.metric("pgwlm_fleet_exchanges_total") == 0
    db.install()
    assert alone.reload()
    wait_until(lambda: leased(alone) == 1)
    assert alone.reload(slots(1))
    wait_until(lambda: not db.rows("SELECT 1 FROM wlm.fleet_members"))
    alone.connect().execute("SELECT random()")
