"""bench.protection gives everyone the same work, and judges fairly. Its figures are not judged."""

import asyncio
import importlib

import pytest

from bench.protection import WORKLOADS, best_manual_for_mix, best_under_flood
from bench.protection_contenders import (
    AUTOMATIC,
    DIRECT,
    IDLE,
    ROLE_POOLS,
    SHARED_POOL,
    Contender,
)
from bench.protection_load import CLASSES, Load
from bench.protection_report import Result, report


def result(dashboard, seconds=10.0):
    return Result(
        [{"times": {"dashboard": [dashboard] * 9, "heavy": [1] * 10}, "seconds": seconds}]
    )


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_statement_of_a_workload_runs_and_is_timed(db, name):
    workload = importlib.import_module(f"bench.protection_workloads.{name}").WORKLOAD
    db.cluster.sql(f"\\set scale 0.01\n{workload.setup}", db.name)
    urls = dict.fromkeys(CLASSES, db.url("postgres"))
    run = asyncio.run(Load(workload, urls, 1, 0.01).run("mix", warm=False))
    counts = {name: len(times) for name, times in run["times"].items()}
    assert counts == {"dashboard": 64, "report": 18, "science": 8, "load": 6}
    loaded = db.value(f"SELECT count(*) FROM {workload.load_table}")
    assert loaded == 6 * workload.load_rows / 100


def test_a_size_that_starves_the_heavy_work_is_not_the_best():
    results = {1: result(0.01, 15), 2: result(0.02, 10.2), 4: result(0.04)}
    assert best_under_flood(results.get, list(results)) == 2


def test_the_sweep_finds_each_classs_own_size():
    def measure(contender):
        return result(sum(abs(a - b) for a, b in zip(contender.sizes, (8, 2, 1, 4), strict=True)))

    assert best_manual_for_mix(measure).sizes == (8, 2, 1, 4)


def test_goals_are_reported_as_met_or_missed():
    p95 = {IDLE: 0.005, DIRECT: 0.1, SHARED_POOL: 0.06, ROLE_POOLS: 0.025, AUTOMATIC: 0.02}
    text = report("flood", {Contender(kind): result(value) for kind, value in p95.items()})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["p95, direct over automatic", "5.00", ">= 5", "met"] in rows
    assert ["p95, one pool over automatic", "3.00", ">= 4", "missed"] in rows
    assert ["added p95, automatic over pools per role", "0.75", "<= 0.5", "missed"] in rows
