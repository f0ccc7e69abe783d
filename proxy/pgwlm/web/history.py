"""The last hour of wait and run times, from differences of the queues' histograms."""

from collections import deque
from collections.abc import Iterable
from typing import Final, NamedTuple

from pgwlm.wlm.queues.histogram import Histogram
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


class _Mark(NamedTuple):
    time: float
    wait: Histogram
    run: Histogram


class _Track:
    def __init__(self, queue: QueueState, began: float) -> None:
        self.queue = queue
        self.points: deque[Point] = deque(maxlen=STEPS)
        nothing = Histogram()
        self.marks = deque([_Mark(began, nothing, nothing)], maxlen=RECENT_STEPS)

    def last_minute(self, now: float) -> Point:
        mark = self.marks[0]
        wait = self.queue.wait_seconds.since(mark.wait)
        run = self.queue.execution_seconds.since(mark.run)
        figures = (wait.quantile(0.5), wait.quantile(0.95), run.quantile(0.5), run.quantile(0.95))
        return Point(round(now, 1), round(now - mark.time, 1), sum(wait.counts), *figures)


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
                _Mark(now, queue.wait_seconds.copy(), queue.execution_seconds.copy())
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
