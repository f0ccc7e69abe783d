"""The console's page and the JSON that it reads."""

import asyncio
import time
from dataclasses import replace
from importlib.resources import files
from typing import Final

from aiohttp import web

from pgwlm.policy.describe import describe
from pgwlm.policy.summary import summary
from pgwlm.web.access import Access, Refused
from pgwlm.web.history import STEP_SECONDS, History, Point
from pgwlm.web.parts import Pacer, Parts, json_in_slices
from pgwlm.web.snapshot import Snapshot, Wanted
from pgwlm.web.statement_rows import moves, revealed, statement_row, whole_text
from pgwlm.web.usage import Usage
from pgwlm.wlm import interventions

_CONTENT_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


class Console:
    def __init__(self, parts: Parts, access: Access) -> None:
        self._parts = parts
        self._access = access
        self._history = History(time.time())
        self._usage = Usage()
        self._timer: asyncio.TimerHandle | None = None
        # One answer at a time, or several open consoles would run their slices back to back.
        self._turn = asyncio.Lock()
        static = files("pgwlm.web") / "static"
        self._files = {file.name: file.read_bytes() for file in static.iterdir()}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._file),
            web.get("/static/{name}", self._file),
            web.get("/api/state", self._state),
            web.get("/api/queries/{id:[0-9]{1,19}}", self._statement),
            web.get("/api/history", self._last_hour),
            web.get("/api/policy", self._policy),
        ]

    def start(self) -> None:
        self._tick(0)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self, second: int) -> None:
        self._timer = asyncio.get_running_loop().call_later(1, self._tick, second + 1)
        if second == 0:
            return
        manager = self._parts.manager
        self._usage.look(manager.live, manager.journal.totals, time.monotonic())
        if second % STEP_SECONDS == 0:
            self._history.record(manager.queues.values(), time.time())

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        content_type = _CONTENT_TYPES.get(name.rpartition(".")[2])
        return web.Response(body=self._files[name], content_type=content_type, charset="utf-8")

    async def _state(self, request: web.Request) -> web.Response:
        authorized = self._access.reader(request)
        snapshot = Snapshot(self._parts, self._history, self._usage, _wanted(request), authorized)
        async with self._turn:
            return web.json_response(text=await json_in_slices(await snapshot.take()))

    async def _statement(self, request: web.Request) -> web.Response:
        authorized, manager = self._access.reader(request), self._parts.manager
        query = interventions.find(manager, int(request.match_info["id"]))
        if query is None:
            raise Refused(404, f"query {request.match_info['id']} is not running or waiting")
        row = statement_row(manager, query) | {"moves": moves(manager, query)}
        if authorized:
            row |= revealed(manager, query) | whole_text(query)
        return web.json_response(row)

    async def _last_hour(self, request: web.Request) -> web.Response:
        self._access.reader(request)
        async with self._turn:
            queues = [
                {"name": name, "points": self._history.points(queue)}
                for name, queue in self._parts.manager.queues.items()
            ]
            history = {"step": STEP_SECONDS, "columns": Point._fields, "queues": queues}
            return web.json_response(text=await json_in_slices(history))

    async def _policy(self, request: web.Request) -> web.Response:
        self._access.operator(request)  # selectors quote SQL and tags
        policy, pacer = self._parts.manager.policy, Pacer()
        document = describe(replace(policy, queues=()))
        document["summary"] = []
        async with self._turn:
            for queue in policy.queues:
                await pacer.breathe()
                document["queues"] += describe(replace(policy, queues=(queue,)))["queues"]
            for line in summary(policy):
                await pacer.breathe()
                document["summary"].append(line)
            return web.json_response(text=await json_in_slices(document))


def _wanted(request: web.Request) -> Wanted:
    asked = request.query
    starts = [asked.get(f"{name}_from", "0")[:9] for name in ("running", "waiting")]
    if not all(each.isdecimal() for each in starts):
        raise Refused(400, "running_from and waiting_from must be whole numbers")
    search = asked.get("search", "").lower()
    return Wanted(asked.get("queue"), asked.get("user"), search, *map(int, starts))
