"""Work is forwarded only with a slot, one batch at a time; a refusal is the server's own error."""

import pytest

from tests.harness import wire
from tests.harness.wire import FLUSH, SYNC, bind, execute, extended, parse
from tests.unit.conversation import ONE_SLOT
from tests.unit.policies import rule

INSERT = "INSERT INTO t VALUES (1)"
IMPATIENT = ONE_SLOT + 'max_queue_time = "1s"\n'
LABELLED = ONE_SLOT + 'query_group = ["crowded"]\n[[queue]]\nname = "other"\n'


@pytest.mark.parametrize(
    ("request_", "replies"),
    [
        (INSERT, "C Z:I"),
        (extended(INSERT) + SYNC, "1 2 C Z:I"),
        (extended(INSERT) + extended("SELECT n FROM t") + SYNC, "1 2 C 1 2 D:1 C Z:I"),
        (wire.function_call(1), "V Z:I"),
    ],
)
def test_work_reaches_the_server_only_with_a_slot(start, request_, replies):
    world, client = start()
    world.occupy()
    world.manager.locks.watch_until(world.now + 3)
    del client.socket.received[:]
    assert client.send(request_) == ""
    world.wait(2)
    assert client.socket.received == FLUSH  # which stops the server's idle timeouts
    world.release()
    assert client.read() == replies
    assert world.slots_in_use() == 0


def test_what_is_no_work_needs_no_slot(start):
    world, client = start()
    world.occupy()
    assert client.send("BEGIN", "SET jit = off", "SHOW jit") == "C Z:T C Z:T T D:off C Z:T"
    assert client.send(parse(INSERT, "s"), wire.describe("S", "s"), SYNC) == "1 t n Z:T"
    assert client.send(parse("SELECT n FROM missing"), SYNC) == "E:42P01 Z:E"
    assert client.send(INSERT, "ROLLBACK") == "E:25P02 Z:E C Z:I"


def test_one_batch_is_upstream_at_a_time(start):
    world, client = start()
    assert client.send("SELECT slow FROM t", INSERT) == ""
    assert b"INSERT" not in client.socket.received
    world.release()
    assert client.read() == "T C Z:I C Z:I"


def test_a_client_that_pauses_in_mid_batch_holds_no_slot_and_commits_nothing(start):
    world, client = start()
    assert client.send(extended(INSERT)) == "1 2 C"
    assert (world.slots_in_use(), world.server.rows()) == (0, [])
    assert client.send(SYNC) == "Z:I"
    assert world.server.rows() == [1]


def test_a_query_behind_a_failing_message_is_skipped_as_the_server_would(start):
    world, client = start()
    assert client.send(parse("SELECT n FROM missing"), INSERT, SYNC) == "E:42P01 Z:I"
    assert client.send(parse("SELECT 1"), INSERT) == "1 C Z:I"
    assert world.server.rows() == [1]


def test_a_long_pipeline_runs_in_the_slot_of_its_start(start):
    world, client = start()
    padding = " " * 100_000
    inserts = [extended(f"INSERT INTO t VALUES ({n}){padding}") for n in range(7)]
    assert client.send(*inserts, SYNC) == "1 2 C " * 7 + "Z:I"
    assert world.server.rows() == list(range(7))


def test_a_parse_is_synced_before_its_statement_waits_so_that_it_holds_no_lock(start):
    world, client = start()
    world.occupy()
    assert client.send(parse(INSERT), FLUSH) == "1"
    assert client.send(bind(), execute(), SYNC) == ""
    assert client.socket.received.count(SYNC) == 1
    world.release()
    assert (client.read(), world.server.rows()) == ("2 C Z:I", [1])


@pytest.mark.parametrize(
    ("before", "refused", "replies"),
    [
        ([], INSERT, "E:57014 Z:I"),
        ([], extended(INSERT) + SYNC, "E:57014 Z:I"),
        ([], f"BEGIN; {INSERT}", "E:57014 Z:E"),
        (["BEGIN", INSERT], "SELECT n FROM t", "E:57014 Z:E"),
        ([extended(INSERT)], extended("SELECT n FROM t") + SYNC, "E:57014 Z:I"),
    ],
)
def test_a_refusal_fails_its_transaction_on_the_server(start, before, refused, replies):
    world, client = start(IMPATIENT)
    for each in before:
        client.send(each)
    world.wait(1)
    world.occupy()
    client.send(refused)
    world.wait(1.2)
    assert client.read() == replies
    assert "max_queue_time" in client.error
    assert client.backend.status == replies[-1]
    assert client.send("COMMIT") == "C Z:I"
    assert world.server.rows() == []


def test_a_refusal_is_one_error_and_then_silence_until_sync(start):
    world, client = start(ONE_SLOT + "max_waiting = 0")
    world.occupy()
    assert client.send(parse(INSERT, "s"), bind(statement="s"), execute()) == "E:53400"
    assert client.send(extended("SHOW jit"), "SHOW jit") == ""
    assert client.send(SYNC) == "Z:I"
    assert client.backend.ran == []
    world.release()
    assert client.send(bind(statement="s"), execute(), SYNC) == "E:26000 Z:I"


def test_a_parse_that_failed_does_not_disguise_the_statement_of_that_name(start):
    world, client = start()
    client.send(parse(INSERT, "s"), SYNC)
    assert client.send(parse("SHOW jit", "s"), SYNC) == "E:42P05 Z:I"
    world.occupy()
    assert client.send(bind(statement="s"), execute(), SYNC) == ""
    world.release()
    assert client.read() == "2 C Z:I"


@pytest.mark.parametrize("forget", [wire.close("S", "s") + SYNC, "DEALLOCATE s", "DEALLOCATE ALL"])
def test_a_name_may_be_prepared_again_as_something_that_needs_no_slot(start, forget):
    world, client = start()
    world.occupy()
    client.send(parse(INSERT, "s"), SYNC, forget, parse("SHOW jit", "s"), SYNC)
    assert client.send(bind(statement="s"), execute(), SYNC) == "2 D:on C Z:I"


@pytest.mark.parametrize(
    ("opening", "fetch", "row", "closing"),
    [
        ("DECLARE c CURSOR FOR SELECT n FROM many", "FETCH c", "T D:1 C Z:T", "CLOSE c"),
        (
            parse("SELECT n FROM many") + bind(portal="c") + execute("c", 1) + SYNC,
            execute("c", 1) + SYNC,
            "D:2 s Z:T",
            wire.close("P", "c") + SYNC,
        ),
    ],
)
def test_a_cursor_needs_a_slot_only_while_it_fetches(start, opening, fetch, row, closing):
    world, client = start()
    client.send("BEGIN", opening)
    world.wait(1)
    world.occupy()
    assert client.send(fetch) == ""
    world.release()
    assert client.read() == row
    assert client.send(closing).endswith("Z:T")


def test_a_commit_that_fills_a_held_cursor_is_work(start):
    world, client = start(IMPATIENT)
    client.send("BEGIN", INSERT, "DECLARE c CURSOR WITH HOLD FOR SELECT n FROM many")
    world.wait(1)
    world.occupy()
    assert client.send("COMMIT") == ""
    world.wait(1.2)
    assert (client.read(), world.server.rows()) == ("E:57014 Z:I", [])


@pytest.mark.parametrize(
    ("before", "waits"),
    [
        (["SET query_group = 'crowded'"], True),
        (["SET query_group = 'crowded'", "RESET ALL"], False),
        (["BEGIN", "SET LOCAL query_group = 'crowded'"], True),
        (["BEGIN", "SET LOCAL query_group = 'crowded'", "SELECT 1", "COMMIT"], False),
        (["BEGIN", "SAVEPOINT s", "SET query_group = 'crowded'", "ROLLBACK TO s"], False),
        (["BEGIN", "/* query_group=crowded */ SHOW jit"], True),
    ],
)
def test_the_label_that_the_server_keeps_chooses_the_queue(start, before, waits):
    world, client = start(LABELLED)
    client.send(*before)
    assert world.connect().send("SET query_group = 'crowded'; CREATE TABLE slow ()") == ""
    assert (client.send(INSERT) == "") == waits


def test_a_label_is_read_in_the_clients_encoding(start):
    world, client = start(LABELLED.replace("crowded", "café"))
    world.connect().send("SET query_group = 'café'; CREATE TABLE slow ()")
    assert client.send("SET client_encoding = 'LATIN1'") == "C S Z:I"
    assert client.send(wire.query(f"SET query_group = 'café'; {INSERT}".encode("latin-1"))) == ""


def test_a_label_keeps_its_name_for_the_client(start):
    _, client = start()
    client.send("SET query_group = 'x'")
    assert client.send("SHOW query_group") == "T D:x C Z:I"
    assert client.replies[-4].body.startswith(b"\0\1query_group\0")
    assert client.send("SHOW jit") == "T D:on C Z:I"
    asked = extended("SELECT current_setting($1)", ["query_group"])
    assert client.send(asked, SYNC) == "1 2 D:x C Z:I"


@pytest.mark.parametrize("comment", ["priority=urgent", "serviceclass=gold", "query_group='"])
def test_a_comment_never_fails_a_statement(start, comment):
    world, client = start()
    assert client.send(f"/* {comment} */ {INSERT}") == "C Z:I"
    assert world.server.rows() == [1]


def test_a_comment_that_asks_for_more_slots_than_there_are_is_refused(start):
    world, client = start()
    assert client.send(f"/* wlm_query_slot_count=9 */ {INSERT}") == "E:22023 Z:I"
    assert world.server.writes == []


def test_a_client_that_does_not_take_its_replies_lends_out_its_slot(start):
    world, client = start()
    copier, other = world.connect(), world.connect()
    client.session.client_writable(False)
    client.send("SELECT n FROM many")
    assert copier.send("COPY t FROM STDIN") + other.send(INSERT) == ""
    world.wait(2.2)
    assert (copier.read(), other.read()) == ("G", "")
    world.wait(2.2)
    assert other.read() == "C Z:I"


def test_a_login_over_the_queues_limit_is_refused(start):
    world, _ = start(ONE_SLOT + "max_connections = 1")
    second = world.connect()
    assert (second.replies.tags, second.replies.sqlstate, second.closed) == ("E", "53300", True)


def test_a_fault_in_a_woken_waiter_does_not_reach_the_session_that_freed_the_slot(start):
    world, client = start()
    holder = world.occupy()
    client.send(INSERT)
    client.socket.is_closed = True  # so that writing to it raises
    world.server.holds.clear()
    world.expects_faults = [AssertionError]
    holder.socket.run()
    assert (holder.replies.tags, world.expects_faults) == ("ZCZ", [])
    client.socket.is_closed = False
    client.socket.drop()
    assert holder.send(INSERT) == "C Z:I C Z:I"


def test_a_rule_that_holds_from_the_start_forwards_nothing(start):
    world, client = start(ONE_SLOT + rule("query_priority > low", "abort"))
    assert client.send(INSERT) == "E:57014 Z:I"
    assert (client.backend.ran, world.server.writes) == ([], [])
