"""A replication connection. Its bytes pass unread, and it takes no slot."""

from collections.abc import Callable

from pgwlm.session.link import Link, ServerSocket
from pgwlm.wire.messages import IDLE, ready_for_query


class ReplicationSession:
    """Takes the same events as `Session`."""

    def __init__(self, link: Link, socket: ServerSocket) -> None:
        self._link = link
        self._socket = socket
        self._open = True

    def begin(self) -> None:
        self._link.write_client(ready_for_query(IDLE))
        self._socket.attach(self._server_data, self._link.read_client, self.client_closed)

    def client_data(self, data: bytes) -> None:
        if self._open:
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
        self.client_closed()

    def shut_down(self) -> None:
        self.client_closed()

    def _server_data(self, data: bytes) -> None:
        if self._open:
            self._link.write_client(data)
