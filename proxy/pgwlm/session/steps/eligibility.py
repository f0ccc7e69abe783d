"""Whether something other than a client's own backend would give it the same result.

That takes a lone plain read, on a connection whose role and settings are fully known. Any other
statement might change those unseen, through a function or a trigger, so they are then read again.
"""

import hashlib
import json
import re
from typing import Final

from pgwlm.session.request import Request
from pgwlm.session.steps import labels, purity, repreparing
from pgwlm.session.steps.asking import Context, guarded, reads_committed, statement
from pgwlm.session.steps.queue_settings import QueueSettings
from pgwlm.session.waiting import EVENT, Step
from pgwlm.sql.fingerprint import mentions_clock
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    BIND,
    CLOSE,
    DESCRIBE,
    EXECUTE,
    HEADER,
    IDLE,
    PARSE,
    SYNC,
    SYNC_MESSAGE,
)
from pgwlm.wlm.query import Query

FRESH_SECONDS: Final = 5.0  # the server's own configuration may be reloaded too

# In hex, so that the client's encoding has no part in it.
_SETTINGS: Final = statement(b"""
SELECT pg_catalog.encode(pg_catalog.convert_to(pg_catalog.json_build_array(
    SESSION_USER, CURRENT_USER, pg_catalog.pg_my_temp_schema()::pg_catalog.int8,
    pg_catalog.json_object_agg(name, pg_catalog.current_setting(name))
)::pg_catalog.text, 'UTF8'), 'hex')
FROM pg_catalog.pg_settings WHERE context OPERATOR(pg_catalog.=) 'user'""")
_CHANGES_NO_RESULT: Final = re.compile(
    r"application_name|client_min_messages|temp_file_limit|temp_buffers|hash_mem_multiplier"
    r"|\w*(work_mem|_timeout|_cost|_collapse_limit)|(jit|geqo|enable_|effective_|log_|tcp_)\w*"
    r"|(max_|min_)?parallel_\w+|plan_cache_mode|synchronous_commit|client_connection_check_\w+"
)
_OF_ONE_TRANSACTION: Final = re.compile(r"(default_)?transaction_\w+")
_BIND_EXECUTE: Final = (bytes([BIND, EXECUTE, SYNC]), bytes([BIND, DESCRIBE, EXECUTE, SYNC]))


class LoneRead:
    def __init__(self, request: bytes, description: bytes) -> None:
        self.request = request  # a Query, or a Bind and Execute on the unnamed statement and portal
        self.description = description  # of the prepared statement, as its backend gives it


class Eligibility:
    """For one session."""

    def __init__(self, context: Context, queue_settings: QueueSettings) -> None:
        self.role = ""
        self.settings: dict[str, str] = {}
        self.digest = b""  # equal on connections that get equal results; empty if not known
        self._context = context
        self._queue_settings = queue_settings
        self._read_at = -FRESH_SECONDS
        self._read_version = -1
        self._since_version = 0  # what was prepared earlier may have read its literals differently

    def lone_read(self, request: Request, query: Query, least: int) -> Step[LoneRead | None]:
        """If it is at least that pure. Messages before its Bind go to the client's backend now."""
        context, backend = self._context, self._context.backend
        if not (yield from reads_committed(context, request.batch)):
            return None
        is_old = context.clock() - self._read_at >= FRESH_SECONDS
        if is_old or self._read_version != context.state.version:
            yield from self._read_settings()
        if not self.digest or request.work is None or request.work.version < self._since_version:
            return None
        step = purity.step(context, request, query)
        if step is not None:
            yield from step
        if query.purity < least:
            return None
        if request.batch.simple:
            return LoneRead(request.data(), b"")
        parts = messages.split(request.data())
        first = bytes([part[0] for part in parts]).find(BIND)
        found = _unnamed(parts[:first], parts[first:], backend.status != IDLE)
        if found is None or mentions_clock(found[1].lower().decode("latin-1")):
            return None  # a parameter such as 'today' reads the clock, where it is taken as a date
        again = repreparing.step(context, request, True)
        if again is not None and (yield from again) is not None:
            return None
        if first > 0:  # these run nothing, so they need no slot
            request.leave_only(parts[first:], request.replies - first)
            backend.forward(b"".join(parts[:first]), first, False, False, True)
            while backend.outstanding:
                yield EVENT
        if backend.failed:
            return None
        # This also finds out a statement that is gone, or whose result type has changed.
        answer = yield from guarded(backend, messages.describe_statement(found[0]))
        if answer.error is not None:
            return None
        context.state.prepared.described(found[0], answer.description, True)
        return LoneRead(found[1], answer.description)

    def _read_settings(self) -> Step[None]:
        """Not by `question`, whose bounds would show among the settings."""
        context, state = self._context, self._context.state
        own = yield from self._queue_settings.own_values()
        answer = yield from guarded(context.backend, _SETTINGS)
        before, self.digest = self.digest, b""
        if answer.error is None and answer.rows:
            found = json.loads(bytes.fromhex(answer.rows[0][0].decode()))
            user, self.role, temp_schema, settings = found
            self.settings = {
                name: own.get(name, value)
                for name, value in settings.items()
                if not _OF_ONE_TRANSACTION.fullmatch(name)
            }
            serializable = settings["default_transaction_isolation"] == "serializable"
            if user == state.login and temp_schema == 0 and not serializable:
                pairs = self.settings.items()
                relevant = [pair for pair in pairs if not _CHANGES_NO_RESULT.fullmatch(pair[0])]
                self.digest = hashlib.sha256(
                    json.dumps([user, self.role, relevant]).encode()
                ).digest()
        if self.digest != before and self._read_version == state.version:
            state.settings_changed({"by the server's configuration"})
        if self.digest != before or state.set_version > self._read_version:
            self._since_version = state.version
        self._read_at, self._read_version = context.clock(), state.version
        if self.digest != before:
            yield from labels.read_back(context)


def _unnamed(
    prelude: list[bytes], rest: list[bytes], in_transaction: bool
) -> tuple[bytes, bytes] | None:
    """The statement's name, and messages that do the same on the unnamed statement and portal."""
    if any(part[0] not in (PARSE, DESCRIBE, CLOSE) for part in prelude):
        return None
    names = rest[0][HEADER:].split(b"\0", 2)
    if bytes([part[0] for part in rest]) not in _BIND_EXECUTE or len(names) < 3:
        return None
    portal, statement_name, values = names
    describe = messages.message(b"D", b"P" + portal + b"\0")
    row_limit = rest[-2][-4:]
    execute = messages.message(b"E", portal + b"\0" + row_limit)
    if rest[1:-1] not in ([execute], [describe, execute]):
        return None
    if in_transaction and (portal or any(row_limit)):
        return None  # the portal would outlast the Sync
    return statement_name, (
        messages.message(b"B", b"\0\0" + values)
        + (messages.message(b"D", b"P\0") if describe in rest else b"")
        + messages.message(b"E", b"\0" + row_limit)
        + SYNC_MESSAGE
    )
