"""A network that misbehaves on request, in front of a loopback port."""

import socket
import threading
import time
from contextlib import suppress

from pgwlm.cli.sandbox.host import LOOPBACK
from tests.harness.threaded_server import ThreadedServer
from tests.harness.waiting import background


class TcpRelay(ThreadedServer):
    """`delay` holds back every chunk, and `connect_delay` every new connection, by seconds."""

    def __init__(self, target_port):
        self.delay = 0.0
        self.connect_delay = 0.0
        self.refusing = False
        self.target_port = target_port
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = set()
        super().__init__()

    def stall(self):
        """Nothing passes, and nobody is told."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        """Ends the open connections. New ones still work, unless `refusing` is set."""
        for each in self._sockets.copy():
            _shut(each)

    def close(self):
        super().close()
        self.cut()
        self.resume()

    def serve(self, client):
        with client, suppress(OSError):
            if self.refusing:
                return
            time.sleep(self.connect_delay)
            with socket.create_connection((LOOPBACK, self.target_port)) as server:
                self._sockets |= {client, server}
                answers = background(self._pump, server, client)
                self._pump(client, server)
                answers.result()
                self._sockets -= {client, server}

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                time.sleep(self.delay)
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _shut(sink, socket.SHUT_WR)


def _shut(connection, how=socket.SHUT_RDWR):
    with suppress(OSError):
        connection.shutdown(how)
