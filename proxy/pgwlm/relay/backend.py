"""Connecting to a server and logging in there, up to the first ReadyForQuery."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from ssl import SSLError

from pgwlm.relay import descriptors, own_connections
from pgwlm.relay.channel import Channel
from pgwlm.relay.refusal import (
    CANNOT_CONNECT_NOW,
    INVALID_AUTHORIZATION,
    Refusal,
    ServerRefusal,
    unreachable,
)
from pgwlm.relay.upstream import Upstream
from pgwlm.wire import authentication
from pgwlm.wire.messages import ProtocolError, int32_at, message, query, row_values
from pgwlm.wire.startup import CancelRequest, Startup

MAX_LOGIN_MESSAGE = 1 << 20
CANCEL_CONNECT_TIMEOUT = 3.0
CANCEL_SETTLE_TIMEOUT = 10.0
GATEWAY_CANCEL_SECONDS = 2.0  # allowed for a gateway to pass on a client's own cancel

# Under a role's default of SERIALIZABLE, the snapshot could wait, or be refused on a standby.
_OWN_PID = b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_catalog.pg_backend_pid()"


class Backend:
    """One server process, and what it said at login."""

    def __init__(self, upstream: Upstream, channel: Channel) -> None:
        self.upstream = upstream
        self.channel = channel
        self.key: CancelRequest | None = None  # a server need not give one
        self.pid = 0
        self.server = ""  # as `labels.SERVER`, once it has been asked
        self.was_passwordless = False
        self.parameters: dict[str, str] = {}
        self._greeting = bytearray()
        self._at_gateway: list[float] = []  # when each cancel that may still be there was sent
        self._all_landed: asyncio.Future[None] | None = None

    @property
    def is_behind_gateway(self) -> bool:
        """Its cancel key was made up on the way, as by Neon's endpoint."""
        return self.key is not None and self.key.pid != self.pid

    @property
    def certificate(self) -> bytes | None:
        tls = self.channel.tls
        return tls.state.getpeercert(binary_form=True) if tls else None

    def take_greeting(self) -> bytes:
        """What the server has said that a client must see, other than requests for credentials."""
        greeting = bytes(self._greeting)
        self._greeting.clear()
        return greeting

    async def next_request(self) -> bytes:
        """The next Authentication message. The last one is `authentication.OK`."""
        while True:
            tag, body = await self._read()
            if tag != b"R" or body == authentication.OK:
                self._greeting += message(tag, body)
            if tag == b"R":
                return body
            if tag not in b"vN":
                foreign = ProtocolError("it does not speak PostgreSQL's protocol")
                raise unreachable(self.upstream.place, foreign)

    async def ask(self, sql: bytes) -> list[bytes]:
        """The last row of a query, for use before the connection is handed over."""
        self.channel.write(query(sql))
        row: list[bytes] = []
        while True:
            tag, body = await self._read()
            if tag == b"D":
                row = row_values(body)
            elif tag == b"S":  # the server's configuration has just been reloaded
                self._note(tag, body)
            elif tag == b"Z":
                return row

    async def cancel(self, still_wanted: Callable[[], Awaitable[bool]], is_own: bool) -> bool:
        """Send one CancelRequest. True once it can no longer land; False if that is unknown.

        A gateway closes the socket before it passes the cancel on, so there the proof is the
        statement's error. A statement that ends by itself gives none, and only time can tell.
        """
        if self.key is None:
            return True
        try:
            async with asyncio.timeout(CANCEL_CONNECT_TIMEOUT):
                channel = await self.upstream.connect(bool(self.channel.tls), self.channel.host)
        except (OSError, ProtocolError):
            return True
        try:
            # Asked after connecting, so that the answer is as fresh as it can be.
            if await still_wanted() and not channel.ended:
                landed = self._expect_landing() if self.is_behind_gateway else None
                channel.write(self.key.packet())
                # The server closes the socket after it has signalled the backend.
                await asyncio.wait([channel.gone], timeout=CANCEL_SETTLE_TIMEOUT)
                if landed is not None:
                    await asyncio.wait(
                        [landed, self.channel.gone],
                        # A client that cancels runs this risk without the proxy too.
                        timeout=CANCEL_SETTLE_TIMEOUT if is_own else GATEWAY_CANCEL_SECONDS,
                        return_when=asyncio.FIRST_COMPLETED,
                    )
                return channel.ended
            return True
        finally:
            channel.abort()

    def cancel_landed(self) -> None:
        """One error accounts for one cancel, and doesn't say which. So all wait for the last."""
        del self._at_gateway[:1]
        if self._all_landed is not None and not self._at_gateway:
            self._all_landed.set_result(None)
            self._all_landed = None

    def _expect_landing(self) -> asyncio.Future[None]:
        now = time.monotonic()
        self._at_gateway = [at for at in self._at_gateway if now < at + CANCEL_SETTLE_TIMEOUT]
        self._at_gateway.append(now)
        self._all_landed = self._all_landed or asyncio.get_running_loop().create_future()
        return self._all_landed

    async def _read(self) -> tuple[bytes, bytes]:
        try:
            tag, body = await self.channel.read_message(MAX_LOGIN_MESSAGE)
        except (OSError, ProtocolError) as error:
            raise unreachable(self.upstream.place, error) from error
        if tag == b"E":
            raise ServerRefusal(body)
        return tag, body

    async def _read_until_ready(self) -> None:
        while True:
            tag, body = await self._read()
            if tag == b"Z":
                self.parameters = _one_copy(tuple(self.parameters.items()))
                return  # not in the greeting: a session sends its own once it has let the client in
            self._note(tag, body)

    def _note(self, tag: bytes, body: bytes) -> None:
        self._greeting += message(tag, body)
        if tag == b"S":
            name, _, value = body.decode(errors="replace").partition("\0")
            self.parameters = {**self.parameters, name: value.rstrip("\0")}
        elif tag == b"K" and len(body) > 4:
            self.pid = int32_at(body, 0)
            self.key = CancelRequest(self.pid, body[4:])

    async def _find_real_pid(self, key: CancelRequest) -> None:
        """The sampler knows a backend by its pid, and so do tools that signal it in SQL."""
        try:
            row = await self.ask(_OWN_PID)
        except ServerRefusal as refusal:  # no reason to refuse the login, unless it was fatal
            try:
                await self._read_until_ready()
            except Refusal:
                raise refusal from None
            return
        if row:
            self.pid = int(row[0])
            self.upstream.findings.gives_real_pids = self.pid == key.pid
            given, real = (message(b"K", pid.to_bytes(4) + key.key) for pid in (key.pid, self.pid))
            self._greeting = self._greeting.replace(given, real)


@lru_cache(maxsize=256)
def _one_copy(parameters: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Like logins share theirs, which saves memory and a comparison at each change of backend."""
    return dict(parameters)


Authenticate = Callable[[Backend, bytes], Awaitable[None]]


async def log_in(upstream: Upstream, startup: Startup, authenticate: Authenticate) -> Backend:
    """Raises Refusal. The caller bounds the time.

    `authenticate` is given the server's first request, and returns once it has read
    `authentication.OK`. `Credentials.authenticate` is one such function.
    """
    backend, request = await _first_request(upstream, startup, upstream.attempts)
    backend.was_passwordless = request == authentication.OK
    try:
        await authenticate(backend, request)
        await backend._read_until_ready()
        if backend.key and not (upstream.findings.gives_real_pids or startup.replication):
            await backend._find_real_pid(backend.key)
    except BaseException:
        backend.channel.close()
        raise
    return backend


async def _first_request(
    upstream: Upstream, startup: Startup, attempts: tuple[bool, ...]
) -> tuple[Backend, bytes]:
    """As libpq does, try the other of TLS and plaintext where sslmode leaves the choice open."""
    tls, others = attempts[0], attempts[1:]
    try:
        channel = await upstream.connect(tls)
    except (OSError, ProtocolError) as error:
        if others and isinstance(error, SSLError):
            return await _first_request(upstream, startup, others)
        if isinstance(error, OSError) and error.errno in descriptors.EXHAUSTED:
            raise descriptors.refusal() from error
        upstream.findings.unreachable_at = time.monotonic()
        raise unreachable(upstream.place, error) from error
    backend = Backend(upstream, channel)
    try:
        descriptors.check_for_session(channel.transport)
        channel.write(startup.packet())
        return backend, await backend.next_request()
    except ServerRefusal as refusal:
        channel.close()
        if refusal.sqlstate == CANNOT_CONNECT_NOW:
            own_connections.drop(upstream.place)
        if refusal.sqlstate != INVALID_AUTHORIZATION or others in ((), (bool(channel.tls),)):
            raise
        return await _first_request(upstream, startup, others)
    except BaseException:
        channel.close()
        raise
