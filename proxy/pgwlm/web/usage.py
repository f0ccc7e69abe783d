"""Who has been keeping the server busy, from a look at the running statements every second."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Final, NamedTuple

from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import RUNNING

WINDOW_SECONDS: Final = 30
MAX_LABEL: Final = 200


class Who(NamedTuple):
    user: str
    queue: str
    end_user: str = ""  # the person behind a BI tool's shared login


def who(query: Query) -> Who:
    return Who(query.user, query.queue_name, query.statement.tags.get("user", "")[:MAX_LABEL])


class Usage:
    def __init__(self) -> None:
        self._looks: deque[Counter[Who]] = deque()
        self._sum: Counter[Who] = Counter()

    def look(self, live: Iterable[Query]) -> None:
        # A statement that waits for a lock costs the server nothing: it is a victim.
        seen = Counter(
            who(query) for query in live if query.state == RUNNING and not query.run.blocked_by
        )
        self._looks.append(seen)
        self._sum += seen
        if len(self._looks) > WINDOW_SECONDS:
            self._sum -= self._looks.popleft()

    def averages(self) -> dict[Who, float]:
        """How many statements each had running, on average."""
        return {key: count / len(self._looks) for key, count in self._sum.items()}
