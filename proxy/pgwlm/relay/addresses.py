"""Looking up a server's name, and trying its addresses in turn as libpq does."""

import asyncio
import ipaddress
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_lookups: dict[str, Future[list[str]]] = {}


async def look_up(host: str, seconds: float) -> list[str]:
    """Each name has a thread: a lookup can't be stopped, and the loop's own threads are few."""
    with suppress(ValueError):
        return [host if host.startswith("/") else str(ipaddress.ip_address(host))]
    lookup = _lookups.get(host)
    if lookup is None or lookup.done():
        lookup = _lookups[host] = Future()
        lookup.set_running_or_notify_cancel()  # so that no waiter's timeout cancels it for all
        threading.Thread(target=_resolve, args=(host, lookup), daemon=True).start()
    return await asyncio.wait_for(asyncio.wrap_future(lookup), seconds)


def _resolve(host: str, lookup: Future[list[str]]) -> None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        lookup.set_result(list(dict.fromkeys(str(each[4][0]) for each in found)))
    except (OSError, UnicodeError) as error:
        lookup.set_exception(error)


async def try_each(addresses: list[str], dial: Callable[[str], Awaitable[T]], seconds: float) -> T:
    """Each gets the whole time. What a server said is a better error than an unused address's."""
    errors: list[OSError] = []
    for address in addresses:
        try:
            async with asyncio.timeout(seconds):
                return await dial(address)
        except OSError as error:
            errors.append(error)
    said = [each for each in errors if not each.errno or isinstance(each, ssl.SSLError)]
    raise (said or errors)[-1]
