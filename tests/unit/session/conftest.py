import pytest

from tests.unit.conversation import ONE_SLOT, World


@pytest.fixture
def start():
    """Makes a World under a policy, and its first client. It is checked when the test ends."""
    worlds = []

    def make(policy=ONE_SLOT):
        worlds.append(World(policy))
        return worlds[-1], worlds[-1].connect()

    yield make
    for world in worlds:
        world.finish()
        assert not any(socket.fence_was_crossed for socket in world.sockets)
        assert len(world.server.writes) == len(set(world.server.writes))
