"""Taking the server back from statements that run in automatic queues.

Only a plain read is ever restarted, and each only once for each of the two reasons here, so no
statement fails or starves by it.
"""

from typing import Final

from pgwlm.sql.statement import PLAIN, UNRESOLVED
from pgwlm.wlm.priority import CRITICAL, OUTRANKS
from pgwlm.wlm.query import Query
from pgwlm.wlm.scheduler import Scheduler

PATIENCE: Final = 1.0  # how long a higher priority waits before work is thrown away for it
_OVERRUN: Final = 4.0  # times the prediction
_OVERDUE: Final = 1.25  # past this multiple, a prediction says nothing about what is left


def end_overruns(scheduler: Scheduler, now: float) -> None:
    """A statement that was let past the line as short, and isn't, counts as any other."""
    capacity = scheduler.capacity
    for query in [each for each in capacity.charged if each.passed and each.load > 0]:
        ran = now - query.since
        allowed = max(scheduler.short_lane.stay(query), _OVERRUN * query.predicted)
        if query.preparing or query.stopping or ran < allowed:
            continue
        jumped = scheduler.auto_line.size > 0 or not capacity.has_room_at(capacity.load)
        query.passed = False
        query.predicted = ran
        capacity.recount(query)
        if not query.overran:
            scheduler.short_lane.overran(query, ran)
        if jumped and _is_restartable(query):
            _restart(query)


def make_room(scheduler: Scheduler, now: float) -> None:
    """Restart one statement for the first waiter, if that outranks enough of what runs."""
    capacity = scheduler.capacity
    waiter = scheduler.first_automatic(now)
    if waiter is None or now > capacity.fresh_until:
        return
    critical = waiter.priority >= CRITICAL
    running = [query for query, load in capacity.charged.items() if load > 0]
    if (not critical and now - waiter.since < PATIENCE) or any(each.stopping for each in running):
        return
    victims = [
        query
        for query in running
        if query.priority * OUTRANKS <= waiter.priority
        and _is_restartable(query)
        and not (query.yielded or _is_nearly_done(query, now))
    ]
    if victims and capacity.has_room_at(capacity.load - sum([each.load for each in victims])):
        victim = min(victims, key=_worth)
        victim.yielded = True
        _restart(victim)
    elif critical and not any(query.priority >= CRITICAL for query in running):
        assert waiter.home is not None
        scheduler.admit(waiter, waiter.home, now)


def _worth(query: Query) -> tuple[float, float]:
    return query.priority, -query.since


def _is_nearly_done(query: Query, now: float) -> bool:
    if query.profile is None or query.profile.runs == 0:
        return False
    ran = now - query.since
    overdue = ran > _OVERDUE * query.predicted + PATIENCE
    return not overdue and query.predicted - ran < max(PATIENCE, ran / 2)


def _is_restartable(query: Query) -> bool:
    assert query.home is not None
    if query.home.observe or query.moving_to is not None or query.preparing:
        return False
    return query.may_restart and not UNRESOLVED < query.purity < PLAIN and query.rows == 0


def _restart(query: Query) -> None:
    query.stopping = query.client.owner.restart(query)
    if query.stopping:
        query.moving_to = query.home
