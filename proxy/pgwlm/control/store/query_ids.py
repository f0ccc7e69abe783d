"""Sees to it that no query id is used twice, by another proxy or after a restart.

Ids come from ranges that the proxy has reserved in schema wlm. While it has none, they count up
from the clock's microseconds: no proxy gives out a million a second, so the next process starts
past them. Those are above all reserved ids, and below 2**53, where JavaScript starts to round.
"""

import time
from typing import Final

import asyncpg

from pgwlm.wlm.journal import Journal
from pgwlm.wlm.query import Query

RANGE: Final = 100_000
_FROM_CLOCK: Final = 10**15


class QueryIds:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._end = 1
        self._resume_at = 1  # where it was when it turned to the clock
        self._foreign: list[range] = []  # used here past the end of a range
        self.do_without()

    def forget(self) -> None:
        """The schema knows nothing of earlier reservations."""
        self._end = 1
        self._foreign = []

    def do_without(self) -> None:
        """No range can be reserved for now. Turn to the clock before this one runs out."""
        journal = self._journal
        if self._end - RANGE // 2 <= journal.next_id < _FROM_CLOCK:
            self._resume_at = journal.next_id
            journal.next_id = _FROM_CLOCK + time.time_ns() // 1000

    async def reserve(self, connection: asyncpg.Connection, count: int) -> None:
        """Make sure of the ids given out so far, of `count` more, and of half a range."""
        if self._journal.next_id + count + RANGE // 2 < self._end:
            return
        async with connection.transaction():
            await connection.execute("SET LOCAL synchronous_commit = local")
            start = await connection.fetchval("SELECT unreserved FROM wlm.query_ids FOR UPDATE")
            end = max(start, self._reached()) + count + RANGE
            await connection.execute("UPDATE wlm.query_ids SET unreserved = $1", end)
        reached = self._reached()
        if start > self._end:  # another proxy has what lies between
            if reached > self._end:
                self._foreign.append(range(self._end, start))
            reached = max(reached, start)
        self._journal.next_id, self._end = reached, end

    def assign(self, query: Query) -> Query:
        """Give the query an id, or another one if its own is not of this proxy's ranges."""
        if query.id >= _FROM_CLOCK or (
            self._foreign and any(query.id in taken for taken in self._foreign)
        ):
            query.id = 0
        if query.id == 0:
            self._journal.number(query)
        return query

    def _reached(self) -> int:
        next_id = self._journal.next_id
        return next_id if next_id < _FROM_CLOCK else self._resume_at
