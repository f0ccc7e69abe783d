"""The order of a pool's line, while a mix of short statements leaves no backend free."""

from itertools import count

import pytest

from pgwlm.session.backend_line import BEGINS, LONG, BackendLine
from pgwlm.session.server_connection import Tenant
from pgwlm.wlm.query import Client, Owner

SIZE, HOT = 10, 7


def wanting(kind):
    tenant = Tenant(Client(Owner(), 1, "u", "d", ""), "u")
    tenant.wants = kind
    return tenant


class Busy:
    """Each short statement differs from the others, and another is always waiting."""

    def __init__(self, *stuck):
        self.now, self.kinds, self.running, self.stuck = 0.0, count(100), [], []
        self.line = BackendLine(lambda: self.now)
        self.line.resize(SIZE, 100)
        self.come(*stuck, *(next(self.kinds) for _ in range(20)))

    def free(self):
        return SIZE - len(self.running) - len(self.stuck)

    def give(self, client):
        (self.running if client.wants >= 100 else self.stuck).append(client)
        self.line.hold(client, self.free())
        return True

    def come(self, *kinds):
        for kind in kinds:
            self.line.join(wanting(kind))
        while self.free() and self.line.serve_next(self.free(), self.give):
            pass

    def run(self, seconds):
        for _ in range(round(seconds * 100)):
            self.now += 0.01
            self.line.release(self.running.pop(0), True)
            self.come(next(self.kinds))


@pytest.mark.parametrize("kind", [LONG, BEGINS, HOT])
def test_a_kind_that_already_holds_a_backend_gets_another(kind):
    pool = Busy(kind)
    pool.come(kind)
    pool.run(0.5)
    assert len(pool.stuck) == 2


@pytest.mark.parametrize("kind", [LONG, HOT])
def test_a_crowd_that_is_stuck_never_gets_the_last_backend(kind):
    pool = Busy()
    pool.come(*[kind] * 20)
    pool.run(20)
    assert (len(pool.stuck), len(pool.running)) == (SIZE - 1, 1)


def test_a_crowd_of_long_statements_takes_backends_from_short_ones_slowly():
    pool = Busy()
    pool.come(*[LONG] * 20)
    pool.run(2)
    assert 2 <= len(pool.stuck) <= SIZE // 2


def test_a_borrower_that_is_stuck_no_longer_stands_for_the_kept_backend():
    pool = Busy(*[HOT] * (SIZE - 1), HOT + 1)
    pool.now += 5
    pool.line.release(pool.stuck.pop(0), True)
    assert not pool.line.has_room(wanting(HOT), pool.free())
