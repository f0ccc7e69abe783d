"""How much nicer each heavy statement is made. No I/O.

The longest is the nicest, and shorter ones less so, which lets the kernel do the preempting that
PostgreSQL can't. A statement that falls below its guaranteed share, whatever has taken the rest,
is left alone until it has caught up.
"""

import math
from collections.abc import Mapping
from typing import Final, Generic, NamedTuple, TypeVar

NICEST: Final = 19
_LEAST_NICE: Final = 7  # any heavy statement gives way to those that aren't
GUARANTEED: Final = 0.6  # of an even share among the heavy statements
_STEPS_PER_PRIORITY: Final = 3  # for each doubling: the kernel's weight grows by a quarter a step
_STEPS_PER_LENGTH: Final = 4
_LEEWAY: Final = 0.3  # core-seconds that a statement may be ahead of its guarantee, or behind it

Key = TypeVar("Key")


class Heavy(NamedTuple):
    seconds: float  # expected, or run so far if that is more
    priority: float


class Usage(NamedTuple):
    """Seconds, for all of a statement's processes."""

    ran: float
    waited: float  # for a core


def niceness(heavy: Mapping[Key, Heavy]) -> dict[Key, int]:
    """Steps above normal. Lengths count by doublings, so that a value seldom has to change."""
    claims = {
        key: _STEPS_PER_PRIORITY * math.log2(max(priority, 1e-9))
        - _STEPS_PER_LENGTH * math.floor(math.log2(seconds))
        for key, (seconds, priority) in heavy.items()
    }
    least = min(claims.values(), default=0.0)
    return {key: max(_LEAST_NICE, NICEST - round(claim - least)) for key, claim in claims.items()}


class Guarantee(Generic[Key]):
    """An account for each statement, and one for all, since many end before theirs is overdrawn."""

    def __init__(self) -> None:
        self._balances: dict[Key, float] = {}
        self._common = _LEEWAY

    def is_owed(self, key: Key) -> bool:
        return self._common < 0 or self._balances.get(key, _LEEWAY) < 0

    def account(self, used: Mapping[Key, Usage], seconds: float, cores: int) -> None:
        """For what each heavy statement has used in the last `seconds`."""
        wanted = sum(ran + waited for ran, waited in used.values())
        due = GUARANTEED * min(1.0, cores * seconds / wanted) if wanted else 0.0
        gains = {key: ran - due * (ran + waited) for key, (ran, waited) in used.items()}
        self._common = _bounded(self._common + sum(gains.values()), _LEEWAY * cores)
        self._balances = {
            key: _bounded(self._balances.get(key, _LEEWAY) + gain, _LEEWAY)
            for key, gain in gains.items()
        }


def _bounded(balance: float, most: float) -> float:
    return max(-most, min(balance, most))
