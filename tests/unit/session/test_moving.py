"""What a client takes along to another backend, and what keeps it where it is."""

import pytest

from pgwlm.session.steps.functions import KEEP_STATE
from tests.harness.wire import SYNC, bind, execute, parse
from tests.unit.session.test_pools import READ, pooled

RUN_PREPARED = (bind(statement="s"), execute(), SYNC)


@pytest.fixture
def two_on_one_backend(start):
    world, first = start(pooled(1))
    return world, first, world.connect()


def prepare_and_move(client, other, sql):
    assert client.send(parse(sql, "s"), SYNC) == "1 Z:I"
    assert other.send(READ).endswith("T C Z:I")


def test_sql_may_drop_a_statement_that_was_prepared_before_a_move(two_on_one_backend):
    _, client, other = two_on_one_backend
    prepare_and_move(client, other, "SELECT n FROM one")
    assert client.send("DEALLOCATE s") == "C Z:I"
    assert client.send(*RUN_PREPARED) == "E:26000 Z:I"


@pytest.mark.parametrize("sql", ["EXECUTE s", "SELECT name FROM pg_prepared_statements"])
def test_sql_that_names_a_statement_finds_it_after_a_move(two_on_one_backend, sql):
    _, client, other = two_on_one_backend
    prepare_and_move(client, other, "SELECT n FROM one")
    assert "s" not in client.backend.statements
    assert "E" not in client.send(sql)
    assert client.backend.statements["s"] == "SELECT n FROM one"


def test_a_statement_whose_columns_changed_is_not_prepared_again(two_on_one_backend):
    world, client, other = two_on_one_backend
    prepare_and_move(client, other, "SELECT n FROM one")
    world.server.column = "renamed"
    client.send("EXECUTE s")
    assert "s" not in client.backend.statements
    assert client.send(*RUN_PREPARED) == "E:0A000 Z:I"


def test_a_statement_is_read_again_in_the_encoding_that_it_was_written_in(two_on_one_backend):
    _, client, other = two_on_one_backend
    assert client.send("SET client_encoding = 'WIN1252'") == "C S Z:I"
    prepare_and_move(client, other, "SELECT 'é\\' FROM one")
    client.send("SET client_encoding = 'LATIN1'")
    assert client.send(*RUN_PREPARED) == "2 D:1 C Z:I"
    assert any("set_config('client_encoding', 'WIN1252', true)" in it for it in client.backend.log)
    assert client.send("SHOW client_encoding") == "T D:LATIN1 C Z:I"


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        (f"SET app.{'x' * 70} = 'a'", "settings whose names are not known"),
        ("SELECT pg_backend_pid()", "a statement about its own backend"),
    ],
)
def test_what_cannot_be_taken_along_pins_the_client(two_on_one_backend, sql, reason):
    world, client, other = two_on_one_backend
    assert "E" not in client.send(sql)
    assert other.send(READ) == ""
    world.wait(0.2)
    assert other.read() == ""
    assert [each.holder.pinned_by for each in world.shared.pools.connections()] == [reason]


def test_functions_that_keep_state_pin_a_client_that_writes(two_on_one_backend):
    world, client, other = two_on_one_backend
    world.server.abilities = KEEP_STATE
    assert client.send("INSERT INTO t VALUES (1)") == "C Z:I"
    assert other.send(READ) == ""
    world.wait(0.2)
    assert other.read() == ""


def test_a_pinned_backend_is_cleaned_and_used_again_once_its_client_leaves(two_on_one_backend):
    world, client, other = two_on_one_backend
    client.send("DECLARE c CURSOR WITH HOLD FOR SELECT n FROM many")
    assert other.send("FETCH c") == ""
    client.leave()
    world.wait(0.2)
    assert other.read() == "T E:34000 Z:I"
    assert "DISCARD ALL" in client.backend.log


@pytest.mark.parametrize(
    ("condition", "ends"), [("datname = 'd'", True), ("application_name = 'x'", False)]
)
def test_ending_a_databases_sessions_also_ends_those_with_no_backend(start, condition, ends):
    world, first = start(pooled(2))
    others, caller = [world.connect() for _ in range(3)], world.connect("admin")
    first.send("BEGIN", READ)
    world.server.listed = [
        each.pid
        for each in world.shared.pools.connections()
        if each.holder is not None and each.holder.login == "u"
    ]
    caller.send(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {condition}")
    world.wait(0.2)
    assert first.read() == "E:57P01"
    assert [each.read() for each in others] == ["E:57P01" if ends else ""] * 3
