"""Which settings a text changes, and the text with WLM's settings under their server names."""

from typing import Final

from pgwlm.sql.lexer import ESCAPED_NAME, NUMBER, PARAMETER, STRING, Tokens, as_text, is_name
from pgwlm.sql.statement import ANY_SETTING, USE_CACHE, WLM_SETTINGS

_CLIENT_NAMES: Final = {server: client for client, server in WLM_SETTINGS.items()}

# Ocient leaves out TO, and writes RESET for DEFAULT.
_OCIENT_SETTINGS: Final = ("priority", "adjustfactor", "adjusttime", "serviceclass")

# The server's own SHOW would give nothing before the first SET, and afterwards the value as typed.
_SHOW_USE_CACHE: Final = (
    f"SELECT CASE WHEN NULLIF(pg_catalog.current_setting('{WLM_SETTINGS[USE_CACHE]}'), '')::boolean"
    f" IS FALSE THEN 'off' ELSE 'on' END AS {USE_CACHE}"
)

_TRANSACTION: Final = ("transaction_isolation", "transaction_read_only", "transaction_deferrable")
_PHRASES: Final[dict[str, tuple[str, ...]]] = {
    "all": (ANY_SETTING,),
    "constraints": (),
    "names": ("client_encoding",),
    "schema": ("search_path",),
    "session authorization": ("session_authorization",),
    "session characteristics": tuple(["default_" + name for name in _TRANSACTION]),
    "time zone": ("timezone",),
    "transaction": _TRANSACTION,
    "xml option": ("xmloption",),
    ESCAPED_NAME: (ANY_SETTING,),
}


class SettingChanges:
    """Is told of a text's statements in order."""

    def __init__(self, tokens: Tokens) -> None:
        self.names: dict[str, None] = {}
        self.values: dict[str, str] = {}  # of WLM settings, as they stand now
        self.shown: list[str] = []  # WLM settings
        self.name_parameters: list[int] = []  # tokens: parameters that stand for a setting's name
        self.reads_constants = False  # another constant in the same place could change the above
        self._tokens = tokens
        self._after_commit: dict[str, str] = {}
        self._after_rollback: dict[str, str] = {}
        self._edits: list[tuple[int, int, str]] = []

    def set(self, start: int) -> None:
        tokens = self._tokens
        at = start + 1
        scope = tokens.word(at)
        if scope in ("local", "session") and self._phrase(at) is None and self._is_name(at + 1):
            at += 1
        name, after = self._changed(at)
        if name in WLM_SETTINGS:
            value = self._assignment(name, after)
            if value is not None:
                self._assign(name, value, scope == "local")

    def reset(self, start: int) -> None:
        name = self._changed(start + 1)[0]
        if name in WLM_SETTINGS:
            self._assign(name, "", False)
        elif self._tokens.word(start + 1) == "all":
            self.reset_all()

    def reset_all(self) -> None:
        self.names[ANY_SETTING] = None
        for name in WLM_SETTINGS:
            self._assign(name, "", False)

    def show(self, start: int) -> None:
        tokens = self._tokens
        if tokens.name(start + 1) == USE_CACHE and tokens.word(start + 2) in (";", ""):
            self.edit([(tokens.starts[start], tokens.ends[start + 1], _SHOW_USE_CACHE)])
        elif (name := self._rename(start + 1)[0]) in WLM_SETTINGS:
            self.shown.append(name)

    def alter(self, start: int) -> None:
        """ALTER ROLE, USER or DATABASE name [IN DATABASE name] SET or RESET."""
        tokens = self._tokens
        if tokens.word(start + 1) not in ("role", "user", "database"):
            return
        at = start + (6 if tokens.word(start + 3) == "in" else 3)
        if tokens.word(at) in ("set", "reset"):
            name, after = self._rename(at + 1)
            if name in WLM_SETTINGS and tokens.word(at) == "set":
                self._assignment(name, after)

    def capture(self, start: int, end: int) -> None:
        """SET name FROM CURRENT in a definition reads the value, as a SET of the client's would."""
        words = self._tokens.words
        for at in range(start, end):
            if words[at] == "set":
                after = at + 2
                while self._tokens.word(after) == ".":
                    after += 2
                if words[after : after + 2] == ["from", "current"]:
                    name = "".join([self._tokens.name(part) for part in range(at + 1, after)])
                    self.names[as_text(name).lower()] = None

    def end_transaction(self, commits: bool) -> None:
        kept = self._after_commit if commits else self._after_rollback
        self.values, self._after_commit, self._after_rollback = dict(kept), dict(kept), dict(kept)

    def call(self, at: int) -> None:
        """The name of set_config() or current_setting()."""
        tokens = self._tokens
        if tokens.word(at + 1) != "(":
            return
        self.reads_constants = True
        name = ANY_SETTING
        argument = at + 2
        after = argument + (3 if tokens.word(argument + 1) == "::" else 1)
        if tokens.word(argument) == STRING and tokens.word(after) in (",", ")"):
            spelling = tokens.spelling(argument)
            if "\\" not in spelling:
                name = as_text(tokens.string(argument)).lower()
            if name in WLM_SETTINGS and self._is_built_in(at):
                self._replace(argument, f"'{WLM_SETTINGS[name]}'".ljust(len(spelling)))
        is_parameter = tokens.word(argument) == PARAMETER and tokens.word(after) in (",", ")")
        if is_parameter and self._is_built_in(at):
            self.name_parameters.append(argument)
        if tokens.name(at) == "set_config":
            self.names[_CLIENT_NAMES.get(name, name)] = None

    def edit(self, edits: list[tuple[int, int, str]]) -> None:
        """Further spans of the text to replace."""
        self._edits += edits
        self.reads_constants = True

    def rewritten(self) -> bytes | None:
        if not self._edits:
            return None
        source = self._tokens.source
        pieces: list[str] = []
        done = 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            pieces += [source[done:start], text]
            done = end
        pieces.append(source[done:])
        return "".join(pieces).encode("latin-1")

    def setting_parameters(self) -> tuple[int, ...]:
        """The numbers, from 0, of the parameters that are used as settings' names and no more."""
        tokens, named = self._tokens, set(self.name_parameters)
        if not named:
            return ()
        uses = {
            at: tokens.spelling(at) for at, word in enumerate(tokens.words) if word == PARAMETER
        }
        spellings = {uses[at] for at in named} - {uses[at] for at in uses if at not in named}
        return tuple(sorted([int(spelling[1:7]) - 1 for spelling in spellings]))

    def _is_built_in(self, at: int) -> bool:
        return self._tokens.word(at - 1) != "." or self._tokens.name(at - 2) == "pg_catalog"

    def _is_name(self, at: int) -> bool:
        return is_name(self._tokens.word(at)) and self._tokens.word(at) != "to"

    def _phrase(self, at: int) -> tuple[str, ...] | None:
        first, second = self._tokens.word(at), self._tokens.word(at + 1)
        return None if second == "." else _PHRASES.get(f"{first} {second}", _PHRASES.get(first))

    def _changed(self, at: int) -> tuple[str, int]:
        phrase = self._phrase(at)
        name, after = self._rename(at) if phrase is None else ("", at)
        self.names.update(dict.fromkeys(phrase or ((name,) if name else ())))
        return name, after

    def _rename(self, at: int) -> tuple[str, int]:
        """The setting named at `at`, as clients know it, and the index after its name."""
        tokens = self._tokens
        if not is_name(tokens.word(at)):
            return "", at
        parts = [tokens.name(at)]
        after = at + 1
        while tokens.word(after) == "." and is_name(tokens.word(after + 1)):
            parts.append(tokens.name(after + 1))
            after += 2
        name = as_text(".".join(parts)).lower()
        if name in WLM_SETTINGS:
            quote = '"' if tokens.word(at).startswith('"') else ""
            self._replace(at, quote + WLM_SETTINGS[name] + quote)
        return _CLIENT_NAMES.get(name, name), after

    def _assignment(self, name: str, at: int) -> str | None:
        """The value that follows a WLM setting's name, or None if it gives none."""
        tokens = self._tokens
        self.reads_constants = True
        if tokens.word(at) in ("to", "="):
            at += 1
        elif name in _OCIENT_SETTINGS and tokens.word(at) not in ("from", ";", ""):
            gap = tokens.ends[at - 1]
            if tokens.source[gap] == " " and tokens.source[gap + 1] not in "-+/":
                self._edits.append((gap, gap + 1, "="))
            else:
                self._edits.append((gap, gap, "= "))
        else:
            return None
        word = tokens.word(at)
        if word == "reset" and name in _OCIENT_SETTINGS:
            self._replace(at, "DEFAULT")
            return ""
        if word == STRING:
            return as_text(tokens.string(at))
        if word == NUMBER:
            return tokens.spelling(at)
        if word in ("-", "+") and tokens.word(at + 1) == NUMBER:
            return word.strip("+") + tokens.spelling(at + 1)
        if is_name(word):
            return "" if word == "default" else as_text(tokens.name(at))
        return None

    def _assign(self, name: str, value: str, local: bool) -> None:
        self.reads_constants = True
        self.values[name] = value
        if not local:
            self._after_commit[name] = value

    def _replace(self, at: int, text: str) -> None:
        self.reads_constants = True
        self._edits.append((self._tokens.starts[at], self._tokens.ends[at], text))
