"""What an operator may do over HTTP. Every action needs the token, and is logged."""

import json
import logging
import time
from typing import Final

from aiohttp import web

from pgwlm.web.access import Access, Refused
from pgwlm.wlm import interventions
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.priority import parse_priority

log = logging.getLogger(__name__)

MAX_SLOTS: Final = 100_000


class Actions:
    def __init__(self, manager: WorkloadManager, access: Access) -> None:
        self._manager = manager
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/queries/{id:[0-9]{1,19}}/{verb:cancel|hop|priority}", self._act),
            web.post("/api/queues/{name:[^/]+}/{verb:pause|resume|resize}", self._act),
        ]

    async def _act(self, request: web.Request) -> web.Response:
        self._access.operator(request)
        path = request.match_info
        argument = await _argument(request, path["verb"])
        try:
            if "id" in path:
                done = self._on_query(int(path["id"]), path["verb"], argument)
            else:
                done = self._on_queue(path["name"], path["verb"], argument)
        except ValueError as error:
            raise Refused(400, str(error)) from None
        log.warning("operator at %s %s", request.remote, done)
        return web.json_response({"done": done})

    def _on_query(self, query_id: int, verb: str, argument: str) -> str:
        manager, now = self._manager, time.monotonic()
        query = interventions.find(manager, query_id)
        if query is None:
            raise Refused(404, f"query {query_id} is not running or waiting")
        what = f"query {query_id} of user {_quoted(query.user)} in {_quoted(query.queue_name)}"
        if verb == "cancel":
            interventions.cancel(manager, query, now)
            return f"cancelled {what}"
        if verb == "hop":
            interventions.hop(manager, query, argument, now)
            pending = query.route.hop_to is not None and not query.stopping
            when = ", once that has room" if pending else ""
            return f"moved {what} to {_quoted(argument)}{when}"
        priority = parse_priority(argument)
        interventions.set_query_priority(manager, query, priority, now)
        return f"gave priority {priority:g} to {what}"

    def _on_queue(self, name: str, verb: str, argument: str) -> str:
        manager, now = self._manager, time.monotonic()
        what = f"queue {_quoted(name)}"
        queue = manager.queues.get(name)
        if queue is None:
            raise Refused(404, f"there is no {what}; there are: {', '.join(manager.queues)}")
        if verb == "resume":
            interventions.pause(manager, name, False, now)
            return f"resumed {what}"
        if verb == "pause":
            if queue.observe:
                raise ValueError(f"{what} is only observed, so nothing in it is ever held back")
            interventions.pause(manager, name, True, now)
            return f"paused {what} until the next reload"
        if not argument.isdecimal() or int(argument) > MAX_SLOTS:
            raise ValueError(f"slots must be a whole number from 1 to {MAX_SLOTS}")
        interventions.resize(manager, name, int(argument), now)
        return f"set the slots of {what} to {int(argument)} until the next reload"


async def _argument(request: web.Request, verb: str) -> str:
    key = {"hop": "queue", "priority": "priority", "resize": "slots"}.get(verb)
    if key is None:
        return ""
    try:
        return str(json.loads(await request.read())[key])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Refused(400, f'the body must be a JSON object with "{key}"') from None


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)  # a line break in a name stays on the log's line
