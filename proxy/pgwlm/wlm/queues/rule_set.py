"""A queue's monitoring rules, with what can be worked out about them ahead of any query."""

from dataclasses import replace
from typing import Final

from pgwlm.policy.model import METRICS, Predicate, Queue, Rule
from pgwlm.policy.server_settings import TEMP_FILE_LIMIT, temp_file_megabytes

TIMEOUT_RULE: Final = "max_execution_time"
MEGABYTE: Final = 1 << 20
ESTIMATES_COUNT_AFTER: Final = 1.0  # so that a wrong estimate never kills a quick query
NEVER: Final = 1e18
NO_MARK: Final = 1 << 60
JUST_PAST: Final = 1e-6

_SEVERITY: Final = ("log", "change_query_priority", "hop", "timeout", "abort", "refuse")
_RUN_CLOCKS: Final = ("query_execution_time", "segment_execution_time")
_RESULT_SIZES: Final = ("return_row_count", "return_mb", "return_column_count")
_ANY_CPU: Final = Predicate("query_cpu_time", ">", 0.0)
_ANY_TIME: Final = Predicate("query_execution_time", ">", 0.0)


class Watch:
    """A rule, with the least that the relay's own metrics must reach before it can hold."""

    def __init__(self, rule: Rule, spares_superusers: bool = False) -> None:
        if rule.action in ("abort", "hop") and _ANY_CPU in rule.predicate:
            # Whatever runs uses some CPU, and no sample is needed to know it.
            same = [_ANY_TIME if each == _ANY_CPU else each for each in rule.predicate]
            rule = replace(rule, predicate=tuple(same))
        self.rule = rule
        self.spares_superusers = spares_superusers
        self.name = rule.rule_name
        self.metrics = [predicate.metric_name for predicate in rule.predicate]
        self.run_time = _least(rule, _RUN_CLOCKS)
        if any(METRICS[name] == "plan" or name == "query_blocks_read" for name in self.metrics):
            self.estimates_at = max(self.run_time, ESTIMATES_COUNT_AFTER)
        else:
            self.estimates_at = -1.0
        self.queue_time = _least(rule, ("query_queue_time",))
        self.rows = _least(rule, ("return_row_count",))
        self.bytes = _least(rule, ("return_mb",)) * MEGABYTE
        self.columns = _least(rule, ("return_column_count",))
        self.by_columns = "return_column_count" in self.metrics
        self.by_budget = rule.window > 0
        self.may_stop_at_start = (
            (rule.action in ("abort", "hop") or self.by_budget)
            and all(METRICS[name] in ("relay", "budget") for name in self.metrics)
            and self.run_time <= 0
            and max(self.rows, self.bytes) < 0
            and not self.by_columns
        )


def _least(rule: Rule, metrics: tuple[str, ...]) -> float:
    """The value that must be passed, or -1."""
    bounds = [
        predicate.value - (JUST_PAST if predicate.operator == "=" else 0.0)
        for predicate in rule.predicate
        if predicate.metric_name in metrics and predicate.operator != "<"
    ]
    return max(bounds) if bounds else -1.0


class RuleSet:
    """A queue's rules, most severe first and then by name."""

    def __init__(self, queue: Queue) -> None:
        watches = [Watch(rule) for rule in queue.rules]
        if queue.max_execution_time > 0:
            limit = Predicate("query_execution_time", ">", queue.max_execution_time)
            watches.append(Watch(Rule(TIMEOUT_RULE, (limit,), "timeout")))
        megabytes = temp_file_megabytes(queue.settings)
        if megabytes is not None:  # the server takes this setting only from superusers
            limit = Predicate("query_temp_blocks_to_disk", ">", megabytes)
            rule = Rule(TEMP_FILE_LIMIT, (limit,), "abort", include_maintenance=True)
            watches.append(Watch(rule, spares_superusers=True))
        watches.sort(key=lambda watch: (-_SEVERITY.index(watch.rule.action), watch.name))
        # As in Redshift: a query that hopped for waiting would only wait again.
        self.watches = [
            watch
            for watch in watches
            if watch.rule.action != "refuse"
            and (watch.rule.action != "hop" or "query_queue_time" not in watch.metrics)
        ]
        self.refusals = [watch for watch in watches if watch.rule.action == "refuse"]
        self.refuses_by_plan = any(
            METRICS[name] == "plan" for watch in self.refusals for name in watch.metrics
        )
        self.metrics = {name for watch in self.watches + self.refusals for name in watch.metrics}
        self.watches_budgets = any(watch.by_budget for watch in self.watches)
        self.counts_queries = "user_query_count" in self.metrics
        self.needs_plan = any(METRICS[name] == "plan" for name in self.metrics)
        self.hops = any(watch.rule.action in ("hop", "timeout") for watch in self.watches)
        self.may_stop_at_start = any(watch.may_stop_at_start for watch in self.watches)
        self.needs_purity = any(_needs_purity(watch) for watch in self.watches)

        # For a query that starts afresh, so that starting one costs no search.
        self.first_check = NEVER
        self.first_row_mark = NO_MARK
        self.first_byte_mark = NO_MARK
        for watch in self.watches:
            self.first_check = min(self.first_check, max(watch.run_time, 0.0))
            if watch.by_columns:
                self.first_row_mark = 0
            if watch.rows >= 0:
                self.first_row_mark = min(self.first_row_mark, int(watch.rows))
            if watch.bytes >= 0:
                self.first_byte_mark = min(self.first_byte_mark, int(watch.bytes))

    def is_bound_to_stop(self, priority: float) -> bool:
        """Whether a waiter would be aborted or hopped as soon as it started."""
        start = dict.fromkeys([*_RUN_CLOCKS, "query_queue_time"], JUST_PAST)
        start["query_priority"] = priority
        return any(
            watch.may_stop_at_start
            and not watch.rule.observe
            and all(holds(each, start.get(each.metric_name, 0.0)) for each in watch.rule.predicate)
            for watch in self.watches
        )

    def may_abort_result(self, rows: int, size: int, columns: int) -> bool:
        return any(
            watch.rule.action == "abort"
            and (0 <= watch.rows < rows or 0 <= watch.bytes < size or 0 <= watch.columns < columns)
            for watch in self.watches
        )


def _needs_purity(watch: Watch) -> bool:
    if watch.rule.observe:
        return False
    if watch.rule.action == "abort":
        return any(name in _RESULT_SIZES for name in watch.metrics)
    return watch.rule.action in ("hop", "timeout")


def holds(predicate: Predicate, value: float) -> bool:
    if predicate.operator == ">":
        return value > predicate.value
    if predicate.operator == "<":
        return value < predicate.value
    if predicate.metric_name == "query_priority" or predicate.value % 1:
        return value == predicate.value
    return predicate.value <= value < predicate.value + 1  # Redshift counts in whole units
