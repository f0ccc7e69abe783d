"""Running the proxy's own SQL on a backend, unseen by the client.

It goes by the extended protocol, under names of its own and with a Sync of its own. That leaves the
client's unnamed statement and portal alone, and takes no snapshot.
"""

import json
from typing import Final

from pgwlm.session.backend import ASKING, OPEN, Answer, Backend
from pgwlm.session.frontend import Frontend
from pgwlm.session.request import Batch
from pgwlm.session.shared import Shared
from pgwlm.session.state import SessionState
from pgwlm.session.waiting import EVENT, Step, Waker
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    FAILED_TRANSACTION,
    IDLE,
    IN_TRANSACTION,
    NO_PARAMETERS,
    NO_TYPES,
    SYNC_MESSAGE,
)

PLANNED: Final = b"_pgwlm_plan"  # a client's statement, prepared only to be explained
_NAME: Final = b"_pgwlm"
CLEAR: Final = messages.close_portal(_NAME) + messages.close_statement(_NAME)
END: Final = CLEAR + messages.close_statement(PLANNED) + SYNC_MESSAGE

# Fails the transaction, like any error would. The server's log shows the text.
FAIL: Final = messages.parse(_NAME, b"pgwlm refused the statement") + SYNC_MESSAGE


class Context:
    """What a step may use of its session."""

    def __init__(
        self,
        shared: Shared,
        state: SessionState,
        frontend: Frontend,
        backend: Backend,
        waker: Waker,
    ) -> None:
        self.shared = shared
        self.manager = shared.manager
        self.state = state
        self.frontend = frontend
        self.backend = backend  # the client's own
        self.waker = waker
        self.clock = shared.clock

    def is_autocommit(self, batch: Batch) -> bool:
        """Whether the batch is whole, none of it has run, and no transaction is open."""
        return self.backend.status == IDLE and batch.closed and not self.backend.executed

    def has_only_read(self, batch: Batch) -> bool:
        """Whether the batch is one whole statement in a transaction that has written nothing.

        That is tracked only for the cache and replicas. Follow with `reads_committed`.
        """
        backend, state = self.backend, self.state
        if backend.status != IN_TRANSACTION or state.has_written or state.client.mid_work:
            return False
        whole = batch.closed and batch.statements == 1 and not backend.executed
        return whole and self.shared.detours

    def will_roll_back(self, batch: Batch) -> bool:
        """Whether the batch is in a transaction of the client's, and does not end that."""
        effects = batch.effects
        if self.backend.wrapped or (effects is not None and effects.ends_transaction):
            return False
        return self.backend.status != IDLE or (effects is not None and effects.begins)

    def expect_snapshot(self, batch: Batch) -> None:
        """For a batch that takes one. If nothing comes before that, a question may take it now."""
        sets = batch.effects is not None and bool(batch.effects.sets)
        if self.backend.status == IN_TRANSACTION and batch.statements <= 1 and not sets:
            self.state.took_snapshot()

    def decode(self, value: bytes) -> str:
        return value.decode(self.state.encoding, "replace")


def statement(sql: bytes, types: bytes = NO_TYPES, parameters: bytes = NO_PARAMETERS) -> bytes:
    """The messages that run one statement. Join several, and follow them with END."""
    run = messages.bind(_NAME, _NAME, parameters) + messages.execute(_NAME)
    return CLEAR + messages.parse(_NAME, sql, types) + run


BEGIN: Final = statement(b"BEGIN")
COMMIT: Final = statement(b"COMMIT")
ROLLBACK: Final = statement(b"ROLLBACK")
_BEGIN_READING: Final = statement(b"BEGIN ISOLATION LEVEL READ COMMITTED")
_SAVEPOINT: Final = statement(b"SAVEPOINT _pgwlm")
_UNDO: Final = statement(b"ROLLBACK TO _pgwlm")
_RELEASE: Final = statement(b"RELEASE _pgwlm")
_ISOLATION: Final = statement(b"SHOW transaction_isolation")
_READS_COMMITTED: Final = statement(
    b"SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NULL AND pg_catalog.starts_with("
    b"pg_catalog.current_setting('transaction_isolation'), 'read ')"
)
# Even for an EXPLAIN, JIT loads LLVM.
_BOUNDS: Final = statement(
    b"SELECT pg_catalog.set_config('transaction_read_only', 'on', true),"
    b" pg_catalog.set_config('lock_timeout', '100ms', true),"
    b" pg_catalog.set_config('statement_timeout', '1s', true),"
    b" pg_catalog.set_config('jit', 'off', true)"
)
# In hex, so that the client's encoding has no part in it.
_RESTORE: Final = b"""
SELECT pg_catalog.count(pg_catalog.set_config(name, value, false))
FROM pg_catalog.json_each_text(
    pg_catalog.convert_from(pg_catalog.decode('%b', 'hex'), 'UTF8')::pg_catalog.json)
    AS wanted(name, value)
WHERE name OPERATOR(pg_catalog.=) 'role'
    OR NOT COALESCE(pg_catalog.current_setting(name, true) OPERATOR(pg_catalog.=) value, false)"""


def ask(backend: Backend, request: bytes, wraps: bool = False) -> Step[Answer]:
    answer = backend.ask(request, wraps)
    while backend.state == ASKING:
        yield EVENT
    return answer


def guarded(backend: Backend, statements: bytes) -> Step[Answer]:
    """For SET and SHOW. An error leaves the client's transaction as it was."""
    if backend.status == IDLE:
        return (yield from ask(backend, statements + END))
    answer = yield from ask(backend, _SAVEPOINT + statements + _RELEASE + END)
    if backend.status == FAILED_TRANSACTION:
        yield from ask(backend, _UNDO + _RELEASE + END)
    return answer


def end_own_transaction(backend: Backend, statements: bytes, status: int = IDLE) -> Step[None]:
    """Back to that status. A stray cancel or a very short timeout can hit a ROLLBACK too."""
    for _ in range(5):
        if backend.status != status:
            yield from ask(backend, statements + END)


def rolled_back(backend: Backend, statements: bytes) -> Step[Answer]:
    """These leave nothing behind, not even a lock, but the statements that they prepare."""
    if backend.state == OPEN:  # the client's Parse has begun a transaction
        yield from ask(backend, SYNC_MESSAGE)
    status = backend.status
    opening, closing, recovery = _SAVEPOINT, _RELEASE, _UNDO + _RELEASE
    if status == IDLE:  # a COMMIT of nothing keeps the server's count of rollbacks true
        opening, closing, recovery = _BEGIN_READING + _SAVEPOINT, COMMIT, ROLLBACK
    answer = yield from ask(backend, opening + statements + _UNDO + closing + END)
    yield from end_own_transaction(backend, recovery, status)
    return answer


def bounded(backend: Backend, statements: bytes) -> Step[Answer]:
    """Read-only, brief, and rolled back."""
    return rolled_back(backend, _BOUNDS + statements)


def answer_to(context: Context, batch: Batch, statements: bytes) -> Step[Answer | None]:
    """For queries that the client must be unable to observe. None if they can't be run, or fail.

    Every plan and catalog check goes through here. It runs read-only, briefly, and is rolled back.
    """
    backend = context.backend
    if not backend.can_ask():
        return None
    if backend.status != IDLE:
        if not (yield from _may_take_snapshot(context, batch)):
            return None
        context.state.took_snapshot()
    answer = yield from bounded(backend, statements)
    return answer if answer.error is None else None


def question(context: Context, batch: Batch, statements: bytes) -> Step[list[list[bytes]] | None]:
    """The rows of `answer_to`."""
    answer = yield from answer_to(context, batch, statements)
    return None if answer is None else answer.rows[1:]


def reads_committed(context: Context, batch: Batch) -> Step[bool]:
    """Whether the next statement would see just what it would see in autocommit."""
    if context.backend.status == IDLE:
        return True
    return (yield from question(context, batch, _READS_COMMITTED)) == [[b"t"]]


def restoring(settings: dict[str, str]) -> bytes:
    """SQL that gives a backend these settings. The role comes last, as it may lack rights."""
    ordered = {name: settings[name] for name in sorted(settings, key=lambda name: name == "role")}
    return _RESTORE % json.dumps(ordered).encode().hex().encode()


def _may_take_snapshot(context: Context, batch: Batch) -> Step[bool]:
    """The first one fixes what a REPEATABLE READ transaction sees, and bars SET TRANSACTION."""
    if context.state.has_snapshot:
        return True
    effects = batch.effects
    if effects is not None and (effects.sets or effects.controls_transaction):
        return False
    shown = yield from guarded(context.backend, _ISOLATION)
    return shown.error is None and shown.rows[0][0].startswith(b"read ")
