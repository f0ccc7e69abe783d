"""The Statement for a text, from a cache wherever one can answer.

Three keys are tried, the cheapest first: the text; the text with every digit made 0; and the
text with its numbers and strings emptied. A Statement is stored under one of the last two only
if every text with that key must get the same one. A comment at either end, which may hold a new
trace id each time, is read apart from the rest.
"""

import re
from typing import Final

from pgwlm.sql.analysis import Analysis
from pgwlm.sql.fingerprint import mentions_clock
from pgwlm.sql.lexer import BACKSLASH_ESCAPES, DIALECTS, Tokens, is_name
from pgwlm.sql.statement import MAX_ANALYSED_BYTES, UNKNOWN, Statement
from pgwlm.sql.tags import read_tags

CACHE_BYTES: Final = 8 << 20  # for each dialect in use
_MAX_CACHED_BYTES: Final = 128 << 10
_MAX_SHAPE_BYTES: Final = 16 << 10
_STATEMENT_BYTES: Final = 700
_ITEM_BYTES: Final = 150

_ZERO_DIGITS: Final = bytes.maketrans(b"123456789", b"000000000")
_NUMBER: Final = re.compile(rb"\d(?<![\w$\x80-\xff]\d)\d*")
_DIGIT: Final = re.compile(r"\d", re.ASCII)
_QUOTE_OR_NUMBER: Final = re.compile(r"'|(?<![\w$\x80-\xff])\d", re.ASCII)
_COMMENT_IN_STRING: Final = re.compile(rb"'\s*+--")  # between the parts of a continued one


class _Cache:
    """Is emptied when full: that costs each live text one analysis, and a hit nothing."""

    def __init__(self, dialect: int) -> None:
        self.by_text: dict[bytes, Statement] = {}
        self.by_shape: dict[bytes, Statement] = {}
        self._by_outline: dict[bytes, Statement] = {}
        self._zeroed_outlines: set[bytes] = set()  # those with no digit outside a constant
        self._commented: dict[tuple[Statement, bytes], Statement] = {}
        self._dialect = dialect
        self._size = 0

    def classify(self, text: bytes, shape: bytes) -> Statement:
        """For a text that neither `by_text` nor `by_shape` knows."""
        if self._size > CACHE_BYTES:
            self.by_text, self.by_shape, self._by_outline = {}, {}, {}
            self._zeroed_outlines = set()
            self._commented = {}
            self._size = 0
        by_parts = bool(shape) and self._dialect <= BACKSLASH_ESCAPES
        statement = self._beside_comment(text) if by_parts else None
        if statement is None:
            statement = self._outlined(text, shape, _outline(text) if by_parts else b"")
        if len(text) <= _MAX_CACHED_BYTES:
            self.by_text[text] = statement
            self._size += len(text) + _ITEM_BYTES
        return statement

    def _beside_comment(self, text: bytes) -> Statement | None:
        """For an ordinary statement whose only comment comes first or last."""
        start = text.find(b"/*")
        end = -1 if start < 0 else text.find(b"*/", start + 2)
        if end < 0 or text.find(b"/*", start + 1) >= 0:
            return None
        before, comment, after = text[:start], text[start + 2 : end], text[end + 2 :]
        rest = before if before.strip() else after
        if b"--" in rest or (rest is before and after.strip(b"; \t\r\n")):
            return None
        # Were the comment inside a string, what comes before it would not be readable.
        plain = classify(rest, self._dialect)
        if plain.special or not plain.explainable:
            return None
        statement = self._commented.get((plain, comment))
        if statement is None:
            statement = self._commented[plain, comment] = plain.copy()
            statement.tags = read_tags([comment.decode("latin-1")])
            self._size += _STATEMENT_BYTES + 5 * len(comment)
            self._size += _ITEM_BYTES * (1 + 2 * len(statement.tags))
        return statement

    def _outlined(self, text: bytes, shape: bytes, outline: bytes) -> Statement:
        statement = self._by_outline.get(outline)
        if statement is None:
            statement = self._analyse(text, outline)
        if outline in self._zeroed_outlines:
            self.by_shape[shape] = statement
            self._size += len(shape) + _ITEM_BYTES
        return statement

    def _analyse(self, text: bytes, outline: bytes) -> Statement:
        tokens = Tokens(text, self._dialect)
        analysis = Analysis(tokens)
        statement = analysis.statement
        self._size += _weight(statement)
        if outline and not analysis.reads_constants and statement.kind != "unknown":
            verbatim = " ".join(tokens.verbatim)
            hides_constant = bool(verbatim) and _QUOTE_OR_NUMBER.search(verbatim) is not None
            if not (hides_constant or (b"--" in outline and _COMMENT_IN_STRING.search(outline))):
                self._by_outline[outline] = statement
                self._size += len(outline) + 2 * _ITEM_BYTES
                if _digits_are_constants(outline, tokens, verbatim):
                    self._zeroed_outlines.add(outline)
        return statement


_caches: Final = [_Cache(dialect) for dialect in range(DIALECTS)]


def classify(text: bytes, dialect: int = 0) -> Statement:
    cache = _caches[dialect]
    statement = cache.by_text.get(text) if len(text) <= _MAX_CACHED_BYTES else None
    if statement is not None:
        return statement
    if len(text) > _MAX_SHAPE_BYTES:
        return UNKNOWN if len(text) > MAX_ANALYSED_BYTES else cache.classify(text, b"")
    shape = text.translate(_ZERO_DIGITS)
    statement = cache.by_shape.get(shape)
    if statement is not None:
        return statement
    return cache.classify(text, shape)


def _outline(text: bytes) -> bytes:
    """The text with its constants emptied, or nothing if their contents might matter."""
    if b"'" in text:
        parts = text.split(b"'")
        strings = b" ".join(parts[1::2]).lower().decode("latin-1")
        if len(parts) % 2 == 0 or "\\" in strings or mentions_clock(strings):
            return b""
        text = b"''".join(parts[::2])
    return _NUMBER.sub(b"0", text)


def _digits_are_constants(outline: bytes, tokens: Tokens, verbatim: str) -> bool:
    if outline.translate(_ZERO_DIGITS) != outline:  # the usual sign of a name such as t1
        return False
    names = "".join([word for word in tokens.words if is_name(word)])
    return _DIGIT.search(verbatim + names) is None


def _weight(statement: Statement) -> int:
    """About how many bytes a Statement holds."""
    if not (statement.special or statement.tags):
        return _STATEMENT_BYTES
    texts = [*statement.tags, *statement.tags.values(), *statement.leading_settings.values()]
    texts += [*statement.sets, *statement.system_names, *statement.using.values()]
    names = len(statement.closes) + len(statement.deallocates)
    return (
        _STATEMENT_BYTES
        + len(statement.rewritten or b"")
        + 4 * len("".join(texts))
        + _ITEM_BYTES * (len(texts) + names)
    )
