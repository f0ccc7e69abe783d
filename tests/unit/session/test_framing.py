"""Bytes pass unchanged, however they are cut up, and no faster than the other side takes them."""

import pytest

from pgwlm.session.replication import ReplicationSession
from tests.harness import wire
from tests.harness.wire import COPY_DONE, FLUSH, SYNC, copy_data, extended
from tests.unit.conversation import Client, World

FIVE_ROWS = "D:1 D:2 D:3 D:4 D:5"
LONG = "x" * (3 << 20)


@pytest.mark.parametrize("length", [0, 3, 1 << 31])
def test_an_impossible_length_ends_the_session(start, length):
    _, client = start()
    assert client.send(b"Q" + length.to_bytes(4)) == "E:08P01"
    assert client.closed
    assert client.backend.ran == []


def test_a_notice_never_lands_inside_a_row(start):
    _, client = start()
    for cut in range(1, 100):
        client.session.client_data(wire.query("SELECT n FROM many"))
        while client.backend.step():
            pass
        client.socket.deliver(cut)
        client.session.notify("hello")
        replies = client.read().split()
        replies.remove("N")
        assert " ".join(replies) == f"T {FIVE_ROWS} C Z:I"


def test_messages_may_come_a_byte_at_a_time(start):
    _, client = start()
    request = extended("SELECT n FROM many") + SYNC
    del client.socket.received[:]
    replies = [client.send(request[at : at + 1]) for at in range(len(request))]
    assert " ".join(filter(None, replies)) == f"1 2 {FIVE_ROWS} C Z:I"
    assert client.socket.received.replace(FLUSH, b"") == request


def test_a_message_too_long_to_analyse_waits_for_a_slot_and_then_streams(start):
    world, client = start()
    world.occupy()
    request = wire.query(f"SELECT '{LONG}'")
    assert client.send(request[:10_000]) + client.send(request[10_000 : 5 << 19]) == ""
    assert not client.reading
    assert b"xxx" not in client.socket.received
    world.release()
    assert client.reading
    assert client.socket.received.endswith(request[: 5 << 19])
    assert client.send(request[5 << 19 :]) == "T D:1 C Z:I"


def test_the_rest_of_a_long_message_is_dropped_with_its_refusal(start):
    world, client = start()
    world.occupy()
    request = wire.query(f"SELECT '{LONG}'")
    client.send(request[:10_000])
    client.cancel()
    assert client.send(request[10_000:], "SHOW jit") == "E:57014 Z:I T D:on C Z:I"
    assert b"xxx" not in client.socket.received


def test_copy_data_outside_a_copy_is_ignored(start):
    _, client = start()
    stray = copy_data(LONG)
    assert client.send(COPY_DONE, stray[:5000]) == ""
    assert client.send(stray[5000:], "SELECT 1") == "T D:1 C Z:I"


@pytest.mark.parametrize(
    ("opening", "closing", "first"),
    [
        (wire.query("COPY t FROM STDIN"), b"", "G"),
        (extended("COPY t FROM STDIN") + SYNC, SYNC, "1 2 G"),
    ],
    ids=["simple", "extended"],
)
@pytest.mark.parametrize(
    ("data", "replies", "rows"),
    [
        (copy_data(1) + FLUSH + copy_data(2) + COPY_DONE, "C Z:I", [1, 2]),
        (copy_data(1) + wire.copy_fail("no"), "E:57014 Z:I", []),
        (copy_data(1) + copy_data("bad") + COPY_DONE, "E:42703 Z:I", []),
    ],
    ids=["done", "given up", "bad row"],
)
def test_a_copy_gets_one_ready_for_query(start, opening, closing, first, data, replies, rows):
    world, client = start()
    assert client.send(opening) == first
    assert world.slots_in_use() == 1
    assert client.send(data, closing) == replies
    assert world.server.rows() == rows
    assert client.send("SELECT 1") == "T D:1 C Z:I"


def test_a_copy_may_fail_while_its_client_is_still_sending(start):
    world, client = start()
    assert client.send(extended("COPY t FROM STDIN"), SYNC, copy_data("bad")) == "1 2 G E:42703"
    assert client.send(copy_data(1), COPY_DONE, SYNC) == "Z:I"
    assert world.server.writes == []


def test_replies_are_read_no_faster_than_the_client_takes_them(start):
    _, client = start()
    client.session.client_writable(False)
    assert client.send("SELECT n FROM many") == ""
    client.session.client_writable(True)
    assert client.read() == f"T {FIVE_ROWS} C Z:I"


def test_nothing_is_sent_to_a_server_that_is_not_reading(start):
    _, client = start()
    client.socket.set_writable(False)
    assert (client.send("SELECT 1"), client.reading, client.backend.ran) == ("", False, [])
    client.socket.set_writable(True)
    assert (client.read(), client.reading) == ("T D:1 C Z:I", True)


@pytest.mark.parametrize("ending", ["drain", "shut_down", "client_closed"])
def test_a_replication_connection_passes_unchanged_and_takes_no_slot(ending):
    world = World()
    world.occupy()
    client = Client(world)
    session = client.session = ReplicationSession(client, client.socket)
    session.begin()
    assert client.send("INSERT INTO t VALUES (1)") == "Z:I C Z:I"
    session.client_writable(False)
    assert client.send("SELECT slow") == ""
    assert client.cancel()
    session.client_writable(True)
    assert client.read() == "T E:57014 Z:I"
    session.client_finished()
    assert client.socket.is_shut
    getattr(session, ending)()
    client.socket.receive(wire.message("Z", b"I"))
    farewell = "" if ending == "client_closed" else "E:57P01"
    assert (client.send("SELECT 1"), client.closed) == (farewell, True)


@pytest.mark.parametrize("streams", [True, False])
def test_a_drain_ends_a_stream_between_messages_and_lets_other_commands_finish(streams):
    client = Client(World())
    written = []
    client.write_client = written.append
    session = client.session = ReplicationSession(client, client.socket)
    session.begin()
    session.client_data(wire.query("SELECT slow"))
    first = wire.message("W" if streams else "H", bytes(3)) + copy_data(b"one")
    rest = copy_data(b"two") + COPY_DONE + wire.message("Z", b"I")
    for byte in first[:-1]:
        client.socket.receive(bytes([byte]))
    session.drain()
    client.socket.receive(first[-1:] + rest)
    assert b"".join(written[1:-1]) == (first if streams else first + rest)
    assert b"57P01" in written[-1] and client.closed
