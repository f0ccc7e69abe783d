"""How well dashboards are protected from heavy work: direct, PgBouncer and pgwlm in turns.

Pools and manual queues are first swept for their best sizes. Those sizes are then measured anew,
in rounds with the others, so that a lucky run in the sweep decides nothing.
"""

import argparse
import importlib
import json
import pkgutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import uvloop

from bench import protection_workloads
from bench.measuring import describe_setup, progress, run_benchmark
from bench.protection_contenders import (
    AUTOMATIC,
    CALLS,
    COLD,
    DIRECT,
    DIRECT_CALLS,
    IDEAL,
    IDLE,
    LOGINS,
    MANUAL,
    MEASURING,
    ROLE_POOLS,
    SHARED_POOL,
    UNNICED,
    Contender,
    started,
)
from bench.protection_load import RUN_FUNCTION, Load
from bench.protection_report import Result, describe_run, plot, report
from pgwlm.cli.sandbox.cluster import Cluster
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, install

WORKLOADS = [module.name for module in pkgutil.iter_modules(protection_workloads.__path__)]
SCENARIOS = ("flood", "mix")
SHARED_POOL_SIZES = (6, 26, 40)
SLOTS = (1, 2, 4, 8)
EQUAL_THROUGHPUT = 0.95  # of the sweep's best, which a size must keep to count under the flood
SWEEP = 0  # the round in which sizes are tried


class Bench:
    """Measures each run once. With a results file, that holds from one invocation to the next."""

    def __init__(self, arguments, stack):
        self._arguments = arguments
        self._stack = stack
        self._path = arguments.results
        self._deadline = time.monotonic() + arguments.budget
        self._cluster = self._upstream = None
        self._loaded = set()
        exists = self._path is not None and self._path.exists()
        self.saved = json.loads(self._path.read_text()) if exists else {"setup": "", "runs": {}}

    def run(self, workload, scenario, contender, round_):
        key = f"{workload} {scenario} x{self._arguments.size:g} round {round_}: {contender}"
        if key not in self.saved["runs"]:
            if time.monotonic() > self._deadline:
                sys.exit("The budget is spent. Run the same command again to go on.")
            self.saved["runs"][key] = self._measure(workload, scenario, contender, round_)
            progress(f"{key}: {describe_run(self.saved['runs'][key])}")
            if self._path is not None:
                draft = self._path.with_suffix(".part")
                draft.write_text(json.dumps(self.saved))
                draft.replace(self._path)
        return self.saved["runs"][key]

    def _measure(self, name, scenario, contender, seed):
        workload = importlib.import_module(f"{protection_workloads.__name__}.{name}").WORKLOAD
        size = self._arguments.size
        cluster = self._cluster_with(name, workload)
        cluster.sql(f"TRUNCATE {workload.load_table}; CHECKPOINT")
        with started(contender, cluster, self._upstream, self._arguments.renice) as urls:
            if contender.kind in (AUTOMATIC, UNNICED, MEASURING, CALLS):
                uvloop.run(Load(workload, urls, -1 - seed, size).learn())
                cluster.sql(f"TRUNCATE {workload.load_table}")
            if contender.kind == MEASURING:  # it can count the cores only under load
                uvloop.run(Load(workload, urls, -1 - seed, size / 2).run("flood", warm=True))
            load = Load(workload, urls, seed, size, calls=contender.kind in (CALLS, DIRECT_CALLS))
            if contender.kind == IDEAL:
                return uvloop.run(load.ideal_mix())
            scenario = "idle" if contender.kind == IDLE else scenario
            return uvloop.run(load.run(scenario, warm=contender.kind != COLD))

    def _cluster_with(self, name, workload):
        if self._cluster is None:
            settings = {"shared_buffers": "512MB", "autovacuum": "off"}
            self._cluster = self._stack.enter_context(Cluster(settings))
            for login in (*LOGINS, CONTROL_ROLE):
                self._cluster.add_login(login)
            self._upstream = install(self._cluster)
            self.saved["setup"] = describe_setup(self._cluster)
        if name not in self._loaded:
            self._loaded.add(name)
            self._cluster.sql(
                f"\\set scale {self._arguments.size:f}\n{workload.setup}{RUN_FUNCTION}"
                "GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC; VACUUM ANALYZE"
            )
        return self._cluster


def best_under_flood(measure, contenders):
    """The best for dashboards, of those that cost the heavy work next to nothing."""
    results = {contender: measure(contender) for contender in contenders}
    enough = EQUAL_THROUGHPUT * max(result.throughput("heavy") for result in results.values())
    fair = [each for each in contenders if results[each].throughput("heavy") >= enough]
    return min(fair, key=lambda each: results[each].percentile("dashboard", 95))


def best_manual_for_mix(measure):
    """From the best size for all classes alike, each class in turn moves while that helps."""
    best = min((Contender(MANUAL, (n,) * 4) for n in SLOTS), key=lambda each: measure(each).mean())
    for position in range(4):
        for step in (1, -1):
            while 0 <= (index := SLOTS.index(best.sizes[position]) + step) < len(SLOTS):
                sizes = (*best.sizes[:position], SLOTS[index], *best.sizes[position + 1 :])
                if measure(Contender(MANUAL, sizes)).mean() >= measure(best).mean():
                    break
                best = Contender(MANUAL, sizes)
    return best


def finalists(measure, scenario, with_pools):
    pools = [Contender(SHARED_POOL, (size,)) for size in SHARED_POOL_SIZES]
    swept = []
    if scenario == "mix":
        manual = best_manual_for_mix(measure)
        # A pool per role limits the same thing as a queue per class, so it needs no search.
        by_role = [Contender(ROLE_POOLS, sizes) for sizes in (manual.sizes, (8, 1, 1, 1), (2,) * 4)]
        if with_pools:
            swept = [min(sizes, key=lambda c: measure(c).mean()) for sizes in (pools[:-1], by_role)]
        return [Contender(DIRECT), *swept, manual, *map(Contender, (AUTOMATIC, UNNICED, IDEAL))]
    if with_pools:
        # By latency alone: a small shared pool wins on throughput by starving the dashboards.
        swept = [min(pools, key=lambda each: measure(each).percentile("dashboard", 95))] + [
            best_under_flood(measure, [Contender(kind, (8, slots, 1, 1)) for slots in SLOTS[:3]])
            for kind in (ROLE_POOLS, MANUAL)
        ]
    automatic = map(Contender, (AUTOMATIC, COLD, UNNICED, MEASURING, DIRECT_CALLS, CALLS))
    return [Contender(IDLE), Contender(DIRECT), *swept, *automatic]


def compare(bench, workload, scenario, arguments):
    """Each finalist's result over the rounds. Who goes first rotates."""
    contenders = finalists(
        lambda c: Result([bench.run(workload, scenario, c, SWEEP)]), scenario, arguments.pools
    )
    runs = {contender: [] for contender in contenders}
    for round_ in range(1, arguments.rounds + 1):
        first = 3 * round_ % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            runs[contender].append(bench.run(workload, scenario, contender, round_))
    return {contender: Result(runs[contender]) for contender in contenders}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.protection", description=__doc__)
    add = parser.add_argument
    add("--workload", action="append", choices=WORKLOADS, help="default: all")
    add("--scenario", action="append", choices=SCENARIOS, help="default: both")
    add("--rounds", type=int, default=3, help="turns for each contender (default 3)")
    add("--size", type=float, default=1.0, help="scales the data and the runs (default 1)")
    add("--results", type=Path, help="a file that keeps the runs, to go on or report from")
    add("--budget", type=float, default=float("inf"), help="start no run after so many seconds")
    add("--plot", type=Path, help="a PNG file to write; needs matplotlib")
    add("--no-renice", dest="renice", action="store_false", help="where pgwlm lacks the rights")
    add("--no-pools", dest="pools", action="store_false", help="skip what the goals can do without")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0.01 <= arguments.size <= 1000:
        parser.error("--rounds must be at least 1, and --size from 0.01 to 1000")
    if arguments.budget != float("inf") and arguments.results is None:
        parser.error("--budget needs --results, or the runs would be lost")
    return arguments


def main():
    arguments = parse_arguments()
    with ExitStack() as stack:
        bench = Bench(arguments, stack)
        results = {
            (workload, scenario): compare(bench, workload, scenario, arguments)
            for workload in arguments.workload or WORKLOADS
            for scenario in arguments.scenario or SCENARIOS
        }
    print(f"{bench.saved['setup']}\nRounds: {arguments.rounds}. Times are milliseconds.")
    for (workload, scenario), compared in results.items():
        print(f"\n{workload}, {scenario}\n\n{report(scenario, compared)}")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    run_benchmark(main)
