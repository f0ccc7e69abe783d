"""Keeps operators' changes in schema wlm, for the next process and for the rest of the fleet."""

import json
import time
from collections.abc import Awaitable, Callable
from typing import Final

import asyncpg

from pgwlm.control.store.priorities import CHANNEL
from pgwlm.control.store.rows import storable
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.changes import Change

_READ: Final = """
    SELECT kind, target, value::text, made_by, date_part('epoch', made_at),
           date_part('epoch', expires_at)
    FROM wlm.changes WHERE fleet = $1 AND (expires_at <= now()) IS NOT TRUE
        AND json_typeof(value) = 'object'"""
_PUT: Final = """
    INSERT INTO wlm.changes
    VALUES ($1, $2, $3, $4::text::json, $5, to_timestamp($6), to_timestamp($7))
    ON CONFLICT (fleet, kind, target) DO UPDATE
    SET (value, made_by, made_at, expires_at)
        = (excluded.value, excluded.made_by, excluded.made_at, excluded.expires_at)"""
_CLEAR: Final = "DELETE FROM wlm.changes WHERE (fleet, kind, target) = ($1, $2, $3)"
# A full queue of notifications is an error.
_ANNOUNCE: Final = f"""
    DELETE FROM wlm.changes WHERE expires_at <= now();
    SELECT pg_notify('{CHANNEL}', '') WHERE pg_notification_queue_usage() < 0.4"""


async def read_changes(
    fetch: Callable[..., Awaitable[list[asyncpg.Record]]], fleet: str | None
) -> list[Change]:
    rows = await fetch(_READ, fleet or "")
    return [
        Change(kind, json.loads(f'"{target}"'), json.loads(value), made_by, made_at, expires_at)
        for kind, target, value, made_by, made_at, expires_at in rows
    ]


async def save(connection: asyncpg.Connection, manager: WorkloadManager, codec: str) -> None:
    written, fleet = dict(manager.changes.unsaved), manager.settings.fleet or ""
    async with connection.transaction():
        await connection.execute("SET LOCAL synchronous_commit = local")
        for (kind, target), change in written.items():
            key = (fleet, kind, json.dumps(target)[1:-1])  # in ASCII, which every server can store
            if change is None:
                await connection.execute(_CLEAR, *key)
            else:
                rest = (storable(change.made_by, codec), change.made_at, change.expires_at)
                await connection.execute(_PUT, *key, json.dumps(change.value), *rest)
        await connection.execute(_ANNOUNCE)
    manager.changes.saved(written)


async def follow(connection: asyncpg.Connection, manager: WorkloadManager) -> None:
    before = manager.changes.current
    manager.changes.take_stored(await read_changes(connection.fetch, manager.settings.fleet))
    if manager.changes.current != before:
        manager.follow_changes(time.monotonic())
