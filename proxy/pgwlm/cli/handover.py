"""Starts the process that is to take over, and hands it the listening sockets.

    old: starts the new process, and sends its Bequest
    new: reads the configuration, reaches the server, and says "ready"
    old: says "go", and stops accepting
    new: starts accepting

Until "go" the new process has no client, so it can fail or be killed with no effect. Clients that
come in between wait in the sockets' backlog. Two releases meet here, so a field is only ever added,
and with a default.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Address

START_SECONDS = 30.0
_VARIABLE = "_PGWLM_HANDOVER"
_READY, _GO = b"r", b"g"


class Bequest(NamedTuple):
    sockets: dict[str, list[int]]  # descriptors, by the HOST:PORT that was asked for
    board: int  # a descriptor
    elders: list[int]  # the pids of all old processes
    server: str  # the upstream's host that is in use
    connected: bool  # whether the old process has a control connection
    console_token: str
    lineage: tuple[int, int] = (0, 0)  # of the server; see Failover.lineage
    ready: bool = False  # whether the old process passes /readyz


def socket_key(purpose: str, address: Address) -> str:
    return f"{purpose} {address.netloc()}"


class Predecessor:
    """The new process's side."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        with link.makefile("rb") as stream:
            given = json.loads(stream.readline())
        self.bequest = Bequest(**{name: given[name] for name in Bequest._fields if name in given})
        self._sockets = {
            key: [socket.socket(fileno=each) for each in descriptors]
            for key, descriptors in self.bequest.sockets.items()
        }

    @staticmethod
    def find() -> "Predecessor | None":
        descriptor = os.environ.pop(_VARIABLE, None)
        return Predecessor(socket.socket(fileno=int(descriptor))) if descriptor else None

    def take(self, purpose: str, address: Address) -> list[socket.socket]:
        """Empty if the configuration now names another address."""
        return self._sockets.pop(socket_key(purpose, address), [])

    async def take_over(self) -> None:
        loop = asyncio.get_running_loop()
        with self._link, suppress(OSError):  # if the old process has died, go on without it
            self._link.setblocking(False)
            await loop.sock_sendall(self._link, _READY)
            await loop.sock_recv(self._link, 1)
        for unused in self._sockets.values():
            for each in unused:
                each.close()


class Successor:
    """The old process's side. Leaving the `with` block before `go` kills the new process."""

    def __init__(self, bequest: Bequest) -> None:
        """Raises OSError."""
        self._link, theirs = socket.socketpair()
        self._may_be_killed = True
        self._link.sendall(json.dumps(bequest._asdict()).encode() + b"\n")
        self._link.setblocking(False)
        sockets = [each for group in bequest.sockets.values() for each in group]
        with theirs:
            # The shell exits at once. So the new process becomes the service manager's child,
            # and its end is noticed while this one still runs.
            shell = subprocess.run(
                ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *_own_command()],
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno(), bequest.board, *sockets],
                env=os.environ | {_VARIABLE: str(theirs.fileno())},
            )
        if shell.returncode:
            raise OSError("the shell could not start another process")
        self.pid = int(shell.stdout)

    def __enter__(self) -> "Successor":
        return self

    def __exit__(self, *_: object) -> None:
        if self._may_be_killed:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._link.close()

    async def wait_until_ready(self) -> None:
        """Raises ConfigError."""
        try:
            async with asyncio.timeout(START_SECONDS):
                answer = await asyncio.get_running_loop().sock_recv(self._link, 1)
        except TimeoutError:
            raise ConfigError(f"the new process was not ready in {START_SECONDS:g} s") from None
        except OSError:
            answer = b""
        if answer != _READY:
            self._may_be_killed = False  # its pid may be another's by now
            raise ConfigError("the new process has exited; its own message says why")

    def go(self) -> None:
        self._link.send(_GO)
        self._may_be_killed = False


def _own_command() -> list[str]:
    """By the name that started this process, so that a symbolic link may lead to a new release."""
    is_program = os.access(sys.argv[0], os.X_OK) and not sys.argv[0].endswith(".py")
    return sys.argv if is_program else [sys.executable, *sys.orig_argv[1:]]
