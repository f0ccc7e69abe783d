"""Tries: on a full server, a statement that nothing is known against starts at once.

Floods stay under control because statements of one sort take their tries one after another, and
each try that keeps running doubles the gap before the next. A sort whose tries keep proving heavy
rests between them, or it would take the whole server and the line would never move. While nearly
all end quickly or are seen asleep, each earns more, so a crowd of lookups or long polls is soon in.
A sort is a login's statements of one kind whose plans cost about the same: calls of any function,
say, or lookups.
"""

import math
from typing import Final

from pgwlm.wlm.admission.line import Line
from pgwlm.wlm.auto.predictor import BRIEF_SECONDS
from pgwlm.wlm.profile import PROVEN_AFTER, Profile
from pgwlm.wlm.query import Query

_STEPS_PER_DOUBLING: Final = 4  # of a plan's cost
_EARNED_BY_SLEEPING: Final = 4  # tries
_EARNED_BY_ENDING: Final = 2  # quickly, while no other has been busy for long
_LOST_BY_WORKING: Final = 12
_PAUSE_PER_SECOND: Final = 3.0  # from one heavy try's start to the next's, for each second of it
_LONGEST_PAUSE: Final = 5.0
_MOST_DOUBLINGS: Final = 64  # a thousand would overflow

SortKey = tuple[str, str, int, bool, bool]


class Sort:
    def __init__(self, is_doubted: bool) -> None:
        self.is_doubted = is_doubted  # its tries count as heavy from the start
        self.line = Line(takes_turns=False)
        self.busy = 0  # its tries that run, and were not last seen asleep
        self.earned = 0  # tries that need no gap, for those that wait now
        self.tried_at = 0.0
        self._last_seconds = self._pause = 0.0

    def is_due(self, query: Query, predicted: float, now: float) -> bool:
        length = predicted if self.is_doubted else query.client.record.heavy_seconds
        gap = max(BRIEF_SECONDS, length) * 2.0 ** (min(self.busy, _MOST_DOUBLINGS) - 1)
        return self.earned > 0 or now >= self.tried_at + max(self._pause, gap if self.busy else 0.0)

    def try_ended(self, seconds: float) -> None:
        """It takes two heavy ones in a row to bring a pause, and one quick one to end it."""
        both, self._last_seconds = min(seconds, self._last_seconds), seconds
        self._pause = min(_PAUSE_PER_SECOND * both, _LONGEST_PAUSE) if both > BRIEF_SECONDS else 0.0
        self.busy -= 1


class Tries:
    def __init__(self) -> None:
        self.sorts: dict[SortKey, Sort] = {}
        self.busy: dict[Query, Sort] = {}
        self._by_profile: dict[Profile | None, Query] = {}  # a fingerprint has one try at a time

    def sort_of(self, query: Query) -> Sort:
        """Connections that have been quick, and those that have been heavy, go apart."""
        step = int(_STEPS_PER_DOUBLING * math.log2(1 + max(0.0, query.cost)))
        record = query.client.record
        quick, heavy = record.quick >= PROVEN_AFTER, record.heavy_seconds > 0
        return self._sort((query.user, query.statement.kind, step, quick, heavy), False)

    def doubted(self, query: Query) -> Sort:
        """A login's statements with weak evidence against them are all one sort."""
        return self._sort((query.user, "", -1, False, False), True)

    def has_sibling(self, query: Query) -> bool:
        return query.profile in self._by_profile

    def begin(self, query: Query, sort: Sort, now: float) -> None:
        self.busy[query] = sort
        self._by_profile[query.profile] = query
        sort.busy += 1
        sort.earned -= 1
        sort.tried_at = now

    def seen(self, query: Query, asleep: bool) -> None:
        if query in self.busy:
            self.busy[query].earned += _EARNED_BY_SLEEPING if asleep else -_LOST_BY_WORKING
            if asleep:
                self._remove(query).try_ended(0.0)

    def end(self, query: Query, now: float) -> None:
        if query in self.busy:
            sort = self.busy[query]
            began = [each.since for each, its in self.busy.items() if its is sort]
            if not sort.is_doubted and max(query.run.seconds, now - min(began)) < BRIEF_SECONDS:
                sort.earned += _EARNED_BY_ENDING
            self._remove(query).try_ended(query.run.seconds)

    def forget_idle(self) -> None:
        for sort in self.sorts.values():
            sort.earned = 0
        self.sorts = {key: sort for key, sort in self.sorts.items() if sort.busy or sort.line.size}

    def _sort(self, key: SortKey, is_doubted: bool) -> Sort:
        if key not in self.sorts:
            self.sorts[key] = Sort(is_doubted)
        return self.sorts[key]

    def _remove(self, query: Query) -> Sort:
        self._by_profile.pop(query.profile, None)
        return self.busy.pop(query)
