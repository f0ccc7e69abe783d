"""What a session can ask of its link, on real sockets, with a stand-in for the session."""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import uvloop

from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.settings import Address, Settings
from pgwlm.relay import backend, channel, connection
from pgwlm.relay.listener import Listener
from pgwlm.relay.refusal import Refusal
from pgwlm.relay.upstream import Upstream
from pgwlm.session.pools import Pools
from pgwlm.session.shared import Shared
from pgwlm.wlm.manager import WorkloadManager
from tests.harness import WireClient, wait_until, wire
from tests.integration.tls_site import running_site, start_tls


class Pipe:
    """Passes bytes on, notes what it is told, and fails on the word `fault`."""

    def __init__(self, link, socket, shared, **_):
        self.link, self.socket = link, socket
        self.closed = []
        shared.sessions.append(self)

    def begin(self):
        self.link.write_client(wire.message("Z", b"I"))
        self.socket.attach(self.server_data, self.client_writable, self.server_closed)

    def client_data(self, data):
        assert b"fault" not in data
        self.socket.write(data)

    def server_data(self, data):
        if "client" not in self.closed:
            self.link.write_client(data)

    def client_closed(self):
        self.closed.append("client")

    def server_closed(self):
        self.closed.append("server")

    def client_writable(self, writable):
        pass

    def client_finished(self):
        self.link.close()
        self.socket.drop()

    drain = shut_down = crash = client_finished


class Oversight:
    connection_room = server_version = None
    committed = False

    def note_login(self, server):
        pass

    def watches(self, server):
        return True

    async def terminate(self, pid):
        raise AssertionError("the backend should have been spared")

    async def awaits_standby(self, pid):
        return self.committed


class Relay:
    """A listener on a loop of its own."""

    def __init__(self, site, tls, port=None, shared=None, **settings):
        self.tls = tls
        self.sessions = []
        self.faults = []
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        upstream = site.upstream(port, sslmode="require" if tls else "disable")
        listen = Address("127.0.0.1", 0)
        settings = Settings(upstream, listen, tls_cert=site.proxy_pem, **settings)
        stand_in = SimpleNamespace(sessions=self.sessions, pools=Pools(time.monotonic))
        self.listener = Listener(settings, shared or stand_in, Oversight())
        self.run(self.listener.start())
        self._clients = []

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(20)

    def call(self, function, *arguments):
        async def call():
            return function(*arguments)

        return self.run(call())

    def connect(self, user="alice"):
        self._clients.append(client := WireClient(self.listener.address.port))
        if self.tls:
            start_tls(client)
        client.login(user, database="test", client_connection_check_interval=0)
        return client, (self.sessions or [None])[-1]

    def close(self):
        for client in self._clients:
            client.close()
        self.run(self.listener.drain(5))
        self.run(self.listener.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        assert (self.faults, self.listener.connections) == ([], 0)


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        yield site


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def new_relay(request, site, monkeypatch, cleanup):
    monkeypatch.setattr(connection, "Session", Pipe)

    def make(**options):
        relay = Relay(site, request.param, **options)
        cleanup.callback(relay.close)
        return relay

    return make


def test_a_fault_in_a_session_loses_only_its_connection_and_it_hears_of_both_sides(new_relay):
    relay = new_relay()
    (bystander, _), (first, by_data), (second, by_timer) = (relay.connect() for _ in range(3))
    first.send(wire.query("fault"))
    relay.call(by_timer.link.call_later, 0, lambda: 1 / 0)
    for client, session in ((first, by_data), (second, by_timer)):
        assert client.read_to_end() == []
        wait_until(lambda session=session: sorted(session.closed) == ["client", "server"])
    kinds = {type(fault["exception"]) for fault in relay.faults}
    assert kinds == {AssertionError, ZeroDivisionError}
    relay.faults.clear()
    assert relay.listener.connections == 1
    assert bystander.query("SELECT 1").rows == [("1",)]


def test_a_fault_in_a_woken_waiter_costs_neither_the_slot_nor_whoever_freed_it(
    site, monkeypatch, cleanup
):
    class Faulty(connection.BackendSocket):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            write = self.write
            self.write = lambda data: 1 / 0 if b"fault" in data else write(data)

    monkeypatch.setattr(connection, "BackendSocket", Faulty)
    policy = Policy((Queue("q", query_concurrency=1),), "q")
    manager = WorkloadManager(policy, Settings(), time.monotonic())
    relay = Relay(site, False, shared=Shared(manager, time.monotonic))
    cleanup.callback(relay.close)
    holder, faulty, last = (relay.connect()[0] for _ in range(3))
    gate = site.db.gate()
    holder.send(wire.query(gate.sql))
    gate.wait()
    for count, (client, word) in enumerate([(faulty, "fault"), (last, "fine")], 1):
        client.send(wire.query(f"SELECT '{word}' FROM pg_sleep(0)"))
        wait_until(lambda count=count: manager.queues["q"].waiting == count)
    gate.open()
    assert (holder.read_until().error, faulty.read_to_end()) == (None, [])
    assert last.read_until().rows == [("fine",)]
    assert holder.query("SELECT 1 FROM pg_sleep(0)").rows == [("1",)]
    assert [type(fault["exception"]) for fault in relay.faults] == [ZeroDivisionError]
    relay.faults.clear()


def test_close_delivers_everything_to_a_reader_and_gives_up_on_others(new_relay, monkeypatch):
    relay = new_relay()
    rows = [wire.message("d", bytes(1 << 20))] * 16

    def write_and_close(session):
        for row in rows:
            session.link.write_client(row)
        session.drain()

    reader, session = relay.connect()
    relay.call(write_and_close, session)
    assert len(reader.read_to_end()) == len(rows)

    monkeypatch.setattr(channel, "LINGER", 0.05)
    _, session = relay.connect()
    relay.call(write_and_close, session)
    wait_until(lambda: sorted(session.closed) == ["client", "server"])


def test_after_shut_server_the_last_answer_still_arrives(new_relay):
    relay = new_relay()
    client, session = relay.connect()
    server = session.socket
    client.query("SET client_connection_check_interval = 0")  # or it may end the statement
    relay.call(lambda: (server.write(wire.query("SELECT 1")), server.shut()))
    assert client.read_until().rows == [("1",)]
    wait_until(lambda: session.closed == ["server"])


def test_what_the_server_said_before_closing_waits_while_reading_is_paused(site, new_relay):
    relay = new_relay()
    client, session = relay.connect()
    relay.call(session.socket.set_reading, False)
    assert site.db.value("SELECT pg_terminate_backend(%s, 20000)", [client.pid])
    assert client.is_silent()
    relay.call(session.socket.set_reading, True)
    assert client.read().fields["C"] == "57P01"


def test_a_hang_up_is_seen_after_a_write_while_reading_is_paused(new_relay):
    relay = new_relay()
    client, session = relay.connect()
    relay.call(session.link.read_client, False)
    client.send(wire.query("SELECT 1"))
    assert not relay.call(session.link.client_has_left)
    client.close()
    assert not relay.call(session.link.client_has_left)  # it might have shut one side only
    relay.call(session.link.write_client, wire.message("S", b"a\0b\0"))
    wait_until(lambda: relay.call(session.link.client_has_left))


def test_both_legs_send_at_once_and_probe_for_dead_peers(new_relay):
    _, session = new_relay().connect()
    for leg in (session.link.client, session.link.backend.channel):
        raw = leg.transport.get_extra_info("socket")
        assert raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert raw.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_backend_that_has_committed_is_spared_only_on_request(site, new_relay):
    relay = new_relay()
    relay.listener.oversight.committed = True
    gate = site.db.gate()
    client, session = relay.connect()
    client.send(wire.query(gate.sql))
    gate.wait()
    settled, tried = threading.Event(), Future()
    relay.call(session.socket.cancel, True, settled.set)
    relay.call(session.socket.terminate, tried.set_result)
    assert settled.wait(20) and tried.result(20)
    assert client.is_silent()
    relay.call(session.socket.cancel, False, settled.set)
    assert client.read_until().sqlstate == "57014"


def test_a_cancel_settles_or_costs_the_backend_within_a_bound(
    site, new_relay, tcp_relay, monkeypatch
):
    network = tcp_relay(site.cluster.port)
    relay = new_relay(port=network.port)
    _, session = relay.connect()
    monkeypatch.setattr(backend, "CANCEL_CONNECT_TIMEOUT", 0.5)
    monkeypatch.setattr(backend, "CANCEL_SETTLE_TIMEOUT", 0.1)
    network.stall()
    settled = threading.Event()
    relay.call(session.socket.cancel, False, settled.set)
    if relay.tls:  # the handshake never ended, so nothing was sent
        assert settled.wait(20)
        assert session.closed == []
    else:
        wait_until(lambda: session.closed == ["server"])
        assert not settled.is_set()


def test_a_cancel_for_no_session_goes_to_the_hook(new_relay):
    relay = new_relay()
    client, _ = relay.connect()
    seen = []

    async def note(request):
        seen.append((request.pid, request.key))

    relay.listener.on_unknown_cancel = note
    client.key = client.key[:4] + b"other"
    client.cancel()
    assert seen == [(client.pid, b"other")]


@pytest.mark.parametrize("new_relay", [True], indirect=True)
def test_the_keys_from_a_login_open_a_replica_as_that_client(site, new_relay, cleanup):
    replica = cleanup.enter_context(site.cluster.replica())
    replica.configure(hba=["host all hashed 127.0.0.1/32 md5"])
    wait_until(lambda: "reloading configuration" in replica.log())
    relay = new_relay(replica=(replica.url(),))

    async def ask(link):
        upstream = Upstream.from_url(replica.url())
        other = await backend.log_in(upstream, link.startup, link.credentials.authenticate)
        try:
            return await other.ask(b"SELECT session_user, pg_is_in_recovery()")
        finally:
            other.channel.close()

    for user in ("alice", "hashed"):
        link = relay.connect(user)[1].link
        assert relay.run(ask(link)) == [user.encode(), b"t"]
        assert wire.PASSWORD not in repr(vars(link.credentials))

    link = relay.connect()[1].link
    site.db.execute(f"ALTER ROLE alice PASSWORD '{wire.PASSWORD}'")  # a new salt
    verifier = "SELECT rolpassword FROM pg_authid WHERE rolname = 'alice'"
    wait_until(lambda: replica.sql(verifier) == site.db.value(verifier))
    with pytest.raises(Refusal, match="not the one"):
        relay.run(ask(link))
