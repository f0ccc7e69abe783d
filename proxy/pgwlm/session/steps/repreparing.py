"""Preparing a client's statements again on a backend that is new to it, as they come to be used."""

from typing import Final

from pgwlm.session.prepared import READING
from pgwlm.session.request import Prepared, Request
from pgwlm.session.steps.asking import END, Context, ask, rolled_back, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.wire import messages
from pgwlm.wire.messages import BIND, CLOSE, DESCRIBE, FAILED_TRANSACTION, HEADER, MAX_NAME, PARSE
from pgwlm.wlm.query import FAILED, Verdict

_CHANGED: Final = Verdict(
    FAILED, "0A000", "cached plan must not change result type", routine="RevalidateCachedQuery"
)


def step(context: Context, request: Request) -> Step[Verdict | None] | None:
    missing, work, effects = context.state.prepared.missing, request.work, request.batch.effects
    if not missing or not context.backend.is_between_statements():
        return None
    only_unnamed = len(missing) == 1 and b"" in missing
    if only_unnamed and (request.batch.simple or _parses_unnamed_first(request.data())):
        return None
    used = set() if request.batch.simple else _names_used(request.data()) & missing
    # SQL can name them too, and nothing can be prepared in the middle of a pipeline.
    by_sql = effects is not None and effects.names_statements
    by_sql = by_sql or (work is not None and work.statement.kind == "execute")
    all_now = by_sql or (request.runs and not request.batch.closed)
    if work is not None and len(missing) > 1 and not all_now:
        all_now = work.statement.light and b"pg_prepared_statement" in work.text
    if not (used or all_now):
        return None
    dropped = [] if effects is None else effects.deallocates
    return _prepare(context, used, sorted(missing if all_now else used), dropped)


def _prepare(
    context: Context, used: set[bytes], names: list[bytes], dropped: list[bytes]
) -> Step[Verdict | None]:
    backend, statements = context.backend, context.state.prepared
    for name in names:
        prepared, closing = statements.carried(name), messages.close_statement(name)
        if prepared is None:  # the unnamed statement there is another client's
            yield from ask(backend, closing + END)
            statements.arrived(name)
            continue
        types = prepared.inferred_types or prepared.types
        parse = closing + messages.parse(name, prepared.server_text(), types)
        if backend.status == FAILED_TRANSACTION:  # where only a ROLLBACK or the like can be parsed
            answer = yield from ask(backend, parse + END)
        else:
            reading = _settings_of(prepared, context.state.parameters)
            describe = messages.describe_statement(name)
            answer = yield from rolled_back(backend, reading + parse + describe)
        error = answer.error
        if error is None and _has_same_columns(prepared, answer.description):
            statements.arrived(name)
            continue
        stand_in = messages.parse(name, b"") if name in dropped else b""  # for DEALLOCATE to find
        yield from ask(backend, closing + stand_in + END)
        if name in used and error is None:
            return _CHANGED
        if name in used and error is not None:
            code, text, detail, hint, routine = [
                context.decode(error.get(it, b"")) for it in "CMDHR"
            ]
            return Verdict(FAILED, code, text, detail, hint, routine=routine)
    return None


def _parses_unnamed_first(data: bytes) -> bool:
    return len(data) > HEADER and data[0] == PARSE and data[HEADER] == 0


def _names_used(data: bytes) -> set[bytes]:
    """The statements that must be there before these messages come."""
    used: set[bytes] = set()
    replaced: set[bytes] = set()
    for message in messages.split(data):
        fields = message[HEADER : HEADER + 1000].split(b"\0", 2)
        if message[0] == CLOSE and fields[0][:1] == b"S":
            replaced.add(fields[0][1:])
        elif message[0] == PARSE and (not fields[0] or fields[0] in replaced):
            replaced.add(fields[0])
        elif message[0] == PARSE:
            used.add(fields[0][:MAX_NAME])  # so that the server says that it exists
        elif (message[0] == BIND and len(fields) > 1) or (
            message[0] == DESCRIBE and fields[0][:1] == b"S"
        ):
            name = fields[1] if message[0] == BIND else fields[0][1:]
            if name not in replaced:
                used.add(name[:MAX_NAME])
    return used


def _settings_of(prepared: Prepared, current: dict[str, str]) -> bytes:
    then = prepared.parameters
    differing = [name for name in READING if then.get(name) != current.get(name)]
    return b"".join(
        [statement(f"SET LOCAL {name} = {literal(then[name])}".encode()) for name in differing]
    )


def _has_same_columns(prepared: Prepared, description: bytes) -> bool:
    if prepared.columns is None or not description:
        return True
    return _columns(prepared.columns) == _columns(b"".join(messages.split(description)[1:]))


def _columns(row: bytes) -> list[bytes]:
    """The name, type and modifier of each. Which table it comes from may change."""
    columns, at = [], HEADER + 2
    while at < len(row):
        end = row.index(0, at) + 1
        columns.append(row[at:end] + row[end + 6 : end + 16])
        at = end + 18
    return columns
