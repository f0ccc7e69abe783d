"""Clients that leave: their work stops only where no effect can be lost."""

import signal
import socket
import struct
from contextlib import suppress

import psutil
import pytest

from tests.harness import background, wait_until, wire

ONE_SLOT = 'wait_notice_after = "1100ms"\n[[queue]]\nname = "q"\nquery_concurrency = 1\n'
INSERT = "INSERT INTO t VALUES (1)"
SCHEMA = """
CREATE FUNCTION note() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING 1';
CREATE FUNCTION sign(text) RETURNS int LANGUAGE sql AS 'SELECT note()';
CREATE VIEW noting AS SELECT note();
CREATE TABLE locked AS SELECT 1 AS n"""


def leave(client, way):
    if way == "reset":
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    elif way == "terminate":
        client.send(wire.TERMINATE)
    client.close()


def is_alone(p):
    return p.metric("pgwlm_connections") == 0


def test_a_running_write_ends_as_it_would_directly(db, proxy, table):
    db.execute(SCHEMA)
    p = proxy(ONE_SLOT.replace("= 1\n", "= 9\n"))
    requests = [
        wire.query("INSERT INTO t SELECT n FROM locked"),
        wire.extended("INSERT INTO t SELECT n FROM locked") + wire.SYNC,
        wire.query("SELECT note() FROM locked"),
        wire.query("SELECT sign('a'::text) FROM locked"),
        wire.query("SELECT * FROM noting, locked"),
        wire.query("BEGIN; INSERT INTO t SELECT n FROM locked; COMMIT"),
        wire.query("BEGIN; INSERT INTO t SELECT n FROM locked") + wire.query("COMMIT"),
    ]
    with db.connect() as locker, locker.transaction():
        locker.execute("LOCK locked")
        for count, request in enumerate(requests, 1):
            client = p.wire()
            client.send(request)
            wait_until(lambda count=count: len(db.active("locked")) == count)
            leave(client, ("close", "terminate", "reset")[count % 3])
        # These are judged in turn, so the writes have been by the time the read is cancelled.
        reader = p.wire()
        reader.send(wire.query("SELECT n AS last FROM locked"))
        wait_until(lambda: db.active("AS last"))
        reader.close()
        p.wait_for_metric("pgwlm_queries_total", 1, outcome="disconnected")
    wait_until(lambda: is_alone(p))
    assert table() == len(requests)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT random(), pg_sleep(600)",
        "SELECT 1; SELECT pg_sleep(600)",
        "BEGIN; INSERT INTO t SELECT 1 FROM pg_sleep(600)",
    ],
)
def test_work_that_can_leave_nothing_stops_before_its_slot_is_reused(db, proxy, table, sql):
    p = proxy(ONE_SLOT)
    doomed = p.wire()
    doomed.send(wire.query(sql))
    wait_until(lambda: db.active("pg_sleep(600)"))
    look = "SELECT count(*), pg_sleep(0) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    following = background(p.connect().execute, look)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    doomed.close()
    assert following.result().fetchone()[0] == 0
    assert (table(), p.metric("pgwlm_queries_total", outcome="disconnected")) == (0, 1)


def test_an_endless_result_that_nobody_reads_stops_as_it_would_directly(db, proxy):
    db.execute("CREATE FUNCTION one() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'")
    p = proxy(ONE_SLOT)
    client = p.wire()
    client.send(wire.query("SELECT one(), repeat('x', 999), generate_series(1, 1e12::int8)"))
    client.read_until("D")
    client.close()
    wait_until(lambda: is_alone(p))


def test_a_write_that_is_sent_and_left_goes_to_the_front_of_its_line(db, proxy, gate, table):
    p = proxy(ONE_SLOT)
    gate.hold(p.connect())
    earlier = background(p.connect().execute, "SELECT count(*), pg_sleep(0) FROM t")
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    for sql in (INSERT, "SELECT n FROM t"):
        client = p.wire()
        client.send(wire.query(sql), wire.TERMINATE)
        client.close()
    p.wait_for_metric("pgwlm_queries_total", 1, outcome="disconnected")
    gate.open()
    assert earlier.result().fetchone()[0] == 1
    assert "never ran" not in p.settled_log()


def test_a_write_whose_client_gave_up_waiting_never_runs(proxy, gate, table):
    p = proxy(ONE_SLOT)
    held = gate.hold(p.connect())
    ways = {way: p.wire() for way in ("30 MB", "close", "reset", "terminate", "1 MB")}
    for client in ways.values():
        client.send(wire.query(INSERT))
    for way, client in ways.items():
        client.read_until("N")
        if way.endswith("MB"):
            client.socket.settimeout(0.5)
            with suppress(TimeoutError):
                client.send(wire.query(f"{INSERT} -- {'x' * 1000}") * 1000 * int(way.split()[0]))
        leave(client, way)
        if way == "30 MB":  # its end-of-file is stuck behind its data, so only a probe can tell
            p.wait_for_metric("pgwlm_queries_total", 1, outcome="disconnected")
    gate.open()
    held.result()
    p.wait_for_metric("pgwlm_queries_total", len(ways), outcome="disconnected")
    assert (table(), p.settled_log().count("its client gave up waiting")) == (0, len(ways))


@pytest.mark.parametrize("way", ["close", "reset"])
def test_nor_does_it_run_if_its_slot_comes_free_in_the_same_instant(db, proxy, gate, table, way):
    p = proxy(ONE_SLOT)
    held, client = gate.hold(p.connect()), p.wire()
    client.send(wire.query(INSERT))
    client.read_until("N")
    p.signal(signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(p.pid).status() == psutil.STATUS_STOPPED)
        leave(client, way)
        gate.open()
        wait_until(lambda: not db.active(gate.sql))
    finally:
        p.signal(signal.SIGCONT)
    held.result()
    p.wait_for_metric("pgwlm_connections", 1)
    assert (table(), p.settled_log().count("its client gave up waiting")) == (0, 1)


@pytest.mark.parametrize("must_wait", [False, True])
def test_a_client_that_shuts_its_sending_side_gets_its_replies(proxy, gate, table, must_wait):
    p = proxy(ONE_SLOT)
    if must_wait:
        gate.hold(p.connect())
    client = p.wire()
    slow = wire.query("SELECT 7 FROM pg_sleep(0.3)")
    client.send(slow, wire.query("BEGIN"), wire.query(INSERT), wire.query("COMMIT"))
    client.socket.shutdown(socket.SHUT_WR)
    if must_wait:
        client.read_until("N")
    gate.open()
    assert (client.read_to_end().tags.replace("S", ""), table()) == ("TDCZCZCZCZ", 1)


def test_a_copy_that_is_cut_short_loads_nothing_and_a_whole_one_loads_all(proxy, table):
    p = proxy(ONE_SLOT)
    for ending in (b"", wire.COPY_DONE):
        client = p.wire()
        client.send(wire.query("COPY t FROM STDIN"))
        client.read_until("G")
        client.send(wire.copy_data("1\n" * 50_000) * 40, ending)
        client.close()
        wait_until(lambda: is_alone(p))
    assert table() == 2_000_000


def test_in_observe_mode_nothing_of_a_dead_clients_is_cancelled(db, proxy):
    p = proxy(ONE_SLOT, "--observe")
    client = p.wire()
    client.send(wire.query("SELECT pg_sleep(0.5)"))
    client.close()
    p.wait_for_metric("pgwlm_queries_total", 1, outcome="completed")
