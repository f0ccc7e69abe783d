"""Redshift's `wlm_json_configuration`, in the wrappers that AWS's tools put around it."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Final

from pgwlm.policy import values
from pgwlm.policy.errors import ConfigError, quoted
from pgwlm.policy.model import METRICS, Policy
from pgwlm.policy.queues import QUEUE_KEYS
from pgwlm.policy.selectors import read_selectors
from pgwlm.policy.service_class import LIMIT_METRICS
from pgwlm.policy.table import Table

_CONFIGURATION: Final = "wlm_json_configuration"
_SCALING_LIMIT: Final = "max_concurrency_scaling_clusters"
# Serverless has these in place of queues and rules. Each aborts any statement that passes it.
_LIMITS: Final = {f"max_{metric}": metric for metric in METRICS}
_PARAMETER_LISTS: Final = ("parameters", "configparameters")
_PARAMETER_NAMES: Final = ("parametername", "parameterkey")
_PARAMETER_KEYS: Final = (*_PARAMETER_NAMES, "parametervalue")
_SHORT_LANE_KEYS: Final = {
    "short_query_queue": values.boolean,
    "max_execution_time": values.milliseconds,
    "auto_wlm": values.boolean,
    "concurrency_scaling": QUEUE_KEYS["concurrency_scaling"],
}


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ConfigError(f"{quoted(key)} is given twice in one object; remove one")
    return dict(pairs)


def parse_json(text: str | bytes) -> object:
    return json.loads(text, object_pairs_hook=_unique_keys)


def translate(document: object, warnings: list[str]) -> Table:
    """The same policy as the top level of a TOML file would hold it."""
    top = Table({}, "", warnings)
    elements, limits = _unwrap(document, top)
    queues = []
    for element in elements:
        if "short_query_queue" in element.content:
            if element.content.keys() <= _SHORT_LANE_KEYS.keys():
                _read_short_lane(element, top)
                continue
            element.allow_only({*QUEUE_KEYS, "short_query_queue"})
            element.warn("short_query_queue belongs in an element of its own; read as if it were")
            top.content["short_query_queue"] = element.content.pop("short_query_queue")
        if element.content.keys() == {"auto_wlm"}:
            top.content |= element.read({"auto_wlm": values.boolean})
        else:
            queues.append(element.content)
    top.content["queue"] = _with_limits(queues, limits) if limits else queues
    return top


def _with_limits(queues: list[dict[str, object]], limits: list[object]) -> list[dict[str, object]]:
    # The default queue that would be added later needs them too.
    tables = [Table(queue, f"queue {position}", []) for position, queue in enumerate(queues, 1)]
    default: list[dict[str, object]] = [{}] if all(map(read_selectors, tables)) else []
    return [
        queue | {"rules": [*values.items(queue.get("rules", [])), *limits]}
        for queue in queues + default
    ]


def _elements(document: object, top: Table) -> list[Table]:
    if isinstance(document, str):
        try:
            document = parse_json(document)
        except json.JSONDecodeError as problem:
            raise ConfigError(
                f"the {_CONFIGURATION} string is not valid JSON: {problem.msg} "
                f"(at character {problem.pos + 1} of the string)"
            ) from None
    return [
        top.child(content, f"element {position}")
        for position, content in enumerate(values.items(document), 1)
    ]


def _unwrap(document: object, top: Table) -> tuple[list[Table], list[object]]:
    """The configuration's elements, and the rules that every queue gets."""
    elements = _elements(document, top)
    for key in _PARAMETER_LISTS:
        if len(elements) == 1 and key in elements[0].content:
            return _from_parameters(list(elements[0].children(key, "parameter")), top)
    if any(key in element.content for element in elements for key in _PARAMETER_KEYS):
        return _from_parameters(elements, top)
    return elements, []


def _from_parameters(parameters: list[Table], top: Table) -> tuple[list[Table], list[object]]:
    by_name = {
        str(parameter.content[key]).strip().lower(): parameter.content.get("parametervalue")
        for parameter in parameters
        for key in _PARAMETER_NAMES
        if key in parameter.content
    }
    given = top.child(by_name, "parameter").read(dict.fromkeys(_LIMITS, values.number))
    if by_name.get(_CONFIGURATION) is None and not given:
        raise ConfigError(f"no parameter here is named {_CONFIGURATION} and has a value; add it")
    if by_name.get(_SCALING_LIMIT) is not None:
        top.content[_SCALING_LIMIT] = by_name[_SCALING_LIMIT]
    limits: list[object] = [
        {"rule_name": name, "predicate": f"{_LIMITS[name]} > {limit:f}", "action": "abort"}
        for name, limit in given.items()
        if limit  # 0 turns it off
    ]
    return _elements(by_name.get(_CONFIGURATION) or [], top), limits


def _read_short_lane(element: Table, top: Table) -> None:
    given = element.read(_SHORT_LANE_KEYS)
    top.content["short_query_queue"] = given["short_query_queue"]
    if "auto_wlm" in given:
        top.content["auto_wlm"] = given["auto_wlm"]
    if "max_execution_time" in given:
        top.content["short_query_max_time"] = element.content["max_execution_time"]
    if given.get("concurrency_scaling"):
        element.warn(
            "concurrency_scaling has no effect beside short_query_queue; set it on a queue"
        )


def departures(policy: Policy) -> Iterator[str]:
    """Where Redshift would refuse this document, or read it another way."""
    uses = Counter(rule.rule_name for queue in policy.queues for rule in queue.rules)
    for name, count in uses.items():
        if count > 1 and name not in LIMIT_METRICS and name not in _LIMITS:
            yield f"{count} queues have a rule named {name!r}; each applies in its own queue"
    if len({queue.auto for queue in policy.queues}) > 1:
        yield "automatic and manual queues are mixed; each works in its own mode"
    for queue in policy.queues:
        if queue.auto and queue.max_execution_time:
            yield (
                f"queue {queue.name!r}: max_execution_time is enforced, though Redshift ignores "
                "it in an automatic queue"
            )
