"""The processes of one proxy. After a restart there are several, until the old ones' clients leave.

The newest one leads: it takes new clients, and passes reloads and a stop on to the others. An old
one passes SIGHUP on to its successor, since the sender may not know of the restart yet.
"""

import asyncio
import os
import signal
from contextlib import suppress

from pgwlm.cli.handover import Bequest
from pgwlm.control.fleet.board import Board

RELOAD_ALONE = signal.SIGUSR1  # from the leader. A SIGHUP would be passed back to it
_BOARD_SECONDS = 0.1


class Family:
    def __init__(self, bequest: Bequest | None) -> None:
        self._successor = 0
        self._server: str | None = None  # as this process last saw it on the board
        self._board = Board(bequest.board) if bequest else None
        self._elders = bequest.elders if bequest else []
        if self._board:
            self._board.lead(True)

    @property
    def retired(self) -> bool:
        return bool(self._successor)

    @property
    def elders(self) -> list[int]:
        board = self._board
        self._elders = [pid for pid in self._elders if board and board.is_alive(pid)]
        return self._elders

    @property
    def board_in_use(self) -> Board | None:
        return self._board if self.retired or self.elders else None

    @property
    def orphaned(self) -> bool:
        """The leader has gone, and with it the way for cancel requests to come here."""
        return self.retired and not self.board().has_leader()

    def board(self) -> Board:
        """Raises OSError if there is none yet, and no temporary file can be made."""
        self._board = self._board or Board.create()
        return self._board

    def retire(self, successor: int) -> None:
        self._successor, self._elders = successor, []
        self.board().lead(False)

    def pass_on(self, number: signal.Signals) -> None:
        for pid in self.elders:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def pass_reload_to_successor(self) -> bool:
        """False if it has exited."""
        with suppress(ProcessLookupError):
            if self.board().is_alive(self._successor):
                os.kill(self._successor, signal.SIGHUP)
                return True
        return False

    async def share_server(self, own: str) -> str:
        """Only the leader has logins to show a new server. An old process is given each once."""
        board, known = self._board, self._server
        if board and (self.retired or own != known):
            with suppress(OSError):  # such as a timeout, behind a process that is stopped
                async with asyncio.timeout(_BOARD_SECONDS):
                    self._server = await board.share("server", None if self.retired else own)
        is_news = self.retired and self._server != known
        return (self._server or "") if is_news else ""

    async def wait_for_elders(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.elders:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
