"""Changes that last, over HTTP: blocks, pauses and resizes. They need the token, and are logged."""

import json
import logging
import time
from dataclasses import asdict
from typing import Any, Final

from aiohttp import web

from pgwlm.policy import schedule, values
from pgwlm.policy.durations import duration
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.table import Keys, Table
from pgwlm.web.access import Access, Refused
from pgwlm.web.parts import Store
from pgwlm.wlm import interventions
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.changes import BLOCK, PAUSE, SLOTS
from pgwlm.wlm.queues.queue import QueueState

log = logging.getLogger(__name__)

MAX_SLOTS: Final = 100_000
MAX_SHOWN: Final = 200
_LONGEST_BLOCK: Final = 3660 * 86400
_KEYS: Final[dict[str, Keys]] = {
    "block": {"for": values.at_least(values.seconds, "1s"), "message": values.label(1000)},
    "resize": {"slots": values.whole(1, MAX_SLOTS)},
}
_UNDOES: Final = {"resume": (PAUSE, "resumed"), "restore": (SLOTS, "restored the slots of")}


class ChangeApi:
    def __init__(self, manager: WorkloadManager, store: Store, access: Access) -> None:
        self._manager = manager
        self._store = store
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/blocks/{fingerprint}/{verb:block|unblock}", self._act),
            web.post("/api/queues/{name:[^/]+}/{verb:pause|resume|resize|restore}", self._act),
        ]

    async def _act(self, request: web.Request) -> web.Response:
        self._access.operator(request)
        path, verb = request.match_info, request.match_info["verb"]
        by = f"operator at {request.remote}"
        try:
            given = _read(await request.read(), _KEYS[verb]) if verb in _KEYS else {}
            if "name" in path:
                done = self._on_queue(path["name"], verb, given, by)
            else:
                done = self._on_block(values.fingerprint(path["fingerprint"]), verb, given, by)
        except (ValueError, ConfigError) as error:
            raise Refused(400, str(error)) from None
        log.warning("%s %s", by, done)
        await self._store.flush()
        return web.json_response({"done": done, "stored": not self._manager.changes.unsaved})

    def _on_block(self, fingerprint: str, verb: str, given: dict[str, Any], by: str) -> str:
        manager, now, seconds = self._manager, time.monotonic(), given.get("for")
        if verb == "unblock":
            if not interventions.clear(manager, BLOCK, fingerprint, now):
                raise Refused(404, f"fingerprint {fingerprint} is not blocked")
            return f"unblocked fingerprint {fingerprint}"
        if seconds and seconds > _LONGEST_BLOCK:
            raise ValueError(
                "for: that is over ten years; leave it out to block until further notice"
            )
        interventions.block(manager, fingerprint, given.get("message", ""), seconds, now, by)
        done = f"blocked fingerprint {fingerprint}" + (
            f" for {duration(seconds)}" if seconds else ""
        )
        observed = [_quoted(queue.name) for queue in manager.queues.values() if queue.observe]
        return done + (f"; it is only observed in {', '.join(observed)}" if observed else "")

    def _on_queue(self, name: str, verb: str, given: dict[str, Any], by: str) -> str:
        manager, now, what = self._manager, time.monotonic(), f"queue {_quoted(name)}"
        kind, undone = _UNDOES.get(verb, ("", ""))
        # A change outlasts its queue, which a later reload may bring back.
        if name not in manager.queues and (kind, name) not in manager.changes.current:
            raise Refused(404, f"there is no {what}; there are: {', '.join(manager.queues)}")
        if kind:
            interventions.clear(manager, kind, name, now)
            return f"{undone} {what}"
        if verb == "pause":
            if manager.queues[name].observe:
                raise ValueError(f"{what} is only observed, so nothing in it is ever held back")
            interventions.pause(manager, name, True, now, by)
            return f"paused {what}"
        if "slots" not in given:
            raise ValueError('the body must be a JSON object with "slots"')
        interventions.resize(manager, name, given["slots"], now, by)
        return f"set the slots of {what} to {given['slots']}"


def changes_json(manager: WorkloadManager, authorized: bool) -> list[dict[str, Any]]:
    """Those not in force, then the newest. Who made each, and its value, need the token."""
    changes = manager.changes
    newest = sorted(
        changes.current.items(),
        key=lambda item: (item[0] not in changes.problems, -item[1].made_at),
    )
    return [
        asdict(change)
        | {"stored": key not in changes.unsaved, "text": change.in_words() + changes.caveat(key)}
        if authorized
        else {
            "kind": change.kind,
            "target": change.target,
            "text": change.summary() + changes.caveat(key),
        }
        for key, change in newest[:MAX_SHOWN]
    ]


def origins(manager: WorkloadManager, queue: QueueState) -> dict[str, str]:
    """Where each of a queue's settings comes from, for those that are not the file's own."""
    found = {
        key: f"schedule {schedule.in_words(period)}"
        for period in schedule.periods_at(queue.config, manager.minute_of_week(time.monotonic()))
        for key in period.values
    }
    for kind, key in ((SLOTS, "query_concurrency"), (PAUSE, "paused")):
        if (kind, queue.name) in manager.changes.current:
            found[key] = "operator"
    if queue.name in manager.policy.stored_queues:
        found["limits"] = "CREATE SERVICE CLASS"
    return found


def _read(body: bytes, keys: Keys) -> dict[str, Any]:
    try:
        table = Table(json.loads(body or b"{}"), "", [])
    except (ValueError, RecursionError, ConfigError):
        names = " or ".join(map(_quoted, keys))
        raise ValueError(f"the body must be a JSON object with {names}") from None
    table.allow_only(keys)
    return table.read(keys)


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)  # a line break in a name stays on the log's line
