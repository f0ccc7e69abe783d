"""Replays history through the real WorkloadManager, playing the sessions, sampler and server.

A closed-loop statement is sent when the one before it on its connection has been answered. A
paced one is sent when it was recorded, or as soon after that as its connection is free.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from heapq import heappop, heappush
from typing import Final

from pgwlm.policy.model import Policy
from pgwlm.policy.settings import Settings
from pgwlm.sql.statement import IMPURE, PLAIN
from pgwlm.wlm.journal import RuleEvent
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import COMPLETED, REFUSED, Client, Owner, Query, Verdict
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import RUNNING, WAITING
from pgwlm.wlm.tuning.history import NO_RECORD, History, Record, Sender, Server
from pgwlm.wlm.tuning.machine import Job, Machine

Progress = Callable[[int], None]  # so many more statements are done

_PROGRESS_EVERY: Final = 8192
_SHORTEST_BEAT: Final = 0.01
_FAST_SAMPLES: Final = 0.05
_BEAT_PER_STATEMENT: Final = 0.0005  # a beat looks at all live statements, so crowds get fewer
_BEAT_PER_QUIET_SECOND: Final = 0.05  # and so do long stretches in which nothing starts or ends
_COST_PER_SECOND: Final = 100_000.0  # plans aren't recorded, so costs are taken to follow work
_NO_METRICS: Final[dict[str, float]] = {}


class Replay:
    """What became of each statement, by its position in the history."""

    def __init__(self, statements: int) -> None:
        self.queues = [""] * statements  # where it was routed, before any hop
        self.waits = [0.0] * statements
        self.responses = [0.0] * statements
        self.delays = [0.0] * statements  # in sending it, while its connection was still busy
        self.outcomes = [COMPLETED] * statements
        self.rule_hits: list[tuple[int, str, str]] = []  # with the rule and what it did


def as_recorded(history: History) -> Replay:
    replay = Replay(len(history.records))
    replay.waits = [record.waited for record in history.records]
    replay.responses = [record.ended_at - record.arrived_at for record in history.records]
    replay.outcomes = [record.outcome for record in history.records]
    return replay


def simulate(
    history: History, server: Server, policy: Policy, settings: Settings, progress: Progress
) -> Replay:
    """The records must have their demand."""
    enforcing = replace(settings, observe=False, cores=server.cores, wait_notice_after=0.0)
    return _Simulation(history, server, policy, enforcing, progress).run()


class _Connection(Owner):
    """What the manager asks for is only noted here, as the real thing takes a round trip."""

    def __init__(self, number: int, sender: Sender, asked: "deque[_Connection]") -> None:
        self.number = number
        self.client = Client(self, number, sender.user, sender.database, "")
        self.sender: Sender | None = None
        self.connected = False
        self.index = NO_RECORD  # of the statement that it has sent, or is about to
        self.query: Query | None = None
        self.job: Job | None = None
        self.verdict: Verdict | None = None
        self.restarting = self.explaining = False
        self._asked = asked

    def send_as(self, sender: Sender) -> None:
        client, self.sender = self.client, sender
        client.identify(sender.user, sender.application_name, sender.superuser)
        client.database = sender.database
        client.set_roles(sender.roles)
        client.set_settings(sender.settings)

    def start(self, query: Query) -> None:
        self._asked.append(self)

    def stop(self, query: Query, verdict: Verdict) -> None:
        self.verdict = verdict
        self._asked.append(self)

    def restart(self, query: Query) -> bool:
        if self.job is None or query.purity < PLAIN or query.run.rows:
            return False
        self.restarting = True
        self._asked.append(self)
        return True

    def explain(self, query: Query) -> bool:
        self.explaining = True
        self._asked.append(self)
        return True


class _Simulation:
    def __init__(
        self,
        history: History,
        server: Server,
        policy: Policy,
        settings: Settings,
        progress: Progress,
    ) -> None:
        began = history.records[0].arrived_at
        self._history = history
        self._records = history.records
        self._progress = progress
        self._replay = Replay(len(history.records))
        self._machine = Machine(server, began)
        self._manager = WorkloadManager(policy, settings, began, history.epoch)
        self._manager.journal.listeners.append(self._rule_fired)
        self._most_workers = {
            queue.name: _most_workers(dict(queue.settings), server) for queue in policy.queues
        }
        self._connections: dict[int, _Connection] = {}
        self._asked: deque[_Connection] = deque()
        self._sends: list[tuple[float, int]] = []  # of statements that followed another
        self._firsts = _first_of_each_connection(history)
        self._done = 0
        self._beat_at = NEVER
        self._sampled_at = self._measured_at = -NEVER
        self._stirred_at = began

    def run(self) -> Replay:
        machine, records, sends, firsts = self._machine, self._records, self._sends, self._firsts
        while self._done < len(records):
            first_at = records[firsts[0]].arrived_at if firsts else NEVER
            send_at = sends[0][0] if sends else NEVER
            change_at = machine.next_change()
            now = min(min(first_at, send_at), min(change_at, self._beat_at))
            assert now < NEVER
            machine.advance(now)
            if now == change_at:
                job = machine.change()
                if job is not None:
                    self._complete(self._connections[job.connection], job.record, now)
            elif now == send_at:
                self._send(heappop(sends)[1], now)
            elif now == first_at:
                self._send(firsts.popleft(), now)
            else:
                self._beat(now)
            while self._asked:
                self._comply(self._asked.popleft(), now)
        self._progress(self._done % _PROGRESS_EVERY)
        return self._replay

    def _send(self, index: int, now: float) -> None:
        manager, record = self._manager, self._records[index]
        manager.keep_time(now)
        sender = record.sender
        connection = self._connections.get(sender.connection)
        if connection is None:
            connection = _Connection(sender.connection, sender, self._asked)
            self._connections[sender.connection] = connection
        if connection.sender is not sender:
            connection.send_as(sender)
        connection.index = index
        if now > self._sampled_at + manager.settings.sample_interval:
            self._sample(now)
        self._stirred_at = now

        query = Query(connection.client, record.statement, record.text, now)
        query.set_purity(PLAIN if record.statement.read else IMPURE)
        query.set_estimates(record.estimated)
        refusal = manager.route(query, now)
        self._replay.queues[index] = query.queue_name
        if not connection.connected:
            connection.connected = manager.connect(connection.client) is None
        connection.query = query
        if refusal is not None or not connection.connected or manager.submit(query, now):
            self._finish(connection, query, REFUSED, now)
        elif query.state == RUNNING:
            self._start(connection, query, now)
        else:
            if query.due <= now:
                manager.review(query, now)
            manager.ask_for_plans(now)
            self._beat_by(now + _FAST_SAMPLES, now)

    def _comply(self, connection: _Connection, now: float) -> None:
        query, verdict = connection.query, connection.verdict
        if query is None:
            return
        if verdict is not None:
            self._finish(connection, query, verdict.outcome, now)
        elif connection.restarting:
            self._end_job(connection)
            self._manager.requeue(query, now)
        elif query.state == RUNNING and connection.job is None:
            self._start(connection, query, now)
        elif query.state == WAITING and connection.explaining:
            connection.explaining = False
            work = self._records[connection.index].work
            self._manager.costed(query, max(0.01, work * _COST_PER_SECOND), now)

    def _start(self, connection: _Connection, query: Query, now: float) -> None:
        if query.rules.refuses_by_plan:
            self._manager.estimated(query, now)
            if query.verdict is not None:
                return
        record = self._records[connection.index]
        most_workers = self._most_workers.get(query.queue_name, record.workers)
        most_workers = 0 if query.running and query.running.without_workers else most_workers
        connection.job = self._machine.start(connection.number, record, most_workers)
        self._beat_by(min(query.due, now + self._manager.settings.sample_interval), now)

    def _complete(self, connection: _Connection, record: Record, now: float) -> None:
        query = connection.query
        assert query is not None
        query.run.count(record.rows, record.bytes)
        if record.rows > query.run.row_mark or record.bytes > query.run.byte_mark:
            self._manager.review(query, now)
        verdict = connection.verdict
        self._finish(connection, query, COMPLETED if verdict is None else verdict.outcome, now)

    def _end_job(self, connection: _Connection) -> None:
        if connection.job is not None:
            self._machine.end(connection.job)
        connection.job = None
        connection.restarting = False

    def _finish(self, connection: _Connection, query: Query, outcome: int, now: float) -> None:
        self._end_job(connection)
        self._manager.finish(query, outcome, now)
        connection.query = connection.verdict = None
        connection.explaining = False
        self._stirred_at = now
        replay, index = self._replay, connection.index
        replay.waits[index] = query.waited
        replay.responses[index] = now - query.arrived_at
        replay.outcomes[index] = outcome
        self._done += 1
        if self._done % _PROGRESS_EVERY == 0:
            self._progress(_PROGRESS_EVERY)

        following = self._history.following[index]
        if following == NO_RECORD:
            self._manager.disconnect(connection.client, now)
            del self._connections[connection.number]
            return
        due = self._records[following].arrived_at
        if self._history.closed_loop[following]:
            due = now + max(0.0, due - self._records[index].ended_at)
        elif due < now:
            replay.delays[following] = now - due
        heappush(self._sends, (max(due, now), following))

    def _beat(self, now: float) -> None:
        """The proxy's timer and its sampler."""
        manager = self._manager
        manager.tick(now)
        period = _FAST_SAMPLES if manager.wants_fast_samples() else manager.settings.sample_interval
        if now - self._sampled_at >= 0.99 * period:
            self._sample(now)
        self._beat_at = NEVER
        if manager.live:
            due = max(self._sampled_at + period, now + _BEAT_PER_QUIET_SECOND * self._quiet(now))
            for query in manager.live:
                due = min(due, query.due)
            self._beat_by(due, now)

    def _quiet(self, now: float) -> float:
        """Capped, so that samples never go stale."""
        return min(now - self._stirred_at, 1 / _BEAT_PER_QUIET_SECOND)

    def _beat_by(self, due: float, now: float) -> None:
        if due < self._beat_at:
            crowd = min(_BEAT_PER_STATEMENT * len(self._manager.live), 1.0)
            self._beat_at = min(self._beat_at, max(due, now + max(_SHORTEST_BEAT, crowd)))

    def _sample(self, now: float) -> None:
        manager = self._manager
        self._sampled_at = now
        full = now - self._measured_at >= 0.99 * manager.settings.sample_interval
        if full:
            self._measured_at = now
        for query in [query for query in manager.live if query.state == RUNNING]:
            job = self._connections[query.client.pid].job
            if job is not None and now - job.began >= _SHORTEST_BEAT:
                measured = self._machine.sample(job) if full else _NO_METRICS
                runnable = job.width if job.computing else 0.0
                manager.apply_sample(query, query.attempt, measured, runnable, now)
        manager.sampled(now)

    def _rule_fired(self, event: RuleEvent) -> None:
        action = event.action.partition("(")[0]
        index = self._connections[event.query.client.pid].index
        words = f"would {action}" if event.observed else action
        self._replay.rule_hits.append((index, event.rule, words))


def _first_of_each_connection(history: History) -> deque[int]:
    first = [True] * len(history.records)
    for index in history.following:
        if index != NO_RECORD:
            first[index] = False
    return deque([index for index in range(len(first)) if first[index]])


def _most_workers(settings: dict[str, str], server: Server) -> int:
    stated = settings.get("max_parallel_workers_per_gather", "")
    return int(stated) if stated.isdecimal() else server.parallel_workers
