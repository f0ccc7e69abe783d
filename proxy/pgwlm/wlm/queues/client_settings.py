"""Reading a client's own WLM settings. The server accepts any text, so a bad value shows here."""

from typing import Final

from pgwlm.sql.statement import USE_CACHE, WLM_SETTINGS
from pgwlm.wlm.queues.priority import parse_amount, parse_priority
from pgwlm.wlm.queues.queue import QueueState

SLOT_COUNT: Final = "wlm_query_slot_count"
_MAX_SLOT_COUNT: Final = 10_000
_ON: Final = frozenset({"on", "true", "t", "yes", "y", "1"})
_OFF: Final = frozenset({"off", "false", "f", "no", "n", "0"})


def uses_cache(settings: dict[str, str]) -> bool:
    return USE_CACHE not in settings or settings[USE_CACHE].lower() in _ON


def problem_with(name: str, text: str) -> str:
    try:
        if name == "priority":
            parse_priority(text)
        elif name == USE_CACHE and text.lower() not in _ON and text.lower() not in _OFF:
            return f'{name} "{text}" is not on or off'
        elif name in ("adjustfactor", "adjusttime", SLOT_COUNT):
            amount = parse_amount(name, text)
            if name == SLOT_COUNT and (amount % 1 or not 1 <= amount <= _MAX_SLOT_COUNT):
                return f'{name} "{text}" is not a whole number of slots'
    except ValueError as error:
        return str(error)
    return ""


def problem_in(queue: QueueState, name: str, text: str) -> str:
    problem, slots = problem_with(name, text), queue.config.query_concurrency
    if problem or name != SLOT_COUNT or slots is None or float(text) <= max(slots, queue.limit):
        return problem
    return f'{name} {text} is more than the {slots} slots of queue "{queue.name}"'


def is_usable_tag(name: str, text: str) -> bool:
    """Only the slot count can't be an ordinary word in somebody's comment, so only it may fail."""
    return name in WLM_SETTINGS and (name == SLOT_COUNT or not (text and problem_with(name, text)))
