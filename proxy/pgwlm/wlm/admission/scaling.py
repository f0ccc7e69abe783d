"""Concurrency scaling: each replica offers a full queue's slots once more."""

from collections.abc import Callable
from typing import Final

from pgwlm.policy.model import METRICS
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState

LAG_PAUSE: Final = 0.5  # a replica that lagged is left alone for this long


class Replica:
    def __init__(self, url: str) -> None:
        self.url = url
        self.in_use: dict[str, int] = {}  # by queue
        self.sampled = False  # a control connection watches it
        self.resting_until = 0.0


class Scaling:
    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.served = 0
        self.returned = 0  # to their queue, after a replica had begun them
        self.lagged = 0
        self._nudge_due = False  # the primary may be sitting on WAL that it has not sent
        self._waiters: dict[str, dict[Query, Callable[[], None]]] = {}

    def configure(self, urls: tuple[str, ...], most: int) -> None:
        known = {replica.url: replica for replica in self.replicas}
        self.replicas = [known.get(url) or Replica(url) for url in urls[:most]]

    def take(
        self, query: Query, cores: int, avoid: set[str], wake: Callable[[], None], now: float
    ) -> Replica | None:
        """A slot on the least busy replica. Without one, `wake` is called when one is given up."""
        queue = query.home
        slots = cores if queue.limit == NO_LIMIT else queue.limit
        needs_samples = _needs_samples(queue)
        free = [
            replica
            for replica in self.replicas
            if replica.in_use.get(queue.name, 0) < slots
            and now >= replica.resting_until
            and replica.url not in avoid
            and (replica.sampled or not needs_samples)
        ]
        if not free or is_held_back(query):
            self._waiters.setdefault(queue.name, {})[query] = wake
            return None
        self.forget(query, queue.name)
        replica = min(free, key=lambda each: sum(each.in_use.values()))
        replica.in_use[queue.name] = replica.in_use.get(queue.name, 0) + 1
        return replica

    def give_back(self, replica: Replica, queue_name: str) -> None:
        replica.in_use[queue_name] -= 1
        waiters = self._waiters.get(queue_name)
        if waiters:
            waiters.pop(min(waiters, key=lambda query: (-query.priority, query.arrived_at)))()

    def forget(self, query: Query, queue_name: str) -> None:
        self._waiters.get(queue_name, {}).pop(query, None)

    def lost(self) -> None:
        """A replica failed before it had answered, so its query goes back to its queue."""
        self.returned += 1

    def take_nudge(self) -> bool:
        due, self._nudge_due = self._nudge_due, False
        return due

    def lagging(self, replica: Replica, now: float) -> None:
        self.lagged += 1
        self._nudge_due = True
        replica.resting_until = now + LAG_PAUSE


def is_held_back(query: Query) -> bool:
    """Whether it waits for more than a slot, which is all that a replica can offer."""
    queue = query.home
    if queue.paused or queue.user_is_at_limit(query.account):
        return True
    return query.rules.is_bound_to_stop(query.priority)


def _needs_samples(queue: QueueState) -> bool:
    return any(METRICS[name] in ("activity", "process") for name in queue.rules.metrics)
