"""Workload management as the rest of the proxy sees it.

A query's life: `submit`, perhaps a wait that ends with `Owner.start`, then `finish`. In between
it may be parked and submitted again (a cursor), or requeued (a hop that restarts it).
"""

from collections.abc import Callable
from typing import Final

from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.settings import Settings
from pgwlm.wire.messages import TOO_MANY_CONNECTIONS
from pgwlm.wlm import eviction
from pgwlm.wlm.client_settings import adjusted_priority
from pgwlm.wlm.deadlock import waiting_lock_holder
from pgwlm.wlm.enforcer import Enforcer
from pgwlm.wlm.journal import Journal
from pgwlm.wlm.line import Line
from pgwlm.wlm.query import (
    ABORTED,
    COMPLETED,
    DONE,
    NEW,
    PARKED,
    REFUSED,
    RUNNING,
    SUPERUSER_CLASS,
    WAITING,
    Client,
    Query,
    Verdict,
)
from pgwlm.wlm.queue import NO_LIMIT, QueueState
from pgwlm.wlm.router import SUPERUSER_QUEUE
from pgwlm.wlm.routing import Routing
from pgwlm.wlm.scaling import Scaling
from pgwlm.wlm.scheduler import LANE_NAME, Scheduler, assign

STALL_SECONDS: Final = 2.0  # a query that waits this long on its client lends out its slot
HOUSEKEEPING_SECONDS: Final = 0.1
_FIRST_MANUAL_CLASS: Final = 6
_LAST_MANUAL_CLASS: Final = 13
_FIRST_AUTO_CLASS: Final = 100
_LIMIT_EXCEEDED: Final = "53400"


class WorkloadManager:
    def __init__(self, policy: Policy, settings: Settings, now: float) -> None:
        self.policy = policy
        self.settings = settings
        self.journal = Journal()
        self.scheduler = Scheduler()
        self.enforcer = Enforcer(self.scheduler, self.journal, settings)
        self.routing = Routing(policy, self.scheduler, self.enforcer)
        self.lane = self.scheduler.lane
        self.scaling = Scaling()
        self.queues: dict[str, QueueState] = {}
        self.clients: dict[int, Client] = {}
        self.live: dict[Query, None] = {}
        self.reads_are_measured = True  # else the plan stands in for query_blocks_read
        self.blockers: dict[int, tuple[int, ...]] = {}  # of the whole server, at the last sample
        self.blockers_seen_at = 0.0
        self.lock_holders_elsewhere: set[int] = set()  # they block another proxy's statements
        self.limits_changed: Callable[[], None] | None = None
        self._predicting = False
        self.delivering = False
        self._metrics_in_use: set[str] = set()
        self.has_plan_rules = False
        self._lock_holders: set[int] = set()
        self._housekeeping_due = self._reloaded_at = now
        self._configure(policy, settings)

    # A client's side.

    def connect(self, client: Client) -> Verdict | None:
        queue = self.routing.queue_of_connection(client)
        most = queue.config.max_connections
        if most is not None and queue.connections >= most:
            if not queue.observe:
                message = f'too many connections for queue "{queue.name}"'
                detail = f"Its max_connections is {most}."
                return Verdict(REFUSED, TOO_MANY_CONNECTIONS, message, detail)
            self.journal.observed(queue.name, "connections would have been refused")
        queue.connections += 1
        client.counted_in = queue
        self.clients[client.pid] = client
        return None

    def disconnect(self, client: Client, now: float) -> None:
        if self.clients.get(client.pid) is client:
            del self.clients[client.pid]
        if client.counted_in is not None:
            client.counted_in.connections -= 1
            client.counted_in = None
        self.release_kept_slot(client, now)

    def submit(self, query: Query, now: float) -> Verdict | None:
        """Start the query or make it wait. If it is refused, the caller finishes it."""
        query.client.query = query
        queue = query.home
        if queue is None or queue.retired:
            refusal = self.routing.route(query)
            if refusal is not None:
                return refusal
            queue = query.home
            assert queue is not None
        if query.state == PARKED:
            query.attempt += 1
            query.last_wait = 0.0
            if query.arrived_at <= self._reloaded_at:
                self.routing.follow_reload(query)
        self.live[query] = None
        self.scheduler.arrive(query, queue, now)
        if query.state == RUNNING:
            refusal = self._before_start(query, now)
            if refusal is not None:
                return refusal
        if query.state == WAITING:
            most = queue.config.max_waiting
            left = queue.waiting - (0 if queue.lease is None else queue.lease.obtainable())
            light = query.statement.light and self.scheduler.room.in_lane(query)
            exempt = light or query.home is not queue
            if most is not None and left > most and not exempt:
                message = f'queue "{queue.name}" is full'
                detail = f"Its max_waiting is {most}."
                return Verdict(REFUSED, _LIMIT_EXCEEDED, message, detail, "Try again later.")
        elif query.would_wait:
            self._observe_wait(query, queue, now)
        self.deliver()
        return None

    def hurry(self, query: Query, now: float) -> None:
        """Put a waiting query at the very front of its line."""
        if query.state == WAITING and query.home is not None:
            query.hurried = True
            self.scheduler.reorder(query)
            self.dispatch(query.home, now)

    def has_rules_for(self, client: Client) -> bool:
        """Whether `supervise` would have anything to watch for."""
        last = client.query
        return last is not None and last.rules is not None and len(last.rules.watches) > 0

    def supervise(self, query: Query, now: float) -> None:
        """Start a COMMIT without a slot, under the rules of its client's last statement."""
        last = query.client.query
        if last is None or last.home is None or last.home.retired:
            self.routing.route(query)
        else:
            assign(query, last.home)
            query.route, query.reason, query.priority = last.route, last.reason, last.priority
            query.rules, query.left_queues = last.rules, last.left_queues
        assert query.rules is not None
        query.client.query = query
        query.supervised = True
        query.state = RUNNING
        query.started_at = query.since = now
        query.due = now + query.rules.first_check
        self.live[query] = None

    def run_on_replica(self, query: Query, url: str, pid: int, now: float) -> None:
        """A waiting query starts, with no slot of its queue's."""
        home = self.scheduler.withdraw(query, now)
        query.state = RUNNING
        query.started_at = now
        query.served_by, query.replica, query.replica_pid = "replica", url, pid
        if home.user_limit != NO_LIMIT:
            home.count_for_user(query)
        assert query.rules is not None
        query.rules.set_marks(query, now)
        query.due = now
        self.scheduler.dispatch(home, now)
        self.deliver()

    def left_replica(self, query: Query, now: float) -> None:
        home = self.scheduler.uncount_on_replica(query)
        if home is not None:
            self.dispatch(home, now)

    def served_from_cache(self, query: Query, now: float) -> None:
        """For a query that was routed, and never submitted."""
        query.client.query = query
        query.served_by = "cache"
        query.waited = now - query.arrived_at
        query.started_at = now
        self.finish(query, COMPLETED, now)

    def blocks(self, client: Client) -> bool:
        """Whether a running query was last seen waiting for a lock of this client's."""
        return client.pid in self._lock_holders or client.pid in self.lock_holders_elsewhere

    def prepared(self, query: Query, now: float) -> None:
        """The query goes to the server only now, so its clock starts here."""
        query.preparing = False
        query.since = query.due = now

    def costed(self, query: Query, cost: float, now: float) -> None:
        """The answer to `Owner.explain`."""
        self.scheduler.costed(query, cost, now)
        self.deliver()

    def finish(self, query: Query, outcome: int, now: float) -> None:
        """The query has ended and its backend has stopped. Safe to call again."""
        if query.state == DONE:
            return
        self._set_down(query, DONE, now)
        query.outcome = outcome
        query.ended_at = now
        if query.unsettled is not None:
            self.enforcer.settle(query, outcome == ABORTED)
        if query.supervised and not (query.fired or query.stays):
            return
        home = query.home
        assert home is not None
        home.outcomes[outcome] += 1
        home.wait_seconds.add(query.waited)
        if query.started_at:
            home.execution_seconds.add(query.ran)
            if query.served_by == "replica":
                home.scaled += 1
            learns = (self._predicting or query.profile is not None) and not query.served_by
            learns = learns and not query.supervised
            if learns and self.scheduler.predictor.ran(query, query.ran, outcome == COMPLETED):
                self.scheduler.reconsider(query, now)
        self.journal.finished(query, now)
        self.deliver()

    def park(self, query: Query, now: float) -> None:
        """The query's backend is idle, but its cursor is open."""
        self._set_down(query, PARKED, now)
        if query.unsettled is not None:  # the rule gets another chance at the next fetch
            query.fired = tuple([name for name in query.fired if name != query.unsettled.rule])
            query.unsettled = None
        query.stopping = False
        self.deliver()

    def requeue(self, query: Query, now: float) -> None:
        """The query was cancelled by `Owner.restart`, and is to run again."""
        self._requeue(query, now)
        self.deliver()

    def _requeue(self, query: Query, now: float) -> None:
        target = query.moving_to or query.home  # a reload may have moved it meanwhile
        assert target is not None
        self.enforcer.settle(query, True)
        self._set_down(query, NEW, now)
        self.scheduler.rehome(query, target, now, True)
        query.attempt += 1
        query.started_at = query.ran = 0.0
        query.rows = query.bytes = 0
        query.measured = None
        query.served_by = query.replica = ""
        query.stopping = False
        self.place_again(query, now)

    def release_kept_slot(self, client: Client, now: float) -> None:
        self.scheduler.drop_kept_slot(client, now)
        self.deliver()

    def review(self, query: Query, now: float) -> None:
        self.enforcer.review(query, now)
        self.deliver()

    # Time and samples.

    def tick(self, now: float) -> None:
        for query in [query for query in self.live if query.due <= now]:
            if query in self.live:
                self.enforcer.review(query, now)
        for client in [each for each in self.scheduler.keeping if each.kept_until <= now]:
            self.scheduler.drop_kept_slot(client, now)
        if now >= self._housekeeping_due:
            self._housekeeping_due = now + HOUSEKEEPING_SECONDS
            for query in [query for query in self.live if query.state == RUNNING]:
                self._mind_running(query, now)
            eviction.end_overruns(self.scheduler, now)
            eviction.make_room(self.scheduler, now)
            self.scheduler.dispatch(self.lane, now)
            self._dispatch_automatic(now)
        self.deliver()

    def apply_sample(
        self, query: Query, attempt: int, measured: dict[str, float], runnable: float, now: float
    ) -> None:
        if query.state != RUNNING or query.attempt != attempt:
            return
        self.scheduler.seen_using(query, runnable, now)
        if not measured:
            return
        query.measured = measured
        query.measured_at = now
        peaks = query.peaks = query.peaks or {}
        for name, value in measured.items():
            peaks[name] = max(value, peaks.get(name, value))
        self.review(query, now)

    def apply_idle_sample(
        self, client: Client, last_query: Query, measured: dict[str, float], now: float
    ) -> None:
        if client.query is last_query and client.in_transaction and last_query not in self.live:
            last_query.measured = measured
            last_query.measured_at = now
            self.enforcer.apply_rules(last_query, now)

    def apply_blockers(self, blockers: dict[int, tuple[int, ...]], now: float) -> None:
        self.blockers, self.blockers_seen_at = blockers, now
        self._lock_holders = {pid for pids in blockers.values() for pid in pids}
        for query in self.live:
            query.blocked_by = blockers.get(query.client.pid, ())
        holder = waiting_lock_holder(blockers, self.clients) if blockers else None
        if holder is not None:
            self.admit_lock_holder(holder, now)

    def admit_lock_holder(self, query: Query, now: float) -> None:
        assert query.home is not None
        query.over_limit = True
        query.home.admitted_over_limit += 1
        self.scheduler.admit(query, query.home, now)
        self.deliver()

    def dispatch(self, queue: QueueState, now: float) -> None:
        """After something outside this proxy may have made room."""
        self.scheduler.dispatch(queue, now)
        self.deliver()

    def sampled(self, now: float) -> None:
        self.scheduler.capacity.fresh_until = now + self.enforcer.sample_lifetime
        self.scheduler.predictor.crowding = self.scheduler.capacity.crowding()
        self._dispatch_automatic(now)
        self.deliver()

    def wants_fast_samples(self) -> bool:
        return self.scheduler.auto_line.size > 0

    def metrics_in_use(self) -> set[str]:
        return self._metrics_in_use

    def set_server(self, cores: int, memory_pressure: bool) -> None:
        self.scheduler.capacity.cores = max(1, self.settings.cores or cores)
        self.scheduler.capacity.memory_pressure = memory_pressure

    def set_roles(self, roles: dict[str, frozenset[str]]) -> None:
        self.routing.roles = roles
        for client in self.clients.values():
            if client.user in roles:
                client.login_roles = frozenset()
            client.routes = None

    def knows_roles_of(self, user: str, now: float) -> bool:
        return user in self.routing.roles and now <= self.scheduler.capacity.fresh_until

    # Configuration.

    def reload(self, policy: Policy, settings: Settings, now: float) -> None:
        """A pause or a resize ends here. Nothing else changes unless the configuration has."""
        if policy != self.policy or settings != self.settings:
            self._change_policy(policy, settings, now)
        for queue in self.queues.values():
            queue.paused = False
            queue.set_limit(queue.config.query_concurrency or NO_LIMIT)
        if self.limits_changed is not None:
            self.limits_changed()
        for queue in [*self.queues.values(), self.lane]:
            self.scheduler.dispatch(queue, now)
        self.deliver()

    def _change_policy(self, policy: Policy, settings: Settings, now: float) -> None:
        self._reloaded_at = now
        waiters = [query for query in self.live if query.state == WAITING]
        for query in waiters:
            self.scheduler.withdraw(query, now)
        self._configure(policy, settings)
        for client in self.clients.values():
            client.routes = None
            last = client.query  # its rules watch the rest of the transaction
            if last is not None and last.home is not None and not last.home.retired:
                self.routing.follow_reload(last)
        for query in [query for query in self.live if query.state == RUNNING]:
            assert query.home is not None
            if query.moving_to is not None and query.moving_to.retired and not query.stopping:
                query.moving_to = None
            if query.home.retired:
                self.scheduler.move(query, self.routing.queue_for(query), now)
            if query.holder is not None and query.holder.user_limit != NO_LIMIT:
                query.holder.count_for_user(query)
            self.routing.follow_reload(query)
            query.due = now
        for query in waiters:
            if query.stays is None and query.ran == 0.0:
                query.home = None
            else:
                self.routing.follow_reload(query)
            self.place_again(query, now)

    def _configure(self, policy: Policy, settings: Settings) -> None:
        scheduler = self.scheduler
        self.policy = policy
        self.settings = self.enforcer.settings = settings
        before = self.queues
        self.queues = self.enforcer.queues = {}
        self.routing.configure(policy, self.queues)
        configs = [(queue, _class_of(queue, at)) for at, queue in enumerate(policy.queues)]
        configs.append((Queue(SUPERUSER_QUEUE, query_concurrency=1), SUPERUSER_CLASS))
        for config, service_class in configs:
            queue = before.pop(config.name, None) or QueueState(config, service_class, False)
            queue.configure(config, service_class, settings.observe)
            queue.line = scheduler.auto_line if queue.auto else Line()
            self.queues[config.name] = queue
        for queue in before.values():
            queue.retired = True
            queue.incoming.clear()
        lane = Queue(LANE_NAME, query_concurrency=policy.short_query_slots)
        self.lane.configure(lane, self.lane.service_class, False)
        scheduler.set_automatic([queue for queue in self.queues.values() if queue.auto])
        scheduler.short_lane.configure(policy)
        self.scaling.configure(settings.replica, policy.max_concurrency_scaling_clusters)
        scheduler.memory.share_out(settings.memory or 0, list(self.queues.values()))
        scheduler.capacity.cores = settings.cores or scheduler.capacity.cores
        self.enforcer.sample_lifetime = max(2.0, 4 * settings.sample_interval)
        if self.limits_changed is not None:
            self.limits_changed()
        rule_sets = [queue.rules for queue in self.queues.values()]
        self._metrics_in_use = {name for rules in rule_sets for name in rules.metrics}
        self.has_plan_rules = any(rules.needs_plan for rules in rule_sets)
        self._predicting = bool(
            policy.short_query_queue
            or scheduler.auto_queues
            or settings.memory
            or self.has_plan_rules
        )

    def _before_start(self, query: Query, now: float) -> Verdict | None:
        """Returns the verdict if a rule refuses it. A hop may make it wait again."""
        assert query.rules is not None
        target = query.moving_to
        if target is not None:  # a cursor's hop, still pending from an earlier fetch
            query.moving_to = None
            if not target.retired:
                query.moving_to = target
                target.incoming[query] = None
                self.scheduler.dispatch(target, now)
        if query.ran or not query.rules.may_stop_at_start:
            return None
        query.unsent = True
        self.enforcer.before_start(query, now)
        query.unsent = False
        if query.stopping and query.verdict is None:
            self._requeue(query, now)
            if query.state == RUNNING:
                self.scheduler.started.remove(query)
                return self._before_start(query, now)
        return query.verdict if query.stopping else None

    def _observe_wait(self, query: Query, queue: QueueState, now: float) -> None:
        if query.attempt:  # a cursor's later fetch
            return
        self.journal.observed(queue.name, "statements found their queue full")
        most = queue.config.max_waiting
        if most is not None and queue.in_use - queue.slots > most:
            refusal = Verdict(REFUSED, _LIMIT_EXCEEDED, f"its max_waiting is {most}")
            self.enforcer.unless_observed(query, "max_waiting", refusal, now)

    def place_again(self, query: Query, now: float) -> None:
        """For a query whose owner is already waiting for it to start."""
        refusal = self.routing.route(query) if query.home is None or query.home.retired else None
        if refusal is not None:
            self.enforcer.stop(query, refusal)
            return
        assert query.home is not None
        self.live[query] = None
        self.scheduler.arrive_again(query, query.home, now)

    def _set_down(self, query: Query, state: int, now: float) -> None:
        if query.state == RUNNING:
            query.ran += now - query.since
            query.since = now
        self.scheduler.leave(query, now, query.client.mid_work)
        query.state = state
        self.live.pop(query, None)

    def _mind_running(self, query: Query, now: float) -> None:
        stalled = now - query.client.owner.stalled_since() >= STALL_SECONDS
        if stalled:
            self.scheduler.lend(query, now)
        elif query.lent:
            self.scheduler.reclaim(query)
        if query.home is not None and not query.home.observe:
            priority = adjusted_priority(query, query.home, now)
            if priority != query.priority:
                self.enforcer.set_priority(query, priority, now)

    def _dispatch_automatic(self, now: float) -> None:
        automatic = self.scheduler.auto_queues
        if automatic:
            self.scheduler.dispatch(automatic[0], now)
        for queue in automatic:
            if queue.limit == NO_LIMIT:
                queue.slots = self.scheduler.capacity.slots(queue.in_use, now)

    def deliver(self) -> None:
        """Tell owners that their queries have started. Not nested, as an owner may call back."""
        started = self.scheduler.started
        if self.delivering or not started:
            return
        self.delivering = True
        try:
            while started:
                query = started.popleft()
                refusal = self._before_start(query, query.since) if query.state == RUNNING else None
                if refusal is not None:
                    query.client.owner.stop(query, refusal)
                elif query.state == RUNNING:
                    query.client.owner.start(query)
        finally:
            self.delivering = False


def _class_of(queue: Queue, position: int) -> int:
    """Redshift's numbers. Manual queues past its eight continue in the automatic range."""
    manual = _FIRST_MANUAL_CLASS + position
    return _FIRST_AUTO_CLASS + position if queue.auto or manual > _LAST_MANUAL_CLASS else manual
