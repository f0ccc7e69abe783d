"""Who has which backend, and which one is closed to make room.

Invariants:
- A backend has at most one holder, and is taken from it only while that says it can move.
- A pool that has clients keeps a backend for them, unless it can log in again by itself.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from pgwlm.session.backend_line import LONG, BackendLine
from pgwlm.session.server_connection import Keeper, ServerConnection, Tenant

NO_LIMIT: Final = 1 << 30
_SMALL: Final = 8  # backends that a pool keeps, as it may be unable to grow again
_NEARLY_WHOLE: Final = 1.25  # clients for each backend


class Pools:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.all: dict[object, Pool] = {}
        self.mode = "auto"
        self.limit = NO_LIMIT
        self.is_strict = False  # a login waits, rather than keep a backend above the limit
        self.size = 0  # backends, with those that are being opened
        self.is_mixed = False  # some backend has left the client that was told its pid
        self.handovers = 0
        self.wait_seconds = 0.0
        self.cramped: dict[Pool, None] = {}  # they found no room for one more backend
        self._admitting: deque[Tenant] = deque()
        self._newest: Pool | None = None  # that of the last login

    def configure(self, mode: str, limit: int, is_strict: bool) -> None:
        self.mode, self.is_strict = mode, is_strict
        self.limit = NO_LIMIT if mode == "session" else max(1, limit)
        self.make_room()

    def join(self, key: object, mode: str, tenant: Tenant) -> "Pool":
        """With the backend that it has logged in on."""
        key = (key, mode)
        pool = self.all.get(key)
        if pool is None:
            pool = self.all[key] = Pool(self, key, mode)
        assert tenant.connection is not None
        pool.tenants[tenant], self._newest = None, pool
        pool.may_open = True  # whatever stopped the proxy's own login, such as a restart, is over
        pool.add(tenant.connection)
        if self.is_strict and self.size > self.limit:
            self._admitting.append(tenant)
        pool.offer(tenant, False)
        return pool

    def is_admitted(self, tenant: Tenant) -> bool:
        return tenant not in self._admitting

    def withdraw(self, tenant: Tenant) -> None:
        if tenant in self._admitting:
            self._admitting.remove(tenant)

    def make_room(self, grower: "Pool | None" = None) -> bool:
        """Close spare backends until the limit holds, with one more for `grower`."""
        wanted = int(grower is not None)
        while self.size + wanted > self.limit:
            for pool in self.all.values():
                pool.crowd()
            if not any(pool.close_one() for pool in self._givers(grower)):
                break
        while len(self._admitting) > max(0, self.size - self.limit):
            self._admitting.popleft().wake()
        return self.size + wanted <= self.limit

    def _givers(self, grower: "Pool | None") -> list["Pool"]:
        """The pools that can spare a backend: the largest first, and whole or jammed ones last.

        One that can't log in again keeps a few, and all if it is whole: unless the operator has
        set the limit, a newcomer is refused rather than harm others.
        """
        pools = list(self.all.values())
        largest = max([len(pool.connections) for pool in pools if not pool.is_jammed()] or [0])
        few = min(_SMALL, largest - 1 if self.is_strict else max(largest - 1, self.limit // 4))
        ranks: dict[Pool, tuple[int, int]] = {}
        for pool in pools:
            if pool is grower or not pool.has_idle() or (grower is not None and pool.has_waiters()):
                continue
            usable, regrows = pool.usable(), pool.can_regrow()
            is_whole = pool is not self._newest and pool.is_whole() and not regrows
            has_more = usable > 1 and len(pool.connections) > few
            if regrows or (has_more and (self.is_strict or not is_whole)):
                is_large = usable > _SMALL and not is_whole
                ranks[pool] = (-1, 0) if pool.is_jammed() else (int(is_large), usable)
        return sorted(ranks, key=lambda pool: ranks[pool], reverse=True)

    def wake_cramped(self, besides: "Pool | None") -> None:
        for pool in [each for each in self.cramped if each is not besides]:
            del self.cramped[pool]
            pool.wake_first()

    def tenants(self) -> list[Tenant]:
        return [tenant for pool in self.all.values() for tenant in pool.tenants]

    def logins(self) -> set[str]:
        return {next(iter(pool.tenants)).login for pool in self.all.values() if pool.tenants}

    def connections(self) -> list[ServerConnection]:
        return [connection for pool in self.all.values() for connection in pool.connections]


class Pool(Keeper):
    """The backends of one login, database, startup packet and set of role defaults."""

    def __init__(self, pools: Pools, key: object, mode: str) -> None:
        self.mode = mode
        self.connections: dict[ServerConnection, None] = {}
        self.tenants: dict[Tenant, None] = {}
        self.is_shared = False  # its clients keep themselves ready to move
        self.is_opening = False
        self.may_open = True  # until a login of the proxy's own has not given a backend like these
        self._pools = pools
        self._key = key
        self._idle: dict[ServerConnection, None] = {}  # free, or offered; the oldest first
        self._warmest: ServerConnection | None = None  # the last to have run long work
        self._line = BackendLine(pools.clock)
        self._give = self._give_one_to

    def waiting(self) -> int:
        return len(self._line.waiters())

    def has_waiters(self) -> bool:
        return self._line.has_waiters()

    def has_idle(self) -> bool:
        return self.mode != "session" and len(self._idle) > 0

    def usable(self) -> int:
        return len(self.connections) - self._line.long_holders()

    def can_regrow(self) -> bool:
        return self.may_open and all(each.can_open() for each in self.tenants)

    def is_whole(self) -> bool:
        """It has about a backend for each client, which in `auto` each needs once it writes."""
        most = min(self._pools.limit, len(self.connections) * _NEARLY_WHOLE)
        return self.mode == "auto" and len(self.tenants) <= most

    def is_jammed(self) -> bool:
        """All that it could give is the backend that its other clients live on."""
        return self._line.is_jammed()

    def crowd(self) -> None:
        if not self.is_shared:
            self.is_shared = True
            for tenant in self.tenants:
                tenant.wake()

    def add(self, connection: ServerConnection) -> None:
        connection.pool = self
        self.connections[connection] = None
        self._pools.size += 1
        self._resized()
        if connection.holder is None:
            self._idle[connection] = None
            self.dispatch()

    def remove(self, connection: ServerConnection) -> None:
        connection.pool = None
        del self.connections[connection]
        self._idle.pop(connection, None)
        self._pools.size -= 1
        self._resized()
        if connection.holder is not None:
            self._line.release(connection.holder, False)
        for tenant in self._line.firsts() if self.connections else self._line.waiters():
            tenant.wake()
        self._pools.make_room()
        self._pools.wake_cramped(None)

    def close(self, connection: ServerConnection) -> None:
        self._vacate(connection)
        connection.socket.close()
        self.remove(connection)

    def close_one(self) -> bool:
        """The coldest that no client needs."""
        usable = self.usable()
        for connection in sorted(self.connections, key=lambda each: not each.is_warm)[::-1]:
            if self._is_idle(connection) and (usable <= 1 or not self._is_needed(connection)):
                self._pools.is_mixed = True
                self.close(connection)
                return True
        return False

    def begin_opening(self) -> bool:
        """Whether a waiting client is to log in again. `end_opening` must follow."""
        if self.is_opening or not self.may_open:
            return False
        if not self._pools.make_room(self):
            self._pools.cramped[self] = None
            return False
        self.is_opening = True
        self._pools.size += 1
        return True

    def end_opening(self, worked: bool) -> None:
        self.is_opening, self.may_open = False, worked
        self._pools.size -= 1
        self.wake_first()

    def wake_first(self) -> None:
        for tenant in self._line.firsts():
            tenant.wake()

    def offer(self, tenant: Tenant, has_run: bool) -> None:
        """Its backend may be taken, for as long as it says that it can move."""
        connection, pools = tenant.connection, self._pools
        self._line.release(tenant, has_run)
        if connection is not None:
            connection.contents.define(tenant.names)
            self._idle[connection] = None
            if has_run and tenant.wants == LONG:
                connection.is_warm, self._warmest = True, connection
        if pools.size > pools.limit:  # ahead of its own waiters, or a busy pool would never shrink
            pools.make_room()
        self.dispatch()
        if pools.cramped:
            pools.wake_cramped(self)
        if pools.size < pools.limit and len(self.tenants) <= len(self.connections):
            self.is_shared = any(each.connection is None or each.foreign for each in self.tenants)

    def pin(self, tenant: Tenant) -> None:
        self._line.hold(tenant, len(self._idle))

    def claim(self, tenant: Tenant) -> None:
        """It keeps its backend if it may. Otherwise it gets one now, or waits in line."""
        connection = tenant.connection
        if connection is not None:
            if not tenant.can_move() or self._may_keep(connection, tenant):
                self._idle.pop(connection, None)
                connection.contents.define(tenant.names)
                self._line.hold(tenant, len(self._idle))
                return
            self._vacate(connection)
            self._idle[connection] = None
        self._line.join(tenant)
        self.dispatch()

    def is_misplaced(self, tenant: Tenant) -> bool:
        """Whether it had better leave the backend that it is using, if it can."""
        own = tenant.connection
        if not self._has_room(tenant):
            return True
        if own is None or self._fits(own, tenant):
            return False
        others = [each for each in self._unpinned() if each is not own]
        return any(self._fits(it, tenant) or it.contents.names > tenant.names for it in others)

    def withdraw(self, tenant: Tenant) -> None:
        self._line.withdraw(tenant)
        self.dispatch()

    def leave(self, tenant: Tenant) -> None:
        """Its backend stays for the others if they need it and it is fit for them."""
        connection = tenant.connection
        self._line.withdraw(tenant)
        self._line.release(tenant, False)
        self._pools.withdraw(tenant)
        del self.tenants[tenant]
        self._resized()
        if connection is not None and connection.pool is self:
            if self.is_shared and tenant.can_move():
                self._vacate(connection)
                self._idle[connection] = None
            else:
                connection.pass_to(None)
                self.remove(connection)
        surplus = len(self.connections) - len(self.tenants)
        free = [each for each in self._idle if not each.holder] if surplus > 0 else []
        for each in free[:surplus]:
            if each.pool is self:
                self.close(each)
        self.dispatch()
        if not self.tenants:
            del self._pools.all[self._key]
            self._pools.cramped.pop(self, None)

    def dispatch(self) -> None:
        while self._idle and self._line.serve_next(len(self._idle), self._give):
            pass

    def _has_room(self, tenant: Tenant) -> bool:
        is_busy = tenant.connection is not None and tenant.connection not in self._idle
        return self._line.has_room(tenant, len(self._idle) + int(is_busy))

    def _may_keep(self, connection: ServerConnection, tenant: Tenant) -> bool:
        if not (self._fits(connection, tenant) and self._has_room(tenant)):
            return False
        return connection.is_warm or self._warm_one_for(tenant) is None

    def _warm_one_for(self, tenant: Tenant) -> ServerConnection | None:
        """A heavy read on a new backend first has to map all the buffers that it touches."""
        warm = self._warmest
        if warm is None or tenant.wants != LONG or not self.is_shared:
            return None
        return warm if self._is_idle(warm) and self._fits(warm, tenant) else None

    def _give_one_to(self, tenant: Tenant) -> bool:
        """In transaction mode the one last used, which is warm. Else the one least missed."""
        order = list(self._idle)
        if self.mode == "transaction":
            order.reverse()
        elif (warm := self._warm_one_for(tenant)) is not None:
            order = [warm]
        found: ServerConnection | None = None
        for connection in order:
            if not self._is_idle(connection):
                del self._idle[connection]
            elif self._fits(connection, tenant):
                found = connection
                if connection.contents.names == tenant.names:
                    break
        found = found or self._last_resort_for(tenant)
        if found is None:
            return False
        del self._idle[found]
        self._vacate(found)
        self._pools.handovers += 1
        self._pools.is_mixed = True
        found.pass_to(tenant)
        found.contents.define(tenant.names)
        self._line.hold(tenant, len(self._idle))
        tenant.move_in(found)
        return True

    def _last_resort_for(self, tenant: Tenant) -> ServerConnection | None:
        """A client that is only setting things will most likely go on to set what others have."""
        if tenant.may_read_settings or not self.is_shared:
            return None
        alike = [each for each in self._idle if each.contents.names > tenant.names]
        if not alike or any(self._fits(each, tenant) for each in self._unpinned()):
            return None
        return min(alike, key=lambda each: len(each.contents.names))

    def _unpinned(self) -> list[ServerConnection]:
        return [each for each in self.connections if not (each.holder and each.holder.pinned_by)]

    def _is_idle(self, connection: ServerConnection) -> bool:
        holder = connection.holder
        return connection in self._idle and (holder is None or holder.can_move())

    def _vacate(self, connection: ServerConnection) -> None:
        holder = connection.holder
        connection.pass_to(None)
        if holder is not None:
            self._line.release(holder, False)
            holder.move_out()

    def _fits(self, connection: ServerConnection, tenant: Tenant) -> bool:
        """A client must not find a custom parameter that it has never set."""
        names = connection.contents.names
        if names == tenant.names or self.mode == "transaction":
            return True
        return names < tenant.names and not self._is_needed(connection, tenant)

    def _is_needed(self, connection: ServerConnection, besides: Tenant | None = None) -> bool:
        """Whether it is the last backend that would do for some client."""
        if self.mode == "transaction":
            return False
        others = {each.contents.names for each in self._unpinned() if each is not connection}
        if connection.contents.names in others:
            return False
        movers = [each for each in self.tenants if each is not besides and not each.pinned_by]
        return any(not any(names <= each.names for names in others) for each in movers)

    def _resized(self) -> None:
        self._line.resize(len(self.connections), len(self.tenants))
