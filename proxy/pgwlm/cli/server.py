"""The running proxy: its parts, their start, reload, restart and shutdown."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any

from pgwlm.cli import logs, systemd
from pgwlm.cli.configuration import Sources
from pgwlm.cli.family import RELOAD_ALONE, Family
from pgwlm.cli.handover import START_SECONDS, Bequest, Predecessor, Successor, socket_key
from pgwlm.control.connect import FAILURES, cause_of, watch_for_shutdowns
from pgwlm.control.facts import identify
from pgwlm.control.failover import Failover
from pgwlm.control.fleet.membership import Membership
from pgwlm.control.monitor import Monitor
from pgwlm.control.replica_monitor import watch_replicas
from pgwlm.control.store.store import Store
from pgwlm.control.webhook import Webhook
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.model import Policy
from pgwlm.policy.settings import Address, Settings
from pgwlm.relay.acceptor import bind
from pgwlm.relay.listener import Listener, prepare
from pgwlm.session.shared import Shared
from pgwlm.web.detour_figures import add_detour_metrics
from pgwlm.web.fleet_figures import add_fleet_metrics
from pgwlm.web.pool_figures import add_pool_metrics
from pgwlm.web.server import WebServer
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.changes import PAUSE, SLOTS

log = logging.getLogger(__name__)

TICK_SECONDS = 0.01  # one timer serves every time limit
IDLE_TICK_SECONDS = 0.025
FIRST_CONTACT_SECONDS = 3.0
LOOK_AROUND_SECONDS = 0.2  # for a failover, and for the other processes of a restart
OBSERVED_LOG_SECONDS = 10.0  # at least, between two counts of what observed queues let through
MAX_ANNOUNCED = 20  # of the changes that operators have made

_STOP = (signal.SIGTERM, signal.SIGINT)
_RETIRED = "another process has taken over already; signal that one"


class Server:
    def __init__(self, sources: Sources) -> None:
        self._predecessor = Predecessor.find()
        self._bequest = self._predecessor.bequest if self._predecessor else None
        self._family = Family(self._bequest)
        self._in_force = sources.read()
        settings, policy = self._in_force.settings, self._in_force.policy
        logs.configure(settings)
        self._sources = sources
        self._manager = manager = WorkloadManager(policy, settings, time.monotonic(), _epoch())
        self._failover = Failover(settings.upstream)
        settings = self._failover.narrow(settings)
        self._monitor = monitor = Monitor(settings, manager)
        self._store = Store(settings, manager)
        self._shared = shared = Shared(manager, time.monotonic)
        shared.system_tables = self._store
        self._listener = Listener(settings, shared, monitor)
        self._web = WebServer(
            settings, manager, self._listener, monitor, self._store, lambda: self._failover.rivals
        )
        manager.journal.listeners.append(
            lambda event: logs.log_rule(event, monitor.sources, manager.settings.history_text)
        )
        self._webhook = Webhook(manager)
        self._web.metrics.counter(
            "pgwlm_webhook_failures_total",
            "Posts to the webhook that failed. What they held goes with the next.",
            lambda: self._webhook.failures,
        )
        add_detour_metrics(self._web.metrics, manager.scaling, shared.cache)
        add_pool_metrics(self._web.metrics, shared.pools)
        self._fleet = Membership(shared, self._listener)
        monitor.on_new_server = self._follow_monitor
        add_fleet_metrics(self._web.metrics, self._fleet)
        self._web.metrics.counter(
            "pgwlm_log_lines_dropped_total",
            "Log lines that were dropped because nothing was reading standard error.",
            logs.dropped_lines,
        )
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        self._told_to_stop = asyncio.Event()
        self._retired_at = math.inf
        self._next_observed_log = 0.0

    async def run(self) -> None:
        """Serve until told to stop, or until replaced. Raises ConfigError if it can't start."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unhandled)
        for number in (signal.SIGHUP, RELOAD_ALONE, signal.SIGUSR2, *_STOP):
            loop.add_signal_handler(number, self._signalled, number)
        async with AsyncExitStack() as parts:
            await self._start(parts)
            await self._serve()
        logs.log_let_through(self._manager.journal)
        log.info("stopped")

    @property
    def _settings(self) -> Settings:
        return self._failover.narrow(self._manager.settings)

    async def _start(self, parts: AsyncExitStack) -> None:
        bequest = self._bequest
        parts.callback(lambda: self._failover.close())
        # While the old process serves, a slow password_command keeps nobody waiting.
        patience = START_SECONDS / 2 if bequest and bequest.ready else FIRST_CONTACT_SECONDS
        deadline = time.monotonic() + patience
        if bequest:
            await self._failover.start(bequest.server, bequest.lineage)
        else:
            await self._failover.start(deadline=deadline)
        settings = self._settings
        self._listener.change_server(self._failover.upstream)
        self._follow(settings)
        parts.push_async_callback(_stop, asyncio.create_task(self._monitor.run()))
        await self._monitor.first_contact(patience if bequest else deadline - time.monotonic())
        self._check(self._manager.policy)
        await self._fleet.check(settings)
        http_sockets = await self._sockets("http", settings.http)
        client_sockets = await self._sockets("listen", settings.listen)
        parts.push_async_callback(_stop, asyncio.create_task(self._store.run()))
        parts.push_async_callback(self._store.close)
        await self._store.flush()
        parts.push_async_callback(self._webhook.close)
        parts.push_async_callback(_stop, asyncio.create_task(self._webhook.run()))
        parts.push_async_callback(_stop, asyncio.create_task(watch_replicas(self._manager)))
        parts.push_async_callback(_stop, asyncio.create_task(watch_for_shutdowns()))
        parts.push_async_callback(self._web.close)
        parts.push_async_callback(self._fleet.leave)
        await self._fleet.follow(settings, self._family.board_in_use)
        _tune_memory()
        if self._predecessor:
            self._check_as_healthy_as(self._predecessor.bequest)
            await self._predecessor.take_over()
        parts.push_async_callback(self._listener.close)
        await self._listener.start(client_sockets)
        self._tick()
        await self._web.start(http_sockets, bequest.console_token if bequest else "")
        self._announce()
        self._family.pass_on(RELOAD_ALONE)  # the file may have changed, and the lower limit holds
        if not bequest:  # a restart never stops being ready
            systemd.notify("READY=1")

    def _check_as_healthy_as(self, old: Bequest) -> None:
        advice = "Mend what the warning above names, and send SIGUSR2 again"
        if old.ready and (cause := self._monitor.why_unready):
            raise ConfigError(
                f"the old process is ready, and this one would not be: {cause}. {advice}"
            )
        if old.connected and not self._monitor.connected:
            raise ConfigError(
                f"the old process has a control connection, and this one gets none. {advice}"
            )

    async def _sockets(self, flag: str, address: Address) -> list[socket.socket]:
        inherited = self._predecessor.take(flag, address) if self._predecessor else []
        return inherited or await bind(address, flag)

    def _signalled(self, number: signal.Signals) -> None:
        self._signals.put_nowait(number)
        if number in _STOP:
            self._told_to_stop.set()

    async def _next_signal(self) -> signal.Signals | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LOOK_AROUND_SECONDS):
                return await self._signals.get()
        return None

    async def _serve(self) -> None:
        """Every change of course is made here, one at a time."""
        while (number := await self._next_signal()) not in _STOP:
            if number == signal.SIGHUP and self._family.retired:
                if not self._family.pass_reload_to_successor():
                    log.error("reload failed, and nothing has changed: %s", _RETIRED)
            elif number in (signal.SIGHUP, RELOAD_ALONE):
                await self._reload()
            elif number == signal.SIGUSR2:
                await self._restart()
            self._fail_over_if_due()
            if server := await self._family.share_server(self._monitor.server):
                self._monitor.note_login(server)
            await self._fleet.follow(self._settings, self._family.board_in_use)
            if self._family.retired:
                if self._listener.is_empty:
                    return
                self._dismiss_if_due()
        await self._drain()

    def _tick(self) -> None:
        delay = TICK_SECONDS if self._manager.live else IDLE_TICK_SECONDS
        asyncio.get_running_loop().call_later(delay, self._tick)
        now = time.monotonic()
        self._manager.epoch = _epoch()  # the wall clock may be set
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
        for change in list(self._manager.changes.current.values())[:MAX_ANNOUNCED]:
            log.info("%s", change.in_words())
        for change in self._manager.changes.current.values():
            if change.kind in (PAUSE, SLOTS) and change.target not in self._manager.queues:
                log.warning(
                    "%s, which now has no effect: the policy has no queue of that name. If you"
                    " renamed the queue, make the change again under its new name",
                    change.summary(),
                )
        log.info("listening on %s", self._listener.address.netloc())

    async def _reload(self) -> None:
        before, failover = self._settings, self._failover
        try:
            new = await asyncio.to_thread(self._sources.read, self._in_force)
            policy = new.policy
            hosts = await asyncio.to_thread(Failover, new.settings.upstream)
            await asyncio.to_thread(prepare, hosts.narrow(new.settings))
            if hosts.resolved != failover.resolved:
                await hosts.start(failover.place, failover.lineage)
                failover = hosts
            else:
                failover.renew(hosts)
            settings = failover.narrow(new.settings)
            is_same_server = settings.upstream == before.upstream or await self._try_out(settings)
            if settings.upstream == before.upstream:
                self._check(policy)
            await self._fleet.check(settings)
            await self._reload_ports(settings, before, is_same_server)
        except Exception as error:  # whatever a bad file leads to, the clients are served on
            if failover is not self._failover:
                failover.close()
            self._web.reloads.note(str(error))
            unforeseen = not isinstance(error, ConfigError)
            log.error("reload failed, and nothing has changed: %s", error, exc_info=unforeseen)
            return
        if failover is not self._failover:
            self._failover.close()
        self._in_force, self._failover = new, failover
        logs.configure(settings)
        self._manager.reload(policy, new.settings, time.monotonic())
        self._follow(settings)
        await self._fleet.follow(settings, self._family.board_in_use)
        self._web.reloads.note()
        self._family.pass_on(RELOAD_ALONE)
        if not self._family.retired:
            self._announce()
            log.info("reloaded")

    async def _try_out(self, settings: Settings) -> bool:
        """Whether a changed upstream leads to the present server. Raises ConfigError."""
        try:
            server = await identify(settings.upstream)
        except FAILURES as failure:
            if not self._monitor.connected:
                return False
            raise ConfigError(
                f"the present upstream works, and the new one does not: {cause_of(failure)}"
            ) from None
        if self._monitor.connected:
            return self._monitor.watches(server)
        return all(client.owner.server_id() == server for client in self._manager.clients.values())

    async def _reload_ports(self, settings: Settings, before: Settings, same_server: bool) -> None:
        await self._web.reload(settings)
        try:
            await self._listener.reload(settings, same_server)
        except ConfigError:
            await self._web.reload(before)
            raise

    def _follow(self, settings: Settings) -> None:
        room = self._listener.room  # the monitor and the store always have a connection each
        room.control_connections = 2 + bool(settings.fleet) + self._failover.watches_hosts
        room.share_out()
        self._shared.reloaded()
        self._monitor.expects_standby = self._failover.expects_standby
        self._monitor.reload(settings)
        self._store.reload(settings)

    def _follow_monitor(self) -> None:
        self._listener.write_off(self._manager.former_servers)
        self._store.reconnect()
        self._fleet.reconnect()

    def _fail_over_if_due(self) -> None:
        """The choice may be a guess. A server counts as replaced once a login reaches another."""
        if not self._failover.choose(self._listener.upstream.findings):
            return
        self._listener.change_server(self._failover.upstream)
        if self._failover.wants_primary:
            self._listener.strand(self._monitor.server)
            self._listener.write_off(self._manager.former_servers)
        self._follow(self._settings)

    async def _restart(self) -> None:
        if self._family.retired or os.getpid() == 1:
            cause = _RETIRED
            if not self._family.retired:
                cause = "the container would end with this process; replace the container instead"
            log.error("restart failed, and nothing has changed: %s", cause)
            return
        log.info("restarting")
        try:
            await asyncio.to_thread(self._in_force.check_file_is_whole)
            await self._fleet.follow(self._settings, self._family.board())
            with await asyncio.to_thread(Successor, self._bequeath()) as successor:
                await _finishes(successor.wait_until_ready(), unless=self._follow_hosts())
                if self._told_to_stop.is_set():
                    return
                successor.go()
        except (ConfigError, OSError) as error:
            log.error("restart failed, and nothing has changed: %s", error)
            return
        systemd.notify(f"MAINPID={successor.pid}")
        self._listener.stop_accepting()
        self._family.retire(successor.pid)
        self._retired_at = time.monotonic()
        logs.mark_as_old()
        log.info(
            "process %d has taken over. This one serves its %d clients for up to %g s more",
            *(successor.pid, self._listener.connections, self._settings.restart_timeout),
        )
        await self._web.hand_over()

    async def _follow_hosts(self) -> None:
        """Until told to stop. A new process may take seconds to start."""
        while not self._told_to_stop.is_set():
            self._fail_over_if_due()
            await asyncio.sleep(LOOK_AROUND_SECONDS)

    def _bequeath(self) -> Bequest:
        sockets = {
            socket_key("listen", self._settings.listen): self._listener.sockets,
            socket_key("http", self._settings.http): self._web.sockets,
        }
        return Bequest(
            sockets={key: [each.fileno() for each in group] for key, group in sockets.items()},
            board=self._family.board().descriptor,
            elders=[*self._family.elders, os.getpid()],
            server=self._failover.place,
            lineage=self._failover.lineage,
            connected=self._monitor.connected,
            ready=not self._monitor.why_unready,
            console_token=self._web.generated_token,
        )

    def _dismiss_if_due(self) -> None:
        """Nothing is cancelled: a restart must cost nobody any work."""
        overdue = time.monotonic() >= self._retired_at + self._settings.restart_timeout
        if not self._listener.draining and (overdue or self._family.orphaned):
            cause = "restart_timeout has passed" if overdue else "the new process has gone"
            log.info(
                "%s: ending %d sessions between transactions", cause, self._listener.connections
            )
            self._listener.dismiss_all()

    async def _drain(self) -> None:
        timeout = self._settings.drain_timeout
        log.info("draining for up to %g s; signal again to cancel what still runs", timeout)
        if not self._family.retired:
            systemd.notify("STOPPING=1")
        self._family.pass_on(signal.SIGTERM)
        if not await _finishes(self._drain_all(timeout), unless=self._hurried()):
            await self._listener.drain(0)

    async def _drain_all(self, seconds: float) -> None:
        """This process stays for the old ones, since their cancel requests come by way of it."""
        deadline = time.monotonic() + seconds + self._settings.cancel_grace + 1
        await self._listener.drain(seconds)
        await self._family.wait_for_elders(deadline - time.monotonic())

    async def _hurried(self) -> None:
        """An old process may get one stop twice: from the new process, and from its sender."""
        family = self._family
        while not family.orphaned:
            if await self._next_signal() in _STOP and not family.retired:
                return


async def _finishes(work: Awaitable[object], unless: Awaitable[object]) -> bool:
    """Whether `work` ended first. Otherwise it is cancelled."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(unless)
    await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    await _stop(watching)
    await _stop(working)
    return not working.cancelled()


def _epoch() -> float:
    return time.time() - time.monotonic()


def _tune_memory() -> None:
    gc.freeze()  # a full collection then walks the clients' objects, not every module's
    # A crowd of waiting statements comes and goes without starting a collection. Full ones follow
    # soon, since an ended session is a cycle.
    gc.set_threshold(10_000, 1, 1)
    # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise every
    # long statement would have the kernel map and clear its buffers anew.
    bytes(4 << 20)


async def _stop(task: asyncio.Future[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _log_unhandled(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("unhandled exception: %s", context["message"], exc_info=context.get("exception"))
