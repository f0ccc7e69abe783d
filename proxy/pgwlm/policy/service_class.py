"""Compiles Ocient's service class settings into ordinary rules, priorities and settings."""

import math
from typing import Any, Final

from pgwlm.policy import values
from pgwlm.policy.model import HIGHEST_SETTABLE_PRIORITY, PRIORITIES, Predicate, Rule
from pgwlm.policy.table import Keys, Table, raw

# Each limit becomes an abort rule of its own name on this metric.
LIMIT_METRICS: Final = {
    "max_elapsed_time": "query_execution_time",
    "max_rows_returned": "return_row_count",
    "max_columns_in_result_set": "return_column_count",
    "max_temp_disk_usage": "query_temp_blocks_to_disk",
}
LOW_LATENCY: Final = {"jit": "off", "max_parallel_workers_per_gather": "0"}
_NO_COUNTERPART: Final = (
    "half_parallelism",
    "load_balance_shuffle",
    "minimize_query_debug_records",
)

_seconds_or_off: Final = values.or_unlimited(values.seconds, 0.0)
_LIMITS: Final[Keys] = {
    "max_elapsed_time": lambda value: _seconds_or_off(value) or math.inf,
    "max_rows_returned": values.or_unlimited(values.whole(0, 10**15), math.inf),
    "max_columns_in_result_set": values.or_unlimited(values.whole(1), math.inf),
}
_PRIORITY: Final[Keys] = {
    "priority": values.priority,
    "scheduling_priority": values.priority,
    "min_priority": values.priority_bound,
    "max_priority": values.or_unlimited(values.priority, HIGHEST_SETTABLE_PRIORITY),
    "priority_adjustment_factor": values.number,
    "priority_adjustment_time": _seconds_or_off,
}
_CACHE: Final[Keys] = {
    "cache_max_time": _seconds_or_off,
    "cache_max_bytes": values.or_unlimited(values.size, 0),
    "max_elapsed_time_for_caching": _seconds_or_off,
}
_SWITCHES: Final[Keys] = dict.fromkeys(_NO_COUNTERPART, values.boolean)

SERVICE_CLASS_KEYS: Final[Keys] = {
    **_LIMITS,
    "max_temp_disk_usage": raw,
    **_PRIORITY,
    **_CACHE,
    **_SWITCHES,
    "low_latency": raw,
}


def limit_rules(queue: Table, temp_disk: int | None) -> list[Rule]:
    limits = queue.read({**_LIMITS, "max_temp_disk_usage": lambda v: _spill_limit(v, temp_disk)})
    return [
        Rule(name, (Predicate(LIMIT_METRICS[name], ">", float(limit)),), "abort")
        for name, limit in limits.items()
        if limit != math.inf
    ]


def _spill_limit(value: object, temp_disk: int | None) -> float:
    """In megabytes. A bare number is Ocient's percentage, whose default of 100 limits nothing."""
    if values.split_unit(value)[1] not in ("", "%"):
        return values.megabytes(value)
    share = values.or_unlimited(values.percent, math.inf)(value)
    if share in (0, math.inf):
        return share
    if share > 100:
        raise ValueError('a bare number is a percentage, up to 100; write a size as "500MB"')
    if temp_disk is not None:
        return temp_disk * share / 100 / values.MB
    if share == 100:
        return math.inf
    raise ValueError(
        'a percentage needs a total; set temp_disk = "100GB" at the top of the file, '
        'or give a size such as "10GB"'
    )


def priority_fields(queue: Table) -> dict[str, Any]:
    queue.refuse_both("priority", "scheduling_priority")
    given = queue.read(_PRIORITY)
    asked = given.pop("scheduling_priority", given.get("priority"))
    floor, ceiling = given.get("min_priority", 0.0), given.get("max_priority", math.inf)
    if floor > ceiling:
        raise queue.error("min_priority is above max_priority; swap or change them")
    given["priority"] = min(max(asked or PRIORITIES["normal"], floor), ceiling)
    if asked not in (None, given["priority"]):
        queue.warn(
            f"its priority is outside min_priority and max_priority; {given['priority']:g} is used"
        )
    if bool(given.get("priority_adjustment_factor")) != bool(given.get("priority_adjustment_time")):
        queue.warn(
            "priority_adjustment_factor and priority_adjustment_time have no effect without "
            "each other; set both"
        )
    return given


def cache_fields(queue: Table) -> dict[str, Any]:
    given = queue.read(_CACHE)
    given["cache_zeros"] = tuple(
        key for key in given if values.split_unit(queue.content[key])[0] == 0
    )
    if given.get("cache_max_bytes") == 0 and given.pop("cache_max_time", 0):
        queue.warn("cache_max_time has no effect, since cache_max_bytes turns the cache off")
    if not given.get("cache_max_time"):
        for key in ("cache_max_bytes", "max_elapsed_time_for_caching"):
            if given.pop(key, 0):
                queue.warn(f"{key} has no effect while the cache is off; set cache_max_time")
    return given


def implied_settings(queue: Table) -> dict[str, str]:
    """As a map, `low_latency` has the switches that it stands for, and the first decides."""
    idle = queue.read(_SWITCHES)
    if isinstance(queue.content.get("low_latency"), dict):
        parts = queue.child(queue.content["low_latency"], "low_latency")
        parts.allow_only(_SWITCHES)
        switches = parts.read(_SWITCHES)
        is_on = switches.pop("half_parallelism", False)
        idle |= {key: True for key, value in switches.items() if value}
    else:
        is_on = queue.read({"low_latency": values.boolean}).get("low_latency")
    for key in idle:
        queue.warn(f"{key} has no effect on PostgreSQL; tune the queue's settings instead")
    return dict(LOW_LATENCY) if is_on else {}
