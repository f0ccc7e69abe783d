"""What may be kept of a statement: everything that is stored, logged or sent passes through here.

`mode` is the setting `history_text`. No list of patterns can find every secret, so unless it is
"full", all constants and comments go. Where their end is in doubt, so does the rest of the text,
from its first apostrophe on: after a stray one, the strings are what seems to lie between them.
"""

import re
from collections.abc import Collection
from typing import Final

from pgwlm.sql.masking import display_text
from pgwlm.sql.tags import read_tags

HIDDEN: Final = "$1"

CACHE_CHARACTERS: Final = 1 << 20
_ITEM_CHARACTERS: Final = 200

_CONSTANT: Final = "\0"  # marks their places until they are numbered; no SQL has one
_FLAGS: Final = re.ASCII | re.DOTALL

_LETTER: Final = r"[^\0-@\[-^`{-\x7f]"
_NAME: Final = rf"{_LETTER}[^\0-#%-/:-@\[-^`{{-\x7f]*+"
_KEPT: Final = (
    rf"(?>[^\w'\"$./\x80-\U0010ffff-]++|(?![eEbBxXnN]'|[uU]&'){_NAME}"
    r"""|"[^"]*+"|\$\d++|\.\.|\.(?!\d)|-(?!-)|/(?!\*))*+"""
)
_IN_COMMENT: Final = r"[^*/]++|\*(?!/)|/(?!\*)"
_COMMENT: Final = rf"--[^\n\r]*+|/\*(?>{_IN_COMMENT}|/\*(?>{_IN_COMMENT})*+\*/)*+\*/"
_NUMBER: Final = r"\.?\d(?>[eE][-+]\d|\w|\.(?!\.))*+"
# Whether \' ends an ordinary string depends on a setting, so such a string doesn't match.
_STRING: Final = (
    r"(?<=[eE] )'\\'(?<=(?i:escape) ...)(?!')|[eE]'(?>[^'\\]++|\\.|'')*+'"
    r"|(?:[bBxXnN]|[uU]&)?'(?>[^'\\]++|\\[^']|'')*+'"
)
_WORD_ENDS: Final = r"(?![\w\x80-\U0010ffff])"  # or the string may be the start of 'it's'
_DOLLAR_STRING: Final = r"(?P<tag>\$[\w\x80-\U0010ffff]*+\$).*?(?P=tag)"
_PIECE: Final = re.compile(
    rf"({_KEPT})(?:({_NUMBER}|(?:{_STRING}){_WORD_ENDS}|{_DOLLAR_STRING})|({_COMMENT})|(.+)|\Z)",
    _FLAGS,
)
_LONE_DIGITS: Final = re.compile(r"\d(?<![\w$\x80-\U0010ffff]\d)\d*+", _FLAGS)
_LONG_LIST: Final = re.compile(r"\0(?>,\s*+\0){9,}+")
_PARAMETER: Final = re.compile(r"\$(\d{1,5})")
# Constants that are written like names: a custom parameter's value, and a misquoted password.
_BARE_VALUE: Final = re.compile(
    r'(\bset\s++(?:local\s++|session\s++)?[\w$"]++\.[\w$".]++\s*+(?:=|to\b)\s*+|\bpassword\s*+(?="))'
    rf'(?>{_NAME}|"[^"]*+")++',
    _FLAGS | re.IGNORECASE,
)
_UNQUOTED_PASSWORD: Final = re.compile(
    r"(\b(?:create|alter)\s++(?:role|user)\s[^;]{0,300}?\spassword\s++)(?!null\b)[^\s;]++",
    _FLAGS | re.IGNORECASE,
)
_PLPGSQL_BLOCK: Final = re.compile(r"(\s*+do\s++)(\$\w*+\$)(.*)\2[\s;]*+", _FLAGS | re.IGNORECASE)

_BAD_SETTING: Final = re.compile(
    r'\A(priority|service class|wlm_query_slot_count|adjust\w+|enable_\w+) "(?:.*"(?= is not )|.*)',
    _FLAGS,
)
_OPENING_COMMENT: Final = re.compile(rf"\s*+({_COMMENT})", _FLAGS)
_SPACED_PAIR: Final = re.compile(r"\s=|=\s")


class _Cache:
    """Texts that differ only in their numbers share an entry. It is emptied when full."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int], tuple[str, bool]] = {}
        self._size = 0

    def normalized(self, sql: str, limit: int) -> str:
        shape = _LONE_DIGITS.sub("0", sql)
        entry = self._kept.get((shape, limit))
        if entry is None:
            kept = _normalized(shape, limit)
            entry = (kept, _LONE_DIGITS.search(kept) is not None)
            if self._size > CACHE_CHARACTERS:
                self._kept, self._size = {}, 0
            self._kept[shape, limit] = entry
            self._size += len(shape) + len(kept) + _ITEM_CHARACTERS
        kept, has_number_in_a_name = entry
        return _normalized(sql, limit) if has_number_in_a_name else kept


_cache: Final = _Cache()


def kept_text(text: bytes, encoding: str, limit: int, mode: str) -> str:
    """At most `limit` characters for `text`, which is in the Python codec `encoding`."""
    if mode == "full":
        return display_text(text, encoding, limit)
    if mode == "none":
        return ""
    # More than `limit`, since a long comment or string leaves room.
    sql = text[: max(4 * limit, 4096)].decode(encoding, "replace").replace("\0", "")
    return _cache.normalized(sql, limit)


def kept_message(message: str, mode: str) -> str:
    """An error or note of pgwlm's own. Those about a bad WLM setting quote its value."""
    return message if mode == "full" else _BAD_SETTING.sub(rf"\1 {HIDDEN}", message)


def kept_tags(
    tags: dict[str, str], text: bytes, is_whole: bool, wanted: Collection[str], mode: str
) -> dict[str, str]:
    """The tags that are meant as labels, or that are `wanted` by name.

    A line of SQL that was put aside, such as `-- pin = '1234',`, reads as a tag too. A label stands
    before or after the statement, and has no spaces around its `=`.
    """
    if mode == "full" or not tags or (is_whole and b"/*" not in text and b"--" not in text):
        return tags  # with no comment of its own, it has those of its BEGIN
    sql = text.decode("latin-1")
    comments: list[str] = []
    at = 0
    while opening := _OPENING_COMMENT.match(sql, at):
        comments.append(opening.group(1)[2:].removesuffix("*/"))
        at = opening.end()
    rest = sql[at:].rstrip("; \t\r\n")
    if rest.endswith("*/"):
        comments.append(rest[:-2].rpartition("/*")[2])
    labels = read_tags([each for each in comments if not _SPACED_PAIR.search(each)])
    return {name: value for name, value in tags.items() if name in labels or name in wanted}


def _normalized(sql: str, limit: int) -> str:
    return _numbered(_without_constants(sql)[:limit])[:limit]


def _without_constants(sql: str) -> str:
    block = _PLPGSQL_BLOCK.fullmatch(sql) if "$" in sql else None
    if block is not None and block.group(2) not in block.group(3):
        return f"{block.group(1)}$$ {_plain(block.group(3))} $$"
    return _plain(sql)


def _plain(sql: str) -> str:
    pieces: list[str] = []
    found: list[tuple[str, str, str, str, str]] = _PIECE.findall(sql)
    in_doubt = any(piece[4] for piece in found[-2:])  # the last may be the empty end
    for kept, constant, _, comment, unclear in found:
        if unclear or (in_doubt and ("'" in kept or constant.endswith("'"))):
            pieces.append(kept.partition("'")[0] + "...")
            break
        pieces.append(kept)
        pieces.append(_CONSTANT if constant else " " if comment else "")
    plain = "".join(pieces).strip()
    if len(found) > 10:
        plain = _LONG_LIST.sub(_CONSTANT + ", ...", plain)
    lowered = plain.lower()
    if "password" in lowered or ("set" in lowered and "." in lowered):
        plain = _BARE_VALUE.sub(r"\1" + _CONSTANT, plain)
        plain = _UNQUOTED_PASSWORD.sub(r"\1" + _CONSTANT, plain)
    return plain


def _numbered(plain: str) -> str:
    """As in pg_stat_statements, the numbers go on from the statement's own parameters."""
    if _CONSTANT not in plain:
        return plain
    last = max([0] + [int(each) for each in _PARAMETER.findall(plain)]) if "$" in plain else 0
    parts = plain.split(_CONSTANT)
    for index in range(1, len(parts)):
        parts[index] = f"${last + index}{parts[index]}"
    return "".join(parts)
