"""What kind of work one statement is, by its words."""

import re
from typing import Final

from pgwlm.sql.lexer import STRING, Tokens

_QUERY_STARTS: Final = frozenset({"select", "values", "table", "with", "("})
_CHANGES: Final = frozenset({"insert", "update", "delete", "merge"})
_VERBS: Final = _CHANGES | {"select", "values", "table"}
_AFTER_CHANGE_VERB: Final = {"insert": "into", "merge": "into", "delete": "from"}
_LOCK_STRENGTHS: Final = frozenset({"update", "share", "no", "key"})
_TABLE_MODIFIERS: Final = frozenset({"global", "local", "temp", "temporary", "unlogged"})
_EXPLAIN_WORDS: Final = frozenset({"analyze", "analyse", "verbose"})
_SCHEMA_CHANGES: Final = frozenset({"ddl", "alter", "create_table_as", "call"})
_MAY_HOLD_DDL: Final = re.compile(r"\b(create|alter|drop|grant|revoke|reassign|execute|call)\b")
EXPLAINABLE: Final = _CHANGES | {"select", "create_table_as", "declare", "execute"}
_KINDS: Final = {
    "alter": "alter",
    "analyse": "analyze",
    "analyze": "analyze",
    "call": "call",
    "do": "call",
    "execute": "execute",
    "fetch": "fetch",
    "move": "fetch",
    "vacuum": "vacuum",
    **{verb: verb for verb in _CHANGES},
    **dict.fromkeys(("checkpoint", "load", "lock", "notify"), "utility"),
    **dict.fromkeys(("cluster", "comment", "create", "drop", "grant", "import"), "ddl"),
    **dict.fromkeys(("reassign", "refresh", "reindex", "revoke", "security", "truncate"), "ddl"),
}


class Command:
    """One statement that needs a slot: the tokens from `start` up to `end`."""

    def __init__(self, tokens: Tokens, start: int, end: int) -> None:
        self.kind: str = _KINDS.get(tokens.word(start), "unknown")
        self.read = False
        self.writes: bool = self.kind != "fetch"
        self.copies_in = False
        self.with_hold = False
        self.query: int = -1  # where its query starts, if it does nothing but run one
        self.changes_schema = False
        self._tokens = tokens
        self._end = end
        first = tokens.word(start)
        if first in _QUERY_STARTS:
            self._select(start)
        elif first == "copy":
            self._copy(start)
        elif first == "create":
            self._create(start)
        elif first == "declare":
            self._declare(start)
        elif first == "explain":
            self._explain(start)
        if first == "do":
            found = _MAY_HOLD_DDL.search(tokens.folded, tokens.starts[start], tokens.ends[end - 1])
            self.changes_schema = found is not None
        elif self.kind in _SCHEMA_CHANGES:
            self.changes_schema = True
        self.explainable: bool = self.kind in EXPLAINABLE

    def _select(self, start: int) -> None:
        tokens = self._tokens
        verb = ""
        depth = 0
        changes = into = False
        in_with = tokens.word(start) == "with"
        previous = ""
        for at in range(start, self._end):
            word = tokens.words[at]
            if word == "(":
                depth += 1
            elif word == ")":
                depth -= 1
            elif previous == "." or previous == "as":
                word = ""  # any keyword may name a column here
            elif word in _VERBS:
                is_verb = word not in _CHANGES or self._starts_change(at)
                changes = changes or (is_verb and word in _CHANGES)
                if is_verb and not verb and not (in_with and depth):
                    verb = word
            elif word == "into":
                into = into or previous not in _CHANGES or not changes
            elif word == "for" and tokens.word(at + 1) in _LOCK_STRENGTHS:
                changes = True
            previous = word
        self.kind = verb if verb in _CHANGES else "create_table_as" if into else "select"
        self.read = not changes
        self.writes = changes or into
        self.query = -1 if self.writes else start

    def _starts_change(self, at: int) -> bool:
        """These verbs are not reserved, so a column may bear their name."""
        tokens = self._tokens
        word, following = tokens.word(at), tokens.word(at + 1)
        if word != "update":
            return following == _AFTER_CHANGE_VERB[word]
        return tokens.word(at - 1) != "for" and following not in (",", ")", "as", "from", "")

    def _find(self, start: int, wanted: tuple[str, ...]) -> int:
        """The first of these words outside parentheses, else the end."""
        words = self._tokens.words
        depth = 0
        for at in range(start, self._end):
            word = words[at]
            if word == "(":
                depth += 1
            elif word == ")":
                depth -= 1
            elif not depth and word in wanted and words[at - 1] != ".":
                return at
        return self._end

    def _copy(self, start: int) -> None:
        tokens = self._tokens
        direction = self._find(start, ("from", "to"))
        # The server takes STDIN and STDOUT as the same word.
        with_client = tokens.word(direction + 1) not in (STRING, "program")
        if tokens.word(direction) != "to":
            self.kind = "copy_from"
            self.copies_in = with_client
            return
        self.writes = False
        if tokens.word(start + 1) == "(":
            self._select(start + 1)
        self.kind = "copy_to"
        self.writes = self.writes or not with_client
        self.read = not self.writes
        self.query = -1

    def _create(self, start: int) -> None:
        tokens = self._tokens
        at = start + 1
        while tokens.word(at) in _TABLE_MODIFIERS:
            at += 1
        if tokens.word(at) not in ("table", "materialized"):
            return
        query = self._find(at, ("as",)) + 1
        if query < self._end:
            if tokens.word(at) == "table" and tokens.word(query) in _QUERY_STARTS:
                self._select(query)
            self.kind = "create_table_as"
            self.writes = True
            self.query = -1

    def _declare(self, start: int) -> None:
        at = self._find(start, ("for",))
        self._select(at + 1)
        self.kind = "declare"
        self.read = False
        self.with_hold = self._tokens.word(at - 2) == "with" and self._tokens.word(at - 1) == "hold"

    def _explain(self, start: int) -> None:
        tokens = self._tokens
        self.kind = "explain"
        at = start + 1
        if tokens.word(at) == "(" and tokens.word(at + 1) not in _QUERY_STARTS:
            while at < self._end and tokens.word(at - 1) != ")":
                at += 1
        while tokens.word(at) in _EXPLAIN_WORDS:
            at += 1
        runs = any(tokens.name(option) in ("analyze", "analyse") for option in range(start, at))
        self.writes = runs
        if runs and at < self._end and tokens.word(at) != "explain":
            explained = Command(tokens, at, self._end)
            self.writes = explained.writes
            self.changes_schema = explained.changes_schema


def runs_its_calls(tokens: Tokens, start: int, end: int) -> bool:
    """Other statements store a call, as in a view, or only name the function, as in GRANT."""
    if tokens.word(start) == "prepare":
        return True
    kind = Command(tokens, start, end).kind
    stores = "materialized" in tokens.words[start:end]
    return not stores and (kind in EXPLAINABLE or kind in ("copy_to", "explain", "call"))
