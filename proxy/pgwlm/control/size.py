"""Counting the server's cores with no privilege, by timing a short spin on it.

The kernel puts a process that wakes on the least crowded core. Beside `busy` others on `cores`
cores, it therefore shares one with `busy // cores` of them, and loses that part of its time.
"""

import math
from collections import deque
from typing import Final, NamedTuple

from pgwlm.control.channel import Channel

_SPIN_SECONDS: Final = 0.05
_PAUSE: Final = 0.3  # between readings, until the count has held for _SETTLED_AFTER of them
_SETTLED_PAUSE: Final = 10.0
_SETTLED_AFTER: Final = 24
_KEPT: Final = 7  # for each number of busy backends
_FEWEST: Final = 4
_FEWEST_CORES: Final = 2  # other programs on the host can make any server look like one
_WORST_MISS: Final = math.log(2)  # one odd reading weighs no more than this

_BUSY: Final = """(
    SELECT count(*) FROM pg_stat_get_activity(NULL)
    WHERE state = 'active' AND wait_event IS NULL AND pid <> pg_backend_pid())"""
# A gap between two looks at the clock is time in which another process had the core.
_SPIN: Final = f"""
    DO $$ DECLARE
        before int := {_BUSY};
        began timestamptz := clock_timestamp();
        seen timestamptz := began;
        latest timestamptz;
        ran interval := '1 us';
    BEGIN
        WHILE seen < began + interval '{_SPIN_SECONDS} s' LOOP
            latest := clock_timestamp();
            ran := ran + least(latest - seen, interval '100 us');
            seen := latest;
        END LOOP;
        PERFORM pg_stat_clear_snapshot();
        PERFORM set_config('wlm.spin', concat_ws(' ', before, {_BUSY},
            date_part('epoch', seen - began) / date_part('epoch', ran)), false);
    END $$"""


class Reading(NamedTuple):
    busy: int  # other backends
    stretch: float  # the spin's time by the clock, over its time on a core


def best_fit(readings: list[Reading], guess: int) -> int:
    """Among counts that fit equally well, the middle one, whose readings will tell them apart."""
    ample = max(reading.busy for reading in readings) + 1
    misses = {
        cores: sum(
            min(_WORST_MISS, abs(math.log(stretch / (busy // cores + 1))))
            for busy, stretch in readings
        )
        for cores in range(1, ample + 1)
    }
    least = min(misses.values())
    best = [cores for cores, miss in misses.items() if miss == least]
    if ample in best:  # a core was always free
        return guess if guess >= ample else 2 * (ample - 1)
    return best[(len(best) - 1) // 2]


class CoreCounter:
    def __init__(self) -> None:
        self.cores: int | None = None
        self._readings: dict[int, deque[Reading]] = {}
        self._agreed = 0
        self._due = -math.inf

    def is_due(self, busy: int, guess: int, now: float) -> bool:
        """An idle server shows nothing, and is left alone."""
        return now >= self._due and busy >= min(2, guess)

    async def read(self, channel: Channel, guess: int, now: float) -> None:
        if await channel.fetch_if_able(_SPIN) is None:
            self._due = now + _SETTLED_PAUSE
            return
        ((answer,),) = await channel.fetch("SELECT current_setting('wlm.spin')")
        before, after, stretch = map(float, answer.split())
        self._due = now + (_PAUSE if self._agreed < _SETTLED_AFTER else _SETTLED_PAUSE)
        if min(before, after) >= max(1.0, 0.75 * max(before, after)):  # the load held still
            self.add(Reading(round((before + after) / 2), stretch), guess)

    def add(self, reading: Reading, guess: int) -> None:
        self._readings.setdefault(reading.busy, deque(maxlen=_KEPT)).append(reading)
        readings = [each for kept in self._readings.values() for each in kept]
        if len(readings) >= _FEWEST:
            cores = max(_FEWEST_CORES, best_fit(readings, guess))
            self._agreed = self._agreed + 1 if cores == self.cores else 0
            self.cores = cores
