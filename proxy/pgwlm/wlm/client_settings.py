"""What a client's own WLM settings do to its query."""

from typing import Final

from pgwlm.sql.statement import WLM_SETTINGS
from pgwlm.wlm.priority import CRITICAL, parse_amount, parse_priority, within_bounds
from pgwlm.wlm.query import REFUSED, Query, Verdict
from pgwlm.wlm.queue import QueueState

_INVALID_PARAMETER_VALUE: Final = "22023"
_MAX_SLOT_COUNT: Final = 10_000


def apply_client_settings(query: Query, queue: QueueState) -> Verdict | None:
    """The server accepts any text for these settings, so this is where a bad value shows."""
    for name, text in query.settings.items():
        try:
            if name == "wlm_query_slot_count":
                query.slot_count = _slot_count(text, queue)
            elif name == "priority":
                query.priority = within_bounds(parse_priority(text), queue.config, True)
            elif name in ("adjustfactor", "adjusttime"):
                _amount(name, text)
        except ValueError as error:
            hint = f"SET another value, or RESET {name}."
            return Verdict(REFUSED, _INVALID_PARAMETER_VALUE, str(error), "", hint)
    return None


def is_usable_tag(name: str, text: str) -> bool:
    """These names are ordinary words in other people's comments, so a bad value is no error."""
    try:
        if text and name == "priority":
            parse_priority(text)
        elif text and name in ("adjustfactor", "adjusttime"):
            parse_amount(text)
    except ValueError:
        return False
    return name in WLM_SETTINGS


def adjusted_priority(query: Query, queue: QueueState, now: float) -> float:
    """Ocient's adjustment: the priority is multiplied once for each interval that it has run."""
    config = queue.config
    own_factor, own_interval = query.settings.get("adjustfactor"), query.settings.get("adjusttime")
    factor = float(own_factor) if own_factor else config.priority_adjustment_factor
    interval = float(own_interval) if own_interval else config.priority_adjustment_time
    if factor == 0 or interval == 0 or query.priority >= CRITICAL:
        return query.priority
    steps = int(query.execution_time(now) / max(interval, 0.001)) - query.adjustments
    if steps <= 0:
        return query.priority
    query.adjustments += steps
    priority = query.priority * min(factor, 1024.0) ** min(steps, 20)
    return within_bounds(priority, config, bool(own_factor or own_interval))


def _slot_count(text: str, queue: QueueState) -> int:
    amount = _amount("wlm_query_slot_count", text)
    if amount % 1 or not 1 <= amount <= _MAX_SLOT_COUNT:
        raise ValueError(f'wlm_query_slot_count "{text}" is not a whole number of slots')
    slots = queue.config.query_concurrency
    if slots is not None and amount > max(slots, queue.limit):
        raise ValueError(
            f'wlm_query_slot_count {text} is more than the {slots} slots of queue "{queue.name}"'
        )
    return int(amount)


def _amount(name: str, text: str) -> float:
    try:
        return parse_amount(text)
    except ValueError:
        raise ValueError(f'{name} "{text}" is not a number of at least 0') from None
