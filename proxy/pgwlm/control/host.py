"""Cores and free memory, from the text of the server's /proc and control group files. No I/O."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

SCARCE_MEMORY: Final = 0.1  # as a share of the machine's memory, or of a control group's limit
SHORT_OF_MEMORY: Final = (
    "the server has less than a tenth of its memory available, so automatic queues run one heavy"
    " statement at a time. Set memory_guard = false if that memory is only a cache."
)


class Host(NamedTuple):
    cores: int | None = None
    memory_pressure: bool = False


def describe_host(rows: Iterable[tuple[str, str, str | None]]) -> Host:
    """Each row is a directory, the name of a file in it, and its content if it exists."""
    directories: dict[str, dict[str, str]] = {}
    for directory, name, content in rows:
        if content:
            directories.setdefault(directory, {})[name] = content.strip()
    cores = [count for files in directories.values() if (count := _cores(files))]
    free = [_free_share(files) for files in directories.values()]
    return Host(min(cores, default=None), min(free, default=1.0) < SCARCE_MEMORY)


def _cores(files: Mapping[str, str]) -> int | None:
    if "cpus" in files:
        spans = [span.split("-") for span in files["cpus"].split(",")]
        return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    first_version = f"{files.get('cpu.cfs_quota_us')} {files.get('cpu.cfs_period_us')}"
    quota, period = files.get("cpu.max", first_version).split()
    return math.ceil(int(quota) / int(period)) if quota.isdigit() else None


def _free_share(files: Mapping[str, str]) -> float:
    if "meminfo" in files:
        machine = _numbers(files["meminfo"])
        if "MemAvailable" not in machine:
            return 1.0
        # ZFS's cache fills the memory and gives it back on demand, yet doesn't count as available.
        arc = dict(re.findall(r"(?m)^(size|c_min) +\d+ +(\d+)", files.get("arcstats", "")))
        spare = max(0, int(arc.get("size", 0)) - int(arc.get("c_min", 0))) // 1024
        return (machine["MemAvailable"] + spare) / machine["MemTotal"]
    limit = files.get("memory.max") or files.get("memory.limit_in_bytes", "")
    used = files.get("memory.current") or files.get("memory.usage_in_bytes", "")
    if not (limit.isdigit() and used.isdigit() and int(limit)):
        return 1.0
    # A database fills its limit with page cache, which the kernel gives back on demand.
    stat = _numbers(files.get("memory.stat", ""))
    cache = sum(stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file"))
    return 1 - (int(used) - cache) / int(limit)


def _numbers(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+):? +(\d+)", text)}
