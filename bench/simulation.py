"""How far `pgwlm suggest` and `pgwlm simulate` can be trusted, and how fast a replay is.

`accuracy` takes the steps of docs/tuning.md under the flood of bench.protection. `speed` replays a
generated history, reading included.
"""

import argparse
import importlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import uvloop

from bench import protection_workloads
from bench.measuring import (
    describe_setup,
    markdown_table,
    progress,
    run_benchmark,
)
from bench.protection_load import CLASSES, Load
from bench.protection_report import Result
from pgwlm.cli.sandbox.cluster import Cluster, connection_url
from pgwlm.cli.sandbox.host import SandboxError, clean_environment
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, PGWLM, ProxyProcess, install

LEAST_GAIN = 3.0
MOST_ERROR = 0.3
MOST_SECONDS_PER_MILLION = 30.0

# Each second: 495 paced statements of about 1 ms on 50 connections, and 5 heavy ones from 8
# clients that never pause. Together they keep two cores busy.
GENERATED_HISTORY = """
INSERT INTO wlm.query_intake (
    query, arrived_at, entered_at, started_at, ended_at, queue_time, exec_time, returned_rows,
    returned_bytes, memory, fingerprint, proxy, priority, userid, pid, service_class, slot_count,
    hops, would_wait, superuser, is_light, is_read, is_write, is_spared, outcome, kind, queue_name,
    priority_name, metrics, user_name, database, query_group, application_name, client_address,
    reason, roles, querytxt)
SELECT n, at, at, at, at + ran * interval '1 s', 0, ran * 1e6, 10, 500, 0,
       CASE WHEN heavy THEN 1000 + turn % 20 ELSE n % 997 END, 1, 1, 0,
       CASE WHEN heavy THEN 100 + turn % 8 ELSE n % 50 END, 100, 1, 0, false, false, false, true,
       false, false, 'completed', 'select', 'Default queue', 'Normal',
       CASE WHEN heavy THEN '{"query_cpu_time": 0.28, "query_memory_mb": 9, "parallel_workers": 0,
                              "query_blocked_time": 0, "unsampled_time": 0.05}'::jsonb END,
       login, 'postgres', '', 'bench', '127.0.0.1', 'no other queue matches', ARRAY[login],
       'SELECT status, count(*), sum(total) FROM orders WHERE customer = ' || n || ' GROUP BY 1'
FROM generate_series(1, :statements) n,
     LATERAL (SELECT n % 100 = 0, n / 100) kind (heavy, turn),
     LATERAL (SELECT now() AT TIME ZONE 'UTC' - (:statements + 5000 - n) * interval '2 ms',
                     CASE WHEN heavy THEN 1.599 ELSE 0.002 + n % 7 * 0.001 END,
                     CASE WHEN heavy THEN 'report' ELSE 'dashboard' END) run (at, ran, login);
VACUUM ANALYZE wlm.query_log;
"""


def pgwlm(upstream, *arguments):
    done = subprocess.run(
        [*PGWLM, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=clean_environment() | {"PGWLM_UPSTREAM": upstream},
    )
    if done.returncode:
        raise SandboxError(f"pgwlm {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def flood(cluster, upstream, flags, load):
    """What the clients saw, and since when."""
    since = datetime.now(UTC).isoformat()
    with ProxyProcess(upstream, flags=flags) as proxy:
        urls = {n: connection_url(proxy.port, n, "postgres", cluster.password) for n in CLASSES}
        seen = Result([uvloop.run(load(urls).run("flood", warm=True))])
        proxy.stop()
    return seen, since


def mean_responses(upstream, policy, since, column):
    found = json.loads(pgwlm(upstream, "simulate", policy, "--since", since, "--json"))
    queues = [queue for queue in found["policies"][1]["queues"] if queue["statements"]]
    return {queue["name"]: queue["under"][column]["response_mean"] for queue in queues}


def tune_once(cluster, upstream, workload, size, seed, policy):
    """The enforced run has other literals and other arrival times than the observed one."""
    before, since = flood(
        cluster, upstream, ["--observe"], lambda urls: Load(workload, urls, seed, size)
    )
    pgwlm(upstream, "suggest", "--since", since, "--output", policy)
    simulated = mean_responses(upstream, policy, since, str(policy))
    after, since = flood(
        cluster, upstream, ["--config", policy], lambda urls: Load(workload, urls, -seed, size)
    )
    return before, after, simulated, mean_responses(upstream, policy, since, "recorded")


def accuracy(cluster, upstream, arguments, directory):
    name = f"{protection_workloads.__name__}.{arguments.workload}"
    workload = importlib.import_module(name).WORKLOAD
    cluster.sql(
        f"\\set scale {arguments.size:f}\n{workload.setup}"
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC; VACUUM ANALYZE; CHECKPOINT"
    )
    effects, errors, met = [], [], True
    for number in range(1, arguments.rounds + 1):
        progress(f"round {number}")
        policy = directory / f"suggested-{number}.toml"
        before, after, simulated, real = tune_once(
            cluster, upstream, workload, arguments.size, number, policy
        )
        queues = json.loads(pgwlm(upstream, "check", policy, "--json"))["queues"]
        slots = {queue["name"]: queue["query_concurrency"] for queue in queues}
        p95 = [each.percentile("dashboard", 95) for each in (before, after)]
        met &= p95[0] >= LEAST_GAIN * p95[1]
        effects.append(
            [str(number), *(f"{1000 * each:.1f}" for each in p95), f"{p95[0] / p95[1]:.1f}"]
            + [f"{each.throughput('heavy'):.2f}" for each in (before, after)]
            + [f"{1000 * fmean(after.times(kind)):,.1f}" for kind in ("dashboard", "heavy")]
        )
        for queue, seconds in real.items():
            error = simulated[queue] / seconds - 1
            met &= abs(error) <= MOST_ERROR
            times = [f"{1000 * each:,.1f}" for each in (simulated[queue], seconds)]
            errors.append([f"{number}: {queue}", str(slots[queue]), *times, f"{error:+.0%}"])
    headings = ["round", "dashboard p95, observed", "enforced", "times better"]
    headings += ["heavy per s, observed", "enforced", "dashboard mean, enforced", "heavy mean"]
    print(f"\nAt the clients, in ms:\n\n{markdown_table(headings, effects)}")
    headings = ["round: queue", "slots", "simulated", "real", "error"]
    print(f"\nMean response time at the proxy, in ms:\n\n{markdown_table(headings, errors)}")
    return met


def speed(cluster, upstream, arguments, directory):
    cluster.sql(
        f"TRUNCATE wlm.query_log;\n\\set statements {arguments.statements}\n{GENERATED_HISTORY}",
        CONTROL_DATABASE,
    )
    policy = directory / "generated.toml"
    seconds = {}
    for command in (("suggest", "--output", policy), ("simulate", policy)):
        began = time.monotonic()
        printed = pgwlm(upstream, *command)
        seconds[command[0]] = time.monotonic() - began
    progress(printed)
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(
        f"\n{arguments.statements:,} statements: simulate {seconds['simulate']:.1f} s (two"
        f" policies), suggest {seconds['suggest']:.1f} s, at most {megabytes:,.0f} MB."
    )
    return seconds["simulate"] <= MOST_SECONDS_PER_MILLION * max(1, arguments.statements / 1e6)


PARTS = {"accuracy": accuracy, "speed": speed}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.simulation", description=__doc__)
    add = parser.add_argument
    add("--part", action="append", choices=PARTS, help="default: both")
    add("--workload", default="orders", help="one of bench.protection's (default orders)")
    add("--rounds", type=int, default=3, help="of observe, suggest and enforce (default 3)")
    add("--size", type=float, default=1.0, help="scales the data and the flood (default 1)")
    add("--statements", type=int, default=1_000_000, help="to replay (default 1000000)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.statements < 1 or not 0.01 <= arguments.size <= 1000:
        parser.error("--rounds and --statements must be at least 1, and --size from 0.01 to 1000")
    return arguments


def main():
    arguments = parse_arguments()
    settings = {"shared_buffers": "512MB", "autovacuum": "off"}
    with Cluster(settings) as cluster, tempfile.TemporaryDirectory() as directory:
        for login in (*CLASSES, CONTROL_ROLE):
            cluster.add_login(login)
        upstream = install(cluster)
        print(describe_setup(cluster))
        missed = [
            part
            for part in arguments.part or PARTS
            if not PARTS[part](cluster, upstream, arguments, Path(directory))
        ]
    if missed:
        sys.exit(f"A target was missed: {', '.join(missed)}.")


if __name__ == "__main__":
    run_benchmark(main)
