"""The past as schema wlm holds it. The server does the sums, so that few rows come back."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Final

import asyncpg

from pgwlm.control.connect import connect
from pgwlm.control.history import ONE_CORE, require_history
from pgwlm.web.findings import Json
from pgwlm.web.past.source import MOST_COSTS, MOST_DELAYS, MOST_MINUTES, MOST_RULES, Period

_TIMEOUT: Final = 60.0
_SET_UP: Final = f"""
    SET LOCAL statement_timeout = '{_TIMEOUT:g}s'; SET LOCAL work_mem = '32MB';
    SET LOCAL plan_cache_mode = force_custom_plan; {ONE_CORE}"""
_IN_PERIOD: Final = "minute >= $1 AND minute < $2"
_NARROWED: Final = f"""
    FROM wlm.fingerprint_totals
    WHERE {_IN_PERIOD} AND ($3::text IS NULL OR queue_name = $3)
      AND ($4::text IS NULL OR user_name = $4) AND ($5::int8 IS NULL OR fingerprint = $5)"""
_SUMS: Final = ", ".join(
    f"sum({name}::float8) AS {name}"
    for name in ("statements", "failed", "queue_time", "exec_time", "blocked_time", "cpu_time")
)
_COSTLIEST: Final = f"ORDER BY sum(exec_time - blocked_time) DESC LIMIT {MOST_COSTS}"

_STEP: Final = "date_part('epoch', date_bin($3::int * interval '1 s', minute, $1)) AS time"

_STEPS: Final = f"""
    SELECT queue_name, {_STEP}, sum(statements)::int8 AS statements, sum(failed)::int8 AS failed,
           max(wait_p95) AS wait_p95, max(run_p95) AS run_p95, sum(held_up)::int8 AS held_up,
           sum(held_up_time)::int8 AS held_up_time
    FROM wlm.queue_totals WHERE {_IN_PERIOD} GROUP BY 1, 2 ORDER BY 2"""
_SPREADS: Final = f"""
    SELECT queue_name, array_agg(bucket) AS buckets, array_agg(n) AS counts, array_agg(s) AS sums
    FROM (
        SELECT queue_name, bucket, sum(n) AS n, sum(s::float8) AS s
        FROM (SELECT queue_name, unnest({{0}}_buckets) AS bucket, unnest({{0}}_counts) AS n,
                     unnest({{0}}_sums) AS s
              FROM wlm.queue_totals WHERE {_IN_PERIOD}) cells
        GROUP BY 1, 2
    ) buckets GROUP BY 1"""
_DELAYS: Final = f"""
    SELECT culprit, {_STEP}, sum(delay.held_up)::int8 AS held_up,
           sum(delay.held_up_time)::int8 AS held_up_time, min(since) AS since, max(until) AS until
    FROM wlm.queue_totals, jsonb_to_recordset(delays)
         AS delay (culprit text, held_up int8, held_up_time int8, since float8, until float8)
    WHERE {_IN_PERIOD} AND queue_name = $4 AND delays IS NOT NULL
    GROUP BY 1, 2 ORDER BY 4 DESC LIMIT {MOST_DELAYS}"""
_WORST_MINUTES: Final = f"""
    SELECT causes, example
    FROM wlm.queue_totals, jsonb_to_recordset(delays)
         AS delay (culprit text, held_up_time int8, example int8, causes jsonb)
    WHERE {_IN_PERIOD} AND queue_name = $3 AND delays IS NOT NULL AND culprit = ANY ($4)
    ORDER BY delay.held_up_time DESC LIMIT {MOST_MINUTES}"""
_COSTS: Final = f"""
    WITH pairs AS MATERIALIZED (
        SELECT fingerprint, user_name, {_SUMS}, max(example) AS example {_NARROWED} GROUP BY 1, 2
    )
    (SELECT fingerprint, (array_agg(user_name ORDER BY exec_time DESC))[1] AS user_name, {_SUMS},
            max(example) AS example
     FROM pairs GROUP BY 1 {_COSTLIEST})
    UNION ALL
    (SELECT NULL, user_name, {_SUMS}, max(example) FROM pairs GROUP BY 2 {_COSTLIEST})"""
_SLOWEST: Final = f"SELECT example {_NARROWED} ORDER BY example_time DESC LIMIT $6"
_RULE_ACTIONS: Final = f"""
    SELECT queue_name, rule, split_part(action, '(', 1) AS action, observed, count(*),
           max(query) AS query, date_part('epoch', max(fired_at)) AS fired_at
    FROM wlm.rule_log WHERE fired_at >= $1 AND fired_at < $2
    GROUP BY 1, 2, 3, 4 ORDER BY split_part(action, '(', 1) = 'log', 5 DESC LIMIT {MOST_RULES}"""
_STATEMENTS: Final = """
    SELECT query, date_part('epoch', arrived_at) AS arrived_at, user_name, application_name,
           database, pid, queue_name, reason, outcome, queue_time, exec_time, returned_rows,
           would_wait, served_by, error, fingerprint, metrics, querytxt,
           started_at IS NOT NULL AS started
    FROM wlm.svv_wlm_query_history WHERE query = ANY ($1)"""
_EVENTS: Final = """
    SELECT coalesce((SELECT causes FROM wlm.cause_log WHERE query = $1 LIMIT 1), '[]') AS causes,
           (SELECT coalesce(jsonb_agg(log ORDER BY hop), '[]')
            FROM wlm.hop_log log WHERE query = $1) AS hops,
           (SELECT coalesce(jsonb_agg(log ORDER BY fired_at), '[]')
            FROM wlm.rule_log log WHERE query = $1) AS rules"""
_MISSING: Final = """
    SELECT (SELECT coalesce(sum(lost), 0)::int8 FROM wlm.svv_wlm_history_gaps
            WHERE ended_at >= $1 AND started_at < $2) AS lost,
           (SELECT role_set IS NULL AND NOT EXISTS (
                SELECT FROM wlm.queue_totals WHERE minute = date_trunc('minute', ended_at))
            FROM wlm.svv_wlm_query_history
            WHERE arrived_at >= $1 AND arrived_at < $2 ORDER BY arrived_at LIMIT 1) AS uncounted"""


class Stored:
    name = "tables"

    def __init__(self, connection: asyncpg.Connection) -> None:
        self._connection = connection

    async def notes(self, period: Period) -> list[str]:
        (missing,) = await self._rows(_MISSING, *_times(period))
        lost = (
            f"{missing['lost']:,} records could not be stored, so some statements can't be shown."
        )
        old = "Some statements that pgwlm 0.1.0 recorded are left out, as it kept no totals."
        return [
            text for text, holds in ((lost, missing["lost"]), (old, missing["uncounted"])) if holds
        ]

    async def steps(self, period: Period) -> list[Json]:
        return await self._rows(_STEPS, *_times(period), period.step)

    async def spreads(self, period: Period, of: str) -> list[Json]:
        return await self._rows(_SPREADS.format(of), *_times(period))

    async def delays(self, period: Period) -> list[Json]:
        return await self._rows(_DELAYS, *_times(period), period.step, period.queue)

    async def worst_minutes(self, period: Period, culprits: list[str]) -> list[Json]:
        return await self._rows(_WORST_MINUTES, *_times(period), period.queue, culprits)

    async def costs(self, period: Period) -> tuple[list[Json], list[Json]]:
        rows = await self._rows(_COSTS, *_narrowing(period))
        users = [row for row in rows if row["fingerprint"] is None]
        return [row for row in rows if row["fingerprint"] is not None], users

    async def slowest(self, period: Period, count: int) -> list[int]:
        return [row["example"] for row in await self._rows(_SLOWEST, *_narrowing(period), count)]

    async def rule_actions(self, period: Period) -> list[Json]:
        return await self._rows(_RULE_ACTIONS, *_times(period))

    async def statements(self, ids: list[int]) -> dict[int, Json]:
        return {row["query"]: row for row in await self._rows(_STATEMENTS, ids)}

    async def events(self, query_id: int) -> Json:
        return (await self._rows(_EVENTS, query_id))[0]

    async def live_state(self, query_id: int) -> Json | None:
        sql = "SELECT state, queue_name FROM wlm.svv_wlm_queue WHERE query = $1"
        return next(iter(await self._rows(sql, query_id)), None)

    async def nth_arrival(self, since: float, count: int) -> float | None:
        """When so many statements had come, from a moment on."""
        sql = """
            SELECT date_part('epoch', arrived_at) AS time FROM wlm.svv_wlm_query_history
            WHERE arrived_at >= $1 ORDER BY arrived_at OFFSET $2 LIMIT 1"""
        return next((row["time"] for row in await self._rows(sql, in_utc(since), count)), None)

    async def _rows(self, sql: str, *arguments: object) -> list[Json]:
        rows = await self._connection.fetch(sql, *arguments, timeout=_TIMEOUT + 1)
        return [dict(row.items()) for row in rows]


@asynccontextmanager
async def stored(url: str) -> AsyncIterator[Stored]:
    """Raises HistoryError, or one of FAILURES."""
    connection = await connect(url, "pgwlm report")
    try:
        await connection.set_type_codec(
            "jsonb", schema="pg_catalog", encoder=json.dumps, decoder=json.loads
        )
        async with connection.transaction(isolation="repeatable_read", readonly=True):
            await connection.execute(_SET_UP)
            await require_history(connection)
            yield Stored(connection)
    finally:
        connection.terminate()


def in_utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC).replace(tzinfo=None)


def _times(period: Period) -> tuple[datetime, datetime]:
    return in_utc(period.since), in_utc(period.until)


def _narrowing(period: Period) -> tuple[object, ...]:
    return (*_times(period), period.queue, period.user, period.fingerprint)
