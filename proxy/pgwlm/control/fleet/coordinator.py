"""A proxy's connection to the tables in which its fleet meets."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Final, NamedTuple, Self

import asyncpg

from pgwlm.control.advice import install_advice
from pgwlm.control.connect import connect
from pgwlm.control.fleet.notice import Notice, decode
from pgwlm.control.store import schema
from pgwlm.wlm.fleet.member import of_absent

LEASE_SECONDS: Final = 3.0
ABSENT_SECONDS: Final = 1.0  # after this much silence, no slot is kept waiting for a member
_ANSWER_SECONDS: Final = 2.0
_APPLICATION_NAME: Final = "pgwlm fleet"

_SET_UP: Final = f"""
    SET synchronous_commit = off; SET statement_timeout = {int(_ANSWER_SECONDS * 900)};
    SET plan_cache_mode = force_generic_plan"""
_MAY_JOIN: Final = "SELECT has_table_privilege(to_regclass('wlm.fleet_members'), 'TRUNCATE')"
_EXCHANGE: Final = "SELECT * FROM wlm.fleet_exchange($1, $2, $3, $4, $5, $6, $7, $8, $9)"
_LEAVE: Final = """
    WITH gone AS (DELETE FROM wlm.fleet_members WHERE fleet = $1 AND proxy = $2)
    SELECT pg_notify($3, '')"""


class NotInstalledError(Exception):
    """The message names the fix."""


class Peer(NamedTuple):
    notice: Notice
    present: bool


class Answer(NamedTuple):
    accepted: bool
    peers: dict[int, Peer]
    clock: float | None  # the server's


async def open_checked(url: str) -> asyncpg.Connection:
    """Raises NotInstalledError, or one of FAILURES."""
    connection = await connect(url, _APPLICATION_NAME)
    try:
        if await connection.fetchval("SELECT pg_is_in_recovery()"):
            raise NotInstalledError(
                "a fleet needs a primary as its upstream, and this is a standby. Name the primary"
                " in --upstream, or leave out --fleet"
            )
        version = await schema.installed_version(connection)
        if version >= schema.VERSION and await connection.fetchval(_MAY_JOIN):
            return connection
        database = await connection.fetchval("SELECT current_database()")
        state = "out of date" if version else "missing"
        state = "closed to the control role" if version >= schema.VERSION else state
        fix = await install_advice(connection, url)
        raise NotInstalledError(
            f'a fleet needs schema wlm, which is {state} in database "{database}". {fix}'
        )
    except BaseException:
        connection.terminate()
        raise


class Coordinator:
    def __init__(
        self, connection: asyncpg.Connection, fleet: str, proxy: int, channel: str
    ) -> None:
        self.secret = channel  # known to the fleet's members alone
        self._connection = connection
        self._fleet = fleet
        self._proxy = proxy
        self._takes: dict[int, int] = {}
        self._flushing = False

    @classmethod
    async def open(cls, url: str, fleet: str, proxy: int, on_news: Callable[[], None]) -> Self:
        connection = await open_checked(url)

        def notified(_connection: object, pid: int, _channel: str, _payload: object) -> None:
            if pid != own_pid:
                on_news()

        try:
            own_pid = await connection.fetchval("SELECT pg_backend_pid()")
            await connection.execute(_SET_UP)
            await connection.execute(
                "INSERT INTO wlm.fleets (fleet) VALUES ($1) ON CONFLICT DO NOTHING", fleet
            )
            channel = await connection.fetchval(
                "SELECT channel FROM wlm.fleets WHERE fleet = $1", fleet
            )
            await connection.add_listener(channel, notified)
        except BaseException:
            connection.terminate()
            raise
        return cls(connection, fleet, proxy, channel)

    async def exchange(
        self,
        notice: str | None = None,
        backends: dict[int, tuple[str, int]] | None = None,
        *,
        takes_slots: bool = False,
        is_news: bool = False,
    ) -> Answer:
        """Publish what is given, and read what the others have published.

        With `takes_slots` it is refused if another has taken any since the last exchange.
        """
        takes = self._takes.get(self._proxy, 0) + takes_slots
        rows = await self._connection.fetch(
            _EXCHANGE,
            *(self._fleet, self._proxy, timedelta(seconds=LEASE_SECONDS), notice, takes),
            json.dumps(self._takes) if takes_slots else None,
            *((None, None) if backends is None else (list(backends), json.dumps(backends))),
            is_news,
            timeout=_ANSWER_SECONDS,
        )
        self._takes = {row["proxy"]: row["takes"] for row in rows}
        return Answer(
            notice is not None and self._takes.get(self._proxy) == takes,
            {
                row["proxy"]: _peer(row)
                for row in rows
                if row["proxy"] != self._proxy and row["running"] != []
            },
            rows[0]["clock"] if rows else None,
        )

    async def set_flushing(self, flushing: bool) -> None:
        """A read on a replica waits for all WAL before it, and WAL is sent only once flushed."""
        if flushing != self._flushing:
            mode = "local" if flushing else "off"
            await self._connection.execute(f"SET synchronous_commit = {mode}")
            self._flushing = flushing

    async def leave(self) -> None:
        await self._connection.execute(
            _LEAVE, self._fleet, self._proxy, self.secret, timeout=_ANSWER_SECONDS
        )

    def close(self) -> None:
        self._connection.terminate()


def _peer(row: asyncpg.Record) -> Peer:
    notice = decode(row["report"])
    if row["silent_for"] < ABSENT_SECONDS:
        return Peer(notice, True)
    running = None
    if row["running"] is not None:
        backends = json.loads(row["backends"])
        running = [tuple(backends[str(pid)]) for pid in row["running"]]
    return Peer(notice._replace(report=of_absent(notice.report, running)), False)
