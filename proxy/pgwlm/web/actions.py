"""What an operator may do to a query over HTTP. Every action needs the token, and is logged."""

import asyncio
import json
import logging
import time
from typing import Final

from aiohttp import web

from pgwlm.policy.model import PRIORITIES
from pgwlm.web.access import Access, Refused
from pgwlm.wlm import interventions
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import CANCELLED, COMPLETED, OUTCOMES, Query
from pgwlm.wlm.queues.priority import parse_priority, priority_name
from pgwlm.wlm.ticket import DONE, PARKED, WAITING

log = logging.getLogger(__name__)

_CANCEL_LOOKS: Final = 300
_LOOK_SECONDS: Final = 0.01


class Actions:
    def __init__(self, manager: WorkloadManager, access: Access) -> None:
        self._manager = manager
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/queries/{id:[0-9]{1,19}}/{verb:cancel|hop|priority}", self._act),
        ]

    async def _act(self, request: web.Request) -> web.Response:
        self._access.operator(request)
        path = request.match_info
        argument = await _argument(request, path["verb"])
        query = interventions.find(self._manager, int(path["id"]))
        if query is None:
            raise Refused(404, f"query {int(path['id'])} is not running or waiting")
        what = f"query {query.id} of user {_quoted(query.user)} in {_quoted(query.queue_name)}"
        try:
            if path["verb"] == "cancel":
                done = await self._cancel(query, what)
            elif path["verb"] == "hop":
                done = self._hop(query, what, argument)
            else:
                done = self._prioritize(query, what, argument)
        except ValueError as error:
            raise Refused(400, str(error)) from None
        log.warning("operator at %s %s", request.remote, done)
        outcome = OUTCOMES[query.outcome] if query.state == DONE else None
        return web.json_response({"done": done, "outcome": outcome})

    async def _cancel(self, query: Query, what: str) -> str:
        """A cancel is only a request, so this waits to see what comes of it."""
        interventions.cancel(self._manager, query, time.monotonic())
        for _ in range(_CANCEL_LOOKS):
            if query.state == PARKED:
                return f"cancelled {what}: it is a cursor, and its next fetch will fail"
            if query.state == DONE and query.outcome == CANCELLED:
                return f"cancelled {what}"
            if query.state == DONE and query.outcome == COMPLETED:
                return f"could not cancel {what}: it completed, and what it did stands"
            if query.state == DONE:
                return f"could not cancel {what}: it had ended, as {OUTCOMES[query.outcome]}"
            await asyncio.sleep(_LOOK_SECONDS)
        return f"asked PostgreSQL to cancel {what}, but it has not stopped yet and may still commit"

    def _hop(self, query: Query, what: str, name: str) -> str:
        interventions.hop(self._manager, query, name, time.monotonic())
        target = _quoted(name)
        if query.route.hop_to is None:
            return f"moved {what} to {target}{', where it waits' if query.state == WAITING else ''}"
        if query.stopping:
            return f"stopped {what}: it will wait in {target}, and start again from the beginning"
        return f"will move {what} to {target} once that has room; until then it runs on"

    def _prioritize(self, query: Query, what: str, argument: str) -> str:
        priority = parse_priority(argument)
        interventions.set_query_priority(self._manager, query, priority, time.monotonic())
        name = priority_name(priority)
        return (
            f"gave priority {name if PRIORITIES[name] == priority else f'{priority:g}'} to {what}"
        )


async def _argument(request: web.Request, verb: str) -> str:
    key = {"hop": "queue", "priority": "priority"}.get(verb)
    if key is None:
        return ""
    try:
        return str(json.loads(await request.read())[key])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Refused(400, f'the body must be a JSON object with "{key}"') from None


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)  # a line break in a name stays on the log's line
