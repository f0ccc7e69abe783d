"""One socket, on either leg: read by a coroutine during login, and by callbacks afterwards."""

import asyncio
import select
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pgwlm.relay.tls import Tls
from pgwlm.wire.messages import HEADER, ProtocolError

WRITE_BUFFER = 64 << 10  # writing pauses above this; one read of the other leg may come on top
LOGIN_BUFFER = 128 << 10
LINGER = 30.0  # how long a closing socket waits for a peer that takes nothing

# A peer that vanishes is noticed within two minutes. Only Linux has all three.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_FINISHED = getattr(select, "POLLRDHUP", select.POLLHUP)


def _ignore(_: object) -> None:
    pass


class Channel(asyncio.Protocol):
    transport: asyncio.Transport
    send: Callable[[bytes], None]  # the transport's own write, or that of TLS; not once `ended`

    def __init__(self, on_open: Callable[["Channel"], None] = _ignore) -> None:
        self.host: str | None = None  # the peer's address; None on a unix socket
        self.tls: Tls | None = None
        self.ended = False  # nothing more will arrive
        self.writable = True
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_end: Callable[[Exception | None], None] = _ignore
        self.on_eof: Callable[[], None] | None = None  # if set, writing goes on after end-of-file
        self.on_writable: Callable[[bool], None] = _ignore
        self._on_open = on_open
        self._receive: Callable[[bytes], None] = self._collect
        self._buffer = bytearray()
        self._waiter: asyncio.Future[None] | None = None
        self._fileno = -1
        self._shut = False
        self._linger: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.send = self.transport.write
        self.transport.set_write_buffer_limits(WRITE_BUFFER)
        sock = transport.get_extra_info("socket")
        self._fileno = sock.fileno()
        peer = transport.get_extra_info("peername")
        if isinstance(peer, tuple):
            self.host = peer[0]
            with suppress(OSError):  # the peer may have reset it already
                _tune(sock)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        tls = self.tls
        if tls is None:
            self._receive(data)
            return
        if plain := tls.decrypt(data):
            self._receive(plain)
        if tls.peer_closed:
            self.eof_received()

    def eof_received(self) -> bool:
        if self.on_eof is None:
            self._end(None)
            self.close()
        else:
            self.on_eof()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._linger:
            self._linger.cancel()
        self._end(exc)
        if not self.gone.done():
            self.gone.set_result(None)
        # These point back at the owner: let it go without waiting for the cycle collector.
        self.on_end = self.on_writable = self._on_open = self._receive = _ignore
        self.on_eof = None
        vars(self).pop("data_received", None)

    def pause_writing(self) -> None:
        self.writable = False
        self.on_writable(False)

    def resume_writing(self) -> None:
        self.writable = True
        self.on_writable(True)

    def _end(self, error: Exception | None) -> None:
        if not self.ended:
            self.ended = True
            self._wake()
            self.on_end(error)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # During login.

    def _collect(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > LOGIN_BUFFER:
            self.set_reading(False)
        self._wake()

    @property
    def has_input(self) -> bool:
        return bool(self._buffer)

    def write(self, data: bytes) -> None:
        if not self.ended:
            self.send(data)

    async def _fill(self, count: int) -> None:
        while len(self._buffer) < count:
            if self.ended:
                raise ConnectionResetError("the connection was closed")
            await self.wait()

    async def peek(self, count: int) -> bytes:
        await self._fill(count)
        return bytes(self._buffer[:count])

    async def read(self, count: int) -> bytes:
        data = await self.peek(count)
        del self._buffer[:count]
        return data

    async def read_message(self, limit: int) -> tuple[bytes, bytes]:
        """The tag and the body of the next message."""
        buffer = self._buffer  # a login reads two dozen, and most are here already
        if len(buffer) < HEADER:
            await self._fill(HEADER)
        end = 1 + int.from_bytes(buffer[1:HEADER])
        if not 0 <= end - HEADER <= limit:
            raise ProtocolError("invalid message length")
        if len(buffer) < end:
            await self._fill(end)
        whole = bytes(buffer[:end])
        del buffer[:end]
        return whole[:1], whole[HEADER:]

    async def wait(self, *others: "Channel") -> None:
        """Until more arrives on this channel or one of the others, or one of them ends."""
        waiter = asyncio.get_running_loop().create_future()
        for channel in (self, *others):
            channel._waiter = waiter
        self.set_reading(True)
        await waiter

    async def start_tls(
        self, context: ssl.SSLContext, server_name: str | None = None, *, direct: bool = False
    ) -> None:
        """As the client if `server_name` is given. With `direct`, the handshake has begun."""
        if self._buffer and not direct:
            # Anyone on the path could have put it there (CVE-2021-23214, CVE-2021-23222).
            raise ProtocolError("received unencrypted data after SSL request")
        tls = Tls(context, server_name, self.transport.write)
        self.send = _ignore  # nothing can be said to the peer in mid-handshake
        while self.ended or not tls.shake_hands(self._take_buffer()):
            await self._fill(1 + len(self._buffer))
        self.tls, self.send = tls, tls.write
        self.data_received(b"")

    def _take_buffer(self) -> bytes:
        data = bytes(self._buffer)
        self._buffer.clear()
        return data

    # After login.

    def hand_over(self, receive: Callable[[bytes], None]) -> bytes:
        """Everything goes straight to `receive` from now on. Returns what was left unread."""
        self._waiter = None
        if not self.ended:
            self._receive = receive
            if self.tls is None:
                self.data_received = receive  # type: ignore[method-assign,assignment]
                self.transport.set_protocol(self)  # uvloop looks up data_received only here
            self.set_reading(True)
        return self._take_buffer()

    def set_reading(self, reading: bool) -> None:
        if self.transport.is_closing():
            return
        if reading:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def peer_has_left(self) -> bool:
        return self.ended or self.transport.is_closing() or self._polls(select.POLLHUP)

    def peer_has_finished(self) -> bool:
        return not self.transport.is_closing() and self._polls(_FINISHED)

    def kernel_has_input(self) -> bool:
        # The loop reads a reset one turn before it reports it, and the transport closes at once.
        return self.transport.is_closing() or self._polls(select.POLLIN)

    def _polls(self, events: int) -> bool:
        poller = select.poll()
        poller.register(self._fileno, events)
        return bool(poller.poll(0))

    def shut(self) -> None:
        """Send end-of-file after what was written, and go on reading."""
        if not self.ended and not self.transport.is_closing():
            self._shut = True
            self.transport.write_eof()

    def close(self) -> None:
        """Close once what was written has gone out, or the peer has stopped taking it."""
        if self.transport.is_closing():
            return
        if self.tls and not self._shut:
            self.tls.say_goodbye()
        self._check_progress(None)
        self.transport.close()

    def _check_progress(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.abort()
        else:
            loop = asyncio.get_running_loop()
            self._linger = loop.call_later(LINGER, self._check_progress, unsent)

    def abort(self) -> None:
        if not self.gone.done():
            self.transport.abort()


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
