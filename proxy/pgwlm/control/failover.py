"""Chooses, among the upstream's hosts, the one server that the whole proxy uses.

Logins and the proxy's own connections never choose for themselves: a pid means nothing on another
server.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import asyncpg

from pgwlm.control.connect import ROLE, connect, is_refusal, suitability
from pgwlm.control.reconnect import reconnecting
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Settings
from pgwlm.policy.url import narrowed, place, servers
from pgwlm.relay.upstream import Findings, Upstream

log = logging.getLogger(__name__)

_ASK_INTERVAL: Final = 0.5
_SILENCE: Final = 2.0  # after this long without an answer, a host counts as down
_ROLE_UNKNOWN: Final = 0.5  # up, but it refuses the control role; below any suitable host
# Of a primary. A checkpoint's timeline would lag behind a promotion.
_TIMELINE: Final = """
    SELECT system_identifier,
        ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8,
        date_part('epoch', pg_postmaster_start_time()),
        coalesce(date_part('epoch', pg_last_xact_replay_timestamp()), 0)
    FROM pg_control_system()"""
_STREAMED: Final = "SELECT received_tli FROM pg_stat_wal_receiver WHERE status = 'streaming'"


@dataclass(slots=True, eq=False)
class _Host:
    url: str
    place: str
    upstream: Upstream  # made in advance, so that a failover reads no file and can't fail
    score: float = _ROLE_UNKNOWN
    heard_at: float = -math.inf
    answer_due: float = -math.inf
    paused_at: float = math.inf
    failed_at: float = -math.inf  # when a client's login last showed that it would not do
    system: int = 0  # the same for a primary and its standbys
    timeline: int = 0  # the last that it wrote or streamed; each promotion raises it. 0 if unknown
    is_standby: bool = False
    primary_since: float = math.inf  # when this process last found that it had become one
    started: float = math.inf  # by its own clock
    last_replayed: float = 0.0  # the last commit before its promotion, by its primary's clock

    def heard(self, score: float) -> None:
        self.score, self.heard_at = score, time.monotonic()
        self.answer_due = self.heard_at + _SILENCE

    @contextmanager
    def pause(self) -> Iterator[None]:
        """The time that password_command takes is no silence of the host's."""
        self.paused_at = time.monotonic()
        try:
            yield
        finally:
            self.answer_due += time.monotonic() - self.paused_at
            self.paused_at = math.inf

    def is_silent(self) -> bool:
        return min(time.monotonic(), self.paused_at) >= self.answer_due

    def is_awaited(self) -> bool:
        return self.heard_at == -math.inf and not self.is_silent()

    def standing(self) -> float:
        return 0.0 if self.is_silent() else self.score

    def fails_logins(self) -> bool:
        return time.monotonic() < self.failed_at + _SILENCE

    def is_replaced_by(self, other: "_Host") -> bool:
        is_older = self.system == other.system and 0 < self.timeline < other.timeline
        return is_older and not self.is_standby

    def yields_to(self, other: "_Host") -> bool:
        """One that ran right through the other's promotion may be the real primary of a clone."""
        return self.is_replaced_by(other) and other.last_replayed < self.started

    def is_primary_beside(self, other: "_Host") -> bool:
        """Both are copies of one cluster, and each has answered since both became primaries."""
        pair = (self, other)
        return 0 != self.system == other.system and all(
            host.standing() > _ROLE_UNKNOWN
            and not host.is_standby
            and host.heard_at > max(self.primary_since, other.primary_since)
            for host in pair
        )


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
        self.resolved = url, found  # a service file can change what the URL says
        self._target = found[0]["target_session_attrs"]
        self._chosen = self._hosts[0]
        self.rivals: list[str] = []  # a warning for each other primary of the same cluster
        self._undecided_until = -math.inf  # the first choice was made without every host's answer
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
    def watches_hosts(self) -> bool:
        return len(self._hosts) > 1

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
        """Takes over the certificates of one that has just been made from the same hosts."""
        upstreams = {host.url: host.upstream for host in fresh._hosts}
        for host in self._hosts:
            host.upstream = upstreams.get(host.url, host.upstream)

    async def start(
        self, in_use: str = "", lineage: Sequence[int] = (0, 0), deadline: float = math.inf
    ) -> None:
        """Makes a first choice. The host at `in_use` is kept unless another is better."""
        if not self.watches_hosts:
            return
        hosts = sorted(self._hosts, key=lambda host: host.place != in_use)
        self._chosen = first = hosts[0]
        if first.place == in_use:
            first.system, first.timeline = lineage
        for host in self._hosts:
            host.answer_due = time.monotonic() + _SILENCE
            complaint = partial("cannot ask {} for its role: {}".format, host.place)
            watching = reconnecting(partial(self._watch, host), complaint)
            self._tasks.append(asyncio.create_task(watching))
        while any(map(_Host.is_awaited, hosts)) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if any(map(_Host.is_awaited, hosts)):
            self._undecided_until = math.inf
        if first.place != in_use:
            current = [host for host in hosts if not any(map(host.yields_to, hosts))]
        elif first.is_silent():  # that is for `choose`, since a reload that moves ends sessions
            current = [first]
        else:
            current = [host for host in hosts if not host.is_replaced_by(first)]
        self._chosen = max(current, key=_Host.standing)
        log.info("using PostgreSQL at %s", self.place)

    def choose(self, logins: Findings) -> bool:
        """Moves to a better host, and says whether there was one. `logins` are the chosen one's."""
        chosen = self._chosen
        # One login that can't connect says little of a host that still answers the control role.
        down_at = -math.inf if chosen.standing() else logins.unreachable_at
        chosen.failed_at = max(chosen.failed_at, logins.unsuitable_at, down_at)
        # A former primary that is started again takes writes, but lacks those since it stopped.
        current = [host for host in self._hosts if not host.is_replaced_by(chosen)]
        if not any(map(_Host.is_awaited, self._hosts)):
            self._undecided_until = min(self._undecided_until, time.monotonic() + _SILENCE)
        # While a standby catches up with a newer primary, it streams old timelines.
        if chosen.is_standby or time.monotonic() < self._undecided_until:
            running = [host for host in current if host.standing()]
            current = [host for host in current if not any(map(host.yields_to, running))]
        best = max(current, key=_Host.standing)  # the first in the list, among equals
        is_better = best.standing() > max(chosen.standing(), _ROLE_UNKNOWN)
        # A host whose role is unknown may be a standby, so it is tried only once logins fail here.
        if best.standing() == _ROLE_UNKNOWN and chosen.fails_logins():
            unknown = (host for host in current if host.standing() == _ROLE_UNKNOWN)
            best = min(unknown, key=lambda host: host.failed_at)
            is_better = not best.fails_logins()
        # A promotion beside a living primary may be a failover or a test. Either way, libpq would
        # now send logins to whichever of the two is listed first.
        if is_better or (chosen.is_replaced_by(best) and best.is_primary_beside(chosen)):
            log.warning("failing over from %s to %s", self.place, best.place)
            self._chosen = best
        self._note_rivals()
        return self._chosen is not chosen

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _note_rivals(self) -> None:
        others = (host for host in self._hosts if host is not self._chosen)
        rivals = [warning for host in others if (warning := _rivalry(host, self._chosen))]
        for warning in rivals:
            if warning not in self.rivals:
                log.warning("%s", warning)
        self.rivals = rivals

    async def _watch(self, host: _Host, connected: Callable[[], None]) -> None:
        try:
            connection = await connect(host.url, "pgwlm failover", any_role=True, pause=host.pause)
        except Exception as error:
            host.heard(_ROLE_UNKNOWN if is_refusal(error) else 0.0)
            raise
        try:
            connected()
            was_standby = True
            while True:
                ((standby, read_only),) = await connection.fetch(ROLE)
                if was_standby and not standby:
                    found = await _timeline(connection)
                    host.system, host.timeline, host.started, host.last_replayed = found
                    host.primary_since = time.monotonic()
                elif standby and host.timeline:  # a new copy of an older primary has its timeline
                    with suppress(asyncpg.PostgresError):
                        host.timeline = await connection.fetchval(_STREAMED) or host.timeline
                was_standby = host.is_standby = standby
                host.heard(suitability(self._target, standby, read_only))
                await asyncio.sleep(_ASK_INTERVAL)
        finally:
            connection.terminate()


def _rivalry(host: _Host, chosen: _Host) -> str:
    if host.is_replaced_by(chosen) and host.standing() > _ROLE_UNKNOWN:
        return (
            f"{host.place} runs as a primary, but {chosen.place} has replaced it, so pgwlm will not"
            " fail over to it. Stop it, or make it a standby with pg_rewind. To use it after all,"
            " name it alone in upstream."
        )
    if host.is_primary_beside(chosen):
        return (
            f"{host.place} has been promoted, but {chosen.place} still runs as a primary, and pgwlm"
            f" sends all writes there. If this is a failover, stop {chosen.place} now, and pgwlm"
            f" will follow. Otherwise take {host.place} out of upstream and reload, or pgwlm may"
            " fail over to it."
        )
    return ""


async def _timeline(connection: asyncpg.Connection) -> tuple[int, int, float, float]:
    try:
        ((system, timeline, started, last_replayed),) = await connection.fetch(_TIMELINE)
    except asyncpg.PostgresError:  # Aurora reports no WAL positions
        return 0, 0, math.inf, 0.0
    return system, timeline, started, last_replayed
