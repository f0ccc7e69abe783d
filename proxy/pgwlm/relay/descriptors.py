"""Keeps some file descriptors for cancel requests, refusals, reloads and the control connection.

The kernel always gives out the lowest free number. So as long as no session keeps one of the
highest, those stay free for brief uses.
"""

import asyncio
import errno
import resource
from contextlib import suppress

from pgwlm.relay.refusal import Refusal
from pgwlm.wire.messages import TOO_MANY_CONNECTIONS

RESERVE = 32
EXHAUSTED = (errno.EMFILE, errno.ENFILE)


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    """Each client takes two descriptors, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def check_for_session(transport: asyncio.Transport) -> None:
    if transport.get_extra_info("socket").fileno() >= limit() - RESERVE:
        raise refusal()


def is_among_the_last(descriptor: int) -> bool:
    """New clients leave half of the reserve alone, since a cancel needs a second socket."""
    return descriptor >= limit() - RESERVE // 2


def refusal() -> Refusal:
    return Refusal(
        "descriptors",
        TOO_MANY_CONNECTIONS,
        f"sorry, too many clients already: pgwlm is at its limit of {limit()} open files",
        "Close idle connections, or raise the limit (LimitNOFILE in systemd, or ulimit -n).",
    )
