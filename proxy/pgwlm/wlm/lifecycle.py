"""The one place where a query's state changes, and where its waits and runs are timed."""

from typing import Final

from pgwlm.wlm.query import Query, Run, Stay
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.ticket import (
    DONE,
    NEW,
    PARKED,
    RUNNING,
    STATES,
    UNPLACED,
    WAITING,
    Running,
    Ticket,
)

TRANSITIONS: Final = {
    (NEW, RUNNING): "there is room",
    (NEW, WAITING): "its queue is full",
    (NEW, DONE): "refused, or answered from the cache",
    (WAITING, RUNNING): "its turn comes",
    (WAITING, NEW): "moved, or the policy changes",
    (WAITING, DONE): "cancelled or refused",
    (RUNNING, NEW): "restarted",
    (RUNNING, PARKED): "a fetch ends",
    (RUNNING, DONE): "its backend stops",
    (PARKED, NEW): "the next fetch",
    (PARKED, DONE): "its cursor closes",
}
# The same table with a bit for each entry, as every statement looks it up twice.
_ALLOWED: Final = sum([1 << (8 * old + new) for old, new in TRANSITIONS])


def change(query: Query, ticket: Ticket, now: float) -> None:
    """The caller gives up whatever the old ticket held."""
    old = query.ticket.state
    if not _ALLOWED >> (8 * old + ticket.state) & 1:
        raise RuntimeError(f"a {STATES[old]} query cannot become {STATES[ticket.state]}")
    if old == WAITING:
        query.waited += now - query.since
    elif old == RUNNING:
        run = query.run
        run.seconds += now - query.since
        is_filled = query.statement.with_hold and not query.client.in_transaction
        if ticket.state == PARKED and (run.rows or is_filled):  # any sorting has been done
            run.next_fetch = now - query.since if run.next_fetch >= 0 else 0.0
    query.ticket = ticket
    query.since = now


def start(query: Query, now: float) -> Running:
    running = Running()
    change(query, running, now)
    if query.run.started_at == 0.0:
        query.run.started_at = now
    return running


def resume(query: Query, now: float) -> None:
    """A cursor's next fetch goes on with the same run."""
    change(query, UNPLACED, now)
    query.attempt += 1
    query.run.earlier_waits = query.waited


def rerun(query: Query, now: float) -> None:
    """After a restart, only the last run's peaks and plan still count."""
    last, query.run = query.run, Run(now)
    query.run.keep_findings_of(last)
    query.attempt += 1


def change_queue(query: Query, queue: QueueState, restarted: bool, now: float) -> None:
    """End the query's stay in a service class. `queue` may be the one that it is in."""
    home, run = query.home, query.run
    query.stays += (Stay(query, now, restarted),)
    if home is not queue:
        home.hopped += 1
    priority = queue.priority if query.priority == home.priority else query.priority
    query.assign(query.route.after_hop(queue), priority)
    run.entered_at = now
    if query.state == RUNNING:
        run.started_at = now


def count_as_waiting(query: Query, now: float) -> None:
    """So far the query has waited outside any queue, for a result that the cache is getting."""
    query.waited = query.run.earlier_waits = now - query.arrived_at


def serve_from_cache(query: Query, source_id: int, now: float) -> None:
    count_as_waiting(query, now)
    query.run.served_by, query.run.source_id = "cache", source_id
    query.run.started_at = now


def serve_from_replica(query: Query, url: str, pid: int) -> None:
    run = query.run
    run.served_by, run.replica, run.replica_pid = "replica", url, pid


def hold_clock(query: Query) -> None:
    running = query.running
    if running is not None:
        running.preparing = True


def release_clock(query: Query, now: float) -> None:
    running = query.running
    if running is not None and running.preparing:
        running.preparing = False
        query.since = now
        query.review_at(now)
