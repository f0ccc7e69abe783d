"""A stand-in for Neon's endpoint, in front of a loopback port. It has no TLS."""

import itertools
import socket
import threading
import time
from contextlib import suppress

from pgwlm.cli.sandbox.host import LOOPBACK
from tests.harness import wire
from tests.harness.threaded_server import ThreadedServer
from tests.harness.waiting import PATIENCE, background

_CANCEL = wire.cancel_request(b"")[4:]
_KNOWN_PARAMETERS = (b"user", b"database", b"application_name", b"options")
_REFUSAL = wire.query(
    "ROLLBACK; DO $$BEGIN RAISE internal_error USING MESSAGE ="
    " 'Received HTTP code 400: Neon only supports being given plaintext passwords'; END$$"
)


class Gateway(ThreadedServer):
    """Makes up cancel keys, drops most startup parameters, and is late with cancels.

    With `refuses_verifiers`, a transaction that sent a hashed password fails at its commit.
    """

    def __init__(self, target_port):
        self.refuses_verifiers = False
        self.cancel_delay = 0.0
        self.heard = bytearray()  # all that clients have sent
        self.passes_cancels = threading.Event()
        self.passes_cancels.set()
        self._target = (LOOPBACK, target_port)
        self._pids = itertools.count(0xF000_0000)  # negative, as half of Neon's are
        self._real_keys = {}
        self.cancels = []
        super().__init__()

    def pass_cancels_on(self):
        """Returns once those that were held back have landed."""
        self.passes_cancels.set()
        for cancel in self.cancels:
            cancel.result(PATIENCE)

    def serve(self, client):
        with client, client.makefile("rb") as requests, suppress(OSError, EOFError):
            while (packet := _read(requests, 4)) in (wire.SSL_REQUEST, wire.GSSENC_REQUEST):
                client.sendall(b"N")
            if packet[4:8] == _CANCEL:
                self.cancels.append(background(self._cancel, self._real_keys[packet[8:]]))
                return
            with socket.create_connection(self._target) as server:
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                server.sendall(_with_known_parameters(packet))
                background(self._pass_replies, server, client)
                try:
                    self._pass_requests(requests, server)
                finally:
                    server.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self, requests, server):
        sent_verifier = False
        while request := _read(requests, 5):
            self.heard += request
            sent_verifier |= b"SCRAM-SHA-256$" in request
            if self.refuses_verifiers and sent_verifier and request[5:].startswith(b"COMMIT"):
                request, sent_verifier = _REFUSAL, False
            server.sendall(request)

    def _pass_replies(self, server, client):
        with server.makefile("rb") as replies, suppress(OSError, EOFError):
            while reply := _read(replies, 5):
                if reply[:1] == b"K":
                    key = next(self._pids).to_bytes(4) + b"fake"
                    self._real_keys[key], reply = reply[5:], wire.message("K", key)
                client.sendall(reply)
        client.shutdown(socket.SHUT_RDWR)

    def _cancel(self, key):
        time.sleep(self.cancel_delay)
        self.passes_cancels.wait(PATIENCE)
        with socket.create_connection(self._target) as server:
            server.sendall(wire.cancel_request(key))
            server.recv(1)


def _with_known_parameters(startup):
    fields = startup[8:-2].split(b"\0")
    pairs = zip(fields[::2], fields[1::2], strict=True)
    known = b"".join(b"%s\0%s\0" % pair for pair in pairs if pair[0] in _KNOWN_PARAMETERS)
    return wire.message("", startup[4:8] + known + b"\0")


def _read(stream, header_size):
    """One whole message, whose header ends with its length."""
    header = stream.read(header_size)
    if len(header) < header_size:
        raise EOFError
    return header + stream.read(int.from_bytes(header[-4:]) - 4)
