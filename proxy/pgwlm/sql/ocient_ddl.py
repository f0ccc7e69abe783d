"""Reads CREATE, ALTER and DROP SERVICE CLASS, and ALTER GROUP ... SET SERVICE CLASS.

PostgreSQL has no statement that starts as one of these does.
"""

from typing import Final

from pgwlm.sql.lexer import ESCAPED_NAME, NUMBER, STRING, Tokens, is_name
from pgwlm.sql.splitting import split

PROCEDURE: Final = "change_service_class"  # in schema wlm; the statements become calls of it

_LONGEST_STRING: Final = 1024  # as much as the lexer gives
_BRACKETS: Final = {"(": ")", "{": "}"}


class Definition:
    """One statement, as typed. Whether its names and values make sense is the policy's to say."""

    def __init__(self, start: int, end: int) -> None:
        self.start = start  # in bytes
        self.end = end
        self.verb = ""  # create, alter, rename, drop, attach or detach
        self.names: list[str] = []  # of classes. Only DROP has several, and UNSET may have none
        self.new_name = ""
        self.group = ""
        self.settings: dict[str, object] = {}  # text or a map; None takes a setting away
        self.tolerant = False  # IF EXISTS or IF NOT EXISTS
        self.forced = False  # OR REPLACE or FORCE
        self.error = ""  # in its syntax


def is_definition(tokens: Tokens, start: int) -> bool:
    verb, second = tokens.word(start), tokens.word(start + 1)
    at = start + 1
    if verb == "create" and second == "or" and tokens.word(start + 2) == "replace":
        at = start + 3
    elif verb == "alter" and second == "group":
        at = start + 4 if tokens.word(start + 3) in ("set", "unset", "reset") else at
    is_about_class = tokens.word(at) == "service" and tokens.word(at + 1) == "class"
    return is_about_class and verb in ("create", "alter", "drop")


def read_definitions(text: bytes, dialect: int, encoding: str) -> list[Definition]:
    tokens = Tokens(text, dialect)
    return [
        _Parser(tokens, start, end, encoding).read()
        for start, end in split(tokens) or []
        if is_definition(tokens, start)
    ]


class _Parser:
    def __init__(self, tokens: Tokens, start: int, end: int, encoding: str) -> None:
        self._tokens = tokens
        self._at = start
        self._end = end
        self._encoding = encoding
        self._found = Definition(tokens.starts[start], tokens.ends[end - 1])

    def read(self) -> Definition:
        try:
            if self._take("alter group"):
                self._group()
            elif self._take("alter service class"):
                self._alter()
            elif self._take("drop service class"):
                self._drop()
            else:
                self._create()
            if self._word():
                raise self._expected("the end of the statement")
        except ValueError as error:
            self._found.error = str(error)
        return self._found

    def _create(self) -> None:
        found = self._found
        found.verb, found.forced = "create", self._take("create or replace service class")
        self._take("create service class")
        found.tolerant = self._take("if not exists")
        found.names = [self._name("a class's name")]
        if self._take("with") or self._word():
            found.settings = self._settings("")

    def _alter(self) -> None:
        found = self._found
        found.verb, found.tolerant = "alter", self._take("if exists")
        found.names = [self._name("a class's name")]
        if self._take("rename to"):
            found.verb, found.new_name = "rename", self._name("the new name")
        elif self._take("reset"):
            found.settings = {key.lower(): None for key in self._names("a setting's name")}
        else:
            self._take("set")
            found.settings = self._settings("")

    def _drop(self) -> None:
        found = self._found
        found.verb, found.tolerant = "drop", self._take("if exists")
        found.names = self._names("a class's name")
        found.forced = self._take("force") or self._take("cascade")

    def _group(self) -> None:
        found = self._found
        found.group = self._name("a group's name")
        found.verb = "attach" if self._word() == "set" else "detach"
        self._at += 3
        if self._take("=") or self._take("to") or self._word() or found.verb == "attach":
            found.names = [self._name("a class's name")]

    def _settings(self, closing: str) -> dict[str, object]:
        """Equals signs and commas may be left out."""
        settings: dict[str, object] = {}
        while not settings or self._take(",") or self._word() != closing:
            key = self._name("a setting's name").lower()
            if key in settings:
                raise ValueError(f"{key} is given twice; remove one")
            if not self._take("="):
                self._take(":")
            settings[key] = self._value(key, not closing)
        return settings

    def _value(self, key: str, may_be_map: bool) -> object:
        closing = _BRACKETS.get(self._word(), "")
        if closing and may_be_map:
            self._at += 1
            inner = self._settings(closing)
            self._at += 1
            return inner
        if self._take("default") or self._take("null"):
            return None
        sign = "-" if self._take("-") else "+" if self._take("+") else ""
        if self._take(NUMBER):
            return sign + self._tokens.spelling(self._at - 1)
        return sign + self._name(f"a value for {key}")

    def _names(self, what: str) -> list[str]:
        names = [self._name(what)]
        while self._take(","):
            names.append(self._name(what))
        return names

    def _name(self, what: str) -> str:
        """Bare, or in either kind of quotes."""
        tokens, word, at = self._tokens, self._word(), self._at
        if word == STRING and len(tokens.spelling(at)) > _LONGEST_STRING:
            raise ValueError(f"{what} is over {_LONGEST_STRING} bytes long; shorten it")
        if word != STRING and (word == ESCAPED_NAME or not is_name(word)):
            raise self._expected(what)
        self._at += 1
        return self._decoded(tokens.string(at) if word == STRING else tokens.name(at))

    def _word(self) -> str:
        return self._tokens.word(self._at) if self._at < self._end else ""

    def _take(self, phrase: str) -> bool:
        words = phrase.split()
        matches = self._tokens.words[self._at : self._at + len(words)] == words
        self._at += len(words) if matches else 0
        return matches

    def _expected(self, what: str) -> ValueError:
        place = "end of input"
        if self._word():
            place = f'or near "{self._decoded(self._tokens.spelling(self._at)[:64])}"'
        return ValueError(f"syntax error at {place}: expected {what}")

    def _decoded(self, raw: str) -> str:
        return raw.encode("latin-1").decode(self._encoding, "replace")
