"""What a session does for Ocient's statements."""

import pytest

from pgwlm.wlm.queues.changes import Change
from tests.harness.wire import SYNC, extended
from tests.unit.session.test_own_sql import Store


@pytest.mark.parametrize(
    ("database", "available", "says"), [("e", True, 'database "e"'), ("d", False, "schema wlm")]
)
def test_a_class_is_defined_only_where_it_can_be_stored(start, database, available, says):
    world, client = start()
    world.shared.system_tables = Store(database)
    world.shared.system_tables.available = available
    assert client.send("CREATE SERVICE CLASS a") == "E:55000 Z:I"
    assert says in client.error


def test_a_stored_class_binds_a_client_that_is_connected_already(start):
    world, client = start()
    value = {"name": "small", "settings": {"max_rows_returned": "1"}}
    world.manager.changes.take_stored(
        [
            Change("class", "small", value, "", 0),
            Change("group", "staff", {"class": "small"}, "", 0),
        ]
    )
    world.manager.follow_changes(world.now)
    assert world.shared.limits_results
    assert "E:57014" in client.send("SELECT n FROM many")


def test_show_gives_the_priority_in_force(start):
    _, client = start()
    assert client.send("SET priority = 5") == "N C Z:I"
    assert client.send("SHOW priority") == "T D:1 C Z:I"
    assert client.send(extended("SHOW priority"), SYNC) == "1 2 D:1 C Z:I"
    assert client.send("SET priority = 0.5; SHOW priority") == "C T D:0.5 C Z:I"
    assert client.send("SELECT n FROM one USING scheduling_priority = 5") == "N T D:1 C Z:I"
