"""The policy and the queues' counters, as the JSON that the configuration views read."""

import time
from collections import Counter
from typing import Final

from pgwlm.policy.model import HIGHEST_SETTABLE_PRIORITY, Queue, Selector
from pgwlm.policy.service_class import LOW_LATENCY
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import ABORTED, COMPLETED
from pgwlm.wlm.queues.priority import priority_name
from pgwlm.wlm.queues.queue import NO_LIMIT, SHORT_LANE_CLASS, SUPERUSER_CLASS, QueueState
from pgwlm.wlm.queues.rule_set import MEGABYTE
from pgwlm.wlm.ticket import RUNNING

_NONE: Final = -1  # how Redshift and Ocient show "automatic", "off" and "no limit"
_LARGEST_LIMIT: Final = 2**31 - 1


def policy_rows(manager: WorkloadManager) -> list[dict[str, object]]:
    policy = manager.policy
    rows = []
    for queue in _classes(manager):
        row = _policy_row(queue, queue.name == policy.default_queue, manager.settings.fleet or "")
        if queue is not manager.lane:
            rows.append(row)
        elif policy.short_query_queue:  # this row is how Redshift's users tell that it is on
            rows.append(row | {"max_execution_time": policy.short_query_max_time})
    return rows


def counter_rows(manager: WorkloadManager) -> list[dict[str, int | None]]:
    executing = Counter(query.service_class for query in manager.live if query.state == RUNNING)
    rows: list[dict[str, int | None]] = []
    for queue in _classes(manager):
        row: dict[str, int | None] = {
            "service_class": queue.service_class,
            "executing": executing[queue.service_class],
            "queued": 0,
            "scaled": queue.scaled,
        }
        # A statement in the short lane waits, and is counted, in its own queue.
        if queue.service_class != SHORT_LANE_CLASS:
            row["queued"] = queue.waiting
            row["serviced"] = sum(queue.outcomes) + queue.hopped
            row["executed"] = queue.outcomes[COMPLETED]
            row["evicted"] = queue.outcomes[ABORTED] + queue.hopped
        rows.append(row)
    return rows


def _classes(manager: WorkloadManager) -> list[QueueState]:
    return sorted([*manager.queues.values(), manager.lane], key=lambda queue: queue.service_class)


def _policy_row(queue: QueueState, is_default: bool, fleet: str) -> dict[str, object]:
    config = queue.config
    conditions = [condition for each in config.selectors for condition in _conditions(each)]
    if queue.service_class == SUPERUSER_CLASS:
        conditions = ["(super user) and (query group: superuser)"]
    elif is_default:
        conditions.append("(querytype: any)")
    wild = [selector for selector in config.selectors if selector.wild_card]
    slot_memory = queue.memory // queue.limit // MEGABYTE if queue.memory else None
    return {
        "service_class": queue.service_class,
        "name": queue.name,
        "slots": queue.limit,
        "changed_at": time.time(),
        "slot_memory": _NONE if queue.limit == NO_LIMIT else slot_memory,
        "max_execution_time": config.max_execution_time,
        "user_group_wild_card": any(selector.user_group for selector in wild),
        "query_group_wild_card": any(selector.query_group for selector in wild),
        "user_role_wild_card": any(selector.user_role for selector in wild),
        "concurrency_scaling": config.concurrency_scaling,
        "priority_name": priority_name(config.priority).title(),
        "conditions": conditions,
        "rules": [
            {
                "rule_name": rule.rule_name,
                "action": rule.action,
                "metric_name": predicate.metric_name,
                "metric_operator": predicate.operator,
                "metric_value": predicate.value,
                "action_value": priority_name(rule.value) if rule.value else "",
                "window_seconds": rule.window,
                "fleet": fleet,  # whose totals count towards a budget
            }
            for rule in config.rules
            for predicate in rule.predicate
        ],
        "service": _service_class(config, queue.limit),
    }


def _conditions(selector: Selector) -> list[str]:
    """One for each name, as in Redshift, unless the selector asks for several things at once."""
    asked = {
        "user group": selector.user_group,
        "user role": selector.user_role,
        "query group": selector.query_group,
        "database": selector.database,
        "application name": selector.application_name,
        "querytype": selector.statement_kind,
        "fingerprint": selector.fingerprint,
        "statement text": (selector.statement_text,) if selector.statement_text else (),
        **{f"tag {name}": values for name, values in selector.tags.items()},
    }
    asked = {what: names for what, names in asked.items() if names}
    if len(asked) == 1:
        return [f"({what}: {name})" for what, names in asked.items() for name in names]
    return [" and ".join(f"({what}: {', '.join(names)})" for what, names in asked.items())]


def _service_class(config: Queue, slots: int) -> dict[str, object]:
    spill = _abort_limit(config, "query_temp_blocks_to_disk")
    columns = _abort_limit(config, "return_column_count")
    ceiling = config.max_priority or config.priority
    low_latency = {name: value for name, value in config.settings.items() if name in LOW_LATENCY}
    return {
        "max_temp_disk_usage": _NONE if spill == _NONE else int(spill * MEGABYTE),
        "max_elapsed_time": _abort_limit(config, "query_execution_time"),
        "max_concurrent_queries": slots,
        "max_rows_returned": int(_abort_limit(config, "return_row_count")),
        "scheduling_priority": config.priority,
        "cache_max_bytes": config.cache_max_bytes if config.cache_max_time else _NONE,
        "cache_max_time": config.cache_max_time or _NONE,
        "max_elapsed_time_for_caching": config.max_elapsed_time_for_caching or _NONE,
        "max_columns_in_result_set": int(min(columns, _LARGEST_LIMIT)),
        "priority_adjustment_factor": config.priority_adjustment_factor,
        "priority_adjustment_time": config.priority_adjustment_time,
        "min_priority": config.min_priority,
        "max_priority": _NONE if ceiling >= HIGHEST_SETTABLE_PRIORITY else ceiling,
        "low_latency": low_latency or None,
        **dict.fromkeys(config.cache_zeros, 0),
    }


def _abort_limit(config: Queue, metric: str) -> float:
    """The value of this metric alone past which a statement is aborted."""
    return min(
        (
            rule.predicate[0].value
            for rule in config.rules
            if rule.action == "abort"
            and not rule.observe
            and [(each.metric_name, each.operator) for each in rule.predicate] == [(metric, ">")]
        ),
        default=_NONE,
    )
