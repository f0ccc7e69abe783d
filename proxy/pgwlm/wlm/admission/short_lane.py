"""Who may pass a full queue by the short lane, and for how long.

The lane has three lines, served in this order: light statements, reads proven to be brief, and
guesses. Guesses may fill only part of it, so that wrong ones never keep the others out.
"""

from typing import Final

from pgwlm.policy.model import Policy, Queue
from pgwlm.wlm.admission.line import Line
from pgwlm.wlm.auto.predictor import (
    BRIEF_SECONDS,
    ESTABLISHED_AFTER,
    MUCH_LONGER,
    SHORT_SECONDS,
    TINY_SECONDS,
    Predictor,
    was_restarted,
)
from pgwlm.wlm.profile import PROVEN_AFTER
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.queue import SHORT_LANE_CLASS, SUPERUSER_CLASS, QueueState
from pgwlm.wlm.ticket import PARKED, Running

LANE_NAME: Final = "short query queue"
LIGHT_SECONDS: Final = 2.0  # the stay of a catalog query
LONGEST_ADAPTIVE: Final = 5.0
DISTRUST_SECONDS: Final = 600.0
_CLEARLY_LONGER: Final = 4.0
_OVERRUN: Final = 2.0  # a predicted query is sent home at this multiple of the adaptive limit


class ShortLane:
    def __init__(self, predictor: Predictor) -> None:
        self.queue = QueueState(Queue(LANE_NAME), SHORT_LANE_CLASS, False)
        self.accelerating = False
        self.light = Line()
        self.proven = Line()
        self.guesses = Line()
        self.overrunning: dict[Query, None] = {}  # they run on, past the line
        self._predictor = predictor
        self._fixed_limit = 0.0
        self._distrusted: dict[str, float] = {}  # by user: until when

    def configure(self, policy: Policy) -> None:
        self.accelerating = policy.short_query_queue
        self._fixed_limit = policy.short_query_max_time
        config = Queue(LANE_NAME, query_concurrency=policy.short_query_slots)
        self.queue.configure(config, SHORT_LANE_CLASS, False)

    def limit(self) -> float:
        """Unless it is fixed, short means much shorter than what there is to wait behind."""
        adaptive = self._predictor.long_run / MUCH_LONGER
        return self._fixed_limit or max(SHORT_SECONDS, min(adaptive, LONGEST_ADAPTIVE))

    def waiting(self) -> int:
        return self.light.size + self.proven.size + self.guesses.size

    def has_line(self, line: Line) -> bool:
        return line is self.light or line is self.proven or line is self.guesses

    def room_for_guesses(self, query: Query, predicted: float, cores: int) -> int:
        """One more slot is kept for what looks tiny, as wrong guesses hold theirs for long."""
        founded = query.cost > 0 or self._predictor.profile(query).runs > 0
        spare = int(founded and predicted < TINY_SECONDS and self.queue.limit > 2)
        return max(1, min(self.queue.limit // 2, cores)) + spare

    def considers(self, query: Query) -> bool:
        """Whether the query is of a kind that may enter, if it is short."""
        if query.overran or (query.stays and was_restarted(query)):
            return False
        if query.statement.light:
            return True
        ordinary = query.home.service_class != SUPERUSER_CLASS and query.slot_count == 1
        accelerated = self.accelerating and query.home.config.short_query_queue
        return ordinary and accelerated and query.statement.read

    def line_for(self, query: Query, predicted: float) -> Line | None:
        if not self.considers(query):
            return None
        profile, limit = self._predictor.profile(query), self.limit()
        if query.home.auto and not self._fixed_limit:
            # Beside work that is hardly longer, it would only slow both. It goes next instead.
            limit = min(limit, max(BRIEF_SECONDS, self._predictor.long_run / _CLEARLY_LONGER))
        if query.statement.light:
            return self.light if profile.high < LIGHT_SECONDS else None
        if profile.runs == 0 and query.cost <= 0 and not query.home.auto:
            predicted = profile.high  # there is nothing to go by, so it gets a try
        if max(predicted, query.run.seconds) >= limit:
            return None
        if profile.proven():
            return self.proven if predicted < (self._fixed_limit or BRIEF_SECONDS) else self.guesses
        # On a shared login, this is all that an overrun costs the others.
        barred = any(each.account == query.account for each in self.overrunning)
        return None if barred else self.guesses

    def stay(self, query: Query) -> float:
        if query.run.blocked_by and query.holder is self.queue and self.waiting():
            return 0.0
        if query.statement.light:
            return LIGHT_SECONDS
        return self._fixed_limit or _OVERRUN * self.limit() * self._predictor.crowding

    def is_trusted(self, query: Query) -> bool:
        """Whether it may pass the line of an automatic queue with no way to take that back.

        Finding out if it could be restarted takes longer than most dashboard queries do.
        """
        profile, record = self._predictor.profile(query), query.client.record
        if profile.erratic or (profile.runs < ESTABLISHED_AFTER and record.quick < PROVEN_AFTER):
            return False
        return not self._distrusted or self._distrusted.get(query.user, 0.0) <= query.since

    def overran(self, query: Query, running: Running, seconds: float) -> None:
        query.overran = True
        if not query.run.blocked_by:  # else the fault is the lock holder's
            if running.on_trust:
                self._distrust(query.user, query.since + seconds)
            self.overrunning[query] = None
            self._predictor.overran(query, seconds)

    def stopped(self, query: Query) -> None:
        """For a query that overran, once it is no longer running."""
        if query in self.overrunning:
            del self.overrunning[query]
            self._predictor.overrun_ended(query)
        query.overran = query.state != PARKED  # each fetch is judged afresh

    def _distrust(self, user: str, now: float) -> None:
        self._distrusted = {name: until for name, until in self._distrusted.items() if until > now}
        self._distrusted[user] = now + DISTRUST_SECONDS
