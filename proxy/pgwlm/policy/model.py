"""The policy: queues, their selectors and their rules, under Redshift's key names.

Times are seconds and sizes are bytes here, whatever the file says. A rule's metrics keep
Redshift's units.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, Literal

# In rising order of severity. "timeout" is `max_execution_time`; no file can name it.
Action = Literal["log", "change_query_priority", "hop", "timeout", "abort", "refuse"]
Operator = Literal[">", "<", "="]
Source = Literal["relay", "activity", "process", "plan", "budget"]

METRICS: Final[Mapping[str, Source]] = {
    "query_execution_time": "relay",
    "segment_execution_time": "relay",
    "query_queue_time": "relay",
    "return_row_count": "relay",
    "return_mb": "relay",
    "return_column_count": "relay",
    "query_priority": "relay",
    "query_blocked_time": "activity",
    "blocking_count": "activity",
    "parallel_workers": "activity",
    "idle_in_transaction_time": "activity",
    "query_cpu_time": "process",
    "query_cpu_usage_percent": "process",
    "cpu_skew": "process",
    "io_skew": "process",
    "query_blocks_read": "process",
    "query_temp_blocks_to_disk": "process",
    "query_memory_mb": "process",
    "scan_row_count": "plan",
    "join_row_count": "plan",
    "nested_loop_join_row_count": "plan",
    "spectrum_scan_row_count": "plan",
    "spectrum_scan_size_mb": "plan",
    "query_cost": "plan",
    "user_execution_time": "budget",
    "user_cpu_time": "budget",
    "user_query_count": "budget",
}

# Redshift's names, as points on the scale of Ocient's `scheduling_priority`.
PRIORITIES: Final[Mapping[str, float]] = {
    "lowest": 0.25,
    "low": 0.5,
    "normal": 1.0,
    "high": 2.0,
    "highest": 4.0,
    "critical": 1024.0,
}
HIGHEST_SETTABLE_PRIORITY: Final = 1000.0  # in a file; "critical" stays above it


@dataclass(frozen=True, slots=True)
class Predicate:
    metric_name: str
    operator: Operator
    value: float


@dataclass(frozen=True, slots=True)
class Rule:
    rule_name: str
    predicate: tuple[Predicate, ...]
    action: Action
    value: float | None = None  # the new priority, for change_query_priority
    hop_to: str | None = None
    include_maintenance: bool = False  # abort COPY FROM, ALTER, ANALYZE and VACUUM too
    observe: bool = False
    window: float = 0.0  # over which its user_* metrics are added up
    message: str = ""  # for the client, as the error's hint
    notify: bool | None = None  # the webhook; None: only if it ends the statement


@dataclass(frozen=True, slots=True)
class Selector:
    """Matches when every condition that is set holds; within a condition, any one name does."""

    user_group: tuple[str, ...] = ()
    user_role: tuple[str, ...] = ()
    query_group: tuple[str, ...] = ()
    database: tuple[str, ...] = ()
    application_name: tuple[str, ...] = ()
    statement_kind: tuple[str, ...] = ()
    fingerprint: tuple[str, ...] = ()  # in decimal, as JSON's numbers are too narrow
    statement_text: str | None = None  # a regular expression, searched for without regard to case
    tags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    wild_card: bool = False  # names may hold * and ?, and case is ignored


@dataclass(frozen=True, slots=True)
class Period:
    """A stretch of the week in which a queue has other settings."""

    days: tuple[int, ...]  # on which it begins; Monday is 0
    start: int  # minutes after midnight
    end: int  # on the next day, if it is not after `start`
    values: Mapping[str, float | None]  # by the names of Queue's fields


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    selectors: tuple[Selector, ...] = ()  # any one admits; none in the default queue
    restrict_to: tuple[str, ...] = ()  # roles (wildcards allowed) that may choose this queue
    auto: bool = False
    query_concurrency: int | None = 5  # None: no fixed limit (automatic, or Ocient's -1)
    user_concurrency: int | None = None
    max_connections: int | None = None
    max_waiting: int | None = None
    max_queue_time: float = 3600.0  # 0 for none
    max_execution_time: float = 0.0  # 0 for none
    memory_percent_to_use: float | None = None  # None only in an automatic queue
    settings: Mapping[str, str] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    priority: float = 1.0
    min_priority: float = 0.0
    max_priority: float | None = None  # None: clients can't go above `priority`
    priority_adjustment_factor: float = 0.0  # 0 for off
    priority_adjustment_time: float = 0.0
    concurrency_scaling: bool = False
    cache_max_time: float = 0.0  # 0 for off
    cache_max_bytes: int = 1 << 20
    max_elapsed_time_for_caching: float = 0.0
    cache_zeros: tuple[str, ...] = ()  # those of these three that were given as 0, and not as -1
    observe: bool = False
    fair_by: str = ""  # the comment tag that tells the users of one login apart
    short_query_queue: bool = True  # False keeps its reads out of the short lane
    schedule: tuple[Period, ...] = ()


@dataclass(frozen=True, slots=True)
class Basis:
    """What a file's queues were read with, so that another can be added in the same way."""

    temp_disk: int | None = None
    equal_shares: tuple[str, ...] = ()  # the queues that divide what memory is left


@dataclass(frozen=True, slots=True)
class Policy:
    queues: tuple[Queue, ...]
    default_queue: str
    short_query_queue: bool = False
    short_query_max_time: float = 0.0  # 0 for adaptive
    short_query_slots: int = 6
    max_concurrency_scaling_clusters: int = 1
    loosest_limits: bool = False  # a user whom several queues select gets their loosest limits
    superuser_queue_roles: tuple[str, ...] = ()  # may use that queue too; wildcards allowed
    warnings: tuple[str, ...] = ()
    stored_queues: tuple[str, ...] = ()  # those that CREATE SERVICE CLASS made
    basis: Basis = Basis()
