"""A client's prepared statements and portals, as far as the proxy can follow them."""

from typing import Final

from pgwlm.session.request import Prepared
from pgwlm.sql.statement import ALL_NAMES, UNKNOWN, Statement
from pgwlm.wire.messages import MAX_NAME

Parses = list[tuple[bytes, Prepared | None]]  # each name, with what it stood for before


def opaque(kind: str) -> Prepared:
    statement = Statement()
    statement.kind = kind
    statement.count = 1
    statement.needs_slot = statement.writes = True
    return Prepared(statement, b"")


_UNKNOWN: Final = Prepared(UNKNOWN, b"")
_OTHER_PORTAL: Final = opaque("fetch")  # opened by DECLARE or by a function


class PreparedStatements:
    def __init__(self) -> None:
        self._statements: dict[bytes, Prepared] = {}
        self._portals: dict[bytes, Prepared] = {}
        self._unnamed_portal = _OTHER_PORTAL
        self._parses: Parses = []
        self._confirmed = 0  # how many of those the server has completed

    def parse(self, name: bytes, prepared: Prepared) -> None:
        if self._confirmed:  # these can't be undone any more, and a pipeline may have no end
            del self._parses[: self._confirmed]
            self._confirmed = 0
        self._parses.append((name, self._statements.get(name)))
        self._statements[name] = prepared

    def confirm(self) -> None:
        self._confirmed += 1

    def confirmed(self) -> int:
        return self._confirmed

    def rewind(self, confirmed: int) -> list[bytes]:
        """For a request that will be sent again. Returns the names that it has prepared."""
        made = [name for name, _ in self._parses[confirmed : self._confirmed] if name]
        self._confirmed = confirmed
        return made

    def undo(self) -> None:
        """Forget the Parse messages that the server skipped, or never got."""
        while len(self._parses) > self._confirmed:
            name, replaced = self._parses.pop()
            if replaced is None:
                self._statements.pop(name, None)
            else:
                self._statements[name] = replaced

    def bind(self, portal: bytes, name: bytes) -> Prepared:
        prepared = self._statements.get(name, _UNKNOWN)
        if portal:
            self._portals[portal] = prepared
        else:
            self._unnamed_portal = prepared
        return prepared

    def portal(self, name: bytes) -> Prepared:
        return self._portals.get(name, _OTHER_PORTAL) if name else self._unnamed_portal

    def close_portal(self, name: bytes) -> None:
        self._portals.pop(name, None)

    def deallocate(self, name: bytes) -> None:
        if name == ALL_NAMES:  # which spares the unnamed statement
            self._statements = {key: each for key, each in self._statements.items() if not key}
        else:
            self._statements.pop(name[:MAX_NAME], None)

    def transaction_ended(self) -> None:
        self._unnamed_portal = _OTHER_PORTAL
        if self._portals:
            self._portals = {}
