"""Workload management as the rest of the proxy sees it.

A query's life: `submit`, perhaps a wait that ends with `Owner.start`, then `finish`. In between
it may be parked and submitted again (a cursor), or requeued (a restart). Whatever can make room
ends with `deliver`.
"""

import logging
from collections.abc import Callable
from typing import Final

from pgwlm.policy import schedule
from pgwlm.policy.model import Policy
from pgwlm.policy.settings import Settings
from pgwlm.wire.messages import TOO_MANY_CONNECTIONS
from pgwlm.wlm import lifecycle
from pgwlm.wlm.admission import eviction, sharing
from pgwlm.wlm.admission.locks import Locks
from pgwlm.wlm.admission.scaling import Scaling
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.admission.trials import Trials
from pgwlm.wlm.delays import Delays
from pgwlm.wlm.journal import Journal
from pgwlm.wlm.query import ABORTED, COMPLETED, DISCONNECTED, REFUSED, Client, Query, Verdict
from pgwlm.wlm.queues.changes import BLOCK, PAUSE, SLOTS, Changes
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState, queues_of
from pgwlm.wlm.queues.router import UNROUTED, Router
from pgwlm.wlm.routing import Routing
from pgwlm.wlm.rules import budgets
from pgwlm.wlm.rules.enforcer import Enforcer
from pgwlm.wlm.rules.metrics import set_marks
from pgwlm.wlm.ticket import BETWEEN_FETCHES, DONE, ENDED, PARKED, UNPLACED, WAITING, Running

log: Final = logging.getLogger(__name__)

STALL_SECONDS: Final = 2.0  # a query that waits this long on its client lends out its slot
HOUSEKEEPING_SECONDS: Final = 0.1
_SHORT_SECONDS: Final = 0.25
_LIMIT_EXCEEDED: Final = "53400"


class WorkloadManager:
    def __init__(self, policy: Policy, settings: Settings, now: float, epoch: float = 0.0) -> None:
        self.epoch = epoch  # the Unix time at which `now` was 0
        self.file_policy = policy  # `policy` is the one in force
        self._unscheduled = policy  # with the stored service classes
        self.changes = Changes()
        self.queues: dict[str, QueueState] = {}
        self.clients: dict[int, Client] = {}
        self.live: dict[Query, None] = {}  # those that wait or run
        self.parked: dict[Query, None] = {}  # open cursors, between two fetches
        self.journal = Journal()
        self.delays = Delays(self.journal, self.clients, self.live)
        self.scheduler = Scheduler()
        self.lane = self.scheduler.lane.queue
        self.routing = Routing(Router(policy), self.scheduler, self.journal)
        self.enforcer = Enforcer(self.scheduler, self.journal)
        self._trials = Trials()
        self.locks = Locks(self.scheduler, self.clients, self.live)
        self.scaling = Scaling()
        self.reads_are_measured = True  # else the plan stands in for query_blocks_read
        self.former_servers: set[str] = set()  # work that is still on one holds no slot
        self.limits_changed: Callable[[], None] | None = None
        self.policy_changed: Callable[[], None] | None = None
        self._delivering = False
        self._housekeeping_due = self._clock_due = now
        self._minute = int((epoch + now) // 60)
        self._configure(self._in_force(settings, now), settings, now)

    # A client's side.

    def connect(self, client: Client) -> Verdict | None:
        queue = self.routing.queue_of_connection(client)
        most = queue.config.max_connections
        if most is not None and queue.connections + queue.connections_elsewhere >= most:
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
        client.query = client.last_query = None
        self.release_kept_slot(client, now)

    def change_server(self, former: str, new: str) -> None:
        self.former_servers = (self.former_servers | {former}) - {new}
        for client in self.clients.values():
            if client.owner.server_id() == former and client.counted_in is not None:
                client.counted_in.connections -= 1
                client.counted_in = None

    def change_backend(self, client: Client, pid: int | None) -> None:
        """None if it is to be without one."""
        before, client.pid = client.pid, client.no_pid if pid is None else pid
        if self.clients.get(before) is client:
            del self.clients[before]
            self.clients[client.pid] = client

    def is_short(self, query: Query) -> bool:
        """Whether it is likely to give its backend up soon. A write may block on a lock."""
        statement = query.statement
        if statement.light or statement.writes:
            return statement.light
        profile = self.scheduler.predictor.profile(query)
        return (profile.typical if profile.runs else profile.high) < _SHORT_SECONDS

    def route(self, query: Query, now: float) -> Verdict | None:
        """Give the query its queue, unless it has one. Submitting it does this too."""
        if query.route is UNROUTED or query.home.retired:
            self.routing.route(query, now)
        else:
            self.routing.follow_reload(query)
        if self.enforcer.blocks:
            self.enforcer.apply_block(query, now)
        return query.verdict

    def submit(self, query: Query, now: float) -> Verdict | None:
        """Start the query or make it wait. If it is refused, the caller finishes it."""
        query.client.query = query
        if query.state == PARKED:
            del self.parked[query]
            lifecycle.resume(query, now)
        refusal = self.route(query, now)
        if query.rules.refusals and query.attempt == 0:
            refusal = self.enforcer.refuse_if_due(query, now)
        if refusal is not None:
            return refusal
        self.live[query] = None
        self.scheduler.arrive(query, now)
        if query.would_wait or query.state == WAITING:
            self._apply_max_waiting(query, now)
        if query.state == WAITING and query.verdict is None:
            self.locks.arrived(query, now)
        self._begin(query, now)
        refusal = query.verdict
        self.deliver()
        return refusal

    def hurry(self, query: Query, now: float) -> None:
        """Put a waiter whose client has left at the very front of its line."""
        if query.state == WAITING:
            query.client.hurried = True
            self.scheduler.reorder(query, now)
            self.deliver()

    def has_rules_for(self, client: Client) -> bool:
        """Whether `supervise` would have anything to watch for."""
        return client.query is not None and len(client.query.rules.watches) > 0

    def supervise(self, query: Query, now: float) -> None:
        """Start a COMMIT without a slot, under the rules of its client's last statement."""
        last = query.client.query
        if last is not None:
            query.assign(last.route.heading_for(None), last.priority)
        self.route(query, now)
        query.set_verdict(None)
        query.client.query = query
        query.run.supervised = True
        lifecycle.start(query, now).announced = True
        query.review_at(now + query.rules.first_check)
        self.live[query] = None

    def preparing(self, query: Query) -> None:
        """The query has its slot, but its owner has things to ask the server first."""
        lifecycle.hold_clock(query)

    def prepared(self, query: Query, now: float) -> None:
        """The query goes to the server now. If that was delayed, its clock starts here."""
        lifecycle.release_clock(query, now)

    def costed(self, query: Query, cost: float, now: float) -> None:
        """The answer to `Owner.explain`."""
        self.scheduler.costed(query, cost, now)
        self.ask_for_plans(now)

    def ask_for_plans(self, now: float) -> None:
        scheduler = self.scheduler
        while (query := scheduler.room.plans.next(scheduler.capacity.cores, now)) is not None:
            if not query.client.owner.explain(query):
                scheduler.costed(query, 0.0, now)
        self.deliver()

    def estimated(self, query: Query, now: float) -> None:
        """The query has its plan's estimates, and has yet to be sent."""
        if query in self.live and not query.stopping:
            self.enforcer.refuse_if_due(query, now)
            self._carry_out_verdict(query, now)

    def review(self, query: Query, now: float) -> None:
        self.enforcer.review(query, now)
        self.deliver()

    def stop(self, query: Query, verdict: Verdict, now: float) -> None:
        """Cancel or refuse a query on behalf of anyone but its owner."""
        try:
            self.enforcer.stop(query, verdict)
        except Exception:
            self._drop_owner(query, now)
        self.deliver()

    def finish(self, query: Query, outcome: int, now: float) -> None:
        """The query has ended and its backend has stopped. Safe to call again."""
        if query.state == DONE:
            return
        if query.state == PARKED:
            del self.parked[query]
        self.live.pop(query, None)
        self.scheduler.leave(query, ENDED, now)
        query.outcome = outcome
        if query.home.ledgers and outcome != REFUSED:
            self._charge(query, now)
        self.enforcer.settle(query, outcome == ABORTED)
        if not query.run.supervised or query.fired or query.stays:
            self._count(query, now)
        self.deliver()

    def park(self, query: Query, now: float) -> None:
        """The query's backend is idle, but its cursor is open."""
        self.live.pop(query, None)
        self.parked[query] = None
        self.scheduler.leave(query, BETWEEN_FETCHES, now)
        self.enforcer.postpone(query)
        if query.home.ledgers:
            self._charge(query, now)
        self.deliver()

    def requeue(self, query: Query, now: float) -> None:
        """The query was cancelled by `Owner.restart`, or its replica was lost. It runs again."""
        self._requeue(query, now)
        self.deliver()

    def release_kept_slot(self, client: Client, now: float) -> None:
        if client.kept is not None:
            self.scheduler.drop_kept_slot(client, now)
            self.deliver()

    # The cache and replicas.

    def waited_for_cache(self, query: Query, now: float) -> None:
        """For a query that is not yet submitted. The wait counts towards its max_queue_time."""
        lifecycle.count_as_waiting(query, now)

    def served_from_cache(self, query: Query, source_id: int, now: float) -> None:
        """For a query that was routed, and never submitted."""
        query.client.query = query
        lifecycle.serve_from_cache(query, source_id, now)
        self.finish(query, COMPLETED, now)

    def run_on_replica(self, query: Query, url: str, pid: int, now: float) -> None:
        """A waiting query starts, with no slot of its queue's."""
        self.scheduler.admit_to_replica(query, now).announced = True
        lifecycle.serve_from_replica(query, url, pid)
        self.scaling.served += 1
        set_marks(query, now)
        query.review_at(now)
        self.deliver()

    # Time and samples.

    def keep_time(self, now: float) -> None:
        """Follow the calendar: schedules, the windows of budgets, and changes that expire."""
        if now >= self._clock_due:
            self._clock_due = now + HOUSEKEEPING_SECONDS
            before, self._minute = self._minute, int((self.epoch + now) // 60)
            self._advance_ledgers(now)
            scheduled = before != self._minute and self._in_force(self.settings, now) != self.policy
            if self.changes.expire(self.epoch + now) or scheduled:
                self.follow_changes(now)

    def tick(self, now: float) -> None:
        scheduler = self.scheduler
        self.keep_time(now)
        for query in [query for query in self.live if query.due <= now]:
            self._review_for_owner(query, now)
        for client in [client for client, until in scheduler.keeping.items() if until <= now]:
            scheduler.drop_kept_slot(client, now)
        if now >= self._housekeeping_due:
            passed = now - self._housekeeping_due + HOUSEKEEPING_SECONDS
            self._housekeeping_due = now + HOUSEKEEPING_SECONDS
            if self.journal.recording:
                self.delays.look(now)
            for query, running in self._running():
                stalled = now - query.client.owner.stalled_since() >= STALL_SECONDS
                left_behind = query.client.owner.server_id() in self.former_servers
                scheduler.set_stalled(query, running, stalled or left_behind, now)
                self.enforcer.adjust_priority(query, now)
                if query.home.ledgers and not running.preparing:
                    self._charge(query, now)
                    if query.rules.watches_budgets:
                        query.review_by(now)
            scheduler.set_blind(now > scheduler.capacity.fresh_until)
            eviction.end_overruns(scheduler, now)
            eviction.make_room(scheduler, now)
            scheduler.dispatch(self.lane, now)
            self._dispatch_automatic(now)
            if scheduler.auto_queues:
                sharing.share_out(scheduler, self._trials, self.live, passed, now)
            self.locks.admit_unwatched(now)
        self.ask_for_plans(now)

    def apply_sample(
        self, query: Query, attempt: int, measured: dict[str, float], runnable: float, now: float
    ) -> None:
        running = query.running
        if running is not None and query.attempt == attempt:
            self.scheduler.seen_using(query, running, runnable, now)
            if measured:
                query.run.set_sample(measured, now)
                query.run.raise_peaks(measured)
                self._review_for_owner(query, now)
                self.deliver()

    def apply_idle_sample(
        self, client: Client, last_query: Query, measured: dict[str, float], now: float
    ) -> None:
        if client.query is last_query and client.in_transaction and last_query not in self.live:
            last_query.run.set_sample(measured, now)
            self.enforcer.apply_rules(last_query, now)

    def apply_blockers(
        self, blockers: dict[int, tuple[int, ...]], now: float, calling: set[int] | None = None
    ) -> None:
        """`calling` has the backends that wait for someone who can't be named, as in dblink."""
        self.locks.see(blockers, calling or set(), now)
        self.deliver()

    def sampled(self, now: float) -> None:
        self.scheduler.capacity.fresh_until = now + self.enforcer.sample_lifetime
        self.scheduler.predictor.crowding = self.scheduler.capacity.crowding()
        self.scheduler.set_blind(False)
        eviction.end_overruns(self.scheduler, now)
        self._dispatch_automatic(now)
        self.deliver()

    def wants_fast_samples(self) -> bool:
        return self.scheduler.room.auto_line.size > 0

    def metrics_in_use(self) -> set[str]:
        return self._metrics_in_use

    def waiters(self, queue: QueueState) -> list[Query]:
        """In the order in which they would start."""
        return self.scheduler.room.waiters(queue)

    def set_server(self, cores: int, memory_pressure: bool) -> None:
        self.scheduler.capacity.cores = max(1, self.settings.cores or cores)
        self.scheduler.capacity.memory_pressure = memory_pressure and self.settings.memory_guard

    def set_roles(self, roles: dict[str, frozenset[str]]) -> None:
        self.routing.roles = roles
        for client in self.clients.values():
            client.set_roles(frozenset() if client.user in roles else client.login_roles)

    def knows_roles_of(self, user: str, now: float) -> bool:
        return user in self.routing.roles and now <= self.scheduler.capacity.fresh_until

    # Configuration.

    def reload(self, policy: Policy, settings: Settings, now: float) -> None:
        self.file_policy = policy
        self._put_in_force(settings, now)

    def follow_changes(self, now: float) -> None:
        self._put_in_force(self.settings, now)

    def minute_of_week(self, now: float) -> int:
        return schedule.minute_of_week(self.epoch + now, self.settings.timezone)

    def _in_force(self, settings: Settings, now: float) -> Policy:
        minute = schedule.minute_of_week(self.epoch + now, settings.timezone)
        return schedule.policy_at(self._unscheduled, minute)

    def _put_in_force(self, settings: Settings, now: float) -> None:
        """The file, the stored classes, schedules, and last what operators have changed."""
        changes, known = self.changes, self.changes.problems
        self._unscheduled = changes.lay_over(self.file_policy)
        for key in [key for key, problem in changes.problems.items() if known.get(key) != problem]:
            log.warning("%s%s", changes.current[key].summary(), changes.caveat(key))
        policy, enforcer = self._in_force(settings, now), self.enforcer
        blocks = self.changes.of_kind(BLOCK)
        enforcer.blocks = {int(key): each.value["message"] for key, each in blocks.items()}
        # Waiters first, or the end of a running statement would start one.
        for query in sorted(self.live, key=lambda each: each.state) if blocks else []:
            if query in self.live and not query.stopping:
                enforcer.apply_block(query, now)
                self._carry_out_verdict(query, now)
        if policy != self.policy or settings != self.settings:
            self._change_policy(policy, settings, now)
        self._override_queues()
        self.follow_limits(now)

    def _override_queues(self) -> None:
        paused, resized = self.changes.of_kind(PAUSE), self.changes.of_kind(SLOTS)
        for name, queue in self.queues.items():
            slots = resized[name].value["slots"] if name in resized else 0
            queue.override(name in paused and not queue.observe, slots)

    def _advance_ledgers(self, now: float) -> None:
        for queue in self.queues.values():
            for ledger in queue.ledgers:
                ledger.advance(self.epoch + now)

    def follow_limits(self, now: float) -> None:
        """After a queue's limit has changed, or its pause."""
        if self.limits_changed is not None:
            self.limits_changed()
        for queue in [*self.queues.values(), self.lane]:
            self.scheduler.dispatch(queue, now)
        self.deliver()

    def _change_policy(self, policy: Policy, settings: Settings, now: float) -> None:
        waiters = [query for query in self.live if query.state == WAITING]
        for query in waiters:
            self.scheduler.withdraw(query, now)
        self._configure(policy, settings, now)
        if self.policy_changed is not None:
            self.policy_changed()
        for client in self.clients.values():
            client.set_routes(None)
            if client.query is not None:  # its rules watch the rest of the transaction
                self.routing.follow_reload(client.query)
        for query, running in self._running():
            self.routing.follow_reload(query)
            if query.home.retired:
                self.scheduler.move(query, running, self.routing.queue_for(query), now)
            self.scheduler.grants.renew(query, running)
            query.review_at(now)
        for query in waiters:
            if not query.stays and query.run.seconds == 0.0:
                self.routing.route(query, now)
            self.arrive_again(query, now)

    def _configure(self, policy: Policy, settings: Settings, now: float) -> None:
        self.policy, self.settings = policy, settings
        self.queues = queues_of(policy, settings.observe, self.queues)
        self._override_queues()
        self._advance_ledgers(now)
        self.routing.set_router(Router(policy, self.queues))
        self.enforcer.configure(self.queues, settings)
        self.scheduler.configure(policy, list(self.queues.values()), settings.memory or 0)
        self.scheduler.capacity.cores = settings.cores or self.scheduler.capacity.cores
        self.locks.patience = settings.relieve_after
        self.scaling.configure(settings.replica, policy.max_concurrency_scaling_clusters)
        if self.limits_changed is not None:
            self.limits_changed()
        rule_sets = [queue.rules for queue in self.queues.values()]
        self._metrics_in_use = {name for rules in rule_sets for name in rules.metrics}
        self.has_plan_rules = any(rules.needs_plan for rules in rule_sets)
        automatic = policy.short_query_queue or len(self.scheduler.auto_queues) > 0
        self._predicting = automatic or self.has_plan_rules or bool(settings.memory)

    # Telling owners.

    def arrive_again(self, query: Query, now: float) -> None:
        """For a query whose owner is already waiting for it to start."""
        refusal = self.route(query, now)
        if refusal is None:
            self.scheduler.arrive(query, now)
            self.scheduler.started.append(query)
        else:
            self.stop(query, refusal, now)

    def deliver(self) -> None:
        """Tell owners that their queries have started. Not nested, as an owner may call back."""
        started = self.scheduler.started
        if self._delivering or not started:
            return
        self._delivering = True
        for query in started:  # grows as owners call back
            now = query.since
            try:
                if not self._begin(query, now):
                    continue
                if query.verdict is None:
                    query.client.owner.start(query)
                else:
                    query.client.owner.stop(query, query.verdict)
            except Exception:
                self._drop_owner(query, now)
        started.clear()
        self._delivering = False

    def _begin(self, query: Query, now: float) -> bool:
        """Whether the query has just started. Rules that hold from the start act here, unsent."""
        running = query.running
        if running is None or running.announced:
            return False
        self.enforcer.begin(query, now)
        if running.restarting and query.verdict is None:
            self._requeue(query, now)
            return self._begin(query, now)
        running.announced = True
        return True

    def _carry_out_verdict(self, query: Query, now: float) -> None:
        if query.verdict is not None:
            self.stop(query, query.verdict, now)

    def _charge(self, query: Query, now: float) -> None:
        """A statement that never ran, or that the cache answered, costs its user nothing."""
        if query.execution_time(now) > 0.0 and not query.run.supervised:
            budgets.charge(query, now)

    def _review_for_owner(self, query: Query, now: float) -> None:
        try:
            if query in self.live:
                self.enforcer.review(query, now)
        except Exception:
            self._drop_owner(query, now)

    def _drop_owner(self, query: Query, now: float) -> None:
        """One client's fault costs only its own connection, whoever's event it came up in."""
        log.exception("closing the connection of backend %d after a fault", query.client.pid)
        try:
            query.client.owner.crash()
        except Exception:
            log.exception("could not close that connection")
        self.finish(query, DISCONNECTED, now)
        self.disconnect(query.client, now)

    def _requeue(self, query: Query, now: float) -> None:
        self.enforcer.settle(query, True)
        self.scheduler.leave(query, UNPLACED, now)
        lifecycle.change_queue(query, query.route.hop_to or query.home, True, now)
        lifecycle.rerun(query, now)
        self.live[query] = self.live.pop(query)  # a reload puts waiters back in this order
        self.arrive_again(query, now)

    def _apply_max_waiting(self, query: Query, now: float) -> None:
        queue = query.home
        most = queue.config.max_waiting
        if query.state != WAITING:
            if query.attempt == 0:  # a cursor counts once
                self.journal.observed(queue.name, "statements found their queue full")
                if most is not None and queue.in_use - queue.slots > most:
                    message = f"its max_waiting is {most}"
                    self.journal.would_refuse(query, "max_waiting", message, now)
        elif most is not None:
            quota = self.scheduler.grants.quotas.get(queue)
            spared = query.statement.light and self.scheduler.room.waits_for_lane(query)
            waiting = queue.waiting + queue.waiting_elsewhere
            if quota is not None and not (queue.paused or queue.user_is_at_limit(query.account)):
                waiting -= quota.obtainable()  # these wait only for a slot to be handed over
            if waiting > most and not spared:
                message, detail = f'queue "{queue.name}" is full', f"Its max_waiting is {most}."
                hint = "Try again later."
                query.set_verdict(Verdict(REFUSED, _LIMIT_EXCEEDED, message, detail, hint))

    def _count(self, query: Query, now: float) -> None:
        home, run = query.home, query.run
        if query.statement.is_query:
            query.client.last_query = query
        home.outcomes[query.outcome] += 1
        home.wait_seconds.add(query.waited)
        if run.started_at:
            home.execution_seconds.add(run.seconds)
            if run.served_by:
                home.scaled += int(run.served_by == "replica")
            elif (self._predicting or query.profile is not None) and not run.supervised:
                self.scheduler.learn_from(query, query.outcome == COMPLETED, now)
        self.journal.finished(query, now)

    def _running(self) -> list[tuple[Query, Running]]:
        return [(query, query.ticket) for query in self.live if isinstance(query.ticket, Running)]

    def _dispatch_automatic(self, now: float) -> None:
        self.scheduler.dispatch_automatic(now)
        for queue in self.scheduler.auto_queues:
            if queue.limit == NO_LIMIT:
                queue.show_slots(self.scheduler.capacity.slots(queue.in_use))
