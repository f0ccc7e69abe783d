"""Redshift's functions, each in PostgreSQL's terms."""

from collections.abc import Callable
from typing import Final

from pgwlm.sql.lexer import NUMBER, PARAMETER, STRING, Tokens, names
from pgwlm.sql.redshift_dates import FIELDS, UNITS
from pgwlm.sql.system_names import SCHEMA

MAX_RESULT_BYTES: Final = 256 << 10  # an alias that uses another twice doubles the text

FUNCTIONS: Final = names(
    "dateadd datediff getdate trunc decode nvl nvl2 isnull len listagg date_part datepart median"
    " charindex convert_timezone date_add date_diff"
)
DATE_ARITHMETIC: Final = names("dateadd datediff date_add date_diff")
_OF_TEXT: Final = names("trim btrim ltrim rtrim left right length substring")
_PERCENTILES: Final = names("percentile_cont percentile_disc")
# PostgreSQL has these too, but for fewer types or forms.
SHARED: Final = _OF_TEXT | _PERCENTILES | {"round"}

# What Redshift calls a column that is one of these calls and has no alias.
COLUMN_NAMES: Final = {
    **{
        name: name
        for name in names("charindex date_add date_diff len listagg median") | _PERCENTILES
    },
    "dateadd": "date_add",
    "datediff": "date_diff",
    "date_part": "pgdate_part",
    "datepart": "pgdate_part",
}
_KEYWORD_ARGUMENTS: Final = names("both leading trailing from for similar")
_BINDS_TIGHTER: Final = names("* / % ^ :: :")


class TooLongError(Exception):
    pass


class Calls:
    """Each translation is a text, and the last of the tokens that it replaces."""

    def __init__(
        self,
        tokens: Tokens,
        partners: dict[int, int],
        render: Callable[[int, int], str],
        is_no_column: Callable[[int], bool],
    ) -> None:
        """`render` translates a span of tokens, since arguments may hold Redshift's SQL too."""
        self._tokens = tokens
        self._partners = partners
        self._render = render
        self._is_no_column = is_no_column

    def translate(self, at: int) -> tuple[str, int] | None:
        """The call whose name is this token. None if it needs no change, or can't have one."""
        tokens = self._tokens
        name, close = tokens.word(at), self._partners[at + 1]
        spans = self._arguments(at + 1)
        count = len(spans)
        first = tokens.word(at + 2) if count and spans[0][1] == at + 3 else ""
        if name in DATE_ARITHMETIC and count == 3:
            name = name.replace("_", "")
            unit = UNITS.get(tokens.string(at + 2).lower() if first == STRING else first)
            if unit is None:
                return None
            amount = self._render(*spans[1]) if name == "dateadd" else self._moment(*spans[1])
            return f"{SCHEMA}.{name}('{unit}', {amount}, {self._moment(*spans[2])})", close
        if name in ("date_part", "datepart") and count == 2:
            if first in FIELDS and self._is_no_column(at + 2):
                return f"date_part('{FIELDS[first]}', {self._render(*spans[1])})", close
            return "date_part", at
        if name == "getdate" and count == 0:
            return self.clock(name, close)
        if name == "trunc" and count == 1:
            return f"{SCHEMA}.{name}", at
        if name == "convert_timezone" and count in (2, 3):
            zones = ", ".join([self._render(*span) for span in spans[:-1]])
            return f"{SCHEMA}.{name}({zones}, {self._moment(*spans[-1])})", close
        if name == "nvl" or name == "isnull":
            return "coalesce", at
        if (name in _OF_TEXT or name == "len") and count and not self._has_keywords(*spans[0]):
            text, *rest = [self._render(*span) for span in spans]
            arguments = ", ".join([f"{SCHEMA}.as_text({text})", *rest])
            return f"{'length' if name == 'len' else name}({arguments})", close
        if name == "round" and count == 2:
            return f"round(({self._render(*spans[0])})::numeric, {self._render(*spans[1])})", close
        if name == "charindex" and count == 2:
            return f"strpos({self._render(*spans[1])}, {self._render(*spans[0])})", close
        if name in _PERCENTILES and count == 1:
            return self._percentile(name, self._render(*spans[0]), close)
        if name == "median" and count == 1:
            if tokens.word(close + 1) == "over":
                return f"{SCHEMA}.percentile_cont(point(0.5, {self._render(*spans[0])}))", close
            return f"percentile_cont(0.5) WITHIN GROUP (ORDER BY {self._render(*spans[0])})", close
        if name == "nvl2" and count == 3:
            test, present, absent = [self._render(*span) for span in spans]
            return f"CASE WHEN ({test}) IS NULL THEN {absent} ELSE {present} END", close
        if name == "decode" and count >= 3:
            return _decode([self._render(*span) for span in spans]), close
        if name == "listagg" and count in (1, 2):
            return self._listagg(spans, close)
        return None

    def clock(self, name: str, last: int) -> tuple[str, int]:
        """A number that is added to it, or taken from it, is days."""
        tokens, call = self._tokens, f"{SCHEMA}.{name}()"
        sign = tokens.word(last + 1)
        is_shifted = sign in ("+", "-") and tokens.word(last + 2) == NUMBER
        if not is_shifted or tokens.word(last + 3) in _BINDS_TIGHTER:
            return call, last
        return f"{call} {sign} {tokens.spelling(last + 2)} * interval '1 day'", last + 2

    def _arguments(self, opening: int) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        start = at = opening + 1
        close = self._partners[opening]
        while at < close:
            word = self._tokens.word(at)
            if word == ",":
                spans.append((start, at))
                start = at + 1
            at = (self._partners[at] if word in ("(", "[") else at) + 1
        return [*spans, (start, close)] if close > opening + 1 else []

    def _has_keywords(self, at: int, end: int) -> bool:
        """As in `trim(BOTH FROM x)`."""
        while at < end and self._tokens.word(at) not in _KEYWORD_ARGUMENTS:
            at = (self._partners[at] if self._tokens.word(at) in ("(", "[") else at) + 1
        return at < end

    def _moment(self, start: int, end: int) -> str:
        text = self._render(start, end)
        untyped = end == start + 1 and self._tokens.word(start) in (STRING, PARAMETER, "null")
        return text if untyped else f"{SCHEMA}.utc({text})"

    def _percentile(self, name: str, fraction: str, close: int) -> tuple[str, int] | None:
        """With OVER, which PostgreSQL refuses after WITHIN GROUP."""
        tokens = self._tokens
        if tokens.words[close + 1 : close + 6] != ["within", "group", "(", "order", "by"]:
            return None
        end = self._partners[close + 3]
        if tokens.words[end + 1 : end + 3] != ["over", "("]:
            return None
        direction = tokens.word(end - 1)
        value = self._render(close + 6, end - (direction in ("asc", "desc")))
        window = self._render(end + 1, self._partners[end + 2] + 1)
        sign = "-" if direction == "desc" else ""
        call = f"({sign}{SCHEMA}.{name}(point({fraction}, {sign}({value}))) {window})"
        return call, self._partners[end + 2]

    def _listagg(self, spans: list[tuple[int, int]], close: int) -> tuple[str, int]:
        tokens = self._tokens
        start, end = spans[0]
        distinct = tokens.word(start) == "distinct"
        value = self._render(start + distinct, end)
        separator = self._render(*spans[1]) if len(spans) == 2 else "''"
        order = ""
        if tokens.words[close + 1 : close + 4] == ["within", "group", "("]:
            order = " " + self._render(close + 4, self._partners[close + 3])
            close = self._partners[close + 3]
        window = ""
        if tokens.words[close + 1 : close + 3] == ["over", "("]:
            partition = self._render(close + 3, self._partners[close + 2])
            frame = "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
            window, order = f" OVER ({partition}{order} {frame})", ""
            close = self._partners[close + 2]
        if distinct:
            order = order or ("" if window else f" ORDER BY ({value})")
            values = f"array_agg(({value})::text{order}){window}"
            return f"{SCHEMA}.list_distinct({values}, {separator})", close
        return f"string_agg(({value})::text, {separator}{order}){window}", close


def _decode(arguments: list[str]) -> str:
    value, rest = arguments[0], arguments[1:]
    if len(value) * len(rest) > 2 * MAX_RESULT_BYTES:
        raise TooLongError
    otherwise = f" ELSE {rest.pop()}" if len(rest) % 2 else ""
    cases = [
        f" WHEN ({value}) IS NOT DISTINCT FROM ({rest[at]}) THEN {rest[at + 1]}"
        for at in range(0, len(rest), 2)
    ]
    return f"CASE{''.join(cases)}{otherwise} END"
