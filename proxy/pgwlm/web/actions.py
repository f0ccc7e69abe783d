"""What an operator may do to a query over HTTP. Every action needs the token, and is logged."""

import json
import logging
import time

from aiohttp import web

from pgwlm.web.access import Access, Refused
from pgwlm.wlm import interventions
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.priority import parse_priority

log = logging.getLogger(__name__)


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
        try:
            done = self._on_query(int(path["id"]), path["verb"], argument)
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
