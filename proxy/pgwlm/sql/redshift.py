"""Rewrites SQL that names a system table, so that PostgreSQL reads it as Redshift would.

The text is edited in place and not generated from a parse tree, and each edit changes only what
PostgreSQL would refuse. So ordinary SQL keeps its meaning and its column names.
"""

import re
from collections import Counter
from typing import TYPE_CHECKING, Final

from pgwlm.sql.lexer import CONSTANTS, NUMBER, Tokens, is_name, names
from pgwlm.sql.redshift_calls import (
    COLUMN_NAMES,
    DATE_ARITHMETIC,
    FUNCTIONS,
    MAX_RESULT_BYTES,
    SHARED,
    Calls,
    TooLongError,
)
from pgwlm.sql.redshift_dates import FIELDS
from pgwlm.sql.redshift_forms import Coercion, Forms
from pgwlm.sql.redshift_names import Mention, find_mentions, may_create, pair_brackets
from pgwlm.sql.redshift_operands import read_operand
from pgwlm.sql.splitting import split
from pgwlm.sql.system_names import SCHEMA

if TYPE_CHECKING:
    from pgwlm.sql.redshift_scopes import Use

# Past these, names are still qualified, but Redshift's SQL is left for the server to refuse.
MAX_BYTES: Final = 32 << 10
MAX_DEPTH: Final = 24

_SET_OPERATIONS: Final = names("union intersect except")
_QUERY_STARTS: Final = names("select with")
_ENDS_ITEM: Final = _SET_OPERATIONS | {"", ";", ")", ",", "from", "into"}
_NOT_BEFORE_ALIAS: Final = names(", . ( select distinct by from join")
_CONSTANT_OR_COMMA: Final = re.compile(r"'[^']*'|[^,\s]+|,")


class Catalog:
    """What the user's own objects are, as far as one text needs to know."""

    def __init__(self) -> None:
        self.own_names: set[str] = set()  # tables and functions that take precedence
        self.columns: set[tuple[str, str]] | None = None  # by relation; None if unknown

    def has_own(self, mention: Mention) -> bool:
        """Unless the server has been asked, a name taken in any schema may be taken in this one."""
        is_exact = mention.schema and self.columns is not None
        return (f"{mention.schema}.{mention.name}" if is_exact else mention.name) in self.own_names


class Reading:
    """One text, and what must be asked of the catalog before it can be rewritten."""

    def __init__(self, text: bytes, dialect: int, created: set[str]) -> None:
        """`created` gains the system names that the text may define, for the texts after it."""
        self.tokens = tokens = Tokens(text, dialect)
        small = len(text) <= MAX_BYTES and not tokens.unread
        if small:
            _expand_constants(tokens)
        self.partners = pair_brackets(tokens)
        self.statements: list[tuple[int, int, list[Mention]]] = []
        self.calls: dict[int, str] = {}  # of Redshift's functions, by token
        self.uses: dict[int, Use] = {}
        self.forms = Forms(tokens, self.partners)
        self.tops: set[int] = set()
        self.hints: set[int] = set()  # words that PostgreSQL does without
        self.unparsed: set[int] = set()  # the tokens of statements whose scopes are unknown
        for start, end in split(tokens) or ():
            found = find_mentions(tokens, self.partners, start, end)
            mentions = [each for each in found if each.is_surely_ours() or each.name not in created]
            created |= may_create(tokens, start, end, found)
            if mentions:
                self.statements.append((start, end, mentions))
                if small and _depth(tokens.words[start:end]) <= MAX_DEPTH:
                    self._read_statement(start, end)

    def mentions(self) -> list[Mention]:
        return [mention for _, _, mentions in self.statements for mention in mentions]

    def system_mentions(self, catalog: Catalog) -> list[Mention]:
        return [m for m in self.mentions() if m.is_surely_ours() or not catalog.has_own(m)]

    def rewrite(self, catalog: Catalog) -> bytes:
        try:
            return _Writer(self, catalog, True).whole()
        except TooLongError:
            return _Writer(self, catalog, False).whole()

    def _read_statement(self, start: int, end: int) -> None:
        tokens = self.tokens
        self.forms.read(start, end)
        stand_ins: dict[int, str] = {}
        bare: set[str] = set()
        for at in range(start, end):
            word, previous = tokens.word(at), tokens.word(at - 1)
            if previous == "." or previous == "as":
                continue
            if word in FUNCTIONS and tokens.word(at + 1) == "(":
                self.calls[at] = word
                stand_ins[at] = "f_" + word
                if word in DATE_ARITHMETIC and tokens.word(at + 3) == ",":
                    stand_ins[at + 2] = "1"
                elif word in ("date_part", "datepart") and tokens.word(at + 2) in FIELDS:
                    bare.add(tokens.word(at + 2))
            elif word in SHARED and tokens.word(at + 1) == "(":
                self.calls[at] = word
            elif word == "approximate" and tokens.word(at + 1) in ("percentile_disc", "count"):
                if tokens.word(at + 2) == "(":
                    self.hints.add(at)
                    stand_ins[at] = ""
            elif word == "sysdate" or word == "current_user_id":
                bare.add(word)
            elif word == "top" and tokens.word(at + 1) == NUMBER and _starts_select(tokens, at):
                self.tops.add(at)
                stand_ins[at] = stand_ins[at + 1] = ""
        if bare or _may_reuse_alias(tokens, start, end):
            from pgwlm.sql.redshift_scopes import find_uses

            uses = find_uses(tokens, *self._query_within(start, end), stand_ins, bare)
            self.uses.update(uses or {})
            if uses is None:
                self.unparsed.update(range(start, end))

    def _query_within(self, start: int, end: int) -> tuple[int, int]:
        """Without the part of a statement that the parser doesn't know."""
        words = self.tokens.words
        if words[start] == "copy" and self.tokens.word(start + 1) == "(":
            return start + 2, self.partners[start + 1]
        if words[start] in ("explain", "declare", "prepare"):
            for at in range(start, end):
                if words[at] in _QUERY_STARTS and self.tokens.word(at + 1) != "hold":
                    return at, end
        return start, end


class _Writer:
    def __init__(self, reading: Reading, catalog: Catalog, translating: bool) -> None:
        self._reading = reading
        self._tokens = reading.tokens
        self._partners = reading.partners
        self._catalog = catalog
        self._calls = Calls(self._tokens, self._partners, self._render, self._is_no_column)
        self._replaced: dict[int, str] = {}  # by token
        self._after: dict[int, str] = {}
        self._coerced_from: set[int] = set()
        self._coerced_to: dict[int, Coercion] = {}  # by the last token
        self._names: dict[int, str] = {}  # of columns, by the item's last token
        self._translated: set[int] = set()
        self._aliases: dict[int, str] = {}
        system = set(reading.system_mentions(catalog))
        for mention in system:
            if not mention.schema:
                self._replaced[mention.at] = f"{SCHEMA}.{self._tokens.spelling(mention.at)}"
            elif mention.schema != SCHEMA:
                self._replaced[mention.at - 2] = SCHEMA
        for start, end, mentions in reading.statements:
            if translating and system.intersection(mentions):
                self._translated.update(range(start, end))
        for at in reading.tops & self._translated:
            self._move_top(at)
        for at in reading.hints & self._translated:
            self._replaced[at] = ""
        self._place_forms(reading.forms)

    def _place_forms(self, forms: Forms) -> None:
        for at in forms.concatenations & self._translated:
            self._replaced[at] = " || "
        for at in self._translated.intersection(forms.unnamed):
            self._after[at] = f" AS unnamed_subquery_{at}{self._after.get(at, '')}"
        for coercion in forms.coercions:
            if coercion.operand.start in self._translated:
                self._coerced_from.add(coercion.operand.start)
                self._coerced_to[coercion.operand.end - 1] = coercion

    def whole(self) -> bytes:
        tokens = self._tokens
        text = self._render(0, len(tokens.words))
        source = tokens.source
        return (source[: tokens.starts[0]] + text + source[tokens.ends[-1] :]).encode("latin-1")

    def _render(self, start: int, end: int) -> str:
        tokens = self._tokens
        pieces: list[str] = []
        size = 0
        at = start
        while at < end:
            text, last = self._piece(at)
            if at in self._coerced_from:
                text = f" {SCHEMA}.coerced({text}"
            if last in self._coerced_to:
                like = self._coerced_to[last].like
                text += (
                    f", {like if isinstance(like, str) else self._render(like.start, like.end)})"
                )
            size += len(text)
            if size > MAX_RESULT_BYTES and (last > at or at in self._reading.uses):
                raise TooLongError
            pieces += [text, self._names.get(last, ""), self._after.get(last, "")]
            at = last + 1
            if at < end:
                pieces.append(tokens.source[tokens.ends[last] : tokens.starts[at]])
        return "".join(pieces)

    def _piece(self, at: int) -> tuple[str, int]:
        """What takes the place of this token and some after it, and the last of those."""
        tokens, reading = self._tokens, self._reading
        if at in self._replaced:
            return self._replaced[at], at
        if at in self._translated:
            if at in reading.calls and reading.calls[at] not in self._catalog.own_names:
                call = self._calls.translate(at)
                if call is not None:
                    self._name_column(at)
                    return call
            elif self._is_no_column(at):
                if at in reading.uses and reading.uses[at].alias >= 0:
                    return self._alias(at, reading.uses[at].alias), at
                if tokens.word(at) == "sysdate":
                    return self._calls.clock("sysdate", at)
                if tokens.word(at) == "current_user_id":
                    return f"{SCHEMA}.viewer()", at
        return tokens.spelling(at), at

    def _name_column(self, at: int) -> None:
        """As Redshift does, where a call is all of a select list's item."""
        tokens = self._tokens
        name = COLUMN_NAMES.get(tokens.word(at))
        item = read_operand(tokens, self._partners, at)
        if (
            name is None
            or item is None
            or (name == "pgdate_part" and not self._is_no_column(at + 2))
        ):
            return
        if tokens.word(item.end) in _ENDS_ITEM and self._item_start(item.end) == at:
            self._names[item.end - 1] = f" AS {name}"

    def _is_no_column(self, at: int) -> bool:
        use, columns = self._reading.uses.get(at), self._catalog.columns
        if use is None:
            return at in self._reading.unparsed and self._tokens.word(at - 1) not in (".", "as")
        if columns is None:
            return use.alias < 0
        return not any((relation, use.name) in columns for relation in use.relations)

    def _alias(self, at: int, defined_at: int) -> str:
        tokens = self._tokens
        if defined_at not in self._aliases:
            end = defined_at - 1 if tokens.word(defined_at - 1) == "as" else defined_at
            self._aliases[defined_at] = f"({self._render(self._item_start(end), end)})"
        # An item that is only the name keeps it as its column's.
        alone = tokens.word(at + 1) in (",", "from") and self._item_start(at + 1) == at
        return self._aliases[defined_at] + (f" AS {tokens.spelling(at)}" if alone else "")

    def _item_start(self, end: int) -> int:
        """The first token of the select list's item that ends before `end`; -1 if it is none."""
        tokens = self._tokens
        at, start = end - 1, -1
        while tokens.word(at) != "select":
            word = tokens.word(at)
            if word in ("", "(", "[", "by"):
                return -1
            if word == "," and start < 0:
                start = at + 1
            at = (self._partners[at] if word in (")", "]") else at) - 1
        at += 1
        while start < 0:
            if at in self._reading.tops:
                at += 2
            elif tokens.word(at) in ("distinct", "all"):
                at = self._partners[at + 2] + 1 if tokens.word(at + 1) == "on" else at + 1
            else:
                start = at
        return start

    def _move_top(self, top: int) -> None:
        tokens = self._tokens
        select = top - 1 if tokens.word(top - 1) == "select" else top - 2
        in_set = bool(_SET_OPERATIONS.intersection(tokens.words[max(0, select - 2) : select]))
        at = top
        while tokens.word(at) not in ("", ";", ")") and not (in_set and tokens.word(at) == "order"):
            if tokens.word(at) in _SET_OPERATIONS:
                in_set = True
                break
            at = (self._partners[at] if tokens.word(at) in ("(", "[") else at) + 1
        self._replaced[top] = self._replaced[top + 1] = ""
        self._after[at - 1] = f" LIMIT {tokens.spelling(top + 1)}" + (")" if in_set else "")
        if in_set:
            self._replaced[select] = "(SELECT"


def _expand_constants(tokens: Tokens) -> None:
    """The lexer folds a run of constants into one token, but they may be `decode`'s arguments."""
    for at in reversed(range(len(tokens.words))):
        if tokens.words[at] == CONSTANTS:
            parts = list(
                _CONSTANT_OR_COMMA.finditer(tokens.source, tokens.starts[at], tokens.ends[at])
            )
            firsts = [part.group()[0] for part in parts]
            tokens.words[at : at + 1] = [NUMBER if each.isdigit() else each for each in firsts]
            tokens.starts[at : at + 1] = [part.start() for part in parts]
            tokens.ends[at : at + 1] = [part.end() for part in parts]


def _starts_select(tokens: Tokens, at: int) -> bool:
    return tokens.word(at - 1 - (tokens.word(at - 1) in ("distinct", "all"))) == "select"


def _depth(words: list[str]) -> int:
    depth = deepest = 0
    for word in words:
        depth += (word == "(" or word == "[") - (word == ")" or word == "]")
        deepest = max(deepest, depth)
    return deepest


def _may_reuse_alias(tokens: Tokens, start: int, end: int) -> bool:
    """A quick test, so that most statements never need the parser."""
    counts = Counter([tokens.name(at) for at in range(start, end) if tokens.word(at - 1) != "."])
    return any(
        is_name(tokens.word(at))
        and counts[tokens.name(at)] > 1
        and tokens.word(at + 1) in (",", "from")
        and tokens.word(at - 1) not in _NOT_BEFORE_ALIAS
        for at in range(start, end)
    )
