"""The fair limit on a wait in an automatic queue.

With no proxy, all statements would share the cores. Each waiter is credited with the core time
that it would have had, weighted by priority. Once that would have finished it twice over, it
starts, whatever the load. So no wait depends on a sample, or on another statement's end.
"""

from typing import Final

from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.admission.trials import Trials
from pgwlm.wlm.admission.waiting_room import FAIR_MULTIPLE, ticket_of
from pgwlm.wlm.auto.capacity import CORE
from pgwlm.wlm.auto.predictor import SHORT_SECONDS
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import WAITING

_LEAST_WAIT: Final = 0.5  # the shorter ways past the line get this long to work
_MOST_PER_CORE: Final = 1.5  # heavy statements, with those that have the benefit of the doubt


def share_out(
    scheduler: Scheduler, trials: Trials, live: dict[Query, None], seconds: float, now: float
) -> None:
    """Account for the last `seconds`. Without samples, whatever runs may be asleep."""
    capacity, predictor = scheduler.capacity, scheduler.predictor
    waiters: list[Query] = []
    demand = passing = 0.0
    for query in live:
        running = query.running
        if not query.home.auto:
            continue
        if query.state == WAITING and not scheduler.obstacle(query):
            waiters.append(query)
            demand += query.priority * predictor.profile(query).processes
        elif running is not None and query.holder is not None and not predictor.blind:
            load, profile = capacity.charged.get(query), predictor.profile(query)
            # A tiny one is sampled only when late, and looks idle if it has yet to get a core.
            awake = 1.0 if profile.tiny else profile.awake
            size = awake if load is None else load.size / CORE
            demand += query.priority * size
            passed = running.passed or query.holder is scheduler.lane.queue
            if passed and now - query.since < SHORT_SECONDS:
                passing += size
    capacity.see_passing(passing, seconds)
    cores = capacity.shared_cores()
    scheduler.room.share(seconds * cores / max(cores, demand))
    held: list[Query] = []
    for query in waiters:
        ticket = ticket_of(query)
        pace = min(1.0, cores * query.priority / demand) if demand else 1.0
        # The time lost to a restart counts as waiting. A cursor's earlier fetches don't.
        waited = now - (query.since if query.run.seconds else query.arrived_at)
        ticket.credit += pace * (seconds if ticket.credit else waited)
        owed = ticket.credit / FAIR_MULTIPLE
        if waited < _LEAST_WAIT or scheduler.obstacle(query):
            continue
        if owed >= ticket.predicted and owed >= predictor.seconds(query):
            scheduler.admit_beside_others(query, now)
        else:
            held.append(query)
    heavy = [load.query for load in capacity.charged.values() if load.counted] if held else []
    top = max([query.priority for query in heavy + held], default=0.0)
    held = [query for query in held if query.priority == top and not capacity.memory_pressure]
    if held and all(query.priority == top for query in heavy):  # or else `eviction` makes room
        _doubt_one(scheduler, held, heavy, now)
    trials.review(scheduler, held, now)


def _doubt_one(scheduler: Scheduler, waiters: list[Query], heavy: list[Query], now: float) -> None:
    """That limit grows with the prediction, and one that never runs is never found to be wrong."""
    capacity, predictor = scheduler.capacity, scheduler.predictor
    if len(heavy) >= _MOST_PER_CORE * capacity.cores:
        return
    untested = {query.account for query in heavy if not predictor.profile(query).proven()}
    hopefuls = [
        query
        for query in waiters
        if query.account not in untested
        if predictor.may_be_quick(query) and not scheduler.obstacle(query)
    ]
    if hopefuls:
        chosen = min(hopefuls, key=lambda query: ticket_of(query).predicted)
        scheduler.admit_over_limit(chosen, now)
        capacity.withhold_workers(chosen, scheduler.room.auto_line.seconds)
