"""Builds the Statement for a text from its tokens."""

from typing import Final

from pgwlm.sql import last_query
from pgwlm.sql.command import Command, runs_its_calls
from pgwlm.sql.fingerprint import block_at, fingerprint, has_clock_constant
from pgwlm.sql.lexer import Tokens
from pgwlm.sql.light import is_light
from pgwlm.sql.ocient_ddl import PROCEDURE, is_definition
from pgwlm.sql.ocient_using import take_clauses
from pgwlm.sql.settings import SettingChanges
from pgwlm.sql.signal_calls import (
    SIGNAL_FUNCTIONS,
    call_edits,
    cancel_edit,
    read_cancel,
    report_edit,
)
from pgwlm.sql.splitting import split
from pgwlm.sql.statement import (
    AFTER_QUERY,
    ALL_NAMES,
    ANY_SETTING,
    BEFORE_QUERY,
    BINDS_BACKEND,
    MARKS_BACKEND,
    MAY_LINGER,
    UNKNOWN,
    Statement,
    unknown_statement,
)
from pgwlm.sql.system_names import SYSTEM_FUNCTIONS, SYSTEM_TABLES
from pgwlm.sql.tags import read_tags
from pgwlm.wire.messages import MAX_NAME

_MAX_STATEMENTS: Final = 2000
_SPARED: Final = frozenset({"copy_from", "alter", "analyze", "vacuum"})
_SETTING_FUNCTIONS: Final = frozenset({"set_config", "current_setting"})
_SEQUENCE_WRITERS: Final = frozenset({"nextval", "setval"})
_ABOUT_THE_BACKEND: Final = frozenset(
    {
        "pg_backend_pid",
        "setseed",
        "dblink_connect",
        "dblink_connect_u",
        "inet_client_port",
        "change_session_priority",
    }
)
_MAX_SIGNAL_CALLS: Final = 100  # in one statement
_NOTABLE_NAMES: Final = (
    SYSTEM_TABLES | SYSTEM_FUNCTIONS | _SETTING_FUNCTIONS | _SEQUENCE_WRITERS
) | {"generate_series", "pg_settings", last_query.NAME, *SIGNAL_FUNCTIONS, *_ABOUT_THE_BACKEND}
_NOT_QUERIES: Final = frozenset({"ddl", "alter", "utility"})
_DEFINITIONS: Final = frozenset({"create", "alter"})
_NOTABLE_WORDS: Final = _NOTABLE_NAMES | {'"' + name for name in _NOTABLE_NAMES}


class Analysis:
    def __init__(self, tokens: Tokens) -> None:
        self.statement = Statement()
        self.reads_constants = True  # the statement holds for this text's constants only
        ranges = split(tokens)
        if ranges is not None and "using" in tokens.words:
            plain, self.statement.using = take_clauses(tokens, ranges)
            if plain:
                self.statement.rewritten, tokens = plain, Tokens(plain, tokens.dialect)
                ranges = split(tokens)
        self._tokens = tokens
        self._settings = SettingChanges(tokens)
        self._system_names: dict[str, None] = {}
        self._first_query = len(tokens.words)  # where it starts
        if ranges is not None and len(ranges) <= _MAX_STATEMENTS:
            self._analyse(ranges)
        tags = read_tags(tokens.comments) if tokens.comments else {}
        if self.statement.kind == "unknown" or ranges is None or len(ranges) > _MAX_STATEMENTS:
            self.statement = unknown_statement() if tags else UNKNOWN
        if tags:
            self.statement.tags = tags

    def _analyse(self, ranges: list[tuple[int, int]]) -> None:
        tokens, statement, settings = self._tokens, self.statement, self._settings
        self.reads_constants = bool(statement.using) or block_at(tokens) >= 0
        statement.count = len(ranges)
        statement.light = True
        for start, end in ranges:
            if not self._control(start, end):
                self._work(start, end)
                if statement.kind == "unknown":
                    return
        if not _NOTABLE_WORDS.isdisjoint(tokens.words):
            for start, end in ranges:
                self._notable_names(start, end, end == ranges[-1][1])
        if tokens.unread:
            self._assume_the_worst_of_the_rest()
        if not statement.needs_slot:
            statement.leading_settings = settings.values
        statement.fingerprint = fingerprint(tokens, statement.read and has_clock_constant(tokens))
        statement.controls_transaction |= statement.ends_transaction
        statement.sets = tuple(settings.names)
        statement.rewritten = settings.rewritten() or statement.rewritten
        statement.shows_setting = bool(settings.shown)
        statement.shows_priority = "priority" in settings.shown
        statement.setting_parameters = settings.setting_parameters()
        statement.system_names = tuple(self._system_names)
        statement.is_query = self._first_query < len(tokens.words)
        statement.special = _is_special(statement)
        self.reads_constants = self.reads_constants or settings.reads_constants

    def _control(self, start: int, end: int) -> bool:
        """Takes note of a statement that needs no slot; False if it is another."""
        tokens, statement = self._tokens, self.statement
        first, second = tokens.word(start), tokens.word(start + 1)
        if first == "begin" or first == "start":
            statement.begins = statement.begins or not statement.needs_slot
            statement.controls_transaction = True
        elif first in ("commit", "end") or (first == "prepare" and self._is_two_phase(start, end)):
            statement.ends_transaction = statement.commits = statement.fires_triggers = True
            self._settings.end_transaction(True)
        elif first in ("rollback", "abort"):
            statement.ends_transaction = True
            if "to" not in tokens.words[start:end]:
                self._settings.end_transaction(False)
        elif first == "release":
            statement.ends_transaction = True
        elif first == "set":
            self._settings.set(start)
            statement.fires_triggers = statement.fires_triggers or second == "constraints"
        elif first == "reset":
            self._settings.reset(start)
        elif first == "show":
            self._settings.show(start)
        elif first == "discard":
            self._settings.names[ANY_SETTING] = None  # and names may mean other tables afterwards
            if second == "all":
                self._settings.reset_all()
                statement.closes += (ALL_NAMES,)
                statement.deallocates += (ALL_NAMES,)
        elif first == "close":
            statement.closes += (self._object_name(end - 1),)
        elif first == "deallocate":
            statement.deallocates += (self._object_name(end - 1),)
        elif first == "prepare":
            statement.deallocates += (self._object_name(start + 1),)
            statement.keeps = max(statement.keeps, MAY_LINGER)
        elif first == "cancel":
            cancel = read_cancel(tokens, start, end)
            self._settings.edit([cancel_edit(tokens, start, end, cancel)])
            statement.signals = True
            statement.cancels += () if cancel is None else (cancel,)
        elif first == "savepoint":
            statement.controls_transaction = True
        elif first in ("listen", "unlisten"):
            statement.keeps = max(statement.keeps, MAY_LINGER)
        else:
            return False
        return True

    def _is_two_phase(self, start: int, end: int) -> bool:
        return self._tokens.word(start + 1) == "transaction" and end - start == 3

    def _object_name(self, at: int) -> bytes:
        if self._tokens.word(at) == "all":
            return ALL_NAMES
        return self._tokens.name(at).encode("latin-1")[:MAX_NAME]

    def _work(self, start: int, end: int) -> None:
        tokens, statement = self._tokens, self.statement
        command = Command(tokens, start, end)
        kind = command.kind
        if not statement.needs_slot or kind == "unknown":
            statement.kind = kind
            statement.needs_slot = statement.spared = True
            statement.leading_settings = dict(self._settings.values)
        if statement.count == 1:
            statement.read = command.read
            statement.explainable = command.explainable
        statement.writes = statement.writes or command.writes
        statement.spared = statement.spared and kind in _SPARED
        statement.may_copy_in = statement.may_copy_in or command.copies_in
        statement.changes_schema = statement.changes_schema or command.changes_schema
        statement.with_hold = statement.with_hold or command.with_hold
        if statement.light and tokens.word(start) != "notify":
            statement.light = command.query >= 0 and is_light(tokens, command.query, end)
        if not statement.light and kind not in _NOT_QUERIES:
            self._first_query = min(self._first_query, start)
        if tokens.word(start) == "load" or command.with_hold:
            statement.keeps = max(
                statement.keeps, MAY_LINGER if command.with_hold else MARKS_BACKEND
            )
        if tokens.word(start) in _DEFINITIONS:
            self._settings.capture(start, end)
        if statement.changes_schema and is_definition(tokens, start):
            self._system_names[PROCEDURE] = None
        if kind == "call":
            self._settings.names[ANY_SETTING] = None
            statement.controls_transaction = True
        elif kind == "alter":
            self._settings.alter(start)
        elif kind in ("declare", "fetch") and statement.cursor is None:
            statement.cursor = self._object_name(start + 1 if kind == "declare" else end - 1)

    def _notable_names(self, start: int, end: int, is_last: bool) -> None:
        tokens, statement = self._tokens, self.statement
        signals: list[int] = []
        for at in range(start, end):
            if tokens.words[at] not in _NOTABLE_WORDS:
                continue
            name = tokens.name(at)
            called = tokens.word(at + 1) == "("
            if called and name in _ABOUT_THE_BACKEND:
                kept = MARKS_BACKEND if name.startswith("dblink") else BINDS_BACKEND
                statement.keeps = max(statement.keeps, kept)
            if name in SYSTEM_TABLES or (called and name in SYSTEM_FUNCTIONS):
                self._system_names[name] = None
                if name in SYSTEM_TABLES and statement.light:
                    self._first_query = min(self._first_query, start)
            elif last_query.is_call(tokens, at) and runs_its_calls(tokens, start, end):
                follows = self._first_query < start
                statement.last_query_calls |= AFTER_QUERY if follows else BEFORE_QUERY
                statement.read = False  # neither a replica nor the cache has the answer
            elif name in _SETTING_FUNCTIONS:
                self._settings.call(at)
            elif called and name in _SEQUENCE_WRITERS and statement.needs_slot:
                statement.writes = True
                statement.read = False
            elif name in SIGNAL_FUNCTIONS:
                signals.append(at)
            elif name == "generate_series":
                self.reads_constants = True  # its bounds decide whether it is light
            elif name == "pg_settings" and statement.writes:
                self._settings.names[ANY_SETTING] = None
        if signals and runs_its_calls(tokens, start, end):
            edits = [edit for at in signals[:_MAX_SIGNAL_CALLS] for edit in call_edits(tokens, at)]
            statement.signals = statement.signals or bool(edits)
            self._settings.edit(
                edits if is_last or not edits else [*edits, report_edit(tokens, end)]
            )

    def _assume_the_worst_of_the_rest(self) -> None:
        """The last statement is longer than the lexer reads, so only its kind is known."""
        statement = self.statement
        rest = self._tokens.folded[-self._tokens.unread :]
        self.reads_constants = True
        statement.read = statement.light = statement.explainable = False
        statement.writes = statement.needs_slot
        if "set_config" in rest:
            self._settings.names[ANY_SETTING] = None
        if statement.kind == "copy_from":  # the word TO or STDIN may be yet to come
            statement.kind = "unknown"
        elif statement.kind == "select" and "into" in rest:
            statement.changes_schema = True


def _is_special(statement: Statement) -> bool:
    return bool(
        statement.may_copy_in
        or statement.controls_transaction
        or statement.fires_triggers
        or statement.setting_parameters
        or statement.keeps
        or statement.changes_schema
        or statement.sets
        or statement.leading_settings
        or statement.rewritten is not None
        or statement.shows_setting
        or statement.cursor is not None
        or statement.closes
        or statement.deallocates
        or statement.system_names
        or statement.last_query_calls
    )
