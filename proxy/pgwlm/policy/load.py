"""Loads the whole configuration from a file, variables and flags."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Final

from pgwlm.policy import proxy_settings, redshift, values
from pgwlm.policy.advice import idle_settings
from pgwlm.policy.document import parse_document, read_file
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.model import Policy
from pgwlm.policy.proxy_settings import SETTING_KEYS
from pgwlm.policy.queues import QUEUE_KEYS, read_queues
from pgwlm.policy.settings import Settings
from pgwlm.policy.table import Keys, Table

POLICY_KEYS: Final[Keys] = {
    "auto_wlm": values.boolean,
    "short_query_queue": values.boolean,
    "short_query_max_time": values.milliseconds,
    "short_query_slots": values.whole(1),
    "max_concurrency_scaling_clusters": values.whole(0),
    "loosest_limits": values.boolean,
    "superuser_queue_roles": values.names,
    "temp_disk": values.large_size,
}
_TOP_KEYS: Final = (*SETTING_KEYS, *POLICY_KEYS, "queue")


def load(
    path: Path | None,
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    read: Callable[[Path], bytes] = read_file,
) -> tuple[Settings, Policy]:
    """`flags` go by the names of Settings' fields; None or empty means not given."""
    if path is None and (named := environ.get(proxy_settings.CONFIG_VARIABLE)):
        path = Path(named)
    warnings: list[str] = []
    top, from_redshift = Table({}, "", warnings), False
    try:
        if path is not None:
            top, from_redshift = parse_document(path, read(path), warnings)
        queues = list(top.children("queue", "queue", "name"))
        _refuse_misplaced_keys(top, queues)
        in_file = proxy_settings.settings_in_file(top, path.parent if path else Path())
        policy = _read_policy(top, queues)
    except ConfigError as problem:
        raise ConfigError(f"{path}: {problem}") from None
    settings = proxy_settings.merge_settings(in_file, flags, environ)

    if settings.memory is None and any("memory_percent_to_use" in q.content for q in queues):
        top.warn("memory_percent_to_use has no effect without a total; set memory (--memory)")
    if from_redshift:
        warnings += redshift.departures(policy)
    warnings += idle_settings(policy, settings)
    warnings += proxy_settings.misspelt_variables(environ)
    return settings, replace(policy, warnings=tuple(warnings))


def _refuse_misplaced_keys(top: Table, queues: list[Table]) -> None:
    """In TOML a key belongs to the last header above it, which is easy to miss."""
    for key in top.content:
        if key in QUEUE_KEYS and key not in _TOP_KEYS:
            raise top.error(f"{key} belongs to a queue; put it under a [[queue]] header")
    top.allow_only(_TOP_KEYS)
    for queue in queues:
        if "slots" in queue.content:  # the manual's word, and no key is spelt like it
            raise queue.error("unknown key 'slots'; a queue's slots are its query_concurrency")
        for key in queue.content:
            if key in _TOP_KEYS and key not in QUEUE_KEYS:
                raise queue.error(
                    f"{key} is not a queue's key; put it at the top of a TOML file, "
                    "before the first [[queue]]"
                )


def _read_policy(top: Table, tables: list[Table]) -> Policy:
    given = top.read(POLICY_KEYS)
    queues, default, basis = read_queues(
        top, tables, given.pop("auto_wlm", None), given.pop("temp_disk", None)
    )
    limited = [queue for queue in queues if queue.auto or queue.query_concurrency]
    given.setdefault("short_query_queue", {queue.auto for queue in limited} == {True})
    for table, queue in zip(tables, queues, strict=False):
        asked = "short_query_queue" in table.content and queue.short_query_queue
        if asked and not given["short_query_queue"]:
            raise table.error(
                "short_query_queue can only be turned off for one queue. To turn it on, "
                "put it at the top of a TOML file, before the first [[queue]]"
            )
    return Policy(tuple(queues), default, basis=basis, **given)
