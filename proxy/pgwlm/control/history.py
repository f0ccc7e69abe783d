"""Reads recorded statements back from the system tables, for `simulate` and `suggest`."""

import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final

import asyncpg

from pgwlm.control.connect import connect
from pgwlm.control.store import schema
from pgwlm.sql.command import EXPLAINABLE
from pgwlm.sql.statement import Statement
from pgwlm.wlm.query import OUTCOMES
from pgwlm.wlm.queues.selectors import MAX_MATCHED_TEXT
from pgwlm.wlm.tuning.history import History, Record, Sender, in_order

MAX_STATEMENTS: Final = 5_000_000
ONE_CORE: Final = "SET LOCAL max_parallel_workers_per_gather = 0"  # the others are the clients'
_ROWS_AT_A_TIME: Final = 10_000
_TIMEOUT: Final = 600.0
_OUTCOMES: Final = {name: number for number, name in enumerate(OUTCOMES)}

_ACCESS: Final = """
    SELECT current_database(), pg_has_role('pg_monitor', 'USAGE'),
           EXISTS (SELECT FROM pg_views
                   WHERE schemaname = 'wlm' AND viewname = 'svv_wlm_query_history'),
           current_setting('max_parallel_workers')::int,
           current_setting('max_worker_processes')::int"""
_WINDOW: Final = "FROM wlm.svv_wlm_query_history WHERE arrived_at >= $1 AND arrived_at < $2"
_COUNT: Final = f"""
    SELECT count(*) - count(served_by), count(served_by)
    FROM (SELECT served_by {_WINDOW} LIMIT $3) statements"""
_EXTENT: Final = "SELECT min(arrived_at), max(arrived_at) FROM wlm.svv_wlm_query_history"
_GAPS: Final = """
    SELECT coalesce(sum(skipped), 0)::int8, coalesce(sum(lost), 0)::int8
    FROM wlm.svv_wlm_history_gaps WHERE ended_at >= $1 AND started_at < $2"""

# Whatever statements share comes as text, so that it is parsed once.
_STATEMENTS: Final = f"""
    SELECT date_part('epoch', arrived_at - $1), date_part('epoch', ended_at - $1),
           queue_time, exec_time, outcome, returned_rows, returned_bytes,
           metrics::text, estimates::text, CASE WHEN $4 THEN left(querytxt, {MAX_MATCHED_TEXT}) END,
           proxy, pid, user_name, database,
           coalesce(role_set::text, array_to_json(roles)::text), superuser,
           application_name, query_group, settings::text,
           fingerprint, kind, is_light, is_read, is_write, is_spared,
           CASE WHEN tags IS NOT NULL THEN (
               SELECT jsonb_object_agg(key, value)::text FROM jsonb_each(tags) WHERE key = ANY ($3)
           ) END, queue_name
    {_WINDOW} AND served_by IS NULL"""
_ROLE_SETS: Final = "SELECT role_set::text, array_to_json(roles)::text FROM wlm.visible_role_sets"
_SENDER: Final = slice(10, 19)
_SHAPE: Final = slice(19, 26)


class HistoryError(Exception):
    """Its text is the whole message."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """Times are UTC, with no zone."""

    since: datetime
    until: datetime
    tags: Collection[str]
    text: bool


@dataclass(frozen=True, slots=True)
class Recording:
    history: History  # its times count from `Wanted.since`
    served_elsewhere: int  # by a replica or the cache, and so left out
    parallel_workers: int


async def read_history(url: str, wanted: Wanted, progress: Callable[[int, int], None]) -> Recording:
    """`progress` is told how many statements have been read, and of how many."""
    connection = await connect(url, "pgwlm simulate")
    try:
        async with connection.transaction(isolation="repeatable_read", readonly=True):
            await connection.execute(ONE_CORE)
            return await _read(connection, wanted, progress)
    finally:
        connection.terminate()


async def require_history(connection: asyncpg.Connection) -> int:
    """Raises HistoryError unless all of it can be read. Returns the most parallel workers."""
    ((database, sees_all, installed, *worker_limits),) = await connection.fetch(_ACCESS)
    if not installed:
        raise HistoryError(
            f'database "{database}" has no history, because schema wlm is not there. Name the'
            " proxy's control database, or run `pgwlm install` and then `pgwlm serve --observe`."
        )
    if await schema.installed_version(connection) < schema.VERSION:
        raise HistoryError(
            f'schema wlm in database "{database}" is out of date. Run `pgwlm install` there.'
        )
    if not sees_all:
        raise HistoryError(
            "the role in the URL sees only its own statements. Name the control role there, or"
            " GRANT pg_monitor to this one."
        )
    return int(min(worker_limits))


async def _read(
    connection: asyncpg.Connection, wanted: Wanted, progress: Callable[[int, int], None]
) -> Recording:
    parallel_workers = await require_history(connection)
    window = (wanted.since, wanted.until)
    ((total, elsewhere),) = await connection.fetch(
        _COUNT, *window, MAX_STATEMENTS + 1, timeout=_TIMEOUT
    )
    if total + elsewhere > MAX_STATEMENTS:
        raise HistoryError(
            f"that window holds more than the limit of {MAX_STATEMENTS:,} statements."
            " Narrow it with --since and --until."
        )
    if total == 0:
        raise HistoryError(await _why_empty(connection, wanted))
    ((skipped, lost),) = await connection.fetch(_GAPS, *window, timeout=_TIMEOUT)

    decoder = _Decoder(await connection.fetch(_ROLE_SETS, timeout=_TIMEOUT))
    records: list[Record] = []
    cursor = await connection.cursor(_STATEMENTS, *window, list(wanted.tags), wanted.text)
    while rows := await cursor.fetch(_ROWS_AT_A_TIME, timeout=_TIMEOUT):
        records += map(decoder.record, rows)
        progress(len(records), total)
    records = in_order(records, [record.arrived_at for record in records])
    epoch = wanted.since.replace(tzinfo=UTC).timestamp()
    return Recording(History(records, skipped, lost, epoch), elsewhere, parallel_workers)


async def _why_empty(connection: asyncpg.Connection, wanted: Wanted) -> str:
    ((first, last),) = await connection.fetch(_EXTENT, timeout=_TIMEOUT)
    if first is None:
        return (
            "no statement has been recorded yet. Run `pgwlm serve --observe` with this upstream,"
            " and send your clients through it."
        )
    return (
        f"no statement was recorded from {wanted.since:%F %T} to {wanted.until:%F %T} UTC."
        f" The history runs from {first:%F %T} to {last:%F %T} UTC; set --since and --until."
    )


class _Decoder:
    def __init__(self, role_sets: list[asyncpg.Record]) -> None:
        self._connections: dict[tuple[Any, ...], int] = {}
        self._senders: dict[tuple[Any, ...], Sender] = {}
        # By a set's number, or by the list itself in a row from the first release.
        self._roles = {number: frozenset(json.loads(roles)) for number, roles in role_sets}
        self._statements: dict[tuple[Any, ...], Statement] = {}

    def record(self, row: asyncpg.Record) -> Record:
        arrived, ended, waited, ran, outcome, rows, size, metrics, estimates, text = row[:10]
        who, shape = row[_SENDER], row[_SHAPE]
        sender = self._senders.get(who) or self._sender(who)
        statement = self._statements.get(shape) or self._statement(shape)
        record = Record(
            sender, statement, arrived, ended, waited / 1e6, ran / 1e6, _OUTCOMES[outcome]
        )
        record.rows, record.bytes, record.queue_name = rows, size, sys.intern(row[-1])
        if metrics is not None:
            peaks = record.peaks = _numbers(metrics)
            record.unsampled = peaks.pop("unsampled_time", 0.0)
        if estimates is not None:
            record.estimated = _numbers(estimates)
        if text is not None:
            record.text = text.encode()
        return record

    def _sender(self, who: tuple[Any, ...]) -> Sender:
        _, _, user, database, roles, superuser, application, label, others = who
        connection = self._connections.setdefault(who[:4], len(self._connections))
        if roles not in self._roles:
            self._roles[roles] = frozenset(json.loads(roles))
        settings = json.loads(others or "{}") | ({"query_group": label} if label else {})
        sender = self._senders[who] = Sender(
            connection, user, self._roles[roles], superuser, database, application, settings
        )
        return sender

    def _statement(self, shape: tuple[Any, ...]) -> Statement:
        it = self._statements[shape] = Statement()
        it.fingerprint, it.kind, it.light, it.read, it.writes, it.spared, tags = shape
        it.tags = json.loads(tags or "{}")
        it.count = 1
        it.needs_slot = True
        it.explainable = it.kind in EXPLAINABLE
        return it


_numbers: Final[Callable[[str], dict[str, float]]] = json.JSONDecoder(parse_int=float).decode
