"""Where the old and the new processes of a restart meet: an unnamed file that they all inherit.

It does for them what schema wlm does for a fleet, so limits and cancels span a restart with no help
from the server. The kernel drops a process's locks when it ends, which shows who is alive.

Two releases share the file during an upgrade, so its layout may only be added to.
"""

import asyncio
import fcntl
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from typing import Any, Final, Self

from pgwlm.control.fleet.coordinator import ABSENT_SECONDS, Answer, Peer
from pgwlm.control.fleet.notice import decode
from pgwlm.wlm.fleet.member import of_absent

# The bytes that are locked. Locks are advisory, so these have nothing to do with the content.
_WRITING: Final = 0
_LEADING: Final = 1
_PIDS: Final = 2

_HEADER: Final = 16  # how often there has been news, and the length of the JSON that follows
_POLL_SECONDS: Final = 0.003
_HUNG_SECONDS: Final = 10.0  # after this much silence, a living process loses its slots


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._lock(fcntl.LOCK_EX, _PIDS + os.getpid())

    @classmethod
    def create(cls) -> Self:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        board = cls(descriptor)
        board.write({"secret": secrets.token_hex(16), "members": {}}, is_news=False)
        return board

    def lead(self, leading: bool) -> None:
        """The leader is the process that takes new clients."""
        self._lock(fcntl.LOCK_SH if leading else fcntl.LOCK_UN, _LEADING)

    def has_leader(self) -> bool:
        return self._is_held(fcntl.LOCK_EX, _LEADING)

    def is_alive(self, pid: int) -> bool:
        return pid == os.getpid() or self._is_held(fcntl.LOCK_SH, _PIDS + pid)

    def news(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, 8, 0))

    async def read(self) -> dict[str, Any]:
        """Takes the turn to write, too. Follow with `release`, with no await in between."""
        while not self._try(fcntl.LOCK_EX, _WRITING):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        length = int.from_bytes(os.pread(self.descriptor, 8, 8))
        return dict(json.loads(os.pread(self.descriptor, length, _HEADER)))

    def write(self, content: dict[str, Any], is_news: bool) -> None:
        data = json.dumps(content).encode()
        header = (self.news() + is_news).to_bytes(8) + len(data).to_bytes(8)
        os.pwrite(self.descriptor, header + data, 0)

    async def share(self, name: str, value: str | None) -> str:
        """What is posted under that name, which `value` replaces if there is one."""
        try:
            content = await self.read()
            if value is not None:
                self.write(content := content | {name: value}, is_news=False)
            return str(content.get(name, ""))
        finally:
            self.release()

    def release(self) -> None:
        self._lock(fcntl.LOCK_UN, _WRITING)

    def _is_held(self, kind: int, at: int) -> bool:
        if not self._try(kind, at):
            return True
        self._lock(fcntl.LOCK_UN, at)
        return False

    def _try(self, kind: int, at: int) -> bool:
        try:
            self._lock(kind | fcntl.LOCK_NB, at)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _lock(self, kind: int, at: int) -> None:
        fcntl.lockf(self.descriptor, kind, 1, at)


class BoardCoordinator:
    """Has the methods of `Coordinator`, with the same meanings."""

    def __init__(self, board: Board, secret: str, proxy: int, on_news: Callable[[], None]) -> None:
        self.secret = secret
        self._board = board
        self._proxy = str(proxy)
        self._takes: dict[str, int] = {}
        self._heard = board.news()
        self._listening = asyncio.create_task(self._listen(on_news))

    @classmethod
    async def open(cls, board: Board, proxy: int, on_news: Callable[[], None]) -> Self:
        try:
            return cls(board, (await board.read())["secret"], proxy, on_news)
        finally:
            board.release()

    async def exchange(
        self,
        notice: str | None = None,
        backends: dict[int, tuple[str, int]] | None = None,
        *,
        takes_slots: bool = False,
        is_news: bool = False,
    ) -> Answer:
        await asyncio.sleep(0)  # however much news there is, the clients get their turn
        board, me = self._board, self._proxy
        try:
            content, now = await board.read(), time.monotonic()
            rows = {
                key: row for key, row in content["members"].items() if board.is_alive(row["pid"])
            }
            others = {key: row for key, row in rows.items() if key != me}
            overtaken = any(row["takes"] != self._takes.get(key, 0) for key, row in others.items())
            accepted = notice is not None and not (takes_slots and overtaken)
            if accepted:
                takes = self._takes.get(me, 0) + takes_slots
                rows[me] = {"pid": os.getpid(), "seen_at": now, "takes": takes, "notice": notice}
                board.write(content | {"members": rows}, is_news)
            self._heard = board.news()
        finally:
            board.release()
        self._takes = {key: row["takes"] for key, row in rows.items()}
        return Answer(accepted, {int(key): _peer(row, now) for key, row in others.items()}, now)

    async def set_flushing(self, flushing: bool) -> None:
        """Nothing here goes to the server's WAL."""

    async def leave(self) -> None:
        try:
            content = await self._board.read()
            content["members"].pop(self._proxy, None)
            self._board.write(content, is_news=True)
        finally:
            self._board.release()

    def close(self) -> None:
        self._listening.cancel()

    async def _listen(self, on_news: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._board.news() != self._heard:
                on_news()


def _peer(row: dict[str, Any], now: float) -> Peer:
    notice, silence = decode(row["notice"]), now - row["seen_at"]
    if silence < ABSENT_SECONDS:
        return Peer(notice, True)
    report = of_absent(notice.report, None if silence < _HUNG_SECONDS else [])
    return Peer(notice._replace(report=report), False)
