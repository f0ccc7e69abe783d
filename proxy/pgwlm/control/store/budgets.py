"""Shares what users have used through schema wlm, with the fleet and with the next process.

Each ledger writes its own totals under a key of its own, so writing them again does no harm.
"""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Final

import asyncpg

from pgwlm.control.store.rows import storable
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.ledger import SLICES, Ledger

log = logging.getLogger(__name__)

_SECONDS_PER_ROW: Final = 0.003  # many active users are exchanged less often
_LONGEST_PAUSE: Final = 30.0
_ROWS_AT_ONCE: Final = 500  # between two turns for clients
_LONG_AGO: Final = datetime.fromtimestamp(0, UTC)
_OVERLAP: Final = timedelta(seconds=1)  # another's write may have begun, and not yet committed

_WRITE: Final = """
    INSERT INTO wlm.budget_usage AS old
    SELECT $1, $2, $3, slice, account, $4, clock_timestamp(), seconds, cpu, count, user_name, tenant
    FROM unnest($5::bigint[], $6::bytea[], $7::float8[], $8::float8[], $9::float8[], $10::text[],
                $11::text[]) AS new (slice, account, seconds, cpu, count, user_name, tenant)
    ON CONFLICT (fleet, queue_name, window_seconds, slice, account, writer) DO UPDATE
    SET changed_at = excluded.changed_at, seconds = greatest(old.seconds, excluded.seconds),
        cpu = greatest(old.cpu, excluded.cpu), count = greatest(old.count, excluded.count)"""
_READ: Final = """
    WITH others AS NOT MATERIALIZED (
        SELECT * FROM wlm.budget_usage
        WHERE (fleet, queue_name, window_seconds) = ($1, $2, $3) AND writer <> $4 AND slice >= $5
    )
    SELECT account, slice, sum(seconds), sum(cpu), sum(count) FROM others
    WHERE (slice, account) IN (SELECT slice, account FROM others WHERE changed_at > $6)
    GROUP BY account, slice"""
_EXPIRE: Final = f"""
    DELETE FROM wlm.budget_usage WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM wlm.budget_usage
        WHERE (slice + {SLICES + 1}) * window_seconds / {SLICES} < date_part('epoch', now())
        LIMIT 50000
    ))"""


@dataclass(slots=True)
class _Progress:
    writer: int = field(default_factory=lambda: secrets.randbits(63))
    read_up_to: datetime = _LONG_AGO
    failed: bool = False  # what was last taken from the ledger may not have been written


class Budgets:
    def __init__(self, manager: WorkloadManager) -> None:
        self._manager = manager
        self._progress: dict[Ledger, _Progress] = {}
        self._due = 0.0

    async def exchange(self, connection: asyncpg.Connection, codec: str, asked: bool) -> None:
        if not asked and time.monotonic() < self._due:
            return
        queues = self._manager.queues.values()
        ledgers = {ledger: queue.name for queue in queues for ledger in queue.ledgers}
        self._progress = {ledger: self._progress.get(ledger) or _Progress() for ledger in ledgers}
        rows = 0
        for ledger, name in ledgers.items():
            progress = self._progress[ledger]
            fleet = self._manager.settings.fleet or ""
            key = (fleet, storable(name, codec), ledger.window, progress.writer)
            rows += await _write(connection, ledger, key, progress, codec)
            rows += await _read(connection, ledger, key, progress)
        self._due = time.monotonic() + min(rows * _SECONDS_PER_ROW, _LONGEST_PAUSE)

    async def expire(self, connection: asyncpg.Connection) -> None:
        await connection.execute(_EXPIRE)


async def _write(
    connection: asyncpg.Connection,
    ledger: Ledger,
    key: tuple[object, ...],
    progress: _Progress,
    codec: str,
) -> int:
    unsaved, progress.failed = ledger.take_unsaved(progress.failed), True
    for at in range(0, len(unsaved), _ROWS_AT_ONCE):
        rows = [
            (each.number, name.encode(), each.seconds, each.cpu, each.count, *_shown(name, codec))
            for name, each in unsaved[at : at + _ROWS_AT_ONCE]
        ]
        await connection.execute(_WRITE, *key, *zip(*rows, strict=True))
    progress.failed = False
    return len(unsaved)


def _shown(account: str, codec: str) -> tuple[str, str]:
    user, _, tenant = storable(account, codec).partition("\0")
    return user, tenant


async def _read(
    connection: asyncpg.Connection, ledger: Ledger, key: tuple[object, ...], progress: _Progress
) -> int:
    began = await connection.fetchval("SELECT now()")
    try:
        rows = await connection.fetch(_READ, *key, ledger.current - SLICES, progress.read_up_to)
    except asyncpg.QueryCanceledError:  # asking for the same again would hold up all history
        log.warning("queue %r: what users have used elsewhere took too long to read", key[1])
        rows = []
    for count, (account, *figures) in enumerate(rows, 1):
        ledger.set_elsewhere(account.decode(), *figures)
        if count % _ROWS_AT_ONCE == 0:
            await asyncio.sleep(0)
    progress.read_up_to = began - _OVERLAP
    return len(rows)
