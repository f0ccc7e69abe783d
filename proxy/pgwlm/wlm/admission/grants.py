"""What a running query holds: slots, a memory budget and a share of the server's load.

`occupy` alone takes slots for a query and `vacate` alone returns them; `vacate` is idempotent.
"""

from pgwlm.policy.model import Queue
from pgwlm.wlm.admission.memory import Memory
from pgwlm.wlm.admission.short_lane import ShortLane
from pgwlm.wlm.admission.waiting_room import WaitingRoom
from pgwlm.wlm.auto.capacity import Capacity
from pgwlm.wlm.auto.predictor import SHORT_SECONDS, TINY_SECONDS, Predictor
from pgwlm.wlm.profile import Profile
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.priority import OUTRANKS
from pgwlm.wlm.queues.queue import NO_LIMIT, Grant, QueueState
from pgwlm.wlm.ticket import Running


class Quota:
    """The part of a queue's limit that this proxy may use, where others share it."""

    def admits(self, query: Query, now: float) -> bool:
        raise NotImplementedError

    def freed(self) -> None:
        raise NotImplementedError

    def is_wanted_elsewhere(self) -> bool:
        raise NotImplementedError

    def obtainable(self) -> int:
        """Slots that a waiter can have as soon as they are handed over."""
        raise NotImplementedError


class Grants:
    def __init__(
        self, predictor: Predictor, capacity: Capacity, lane: ShortLane, room: WaitingRoom
    ) -> None:
        self.memory = Memory()
        self.quotas: dict[QueueState, Quota] = {}
        self.guesses_in_lane = 0
        self._predictor = predictor
        self._capacity = capacity
        self._lane = lane
        self._room = room
        self._top_priority = 0.0  # the highest that automatic queues have had to do with

    def expect_priorities_of(self, queues: list[QueueState]) -> None:
        self._top_priority = max([_top_priority(queue.config) for queue in queues], default=0.0)

    def expect_priority(self, priority: float) -> None:
        self._top_priority = max(self._top_priority, priority)

    def budget(self, queue: QueueState, query: Query) -> int:
        slots = max(1, self._capacity.cores if queue.limit == NO_LIMIT else queue.limit)
        return queue.memory // slots * min(query.slot_count, slots)

    def fits(self, queue: QueueState, query: Query, now: float) -> bool:
        if queue.limit == NO_LIMIT:
            return True
        if self.quotas and queue in self.quotas and not self.quotas[queue].admits(query, now):
            return False
        if queue.in_use + _slots_for(query, queue) > queue.limit:
            return False
        if queue.memory == 0 or queue.in_use == 0:
            return True
        # Only after a resize can the budgets that running queries keep leave too little.
        return queue.memory_in_use + self.budget(queue, query) <= queue.memory

    def is_contested(self, queue: QueueState) -> bool:
        """Whether a slot that comes free may be taken at once, here or by another proxy."""
        return queue.waiting > 0 or (
            queue in self.quotas and self.quotas[queue].is_wanted_elsewhere()
        )

    def begin(
        self,
        query: Query,
        running: Running,
        queue: QueueState,
        passed: bool,
        guessed: bool,
        tried: bool,
    ) -> None:
        """For a query that has just started, in its own queue or in the short lane."""
        home = query.home
        running.passed, running.guessed, running.tried = passed, guessed, tried
        if queue is not home:
            self.guesses_in_lane += int(guessed)
            self._note_passing(query, running)
        if home.memory:
            doublings = self._predictor.profile(query).doublings
            self.memory.allot(query, self.budget(home, query), doublings)
        self.occupy(query, running, queue)

    def occupy(self, query: Query, running: Running, queue: QueueState) -> None:
        query.count_in(queue)
        slots = 1 if queue is self._lane.queue else _slots_for(query, queue)
        # A larger budget, brought from another queue, would shut this one's other slots.
        memory = min(query.run.memory, self.budget(queue, query)) if queue.memory else 0
        running.grant = queue.take(slots, memory, query.account)
        if queue.auto:
            if not self._predictor.is_light(query):
                self._charge(query, running, self._predictor.profile(query))
                return
            running.passed = True
            if queue.in_use > self._capacity.cores or self._room.auto_line.size:
                self._note_passing(query, running)

    def occupy_replica(self, query: Query, running: Running) -> None:
        """There a query has no slot, but counts against its user's cap."""
        running.grant = query.home.take(0, 0, query.account)

    def vacate(self, query: Query, running: Running) -> QueueState | None:
        grant = running.grant
        if grant is None:
            return None
        running.grant = None
        self.give_back(grant)
        if self._capacity.charged:
            self._capacity.discharge(query)
        if running.guessed and grant.queue is self._lane.queue:
            self.guesses_in_lane -= 1
        running.passed = running.guessed = running.tried = False
        return grant.queue

    def give_back(self, grant: Grant) -> None:
        grant.queue.give_back(grant)
        if self.quotas and grant.queue in self.quotas:
            self.quotas[grant.queue].freed()

    def renew(self, query: Query, running: Running) -> None:
        """After a reload, so that a new cap on users counts what already runs."""
        grant = running.grant
        if grant is not None:
            grant.queue.give_back(grant)
            running.grant = grant.queue.take(grant.slots, grant.memory, query.account)

    def set_passed(self, query: Query, running: Running, passed: bool) -> None:
        running.passed = passed
        self._capacity.recount(query)

    def expect_restart(self, query: Query, running: Running) -> None:
        running.may_restart = running.may_restart or query.statement.read

    def end_try(self, running: Running) -> None:
        running.tried = False

    def _charge(self, query: Query, running: Running, profile: Profile) -> None:
        predicted = TINY_SECONDS if running.tried else self._predictor.seconds(query)
        self._capacity.expect(query, running, profile, predicted)
        lasts = predicted > SHORT_SECONDS or not profile.proven()
        outranked = lasts and query.priority * OUTRANKS <= self._top_priority
        if outranked and not (query.home.observe or query.statement.light):
            running.may_restart = True
        elif running.passed:
            self._note_passing(query, running)

    def _note_passing(self, query: Query, running: Running) -> None:
        home = query.home
        if query.statement.read and not (home.observe or query.statement.light):
            running.on_trust = home.auto and self._lane.is_trusted(query)
            running.may_restart = not running.on_trust


def _top_priority(queue: Queue) -> float:
    """A queue that changes priorities may come to outrank its own statements."""
    changes = queue.priority_adjustment_factor > 0 or any(
        rule.action == "change_query_priority" for rule in queue.rules
    )
    return max(queue.priority * (OUTRANKS if changes else 1.0), queue.max_priority or 0.0)


def _slots_for(query: Query, queue: QueueState) -> int:
    # A queue that has shrunk, or that the query hopped to, may have fewer than it asked for.
    return 1 if queue.limit <= 1 else min(query.slot_count, queue.limit)
