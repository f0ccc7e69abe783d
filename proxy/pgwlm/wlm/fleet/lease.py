"""The slots of one queue that this proxy holds for its fleet.

`allowed` never exceeds what the coordinator has on record for this proxy: it falls before a lower
number is published, and rises only after a higher one has been accepted. Being cut off from the
coordinator is the one exception.
"""

from collections.abc import Callable
from typing import Final

from pgwlm.wlm.admission.grants import Quota
from pgwlm.wlm.admission.line import ROUNDS_PER_LEVEL, head_start_of
from pgwlm.wlm.fleet import sharing
from pgwlm.wlm.fleet.sharing import Share
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.priority import levels
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import WAITING

PATIENCE: Final = 0.02  # a line that has stood still for this long claims a slot that is in demand
_SHORTEST_ROUND: Final = 1.0


class Lease(Quota):
    def __init__(self, queue: QueueState, wake: Callable[[], None]) -> None:
        """`wake` asks for `propose` to be called soon."""
        self.held = 0
        self.allowed = 0  # less than `held` while slots are to be given up as they come free
        self.limit = queue.limit  # the lowest in the fleet
        self.due = NEVER  # when `propose` may have something new to say by itself
        self.clock_offset = 0.0  # ranks are times on the coordinator's clock
        self._queue = queue
        self._wake = wake
        self._before: list[Share] = []  # the other proxies', in the fleet's order
        self._after: list[Share] = []
        self._is_claimed = False
        self._free = 0
        self._first: Query | None = None  # of those that lack a slot
        self._claiming = False
        self._started_at = self._taken_at = 0.0
        self._round = _SHORTEST_ROUND
        self._peak = self._last_peak = self._want = 0

    # The scheduler's side.

    def admits(self, query: Query, now: float) -> bool:
        queue = self._queue
        taken = queue.in_use + min(query.slot_count, self.limit)
        demand = taken + queue.waiting - int(query.state == WAITING)
        if demand > self._peak:
            self._peak = demand
        if self._is_claimed:
            taken += sharing.owed(self._before, self._after, self._rank(query), self._free)
        if taken <= self.allowed:
            self._started_at = now
            if self._claiming:
                self._wake()
            return True
        first = self._first
        if first is None or self._rank(query) < self._rank(first):
            self._first = query
        is_news = self._first is not first if self._claiming else self.due == NEVER
        if is_news or min(demand, self.limit) > self._want:
            self.due = min(self.due, now + PATIENCE)
            self._wake()
        return False

    def freed(self) -> None:
        if self._is_claimed or self.held > self.allowed:
            self._wake()

    def is_wanted_elsewhere(self) -> bool:
        return any(share.want for share in self._before + self._after)

    def obtainable(self) -> int:
        return max(0, self.limit - self.busy_elsewhere() - self._queue.in_use)

    # The fleet's side.

    def busy_elsewhere(self) -> int:
        return sum([min(share.held, share.want) for share in self._before + self._after])

    def see(self, before: list[Share], after: list[Share]) -> None:
        """Take in the other proxies' shares, or a change of the queue's limit."""
        self._before, self._after = before, after
        others = before + after
        self._is_claimed = any(share.need for share in others)
        self.limit = min([self._queue.limit, *[share.limit for share in others]])
        self._free = self.limit - self.held - sum([share.held for share in others])
        self.allowed = max(0, min(self.allowed, self.held, self.held + self._free))

    def forget_first(self) -> None:
        """The next dispatch finds out who is first now."""
        self._first = None

    def end_period(self) -> None:
        """Demand is remembered for one to two periods."""
        self._last_peak, self._peak = self._peak, 0
        times = self._queue.execution_seconds
        self._round = max(_SHORTEST_ROUND, times.total / max(1, sum(times.counts)))

    def propose(self, stays: bool, now: float) -> Share:
        """What to publish. Slots that it gives up are gone at once."""
        in_use, first = self._queue.in_use, self._first
        self._peak = max(self._peak, in_use)
        lately = max(self._peak, self._last_peak)
        hungry = any(share.want > share.held for share in self._before + self._after)
        in_a_lull = hungry and now >= self._started_at + PATIENCE
        if first is None and (in_a_lull or not stays):
            lately = self._peak = self._last_peak = in_use
        self._want = min(self.limit, lately)
        shares = [*self._before, self._share(max(self.held, in_use), stays, now), *self._after]
        rank = NEVER if first is None else self._rank(first)
        allowed = sharing.allowance(shares, len(self._before), in_use, rank)
        if allowed > self.held:
            self._taken_at = now + self.clock_offset
        share = self._share(max(allowed, in_use), stays, now)
        self._claiming = share.need > 0
        if share.held < self.held:
            self._free += self.held - share.held
            self.held = share.held
        self.allowed = min(allowed, self.held)
        if self.due <= now:
            self.due = NEVER
        if first is not None and now < self._stuck_since(first) + PATIENCE:
            self.due = self._stuck_since(first) + PATIENCE
        return share

    def confirm(self, share: Share) -> None:
        """The coordinator has accepted a proposal. Follow with `see`."""
        if share.held > self.held:
            self.held = self.allowed = share.held

    def cut_off(self) -> None:
        self.see([], [])
        self.allowed = self.limit = max(1, min(self.held, self.limit))
        self._claiming = False

    def _share(self, held: int, stays: bool, now: float) -> Share:
        first, need, rank = self._first, 0, 0.0
        if first is not None and now >= self._stuck_since(first) + PATIENCE:
            need = max(0, self._queue.in_use + min(first.slot_count, self.limit) - held)
            rank = self._rank(first) if need else 0.0
        return Share(self._queue.limit, held, self._want, need, rank, self._taken_at, stays)

    def _stuck_since(self, query: Query) -> float:
        """Counted from this proxy's last start too, so that proxies take turns as users do."""
        return max(query.since, self._started_at)

    def _rank(self, query: Query) -> float:
        """Priority is a head start of some rounds, as it is within a line."""
        rounds = ROUNDS_PER_LEVEL * (levels(query.priority) - levels(self._queue.priority))
        rounds += head_start_of(query.client)
        return self._stuck_since(query) + self.clock_offset - rounds * self._round
