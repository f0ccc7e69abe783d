"""Stretches in which a queue was slow, and their likely causes.

Each statement that was held up is put down to one culprit when it ends. A spell is made of one
culprit's delays, so that it never takes the cause of another that came just before or after.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.web.findings import Json, counted
from pgwlm.web.past.source import Period, Source
from pgwlm.web.past.story import cause_facts, describe_holder, slot_holders
from pgwlm.wlm.cause import LOCK, MAX_CAUSES, PAUSE, SLOT

MOST_PER_QUEUE: Final = 3  # so that a queue that always waits hides no other
_MUCH_SLOWER: Final = 3.0  # than the queue's usual p95
_NOTICEABLY_SLOWER: Final = 100_000  # microseconds
_FEWEST_FOR_P95: Final = 20
_COMES_BACK_WITHIN: Final = 30.0
_HANDS_ON_WITHIN: Final = 1.0  # a lock, among the connections of one user and application


@dataclass(slots=True)
class Spell:
    kind: str  # empty if nobody was held up, and statements only ran slowly
    sender: str
    since: float
    until: float
    lost: float  # microseconds
    parts: list[Json]  # delays, or steps

    def join(self, later: "Spell") -> None:
        self.until = max(self.until, later.until)
        self.lost += later.lost
        self.parts += later.parts


async def worst_spells(source: Source, period: Period, steps: list[Json]) -> list[Json]:
    """Of the period's queue, which has these steps."""
    usual = statistics.median_low(step["run_p95"] for step in steps)
    spells = _slow_runs(steps, usual, period.step)
    if any(step["held_up"] for step in steps):
        spells += _hold_ups(await source.delays(period))
    spells.sort(key=lambda spell: -spell.lost)
    return [
        {"queue": period.queue, "since": spell.since, "until": spell.until}
        | await (
            _held(source, period, spell) if spell.kind else _slow(source, period, spell, usual)
        )
        for spell in spells[:MOST_PER_QUEUE]
    ]


def _slow_runs(steps: list[Json], usual: float, seconds: int) -> list[Spell]:
    bound = max(_MUCH_SLOWER * usual, usual + _NOTICEABLY_SLOWER)
    spells = []
    for step in steps:
        if (
            not step["held_up"]
            and step["run_p95"] >= bound
            and step["statements"] >= _FEWEST_FOR_P95
        ):
            lost = (step["run_p95"] - usual) * step["statements"] / 20  # so many took the p95
            spells.append(Spell("", "", step["time"], step["time"] + seconds, lost, [step]))
    return _joined(spells, lambda first, second: second.since <= first.until)


def _hold_ups(delays: list[Json]) -> list[Spell]:
    by_culprit: dict[str, list[Spell]] = {}
    for delay in delays:
        kind, _, sender = delay["culprit"].split(" ", 2)
        spell = Spell(kind, sender, delay["since"], delay["until"], delay["held_up_time"], [delay])
        by_culprit.setdefault(delay["culprit"], []).append(spell)
    spells = [each for own in by_culprit.values() for each in _joined(own, _comes_back)]
    return _joined(spells, _share_the_blame)


def _comes_back(first: Spell, second: Spell) -> bool:
    return second.since - first.until <= _COMES_BACK_WITHIN


def _share_the_blame(first: Spell, second: Spell) -> bool:
    if first.kind == second.kind == SLOT:  # both held slots, for most of the shorter one
        overlap = min(first.until, second.until) - second.since
        return overlap > min(first.until - first.since, second.until - second.since) / 2
    alike = first.kind == second.kind and first.sender == second.sender
    return alike and second.since - first.until <= _HANDS_ON_WITHIN


def _joined(spells: list[Spell], belong: Callable[[Spell, Spell], bool]) -> list[Spell]:
    joined: list[Spell] = []
    recent: list[Spell] = []
    for spell in sorted(spells, key=lambda each: each.since):
        recent = [each for each in recent if _comes_back(each, spell)]
        if earlier := next((each for each in recent if belong(each, spell)), None):
            earlier.join(spell)
        else:
            joined.append(spell)
            recent.append(spell)
    return joined


async def _held(source: Source, period: Period, spell: Spell) -> Json:
    times = [delay["time"] for delay in spell.parts]
    during = Period(min(times), max(times) + period.step, period.queue)
    minutes = await source.worst_minutes(during, list({each["culprit"] for each in spell.parts}))
    causes = _merged([cause for minute in minutes for cause in minute["causes"]], spell.kind)
    held_up = sum(delay["held_up"] for delay in spell.parts)
    return {
        "held_up": held_up,
        "effect": f"{counted(held_up, 'statement')} lost {duration(spell.lost / 1e6)} in all.",
        "cause": _in_words(spell.kind, [each for each in causes if each["cause"] == spell.kind]),
        "causes": [cause_facts(each) for each in causes[:MAX_CAUSES]],
        "example": next((minute["example"] for minute in minutes), None),
    }


async def _slow(source: Source, period: Period, spell: Spell, usual: float) -> Json:
    step = max(spell.parts, key=lambda each: (each["run_p95"] - usual) * each["statements"])
    worst = Period(step["time"], step["time"] + period.step, period.queue)
    peak = max(each["run_p95"] for each in spell.parts) / 1e6
    return {
        "held_up": 0,
        "effect": f"The p95 of run time rose from {duration(usual / 1e6)} to {duration(peak)}.",
        "cause": _busiest((await source.costs(replace(worst, queue=None)))[1]),
        "causes": [],
        "example": next(iter(await source.slowest(worst, 1)), None),
    }


def _merged(causes: list[Json], first: str) -> list[Json]:
    merged: dict[tuple[object, ...], Json] = {}
    for cause in causes:
        which = cause["fingerprint" if cause["cause"] == SLOT else "pid"]
        key = (cause["cause"], cause["user_name"], cause["application_name"], which)
        merged.setdefault(key, cause | {"seconds": 0.0})["seconds"] += cause["seconds"]
    return sorted(merged.values(), key=lambda cause: (cause["cause"] != first, -cause["seconds"]))


def _in_words(kind: str, causes: list[Json]) -> str:
    if kind == PAUSE:
        return "The queue was paused."
    if not causes:
        return "Who was in the way is not recorded. It may be another pgwlm process's clients."
    return (
        f"A lock was held by {describe_holder(causes[0])}" if kind == LOCK else slot_holders(causes)
    )


def _busiest(users: list[Json]) -> str:
    times = [user["exec_time"] - user["blocked_time"] for user in users]
    if not sum(times):
        return "No slot or lock was in the way."
    return (
        f"No slot or lock was in the way. The busiest user was {users[0]['user_name']}, with"
        f" {duration(times[0] / 1e6)} of run time."
    )
