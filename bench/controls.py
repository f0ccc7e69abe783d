"""What budgets for 10,000 tenants and 1,000 blocks add to the proxy's CPU time for a query."""

import argparse
import json
import urllib.request
from statistics import median

import psutil

from bench.measuring import describe_setup, markdown_table, run_benchmark
from bench.stage import policy, set_stage
from bench.workloads import pgbench
from pgwlm.cli.sandbox.host import SandboxError
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, DIRECT_HTTP, install

TENANTS = 10_000
BLOCKS = 1_000
TOKEN = 'http_token = "bench"'
CONTROLLED = policy(
    'query_concurrency = 200\nfair_by = "tenant"',
    '[[queue.rules]]\nrule_name = "budget"\npredicate = "user_execution_time > 1h"\n'
    'window = "1h"\naction = "refuse"\n',
    TOKEN,
)
READ = "\\set aid random(1, 100000)\n{}SELECT abalance FROM pgbench_accounts WHERE aid = :aid;"


def tagged(tenants):
    script = f"\\set tenant random(1, {tenants})\n" + READ.format("/* tenant=':tenant' */ ")
    return pgbench(8, "simple", script)


def post(proxy, path):
    request = urllib.request.Request(
        proxy.http_url + path, b"{}", {"Authorization": "Bearer bench"}
    )
    with DIRECT_HTTP.open(request, timeout=20) as response:
        if not json.load(response)["stored"]:
            raise SandboxError(f"a block was not stored:\n{proxy.log()}")


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20


def visit(target, tenants):
    with target.connect() as connection:
        for tenant in tenants:
            connection.execute(f"/* tenant='{tenant}' */ SELECT 1 FROM pgbench_branches")


def plain_proxy(stage):
    """With a schema of its own, or it would share the blocks."""
    install(stage.cluster, "plain")
    return stage.pgwlm(control_database="plain")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.controls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each (default 7)")
    parser.add_argument("--seconds", type=int, default=2, help="length of a turn (default 2)")
    arguments = parser.parse_args()
    loads = {
        f"{TENANTS:,} tenants": tagged(TENANTS),
        "no tags": pgbench(8, "simple", READ.format("")),
    }
    with (
        set_stage(arguments.rounds, arguments.seconds, 1) as stage,
        plain_proxy(stage) as (plain, _),
        stage.pgwlm(CONTROLLED) as (controlled, proxy),
    ):
        for fingerprint in range(1, BLOCKS + 1):
            post(proxy, f"/api/blocks/{fingerprint}/block")
        for target in (plain, controlled):
            visit(target, range(1, TENANTS + 1))
        rows = []
        for name, load in loads.items():
            runs = stage.turns(load, {"without": plain, "with": controlled})
            costs = [[run.cpu_per_unit for run in each] for each in runs.values()]
            extra = [100 * (ours / base - 1) for base, ours in zip(*costs, strict=True)]
            spread = f"{min(extra):+.0f}% to {max(extra):+.0f}%"
            rows.append(
                [
                    name,
                    *(f"{median(each) * 1e6:.1f} µs" for each in costs),
                    f"{median(extra):+.1f}%",
                    spread,
                ]
            )
        sizes = []
        for turn in range(1, 4):
            visit(controlled, range(turn * 10**6, turn * 10**6 + 4 * TENANTS))
            sizes.append(f"{megabytes(proxy):.0f} MB")
        stored = "SELECT count(DISTINCT account) FROM wlm.budget_usage"
        print(describe_setup(stage.cluster))
        print(f"{int(stage.cluster.sql(stored, CONTROL_DATABASE)):,} users' totals were stored.")
    print(markdown_table(["load", "without", "with", "extra CPU", "range"], rows))
    print(f"\nMemory after each {4 * TENANTS:,} more tenants: {', '.join(sizes)}")


if __name__ == "__main__":
    run_benchmark(main)
