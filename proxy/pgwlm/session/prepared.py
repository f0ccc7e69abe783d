"""A client's prepared statements and portals, as far as the proxy can follow them."""

import re
from typing import Final

from pgwlm.session.request import Prepared
from pgwlm.sql.statement import ALL_NAMES, UNKNOWN, Statement
from pgwlm.wire.messages import (
    HEADER,
    MAX_NAME,
    PARAMETER_DESCRIPTION,
    ROW_DESCRIPTION,
    close_statement,
    split,
)

# A statement's name, what it stands for now, and what it stood for before.
Change = tuple[bytes | None, Prepared | None, Prepared | None]
_UNPORTABLE: Final = "a prepared statement that can't be prepared again"
_QUOTE: Final = re.compile(rb"'|\$\D")


def reading_settings(prepared: Prepared) -> list[str]:
    """Those that could change how a Parse reads its text and its constants."""
    names = [] if prepared.text.isascii() else ["client_encoding"]
    if b"\\" in prepared.text:
        names.append("standard_conforming_strings")
    if prepared.statement.explainable and _QUOTE.search(prepared.text):
        names += ["DateStyle", "IntervalStyle", "TimeZone"]
    return names


def opaque(kind: str) -> Prepared:
    statement = Statement()
    statement.kind = kind
    statement.count = 1
    statement.needs_slot = statement.is_query = statement.writes = True
    return Prepared(statement, b"")


_NO_STATEMENTS: Final[dict[bytes, Prepared]] = {}
_UNKNOWN: Final = Prepared(UNKNOWN, b"")
_OTHER_PORTAL: Final = opaque("fetch")  # opened by DECLARE or by a function


class PreparedStatements:
    def __init__(self) -> None:
        self.missing: set[bytes] = set()  # the backend is new, and does not have these as it should
        self._statements: dict[bytes, Prepared] = {}  # as of the last message read
        self._carried: dict[bytes, Prepared] = {}  # as of the last one that the server completed
        self._undescribed: set[bytes] = set()
        self._strays: tuple[bytes, ...] = ()  # missing, though the backend may have that name
        self._doubt = ""
        self._portals: dict[bytes, Prepared] = {}
        self._unnamed_portal = _OTHER_PORTAL
        self._changes: list[Change] = []
        self._confirmed = 0  # how many of those the server has completed

    def change(self, name: bytes | None, prepared: Prepared | None) -> None:
        """For a Parse, or without `prepared` a Close. No name: a Describe, or a portal's Close."""
        if self._confirmed:  # these can't be undone any more, and a pipeline may have no end
            del self._changes[: self._confirmed]
            self._confirmed = 0
        self._changes.append((name, prepared, None if name is None else self._statements.get(name)))
        _assign(self._statements, name, prepared)

    def confirm(self) -> None:
        if self._confirmed < len(self._changes):
            name, prepared, _ = self._changes[self._confirmed]
            self._confirmed += 1
            self._carry(name, prepared)

    def confirm_description(self, tag: int, data: bytes, at: int, end: int) -> None:
        """A reply to the client's own Describe, by which it may decode all later rows."""
        if self._confirmed == len(self._changes):  # to a Query
            return
        prepared = self._changes[self._confirmed][1]
        self._confirmed += int(tag != PARAMETER_DESCRIPTION)
        if prepared is not None:
            _learn(prepared, tag, data, at, end)

    def confirmed(self) -> int:
        return self._confirmed

    def rewind(self, confirmed: int) -> list[bytes]:
        """For a request that will be sent again. Returns the names that it has prepared."""
        made = [name for name, new, _ in self._changes[confirmed : self._confirmed] if name and new]
        self._confirmed = confirmed
        for name in made:
            self._carry(name, None)
        return made

    def undo(self) -> None:
        """Forget the messages that the server skipped, or never got."""
        while len(self._changes) > self._confirmed:
            name, _, replaced = self._changes.pop()
            _assign(self._statements, name, replaced)

    def deallocated(self, names: list[bytes], surely: bool) -> None:
        """By SQL, once its batch has ended."""
        if not surely:
            self._doubt = "a DEALLOCATE that may have failed"
            return
        for name in names:
            for each in [key for key in self._carried if key] if name == ALL_NAMES else [name]:
                self._carry(each, None)

    def drop_unnamed(self) -> None:
        """As any simple Query does."""
        if self._carried or self.missing:
            self._carry(b"", None)

    def discard_all(self) -> None:
        self._carried, self._undescribed, self._doubt, self.missing = {}, set(), "", set()

    # For a change of backend.

    def carried(self, name: bytes) -> Prepared | None:
        return self._carried.get(name)

    def undescribed(self) -> list[bytes]:
        """The unnamed statement is left out if it has run just once, as drivers parse it again."""
        carried, names = self._carried, []
        if self._undescribed:
            self._undescribed = {name for name in self._undescribed if _is_unsure(carried[name])}
            names = list(self._undescribed - self.missing)
        unnamed = carried.get(b"") if carried else None
        if unnamed and unnamed.binds != 1 and unnamed.inferred_types is None and _may_ask(unnamed):
            names.append(b"")
        return names

    def described(self, name: bytes, description: bytes, resolves: bool) -> None:
        """By the proxy. Even where its tables are out of reach, the server gives its types."""
        prepared = self._carried.get(name)
        if prepared is None:
            return
        for part in split(description):
            _learn(prepared, part[0], part, 0, len(part))
        if resolves and prepared.columns is None and _may_ask(prepared):
            prepared.columns = b""
        self._undescribed.discard(name)
        if prepared.inferred_types is None:
            prepared.inferred_types = prepared.types
            self._cannot_move(prepared)

    def _cannot_move(self, prepared: Prepared) -> None:
        prepared.is_portable = False
        self._doubt = self._doubt or _UNPORTABLE

    def unportable(self) -> str:
        """Why another backend could not be given the same statements."""
        if self._doubt is _UNPORTABLE and all(each.is_portable for each in self._carried.values()):
            self._doubt = ""
        return self._doubt

    def on_backend(self) -> dict[bytes, Prepared]:
        """One whose columns are unknown matches none, as it may get others on another backend."""
        if not self._has_named():
            return _NO_STATEMENTS
        return {
            name: _UNKNOWN if each.columns is None or name in self.missing else each
            for name, each in self._carried.items()
            if name and (name not in self.missing or name in self._strays)
        }

    def adopt(self, found: dict[bytes, Prepared]) -> bytes:
        """Take over a backend with these. Returns messages that close all that are not its own."""
        self._strays = ()
        if not (found or self._has_named()):
            self.missing.add(b"")
            return b""
        kept = {name for name, each in found.items() if _is_same(each, self._carried.get(name))}
        self.missing = {b"", *self._carried} - kept
        return b"".join([close_statement(name) for name in found if name not in kept])

    def _has_named(self) -> bool:
        return len(self._carried) > int(b"" in self._carried)

    def arrived(self, name: bytes) -> None:
        self.missing.discard(name)

    def note_stray(self, name: bytes) -> None:
        """The proxy is making a statement of that name, which may not turn out to be this one."""
        self._strays = (*[it for it in self._strays if it in self.missing and it != name], name)

    def _carry(self, name: bytes | None, prepared: Prepared | None) -> None:
        _assign(self._carried, name, prepared)
        if name is not None and self.missing:
            self.missing.discard(name)
        if name and prepared is not None:
            self._undescribed.add(name)
        elif name:
            self._undescribed.discard(name)
        known = None if prepared is None else prepared.statement
        if prepared and known and (known.kind == "unknown" or known.system_names):
            self._cannot_move(prepared)  # its text is not all here, or not what the server got

    # Portals.

    def statement(self, name: bytes) -> Prepared:
        return self._statements.get(name, _UNKNOWN)

    def describe(self, name: bytes, is_portal: bool) -> None:
        self.change(None, self.portal(name) if is_portal else self._statements.get(name))

    def bind(self, portal: bytes, name: bytes) -> Prepared:
        prepared = self.statement(name)
        prepared.binds += 1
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


def _assign(
    statements: dict[bytes, Prepared], name: bytes | None, prepared: Prepared | None
) -> None:
    if name is not None and prepared is not None:
        statements[name] = prepared
    elif name is not None:
        statements.pop(name, None)


def _may_ask(prepared: Prepared) -> bool:
    """A FETCH has the columns of whatever cursor has that name when it runs."""
    return prepared.statement.kind != "fetch"


def _is_unsure(prepared: Prepared) -> bool:
    return prepared.inferred_types is None and _may_ask(prepared)


def _learn(prepared: Prepared, tag: int, data: bytes, at: int, end: int) -> None:
    if tag == PARAMETER_DESCRIPTION:
        prepared.inferred_types = data[at + HEADER : end]
    elif prepared.columns is None and _may_ask(prepared):
        prepared.columns = data[at:end] if tag == ROW_DESCRIPTION else b""


def _is_same(one: Prepared, other: Prepared | None) -> bool:
    if other is None or one.text != other.text or one.inferred_types != other.inferred_types:
        return False
    if one.columns is None or one.columns != other.columns:
        return False
    mine, theirs = one.parameters, other.parameters
    return mine is theirs or all(mine.get(it) == theirs.get(it) for it in reading_settings(one))
