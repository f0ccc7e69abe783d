"""Deadlocks that pass through a queue, which the server can't see.

A blocked statement keeps its slot, or all that wait behind one lock would start together when it
is released. So whoever it waits for is admitted over the limit. Where that client can't be named,
because it holds the lock on another connection, waiters are let in one by one.
"""

from typing import Final

from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState
from pgwlm.wlm.ticket import RUNNING, WAITING

_FOREIGN_DATA_WRAPPER: Final = "postgres_fdw"  # the application_name of its connections


class Locks:
    def __init__(
        self, scheduler: Scheduler, clients: dict[int, Client], live: dict[Query, None]
    ) -> None:
        self.patience = 0.0  # the setting `relieve_after`
        self.seen_at = 0.0
        self.chain: list[int] = []  # the pids that running queries wait for, the nearest first
        self.holders_elsewhere: set[int] = set()  # they block another proxy's queries
        self._watched_until = 0.0  # after this, nothing is known of who blocks whom
        self._looks = 0  # through waiters' backends, since the last time that none was overdue
        self._look_due = 0.0
        self._holders: set[int] = set()
        self._needed: set[int] = set()  # those admitted for a lock that outlasts transactions
        self._stuck_since: dict[Query, float] = {}
        self._calling: set[int] = set()
        self._scheduler = scheduler
        self._clients = clients
        self._live = live

    def see(self, blockers: dict[int, tuple[int, ...]], calling: set[int], now: float) -> None:
        """Take in a sample: who blocks each blocked backend, and which wait for a connection."""
        self.seen_at, self._calling = now, calling
        self._holders = {pid for pids in blockers.values() for pid in pids}
        self._needed &= self._holders
        for query in self._live:
            query.run.blocked_by = blockers.get(query.client.pid, ())
            if query.run.blocked_by and query.holder is self._scheduler.lane.queue:
                query.review_by(now)
        running = [query for query in self._live if query.state == RUNNING]
        self._stuck_since = {
            query: self._stuck_since.get(query, now)
            for query in running
            if query.run.blocked_by or query.client.pid in calling
        }
        chain = [query.client.pid for query in running]
        seen = set(chain)
        for pid in chain:  # grows as it is walked
            holders = sorted(blockers.get(pid, ()))
            self.admit_one_of(holders, now)
            chain.extend([holder for holder in holders if holder not in seen])
            seen.update(holders)
        self.chain = chain[len(running) :]
        for queue in {query.home: None for query in self._stuck_since}:
            if queue.waiting and queue.limit != NO_LIMIT and not queue.paused:
                self._relieve(queue, [query for query in running if query.holder is queue], now)

    def watch_until(self, moment: float) -> None:
        self._watched_until = moment

    def blocks(self, client: Client) -> bool:
        """Whether some backend was last seen waiting for a lock of this client's."""
        return client.pid in self._holders or client.pid in self.holders_elsewhere

    def is_suspicious(self) -> bool:
        """Whether a waiter may be what a running statement needs."""
        stuck = len(self._stuck_since) > 0
        return self._scheduler.lane.waiting() > 0 or any(
            query.state == WAITING and (stuck or query.client.mid_work) for query in self._live
        )

    def arrived(self, waiter: Query, now: float) -> None:
        """A client that was needed for its last statement need not wait for another sample."""
        client = waiter.client
        holds = client.pid in self._needed or (client.mid_work and client.pid in self.chain)
        if holds or (self._calling and client.application_name == _FOREIGN_DATA_WRAPPER):
            self._admit(waiter, now)

    def admit_one_of(self, holders: list[int], now: float) -> None:
        """Start one in each queue, unless the last that was started there for this can run."""
        latest = [self._clients[pid].query for pid in holders if pid in self._clients]
        queries = [query for query in latest if query is not None]
        served = {query.home for query in queries if _runs_over_limit(query)}
        for query in queries:
            if query.state == WAITING and query.home not in served:
                served.add(query.home)
                if not query.client.in_transaction:
                    self._needed.add(query.client.pid)
                self._admit(query, now)

    def admit_unwatched(self, now: float) -> None:
        """With no samples, any client that has written may be what the running ones wait for.

        So may one with a lock of some other kind. To find it, waiters take turns as the sampler.
        """
        blind = now > self._watched_until and self.patience > 0
        overdue = [
            query
            for query in (self._live if blind else {})
            if query.state == WAITING and now - query.since >= self.patience
            if not query.home.paused
        ]
        for query in overdue:
            if query.client.mid_work:
                self._admit(query, now)
        if now < self._look_due:
            return
        if overdue:
            self._look_due = now + self.patience
            self._looks += 1
            overdue[self._looks % len(overdue)].client.owner.look_for_blockers()
        elif self._looks:
            self._looks = 0
            self.see({}, set(), now)  # nobody would see those locks go

    def _relieve(self, queue: QueueState, holders: list[Query], now: float) -> None:
        stuck = [self._stuck_since[query] for query in holders if query in self._stuck_since]
        if not stuck or len(stuck) < len(holders):
            return
        waiters = self._scheduler.room.waiters(queue)
        if any(query.client.pid in self._calling for query in holders):
            for query in waiters:
                self.arrived(query, now)
        if not self.patience or now - min(stuck) < self.patience:
            return
        # The same statement would most likely block too. What the others need came after them.
        alike = {query.statement.fingerprint for query in holders}
        began = min([query.since for query in holders])
        waiters = [query for query in waiters if query.state == WAITING]
        waiters = [query for query in waiters if not queue.user_is_at_limit(query.account)]
        ranks = [(it.statement.fingerprint in alike, it.since < began) for it in waiters]
        # Statements that only wait for another server are no reason to exceed the limit.
        likely = (False, False) in ranks or any(query.run.blocked_by for query in holders)
        if waiters and likely and queue.in_use < 2 * queue.limit:
            self._admit(waiters[ranks.index(min(ranks))], now)

    def _admit(self, query: Query, now: float) -> None:
        self._scheduler.admit_over_limit(query, now).over_limit = True


def _runs_over_limit(query: Query) -> bool:
    running = query.running
    return running is not None and running.over_limit and not query.run.blocked_by
