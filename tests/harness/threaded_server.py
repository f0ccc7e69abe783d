"""What the stand-ins for servers and networks have in common."""

import socket
from contextlib import suppress

from pgwlm.cli.sandbox.host import LOOPBACK
from tests.harness.waiting import background


class ThreadedServer:
    """Listens on a free loopback port, and calls `serve` in a thread for each connection."""

    def __init__(self):
        self.accepted = 0
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        background(self._accept)

    def serve(self, client):
        raise NotImplementedError

    def close(self):
        with suppress(OSError):  # closed already
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                background(self.serve, client)
