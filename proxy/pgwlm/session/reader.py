"""Reading a client's messages into requests, and classifying each SQL text among them."""

import re
from typing import Final

from pgwlm.session.prepared import opaque
from pgwlm.session.request import Batch, Effects, Prepared, Request
from pgwlm.session.state import SessionState
from pgwlm.sql.classify import classify
from pgwlm.sql.lexer import BACKSLASH_ESCAPES
from pgwlm.sql.statement import MAX_ANALYSED_BYTES, MAY_LINGER, UNKNOWN, WLM_SETTINGS, Statement
from pgwlm.wire.inbox import Inbox
from pgwlm.wire.messages import (
    BIND,
    CLOSE,
    COPY_DATA,
    COPY_DONE,
    COPY_FAIL,
    DESCRIBE,
    EXECUTE,
    FLUSH,
    FUNCTION_CALL,
    HEADER,
    MAX_NAME,
    NO_TYPES,
    PARSE,
    QUERY,
    SYNC,
    TERMINATE,
    bind_offsets,
)

MAX_HELD: Final = 256 << 10  # messages that ask for no answer yet are forwarded past this
_HEAD: Final = 4096  # how much of a message too long to analyse is read, for its names
_PORTAL: Final = 80
_QUOTING: Final = ("standard_conforming_strings", "client_encoding")
_UNNAMED: Final = b""
_RESET: Final = re.compile(rb"\b(reset|default|discard|null)\b", re.IGNORECASE)
_FUNCTION_CALL: Final = opaque("call")


class RequestReader:
    def __init__(self, state: SessionState) -> None:
        self.inbox = Inbox()
        self.batch = Batch()
        self.terminated = False  # nothing more of the client's is to run
        self.shows_settings = False  # it has sent a SHOW whose column needs its name back
        self.rest_is_dropped = False  # of the message that `inbox.rest` belongs to
        self._state = state
        self._request: Request | None = None  # begun, and not yet complete
        self._just_bound: bytes | None = None
        self._replacement: bytes | None = None  # for a message that can't pass as it is
        self._prepares_signal = False

    def next_batch(self) -> None:
        self.batch, self._request = Batch(), None

    def reopen_batch(self) -> None:
        """Its Sync reached the server during a COPY, which ignores it."""
        self.batch.closed = False

    def close_batch(self) -> None:
        """Its Sync will never come."""
        self.batch.closed = True

    def stop(self) -> None:
        self.terminated = True
        self.inbox = Inbox()

    def read(self, replies_are_due: bool) -> Request | None:
        """The next request, once it is complete."""
        request = self._request or Request(self.batch)
        self._read(request, replies_are_due)
        self._request = None if request.complete else request
        return request if request.complete else None

    def drop_rest(self) -> None:
        self.rest_is_dropped = True

    def skip_batch(self) -> bool:
        """Drop messages up to the Sync, as the server does after an error. True once it came."""
        inbox, batch = self.inbox, self.batch
        while not (batch.closed or self.terminated or inbox.rest) and inbox.gather(HEADER):
            tag = inbox.data[inbox.at]
            inbox.take(inbox.at + inbox.message_size(inbox.at))
            self.rest_is_dropped = True
            batch.closed, self.terminated = tag == SYNC, tag == TERMINATE
        return batch.closed

    def read_copy_data(self) -> tuple[bytes, bool]:
        """The next run of messages for a COPY FROM STDIN, and whether it ends the COPY."""
        inbox = self.inbox
        self.rest_is_dropped = False
        while inbox.gather(HEADER):
            data, at = inbox.data, inbox.at
            last = len(data) - HEADER
            while at <= last and data[at] == COPY_DATA:
                at += inbox.message_size(at)
            if at > inbox.at:
                return inbox.take(at), False
            if data[at] == TERMINATE:  # it would end the backend, which others may need
                self.stop()
                break
            size = inbox.message_size(at)
            message = inbox.take(at + size)
            # The server would ignore these, unless an error has just ended the COPY: then a Sync
            # would get a ReadyForQuery that the proxy couldn't know to expect.
            if size != HEADER or data[at] not in (SYNC, FLUSH):
                return message, True
        return b"", False

    def _read(self, request: Request, replies_are_due: bool) -> None:
        inbox = self.inbox
        at = inbox.at
        while not (self.batch.closed or request.awaits_replies or self.terminated):
            data = inbox.data
            available = len(data) - at
            size = inbox.message_size(at) if available >= HEADER else HEADER
            tag = data[at] if available else 0
            ignored = tag in (COPY_DATA, COPY_DONE, COPY_FAIL)  # by the server too, outside a COPY
            # psycopg ends a pipeline with Sync and Flush. That must not open another batch.
            ignored = ignored or (tag == FLUSH and size == HEADER and not self.batch.started)
            whole = size <= MAX_ANALYSED_BYTES and not ignored
            wanted = size if whole else min(size, _HEAD)
            if available < wanted:
                self._hold(request, at)
                if not inbox.gather(wanted):
                    return
                at = inbox.at
                continue
            if ignored or tag in (QUERY, FUNCTION_CALL, TERMINATE):
                self._hold(request, at)
                if request.parts or (replies_are_due and not ignored):
                    # After an error the server skips a Query, so its fate must be known first.
                    request.complete = bool(request.parts)
                    return
                at = inbox.at
                if ignored or tag == TERMINATE:
                    self.terminated = tag == TERMINATE
                    self.rest_is_dropped = True
                    inbox.take(at + size)
                    if inbox.rest:
                        return
                    at = inbox.at
                    continue
            if tag == BIND and self._must_precede_commit(request, data, at + HEADER, at + wanted):
                request.complete = request.awaits_replies = True
                break
            self.batch.started = True
            if tag in (QUERY, PARSE, BIND):
                self._read_statement(request, tag, data, at, at + wanted, whole)
            else:
                self._read_other(request, tag, data, at + HEADER, at + wanted)
            if self._replacement is None:
                at += size
            else:
                self._hold(request, at)
                inbox.take(inbox.at + size)
                request.parts.append(self._replacement)
                request.size += size
                self._replacement, at = None, inbox.at
            if not whole or request.size + at - inbox.at > MAX_HELD:
                self.rest_is_dropped = False
                request.complete = True
                break
        self._hold(request, at)

    def _must_precede_commit(self, request: Request, data: bytes, body: int, end: int) -> bool:
        """A limit on a result could not undo work whose COMMIT had been sent with it."""
        if request.work is None or not self._state.limits_results():
            return False
        at = _string_end(data, body, end) + 1
        name = _name(data, at, _string_end(data, at, end))
        return self._state.prepared.statement(name).statement.commits

    def _hold(self, request: Request, end: int) -> None:
        if end > self.inbox.at:
            run = self.inbox.take(end)
            request.parts.append(run)
            request.size += len(run)

    def _read_statement(
        self, request: Request, tag: int, data: bytes, at: int, end: int, whole: bool
    ) -> None:
        body = at + HEADER
        if tag == QUERY:
            prepared = self._analyse(request, at, None, data[body : end - 1], NO_TYPES, whole)
            self._run_simple(request, prepared)
            return
        name_end = _string_end(data, body, end)
        name = _name(data, body, name_end)
        request.replies += 1
        if tag == BIND:
            self._bind(request, name, data, name_end + 1, end, data[at:end] if whole else b"")
            return
        text_end = _string_end(data, name_end + 1, end)
        text, types = data[name_end + 1 : text_end], data[text_end + 1 : end]
        prepared = self._analyse(request, at, name, text, types, whole and text_end < end)
        prepared.parameters, effects = self._state.parameters, self.batch.effects
        if effects is not None and effects.sets:  # the server has yet to report their new values
            reported = prepared.parameters.items()
            prepared.parameters = {it: to for it, to in reported if it.lower() not in effects.sets}
        self._state.prepared.change(name, prepared)
        request.repeatable = request.repeatable and request.work is None

    def _read_other(self, request: Request, tag: int, data: bytes, body: int, end: int) -> None:
        if tag == EXECUTE:
            self._execute(request, _name(data, body, _string_end(data, body, end)))
        elif tag == DESCRIBE:
            request.replies += 1
            request.describes = True
            name = _name(data, body + 1, _string_end(data, body + 1, end))
            self._state.prepared.describe(name, end > body and data[body] == _PORTAL)
        elif tag == FUNCTION_CALL:
            self._run_simple(request, _FUNCTION_CALL)
        elif tag == CLOSE and end > body:
            name = _name(data, body + 1, _string_end(data, body + 1, end))
            if data[body] == _PORTAL:
                self._state.prepared.close_portal(name)
                self._effects().closes.add(name)
            self._state.prepared.change(None if data[body] == _PORTAL else name, None)
            request.replies += 1
            request.repeatable = (
                request.repeatable and request.work is None and not request.describes
            )
        else:
            self.batch.closed = tag == SYNC
            request.complete = True

    def _analyse(
        self, request: Request, at: int, name: bytes | None, text: bytes, types: bytes, whole: bool
    ) -> Prepared:
        state, effects = self._state, self.batch.effects
        if effects is not None and not effects.sets.isdisjoint(_QUOTING) and b"\\" in text:
            whole = False  # where its strings end depends on a value that is reported only at Sync
        statement = classify(text, state.dialect) if whole else UNKNOWN
        if whole and state.encoding != "utf-8":
            statement = _relabelled(statement, text, state.dialect, state.encoding)
        prepared = Prepared(statement, text, types, state.version)
        if not statement.special:
            return prepared
        may_be_ours = bool(statement.system_names or statement.last_query_calls)
        if may_be_ours or statement.rewritten is not None:
            self.shows_settings = self.shows_settings or statement.shows_setting
            self._replacement = prepared.message(name, prepared.server_text())
            if may_be_ours:
                index = len(request.parts) + int(at > self.inbox.at)
                request.rewritable = request.rewritable or []
                request.rewritable.append((index, name, prepared))
        return prepared

    def _run_simple(self, request: Request, prepared: Prepared) -> None:
        self.batch.closed = self.batch.simple = request.complete = request.runs = True
        self._will_start(request, prepared)
        self._will_run(request, prepared)

    def _bind(
        self, request: Request, portal: bytes, data: bytes, at: int, end: int, message: bytes
    ) -> None:
        prepared = self._state.prepared.bind(portal, _name(data, at, _string_end(data, at, end)))
        if message and prepared.statement.setting_parameters:
            names = _setting_names(message, prepared.statement)
            if prepared.sets_bound_names():
                self._effects().sets.update(names.values())
            message = self._replacement = _with_server_names(message, names)
        self._just_bound = portal
        request.runs = True
        if request.work is None and prepared.statement.needs_slot:
            request.cursor, request.bind = portal, message
        self._will_start(request, prepared)

    def _execute(self, request: Request, portal: bytes) -> None:
        prepared = self._state.prepared.portal(portal)
        if not request.runs or self._just_bound != portal:
            if request.work is None and prepared.statement.needs_slot:
                request.cursor, request.resumes, request.repeatable = portal, True, False
            self._will_start(request, prepared)
        self._just_bound = None
        request.replies += 1
        request.runs = request.complete = True
        request.awaits_replies = prepared.statement.may_copy_in
        self._will_run(request, prepared)

    def _will_start(self, request: Request, prepared: Prepared) -> None:
        statement, batch = prepared.statement, self.batch
        if statement.tags and request.work is None:
            batch.tags = statement.tags
        if statement.special:
            request.reads_system_tables |= bool(statement.system_names)
            if request.work is None:
                self._effects().labels.update(statement.leading_settings)
                if statement.cursor is not None:
                    request.cursor, request.resumes = statement.cursor, statement.kind == "fetch"
        if statement.needs_slot:
            batch.writes = batch.writes or statement.writes
            if request.work is None:
                request.work = prepared
            else:
                request.merged = _merge(request.merged, request.work.statement, statement)
                if request.more_work is None:
                    request.more_work = []
                request.more_work.append(prepared)

    def _will_run(self, request: Request, prepared: Prepared) -> None:
        statement = prepared.statement
        self.batch.statements += statement.count
        if self._prepares_signal and statement.kind in ("execute", "fetch"):
            self._effects().signals = True
        if not statement.special:
            return
        effects = self._effects()
        effects.begins |= statement.begins and (self.batch.simple or request.work is None)
        effects.ends_transaction |= statement.ends_transaction
        effects.commits |= statement.commits
        effects.controls_transaction |= statement.controls_transaction
        effects.changes_schema |= statement.changes_schema
        effects.signals |= statement.signals
        effects.shows_priority |= statement.shows_priority
        effects.cancels += statement.cancels
        self._prepares_signal |= statement.signals
        effects.keeps = max(effects.keeps, statement.keeps)
        effects.resets |= bool(statement.sets) and _RESET.search(prepared.text) is not None
        if _only_opens(statement, prepared.text):
            effects.opening = prepared.text
        effects.sets.update(statement.sets)
        effects.closes.update(statement.closes)
        if statement.fires_triggers:
            request.commit = prepared
        for name in statement.deallocates:
            self._state.prepared.deallocate(name)
            effects.names_statements = True
            if statement.keeps != MAY_LINGER or statement.count > 1:  # PREPARE only claims its name
                effects.deallocates.append(name[:MAX_NAME])

    def _effects(self) -> Effects:
        effects = self.batch.effects
        if effects is None:
            effects = self.batch.effects = Effects()
        return effects


def _only_opens(statement: Statement, text: bytes) -> bool:
    """Whether it is a lone BEGIN or SET TRANSACTION, which another backend could be sent."""
    if statement.needs_slot or statement.count > 1:
        return False
    if statement.begins:
        return True
    return "transaction_isolation" in statement.sets and b"snapshot" not in text.lower()


def _merge(merged: Statement | None, first: Statement, statement: Statement) -> Statement:
    if merged is None:
        merged = first.copy()
        merged.read = merged.explainable = False
    merged.count += statement.count
    merged.fingerprint = (merged.fingerprint * 31 + statement.fingerprint) % (1 << 61)
    merged.writes = merged.writes or statement.writes
    merged.is_query = merged.is_query or statement.is_query
    merged.light = merged.light and statement.light
    merged.spared = merged.spared and statement.spared
    return merged


def _relabelled(statement: Statement, text: bytes, dialect: int, encoding: str) -> Statement:
    """With its labels read in the client's encoding. The classifier assumes UTF-8."""
    has_labels = bool(statement.leading_settings or statement.using)
    if text.isascii() or not (has_labels or b"/*" in text or b"--" in text):
        return statement
    in_utf8 = classify(text.decode(encoding, "replace").encode(), dialect & BACKSLASH_ESCAPES)
    statement = statement.copy()  # the classifier's own is shared with other sessions
    statement.tags = in_utf8.tags
    statement.leading_settings = in_utf8.leading_settings
    statement.using = in_utf8.using
    return statement


def _setting_names(bind: bytes, statement: Statement) -> dict[int, str]:
    """For set_config($1, ...) and the like, by where each starts in the message."""
    offsets = bind_offsets(bind)
    return {
        offsets[at + 1] + 4: bind[offsets[at + 1] + 4 : offsets[at + 2]].lower().decode("latin-1")
        for at in statement.setting_parameters
        if 0 <= at < len(offsets) - 2
    }


def _with_server_names(bind: bytes, names: dict[int, str]) -> bytes:
    """A WLM setting's two names have one length."""
    for start, name in names.items():
        if name in WLM_SETTINGS:
            bind = bind[:start] + WLM_SETTINGS[name].encode() + bind[start + len(name) :]
    return bind


def _string_end(data: bytes, at: int, end: int) -> int:
    if at < end and data[at] == 0:
        return at
    found = data.find(0, at, end)
    return end if found < 0 else found


def _name(data: bytes, start: int, end: int) -> bytes:
    return data[start : min(end, start + MAX_NAME)] if end > start else _UNNAMED
