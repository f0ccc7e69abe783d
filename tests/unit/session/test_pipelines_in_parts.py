"""What is shown of a pipeline that arrives a piece at a time."""

from tests.harness.wire import SYNC, bind, execute, parse


def test_a_waiting_pipeline_shows_the_statements_that_came_after_its_first(start):
    world, client = start()
    world.occupy()
    client.send(parse("SELECT n FROM t"), bind(), execute())
    client.send(parse("UPDATE t SET n = 1"), bind(), execute(), parse("SELECT 'never run'"), SYNC)
    client.send(parse("SELECT 'the next batch'"), bind(), execute(), SYNC)
    assert client.session.later_statements() == [b"UPDATE t SET n = 1"]
