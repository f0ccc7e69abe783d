"""A pool that can log in again by itself."""

from tests.unit.conversation import World
from tests.unit.session.test_pools import READ, pooled


def test_a_pool_whose_own_login_once_failed_grows_again_after_a_client_has_logged_in():
    world = World(pooled(1))
    world.can_log_in = True
    first, second = world.connect(), world.connect()
    (pool,) = world.shared.pools.all.values()
    world.shared.pools.configure("transaction", 2, True)
    assert pool.begin_opening()
    pool.end_opening(False)
    world.shared.pools.configure("transaction", 1, True)
    world.connect()
    world.shared.pools.configure("transaction", 2, True)
    assert [each.send("BEGIN", READ) for each in (first, second)] == ["C Z:T T C Z:T"] * 2
    world.finish()
