"""What happened in a period, as JSON. Durations are seconds, and moments seconds since 1970."""

from dataclasses import replace
from typing import Final

from pgwlm.web.findings import Json
from pgwlm.web.parts import Pacer
from pgwlm.web.past.source import Period, Source
from pgwlm.web.past.spells import worst_spells
from pgwlm.web.past.story import statement_facts
from pgwlm.wlm.queues.histogram import Histogram
from pgwlm.wlm.totals import OTHERS

MOST_STATEMENTS: Final = 10
COLUMNS: Final = ("time", "ended", "wait_p95", "run_p95", "held_up_time")
_EXCERPT: Final = 300


async def report(source: Source, period: Period) -> Json:
    pacer = Pacer()
    steps: dict[str, list[Json]] = {}
    for row in await source.steps(period):
        steps.setdefault(row["queue_name"], []).append(row)
    waits = {row["queue_name"]: row for row in await source.spreads(period, "wait")}
    runs = {row["queue_name"]: row for row in await source.spreads(period, "run")}
    queues, spells = [], []
    for name, own in sorted(steps.items()):
        await pacer.breathe()
        queues.append(_queue(name, own, waits.get(name), runs.get(name)))
        spells += await worst_spells(source, replace(period, queue=name), own)
    fingerprints, users = await source.costs(period)
    slowest = await source.slowest(period, MOST_STATEMENTS)
    known = await source.statements(slowest + [row["example"] for row in fingerprints])
    return {
        "source": source.name,
        "since": period.since,
        "until": period.until,
        "step": period.step,
        "columns": COLUMNS,
        "notes": await source.notes(period),
        "queues": queues,
        "spells": sorted(spells, key=lambda spell: spell["since"]),
        "fingerprints": [_fingerprint(row, known.get(row["example"])) for row in fingerprints],
        "users": [_cost(row) for row in users],
        "statements": [_statement(known[each]) for each in slowest if each in known],
        "rule_actions": [_rule_action(row) for row in await source.rule_actions(period)],
    }


def _queue(name: str, steps: list[Json], waits: Json | None, runs: Json | None) -> Json:
    return {
        "name": name,
        **{key: sum(row[key] for row in steps) for key in ("statements", "failed", "held_up")},
        "wait": _spread(waits),
        "run": _spread(runs),
        "points": [
            (row["time"], row["statements"], *(row[name] / 1e6 for name in COLUMNS[2:]))
            for row in steps
        ],
    }


def _spread(row: Json | None) -> Json:
    histogram = Histogram()
    if row is not None:
        for bucket, count, micros in zip(row["buckets"], row["counts"], row["sums"], strict=True):
            histogram.add_to(bucket, count, micros / 1e6)
    shares = {"p50": 0.5, "p95": 0.95, "longest": 1.0}
    figures = {name: histogram.quantile(share) for name, share in shares.items()}
    return figures | {"total": round(histogram.total, 6)}


def _cost(row: Json) -> Json:
    return {
        "user": row["user_name"],
        "statements": int(row["statements"]),
        "failed": int(row["failed"]),
        "run_time": (row["exec_time"] - row["blocked_time"]) / 1e6,
        "blocked_time": row["blocked_time"] / 1e6,
        "queue_time": row["queue_time"] / 1e6,
        "cpu_time": row["cpu_time"] / 1e6,
    }


def _fingerprint(row: Json, example: Json | None) -> Json:
    if row["fingerprint"] == OTHERS:
        return _cost(row) | {"fingerprint": None, "sql": "(fingerprints too many to count apart)"}
    sql = example["querytxt"][:_EXCERPT] if example else ""
    return _cost(row) | {"fingerprint": str(row["fingerprint"]), "sql": sql}


def _statement(row: Json) -> Json:
    return statement_facts(row) | {"sql": row["querytxt"][:_EXCERPT]}


def _rule_action(row: Json) -> Json:
    return {
        "queue": row["queue_name"],
        **{key: row[key] for key in ("rule", "action", "observed", "count")},
        "last_time": row["fired_at"],
        "last_id": row["query"],
    }
