"""What an operator can do by hand. A ValueError's message is for that operator."""

from pgwlm.wire.messages import QUERY_CANCELED
from pgwlm.wlm import lifecycle
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import CANCELLED, Client, Query, Verdict
from pgwlm.wlm.queues.changes import BLOCK, PAUSE, SLOTS, Change
from pgwlm.wlm.queues.queue import QueueState


def find(manager: WorkloadManager, query_id: int) -> Query | None:
    for query in [*manager.live, *manager.parked]:
        if query.id == query_id and query_id != 0:
            return query
    return None


def cancel(manager: WorkloadManager, query: Query, now: float) -> None:
    """A cursor that is between two fetches gets the error at the next."""
    if query not in manager.parked:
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


def pause(manager: WorkloadManager, name: str, paused: bool, now: float, by: str = "") -> None:
    if paused:
        _queue(manager, name)
        _change(manager, Change(PAUSE, name, {}, by, manager.epoch + now), now)
    else:
        clear(manager, PAUSE, name, now)


def resize(manager: WorkloadManager, queue_name: str, slots: int, now: float, by: str = "") -> None:
    _queue(manager, queue_name)
    if slots < 1:
        raise ValueError("a queue needs at least 1 slot; pause it to hold everything back")
    _change(manager, Change(SLOTS, queue_name, {"slots": slots}, by, manager.epoch + now), now)


def block(
    manager: WorkloadManager,
    fingerprint: str,
    message: str,
    seconds: float | None,
    now: float,
    by: str = "",
) -> None:
    made_at = manager.epoch + now
    expires_at = None if seconds is None else made_at + seconds
    _change(manager, Change(BLOCK, fingerprint, {"message": message}, by, made_at, expires_at), now)


def clear(manager: WorkloadManager, kind: str, target: str, now: float) -> bool:
    """Whether there was such a change."""
    found = manager.changes.clear(kind, target)
    manager.follow_changes(now)
    return found


def _change(manager: WorkloadManager, change: Change, now: float) -> None:
    manager.changes.put(change)
    manager.follow_changes(now)


def _queue(manager: WorkloadManager, name: str) -> QueueState:
    queue = manager.queues.get(name)
    if queue is None:
        raise ValueError(f'there is no queue "{name}"; there are: {", ".join(manager.queues)}')
    return queue


def _require_live(manager: WorkloadManager, query: Query) -> None:
    if query not in manager.live or query.stopping:
        raise ValueError("the query has ended, or is ending")
