"""What a query's metrics are now, which rules hold for it, and when to look again."""

import math
from typing import Final

from pgwlm.policy.model import METRICS
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.rule_set import (
    ESTIMATES_COUNT_AFTER,
    JUST_PAST,
    MEGABYTE,
    NEVER,
    NO_MARK,
    Watch,
    holds,
)
from pgwlm.wlm.rules import budgets
from pgwlm.wlm.ticket import RUNNING, WAITING

UNKNOWN: Final = math.nan  # satisfies no comparison


def holding_rules(query: Query, now: float, fresh_since: float) -> list[Watch]:
    return [
        watch
        for watch in query.rules.watches
        if watch.name not in query.fired
        and not (watch.spares_superusers and query.client.superuser)
        and not (watch.rule.action == "hop" and query.state == WAITING)
        and all(
            holds(predicate, metric_value(predicate.metric_name, watch, query, now, fresh_since))
            for predicate in watch.rule.predicate
        )
    ]


def set_marks(query: Query, now: float) -> None:
    """Note the next time, row and byte at which a rule may begin to hold."""
    run, ran, waited = query.run, query.execution_time(now), query.queue_time(now)
    due, row_mark, byte_mark = NEVER, NO_MARK, NO_MARK
    for watch in query.rules.watches:
        if watch.name in query.fired:
            continue
        if query.state == WAITING:
            if watch.queue_time >= waited:
                due = min(due, now + watch.queue_time - waited + JUST_PAST)
            continue
        for run_time in (watch.run_time, watch.estimates_at):
            if run_time >= ran:
                due = min(due, now + run_time - ran + JUST_PAST)
        if watch.by_columns and run.rows == 0:
            row_mark = 0
        if watch.rows >= run.rows:
            row_mark = min(row_mark, int(watch.rows))
        if watch.bytes >= run.bytes:
            byte_mark = min(byte_mark, int(watch.bytes))
    query.review_at(due)
    run.set_marks(row_mark, byte_mark)


def refuses(watch: Watch, query: Query, now: float) -> bool:
    for predicate in watch.rule.predicate:
        if not holds(predicate, metric_value(predicate.metric_name, watch, query, now, NEVER)):
            return False
    return watch.name not in query.fired


def metric_value(name: str, watch: Watch, query: Query, now: float, fresh_since: float) -> float:
    """A sample taken before `fresh_since` counts as unknown."""
    run = query.run
    if watch.by_budget and name.startswith("user_"):
        return budgets.total(name, watch.rule.window, query, now)
    if watch.rule.action == "refuse":
        return UNKNOWN if query.estimated is None else query.estimated.get(name, UNKNOWN)
    if name == "query_queue_time":
        return query.queue_time(now)
    if name == "query_priority":
        return query.priority
    if query.state == WAITING:
        return UNKNOWN
    if METRICS[name] == "relay":
        return _relay_value(name, query, now) if query.state == RUNNING else UNKNOWN
    if run.measured is not None and run.measured_at >= fresh_since and name in run.measured:
        return run.measured[name]
    if query.estimated is not None and query.execution_time(now) >= ESTIMATES_COUNT_AFTER:
        return query.estimated.get(name, UNKNOWN)
    return UNKNOWN


def _relay_value(name: str, query: Query, now: float) -> float:
    if name == "return_row_count":
        return float(query.run.rows)
    if name == "return_mb":
        return query.run.bytes / MEGABYTE
    if name == "return_column_count":
        return float(query.run.columns) if query.run.columns else UNKNOWN
    return max(query.execution_time(now), JUST_PAST)
