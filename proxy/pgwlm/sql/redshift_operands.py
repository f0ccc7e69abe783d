"""Finds where an operand ends, and what its words say of its type."""

import re
from typing import Final

from pgwlm.sql.lexer import NUMBER, PARAMETER, STRING, Tokens, is_name, names

UNKNOWN: Final = 0
UNTYPED: Final = 1  # a string, parameter or NULL, which takes the type that it meets
TEXT: Final = 2
BOOLEAN: Final = 3
# A user's table may have a column of the same name and another type.
TEXT_BY_NAME: Final = 4
BOOLEAN_BY_NAME: Final = 5

# Those of the system tables, and of pg_user, that hold names or ids.
_TEXT_COLUMNS: Final = names(
    """
    action_value database database_name db_name evictable is_diskbased label name query_label
    query_text querytxt rule rule_name service_class_name short_query_accelerated state status
    substring text usename user_name username
    """
)
_BOOLEAN_COLUMNS: Final = names(
    "query_group_wild_card result_cache_hit user_group_wild_card user_role_wild_card usesuper"
)
_TEXT_KEYWORDS: Final = names("current_user session_user user")
_TEXT_FUNCTIONS: Final = names(
    """
    btrim chr concat initcap left listagg lpad ltrim md5 quote_ident regexp_replace repeat replace
    right rpad rtrim split_part substr substring to_char translate trim
    """
)
_TEXT_TYPES: Final = names("bpchar char character text varchar")
_IN_TYPE_NAMES: Final = names("precision varying with without time zone")
_NOT_OPERANDS: Final = names(
    "all between distinct from ilike in like not select similar values when with"
)
_FOLLOWS_CALL: Final = names("filter over within")
_MAX_CASE_DEPTH: Final = 24

# What a string could be, other than text: a number, a time, a range or an array.
_MAY_BE_NO_TEXT: Final = re.compile(
    r"\d|inf|nan|now|today|tomorrow|yesterday|epoch|allballs|empty|[(\[{].*[)\]}]", re.DOTALL
)


class Operand:
    """A constant, column, call, CASE or parenthesis, with its casts: tokens `start` to `end`."""

    def __init__(self, start: int, end: int, kind: int) -> None:
        self.start = start
        self.end = end  # the token after its last
        self.kind = kind


def read_operand(tokens: Tokens, partners: dict[int, int], start: int) -> Operand | None:
    word, at, kind = tokens.word(start), start + 1, UNKNOWN
    if word in (STRING, PARAMETER, "null"):
        is_text = word == STRING and not _MAY_BE_NO_TEXT.search(tokens.string(start).lower())
        kind = TEXT if is_text else UNTYPED
    elif word == "true" or word == "false":
        kind = BOOLEAN
    elif word == "(":
        at = partners[start] + 1
    elif word == "case":
        at = _case_end(tokens, start)
    elif is_name(word) and word not in _NOT_OPERANDS:
        at, kind = _named(tokens, partners, start)
    elif word != NUMBER:
        return None
    while tokens.word(at) == "::" or tokens.word(at) == "[":
        if tokens.word(at) == "[":
            at, kind = partners[at] + 1, UNKNOWN
            continue
        at = _name_end(tokens, at + 1)
        kind = _kind_of_type(tokens.word(at - 1))
        while tokens.word(at) in _IN_TYPE_NAMES or tokens.word(at) == "(":
            at = (partners[at] if tokens.word(at) == "(" else at) + 1
    return Operand(start, at, kind)


def _named(tokens: Tokens, partners: dict[int, int], start: int) -> tuple[int, int]:
    at = _name_end(tokens, start)
    name = tokens.name(at - 1)
    if tokens.word(at) == STRING:  # as in date '2024-01-01'
        return at + 1, UNKNOWN
    if tokens.word(at) != "(":
        if at == start + 1 and tokens.word(start) in _TEXT_KEYWORDS:
            return at, TEXT
        if name in _BOOLEAN_COLUMNS:
            return at, BOOLEAN_BY_NAME
        return at, TEXT_BY_NAME if name in _TEXT_COLUMNS else UNKNOWN
    kind = TEXT if at == start + 1 and name in _TEXT_FUNCTIONS else UNKNOWN
    at = partners[at]
    if name == "cast":
        sized = tokens.word(at - 1) == ")"
        kind = _kind_of_type(tokens.word(partners[at - 1] - 1 if sized else at - 1))
    at += 1
    while tokens.word(at) in _FOLLOWS_CALL:
        at += 2 if tokens.word(at) == "within" else 1
        at = (partners[at] if tokens.word(at) == "(" else at) + 1
    return at, kind


def _kind_of_type(name: str) -> int:
    return TEXT if name in _TEXT_TYPES else BOOLEAN if name in ("bool", "boolean") else UNKNOWN


def _name_end(tokens: Tokens, at: int) -> int:
    while tokens.word(at + 1) == ".":
        at += 2
    return at + 1


def _case_end(tokens: Tokens, at: int) -> int:
    depth = 0
    while tokens.word(at) and depth < _MAX_CASE_DEPTH:
        if tokens.word(at - 1) != ".":
            depth += (tokens.word(at) == "case") - (tokens.word(at) == "end")
        at += 1
        if not depth:
            return at
    return len(tokens.words)
