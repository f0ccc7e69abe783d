"""Opens one of the proxy's own connections again after each failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Final

from pgwlm.control.connect import FAILURES, cause_of

log = logging.getLogger(__name__)

_FIRST_RETRY: Final = 0.05
_LONGEST_RETRY: Final = 1.0


async def reconnecting(
    work: Callable[[Callable[[], None]], Awaitable[None]],
    complaint: Callable[[str], str],
    failed: Callable[[], None] = lambda: None,
    expected: tuple[type[Exception], ...] = FAILURES,
) -> None:
    """Repeats `work` until it returns. `work` calls its argument once its connection is up.

    `complaint` words the log line for a cause. A cause is logged once for as long as it lasts.
    """
    delay, reported = _FIRST_RETRY, ""

    def connected() -> None:
        nonlocal delay, reported
        delay, reported = _FIRST_RETRY, ""

    while True:
        try:
            return await work(connected)
        except Exception as error:
            cause = cause_of(error)
            if not isinstance(error, expected):
                log.exception("unhandled exception: %s", complaint(cause))
            elif cause != reported:
                log.warning("%s", complaint(cause))
            reported = cause
            failed()
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY)
