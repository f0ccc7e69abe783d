"""A queue's schedule: reading it, and the policy that it makes at a given moment.

Periods go by the clock on the wall, and moments are counted in minutes from Monday 00:00.
"""

import re
from dataclasses import replace
from datetime import datetime
from itertools import combinations
from typing import Any, Final
from zoneinfo import ZoneInfo

from pgwlm.policy import values
from pgwlm.policy.errors import quoted, unknown
from pgwlm.policy.model import Period, Policy, Queue
from pgwlm.policy.table import Keys, Table

DAY: Final = 24 * 60
_WEEK: Final = 7 * DAY
_DAYS: Final = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME: Final = re.compile(r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])(?::00)?")


def _minutes(value: object) -> int:
    match = _TIME.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f'expected a time on the 24-hour clock, as "22:00", not {quoted(value)}')
    return int(match[1]) * 60 + int(match[2])


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word.lower()):
            return number
    listed = ", ".join(name[:3] for name in _DAYS)
    raise ValueError(f"{unknown('day', word, _DAYS)} (list each day: {listed})")


def _days(value: object) -> tuple[int, ...]:
    words = " ".join(values.names(value)).replace(",", " ").split()
    if not words:
        raise ValueError("it is empty; name a day, or remove it for every day")
    return tuple(sorted(set(map(_day, words))))


_WHEN: Final[Keys] = {"days": _days, "from": _minutes, "to": _minutes}
_WHAT: Final[Keys] = {
    "query_concurrency": values.or_unlimited(values.whole(1), None),
    "priority": values.priority,
    "memory_percent_to_use": values.share,
}


def read_schedule(queue: Table, auto: bool) -> tuple[Period, ...]:
    periods = [_read_period(table, auto) for table in queue.children("schedule", "schedule")]
    for (first, one), (second, other) in combinations(enumerate(periods, 1), 2):
        both = sorted(one.values.keys() & other.values.keys())
        shared = [at for at in _edges(one) + _edges(other) if _has(one, at) and _has(other, at)]
        if both and shared:
            raise queue.error(
                f"schedules {first} and {second} both set {both[0]} on {_moment(shared[0])}; "
                "end one before the other begins"
            )
    return tuple(periods)


def _read_period(table: Table, auto: bool) -> Period:
    table.allow_only({**_WHEN, **_WHAT})
    when, what = table.read(_WHEN), table.read(_WHAT)
    if when.keys() != {"days"}:
        table.require("from", "to")
    start, end = when.get("from", 0) % DAY, when.get("to", DAY)
    if start == end:
        raise table.error('from and to are the same; for whole days, write "00:00" and "24:00"')
    if not what:
        raise table.error(f"it changes nothing; add one of: {', '.join(_WHAT)}")
    for key in sorted(what.keys() - {"priority"}) if auto else ():
        raise table.error(
            f"{key} can't be scheduled in an automatic queue; "
            "give the queue a query_concurrency of its own, above this schedule"
        )
    return Period(when.get("days", tuple(range(7))), start, end, what)


def check_memory(queues: list[Queue], top: Table) -> None:
    """The shares must fit at every moment of the week."""
    periods = [period for queue in queues for period in queue.schedule]
    usual = sum(queue.memory_percent_to_use or 0 for queue in queues)
    for at in sorted({edge for period in periods for edge in _edges(period)}):
        total = round(sum(_queue_at(queue, at).memory_percent_to_use or 0 for queue in queues), 6)
        if total > max(100, round(usual, 6)):
            raise top.error(
                f"memory_percent_to_use adds up to {total:g} on {_moment(at)}; "
                "give another queue a schedule with a smaller share for that time"
            )


def minute_of_week(unix_time: float, timezone: str | None) -> int:
    """While an hour repeats itself, the clock stands still, so that no period begins twice."""
    zone = ZoneInfo(timezone) if timezone else None
    while (local := datetime.fromtimestamp(unix_time, zone)).fold:
        unix_time -= 60
    return local.weekday() * DAY + local.hour * 60 + local.minute


def policy_at(policy: Policy, minute: int) -> Policy:
    return replace(policy, queues=tuple(_queue_at(queue, minute) for queue in policy.queues))


def periods_at(queue: Queue, minute: int) -> list[Period]:
    return [period for period in queue.schedule if _has(period, minute)]


def in_words(period: Period) -> str:
    days = "" if len(period.days) == 7 else ", ".join(_DAYS[day][:3] for day in period.days)
    return f"{days} {_clock(period.start)}-{_clock(period.end)}".lstrip()


def _queue_at(queue: Queue, minute: int) -> Queue:
    changed: dict[str, Any] = {}
    for period in periods_at(queue, minute):
        changed |= period.values
    return replace(queue, **changed) if changed else queue


def _length(period: Period) -> int:
    return (period.end - period.start) % DAY or DAY


def _has(period: Period, minute: int) -> bool:
    return any((minute - day * DAY - period.start) % _WEEK < _length(period) for day in period.days)


def _edges(period: Period) -> list[int]:
    starts = [day * DAY + period.start for day in period.days]
    return starts + [(start + _length(period)) % _WEEK for start in starts]


def _moment(minute: int) -> str:
    return f"{_DAYS[minute // DAY].title()} at {_clock(minute % DAY)}"


def _clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"
