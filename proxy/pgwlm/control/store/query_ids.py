"""Reserves ranges of query ids in schema wlm."""

from typing import Final

import asyncpg

from pgwlm.wlm.query_ids import QueryIds

RANGE: Final = 100_000


async def reserve(connection: asyncpg.Connection, ids: QueryIds, count: int) -> None:
    """Make sure of the ids given out so far, of `count` more, and of half a range."""
    if ids.has_reserved(count + RANGE // 2):
        return
    async with connection.transaction():
        await connection.execute("SET LOCAL synchronous_commit = local")
        start = await connection.fetchval("SELECT unreserved FROM wlm.query_ids FOR UPDATE")
        end = max(start, ids.reached()) + count + RANGE
        await connection.execute("UPDATE wlm.query_ids SET unreserved = $1", end)
    ids.take_range(start, end)


def do_without(ids: QueryIds) -> None:
    ids.do_without(RANGE // 2)
