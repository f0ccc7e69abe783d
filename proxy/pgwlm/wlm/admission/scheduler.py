"""Who waits, and who starts next.

Invariants:
- Whatever may have made room ends with `dispatch`, so nobody waits while there is room for them.
- Owners are never called from here: queries that start after a wait are put in `started`.
"""

from collections.abc import Callable
from typing import Final

from pgwlm.policy.model import Policy
from pgwlm.wlm import lifecycle
from pgwlm.wlm.admission.grants import Grants
from pgwlm.wlm.admission.line import Line, head_start_of
from pgwlm.wlm.admission.short_lane import ShortLane
from pgwlm.wlm.admission.waiting_room import Waiting, WaitingRoom, ticket_of
from pgwlm.wlm.auto.capacity import Capacity
from pgwlm.wlm.auto.predictor import Predictor
from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import UNPLACED, WAITING, Running, Ticket

KEEP_SECONDS: Final = 0.1
_LONGEST_KEPT: Final = 1.0  # for how long a client may go on keeping one slot
_MOST_MOVED: Final = 32  # misplaced waiters in one dispatch, so that none takes long


class Scheduler:
    def __init__(self) -> None:
        self.predictor = Predictor()
        self.capacity = Capacity()
        self.lane = ShortLane(self.predictor)
        self.room = WaitingRoom(self.predictor, self.lane)
        self.grants = Grants(self.predictor, self.capacity, self.lane, self.room)
        self.auto_queues: list[QueueState] = []
        self.started: list[Query] = []
        self.hopping: dict[Query, None] = {}  # they run on until their target has room
        self.keeping: dict[Client, float] = {}  # clients that keep a slot, and until when
        self.on_heavy_start: Callable[[], None] = lambda: None
        self._now = 0.0
        self._may_move = 0

    def configure(self, policy: Policy, queues: list[QueueState], memory: int) -> None:
        self.auto_queues = [queue for queue in queues if queue.auto]
        self.lane.configure(policy)
        self.room.forget_lines()
        self.grants.expect_priorities_of(self.auto_queues)
        self.grants.memory.share_out(memory, queues)

    # Coming and going.

    def arrive(self, query: Query, now: float) -> None:
        """Start the query in its queue, or make it wait there."""
        client, queue = query.client, query.home
        if client.kept is not None:
            usable = client.kept.queue is queue and query.slot_count == 1 and not queue.paused
            if usable:
                self._start(query, queue, now)
            self.drop_kept_slot(client, now)
            if usable:
                return
        client.kept_since = 0.0
        if (queue.waiting == 0 or queue.auto) and self.has_room(queue, query, now):
            self._start(query, queue, now)
        elif queue.observe:
            query.would_wait = True
            self._start(query, queue, now)
        else:
            lifecycle.change(query, Waiting(self.room.shared_seconds), now)
            query.review_at(now)
            self.place(query, now)

    def has_room(self, queue: QueueState, query: Query, now: float) -> bool:
        if queue.paused or queue.user_is_at_limit(query.account):
            return False
        if not self.grants.fits(queue, query, now):
            return False
        return not queue.auto or self.predictor.is_light(query) or self.capacity.has_room()

    def place(self, query: Query, now: float) -> None:
        """Give a waiter its places, or new ones, and see whether they let it start."""
        home = query.home
        self._place(query)
        # Those ahead of it may be stuck where it is not.
        special = query.priority != home.priority or head_start_of(query.client) > 0
        if home.auto or special or home.user_limit != NO_LIMIT:
            self.dispatch(home, now)
        if self.room.waits_for_lane(query):
            self.dispatch(self.lane.queue, now)

    def reorder(self, query: Query, now: float) -> None:
        """After a query's priority or head start has changed."""
        if query.state == WAITING:
            self._place(query)
            self.dispatch(query.home, now)

    def withdraw(self, query: Query, now: float) -> None:
        """Take a waiter out of line, for it to arrive again. Its turn is not passed on."""
        self.room.leave(query, None)
        lifecycle.change(query, UNPLACED, now)

    def admit(self, query: Query, now: float) -> Running:
        """Start a waiter, whether or not there is room."""
        return self._admit(query, query.home, self.room.line_of(query.home), now)

    def admit_over_limit(self, query: Query, now: float) -> Running:
        query.home.admitted_over_limit += 1
        return self.admit(query, now)

    def admit_beside_others(self, query: Query, now: float) -> Running:
        """In an automatic queue. The cores are all taken, so workers would only crowd them."""
        running = self.admit_over_limit(query, now)
        self.capacity.withhold_workers(query, NEVER)
        return running

    def admit_to_replica(self, query: Query, now: float) -> Running:
        self.room.leave(query, None)
        running = lifecycle.start(query, now)
        self.grants.occupy_replica(query, running)
        self.dispatch(query.home, now)
        return running

    def leave(self, query: Query, ticket: Ticket, now: float) -> None:
        """Give the query a ticket that holds nothing, and others what it held."""
        running, waited = query.running, query.state == WAITING
        if waited:
            self.room.leave(query, None)
        lifecycle.change(query, ticket, now)
        if waited:
            self.dispatch(query.home, now)  # it may have been holding others up
        if running is None:
            return
        if self.hopping:
            self.hopping.pop(query, None)
        if query.overran:
            self.lane.stopped(query)
        if query.run.memory:
            self.grants.memory.take_back(query)
        was_load = bool(self.capacity.charged) and query in self.capacity.charged
        if self.room.tries.busy:
            self.room.tries.end(query, now)
        holder = self.grants.vacate(query, running)
        if holder is None:
            return
        if query.client.mid_work and not holder.auto and self.grants.is_contested(holder):
            self._keep_slot(query.client, holder, now)
        if holder.waiting or self.hopping or was_load or holder is self.lane.queue:
            self.dispatch(holder, now)

    def drop_kept_slot(self, client: Client, now: float) -> None:
        kept = client.kept
        if kept is not None:
            client.kept = None
            del self.keeping[client]
            self.grants.give_back(kept)
            self.dispatch(kept.queue, now)

    # Running queries.

    def move(self, query: Query, running: Running, queue: QueueState, now: float) -> None:
        """Count a running query in another queue, whether or not there is room."""
        holder = self.grants.vacate(query, running)
        self.hopping.pop(query, None)
        lifecycle.change_queue(query, queue, False, now)
        if not query.run.supervised:
            self.grants.occupy(query, running, queue)
        query.review_at(now)
        if holder is not None:
            self.dispatch(holder, now)

    def set_stalled(self, query: Query, running: Running, stalled: bool, now: float) -> None:
        """A query lends its slots out while it waits on its own client."""
        holder = query.holder
        if stalled and holder is not None:
            holder.lent += 1
            self.grants.vacate(query, running)
            self.dispatch(holder, now)
        elif not stalled and running.grant is None and not query.run.supervised:
            self.grants.occupy(query, running, query.home)

    def seen_using(self, query: Query, running: Running, runnable: float, now: float) -> None:
        lane = self.lane.queue
        if query.holder is None or not query.home.auto or running.preparing:
            return
        self._now = now
        self.room.tries.seen(query, runnable == 0)
        blocks_lane = query.holder is lane and runnable == 0 and self.lane.waiting() > 0
        stays = query.route.hop_to is None and not running.restarting
        if blocks_lane and stays and not self.obstacle(query):
            self.move(query, running, query.home, now)  # where it costs nothing while it sleeps
            self.grants.set_passed(query, running, True)
        busy = 0.0 if query.holder is lane else self.capacity.observe(query, running, runnable, now)
        self.predictor.seen_using(query, runnable, busy)

    def set_blind(self, blind: bool) -> None:
        """Without samples, only what is known to be heavy has to wait."""
        if blind != self.predictor.blind:
            self.predictor.blind = blind
            for query in self.room.auto_line.in_order():
                self._place(query)

    # What the predictor learns.

    def costed(self, query: Query, cost: float, now: float) -> None:
        self.predictor.costed(query, cost)
        if query.state == WAITING:
            self.room.plans.answered(self.predictor.is_unknown(query))
            self.place(query, now)

    def learn_from(self, query: Query, to_the_end: bool, now: float) -> None:
        self.predictor.ran(query, query.run.seconds, to_the_end)
        if self.room.by_profile and self.room.reconsider(self.predictor.profile(query)):
            self.dispatch(self.lane.queue, now)
            self.dispatch_automatic(now)

    # Starting waiters.

    def dispatch(self, queue: QueueState, now: float) -> None:
        self._now = now
        self._may_move = _MOST_MOVED
        if queue is self.lane.queue:
            self._dispatch_lane(now)
            return
        if self.hopping:
            self._dispatch_hops(queue, now)
        line = self.room.line_of(queue)
        while line.size:
            head = line.first(self.obstacle)
            if head is None or not self.has_room(head.home, head, now):
                break
            if not (queue.auto and self._may_move and self._moved(head)):
                self._admit(head, head.home, line, now)
                # Waiters that a pause or a user's cap holds back have no use for more cores.
                if queue.auto and self.first_automatic(now) is not None:
                    self.capacity.withhold_workers(head, line.seconds)
        if queue.auto:
            self._dispatch_overtakers(now)
            if self.room.tries.sorts:
                self._dispatch_tries(now)

    def dispatch_automatic(self, now: float) -> None:
        if self.auto_queues:
            self.dispatch(self.auto_queues[0], now)

    def first_automatic(self, now: float) -> Query | None:
        """The waiter that only the server's load holds back."""
        self._now = now
        return self.room.auto_line.first(self.obstacle)

    def _dispatch_hops(self, queue: QueueState, now: float) -> None:
        for query in list(self.hopping):
            target, running = query.route.hop_to, query.running
            if target is None or running is None or running.restarting:
                continue
            concerned = target.auto if queue.auto else target is queue
            if concerned and self.has_room(target, query, now):
                self.move(query, running, target, now)

    def _dispatch_lane(self, now: float) -> None:
        lane, queue = self.lane, self.lane.queue
        for line in (lane.light, lane.proven, lane.guesses):
            guessing = line is lane.guesses
            while line.size and self._may_move and queue.in_use < queue.limit:
                head = line.first(_paused)
                if head is None:
                    break
                room = lane.room_for_guesses(head, ticket_of(head).predicted, self.capacity.cores)
                if guessing and self.grants.guesses_in_lane >= room:
                    break
                if not self._moved(head):
                    self._admit(head, queue, line, now, guessed=guessing)

    def _dispatch_overtakers(self, now: float) -> None:
        line = self.room.overtaking
        while line.size and self._may_move:
            head = line.first(self.obstacle)
            if head is None:
                return
            if self._moved(head):
                continue
            if not self.predictor.is_light(head):
                seconds, is_alone = ticket_of(head).predicted, self.room.is_alone(head)
                if not self.capacity.has_room_beside_longer(seconds, is_alone, now):
                    return
            self._admit(head, head.home, line, now, True)

    def _dispatch_tries(self, now: float) -> None:
        tries = self.room.tries
        for sort in list(tries.sorts.values()):
            while sort.line.size and self._may_move:
                head = sort.line.first(self.obstacle)
                if head is not None and self._moved(head):
                    continue
                if head is None or tries.has_sibling(head):
                    break
                if not sort.is_due(head, ticket_of(head).predicted, now):
                    break
                tries.begin(head, sort, now)
                if sort.is_doubted:
                    self.admit_beside_others(head, now)
                else:
                    self._admit(head, head.home, sort.line, now, True, tried=True)
        tries.forget_idle()

    def obstacle(self, query: Query) -> str:
        """What a waiter is passed over for, so that it doesn't hold up the others in its line."""
        home = query.home
        if home.auto and (home.paused or not self.grants.fits(home, query, self._now)):
            return f"{home.name}\0"
        return f"{home.name}\0{query.account}\0" if home.user_is_at_limit(query.account) else ""

    def _moved(self, query: Query) -> bool:
        if not self.room.is_misplaced(query):
            return False
        self._may_move -= 1
        self._place(query)
        return True

    def _place(self, query: Query) -> None:
        self.room.place(query)
        if query.home.auto:
            self.grants.expect_priority(query.priority)

    def _admit(
        self,
        query: Query,
        queue: QueueState,
        line: Line,
        now: float,
        passed: bool = False,
        guessed: bool = False,
        tried: bool = False,
    ) -> Running:
        self.room.leave(query, line)
        running = lifecycle.start(query, now)
        self.grants.begin(query, running, queue, passed, guessed, tried)
        self.started.append(query)
        if queue.auto and not passed:
            self.on_heavy_start()
        return running

    def _start(self, query: Query, queue: QueueState, now: float) -> None:
        running = lifecycle.start(query, now)
        self.grants.begin(query, running, queue, False, False, False)
        if queue.auto and not running.passed and not self.capacity.has_room():
            self.on_heavy_start()

    def _keep_slot(self, client: Client, queue: QueueState, now: float) -> None:
        client.kept_since = client.kept_since or now
        if client.kept is None and now - client.kept_since < _LONGEST_KEPT:
            client.kept = queue.take(1, 0, "")
            self.keeping[client] = now + KEEP_SECONDS


def _paused(query: Query) -> str:
    return f"{query.queue_name}\0" if query.home.paused and not query.statement.light else ""
