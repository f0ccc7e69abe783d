"""Reads a queue's monitoring rules."""

import re
from typing import Final

from pgwlm.policy import values
from pgwlm.policy.errors import quoted
from pgwlm.policy.model import METRICS, Predicate, Rule
from pgwlm.policy.table import Keys, Table, raw
from pgwlm.policy.values import Reader

RULE_KEYS: Final[Keys] = {
    "rule_name": values.label(256),
    "predicate": raw,
    "action": values.choice("action", "log", "change_query_priority", "hop", "abort", "refuse"),
    "value": values.priority,
    "hop_to": values.text,
    "include_maintenance": values.boolean,
    "observe": values.boolean,
    "window": values.at_least(values.seconds, "1s"),
    "message": values.label(1000),
    "notify": values.boolean,
}
PREDICATE_KEYS: Final[Keys] = {
    "metric_name": values.choice("metric", *METRICS),
    "operator": values.choice("operator", ">", "<", "="),
    "value": raw,
}

# Keys that mean something under one action only.
_ACTION_OF_KEY: Final = {
    "value": "change_query_priority",
    "hop_to": "hop",
    "include_maintenance": "abort",
}

# A value past Redshift's range usually means milliseconds for seconds, or bytes for megabytes.
_REDSHIFT_MAXIMUM: Final = {
    "query_cpu_time": 999_999,
    "query_execution_time": 86_399,
    "query_queue_time": 86_399,
    "segment_execution_time": 86_388,
    "query_cpu_usage_percent": 6_399,
    "query_blocks_read": 1_048_575,
    "query_temp_blocks_to_disk": 319_815_679,
    "cpu_skew": 99,
    "io_skew": 99,
}
_READER_OF_UNIT: Final[dict[str, Reader[float]]] = {
    "s": values.seconds,
    "MB": values.megabytes,
    "%": values.percent,
    "priority": values.any_priority,
    "": values.number,
}
_LONGEST_WINDOW: Final = 366 * 86400
_COMPARISON: Final = re.compile(r"([^<>=!]+)([<>=!]+)(.+)", re.DOTALL)
_AND: Final = re.compile(r"\sand\s", re.IGNORECASE)


def metric_unit(metric: str) -> str:
    """The unit of a predicate's value: "s", "MB", "%", "priority", or "" for a plain number."""
    if metric.endswith("_time"):
        return "s"
    if metric.endswith("_mb") or "_blocks_" in metric:
        return "MB"
    return {"query_cpu_usage_percent": "%", "query_priority": "priority"}.get(metric, "")


def read_rule(table: Table) -> Rule:
    table.allow_only(RULE_KEYS)
    table.require("rule_name", "action")
    given = table.read(RULE_KEYS)
    if given["action"] != "refuse":
        table.require("predicate")
    for key, action in _ACTION_OF_KEY.items():
        if given["action"] != action and given.pop(key, None):
            table.warn(f"{key} has no effect unless the action is {action}")
    if given["action"] == "change_query_priority" and "value" not in given:
        raise table.error('change_query_priority needs the new priority; add value = "low" or so')
    if given["action"] in ("log", "change_query_priority") and given.pop("message", None):
        table.warn("message has no effect unless the action is refuse, abort or hop")
    given["predicate"] = _read_predicates(table) if "predicate" in given else ()
    rule = Rule(**given)
    _check_metrics(rule, table)
    return rule


def _check_metrics(rule: Rule, table: Table) -> None:
    metrics = [predicate.metric_name for predicate in rule.predicate]
    budgets = [name for name in metrics if METRICS[name] == "budget"]
    if budgets and not rule.window:
        raise table.error(f'{budgets[0]} is a total over some time; add window = "1h" or so')
    if rule.window and not budgets:
        totals = ", ".join(name for name, source in METRICS.items() if source == "budget")
        raise table.error(f"window is only for {totals}; use one of those, or remove it")
    if rule.window > _LONGEST_WINDOW:
        raise table.error('window: expected at most "366d"; a bare number is in seconds')
    for name in metrics if rule.action == "refuse" else ():
        if METRICS[name] not in ("plan", "budget"):
            raise table.error(
                f"refuse can't use {name}, which is not known before a statement starts; "
                "use abort, or an estimate such as query_cost"
            )


def _read_predicates(rule: Table) -> tuple[Predicate, ...]:
    written: list[object] = []
    for item in values.items(rule.content["predicate"]):
        written += _AND.split(item) if isinstance(item, str) else [item]
    if not written:
        raise rule.error('predicate is empty; add one such as "query_execution_time > 60s"')
    return tuple(
        _read_predicate(rule.child(_spelled_out(item, rule), f"predicate {position}"))
        for position, item in enumerate(written, 1)
    )


def _spelled_out(predicate: object, rule: Table) -> object:
    if not isinstance(predicate, str):
        return predicate
    comparison = _COMPARISON.fullmatch(predicate)
    if comparison is None:
        raise rule.error(
            'predicate: expected a comparison such as "query_execution_time > 60s", '
            f"not {quoted(predicate)}"
        )
    return dict(zip(PREDICATE_KEYS, map(str.strip, comparison.groups()), strict=True))


def _read_predicate(table: Table) -> Predicate:
    table.allow_only(PREDICATE_KEYS)
    table.require(*PREDICATE_KEYS)
    given = table.read(PREDICATE_KEYS)
    metric = given["metric_name"]
    unit = metric_unit(metric)
    predicate = Predicate(**given | table.read({"value": _READER_OF_UNIT[unit]}))
    maximum = _REDSHIFT_MAXIMUM.get(metric)
    if maximum is not None and predicate.value > maximum:
        table.warn(
            f"{predicate.value:,.0f}{unit} is beyond Redshift's range for {metric} "
            f"(up to {maximum:,}{unit}); it is used as written, so check its unit"
        )
    return predicate
