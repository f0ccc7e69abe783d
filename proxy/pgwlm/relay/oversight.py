"""What the relay asks of the control connection."""

from typing import Protocol


class Oversight(Protocol):
    @property
    def connection_room(self) -> int | None:
        """The server's max_connections less its reserved ones, once known."""

    @property
    def server_version(self) -> int | None:
        """As in server_version_num, once known."""

    def note_login(self, server: str) -> None:
        """The upstream's address has just led to that server."""

    def watches(self, server: str) -> bool:
        """Whether the control connection is to that server. On any other, a pid is another's."""

    async def cancel(self, pid: int) -> bool:
        """Call `pg_cancel_backend`, and say whether that worked."""

    async def terminate(self, pid: int) -> bool:
        """Call `pg_terminate_backend`, and say whether that worked."""

    async def awaits_standby(self, pid: int) -> bool:
        """Whether the backend has committed and waits for a synchronous standby.

        False at once where the server has no such standbys or can't be asked.
        """

    async def ask_in(self, database: str, sql: str) -> str | None:
        """One value from that database, or None if the control role can't get it."""
