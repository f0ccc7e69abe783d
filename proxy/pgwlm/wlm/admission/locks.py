"""Deadlocks that pass through a queue, which the server can't see."""

from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.ticket import RUNNING, WAITING


class Locks:
    def __init__(
        self, scheduler: Scheduler, clients: dict[int, Client], live: dict[Query, None]
    ) -> None:
        self.seen_at = 0.0
        self.chain: list[int] = []  # the pids that running queries wait for, the nearest first
        self.holders_elsewhere: set[int] = set()  # they block another proxy's queries
        self._holders: set[int] = set()
        self._scheduler = scheduler
        self._clients = clients
        self._live = live

    def see(self, blockers: dict[int, tuple[int, ...]], now: float) -> None:
        """Take in a sample: who blocks each blocked backend of the server."""
        self.seen_at = now
        self._holders = {pid for pids in blockers.values() for pid in pids}
        for query in self._live:
            query.run.blocked_by = blockers.get(query.client.pid, ())
        chain = [query.client.pid for query in self._live if query.state == RUNNING]
        seen, running = set(chain), len(chain)
        for pid in chain:  # grows as it is walked
            unseen = set(blockers.get(pid, ())) - seen
            seen |= unseen
            chain.extend(sorted(unseen))
        self.chain = chain[running:]
        self.admit_one_of(self.chain, now)

    def blocks(self, client: Client) -> bool:
        """Whether some backend was last seen waiting for a lock of this client's."""
        return client.pid in self._holders or client.pid in self.holders_elsewhere

    def admit_one_of(self, holders: list[int], now: float) -> None:
        """Start the first that waits, unless the last one started for this reason can run."""
        latest = [self._clients[pid].query for pid in holders if pid in self._clients]
        waiters = [query for query in latest if query is not None and query.state == WAITING]
        if waiters and not any(_runs_over_limit(query) for query in self._live):
            waiters[0].home.admitted_over_limit += 1
            self._scheduler.admit(waiters[0], now).over_limit = True


def _runs_over_limit(query: Query) -> bool:
    running = query.running
    return running is not None and running.over_limit and not query.run.blocked_by
