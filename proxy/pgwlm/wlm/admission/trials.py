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


class Trial:
    def __init__(self, query: Query, began_at: float) -> None:
        self.began_at = began_at
        self.looked_restartable = _looks_restartable(query)
        self.is_decided = False


class Trials:
    def __init__(self) -> None:
        self._running: dict[Query, Trial] = {}  # the oldest first
        self._paused_until = 0.0

    def review(self, scheduler: Scheduler, waiters: list[Query], now: float) -> None:
        for query, trial in list(self._running.items()):
            if query.state != RUNNING:
                del self._running[query]
            elif not trial.is_decided:
                self._decide(scheduler, query, trial, now)
        if not waiters or now < self._paused_until:
            return
        at_work = {query.profile for query in scheduler.capacity.charged}
        hopefuls = [
            query
            for query in waiters
            if query.state == WAITING and now - query.since >= _LEAST_WAIT
            if ticket_of(query).predicted > _TRIAL_SECONDS
            if scheduler.predictor.is_uncertain(query, query.profile in at_work)
            if self._is_due(query, now) and not scheduler.obstacle(query)
        ]
        if hopefuls:  # the newest, so that a backlog shuts nobody out
            chosen = max(hopefuls, key=lambda it: (not it.client.record.heavy_seconds, it.since))
            scheduler.grants.expect_restart(chosen, scheduler.admit_beside_others(chosen, now))
            self._running[chosen] = Trial(chosen, now)

    def _is_due(self, query: Query, now: float) -> bool:
        """Each trial that still runs doubles the gap, and twice over for its user and command."""
        gap, due_at, restartable = _TRIAL_SECONDS, 0.0, _looks_restartable(query)
        for other, trial in self._running.items():
            if other.profile is query.profile:
                return False
            if trial.looked_restartable == restartable:
                is_alike = other.user == query.user and other.statement.kind == query.statement.kind
                gap *= 4 if is_alike else 2
                due_at = trial.began_at + gap
        return now >= due_at

    def _decide(self, scheduler: Scheduler, query: Query, trial: Trial, now: float) -> None:
        """Just once, or a later restart would throw much work away."""
        capacity = scheduler.capacity
        load = capacity.charged.get(query)
        if load is None or load.busy(now) < _TRIAL_SECONDS * scheduler.predictor.crowding:
            return
        trial.is_decided, self._paused_until = True, now + _PAUSE
        scheduler.predictor.seen_busy(query, load.busy(now))
        is_over_limit = not capacity.has_room_at(capacity.load - load.counted)
        if is_over_limit and eviction.is_restartable(query, load.running):
            eviction.restart(query, load.running)


def _looks_restartable(query: Query) -> bool:
    return query.statement.read and not query.client.in_transaction
