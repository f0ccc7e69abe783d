"""Ocient's USING clauses, which end a query and choose its service class and priority.

No statement of PostgreSQL's ends in USING and three names. Only ALTER TABLE can end in
`USING name = value`, so the clauses are looked for in queries alone.
"""

from typing import Final

from pgwlm.sql.command import EXPLAINABLE, Command
from pgwlm.sql.lexer import ESCAPED_NAME, NUMBER, STRING, Tokens, as_text, is_name, names

_SETTINGS: Final = {
    "scheduling_priority": "priority",
    "priority_adjustment_factor": "adjustfactor",
    "priority_adjustment_time": "adjusttime",
}
# These go on from `DELETE ... USING service class`, so cut short there it stays an error.
_NO_CLASS_NAMES: Final = names("where returning using join natural cross on tablesample")


def take_clauses(tokens: Tokens, ranges: list[tuple[int, int]]) -> tuple[bytes, dict[str, str]]:
    """The text with spaces for its clauses, and the WLM settings that they stand for.

    Both are empty if it has none. Where two give one setting, the first wins.
    """
    settings: dict[str, str] = {}
    pieces: list[bytes] = []
    source, done = tokens.source.encode("latin-1"), 0
    for start, end in ranges[:-1] if tokens.unread else ranges:
        first, given = _trailing(tokens, start, end)
        settings = given | settings
        for at in range(first, end):
            # One for each character, so that no error position moves.
            pieces += [source[done : tokens.starts[at]], b" " * len(as_text(tokens.spelling(at)))]
            done = tokens.ends[at]
    return b"".join([*pieces, source[done:]]) if settings else b"", settings


def _trailing(tokens: Tokens, start: int, end: int) -> tuple[int, dict[str, str]]:
    """Where one statement's clauses begin, and their settings."""
    for at in range(start + 1, end):
        if tokens.words[at] == "using" and tokens.words[at - 1] not in (".", "as"):
            given = _read(tokens, at, end)
            if given:
                kind = Command(tokens, start, at).kind
                return (at, given) if kind in EXPLAINABLE or kind == "explain" else (end, {})
    return end, {}


def _read(tokens: Tokens, at: int, end: int) -> dict[str, str]:
    """Empty unless all that is left of the statement is clauses, and none comes twice."""
    given: dict[str, str] = {}
    while at < end:
        key, second, value = tokens.word(at + 1), tokens.word(at + 2), tokens.word(at + 3)
        setting = _SETTINGS.get(key, "") if second == "=" else ""
        if key == "service" and second == "class" and value not in _NO_CLASS_NAMES:
            setting = "serviceclass"
        if tokens.word(at) not in ("using", ",") or not setting or setting in given:
            return {}
        if value == STRING:
            given[setting] = as_text(tokens.string(at + 3))
        elif value == NUMBER:
            given[setting] = tokens.spelling(at + 3)
        elif is_name(value) and value != ESCAPED_NAME:
            given[setting] = as_text(tokens.name(at + 3))
        else:
            return {}
        at += 4
    return given
