"""What pgwlm costs: in turns with PgBouncer, with routing, a rule and history on."""

import argparse
import fnmatch
from contextlib import ExitStack
from statistics import median

from bench import pgbouncer
from bench.goals import CHECKS
from bench.measuring import describe_setup, markdown_table, progress, run_benchmark
from bench.stage import OTHER_DATABASE, QUEUE, set_stage
from bench.workloads import WORKLOADS
from pgwlm.cli.sandbox.host import SandboxError

WORKLOAD_HEADINGS = [
    "workload",
    "direct /s",
    "PgBouncer /s",
    "pgwlm /s",
    "ratio",
    "range",
    "goal",
    "PgBouncer CPU",
    "pgwlm CPU",
]
OTHER_HEADINGS = ["over the other build", "range"]
CHECK_HEADINGS = ["what", "figure", "at most", "from"]


def compare(stage, workload, other):
    direct = stage.direct(workload.tls)
    setup = f"\\cd {stage.cluster.directory}\n{workload.setup}"
    direct.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", stdin=setup)
    with (
        stage.pgbouncer(workload.pgbouncer, workload.tls) as theirs,
        stage.pgwlm(workload.policy, workload.tls) as (ours, proxy),
        ExitStack() as stack,
    ):
        targets = {"PgBouncer": theirs, "pgwlm": ours}
        if other and "pool_mode" not in workload.policy:  # which the first release lacks
            build = stage.pgwlm(workload.policy, workload.tls, OTHER_DATABASE, [other])
            targets["other"] = stack.enter_context(build)[0]
        runs = {"direct": [stage.turn(workload.load, direct)]}
        runs |= stage.turns(workload.load, targets)
        if not proxy.metric("pgwlm_queries_total", queue=QUEUE):
            raise SandboxError(f"{workload.name} never went through queue {QUEUE}:\n{proxy.log()}")
    return runs


def _ratios(runs, name):
    """Taken within a round, where both sides met the same machine."""
    pairs = zip(runs["pgwlm"], runs[name], strict=True)
    return [ours.per_second / theirs.per_second for ours, theirs in pairs]


def _spread(ratios):
    return [f"{median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}"]


def summarise(workload, runs, other=None):
    ratios = _ratios(runs, "PgBouncer")
    rates = (median(run.per_second for run in runs[name]) for name in runs if name != "other")
    against = _spread(_ratios(runs, "other")) if "other" in runs else ["", ""]
    costs = [median(run.cpu_per_unit for run in runs[name]) for name in ("PgBouncer", "pgwlm")]
    met = median(ratios) >= workload.goal and (workload.unit != "row" or costs[1] <= costs[0])
    return [
        workload.name,
        *(f"{rate:,.0f}" for rate in rates),
        *_spread(ratios),
        f"{workload.goal:.2f} {_verdict(met)}",
        *(f"{_duration(cost)}/{workload.unit}" for cost in costs),
        *(against if other else []),
    ]


def describe(figure):
    value = f"{figure.value:.{2 if figure.value < 10 else 0}f} {figure.unit}"
    goal = f"{figure.most:g} {_verdict(figure.value <= figure.most)}"
    return [figure.what, value, goal, figure.basis]


def _verdict(met):
    return "met" if met else "missed"


def _duration(seconds):
    if seconds < 1e-6:
        return f"{seconds * 1e9:.0f} ns"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def parse_arguments():
    names = [*(workload.name for workload in WORKLOADS), *CHECKS]
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="WORKLOAD", help=f"names or globs: {', '.join(names)}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns for each (default 3)")
    parser.add_argument("--seconds", type=int, default=1, help="length of a turn (default 1)")
    parser.add_argument("--scale", type=int, default=1, help="pgbench's scale factor (default 1)")
    parser.add_argument("--against", metavar="PGWLM", help="another build's program, to take turns")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seconds, arguments.scale) < 1:
        parser.error("--rounds, --seconds and --scale must be at least 1")
    chosen = set()
    for pattern in arguments.patterns or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            parser.error(f"no workload matches {pattern}; there are {', '.join(names)}")
        chosen.update(matches)
    return chosen, arguments


def _reported(row):
    progress("  ".join(row))
    return row


def main():
    chosen, arguments = parse_arguments()
    for workload in WORKLOADS:
        if workload.name in chosen and not pgbouncer.accepts(workload.pgbouncer):
            progress(f"{workload.name} is left out: it needs a newer PgBouncer on the PATH")
            chosen.remove(workload.name)
    with set_stage(arguments.rounds, arguments.seconds, arguments.scale) as stage:
        if other := arguments.against:
            stage.install_other(other)
        workloads = [
            _reported(summarise(workload, compare(stage, workload, other), other))
            for workload in WORKLOADS
            if workload.name in chosen
        ]
        checks = [
            _reported(describe(figure))
            for name, check in CHECKS.items()
            if name in chosen
            for figure in check(stage)
        ]
        print(describe_setup(stage.cluster))
    print(f"Medians of {arguments.rounds} rounds of {arguments.seconds} s.", end=" ")
    print("The ratio is pgwlm's throughput over PgBouncer's; CPU is the proxy's own.")
    columns = WORKLOAD_HEADINGS + (OTHER_HEADINGS if other else [])
    for headings, rows in (columns, workloads), (CHECK_HEADINGS, checks):
        if rows:
            print(f"\n{markdown_table(headings, rows)}")


if __name__ == "__main__":
    run_benchmark(main)
