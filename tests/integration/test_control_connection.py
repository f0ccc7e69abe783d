"""Role membership, and what clients notice when the control connection fails: nothing."""

import asyncio
import time
from dataclasses import replace

import psutil

from pgwlm.control import channel
from pgwlm.control.monitor import Monitor
from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.settings import Settings
from pgwlm.session.steps.labels import SERVER
from pgwlm.wlm.manager import WorkloadManager
from tests.harness import CONTROL_ROLE, wait_until
from tests.harness.policy import rule
from tests.integration.monitoring import aborted, watched

MONITOR = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{channel.APPLICATION_NAME}'"


def queue_of(p, client):
    before = p.metric("pgwlm_queries_total", queue="etl")
    client.execute("SELECT count(*) FROM generate_series(1, 2)")
    return "etl" if p.metric("pgwlm_queries_total", queue="etl") > before else "default"


def test_grants_and_revokes_count_for_connections_that_are_open(db, proxy):
    db.role("loaders", "etl", options="NOLOGIN")
    p = proxy('[[queue]]\nname = "etl"\nuser_group = ["etl"]\nquery_concurrency = 2')
    alice, superuser = p.connect(), p.connect("postgres")
    assert (queue_of(p, alice), queue_of(p, superuser)) == ("default", "default")
    db.execute("GRANT loaders TO alice")
    wait_until(lambda: queue_of(p, alice) == "etl")
    db.execute("ALTER ROLE etl RENAME TO former_etl")
    wait_until(lambda: queue_of(p, alice) == "default")


def test_clients_carry_on_while_the_control_connection_is_down(db, proxy, gate):
    blocked = rule("blocked", "abort", "query_blocked_time > 0.1")
    slow = rule("slow", "abort", "query_execution_time > 1")
    timed = '[[queue]]\nname = "timed"\nquery_group = "timed"\nquery_concurrency = 1\n'
    p = proxy(timed + blocked + slow + watched(blocked))
    db.execute(f"ALTER ROLE {CONTROL_ROLE} NOLOGIN")
    db.execute(f"SELECT pg_terminate_backend(pid) FROM ({MONITOR}) monitor")
    p.wait_for_log("no control connection")
    client = p.connect()
    aborted(client, f"/* query_group='timed' */ {gate.sql}", "slow")
    db.execute(f"ALTER ROLE {CONTROL_ROLE} LOGIN")
    p.wait_for_metric("pgwlm_control_connection_up", 1)
    aborted(client, gate.sql, "blocked")


def test_clients_carry_on_while_the_control_connection_hangs(db, proxy, gate):
    p = proxy(watched(rule("blocked", "abort", "query_blocked_time > 0.1")))
    stuck = psutil.Process(db.value(MONITOR))
    stuck.suspend()
    try:
        client = p.connect()
        assert client.execute("SELECT count(*) FROM generate_series(1, 9)").fetchone() == (9,)
        assert "no control connection" not in p.log()
        aborted(client, gate.sql, "blocked")  # by way of a new control connection
        assert "no answer in" in p.log()
    finally:
        stuck.resume()


def watch(url, scenario):
    """Runs a coroutine function beside a Monitor that has no proxy around it."""

    async def main():
        settings = Settings(upstream=url, cpu_priority=False)
        manager = WorkloadManager(Policy((Queue("q"),), "q"), settings, time.monotonic())
        monitor = Monitor(settings, manager)
        running = asyncio.create_task(monitor.run())
        await monitor.first_contact(20)
        try:
            await scenario(monitor, manager, settings)
        finally:
            running.cancel()
            await asyncio.wait([running])

    asyncio.run(main())


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def test_after_a_change_of_upstream_old_pids_are_left_alone(db, new_db):
    standby = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
    other = new_db({"max_connections": 33, **standby})
    victim = other.connect()
    old, new = (each.value(f"SELECT {SERVER}::text") for each in (db, other))

    async def scenario(monitor, manager, settings):
        assert monitor.server_version == db.admin.info.server_version
        assert monitor.watches(old)
        monitor.reload(replace(settings, upstream=other.url(CONTROL_ROLE)))
        await until(lambda: monitor.connected)
        assert monitor.connection_room == 30
        assert monitor.watches(new) and not monitor.watches(old)
        assert not await monitor.terminate(other.admin.info.backend_pid)  # a superuser's

        pid = victim.info.backend_pid
        assert not await monitor.awaits_standby(pid)
        victim.pgconn.send_query(b"SET synchronous_commit = on; CREATE TABLE t ()")
        await until(lambda: other.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
        assert await monitor.awaits_standby(pid)
        assert await monitor.terminate(pid)

    watch(db.url(CONTROL_ROLE), scenario)


def test_installing_the_probe_counts_without_a_restart(db):
    db.execute(f"ALTER ROLE {CONTROL_ROLE} SET max_parallel_workers = 77")

    async def scenario(monitor, manager, settings):
        assert (monitor.cores, "query_memory_mb" in monitor.sources) == (77, False)
        await asyncio.to_thread(db.install)
        await until(lambda: 1 <= monitor.cores <= len(psutil.Process().cpu_affinity()))
        assert "probe function" in monitor.sources["query_memory_mb"]
        monitor.reload(replace(settings, cores=99))
        await until(lambda: monitor.cores == 99)

    watch(db.url(CONTROL_ROLE), scenario)
