"""Tries: on a full server, a statement that nothing is known against starts at once.

Floods stay under control because statements of one sort take their tries one after another, and
each try that keeps running doubles the gap before the next. A sort is a login's statements of one
kind whose plans cost about the same, so calls of any function are one sort and lookups another.
"""

import math
from typing import Final

from pgwlm.wlm.admission.line import Line
from pgwlm.wlm.auto.predictor import BRIEF_SECONDS
from pgwlm.wlm.profile import PROVEN_AFTER, Profile
from pgwlm.wlm.query import Query

_STEPS_PER_DOUBLING: Final = 4  # of a plan's cost

SortKey = tuple[str, str, int, bool]


class Sort:
    def __init__(self) -> None:
        self.line = Line(shortest_first=True)
        self.busy = 0  # its tries that run, and were not last seen asleep
        self.tried_at = 0.0

    def is_due(self, now: float) -> bool:
        return self.busy == 0 or now >= self.tried_at + BRIEF_SECONDS * 2.0 ** (self.busy - 1)


class Tries:
    def __init__(self) -> None:
        self.sorts: dict[SortKey, Sort] = {}
        self.busy: dict[Query, Sort] = {}
        self._by_profile: dict[Profile | None, Query] = {}  # a fingerprint has one try at a time

    def sort_of(self, query: Query) -> Sort:
        """Connections with a record of quick statements don't wait for the others' gap."""
        step = int(_STEPS_PER_DOUBLING * math.log2(1 + max(0.0, query.cost)))
        key = (query.user, query.statement.kind, step, query.client.record.quick >= PROVEN_AFTER)
        if key not in self.sorts:
            self.sorts[key] = Sort()
        return self.sorts[key]

    def has_sibling(self, query: Query) -> bool:
        return query.profile in self._by_profile

    def begin(self, query: Query, sort: Sort, now: float) -> None:
        self.busy[query] = sort
        self._by_profile[query.profile] = query
        sort.busy += 1
        sort.tried_at = now

    def end(self, query: Query) -> None:
        """It has stopped, or has been seen asleep."""
        if query in self.busy:
            self.busy.pop(query).busy -= 1
            self._by_profile.pop(query.profile, None)

    def forget_idle(self) -> None:
        self.sorts = {key: sort for key, sort in self.sorts.items() if sort.busy or sort.line.size}
