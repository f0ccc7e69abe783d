"""The running proxy: its parts, their start, reload and shutdown."""

import asyncio
import gc
import logging
import signal
import time
from contextlib import AsyncExitStack
from typing import Any

from pgwlm.cli import logs
from pgwlm.cli.configuration import Sources
from pgwlm.control.failover import Failover
from pgwlm.control.fleet.membership import Membership
from pgwlm.control.monitor import Monitor
from pgwlm.control.replica_monitor import watch_replicas
from pgwlm.control.store.store import Store
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.model import Policy
from pgwlm.policy.settings import Settings
from pgwlm.relay.listener import Listener, prepare
from pgwlm.session.shared import Shared
from pgwlm.web.detour_figures import add_detour_metrics
from pgwlm.web.fleet_figures import add_fleet_metrics
from pgwlm.web.server import WebServer
from pgwlm.wlm.manager import WorkloadManager

log = logging.getLogger(__name__)

TICK_SECONDS = 0.01  # one timer serves every time limit
IDLE_TICK_SECONDS = 0.025
FIRST_CONTACT_SECONDS = 3.0
OBSERVED_LOG_SECONDS = 10.0  # at least, between two counts of what observed queues let through


_STOP = (signal.SIGTERM, signal.SIGINT)


class Server:
    def __init__(self, sources: Sources) -> None:
        self._in_force = sources.read()
        settings, policy = self._in_force.settings, self._in_force.policy
        logs.configure(settings)
        self._sources = sources
        self._manager = manager = WorkloadManager(policy, settings, time.monotonic())
        self._failover = Failover(settings.upstream)
        settings = self._failover.narrow(settings)
        self._monitor = monitor = Monitor(settings, manager)
        self._store = Store(settings, manager)
        self._shared = shared = Shared(manager, time.monotonic)
        shared.system_tables = self._store
        self._listener = Listener(settings, shared, monitor)
        self._web = WebServer(settings, manager, self._listener, monitor, self._store)
        manager.journal.listeners.append(
            lambda event: logs.log_rule(event, monitor.sources, manager.settings.history_text)
        )
        add_detour_metrics(self._web.metrics, manager.scaling, shared.cache)
        self._fleet = Membership(shared, self._listener)
        add_fleet_metrics(self._web.metrics, self._fleet)
        self._web.metrics.counter(
            "pgwlm_log_lines_dropped_total",
            "Log lines that were dropped because nothing was reading standard error.",
            logs.dropped_lines,
        )
        self._signals: asyncio.Queue[signal.Signals | None] = asyncio.Queue()
        self._next_observed_log = 0.0

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. Raises ConfigError if it can't start."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unhandled)
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._signals.put_nowait, number)
        async with AsyncExitStack() as parts:
            parts.callback(lambda: self._failover.close())
            await self._failover.start("", self._consider_failover)
            settings = self._failover.narrow(self._manager.settings)
            self._listener.change_server(self._failover.upstream)
            self._follow(settings)
            parts.push_async_callback(_stop, asyncio.create_task(self._monitor.run()))
            await self._monitor.first_contact(FIRST_CONTACT_SECONDS)
            self._check(self._manager.policy)
            await self._fleet.check(settings)
            parts.push_async_callback(_stop, asyncio.create_task(self._store.run()))
            parts.push_async_callback(self._store.close)
            parts.push_async_callback(_stop, asyncio.create_task(watch_replicas(self._manager)))
            parts.push_async_callback(self._web.close)
            await self._web.start()
            parts.push_async_callback(self._fleet.leave)
            await self._fleet.follow(settings)
            await self._listener.start()
            self._announce()
            self._tick()
            _tune_memory()
            while (event := await self._signals.get()) not in _STOP:
                await (self._reload() if event == signal.SIGHUP else self._fail_over())
            await self._drain()
        logs.log_let_through(self._manager.journal)
        log.info("stopped")

    def _tick(self) -> None:
        delay = TICK_SECONDS if self._manager.live else IDLE_TICK_SECONDS
        asyncio.get_running_loop().call_later(delay, self._tick)
        now = time.monotonic()
        self._manager.tick(now)
        if self._manager.journal.let_through and now >= self._next_observed_log:
            self._next_observed_log = now + OBSERVED_LOG_SECONDS
            logs.log_let_through(self._manager.journal)

    def _check(self, policy: Policy) -> None:
        if problems := self._monitor.problems(policy):
            raise ConfigError("; ".join(problems))

    def _announce(self) -> None:
        policy = self._manager.policy
        for warning in policy.warnings:
            log.warning("%s", warning)
        if self._manager.settings.observe:
            log.info("observing only: nothing is held, cancelled or set")
        log.info("queues: %s", ", ".join(queue.name for queue in policy.queues))
        log.info("listening on %s", self._listener.address.netloc())

    async def _reload(self) -> None:
        before = self._failover.narrow(self._manager.settings)
        failover = self._failover
        try:
            new = await asyncio.to_thread(self._sources.read, self._in_force)
            policy = new.policy
            hosts = await asyncio.to_thread(Failover, new.settings.upstream)
            await asyncio.to_thread(prepare, hosts.narrow(new.settings))
            if hosts.url != failover.url:
                await hosts.start(failover.place, self._consider_failover)
                failover = hosts
            else:
                failover.renew(hosts)
            settings = failover.narrow(new.settings)
            if settings.upstream == before.upstream:
                self._check(policy)
            await self._fleet.check(settings)
            await self._web.reload(settings)
            try:
                await self._listener.reload(settings)
            except ConfigError:
                await self._web.reload(before)
                raise
        except ConfigError as error:
            if failover is not self._failover:
                failover.close()
            self._web.last_reload_ok = False
            log.error("reload failed, and nothing has changed: %s", error)
            return
        if failover is not self._failover:
            self._failover.close()
        self._in_force, self._failover = new, failover
        logs.configure(settings)
        self._manager.reload(policy, new.settings, time.monotonic())
        self._follow(settings)
        await self._fleet.follow(settings)
        self._web.last_reload_ok = True
        self._announce()
        log.info("reloaded")

    def _follow(self, settings: Settings) -> None:
        self._shared.reloaded()
        self._monitor.expects_standby = self._failover.expects_standby
        self._monitor.reload(settings)
        self._store.reload(settings)

    def _consider_failover(self) -> None:
        self._signals.put_nowait(None)  # by way of the queue, so that it never overlaps a reload

    async def _fail_over(self) -> None:
        if not self._failover.choose():
            return
        settings = self._failover.narrow(self._manager.settings)
        self._listener.change_server(self._failover.upstream)
        if self._failover.wants_primary:
            self._listener.drop_former_server()
        self._follow(settings)
        await self._fleet.follow(settings)

    async def _drain(self) -> None:
        timeout = self._manager.settings.drain_timeout
        log.info("draining for up to %g s; signal again to cancel what still runs", timeout)
        patient = asyncio.create_task(self._listener.drain(timeout))
        hurried = asyncio.create_task(self._next_stop_signal())
        await asyncio.wait([patient, hurried], return_when=asyncio.FIRST_COMPLETED)
        await _stop(hurried)
        await _stop(patient)
        if patient.cancelled():
            await self._listener.drain(0)

    async def _next_stop_signal(self) -> None:
        while await self._signals.get() not in _STOP:
            pass


def _tune_memory() -> None:
    gc.freeze()  # a full collection then walks the clients' objects, not every module's
    gc.set_threshold(700, 10, 1)  # an ended session is a cycle: only a full one frees it
    # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise every
    # long statement would have the kernel map and clear its buffers anew.
    bytes(4 << 20)


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _log_unhandled(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("unhandled exception: %s", context["message"], exc_info=context.get("exception"))
