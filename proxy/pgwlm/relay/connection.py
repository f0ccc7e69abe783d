"""A logged-in client and its backend: hands their bytes to a session and carries out its effects.

No code here runs for an ordinary query: the channels call the session, and it calls them.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from pgwlm.relay.backend import Backend
from pgwlm.relay.channel import Channel
from pgwlm.relay.credentials import Credentials
from pgwlm.relay.refusal import Refusal
from pgwlm.relay.replica import LOGIN_TIMEOUT, open_again, replica_at
from pgwlm.relay.server_socket import BackendSocket, Host, report
from pgwlm.session.link import ServerSocket
from pgwlm.session.replication import ReplicationSession
from pgwlm.session.session import Session
from pgwlm.session.shared import Shared
from pgwlm.wire.startup import Startup


class Registry(Host, Protocol):
    def release(self, connection: "Connection") -> None: ...


class Connection:
    """The `Link` of one session."""

    def __init__(
        self,
        host: Registry,
        shared: Shared,
        client: Channel,
        backend: Backend,
        *,
        address: str,
        startup: Startup,
        credentials: Credentials | None,
    ) -> None:
        self.client = client
        self.backend = backend
        # With these two, `log_in` opens another server as this client.
        self.startup = startup
        self.credentials = credentials

        # A side that has ended already refuses `send` before the session can be told.
        self.write_client = client.write if client.ended else client.send
        self._host = host
        self._closed = False
        socket = BackendSocket(backend, host)
        self.session: Session | ReplicationSession
        if startup.replication:
            self.session = ReplicationSession(self, socket)
        else:
            self.session = Session(
                self,
                socket,
                shared,
                user=startup.user.decode(errors="replace"),
                database=startup.database.decode(errors="replace"),
                address=address,
                parameters=backend.parameters,
                startup=_likeness(backend, startup),
            )

    @property
    def takes_backup(self) -> bool:
        return isinstance(self.session, ReplicationSession) and self.session.takes_backup

    def begin(self) -> None:
        session, client = self.session, self.client
        client.on_end = self._client_ended
        client.on_eof = partial(self.tell, session.client_finished)
        client.on_writable = partial(self.tell, session.client_writable)
        unread = client.hand_over(session.client_data)
        self.tell(session.begin)
        if not client.writable:
            client.on_writable(False)
        if unread and not self._closed:
            self.tell(session.client_data, unread)
        if client.ended:
            client.on_end(None)

    def tell(self, event: Callable[..., None], *arguments: object) -> None:
        """Call into the session. A fault in there costs this connection and no other."""
        try:
            event(*arguments)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        report(f"in the session of backend {self.backend.pid}", error)
        self.abort()

    def abort(self) -> None:
        """Drop both sockets. The session hears of each, and so gives up its slot."""
        if not self._closed:
            self._release()
            self.client.abort()
            self.tell(self.session.crash)

    def _client_ended(self, error: Exception | None) -> None:
        # Anything but a socket error was raised by the session, and the loop has logged it.
        if error is not None and not isinstance(error, OSError):
            self.abort()
        self.tell(self.session.client_closed)

    def _release(self) -> None:
        if not self._closed:
            self._closed = True
            self._host.release(self)

    def _place(self, backend: Backend, server: str) -> None:
        backend.server = server
        if backend.upstream.place in self._host.places:
            self._host.oversight.note_login(server)

    # The session's effects.

    def read_client(self, reading: bool) -> None:
        self.client.set_reading(reading)

    def client_has_left(self) -> bool:
        return self.client.peer_has_left()

    def client_has_finished(self) -> bool:
        return self.client.peer_has_finished()

    def client_has_input(self) -> bool:
        return self.client.kernel_has_input()

    def close(self) -> None:
        self.client.close()
        self._release()

    def reached(self, server: str) -> None:
        self._place(self.backend, server)

    def server_id(self) -> str:
        return self.backend.server

    def can_open_replicas(self) -> bool:
        return self.credentials is not None

    def open_replica(self, url: str, opened: Callable[[ServerSocket | None], None]) -> None:
        async def log_in(credentials: Credentials) -> None:
            replica = await open_again(replica_at(url), self.startup, credentials)
            self.tell(opened, replica and BackendSocket(replica, self._host))

        assert self.credentials is not None
        self._host.spawn(log_in(self.credentials))

    def can_open_backends(self) -> bool:
        return self.credentials is not None or self.backend.was_passwordless

    def open_backend(
        self, sql: bytes, opened: Callable[[ServerSocket | None, list[bytes]], None]
    ) -> None:
        async def open_one() -> None:
            socket, row = None, []
            backend = await open_again(self.backend.upstream, self.startup, self.credentials)
            if backend is not None:
                self._host.count_backend(backend)
                socket = BackendSocket(backend, self._host)
                with suppress(Refusal, TimeoutError):
                    row = await asyncio.wait_for(backend.ask(sql), LOGIN_TIMEOUT)
                if row:
                    self._place(backend, row[0].decode())
            self.tell(opened, socket, row)

        self._host.spawn(open_one())

    def ask_catalog(self, sql: str, answered: Callable[[str | None], None]) -> None:
        async def ask() -> None:
            database = self.startup.database.decode(errors="replace")
            self.tell(answered, await self._host.oversight.ask_in(database, sql))

        self._host.spawn(ask())

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(delay, self.tell, callback)


def _likeness(backend: Backend, startup: Startup) -> object:
    """All that makes one login's backend differ from another's. Its name goes with the client."""
    parameters = [pair for pair in startup.parameters if pair[0] != b"application_name"]
    server = backend.upstream.host, backend.upstream.port, backend.channel.host
    return server, bool(backend.channel.tls), startup.version, tuple(parameters)
