"""The effects that a session asks for. The relay carries them out; tests record them.

A session never writes to a side after it has been told that the side closed.
"""

from collections.abc import Callable
from typing import Protocol


class ServerSocket(Protocol):
    """One logged-in connection to a server, primary or replica."""

    @property
    def pid(self) -> int: ...

    @property
    def parameters(self) -> dict[str, str]:
        """What the server reported at login."""

    @property
    def write(self) -> Callable[[bytes], None]:
        """An attribute, so that it can be the transport's own method."""

    def attach(
        self,
        receive: Callable[[bytes], None],
        writable: Callable[[bool], None],
        closed: Callable[[], None],
    ) -> None:
        """Start reporting what happens on the socket."""

    def set_reading(self, reading: bool) -> None: ...

    def cancel(self, is_own: bool, settled: Callable[[], None]) -> None:
        """Send one CancelRequest, and call `settled` once it can no longer land.

        Where that can't be established, drop the connection instead. The proxy's own cancel
        is not sent to a backend that waits for a synchronous standby.
        """

    def cancel_landed(self) -> None:
        """A statement has failed because of a cancel."""

    def terminate(self, tried: Callable[[bool], None]) -> None:
        """Try `pg_terminate_backend`, then say whether it was spared for such a commit."""

    def shut(self) -> None:
        """Send end-of-file, and keep reading until the server closes."""

    def close(self) -> None:
        """Say goodbye to an idle backend."""

    def drop(self) -> None:
        """Close at once."""


class Link(Protocol):
    """The client's connection, and all else that lies outside the session."""

    @property
    def write_client(self) -> Callable[[bytes], None]: ...

    def read_client(self, reading: bool) -> None: ...

    def client_has_left(self) -> bool:
        """Whether the kernel has had a reset from the client."""

    def client_has_finished(self) -> bool:
        """Whether the kernel has had its end-of-file, although reading is paused."""

    def client_has_input(self) -> bool:
        """Whether the kernel holds bytes or a hang-up from the client that are yet to be read."""

    def close(self) -> None:
        """Close the client's socket, after what was written has gone out."""

    def reached(self, server: str) -> None:
        """The login has shown which server it is on, as `labels.SERVER`."""

    def server_id(self) -> str:
        """What `reached` was given, or empty."""

    def can_open_replicas(self) -> bool:
        """Whether the client's login left the proxy what it needs to log in again."""

    def open_replica(self, url: str, opened: Callable[[ServerSocket | None], None]) -> None: ...

    def can_open_backends(self) -> bool:
        """As `can_open_replicas`, or its login needed no password."""

    def open_backend(
        self, sql: bytes, opened: Callable[[ServerSocket | None, list[bytes]], None]
    ) -> None:
        """Log in to the primary as the client, and run `sql`. `opened` gets its last row."""

    def ask_catalog(self, sql: str, answered: Callable[[str | None], None]) -> None:
        """Get one value from the client's database as the control role. None if that fails."""

    def fail(self, error: Exception) -> None:
        """The session has raised this. Report it, and drop the session's connections."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """On a stack of its own, where a fault costs only this session."""
