"""Where each rule metric comes from on one server, and which rules that leaves dead. No I/O."""

from collections.abc import Mapping
from typing import Final

from pgwlm.control.facts import Access
from pgwlm.policy.model import METRICS, Policy

_PLAN: Final = "the plan (an estimate)"
_WAITS: Final = "sampled wait states (an estimate)"
_GUARDS: Final = ("abort", "hop", "refuse")
_CPU_METRICS: Final = ("query_cpu_time", "query_cpu_usage_percent", "cpu_skew")


def metric_sources(access: Access) -> dict[str, str]:
    """A metric that has no source is left out."""
    by_kind = {"relay": "the relay", "plan": _PLAN, "budget": "the relay"}
    found = {"query_blocks_read": _PLAN}
    if access.activity:
        by_kind["activity"] = "pg_stat_activity"
        found |= dict.fromkeys((*_CPU_METRICS, "io_skew"), _WAITS)
    if access.processes is not None:
        counted = [*_CPU_METRICS, "query_memory_mb"]
        counted += ["query_blocks_read", "io_skew"] if access.reads else []
        found |= dict.fromkeys(counted, f"/proc, {access.processes.name}")
    if access.temp_files is not None:
        found["query_temp_blocks_to_disk"] = f"temporary files, {access.temp_files.name}"
    found["user_cpu_time"] = found.get("query_cpu_time", "")
    return {
        metric: source
        for metric, kind in METRICS.items()
        if (source := found.get(metric, by_kind.get(kind)))
    }


def dead_rules(policy: Policy, sources: Mapping[str, str], *, guards: bool) -> list[str]:
    """Rules that can never fire: either those that stop or hop (`guards`), or the others."""
    if "query_blocked_time" in sources:
        fix = (
            "It needs the server's /proc: run `pgwlm install` as a superuser on a Linux server,"
            " or remove the rule"
        )
    else:
        fix = "Grant pg_monitor to the control role, or remove the rule"
    return [
        f'rule "{rule.rule_name}" in queue "{queue.name}" can never {rule.action}: this server'
        f" offers no source for {' or '.join(missing)}. {fix}."
        for queue in policy.queues
        for rule in queue.rules
        if (rule.action in _GUARDS and not (rule.observe or queue.observe)) == guards
        and (missing := [p.metric_name for p in rule.predicate if p.metric_name not in sources])
    ]
