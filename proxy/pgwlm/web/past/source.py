"""What a report is made from. Rows have the names and units of the columns in schema wlm."""

import math
from dataclasses import dataclass
from typing import Final, Protocol

from pgwlm.web.findings import Json

MOST_COSTS: Final = 10
MOST_RULES: Final = 50
MOST_DELAYS: Final = 500
MOST_MINUTES: Final = 10
_MOST_STEPS: Final = 180
_STEP_MINUTES: Final = (1, 2, 5, 10, 15, 30, 60, 120, 360, 1440)


@dataclass(frozen=True, slots=True)
class Period:
    """Whole minutes, as seconds since 1970. The other fields narrow costs and statements."""

    since: float
    until: float
    queue: str | None = None
    user: str | None = None
    fingerprint: int | None = None

    @classmethod
    def around(cls, since: float, until: float) -> "Period":
        return cls(since // 60 * 60, math.ceil(until / 60) * 60)

    @property
    def step(self) -> int:
        least = (self.until - self.since) / 60 / _MOST_STEPS
        return 60 * next((each for each in _STEP_MINUTES if each >= least), math.ceil(least))


class Source(Protocol):
    name: str

    async def notes(self, period: Period) -> list[str]:
        """What is missing from the period."""

    async def steps(self, period: Period) -> list[Json]:
        """Each queue's totals for each step of the period, in order of time."""

    async def spreads(self, period: Period, of: str) -> list[Json]:
        """Each queue's histogram of "wait" or "run": `buckets`, `counts` and `sums`."""

    async def delays(self, period: Period) -> list[Json]:
        """What each culprit cost the period's queue in each step: the largest, in any order."""

    async def worst_minutes(self, period: Period, culprits: list[str]) -> list[Json]:
        """The `causes` and `example` of those culprits' minutes in the queue, the worst first."""

    async def costs(self, period: Period) -> tuple[list[Json], list[Json]]:
        """The fingerprints, and the users, with the most run time."""

    async def slowest(self, period: Period, count: int) -> list[int]:
        """Ids, with at most one a minute for each fingerprint and user."""

    async def rule_actions(self, period: Period) -> list[Json]:
        """Counts by queue, rule and action."""

    async def statements(self, ids: list[int]) -> dict[int, Json]:
        """Those of them that are known."""

    async def events(self, query_id: int) -> Json:
        """A statement's `causes`, `hops` and `rules`."""
