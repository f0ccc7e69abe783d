"""How many of the server's connections this proxy may have, and the line of logins for one."""

import asyncio
import time

from pgwlm.policy.settings import Settings
from pgwlm.relay.backend import Backend
from pgwlm.relay.channel import Channel
from pgwlm.relay.oversight import Oversight
from pgwlm.relay.refusal import Refusal
from pgwlm.session.pools import NO_LIMIT, Pools
from pgwlm.wire.messages import TOO_MANY_CONNECTIONS

SLOW_LOGIN = 3.0  # after this long, a login gives its connection up to one that waits for it
_BRISK_SECONDS = 0.05  # a login that takes longer is waiting for something other than a core
_PASSED_SECONDS = 2.0  # newcomers go ahead of a login for this long, and then take turns
_LOOK_SECONDS = 0.25
_SQUEEZED_SECONDS = 10.0  # after the server has refused a login, the pools stay smaller this long


class Room:
    def __init__(self, settings: Settings, oversight: Oversight, pools: Pools) -> None:
        self.settings = settings
        self.backends = 0  # logged in, and not yet closed by the server
        self.control_connections = 2  # that this process keeps open for itself
        self._oversight = oversight
        self._pools = pools
        self._logins: dict[Channel, float] = {}  # each has a connection; since when
        self._line: dict[asyncio.Event, float] = {}  # since when
        self._is_oldests_turn = False
        self._unpooled = 0  # replication connections
        self._open: set[Backend] = set()
        self._left_behind: set[Backend] = set()  # on a former server, and not in `backends`
        self._elsewhere: list[int] = []  # the backends of each other proxy or process
        self._retired: list[int] = []  # those of them that take no more logins
        self._control_elsewhere = 0
        self._shares_pool_size = False
        self._squeezed_to = NO_LIMIT
        self._relief: asyncio.TimerHandle | None = None
        self._even_limit = self._for_logins = 0
        self.share_out()

    def see_others(
        self, backends: list[int], retired: list[int], of_a_restart: bool, control: int = 0
    ) -> None:
        if (backends, retired, control) != (
            self._elsewhere,
            self._retired,
            self._control_elsewhere,
        ):
            self._control_elsewhere = control
            self._elsewhere, self._retired, self._shares_pool_size = backends, retired, of_a_restart
            self.share_out()
            self._wake_next()

    def share_out(self) -> None:
        """Tell the pools their limit. A few connections stay free for logins in progress."""
        settings, pools, most = self.settings, self._pools, self._most()
        everyone, retired = len(self._elsewhere) + 1, self._retired
        even = max(most // everyone, (most - sum(retired)) // (everyone - len(retired)))
        self._for_logins = min(max(2, (even - self._unpooled) // 25), (even - self._unpooled) // 3)
        set_aside = self._unpooled + self._for_logins
        self._even_limit = even - set_aside
        # A closed backend may be gone for good, so those over its share go only once needed.
        unneeded = min(self._pooled(), pools.limit, most - sum(self._elsewhere) - set_aside)
        limit = min(max(self._even_limit, unneeded), self._squeezed_to)
        is_strict = settings.pool_size is not None and settings.pool_size <= limit
        limit = min(limit, self._pool_size()) + len(self._left_behind)
        pools.configure("session" if settings.observe else settings.pool_mode, limit, is_strict)

    def give_way(self) -> None:
        """The server is full all the same, so a spare backend goes, for the next login."""
        if self._relief is not None:
            self._relief.cancel()
        self._squeeze(self._pooled() - 1)
        loop = asyncio.get_running_loop()
        self._relief = loop.call_later(_SQUEEZED_SECONDS, self._squeeze, NO_LIMIT)

    def _squeeze(self, limit: int) -> None:
        self._squeezed_to = limit
        self.share_out()
        self._pools.wake_cramped(None)

    def check(self, clients: int) -> None:
        """Refuses a client for whom no room can ever be made. `clients` are those here already."""
        settings, logins = self.settings, len(self._logins)
        self.share_out()
        if settings.max_connections is not None and clients >= settings.max_connections:
            raise _too_many(settings.max_connections, "pgwlm's max_connections")
        if self._pools.mode == "session":
            if settings.pool_size is not None and self._pooled() + logins >= self._pool_size():
                raise _too_many(settings.pool_size, "pool_size")
            if not self._is_free():
                raise self.refusal()

    def refusal(self) -> Refusal:
        return _too_many(self._most(), "the server's max_connections")

    async def enter(self, client: Channel, arriving: int = 0) -> None:
        """Wait for a connection to log in on. `leave` must follow.

        With the `arriving`, who have yet to speak, there may be more than the server can take. Such
        a crowd goes a few at a time, so that a newcomer need not share the cores with all of it.
        """
        crowded = self._own() + arriving >= self._most()
        if self._line or not self._is_free() or (crowded and self._is_busy()):
            await self._wait_in_line()
        self._logins[client] = time.monotonic()

    async def _wait_in_line(self) -> None:
        turn, began = asyncio.Event(), time.monotonic()
        self._line[turn] = began
        try:
            while self._next() is not turn or not self._is_free() or self._is_busy():
                if time.monotonic() >= began + self.settings.login_timeout * 0.9:
                    raise self.refusal()
                is_next = self._next() is turn
                if is_next and not self._is_free():
                    self._drop_slow_login()
                seconds = _BRISK_SECONDS if is_next else _LOOK_SECONDS
                timer = asyncio.get_running_loop().call_later(seconds, turn.set)
                await turn.wait()
                turn.clear()
                timer.cancel()
            self._is_oldests_turn = turn is not next(iter(self._line))
        finally:
            del self._line[turn]
            self._wake_next()

    def leave(self, client: Channel) -> None:
        self._logins.pop(client, None)
        self._wake_next()

    def count(self, backend: Backend, pooled: bool) -> None:
        def gone(_: object) -> None:
            self._open.remove(backend)
            if backend in self._left_behind:
                self._left_behind.remove(backend)
                self.share_out()
            else:
                self.backends -= 1
            self._unpooled -= int(not pooled)
            self._wake_next()

        self.backends += 1
        self._unpooled += int(not pooled)
        self._open.add(backend)
        backend.channel.gone.add_done_callback(gone)

    def write_off(self, servers: set[str]) -> None:
        self._left_behind = {backend for backend in self._open if backend.server in servers}
        self.backends = len(self._open) - len(self._left_behind)
        self.share_out()
        self._pools.wake_cramped(None)
        self._wake_next()

    def _pooled(self) -> int:
        return max(0, self._pools.size - len(self._left_behind))

    def _pool_size(self) -> int:
        size = self.settings.pool_size or NO_LIMIT
        others = self._elsewhere if self._shares_pool_size else []
        return max(size - sum(others), size // (len(others) + 1), 1)

    def _most(self) -> int:
        room = self._oversight.connection_room
        # For this process, for its successor, and for one look at a catalog.
        reserved = max(self.settings.reserved_connections, 2 * self.control_connections + 1)
        return NO_LIMIT if room is None else max(1, room - reserved - self._control_elsewhere)

    def _is_free(self) -> bool:
        """The others' counts are old, so only pinned clients take this proxy past its share."""
        own, elsewhere = self._own(), self._elsewhere
        if self._retired and own < self.control_connections:
            return True  # on its successor's reserve, or an old process could shut logins out
        share = max(self._even_limit, self._pooled()) + self._unpooled + max(1, self._for_logins)
        may_grow = not elsewhere or own < share or self._pools.mode == "session"
        return may_grow and own + sum(elsewhere) < self._most()

    def _own(self) -> int:
        return self.backends + len(self._logins)

    def _is_busy(self) -> bool:
        lately = time.monotonic() - _BRISK_SECONDS
        return sum(since > lately for since in self._logins.values()) >= max(2, self._for_logins)

    def _next(self) -> asyncio.Event:
        oldest, since = next(iter(self._line.items()))
        is_due = self._is_oldests_turn and time.monotonic() > since + _PASSED_SECONDS
        return oldest if is_due else next(reversed(self._line))

    def _wake_next(self) -> None:
        if self._line:
            self._next().set()

    def _drop_slow_login(self) -> None:
        for client, since in self._logins.items():
            if time.monotonic() >= since + SLOW_LOGIN:
                client.abort()
            return


def _too_many(limit: int, fix: str) -> Refusal:
    return Refusal(
        "too_many_connections",
        TOO_MANY_CONNECTIONS,
        f"sorry, too many clients already: pgwlm allows {limit}",
        f"Close idle connections, or raise {fix}.",
    )
