"""What the HTTP side reads from the rest of the proxy."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pgwlm.session.pools import Pools
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.queue import QueueState

SLICE_SECONDS = 0.001


class Listener(Protocol):
    @property
    def accepting(self) -> bool: ...
    @property
    def connections(self) -> int: ...
    @property
    def refused_logins(self) -> Mapping[str, int]: ...
    @property
    def pools(self) -> Pools: ...


class Monitor(Protocol):
    @property
    def connected(self) -> bool: ...
    @property
    def refused(self) -> bool: ...
    @property
    def server_version(self) -> int | None: ...
    @property
    def cores(self) -> int: ...
    @property
    def cores_source(self) -> str: ...
    @property
    def cpu_priority(self) -> str: ...
    @property
    def throttles(self) -> list[str]: ...
    @property
    def why_unready(self) -> str: ...
    @property
    def samples(self) -> int: ...
    @property
    def failures(self) -> int: ...
    @property
    def sample_seconds(self) -> float: ...


class Store(Protocol):
    @property
    def available(self) -> bool: ...
    @property
    def lost(self) -> int: ...
    async def flush(self) -> None: ...
    @property
    def problem(self) -> str: ...
    def refresh(self, done: Callable[[], None]) -> None: ...


class Reloads:
    """Why the last reload was refused, if it was."""

    def __init__(self) -> None:
        self.refused_at = 0.0  # since 1970
        self.error = ""

    def note(self, error: str = "") -> None:
        self.refused_at, self.error = time.time() if error else 0.0, error


@dataclass(frozen=True, slots=True)
class Parts:
    manager: WorkloadManager
    listener: Listener
    monitor: Monitor
    store: Store
    rivals: Callable[[], list[str]] = list  # a warning for each primary besides the one in use
    reloads: Reloads = field(default_factory=Reloads)

    def queues(self) -> list[QueueState]:
        """The policy's queues, then the superuser queue and the short lane."""
        return [*self.manager.queues.values(), self.manager.lane]


class Pacer:
    """Cuts a long job into slices, between which clients' queries get the event loop."""

    def __init__(self) -> None:
        self._slice_ends = time.perf_counter() + SLICE_SECONDS

    async def breathe(self) -> None:
        if time.perf_counter() >= self._slice_ends:
            # A timer, not sleep(0): a query takes several turns of the loop, and would
            # otherwise wait for one slice at each.
            await asyncio.sleep(SLICE_SECONDS)
            self._slice_ends = time.perf_counter() + SLICE_SECONDS


async def json_in_slices(document: Mapping[str, object]) -> str:
    """Encodes the items of the document's lists one by one: together they may take a while."""
    pacer = Pacer()
    members = []
    for key, value in document.items():
        if isinstance(value, list):
            items = []
            for item in value:
                await pacer.breathe()
                items.append(json.dumps(item))
            members.append(f'"{key}": [{", ".join(items)}]')
        else:
            members.append(f'"{key}": {json.dumps(value)}')
    return f"{{{', '.join(members)}}}"
