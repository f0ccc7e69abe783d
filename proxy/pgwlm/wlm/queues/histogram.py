"""A histogram of seconds, kept as plain counters."""

from bisect import bisect_left
from typing import Final

_LOWEST: Final = 0.001  # where most values land
BOUNDS: Final = [
    _LOWEST, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0,
]  # fmt: skip


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # not cumulative; the last is the overflow
        self.total = 0.0

    def add(self, seconds: float) -> None:
        bucket = 0 if seconds <= _LOWEST else bisect_left(BOUNDS, seconds)
        self.counts[bucket] = self.counts[bucket] + 1  # compiled, `+=` would be a generic call
        self.total += seconds
