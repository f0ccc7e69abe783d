"""One live statement as JSON. Only `revealed` and `whole_text` quote what its client sent."""

import itertools
import re
import time
from typing import Final

from pgwlm.sql.masking import display_tag
from pgwlm.sql.redaction import kept_tags, kept_text
from pgwlm.sql.statement import PLAIN
from pgwlm.web.findings import Json
from pgwlm.web.usage import MAX_LABEL
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.priority import priority_name
from pgwlm.wlm.queues.queue import SHORT_LANE_CLASS, QueueState
from pgwlm.wlm.ticket import DONE, PARKED, RUNNING

MAX_SQL: Final = 2000  # in a list
MAX_WHOLE_SQL: Final = 50_000
_MAX_TAGS: Final = 16
_MAX_PIDS: Final = 5
_LEADING_COMMENTS: Final = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*", re.DOTALL)


def statement_row(manager: WorkloadManager, query: Query) -> Json:
    now = time.monotonic()
    return {
        "id": manager.journal.number(query),
        "pid": query.client.told_pid,
        "user": query.user,
        "database": query.client.database,
        "kind": query.statement.kind,
        "fingerprint": str(query.statement.fingerprint),
        "statements": query.statement.count,
        "queue": query.queue_name,
        "short_lane": query.service_class == SHORT_LANE_CLASS,
        "moving_to": query.route.hop_to.name if query.route.hop_to else None,
        "slot_count": query.slot_count,
        "priority": query.priority,
        "priority_name": priority_name(query.priority),
        "would_wait": query.would_wait,
        "stopping": query.stopping,
        "between_fetches": query.state == PARKED,
        "served_by": query.run.served_by or None,
        "queue_time": round(query.queue_time(now), 4),
        "execution_time": round(query.execution_time(now), 4),
        "rows": query.run.rows,
        "bytes": query.run.bytes,
        "measured": query.run.measured or {},
        "estimated": query.estimated or {},
        "blocked_by": query.run.blocked_by[:_MAX_PIDS],
        "lock_holders": [each.pid for each in manager.delays.lock_holders(query)[:_MAX_PIDS]],
    }


def text_mode(manager: WorkloadManager, query: Query) -> str:
    """A statement that has ended is history."""
    return manager.settings.history_text if query.state == DONE else "full"


def revealed(manager: WorkloadManager, query: Query) -> Json:
    mode = text_mode(manager, query)
    kept = kept_tags(query.statement.tags, query.text[:MAX_SQL], False, (), mode)
    tags = itertools.islice(kept.items(), _MAX_TAGS)
    return shown_text(query.text, query.encoding, mode) | {
        "tags": {name[:MAX_LABEL]: display_tag(name, value)[:MAX_LABEL] for name, value in tags},
        "query_group": query.settings.get("query_group", "")[:MAX_LABEL] or None,
        "application_name": query.application_name[:MAX_LABEL] or None,
        "address": query.client.address,
        "reason": query.route.reason[:MAX_LABEL],
    }


def shown_text(text: bytes, encoding: str, mode: str) -> Json:
    sql = kept_text(text, encoding, MAX_SQL + 1, mode)
    # One line. Tools begin with a long comment, which the tags show better.
    excerpt = " ".join((_LEADING_COMMENTS.sub("", sql, count=1) or sql)[:MAX_LABEL].split())
    return {"sql": sql[:MAX_SQL], "sql_cut": len(sql) > MAX_SQL, "excerpt": excerpt}


def whole_text(query: Query) -> Json:
    """With the statements that follow it in its pipeline."""
    later = query.client.owner.later_statements() if query is query.client.query else []
    texts, room = [], MAX_WHOLE_SQL
    for text in (query.text, *later):
        sql = kept_text(text, query.encoding, room + 1, "full")
        texts.append(sql[:room])
        room -= len(sql)
        if room < 0:
            break
    return {"sql": texts[0], "later_sql": texts[1:], "sql_cut": room < 0}


def moves(manager: WorkloadManager, query: Query) -> list[Json]:
    """The queues that it can be moved to."""
    if query.state == PARKED or query.stopping:
        return []
    return [
        {"queue": name, "warning": _warning(manager, query, queue)}
        for name, queue in manager.queues.items()
        if not query.has_been_in(name)
    ]


def _warning(manager: WorkloadManager, query: Query, target: QueueState) -> str | None:
    unslotted = target.observe or query.run.supervised
    if unslotted or manager.scheduler.has_room(target, query, time.monotonic()):
        return None
    full = f"{target.name} is {'paused' if target.paused else 'full'}, so the statement will"
    if query.state != RUNNING:
        return f"{full} wait there."
    if query.purity >= PLAIN and not query.run.rows:
        return f"{full} be stopped, wait there, and start again from the beginning."
    return f"{full} run on here until there is room."
