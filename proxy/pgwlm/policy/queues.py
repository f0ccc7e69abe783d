"""Reads the queues, and settles what depends on all of them: names, modes, memory and hops."""

from collections import Counter
from dataclasses import replace
from typing import Any, Final

from pgwlm.policy import service_class, values
from pgwlm.policy.errors import quoted, unknown
from pgwlm.policy.model import Basis, Policy, Queue, Rule
from pgwlm.policy.rules import read_rule
from pgwlm.policy.schedule import check_memory, read_schedule
from pgwlm.policy.selectors import SELECTOR_KEYS, read_selectors
from pgwlm.policy.server_settings import read_server_settings
from pgwlm.policy.table import Keys, Table, raw

MAX_QUEUES: Final = 100
_DEFAULT_NAME: Final = "Default queue"
_RESERVED_NAMES: Final = ("superuser", "short query queue")
_DEFAULT_SLOTS: Final = 5
_LAST_RESORT_MEMORY_PERCENT: Final = 5.0

_read_scaling: Final = values.choice("value", "auto", "off")


def _scaling(value: object) -> bool:
    return value if isinstance(value, bool) else _read_scaling(value) == "auto"


def _slots(value: object) -> int | str | None:
    """Redshift's console shows "Auto" for the slots and memory of an automatic queue."""
    return "auto" if _says_auto(value) else _cap(value)


def _memory_percent(value: object) -> float | None:
    return None if _says_auto(value) else values.share(value)


def _says_auto(value: object) -> bool:
    return str(value).strip().lower() == "auto"


_cap: Final = values.or_unlimited(values.whole(1), None)
_SLOTS: Final[Keys] = {"query_concurrency": _slots, "max_concurrent_queries": _slots}
_MODE: Final[Keys] = {
    "auto_wlm": values.boolean,
    "queue_type": values.choice("queue type", "auto", "manual"),
}
_FIELDS: Final[Keys] = {
    "name": values.label(64),
    "restrict_to": values.names,
    "user_concurrency": _cap,
    "max_connections": _cap,
    "max_waiting": values.or_unlimited(values.whole(0), None),
    "max_queue_time": values.or_unlimited(values.seconds, 0.0),
    "max_execution_time": values.or_unlimited(values.milliseconds, 0.0),
    "memory_percent_to_use": _memory_percent,
    "settings": read_server_settings,
    "concurrency_scaling": _scaling,
    "observe": values.boolean,
    "fair_by": lambda tag: values.label(64)(tag).lower(),
    "short_query_queue": values.boolean,
}
QUEUE_KEYS: Final[Keys] = {
    **_FIELDS,
    **_SLOTS,
    **_MODE,
    **SELECTOR_KEYS,
    **service_class.SERVICE_CLASS_KEYS,
    "rules": raw,
    "schedule": raw,
}


def read_queues(
    top: Table, tables: list[Table], auto_wlm: bool | None, temp_disk: int | None
) -> tuple[list[Queue], str, Basis]:
    """The queues, with a default one added if need be, and the default one's name."""
    if len(tables) > MAX_QUEUES:
        raise top.error(f"{len(tables)} queues are more than the limit of {MAX_QUEUES}")
    for table in tables:
        table.allow_only(QUEUE_KEYS)
    modes = [_stated_mode(table) for table in tables]
    # Exempting some statements says nothing of how the others are to be managed.
    votes = [mode for table, mode in zip(tables, modes, strict=True) if not _is_exempt(table)]
    if auto_wlm is None:
        auto_wlm = True in votes or False not in votes
    elif (not auto_wlm) in votes:
        top.warn(f"auto_wlm is {quoted(auto_wlm)}, but a queue's own keys say otherwise, and win")
    queues = [
        _read_queue(table, auto_wlm if mode is None else mode, temp_disk)
        for table, mode in zip(tables, modes, strict=True)
    ]

    if all(queue.selectors for queue in queues):
        if queues:
            top.warn("every queue has a selector, so a default queue is added for other statements")
        tables = [*tables, top.child({}, "the added default queue")]
        queues.append(_read_queue(tables[-1], auto_wlm, temp_disk))
    default = max(index for index, queue in enumerate(queues) if not queue.selectors)

    queues = _named(queues, tables, default)
    queues = _with_hop_targets(queues, tables)
    sharing = tuple(queue.name for queue in queues if queue.memory_percent_to_use is None)
    queues = _with_memory_shares(queues, top)
    check_memory(queues, top)
    return queues, queues[default].name, Basis(temp_disk, sharing)


def with_queue(policy: Policy, table: Table) -> Policy:
    """One more, at the end. Without slots it is automatic if the default queue is, or unlimited."""
    table.require("name")
    auto = _stated_mode(table)
    if auto is None:
        auto = any(queue.auto for queue in policy.queues if queue.name == policy.default_queue)
        table.content["max_concurrent_queries"] = "auto" if auto else -1
    [added] = _named([_read_queue(table, auto, policy.basis.temp_disk)], [table], -1)
    if any(queue.name.lower() == added.name.lower() for queue in policy.queues):
        raise table.error("the file has a queue of this name; rename or drop one of them")
    if len(policy.queues) >= MAX_QUEUES:
        raise table.error(f"there are {MAX_QUEUES} queues already; remove one")
    basis = replace(policy.basis, equal_shares=(*policy.basis.equal_shares, added.name))
    queues = [
        replace(queue, memory_percent_to_use=None) if queue.name in basis.equal_shares else queue
        for queue in (*policy.queues, added)
    ]
    queues = _with_memory_shares(queues, table)
    check_memory(queues, table)
    return replace(policy, queues=tuple(queues), basis=basis)


def _is_exempt(table: Table) -> bool:
    return any(values.says_unlimited(table.content.get(key)) for key in _SLOTS)


def _stated_mode(table: Table) -> bool | None:
    """Whether the queue's own keys make it automatic; None if they don't say."""
    table.refuse_both(*_SLOTS)
    given = table.read(_MODE)
    if "queue_type" in given:
        auto: bool = given["queue_type"] == "auto"
        if given.get("auto_wlm", auto) != auto:
            table.warn("auto_wlm and queue_type disagree; queue_type is used")
        return auto
    if "auto_wlm" in given:
        return bool(given["auto_wlm"])
    for slots in table.read(_SLOTS).values():
        return bool(slots == "auto")
    if table.read(_FIELDS).get("memory_percent_to_use") is not None:
        return False
    return None


def _read_queue(table: Table, auto: bool, temp_disk: int | None) -> Queue:
    fields: dict[str, Any] = {"name": ""} | table.read(_FIELDS)
    slots = None if auto else _DEFAULT_SLOTS
    for key, stated in table.read(_SLOTS).items():
        if stated == "auto" and not auto:
            raise table.error(f'{key}: a manual queue needs a number, not "auto"')
        if auto and _is_exempt(table):
            raise table.error(f'{key}: an automatic queue is never "unlimited"; make it manual')
        if not auto:
            slots = stated
        elif stated not in ("auto", None):
            table.warn(f'{key} has no effect in an automatic queue; set queue_type = "manual"')
    if auto and fields.pop("memory_percent_to_use", None):
        table.warn("memory_percent_to_use has no effect in an automatic queue")
    _warn_of_bare_timeout(table)

    fields["settings"] = service_class.implied_settings(table) | fields.get("settings", {})
    return Queue(
        auto=auto,
        query_concurrency=slots,
        selectors=read_selectors(table),
        rules=_read_rules(table, temp_disk),
        schedule=read_schedule(table, auto),
        **fields,
        **service_class.priority_fields(table),
        **service_class.cache_fields(table),
    )


def _warn_of_bare_timeout(table: Table) -> None:
    amount, unit = values.split_unit(table.content.get("max_execution_time"))
    if not unit and 0 < amount < 1000:
        table.warn(
            f'max_execution_time is {amount:g} milliseconds; write "{amount:g}s" for seconds, '
            f'or "{amount:g}ms" to confirm'
        )


def _read_rules(table: Table, temp_disk: int | None) -> tuple[Rule, ...]:
    rules = [read_rule(rule) for rule in table.children("rules", "rule", "rule_name")]
    rules += service_class.limit_rules(table, temp_disk)
    uses = Counter(rule.rule_name for rule in rules)
    # The timeout fires under this name.
    uses.update(table.content.keys() & {"max_execution_time"})
    for name, count in uses.items():
        if count > 1:
            raise table.error(f"rule_name: {quoted(name)} is already in use here; rename the rule")
    return tuple(rules)


def _named(queues: list[Queue], tables: list[Table], default: int) -> list[Queue]:
    """Gives Redshift's names to queues that have none."""
    taken: set[str] = set()
    for queue, table in zip(queues, tables, strict=True):
        name = queue.name.lower()
        if name in _RESERVED_NAMES:
            raise table.error(f"name: {queue.name!r} is a built-in queue; choose another name")
        if name and name in taken:
            raise table.error(f"name: an earlier queue is also called {queue.name!r}; rename one")
        taken.add(name)

    named = []
    for index, queue in enumerate(queues):
        number = index + 1
        name = queue.name or (_DEFAULT_NAME if index == default else f"Queue {number}")
        while not queue.name and name.lower() in taken:
            name = f"Queue {number}"
            number += 1
        taken.add(name.lower())
        named.append(replace(queue, name=name))
    return named


def _with_hop_targets(queues: list[Queue], tables: list[Table]) -> list[Queue]:
    """Spells each `hop_to` as its queue does."""
    names = {queue.name.lower(): queue.name for queue in queues}

    def resolved(rule: Rule, queue: Queue, table: Table) -> Rule:
        if rule.hop_to is None:
            return rule
        place = f"rule {rule.rule_name!r}: hop_to"
        target = names.get(rule.hop_to.lower())
        if target is None:
            raise table.error(f"{place}: {unknown('queue', rule.hop_to, names.values())}")
        if target == queue.name:
            raise table.error(f"{place}: a statement can't hop to its own queue; name another")
        return replace(rule, hop_to=target)

    return [
        replace(queue, rules=tuple(resolved(rule, queue, table) for rule in queue.rules))
        for queue, table in zip(queues, tables, strict=True)
    ]


def _with_memory_shares(queues: list[Queue], top: Table) -> list[Queue]:
    """Divides what is left equally. Automatic queues count, so that some stays free for them."""
    assigned = round(sum(queue.memory_percent_to_use or 0 for queue in queues), 6)
    if assigned > 100:
        raise top.error(f"memory_percent_to_use adds up to {assigned:g}; lower it to 100 or less")
    unstated = sum(queue.memory_percent_to_use is None for queue in queues)

    def filled(queue: Queue) -> Queue:
        if queue.auto or queue.memory_percent_to_use is not None:
            return queue
        share = (100 - assigned) / unstated
        if not share:
            share = _LAST_RESORT_MEMORY_PERCENT
            top.warn(
                f"queue {queue.name!r}: memory_percent_to_use leaves nothing for it, so it gets "
                f"{share:g}% on top of the 100%; give it a share"
            )
        return replace(queue, memory_percent_to_use=share)

    return [filled(queue) for queue in queues]
