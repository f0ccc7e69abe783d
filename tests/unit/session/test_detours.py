"""A replica or the cache answers only a plain read, on a connection whose state is known."""

import pytest

from tests.harness import wire
from tests.harness.wire import SYNC, bind, describe, execute, extended, parse
from tests.unit.conversation import ONE_SLOT, REPLICA
from tests.unit.policies import rule

READ = "SELECT n FROM many"
SLOW_READ = "SELECT slow FROM many"
ROWS = "D:1 D:2 D:3 D:4 D:5"
ANSWER = f"T {ROWS} C Z:I"
CACHED = ONE_SLOT + 'cache_max_time = "1min"\n'
SCALED = REPLICA + ONE_SLOT + 'concurrency_scaling = "auto"\n'
PREPARED = parse(f"{READ} WHERE n > $1") + bind([0]) + describe() + execute() + SYNC


@pytest.mark.parametrize(("read", "answer"), [(READ, ANSWER), (PREPARED, f"1 2 {ANSWER}")])
def test_the_cache_answers_without_a_slot_until_its_time_is_up(start, read, answer):
    world, client = start(CACHED)
    assert world.connect().send(read) == answer
    world.occupy()
    world.release()
    assert world.connect().send(read) == answer  # the DDL has emptied the cache
    world.server.holds.add("slow")
    world.connect().send("INSERT INTO t VALUES (1) RETURNING slow")
    world.wait(30, tick=10)
    assert (client.send(read), client.backend.ran) == (answer, [])
    world.release()
    world.wait(40, tick=10)
    assert (client.send(read), len(client.backend.ran)) == (answer, 1)


@pytest.mark.parametrize(
    "before",
    [
        "BEGIN",
        "SET timezone = 'Asia/Tokyo'",
        "SET role = 'other'",
        "SET search_path = 'other'",
        "SET session_authorization = 'other'",
        "SET default_transaction_isolation = 'serializable'",
        "INSERT INTO t VALUES (1)",
        "SELECT bump('t', 1)",
        "GRANT ALL ON t TO other",
    ],
)
def test_the_cache_does_not_answer_a_connection_that_could_get_another_result(start, before):
    world, client = start(CACHED)
    client.send(READ)
    world.wait(0.1)
    client.send(before, READ)
    assert client.backend.ran == [READ, before, READ]


@pytest.mark.parametrize(
    "read",
    [
        "SELECT random() FROM many",
        "SELECT bad FROM many",
        "SELECT wide FROM one",
        extended(f"{READ} WHERE day = $1", ["today"]) + SYNC,
        parse(READ) + bind() + describe("S") + execute() + SYNC,
        parse(READ) + bind(portal="p") + describe("P", "p") + execute("p") + wire.close() + SYNC,
    ],
)
def test_only_the_whole_result_of_a_lone_plain_read_is_kept(start, read):
    world, client = start(CACHED)
    first = client.send(read)
    world.wait(0.1)
    assert (client.send(read), len(client.backend.ran)) == (first, 2)


def test_the_cache_drops_its_oldest_result_to_stay_within_its_memory(start):
    world, client = start('cache_memory = "1kB"\n' + CACHED)
    reads = [f"{READ} WHERE n > {n}" for n in range(3)]
    for read in [*reads, reads[2], reads[0]]:
        assert client.send(read) == ANSWER
        assert world.shared.cache.size <= 1024
    assert client.backend.ran == [*reads, reads[0]]


def test_a_privilege_revoked_around_the_proxy_ends_the_caches_answers(start):
    world, client = start(CACHED)
    client.send(READ)
    world.server.faults = {"EXPLAIN": "42501", "many": "42501"}
    world.wait(6, tick=1)
    assert client.send(READ) == "T E:42501 Z:I"


def test_a_change_of_the_servers_configuration_is_noticed(start):
    world, client = start(CACHED)
    client.send(READ)
    client.backend.input += wire.query("SET timezone = 'Asia/Tokyo'")
    while client.backend.step():
        client.backend.output.clear()
    world.wait(6, tick=1)
    assert (client.send(READ), client.backend.ran.count(READ)) == (ANSWER, 2)


def test_a_read_whose_parse_fails_gets_that_error_alone(start):
    _, client = start(CACHED)
    assert client.send(extended("SELECT n FROM missing"), SYNC) == "E:42P01 Z:I"
    assert client.send(READ) == ANSWER


def test_identical_reads_wait_for_the_first_instead_of_running(start):
    world, leader = start(CACHED)
    follower, quitter = world.connect(), world.connect()
    for client in world.clients:
        client.send(SLOW_READ)
    quitter.cancel()
    world.release()
    assert [client.read() for client in world.clients] == [ANSWER, ANSWER, "E:57014 Z:I"]
    assert (leader.backend.ran, follower.backend.ran) == ([SLOW_READ], [])


@pytest.mark.parametrize("leader_runs", [False, True])
def test_a_follower_runs_itself_if_the_first_is_cancelled(start, leader_runs):
    world, leader = start(CACHED)
    if not leader_runs:
        world.occupy()
    follower = world.connect()
    leader.send(SLOW_READ)
    follower.send(SLOW_READ)
    leader.cancel()
    world.release()
    assert (follower.read(), follower.backend.ran) == (ANSWER, [SLOW_READ])


def test_a_follower_is_not_held_up_by_a_first_that_takes_no_replies(start):
    world, leader = start(CACHED)
    follower = world.connect()
    leader.send(SLOW_READ)
    follower.send(SLOW_READ)
    leader.session.client_writable(False)
    world.release()
    world.wait(3)
    assert follower.read() == ANSWER


def test_a_read_past_its_time_may_run_on_to_fill_the_cache(start):
    limits = "max_elapsed_time = 1\nmax_elapsed_time_for_caching = 10"
    world, client = start(CACHED + limits)
    assert client.send(SLOW_READ) == ""
    world.wait(2)
    assert (client.read(), client.backend.running) == ("E:57014 Z:I", SLOW_READ)
    world.release()
    assert (client.send(SLOW_READ), client.backend.ran) == (ANSWER, [SLOW_READ])


def crowded(start, policy=SCALED):
    world, client = start(policy)
    world.occupy()
    return world, client


def ran_on_replicas(client):
    return [sql for socket in client.replicas for sql in socket.backend.ran]


@pytest.mark.parametrize(("read", "answer"), [(READ, ANSWER), (PREPARED, f"1 2 {ANSWER}")])
def test_a_replica_answers_a_read_that_would_wait(start, read, answer):
    _, client = crowded(start)
    assert [client.send(read), client.send(read)] == [answer] * 2
    assert (client.backend.ran, len(ran_on_replicas(client)), len(client.replicas)) == ([], 2, 1)


def test_a_replica_is_given_the_clients_settings(start):
    _, client = crowded(start)
    for zone in ("Asia/Tokyo", "Europe/Paris"):
        client.send(f"SET timezone = '{zone}'")
        assert client.send("SELECT current_setting('timezone') FROM one") == f"T D:{zone} C Z:I"


@pytest.mark.parametrize(
    "request_", [["INSERT INTO t VALUES (1)"], ["SELECT bump('t', 1)"], ["BEGIN", READ]]
)
def test_nothing_but_a_plain_read_goes_to_a_replica(start, request_):
    world, client = crowded(start)
    client.send(*request_)
    world.wait(1)
    world.release()
    assert (client.backend.ran, client.replicas) == (request_, [])


@pytest.mark.parametrize("lag", [0.2, 2])
def test_a_replica_answers_only_once_it_has_every_commit(start, lag):
    world, client = start(SCALED)
    world.replica.replayed = 0
    client.send("INSERT INTO t VALUES (7)")
    world.occupy()
    client.send("SELECT n FROM t")
    world.wait(lag)
    assert client.read() == ""
    world.replica.replayed = None
    world.wait(1.5)
    assert client.read() == "T D:7 C Z:I"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda world: setattr(world, "replica", None),
        lambda world: setattr(world, "replica_login_seconds", 3),
        lambda world: setattr(world.replica, "identifier", "another cluster"),
        lambda world: setattr(world.replica, "column", "another"),
        lambda world: world.replica.faults.update({"json_each_text": "22023"}),
        lambda world: world.replica.faults.update({"many": "40001"}),
        lambda world: world.replica.holds.add("pg_last_wal_replay_lsn"),
        lambda world: world.server.faults.update({"pg_current_wal_insert_lsn": "42501"}),
        lambda world: world.server.faults.update({"pg_my_temp_schema": "57014"}),
    ],
)
def test_in_any_doubt_the_clients_own_backend_answers(start, spoil):
    world, client = crowded(start)
    spoil(world)
    client.send(PREPARED)
    world.wait(1)
    world.release()
    assert (client.replies.tags, len(client.backend.ran)) == ("Z12TDDDDDCZ", 1)


def test_a_replica_that_is_lost_before_the_first_row_goes_unnoticed(start):
    world, client = crowded(start)
    client.send(SLOW_READ)
    client.replicas[0].backend.exit("57P01")
    assert client.read() == ""
    world.release()
    assert client.read() == ANSWER


def test_a_replica_that_is_lost_after_a_row_is_an_error_and_never_a_second_answer(start):
    world, client = crowded(start)
    assert client.send("SELECT trickle FROM many") == "T D:1"
    client.replicas[0].backend.exit("57P01")
    assert client.read() == "E:40001 Z:I"
    assert client.send(READ) == ANSWER
    assert (len(client.replicas), world.slots_in_use()) == (2, 1)


def test_a_replica_that_is_lost_inside_a_row_ends_the_connection(start):
    _, client = crowded(start)
    client.send("SELECT trickle FROM many")
    client.replicas[0].receive(wire.message("D", b"\0\1\0\0\0\x042345")[:-2])
    client.replicas[0].backend.exit()
    assert (client.read(), client.closed) == ("", True)


def test_a_cancel_follows_a_read_to_its_replica(start):
    _, client = crowded(start)
    client.send(SLOW_READ)
    assert client.cancel()
    assert (client.read(), client.socket.cancels_sent) == ("E:57014 Z:I", 0)
    assert (client.backend.ran, ran_on_replicas(client)) == ([], [SLOW_READ])


def test_rules_hold_on_a_replica(start):
    _, client = crowded(start, SCALED + rule("return_row_count > 2", "abort"))
    assert client.send(READ) == "T D:1 D:2 E:57014 Z:I"
    assert ran_on_replicas(client) == [READ]


def test_a_replica_offers_only_as_many_slots_as_the_queue_has(start):
    world, client = crowded(start)
    world.connect().send(SLOW_READ)
    assert client.send(READ) == ""
    world.replica.holds.clear()
    assert (client.read(), ran_on_replicas(client)) == (ANSWER, [READ])
