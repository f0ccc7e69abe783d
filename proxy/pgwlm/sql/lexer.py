"""Cuts SQL into tokens where PostgreSQL's scan.l does, in linear time and within a fixed budget.

The text is handled as Latin-1, one character for each byte, so offsets are byte offsets and no
encoding can fail. A token is a short string, so that analysis is plain comparison:

    select      a keyword or name, folded to lower case
    "Name       a quoted name: one leading quote, then the name itself
    <= ( ::     an operator or punctuation
    STRING, NUMBER, PARAMETER, CONSTANTS, ESCAPED_NAME

A group that is repeated possessively is always atomic, `(?>...)*+`. Before Python 3.11.5, a plain
group keeps the characters that its last, failed round consumed (gh-100061).
"""

import re
from typing import Final

STRING: Final = "'"
NUMBER: Final = "0"
PARAMETER: Final = "$"
CONSTANTS: Final = "0,0"  # a long run of constants with commas between them
ESCAPED_NAME: Final = '"'  # U&"...", which is not decoded; no real name is empty

# A dialect is a sum of these.
BACKSLASH_ESCAPES: Final = 1  # standard_conforming_strings is off
DOUBLE_BYTE: Final = 2  # the second byte of a character may look like ASCII
SHIFT_JIS: Final = 4  # likewise, but A1 to DF are characters of one byte
DIALECTS: Final = 6

MAX_TOKENS: Final = 8000

# Each of these is a step of its own inside a string, name or comment, so they are capped too.
_MARKS: Final = (b"''", b'""', b"\\", b"\n", b"\r", b"*")
_MAX_MARKS: Final = 100_000
_RARE: Final = 16  # fewer marks of a kind than this are not counted
_LEADING_COMMENT_BYTES: Final = 8192
_PLAIN_BYTES: Final = 64
_NEWLINE: Final = 10
_SPACE: Final = 32
_DOLLAR: Final = 36
_EQUALS: Final = 61

_CLIENT_ONLY_ENCODINGS: Final = {
    "BIG5": DOUBLE_BYTE,
    "GB18030": DOUBLE_BYTE,
    "GBK": DOUBLE_BYTE,
    "JOHAB": DOUBLE_BYTE,
    "UHC": DOUBLE_BYTE,
    "SJIS": SHIFT_JIS,
    "SHIFT_JIS_2004": SHIFT_JIS,
}

# The groups of a token pattern.
_WORD: Final = 1
_PUNCTUATION: Final = 2
_CONSTANTS: Final = 3
_NUMBER: Final = 4
_STRING: Final = 5
_QUOTED_NAME: Final = 6
_PARAMETER: Final = 7
_DOLLAR_QUOTE: Final = 8
_LINE_COMMENT: Final = 9
_BLOCK_COMMENT: Final = 10
_OPERATOR: Final = 11
_UNTERMINATED: Final = 12

# Two quoted parts with a line break between them are one string, of the first part's kind.
CONTINUATION: Final = r"'[ \t\f\v]*+(?>--[^\n\r]*+)?+[\n\r](?>\s++|--[^\n\r]*+)*+'"
_COMMENT_EDGE: Final = re.compile(r"/\*|\*/")
_ESCAPE: Final = re.compile(rf"\\(.)|''|{CONTINUATION}", re.ASCII | re.DOTALL)
_PLAIN_ESCAPE: Final = re.compile(rf"'(')|{CONTINUATION}", re.ASCII)
_CONTROLS: Final = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_CAPITALS_OUTSIDE_PAIRS: Final = {
    DOUBLE_BYTE: re.compile(r"[\x80-\xff].|([A-Z]+)"),
    SHIFT_JIS: re.compile(r"[\x80-\xa0\xe0-\xff].|([A-Z]+)"),
}
_MAX_NAME_BYTES: Final = 256  # holds the 63 characters that the server keeps, in any encoding

_patterns: Final[dict[int, re.Pattern[str]]] = {}


def dialect_for(client_encoding: str, standard_conforming_strings: bool) -> int:
    dialect = _CLIENT_ONLY_ENCODINGS.get(client_encoding.upper(), 0)
    return dialect if standard_conforming_strings else dialect + BACKSLASH_ESCAPES


def _compile(dialect: int) -> re.Pattern[str]:
    # No second byte is below "0", so only names and backslashes can be misread.
    if dialect & (DOUBLE_BYTE | SHIFT_JIS):
        single = r"\xa1-\xdf" if dialect & SHIFT_JIS else ""
        lead = r"\x80-\xa0\xe0-\xff" if dialect & SHIFT_JIS else r"\x80-\xff"
        pair = rf"[{lead}][0-\xff]?+"
        first = rf"(?:[a-z_{single}]|{pair})"
        tag = rf"{first}(?>[\w{single}]++|{pair})*+"
        word = rf"{first}(?>[\w${single}]++|{pair})*+"
        escaped = rf"[^'\\{lead}]++|{pair}|\\(?:{pair}|.)"
    else:
        tag = r"[a-z_\x80-\xff][\w\x80-\xff]*+"
        word = r"[a-z_\x80-\xff][\w$\x80-\xff]*+"
        escaped = r"[^'\\]++|\\."
    standard = rf"'(?>[^']++|''|{CONTINUATION})*+'"
    escaping = rf"'(?>{escaped}|''|{CONTINUATION})*+'"
    ordinary = escaping if dialect & BACKSLASH_ESCAPES else standard
    constant = r"(?:\$?\d++(?>\.\d++)?+(?![\w.])|'[^'\\]{0,200}+'(?=\s*+[,)\]]))"
    # The commonest long list, by its characters alone: a slip in it is the server's to refuse.
    integers = r"(?=(?>\d++, ?+){9})[\d, ]{200,2000}(?<=\d)(?=,)"
    groups = (
        rf"(?![ebxn]'|u&['\"]){word}",
        r"[(),;\[\]]|::|\.(?!\d)",
        rf"{integers}|{constant}(?>,\s*+{constant}){{8,200}}+",
        r"\d(?:[\d_]*+)(?>\.(?!\.)[\d_]*+)?+(?>e[-+]?\d++|[xob][\da-f_]++)?+|\.\d++(?>e[-+]?\d++)?+",
        rf"n?{ordinary}|e{escaping}|(?:[bx]|u&){standard}",
        r'(?:u&)?"(?>[^"]++|"")*+"',
        r"\$\d++",
        rf"\$(?>{tag})?+\$",
        r"--[^\n\r]*+",
        r"/\*",
        r"(?>[+*<>=~!@#%^&|`?]|-(?!-)|/(?!\*)){1,64}+",
        r"(?:[ebxn]|u&)?['\"]",
        r".",
    )
    choices = "|".join([f"({group})" for group in groups])
    return re.compile(rf"\s*+(?:{choices})", re.ASCII | re.DOTALL)


class Tokens:
    """The tokens of one text; `words`, `starts` and `ends` run in parallel."""

    def __init__(self, text: bytes, dialect: int) -> None:
        too_dense = len(text) > _MAX_MARKS and _count_marks(text) > _MAX_MARKS
        if too_dense:
            text = text[:_LEADING_COMMENT_BYTES]
        self.dialect = dialect
        self.source = text.decode("latin-1")
        lowered = text.lower()
        self.folded = lowered.decode("latin-1")
        self.words: list[str] = []
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.comments: list[str] = []  # without their markers
        self.verbatim: list[str] = []  # comments, quoted names and dollar-quoted strings
        self.unreadable = False  # something is left open, or is past a cap
        self.unread = 0  # bytes left when the budget ran out
        self._budget = MAX_TOKENS
        self._scan(lowered)
        self.unreadable = self.unreadable or too_dense

    def word(self, index: int) -> str:
        """The token, or "" beyond either end."""
        return self.words[index] if 0 <= index < len(self.words) else ""

    def name(self, index: int) -> str:
        """The name that a token spells, quoted or not."""
        word = self.word(index)
        return word[1:] if word.startswith('"') else word

    def spelling(self, index: int) -> str:
        return self.source[self.starts[index] : self.ends[index]]

    def string(self, index: int, most: int = 1024) -> str:
        """The start of a STRING's value. Escapes that give a character by number stay undecoded."""
        text = self.spelling(index)
        if text.startswith("$"):
            size = text.index("$", 1) + 1
            return text[size:-size][:most]
        body = text[text.index("'") + 1 : -1][:most]
        if text[0] in "eE" or self.dialect & BACKSLASH_ESCAPES:
            return _ESCAPE.sub(_unescape, body)
        return _PLAIN_ESCAPE.sub(r"\1", body)

    def _scan(self, lowered: bytes) -> None:
        pattern = _patterns.get(self.dialect)
        if pattern is None:
            pattern = _patterns[self.dialect] = _compile(self.dialect)
        match_at = pattern.match
        folded = self.folded
        ascii_safe = self.dialect <= BACKSLASH_ESCAPES
        end = 0
        while end < len(lowered) and not self.unreadable:
            before = end
            start, end = _plain_token(lowered, end)
            group = _NUMBER if start < end and 48 <= lowered[start] <= 57 else _WORD
            if start == end:
                match = match_at(folded, start)
                if match is None:
                    return
                group = match.lastindex or 0
                start, end = match.span(group)
            if self._budget <= 0:
                self.unread = len(folded) - before
                return
            self._budget -= 1
            if group == _PUNCTUATION or (group == _WORD and ascii_safe):
                word = folded[start:end]
            elif group == _NUMBER:
                word = NUMBER
            elif group == _STRING:
                word = STRING
            elif group in (_LINE_COMMENT, _BLOCK_COMMENT):
                end = self._comment(start, end, group)
                continue
            elif group == _DOLLAR_QUOTE:
                word = STRING
                end = self._dollar_string(start, end)
            else:
                word = self._rarer_word(start, end, group)
                if group == _OPERATOR:
                    end = start + len(word)
            self.words.append(word)
            self.starts.append(start)
            self.ends.append(end)

    def _rarer_word(self, start: int, end: int, group: int) -> str:
        text = self.source[start:end]
        if group == _OPERATOR:
            self._budget -= len(text) // 8
            return _operator(text)
        if group == _PARAMETER:
            return PARAMETER
        if group == _QUOTED_NAME:
            self.verbatim.append(text)
            return '"' + text[1:-1].replace('""', '"') if text[0] == '"' else ESCAPED_NAME
        if group == _CONSTANTS:
            self._budget -= len(text) // 16
            return CONSTANTS
        if group == _WORD:
            if text.isascii():
                return text.lower()
            text = text[:_MAX_NAME_BYTES]
            self._budget -= len(text)
            return _CAPITALS_OUTSIDE_PAIRS[self.dialect & ~BACKSLASH_ESCAPES].sub(_fold, text)
        self.unreadable = group == _UNTERMINATED
        return text

    def _dollar_string(self, start: int, body: int) -> int:
        tag = self.source[start:body]
        close = self.source.find(tag, body)
        self.unreadable = close < 0
        end = len(self.source) if close < 0 else close + len(tag)
        self.verbatim.append(self.source[start:end])
        return end

    def _comment(self, start: int, end: int, group: int) -> int:
        depth = 1 if group == _BLOCK_COMMENT else 0
        while depth:
            edge = _COMMENT_EDGE.search(self.source, end)
            self._budget -= 1
            if edge is None or self._budget < -MAX_TOKENS:
                self.unreadable = True
                return end
            end = edge.end()
            depth += 1 if edge.group() == "/*" else -1
        comment = self.source[start + 2 : end - 2 if group == _BLOCK_COMMENT else end]
        self.comments.append(comment)
        self.verbatim.append(comment)
        return end


def _plain_token(text: bytes, at: int) -> tuple[int, int]:
    """The span of the next token if it is a short ASCII word, integer or separator, else empty.

    Most tokens are, and compiled this finds them faster than the pattern does. A lone letter
    is left to the pattern, since it may be a string's prefix.
    """
    last = min(len(text), at + _PLAIN_BYTES)
    while at < last and (text[at] == _SPACE or text[at] == _NEWLINE):
        at += 1
    if at < last and text[at] in (40, 41, 44, 59):  # ( ) , ;
        return at, at + 1
    if at + 1 < last and text[at] == _EQUALS and text[at + 1] == _SPACE:
        return at, at + 1
    end = at
    while end < last and 48 <= text[end] <= 57:
        end += 1
    if end > at:  # before a comma it may begin a list
        ends = end == len(text) or text[end] in (_SPACE, _NEWLINE, 41, 59)
        return at, (end if ends else at)
    while end < last:
        byte = text[end]
        if not (97 <= byte <= 122 or byte == 95 or 48 <= byte <= 57):
            return at, (end if end - at > 1 and byte < 128 and byte != _DOLLAR else at)
        end += 1
    return at, at


def is_name(word: str) -> bool:
    """Whether a token is a keyword or a name, quoted or not."""
    first = ord(word[0]) if word else 0
    return 97 <= first <= 122 or first == 95 or first == 34 or first > 127


def names(listing: str) -> frozenset[str]:
    return frozenset(listing.split())


def as_text(raw: str) -> str:
    """A piece of `Tokens.source`, for people to read."""
    return raw.encode("latin-1").decode("utf-8", "replace")


def _count_marks(text: bytes) -> int:
    # Finding a byte takes a twentieth of the time that counting it does, and most are rare.
    count = 0
    for mark in _MARKS:
        at = -1
        for _ in range(_RARE):
            at = text.find(mark[0], at + 1)
            if at < 0:
                break
        else:
            count += text.count(mark)
    return count


def _operator(run: str) -> str:
    # So that a=-1 is a, =, -, 1: only an operator that SQL lacks may end in a sign.
    if len(run) == 1 or run.strip("+-*/<>="):
        return run
    return run.rstrip("+-") or run[0]


def _fold(match: re.Match[str]) -> str:
    return match.group().lower() if match.lastindex else match.group()


def _unescape(match: re.Match[str]) -> str:
    if match.lastindex:
        return _CONTROLS.get(match.group(1), match.group(1))
    return "'" if match.group() == "''" else ""
