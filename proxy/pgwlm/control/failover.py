"""Chooses, among the upstream's hosts, the one server that the whole proxy uses.

Logins and the proxy's own connections never choose for themselves: a pid means nothing on another
server.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import asyncpg

from pgwlm.control.connect import ROLE, connect, suitability
from pgwlm.control.reconnect import reconnecting
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Settings
from pgwlm.policy.url import narrowed, place, servers
from pgwlm.relay.upstream import Upstream

log = logging.getLogger(__name__)

_ASK_INTERVAL: Final = 0.5
_SILENCE: Final = 2.0  # after this long without an answer, a host counts as down
_ROLE_UNKNOWN: Final = 0.5  # up, but it refuses the control role; below any suitable host
# Of a primary. A checkpoint's timeline would lag behind a promotion.
_TIMELINE: Final = """
    SELECT system_identifier, ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8
    FROM pg_control_system()"""


@dataclass(slots=True, eq=False)
class _Host:
    url: str
    place: str
    upstream: Upstream  # made in advance, so that a failover reads no file and can't fail
    score: float = 0.0
    heard_at: float = -math.inf
    system: int = 0  # the same for a primary and its standbys
    timeline: int = 0  # when it was last a primary; each promotion raises it. 0 if unknown
    is_standby: bool = False

    def standing(self) -> float:
        return self.score if time.monotonic() < self.heard_at + _SILENCE else 0.0

    def is_replaced_by(self, other: "_Host") -> bool:
        is_older = self.system == other.system and 0 < self.timeline < other.timeline
        return is_older and not self.is_standby


class Failover:
    """With one host, it opens no connection and never changes its choice."""

    def __init__(self, url: str) -> None:
        """Raises ConfigError."""
        if not url:
            raise ConfigError(
                "no PostgreSQL server is named. Give --upstream postgresql://ROLE@HOST/DATABASE,"
                " or set PGWLM_UPSTREAM, or put upstream in the configuration file."
            )
        try:
            found = servers(url)
            self._hosts = [
                _Host(
                    narrowed(url, server) if len(found) > 1 else url,
                    place(server),
                    Upstream.from_options(server),
                )
                for server in found
            ]
        except ConfigError as error:
            raise ConfigError(f"upstream: {error}") from None
        self.url = url
        self._target = found[0]["target_session_attrs"]
        self._chosen = self._hosts[0]
        self._replaced: list[_Host] = []
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def place(self) -> str:
        return self._chosen.place

    @property
    def upstream(self) -> Upstream:
        return self._chosen.upstream

    @property
    def lineage(self) -> tuple[int, int]:
        """The chosen host's system and timeline, which a successor can't ask for if it is down."""
        return self._chosen.system, self._chosen.timeline

    @property
    def expects_standby(self) -> bool:
        return self._target in ("any", "standby", "read-only", "prefer-standby")

    @property
    def wants_primary(self) -> bool:
        return self._target in ("primary", "read-write")

    def narrow(self, settings: Settings) -> Settings:
        """The settings with the chosen host as their only one."""
        return replace(settings, upstream=self._chosen.url)

    def renew(self, fresh: "Failover") -> None:
        """Takes over the certificates of one that has just been made from the same URL."""
        upstreams = {host.url: host.upstream for host in fresh._hosts}
        for host in self._hosts:
            host.upstream = upstreams.get(host.url, host.upstream)

    async def start(self, in_use: str = "", lineage: Sequence[int] = (0, 0)) -> None:
        """Makes a first choice. The host at `in_use` is kept unless another is better."""
        if len(self._hosts) == 1:
            return
        self._hosts.sort(key=lambda host: host.place != in_use)
        self._chosen = first = self._hosts[0]
        if first.place == in_use:
            first.system, first.timeline = lineage
        for host in self._hosts:
            complaint = partial("cannot ask {} for its role: {}".format, host.place)
            watching = reconnecting(partial(self._watch, host), complaint)
            self._tasks.append(asyncio.create_task(watching))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE):
                while any(host.heard_at == -math.inf for host in self._hosts):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        newer = [first] if first.place == in_use else self._hosts
        current = [host for host in self._hosts if not any(map(host.is_replaced_by, newer))]
        self._chosen = max(current, key=_Host.standing)
        log.info("using PostgreSQL at %s", self.place)

    def choose(self) -> bool:
        """Moves to a better host, and says whether there was one."""
        self._note_replaced()
        best = max((host for host in self._hosts if host not in self._replaced), key=_Host.standing)
        # Nothing is given up for a host whose role is unknown: it may be a standby.
        if best.standing() <= max(self._chosen.standing(), _ROLE_UNKNOWN):
            return False
        log.warning("failing over from %s to %s", self.place, best.place)
        self._chosen = best
        return True

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _note_replaced(self) -> None:
        """A former primary that is started again takes writes, but lacks those since it stopped."""
        running = [
            host
            for host in self._hosts
            if host.standing() > _ROLE_UNKNOWN and host.is_replaced_by(self._chosen)
        ]
        for host in running:
            if host not in self._replaced:
                log.warning(
                    "%s runs as a primary, but %s has replaced it, so pgwlm will not fail over to"
                    " it. Stop it, or make it a standby with pg_rewind. To use it after all, name"
                    " it alone in upstream",
                    *(host.place, self.place),
                )
        self._replaced = running

    async def _watch(self, host: _Host, connected: Callable[[], None]) -> None:
        try:
            connection = await connect(host.url, "pgwlm failover", any_role=True)
        except Exception as error:
            refused = isinstance(error, asyncpg.InvalidAuthorizationSpecificationError)
            host.score, host.heard_at = _ROLE_UNKNOWN if refused else 0.0, time.monotonic()
            raise
        try:
            connected()
            was_standby = True
            while True:
                ((standby, read_only),) = await connection.fetch(ROLE)
                if was_standby and not standby:
                    host.system, host.timeline = await _timeline(connection)
                was_standby = host.is_standby = standby
                host.score = suitability(self._target, standby, read_only)
                host.heard_at = time.monotonic()
                await asyncio.sleep(_ASK_INTERVAL)
        finally:
            connection.terminate()


async def _timeline(connection: asyncpg.Connection) -> tuple[int, int]:
    try:
        ((system, timeline),) = await connection.fetch(_TIMELINE)
    except asyncpg.PostgresError:  # Aurora reports no WAL positions
        return 0, 0
    return system, timeline
