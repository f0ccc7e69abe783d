"""Preparing a client's statements again on a backend that is new to it, as they come to be used.

A statement's Parse is spliced in just before the message that needs it. So it takes its locks and
its snapshot, finds its tables and meets a cancel where that message would have. It goes ahead of
the batch only where SQL names it.
"""

import re
from typing import Final

from pgwlm.session.backend import Backend
from pgwlm.session.prepared import PreparedStatements, reading_settings
from pgwlm.session.request import Prepared, Request
from pgwlm.session.steps.asking import CLEAR, END, Context, ask, rolled_back, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.sql.statement import ALL_NAMES
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    BIND,
    CLOSE,
    DESCRIBE,
    EXECUTE,
    HEADER,
    MAX_NAME,
    NO_DATA,
    PARSE,
    ROW_DESCRIPTION,
)
from pgwlm.wlm.query import FAILED, Verdict

CHANGED: Final = Verdict(
    FAILED, "0A000", "cached plan must not change result type", routine="RevalidateCachedQuery"
)
_WORD: Final = re.compile(rb'"([^"]*)"|([\w$\x80-\xff]+)')
_MAY_EXECUTE: Final = ("execute", "explain", "create_table_as")

# The place among a request's messages, the statement's name, and whether no stand-in will do.
Need = tuple[int, bytes, bool]


class Splice:
    """A request in pieces. Each is held until the statement before it is known to be the same."""

    def __init__(self, context: Context, request: Request, needs: list[Need]) -> None:
        self.request = request
        self.has_changed = False  # the columns of the last statement, so the rest must not run
        self._context = context
        self._statements = context.state.prepared
        self._messages = messages.split(request.data())
        self._needs = needs[::-1]
        self._sent = 0
        self._replies_left = request.replies
        self._name: bytes | None = None  # None for a stand-in
        self._own_replies = 0

    def send_piece(self, backend: Backend) -> bool:
        """Up to the next statement that the backend lacks. False if there is none."""
        if not self._needs:
            return False
        place, name, is_real = self._needs.pop()
        piece, self._sent = self._messages[self._sent : place], place
        replies = sum([each[0] in (PARSE, BIND, DESCRIBE, EXECUTE, CLOSE) for each in piece])
        runs = any(each[0] in (BIND, EXECUTE) for each in piece)
        own = _making(self._context, self.request, name) if is_real else _standing_in(name)
        self._name, self._own_replies = name if is_real else None, len(own)
        self._replies_left -= replies
        self._statements.note_stray(name)
        backend.forward(b"".join(piece + own), replies + len(own), runs, False, True)
        return True

    def rest(self) -> tuple[bytes, int]:
        """The last piece, and how many replies it will get."""
        return b"".join(self._messages[self._sent :]), self._replies_left

    def takes(self, tag: int, message: bytes, outstanding: int) -> bool:
        """Whether this reply, after which so many are still to come, is to a message of its own."""
        if outstanding >= self._own_replies or tag not in b"123CtTn":
            return False
        if self._name is None:
            return True
        prepared = self._statements.carried(self._name)
        if prepared is not None and tag in (ROW_DESCRIPTION, NO_DATA):
            self.has_changed = not _has_same_columns(prepared, message)
        if outstanding == 0 and not self.has_changed:
            self._statements.arrived(self._name)
        return True


def splice(context: Context, request: Request) -> Splice | None:
    """After `step`. None if the request can be sent as it is."""
    statements = context.state.prepared
    if request.batch.simple or not _may_lack(statements, request):
        return None
    needs = _needs(statements, request)
    by_sql = _named_in_sql(statements, request)
    others = {*by_sql, *_dropped(statements, request)} - {name for _, name, _ in needs}
    needs = [(0, name, name in by_sql) for name in sorted(others)] + needs
    return Splice(context, request, needs) if needs else None


def step(context: Context, request: Request, all_used: bool = False) -> Step[Verdict | None] | None:
    """Prepare those that have to go ahead of the batch, or with `all_used` all that it needs."""
    statements, batch, work = context.state.prepared, request.batch, request.work
    if not _may_lack(statements, request) or not context.backend.is_between_statements():
        return None
    if len(statements.missing) == 1 and b"" in statements.missing and not statements.carried(b""):
        return None
    used = set() if batch.simple else {name for _, name, _ in _needs(statements, request)}
    names = _named_in_sql(statements, request)
    if all_used:
        names |= used
    if work is not None and work.statement.light and b"pg_prepared_statement" in work.text:
        names |= statements.missing
    drops = batch.simple and len(_dropped(statements, request)) > 0
    return _prepare(context, request, used, sorted(names)) if names or drops else None


def _prepare(
    context: Context, request: Request, used: set[bytes], names: list[bytes]
) -> Step[Verdict | None]:
    backend, statements = context.backend, context.state.prepared
    for name in names:
        prepared, making = statements.carried(name), b"".join(_making(context, request, name))
        if prepared is None or backend.status == messages.FAILED_TRANSACTION:
            answer = yield from ask(backend, making + END)
        else:
            answer = yield from rolled_back(backend, making)
        error, columns = answer.error, b"".join(messages.split(answer.description)[1:])
        if error is None and (prepared is None or _has_same_columns(prepared, columns)):
            statements.arrived(name)
            continue
        yield from ask(backend, messages.close_statement(name) + END)
        if name in used and error is None:
            return CHANGED
        if name in used and error is not None:
            code, text, detail, hint, routine = [
                context.decode(error.get(it, b"")) for it in "CMDHR"
            ]
            return Verdict(FAILED, code, text, detail, hint, routine=routine)
    for name in _dropped(statements, request) if request.batch.simple else []:
        statements.note_stray(name)
        yield from ask(backend, b"".join(_standing_in(name)) + END)
    return None


def _making(context: Context, request: Request, name: bytes) -> list[bytes]:
    """If the client has no unnamed statement, the one there is another client's."""
    prepared, closing = context.state.prepared.carried(name), messages.close_statement(name)
    if prepared is None:
        return [closing]
    parse = messages.parse(name, prepared.server_text(), prepared.inferred_types or prepared.types)
    making = [closing, parse, messages.describe_statement(name)]
    then, now, effects = prepared.parameters, context.state.parameters, request.batch.effects
    earlier = {
        setting: then[setting]
        for setting in reading_settings(prepared)
        if setting in then
        if then[setting] != now.get(setting) or (effects and setting.lower() in effects.sets)
    }
    return _under(earlier, making) if earlier else making


def _under(settings: dict[str, str], making: list[bytes]) -> list[bytes]:
    """The server keeps the values to go back to: it reports a change only when a batch ends."""
    saving = {f"wlm.saved_{name}": f"pg_catalog.current_setting('{name}')" for name in settings}
    before = saving | {name: literal(value) for name, value in settings.items()}
    after = {name: f"pg_catalog.current_setting('wlm.saved_{name}')" for name in settings}
    return [*_setting_locally(before), *making, *_setting_locally(after)]


def _setting_locally(values: dict[str, str]) -> list[bytes]:
    """Not by SET LOCAL, which warns outside a transaction block. No row comes back."""
    calls = [f"pg_catalog.set_config('{name}', {value}, true)" for name, value in values.items()]
    sql = f"SELECT WHERE pg_catalog.concat({', '.join(calls)}) IS NULL"
    return messages.split(statement(sql.encode()) + CLEAR)


def _standing_in(name: bytes) -> list[bytes]:
    """Something for a DEALLOCATE to find, which takes no lock."""
    return [messages.close_statement(name), messages.parse(name, b"")]


def _dropped(statements: PreparedStatements, request: Request) -> list[bytes]:
    effects = request.batch.effects
    names = [] if effects is None else effects.deallocates
    return [name for name in names if name in statements.missing and name != ALL_NAMES]


def _may_lack(statements: PreparedStatements, request: Request) -> bool:
    missing = statements.missing
    if len(missing) != 1 or b"" not in missing:
        return len(missing) > 0
    return not (request.batch.simple or _parses_unnamed_first(request.data()))


def _parses_unnamed_first(data: bytes) -> bool:
    return len(data) > HEADER and data[0] == PARSE and data[HEADER] == 0


def _needs(statements: PreparedStatements, request: Request) -> list[Need]:
    """Where each missing statement is first used."""
    effects, needs = request.batch.effects, []
    dropped = [] if effects is None else effects.deallocates
    settled: set[bytes] = set()
    for place, message in enumerate(messages.split(request.data())):
        tag, fields = message[0], message[HEADER : HEADER + 1000].split(b"\0", 2)
        if tag == PARSE or (tag == BIND and len(fields) > 1):
            name = fields[int(tag == BIND)][:MAX_NAME]
        elif tag in (CLOSE, DESCRIBE) and fields[0][:1] == b"S":
            name = fields[0][1 : 1 + MAX_NAME]
        else:
            continue
        if name in statements.missing and name not in settled:
            settled.add(name)
            # A Parse needs the statement only so that the server says that it exists.
            is_free = not name or name in dropped or ALL_NAMES in dropped
            if not (tag == CLOSE or (tag == PARSE and is_free)):
                needs.append((place, name, True))
    return needs


def _named_in_sql(statements: PreparedStatements, request: Request) -> set[bytes]:
    """By an EXECUTE, or by a PREPARE that must fail."""
    effects, works = request.batch.effects, [request.work, *(request.more_work or [])]
    texts = [each.text for each in works if each and _may_execute(each)]
    if effects is not None and effects.names_statements and b"prepare " in request.data().lower():
        texts.append(request.data())
    words: list[tuple[bytes, bytes]] = _WORD.findall(b" ".join(texts)) if texts else []
    return {quoted or bare.lower() for quoted, bare in words if quoted or bare} & statements.missing


def _may_execute(work: Prepared) -> bool:
    is_of_a_kind = work.statement.kind in _MAY_EXECUTE or work.statement.count > 1
    return is_of_a_kind and b"execute" in work.text.lower()


def _has_same_columns(prepared: Prepared, row: bytes) -> bool:
    return prepared.columns is None or _columns(prepared.columns) == _columns(row)


def _columns(row: bytes) -> list[bytes]:
    """The name, type and modifier of each. Which table it comes from may change."""
    columns, at = [], HEADER + 2
    while at < len(row):
        end = row.index(0, at) + 1
        columns.append(row[at:end] + row[end + 6 : end + 16])
        at = end + 18
    return columns
