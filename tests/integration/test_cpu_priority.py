"""CPU priority: the kernel's share for heavy statements."""

import os
import re
import resource
from pathlib import Path

import pytest

from pgwlm.cli.sandbox.proxy import PGWLM
from tests.harness import background, require, wait_until

POLICY = """
cores = 1
[[queue]]
name = "batch"
user_group = ["bob"]
priority = "lowest"
query_concurrency = 2

[[queue]]
name = "q"
query_concurrency = 2
"""
BY_DEFAULT = {"PGWLM_CPU_PRIORITY": ""}
CAP_SYS_NICE = 1 << 23
CAPABILITIES = int(Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0], 16)
privileged = pytest.mark.skipif(
    not CAPABILITIES & CAP_SYS_NICE or os.getpriority(os.PRIO_PROCESS, 0) > 0,
    reason="needs CAP_SYS_NICE, and a server that is not niced already",
)


def niceness(pid):
    """Of the process, and of its autogroup where the kernel has them."""
    own = os.getpriority(os.PRIO_PROCESS, pid) - os.getpriority(os.PRIO_PROCESS, 0)
    group = Path(f"/proc/{pid}/autogroup")
    return {own, int(group.read_text().split()[-1])} if group.exists() else {own}


def time_slice(pid):
    """None on a kernel that can't set it or doesn't show it."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    path = Path(f"/proc/{pid}/sched")
    found = path.exists() and re.search(r"se\.slice\D+(\d+)", path.read_text())
    return int(found[1]) if found and release >= (6, 12) else None


@privileged
def test_a_heavy_statement_yields_by_its_priority_until_it_ends(db, proxy, gate):
    db.role("bob")
    p = proxy(POLICY, env=BY_DEFAULT)
    p.wait_for_log("--cpu-priority is on")
    clients = [p.connect("alice"), p.connect("bob")]
    pids = [client.info.backend_pid for client in clients]
    running = [gate.hold(client) for client in clients]
    wait_until(lambda: [niceness(pid) for pid in pids] == [{13}, {19}])
    assert time_slice(pids[1]) in (None, 5_000_000)
    gate.open()
    for each in running:
        each.result(20)
    wait_until(lambda: [niceness(pid) for pid in pids] == [{0}, {0}])
    assert time_slice(pids[1]) == time_slice(os.getpid())


@privileged
def test_nothing_yields_while_a_core_is_free(db, proxy, gate):
    p = proxy(POLICY.replace("cores = 1", "cores = 2"), env=BY_DEFAULT)
    first, second = p.connect(), p.connect()
    gate.hold(first)
    background(second.execute, "SELECT pg_sleep(60)")
    wait_until(lambda: niceness(first.info.backend_pid) != {0})
    second.cancel()
    wait_until(lambda: niceness(first.info.backend_pid) == {0})


@privileged
def test_workers_yield_too_and_turning_it_off_restores_them(db, proxy):
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 10000) n")
    p = proxy(POLICY, env=BY_DEFAULT)
    client = p.connect()
    client.execute(
        "SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0;"
        " SET max_parallel_workers_per_gather = 1"
    )
    background(client.execute, "SELECT count(pg_sleep(1)) FROM t")
    workers = "SELECT pid FROM pg_stat_activity WHERE leader_pid = %s"
    ((worker,),) = wait_until(lambda: db.rows(workers, [client.info.backend_pid]))
    wait_until(lambda: niceness(worker) == {19})
    assert p.reload("cpu_priority = false\n" + POLICY)
    wait_until(lambda: niceness(worker) == niceness(client.info.backend_pid) == {0})


@privileged
def test_a_statement_that_others_wait_for_keeps_its_share(db, proxy, gate):
    client = proxy(POLICY, "--cpu-priority").connect()
    client.execute("SELECT pg_advisory_lock(1)")
    gate.hold(client)
    wait_until(lambda: niceness(client.info.backend_pid) == {19})
    background(db.connect().execute, "SELECT pg_advisory_lock(1)")
    wait_until(lambda: niceness(client.info.backend_pid) == {0})


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NICE)[0] != 0, reason="anyone may renice")
def test_without_the_right_to_restore_a_priority_it_says_so(proxy):
    without = [require("setpriv"), "--bounding-set=-sys_nice"] if CAPABILITIES else []
    p = proxy(POLICY, "--cpu-priority", program=[*without, *PGWLM])
    p.wait_for_log("--cpu-priority has no effect.*CAP_SYS_NICE")
