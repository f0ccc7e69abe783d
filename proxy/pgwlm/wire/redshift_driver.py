"""What Redshift's own Python driver needs in order to log in to PostgreSQL."""

import re
from typing import Final

from pgwlm.wire.authentication import SASL
from pgwlm.wire.messages import int32_at, message
from pgwlm.wire.startup import Startup

# PostgreSQL refuses a login that has one of these. Unanswered, the driver speaks plain protocol 3.
_OWN_PARAMETERS: Final = frozenset(
    {b"client_protocol_version", b"driver_version", b"os_version", b"driver_discovery_version"}
)
_VERSION: Final = re.compile(rb"server_version\0[\d.]+")


def is_redshift_driver(startup: Startup) -> bool:
    return startup.get(b"driver_version").startswith(b"Redshift ")


def startup_for_server(startup: Startup) -> Startup:
    kept = [(name, value) for name, value in startup.parameters if name not in _OWN_PARAMETERS]
    return Startup(startup.version, kept)


def request_for_driver(request: bytes) -> bytes:
    """The driver takes the byte that ends a list of SASL mechanisms for one more, and fails."""
    return request[:-1] if request.startswith(SASL) else request


def greeting_for_driver(greeting: bytes) -> bytes:
    """The driver fails on anything after the version's number, such as a packager's name."""
    messages: list[bytes] = []
    at = 0
    while at < len(greeting):
        end = at + 1 + int32_at(greeting, at + 1)
        version = _VERSION.match(greeting, at + 5, end) if greeting.startswith(b"S", at) else None
        messages.append(greeting[at:end] if version is None else message(b"S", version[0] + b"\0"))
        at = end
    return b"".join(messages)
