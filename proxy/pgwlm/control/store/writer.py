"""What one connection writes to the tables: history, live state, and the removal of old rows."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Final

import asyncpg

from pgwlm.control.store import query_ids, queues, role_sets, rows, total_rows
from pgwlm.control.store.backlog import Batch
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query
from pgwlm.wlm.totals import Minute, Unstored

_ROWS_PER_SLICE: Final = 100
_SLICES_IN_A_HURRY: Final = 5  # to a COPY; otherwise one
_REST_SECONDS: Final = 0.003
SLICE_SECONDS: Final = 0.0001  # of encoding; a query waits for one at each turn of the loop
HEARTBEAT_SECONDS: Final = 10.0  # the views forget a proxy after three of these
EXPIRY_ROWS: Final = 5000  # from each table at a time

_LOGS: Final = {
    "query_intake": "arrived_at",
    "hop_log": "left_at",
    "rule_log": "fired_at",
    "gap_log": "ended_at",
    "cause_log": "ended_at",
    "fingerprint_totals": "minute",
    "queue_totals": "minute",
}
_TOTALS_KEYS: Final = {
    "fingerprint_totals": ("fingerprint", "user_name", "queue_name"),
    "queue_totals": ("queue_name",),
}


class Writer:
    def __init__(
        self,
        connection: asyncpg.Connection,
        manager: WorkloadManager,
        proxy: int,
        codec: str,
        has_time: Callable[[], bool],
    ) -> None:
        """While `has_time`, work is spread out, so that it holds up few clients at once."""
        self._connection = connection
        self._manager = manager
        self._proxy = proxy
        self._ids = manager.journal.ids
        self._codec = codec
        self._has_time = has_time
        self._policy: object = None
        self._counters: object = None
        self._role_sets = role_sets.RoleSets(codec)
        self._live: dict[int, object] = {}  # by id, the standing of each row in live_queries
        self._reported_at = 0.0

    async def register(self) -> None:
        is_new = await self._connection.fetchval(
            """
            WITH known AS (SELECT FROM wlm.proxies WHERE proxy = $1),
                 stale AS (DELETE FROM wlm.live_queries WHERE proxy = $1)
            INSERT INTO wlm.proxies (proxy, backend_pid) VALUES ($1, pg_backend_pid())
            ON CONFLICT (proxy) DO UPDATE SET backend_pid = pg_backend_pid(), seen_at = now()
            RETURNING NOT EXISTS (SELECT FROM known)
            """,
            self._proxy,
        )
        if is_new:
            self._ids.forget_ranges()
        await query_ids.reserve(self._connection, self._ids, 0)

    async def write_history(self, batch: Batch) -> None:
        """Does nothing if the batch is there already: a commit's reply can be lost."""
        connection, assign = self._connection, self._ids.for_storing
        users = {query.user for query in batch.queries} | {e.query.user for e in batch.events}
        encoder = await self._encoder(users, batch.records)
        finished = await self._in_slices(encoder.finished(assign(query)) for query in batch.queries)
        hops = await self._in_slices(encoder.hops(query) for query in batch.queries if query.stays)
        rules = await self._in_slices(encoder.rule(e, assign(e.query).id) for e in batch.events)
        causes = await self._in_slices(self._cause_rows(batch.queries))
        await self._role_sets.store(connection)
        async with connection.transaction():
            is_new = await connection.fetchval(
                """
                WITH claim AS (
                    UPDATE wlm.proxies SET last_batch = $2 WHERE proxy = $1 AND last_batch < $2
                    RETURNING proxy
                ), gap AS (
                    INSERT INTO wlm.gap_log (proxy, started_at, ended_at, skipped, lost)
                    SELECT proxy, wlm.utc(to_timestamp($3)), wlm.utc(to_timestamp($4)), $5, $6
                    FROM claim WHERE $5::bigint + $6::bigint > 0
                )
                SELECT EXISTS (SELECT FROM claim) FROM wlm.proxies WHERE proxy = $1
                """,
                *(self._proxy, batch.number, batch.since, batch.until, batch.skipped, batch.lost),
            )
            _require_registered(is_new)
            if is_new:
                await self._copy("query_intake", rows.QUERY_COLUMNS, finished)
                await self._copy("hop_log", rows.HOP_COLUMNS, hops)
                await self._copy("rule_log", rows.RULE_COLUMNS, rules)
                await self._insert("cause_log", causes)

    async def write_totals(self) -> None:
        """A proxy's rows hold its totals so far, so writing one again does no harm."""
        totals, mode = self._manager.journal.totals, self._manager.settings.history_text
        for minute in list(totals.minutes):
            new = Unstored(minute)
            tally_rows = map(total_rows.tally_row, new.tallies)
            await self._replace("fingerprint_totals", minute, tally_rows)
            queue_rows = (total_rows.queue_row(queue, mode) for queue in new.queues)
            await self._replace("queue_totals", minute, queue_rows)
            new.note_stored()
        totals.forget_stored()

    async def write_live(self) -> None:
        """Bring this proxy's waiting and running statements, policy and counters up to date."""
        manager, connection = self._manager, self._connection
        counters = queues.counter_rows(manager)
        policy = (manager.policy, manager.settings, [q.limit for q in manager.queues.values()])
        same = counters == self._counters and policy == self._policy
        now = time.monotonic()
        idle = not manager.live and not self._live
        if same and idle and now < self._reported_at + HEARTBEAT_SECONDS:
            return
        policy_json = None if policy == self._policy else self._json(queues.policy_rows(manager))
        live: dict[int, object] = {}
        changed, progress = await self._live_rows(live)
        unchanged = [number for number, now in live.items() if self._live.get(number) == now]
        await self._role_sets.store(connection)
        async with connection.transaction():
            found = await connection.fetchval(
                """
                WITH gone AS (
                    DELETE FROM wlm.live_queries
                    WHERE proxy = $1 AND query NOT IN (SELECT unnest($4::bigint[])) RETURNING 1
                ), progress AS (
                    INSERT INTO wlm.live_progress VALUES ($1, $5)
                    ON CONFLICT (proxy) DO UPDATE SET statements = excluded.statements
                )
                UPDATE wlm.proxies SET seen_at = now(), counters = $2, policy = coalesce($3, policy)
                WHERE proxy = $1
                RETURNING (SELECT count(*) FROM wlm.live_queries WHERE proxy = $1)
                          - (SELECT count(*) FROM gone)
                """,
                *(self._proxy, self._json(counters), policy_json, unchanged, progress),
            )
            _require_registered(found)
            await self._copy("live_queries", rows.QUERY_COLUMNS, changed)
        self._policy, self._counters, self._reported_at = policy, counters, now
        # Another proxy removes the rows of one that was silent. Then all are written again.
        self._live = live if found == len(unchanged) else dict.fromkeys(live)

    async def expire(self, days: float) -> bool:
        """Remove some old rows. Returns whether more are left."""
        more = False
        for table, column in _LOGS.items():
            status = await self._connection.execute(
                f"""
                DELETE FROM wlm.{table} WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM wlm.{table} WHERE {column} < wlm.sysdate() - $1::interval
                    ORDER BY {column} LIMIT {EXPIRY_ROWS}
                ))
                """,
                timedelta(days=days),
            )
            more |= status == f"DELETE {EXPIRY_ROWS}"
        if not more:
            await self._connection.execute(
                "DELETE FROM wlm.role_sets WHERE used_at < wlm.sysdate() - $1::interval",
                timedelta(days=days, seconds=2 * role_sets.RENEWAL_SECONDS),
            )
        # A proxy's own row outlasts any outage after which it might send a batch again.
        await self._connection.execute(
            """
            WITH heard AS (
                SELECT proxy FROM wlm.proxies WHERE seen_at > now() - interval '5 minutes'
            ), progress AS (DELETE FROM wlm.live_progress WHERE proxy NOT IN (TABLE heard))
            DELETE FROM wlm.live_queries WHERE proxy NOT IN (TABLE heard);
            DELETE FROM wlm.proxies WHERE seen_at < now() - interval '30 days'
            """
        )
        return more

    async def _live_rows(self, live: dict[int, object]) -> tuple[list[bytes], str]:
        """Fills `live`. Returns the rows whose standing has changed, and the progress of all."""
        manager = self._manager
        if not manager.live:
            return [], "{}"
        encoder = await self._encoder({query.user for query in manager.live}, len(manager.live))
        positions = {
            query: position
            for queue in manager.queues.values()
            for position, query in enumerate(manager.waiters(queue), 1)
        }
        progress: list[bytes] = []

        def changed(queries: list[Query]) -> Iterator[bytes]:
            for query in queries:
                if query in manager.live and query.user in encoder.user_ids:
                    number = self._ids.for_storing(query).id
                    live[number] = encoder.standing(query)
                    progress.append(encoder.progress(query, positions.get(query)))
                    yield b"" if live[number] == self._live.get(number) else encoder.live(query)

        slices = await self._in_slices(changed(list(manager.live)))
        return [each for each in slices if each], "{" + b"".join(progress)[:-1].decode() + "}"

    async def _encoder(self, users: set[str], records: int) -> rows.Encoder:
        await query_ids.reserve(self._connection, self._ids, records)
        # Asked each time, because a name can pass to a new role, which must not see these rows.
        found = await self._connection.fetch(
            """
            SELECT name, coalesce(oid::int, 0) AS id
            FROM unnest($1::text[]) name LEFT JOIN pg_roles ON rolname = name::name
            """,
            [rows.storable(user, self._codec) for user in users],
        )
        by_stored_name = {row["name"]: row["id"] for row in found}
        user_ids = {user: by_stored_name[rows.storable(user, self._codec)] for user in users}
        return rows.Encoder(
            self._manager, self._proxy, user_ids, self._role_sets.number, self._codec
        )

    def _cause_rows(self, queries: list[Query]) -> Iterator[bytes]:
        epoch, mode = time.time() - time.monotonic(), self._manager.settings.history_text
        for query in queries:
            if query.causes is not None and (causes := total_rows.cause_rows(query.causes, mode)):
                ended_at = total_rows.timestamp(epoch + query.since)
                yield self._item({"query": query.id, "ended_at": ended_at, "causes": causes})

    async def _replace(self, table: str, minute: Minute, totals: Iterator[total_rows.Row]) -> None:
        first = next(totals, None)
        if first is None:
            return
        shared = {"minute": total_rows.timestamp(minute.start), "proxy": self._proxy}
        items = (self._item(row | shared) for row in itertools.chain([first], totals))
        keys = _TOTALS_KEYS[table]
        changes = ", ".join(f"{name} = excluded.{name}" for name in first if name not in keys)
        conflict = f"ON CONFLICT (minute, proxy, {', '.join(keys)}) DO UPDATE SET {changes}"
        await self._insert(table, await self._in_slices(items), conflict)

    async def _insert(self, table: str, slices: list[bytes], conflict: str = "") -> None:
        for items in slices:
            await self._connection.execute(
                f"INSERT INTO wlm.{table}"
                f" SELECT * FROM json_populate_recordset(NULL::wlm.{table}, $1) {conflict}",
                f"[{items[:-1].decode()}]",
            )

    def _item(self, row: total_rows.Row) -> bytes:
        return self._json(row).encode() + b","

    async def _copy(self, table: str, columns: tuple[str, ...], slices: list[bytes]) -> None:
        """The server stores a COPY's rows by the thousand, which holds a core for milliseconds."""
        at = 0
        while at < len(slices):
            end = at + (1 if self._has_time() else _SLICES_IN_A_HURRY)
            # Not a stream: if the connection ends while asyncpg waits for the next piece, it
            # abandons the future that holds the error. And it takes `bytes` for a file's name.
            data = memoryview(b"".join([rows.COPY_HEADER, *slices[at:end], rows.COPY_TRAILER]))
            await self._connection.copy_to_table(
                table,
                schema_name="wlm",
                columns=columns,
                format="binary",
                source=data,  # type: ignore[arg-type]  # the stubs omit buffers
            )
            at = end
            if at < len(slices):
                await self._rest()

    async def _rest(self) -> None:
        await asyncio.sleep(_REST_SECONDS if self._has_time() else 0)

    async def _in_slices(self, encoded: Iterable[bytes]) -> list[bytes]:
        slices: list[bytes] = []
        done: list[bytes] = []
        clock = time.perf_counter
        pause_at = clock() + SLICE_SECONDS
        for row in encoded:
            done.append(row)
            if len(done) == _ROWS_PER_SLICE:
                slices.append(b"".join(done))
                done.clear()
            if clock() > pause_at:
                await self._rest()
                pause_at = clock() + SLICE_SECONDS
        return [*slices, b"".join(done)] if done else slices

    def _json(self, value: object) -> str:
        return rows.storable(json.dumps(value, ensure_ascii=False), self._codec)


def _require_registered(answer: object) -> None:
    if answer is None:
        raise asyncpg.InterfaceError("schema wlm has been emptied or replaced")
