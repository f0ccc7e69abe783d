"""Priority is one positive number. Redshift's names are points on its scale."""

import math
from contextlib import suppress
from typing import Final

from pgwlm.policy.model import PRIORITIES, Queue

CRITICAL: Final = PRIORITIES["critical"]
FLOOR: Final = 1 / 1024
OUTRANKS: Final = 2.0  # a priority this many times another may have work restarted for it


def priority_name(priority: float) -> str:
    """The nearest of Redshift's names."""
    if priority >= CRITICAL:
        return "critical"
    distances = [
        (abs(levels(priority) - levels(point)), name)
        for name, point in PRIORITIES.items()
        if point < CRITICAL
    ]
    return min(distances)[1]


def parse_priority(text: str) -> float:
    named = PRIORITIES.get(text.strip().lower())
    if named is not None:
        return named
    try:
        return max(FLOOR, parse_amount("priority", text))
    except ValueError:
        names = ", ".join(PRIORITIES)
        raise ValueError(f'priority "{text}" is not a number or one of {names}') from None


def parse_amount(name: str, text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f'{name} "{text}" is not a number of at least 0')


def levels(priority: float) -> float:
    """How many steps above normal. Each of Redshift's names is one step from the next."""
    return math.log2(max(priority, FLOOR))


def within_bounds(priority: float, queue: Queue, chosen_by_client: bool) -> float:
    ceiling = queue.max_priority
    if ceiling is None:
        ceiling = queue.priority if chosen_by_client else CRITICAL / 2
    return max(FLOOR, queue.min_priority, min(priority, ceiling))
