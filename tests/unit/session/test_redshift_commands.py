"""CANCEL and pg_last_query_id(), as a session carries them out."""

from tests.harness.wire import FLUSH, SYNC, bind, execute, extended, parse
from tests.unit.conversation import ONE_SLOT

INSERT = "INSERT INTO t VALUES (1)"
LAST = "SELECT pg_last_query_id()"


def test_cancel_words_the_error_of_a_waiting_and_of_a_running_statement(start):
    world, waiter = start(ONE_SLOT)
    holder, caller = world.occupy(), world.connect()
    waiter.send(INSERT)
    assert caller.send(f"CANCEL {waiter.socket.pid} 'not now'") == "C Z:I"
    assert caller.replies[-2].body == b"CANCEL\0"
    assert (waiter.read(), waiter.error) == ("E:57014 Z:I", "not now")
    caller.send(f"CANCEL {holder.socket.pid}")
    number = holder.session.client.query.id
    assert holder.error == f"Query ({number}) cancelled on user's request"


def test_a_cancel_that_never_ran_leaves_no_wording_behind(start):
    world, caller = start(ONE_SLOT)
    holder = world.occupy()
    assert caller.send(f"SET timezone = invalid; CANCEL {holder.socket.pid} 'x'") == "E:22023 Z:I"
    assert caller.send("CANCEL 99") == "E:42704 Z:I"
    holder.cancel()
    assert (holder.read(), holder.error) == ("E:57014 Z:I", "from the server")


def test_the_last_query_id_is_set_before_each_run_or_refused(start):
    _, client = start(ONE_SLOT)
    run = bind(statement="s") + execute()
    client.send(parse(LAST, "s"), SYNC)
    assert client.send(run, SYNC) == "2 D:-1 C Z:I"
    client.send(INSERT, "SELECT 1")
    assert client.send(run, SYNC) == "2 D:1 C Z:I"
    assert client.send(f"INSERT INTO t VALUES (2); {LAST}") == "C T D:2 C Z:I"
    client.send(extended("INSERT INTO t VALUES (3)"), FLUSH)
    assert client.send(run, SYNC) == "E:55000 Z:I"
    client.send("BEGIN", "SELECT bad")
    assert client.send(run, SYNC) == "E:25P02 Z:E"
