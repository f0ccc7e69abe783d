"""Asks the catalog whether a read may be run again, run elsewhere, or remembered.

The text is not parsed. Every name and operator in it is taken to mean every object it could
mean, and the worst of those decides, so a mistake can only make the answer more careful.
"""

from typing import Final

from pgwlm.sql.classify import classify
from pgwlm.sql.fingerprint import has_clock_constant
from pgwlm.sql.lexer import ESCAPED_NAME, Tokens, is_name, names
from pgwlm.sql.purity_sql import PURITY_SQL
from pgwlm.sql.statement import CACHEABLE, PLAIN
from pgwlm.sql.time_casts import TimeCasts

_MAX_NAMES: Final = 1000
_MAX_NAME_BYTES: Final = 200
_OPERATOR_CHARACTERS: Final = "+-*/<>=~!@#%^&|`?"

# What IN, BETWEEN, LIKE, USING and the like stand for, and the sign that fingerprints ignore.
_IMPLIED_OPERATORS: Final = names("= <> < > <= >= ~ !~ ~~ !~~ ~~* !~~* -")
_UNPORTABLE_KEYWORDS: Final = names(
    """
    current_catalog current_date current_role current_schema current_time current_timestamp
    current_user localtime localtimestamp session_user system_user tablesample user
    """
)


def purity_query(text: bytes, dialect: int, any_schema: bool = False) -> bytes | None:
    """A SELECT whose one value is a level, USER_FUNCTION to CACHEABLE; None means IMPURE.

    The caller has seen that the text's own words write nothing. `any_schema` is for asking on
    a connection other than the one that runs the text.
    """
    tokens = Tokens(text, dialect)
    if tokens.unreadable or tokens.unread:
        return None
    words = {word for word in tokens.words if is_name(word)}
    operators = {word for word in tokens.words if word[0] in _OPERATOR_CHARACTERS}
    if ESCAPED_NAME in words or len(words) + len(operators) > _MAX_NAMES:
        return None
    if any(len(word) > _MAX_NAME_BYTES for word in words):
        return None
    if _spells_timetz(tokens):
        words.add("timetz")
    creates = classify(text, dialect).kind == "create_table_as"
    unportable = creates or bool(words & _UNPORTABLE_KEYWORDS) or has_clock_constant(tokens)
    casts = TimeCasts(tokens)
    called, fields = _possible_calls(tokens)
    if "treat" in called:  # TREAT(x AS f) means f(x)
        called = words
    return PURITY_SQL.format(
        names=_array(words),
        called=_array(called),
        fields=_array(fields),
        operators=_array(operators | set(_IMPLIED_OPERATORS)),
        times=_array(casts.columns),
        targets=_array(casts.other_types),
        creates=creates,
        any_schema=any_schema,
        ceiling=PLAIN if unportable or casts.doubtful else CACHEABLE,
    ).encode("latin-1")


def _spells_timetz(tokens: Tokens) -> bool:
    return any(
        word == "time" and tokens.word(at + 1) in ("with", "(")
        for at, word in enumerate(tokens.words)
    )


def _possible_calls(tokens: Tokens) -> tuple[set[str], set[str]]:
    """Names that may call any function, and those that may call a function of a whole row.

    `x.f` means `f(x)` where x has no column f. Only in `(x).f`, or where x stands for a function
    in FROM, can x be anything but a row.
    """
    called: set[str] = set()
    fields: set[str] = set()
    scalars = {")", "]"}
    for at, word in enumerate(tokens.words):
        if not is_name(word):
            continue
        before = tokens.word(at - (2 if tokens.word(at - 1) == "as" else 1))
        if tokens.word(at + 1) == "(":
            called.add(word)
        if tokens.word(at + 1) == "(" or before == ")" or before in _UNPORTABLE_KEYWORDS:
            scalars.add(tokens.name(at))
    for at, word in enumerate(tokens.words):
        if is_name(word) and tokens.word(at - 1) == ".":
            owner = tokens.name(at - 2)
            is_row = is_name(tokens.word(at - 2)) and owner not in scalars and owner.isascii()
            (fields if is_row else called).add(word)
    return called, fields


def _array(words: set[str]) -> str:
    return f"ARRAY[{','.join([_name(word) for word in sorted(words)])}]::pg_catalog.name[]"


def _name(word: str) -> str:
    # Dollar quotes, because these are bytes of the client's encoding: what looks like a backslash
    # may be half of a character.
    name = word.removeprefix('"')
    tag = "$n$"
    while tag[:-1] in name:
        tag = tag[:-1] + "n$"
    if word.isascii() or word.startswith('"'):
        return tag + name + tag
    return f"(pg_catalog.parse_ident({tag}{name}{tag}))[1]"  # the server's own case folding
