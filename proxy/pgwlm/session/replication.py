"""A replication connection. Its bytes pass unchanged, and it takes no slot."""

from collections.abc import Callable
from typing import Final

from pgwlm.session.link import Link, ServerSocket
from pgwlm.session.session import SHUTDOWN
from pgwlm.wire import messages
from pgwlm.wire.messages import HEADER, IDLE, READY_FOR_QUERY

_COPY_BOTH_RESPONSE: Final = 87
_BASE_BACKUP: Final = b"BASE_BACKUP"


class ReplicationSession:
    """Takes the same events as `Session`."""

    def __init__(self, link: Link, socket: ServerSocket) -> None:
        self._link = link
        self._socket = socket
        self.takes_backup = False
        self._open = True
        self._draining = False
        self._busy = False  # with a command or a transaction
        self._streaming = False  # that command has no end
        self._header = b""  # of the server's message, until all of that has passed
        self._rest = 0

    def begin(self) -> None:
        self._link.write_client(messages.ready_for_query(IDLE))
        self._socket.attach(self._server_data, self._link.read_client, self.client_closed)

    def client_data(self, data: bytes) -> None:
        if self._open:
            self._busy = True
            if data[HEADER : HEADER + len(_BASE_BACKUP)] == _BASE_BACKUP:
                self.takes_backup = True
            self._socket.write(data)

    def client_finished(self) -> None:
        self._socket.shut()

    def client_closed(self) -> None:
        self._open = False
        self._socket.drop()
        self._link.close()

    def client_writable(self, writable: bool) -> None:
        self._socket.set_reading(writable)

    def cancel_requested(self, done: Callable[[], None]) -> None:
        self._socket.cancel(False, done)

    def crash(self) -> None:
        self.client_closed()

    def drain(self) -> None:
        """A stream ends between two messages, and anything else once it is over."""
        self._draining = True
        if self._is_due():
            self.shut_down()

    def shut_down(self) -> None:
        if self._open and not self._header:
            error = messages.error_response(SHUTDOWN.sqlstate, SHUTDOWN.message, severity="FATAL")
            self._link.write_client(error)
        self.client_closed()

    def _server_data(self, data: bytes) -> None:
        if self._open:
            at = 0
            while at < len(data) and not self._is_due():
                at = self._follow(data, at)
            self._link.write_client(data[:at])
            if self._is_due():
                self.shut_down()

    def _follow(self, data: bytes, at: int) -> int:
        """To the end of a header, of a message, or of the data."""
        if len(self._header) < HEADER:
            end = min(len(data), at + HEADER - len(self._header))
            self._header += data[at:end]
            if len(self._header) < HEADER:
                return end
            self._rest = max(0, messages.int32_at(self._header, 1) - 4)
        else:
            end = min(len(data), at + self._rest)
            self._rest -= end - at
        if self._rest == 0:
            tag, self._header = self._header[0], b""
            if tag == _COPY_BOTH_RESPONSE:
                self._streaming = True
            elif tag == READY_FOR_QUERY:
                self._streaming, self._busy = False, data[end - 1] != IDLE
        return end

    def _is_due(self) -> bool:
        return self._draining and not self._header and (self._streaming or not self._busy)
