"""The queries inside a text that EXPLAIN would not take whole."""

import re
from typing import Final, NamedTuple

from pgwlm.sql.command import Command
from pgwlm.sql.lexer import Tokens
from pgwlm.sql.splitting import split

MAX_PARTS: Final = 8
_CONTROL: Final = ("begin", "start", "commit", "end", "savepoint", "release", "show")
_MAY_RUN_NOTHING: Final = re.compile(rb"limit\s+0|no\s+data", re.IGNORECASE)
_EXPLAIN_WORDS: Final = ("analyze", "analyse", "verbose")
# Settings that would loosen the bounds on asking, act on the transaction, or change how the text is
# read. A custom one's name would outlast the rollback.
_LEFT_OUT: Final = re.compile(
    r".*(timeout|transaction|\.).*|jit|constraints|characteristics|names|client_encoding"
    r"|standard_conforming_strings|backslash_quote",
    re.DOTALL,
)


class Part(NamedTuple):
    settings: list[bytes]  # the SETs and RESETs that come before it
    text: bytes


def plannable_parts(text: bytes, dialect: int) -> list[Part]:
    """Up to the first statement that may change what later ones mean in some other way."""
    tokens = Tokens(text, dialect)
    parts: list[Part] = []
    settings: list[bytes] = []
    for start, end in [] if tokens.unread else split(tokens) or []:
        first = tokens.word(start)
        if first == "set" or first == "reset":
            at = start + 1
            while tokens.word(at) in ("local", "session"):
                at += 1
            name = tokens.name(at).lower() if at < end else "all"
            if name == "all":
                break
            if not _LEFT_OUT.fullmatch(name) and tokens.word(at + 1) != ".":
                settings = [*settings, text[tokens.starts[start] : tokens.ends[end - 1]]]
        elif first not in _CONTROL:
            command = Command(tokens, start, end)
            start, end = _inner(tokens, command.kind, start, end)
            # Planning an EXECUTE evaluates its arguments, which may have effects.
            known = start < end and "execute" not in tokens.words[start:end]
            if known and Command(tokens, start, end).explainable:
                parts.append(Part(settings, text[tokens.starts[start] : tokens.ends[end - 1]]))
            if command.changes_schema or command.kind == "unknown" or len(parts) == MAX_PARTS:
                break
    return parts


def runs_nothing(text: bytes, dialect: int) -> bool:
    """For one statement. Its plan shows the cost of a first row, although none is made."""
    if not _MAY_RUN_NOTHING.search(text[-2000:]):
        return False
    tokens = Tokens(text, dialect)
    end = len(tokens.words)
    while end and tokens.word(end - 1) == ";":
        end -= 1
    if tokens.unread or end < 3:
        return False
    if tokens.words[end - 3 : end] == ["with", "no", "data"]:
        return True
    is_zero = tokens.word(end - 2) == "limit" and tokens.spelling(end - 1) == "0"
    return is_zero and Command(tokens, 0, end).read


def _inner(tokens: Tokens, kind: str, start: int, end: int) -> tuple[int, int]:
    """The tokens of what a COPY or an EXPLAIN ANALYZE runs; else those of the statement."""
    enclosed = tokens.word(start + 1) == "("
    if kind == "copy_to" and enclosed:
        return start + 2, _closing(tokens, start + 1, end)
    if kind != "explain":
        return start, end
    at = _closing(tokens, start + 1, end) + 1 if enclosed else start + 1
    while tokens.word(at) in _EXPLAIN_WORDS:
        at += 1
    options = [tokens.name(each) for each in range(start, min(at, end))] + [""]
    runs = any(
        word in ("analyze", "analyse") and options[place + 1] not in ("false", "off")
        for place, word in enumerate(options)
    )
    return (at, end) if runs else (end, end)


def _closing(tokens: Tokens, at: int, end: int) -> int:
    depth = 0
    for index in range(at, end):
        depth += int(tokens.words[index] == "(") - int(tokens.words[index] == ")")
        if depth == 0:
            return index
    return at
