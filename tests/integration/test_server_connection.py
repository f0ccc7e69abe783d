"""The proxy when the server is slow, odd, gone or moved, and when it is itself told to stop."""

import queue
import signal
import socket
import struct
from contextlib import suppress

import psycopg
import pytest

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.cluster import connection_url
from tests.harness import CONTROL_ROLE, PASSWORD, WireClient, wait_until, wire
from tests.harness.programs import run
from tests.harness.threaded_server import ThreadedServer

ONE_SLOT = '[[queue]]\nname = "main"\nquery_concurrency = 1\n'
READY = wire.message("Z", b"I")


class MockServer(ThreadedServer):
    """Logs in user `keyN` with a cancel key of N bytes. A query that says `forever` hangs."""

    def __init__(self):
        self.cancels = queue.Queue()
        self.running = queue.Queue()
        self.refuses_check_interval = False
        super().__init__()

    def serve(self, peer):
        with peer, peer.makefile("rb") as stream, suppress(OSError, struct.error):

            def body():
                return stream.read(struct.unpack("!I", stream.read(4))[0] - 4)

            if (packet := body()) == wire.SSL_REQUEST[4:]:
                peer.sendall(b"N")
                packet = body()
            if packet.startswith(wire.cancel_request(b"")[4:]):
                self.cancels.put(packet[4:])
                return
            fields = packet[4:].split(b"\0")
            user = fields[fields.index(b"user") + 1]
            if not user.startswith(b"key"):
                return
            if self.refuses_check_interval and b"client_connection_check_interval" in fields:
                text = b'Minvalid value for parameter "client_connection_check_interval"\0\0'
                peer.sendall(wire.message("E", b"SFATAL\0C22023\0" + text))
                return
            size = int(user[3:])
            key = wire.message("K", (1000 + size).to_bytes(4) + b"k" * size) if size else b""
            peer.sendall(wire.message("R", bytes(4)) + key + READY)
            while tag := stream.read(1):
                sql = body()
                if tag == b"Q" and b"forever" in sql:
                    self.running.put(peer)
                elif tag in b"QS":
                    peer.sendall(READY)


@pytest.fixture
def mock(cleanup):
    server = MockServer()
    cleanup.callback(server.close)
    return server


def test_keys_of_every_length_cancel_and_an_absent_key_stays_absent(proxy, mock):
    p = proxy(via=mock, ready=False)
    assert "K" not in p.wire(login=False).login("key0").tags
    for size in (4, 32, 256):
        client = p.wire(f"key{size}", version=3 << 16 | 2)
        assert client.key[4:] == b"k" * size
        client.send(wire.query("SELECT forever()"))
        backend = mock.running.get(timeout=20)
        client.cancel()
        while mock.cancels.get(timeout=20) != client.key:  # earlier ones may have been repeated
            pass
        backend.sendall(wire.message("E", b"SERROR\0C57014\0Mcancelled\0\0") + READY)
        assert client.read_until().sqlstate == "57014"

    # As a server on Windows does.
    mock.refuses_check_interval = True
    with pytest.raises(ConnectionRefusedError, match="client_connection_check_interval"):
        p.wire("key4")
    assert p.wire("key4").pid == 1004


def test_a_slow_cancel_frees_the_client_and_never_hits_its_next_statement(
    db, proxy, gate, tcp_relay
):
    network = tcp_relay(db.port)
    client = proxy(via=network).wire()
    client.send(wire.query(gate.sql))
    gate.wait()
    network.connect_delay = 3
    client.cancel()
    assert gate.held(), "the cancel socket stayed open until the cancel had landed"
    network.connect_delay = 0
    gate.open()
    client.read_until()
    reply = client.query("SELECT pg_sleep(1.5)")
    assert reply.error is None


def test_the_proxy_starts_before_the_server_and_outlives_its_restart(new_db, proxy):
    db = new_db()
    db.cluster.stop()
    p = proxy(ONE_SLOT, db=db, ready=False)
    with pytest.raises(ConnectionRefusedError, match=r"57P03.*cannot reach the .* at 127.0.0.1:"):
        p.wire()
    ready = run(db.cluster.bin / "pg_isready", "-h", host.LOOPBACK, "-p", p.port)
    assert "rejecting" in ready.stdout

    db.cluster.start()
    idle, running, waiting = p.wire(), p.wire(), p.wire()
    running.send(wire.query("SELECT pg_sleep(600)"))
    p.wait_for_metric("pgwlm_queue_running", 1, queue="main")
    waiting.send(wire.query("SELECT pg_sleep(600)"))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    db.cluster.restart()
    assert [each.read_to_end().sqlstate for each in (idle, running, waiting)] == ["57P01"] * 3
    assert p.wire().query("SELECT count(*) FROM generate_series(1, 3)").rows == [("3",)]


def test_a_reload_moves_the_listener_and_the_upstream(db, new_db, proxy, tcp_relay, cleanup):
    def config(listen, upstream_port):
        upstream = connection_url(upstream_port, CONTROL_ROLE, db.name, PASSWORD)
        return f'listen = "{listen}"\nupstream = "{upstream}"\n'

    p = proxy(config("127.0.0.1:0", db.port), env={"PGWLM_LISTEN": "", "PGWLM_UPSTREAM": ""})
    old, first_port = p.wire(), p.port

    taken = cleanup.enter_context(socket.create_server((host.LOOPBACK, 0))).getsockname()[1]
    assert not p.reload(config(f"127.0.0.1:{taken}", db.port))
    cleanup.enter_context(socket.create_server(("127.0.0.2", first_port)))
    assert not p.reload(config(f"127.0.0.2:{first_port}", db.port))
    assert not p.reload(config(f"0.0.0.0:{first_port}", db.port))
    assert "allow_from" in p.log()
    p.wire().close()

    p.port = host.free_port()
    assert p.reload(config(f"127.0.0.1:{p.port}", db.port))
    with pytest.raises(ConnectionRefusedError):
        WireClient(first_port)
    assert old.query("SELECT 1").rows == [("1",)]

    busy = p.wire()
    busy.query("BEGIN")
    network = tcp_relay(new_db().port)
    assert p.reload(config(f"127.0.0.1:{p.port}", network.port))
    assert old.read_to_end().sqlstate == "57P01"
    assert busy.query("COMMIT").error is None
    moved = p.wire()
    network.cut()
    assert moved.read_to_end().rows == []


def test_sigterm_ends_idle_and_waiting_sessions_and_lets_work_finish(db, proxy, gate):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(
        ONE_SLOT + '[[queue]]\nname = "other"\nquery_group = ["other"]\nquery_concurrency = 1'
    )
    idle, waiting, running, in_transaction = (p.wire() for _ in range(4))
    cancelled = p.wire(query_group="other")
    logging_in = p.wire(login=False)
    logging_in.send(wire.startup(user="alice", database=db.name))
    logging_in.read()
    p.wire(login=False)  # a socket that never speaks must not hold up the exit
    in_transaction.query("BEGIN; INSERT INTO t VALUES (1)")
    running.send(wire.query(f"INSERT INTO t SELECT 2 FROM {gate.call}"))
    cancelled.send(wire.query(f"INSERT INTO t SELECT 3 FROM {gate.call}"))
    gate.wait(2)
    waiting.send(wire.query("INSERT INTO t VALUES (4)"))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")

    p.signal(signal.SIGTERM)
    assert [each.read_to_end().sqlstate for each in (idle, waiting)] == ["57P01"] * 2
    assert logging_in.read_to_end().sqlstate == "57P03"
    with pytest.raises(psycopg.OperationalError, match="pgwlm is shutting down"):
        p.connect()
    cancelled.cancel()
    assert cancelled.read_until().sqlstate == "57014"
    gate.open()
    assert running.read_until().error is None
    assert in_transaction.query("COMMIT").error is None
    assert p.process.wait(10) == 0
    assert db.rows("SELECT n FROM t ORDER BY n") == [(1,), (2,)]


def test_at_the_drain_deadline_work_is_stopped_and_nothing_is_orphaned(db, proxy, gate):
    p = proxy('drain_timeout = "200ms"\ncancel_grace = "500ms"')
    options = "-c client_connection_check_interval=0"
    running, not_reading = p.wire(options=options), p.wire(options=options)
    running.send(wire.query(gate.sql))
    gate.wait()
    not_reading.send(wire.query("SELECT repeat('x', 1000), generate_series(1, 10000000)"))
    stuck = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"
    wait_until(lambda: db.value(stuck))
    assert p.stop(20) == 0
    assert running.read_to_end().sqlstate in ("57P01", "57014")
    wait_until(lambda: not db.rows("SELECT 1 FROM pg_stat_activity WHERE usename = 'alice'"))


def test_no_statement_outlives_a_killed_proxy(proxy, gate):
    p = proxy()
    p.wire().send(wire.query(gate.sql))
    gate.wait()
    p.signal(signal.SIGKILL)
    gate.wait(0)
