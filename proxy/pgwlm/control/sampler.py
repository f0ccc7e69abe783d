"""Samples every running statement at once, and hands the results to the manager."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final

from pgwlm.control.channel import Channel
from pgwlm.control.facts import Access
from pgwlm.control.lock_holders import read_holders
from pgwlm.control.meter import (
    RUNNABLE,
    Counters,
    Doing,
    ProcessMeter,
    SpillMeter,
    TempFile,
    WaitMeter,
    count_blocked,
)
from pgwlm.wlm.auto.predictor import TINY_SECONDS
from pgwlm.wlm.delays import lock_heads
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import DONE, RUNNING

TOO_YOUNG: Final = 0.05
FAST_INTERVAL: Final = 0.05
_MOST_ROUNDS_PER_INTERVAL: Final = 5
_UNSEEN_SHARE: Final = 0.05  # of a statement's life, that may pass after its last sample
_SECONDS_PER_STATEMENT: Final = 0.005  # between two rounds, which bounds their cost
_MOST_INTERVALS_PER_ROUND: Final = 2
_FAST_SECONDS_PER_STATEMENT: Final = 0.001

# Never the query column: it holds text in every database's encoding. Buffered writes and
# temporary files go through the page cache, so a process that waits for them is on a CPU.
# Commits that wait for the WAL share one flush, so more of them are no more load.
_ACTIVITY: Final = f"""
    SELECT pid, coalesce(leader_pid, pid),
           CASE WHEN backend_type IS NULL THEN {Doing.HIDDEN}
                WHEN wait_event IS NULL THEN {Doing.COMPUTING}
                WHEN wait_event_type = 'Lock' OR wait_event = 'SafeSnapshot' THEN {Doing.BLOCKED}
                WHEN wait_event_type IN ('Extension', 'BufferPin') THEN {Doing.CALLING}
                WHEN wait_event_type NOT IN ('IO', 'LWLock') THEN {Doing.RESTING}
                WHEN upper(wait_event) IN ('WALWRITE', 'WALSYNC') THEN {Doing.RESTING}
                WHEN wait_event ILIKE 'BufFile%'
                  OR wait_event IN ('DataFileWrite', 'DataFileExtend') THEN {Doing.COMPUTING}
                WHEN wait_event IN ('DataFileRead', 'AioIoCompletion', 'AioIoUringExecution')
                  THEN {Doing.READING}
                ELSE {Doing.CONTENDING} END,
           CASE WHEN starts_with(state, 'idle in')
                THEN date_part('epoch', statement_timestamp() - state_change) END
    FROM pg_stat_get_activity(NULL)
    WHERE state IS DISTINCT FROM 'idle' AND wait_event_type IS DISTINCT FROM 'Activity'
      AND pid <> pg_backend_pid()"""

_BLOCKERS: Final = """
    SELECT pid, pg_blocking_pids(pid) || pg_safe_snapshot_blocking_pids(pid)
    FROM unnest($1::int[]) pid"""

_DOINGS: Final = tuple(Doing)
_IDLE_METRICS: Final = frozenset({"idle_in_transaction_time", "blocking_count"})


def round_period(interval: float, youngest: float, statements: int) -> float:
    """Shorter while a statement is young, so that little of it falls outside the samples."""
    soonest = interval / _MOST_ROUNDS_PER_INTERVAL
    wanted = min(interval, max(soonest, youngest * _UNSEEN_SHARE))
    affordable = min(interval * _MOST_INTERVALS_PER_ROUND, statements * _SECONDS_PER_STATEMENT)
    return max(wanted, affordable)


@dataclass(slots=True)
class _Meters:
    """One run of a statement. A cursor's fetches are one run; a restart begins another."""

    restarts: int
    waits: WaitMeter
    spill: SpillMeter = field(default_factory=SpillMeter)
    processes: ProcessMeter | None = None


@dataclass(slots=True)
class _Backend:
    """The last readings of a client's backend, whichever statement they were for."""

    pid: int
    counters: Counters | None = None
    files: Mapping[str, TempFile] = field(default_factory=dict)
    meters: dict[Query, _Meters] = field(default_factory=dict)


@dataclass(slots=True)
class _Round:
    groups: dict[int, dict[int, Doing]] = field(default_factory=dict)  # by leader, then by pid
    idle_for: dict[int, float] = field(default_factory=dict)
    cpu_share: float = 1.0
    blocked_behind: dict[int, int] | None = None
    counters: dict[int, Counters] = field(default_factory=dict)
    files: dict[int, dict[str, TempFile]] | None = None

    def group(self, pid: int) -> dict[int, Doing]:
        """A backend and its workers. An idle one is not listed by the server."""
        group = self.groups.get(pid)
        return group if group and pid in group else {pid: Doing.RESTING, **(group or {})}


class Sampler:
    def __init__(
        self, manager: WorkloadManager, is_here: Callable[[Client], bool], replica: str = ""
    ) -> None:
        """`is_here` tells whether a client's backend is on the server that is being sampled.

        With the URL of a `replica`, the statements that run there are sampled instead.
        """
        self._replica = replica
        self.access = Access()
        self.cores = 1
        self.computing = 0  # backends, as of the last round
        self.rounds = 0
        self.seconds = 0.0
        self.processes: dict[Query, tuple[int, ...]] = {}  # as of the last round
        self.lock_holders: frozenset[int] = frozenset()  # those that others wait for
        self._manager = manager
        self._is_here = is_here
        self._backends: dict[Client, _Backend] = {}
        self._saw_waits = False
        self._last_full = -NEVER
        self._last_any = -NEVER

    async def sample_if_due(self, channel: Channel, interval: float) -> None:
        manager, now = self._manager, time.monotonic()
        since_full = now - self._last_full
        suspicious = not self._replica and manager.locks.is_suspicious()
        hurried = suspicious or (manager.wants_fast_samples() and not self._replica)
        if not self._replica:
            manager.locks.watch_until(now + manager.enforcer.sample_lifetime)
        if since_full < interval / _MOST_ROUNDS_PER_INTERVAL and not hurried:
            return
        ages = {
            query: age
            for query in manager.live
            if query.state == RUNNING
            and (age := query.execution_time(now)) >= TINY_SECONDS
            and query.run.replica == self._replica
            and self._is_here(query.client)
        }
        grown = [query for query, age in ages.items() if age >= TOO_YOUNG]
        youngest = min([ages[query] for query in grown], default=NEVER)
        fast_period = max(FAST_INTERVAL, len(ages) * _FAST_SECONDS_PER_STATEMENT)
        if since_full >= round_period(interval, youngest, len(grown)):
            self._last_full = now
            idle = self._idle_in_transaction()
            if grown or idle:
                await self._sample(channel, grown, idle, full=True, locks=True)
            else:
                self.computing = 0
                self._note_blockers({}, set(), now)
        elif hurried and ages and now - self._last_any >= fast_period:
            await self._sample(channel, list(ages), {}, full=False, locks=suspicious)
        if self.access.activity and not self._replica:
            manager.sampled(time.monotonic())

    def forget_locks(self) -> None:
        """Without samples, nobody would see a lock go."""
        self._note_blockers({}, set(), time.monotonic())

    def forget_ended(self) -> None:
        clients = self._manager.clients
        self._backends = {c: b for c, b in self._backends.items() if clients.get(c.pid) is c}
        self.processes = {q: pids for q, pids in self.processes.items() if q.state == RUNNING}
        for backend in self._backends.values():
            if backend.meters:
                backend.meters = {q: m for q, m in backend.meters.items() if q.state != DONE}

    def _idle_in_transaction(self) -> dict[Client, Query]:
        """Each such client that a rule watches, with its last statement."""
        manager = self._manager
        if self._replica or _IDLE_METRICS.isdisjoint(manager.metrics_in_use()):
            return {}
        return {
            client: query
            for client in manager.clients.values()
            if client.in_transaction
            and (query := client.query) is not None
            and query not in manager.live
            and self._is_here(client)
        }

    async def _sample(
        self,
        channel: Channel,
        queries: list[Query],
        idle: dict[Client, Query],
        full: bool,
        locks: bool,
    ) -> None:
        began = self._last_any = time.monotonic()
        asked = [(query, query.attempt, _restarts(query)) for query in queries]
        found = await self._read_activity(channel)
        if locks:
            await self._read_blockers(channel, found, full)
        if full:
            await self._read_usage(channel, found, [query.backend_pid() for query in queries])
        now = time.monotonic()
        for query, attempt, restarts in asked:
            if query.state != DONE and _restarts(query) == restarts:
                self._apply(query, attempt, found, full, now)
        for client, query in idle.items():
            if client.pid in found.idle_for:
                measured = {"idle_in_transaction_time": max(0.0, found.idle_for[client.pid])}
                measured |= _blocking_count(found, client.pid)
                self._manager.apply_idle_sample(client, query, measured, now)
        self.rounds += 1
        self.seconds += time.monotonic() - began

    async def _read_activity(self, channel: Channel) -> _Round:
        found = _Round()
        computing = 0
        for pid, leader, code, idle_for in await channel.fetch(_ACTIVITY):
            found.groups.setdefault(leader, {})[pid] = _DOINGS[code]
            computing += code == Doing.COMPUTING
            if idle_for is not None:
                found.idle_for[pid] = idle_for
        self.computing = computing
        found.cpu_share = min(1.0, self.cores / max(1, computing))
        return found

    async def _read_blockers(self, channel: Channel, found: _Round, full: bool) -> None:
        clients = self._manager.clients
        suspects = [
            leader
            for leader, group in found.groups.items()
            if Doing.BLOCKED in group.values()
            or (group.get(leader) is Doing.HIDDEN and leader in clients)
        ]
        rows = await channel.fetch(_BLOCKERS, suspects) if suspects else []
        blockers = {pid: tuple(pids) for pid, pids in rows if pids}
        if blockers and full and not self._replica:
            heads, own = lock_heads(blockers), [pid for pid in blockers if pid in clients]
            holders = await read_holders(channel, own, blockers, heads)
            self._manager.delays.see_locks(heads, holders)
        calling = {pid for pid, group in found.groups.items() if group.get(pid) is Doing.CALLING}
        self._note_blockers(blockers, calling & clients.keys(), time.monotonic())
        if not blockers or "blocking_count" in self._manager.metrics_in_use():
            found.blocked_behind = count_blocked(blockers)

    def _note_blockers(
        self, blockers: dict[int, tuple[int, ...]], calling: set[int], now: float
    ) -> None:
        if (blockers or calling or self._saw_waits) and not self._replica:
            self._saw_waits = bool(blockers or calling)
            self.lock_holders = frozenset().union(*blockers.values())
            self._manager.apply_blockers(blockers, now, calling)

    async def _read_usage(self, channel: Channel, found: _Round, leaders: list[int]) -> None:
        access = self.access
        if leaders and access.temp_files is not None:
            found.files = await access.temp_files.read_temp_files(channel)
        if leaders and access.processes is not None:
            groups = [found.group(leader) for leader in leaders]
            pids = [pid for group in groups for pid in group]
            parallel = [pid for group in groups if len(group) > 1 for pid in group]
            found.counters = await access.processes.read_processes(channel, pids, parallel)

    def _apply(self, query: Query, attempt: int, found: _Round, full: bool, now: float) -> None:
        manager, pid = self._manager, query.backend_pid()
        group = found.group(pid)
        self.processes[query] = tuple(group)
        if group[pid] is Doing.HIDDEN or not self.access.activity:
            return
        backend = self._backends.get(query.client)
        if backend is None or backend.pid != pid:
            backend = self._backends[query.client] = _Backend(pid)
        meters = backend.meters.get(query)
        if meters is None or meters.restarts != _restarts(query):
            meters = backend.meters[query] = _Meters(_restarts(query), WaitMeter(pid))
        elapsed = query.execution_time(now)
        meters.waits.look(elapsed, group, found.cpu_share, manager.enforcer.sample_lifetime)
        measured: dict[str, float] = {}
        if full:
            values = meters.waits.metrics(self.access.processes is None, not self.access.reads)
            values |= self._count(query, attempt, backend, meters, found, now)
            measured = {name: value for name, value in values.items() if value is not None}
            measured |= _blocking_count(found, pid)
        runnable = float(sum([doing in RUNNABLE for doing in group.values()]))
        # A cursor may have gone on to its next fetch, for which its totals are just as true.
        manager.apply_sample(query, query.attempt, measured, runnable, now)

    def _count(
        self,
        query: Query,
        attempt: int,
        backend: _Backend,
        meters: _Meters,
        found: _Round,
        now: float,
    ) -> dict[str, float | None]:
        pid, elapsed = query.backend_pid(), query.execution_time(now)
        group = found.group(pid)
        values: dict[str, float | None] = {}
        own = found.counters.get(pid)
        if own is not None:
            if meters.processes is None:
                busy = found.cpu_share if group[pid] in RUNNABLE else 0.0
                meters.processes = ProcessMeter(pid, elapsed, attempt, own, backend.counters, busy)
            counted = {each: found.counters[each] for each in group if each in found.counters}
            meters.processes.count(elapsed, attempt, counted)
            backend.counters = own
            values |= meters.processes.metrics(self.access.reads)
        if found.files is not None:
            files = {n: f for each in group for n, f in found.files.get(each, {}).items()}
            meters.spill.weigh(attempt, now - query.since, files, backend.files)
            backend.files = files
            probe = self.access.temp_files
            unseen = meters.waits.had_workers and probe is not None and not probe.sees_shared_files
            values |= meters.spill.metrics(unseen)
        return values


def _restarts(query: Query) -> int:
    return sum([stay.restarted for stay in query.stays]) if query.stays else 0


def _blocking_count(found: _Round, pid: int) -> dict[str, float]:
    behind = found.blocked_behind
    return {} if behind is None else {"blocking_count": float(behind.get(pid, 0))}
