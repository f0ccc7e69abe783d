"""The console's history view, over HTTP. All of it needs the token."""

import asyncio
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Final

from aiohttp import web

from pgwlm.control.connect import FAILURES, cause_of
from pgwlm.control.history import HistoryError
from pgwlm.web.access import Access, Refused
from pgwlm.web.parts import Parts, json_in_slices
from pgwlm.web.past.remembered import Remembered
from pgwlm.web.past.report import report
from pgwlm.web.past.source import Period, Source
from pgwlm.web.past.stored import in_utc, stored
from pgwlm.web.past.story import story

_LATEST: Final = 2**33  # seconds since 1970
_SIMULATION_SECONDS: Final = 50


class Past:
    def __init__(self, parts: Parts, access: Access) -> None:
        self._parts = parts
        self._access = access
        self._turn = asyncio.Lock()  # one connection, however many consoles are open

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/report", self._report),
            web.get("/api/savings", self._savings),
            web.get("/api/queries/{id:[0-9]{1,18}}/story", self._story),
        ]

    async def _report(self, request: web.Request) -> web.Response:
        self._access.operator(request)
        period = _period(request)
        async with self._source() as source:
            found = await report(source, period)
        return web.json_response(text=await json_in_slices(found))

    async def _story(self, request: web.Request) -> web.Response:
        self._access.operator(request)
        query_id = int(request.match_info["id"])
        async with self._source() as source:
            found = await story(source, query_id)
        if found is None:
            raise Refused(404, f"Query {query_id} has not ended, or the history does not hold it.")
        return web.json_response(found)

    async def _savings(self, request: web.Request) -> web.Response:
        """A simulation computes for a second or so, and so gets a process of its own."""
        self._access.operator(request)
        period, settings = _period(request), self._access.settings
        command = ["nice", "-n19", sys.executable, "-P", "-m", "pgwlm", "report", "--json"]
        command += [f"--since={in_utc(period.since)}Z", f"--until={in_utc(period.until)}Z"]
        command += [f"--cores={self._parts.monitor.cores}"]
        environment = os.environ | {"PGWLM_UPSTREAM": settings.upstream}
        async with self._turn:
            try:
                done = await asyncio.to_thread(
                    subprocess.run,
                    command,
                    env=environment,
                    capture_output=True,
                    timeout=_SIMULATION_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise Refused(503, "The simulation took too long. Try a shorter period.") from None
        if done.returncode:
            raise Refused(503, done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return web.json_response({"savings": json.loads(done.stdout)["savings"]})

    @asynccontextmanager
    async def _source(self) -> AsyncIterator[Source]:
        store = self._parts.store
        async with self._turn:
            written = asyncio.Event()
            store.refresh(written.set)
            await written.wait()
            if not store.available:
                yield Remembered(self._parts.manager, store.problem)
                return
            try:
                async with stored(self._access.settings.upstream) as source:
                    yield source
            except (HistoryError, *FAILURES) as failure:
                raise Refused(503, f"The history can't be read: {cause_of(failure)}") from None


def _period(request: web.Request) -> Period:
    asked = request.query
    try:
        until = float(asked.get("until", time.time()))
        since = float(asked.get("since", until - float(asked.get("last", 3600))))
        fingerprint = int(asked["fingerprint"]) if "fingerprint" in asked else None
    except ValueError:
        since, until, fingerprint = math.nan, math.nan, None
    if not (0 <= since < until < _LATEST and abs(fingerprint or 0) < 2**63):
        raise Refused(
            400,
            "since and until must be seconds since 1970, in that order, last a number of seconds,"
            " and fingerprint a whole number",
        )
    period = Period.around(since, until)
    return replace(
        period, queue=asked.get("queue"), user=asked.get("user"), fingerprint=fingerprint
    )
