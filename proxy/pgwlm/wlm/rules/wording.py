"""Why a rule held, in words for someone who has never seen the policy."""

from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.policy.model import Predicate, Rule
from pgwlm.policy.rules import metric_unit
from pgwlm.wlm.journal import RuleEvent

_RAN: Final = "The query ran for {}"
_SENTENCES: Final = {
    "query_execution_time": _RAN,
    "segment_execution_time": _RAN,
    "query_queue_time": "The query waited in its queue for {}",
    "return_row_count": "The query's result reached {} rows",
    "return_mb": "The query's result reached {}",
    "return_column_count": "The query's result has {} columns",
    "query_priority": "The query's priority is {}",
    "query_blocked_time": "The query waited for locks for {}",
    "blocking_count": "The number of statements waiting for its locks is {}",
    "parallel_workers": "The query's number of parallel workers is {}",
    "idle_in_transaction_time": "The connection sat idle in a transaction for {}",
    "query_cpu_time": "The query used {} of CPU time",
    "query_cpu_usage_percent": "The query was using {} of one core",
    "cpu_skew": "The query's busiest process used {} times the average CPU time",
    "io_skew": "The query's busiest process read {} times the average",
    "query_blocks_read": "The query read {}",
    "query_temp_blocks_to_disk": "The query wrote {} of temporary files",
    "query_memory_mb": "The query used {} of memory",
    "user_execution_time": "Your statements in this queue have run for {}",
    "user_cpu_time": "Your statements in this queue have used an estimated {} of CPU time",
    "user_query_count": "This would make {} statements of yours in this queue",
}
_ESTIMATES: Final = {
    "query_blocks_read": "read {}",
    "scan_row_count": "scan {} rows",
    "join_row_count": "produce {} rows in a join",
    "nested_loop_join_row_count": "compare {} pairs of rows",
    "spectrum_scan_row_count": "scan {} rows of foreign tables",
    "spectrum_scan_size_mb": "read {} from foreign tables",
    "query_cost": "cost {} in the planner's units",
}
_LIMITS: Final = {">": "The limit is {}.", "<": "The rule is for less than {}.", "=": ""}
_LARGE: Final = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))


def explanation(rule: Rule, event: RuleEvent, guessed: frozenset[str]) -> str:
    """`guessed` are the sampled metrics that this server gives only roughly."""
    if not rule.predicate:
        return "This queue takes no statements."
    sentences = [_sentence(each, rule, event, guessed) for each in rule.predicate]
    return f"{' '.join(sentences)} ({event.measurements()})"


def _sentence(predicate: Predicate, rule: Rule, event: RuleEvent, guessed: frozenset[str]) -> str:
    name, measured = predicate.metric_name, event.query.run.measured
    value = _amount(event.values[name], name)
    if name in _ESTIMATES and not (measured and name in measured):
        what = "The planner estimates that the query will " + _ESTIMATES[name].format(value)
    else:
        what = _SENTENCES[name].format(f"an estimated {value}" if name in guessed else value)
    if name.startswith("user_"):
        what += f" in the last {_amount(rule.window, 'window_time')}"
    return f"{what}. {_LIMITS[predicate.operator].format(_amount(predicate.value, name))}".strip()


def _amount(value: float, metric: str) -> str:
    unit = metric_unit(metric)
    if unit == "s":
        return duration(value).replace(".0 ", " ").removesuffix(" 0 s").removesuffix(" 0 min")
    if unit == "MB":
        return f"{_digits(value / 1024)} GB" if value >= 1024 else f"{_digits(value)} MB"
    for size, word in _LARGE:
        if value >= size:
            return f"{_digits(value / size)} {word}"
    return _digits(value) + ("%" if unit == "%" else "")


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
