"""Keeps the system tables up to date, on a connection of its own. No client ever depends on it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import asyncpg

from pgwlm.control.advice import install_advice
from pgwlm.control.connect import FAILURES, cause_of, connect
from pgwlm.control.store import budgets, changes, query_ids, schema
from pgwlm.control.store.backlog import Backlog
from pgwlm.control.store.harm import neighbours
from pgwlm.control.store.priorities import CHANNEL, Priorities
from pgwlm.control.store.writer import HEARTBEAT_SECONDS, Writer
from pgwlm.policy.settings import Settings
from pgwlm.policy.url import parse_url
from pgwlm.sql.encoding import python_codec
from pgwlm.wlm.manager import WorkloadManager

WRITE_INTERVAL: Final = 1.0
REFRESH_CAP: Final = 1.0
CLOSE_CAP: Final = 2.0
EXPIRY_INTERVAL: Final = 60.0
_SECONDS_PER_LIVE_ROW: Final = 0.02  # many are written less often, unless someone asks
_BATCHES_WHILE_KEEPING_UP: Final = 2
_REST_AFTER_FAILURE: Final = 0.1

log = logging.getLogger(__name__)


class _NotInstalledError(Exception):
    pass


class Store:
    def __init__(self, settings: Settings, manager: WorkloadManager) -> None:
        self.available = False
        self.database = _database_of(settings.upstream)
        self.taken_names: frozenset[str] = frozenset()  # system names that users' objects have
        self._settings = settings
        self._manager = manager
        self._proxy = secrets.randbits(63)
        self._backlog = Backlog(manager.journal)
        self._priorities = Priorities(manager)
        self._budgets = budgets.Budgets(manager)
        self._connection: asyncpg.Connection | None = None
        self._connected_to = ("", "")
        self._writer: Writer | None = None
        self.problem = ""  # why it is not available
        self._harms: list[str] = []
        self._wake = asyncio.Event()
        self._round = asyncio.Lock()
        self._refreshes: list[asyncio.Future[None]] = []
        self._has_news = False
        self._live_written = self._expiry_due = 0.0
        self._unhurried_until = 0.0
        self._closing = self._closed = False
        self._parser = ThreadPoolExecutor(1, "pgwlm-parser")
        manager.journal.start_recording()
        query_ids.do_without(manager.journal.ids)

    @property
    def lost(self) -> int:
        """Statements and rule actions that should be in the tables and never will be."""
        return self._manager.journal.lost + self._backlog.dropped

    def reload(self, settings: Settings) -> None:
        self._settings = settings
        self._live_written = self._expiry_due = 0.0
        self._notified()  # it may be in another fleet now

    def reconnect(self) -> None:
        """The same address may lead to another server now."""
        self._connected_to = ("", "")

    def refresh(self, done: Callable[[], None]) -> None:
        """Call `done` once the tables show all that has happened so far, or after a short cap."""
        loop = asyncio.get_running_loop()
        written: asyncio.Future[None] = loop.create_future()
        cap = loop.call_later(REFRESH_CAP, written.cancel)
        written.add_done_callback(lambda _: cap.cancel())
        written.add_done_callback(lambda _: done())
        self._refreshes.append(written)
        self._wake.set()

    async def flush(self) -> None:
        """Wait briefly for a round. The first reserves query ids, and reads operators' changes."""
        written = asyncio.Event()
        self.refresh(written.set)
        await written.wait()

    def in_background(self, work: Callable[[], None], done: Callable[[], None]) -> None:
        """For the SQL parser, which takes too long to run on the event loop."""
        finished = asyncio.get_running_loop().run_in_executor(self._parser, work)
        finished.add_done_callback(lambda _: done())

    async def run(self) -> None:
        while not self._closed:
            self._wake.clear()
            await self.write_round()
            if not self.available:
                await asyncio.sleep(_REST_AFTER_FAILURE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WRITE_INTERVAL):
                    await self._wake.wait()

    async def close(self) -> None:
        """Store what is left, if that can be done soon."""
        self._closing = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_CAP):
                await self.write_round()
        self._closed = True
        self._disconnect()
        self._backlog.collect()
        unstored = sum(batch.records for batch in self._backlog.batches)
        if unstored:
            log.warning("%d records of history were not stored before exit", unstored)

    async def write_round(self) -> None:
        async with self._round:
            if self._closed:
                return
            refreshes, self._refreshes = self._refreshes, []
            # Resting for longer would let history pile up until it is dropped.
            self._unhurried_until = 0.0 if refreshes else time.monotonic() + WRITE_INTERVAL
            self._backlog.collect()
            try:
                await self._write(asked=bool(refreshes))
                self._report("")
                _release(refreshes)
                await self._expire()
            except _NotInstalledError as reason:
                self._backlog.give_up_all()
                self._report(str(reason))
            except asyncio.CancelledError:
                self._disconnect()
                raise
            except Exception as error:
                if not isinstance(error, FAILURES):
                    log.exception("unhandled exception while storing history")
                self._disconnect()
                self._report(cause_of(error))
            finally:
                _release(refreshes)

    async def _write(self, asked: bool) -> None:
        connection = await self._connect()
        writer = self._writer = self._writer or await self._open(connection)
        codec = python_codec(connection.get_settings().server_encoding)
        if self._manager.changes.unsaved:
            await changes.save(connection, self._manager, codec)
        if asked or self._has_news:
            self._has_news = False
            await changes.follow(connection, self._manager)
            await self._priorities.follow(connection)
        await self._budgets.exchange(connection, codec, asked or self._closing)
        if asked:
            self.taken_names = await schema.taken_names(connection)
        backlog = self._backlog
        wanted = backlog.last_number
        while backlog.batches and backlog.batches[0].number <= wanted:
            batch = backlog.batches[0]
            try:
                await writer.write_history(batch)
            except (asyncpg.DataError, asyncpg.IntegrityConstraintViolationError):
                backlog.give_up(batch)  # or it would hold up all later ones for good
                raise
            backlog.batches.popleft()
            if backlog.batches:
                backlog.collect()  # keeps to the bound while a slow server catches up
        await writer.write_totals()
        pause = min(HEARTBEAT_SECONDS, len(self._manager.live) * _SECONDS_PER_LIVE_ROW)
        if asked or time.monotonic() >= self._live_written + pause:
            self._live_written = time.monotonic()
            await writer.write_live()

    def _has_time(self) -> bool:
        hurried = self._refreshes or self._closing or time.monotonic() >= self._unhurried_until
        return not hurried and len(self._backlog.batches) <= _BATCHES_WHILE_KEEPING_UP

    async def _expire(self) -> None:
        """On the round's own connection, even if the upstream has changed meanwhile."""
        connection, writer = self._connection, self._writer
        if connection and writer and time.monotonic() >= self._expiry_due:
            self._expiry_due = time.monotonic() + EXPIRY_INTERVAL
            await self._budgets.expire(connection)
            if await writer.expire(self._settings.history_days):
                self._expiry_due = 0.0

    async def _connect(self) -> asyncpg.Connection:
        url = self._settings.upstream
        # A read on a replica waits for all WAL before it, and WAL is sent only once flushed.
        wanted = (url, "local" if self._settings.replica else "off")
        connection = self._connection
        if connection is None or connection.is_closed() or wanted != self._connected_to:
            self._disconnect()
            self._connected_to = wanted
            connection = self._connection = await connect(url, "pgwlm store")
            # History never waits for a standby or someone's lock.
            await connection.execute(
                f"SET synchronous_commit = {wanted[1]}; SET lock_timeout = '500ms';"
                "SET statement_timeout = '5s'; SET idle_in_transaction_session_timeout = '10s'"
            )
            self.database = await connection.fetchval("SELECT current_database()")
        return connection

    async def _open(self, connection: asyncpg.Connection) -> Writer:
        if await connection.fetchval("SELECT pg_is_in_recovery()"):
            raise _NotInstalledError("the server is a standby, which takes no writes")
        version = await schema.installed_version(connection)
        if version:
            reported, self._harms = self._harms, (await neighbours(connection.fetch)).harms()
            for harm in self._harms if self._harms != reported else ():
                log.warning("%s", harm)
        if version < schema.VERSION:
            state = "out of date" if version else "missing"
            fix = await install_advice(connection, self._settings.upstream)
            raise _NotInstalledError(f'schema wlm is {state} in database "{self.database}". {fix}')
        if not await connection.fetchval("SELECT has_table_privilege('wlm.proxies', 'INSERT')"):
            fix = await install_advice(connection, self._settings.upstream)
            raise _NotInstalledError(f"the control role may not write to schema wlm. {fix}")
        codec = python_codec(connection.get_settings().server_encoding)
        writer = Writer(connection, self._manager, self._proxy, codec, self._has_time)
        await writer.register()
        await connection.add_listener(CHANNEL, self._notified)
        self._has_news = True
        self._live_written = 0.0
        return writer

    def _notified(self, *_: object) -> None:
        self._has_news = True
        self._wake.set()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
        self._connection = self._writer = None

    def _report(self, problem: str) -> None:
        if problem:
            query_ids.do_without(self._manager.journal.ids)
        if problem and problem != self.problem:
            log.warning("history is not being stored: %s", problem)
        elif self.problem and not problem:
            log.info("history is being stored")
        self.problem = problem
        self.available = not problem


def _release(refreshes: list[asyncio.Future[None]]) -> None:
    for written in refreshes:
        if not written.done():
            written.set_result(None)


def _database_of(url: str) -> str:
    """Serves until the server has been asked."""
    options = parse_url(url)
    return options.get("dbname") or options.get("user", "")
