"""Sees to it that no query id is used twice, by another proxy or after a restart.

Ids come from ranges that the store has reserved in schema wlm. While it has none, they count up
from the clock's microseconds: no proxy gives out a million a second, so the next process starts
past them. Those are above all reserved ids, and below 2**53, where JavaScript starts to round.
"""

import time
from typing import Final

from pgwlm.wlm.query import Query

_FROM_CLOCK: Final = 10**15


class QueryIds:
    def __init__(self) -> None:
        self._next = 1
        self._end = 1
        self._resume_at = 1  # where it was when it turned to the clock
        self._foreign: list[range] = []  # used here past the end of a range

    def number(self, query: Query) -> int:
        if query.id == 0:
            query.id = self._next
            self._next += 1
        return query.id

    def for_storing(self, query: Query) -> Query:
        """Give the query an id, or another one if its own is not of this proxy's ranges."""
        if query.id >= _FROM_CLOCK or (
            self._foreign and any(query.id in taken for taken in self._foreign)
        ):
            query.id = 0
        self.number(query)
        return query

    def has_reserved(self, count: int) -> bool:
        """Whether the ids given out so far, and more than `count` others, are this proxy's."""
        return self._next + count < self._end

    def reached(self) -> int:
        return self._next if self._next < _FROM_CLOCK else self._resume_at

    def take_range(self, start: int, end: int) -> None:
        reached = self.reached()
        if start > self._end:  # another proxy has what lies between
            if reached > self._end:
                self._foreign.append(range(self._end, start))
            reached = max(reached, start)
        self._next, self._end = reached, end

    def forget_ranges(self) -> None:
        """The schema knows nothing of earlier reservations."""
        self._end = 1
        self._foreign = []

    def do_without(self, margin: int) -> None:
        """No range can be reserved for now. Turn to the clock if only `margin` ids are left."""
        if self._next < _FROM_CLOCK and not self.has_reserved(margin):
            self._resume_at = self._next
            self._next = _FROM_CLOCK + time.time_ns() // 1000
