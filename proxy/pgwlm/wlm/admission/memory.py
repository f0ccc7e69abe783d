"""Memory budgets: each queue's share, and loans to statements that spilled last time."""

from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.queue import QueueState


class Memory:
    def __init__(self) -> None:
        self.lent = 0
        self._unassigned = 0
        self._loans: dict[Query, int] = {}

    def share_out(self, total: int, queues: list[QueueState]) -> None:
        """Manual queues get their percentages, and automatic ones share half of the rest."""
        self._unassigned = total
        for queue in queues:
            queue.memory = int(total * (queue.config.memory_percent_to_use or 0.0) / 100)
            self._unassigned -= queue.memory
        automatic = [queue for queue in queues if queue.auto and queue.memory == 0]
        if automatic:
            self._unassigned //= 2
        for queue in automatic:
            queue.memory = self._unassigned

    def allot(self, query: Query, budget: int, doublings: int) -> None:
        loan = max(0, min((budget << doublings) - budget, self._unassigned - self.lent))
        query.run.memory = budget + loan
        if loan:
            self._loans[query] = loan
            self.lent += loan

    def take_back(self, query: Query) -> None:
        self.lent -= self._loans.pop(query, 0)
