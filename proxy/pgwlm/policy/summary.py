"""The policy in words, as `pgwlm check` prints it."""

from collections.abc import Iterator
from dataclasses import fields

from pgwlm.policy.model import PRIORITIES, Policy, Predicate, Queue, Rule, Selector
from pgwlm.policy.rules import metric_unit
from pgwlm.policy.schedule import in_words
from pgwlm.policy.server_settings import temp_file_megabytes

_PRIORITY_NAMES = {level: name for name, level in PRIORITIES.items()}
_UNITS = {
    "max_queue_time": "s",
    "max_execution_time": "s",
    "cache_max_time": "s",
    "cache_max_bytes": "B",
    "max_elapsed_time_for_caching": "s",
    "priority_adjustment_time": "s",
    "memory_percent_to_use": "%",
    "priority": "priority",
    "min_priority": "priority",
    "max_priority": "priority",
}
_TEMP_FILE_NOTE = (
    "the server enforces temp_file_limit for superusers; for other roles, pgwlm aborts"
    " a statement once a sample shows that it has spilled more (this needs pg_monitor)"
)
_SHOWN_APART = ("name", "selectors", "rules", "auto", "query_concurrency", "settings", "schedule")
_NOT_SHOWN = (*_SHOWN_APART, "cache_zeros")


def summary(policy: Policy) -> Iterator[str]:
    for queue in policy.queues:
        is_default = queue.name == policy.default_queue
        yield f"{queue.name}: {capacity(queue)}"
        if queue.name in policy.stored_queues:
            yield "  from  CREATE SERVICE CLASS"
        for label, text in _details(queue, is_default):
            yield f"  {label:<6}{text}"
        yield ""
    yield f"Short query acceleration: {_short_lane(policy)}"
    if policy.superuser_queue_roles:
        yield f"The superuser queue is also open to: {', '.join(policy.superuser_queue_roles)}."
    if policy.loosest_limits:
        yield "A user whom several queues select gets the loosest of their limits."


def capacity(queue: Queue) -> str:
    if queue.query_concurrency is None:
        return "automatic" if queue.auto else "no limit on slots"
    return f"{queue.query_concurrency} slot{'' if queue.query_concurrency == 1 else 's'}"


def _details(queue: Queue, is_default: bool) -> Iterator[tuple[str, str]]:
    for index, selector in enumerate(queue.selectors):
        yield "or" if index else "for", _selector(selector)
    if is_default:
        yield "for", "everything that no other queue selects (the default queue)"
    for field in fields(queue):
        value = getattr(queue, field.name)
        if field.name not in _NOT_SHOWN and value != field.default:
            yield "with", f"{field.name} {_value(value, _UNITS.get(field.name, ''))}"
    for name, setting in queue.settings.items():
        yield "sets", f"{name} = {setting}"
    if temp_file_megabytes(queue.settings) is not None:
        yield "note", _TEMP_FILE_NOTE
    for period in queue.schedule:
        changed = [
            f"{key} {'unlimited' if value is None else _value(value, _UNITS.get(key, ''))}"
            for key, value in period.values.items()
        ]
        yield "at", f"{in_words(period)}: {', '.join(changed)}"
    for rule in queue.rules:
        yield "rule", _rule(rule)


def _selector(selector: Selector) -> str:
    conditions = [
        f"{field.name} {_value(wanted)}"
        for field in fields(selector)
        if isinstance(wanted := getattr(selector, field.name), tuple) and wanted
    ]
    conditions += [f"tag {tag} {_value(wanted)}" for tag, wanted in selector.tags.items()]
    if selector.statement_text:
        conditions.append(f"statement_text ~ {selector.statement_text}")
    return " and ".join(conditions) + (" (wildcards)" if selector.wild_card else "")


def _rule(rule: Rule) -> str:
    action: str = rule.action
    if rule.action == "hop":
        action += f" to {rule.hop_to or 'the next matching queue'}"
    if rule.value is not None:
        action += f" to {_value(rule.value, 'priority')}"
    condition = " and ".join(map(_predicate, rule.predicate))
    words = f"{rule.rule_name}: {action} {f'if {condition}' if condition else 'always'}"
    if rule.window:
        words += f" within {_value(rule.window, 's')}"
    if rule.message:
        words += f', saying "{rule.message}"'
    if rule.notify is not None:
        words += " (webhook)" if rule.notify else " (no webhook)"
    if rule.include_maintenance:
        words += " (maintenance too)"
    return words + (" (observed only)" if rule.observe else "")


def _predicate(predicate: Predicate) -> str:
    amount = _value(predicate.value, metric_unit(predicate.metric_name))
    return f"{predicate.metric_name} {predicate.operator} {amount}"


def _short_lane(policy: Policy) -> str:
    if not policy.short_query_queue:
        return "off"
    limit = policy.short_query_max_time
    return f"on, {'up to ' + _value(limit, 's') if limit else 'adaptive limit'}"


def _value(value: bool | float | str | tuple[str, ...], unit: str = "") -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, tuple):
        return ", ".join(f'"{name}"' for name in value)
    if isinstance(value, bool):
        return "on" if value else "off"
    digits = f"{value:,.3f}".rstrip("0").removesuffix(".")
    return _PRIORITY_NAMES.get(value, digits) if unit == "priority" else digits + unit
