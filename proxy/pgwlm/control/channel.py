"""The control connection, shared by the sampler and by sessions that need a backend ended."""

import asyncio
import logging
from typing import Final, Self

import asyncpg

from pgwlm.control.connect import COMMAND_TIMEOUT, connect

log = logging.getLogger(__name__)

APPLICATION_NAME: Final = "pgwlm monitor"

# The server gives up first, so that a question stuck behind a lock leaves no backend waiting.
_SET_UP: Final = f"""
    SELECT pg_backend_pid(), set_config('statement_timeout', '{int(COMMAND_TIMEOUT * 800)}', false),
           set_config('plan_cache_mode', 'force_generic_plan', false)"""


class Channel:
    """Asks one question at a time, each in a transaction of its own."""

    def __init__(self, connection: asyncpg.Connection) -> None:
        self.pid = 0  # asked for, since a gateway makes up the one that comes at login
        self._connection = connection
        self._turn = asyncio.Lock()

    @classmethod
    async def open(cls, url: str) -> Self:
        channel = cls(await connect(url, APPLICATION_NAME))
        try:
            channel.pid = (await channel.fetch(_SET_UP))[0][0]
        except BaseException:
            channel.close()
            raise
        return channel

    async def fetch(self, sql: str, *arguments: object) -> list[asyncpg.Record]:
        async with self._turn:
            try:
                return await self._connection.fetch(sql, *arguments)
            except TimeoutError:
                self.close()
                raise TimeoutError(f"no answer in {COMMAND_TIMEOUT:g} s") from None

    async def fetch_if_able(self, sql: str, *arguments: object) -> list[asyncpg.Record] | None:
        """None if the server refuses, as when a file goes while it is being read."""
        try:
            return await self.fetch(sql, *arguments)
        except (asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError):
            raise
        except asyncpg.PostgresError as error:
            log.debug("the server refused a reading: %s", error)
            return None

    def close(self) -> None:
        self._connection.terminate()
