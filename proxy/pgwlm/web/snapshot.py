"""The picture that the console and `pgwlm status` show, as JSON.

Whatever may quote a client's SQL, comments or settings is only for a reader with the token.
"""

import heapq
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Final

from pgwlm.sql.masking import mask_passwords
from pgwlm.sql.redaction import kept_message
from pgwlm.web.changes import changes_json, origins
from pgwlm.web.figures import VERSION, oldest_waits
from pgwlm.web.findings import Json, alarms, findings
from pgwlm.web.history import History
from pgwlm.web.parts import Pacer, Parts
from pgwlm.web.pool_figures import pool_state
from pgwlm.web.statement_rows import MAX_SQL, revealed, shown_text, statement_row, text_mode
from pgwlm.web.usage import MAX_LABEL, Usage, who
from pgwlm.wlm.cause import Holder
from pgwlm.wlm.journal import RuleEvent
from pgwlm.wlm.query import OUTCOMES, Query
from pgwlm.wlm.queues.priority import priority_name
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState
from pgwlm.wlm.ticket import RUNNING, WAITING

PAGE_SIZE: Final = 50  # running, and as many waiting
MAX_EVENTS: Final = 20
MAX_USERS: Final = 6
MAX_BLOCKERS: Final = 5


@dataclass(frozen=True, slots=True)
class Wanted:
    """Narrows the lists of statements and of rule actions."""

    queue: str | None = None
    user: str | None = None
    search: str = ""  # in lower case
    running_from: int = 0
    waiting_from: int = 0


class Snapshot:
    """Taken in slices, so a statement may end between being chosen and being described."""

    def __init__(
        self, parts: Parts, history: History, usage: Usage, wanted: Wanted, authorized: bool
    ) -> None:
        self._parts = parts
        self._manager = parts.manager
        self._history = history
        self._usage = usage
        self._wanted = wanted
        self._authorized = authorized
        self._pacer = Pacer()

    async def take(self) -> Json:
        manager, parts = self._manager, self._parts
        running = [query for query in manager.live if query.state == RUNNING]
        victims: defaultdict[Holder, list[Query]] = defaultdict(list)
        for query in running:
            for holder in manager.delays.lock_holders(query):
                victims[holder].append(query)
        worst = heapq.nlargest(MAX_BLOCKERS, victims, lambda holder: len(victims[holder]))
        state: Json = {
            "version": VERSION,
            "time": time.time(),
            "authorized": self._authorized,
            "observe": manager.settings.observe,
            "accepting": parts.listener.accepting,
            "control_connected": parts.monitor.connected,
            "server": {
                "cores": parts.monitor.cores,
                "cores_source": parts.monitor.cores_source,
                "cpu_priority": parts.monitor.cpu_priority,
                "throttles": parts.monitor.throttles,
            },
            "server_reachable": parts.monitor.connected or parts.monitor.refused,
            "refused_reload": self._refused_reload(),
            "connections": parts.listener.connections,
            "pool": pool_state(parts.listener.pools),
            "page_size": PAGE_SIZE,
            "longest_running": _longest(running),
            "blockers": [self._blocker(holder, victims[holder]) for holder in worst],
            "changes": changes_json(manager, self._authorized),
            "queues": await self._queues(running),
        }
        await self._pacer.breathe()
        state["load"] = self._load(running)
        state |= await self._running(running, {each.pid: len(victims[each]) for each in victims})
        state |= await self._waiting()
        state["rule_actions"] = await self._events()
        state["alarms"] = parts.rivals() + alarms(state)
        state["findings"] = findings(state)
        return state

    def _refused_reload(self) -> Json | None:
        reloads = self._parts.reloads
        if not reloads.refused_at:
            return None
        return {"time": reloads.refused_at, "error": reloads.error if self._authorized else None}

    async def _queues(self, running: list[Query]) -> list[Json]:
        by_queue: defaultdict[QueueState | None, list[Query]] = defaultdict(list)
        for query in running:
            by_queue[query.holder].append(query)
        oldest = oldest_waits(self._manager, time.monotonic())
        own = {queue.name for queue in self._manager.policy.queues}
        rows = []
        for queue in self._parts.queues():
            await self._pacer.breathe()
            more = {"builtin": queue.name not in own, "oldest_wait": oldest.get(queue.name, 0.0)}
            rows.append(self._queue(queue, by_queue[queue]) | more)
        return rows

    def _queue(self, queue: QueueState, holders: list[Query]) -> Json:
        changed = origins(self._manager, queue)
        return {
            "name": queue.name,
            "service_class": queue.service_class,
            "slots": None if queue.slots == NO_LIMIT else queue.slots,
            "running": queue.in_use,
            "waiting": queue.waiting,
            "would_wait": sum(query.would_wait for query in holders),
            "held_by": dict(Counter(query.user for query in holders).most_common(3)),
            "held_elsewhere": self._manager.delays.slots_elsewhere.get(queue, 0),
            "adjustable": queue is not self._manager.lane,
            "priority_name": priority_name(queue.priority),
            "auto": queue.auto,
            "observe": queue.observe,
            "observed_rules": [rule.rule_name for rule in queue.config.rules if rule.observe],
            "paused": queue.paused,
            "resized": changed.get("query_concurrency") == "operator",
            "origins": changed,
            "outcomes": dict(zip(OUTCOMES, queue.outcomes, strict=True)),
            "last_minute": self._history.last_minute(queue, time.time())._asdict(),
        }

    def _load(self, running: list[Query]) -> list[Json]:
        averages: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)  # by queue
        now_running: defaultdict[tuple[str, str], list[Query]] = defaultdict(list)

        def count(user: str, queue: str, end_user: str, average: float) -> tuple[str, str]:
            key = (user, end_user if self._authorized else "")
            averages[key][queue] = averages[key].get(queue, 0.0) + average
            return key

        for each, average in self._usage.averages().items():
            count(*each, average)
        for query in running:
            key = count(*who(query.user, query.queue_name, query.statement), 0.0)
            now_running[key].append(query)
        sums = {key: sum(by_queue.values()) for key, by_queue in averages.items()}
        total = sum(sums.values())
        rows = []
        for key in heapq.nlargest(MAX_USERS, sums, lambda k: (sums[k], len(now_running[k]), k)):
            queues = sorted(averages[key], key=averages[key].__getitem__, reverse=True)
            rows.append({
                "user": key[0],
                "end_user": mask_passwords(key[1]) or None,
                "queue": queues[0],
                "queues": queues,
                "average_running": round(sums[key], 2),
                "share": round(sums[key] / total, 3) if total else 0.0,
                "running": len(now_running[key]),
                "cpu_percent": _cpu_percent(now_running[key]),
            })  # fmt: skip
        return rows

    def _blocker(self, holder: Holder, victims: list[Query]) -> Json:
        row: Json = {
            "pid": holder.pid,
            "user": holder.user or None,
            "state": holder.state,
            "direct": holder.direct,
            "blocking": len(victims),
            "queues": sorted({query.queue_name for query in victims}),
        }
        client = self._manager.clients.get(holder.pid)
        if not self._authorized:
            return row
        if client is not None and client.query is not None:
            return row | revealed(self._manager, client.query)
        row["application_name"] = holder.application_name[:MAX_LABEL] or None
        return row | shown_text(holder.text, holder.encoding, self._manager.settings.history_text)

    async def _running(self, running: list[Query], blocking: dict[int, int]) -> Json:
        chosen = [query for query in running if await self._is_wanted(query, query.queue_name)]
        now, first = time.monotonic(), _page_start(self._wanted.running_from, len(chosen))
        chosen.sort(key=lambda query: -query.execution_time(now))
        rows = [
            await self._statement(query) | {"blocking": blocking.get(query.client.pid, 0)}
            for query in chosen[first : first + PAGE_SIZE]
            if query.state == RUNNING
        ]
        return {"running": rows, "running_from": first, "running_total": len(chosen)}

    async def _waiting(self) -> Json:
        """A page has its share of each line, so that one long line hides no other."""
        chosen: list[tuple[int, int, Query]] = []
        for line, queue in enumerate(list(self._manager.queues.values())):
            await self._pacer.breathe()
            for position, query in enumerate(self._manager.waiters(queue), 1):
                if await self._is_wanted(query, queue.name):
                    chosen.append((position, line, query))
        first = _page_start(self._wanted.waiting_from, len(chosen))
        page = sorted(sorted(chosen)[first : first + PAGE_SIZE], key=lambda place: place[1])
        rows = [
            await self._statement(query) | {"position": position}
            for position, _, query in page
            if query.state == WAITING
        ]
        return {"waiting": rows, "waiting_from": first, "waiting_total": len(chosen)}

    async def _events(self) -> list[Json]:
        """The newest of each rule and action take turns, so that a frequent one hides no other."""
        kinds = []
        for latest in list(self._manager.journal.latest_actions.values()):
            newest = list(reversed(latest))
            kinds.append([e for e in newest if await self._is_wanted(e.query, e.queue_name, e)])
        kinds = sorted(filter(None, kinds), key=lambda own: (own[0].action == "log", -own[0].at))
        turns = itertools.chain.from_iterable(itertools.zip_longest(*kinds))
        chosen = itertools.islice(filter(None, turns), MAX_EVENTS)
        return [await self._event(each) for each in sorted(chosen, key=lambda event: -event.at)]

    async def _is_wanted(self, query: Query, queue: str, event: RuleEvent | None = None) -> bool:
        await self._pacer.breathe()
        wanted, search = self._wanted, self._wanted.search
        if wanted.user not in (None, query.user) or wanted.queue not in (None, queue):
            return False
        if not search or search in map(
            str, (query.id, query.client.told_pid, query.statement.fingerprint)
        ):
            return True
        names = (query.user, queue, *((event.rule, event.action) if event else ()))
        if any(search in name.lower() for name in names):
            return True
        if not self._authorized:
            return False
        # Only what is shown can be found, but most statements are ruled out more cheaply.
        sent = query.text[:MAX_SQL].decode(query.encoding, "replace").lower()
        if search in sent and search in revealed(self._manager, query)["sql"].lower():
            return True
        return search in query.application_name.lower()

    async def _statement(self, query: Query) -> Json:
        return await self._revealing(statement_row(self._manager, query), query)

    async def _event(self, event: RuleEvent) -> Json:
        # An observed refusal has no measurements, and its note quotes the client's tag or setting.
        note = event.note if event.values or self._authorized else ""
        row: Json = {
            "time": round(time.time() - time.monotonic() + event.at, 1),
            "id": event.query.id,
            "user": event.query.user,
            "fingerprint": str(event.query.statement.fingerprint),
            "queue": event.queue_name,
            "rule": event.rule,
            "action": event.action,
            "action_value": event.action_value or None,
            "observed": event.observed,
            "measured": event.values,
            "note": kept_message(note, text_mode(self._manager, event.query)) or None,
        }
        return await self._revealing(row, event.query)

    async def _revealing(self, row: Json, query: Query) -> Json:
        await self._pacer.breathe()
        return row | revealed(self._manager, query) if self._authorized else row


def _page_start(asked: int, total: int) -> int:
    """The last page, if the list has shrunk."""
    return min(asked, max(0, total - 1) // PAGE_SIZE * PAGE_SIZE)


def _longest(running: list[Query]) -> Json | None:
    if not running:
        return None
    now = time.monotonic()
    query = max(running, key=lambda query: query.execution_time(now))
    return {
        "pid": query.client.told_pid,
        "user": query.user,
        "queue": query.queue_name,
        "execution_time": round(query.execution_time(now), 4),
    }


def _cpu_percent(queries: list[Query]) -> float | None:
    name = "query_cpu_usage_percent"
    known = [
        each.run.measured[name]
        for each in queries
        if each.run.measured and name in each.run.measured
    ]
    return round(sum(known)) if known else None
