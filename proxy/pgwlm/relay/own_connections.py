"""The proxy's own connections, for which a server's smart shutdown would wait for ever.

The server tells no open connection that it is shutting down. Only a login finds out, by 57P03.
"""

from typing import Final, Protocol
from weakref import WeakKeyDictionary

from pgwlm.policy.url import Options, place


class _Connection(Protocol):
    def is_closed(self) -> bool: ...

    def terminate(self) -> None: ...


_opened: Final[WeakKeyDictionary[_Connection, Options]] = WeakKeyDictionary()


def note(connection: _Connection, server: Options) -> None:
    _opened[connection] = server


def servers() -> list[Options]:
    """One for each place to which a connection is open."""
    return list({place(to): to for each, to in _opened.items() if not each.is_closed()}.values())


def drop(where: str) -> None:
    """Their owners connect again, and so find that the server is down."""
    for connection, server in list(_opened.items()):
        if place(server) == where:
            connection.terminate()
