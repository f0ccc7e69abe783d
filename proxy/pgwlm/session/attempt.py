"""One run of a query, from its submission until its backend has stopped. A restart begins another.

Invariants:
- A WLM error replaces the server's own 57014 and nothing else, so it never hides a commit. The
  exception is a cut, made only where the proxy can be sure that nothing will commit.
- A statement runs again only if it is a plain read and the client has seen nothing of it.
"""

from typing import Final

from mypy_extensions import mypyc_attr

from pgwlm.session.backend import Backend
from pgwlm.session.request import Request
from pgwlm.session.steps.asking import Context
from pgwlm.sql.command import EXPLAINABLE
from pgwlm.sql.statement import EFFECT_FREE, PLAIN
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    COMMAND_COMPLETE,
    COPY_DATA,
    DATA_ROW,
    EMPTY_QUERY,
    ERROR,
    HEADER,
    IDLE,
    PORTAL_SUSPENDED,
    QUERY_CANCELED,
    ROW_DESCRIPTION,
    int16_at,
    int32_at,
)
from pgwlm.wlm import ticket
from pgwlm.wlm.query import CANCELLED, COMPLETED, FAILED, Query, Verdict
from pgwlm.wlm.queues.queue import SHORT_LANE_CLASS
from pgwlm.wlm.queues.rule_set import NEVER

NEW: Final = 0  # it waits for a backend, or the cache may yet answer it
QUEUED: Final = 1
PREPARING: Final = 2  # it has its slot, and has not been forwarded
RUNNING: Final = 3
STOPPING: Final = 4  # it is being cancelled, for a verdict
RESTARTING: Final = 5  # it is being cancelled, to run again
CUT: Final = 6  # the client has had its error, and the backend has yet to stop
DONE: Final = 7

STATES: Final = ("NEW", "QUEUED", "PREPARING", "RUNNING", "STOPPING", "RESTARTING", "CUT", "DONE")
TRANSITIONS: Final[list[list[int]]] = [
    [PREPARING, QUEUED, DONE],
    [PREPARING, RUNNING, DONE],
    [RUNNING, NEW, DONE],
    [DONE, STOPPING, RESTARTING],
    [DONE, CUT],
    [DONE],
    [DONE],
    [],
]

_MAX_WITHHELD: Final = 100  # messages


@mypyc_attr(free_list_len=1)
class Attempt:
    def __init__(self, context: Context, request: Request, query: Query, now: float) -> None:
        self.state = NEW
        self.request = request
        self.query = query
        self.backend = context.backend  # or a replica's, once it runs there
        self.began_at = now
        self.forwarded_at = NEVER
        self.verdict: Verdict | None = None  # to replace the server's 57014, if that comes
        self.cancelled = False  # by its client
        self.wants_cost = self.wants_blockers = False
        self.expected: Verdict | None = None  # the wording of a CANCEL that is on its way
        self.must_repeat = False  # what it has answered is void
        self.parses_before = 0
        self._context = context
        self._outcome = COMPLETED
        self._answered = False  # the client has had some reply
        self._withheld: list[bytes] | None = None  # replies kept back while it may yet run again
        self._last_complete = b""
        self._cursor = request.cursor
        self._suspended = request.cursor is not None  # its portal has more rows to give

    def is_forwarded(self) -> bool:
        return RUNNING <= self.state < DONE

    def is_preparing(self) -> bool:
        return self.state == PREPARING

    def submit(self, now: float) -> Verdict | None:
        refusal = self._context.manager.submit(self.query, now)
        if refusal is None:
            self._placed()
        return refusal

    def supervise(self, now: float) -> None:
        self._context.manager.supervise(self.query, now)
        self._placed()

    def requeue(self, now: float) -> None:
        self._context.manager.requeue(self.query, now)
        self._placed()

    def step_back(self, now: float) -> None:
        """Give the slot up until it has a backend. Those who have one may be waiting for a slot."""
        self._enter(NEW)
        self._context.manager.park(self.query, now)

    def granted(self) -> None:
        if self.state == NEW or self.state == QUEUED:
            self._enter(PREPARING)

    def set_wants_blockers(self, wanted: bool) -> None:
        self.wants_blockers = wanted

    def ask_for_cost(self) -> None:
        self.wants_cost = True

    def costed(self, cost: float) -> None:
        self.wants_cost = False
        if self.state != DONE:
            self._context.manager.costed(self.query, cost, self._context.clock())

    def served(self, rows: int, size: int, source_id: int) -> None:
        """By the cache."""
        self._enter(DONE)
        self.query.run.count(rows, size)
        self._context.manager.served_from_cache(self.query, source_id, self._context.clock())

    def hold_clock(self) -> None:
        """The proxy's own questions are no part of its execution time."""
        self._context.manager.preparing(self.query)

    def forwarded(self, now: float) -> None:
        self._enter(RUNNING)
        self.forwarded_at = now
        self.parses_before = self._context.state.prepared.confirmed()
        self._context.manager.prepared(self.query, now)

    def run_on(self, backend: Backend, url: str, now: float) -> None:
        """On a replica, where a failure stays unseen until there are rows."""
        self.backend, self._withheld = backend, []
        self.forwarded(now)
        assert backend.socket is not None
        self._context.manager.run_on_replica(self.query, url, backend.socket.pid, now)

    def joins(self, request: Request) -> bool:
        """Whether more of a long pipeline may run in the slot that its start was given."""
        query, statement = self.query, self.query.statement
        exempt = statement.light or statement.spared or query.service_class == SHORT_LANE_CLASS
        if request.work is not None and (exempt or query.run.supervised or self.state != RUNNING):
            return False
        if request.cursor is not None:
            self._cursor, self._suspended = request.cursor, True
        return True

    def note_cancel(self) -> None:
        self.cancelled = True

    def expect_cancel(self, verdict: Verdict | None) -> None:
        self.expected = verdict

    def stop(self, verdict: Verdict) -> None:
        """The caller cancels it."""
        self.verdict = self.verdict or verdict
        if self.state == RUNNING:
            self._enter(STOPPING)

    def cut(self) -> Verdict:
        assert self.verdict is not None
        self._enter(CUT)
        self._outcome = self.verdict.outcome
        return self.verdict

    def restart(self) -> bool:
        # A cancel would fail the transaction.
        in_transaction = self._context.backend.status != IDLE
        may = self.query.purity >= PLAIN and self.request.repeatable and not in_transaction
        if not may or self.state != RUNNING or self._answered or self.cancelled:
            return False
        self._enter(RESTARTING)
        self._withheld = self._withheld or []
        self.backend.canceller.insist()
        return True

    def count_rows(self, data: bytes, at: int) -> int:
        """As `Reader.read_rows`. It stops early where it cuts the result."""
        if self._withheld is not None and not self._release(True):
            return at
        if self._last_complete:
            self.release_complete()
        self._answered = True
        run = self.query.run
        rows, size, last = run.rows, run.bytes, len(data) - HEADER - 2
        row_mark, byte_mark = run.row_mark, run.byte_mark
        while True:
            length = 1 + int32_at(data, at + 1)
            rows += 1
            size += length
            if rows > row_mark or size > byte_mark:
                run.count(rows, size)
                if self._is_too_large(data, at):
                    return at
                row_mark, byte_mark = run.row_mark, run.byte_mark
            at += length
            if at > last or (data[at] != DATA_ROW and data[at] != COPY_DATA):
                run.count(rows, size)
                return at

    def reply(self, tag: int, data: bytes, at: int, end: int) -> bool:
        """Whether the client gets this message."""
        if tag == ERROR:
            return self._error(messages.error_fields(data[at + HEADER : end]).get("C", b""))
        if tag in (COMMAND_COMPLETE, PORTAL_SUSPENDED, EMPTY_QUERY):
            self._suspended = tag == PORTAL_SUSPENDED
        if self._withheld is not None:
            if end <= len(data) and len(self._withheld) < _MAX_WITHHELD:
                self._withheld.append(data[at:end])
                return False
            if not self._release(not self.request.batch.writes):
                return False
        self._answered = True
        if self.backend.wrapped and self.request.batch.simple:
            self.release_complete()
            if tag == COMMAND_COMPLETE:
                self._last_complete = data[at:end]
                return False
        if tag == ROW_DESCRIPTION and self.query.run.row_mark == 0:
            return not self._is_too_large(data, at)
        return True

    def release_complete(self) -> None:
        """A Query's last CommandComplete comes after its commit, and not at all if that fails."""
        if self._last_complete:
            self._context.frontend.outbox.say(self._last_complete)
            self._last_complete = b""

    def lost_replica(self) -> None:
        self.must_repeat = self._withheld is not None
        self._outcome = FAILED

    def reached_end(self) -> None:
        """Unless it must run again, it ended before any cancel came, so its replies stand."""
        if self._withheld is not None and not self.must_repeat:
            self._context.frontend.outbox.say(b"".join(self._withheld))
        self._withheld = None

    def _string_took_snapshot(self) -> bool:
        """As `BEGIN; SELECT 1` does. Its kind is that of the first statement that needs a slot."""
        statement = self.query.statement
        has_run = self.request.batch.simple and self._outcome == COMPLETED
        return has_run and statement.kind in EXPLAINABLE and not statement.ends_transaction

    def set_down(self, in_transaction: bool, now: float) -> None:
        """The backend has stopped working on the query: finish it, or park it with its cursor."""
        context, query, name = self._context, self.query, self._cursor
        state, statement, writes = context.state, query.statement, self.request.batch.writes
        lost_rows = self.state == CUT and self.request.resumes
        self.abandon()
        # A COMMIT fires triggers only after a write.
        harmless = not state.has_written if query.run.supervised else query.purity >= EFFECT_FREE
        if context.shared.detours and (writes or not harmless):
            state.may_have_written(now)
        if in_transaction and (statement.explainable or self._string_took_snapshot()):
            state.took_snapshot()
        stays_open = (
            self._outcome == COMPLETED
            and (self._suspended or statement.cursor is not None)
            and (in_transaction or statement.with_hold)
        )
        state.worked(writes or (stays_open and name is not None), in_transaction)
        if name is not None and stays_open:
            state.cursors.park(name, query, context.backend.status != IDLE, now)
            return
        context.manager.finish(query, self._outcome, now)
        if name is not None and lost_rows:
            is_held = statement.with_hold or context.backend.status == IDLE
            state.cursors.cut(name, query, is_held, now)
        elif name is not None and state.cursors.parked and state.cursors.parked.get(name) is query:
            state.cursors.close(name, now)

    def end(self, outcome: int, verdict: Verdict | None, now: float) -> None:
        """Without a result. Safe to call again."""
        if self.state != DONE:
            self.abandon()
        self.query.set_verdict(verdict or self.query.verdict)
        self._context.manager.finish(self.query, outcome, now)

    def abandon(self) -> None:
        """This run is over, whatever becomes of its query."""
        self._enter(DONE)
        self.backend.canceller.desist()
        on_replica = self.backend is not self._context.backend
        if on_replica and self.must_repeat and self._outcome == FAILED:
            self._context.manager.scaling.lost()

    def _enter(self, state: int) -> None:
        for allowed in TRANSITIONS[self.state]:
            if allowed == state:
                self.state = state
                return
        raise RuntimeError(f"an attempt cannot go from {STATES[self.state]} to {STATES[state]}")

    def _placed(self) -> None:
        if self.state == NEW:
            self._enter(PREPARING if self.query.state == ticket.RUNNING else QUEUED)

    def _release(self, may_repeat: bool) -> bool:
        """No more can be withheld. Returns whether the client gets the replies after all."""
        self.must_repeat = self.must_repeat or (self.state == RESTARTING and may_repeat)
        if self.must_repeat or self.state == RESTARTING:
            return False
        self.reached_end()
        return True

    def _is_too_large(self, data: bytes, at: int) -> bool:
        context, query, batch = self._context, self.query, self.request.batch
        if data[at] != COPY_DATA:
            query.run.set_columns(int16_at(data, at + HEADER))
        self.backend.outbox.boundary = at
        context.manager.review(query, context.clock())
        if self.state != STOPPING:
            return False
        # Without its Sync a batch is uncommitted, unless it is a procedure or the like.
        effects = batch.effects
        unsynced = not batch.closed and (effects is None or not effects.controls_transaction)
        # A held cursor's query has run already.
        fetches = self.request.resumes and batch.statements == 1 and query.statement.with_hold
        harmless = (fetches or query.purity >= EFFECT_FREE) and not batch.writes
        if unsynced or harmless or self.backend.wrapped or context.will_roll_back(batch):
            self.cut()
        return self.state == CUT

    def _error(self, sqlstate: bytes) -> bool:
        if self.backend.is_busy():  # else this is the commit's error
            self.release_complete()
        cancelled = sqlstate == QUERY_CANCELED.encode()
        self._outcome = CANCELLED if self.cancelled else FAILED
        if self._withheld is not None:
            asked_for = cancelled and self.state == RESTARTING
            self._outcome = CANCELLED if asked_for else self._outcome
            if asked_for or self.backend is not self._context.backend or self.must_repeat:
                self.must_repeat = True
                return False
            self.reached_end()
        if cancelled and self.verdict is None and self.expected is not None:
            self.verdict = self.expected
            self.query.set_verdict(self.expected)
        if cancelled and self.verdict is not None:
            self._outcome = self.verdict.outcome
            self._context.frontend.tell(self.verdict, "ERROR", self._context.state.encoding)
            return False
        return True
