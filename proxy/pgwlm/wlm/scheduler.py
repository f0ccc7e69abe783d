"""Who waits, and who starts next.

Invariants:
- Whatever may have made room ends with `dispatch`, so nobody waits while there is room for them.
- Owners are never called from here: queries that start after a wait are put in `started`.
"""

from collections import deque
from typing import Final

from pgwlm.policy.model import Queue
from pgwlm.wlm.capacity import Capacity
from pgwlm.wlm.line import Line
from pgwlm.wlm.memory import Memory
from pgwlm.wlm.occupancy import Occupancy, passes_freely
from pgwlm.wlm.predictor import Predictor
from pgwlm.wlm.query import (
    NEW,
    NO_MARK,
    RUNNING,
    SHORT_LANE_CLASS,
    WAITING,
    Client,
    Query,
    Stay,
)
from pgwlm.wlm.queue import NO_LIMIT, QueueState
from pgwlm.wlm.short_lane import ShortLane
from pgwlm.wlm.waiting_room import WaitingRoom

LANE_NAME: Final = "short query queue"
KEEP_SECONDS: Final = 0.1
MAX_KEPT_IN_A_ROW: Final = 10
_MOST_MOVED: Final = 32  # misplaced waiters in one dispatch, so that none takes long


class Scheduler:
    def __init__(self) -> None:
        self.predictor = Predictor()
        self.capacity = Capacity()
        self.memory = Memory()
        self.short_lane = ShortLane(self.predictor)
        self.room = WaitingRoom(self.predictor, self.short_lane)
        self.lane = QueueState(Queue(LANE_NAME), SHORT_LANE_CLASS, False)
        self.auto_line = Line()  # automatic queues share the server, and so one line
        self.auto_queues: list[QueueState] = []
        self.started: deque[Query] = deque()
        self.keeping: dict[Client, None] = {}
        self._now = 0.0
        self._may_move = 0
        self._occupancy = Occupancy(
            self.predictor, self.capacity, self.memory, self.short_lane, self.lane, self.auto_line
        )

    def set_automatic(self, queues: list[QueueState]) -> None:
        self.auto_queues = queues
        self._occupancy.expect_priorities_of(queues)

    def arrive(self, query: Query, queue: QueueState, now: float) -> None:
        """Start the query in `queue`, or make it wait there."""
        client = query.client
        if client.kept is not None and self._use_kept_slot(query, queue, now):
            return
        client.kept_in_a_row = 0
        if (queue.waiting == 0 or queue.auto) and self.has_room(queue, query, now):
            self._occupancy.start(query, queue, now)
        elif queue.observe:
            query.would_wait = True
            self._occupancy.start(query, queue, now)
        else:
            self._wait(query, queue, now)
            if query.state == RUNNING:  # by a shortcut, and its owner isn't waiting to be told
                self.started.remove(query)

    def arrive_again(self, query: Query, queue: QueueState, now: float) -> None:
        """`arrive`, for a query whose owner expects to be told when it starts."""
        self.arrive(query, queue, now)
        if query.state == RUNNING:
            self.started.append(query)

    def withdraw(self, query: Query, now: float) -> QueueState:
        """Take a waiter out of line, to place it again. Its turn is not passed on."""
        query.state = NEW
        return self._stop_waiting(query, None, now)

    def has_room(self, queue: QueueState, query: Query, now: float) -> bool:
        if (
            queue.paused
            or queue.user_is_at_limit(query.user)
            or not self._occupancy.fits(queue, query, now)
        ):
            return False
        if not queue.auto or passes_freely(query, self.predictor.profile(query)):
            return True
        return self.capacity.has_room(queue.in_use, now)

    def leave(self, query: Query, now: float, keep: bool = False) -> None:
        """Give up the query's slots or its place. With `keep`, its client holds a slot briefly."""
        if query.moving_to is not None:
            query.moving_to.incoming.pop(query, None)
        if query.state == WAITING:
            self.dispatch(self.withdraw(query, now), now)  # it may have been holding others up
            return
        if query.overran:
            self.short_lane.stopped(query)
        if query.memory:
            self.memory.take_back(query)
        was_load = query.load >= 0
        holder = self._occupancy.vacate(query)
        if holder is None:
            return
        if holder.waiting or holder.incoming or was_load or holder is self.lane:
            if keep and holder.waiting:
                self._keep_slot(query.client, holder, now)
            self.dispatch(holder, now)

    def dispatch(self, queue: QueueState, now: float) -> None:
        self._now = now
        self._may_move = _MOST_MOVED
        if queue is self.lane:
            self._dispatch_lane(now)
            return
        for each in self.auto_queues if queue.auto else [queue]:
            for query in list(each.incoming) if each.incoming else ():
                if query in each.incoming and self.has_room(each, query, now):
                    self.move(query, each, now)
        line = queue.line
        while line.size:
            head = line.first(self._obstacle)
            if head is None or head.home is None or not self.has_room(head.home, head, now):
                break
            if not (queue.auto and self._may_move and self._moved(head)):
                self._admit(head, head.home, line, now)
                # Waiters that a pause or a user's cap holds back have no use for more cores.
                if queue.auto and self.first_automatic(now) is not None:
                    self.capacity.withhold_workers(head, line.seconds, now)
        if queue.auto:
            self._dispatch_overtakers(now)

    def first_automatic(self, now: float) -> Query | None:
        """The waiter that only the server's load holds back."""
        self._now = now
        return self.auto_line.first(self._obstacle)

    def admit(self, query: Query, queue: QueueState, now: float) -> None:
        """Start a waiting query, whether or not there is room."""
        self._admit(query, queue, queue.line, now)

    def costed(self, query: Query, cost: float, now: float) -> None:
        query.cost = cost
        self.predictor.costed(query)
        if query.place is not None:
            self._place(query)
            self._dispatch_for(query, now)

    def reconsider(self, query: Query, now: float) -> None:
        """After the predictor has learned from `query`."""
        if self.room.reconsider(self.predictor.profile(query)):
            self.dispatch(self.lane, now)
            if self.auto_queues:
                self.dispatch(self.auto_queues[0], now)

    def seen_using(self, query: Query, runnable: float, now: float) -> None:
        home, holder = query.home, query.holder
        if home is None or holder is None or not home.auto or query.preparing:
            return
        self.predictor.seen_using(query, runnable, now - query.since)
        self._now = now
        blocks_lane = holder is self.lane and runnable == 0 and self.short_lane.waiting() > 0
        if blocks_lane and query.moving_to is None and not self._obstacle(query):
            self.move(query, home, now)  # where it costs nothing while it sleeps
            query.passed = True
        if query.holder is not self.lane:
            self.capacity.observe(query, runnable)

    def move(self, query: Query, queue: QueueState, now: float) -> None:
        """Count a running query in another queue, whether or not there is room."""
        holder = self._occupancy.vacate(query) or self.uncount_on_replica(query)
        self.rehome(query, queue, now, False)
        if not query.supervised:
            self._occupancy.occupy(query, queue)
        query.started_at = query.due = now
        if holder is not None:
            self.dispatch(holder, now)

    def uncount_on_replica(self, query: Query) -> QueueState | None:
        """There a query has no slot, but counts for its user. Returns the queue, if it did."""
        home = query.home
        if home is None or query.holder is not None or not query.counts_for_user:
            return None
        home.uncount_for_user(query)
        return home

    def rehome(self, query: Query, queue: QueueState, now: float, restarted: bool) -> None:
        if query.stays is None:
            query.stays = []
        query.stays.append(Stay(query, now, restarted))
        if query.moving_to is not None:
            query.moving_to.incoming.pop(query, None)
            query.moving_to = None
        home = query.home
        if home is not None and home is not queue:
            home.hopped += 1
            query.left_queues += (home.name,)
            query.reason = f'hopped from "{home.name}"'
            query.fired = ()
            if query.priority == home.priority:
                query.priority = queue.priority
            assign(query, queue)
        query.service_class = queue.service_class
        query.entered_at = now

    def lend(self, query: Query, now: float) -> None:
        """Let others use the slot of a query that waits on its own client."""
        holder = self._occupancy.vacate(query)
        if holder is not None:
            query.lent = True
            holder.lent += 1
            self.dispatch(holder, now)

    def reclaim(self, query: Query) -> None:
        assert query.home is not None
        self._occupancy.occupy(query, query.home)

    def reorder(self, query: Query) -> None:
        """After a waiter's priority has changed."""
        if query.place is not None:
            self._place(query)

    def drop_kept_slot(self, client: Client, now: float) -> None:
        queue = client.kept
        if queue is not None:
            client.kept = None
            del self.keeping[client]
            queue.in_use -= 1
            if queue.lease is not None:
                queue.lease.freed()
            self.dispatch(queue, now)

    def _keep_slot(self, client: Client, queue: QueueState, now: float) -> None:
        if client.kept is None and client.kept_in_a_row < MAX_KEPT_IN_A_ROW and not queue.auto:
            client.kept = queue
            client.kept_until = now + KEEP_SECONDS
            client.kept_in_a_row += 1
            self.keeping[client] = None
            queue.in_use += 1

    def _use_kept_slot(self, query: Query, queue: QueueState, now: float) -> bool:
        usable = query.client.kept is queue and query.slot_count == 1 and not queue.paused
        if usable:
            self._occupancy.start(query, queue, now)
        self.drop_kept_slot(query.client, now)
        return usable

    def _obstacle(self, query: Query) -> str:
        """What a waiter is passed over for, so that it doesn't hold up the others in its line."""
        home = query.home
        assert home is not None
        if home.auto and (
            home.paused
            or not self._occupancy.fits(home, query, self._now)
            or not self.capacity.allows_queue(home.in_use, self._now)
        ):
            return f"{home.name}\0"
        return f"{home.name}\0{query.user}\0" if home.user_is_at_limit(query.user) else ""

    def _dispatch_lane(self, now: float) -> None:
        lane, short_lane = self.lane, self.short_lane
        for line in (short_lane.light, short_lane.proven, short_lane.guesses):
            guessing = line is short_lane.guesses
            while line.size and self._may_move and lane.in_use < lane.limit:
                head = line.first(_paused)
                if head is None:
                    break
                if guessing and not short_lane.has_room_for_guess(head, self.capacity.cores):
                    break
                if not self._moved(head):
                    head.guessed = guessing
                    short_lane.guesses_running += int(guessing)
                    self._admit(head, lane, line, now)

    def _dispatch_overtakers(self, now: float) -> None:
        line = self.room.overtaking
        while line.size and self._may_move:
            head = line.first(self._obstacle)
            if head is None or head.home is None:
                return
            if self._moved(head):
                continue
            profile = self.predictor.profile(head)
            if not passes_freely(head, profile):
                if not self.capacity.has_room_beside_longer(head.predicted, profile.proven(), now):
                    return
                head.guessed = not profile.proven()
            head.passed = True
            self._admit(head, head.home, line, now)

    def _dispatch_for(self, query: Query, now: float) -> None:
        """After a waiter has been given its places."""
        home = query.home
        assert home is not None
        # Those ahead of it may be stuck where it is not.
        special = home.user_limit != NO_LIMIT or query.urgent or query.priority != home.priority
        if home.auto or special:
            self.dispatch(home, now)
        if self.room.in_lane(query):
            self.dispatch(self.lane, now)

    def _moved(self, query: Query) -> bool:
        if not self.room.is_misplaced(query):
            return False
        self._may_move -= 1
        self._place(query)
        return True

    def _place(self, query: Query) -> None:
        self.room.place(query)
        if query.home is not None and query.home.auto:
            self._occupancy.expect_priority(query.priority)

    def _admit(self, query: Query, queue: QueueState, line: Line, now: float) -> None:
        self._stop_waiting(query, line, now)
        self._occupancy.start(query, queue, now)
        self.started.append(query)

    def _wait(self, query: Query, queue: QueueState, now: float) -> None:
        query.state = WAITING
        query.since = query.due = now
        query.row_mark = query.byte_mark = NO_MARK
        query.urgent = query.client.mid_work
        queue.waiting += 1
        self._place(query)
        self._dispatch_for(query, now)

    def _stop_waiting(self, query: Query, served_from: Line | None, now: float) -> QueueState:
        home = query.home
        assert home is not None
        if query.place is not None:
            home.waiting -= 1
        self.room.leave(query, served_from)
        query.waited += now - query.since
        query.last_wait += now - query.since
        query.since = now
        return home


def assign(query: Query, queue: QueueState) -> None:
    query.home = queue
    query.queue_name = queue.name
    query.service_class = queue.service_class
    query.rules = queue.rules


def _paused(query: Query) -> str:
    home = query.home
    return f"{home.name}\0" if home and home.paused and not query.statement.light else ""
