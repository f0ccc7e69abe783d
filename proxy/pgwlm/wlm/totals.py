"""Totals of ended statements by the minute. They count every one, kept in the history or not."""

import time
from collections import deque
from typing import Final

from pgwlm.sql.statement import Statement
from pgwlm.wlm.cause import UNKNOWN, Causes
from pgwlm.wlm.query import COMPLETED, Query
from pgwlm.wlm.queues.histogram import Histogram

HELD_UP_SECONDS: Final = 0.5  # of waiting or being blocked
BRIEF_SECONDS: Final = 0.1  # a look every second would miss statements shorter than this
MAX_TALLIES: Final = 1000  # in a minute; further fingerprints count together, as OTHERS
OTHERS: Final = 0
MAX_CULPRITS: Final = 12  # of a queue in a minute; further ones count together, by kind
_MINUTES_KEPT: Final = 60
_TALLIES_KEPT: Final = 4000


class Delay:
    """The statements that one culprit held up."""

    def __init__(self, first: Query) -> None:
        self.held_up = 0
        self.lost = 0.0  # the seconds for which they were held up
        self.since = self.until = 0.0  # since 1970
        self.causes = Causes(0.0)
        self.example = first  # the one that lost most
        self._most_lost = 0.0

    def add(self, query: Query, lost: float, since: float, until: float) -> None:
        self.since = min(self.since, since) if self.held_up else since
        self.until = max(self.until, until)
        self.held_up += 1
        self.lost += lost
        if lost > self._most_lost:
            self.example, self._most_lost = query, lost
        if query.causes is not None:
            for cause in query.causes.ranked():
                self.causes.add(cause.kind, cause.holder, cause.seconds)


class QueueTally:
    def __init__(self, name: str) -> None:
        self.name = name
        self.waits = Histogram()
        self.runs = Histogram()
        self.statements = self.failed = 0
        self.delays: dict[str, Delay] = {}  # by `Causes.culprit`, with spaces between its parts
        self.stored = 0  # `statements`, when the store last wrote this

    def note_delay(self, query: Query, blocked: float, epoch: float) -> None:
        lost = query.waited + blocked
        if lost < HELD_UP_SECONDS:
            return
        kind, pid, sender = query.causes.culprit(blocked) if query.causes else (UNKNOWN, 0, "")
        culprit = f"{kind} {pid} {sender}"
        if culprit not in self.delays and len(self.delays) >= MAX_CULPRITS:
            culprit = f"{kind} 0 "
        if culprit not in self.delays:
            self.delays[culprit] = Delay(query)
        # One that only waited was held up until it started.
        until = query.since if blocked else max(query.run.started_at, query.arrived_at + lost)
        self.delays[culprit].add(query, lost, epoch + query.arrived_at, epoch + until)


class Tally:
    """One user's statements of one fingerprint, in one queue."""

    def __init__(self, queue: QueueTally, fingerprint: int, first: Query) -> None:
        self.queue = queue
        self.fingerprint = fingerprint
        self.user = first.user
        self.statements = self.failed = 0
        self.waited = self.ran = self.blocked = self.cpu = 0.0
        self.example = first  # the slowest of those that the history keeps
        self.brief = 0.0  # see `Totals.take_brief`
        self.latest = first.statement
        self.stored = 0

    def consider(self, query: Query) -> None:
        if response_time(query) > response_time(self.example):
            self.example = query


class Minute:
    def __init__(self, start: float) -> None:
        self.start = start  # since 1970
        self.queues: dict[str, QueueTally] = {}
        self.tallies: dict[tuple[int, str, str], Tally] = {}

    def open(self, query: Query) -> Tally:
        name = query.queue_name
        fingerprint = query.statement.fingerprint if len(self.tallies) < MAX_TALLIES else OTHERS
        key = (fingerprint, query.user, name)
        if name not in self.queues:
            self.queues[name] = QueueTally(name)
        if key not in self.tallies:
            self.tallies[key] = Tally(self.queues[name], fingerprint, query)
        return self.tallies[key]


class Unstored:
    """What is new in a minute. Statements that end while it is written count as new next time."""

    def __init__(self, minute: Minute) -> None:
        self.queues = {q: q.statements for q in minute.queues.values() if q.stored < q.statements}
        tallies = list(minute.tallies.values()) if self.queues else []
        self.tallies = {t: t.statements for t in tallies if t.stored < t.statements}

    def note_stored(self) -> None:
        for tally, statements in self.tallies.items():
            tally.stored = statements
        for queue, statements in self.queues.items():
            queue.stored = statements


class Totals:
    """Holds up to an hour, less what the store has taken."""

    def __init__(self) -> None:
        self.minutes: deque[Minute] = deque(maxlen=_MINUTES_KEPT)
        self._current = Minute(0.0)
        self._ends = 0.0
        self._epoch = 0.0

    def add(self, query: Query, now: float) -> Tally:
        if now >= self._ends:
            self._turn(now)
        statement, waited, ran = query.statement, query.waited, query.run.seconds
        key = (statement.fingerprint, query.user, query.queue_name)
        tally = self._current.tallies.get(key) or self._current.open(query)
        queue = tally.queue
        tally.statements += 1
        tally.waited += waited
        tally.ran += ran
        tally.brief += min(ran, BRIEF_SECONDS)
        tally.latest = statement
        queue.statements += 1
        queue.waits.add(waited)
        if query.run.started_at:
            queue.runs.add(ran)
        if query.outcome != COMPLETED:
            tally.failed += 1
            queue.failed += 1
        peaks = query.run.peaks
        if peaks is not None:
            blocked = min(ran, peaks.get("query_blocked_time", 0.0))
            tally.blocked += blocked
            tally.cpu += peaks.get("query_cpu_time", 0.0)
            queue.note_delay(query, blocked, self._epoch)
        elif waited:
            queue.note_delay(query, 0.0, self._epoch)
        return tally

    def take_brief(self) -> list[tuple[str, str, Statement, float]]:
        """By user and queue, the first BRIEF_SECONDS of all that have ended since the last call."""
        taken: list[tuple[str, str, Statement, float]] = []
        for minute in list(self.minutes)[-2:]:
            for tally in minute.tallies.values():
                if tally.brief:
                    taken.append((tally.user, tally.queue.name, tally.latest, tally.brief))
                    tally.brief = 0.0
        return taken

    def forget_stored(self) -> None:
        while len(self.minutes) > 2 and all(
            each.stored == each.statements for each in self.minutes[0].queues.values()
        ):
            self.minutes.popleft()

    def _turn(self, now: float) -> None:
        wall = time.time()
        start = wall // 60 * 60
        self._epoch, self._ends = wall - now, now + start + 60 - wall
        if start > self._current.start:  # else the clock has been set back
            self._current = Minute(start)
            self.minutes.append(self._current)
        while len(self.minutes) > 2 and (
            sum([len(minute.tallies) for minute in self.minutes]) > _TALLIES_KEPT
        ):
            self.minutes.popleft()


def response_time(query: Query) -> float:
    return query.waited + query.run.seconds
