"""A histogram of seconds, fine enough that any percentile over 1 ms is right to within 5%."""

from bisect import bisect_left
from itertools import pairwise
from typing import Final

_LOWEST: Final = 0.001  # where most values land
_DECADE: Final = (
    1.0, 1.1, 1.2, 1.3, 1.45, 1.6, 1.8, 2.0, 2.25, 2.5, 2.75, 3.0,
    3.3, 3.6, 4.0, 4.5, 5.0, 5.5, 6.0, 6.6, 7.3, 8.0, 9.0,
)  # fmt: skip
_STEPS: Final = [round(step * 10.0**power, 6) for power in range(-3, 6) for step in _DECADE]

# Each bucket's upper bound. The history stores positions in this list, so it never changes.
BOUNDS: Final = [
    low + (high - low) * third / 3 for low, high in pairwise(_STEPS) for third in range(3)
]
# Prometheus keeps a series for each bucket, and so gets fewer.
PUBLISHED: Final = [_LOWEST, 0.0025, 0.005] + [each for each in _STEPS if 0.01 <= each <= 3600]


class Histogram:
    def __init__(self) -> None:
        self._lowest_count = 0
        self._lowest_sum = 0.0
        self._counts: dict[int, int] = {}
        self._sums: dict[int, float] = {}

    def add(self, seconds: float) -> None:
        if seconds <= _LOWEST:
            self._lowest_count += 1
            self._lowest_sum += seconds
        else:
            self.add_to(bisect_left(BOUNDS, seconds), 1, seconds)

    def add_to(self, bucket: int, count: int, seconds: float) -> None:
        """So many values, with that sum."""
        if bucket == 0:
            self._lowest_count += count
            self._lowest_sum += seconds
        elif count:
            self._counts[bucket] = self._counts.get(bucket, 0) + count
            self._sums[bucket] = self._sums.get(bucket, 0.0) + seconds

    def buckets(self) -> list[tuple[int, int, float]]:
        """The position, count and sum of each that has values, from the lowest."""
        found = [(at, self._counts[at], self._sums[at]) for at in sorted(self._counts)]
        return [(0, self._lowest_count, self._lowest_sum), *found] if self._lowest_count else found

    @property
    def counts(self) -> list[int]:
        return [self._lowest_count, *self._counts.values()]

    @property
    def total(self) -> float:
        return self._lowest_sum + sum(self._sums.values())

    def copy(self) -> "Histogram":
        other = Histogram()
        other.add_to(0, self._lowest_count, self._lowest_sum)
        other._counts, other._sums = self._counts.copy(), self._sums.copy()
        return other

    def since(self, earlier: "Histogram") -> "Histogram":
        """The values that were added after `earlier` was copied."""
        gained = Histogram()
        lowest = self._lowest_count - earlier._lowest_count
        gained.add_to(0, lowest, self._lowest_sum - earlier._lowest_sum)
        for at, count in self._counts.items():
            seconds = self._sums[at] - earlier._sums.get(at, 0.0)
            gained.add_to(at, count - earlier._counts.get(at, 0), seconds)
        return gained

    def quantile(self, share: float) -> float | None:
        """The mean of the bucket that it falls in, which can't be more than the highest value."""
        rank = share * sum(self.counts)
        for _, count, seconds in self.buckets():
            rank -= count
            if rank <= 0:
                return round(max(0.0, seconds / count), 6)
        return None

    def published(self) -> list[int]:
        """How many values are at most each of PUBLISHED, and then how many there are."""
        counts = [0] * (len(PUBLISHED) + 1)
        for at, count, _ in self.buckets():
            counts[bisect_left(PUBLISHED, BOUNDS[min(at, len(BOUNDS) - 1)])] += count
        for at in range(1, len(counts)):
            counts[at] += counts[at - 1]
        return counts
