"""What the HTTP side reads from the rest of the proxy."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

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


class Monitor(Protocol):
    @property
    def connected(self) -> bool: ...
    @property
    def unwanted_standby(self) -> bool: ...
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


@dataclass(frozen=True, slots=True)
class Parts:
    manager: WorkloadManager
    listener: Listener
    monitor: Monitor
    store: Store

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
