"""Stretches in which a queue was slow, and their likely causes."""

import statistics
from dataclasses import replace
from typing import Final, NamedTuple

from pgwlm.policy.durations import duration
from pgwlm.web.findings import Json, counted
from pgwlm.web.past.source import Period, Source
from pgwlm.web.past.story import cause_facts, describe_holder, slot_holders
from pgwlm.wlm.cause import LOCK, PAUSE, SLOT

MOST_PER_QUEUE: Final = 3  # so that a queue that always waits hides no other
_MUCH_SLOWER: Final = 3.0  # than the queue's usual p95
_NOTICEABLY_SLOWER: Final = 100_000  # microseconds
_FEWEST_FOR_P95: Final = 20
_JOINS_WITHIN: Final = 30.0
_LIKELY: Final = 0.3  # of the time that was lost


class Spell(NamedTuple):
    steps: list[Json]
    usual: float  # the queue's p95 of run time, in microseconds

    def lost(self, step: Json) -> float:
        """Where nobody was held up, at least a twentieth took as long as the p95."""
        return float(
            step["held_up_time"] or (step["run_p95"] - self.usual) * step["statements"] / 20
        )


def find_spells(steps: list[Json]) -> list[Spell]:
    """The worst, from one queue's steps."""
    usual = statistics.median_low(step["run_p95"] for step in steps)
    bound = max(_MUCH_SLOWER * usual, usual + _NOTICEABLY_SLOWER)
    spells: list[Spell] = []
    before: Json | None = None
    for step in steps:
        if step["held_up"] or (step["run_p95"] >= bound and step["statements"] >= _FEWEST_FOR_P95):
            if not (spells and spells[-1].steps[-1] is before and _follows(step, before)):
                spells.append(Spell([], usual))
            spells[-1].steps.append(step)
        before = step
    spells.sort(key=lambda spell: -sum(map(spell.lost, spell.steps)))
    return spells[:MOST_PER_QUEUE]


def _follows(step: Json, before: Json) -> bool:
    if step["held_up"] and before["held_up"]:
        return bool(step["held_since"] - before["held_until"] <= _JOINS_WITHIN)
    return not (step["held_up"] or before["held_up"])


async def describe_spell(source: Source, spell: Spell, step_seconds: int) -> Json:
    steps, queue = spell.steps, spell.steps[0]["queue_name"]
    whole = Period(steps[0]["time"], steps[-1]["time"] + step_seconds, queue)
    began = max(steps, key=spell.lost)["time"]
    worst = Period(began, began + step_seconds, queue)
    held_up, lost = (sum(step[key] for step in steps) for key in ("held_up", "held_up_time"))
    if held_up:
        since, until = min(step["held_since"] for step in steps), steps[-1]["held_until"]
        causes = _merged(await source.causes(whole))
        effect = f"{counted(held_up, 'statement')} lost {duration(lost / 1e6)} in all."
        cause = _likely_cause(causes)
    else:
        since, until, causes = whole.since, whole.until, []
        usual, peak = spell.usual / 1e6, max(step["run_p95"] for step in steps) / 1e6
        effect = f"The p95 of run time rose from {duration(usual)} to {duration(peak)}."
        cause = _busiest((await source.costs(replace(worst, queue=None)))[1])
    return {
        "queue": queue,
        "since": since,
        "until": until,
        "held_up": held_up,
        "effect": effect,
        "cause": cause,
        "causes": [cause_facts(each) for each in causes],
        "example": next(iter(await source.slowest(worst, 1)), None),
    }


def _merged(minutes: list[list[Json]]) -> list[Json]:
    merged: dict[tuple[object, ...], Json] = {}
    for cause in (each for causes in minutes for each in causes):
        which = cause["fingerprint" if cause["cause"] == SLOT else "pid"]
        key = (cause["cause"], cause["user_name"], cause["application_name"], which)
        merged.setdefault(key, cause | {"seconds": 0.0})["seconds"] += cause["seconds"]
    return sorted(merged.values(), key=lambda cause: -cause["seconds"])[:8]


def _likely_cause(causes: list[Json]) -> str:
    def of(kind: str) -> list[Json]:
        return [cause for cause in causes if cause["cause"] == kind]

    waited = sum(cause["seconds"] for cause in of(SLOT) + of(PAUSE))
    likely = [cause for cause in of(LOCK) + of(PAUSE) if cause["seconds"] >= _LIKELY * waited]
    if likely and likely[0]["cause"] == LOCK:
        return f"A lock was held by {describe_holder(likely[0])}"
    if likely:
        return "The queue was paused."
    if of(SLOT):
        return slot_holders(of(SLOT))
    return "Who was in the way is not recorded. In a fleet, it may be another proxy's clients."


def _busiest(users: list[Json]) -> str:
    times = [user["exec_time"] - user["blocked_time"] for user in users]
    if not sum(times):
        return "No slot or lock was in the way."
    return (
        f"No slot or lock was in the way. The busiest user was {users[0]['user_name']}, with"
        f" {duration(times[0] / 1e6)} of run time."
    )
