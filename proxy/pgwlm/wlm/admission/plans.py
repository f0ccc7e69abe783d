"""The order in which waiters are asked for their plans.

Planning is work too, most of all on a new backend, so a crowd that arrives together takes turns.
The newest goes next, and a connection with a record of quick statements needs no turn.
"""

from typing import Final

from pgwlm.wlm.auto.predictor import BRIEF_SECONDS
from pgwlm.wlm.profile import PROVEN_AFTER
from pgwlm.wlm.query import Query

_CORES_PER_PLAN: Final = 2


class Plans:
    def __init__(self) -> None:
        self._quick: dict[Query, None] = {}
        self._crowd: dict[Query, None] = {}
        self._asked: dict[Query, float] = {}  # and when
        self._cheap = 0  # plans in a row: each lets one more of this crowd be asked at a time

    def want(self, query: Query) -> None:
        if query not in self._asked:
            quick = query.client.record.quick >= PROVEN_AFTER
            (self._quick if quick else self._crowd)[query] = None

    def forget(self, query: Query) -> None:
        self._quick.pop(query, None)
        self._crowd.pop(query, None)
        self._asked.pop(query, None)

    def answered(self, cheap: bool) -> None:
        self._cheap = self._cheap + 1 if cheap else 0

    def next(self, cores: int, now: float) -> Query | None:
        """The one to ask now. A slow answer, as behind a lock, holds nobody up for long."""
        if self._quick:
            return self._quick.popitem()[0]
        if not self._crowd:
            self._cheap = 0
            return None
        self._asked = {query: at for query, at in self._asked.items() if now < at + BRIEF_SECONDS}
        if len(self._asked) >= self._cheap + cores / _CORES_PER_PLAN:
            return None
        query = self._crowd.popitem()[0]
        self._asked[query] = now
        return query
