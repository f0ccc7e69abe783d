"""Cancels are fenced and repeated, an error never hides a commit, and only a read runs again."""

import pytest

from tests.harness.wire import SYNC, bind, execute, extended, parse
from tests.unit.conversation import ONE_SLOT
from tests.unit.policies import rule

INSERT = "INSERT INTO t VALUES (1)"
SLOW_INSERT = f"{INSERT} RETURNING slow"
READ = "SELECT slow FROM one"
ABORTS = ONE_SLOT + rule("query_execution_time > 1", "abort")
FEW_ROWS = ONE_SLOT + rule("return_row_count > 2", "abort")
HOPS = (
    ONE_SLOT
    + 'statement_kind = ["select", "insert"]\n'
    + rule("query_execution_time > 1", "hop", 'hop_to = "second"')
    + '[[queue]]\nname = "second"\nquery_concurrency = 1\n'
)


def test_a_clients_cancel_goes_once_and_nothing_is_sent_past_it(start):
    world, client = start()
    client.socket.cancels_are_late = True
    client.send("SELECT slow FROM t", INSERT)
    assert not client.cancel()
    world.release()
    world.wait(1)
    assert client.read() == "T C Z:I"
    assert b"INSERT" not in client.socket.received
    client.socket.land_cancel()
    assert (client.read(), client.socket.cancels_sent) == ("C Z:I", 1)


def test_a_clients_cancel_stops_what_waits_or_runs_and_nothing_later(start):
    world, client = start()
    holder = world.occupy()
    assert client.cancel()
    client.send(INSERT)
    assert client.cancel()
    assert (client.read(), client.socket.cancels_sent) == ("E:57014 Z:I", 0)
    assert holder.cancel()
    assert holder.read() == "E:57014 Z:I"
    assert world.server.writes == []


@pytest.mark.parametrize("lost", [0, 3])
def test_an_abort_is_repeated_until_it_lands(start, lost):
    world, client = start(ABORTS)
    client.socket.cancels_to_lose = lost
    client.send(SLOW_INSERT)
    world.wait(2)
    assert (client.read(), client.socket.cancels_sent) == ("T E:57014 Z:I", lost + 1)
    assert 'Query Monitoring Rule "r"' in client.error
    assert world.server.rows() == []


@pytest.mark.parametrize("survives_termination", [False, True])
def test_an_abort_that_is_trapped_ends_the_backend_and_says_why(
    start, caplog, survives_termination
):
    world, client = start(ABORTS)
    client.backend.traps_cancels = True
    client.socket.survives_termination = survives_termination
    client.send(SLOW_INSERT)
    world.wait(3.9)
    assert (client.read(), world.slots_in_use()) == ("", 1)
    world.wait(2)
    assert client.read() == ("E:57P01" if survives_termination else "T E:57P01")
    assert "did not stop when it was cancelled" in client.error
    assert 'Query Monitoring Rule "r"' in caplog.text
    assert (client.closed, world.slots_in_use(), world.server.rows()) == (True, 0, [])


def test_a_statement_that_ends_as_termination_fails_keeps_its_connection(start):
    world, client = start(ABORTS)
    client.backend.traps_cancels = client.socket.survives_termination = True
    client.send(SLOW_INSERT)
    world.wait(4.8)
    world.release()
    world.wait(2)
    assert client.send("SELECT n FROM t") == "T D:1 C Z:I T D:1 C Z:I"


@pytest.mark.parametrize("obstacle", ["cancels_are_late", "awaits_standby"])
def test_an_abort_that_comes_too_late_does_not_hide_the_commit(start, obstacle):
    world, client = start(ABORTS)
    setattr(client.socket, obstacle, True)
    client.send(SLOW_INSERT)
    world.wait(8)
    world.release()
    assert (client.read(), world.server.rows()) == ("T D:1 C Z:I", [1])


def test_an_abort_does_not_replace_another_error(start):
    world, client = start(ABORTS)
    client.socket.cancels_are_late = True
    client.send("SELECT slow, bad FROM t")
    world.wait(2)
    world.release()
    assert client.read() == "T E:42703 Z:I"


@pytest.mark.parametrize(
    ("before", "commit"), [(["BEGIN", INSERT], "COMMIT"), ([extended(INSERT)], SYNC)]
)
def test_rules_watch_the_deferred_triggers_of_a_commit(start, before, commit):
    world, client = start(ABORTS)
    client.send(*before)
    world.server.holds.add("deferred")
    client.send(commit)
    world.wait(1.2)
    assert (client.read(), world.server.rows()) == ("E:57014 Z:I", [])


@pytest.mark.parametrize(
    ("request_", "replies"),
    [
        (["SELECT n FROM many"], "T D:1 D:2 E:57014 Z:I"),
        (["SELECT bump('t', 1) FROM many"], "T D:1 D:2 E:57014 Z:I"),
        ([f"{INSERT} RETURNING many"], "T D:1 D:2 E:57014 Z:I"),
        ([f"{INSERT}; SELECT n FROM many"], "C T D:1 D:2 E:57014 Z:I"),
        ([extended(f"{INSERT} RETURNING many"), SYNC], "1 2 D:1 D:2 E:57014 Z:I"),
        ([extended(f"{INSERT} RETURNING many")], "1 2 D:1 D:2 E:57014"),
        (["BEGIN", f"{INSERT} RETURNING many", "COMMIT"], "C Z:T T D:1 D:2 E:57014 Z:E C Z:I"),
        (["SELECT n FROM many; COPY t FROM STDIN"], "T D:1 D:2 E:57014 Z:I"),
    ],
)
def test_a_result_that_is_cut_short_commits_nothing(start, request_, replies):
    world, client = start(FEW_ROWS)
    assert client.send(*request_) == replies
    assert client.send(SYNC) == "Z:I"
    assert world.server.rows() == []


def test_a_result_is_not_cut_where_its_batch_commits_by_itself(start):
    world, client = start(FEW_ROWS)
    replies = client.send(f"BEGIN; {INSERT} RETURNING many; COMMIT")
    assert (replies, world.server.rows()) == ("C T D:1 D:2 D:3 D:4 D:5 C C Z:I", [1])


def test_a_result_with_too_many_columns_is_cut_before_its_first_row(start):
    _, client = start(ONE_SLOT + rule("return_column_count > 0", "abort"))
    assert client.send("SELECT n FROM many") == "E:57014 Z:I"


def test_a_cursors_fetches_add_up(start):
    _, client = start(FEW_ROWS)
    client.send("BEGIN", "DECLARE c CURSOR FOR SELECT n FROM many")
    assert client.send(*["FETCH c"] * 3) == "T D:1 C Z:T T D:2 C Z:T T E:57014 Z:E"


@pytest.mark.parametrize(
    ("faults", "replies", "rows"),
    [({}, "T D:1 C Z:I", [1]), ({"deferred": "23503"}, "T D:1 E:23503 Z:I", [])],
)
def test_a_write_under_a_limit_on_rows_commits_or_says_why_not(start, faults, replies, rows):
    world, client = start(FEW_ROWS)
    world.server.faults = faults
    assert client.send(f"{INSERT} RETURNING n") == replies
    assert (client.backend.status, world.server.rows()) == ("I", rows)


def test_a_late_abort_still_stops_a_write_that_the_proxy_has_yet_to_commit(start):
    world, client = start(FEW_ROWS + rule(action="abort").replace('"r"', '"time"'))
    client.socket.cancels_to_lose = 100
    client.send(SLOW_INSERT)
    world.wait(1.2)
    world.release()
    assert (client.read(), world.server.rows()) == ("T D:1 E:57014 Z:I", [])


def hop_to_a_full_queue(start, *request):
    world, client = start(HOPS)
    world.occupy()
    client.send(*request)
    return world, client


@pytest.mark.parametrize(
    ("request_", "replies"),
    [
        (READ, "T D:1 C Z:I"),
        (parse(READ, "s") + bind(statement="s") + execute() + SYNC, "1 2 D:1 C Z:I"),
    ],
)
def test_a_read_of_which_the_client_has_seen_nothing_runs_again_unseen(start, request_, replies):
    world, client = hop_to_a_full_queue(start, request_)
    world.wait(1.5)
    assert (client.read(), client.backend.running) == ("", None)
    world.release()
    assert (client.read(), client.backend.ran) == (replies, [READ] * 2)


@pytest.mark.parametrize(
    "request_",
    [
        [SLOW_INSERT],
        ["SELECT bump('t', 1), slow"],
        ["SELECT random(), slow FROM t"],
        ["SELECT trickle FROM many"],
        ["BEGIN", "SELECT slow FROM t"],
    ],
)
def test_nothing_else_is_ever_run_again(start, request_):
    world, client = hop_to_a_full_queue(start, *request_)
    world.wait(1.5)
    world.release()
    assert (client.backend.ran, client.socket.cancels_sent) == (request_, 0)
    assert client.replies.error is None


def test_a_restart_is_only_a_request(start):
    world, client = hop_to_a_full_queue(start, "SELECT slow FROM many")
    client.backend.traps_cancels = True
    world.wait(20, tick=0.5)
    assert client.socket.cancels_sent > 1
    assert client.backend.running == "SELECT slow FROM many"
    world.release()
    assert client.read() == "T D:1 D:2 D:3 D:4 D:5 C Z:I"


def test_a_read_that_ends_before_its_restart_lands_is_not_run_again(start):
    world, client = hop_to_a_full_queue(start, "SELECT slow FROM t")
    client.socket.cancels_are_late = True
    world.wait(1.5)
    world.release()
    assert (client.read(), len(client.backend.ran)) == ("T C Z:I", 1)


def test_a_read_that_fails_by_itself_during_a_restart_keeps_its_error(start):
    world, client = hop_to_a_full_queue(start, "SELECT slow, bad FROM t")
    client.socket.cancels_are_late = True
    world.wait(1.5)
    world.release()
    assert (client.read(), len(client.backend.ran)) == ("T E:42703 Z:I", 1)


def test_a_read_that_its_client_cancels_during_a_restart_stays_cancelled(start):
    world, client = hop_to_a_full_queue(start, "SELECT slow FROM t")
    client.socket.cancels_are_late = True
    world.wait(1.5)
    client.cancel()
    client.socket.cancels_are_late = False
    assert (client.read(), len(client.backend.ran)) == ("E:57014 Z:I", 1)


def test_pg_cancel_backend_reaches_a_statement_that_waits(start):
    world, client = start(ONE_SLOT + 'statement_kind = ["insert", "ddl"]\n[[queue]]\nname = "b"')
    holder, caller = world.occupy(), world.connect()
    client.send(INSERT)
    assert caller.send("SELECT pg_cancel_backend(99)") == "T D:f C Z:I"
    assert client.read() == ""
    assert caller.send(f"SELECT pg_cancel_backend({client.socket.pid})") == "T D:t C Z:I"
    assert client.read() == "E:57014 Z:I"
    client.send(INSERT)
    caller.send(f"SELECT pg_cancel_backend({holder.socket.pid})")
    assert (holder.read(), holder.socket.cancels_sent) == ("E:57014 Z:I", 0)
    assert client.read() == "C Z:I"


def test_a_forged_note_of_a_cancel_gives_no_right_to_cancel(start):
    world, client = start(ONE_SLOT + 'statement_kind = ["insert", "ddl"]\n[[queue]]\nname = "b"')
    world.occupy()
    client.send(INSERT)
    caller = world.connect()
    world.server.may_signal = []
    caller.send(f"SET wlm.signalled = ' 0.0c:{client.socket.pid}'", "SELECT pg_cancel_backend(99)")
    world.release()
    assert client.read() == "C Z:I"


def test_a_drain_lets_work_and_transactions_finish_and_dismisses_the_rest(start):
    world, _ = start()
    in_transaction, waiter = world.connect(), world.connect()
    in_transaction.send("BEGIN")
    running = world.occupy()
    waiter.send("INSERT INTO t VALUES (2)")
    for client in world.clients:
        client.session.drain()
    assert [client.read() for client in world.clients] == ["E:57P01", "", "E:57P01", ""]
    world.release()
    assert running.read() == "C Z:I E:57P01"
    assert in_transaction.send(INSERT, "COMMIT") == "C Z:T C Z:I E:57P01"
    assert world.server.rows() == [1]


@pytest.mark.parametrize(
    ("request_", "replies"),
    [
        ([SLOW_INSERT], "T E:57014 Z:I E:57P01"),
        (["BEGIN", INSERT], "E:57P01"),
        (["SET timezone = 'slow'"], "E:57014 Z:I E:57P01"),
    ],
)
def test_a_shutdown_past_its_deadline_stops_everything(start, request_, replies):
    world, client = start()
    client.send(*request_)
    client.session.shut_down()
    assert (client.read(), client.closed, world.server.rows()) == (replies, True, [])


def test_a_server_that_goes_away_takes_its_client_and_frees_its_slot(start):
    world, client = start()
    holder = world.occupy()
    client.send(INSERT)
    holder.backend.exit("57P01")
    assert (holder.read(), holder.closed, client.read()) == ("E:57P01", True, "C Z:I")


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_rule_on_idle_transactions_ends_only_a_connection_that_is_still_idle(start, is_idle):
    world, client = start(ONE_SLOT + rule("idle_in_transaction_time > 1", "abort"))
    client.send("BEGIN", INSERT)
    known = client.session.client
    world.manager.apply_idle_sample(
        known, known.query, {"idle_in_transaction_time": 2.0}, world.now
    )
    if is_idle:
        assert (client.read(), client.closed, world.server.rows()) == ("E:57014", True, [])
    else:
        assert (client.send("COMMIT"), world.server.rows()) == ("C Z:I", [1])
