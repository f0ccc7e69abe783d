"""Watches the server over the control connection. No client ever waits for it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from pgwlm.control.channel import Channel
from pgwlm.control.connect import FAILURES, UnsuitableError, connect, is_refusal
from pgwlm.control.cpu_priority import CpuPriority
from pgwlm.control.facts import Facts, Size, find_access, identify, read_facts
from pgwlm.control.host import SHORT_OF_MEMORY, Host
from pgwlm.control.reconnect import reconnecting
from pgwlm.control.roles import RoleWatcher
from pgwlm.control.sampler import FAST_INTERVAL, Sampler
from pgwlm.control.size import CoreCounter
from pgwlm.control.sources import dead_rules, metric_sources
from pgwlm.control.survey import missing_privileges
from pgwlm.policy.model import METRICS, Policy
from pgwlm.policy.settings import Settings
from pgwlm.policy.url import format_url, parse_url, place, servers
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query
from pgwlm.wlm.rules.metrics import metric_value
from pgwlm.wlm.ticket import RUNNING

log = logging.getLogger(__name__)

REFRESH_INTERVAL: Final = 1.0
_QUIET_HOST_INTERVAL: Final = 30.0
_REDIAL_INTERVAL: Final = 2.0
_RENICE_INTERVAL: Final = 0.01

_STANDBY: Final = (
    "the upstream is a standby, so clients can only read, no history is stored and /readyz fails."
    " Name the primary, or list all hosts. If you mean it, add target_session_attrs=any to the URL."
)
_LEFT_BEHIND: Final = (
    "%s now leads to another server, and pgwlm's own connections follow. The former one still runs,"
    " and sessions that are open stay on it, unsampled. If this is a failover, stop it now."
)
_UNSAMPLED: Final = (
    "statements can't be sampled, so automatic queues go by predictions alone, and hold back only"
    " statements that are known to be heavy."
)
_CANCEL: Final = "SELECT pg_cancel_backend($1)"
_TERMINATE: Final = "SELECT pg_terminate_backend($1)"
_AWAITS_STANDBY: Final = "SELECT wait_event = 'SyncRep' FROM pg_stat_get_activity($1)"


class Monitor:
    def __init__(self, settings: Settings, manager: WorkloadManager) -> None:
        self.connected = False
        self.refused = False  # the server is up, but the last attempt to log in failed
        self.sources: dict[str, str] = {}  # empty until the server has been seen
        self.expects_standby = False
        self.failures = 0
        self.memory_pressure = False
        self.server = ""  # the one that the latest login reached, whether a client's or its own
        self.on_new_server: Callable[[], None] = lambda: None
        self._unsuitable = False  # that attempt found the wrong kind of server
        self._settings = settings
        self._manager = manager
        self._sampler = Sampler(manager, lambda client: self.watches(client.owner.server_id()))
        self._cpu_priority = CpuPriority(manager.scheduler.predictor)
        self._counter = CoreCounter()
        self._size: Size | None = None
        self._channel: Channel | None = None
        self._facts: Facts | None = None
        self._host = Host()
        self._host_read_at = -math.inf
        self._unmeasured: set[Query] = set()
        self._warned: list[str] = []
        self._contacted = asyncio.Event()
        self._visiting = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None

    @property
    def samples(self) -> int:
        return self._sampler.rounds

    @property
    def sample_seconds(self) -> float:
        return self._sampler.seconds

    @property
    def cores(self) -> int:
        return self._sampler.cores

    @property
    def cores_source(self) -> str:
        return self._size.source if self._size else "not known yet"

    @property
    def cpu_priority(self) -> str:
        return self._cpu_priority.verdict

    @property
    def throttles(self) -> list[str]:
        """Each state that changes how much automatic queues let run."""
        scheduler = self._manager.scheduler
        states = {
            SHORT_OF_MEMORY: scheduler.capacity.memory_pressure,
            _UNSAMPLED: scheduler.predictor.blind,
        }
        return [text for text, holds in states.items() if holds and scheduler.auto_queues]

    @property
    def server_version(self) -> int | None:
        return self._facts.version if self._facts else None

    @property
    def connection_room(self) -> int | None:
        return self._facts.connection_room if self._facts else None

    @property
    def unwanted_standby(self) -> bool:
        return self._facts is not None and self._facts.standby and not self.expects_standby

    @property
    def why_unready(self) -> str:
        """Empty if clients may be sent here."""
        # A password that expires would otherwise take every proxy out of service at once.
        serves_on = self.refused and self._facts is not None
        if self._unsuitable:
            return "PostgreSQL does not meet target_session_attrs"
        if not (self.connected or serves_on):
            cause = "refuses the control connection" if self.refused else "is not reachable"
            return f"PostgreSQL {cause}"
        return "PostgreSQL is a standby" if self.unwanted_standby else ""

    def problems(self, policy: Policy) -> list[str]:
        """The policy's abort and hop rules that this server offers no source for."""
        return dead_rules(policy, self.sources, guards=True) if self.sources else []

    async def first_contact(self, timeout: float) -> None:  # noqa: ASYNC109
        """Wait until the first attempt to connect has loaded roles and sources, or has failed."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._contacted.wait(), timeout)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._stay_connected())
                tasks.create_task(self._keep_house())
        finally:
            await self._cpu_priority.restore_all()

    def reload(self, settings: Settings) -> None:
        before, self._settings = self._settings, settings
        if (before.upstream, before.cpu_priority) != (settings.upstream, settings.cpu_priority):
            self._disconnect()
            if self._watching is not None:
                self._watching.cancel()

    def note_login(self, server: str) -> None:
        former, self.server = self.server, server
        if former not in ("", server):
            self._manager.change_server(former, server)
            asyncio.get_running_loop().call_soon(self.on_new_server)  # off the session's stack

    def watches(self, server: str) -> bool:
        """A backend that could not be asked for its server is taken to be on this one."""
        return not server or (self._facts is not None and server == self._facts.server)

    async def cancel(self, pid: int) -> bool:
        return await self._ask_about(pid, _CANCEL)

    async def terminate(self, pid: int) -> bool:
        return await self._ask_about(pid, _TERMINATE)

    async def awaits_standby(self, pid: int) -> bool:
        possible = self._facts is not None and self._facts.synchronous_standbys
        return possible and await self._ask_about(pid, _AWAITS_STANDBY)

    async def ask_in(self, database: str, sql: str) -> str | None:
        url = format_url(parse_url(self._settings.upstream) | {"dbname": database})
        async with self._visiting:  # one connection, however many clients leave at once
            try:
                connection = await connect(url, "pgwlm catalog")
                try:
                    async with connection.transaction(readonly=True):
                        return str(await connection.fetchval(sql))
                finally:
                    await connection.close(timeout=1)
            except FAILURES as failure:
                log.debug("cannot read the catalog of database %r: %r", database, failure)
                return None

    async def _ask_about(self, pid: int, sql: str) -> bool:
        channel = self._channel
        if channel is None:
            return False
        try:
            rows = await channel.fetch(sql, pid)
        except FAILURES:  # such as a superuser's backend, which pg_signal_backend can't end
            return False
        return bool(rows and rows[0][0])

    async def _stay_connected(self) -> None:
        while True:  # the task ends at a reload, and when the address leads to another server
            watching = asyncio.create_task(reconnecting(self._watch, _complaint, self._failed))
            self._watching = watching
            try:
                await asyncio.wait([watching])
            finally:
                watching.cancel()
                self._disconnect()

    def _failed(self) -> None:
        self._disconnect()
        self.failures += 1
        self._contacted.set()

    def _disconnect(self) -> None:
        self.connected = False
        self._channel = None
        self._cpu_priority.detach()
        self._sampler.forget_locks()

    async def _watch(self, connected: Callable[[], None]) -> None:
        last_reached = self.server
        try:
            channel = await Channel.open(self._settings.upstream)
        except FAILURES as failure:
            self.refused = is_refusal(failure)
            self._unsuitable = isinstance(failure, UnsuitableError)
            raise
        self.refused = self._unsuitable = False
        try:
            facts = await read_facts(channel)
            if self.server == last_reached:  # or else a later login knows better
                self.note_login(facts.server)
            roles = RoleWatcher(facts.version)
            await self._learn(channel, facts)
            if self._settings.cpu_priority is False:
                self._cpu_priority.turn_off()
            else:
                await self._cpu_priority.attach(channel, bool(self._settings.cpu_priority))
            await self._refresh(channel, roles)
            self._channel, self.connected = channel, True
            connected()
            self._contacted.set()
            major = facts.version // 10000
            log.info("control connection is up: PostgreSQL %d, cores: %d", major, self.cores)
            refreshed_at = dialled_at = time.monotonic()
            while True:
                interval = self._settings.sample_interval
                await self._sampler.sample_if_due(channel, interval)
                await self._count_cores(channel)
                if time.monotonic() - refreshed_at >= REFRESH_INTERVAL:
                    # While /readyz fails, no login may come to show that the address has moved.
                    if self.unwanted_standby and time.monotonic() >= dialled_at + _REDIAL_INTERVAL:
                        with suppress(*FAILURES):
                            self.note_login(await identify(self._settings.upstream))
                        dialled_at = time.monotonic()
                    if not self.watches(self.server):
                        await self._warn_if_still_primary(channel)
                        return
                    await self._refresh(channel, roles)
                    refreshed_at = time.monotonic()
                await asyncio.sleep(min(FAST_INTERVAL, interval))
        finally:
            channel.close()

    async def _warn_if_still_primary(self, channel: Channel) -> None:
        with suppress(*FAILURES):  # it is gone, as after a plain restart
            if not (await asyncio.wait_for(read_facts(channel), REFRESH_INTERVAL)).standby:
                log.warning(_LEFT_BEHIND, place(servers(self._settings.upstream)[0]))

    async def _count_cores(self, channel: Channel) -> None:
        known = self._settings.cores or self._host.cores
        wanted = self._manager.scheduler.auto_queues and not known
        now = time.monotonic()
        if wanted and self._counter.is_due(self._sampler.computing, self.cores, now):
            await self._counter.read(channel, self.cores, now)

    async def _learn(self, channel: Channel, facts: Facts) -> None:
        access = await find_access(channel, facts)
        if self._facts is not None and self._facts.server != facts.server:
            self._counter = CoreCounter()
        self._facts, self._sampler.access = facts, access
        self._manager.reads_are_measured = access.reads
        self._host, self._host_read_at = Host(), -math.inf
        self.sources = metric_sources(access)
        guessed = [name for name, source in self.sources.items() if "estimate" in source]
        self._manager.enforcer.guessed = frozenset(guessed)

    async def _refresh(self, channel: Channel, roles: RoleWatcher) -> None:
        """Follow whatever a DBA may have changed. This also finds out a dead connection."""
        manager, now = self._manager, time.monotonic()
        facts = await read_facts(channel)
        if facts != self._facts:
            await self._learn(channel, facts)
        probe = self._sampler.access.processes
        quiet = not manager.live and not self._host.memory_pressure
        if probe is not None and (not quiet or now - self._host_read_at >= _QUIET_HOST_INTERVAL):
            self._host, self._host_read_at = await probe.read_host(channel), now
        if self._host.cores is None and self._cpu_priority.attached:
            self._host = self._cpu_priority.read_host()
        size = facts.size(self._settings.cores, self._host.cores, self._counter.cores)
        if size != self._size:
            log.info("the server's cores: %d, %s", *size)
        self._size, self._sampler.cores = size, size.cores
        self.memory_pressure = self._host.memory_pressure
        manager.set_server(self.cores, self.memory_pressure)
        memberships = await roles.changes(channel)
        if memberships is not None:
            manager.set_roles(memberships)
        warnings = missing_privileges(facts) + self.problems(manager.policy)
        warnings += dead_rules(manager.policy, self.sources, guards=False)
        warnings += [text for text in self.throttles if text is SHORT_OF_MEMORY]
        warnings += [_STANDBY] if self.unwanted_standby else []
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s", warning)
        self._warned = warnings

    async def _keep_house(self) -> None:
        """The work that must go on while the control connection hangs."""
        cpu_priority, scheduler, due = self._cpu_priority, self._manager.scheduler, asyncio.Event()
        scheduler.on_heavy_start = due.set
        tidied_at = time.monotonic()
        while True:
            now = time.monotonic()
            if cpu_priority.attached or cpu_priority.busy:
                self._renice()
            if now - tidied_at >= REFRESH_INTERVAL:
                tidied_at = now
                self._sampler.forget_ended()
                self._count_unmeasured(now)
            is_full = cpu_priority.attached and not scheduler.capacity.has_room()
            pause = _RENICE_INTERVAL if is_full or cpu_priority.busy else FAST_INTERVAL
            timer = asyncio.get_running_loop().call_later(pause, due.set)
            await due.wait()
            due.clear()
            timer.cancel()

    def _renice(self) -> None:
        sampler, now = self._sampler, time.monotonic()
        running, needed = self._running_here(), sampler.lock_holders
        self._cpu_priority.adjust(running, needed, self.cores, sampler.computing, now)

    def _running_here(self) -> dict[Query, tuple[int, ...]]:
        """Each with its processes. Until it is sampled, only its own backend is known."""
        sampled = self._sampler.processes
        return {
            query: sampled.get(query) or (query.client.pid,)
            for query in self._manager.live
            if query.state == RUNNING
            and not query.run.replica
            and self.watches(query.client.owner.server_id())
        }

    def _count_unmeasured(self, now: float) -> None:
        """Count each statement that has run for long with a rule that can't be judged."""
        fresh_since = now - self._manager.enforcer.sample_lifetime
        self._unmeasured = {query for query in self._unmeasured if query in self._manager.live}
        for query in self._manager.live:
            if query.state != RUNNING or query.since > fresh_since or query in self._unmeasured:
                continue
            if _lacks_a_metric(query, now, fresh_since):
                query.home.unmeasured += 1
                self._unmeasured.add(query)


def _complaint(cause: str) -> str:
    return (
        f"no control connection: {cause}. pgwlm keeps trying. While the server is down, logins"
        " fail. Otherwise clients carry on, with slots and the rules on time and rows in force."
    )


def _lacks_a_metric(query: Query, now: float, fresh_since: float) -> bool:
    return any(
        math.isnan(metric_value(name, watch, query, now, fresh_since))
        for watch in query.rules.watches + query.rules.refusals
        for name in watch.metrics
        if METRICS[name] not in ("relay", "budget") and name != "idle_in_transaction_time"
    )
