"""Gives heavy statements less of the CPU, where the proxy shares a host with the server."""

import asyncio
import ctypes
import logging
import os
import struct
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from pgwlm.control.channel import Channel
from pgwlm.control.cpu_shares import NICEST, Guarantee, Heavy, Usage, niceness
from pgwlm.control.host import Host, describe_host
from pgwlm.wlm.auto.predictor import BRIEF_SECONDS, TINY_SECONDS, Predictor
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.priority import CRITICAL

log = logging.getLogger(__name__)

_ACCOUNTING_SECONDS: Final = 0.1
_CLOCK_SLACK: Final = 1.0
_AUTOGROUP_PAUSE: Final = 0.1  # without CAP_SYS_ADMIN, the kernel takes one change in this time
_MOST_TRIES: Final = 30
_LONG_SLICE: Final = 5_000_000  # nanoseconds; the kernel's own is at most 3 ms
_SCHED_SETATTR: Final = {"x86_64": 314, "aarch64": 274}.get(os.uname().machine)  # not in `os`
_LIBC: Final = ctypes.CDLL(None)

_OWN_AGE: Final = """
    SELECT date_part('epoch', clock_timestamp() - backend_start)
    FROM pg_stat_get_activity(pg_backend_pid())"""


class _Process(NamedTuple):
    """Equal only for the same process: a pid that is used again has another start."""

    pid: int
    name: str
    parent: int
    session: int
    start_ticks: int


def _find(pid: int) -> _Process | None:
    try:
        stat = Path(f"/proc/{pid}/stat").read_text("utf-8", "replace")
    except OSError:
        return None
    name, _, rest = stat.partition(" (")[2].rpartition(") ")
    fields = rest.split()
    return _Process(pid, name, int(fields[1]), int(fields[3]), int(fields[19]))


class _Look(NamedTuple):
    at: float
    ran: float  # seconds on a core, ever
    runnable: bool

    def since(self, earlier: "_Look") -> Usage:
        ran = max(0.0, self.ran - earlier.ran)
        return Usage(ran, max(0.0, self.at - earlier.at - ran) if self.runnable else 0.0)


def _look_at(pid: int, now: float) -> _Look:
    """The kernel's own count of waiting lags for just the process that it starves."""
    try:
        ran = Path(f"/proc/{pid}/schedstat").read_bytes().split()[0]
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except (OSError, IndexError):
        return _Look(now, 0.0, False)
    return _Look(now, int(ran) / 1e9, state == b"R")


def _autogroup(process: _Process) -> Path | None:
    """The kernel weighs sessions first, so nice alone does nothing between two backends."""
    path = Path(f"/proc/{process.pid}/autogroup")
    return path if process.session == process.pid and path.exists() else None


def _set_nice(pid: int, nice: int, slice_: int) -> None:
    """Since Linux 6.12, a process that wakes need not wait out a slice longer than its own."""
    os.setpriority(os.PRIO_PROCESS, pid, nice)
    if _SCHED_SETATTR is not None:
        wanted = struct.pack("IIQiIQQQ", 48, os.sched_getscheduler(pid), 0, nice, 0, slice_, 0, 0)
        _LIBC.syscall(_SCHED_SETATTR, pid, wanted, 0)


@dataclass(slots=True)
class _Reniced:
    process: _Process
    own_nice: int
    group_nice: int
    steps: int | None = 0  # above those; None while a change is half made

    @classmethod
    def of(cls, process: _Process) -> "_Reniced":
        group = _autogroup(process)
        group_nice = group.read_text("ascii").split()[-1:] if group else []
        own_nice = os.getpriority(os.PRIO_PROCESS, process.pid)
        return cls(process, own_nice, int(group_nice[0]) if group_nice else 0)

    def shift(self, steps: int) -> None:
        if _find(self.process.pid) != self.process:
            raise ProcessLookupError
        self.steps = None
        _set_nice(self.process.pid, min(NICEST, self.own_nice + steps), _LONG_SLICE if steps else 0)
        if group := _autogroup(self.process):
            group.write_text(str(min(NICEST, self.group_nice + steps)), "ascii")
        self.steps = steps


class CpuPriority:
    def __init__(self, predictor: Predictor) -> None:
        self.verdict = "is off"
        self._predictor = predictor
        self._postmaster: int | None = None
        self._reniced: dict[int, _Reniced] = {}
        self._guarantee = Guarantee[Query]()
        self._looks: dict[int, _Look] = {}
        self._accounted_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._reniced)

    @property
    def attached(self) -> bool:
        return self._postmaster is not None

    def read_host(self) -> Host:
        """The server's cores, from here. Timing can't count them, since niced work gives way."""
        try:
            cpus = ",".join(map(str, os.sched_getaffinity(self._postmaster or 0)))
            group = Path(f"/proc/{self._postmaster}/cgroup").read_text("utf-8").rpartition(":")[2]
        except OSError:
            return Host()
        rows = [("/proc", "cpus", cpus)]
        for limit in [
            each / "cpu.max" for each in Path(f"/sys/fs/cgroup{group.strip()}/_").parents
        ]:
            with suppress(OSError):
                rows.append((str(limit.parent), limit.name, limit.read_text("ascii")))
        return describe_host(rows)

    async def attach(self, channel: Channel, asked_for: bool) -> None:
        """Find the server among this host's processes, and try renicing the control backend."""
        ((age,),) = await channel.fetch(_OWN_AGE)
        self.detach()
        process = _find(channel.pid)
        if process is None or not _is_backend(process, age):
            obstacle = (
                "the server's processes are not on this host. Run pgwlm on the server's host,"
                " in the same PID namespace"
            )
        elif not await _can_restore(process):
            obstacle = (
                "pgwlm may not lower and restore the priority of the server's processes. Run it"
                " as root, or as the server's user with CAP_SYS_NICE"
            )
        else:
            obstacle, self._postmaster = "", process.parent
        verdict = f"has no effect: {obstacle}." if obstacle else "is on"
        if verdict != self.verdict:
            self.verdict = verdict
            level = logging.WARNING if obstacle and asked_for else logging.INFO
            log.log(level, "--cpu-priority %s", verdict)

    def detach(self) -> None:
        self._postmaster = None

    def turn_off(self) -> None:
        self.verdict = "is off"

    def adjust(
        self,
        processes: Mapping[Query, Collection[int]],
        needed: Collection[int],
        cores: int,
        computing: int,
        now: float,
    ) -> None:
        """Renice each heavy statement's processes, and restore all others.

        A backend in `needed` is left alone, because slowing it would slow those that wait for it.
        So are all while a core is free: that would help nobody, and cost large results a fifth.
        """
        stretch = max(1.0, computing / cores)
        heavy = {
            query: Heavy(seconds, query.priority)
            for query, pids in processes.items()
            if self.attached
            and (seconds := self._length(query, stretch, now)) * len(pids) >= BRIEF_SECONDS
        }
        if max(computing, sum([len(processes[query]) for query in heavy])) < cores:
            heavy = {}
        for pid in [pid for query in heavy for pid in processes[query] if pid not in self._looks]:
            self._looks[pid] = _look_at(pid, now)
        if now >= self._accounted_at + _ACCOUNTING_SECONDS:
            self._account({query: processes[query] for query in heavy}, cores, now)
        wanted = {
            pid: steps
            for query, steps in niceness(heavy).items()
            if query.client.pid not in needed and not self._guarantee.is_owed(query)
            for pid in processes[query]
        }
        for pid in [pid for pid in self._reniced if pid not in wanted]:
            self._shift(pid, 0)
        for pid, steps in wanted.items():
            self._shift(pid, steps)

    async def restore_all(self) -> None:
        for _ in range(_MOST_TRIES):
            self.adjust({}, (), 1, 0, time.monotonic())
            if not self._reniced:
                return
            await asyncio.sleep(_AUTOGROUP_PAUSE)

    def _length(self, query: Query, stretch: float, now: float) -> float:
        """0 for a statement that is never made nicer."""
        predictor, profile = self._predictor, self._predictor.profile(query)
        if query.home.observe or query.priority >= CRITICAL or (profile.sleeps and profile.runs):
            return 0.0
        untried = predictor.is_unknown(query) and now - query.since < TINY_SECONDS
        expected = 0.0 if untried else predictor.seconds(query)
        return max(expected, (now - query.since) / stretch)

    def _account(self, processes: Mapping[Query, Collection[int]], cores: int, now: float) -> None:
        before = self._looks
        self._looks = {pid: _look_at(pid, now) for pids in processes.values() for pid in pids}
        used = {}
        for query, pids in processes.items():
            each = [self._looks[pid].since(before[pid]) for pid in pids]
            used[query] = Usage(sum(it.ran for it in each), sum(it.waited for it in each))
        self._guarantee.account(used, now - self._accounted_at, cores)
        self._accounted_at = now

    def _shift(self, pid: int, steps: int) -> None:
        reniced = self._reniced.get(pid)
        if steps == (reniced.steps if reniced else 0):
            return
        try:
            if reniced is None:
                process = _find(pid)
                if process is None or process.parent != self._postmaster:
                    return
                reniced = self._reniced[pid] = _Reniced.of(process)
            reniced.shift(steps)
        except BlockingIOError:
            return  # the autogroup is tried again next time
        except OSError:  # it has exited
            steps = 0
        if steps == 0:
            self._reniced.pop(pid, None)


def _is_backend(process: _Process, age: float) -> bool:
    born = process.start_ticks / os.sysconf("SC_CLK_TCK")
    local_age = time.clock_gettime(time.CLOCK_BOOTTIME) - born
    return process.name in ("postgres", "postmaster") and abs(local_age - age) < _CLOCK_SLACK


async def _can_restore(process: _Process) -> bool:
    try:
        trial = _Reniced.of(process)
        with suppress(BlockingIOError):
            trial.shift(1)
        for _ in range(_MOST_TRIES):
            with suppress(BlockingIOError):
                trial.shift(0)
                return True
            await asyncio.sleep(_AUTOGROUP_PAUSE)
    except OSError:
        pass
    return False
