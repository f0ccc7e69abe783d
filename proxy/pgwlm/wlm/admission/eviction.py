"""Taking the server back from statements that run in automatic queues.

Only a plain read is ever restarted, and each only once for each reason, so no
statement fails or starves by it.
"""

from typing import Final

from pgwlm.sql.statement import PLAIN, UNRESOLVED
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.auto.capacity import Load
from pgwlm.wlm.auto.predictor import BRIEF_SECONDS
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.priority import CRITICAL, OUTRANKS
from pgwlm.wlm.ticket import Running

PATIENCE: Final = 1.0  # how long a higher priority waits before work is thrown away for it
_OVERRUN: Final = 4.0  # times the prediction
_OVERDUE: Final = 1.25  # past this multiple, a prediction says nothing about what is left


def restart(query: Query, running: Running) -> bool:
    """Whether it will be requeued. One that its owner has yet to send has nothing to lose."""
    running.restarting = not running.announced or query.client.owner.restart(query)
    return running.restarting


def end_overruns(scheduler: Scheduler, now: float) -> None:
    """A statement that was let past the line, and isn't short, counts as any other."""
    capacity, predictor = scheduler.capacity, scheduler.predictor
    for load in list(capacity.charged.values()):
        query, running = load.query, load.running
        if not (load.size and (running.passed or running.tried)) or query.stopping:
            continue
        busy = load.busy(now)
        predictor.seen_busy(query, busy)
        overran = busy >= max(scheduler.lane.stay(query), _OVERRUN * load.predicted)
        if overran or (running.tried and busy >= BRIEF_SECONDS * predictor.crowding):
            scheduler.grants.set_passed(query, running, False)
        if not overran:
            continue
        others = capacity.load - load.counted
        jumped = scheduler.room.auto_line.size > 0 or not capacity.has_room_at(others)
        load.predicted = busy
        scheduler.grants.end_try(running)
        if not query.overran:
            scheduler.lane.overran(query, running, busy)
        if jumped and is_restartable(query, running):
            restart(query, running)


def make_room(scheduler: Scheduler, now: float) -> None:
    """Restart one statement for the first waiter, if that outranks enough of what runs."""
    capacity = scheduler.capacity
    waiter = scheduler.first_automatic(now)
    if waiter is None or scheduler.predictor.blind:
        return
    critical = waiter.priority >= CRITICAL
    loads = [load for load in capacity.charged.values() if load.counted]
    if (not critical and now - waiter.since < PATIENCE) or any(it.query.stopping for it in loads):
        return
    victims = [
        load
        for load in loads
        if load.query.priority * OUTRANKS <= waiter.priority
        and is_restartable(load.query, load.running)
        and not (load.query.yielded or _is_nearly_done(load, now))
    ]
    if victims and capacity.has_room_at(capacity.load - sum([load.size for load in victims])):
        victim = min(victims, key=lambda load: (load.query.priority, -load.query.since))
        victim.query.yielded = True
        restart(victim.query, victim.running)
    elif critical and not any(load.query.priority >= CRITICAL for load in loads):
        scheduler.admit(waiter, now)


def _is_nearly_done(load: Load, now: float) -> bool:
    profile, ran = load.query.profile, now - load.query.since
    if profile is None or profile.runs == 0 or ran > _OVERDUE * load.predicted + PATIENCE:
        return False
    return load.predicted - ran < max(PATIENCE, ran / 2)


def is_restartable(query: Query, running: Running) -> bool:
    if query.home.observe or query.route.hop_to is not None or running.preparing:
        return False
    may_be_plain = query.purity == UNRESOLVED or query.purity >= PLAIN
    return running.announced and running.may_restart and may_be_plain and query.run.rows == 0
