"""When a client leaves, its work is stopped only where no effect can be lost."""

import pytest

from tests.harness import wire
from tests.harness.wire import TERMINATE, extended
from tests.unit.conversation import ONE_SLOT

INSERT = "INSERT INTO t VALUES (1)"
SLOW_INSERT = f"{INSERT} RETURNING slow"


@pytest.mark.parametrize(
    "request_",
    [
        ["BEGIN", SLOW_INSERT],
        [f"BEGIN; {SLOW_INSERT}"],
        ["SELECT slow FROM t"],
        ["SELECT slow, random() FROM t", TERMINATE],
    ],
)
def test_a_read_or_an_open_transaction_is_stopped(start, request_):
    world, client = start()
    client.send(*request_)
    client.leave()
    world.wait(0.5)
    assert (client.closed, client.backend.running, world.slots_in_use()) == (True, None, 0)
    assert world.server.rows() == []


@pytest.mark.parametrize(
    "request_",
    [
        [SLOW_INSERT],
        ["SELECT bump('t', 1), slow"],
        ["BEGIN", SLOW_INSERT, "COMMIT"],
        ["BEGIN", INSERT, "SELECT slow FROM t", "COMMIT", TERMINATE],
        [f"BEGIN; {SLOW_INSERT}; COMMIT"],
        [extended(INSERT), extended("SELECT slow FROM t"), wire.SYNC],
    ],
)
@pytest.mark.parametrize("is_reset", [False, True])
def test_anything_else_runs_to_its_end_in_its_slot(start, request_, is_reset):
    world, client = start()
    client.send(*request_)
    client.leave()
    if is_reset:
        client.session.client_closed()
    world.wait(5, tick=0.25)
    assert (world.slots_in_use(), client.socket.cancels_sent) == (1, 0)
    world.release()
    assert (client.closed, world.server.rows()) == (True, [1])


@pytest.mark.parametrize("policy", [ONE_SLOT, "observe = true\n" + ONE_SLOT])
def test_a_read_runs_on_if_the_catalog_cannot_vouch_for_it_or_pgwlm_only_observes(start, policy):
    world, client = start(policy)
    world.has_control_connection = "observe" in policy
    client.send("SELECT slow FROM t")
    client.leave()
    world.wait(2)
    assert client.backend.running == "SELECT slow FROM t"


def test_rows_that_nobody_takes_are_read_with_pauses(start):
    world, client = start()
    client.send(SLOW_INSERT)
    client.leave()
    client.session.client_closed()
    for _ in range(2):
        client.socket.receive(wire.message("D", bytes(100_000)))
        assert not client.socket.reading
        world.wait(0.02, tick=0.01)
        assert client.socket.reading


def test_a_write_sent_just_before_leaving_goes_to_the_front(start):
    world, client = start()
    world.occupy()
    world.connect().send("INSERT INTO t VALUES (2)")
    client.send(INSERT)
    world.wait(0.9)
    client.leave()
    world.wait(30, tick=0.5)
    world.release()
    assert world.server.rows() == [1, 2]


@pytest.mark.parametrize(
    ("stays", "then", "reason"), [(0, 63, "no slot within a minute"), (1.5, 1, "gave up waiting")]
)
def test_a_write_that_never_runs_leaves_one_line_in_the_log(start, caplog, stays, then, reason):
    world, client = start()
    world.occupy()
    client.send(INSERT)
    world.wait(stays)
    client.leave()
    world.wait(then, tick=0.25)
    assert client.closed
    world.release()
    assert world.server.writes == []
    assert [reason in line for line in caplog.messages] == [True]


def test_a_waiting_read_is_dropped_without_a_word(start, caplog):
    world, client = start()
    world.occupy()
    client.send("SELECT n FROM t")
    client.leave()
    world.wait(0.5)
    assert (client.closed, client.backend.ran, caplog.messages) == (True, [], [])


@pytest.mark.parametrize("reads_ahead_of_it", [0, 3])
def test_a_hang_up_that_the_loop_has_yet_to_report_stops_a_waiting_write(start, reads_ahead_of_it):
    world, client = start()
    world.occupy()
    client.send(INSERT)
    world.wait(1.2)
    client.has_unread_input = True
    world.release()
    for _ in range(reads_ahead_of_it):
        client.send("INSERT INTO t VALUES (2)")
        world.wait(0.001, tick=0.001)
    client.leave()
    world.wait(0.2)
    assert (client.closed, world.server.writes) == (True, [])


def test_a_client_whose_input_is_not_being_read_is_found_to_have_gone(start):
    world, client = start()
    world.occupy()
    client.send(INSERT, wire.query("SELECT '" + "x" * (3 << 20) + "'"))
    assert not client.reading
    world.wait(1.5)
    client.has_left = client.hides_end = True
    world.wait(2)
    assert (client.closed, world.server.writes) == (True, [])


def test_a_commit_sent_with_a_terminate_runs_although_its_cursor_once_waited(start):
    world, client = start()
    world.occupy()
    client.send("BEGIN", INSERT, "DECLARE c CURSOR WITH HOLD FOR SELECT n FROM t")
    world.wait(1.5)
    world.release()
    client.has_unread_input = True
    assert client.send("COMMIT", TERMINATE) == "C Z:T C Z:T C Z:I"
    assert (client.closed, world.server.rows()) == (True, [1])


@pytest.mark.parametrize("waits", [False, True])
def test_a_client_that_only_shuts_its_sending_side_gets_its_replies(start, waits):
    world, client = start()
    if waits:
        world.occupy()
    client.send("SELECT slow FROM many")
    world.wait(1.5)
    client.session.client_finished()
    world.wait(0.5)
    assert client.read() == "S"
    world.release()
    world.wait(0.2)
    assert client.read().removeprefix("S ") == "T D:1 D:2 D:3 D:4 D:5 C Z:I"
    assert client.closed


@pytest.mark.parametrize(
    "request_",
    [
        extended(INSERT),
        wire.query(INSERT)[:-1],
        wire.query("COPY t FROM STDIN") + wire.copy_data(1),
        wire.query(INSERT + " " * (2 << 20))[:10_000],
    ],
    ids=["no Sync", "half a Query", "half a COPY", "half a long Query"],
)
def test_what_was_not_wholly_sent_commits_nothing(start, request_):
    world, client = start()
    client.send(request_)
    client.leave()
    world.wait(0.2)
    assert (client.closed, world.slots_in_use(), world.server.rows()) == (True, 0, [])


def test_a_statement_is_stopped_once_it_has_sent_a_megabyte_to_nobody(start):
    world, client = start()
    client.send("SELECT bump('t', 1), slow, wide; SELECT endless")
    client.session.client_closed()
    world.wait(0.2)
    world.server.holds = {"endless"}
    world.wait(2)
    assert (client.closed, world.server.rows()) == (True, [])
