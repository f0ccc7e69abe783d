"""Turns readings of a backend and its workers into one statement's metrics. No I/O.

The kernel counts per process, and a backend has run other statements before this one. So the
statement is given what the counters gain while it is watched, plus an estimate for its head: the
moment between its start and its first reading. A worker serves one statement, and counts whole.

Every `elapsed` is the statement's execution time, which stands still between a cursor's fetches.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Final, NamedTuple

from pgwlm.wlm.queues.rule_set import MEGABYTE

_LONGEST_RATE_WINDOW: Final = 0.25
_LOGIN_CPU: Final = 0.03
_FILE_TIME_RESOLUTION: Final = 1.0
_FEWEST_LOOKS: Final = 5  # before sampled wait states say anything about a ratio
_LEAST_CPU: Final = 1.0  # with less to share, a skew is only the scheduler's noise
_LEAST_READ: Final = 32 * MEGABYTE


class Doing(IntEnum):
    """What a process was doing when pg_stat_activity was read."""

    RESTING = 0  # asleep, or waiting for its client, another process or the WAL
    COMPUTING = 1  # on a CPU, or in line for one
    READING = 2
    CONTENDING = 3  # for a lightweight lock, or for other I/O
    BLOCKED = 4
    HIDDEN = 5  # from a role without pg_monitor
    CALLING = 6  # waiting for someone who can't be named: in an extension, or for a buffer pin


RUNNABLE: Final = frozenset({Doing.COMPUTING, Doing.READING, Doing.CONTENDING})


class Counters(NamedTuple):
    """One process, by the kernel's account."""

    cpu: float
    read: int | None
    private: int = 0
    shared: int = 0  # the dynamic shared memory that it has mapped


class TempFile(NamedTuple):
    size: int
    age: float  # since it was last written


class _Skew:
    """How unevenly the processes of the latest parallel step have shared some work."""

    def __init__(self) -> None:
        self.total = 0.0
        self._shares: dict[int, float] = {}

    def next_step(self) -> None:
        self._shares = {}

    def add(self, pid: int, amount: float) -> None:
        self.total += amount
        self._shares[pid] = self._shares.get(pid, 0.0) + amount

    def ratio(self, least: float) -> float | None:
        """The busiest over the mean, once there has been `least` work to share."""
        shares = self._shares.values()
        if len(shares) <= 1:
            return 1.0
        work = sum(shares)
        return max(shares) * len(shares) / work if work >= least else None


class WaitMeter:
    """What wait states alone can tell."""

    def __init__(self, pid: int) -> None:
        self.workers: frozenset[int] = frozenset()
        self.had_workers = False
        self._pid = pid
        self._elapsed = 0.0
        self._watched = 0.0
        self._looks = 0
        self._was_blocked: bool | None = None
        self._blocked = 0.0
        self._cpu = _Skew()
        self._reads = _Skew()

    def look(
        self, elapsed: float, group: Mapping[int, Doing], cpu_share: float, longest_gap: float
    ) -> None:
        """`cpu_share` is how much of a core each computing process on the server can have."""
        span = min(elapsed - self._elapsed, longest_gap)
        self._elapsed = elapsed
        self._watched += span
        self._looks += 1
        workers = frozenset(group) - {self._pid}
        if workers.isdisjoint(self.workers) and workers != self.workers:
            self._cpu.next_step()
            self._reads.next_step()
        self.workers = workers
        self.had_workers = self.had_workers or bool(workers)
        blocked = Doing.BLOCKED in group.values()
        before = blocked if self._was_blocked is None else self._was_blocked
        self._blocked += span * (before + blocked) / 2  # a change came halfway, on average
        self._was_blocked = blocked
        for pid, doing in group.items():
            self._cpu.add(pid, span * cpu_share if doing is Doing.COMPUTING else 0.0)
            self._reads.add(pid, float(doing is Doing.READING))

    def metrics(self, estimate_cpu: bool, estimate_reads: bool) -> dict[str, float | None]:
        found: dict[str, float | None] = {
            "query_blocked_time": self._blocked,
            "parallel_workers": float(len(self.workers)),
        }
        if estimate_cpu:
            found["query_cpu_time"] = self._cpu.total
            if self._looks >= _FEWEST_LOOKS and self._watched > 0:
                found["query_cpu_usage_percent"] = 100 * self._cpu.total / self._watched
                found["cpu_skew"] = self._cpu.ratio(_LEAST_CPU)
        if estimate_reads:
            found["io_skew"] = self._reads.ratio(least=2 * _FEWEST_LOOKS)
        return found


class _Head:
    """What the backend used between the statement's start and its first reading."""

    def __init__(
        self, elapsed: float, first: Counters, earlier: Counters | None, busy: float
    ) -> None:
        self._seconds = elapsed
        self._first = first
        self._most_cpu = max(0.0, first.cpu - (earlier.cpu if earlier else 0.0))
        self._most_read = max(0, (first.read or 0) - (earlier.read or 0 if earlier else 0))
        self.cpu = min(self._most_cpu, elapsed * busy)
        self.read = 0.0
        self.settled = False
        # A backend that has had time for nothing else has read only for this statement.
        if earlier is None and first.cpu <= self.cpu + _LOGIN_CPU:
            self.read = self._most_read

    def refine(self, elapsed: float, later: Counters) -> None:
        """Assume that the statement began at the pace that it has kept since."""
        window = elapsed - self._seconds
        if self.settled or window <= 0:
            return
        scale = self._seconds / window
        self.cpu = min(self._most_cpu, self._seconds, (later.cpu - self._first.cpu) * scale)
        paced = ((later.read or 0) - (self._first.read or 0)) * scale
        self.read = max(self.read, min(self._most_read, paced))
        self.settled = window >= min(self._seconds, _LONGEST_RATE_WINDOW)


class ProcessMeter:
    """What the kernel's counters tell."""

    def __init__(
        self,
        pid: int,
        elapsed: float,
        attempt: int,
        first: Counters,
        earlier: Counters | None,
        busy: float,
    ) -> None:
        """`earlier` is the backend's last reading before the statement, if it has one.

        `busy` is the share of a core that it seems to be using now.
        """
        self._pid = pid
        self._elapsed = elapsed
        self._attempt = attempt
        self._head = _Head(elapsed, first, earlier, busy)
        self._paced = False
        self._last = {pid: first}
        self._cpu = _Skew()
        self._reads = _Skew()

    def count(self, elapsed: float, attempt: int, group: Mapping[int, Counters]) -> None:
        last, leader = self._last, group[self._pid]
        stayed = len(group.keys() & last.keys())
        if stayed == 1 and max(len(group), len(last)) > 1:
            self._cpu.next_step()
            self._reads.next_step()
        for pid, counters in group.items():
            before = last.get(pid, _UNBORN)
            cpu = max(0.0, counters.cpu - before.cpu)
            share = 1.0
            if pid == self._pid and attempt != self._attempt and cpu > 0:
                # Between two fetches the backend may have run other statements.
                share = min(1.0, (elapsed - self._elapsed) / cpu)
            self._cpu.add(pid, cpu * share)
            self._reads.add(pid, max(0, (counters.read or 0) - (before.read or 0)) * share)
        if elapsed == self._elapsed and not self._paced:
            # So far the workers have counted from their start, and the leader only from now.
            self._cpu.next_step()
            self._reads.next_step()
        if attempt != self._attempt:
            self._head.settled = True
        self._head.refine(elapsed, leader)
        self._paced = self._paced or elapsed > self._elapsed
        self._elapsed, self._attempt, self._last = elapsed, attempt, dict(group)

    def metrics(self, count_reads: bool) -> dict[str, float | None]:
        cpu = self._head.cpu + self._cpu.total
        group = self._last.values()
        memory = sum([each.private for each in group]) + max([each.shared for each in group])
        found: dict[str, float | None] = {
            "query_cpu_time": cpu,
            "query_memory_mb": memory / MEGABYTE,
        }
        if self._paced:
            found["cpu_skew"] = self._cpu.ratio(_LEAST_CPU)
            found["query_cpu_usage_percent"] = 100 * cpu / self._elapsed
        if count_reads:
            found["query_blocks_read"] = (self._head.read + self._reads.total) / MEGABYTE
            found["io_skew"] = self._reads.ratio(_LEAST_READ) if self._paced else None
        return found


_UNBORN: Final = Counters(0.0, 0)


class SpillMeter:
    """The sum of the largest size seen of each temporary file, which log_temp_files agrees with."""

    def __init__(self) -> None:
        self._bytes = 0
        self._sizes: dict[str, int] = {}
        self._attempt = -1

    def weigh(
        self,
        attempt: int,
        running_for: float,
        files: Mapping[str, TempFile],
        earlier: Mapping[str, TempFile],
    ) -> None:
        """`earlier` is the backend's last listing, which may have been for another statement."""
        sizes = {}
        for name, file in files.items():
            before = self._sizes.get(name)
            if before is None and attempt != self._attempt and _is_older(file, running_for):
                before = file.size
            if before is None and name in earlier:
                before = file.size  # it belongs to another open cursor
            self._bytes += max(0, file.size - (before or 0))
            sizes[name] = max(file.size, before or 0)
        self._sizes, self._attempt = sizes, attempt

    def metrics(self, some_unseen: bool) -> dict[str, float | None]:
        """With files that may have gone unseen, an empty listing says nothing."""
        known = self._bytes > 0 or not some_unseen
        return {"query_temp_blocks_to_disk": self._bytes / MEGABYTE if known else None}


def _is_older(file: TempFile, running_for: float) -> bool:
    return file.age > running_for + _FILE_TIME_RESOLUTION


def count_blocked(blockers: Mapping[int, tuple[int, ...]]) -> dict[int, int]:
    """How many backends wait behind each one, directly or through others."""
    bits = {pid: 1 << position for position, pid in enumerate(blockers)}
    behind: dict[int, int] = {}
    # The end of a line has the most blockers, so this order usually settles in one pass.
    unsettled = sorted(blockers, key=lambda pid: len(blockers[pid]))
    pending = set(unsettled)
    while unsettled:
        waiter = unsettled.pop()
        pending.remove(waiter)
        line = behind.get(waiter, 0) | bits[waiter]
        for blocker in blockers[waiter]:
            known = behind.get(blocker, 0)
            if line & ~known:
                behind[blocker] = known | line
                if blocker in blockers and blocker not in pending:
                    pending.add(blocker)
                    unsettled.append(blocker)
    return {pid: (line & ~bits.get(pid, 0)).bit_count() for pid, line in behind.items()}
