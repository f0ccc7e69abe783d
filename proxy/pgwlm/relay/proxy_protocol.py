"""The header in which a load balancer names the real client: HAProxy's PROXY protocol, 1 and 2."""

import re
from ipaddress import ip_address

from pgwlm.relay.channel import Channel
from pgwlm.wire.messages import ProtocolError

MISSING = (
    "pgwlm expects a PROXY protocol header from this address. Connect through the load "
    "balancer, have it send the header, or take the address out of proxy_protocol_from"
)
UNWANTED = "pgwlm takes a PROXY protocol header only from the networks in proxy_protocol_from"

_V1 = b"PROX"
_V1_LINE = re.compile(rb"PROXY (?:UNKNOWN.*|TCP[46] ([0-9a-fA-F.:]+) \S+ \d+ \d+)\r\n")
_V1_LONGEST = 107
_V2 = b"\r\n\r\n\0\r\nQUIT\n"
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_ADDRESS_BYTES = {0x11: 4, 0x21: 16}  # TCP over IPv4, and over IPv6


def starts_header(first_four: bytes) -> bool:
    """As the length of a startup packet, either would be far too large."""
    return first_four in (_V1, _V2[:4])


async def read_source(client: Channel) -> str | None:
    """The client's address. None where the balancer names none, as in its own health checks."""
    start = await client.peek(4)
    try:
        source = await (_read_v1(client) if start == _V1 else _read_v2(client))
        return None if source is None else str(ip_address(source))
    except ValueError:
        raise ProtocolError("invalid PROXY protocol header") from None


async def _read_v1(client: Channel) -> str | None:
    line = b""
    while not line.endswith(b"\n") and len(line) < _V1_LONGEST:
        line += await client.read(1)
    match = _V1_LINE.fullmatch(line)
    if match is None:
        raise ValueError
    return match[1].decode() if match[1] else None


async def _read_v2(client: Channel) -> bytes | None:
    header = await client.read(16)
    command, family = header[12:14]
    if not header.startswith(_V2) or command not in (_V2_LOCAL, _V2_PROXY):
        raise ValueError
    body = await client.read(int.from_bytes(header[14:]))
    size = _V2_ADDRESS_BYTES.get(family)
    if command == _V2_LOCAL or size is None:
        return None
    if len(body) < 2 * size + 4:  # two addresses and two ports
        raise ValueError
    return body[:size]
