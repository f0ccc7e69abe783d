"""The last hour of wait and run times, from differences of the queues' histograms."""

from collections import deque
from collections.abc import Iterable
from typing import Final, NamedTuple

from pgwlm.wlm.queues.histogram import BOUNDS, Histogram
from pgwlm.wlm.queues.queue import QueueState

STEP_SECONDS: Final = 10
STEPS: Final = 3600 // STEP_SECONDS
RECENT_STEPS: Final = 60 // STEP_SECONDS


class Point(NamedTuple):
    """The statements that ended in the `seconds` before `time`."""

    time: float
    seconds: float
    ended: int
    wait_p50: float | None
    wait_p95: float | None
    run_p50: float | None
    run_p95: float | None


class _Totals:
    def __init__(self, histogram: Histogram) -> None:
        self.counts = histogram.counts.copy()
        self.total = histogram.total


class _Mark(NamedTuple):
    time: float
    wait: _Totals
    run: _Totals


class _Track:
    def __init__(self, queue: QueueState, began: float) -> None:
        self.queue = queue
        self.points: deque[Point] = deque(maxlen=STEPS)
        nothing = _Totals(Histogram())
        self.marks = deque([_Mark(began, nothing, nothing)], maxlen=RECENT_STEPS)

    def last_minute(self, now: float) -> Point:
        mark = self.marks[0]
        ended, *wait = _summary(self.queue.wait_seconds, mark.wait)
        _, *run = _summary(self.queue.execution_seconds, mark.run)
        return Point(round(now, 1), round(now - mark.time, 1), ended, *wait, *run)


class History:
    """Times are seconds since the epoch."""

    def __init__(self, now: float) -> None:
        self._tracks: dict[str, _Track] = {}
        self._recorded_at = now

    def record(self, queues: Iterable[QueueState], now: float) -> None:
        self._tracks = {queue.name: self._track(queue) for queue in queues}
        self._recorded_at = now
        for track in self._tracks.values():
            queue = track.queue
            track.points.append(track.last_minute(now))
            track.marks.append(
                _Mark(now, _Totals(queue.wait_seconds), _Totals(queue.execution_seconds))
            )

    def points(self, queue: QueueState) -> list[Point]:
        return list(self._track(queue).points)

    def last_minute(self, queue: QueueState, now: float) -> Point:
        return self._track(queue).last_minute(now)

    def _track(self, queue: QueueState) -> _Track:
        track = self._tracks.get(queue.name)
        # A queue that one reload removed and the next put back counts from zero again.
        if track is None or track.queue is not queue:
            return _Track(queue, self._recorded_at)
        return track


def _summary(histogram: Histogram, before: _Totals) -> tuple[int, float | None, float | None]:
    counts = [now - then for now, then in zip(histogram.counts, before.counts, strict=True)]
    total = histogram.total - before.total
    return sum(counts), quantile(0.5, counts, total), quantile(0.95, counts, total)


def quantile(share: float, counts: list[int], total: float) -> float | None:
    """Estimated as Prometheus does, but never more than the values' sum allows."""
    size = sum(counts)
    if size == 0:
        return None
    rank = share * size
    estimate = lower = 0.0
    for count, upper in zip(counts, [*BOUNDS, BOUNDS[-1]], strict=True):
        if rank <= count:
            estimate = lower + (upper - lower) * rank / count
            break
        rank -= count
        lower = upper
    # So statements that never waited show 0, and not most of the first bucket.
    return round(min(estimate, total / max(1.0, (1 - share) * size)), 5)
