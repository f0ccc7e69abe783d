"""The limits other than slots, across the processes of a restart.

Each process adds what the others last published to its own counts. Nothing is leased, so two
arrivals in the same few milliseconds may both take the last place.
"""

from typing import NamedTuple

from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.queue import NO_LIMIT
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import WAITING


class Usage(NamedTuple):
    """Of one queue. What it has no limit on is left at 0, so that a change there is no news."""

    connections: int
    waiting: int
    running: dict[str, int]  # by user
    waiting_since: dict[str, float]  # of each user's first waiter


def own_usage(manager: WorkloadManager) -> dict[str, Usage]:
    usage: dict[str, Usage] = {}
    for name, queue in manager.queues.items():
        counts_connections = queue.config.max_connections is not None
        counts_waiters = queue.config.max_waiting is not None
        if not (counts_connections or counts_waiters or queue.user_limit != NO_LIMIT):
            continue
        since: dict[str, float] = {}
        if queue.user_limit != NO_LIMIT and queue.waiting:
            for query in manager.live:
                if query.state == WAITING and query.home is queue:
                    since[query.user] = min(query.since, since.get(query.user, NEVER))
        usage[name] = Usage(
            queue.connections if counts_connections else 0,
            queue.waiting if counts_waiters else 0,
            dict(queue.running_by_user),
            since,
        )
    return usage


def count_elsewhere(
    manager: WorkloadManager, own: dict[str, Usage], others: list[dict[str, Usage]]
) -> None:
    """An earlier waiter elsewhere counts as running, or a busy process would never give way."""
    for name, queue in manager.queues.items():
        theirs = [each[name] for each in others if name in each and name in own]
        by_user: dict[str, int] = {}
        for usage in theirs:
            for user, count in usage.running.items():
                by_user[user] = by_user.get(user, 0) + count
            for user, since in usage.waiting_since.items():
                if since < own[name].waiting_since.get(user, NEVER):
                    by_user[user] = by_user.get(user, 0) + 1
        queue.set_elsewhere(
            sum([usage.connections for usage in theirs]),
            sum([usage.waiting for usage in theirs]),
            by_user,
        )
