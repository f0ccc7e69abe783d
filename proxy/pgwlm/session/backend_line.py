"""The order in which the clients of one pool get backends, and who may have the last ones.

A backend is held for a kind of work: a short statement's fingerprint, or one of those below. No
kind takes all the backends that are kept for short statements, so one locked table or one crowd of
pinned clients can't shut the others out. Otherwise the first to come is the first served.

A kept backend that another kind has just borrowed still counts as kept. Or else a steady mix of
short statements, which leaves none free, would shut out every kind that already holds one.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from pgwlm.session.server_connection import Tenant

NO_WORK: Final = 0
LONG: Final = -1  # a statement that may take long, or a pinned client
BEGINS: Final = -2

_FLOW_SECONDS: Final = 0.02
_LOAN_SECONDS: Final = 1.0  # a borrower that takes longer may be stuck, so another backend is kept
_YIELD_SECONDS: Final = 2.0  # long work makes way for short for this, times its share of the pool
_FEW: Final = 8  # in a smaller pool, an unused backend would cost short statements too much


class BackendLine:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._size = self._kept = 0
        self._holders: dict[Tenant, int] = {}  # with the kind
        self._held: dict[int, int] = {}  # by kind
        self._borrowers: dict[Tenant, float] = {}  # of kept backends; until when that counts
        self._last_long: Tenant | None = None  # while it holds, the next makes way for short work
        self._long_yields_until = 0.0
        self._arrived: deque[Tenant] = deque()
        self._passed_over: dict[int, deque[Tenant]] = {}  # by kind; they came before those
        self._flows_until = 0.0  # the kinds that fill the pool are making way for one another

    def waiters(self) -> list[Tenant]:
        return [each for line in self._lines() for each in line]

    def firsts(self) -> list[Tenant]:
        return [line[0] for line in self._lines() if line]

    def has_waiters(self) -> bool:
        return len(self._arrived) > 0 or len(self._passed_over) > 0

    def resize(self, backends: int, clients: int) -> None:
        self._size = backends
        self._kept = (
            min(max(1, backends // 10), clients - backends) if clients > backends > 2 else 0
        )

    def long_holders(self) -> int:
        return self._held.get(LONG, 0)

    def is_jammed(self) -> bool:
        """Short statements were seen blocked on all but one of the backends that long work leaves.

        A pause is not enough to go by, as a smaller pool then gives room that it can't get back.
        """
        if self._size < _FEW or not self._passed_over:
            return False
        short = [each.client.query for each, kind in self._holders.items() if kind != LONG]
        blocked = [query for query in short if query is not None and query.run.blocked_by]
        return len(blocked) >= max(1, self._size - self.long_holders() - 1)

    def hold(self, tenant: Tenant, free: int) -> None:
        """`free` backends are left."""
        kind, before = tenant.wants, self._holders.get(tenant)
        if kind == before:
            return
        self.release(tenant, False)
        self._holders[tenant] = kind
        alike = self._held[kind] = self._held.get(kind, 0) + 1
        if kind == LONG and self._kept:
            self._last_long = tenant
            self._long_yields_until = self._clock() + _YIELD_SECONDS * alike / self._size
        elif free < self._kept and free + self._lent(tenant) < self._kept:
            self._borrowers[tenant] = self._clock() + _LOAN_SECONDS

    def release(self, tenant: Tenant, has_run: bool) -> None:
        kind = self._holders.pop(tenant, None)
        if kind is None:
            return
        self._borrowers.pop(tenant, None)
        if tenant is self._last_long:
            self._last_long, self._long_yields_until = None, 0.0
        alike = self._held.pop(kind)
        if alike > 1:
            self._held[kind] = alike - 1
        if has_run and alike > self._kept:
            self._flows_until = self._clock() + _FLOW_SECONDS

    def has_room(self, tenant: Tenant, free: int) -> bool:
        """For what it wants. `free` counts a backend of its own."""
        kind, kept = tenant.wants, self._kept
        alike = self._held.get(kind, 0)
        if self._holders.get(tenant) == kind:
            return True
        if kind == LONG and alike >= self._size - kept:
            return False
        if free > kept or (free > 0 and free + self._lent(tenant) > kept):
            return True
        # Let in now, a BEGIN would only have to give the backend up again at its first statement.
        if kind == BEGINS and self._clock() < self._flows_until:
            tenant.wake_within(_FLOW_SECONDS)
            return False
        return free > alike or (free > 0 and self._size < _FEW)

    def join(self, tenant: Tenant) -> None:
        self._arrived.append(tenant)

    def withdraw(self, tenant: Tenant) -> None:
        for line in self._lines():
            if tenant in line:
                line.remove(tenant)
        self._passed_over = {kind: line for kind, line in self._passed_over.items() if line}

    def serve_next(self, free: int, give: Callable[[Tenant], bool]) -> bool:
        """Whether `give` found a backend for anyone."""
        for kind, line in self._passed_over.items():
            for tenant in line if self.has_room(line[0], free) else ():
                if give(tenant):
                    line.remove(tenant)
                    del self._passed_over[kind]
                    if line:  # the kinds take turns
                        self._passed_over[kind] = line
                    return True
        while self._arrived:
            tenant = self._arrived.popleft()
            if self.has_room(tenant, free) and give(tenant):
                return True
            if tenant.wants not in self._passed_over:
                self._passed_over[tenant.wants] = deque()
            self._passed_over[tenant.wants].append(tenant)
        return False

    def _lent(self, tenant: Tenant) -> int:
        """The kept backends that it may expect other kinds to give back soon."""
        if not self._borrowers:
            return 0
        now, kind = self._clock(), tenant.wants
        if kind == LONG and now < self._long_yields_until:
            return 0
        return sum(
            now < until and each is not tenant and self._holders[each] != kind
            for each, until in self._borrowers.items()
        )

    def _lines(self) -> list[deque[Tenant]]:
        return [*self._passed_over.values(), self._arrived]
