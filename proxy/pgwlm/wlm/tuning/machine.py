"""A server on a virtual clock, whose cores are shared evenly among runnable processes."""

from heapq import heappop, heappush
from typing import Final

from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.tuning.demand import pace
from pgwlm.wlm.tuning.history import Record, Server

_SPELL: Final = 0.1  # work and rest alternate in spells of at least this, so samples see both
_MOST_SPELLS: Final = 16
_LEVELS: Final = frozenset(
    {"parallel_workers", "blocking_count", "cpu_skew", "io_skew", "query_memory_mb"}
)


class Job:
    """One run of a statement."""

    def __init__(self, connection: int, record: Record, workers: int, now: float) -> None:
        self.connection = connection
        self.record = record
        self.workers = workers
        self.width = 1 + (record.width - 1) * workers / record.workers if workers else 1.0
        self.began = now
        self.spells = max(1, min(int(min(record.work, record.rest) / _SPELL), _MOST_SPELLS))
        self.spells_done = 0  # each is some rest, then some work
        self.computing = False
        self.since = now  # this rest, by the clock; or this work, by `Machine.given`
        self.over = False


class Machine:
    def __init__(self, server: Server, now: float) -> None:
        self.now = now
        self.given = 0.0  # the core time that a process which never rests has had
        self._cores = server.cores
        self._free_workers = server.parallel_workers
        self._runnable = 0.0
        self._serial = 0
        self._computing: list[tuple[float, int, Job]] = []  # until `given` is this
        self._resting: list[tuple[float, int, Job]] = []

    def start(self, connection: int, record: Record, most_workers: int) -> Job:
        workers = min(record.workers, most_workers, self._free_workers)
        self._free_workers -= workers
        job = Job(connection, record, workers, self.now)
        self._begin_spell(job)
        return job

    def end(self, job: Job) -> None:
        job.over = True
        self._free_workers += job.workers
        if job.computing:
            self._runnable -= job.width

    def next_change(self) -> float:
        return min(self._next_wake(), self._next_work_done())

    def advance(self, to: float) -> None:
        """No further than `next_change`."""
        self.given += (to - self.now) * pace(self._runnable, self._cores)
        self.now = to

    def change(self) -> Job | None:
        """Make the change that is due. Returns the job, if it has done all its work."""
        if self._next_wake() <= self._next_work_done():
            self._compute(heappop(self._resting)[2])
            return None
        job = heappop(self._computing)[2]
        job.computing = False
        self._runnable -= job.width
        job.spells_done += 1
        if job.spells_done == job.spells:
            return job
        self._begin_spell(job)
        return None

    def sample(self, job: Job) -> dict[str, float]:
        """The metrics that were recorded for the statement, as far as it has come."""
        record = job.record
        if record.peaks is None:
            return {}
        rest, work = record.rest / job.spells, record.work / job.width / job.spells
        into = rest + self.given - job.since if job.computing else self.now - job.since
        done = (job.spells_done + into / max(rest + work, 1e-9)) / job.spells
        measured = {
            name: peak if name in _LEVELS else peak * done for name, peak in record.peaks.items()
        }
        measured["parallel_workers"] = float(job.workers)
        if "query_cpu_time" in measured and self.now > job.began:
            usage = measured["query_cpu_time"] / (self.now - job.began)
            measured["query_cpu_usage_percent"] = 100 * usage
        return measured

    def _begin_spell(self, job: Job) -> None:
        if job.record.rest > 0:
            job.since = self.now
            self._serial += 1
            heappush(self._resting, (self.now + job.record.rest / job.spells, self._serial, job))
        else:
            self._compute(job)

    def _compute(self, job: Job) -> None:
        job.computing = True
        job.since = self.given
        self._runnable += job.width
        self._serial += 1
        until = self.given + job.record.work / job.width / job.spells
        heappush(self._computing, (until, self._serial, job))

    def _next_wake(self) -> float:
        return _first_key(self._resting)

    def _next_work_done(self) -> float:
        until = _first_key(self._computing)
        if until == NEVER:
            return NEVER
        return self.now + max(0.0, until - self.given) / pace(self._runnable, self._cores)


def _first_key(heap: list[tuple[float, int, Job]]) -> float:
    while heap:
        key, _, job = heap[0]
        if not job.over:
            return key
        heappop(heap)
    return NEVER
