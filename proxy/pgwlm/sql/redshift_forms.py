"""Finds what Redshift lets go unsaid: a conversion between types, or a subquery's name.

Types are not known here. So an operand that may need converting is only passed through
`wlm.coerced`, which leaves it as it is unless the server finds two types that it can't compare.
"""

from typing import Final

from pgwlm.sql.lexer import NUMBER, PARAMETER, STRING, Tokens, is_name, names
from pgwlm.sql.redshift_operands import (
    BOOLEAN,
    BOOLEAN_BY_NAME,
    TEXT,
    TEXT_BY_NAME,
    UNKNOWN,
    Operand,
    read_operand,
)

_AFTER_FROM: Final = names(
    "where group having window order limit offset fetch for union intersect except returning"
)
_JOINS: Final = names("join inner left right full cross natural on using")
_ENDS_ITEM: Final = _AFTER_FROM | _JOINS | {"", ";", ")", ","}
_ENDS_EXPRESSION: Final = _ENDS_ITEM | names("and or when then else end as from asc desc nulls")
_STARTS_CONDITION: Final = names("where having on and or not when")
_STARTS_EXPRESSION: Final = _STARTS_CONDITION | names("select distinct by then else ( ,")
_COMPARISONS: Final = names("= <> != < > <= >=")
_TRUTHS: Final = names("true false")
_QUERY_STARTS: Final = names("select with values table")
_CONTINUES_QUERY: Final = _AFTER_FROM | {")"}
_COUNTING: Final = names("charindex coalesce count len length max min nvl position strpos sum")


class Coercion:
    """`operand` is to get the type of `like`, which is a column or else the SQL of a constant."""

    def __init__(self, operand: Operand, like: Operand | str) -> None:
        self.operand = operand
        self.like = like


class _Level:
    """What is known inside one pair of parentheses."""

    def __init__(self, in_query: bool, in_from: bool) -> None:
        self.in_query = in_query  # so = compares, and does not assign
        self.in_from = in_from
        self.selects = False
        self.in_between = False
        self.cases: list[bool] = []  # whether each open CASE has conditions after its WHENs


class Forms:
    """Of all the statements of one text."""

    def __init__(self, tokens: Tokens, partners: dict[int, int]) -> None:
        self._tokens = tokens
        self._partners = partners
        self.coercions: list[Coercion] = []
        self.concatenations: set[int] = set()  # the tokens + that join texts
        self.unnamed: list[int] = []  # the last token of each subquery that lacks an alias

    def read(self, start: int, end: int) -> None:
        tokens = self._tokens
        if tokens.word(start) in ("grant", "revoke"):
            return
        levels = [_Level(False, False)]
        for at in range(start, end):
            word, previous, level = tokens.word(at), tokens.word(at - 1), levels[-1]
            if word == "(" or word == "[":
                is_item = level.in_from and previous in ("from", "join", "lateral", ",", "(")
                is_query = is_item and self._is_query(at)
                if is_query and tokens.word(self._partners[at] + 1) in _ENDS_ITEM:
                    self.unnamed.append(self._partners[at])
                level = _Level(level.in_query, is_item and not is_query)
                levels.append(level)
            elif word == ")" or word == "]":
                levels.pop()
            elif previous == "." or (previous == "as" and word != "select"):
                continue
            else:
                self._follow(level, at)
            if word == "and" and level.in_between:
                level.in_between = False
            elif level.in_query and word in _STARTS_EXPRESSION and previous != "is":
                has_top = tokens.words[at + 1 : at + 3] == ["top", NUMBER]
                self._read_expression(at + 1 + 2 * has_top, self._starts_condition(level, word))

    def _follow(self, level: _Level, at: int) -> None:
        word, previous = self._tokens.word(at), self._tokens.word(at - 1)
        if word == "select":
            level.in_query = level.selects = True
            level.in_from = False
        elif word == "from":
            level.in_from = level.in_from or (level.selects and previous != "distinct")
        elif word == "set" and previous == "update":  # of ON CONFLICT
            level.in_query = level.in_from = False
        elif word in _AFTER_FROM:
            level.in_query = level.in_query or word == "where"
            level.in_from = False
        elif word == "between":
            level.in_between = True
        elif word == "case":
            level.cases.append(self._tokens.word(at + 1) == "when")
        elif word == "end" and level.cases:
            level.cases.pop()

    def _starts_condition(self, level: _Level, word: str) -> bool:
        if word == "when":
            return bool(level.cases) and level.cases[-1]
        return word in _STARTS_CONDITION and (word != "on" or level.in_from)

    def _ends_expression(self, at: int) -> bool:
        word = self._tokens.word(at)
        is_alias = is_name(word) and self._tokens.word(at + 1) in (",", "from")
        return word in _ENDS_EXPRESSION or (is_alias and word not in ("isnull", "notnull"))

    def _is_query(self, opening: int) -> bool:
        first = self._tokens.word(opening + 1)
        if first != "(":
            return first in _QUERY_STARTS
        after = self._tokens.word(self._partners[opening + 1] + 1)
        return after in _CONTINUES_QUERY and self._is_query(opening + 1)

    def _read_expression(self, at: int, is_condition: bool) -> None:
        tokens = self._tokens
        left = self._read_sum(at)
        if left is None:
            return
        word, following = tokens.word(left.end), tokens.word(left.end + 1)
        if word in _COMPARISONS:
            right = self._read_sum(left.end + 1)
            if right is not None and self._ends_expression(right.end):
                self._compare(left, right)
        elif (following if word == "not" else word) in ("like", "ilike"):
            if left.kind == UNKNOWN:
                self.coercions.append(Coercion(left, "''::text"))
        elif self._may_be_number(left) and (
            word in ("and", "or")
            or (is_condition and self._ends_expression(left.end))
            or (word == "is" and tokens.word(left.end + 1 + (following == "not")) in _TRUTHS)
        ):
            self.coercions.append(Coercion(left, "true"))

    def _read_sum(self, at: int) -> Operand | None:
        """Operands with + or || between them, as one."""
        terms: list[Operand] = []
        start, is_text = at, False
        while True:
            term = read_operand(self._tokens, self._partners, at)
            if term is None:
                return None
            terms.append(term)
            at, joint = term.end + 1, self._tokens.word(term.end)
            if joint != "+":
                is_text = self._concatenate(terms) or is_text
                terms = []
                if joint != "||":
                    break
        if term.start == start:
            return term
        return Operand(start, term.end, TEXT if is_text else UNKNOWN)

    def _concatenate(self, terms: list[Operand]) -> bool:
        """Of terms with + between them. Numbers that come before the first text stay a sum."""
        adds_number = any(self._tokens.word(term.end - 1) == NUMBER for term in terms)
        if adds_number or not any(term.kind == TEXT for term in terms):
            return False
        first = [term.kind in (TEXT, TEXT_BY_NAME) for term in terms].index(True)
        self.concatenations.update([term.start - 1 for term in terms[max(first, 1) :]])
        return True

    def _compare(self, left: Operand, right: Operand) -> None:
        if self._is_untyped(left) or self._is_untyped(right):
            return
        for kinds, constant in (
            ((BOOLEAN, BOOLEAN_BY_NAME), "true"),
            ((TEXT, TEXT_BY_NAME), "''::text"),
        ):
            if left.kind in kinds or right.kind in kinds:
                typed, other = (left, right) if left.kind in kinds else (right, left)
                if other.kind not in kinds:
                    like = constant if typed.kind == kinds[0] else typed
                    self.coercions.append(Coercion(other, like))
                return

    def _is_untyped(self, operand: Operand) -> bool:
        """Or a row or a set, as in `= ANY (...)`, which can't be a function's argument."""
        words = self._tokens.words[operand.start : operand.end]
        if words[0] == "(" and self._partners[operand.start] == operand.end - 1:
            return not self._is_query(operand.start)
        return words[0] in ("any", "some") or words in ([STRING], [PARAMETER], ["null"])

    def _may_be_number(self, operand: Operand) -> bool:
        words = self._tokens.words[operand.start : operand.end]
        is_column = all(word == "." or is_name(word) for word in words) and words[0] != "case"
        return operand.kind == UNKNOWN and (
            is_column or words == [NUMBER] or (words[0] in _COUNTING and "(" in words)
        )
