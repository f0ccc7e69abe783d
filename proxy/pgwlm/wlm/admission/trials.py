"""Trial runs, for waiters that have only a plan against them.

A plan can be too costly by any factor, and a statement that never runs is never found out. So one
at a time starts over the limit. If it proves heavy, a plain read goes back to wait. Anything else
runs on, and for as long as it does the next trial comes much later.
"""

from typing import Final

from pgwlm.wlm.admission import eviction
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.admission.waiting_room import ticket_of
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import RUNNING, WAITING

_TRIAL_SECONDS: Final = 0.5
_LEAST_WAIT: Final = 1.0
_PAUSE: Final = 2.0  # after a restart, so that trials waste at most a fifth of one core
_GROWTH: Final = 16.0  # of the gap, for each that runs on


class Trials:
    def __init__(self) -> None:
        self._undecided: Query | None = None
        self._running: list[Query] = []
        self._began_at = self._paused_until = 0.0

    def review(self, scheduler: Scheduler, waiters: list[Query], now: float) -> None:
        if self._running:
            self._running = [query for query in self._running if query.state == RUNNING]
            self._decide(scheduler, now)
        gap = _TRIAL_SECONDS * _GROWTH ** len(self._running) if self._running else 0.0
        if not waiters or now < max(self._began_at + gap, self._paused_until):
            return
        hopefuls = [
            query
            for query in waiters
            if query.state == WAITING and now - query.since >= _LEAST_WAIT
            if ticket_of(query).predicted > _TRIAL_SECONDS and not scheduler.obstacle(query)
            if scheduler.predictor.has_only_a_plan(query)
        ]
        if hopefuls:
            chosen = min(hopefuls, key=lambda it: (it.client.record.heavy_seconds > 0, it.since))
            scheduler.grants.expect_restart(chosen, scheduler.admit_beside_others(chosen, now))
            self._running.append(chosen)
            self._undecided, self._began_at = chosen, now

    def _decide(self, scheduler: Scheduler, now: float) -> None:
        """Just once, or a later restart would throw much work away."""
        query, capacity = self._undecided, scheduler.capacity
        load = capacity.charged.get(query) if query and query in self._running else None
        if load is None or load.busy(now) < _TRIAL_SECONDS * scheduler.predictor.crowding:
            return
        self._undecided, self._paused_until = None, now + _PAUSE
        scheduler.predictor.seen_busy(load.query, load.busy(now))
        is_over_limit = not capacity.has_room_at(capacity.load - load.counted)
        if is_over_limit and eviction.is_restartable(load.query, load.running):
            eviction.restart(load.query, load.running)
