"""Takes connections from listening sockets.

The event loop's own server can't do this job: out of descriptors, it closes every waiting
connection without a word, cancel requests included.
"""

import asyncio
import errno
import socket
from collections.abc import Callable

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Address
from pgwlm.relay import descriptors
from pgwlm.relay.refusal import network_cause

BACKLOG = 4096
_PER_TURN = 16  # then the sessions get the loop back
_PAUSE = 0.01


async def bind(address: Address, flag: str) -> list[socket.socket]:
    """A listening socket for each address that the host's name has. Raises ConfigError."""
    loop = asyncio.get_running_loop()
    try:
        server = await loop.create_server(asyncio.Protocol, *address, start_serving=False)
        sockets = [each.dup() for each in server.sockets]
        server.close()
        for each in sockets:
            each.listen(BACKLOG)
    except OSError as error:
        action = "serve HTTP" if flag == "http" else flag
        taken = error.errno == errno.EADDRINUSE
        stop = ", or stop the program that has this one (perhaps another pgwlm)" if taken else ""
        raise ConfigError(
            f"cannot {action} on {address.netloc()}: {network_cause(error)}. "
            f"Choose another address with --{flag}{stop}."
        ) from error
    return sockets


class Acceptor:
    def __init__(
        self,
        sockets: list[socket.socket],
        accepted: Callable[[socket.socket], None],
        short_of_descriptors: Callable[[], None],
    ) -> None:
        self.sockets = sockets
        self._accepted = accepted
        self._short_of_descriptors = short_of_descriptors
        self._loop = asyncio.get_running_loop()
        self._resume()

    def close(self) -> None:
        self._pause()
        while self.sockets:
            self.sockets.pop().close()

    def _resume(self) -> None:
        for each in self.sockets:
            each.setblocking(False)
            self._loop.add_reader(each, self._accept, each)

    def _pause(self) -> None:
        for each in self.sockets:
            self._loop.remove_reader(each)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_PER_TURN):
            try:
                client, _ = listening.accept()
            except OSError as error:  # usually, that nobody else is waiting
                if error.errno in descriptors.EXHAUSTED:
                    self._slow_down()
                return
            short = descriptors.is_among_the_last(client.fileno())
            self._accepted(client)
            if short:
                self._slow_down()
                return

    def _slow_down(self) -> None:
        """The others wait in the kernel's backlog, where they need no descriptor."""
        self._pause()
        self._loop.call_later(_PAUSE, self._resume)
        self._short_of_descriptors()
