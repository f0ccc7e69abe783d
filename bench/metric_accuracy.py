"""How far the rule metrics are from the truth, with the server's /proc and without it.

Each statement goes through pgwlm on one long-lived connection, and its figures are read from the
history afterwards, so they include what the last sample missed.
"""

import argparse
import re
import threading
import time
import uuid
from contextlib import suppress
from statistics import mean

import psutil
import psycopg

from bench.measuring import (
    describe_setup,
    markdown_table,
    progress,
    run_benchmark,
    wait_for,
)
from pgwlm.cli.sandbox.cluster import SUPERUSER, Cluster
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, ProxyProcess, install

MEGABYTE = 1 << 20
SETTINGS = {"shared_buffers": "16MB", "log_temp_files": 0, "jit": "off", "autovacuum": "off"}
FULL_TEXT = {"PGWLM_HISTORY_TEXT": "full"}  # a statement is found by its comment
POLICY = """
[[queue]]
name = "all"
query_concurrency = 5

[[queue.rules]]
rule_name = "wants_a_plan"
predicate = ["query_cost < 1"]
action = "log"
"""
DATA = """
CREATE UNLOGGED TABLE big AS
    SELECT n, n % 1000 AS k, md5(n::text) AS a FROM generate_series(1, {rows}) n;
CREATE UNLOGGED TABLE small AS SELECT n AS k FROM generate_series(0, 999) n;
CREATE EXTENSION file_fdw;
CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
COPY (SELECT * FROM big LIMIT 100000) TO '{directory}/outside.tsv';
CREATE FOREIGN TABLE outside (n int, k int, a text) SERVER files
    OPTIONS (filename '{directory}/outside.tsv');
VACUUM ANALYZE; ANALYZE outside;
"""

SERIAL = "SET max_parallel_workers_per_gather = 0"
PARALLEL = "SET max_parallel_workers_per_gather = 2; SET parallel_setup_cost = 0"
SLOW = "md5(md5(a)) <> ''"
CPU, PERCENT, SPILL = "query_cpu_time", "query_cpu_usage_percent", "query_temp_blocks_to_disk"
READ, MEMORY = "query_blocks_read", "query_memory_mb"

SAMPLED = [
    ("scan", SERIAL, f"SELECT count(*) FROM big WHERE {SLOW}", [CPU, PERCENT, READ]),
    (
        "parallel scan",
        PARALLEL,
        f"SELECT count(*) FROM big WHERE {SLOW} AND md5(a) <> ''",
        [CPU, READ, "cpu_skew", "io_skew", "parallel_workers"],
    ),
    (
        "sort on disk",
        f"{SERIAL}; SET work_mem = '4MB'",
        "SELECT count(md5(a)) FROM (SELECT a FROM big ORDER BY a OFFSET 0) sorted",
        [CPU, SPILL],
    ),
    (
        "sort in memory",
        f"{SERIAL}; SET work_mem = '1GB'",
        "SELECT count(md5(a)) FROM (SELECT a FROM big ORDER BY a OFFSET 0) sorted",
        [MEMORY],
    ),
    (
        "parallel hash join",
        f"{PARALLEL}; SET work_mem = '4MB'; SET enable_mergejoin = off",
        "SELECT count(md5(x.a || y.a)) FROM big x JOIN big y USING (n)",
        [CPU, SPILL],
    ),
]
PLANNED = [
    ("filtered scan", "SELECT count(*) FROM big WHERE k = 7", "scan_row_count", "Seq Scan"),
    ("join", "SELECT count(*) FROM big JOIN small USING (k)", "join_row_count", "Hash Join"),
    (
        "join on an expression",
        "SELECT count(*) FROM big JOIN small USING (k) WHERE n % 2 = 0",
        "join_row_count",
        "Hash Join",
    ),
    (
        "cross join",
        "SELECT count(*) FROM small x, small y WHERE x.k < y.k",
        "nested_loop_join_row_count",
        "Nested Loop",
    ),
    ("file_fdw", "SELECT count(*) FROM outside", "spectrum_scan_row_count", "Foreign Scan"),
]


class Workers(threading.Thread):
    """Polls the kernel for a leader and its workers, for the truth about skew and memory."""

    def __init__(self, leader):
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._leader = leader
        self._others = set(leader.parent().children()) - {leader}
        self._before = self._counters(leader)
        self._last = {}
        self.most_memory = 0

    def run(self):
        group = {self._leader}
        deadline = time.monotonic() + 0.3
        while not self.done.wait(0.02):
            if time.monotonic() < deadline:
                group |= set(self._leader.parent().children()) - self._others
            for process in group:
                with suppress(psutil.Error):
                    self._last[process] = self._counters(process)
            memory = self._leader.memory_info()
            self.most_memory = max(self.most_memory, memory.rss - memory.shared)

    def skew(self, counter):
        used = [
            counters[counter] - (self._before[counter] if process == self._leader else 0)
            for process, counters in self._last.items()
        ]
        return max(used) / mean(used)

    @staticmethod
    def _counters(process):
        return {"cpu": sum(process.cpu_times()[:2]), "read": process.io_counters().read_chars}


def cpu_so_far(leader):
    """The postmaster collects the time of each worker that exits."""
    return sum(leader.cpu_times()[:2]) + sum(leader.parent().cpu_times()[2:4])


def nodes(plan):
    yield plan
    for child in plan.get("Plans", []):
        yield from nodes(child)


def analyze(client, sql):
    options = "ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON"
    return client.execute(f"EXPLAIN ({options}) {sql}", prepare=False).fetchone()[0][0]["Plan"]


def tagged(sql):
    return f"{sql} /* {uuid.uuid4()} */"


def recorded(cluster, sql, column):
    """That column of the history, once the tagged statement has reached it."""
    lookup = f"SELECT {column} FROM wlm.svv_wlm_query_history WHERE strpos(querytxt, %s) > 0"
    with psycopg.connect(cluster.url(database=CONTROL_DATABASE), autocommit=True) as reader:
        (value,) = wait_for(lambda: reader.execute(lookup, [sql]).fetchone(), f"a record of {sql}")
    return value or {}


def run_sampled(cluster, client, settings, sql, metrics):
    client.execute(f"RESET ALL; {settings}")
    leader = psutil.Process(client.info.backend_pid)
    log_before, cpu_before, began = len(cluster.log()), cpu_so_far(leader), time.monotonic()
    workers = Workers(leader)
    if "cpu_skew" in metrics or MEMORY in metrics:
        workers.start()
    watched = tagged(sql)
    plan = analyze(client, watched)
    seconds = time.monotonic() - began
    workers.done.set()
    time.sleep(0.05)  # for the postmaster to collect the workers
    cpu = cpu_so_far(leader) - cpu_before
    figures = recorded(cluster, watched, "metrics")
    spilled = re.findall(r"temporary file: .*, size (\d+)", cluster.log()[log_before:])
    truths = {
        CPU: lambda: cpu,
        PERCENT: lambda: 100 * cpu / seconds,
        READ: lambda: plan["Shared Read Blocks"] * 8192 / MEGABYTE,
        SPILL: lambda: sum(map(int, spilled)) / MEGABYTE,
        MEMORY: lambda: workers.most_memory / MEGABYTE,
        "cpu_skew": lambda: workers.skew("cpu"),
        "io_skew": lambda: workers.skew("read"),
        "parallel_workers": lambda: max(node.get("Workers Launched", 0) for node in nodes(plan)),
    }
    progress(f"{seconds:.1f} s: {sql}")
    if READ in metrics and READ not in figures:
        client.execute(plain := tagged(sql))  # EXPLAIN itself has no plan to estimate from
        figures[READ] = recorded(cluster, plain, "estimates")[READ]
    return {metric: (figures.get(metric), truths[metric]()) for metric in metrics}


def run_blocked(cluster, client, seconds=2.0):
    with psycopg.connect(cluster.url(), autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        release = threading.Timer(seconds, holder.execute, ["SELECT pg_advisory_unlock(1)"])
        release.start()
        began = time.monotonic()
        client.execute(sql := tagged("SELECT pg_advisory_xact_lock(1)"))
        truth = time.monotonic() - began
        release.join()
    return recorded(cluster, sql, "metrics").get("query_blocked_time"), truth


def run_planned(cluster, client, sql, metric, kind):
    client.execute(f"RESET ALL; {PARALLEL}")
    client.execute(plain := tagged(sql))
    estimate = recorded(cluster, plain, "estimates").get(metric)
    rejected = ("Rows Removed by Filter", "Rows Removed by Join Filter")
    return estimate, max(
        (node["Actual Rows"] + sum(node.get(key, 0) for key in rejected)) * node["Actual Loops"]
        for node in nodes(analyze(client, sql))
        if node["Node Type"] == kind
    )


def measure(cluster, upstream, rounds):
    """Pairs of a figure and its truth, by metric and case."""
    results = {}
    with ProxyProcess(upstream, POLICY, ["--cores", psutil.cpu_count()], env=FULL_TEXT) as proxy:
        login = {"port": proxy.port, "user": SUPERUSER, "autocommit": True}
        with psycopg.connect(cluster.url(), prepare_threshold=None, **login) as client:
            for _ in range(rounds):
                for case, settings, sql, metrics in SAMPLED:
                    for metric, pair in run_sampled(
                        cluster, client, settings, sql, metrics
                    ).items():
                        results.setdefault((metric, case), []).append(pair)
            results["query_blocked_time", "lock wait"] = [run_blocked(cluster, client)]
            for case, sql, metric, kind in PLANNED:
                results[metric, case] = [run_planned(cluster, client, sql, metric, kind)]
    return results


def worst_error(pairs):
    if any(figure is None for figure, _ in pairs):
        return "unknown"
    return f"{max([figure / truth - 1 for figure, truth in pairs], key=abs):+.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=2_000_000, help="in the large table")
    options = parser.parse_args()
    with Cluster(SETTINGS) as cluster:
        cluster.add_login(CONTROL_ROLE)
        upstream = install(cluster)
        cluster.sql(DATA.format(rows=options.rows, directory=cluster.directory))
        probed = measure(cluster, upstream, options.rounds)
        cluster.sql(
            "DROP FUNCTION wlm.probe_processes, wlm.probe_temp_files, wlm.probe_host",
            CONTROL_DATABASE,
        )
        unprobed = measure(cluster, upstream, options.rounds)
        print(f"{describe_setup(cluster)}; the worst of {options.rounds} runs\n")
    rows = [
        [
            f"`{key[0]}`, {key[1]}",
            f"{mean(truth for _, truth in probed[key]):,.1f}",
            worst_error(probed[key]),
            worst_error(unprobed[key]),
        ]
        for key in sorted(probed)
    ]
    print(markdown_table(["metric and statement", "truth", "with /proc", "without"], rows))


if __name__ == "__main__":
    run_benchmark(main)
