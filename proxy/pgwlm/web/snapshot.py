"""The picture that the console and `pgwlm status` show, as JSON.

Whatever may quote a client's SQL, comments or settings is added in `_reveal`, `_load` and `_event`,
and only for a reader with the token.
"""

import heapq
import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Final

from pgwlm.sql.masking import display_tag, mask_passwords
from pgwlm.sql.redaction import kept_message, kept_tags, kept_text
from pgwlm.web.figures import VERSION, oldest_waits
from pgwlm.web.findings import Json, findings
from pgwlm.web.history import History
from pgwlm.web.locks import victims_by_holder
from pgwlm.web.parts import Pacer, Parts
from pgwlm.web.usage import MAX_LABEL, Usage, Who, who
from pgwlm.wlm.journal import RuleEvent
from pgwlm.wlm.query import OUTCOMES, Query
from pgwlm.wlm.queues.priority import priority_name
from pgwlm.wlm.queues.queue import NO_LIMIT, SHORT_LANE_CLASS, QueueState
from pgwlm.wlm.ticket import RUNNING, WAITING

MAX_STATEMENTS: Final = 50  # running, and as many waiting
MAX_EVENTS: Final = 20
MAX_USERS: Final = 6
MAX_BLOCKERS: Final = 5
MAX_TAGS: Final = 16
MAX_SQL: Final = 2000

_LEADING_COMMENTS: Final = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*", re.DOTALL)


class Snapshot:
    """Taken in slices, so a statement may end between being chosen and being described."""

    def __init__(self, parts: Parts, history: History, usage: Usage, authorized: bool) -> None:
        self._parts = parts
        self._manager = parts.manager
        self._history = history
        self._usage = usage
        self._authorized = authorized
        self._pacer = Pacer()
        self._shown: list[tuple[Json, Query]] = []

    async def take(self, only_queue: str | None, only_user: str | None) -> Json:
        """The filters narrow the lists of statements and of rule actions."""

        def wanted(user: str, queue: str) -> bool:
            return only_user in (None, user) and only_queue in (None, queue)

        manager, parts = self._manager, self._parts
        running = [query for query in manager.live if query.state == RUNNING]
        victims = victims_by_holder(running)
        state: Json = {
            "version": VERSION,
            "time": time.time(),
            "authorized": self._authorized,
            "observe": manager.settings.observe,
            "accepting": parts.listener.accepting,
            "control_connected": parts.monitor.connected,
            "connections": parts.listener.connections,
            "queues": self._queues(running),
            "blockers": [
                self._blocker(pid, queries)
                for pid, queries in itertools.islice(victims.items(), MAX_BLOCKERS)
            ],
        }
        await self._pacer.breathe()
        state["load"] = self._load(running)
        await self._pacer.breathe()

        now = time.monotonic()
        state["longest_running"] = _longest(running, now)
        running = [query for query in running if wanted(query.user, query.queue_name)]
        longest = heapq.nlargest(MAX_STATEMENTS, running, lambda query: query.execution_time(now))
        state["running_total"] = len(running)
        state["running"] = [
            self._statement(query, blocking=len(victims.get(query.client.pid, ())))
            for query in longest
            if query.state == RUNNING
        ]

        lines = []
        for queue in list(manager.queues.values()):
            await self._pacer.breathe()
            if only_queue in (None, queue.name):
                waiters = manager.waiters(queue)
                await self._pacer.breathe()
                places = enumerate(waiters, 1)
                lines.append([place for place in places if only_user in (None, place[1].user)])
        await self._pacer.breathe()
        state["waiting_total"] = sum(map(len, lines))
        state["waiting"] = [
            self._statement(query, position=position)
            for position, query in _heads(lines)
            if query.state == WAITING
        ]

        events = reversed(manager.journal.recent_actions)
        chosen = [event for event in events if wanted(event.query.user, event.queue_name)]
        state["rule_actions"] = [self._event(event) for event in chosen[:MAX_EVENTS]]
        state["findings"] = findings(state)
        if self._authorized:
            await self._reveal()
        return state

    def _queues(self, running: list[Query]) -> list[Json]:
        by_queue: defaultdict[QueueState | None, list[Query]] = defaultdict(list)
        for query in running:
            by_queue[query.holder].append(query)
        oldest = oldest_waits(self._manager, time.monotonic())
        own = {queue.name for queue in self._manager.policy.queues}
        return [
            self._queue(queue, by_queue[queue])
            | {"builtin": queue.name not in own, "oldest_wait": oldest.get(queue.name, 0.0)}
            for queue in self._parts.queues()
        ]

    def _queue(self, queue: QueueState, holders: list[Query]) -> Json:
        return {
            "name": queue.name,
            "service_class": queue.service_class,
            "slots": None if queue.slots == NO_LIMIT else queue.slots,
            "running": queue.in_use,
            "waiting": queue.waiting,
            "would_wait": sum(query.would_wait for query in holders),
            "held_by": dict(Counter(query.user for query in holders).most_common(3)),
            "adjustable": queue is not self._manager.lane,
            "priority_name": priority_name(queue.priority),
            "auto": queue.auto,
            "observe": queue.observe,
            "observed_rules": [rule.rule_name for rule in queue.config.rules if rule.observe],
            "paused": queue.paused,
            "resized": queue.limit != (queue.config.query_concurrency or NO_LIMIT),
            "outcomes": dict(zip(OUTCOMES, queue.outcomes, strict=True)),
            "last_minute": self._history.last_minute(queue, time.time())._asdict(),
        }

    def _load(self, running: list[Query]) -> list[Json]:
        def visible(key: Who) -> Who:
            return key if self._authorized else Who(key.user, key.queue)

        averages: defaultdict[Who, float] = defaultdict(float)
        for key, average in self._usage.averages().items():
            averages[visible(key)] += average
        now_running: defaultdict[Who, list[Query]] = defaultdict(list)
        for query in running:
            now_running[visible(who(query))].append(query)
        total = sum(averages.values())
        ranked = heapq.nlargest(
            MAX_USERS,
            averages.keys() | now_running.keys(),
            lambda key: (averages[key], len(now_running[key]), key),
        )
        return [
            {
                "user": key.user,
                "end_user": mask_passwords(key.end_user) or None,
                "queue": key.queue,
                "average_running": round(averages[key], 2),
                "share": round(averages[key] / total, 3) if total else 0.0,
                "running": len(now_running[key]),
                "cpu_percent": _cpu_percent(now_running[key]),
            }
            for key in ranked
        ]

    def _blocker(self, pid: int, victims: list[Query]) -> Json:
        row: Json = {
            "pid": pid,
            "user": None,
            "state": "outside pgwlm",
            "blocking": len(victims),
            "queues": sorted({query.queue_name for query in victims}),
        }
        client = self._manager.clients.get(pid)
        if client is not None:
            row["user"] = client.user
            if client.query in self._manager.live:
                row["state"] = "running"
            else:
                row["state"] = "idle in transaction" if client.in_transaction else "idle"
            if client.query is not None:
                self._shown.append((row, client.query))
        return row

    def _statement(self, query: Query, **more: int) -> Json:
        now = time.monotonic()
        row: Json = {
            "id": self._manager.journal.number(query),
            "pid": query.client.pid,
            "user": query.user,
            "database": query.client.database,
            "kind": query.statement.kind,
            "queue": query.queue_name,
            "short_lane": query.service_class == SHORT_LANE_CLASS,
            "moving_to": query.route.hop_to.name if query.route.hop_to else None,
            "slot_count": query.slot_count,
            "priority": query.priority,
            "priority_name": priority_name(query.priority),
            "would_wait": query.would_wait,
            "stopping": query.stopping,
            "served_by": query.run.served_by or None,
            "queue_time": round(query.queue_time(now), 4),
            "execution_time": round(query.execution_time(now), 4),
            "rows": query.run.rows,
            "bytes": query.run.bytes,
            "measured": query.run.measured or {},
            "estimated": query.estimated or {},
            "blocked_by": query.run.blocked_by[:MAX_BLOCKERS],
            **more,
        }
        self._shown.append((row, query))
        return row

    def _event(self, event: RuleEvent) -> Json:
        # An observed refusal has no measurements, and its note quotes the client's tag or setting.
        note = event.note if event.values or self._authorized else ""
        row: Json = {
            "time": round(time.time() - time.monotonic() + event.at, 1),
            "id": event.query.id,
            "user": event.query.user,
            "queue": event.queue_name,
            "rule": event.rule,
            "action": event.action,
            "action_value": event.action_value or None,
            "observed": event.observed,
            "measured": event.values,
            "note": kept_message(note, self._text_mode(event.query)) or None,
        }
        self._shown.append((row, event.query))
        return row

    def _text_mode(self, query: Query) -> str:
        """A statement that has ended is history."""
        return "full" if query in self._manager.live else self._manager.settings.history_text

    async def _reveal(self) -> None:
        for row, query in self._shown:
            await self._pacer.breathe()
            mode = self._text_mode(query)
            kept = kept_tags(query.statement.tags, query.text[:MAX_SQL], False, (), mode)
            tags = itertools.islice(kept.items(), MAX_TAGS)
            row["sql"] = kept_text(query.text, query.encoding, MAX_SQL, mode)
            row["excerpt"] = _excerpt(row["sql"])
            row["tags"] = {
                name[:MAX_LABEL]: display_tag(name, value)[:MAX_LABEL] for name, value in tags
            }
            row["query_group"] = query.settings.get("query_group", "")[:MAX_LABEL] or None
            row["application_name"] = query.client.application_name[:MAX_LABEL] or None
            row["address"] = query.client.address
            row["reason"] = query.route.reason[:MAX_LABEL]


def _heads(lines: list[list[tuple[int, Query]]]) -> Iterable[tuple[int, Query]]:
    """The first of each line, so that one long line hides no other."""
    share = max(1, MAX_STATEMENTS // max(1, sum(map(bool, lines))))
    return itertools.chain.from_iterable(line[:share] for line in lines)


def _excerpt(sql: str) -> str:
    """One line. Tools begin with a long comment, which the tags show better."""
    return " ".join((_LEADING_COMMENTS.sub("", sql, count=1) or sql)[:MAX_LABEL].split())


def _longest(running: list[Query], now: float) -> Json | None:
    if not running:
        return None
    query = max(running, key=lambda query: query.execution_time(now))
    return {
        "pid": query.client.pid,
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
