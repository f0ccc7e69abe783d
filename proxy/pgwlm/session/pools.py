"""Who has which backend, who waits for one, and which one is closed to make room.

Invariants:
- A backend has at most one holder, and is taken from it only while that says it can move.
- A pool that has clients keeps a backend for them, unless it can log in again by itself.
- Long statements and pinned clients leave the last backends to short statements.
"""

from collections import deque
from typing import Final

from pgwlm.session.link import ServerSocket
from pgwlm.session.request import Prepared
from pgwlm.wlm.query import Client

NO_NAMES: Final[frozenset[str]] = frozenset()
NO_LIMIT: Final = 1 << 30
_SMALL: Final = 8  # a pool this small shrinks only if none is larger, as it can't grow again
_PEAK_SECONDS: Final = 60.0  # a pool's peak is remembered for one to two times this


class Contents:
    """What a client has left on a backend."""

    def __init__(self, application_name: str) -> None:
        self.application_name = application_name  # the one that RESET brings back there
        self.settings: dict[str, str] = {}
        self.statements: dict[bytes, Prepared] = {}
        self.names = NO_NAMES  # custom parameters, whose existence no reset undoes
        self.has_begun = False  # a transaction that has run nothing
        self.used_by: Tenant | None = None  # it ran more than reads, so others need a reset

    def define(self, names: frozenset[str]) -> None:
        if names and names != self.names:
            self.names |= names


class ServerConnection:
    """One backend of the primary. It passes what happens on its socket to its holder."""

    def __init__(self, socket: ServerSocket, application_name: str) -> None:
        self.socket = socket
        self.pid = socket.pid
        self.contents = Contents(application_name)
        self.holder: Tenant | None = None
        self.pool: Pool | None = None

    def listen(self) -> None:
        self.socket.attach(self._receive, self._set_writable, self._lost)

    def _receive(self, data: bytes) -> None:
        if self.holder is not None:
            self.holder.receive(data)
        elif self.pool is not None:  # a free backend speaks only to say that it is ending
            self.pool.close(self)

    def _set_writable(self, writable: bool) -> None:
        if self.holder is not None:
            self.holder.set_writable(writable)

    def _lost(self) -> None:
        holder = self.holder
        if self.pool is not None:
            self.pool.remove(self)
        if holder is not None:
            holder.lost()


class Tenant:
    """A client, as its pool sees it."""

    def __init__(self, client: Client, login: str) -> None:
        self.client = client
        self.login = login
        self.connection: ServerConnection | None = None
        self.names = NO_NAMES  # the custom parameters that it has set, or is about to
        self.pinned_by = ""  # why it can't leave its backend

    def receive(self, data: bytes) -> None:
        raise NotImplementedError

    def set_writable(self, writable: bool) -> None:
        raise NotImplementedError

    def lost(self) -> None:
        raise NotImplementedError

    def can_move(self) -> bool:
        raise NotImplementedError

    def can_open(self) -> bool:
        """Whether the proxy can log in as this client again by itself."""
        raise NotImplementedError

    def move_in(self, connection: ServerConnection) -> None:
        raise NotImplementedError

    def move_out(self) -> None:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError


class Pools:
    def __init__(self) -> None:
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
        pool.tenants[tenant] = None
        pool.add(tenant.connection)
        if self.is_strict and self.size > self.limit:
            self._admitting.append(tenant)
        pool.offer(tenant)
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
            ranked = sorted(self.all.values(), key=Pool.rank, reverse=True)
            givers = [pool for pool in ranked if pool is not grower]
            largest = max([len(pool.connections) for pool in ranked], default=0)
            if not any(pool.close_one(wanted > 0, min(largest, _SMALL + 1)) for pool in givers):
                break
        while len(self._admitting) > max(0, self.size - self.limit):
            self._admitting.popleft().wake()
        return self.size + wanted <= self.limit

    def wake_cramped(self, besides: "Pool | None") -> None:
        for pool in [each for each in self.cramped if each is not besides]:
            del self.cramped[pool]
            pool.wake_first()

    def tenants(self) -> list[Tenant]:
        return [tenant for pool in self.all.values() for tenant in pool.tenants]

    def connections(self) -> list[ServerConnection]:
        return [connection for pool in self.all.values() for connection in pool.connections]


class Pool:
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
        self._long: set[Tenant] = set()  # they hold a backend for more than a short statement
        self._short_line: deque[Tenant] = deque()
        self._long_line: deque[Tenant] = deque()
        self._peak = self._last_peak = 0
        self._peak_ends = 0.0

    def waiting(self) -> int:
        return len(self._short_line) + len(self._long_line)

    def spare(self) -> int:
        busy = len(self.connections) - len(self._idle)
        return len(self.connections) - max(self._peak, self._last_peak, busy + 1, _SMALL)

    def rank(self) -> tuple[int, int]:
        """Room is taken from the pool with most to spare, or else from the largest."""
        return max(0, self.spare()), len(self.connections) - len(self._long)

    def crowd(self) -> None:
        if not self.is_shared:
            self.is_shared = True
            for tenant in self.tenants:
                tenant.wake()

    def add(self, connection: ServerConnection) -> None:
        connection.pool = self
        self.connections[connection] = None
        self._pools.size += 1
        if connection.holder is None:
            self._idle[connection] = None
            self._dispatch()

    def remove(self, connection: ServerConnection) -> None:
        connection.pool = None
        del self.connections[connection]
        self._idle.pop(connection, None)
        self._pools.size -= 1
        for tenant in [*self._short_line, *self._long_line] if not self.connections else []:
            tenant.wake()
        self._pools.make_room()
        self._pools.wake_cramped(None)

    def close(self, connection: ServerConnection) -> None:
        self._vacate(connection)
        connection.socket.close()
        self.remove(connection)

    def close_one(self, for_another_pool: bool, least: int) -> bool:
        """The newest that can be spared. Unless it can log in again, it must have `least`."""
        usable = len(self.connections) - len(self._long)
        if self.mode == "session":
            return False
        if (for_another_pool and self.spare() <= 0 and self.waiting()) or not self._idle:
            return False
        is_last = usable <= 1 or len(self.connections) < least
        if is_last and not (self.may_open and all(each.can_open() for each in self.tenants)):
            return False
        for connection in reversed(list(self.connections)):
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
        for line in (self._short_line, self._long_line):
            if line:
                line[0].wake()

    def offer(self, tenant: Tenant) -> None:
        """Its backend may be taken, for as long as it says that it can move."""
        connection, pools = tenant.connection, self._pools
        self._long.discard(tenant)
        if connection is not None:
            connection.contents.define(tenant.names)
            self._idle[connection] = None
        if pools.size > pools.limit:  # ahead of its own waiters, or a busy pool would never shrink
            pools.make_room()
        self._dispatch()
        if pools.cramped:
            pools.wake_cramped(self)
        if pools.size < pools.limit and len(self.tenants) <= len(self.connections):
            self.is_shared = any(each.connection is None for each in self.tenants)

    def pin(self, tenant: Tenant) -> None:
        self._long.add(tenant)

    def claim(self, tenant: Tenant, is_long: bool, now: float) -> None:
        """It keeps its backend if it may. Otherwise it gets one now, or waits in line."""
        connection = tenant.connection
        if connection is not None:
            self._idle.pop(connection, None)
            fits = self._fits(connection, tenant) and (not is_long or self.has_room(tenant))
            if fits or not tenant.can_move():
                connection.contents.define(tenant.names)
                self._note_use(tenant, is_long, now)
                return
            self._vacate(connection)
            self._idle[connection] = None
        (self._long_line if is_long else self._short_line).append(tenant)
        self._dispatch()
        self._note_use(tenant, False, now)

    def withdraw(self, tenant: Tenant) -> None:
        for line in (self._short_line, self._long_line):
            if tenant in line:
                line.remove(tenant)

    def leave(self, tenant: Tenant) -> None:
        """Its backend stays for the others if they need it and it is fit for them."""
        connection = tenant.connection
        self.withdraw(tenant)
        self._pools.withdraw(tenant)
        self._long.discard(tenant)
        del self.tenants[tenant]
        if connection is not None and connection.pool is self:
            if self.is_shared and tenant.can_move():
                self._vacate(connection)
                self._idle[connection] = None
            else:
                connection.holder = None
                self.remove(connection)
        surplus = len(self.connections) - len(self.tenants)
        for each in (
            [each for each in self._idle if not each.holder][:surplus] if surplus > 0 else []
        ):
            if each.pool is self:
                self.close(each)
        self._dispatch()
        if not self.tenants:
            del self._pools.all[self._key]
            self._pools.cramped.pop(self, None)

    def _dispatch(self) -> None:
        for line in (self._long_line, self._short_line):
            is_long = line is self._long_line
            passed_over: list[Tenant] = []
            while line and self._idle and (not is_long or self.has_room(line[0])):
                tenant = line.popleft()
                if not self._give_one_to(tenant):
                    passed_over.append(tenant)
                elif is_long:
                    self._long.add(tenant)
            if passed_over:
                line.extendleft(reversed(passed_over))

    def _give_one_to(self, tenant: Tenant) -> bool:
        """In transaction mode the one last used, which is warm. Else the one least missed."""
        order = list(self._idle)
        if self.mode == "transaction":
            order.reverse()
        found: ServerConnection | None = None
        for connection in order:
            if not self._is_idle(connection):
                del self._idle[connection]
            elif self._fits(connection, tenant):
                found = connection
                if connection.contents.names == tenant.names:
                    break
        if found is None:
            return False
        del self._idle[found]
        self._vacate(found)
        self._pools.handovers += 1
        self._pools.is_mixed = True
        found.holder = tenant
        found.contents.define(tenant.names)
        tenant.move_in(found)
        return True

    def _is_idle(self, connection: ServerConnection) -> bool:
        holder = connection.holder
        return connection in self._idle and (holder is None or holder.can_move())

    def _vacate(self, connection: ServerConnection) -> None:
        holder, connection.holder = connection.holder, None
        if holder is not None:
            self._long.discard(holder)
            holder.move_out()

    def has_room(self, tenant: Tenant) -> bool:
        """For one more long statement."""
        size = len(self.connections)
        if tenant in self._long or len(self.tenants) <= size:
            return True
        return len(self._long) < size - (max(1, size // 10) if size > 2 else 0)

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
        others = {
            each.contents.names
            for each in self.connections
            if each is not connection and not (each.holder is not None and each.holder.pinned_by)
        }
        if connection.contents.names in others:
            return False
        movers = [each for each in self.tenants if each is not besides and not each.pinned_by]
        return any(not any(names <= each.names for names in others) for each in movers)

    def _note_use(self, tenant: Tenant, is_long: bool, now: float) -> None:
        if is_long:
            self._long.add(tenant)
        if now >= self._peak_ends:
            self._last_peak, self._peak, self._peak_ends = self._peak, 0, now + _PEAK_SECONDS
        self._peak = max(self._peak, len(self.connections) - len(self._idle))
