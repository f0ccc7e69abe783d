"""Rewrites calls of pg_cancel_backend and pg_terminate_backend for `session/steps/signals.py`.

The argument is still evaluated once. It is noted in a setting, with the statement's age at that
moment, and a pid that the proxy has reserved is not signalled. Redshift's CANCEL becomes a DO
block around such a call.
"""

import re
from bisect import bisect_left
from typing import Final

from pgwlm.sql.lexer import NUMBER, STRING, Tokens, is_name
from pgwlm.sql.statement import RESERVED_PIDS, SIGNALLED_PIDS

SIGNAL_FUNCTIONS: Final = {"pg_cancel_backend": "c", "pg_terminate_backend": "t"}
REPORT_PREFIX: Final = "pgwlm signalled"
CANCEL_BEGINS: Final = "pgwlm runs CANCEL"

_NOTES: Final = f"pg_catalog.current_setting('{SIGNALLED_PIDS}', true)"
_LAST: Final = f"pg_catalog.split_part({_NOTES}, ':', -1)"
# Whether the pid is reserved, or an error with the reason. int4pl takes the call's own types.
_IS_RESERVED: Final = (
    "pg_catalog.json_object_field_text("
    f"NULLIF(pg_catalog.current_setting('{RESERVED_PIDS}', true), '')::pg_catalog.json,"
    f" pg_catalog.split_part(pg_catalog.set_config('{SIGNALLED_PIDS}', pg_catalog.concat({_NOTES},"
    " ' ', EXTRACT(epoch FROM pg_catalog.age(pg_catalog.clock_timestamp(),"
    " pg_catalog.statement_timestamp())), '{}:', pg_catalog.int4pl(0, ",
    ")), false), ':', -1))::pg_catalog.bool",
)
# A later statement of the same string could undo the notes, or be slow. This sends them at once.
_REPORT: Final = (
    f"RAISE INFO '{REPORT_PREFIX}%', {_NOTES};"
    f" PERFORM pg_catalog.set_config('{SIGNALLED_PIDS}', '', false);"
)
_BAD_CANCEL: Final = (
    "RAISE syntax_error USING MESSAGE = 'CANCEL takes a pid, and then perhaps a message',"
    " HINT = 'Write CANCEL 1234, or CANCEL 1234 ''message''.';"
)
_NO_SESSION: Final = (
    "RAISE undefined_object USING MESSAGE = 'Session {} does not exist',"
    " HINT = 'CANCEL takes a pid, as in stv_recents, and not a query id.';"
)
_MAX_PID: Final = 2**31 - 1
_MAX_DIGITS: Final = 20
_PID_NAME: Final = re.compile(r'[(,]\s*"?pid"?\s*(=>|:=)\s*', re.IGNORECASE)
_CLAUSES: Final = frozenset({"select", "from", "join", "where", "having", "by", "set", "returning"})


def call_edits(tokens: Tokens, at: int) -> list[tuple[int, int, str]]:
    """For the function's name at this token. Empty if that is no call of the built-in one."""
    first = at - 2 if tokens.word(at - 1) == "." else at
    if (first < at and tokens.name(first) != "pg_catalog") or tokens.word(at + 1) != "(":
        return []
    starts, ends = tokens.starts, tokens.ends
    close = _end_of(tokens, at + 2, (")",))
    if close == at + 2 or close == len(tokens.words):
        return []
    named = _PID_NAME.match(tokens.source, starts[at + 1]) or _PID_NAME.match(
        tokens.source, starts[_end_of(tokens, at + 2, (",", ")"))]
    )
    begins = ends[at + 1] if named is None else named.end()
    end = _end_of(tokens, bisect_left(starts, begins), (",", ")"))
    opening = _IS_RESERVED[0].format(SIGNAL_FUNCTIONS[tokens.name(at)])
    calls = any(
        is_name(tokens.word(each - 1)) for each in range(at + 3, end) if tokens.words[each] == "("
    )
    if calls or _is_in_from(tokens, first):
        # CASE can't stand in FROM, or hold a set-returning function. This gives NULL if reserved.
        closing = f"{_IS_RESERVED[1]}, {_LAST}), '^-?[0-9]+$')::pg_catalog.int4"
        before = f"pg_catalog.substring(pg_catalog.concat({opening}"
        return [(begins, begins, before), (starts[end], starts[end], closing)]
    call = tokens.source[starts[first] : begins]
    rest = f"{_IS_RESERVED[1]} THEN true ELSE {call}NULLIF({_LAST}, '')::pg_catalog.int4"
    return [
        (starts[first], begins, f"CASE WHEN {opening}"),
        (starts[end], starts[end], rest),
        (ends[close], ends[close], " END "),
    ]


def report_edit(tokens: Tokens, end: int) -> tuple[int, int, str]:
    """To follow the statement that ends before this token."""
    return tokens.starts[end], tokens.starts[end], f"; {_block(_REPORT)}"


def read_cancel(tokens: Tokens, start: int, end: int) -> tuple[int, bytes] | None:
    """The pid and the message, in the client's encoding. None if the statement is malformed."""
    if tokens.words[start + 1 : end] not in ([NUMBER], [NUMBER, STRING]):
        return None
    pid, message = tokens.spelling(start + 1), tokens.string(start + 2) if end > start + 2 else ""
    is_whole = pid.isdigit() and len(pid) <= _MAX_DIGITS
    return (int(pid), message.encode("latin-1")) if is_whole else None


def cancel_edit(
    tokens: Tokens, start: int, end: int, cancel: tuple[int, bytes] | None
) -> tuple[int, int, str]:
    body = _BAD_CANCEL if cancel is None else _NO_SESSION.format(cancel[0])
    if cancel is not None and cancel[0] <= _MAX_PID:
        reserved = f"{_IS_RESERVED[0].format('c')}{cancel[0]}{_IS_RESERVED[1]}"
        call = f"pg_catalog.pg_cancel_backend({cancel[0]})"
        body = f"IF {reserved} THEN ELSIF NOT {call} THEN {body} END IF; {_REPORT}"
    block = _block(f"RAISE INFO '{CANCEL_BEGINS}'; {body}")
    return tokens.starts[start], tokens.ends[end - 1], block


def _block(body: str) -> str:
    return f"DO $pgwlm$BEGIN {body} END$pgwlm$"


def _end_of(tokens: Tokens, start: int, wanted: tuple[str, ...]) -> int:
    depth = 0
    for at in range(start, len(tokens.words)):
        word = tokens.words[at]
        if depth == 0 and word in wanted:
            return at
        depth += int(word in ("(", "[")) - int(word in (")", "]"))
    return len(tokens.words)


def _is_in_from(tokens: Tokens, first: int) -> bool:
    if tokens.word(first - 1) not in ("from", "join", "lateral", "using", ",", "("):
        return False
    depth = 0
    for at in range(first - 1, -1, -1):
        word = tokens.words[at]
        depth = max(0, depth + int(word == ")") - int(word == "("))
        if depth == 0 and (word in _CLAUSES or word == "using"):
            return word in ("from", "join", "using")
    return False
