"""The listening socket, and every connection from its arrival until it has closed."""

import asyncio
import hmac
import logging
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Address, Settings
from pgwlm.relay import access, descriptors
from pgwlm.relay.acceptor import Acceptor, bind
from pgwlm.relay.backend import Backend
from pgwlm.relay.certificate import Certificate, load_certificate
from pgwlm.relay.channel import Channel
from pgwlm.relay.connection import Connection
from pgwlm.relay.login import Login
from pgwlm.relay.oversight import Oversight
from pgwlm.relay.refusal import CANNOT_CONNECT_NOW, Refusal, ServerRefusal, shutting_down
from pgwlm.relay.replica import replica_at
from pgwlm.relay.room import Room
from pgwlm.relay.upstream import Upstream
from pgwlm.session.shared import Shared
from pgwlm.sql.statement import WLM_SETTINGS
from pgwlm.wire.messages import (
    PROTOCOL_VIOLATION,
    QUERY_CANCELED,
    TOO_MANY_CONNECTIONS,
    ProtocolError,
)
from pgwlm.wire.startup import CancelRequest, Startup, UnsupportedProtocol

log = logging.getLogger(__name__)

MAX_ARRIVALS = 1024  # sockets that have not yet said what they want; the oldest makes room
SILENCE_WHEN_SHORT = 0.1  # after this long, such a socket gives up a descriptor that is needed
MAX_LOGINS = 4096
CANCEL_REPLY_TIMEOUT = 2.0  # libpq blocks until its cancel socket closes
LOG_INTERVAL = 10.0  # between two lines about one kind of refusal

# Makes a busy backend notice that the proxy has gone. Its timer is not reset per statement.
CHECK_INTERVAL = "client_connection_check_interval"
CHECK_INTERVAL_MS = "250"

_Task = asyncio.Task[None]


def prepare(settings: Settings) -> tuple[Upstream, Certificate | None]:
    """Reads the certificates, and raises ConfigError for settings that can't be served."""
    upstream = Upstream.from_url(settings.upstream)
    for url in settings.replica:
        replica_at(url)
    access.check_settings(settings, upstream.requires_tls)
    return upstream, load_certificate(settings)


class Listener:
    def __init__(self, settings: Settings, shared: Shared, oversight: Oversight) -> None:
        self.upstream, self._certificate = prepare(settings)
        self.places = {self.upstream.place}  # each name that the present server has gone by
        self.oversight = oversight
        self.address = settings.listen
        self.accepting = False
        self.draining = False
        # For a cancel request whose key is no session's. Its socket stays open until this returns.
        self.on_unknown_cancel: Callable[[CancelRequest], Awaitable[None]] | None = None
        self.connections = 0
        self.connections_elsewhere = 0  # of the other processes of a restart
        self.pools = shared.pools
        self.room = Room(settings, oversight, shared.pools)
        self.refused_logins: Counter[str] = Counter()
        self._settings = settings
        self._shared = shared
        self._acceptor: Acceptor | None = None
        self._by_pid: dict[int, list[Connection]] = {}  # a restarted server reuses pids
        self._left_behind: set[Connection] = set()
        self._stranded: dict[Connection, str] = {}  # by a failover; each with its server
        self._spared: set[Connection] = set()  # they are dismissed once a base backup is over
        # Kept apart by whether the address is allowed, so that strangers displace only strangers.
        self._arrivals: dict[bool, dict[_Task, Login]] = {True: {}, False: {}}
        self._logins: dict[_Task, Channel] = {}
        self._unfinished: set[asyncio.Future[None]] = set()  # tasks and sockets
        self._logged_at: dict[str, float] = {}
        self._server_checks_clients = True

    @property
    def sockets(self) -> list[socket.socket]:
        return self._acceptor.sockets if self._acceptor else []

    @property
    def counted_connections(self) -> int:
        return self.connections - len(self._left_behind)

    async def start(self, sockets: list[socket.socket] | None = None) -> None:
        descriptors.raise_limit()
        self._accept_on(sockets or await bind(self._settings.listen, "listen"))
        self.accepting = True

    async def reload(self, settings: Settings, same_server: bool = False) -> None:
        """New logins get the new settings. Raises ConfigError, and then changes nothing."""
        upstream, certificate = await asyncio.to_thread(prepare, settings)
        if settings.listen != self._settings.listen and self.sockets:
            await self._move(settings.listen)
        self._settings, self._certificate = settings, certificate
        self.room.settings = settings
        self.room.share_out()
        if self.change_server(upstream, same_server):
            self._dismiss(self._all())

    def change_server(self, upstream: Upstream, same_server: bool = False) -> bool:
        """For new logins only. Returns whether they go elsewhere now."""
        moved = not same_server and upstream.place != self.upstream.place
        self.upstream = upstream
        self.places = {upstream.place} if moved else {upstream.place, *self.places}
        if moved:
            self._server_checks_clients = True
            self._end_logins(Refusal("moved", CANNOT_CONNECT_NOW, "pgwlm has changed servers"))
        return moved

    def strand(self, server: str) -> None:
        """Sessions on other hosts go on, until `write_off` says that their server is replaced."""
        elsewhere = (each for each in self._all() if each.backend.upstream.place not in self.places)
        self._stranded = {each: each.backend.server or server for each in elsewhere}

    def write_off(self, servers: set[str]) -> None:
        """Sessions on these may be stuck or at work, so they count towards no limit."""
        for connection, server in list(self._stranded.items()):
            if server in servers:  # it would hang, or write what the new primary never sees
                connection.abort()
        self._left_behind = {each for each in self._all() if each.backend.server in servers}
        self.room.write_off(servers)

    def stop_accepting(self) -> None:
        """Another process has the sockets too. Those who have arrived here are still served."""
        if self._acceptor:
            self._acceptor.close()

    @property
    def is_empty(self) -> bool:
        return not self._unfinished

    def dismiss_all(self) -> None:
        """Refuse logins, and end each session once its work and its transaction are over."""
        self.accepting, self.draining = False, True
        self._end_logins(shutting_down())
        self._dismiss(self._all())

    async def drain(self, timeout: float) -> None:  # noqa: ASYNC109
        """Refuse logins, and let work end. Cancel requests still arrive until `close`."""
        self.dismiss_all()
        await self._wait_for_all(timeout)
        for connection in self._all():
            connection.tell(connection.session.shut_down)
        await self._wait_for_all(self._settings.cancel_grace + 1)
        for connection in self._all():
            connection.abort()
        await self._wait_for_all(0.1)

    async def close(self) -> None:
        self.stop_accepting()
        for arrivals in self._arrivals.values():
            for login in arrivals.values():
                login.client.abort()
        await self._wait_for_all(0.1)

    async def cancel_session(self, pid: int, is_its_key: Callable[[bytes], bool]) -> bool:
        """Returns, once the cancel has landed, whether there is such a session."""
        for connection in self._by_pid.get(pid, ()):
            key = connection.backend.key
            if key and is_its_key(key.key):
                done = asyncio.Event()
                connection.tell(connection.session.cancel_requested, done.set)
                await done.wait()
                return True
        return False

    def spawn(self, work: Coroutine[Any, Any, None]) -> _Task:
        task = asyncio.create_task(work)
        task.add_done_callback(_report_fault)
        self._wait_at_exit(task)
        return task

    def count_backend(self, backend: Backend, pooled: bool = True) -> None:
        self.room.count(backend, pooled)
        self._wait_at_exit(backend.channel.gone)

    def release(self, connection: Connection) -> None:
        pid = connection.backend.pid
        self._by_pid[pid].remove(connection)
        if not self._by_pid[pid]:
            del self._by_pid[pid]
        self.connections -= 1
        self._left_behind.discard(connection)
        self._stranded.pop(connection, None)
        self._spared.discard(connection)
        if connection.takes_backup:
            self._dismiss(list(self._spared))

    def _accept_on(self, sockets: list[socket.socket]) -> None:
        self._acceptor = Acceptor(sockets, self._accepted, self._short_of_descriptors)
        self.address = Address(*sockets[0].getsockname()[:2])

    async def _move(self, address: Address) -> None:
        old, previous = self._acceptor, Address(self._settings.listen.host, self.address.port)
        overlaps = address.port == previous.port  # then the two may not be open at once
        if old and overlaps:
            old.close()
        try:
            self._accept_on(await bind(address, "listen"))
        except ConfigError:
            if overlaps:
                self._accept_on(await bind(previous, "listen"))
            raise
        if old:
            old.close()

    def _all(self) -> list[Connection]:
        return [connection for same_pid in self._by_pid.values() for connection in same_pid]

    def _end_logins(self, refusal: Refusal) -> None:
        for task, client in self._logins.items():
            client.write(refusal.response)
            task.cancel()

    def _dismiss(self, connections: list[Connection]) -> None:
        """A base backup also needs the WAL that a second connection streams, until it has left."""
        backing_up = {each.startup.user for each in self._all() if each.takes_backup}
        for connection in connections:
            startup = connection.startup
            if connection.takes_backup or (startup.user in backing_up and not startup.speaks_sql):
                self._spared.add(connection)
            else:
                self._spared.discard(connection)
                connection.tell(connection.session.drain)

    def _wait_at_exit(self, future: asyncio.Future[None]) -> None:
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)

    async def _wait_for_all(self, seconds: float) -> None:
        """Until the sessions and their cancel requests are over. Silent arrivals don't count."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            pending = self._unfinished.difference(*self._arrivals.values())
            if not pending:
                return
            await asyncio.wait(pending, timeout=left)

    def _accepted(self, client: socket.socket) -> None:
        async def open_channel() -> None:
            loop = asyncio.get_running_loop()
            with suppress(OSError):  # reset already
                await loop.connect_accepted_socket(partial(Channel, self._arrived), client)

        self.spawn(open_channel())

    def _short_of_descriptors(self) -> None:
        if self._may_log("descriptors"):
            log.warning("%s", descriptors.refusal())
        # A burst of clients that are about to speak is left alone.
        overdue = time.monotonic() - SILENCE_WHEN_SHORT
        for arrivals in (self._arrivals[False], self._arrivals[True]):
            if arrivals and next(iter(arrivals.values())).arrived_at < overdue:
                self._drop_oldest(arrivals)
                return

    def _drop_oldest(self, arrivals: dict[_Task, Login]) -> None:
        arrivals.pop(next(iter(arrivals))).client.abort()
        self.refused_logins["too_many_logins"] += 1

    def _arrived(self, client: Channel) -> None:
        if client.host is None:  # reset before it was accepted
            client.abort()
            return
        visitor = access.Visitor.at(client.host, self._settings)
        login = Login(client, visitor, self._certificate)
        self._note_arrival(
            self.spawn(self._serve(login)), login, visitor.allowed or visitor.is_balancer
        )

    def _note_arrival(self, task: _Task, login: Login, known: bool) -> None:
        arrivals = self._arrivals[known]
        if len(arrivals) >= MAX_ARRIVALS:
            self._drop_oldest(arrivals)
        arrivals[task] = login

    async def _read_request(self, login: Login, task: _Task) -> Startup | CancelRequest:
        try:
            await login.read_proxy_header()
            if not login.visitor.allowed and task in self._arrivals[True]:
                del self._arrivals[True][task]
                self._note_arrival(task, login, known=False)
            return await login.read_request()
        finally:
            for arrivals in self._arrivals.values():
                arrivals.pop(task, None)

    async def _serve(self, login: Login) -> None:
        task = asyncio.current_task()
        assert task is not None
        connection = None
        try:
            async with asyncio.timeout(login.visitor.settings.login_timeout):
                request = await self._read_request(login, task)
                login.visitor.check_address()
                if isinstance(request, CancelRequest):
                    await self._cancel(request)
                else:
                    connection = await self._log_in(login, request, task)
        except (Refusal, ProtocolError, TimeoutError) as error:
            self._refuse(login, _as_refusal(error, login.visitor.settings))
        except OSError as error:  # port probes and password prompts end like this all day
            log.debug("client %s left during login: %r", login.visitor.address, error)
        finally:
            if connection is None:
                login.client.close()
            if login.awaits_password and self._may_log("channel_binding"):
                log.info(
                    "client %s left when asked for its password. If it insists on SCRAM or channel "
                    "binding, give pgwlm the server's own certificate and key, and no replica",
                    login.visitor.address,
                )

    async def _log_in(self, login: Login, startup: Startup, task: _Task) -> Connection:
        if not self.accepting:
            raise shutting_down()
        logins = len(self._logins)
        self.room.check(self.counted_connections + self.connections_elsewhere + logins)
        if logins >= MAX_LOGINS:
            raise Refusal("too_many_logins", TOO_MANY_CONNECTIONS, "too many logins in progress")
        client, renamed = login.client, startup.renamed(WLM_SETTINGS)
        if client.ended:
            raise ConnectionResetError
        descriptors.check_for_session(client.transport)
        startup = self._with_client_check(renamed)
        self._logins[task] = client
        client.on_end = lambda _: _abandon(task, self._logins)
        try:
            await self.room.enter(client, len(self._arrivals[True]))
            backend = await login.log_in(self.upstream, startup)
            self.count_backend(backend, not startup.replication)
        except ServerRefusal as refusal:
            if refusal.is_full:
                self.room.give_way()
            if startup is not renamed and CHECK_INTERVAL in str(refusal):
                self._server_checks_clients = False
                log.warning("the server refuses %s: later logins go without it", CHECK_INTERVAL)
            raise
        finally:
            del self._logins[task]
            self.room.leave(client)
        try:
            connection = Connection(
                self,
                self._shared,
                client,
                backend,
                address=str(login.visitor.address),
                startup=startup,
                credentials=login.credentials,
            )
        except BaseException:
            backend.channel.close()
            raise
        self._by_pid.setdefault(backend.pid, []).append(connection)
        self.connections += 1
        self._wait_at_exit(client.gone)
        connection.begin()
        return connection

    def _with_client_check(self, startup: Startup) -> Startup:
        version = self.oversight.server_version
        supported = self._server_checks_clients and (version is None or version >= 140000)
        if not supported or startup.replication or self._settings.observe:
            return startup
        return startup.with_default(CHECK_INTERVAL, CHECK_INTERVAL_MS)

    async def _cancel(self, request: CancelRequest) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_REPLY_TIMEOUT):
                is_its_key = partial(hmac.compare_digest, request.key)
                found = await self.cancel_session(request.pid, is_its_key)
                if not found and self.on_unknown_cancel is not None:
                    await self.on_unknown_cancel(request)

    def _refuse(self, login: Login, refusal: Refusal) -> None:
        login.client.write(refusal.response)
        self.refused_logins[refusal.reason] += 1
        if self._may_log(refusal.reason):
            log.warning("refused a login from %s: %r", login.visitor.address, str(refusal))

    def _may_log(self, kind: str) -> bool:
        now = time.monotonic()
        if kind in self._logged_at and now - self._logged_at[kind] < LOG_INTERVAL:
            return False
        self._logged_at[kind] = now
        return True


def _abandon(task: _Task, logins: dict[_Task, Channel]) -> None:
    if task in logins:
        task.cancel()


def _as_refusal(error: Exception, settings: Settings) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, TimeoutError):
        text = f"login took longer than pgwlm's login_timeout of {settings.login_timeout:g} s"
        return Refusal("timeout", QUERY_CANCELED, text)
    unsupported = isinstance(error, UnsupportedProtocol)
    return Refusal("protocol", "0A000" if unsupported else PROTOCOL_VIOLATION, str(error))


def _report_fault(task: _Task) -> None:
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "in the relay", "exception": error})
