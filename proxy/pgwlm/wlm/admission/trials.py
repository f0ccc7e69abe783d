"""Trial runs, for waiters whose long prediction rests on little.

It can be wrong by any factor, and a statement that never runs is never found out. So now and then
one starts over the limit. If it proves heavy, a plain read goes back to wait. Anything else runs
on, and for as long as it does, trials of its like come much later.
"""

from typing import Final

from pgwlm.wlm.admission import eviction
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.admission.waiting_room import ticket_of
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import RUNNING, WAITING

_TRIAL_SECONDS: Final = 0.5
_LEAST_WAIT: Final = 1.0
_PAUSE: Final = 2.0  # after a heavy one, so that restarts waste at most a fifth of one core
_GROWTH: Final = 4.0  # of the gap, for each that runs on


class Trials:
    def __init__(self) -> None:
        self._undecided: set[Query] = set()
        self._running: dict[Query, bool] = {}  # whether each looked as if it could be restarted
        self._began_at = {True: 0.0, False: 0.0}  # the last of either sort
        self._paused_until = 0.0

    def review(self, scheduler: Scheduler, waiters: list[Query], now: float) -> None:
        if self._running:
            self._running = {it: sort for it, sort in self._running.items() if it.state == RUNNING}
            self._undecided &= set(self._running)
            for query in list(self._undecided):
                self._decide(scheduler, query, now)
        if not waiters or now < self._paused_until:
            return
        due = [sort for sort in (True, False) if now >= self._due_at(sort)]
        tested = {query.profile for query in self._running}
        hopefuls = [
            query
            for query in (waiters if due else [])
            if query.state == WAITING and now - query.since >= _LEAST_WAIT
            if ticket_of(query).predicted > _TRIAL_SECONDS and query.profile not in tested
            if _looks_restartable(query) in due and scheduler.predictor.is_uncertain(query)
            if not scheduler.obstacle(query)
        ]
        if hopefuls:  # the newest, so that a backlog shuts nobody out
            chosen = max(hopefuls, key=lambda it: (not it.client.record.heavy_seconds, it.since))
            scheduler.grants.expect_restart(chosen, scheduler.admit_beside_others(chosen, now))
            sort = self._running[chosen] = _looks_restartable(chosen)
            self._undecided.add(chosen)
            self._began_at[sort] = now

    def _due_at(self, sort: bool) -> float:
        count = list(self._running.values()).count(sort)
        return self._began_at[sort] + _TRIAL_SECONDS * _GROWTH**count if count else 0.0

    def _decide(self, scheduler: Scheduler, query: Query, now: float) -> None:
        """Just once, or a later restart would throw much work away."""
        capacity = scheduler.capacity
        load = capacity.charged.get(query)
        if load is None or load.busy(now) < _TRIAL_SECONDS * scheduler.predictor.crowding:
            return
        self._undecided.remove(query)
        self._paused_until = now + _PAUSE
        scheduler.predictor.seen_busy(query, load.busy(now))
        is_over_limit = not capacity.has_room_at(capacity.load - load.counted)
        if is_over_limit and eviction.is_restartable(query, load.running):
            eviction.restart(query, load.running)


def _looks_restartable(query: Query) -> bool:
    return query.statement.read and not query.client.in_transaction
