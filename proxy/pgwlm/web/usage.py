"""Who has been keeping the server busy.

A look every second finds the long statements. It would miss brief ones, so the start of every
statement is counted from the totals instead.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Final, NamedTuple

from pgwlm.sql.statement import Statement
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import RUNNING
from pgwlm.wlm.totals import BRIEF_SECONDS, Totals

WINDOW_SECONDS: Final = 30
MAX_LABEL: Final = 200


class Who(NamedTuple):
    user: str
    queue: str
    end_user: str = ""  # the person behind a BI tool's shared login


def who(user: str, queue: str, statement: Statement) -> Who:
    return Who(user, queue, statement.tags.get("user", "")[:MAX_LABEL])


class Usage:
    def __init__(self) -> None:
        self._looks: deque[dict[Who, float]] = deque(maxlen=WINDOW_SECONDS)

    def look(self, live: Iterable[Query], totals: Totals, now: float) -> None:
        seen: defaultdict[Who, float] = defaultdict(float)
        for query in live:
            # A statement that waits for a lock costs the server nothing: it is a victim.
            busy = query.state == RUNNING and not query.run.blocked_by
            if busy and query.execution_time(now) > BRIEF_SECONDS:
                seen[who(query.user, query.queue_name, query.statement)] += 1
        for user, queue, statement, seconds in totals.take_brief():
            seen[who(user, queue, statement)] += seconds
        self._looks.append(seen)

    def averages(self) -> dict[Who, float]:
        """How many statements each had running, on average."""
        sums: defaultdict[Who, float] = defaultdict(float)
        for seen in self._looks:
            for key, seconds in seen.items():
                sums[key] += seconds
        return {key: seconds / len(self._looks) for key, seconds in sums.items()}
