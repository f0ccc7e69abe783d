"""Whether a query names nothing but catalogs, WLM's tables and cheap functions."""

import re
from typing import Final

from pgwlm.sql.lexer import NUMBER, Tokens, is_name
from pgwlm.sql.light_names import CATALOGS, CHEAP_FUNCTIONS, SYNTAX_BEFORE_PARENTHESIS
from pgwlm.sql.system_names import OCIENT_TABLE, SYSTEM_FUNCTIONS, SYSTEM_TABLES

_SCHEMAS: Final = frozenset({"pg_catalog", "information_schema", "wlm"})
_CHEAP_FAMILIES: Final = re.compile(
    r"pg_get_\w+|pg_available_\w+|pg_stat_get_\w+|pg_\w+_is_visible|has_\w+_privilege|_pg_\w+|to_reg\w+"
)
_AFTER_FROM: Final = frozenset(
    {"where", "group", "having", "window", "order", "limit", "offset", "fetch"}
    | {"union", "intersect", "except"}
)
_SERIES_PUNCTUATION: Final = frozenset({"(", ")", "[", "]", ",", ".", "::", "-", "+"})
_MAX_SERIES_DIGITS: Final = 3
_ARRAY_SIZES: Final = frozenset({"array_length", "array_lower", "array_upper", "cardinality"})


class _Level:
    """What is known inside one pair of parentheses."""

    def __init__(self, expects_table: bool) -> None:
        self.selects = False
        self.in_from = expects_table
        self.expects_table = expects_table
        self.in_with = False
        self.recursive = False
        self.defining = ""  # the WITH query being read, which cannot yet be referred to
        self.defined: list[str] = []


class _Walk:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._level = _Level(False)
        self._outer: list[_Level] = []
        self._with_queries: set[str] = set()
        self._series_depth = 0
        self._list_depth = 0  # of a split text whose number of parts bounds a series
        self._recursive = False
        self._names_catalog = False

    def accepts(self, start: int, end: int) -> bool:
        words = self._tokens.words
        for at in range(start, end):
            word = words[at]
            if self._series_depth and not self._list_depth and not self._is_small_bound(at):
                return False
            if word == "(" or word == "[":
                self._outer.append(self._level)
                inner = _Level(self._level.expects_table)
                self._level.expects_table = False
                self._level = inner
            elif word == ")" or word == "]":
                self._close()
            elif word == ",":
                self._level.expects_table = self._level.in_from
            elif is_name(word) and not self._accepts_name(at):
                return False
        # Recursion over no table is a loop, of any length.
        return self._names_catalog or not self._recursive

    def _close(self) -> None:
        depth = len(self._outer)
        self._with_queries.difference_update(self._level.defined)
        if self._series_depth == depth:
            self._series_depth = 0
        if self._list_depth == depth:
            self._list_depth = 0
        if depth:
            self._level = self._outer.pop()

    def _accepts_name(self, at: int) -> bool:
        tokens, level = self._tokens, self._level
        word, previous, following = tokens.word(at), tokens.word(at - 1), tokens.word(at + 1)
        if following == "." or (previous != "." and previous != "as" and self._is_clause(at)):
            return True
        if level.in_with and previous in ("with", "recursive", ","):
            self._define()
            level.defining = tokens.name(at)
            if level.recursive:
                self._define()
            return True
        if level.expects_table:
            level.expects_table = False
            if following != "(":
                return self._is_catalog(at)
        elif following != "(" or self._is_alias(at):
            return True
        return (word in SYNTAX_BEFORE_PARENTHESIS and previous != ".") or self._is_cheap(at)

    def _is_clause(self, at: int) -> bool:
        """Follows the keywords that decide where a table's name can stand."""
        tokens, level = self._tokens, self._level
        word = tokens.word(at)
        if word == "select" or word == "values" or word == "table":
            if level.in_with:
                self._define()
            level.selects = True
            level.in_from = level.in_with = False
            level.expects_table = word == "table"
        elif word == "from":
            compares = tokens.word(at - 1) == "distinct" and tokens.word(at - 2) in ("is", "not")
            if level.selects and not compares:
                level.in_from = level.expects_table = True
        elif word == "join":
            level.expects_table = True
        elif word in _AFTER_FROM:
            level.in_from = level.expects_table = False
        elif (
            word == "with"
            and not level.selects
            and tokens.word(at + 1) not in ("time", "ordinality")
        ):
            level.in_with = True
            level.in_from = level.expects_table = False
        elif word == "recursive" and level.in_with:
            level.recursive = self._recursive = True
        else:
            return word == "lateral" or word == "only"
        return True

    def _define(self) -> None:
        name = self._level.defining
        if name not in self._with_queries:
            self._with_queries.add(name)
            self._level.defined.append(name)

    def _is_alias(self, at: int) -> bool:
        """Whether a name before a parenthesis is an alias or a type, and so no function."""
        tokens = self._tokens
        previous = tokens.word(at - 1)
        if previous == "as" or previous == "::":
            return True
        return self._level.in_from and (previous == ")" or previous == "ordinality")

    def _is_catalog(self, at: int) -> bool:
        tokens = self._tokens
        name = tokens.name(at)
        if tokens.word(at - 1) == ".":
            known = tokens.name(at - 2) in _SCHEMAS and name != "pg_largeobject"
            known = known or (tokens.name(at - 2), name) == OCIENT_TABLE
        elif name in self._with_queries:
            return True
        else:
            known = name in CATALOGS or name in SYSTEM_TABLES
        self._names_catalog = True
        return known

    def _is_cheap(self, at: int) -> bool:
        tokens = self._tokens
        name = tokens.name(at)
        if tokens.word(at - 1) == "." and tokens.name(at - 2) not in _SCHEMAS:
            return False
        if name == "generate_series":
            nested = self._series_depth > 0
            self._series_depth = len(self._outer) + 1
            return not nested
        return (
            name in CHEAP_FUNCTIONS
            or name in SYSTEM_FUNCTIONS
            or _CHEAP_FAMILIES.fullmatch(name) is not None
        )

    def _is_small_bound(self, at: int) -> bool:
        tokens = self._tokens
        word = tokens.word(at)
        if word == NUMBER:
            number = tokens.spelling(at)
            return len(number) <= _MAX_SERIES_DIGITS and number.isdigit()
        if is_name(word) and tokens.word(at + 1) == "(":
            opening = at - (3 if tokens.word(at - 1) == "." else 1)
            if tokens.word(opening) != "(" or tokens.word(opening - 1) not in _ARRAY_SIZES:
                return word in _ARRAY_SIZES or word in SYNTAX_BEFORE_PARENTHESIS
            if word == "string_to_array":
                self._list_depth = len(self._outer) + 1
        return word in _SERIES_PUNCTUATION or is_name(word)


def is_light(tokens: Tokens, start: int, end: int) -> bool:
    """For the tokens of one query that writes nothing."""
    return _Walk(tokens).accepts(start, end)
