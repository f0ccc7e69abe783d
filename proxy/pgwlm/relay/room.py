"""How many of the server's connections this proxy may have, and the line of logins for one."""

import asyncio
import time
from collections import deque

from pgwlm.policy.settings import Settings
from pgwlm.relay.channel import Channel
from pgwlm.relay.oversight import Oversight
from pgwlm.relay.refusal import Refusal
from pgwlm.session.pools import NO_LIMIT, Pools
from pgwlm.wire.messages import TOO_MANY_CONNECTIONS

SLOW_LOGIN = 3.0  # after this long, a login gives its connection up to one that waits for it
_LOOK_SECONDS = 0.25


class Room:
    def __init__(self, settings: Settings, oversight: Oversight, pools: Pools) -> None:
        self.settings = settings
        self.backends = 0  # logged in, and not yet closed by the server
        self._oversight = oversight
        self._pools = pools
        self._logins: dict[Channel, float] = {}  # each has a connection; since when
        self._line: deque[asyncio.Event] = deque()
        self._unpooled = 0  # replication connections
        self._elsewhere: list[int] = []  # the backends of each other proxy or process
        self._even_limit = self._for_logins = 0
        self.share_out()

    def see_others(self, backends: list[int]) -> None:
        if backends != self._elsewhere:
            self._elsewhere = backends
            self.share_out()
            self._wake_first()

    def share_out(self) -> None:
        """Tell the pools their limit. A few connections stay free for logins in progress."""
        settings, most = self.settings, self._most()
        even = most // (len(self._elsewhere) + 1) - self._unpooled
        self._for_logins = min(max(2, even // 25), even // 3)
        limit = self._even_limit = even - self._for_logins
        is_strict = settings.pool_size is not None and settings.pool_size <= limit
        limit = min(limit, settings.pool_size or NO_LIMIT)
        self._pools.configure(
            "session" if settings.observe else settings.pool_mode, limit, is_strict
        )

    def check(self, clients: int) -> None:
        """Refuses a client for whom no room can ever be made. `clients` are those here already."""
        settings, logins = self.settings, len(self._logins)
        self.share_out()
        if settings.max_connections is not None and clients >= settings.max_connections:
            raise _too_many(settings.max_connections, "pgwlm's max_connections")
        if self._pools.mode == "session":
            if settings.pool_size is not None and self._pools.size + logins >= settings.pool_size:
                raise _too_many(settings.pool_size, "pool_size")
            if not self._is_free():
                raise self.refusal()

    def refusal(self) -> Refusal:
        return _too_many(self._most(), "the server's max_connections")

    async def enter(self, client: Channel) -> None:
        """Wait for a connection to log in on. `leave` must follow."""
        if self._line or not self._is_free():
            deadline = time.monotonic() + self.settings.login_timeout * 0.9
            self._line.append(turn := asyncio.Event())
            try:
                while self._line[0] is not turn or not self._is_free():
                    if time.monotonic() >= deadline:
                        raise self.refusal()
                    if self._line[0] is turn:
                        self._drop_slow_login()
                    timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, turn.set)
                    await turn.wait()
                    turn.clear()
                    timer.cancel()
            finally:
                self._line.remove(turn)
                self._wake_first()
        self._logins[client] = time.monotonic()

    def leave(self, client: Channel) -> None:
        self._logins.pop(client, None)
        self._wake_first()

    def count(self, backend: Channel, pooled: bool) -> None:
        def gone(_: object) -> None:
            self.backends -= 1
            self._unpooled -= int(not pooled)
            self._wake_first()

        self.backends += 1
        self._unpooled += int(not pooled)
        backend.gone.add_done_callback(gone)

    def _most(self) -> int:
        room = self._oversight.connection_room
        return NO_LIMIT if room is None else max(1, room - self.settings.reserved_connections)

    def _is_free(self) -> bool:
        """The others' counts are old, so only pinned clients take this proxy past its share."""
        own, elsewhere = self.backends + len(self._logins), self._elsewhere
        share = max(self._even_limit, self._pools.size) + self._unpooled + max(1, self._for_logins)
        may_grow = not elsewhere or own < share or self._pools.mode == "session"
        return may_grow and own + sum(elsewhere) < self._most()

    def _wake_first(self) -> None:
        if self._line:
            self._line[0].set()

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
