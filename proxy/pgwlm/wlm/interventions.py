"""What an operator can do by hand. A ValueError's message is for that operator."""

from pgwlm.wire.messages import QUERY_CANCELED
from pgwlm.wlm import lifecycle
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import CANCELLED, Client, Query, Verdict
from pgwlm.wlm.queues.queue import QueueState


def find(manager: WorkloadManager, query_id: int) -> Query | None:
    for query in manager.live:
        if query.id == query_id and query_id != 0:
            return query
    return None


def cancel(manager: WorkloadManager, query: Query, now: float) -> None:
    _require_live(manager, query)
    message = f"Query ({manager.journal.number(query)}) cancelled by a WLM operator"
    message += f' in queue "{query.queue_name}".'
    manager.stop(query, Verdict(CANCELLED, QUERY_CANCELED, message), now)


def hop(manager: WorkloadManager, query: Query, queue_name: str, now: float) -> None:
    _require_live(manager, query)
    target = _queue(manager, queue_name)
    if query.has_been_in(queue_name):
        raise ValueError(f'the query has been in queue "{queue_name}" already')
    running, home = query.running, query.home
    if running is not None:
        manager.enforcer.hop(query, running, target, now)
    else:
        manager.scheduler.withdraw(query, now)
        lifecycle.change_queue(query, target, False, now)
        manager.arrive_again(query, now)
        manager.scheduler.dispatch(home, now)
    manager.deliver()


def set_query_priority(manager: WorkloadManager, query: Query, priority: float, now: float) -> None:
    manager.enforcer.set_priority(query, priority or query.home.priority, now)
    manager.deliver()


def set_session_priority(
    manager: WorkloadManager, client: Client, priority: float, now: float
) -> None:
    client.priority = priority
    if client.query is not None and client.query in manager.live:
        set_query_priority(manager, client.query, manager.routing.granted_priority(client), now)


def set_user_priority(manager: WorkloadManager, user: str, priority: float, now: float) -> None:
    manager.routing.user_priorities.pop(user, None)
    if priority:
        manager.routing.user_priorities[user] = priority
    for query in [query for query in manager.live if query.user == user]:
        set_query_priority(manager, query, manager.routing.granted_priority(query.client), now)


def pause(manager: WorkloadManager, queue_name: str, paused: bool, now: float) -> None:
    _queue(manager, queue_name).set_paused(paused)
    manager.follow_limits(now)


def resize(manager: WorkloadManager, queue_name: str, slots: int, now: float) -> None:
    queue = _queue(manager, queue_name)
    if slots < 1:
        raise ValueError("a queue needs at least 1 slot; pause it to hold everything back")
    queue.set_limit(slots)
    manager.follow_limits(now)


def _queue(manager: WorkloadManager, name: str) -> QueueState:
    queue = manager.queues.get(name)
    if queue is None:
        raise ValueError(f'there is no queue "{name}"; there are: {", ".join(manager.queues)}')
    return queue


def _require_live(manager: WorkloadManager, query: Query) -> None:
    if query not in manager.live or query.stopping:
        raise ValueError("the query has ended, or is ending")
