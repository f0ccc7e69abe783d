"""One number for all texts that differ only in constants, comments, case, spacing or lists."""

import re
from hashlib import blake2b
from typing import Final

from pgwlm.sql.lexer import BACKSLASH_ESCAPES, CONSTANTS, NUMBER, PARAMETER, STRING, Tokens, is_name

_CONSTANT: Final = "'"
_CONSTANTS: Final = frozenset({STRING, NUMBER, PARAMETER, CONSTANTS})
_CONSTANT_WORDS: Final = frozenset({"null", "true", "false", "default"})
_BEFORE_CONSTANT_WORD: Final = frozenset({"(", "[", ",", "="})
_BEFORE_SIGN: Final = frozenset({"select", "between", "and", "or", "when", "then", "else"})
_OPERAND_ENDS: Final = frozenset({_CONSTANT, ")", "]"})
_CLOCK_WORD: Final = re.compile(r"(?<![a-z])(?:now|today|tomorrow|yesterday)(?![a-z])")
_MAX_SEARCHED: Final = 1 << 16


def mentions_clock(value: str) -> bool:
    """Whether a lower-case value, read as a date or time, may depend on when it is read."""
    if "now" in value or "today" in value or "tomorrow" in value or "yesterday" in value:
        return len(value) > _MAX_SEARCHED or _CLOCK_WORD.search(value) is not None
    return False


def has_clock_constant(tokens: Tokens) -> bool:
    """Whether a string says 'now' or the like, or is written in a way that could hide that."""
    strings: list[str] = []
    for index, word in enumerate(tokens.words):
        if word in (STRING, CONSTANTS):
            if tokens.ends[index] - tokens.starts[index] > _MAX_SEARCHED:
                return True
            text = tokens.folded[tokens.starts[index] : tokens.ends[index]]
            escapes = text[0] == "e" or bool(tokens.dialect & BACKSLASH_ESCAPES)
            if text[0] == "u" or (escapes and "\\" in text):
                return True
            if word == STRING and text[0] != "$" and _is_continued(text):
                return True
            strings.append(text)
    return mentions_clock(" ".join(strings))


def _is_continued(string: str) -> bool:
    return "'" in string[string.index("'") + 1 : -1].replace("''", "")


def fingerprint(tokens: Tokens, uses_clock: bool) -> int:
    """`uses_clock` counts because what the catalog says of a read is remembered by fingerprint."""
    shape = "\0".join(_shape(tokens.words + _block_words(tokens))).strip("\0;")
    marks = ("clock" if uses_clock else "") + ("cut" if tokens.unread else "")
    digest = blake2b(shape.encode("latin-1"), digest_size=8, person=marks.encode()).digest()
    return int.from_bytes(digest, "big") >> 1


def block_at(tokens: Tokens) -> int:
    """Where the code of the first DO block is, or -1."""
    words = tokens.words
    for at, word in enumerate(words if "do" in words else []):
        if word == "do" and tokens.word(at - 1) in ("", ";"):
            code = at + (3 if tokens.word(at + 1) == "language" else 1)
            return code if tokens.word(code) == STRING else -1
    return -1


def _block_words(tokens: Tokens) -> list[str]:
    """That code is a string, but one block has nothing in common with another."""
    at = block_at(tokens)
    if at < 0:
        return []
    return Tokens(tokens.string(at, _MAX_SEARCHED).encode("latin-1"), tokens.dialect).words


def _shape(words: list[str]) -> list[str]:
    shape = [";"]
    opened: list[tuple[int, int, int]] = []
    previous_item = item = 0  # where the last two items of the innermost list start
    for word in words:
        if word in _CONSTANTS:
            if shape[-1] == "-" and _is_sign_after(shape[-2]):
                shape.pop()
            shape.append(_CONSTANT)
        elif word == "(" or word == "[":
            opened.append((len(shape), previous_item, item))
            shape.append(word)
            previous_item = item = len(shape)
        elif opened and (word == "," or word == ")" or word == "]"):
            if item - 1 - previous_item == len(shape) - item and _drop_repeat(shape, item):
                item = previous_item
            shape.append(word)
            previous_item, item = item, len(shape)
            if word != ",":
                start, previous_item, item = opened.pop()
                if shape[start - 1] == "," and _drop_repeat(shape, start):  # a row of VALUES
                    item = previous_item
        elif word in _CONSTANT_WORDS and shape[-1] in _BEFORE_CONSTANT_WORD:
            shape.append(_CONSTANT)
        else:
            shape.append(word)
    return shape


def _is_sign_after(word: str) -> bool:
    return word in _BEFORE_SIGN or not (word in _OPERAND_ENDS or is_name(word))


def _drop_repeat(shape: list[str], start: int) -> bool:
    """Drops the tokens from `start` on, with their comma, if the same stand just before it."""
    earlier = start - 1 - (len(shape) - start)
    if earlier < 0 or shape[earlier : start - 1] != shape[start:]:
        return False
    del shape[start - 1 :]
    return True
