"""The metrics that every proxy publishes. No label holds a user's name or SQL."""

import math
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Final, TypeVar

from pgwlm.web.metrics import Metrics
from pgwlm.web.parts import Parts
from pgwlm.wlm import manager as manager_module
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import OUTCOMES
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.ticket import WAITING

VERSION: Final = version("pgwlm")

# With nowhere to go, a hop or a timeout is recorded as an abort.
_ENDINGS: Final = {"hop": ("hop", "abort"), "timeout": ("hop", "abort")}

T = TypeVar("T")


def standard_metrics(parts: Parts) -> Metrics:
    metrics = Metrics()
    _add_queues(metrics, parts)
    _add_proxy(metrics, parts)
    return metrics


def oldest_waits(manager: WorkloadManager, now: float) -> dict[str, float]:
    """The longest current wait in each queue that has a waiter."""
    earliest: dict[str, float] = {}
    for query in manager.live:
        if query.state == WAITING and query.since < earliest.get(query.queue_name, math.inf):
            earliest[query.queue_name] = query.since
    return {name: now - since for name, since in earliest.items()}


def _add_queues(metrics: Metrics, parts: Parts) -> None:
    def each(read: Callable[[QueueState], T]) -> Callable[[], dict[str, T]]:
        return lambda: {queue.name: read(queue) for queue in parts.queues()}

    def gauge(name: str, text: str, read: Callable[[QueueState], float]) -> None:
        metrics.gauge(f"pgwlm_queue_{name}", text, each(read), "queue")

    def counter(name: str, text: str, read: Callable[[QueueState], float]) -> None:
        metrics.counter(f"pgwlm_{name}_total", text, each(read), "queue")

    gauge(
        "slots",
        "The queue's current limit; +Inf for none.",
        lambda queue: math.inf if queue.slots < 0 else queue.slots,
    )
    gauge("running", "Slots in use.", lambda queue: queue.in_use)
    gauge("waiting", "Statements waiting for a slot.", lambda queue: queue.waiting)
    gauge("paused", "1 while an operator has paused the queue.", lambda queue: queue.paused)
    gauge("observing", "1 while the queue is only observed.", lambda queue: queue.observe)
    metrics.gauge(
        "pgwlm_queue_oldest_wait_seconds",
        "How long the longest-waiting statement has waited.",
        lambda: each(lambda _: 0.0)() | oldest_waits(parts.manager, time.monotonic()),
        "queue",
    )
    metrics.counter(
        "pgwlm_queries_total",
        "Statements that have ended, by their last queue.",
        lambda: {
            (queue.name, outcome): count
            for queue in parts.queues()
            for outcome, count in zip(OUTCOMES, queue.outcomes, strict=True)
        },
        "queue",
        "outcome",
    )
    metrics.counter(
        "pgwlm_rule_actions_total",
        "Rules that fired, in observe mode too.",
        lambda: _rule_actions(parts.manager),
        "queue",
        "rule",
        "action",
    )
    counter("hops", "Statements that left the queue for another.", lambda queue: queue.hopped)
    counter(
        "admitted_over_limit",
        "Statements let past a full queue.",
        lambda queue: queue.admitted_over_limit,
    )
    counter(
        "slots_lent",
        "Slots lent out by statements stalled on their own client.",
        lambda queue: queue.lent,
    )
    counter(
        "unmeasured_queries",
        "Statements for which a metric that a rule needs could not be measured.",
        lambda queue: queue.unmeasured,
    )
    metrics.histogram(
        "pgwlm_queue_wait_seconds",
        "Time that statements waited for a slot.",
        each(lambda queue: queue.wait_seconds),
        "queue",
    )
    metrics.histogram(
        "pgwlm_execution_seconds",
        "Time that statements ran.",
        each(lambda queue: queue.execution_seconds),
        "queue",
    )


def _rule_actions(manager: WorkloadManager) -> dict[tuple[str, ...], float]:
    # A series that began at 1 would hide a rule's first firing from increase().
    zeros: dict[tuple[str, ...], float] = {
        (queue.name, watch.name, action): 0
        for queue in manager.queues.values()
        for watch in queue.rules.watches + queue.rules.refusals
        for action in _ENDINGS.get(watch.rule.action, (watch.rule.action,))
    }
    return zeros | manager.journal.action_counts


def _add_proxy(metrics: Metrics, parts: Parts) -> None:
    manager, listener, monitor, store = parts.manager, parts.listener, parts.monitor, parts.store
    metrics.gauge("pgwlm_accepting", "1 while clients are accepted.", lambda: listener.accepting)
    metrics.gauge("pgwlm_connections", "Client connections.", lambda: listener.connections)
    metrics.counter(
        "pgwlm_refused_logins_total",
        "Logins that the proxy or the server refused.",
        lambda: listener.refused_logins,
        "reason",
    )
    metrics.gauge(
        "pgwlm_control_connection_up",
        "1 while the control connection to PostgreSQL works.",
        lambda: monitor.connected,
    )
    metrics.counter(
        "pgwlm_control_failures_total",
        "Times that the control connection failed.",
        lambda: monitor.failures,
    )
    metrics.counter(
        "pgwlm_samples_total", "Samples taken of the server's activity.", lambda: monitor.samples
    )
    metrics.counter(
        "pgwlm_sample_seconds_total", "Time spent on samples.", lambda: monitor.sample_seconds
    )
    metrics.gauge(
        "pgwlm_history_up", "1 while the system tables can be written.", lambda: store.available
    )
    metrics.counter(
        "pgwlm_history_lost_total",
        "Records that could not be written to the system tables.",
        lambda: store.lost,
    )
    metrics.counter(
        "pgwlm_history_skipped_total",
        "Quick, ordinary statements that sampling left out of the history.",
        lambda: manager.journal.skipped,
    )
    compiled = not manager_module.__file__.endswith(".py")
    build = {(VERSION, platform.python_version(), str(compiled).lower()): 1.0}
    metrics.gauge(
        "pgwlm_build_info", "The build that runs.", lambda: build, "version", "python", "compiled"
    )
