"""Lays the service classes that were made in SQL over a file's policy.

Schema wlm has each under its name in lower case, with its settings as they were typed. So they are
read anew, by the readers of a file's queues, whenever they or the file change.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

from pgwlm.policy.errors import ConfigError, quoted
from pgwlm.policy.model import Policy, Selector
from pgwlm.policy.queues import with_queue
from pgwlm.policy.service_class import SERVICE_CLASS_KEYS
from pgwlm.policy.table import Table

CLASS: Final = "class"  # the value has its name, its settings, and when it was created
GROUP: Final = "group"  # of a role; the value names its class
CLASS_KEYS: Final = (
    "max_concurrent_queries",
    *(key for key in SERVICE_CLASS_KEYS if key != "priority"),
    "statement_text",
    "statement_text_matcher_type",
)

Stored = Mapping[str, Mapping[str, Any]]


def with_stored(
    policy: Policy, classes: Stored, groups: Stored
) -> tuple[Policy, dict[tuple[str, str], str]]:
    """And, by kind and target, why each that has been left out could not be used."""
    problems = {}
    for key in sorted(classes, key=lambda key: _rank(key, classes[key])):
        try:
            policy = with_class(policy, classes[key].get("name"), classes[key].get("settings"))
        except ConfigError as problem:
            problems[CLASS, key] = str(problem)
    queues = {queue.name.lower(): queue for queue in policy.queues}
    for group, value in sorted(groups.items()):
        key = str(value.get("class")).lower()
        if key in queues:
            selectors = (*queues[key].selectors, Selector(user_group=(group,)))
            queues[key] = replace(queues[key], selectors=selectors)
        else:
            problems[GROUP, group] = "the policy has no such class; SET another, or UNSET it"
    return replace(policy, queues=tuple(queues.values())), problems


def with_class(policy: Policy, name: object, settings: object) -> Policy:
    warnings: list[str] = []
    table = Table(settings, f"service class {quoted(name)}", warnings)
    table.allow_only(CLASS_KEYS)
    table.content["name"] = name
    policy = with_queue(policy, table)
    return replace(
        policy,
        stored_queues=(*policy.stored_queues, policy.queues[-1].name),
        warnings=tuple(dict.fromkeys([*policy.warnings, *warnings])),
    )


def _rank(key: str, value: Mapping[str, Any]) -> tuple[bool, str]:
    """Those that select by text come first, by name, and then the rest as they were created."""
    settings = value.get("settings")
    by_text = isinstance(settings, dict) and "statement_text" in settings
    return (False, key) if by_text else (True, f"{value.get('created')} {key}")
