"""Finds settings that are valid, but have no effect as the rest is configured."""

from collections.abc import Iterator

from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.settings import Settings


def idle_settings(policy: Policy, settings: Settings) -> Iterator[str]:
    hop_targets = {rule.hop_to for queue in policy.queues for rule in queue.rules}
    for index, queue in enumerate(policy.queues):
        problems = [*_rules(queue, policy.queues[index + 1 :]), *_features(queue, policy, settings)]
        if queue.name == policy.default_queue:
            if queue.restrict_to:
                problems.append("restrict_to has no effect on the default queue; add a selector")
        elif not (queue.selectors or queue.restrict_to or queue.name in hop_targets):
            problems.append(
                "nothing reaches it, since only the last queue with no selector "
                f"({policy.default_queue!r}) is the default; add a selector"
            )
        yield from (f"queue {queue.name!r}: {problem}" for problem in problems)

    if settings.replica and not any(queue.concurrency_scaling for queue in policy.queues):
        yield 'replica has no effect until a queue sets concurrency_scaling = "auto"'
    if policy.short_query_max_time and not policy.short_query_queue:
        yield "the time limit for short queries has no effect while short_query_queue is off"


def _rules(queue: Queue, later: tuple[Queue, ...]) -> Iterator[str]:
    for rule in queue.rules:
        metrics = {predicate.metric_name for predicate in rule.predicate}
        if "idle_in_transaction_time" in metrics and rule.action not in ("log", "abort"):
            yield f"rule {rule.rule_name!r} has no effect on an idle connection; use log or abort"
        elif rule.action != "hop":
            continue
        elif "query_queue_time" in metrics:
            yield (
                f"rule {rule.rule_name!r} has no effect: as in Redshift, a hop rule on "
                "query_queue_time is ignored"
            )
        elif rule.hop_to is None and not any(other.selectors for other in later):
            yield (
                f"rule {rule.rule_name!r} can only cancel: no later queue has a selector, and a "
                "hop never falls back to the default queue; set hop_to"
            )


def _features(queue: Queue, policy: Policy, settings: Settings) -> Iterator[str]:
    if queue.concurrency_scaling and not settings.replica:
        yield "concurrency_scaling has no effect without a replica; set replica (--replica)"
    elif queue.concurrency_scaling and not policy.max_concurrency_scaling_clusters:
        yield "concurrency_scaling has no effect while max_concurrency_scaling_clusters is 0"
    if not settings.webhook and any(rule.notify for rule in queue.rules):
        yield "notify has no effect without a URL; set webhook (PGWLM_WEBHOOK)"
    if queue.cache_max_time and not settings.cache_memory:
        yield "cache_max_time has no effect while cache_memory is 0"
