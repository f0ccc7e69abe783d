"""Finds where a statement reads one of Redshift's system tables, or calls one of its functions."""

from typing import Final

from pgwlm.sql.lexer import STRING, Tokens, is_name, names
from pgwlm.sql.system_names import OCIENT_TABLE, SCHEMA, SYSTEM_FUNCTIONS, SYSTEM_TABLES

_SCHEMAS: Final = ("", SCHEMA, "pg_catalog")  # Redshift keeps them in the last
_ENDS_FROM: Final = names(
    "select values where group having window order limit offset fetch for union intersect except"
    " returning set to"
)
_BEFORE_TABLE_COMMAND: Final = names("( ) as union intersect except all explain for")
_DEFINING: Final = names("create alter do import")


class Mention:
    def __init__(self, at: int, name: str, schema: str) -> None:
        self.at = at  # its token
        self.name = name
        self.schema = schema  # as written, or ""

    def is_surely_ours(self) -> bool:
        """A user may have a table of this name on the search path, or in a schema called sys."""
        return self.schema in (SCHEMA, "pg_catalog")


def pair_brackets(tokens: Tokens) -> dict[int, int]:
    """Each bracket's partner, both ways. One that is never closed pairs with the end."""
    partners: dict[int, int] = {}
    opened: list[int] = []
    for at, word in enumerate(tokens.words):
        if word == "(" or word == "[":
            opened.append(at)
            partners[at] = len(tokens.words)
        elif (word == ")" or word == "]") and opened:
            partners[at] = opened.pop()
            partners[partners[at]] = at
    return partners


def find_mentions(tokens: Tokens, partners: dict[int, int], start: int, end: int) -> list[Mention]:
    """Of one statement. A column, an alias or a WITH query of the same name is no mention."""
    grants = tokens.word(start) in ("grant", "revoke")
    recursive = "recursive" in tokens.words[start:end]
    mentions: list[Mention] = []
    with_queries: list[tuple[str, int, int]] = []  # and the tokens within which each is known
    outer: list[tuple[bool, bool, int]] = []
    selects = in_from = expects_table = False
    level_end = end
    for at in range(start, end):
        word, previous, following = tokens.word(at), tokens.word(at - 1), tokens.word(at + 1)
        keyword = "" if previous == "." else word
        if word == "(" or word == "[":
            outer.append((selects, in_from, level_end))
            selects, in_from, level_end = False, expects_table, partners[at]
        elif word == ")" or word == "]":
            selects, in_from, level_end = outer.pop()
            expects_table = False
        elif word == ",":
            expects_table = in_from
        elif keyword in _ENDS_FROM or (grants and keyword == "from"):
            selects = selects or keyword == "select" or keyword == "set"
            in_from = expects_table = False
        elif keyword == "from":
            if previous != "distinct" and (selects or previous == "delete"):
                in_from = expects_table = True
        elif keyword == "join" or (grants and keyword == "on"):
            in_from = expects_table = True
        elif keyword == "using":
            expects_table = following != "(" and tokens.word(start) in ("delete", "merge")
        elif keyword == "table":
            expects_table = grants or at == start or previous in _BEFORE_TABLE_COMMAND
        elif not (word == "." or following == "." or keyword in ("lateral", "only")):
            name = tokens.name(at)
            schema = tokens.name(at - 2) if previous == "." else ""
            if name in SYSTEM_FUNCTIONS:
                named = following == "(" and (grants or previous not in ("function", "exists"))
            else:
                named = name in SYSTEM_TABLES and expects_table and following != "("
            if named and (schema in _SCHEMAS or (schema, name) == OCIENT_TABLE):
                if schema or not any(n == name and a < at < z for n, a, z in with_queries):
                    mentions.append(Mention(at, name, schema))
            elif name in SYSTEM_TABLES and previous in ("with", "recursive", ","):
                body_end = _with_query_end(tokens, partners, at)
                if body_end:
                    with_queries.append((name, at if recursive else body_end, level_end))
            expects_table = False
    return mentions


def may_create(tokens: Tokens, start: int, end: int, mentions: list[Mention]) -> set[str]:
    """The system names that this statement may give to something of the user's own."""
    words = tokens.words[start:end]
    if words[0] not in _DEFINING and (words[0] != "select" or "into" not in words):
        return set()
    read = {mention.at for mention in mentions}
    system_names = SYSTEM_TABLES | SYSTEM_FUNCTIONS
    created: set[str] = set()
    for at in range(start, end):
        if words[0] == "do" and tokens.word(at) == STRING:
            body = tokens.spelling(at).lower()
            created.update([name for name in system_names if name in body])
        elif is_name(tokens.word(at)) and at not in read and tokens.word(at + 1) != ".":
            created.add(tokens.name(at))
    return created & system_names


def _with_query_end(tokens: Tokens, partners: dict[int, int], name: int) -> int:
    """Where the WITH query that starts with this name ends; 0 if it is none."""
    at = partners[name + 1] + 1 if tokens.word(name + 1) == "(" else name + 1
    if tokens.word(at) != "as":
        return 0
    at += 1
    while tokens.word(at) in ("not", "materialized"):
        at += 1
    return partners[at] if tokens.word(at) == "(" else 0
