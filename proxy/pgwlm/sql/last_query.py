"""Rewrites calls of Redshift's pg_last_query_id() to read a setting that the proxy fills in."""

from typing import Final

from pgwlm.sql.command import runs_its_calls
from pgwlm.sql.lexer import Tokens
from pgwlm.sql.splitting import split

NAME: Final = "pg_last_query_id"
SETTING: Final = "wlm.last_query_id"

_VALUE: Final = f"(pg_catalog.current_setting('{SETTING}')::bigint)"
_NAMED_VALUE: Final = f"(SELECT {_VALUE} AS {NAME})"  # so that a column gets the function's name


def is_call(tokens: Tokens, at: int) -> bool:
    called = tokens.name(at) == NAME and tokens.words[at + 1 : at + 3] == ["(", ")"]
    return called and tokens.word(at - 1) != "."


def rewrite(text: bytes, dialect: int) -> bytes | None:
    """None if the text also does something else with the name, such as define the function."""
    tokens = Tokens(text, dialect)
    pieces: list[str] = []
    done = 0
    for start, end in split(tokens) or ():
        calls = [at for at in range(start, end) if is_call(tokens, at)]
        if calls and not runs_its_calls(tokens, start, end):
            return None
        takes_subquery = tokens.word(start) not in ("call", "execute")
        for at in calls:
            pieces.append(tokens.source[done : tokens.starts[at]])
            pieces.append(_NAMED_VALUE if takes_subquery else _VALUE)
            done = tokens.ends[at + 2]
    return ("".join(pieces) + tokens.source[done:]).encode("latin-1")
