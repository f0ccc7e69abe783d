"""Who has which backend, and which client a signal reaches, once backends are shared."""

import pytest

from pgwlm.session.steps.signals import carry_out
from tests.harness.wire import FLUSH, SYNC, bind, execute, extended, parse
from tests.unit.conversation import World

READ = "SELECT n FROM t"


def pooled(size, mode="transaction"):
    queue = '[[queue]]\nname = "q"\nquery_concurrency = 20'
    return f'pool_mode = "{mode}"\npool_size = {size}\nlogin_timeout = 5\n{queue}'


def sizes(world):
    return [len(pool.connections) for pool in world.shared.pools.all.values()]


def test_a_flush_after_a_sync_holds_no_backend(start):
    world, first = start(pooled(1))
    second = world.connect()
    assert first.send(extended(READ), SYNC, FLUSH).endswith("Z:I")
    assert second.send(READ).endswith("Z:I")


def test_room_comes_from_the_largest_pool_so_that_a_parallel_tool_gets_its_backends(start):
    world, _ = start(pooled(10))
    for _ in range(12):
        world.connect()
    workers = [world.connect("dumper") for _ in range(4)]
    assert sizes(world) == [6, 4]
    assert [each.send("BEGIN", READ) for each in workers] == ["C Z:T T C Z:T"] * 4


def test_a_burst_of_pinned_clients_does_not_wear_down_a_smaller_pool(start):
    world, _ = start(pooled(12, "auto"))
    for _ in range(3):
        world.connect()
    for _ in range(12):
        world.connect("writer").send("CREATE TABLE x ()")
    assert sizes(world)[0] == 4


def test_in_auto_mode_a_crowd_of_newcomers_shares_among_itself(start):
    world, _ = start(pooled(40, "auto"))
    for _ in range(24):
        world.connect()
    for _ in range(40):
        world.connect("crowd")
    assert sizes(world) == [25, 15]


@pytest.mark.parametrize(("mode", "left"), [("auto", 16), ("transaction", 8)])
def test_with_no_pool_size_many_small_logins_do_not_wear_a_pool_down(start, mode, left):
    world, _ = start(pooled(32, mode))
    world.shared.pools.configure(mode, 32, False)
    for _ in range(15):
        world.connect()
    for number in range(32):
        world.connect(f"role{number}")
    assert sizes(world)[0] == left


def test_a_pool_that_can_log_in_again_gives_room_to_newcomers():
    world = World(pooled(40, "auto"))
    world.can_log_in = True
    for user in ["idle"] * 30 + ["busy"] * 16:
        world.connect(user)
    assert sizes(world) == [25, 15]  # at the first shortage, the idle are not yet ready to move
    world.finish()


def test_a_change_of_mode_applies_to_new_logins_only(start):
    world, first = start(pooled(1))
    second = world.connect()
    world.shared.pools.configure("session", 1, True)
    for number, client in enumerate([first, second] * 2):
        assert client.send(f"INSERT INTO t VALUES ({number})") == "C Z:I"


def test_a_login_is_refused_when_every_pool_is_down_to_its_last_backend(start):
    world, first = start(pooled(2))
    second, third = world.connect("second"), world.connect("third")
    world.wait(5.1)
    assert (third.read(), first.send(READ), second.send(READ)) == ("E:53300", *["T C Z:I"] * 2)


def test_pools_that_can_log_in_again_take_turns_with_one_backend():
    world = World(pooled(1))
    world.can_log_in = True
    first, second = world.connect(), world.connect("second")
    first.send("SET timezone = 'east'", "BEGIN", READ)
    assert second.send(READ) == ""
    first.send("COMMIT")
    assert (second.read(), first.send("SHOW timezone")) == ("T C Z:I", "T D:east C Z:I")
    world.server.defaults = ["11", "5", "{}"]  # the role has been made anew
    assert second.send(READ) == "E:57P01"
    world.finish()


def test_a_parse_in_a_transaction_that_has_only_begun_does_not_hold_the_backend(start):
    world, client = start(pooled(1))
    other = world.connect()
    client.send("BEGIN ISOLATION LEVEL REPEATABLE READ", parse(READ, "s"), SYNC)
    other.send("INSERT INTO t VALUES (1)")
    world.wait(0.1)
    assert other.read() == "C Z:I"
    assert client.send(bind(statement="s"), execute(), SYNC) == "2 D:1 C Z:T"
    assert client.send("SHOW transaction_isolation") == "T D:repeatable read C Z:T"


def test_a_signal_follows_the_client_and_is_refused_where_its_pid_could_mean_two(start):
    world, first = start(pooled(2))
    second, moved, caller = (world.connect() for _ in range(3))
    moved.send("SELECT slow FROM t")
    taken = moved.session.client.pid
    assert taken in (first.socket.pid, second.socket.pid)
    assert caller.send(f"SELECT pg_terminate_backend({taken})") == "T E:55000 Z:I"
    world.server.may_signal = []
    assert caller.send(f"SELECT pg_cancel_backend({moved.socket.pid})") == "T E:42501 Z:I"
    assert moved.read() == ""
    world.server.may_signal = ["u"]
    caller.send(f"SELECT pg_cancel_backend({moved.socket.pid})")
    assert moved.read() == "T E:57014 Z:I"
    caller.send(f"SELECT pg_terminate_backend({moved.socket.pid})")
    assert (moved.read(), first.send(READ), second.send(READ)) == ("E:57P01", *["T C Z:I"] * 2)


@pytest.mark.parametrize("opening", [(), ("BEGIN",)])
def test_a_crowd_of_short_reads_that_block_leaves_a_backend_for_other_statements(start, opening):
    world, other = start(pooled(10))
    crowd = [world.connect() for _ in range(15)]
    assert other.send("SELECT locked FROM t") == "T C Z:I"
    world.server.holds.add("locked")
    for each in crowd:
        each.send(*opening, "SELECT locked FROM t")
    world.wait(0.2)
    assert other.send(*opening, READ).endswith("T C Z:T" if opening else "T C Z:I")
    other.send("COMMIT")
    world.release()
    for each in crowd:
        each.send("COMMIT")
    world.wait(0.2)
    assert sum(socket.backend.ran.count("SELECT locked FROM t") for socket in world.sockets) == 16


@pytest.mark.parametrize("pinned", [0, 2])
def test_another_role_takes_the_backend_beside_a_blocked_crowd_only_if_it_must(start, pinned):
    world, other = start(pooled(12))
    crowd = [world.connect() for _ in range(15)]
    world.connect("second"), world.connect("second")
    for _ in range(pinned):
        crowd.pop().send("SELECT pg_backend_pid()")
    other.send("SELECT locked FROM t")
    world.server.holds.add("locked")
    for each in crowd:
        each.send("SELECT locked FROM t")
    world.wait(0.2)
    world.manager.apply_blockers({each.session.client.pid: (999,) for each in crowd}, world.now)
    for user in ["second", "third"]:
        assert world.connect(user).send(READ) == other.send(READ) == "T C Z:I"
    assert world.connect("fourth").send(READ) == "T C Z:I"


def test_a_crowd_that_is_only_slow_costs_a_parallel_tool_none_of_its_backends(start):
    world, other = start(pooled(12))
    crowd = [world.connect() for _ in range(15)]
    workers = [world.connect("dumper")]
    other.send("SELECT locked FROM t")
    world.server.holds.add("locked")
    for each in crowd:
        each.send("SELECT locked FROM t")
    world.wait(0.2)
    workers.append(world.connect("dumper"))
    assert [each.send("BEGIN", READ) for each in workers] == ["C Z:T T C Z:T"] * 2


def test_a_busy_pool_does_not_move_transactions_between_their_begin_and_their_first_write(start):
    world, first = start(pooled(4))
    clients = [first, *(world.connect() for _ in range(11))]
    for each in clients[:3]:
        each.send("BEGIN", f"INSERT INTO t VALUES ({each.socket.pid})")
    first.send("COMMIT")
    before = world.shared.pools.handovers
    for each in clients[3:]:
        each.send("BEGIN", f"INSERT INTO t VALUES ({each.socket.pid})")
    for each in clients[1:]:
        assert each.send("COMMIT").endswith("Z:I")
    assert world.shared.pools.handovers - before <= len(clients[3:])
    begins = sum(socket.backend.log.count("BEGIN") for socket in world.sockets)
    assert begins == len(clients)


def test_a_client_that_keeps_repeating_its_begin_is_not_remembered_without_end(start):
    world, client = start(pooled(1))
    other = world.connect()
    client.send(*["BEGIN"] * 100)
    assert other.send(READ) == ""
    world.wait(0.1)
    assert (other.read(), client.send("COMMIT"), other.read()) == ("", "C Z:I", "T C Z:I")


def test_in_a_crowded_pool_heavy_statements_take_the_backend_that_has_run_one_before(start):
    world, first = start(pooled(4, "transaction"))
    for each in [first, *(world.connect() for _ in range(4))]:
        each.send(f"INSERT INTO t VALUES ({each.socket.pid})")
    assert [len(socket.backend.ran) > 0 for socket in world.sockets].count(True) == 1


def test_clients_that_set_the_same_names_one_by_one_all_find_a_backend(start):
    world, first = start(pooled(2, "auto"))
    for number, client in enumerate([first, *(world.connect() for _ in range(4))]):
        opening = ["BEGIN", "SET timezone = 'x'", f"SET app.a = '{number}'", "SET app.b = 'b'"]
        assert "E" not in client.send(*opening)
        assert client.send("SHOW app.a", "COMMIT") == f"T D:{number} C Z:T C Z:I"


def test_a_client_that_sets_one_name_leaves_the_last_clean_backend_to_the_others(start):
    world, first = start(pooled(2, "auto"))
    second, plain = world.connect(), world.connect()
    for client in (first, second, first):
        assert "E" not in client.send("BEGIN", "SET app.a = 'a'", READ, "COMMIT")
    assert plain.send(READ) == "T C Z:I"


def test_a_client_never_reads_on_a_backend_with_a_name_that_it_has_not_set(start):
    world, first = start(pooled(1, "auto"))
    second = world.connect()
    first.send("BEGIN", READ, "SET app.a = 'a'", "COMMIT")
    assert second.send("BEGIN", "SET timezone = 'x'", READ).endswith("Z:T E:53300")


def test_a_signal_from_another_process_reaches_only_the_logins_that_it_may(start):
    world, client = start()
    world.occupy()
    client.send(READ)
    calls = [(client.socket.pid, False, world.now, "stop that"), (999, False, world.now, None)]
    for logins, heard in [({"other"}, ""), ({"u"}, "E:57014 Z:I")]:
        carry_out(world.shared, calls, logins)
        world.wait(0.1)
        assert client.read() == heard
