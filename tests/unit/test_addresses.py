"""Names that resolve slowly, or to an address that is silent."""

import asyncio
import socket
import threading

import pytest
import uvloop

from pgwlm.relay.addresses import look_up, try_each
from pgwlm.relay.upstream import Upstream


def resolving(monkeypatch, addresses_of):
    def getaddrinfo(host, *_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in addresses_of(host)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def test_names_whose_lookups_hang_take_a_thread_each_and_delay_no_other(monkeypatch):
    asked, released = [], threading.Event()

    def addresses_of(host):
        asked.append(host)
        if host.startswith("lost"):
            released.wait()
        return ["127.0.0.1"]

    async def work():
        for number in [*range(40)] * 2:
            with pytest.raises(TimeoutError):
                await look_up(f"lost{number}", 0.001)
        return await look_up("primary", 20)

    resolving(monkeypatch, addresses_of)
    try:
        assert uvloop.run(work()) == ["127.0.0.1"]
    finally:
        released.set()
    assert len(asked) == len(set(asked))


def test_a_silent_address_does_not_keep_a_login_from_the_next(monkeypatch):
    async def work(port):
        server = await asyncio.start_server(lambda _, out: out.write(b"N"), "127.0.0.1", port)
        upstream = Upstream.from_url(f"postgresql://two:{port}/?connect_timeout=1", {})
        channel = await upstream.connect(tls=True)
        channel.abort()
        server.close()
        return channel.host

    resolving(monkeypatch, lambda _: ["127.0.0.2", "127.0.0.1"])
    with socket.create_server(("127.0.0.2", 0)) as silent:
        assert uvloop.run(work(silent.getsockname()[1])) == "127.0.0.1"


def test_the_error_is_that_of_the_address_where_a_server_answered():
    async def dial(address):
        raise ConnectionError("no TLS") if address == "used" else ConnectionRefusedError(111, "")

    with pytest.raises(ConnectionError, match="no TLS"):
        uvloop.run(try_each(["used", "unused"], dial, 20))
