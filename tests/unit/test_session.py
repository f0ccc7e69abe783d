import random

import pytest

from pgwlm.wire.inbox import Inbox
from pgwlm.wire.messages import ProtocolError
from tests.harness import wire
from tests.unit.conversation import ROW, World, converse, split_messages


def test_random_conversations_stay_framed_end_and_leak_nothing():
    for seed in range(300):
        converse(random.Random(seed).randbytes(160))


@pytest.mark.parametrize("length", [0, 3, 1 << 31])
def test_an_impossible_length_is_a_protocol_error(length):
    inbox = Inbox()
    inbox.add(b"Q" + length.to_bytes(4))
    with pytest.raises(ProtocolError):
        inbox.message_size(0)


def test_a_notice_never_lands_inside_a_row():
    stream = ROW * 3 + wire.message("C", b"DONE\0") + wire.message("Z", b"I")
    for cut in range(1, len(stream)):
        link = World().links[0]
        link.session.client_data(wire.query("SHOW all"))
        link.server_data(stream[:cut])
        link.session.notify("hello")
        link.server_data(stream[cut:])
        tags = "".join(tag for tag, _ in split_messages(link.to_client))
        assert (tags.replace("N", ""), tags.count("N")) == ("DDDCZ", 1)


def test_a_message_too_long_to_analyse_streams_through_unchanged():
    world = World()
    link = world.links[0]
    request = wire.query("SELECT '" + "x" * (3 << 20) + "'")
    for at in range(0, len(request), 1 << 16):
        link.session.client_data(request[at : at + (1 << 16)])
        assert link.session._gate.reader.inbox.size() == 0
    assert link.backend.received == request
    assert link.session.client.query.statement.kind == "unknown"


@pytest.mark.parametrize("reads_ahead_of_it", [0, 3])
def test_a_hang_up_that_the_loop_has_yet_to_report_stops_a_waiting_statement(reads_ahead_of_it):
    world = World()
    holder, waiter, _ = world.links
    for link in (holder, waiter):
        link.session.client_data(wire.query("INSERT INTO t VALUES (1)"))
    world.pass_time(0.9)
    world.pass_time(0.09)
    world.now += 0.1
    waiter.client_has_input = lambda: True
    holder.step_server(1 << 20)
    for _ in range(reads_ahead_of_it):
        waiter.session.client_data(wire.query("INSERT INTO t VALUES (2)"))
        world.pass_time(0.001)
    waiter.leave()
    world.pass_time(0.001)
    world.settle()
    assert waiter.closed
    assert b"INSERT" not in waiter.backend.received
    assert not world.manager.live


def test_a_commit_sent_with_a_terminate_runs_although_its_cursor_once_waited():
    def answer(link):
        for _ in range(100):
            link.step_server(1 << 20)
            world.pass_time(0)

    world = World()
    holder, client, _ = world.links
    holder.session.client_data(wire.query("INSERT INTO t VALUES (1)"))
    client.session.client_data(wire.query("BEGIN"))
    answer(client)
    client.session.client_data(wire.query("DECLARE c CURSOR WITH HOLD FOR SELECT * FROM t"))
    world.pass_time(0.5)
    answer(holder)
    answer(client)
    assert client.session._state.cursors.parked
    client.client_has_input = lambda: True
    client.session.client_data(wire.query("COMMIT"))
    client.session.client_data(wire.TERMINATE)
    answer(client)
    assert client.backend.status == b"I"
