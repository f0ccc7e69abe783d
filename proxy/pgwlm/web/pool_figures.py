"""How the server's backends are used, for the metrics and the console."""

from collections import Counter
from typing import Any

from pgwlm.session.pools import NO_LIMIT, Pools
from pgwlm.web.metrics import Metrics

_STATES = ("in_use", "free", "pinned")


def pool_state(pools: Pools) -> dict[str, Any]:
    """Below the limit no client is asked whether it could move, so all backends count as in use."""
    holders = [connection.holder for connection in pools.connections()]
    reasons = Counter(each.pinned_by for each in holders if each is not None and each.pinned_by)
    free = sum(each is None or each.can_move() for each in holders)
    return {
        "mode": pools.mode,
        "size": None if pools.limit >= NO_LIMIT // 2 else pools.limit,
        "in_use": len(holders) - free - reasons.total(),
        "free": free,
        "pinned": reasons.total(),
        "pinned_by": dict(reasons.most_common()),
        "waiting": sum(pool.waiting() for pool in pools.all.values()),
        "wait_seconds": pools.wait_seconds,
        "handovers": pools.handovers,
    }


def add_pool_metrics(metrics: Metrics, pools: Pools) -> None:
    metrics.gauge(
        "pgwlm_backends",
        "Clients' backends on the primary.",
        lambda: {name: count for name, count in pool_state(pools).items() if name in _STATES},
        "state",
    )
    metrics.gauge(
        "pgwlm_backends_pinned",
        "Backends that their clients cannot leave, by the reason.",
        lambda: pool_state(pools)["pinned_by"],
        "reason",
    )
    metrics.gauge(
        "pgwlm_backend_waiting",
        "Clients that wait for a backend.",
        lambda: sum(pool.waiting() for pool in pools.all.values()),
    )
    metrics.counter(
        "pgwlm_backend_wait_seconds_total",
        "Time that clients have waited for a backend.",
        lambda: pools.wait_seconds,
    )
    metrics.counter(
        "pgwlm_backend_handovers_total",
        "Backends that passed from one client to another.",
        lambda: pools.handovers,
    )
