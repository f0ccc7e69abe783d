"""One batch at a time: from the client to a backend, and its replies back.

Invariants:
- Work is forwarded only while its query holds a slot.
- A refusal is one error, silence until Sync and one ReadyForQuery; it fails the transaction.
"""

import logging
from collections.abc import Callable
from typing import Final

from pgwlm.session.attempt import CUT, NEW, PREPARING, QUEUED, STOPPING, Attempt
from pgwlm.session.backend import AWAITING_READY, COPY_IN, OPEN, Backend, Listener
from pgwlm.session.frontend import PATIENCE
from pgwlm.session.queries import query_for
from pgwlm.session.reader import RequestReader
from pgwlm.session.request import Request
from pgwlm.session.steps import blockers, detour, labels, plan, repreparing, shown_priority
from pgwlm.session.steps.asking import (
    BEGIN,
    COMMIT,
    END,
    FAIL,
    ROLLBACK,
    Context,
    ask,
    end_own_transaction,
)
from pgwlm.session.steps.detour import Detour
from pgwlm.session.steps.eligibility import Eligibility
from pgwlm.session.steps.preflight import Preflight
from pgwlm.session.steps.replicas import Replicas
from pgwlm.session.steps.signals import USER_CANCEL
from pgwlm.session.tenancy import Tenancy
from pgwlm.session.waiting import EVENT, Step
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    CLOSE_COMPLETE,
    COPY_IN_RESPONSE,
    ERROR,
    FAILED_TRANSACTION,
    IDLE,
    IN_TRANSACTION,
    NO_DATA,
    PARAMETER_DESCRIPTION,
    PARAMETER_STATUS,
    PARSE_COMPLETE,
    QUERY_CANCELED,
    ROW_DESCRIPTION,
    SYNC_MESSAGE,
)
from pgwlm.wlm.query import (
    DISCONNECTED,
    FAILED,
    OUTCOMES,
    SETTLING_SECONDS,
    Query,
    Verdict,
)
from pgwlm.wlm.queues.rule_set import NEVER

log: Final = logging.getLogger(__name__)

NOT_WANTED: Final = Verdict(DISCONNECTED, QUERY_CANCELED, "nothing of it could last")
GAVE_UP: Final = Verdict(DISCONNECTED, QUERY_CANCELED, "its client gave up waiting")
_REPLICA_LOST: Final = Verdict(
    FAILED, "40001", "the replica that was running the statement was lost", "", "Run it again."
)
_CURSOR_CUT: Final = Verdict(
    FAILED,
    "55000",
    "the cursor cannot go on, because a limit stopped an earlier fetch",
    hint="Close the cursor and declare it again.",
)
_MAX_PADDING: Final = 16 << 20
_LULL_SECONDS: Final = 0.05  # a Bind usually follows the answer to its Parse within this


class Refusal:
    """Nothing more of the batch runs."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.told = False  # the client has had the error, and gets no more of the server's replies
        self.answered = False  # it has had its ReadyForQuery too, ahead of the server's


class Gate(Listener):
    def __init__(self, context: Context, tenancy: Tenancy) -> None:
        self.reader = RequestReader(context.state)
        self.attempt: Attempt | None = None
        self.backend = context.backend  # the one that has the batch: a replica's, for a while
        self.starved = False  # nothing more can happen until the client sends something
        self._context = context
        self._tenancy = tenancy
        self._has_claimed = False  # a backend, for the request in hand
        self._preflight = Preflight(context)
        self._eligibility = Eligibility(context, self._preflight.queue_settings)
        self._replicas = Replicas(context, self._eligibility)
        self._request: Request | None = None  # complete, and not yet forwarded
        self._cleared = False  # that request has been through its preflight
        self._splice: repreparing.Splice | None = None  # a request that is forwarded in pieces
        self._step: Step[None] | None = None
        self._refusal: Refusal | None = None
        self._detour: Detour | None = None
        self._shown = shown_priority.ShownPriority(context)
        self._sent_at = self._answered_at = self._synced_at = context.clock()

    # From the client to the server.

    def run(self, step: Step[None]) -> None:
        """Before anything else."""
        self._step = step

    def advance(self) -> bool:
        """Do the next thing. Returns whether there may be another."""
        backend, reader = self.backend, self.reader
        self.starved = False
        if not backend.writable or self._splice is not None:
            return False
        if reader.inbox.rest and self._request is None:
            piece = reader.inbox.take_rest()
            if not reader.rest_is_dropped and piece:
                backend.send_more(piece, reader.inbox.rest == 0)
            self.starved = not piece
            return bool(piece)
        if backend.is_occupied():
            return False
        step = self._step
        if step is not None:
            self._step = None
            if self._context.waker.resume(step):
                self._step = step
                return False
            return True
        if backend.state == COPY_IN:
            data, ends = reader.read_copy_data()
            if ends:
                backend.end_copy()
            if data:
                backend.send_more(data, reader.inbox.rest == 0)
            self.starved = not data
            return bool(data)
        if backend.state == AWAITING_READY or backend.must_drain:
            return False
        if self._refusal is not None or backend.failed:
            return not backend.is_busy() and self._skip_batch()
        request = self._request
        if request is None:
            if reader.inbox.size():
                request = self._request = reader.read(backend.outstanding > 0)
            if request is None:
                if self._tenancy.is_shared():
                    self._step = (
                        self._lull() if backend.state == OPEN else self._tenancy.rest(False)
                    )
                    if self._step is not None:
                        return True
                self.starved = not (backend.outstanding or reader.inbox.rest)
                return reader.inbox.rest > 0
        return self._admit(request)

    def _lull(self) -> Step[None] | None:
        """A client may idle after Parse, Describe and Flush. Only a Sync frees its backend."""
        if not self.backend.can_ask() or self.reader.inbox.rest:
            return None
        left = self._answered_at + _LULL_SECONDS - self._context.clock()
        if left <= 0:
            return _sync(self.backend)
        self._context.waker.within(max(left, 0.001))
        return None

    def stop_idle_timers(self) -> None:
        """The server takes a client that the proxy holds up, or has synced for, for an idle one."""
        attempt = self.attempt
        if self._context.backend.is_busy() or not self.reader.batch.started:
            return
        # Timers that have only just begun can wait: most waits in a busy queue end sooner.
        queued = attempt is not None and attempt.state == QUEUED
        if not queued or self._context.clock() >= self._answered_at + SETTLING_SECONDS:
            self._context.backend.stop_idle_timers()

    def _admit(self, request: Request) -> bool:
        context, backend, attempt = self._context, self.backend, self.attempt
        now = context.clock()
        if attempt is None:
            query = None
            if _may_be_work(request, backend):
                if backend.outstanding and request.work is not None:
                    return False  # an error among those replies would make the server skip it
                if request.resumes and context.state.cursors.is_cut(request.cursor):
                    self.refuse(_CURSOR_CUT)
                    return True
                if context.state.labels_are_stale and _needs_labels(request) and backend.can_ask():
                    self._step = labels.read_back(context)
                    return True
                query = query_for(context, request, now)
            if query is not None:
                return self._begin(request, query, now)
            if self._tenancy.is_shared() and not self._has_claimed:
                self._has_claimed = True
                self._step = self._tenancy.claim(request, None, self._is_wanted)
                return True
        elif attempt.state != PREPARING and not attempt.joins(request):
            return False
        starts = attempt is not None and attempt.state == PREPARING
        if not self._cleared:
            self._cleared = True
            own = attempt.query if attempt is not None and starts else None
            steps = self._preflight.steps(
                request, None if own is None or own.run.supervised else own
            )
            if steps is not None:
                self._step = self._prepare(steps, attempt if starts else None)
                return True
        splice = repreparing.splice(context, request) if context.state.prepared.missing else None
        if splice is not None and backend.outstanding:
            return False  # the messages before it may yet replace that statement
        if attempt is not None and starts:
            if attempt.query.run.seconds > 0.0:  # its fetches so far may have added up to a limit
                context.manager.review(attempt.query, now)
                if self._refusal is not None:
                    return True
            attempt.forwarded(now)
        self._tenancy.forwarded(request)
        self._splice = splice
        self._forward(backend, request, request.data(), now)
        return not request.batch.closed or self.reader.inbox.rest > 0

    def _is_wanted(self) -> bool:
        return self._refusal is None

    def _begin(self, request: Request, query: Query, now: float) -> bool:
        effects = request.batch.effects
        if self.backend.status != IDLE or self.backend.executed or (effects and effects.begins):
            self._context.state.add_to_transaction(query)
        attempt = self.attempt = Attempt(self._context, request, query, now)
        self._cleared = False
        if self._tenancy.is_shared():
            self._step = self._claim(attempt)
        else:
            self._step = self._submit(attempt, now)
        return True

    def _claim(self, attempt: Attempt) -> Step[None]:
        yield from self._tenancy.claim(attempt.request, attempt.query, self._is_wanted)
        step = self._submit(attempt, self._context.clock()) if attempt.state == NEW else None
        if step is not None:
            yield from step
        elif attempt.state == PREPARING:
            yield from self._check_on_client(attempt)

    def _submit(self, attempt: Attempt, now: float) -> Step[None] | None:
        context, request, query = self._context, attempt.request, attempt.query
        if request.work is None:
            attempt.supervise(now)
        elif context.shared.detours and detour.may_take(context, request, query):
            self._detour = Detour(context, self._eligibility, self._replicas, request, query)
            return self._take_detour(attempt, self._detour)
        else:
            refusal = attempt.submit(now)
            if refusal is not None:
                self.refuse(refusal)
            elif attempt.state == QUEUED:
                return self._wait(attempt)
        return None

    def _take_detour(self, attempt: Attempt, way: Detour) -> Step[None]:
        context = self._context
        entry = yield from way.look_up()
        if attempt.state != NEW or self.backend.failed:
            return
        if entry is not None:
            context.shared.cache.count_hit()
            attempt.served(entry.rows, entry.row_bytes, entry.source_id)
            context.frontend.outbox.say(
                entry.replies + messages.ready_for_query(self.backend.status)
            )
            self._let_go(False)
            self._end_batch(context.clock())
            if self._answered_at > self._synced_at + SETTLING_SECONDS:
                self._synced_at = self._answered_at
                yield from ask(self.backend, SYNC_MESSAGE)  # it starts the idle timeout afresh
            return
        refusal = attempt.submit(context.clock())
        if refusal is not None:
            self.refuse(refusal)
        yield from self._wait(attempt)

    def _wait(self, attempt: Attempt) -> Step[None]:
        context, backend, way, tenancy = self._context, self.backend, self._detour, self._tenancy
        request, query = attempt.request, attempt.query
        while attempt.state == QUEUED and not backend.failed:
            scales = way is not None and way.may_scale()
            if backend.state == OPEN and backend.can_ask():
                yield from ask(backend, SYNC_MESSAGE)  # an open Parse holds locks, and has a timer
            elif attempt.wants_cost:
                can_plan = yield from tenancy.claim_at_once(None, None)
                cost = (yield from plan.cost(context, request, query)) if can_plan else 0.0
                attempt.costed(cost)
            elif attempt.wants_blockers:
                attempt.set_wants_blockers(False)
                if (yield from tenancy.claim_at_once(None, None)):
                    yield from blockers.report(context, request.batch)
            elif way is not None and scales and (yield from tenancy.claim_at_once(None, None)):
                replica = yield from way.try_replica()
                if replica is not None:
                    self._run_on_replica(attempt, way, replica)
            elif tenancy.is_shared() and (step := tenancy.rest(True)) is not None:
                yield from step
            else:
                yield EVENT
        if attempt.state != PREPARING:
            return
        if way is not None:
            way.leave_replica()
        if tenancy.is_shared():
            attempt.hold_clock()
        if not (yield from tenancy.claim_at_once(request, query)) and attempt.is_preparing():
            attempt.step_back(context.clock())
            self._detour = None
            if way is not None:
                way.close(False)
            yield from self._claim(attempt)
        else:
            yield from self._check_on_client(attempt)

    def _check_on_client(self, attempt: Attempt) -> Step[None]:
        """One that gave up during a long wait may have left word that is yet to be read."""
        frontend = self._context.frontend
        if attempt.state == PREPARING and self._context.clock() > attempt.began_at + PATIENCE:
            attempt.hold_clock()
            yield from frontend.catch_up()
            if frontend.gave_up_on(attempt.began_at):
                self.abandon(GAVE_UP)

    def _prepare(self, steps: Step[Verdict | None], attempt: Attempt | None) -> Step[None]:
        if attempt is not None:
            attempt.hold_clock()
        refusal = yield from steps
        if refusal is not None:
            self.refuse(refusal)

    def _run_on_replica(self, attempt: Attempt, way: Detour, replica: Backend) -> None:
        assert way.read is not None and way.replica is not None
        now = self._context.clock()
        self._switch_to(replica)
        replica.begin_batch()
        self._forward(replica, attempt.request, way.read.request, now)
        attempt.run_on(replica, way.replica.url, now)

    def _forward(self, backend: Backend, request: Request, data: bytes, now: float) -> None:
        self._request, self._cleared, self._has_claimed = None, False, False
        if not backend.executed:
            self._sent_at = now
        if self._splice is not None and self._splice.send_piece(backend):
            return
        if self._detour is not None:
            self._detour.forwarded_to(backend)
        self._send(backend, request, data, request.replies)

    def _send(self, backend: Backend, request: Request, data: bytes, replies: int) -> None:
        if request.awaits_replies:
            backend.drain_first()
        whole = self.reader.inbox.rest == 0
        backend.forward(data, replies, request.runs, request.batch.closed, whole)

    def _go_on_with(self, splice: repreparing.Splice) -> None:
        """The server has answered a piece. After an error it would skip all but the Sync."""
        backend, fails = self.backend, self.backend.failed or splice.has_changed
        if not fails and splice.send_piece(backend):
            return
        self._splice = None
        if not fails:
            data, replies = splice.rest()
            self._send(backend, splice.request, data, replies)
            return
        self.reader.drop_rest()
        if splice.has_changed:
            self.refuse(repreparing.CHANGED)
        elif splice.request.batch.closed:
            backend.forward(SYNC_MESSAGE, 0, False, True, True)

    def _switch_to(self, backend: Backend) -> None:
        """While a replica answers, the client's own backend is not read."""
        own = self._context.backend
        self.backend.set_reading(self.backend is not own)
        self.backend = backend
        self._context.frontend.listen_to(backend.outbox)
        self.regulate()

    def regulate(self) -> None:
        """Read replies no faster than the client takes them, unless they are being dropped."""
        dropping = self._refusal is not None and self._refusal.told
        self.backend.set_reading(dropping or self._context.frontend.full_since == NEVER)

    # Stopping.

    def refuse(self, verdict: Verdict) -> None:
        """For a batch of which the request in hand, if any, is not to be forwarded."""
        context, attempt = self._context, self.attempt
        self._refusal = self._refusal or Refusal(verdict)
        if attempt is not None and not attempt.is_forwarded():
            if context.frontend.gone and verdict is not NOT_WANTED:
                _log_dropped(context, attempt.query, verdict)
            self._let_go(False)
            attempt.end(verdict.outcome, verdict, context.clock())
        context.waker.soon()

    def stop(self, verdict: Verdict, terminate_after: float = NEVER) -> None:
        """Refuse the statement, or cancel it if it runs."""
        attempt, way, waker = self.attempt, self._detour, self._context.waker
        if attempt is None or not attempt.is_forwarded():
            self.refuse(verdict)
            return
        attempt.stop(verdict)
        seconds = 0.0 if way is None or attempt.state != STOPPING else way.seconds_to_fill()
        if seconds > 0:
            self._cut(attempt.cut()).answered = True
            self._context.frontend.outbox.say(messages.ready_for_query(IDLE))
            waker.link.call_later(seconds, lambda: _insist(attempt, terminate_after))
        else:
            _insist(attempt, terminate_after)

    def abandon(self, verdict: Verdict) -> None:
        """Nothing more of the client's is to run, and what runs is to stop."""
        if self._tenancy.is_shared():  # others need the backend
            self.stop_reading()
            self.stop(verdict, self._context.manager.settings.cancel_grace)
            return
        self.reader.stop()
        if self.backend.is_busy():
            self.backend.shut()  # so that the server stops even a statement that traps cancels
        self.stop(verdict)

    def is_cut_short(self) -> bool:
        """Whether the server has had the start of a message, and not its end."""
        reader = self.reader
        return reader.inbox.rest > 0 and not reader.rest_is_dropped and self._request is None

    def stop_reading(self) -> None:
        """Padding can't make a message commit: 0xFF ends no string, and is no format code."""
        rest = self.reader.inbox.rest if self.is_cut_short() else 0
        self.reader.stop()
        if rest > _MAX_PADDING:
            self.backend.shut()
        elif rest:
            self.backend.send_more(b"\xff" * rest, True)

    def cancel(self, done: Callable[[], None]) -> None:
        """At the client's own request."""
        attempt, request = self.attempt, self._request
        running = attempt is not None and attempt.is_forwarded()
        if not running and request is not None and (attempt or request.work) is not None:
            self.refuse((None if attempt is None else attempt.expected) or USER_CANCEL)
        if attempt is not None and running:
            attempt.note_cancel()
        if running or self.backend.is_busy():
            self.backend.canceller.once(done)
        else:
            done()

    def close(self, verdict: Verdict | None) -> None:
        """The session is ending, and its backend is idle or gone."""
        attempt = self.attempt
        if attempt is not None and verdict is not None:
            self.refuse(verdict)
        if attempt is not None:
            outcome = DISCONNECTED if attempt.verdict is None else attempt.verdict.outcome
            attempt.end(outcome, None, self._context.clock())
        self._let_go(False)
        self._replicas.close()
        # The journal and the cycle collector keep an ended session for a while: keep it small.
        self._step = self._request = self._splice = None
        self.reader.stop()
        self.reader.next_batch()

    def _cut(self, verdict: Verdict) -> Refusal:
        refusal = self._refusal = self._refusal or Refusal(verdict)
        if not refusal.told:
            refusal.told = True
            self._context.frontend.tell(verdict, "ERROR", self._context.state.encoding)
            self.regulate()
        return refusal

    def _skip_batch(self) -> bool:
        backend, reader, refusal = self.backend, self.reader, self._refusal
        if self._request is not None:
            self._request = None
            reader.drop_rest()
        attempt = self.attempt
        if attempt is not None:  # the Parse that went ahead of it has failed
            self._let_go(False)
            attempt.end(FAILED, None, self._context.clock())
        if refusal is not None and not backend.failed:
            self._cut(refusal.verdict)
        if not reader.skip_batch():
            self.starved = not reader.inbox.rest
            return not self.starved
        if refusal is None:
            backend.forward(SYNC_MESSAGE, 0, False, True, True)
        else:
            self._step = self._fail_transaction(refusal)
        return True

    def _fail_transaction(self, refusal: Refusal) -> Step[None]:
        backend, batch = self.backend, self.reader.batch
        undone = None if backend.executed else batch.effects
        begins = undone is not None and undone.begins and backend.status == IDLE
        if self._tenancy.is_shared() and (begins or backend.status != IDLE):
            yield from self._tenancy.claim(None, None, lambda: True)
        if backend.wrapped or (undone is not None and undone.commits and batch.statements == 1):
            yield from end_own_transaction(backend, ROLLBACK)  # as a COMMIT that fails would
        elif begins or backend.state == OPEN or backend.status == IN_TRANSACTION:
            yield from ask(backend, (BEGIN if begins else b"") + FAIL)
        if not refusal.answered:
            self._context.frontend.outbox.say(messages.ready_for_query(backend.status))
        self._end_batch(self._context.clock())

    # From the server to the client.

    def rows(self, data: bytes, at: int) -> int:
        attempt = self.attempt
        if self._refusal is not None and self._refusal.told:
            return at
        if self.reader.shows_settings and self._shown.replaces(self.reader.batch, data, at):
            return at
        if attempt is None or not attempt.is_forwarded():
            return at + 1 + messages.int32_at(data, at + 1)
        end = attempt.count_rows(data, at)
        if attempt.state == CUT and attempt.verdict is not None:
            self._cut(attempt.verdict)
        return end

    def reply(self, tag: int, data: bytes, at: int, end: int) -> bool:
        context, attempt, backend = self._context, self.attempt, self.backend
        dropping = self._refusal is not None and self._refusal.told
        if self._splice is not None and self._splice.takes(tag, data[at:end], backend.outstanding):
            return False
        if tag in (PARSE_COMPLETE, CLOSE_COMPLETE):
            context.state.prepared.confirm()
        elif tag in (ROW_DESCRIPTION, NO_DATA, PARAMETER_DESCRIPTION):
            context.state.prepared.confirm_description(tag, data, at, end)
        elif tag == COPY_IN_RESPONSE:
            context.frontend.heard(context.clock())
            if not self.reader.batch.simple:
                self.reader.reopen_batch()
            if dropping:  # the client will never hear of this COPY
                backend.fail_copy(b"refused")
        if dropping:
            return False
        effects = self.reader.batch.effects
        if effects is not None and effects.signals:
            instead = self._preflight.signals.reply(tag, data[at:end], self._sent_at)
            if instead is not None:
                watched = attempt if attempt is not None and attempt.is_forwarded() else None
                if instead and (watched is None or watched.reply(tag, instead, 0, len(instead))):
                    context.frontend.outbox.say(instead)
                return False
        if attempt is not None and attempt.is_forwarded() and not attempt.reply(tag, data, at, end):
            if attempt.state == CUT and attempt.verdict is not None:
                self._cut(attempt.verdict)
            return False
        if tag == ROW_DESCRIPTION and self.reader.shows_settings and end <= len(data):
            renamed = self._shown.renamed(data[at:end])
            if renamed is not None:
                context.frontend.outbox.say(renamed)
                return False
        return True

    def drained(self) -> None:
        if self._splice is not None:
            self._go_on_with(self._splice)
            return
        attempt, self._answered_at = self.attempt, self._context.clock()
        if attempt is not None and attempt.is_forwarded():
            self._let_go(False)
            attempt.set_down(True, self._answered_at)

    def ready(self, end: int) -> bool:
        attempt, backend = self.attempt, self.backend
        if backend.wrapped and attempt is not None:
            self._step = self._commit(attempt)
            return False
        passes = self._refusal is None and (attempt is None or not attempt.must_repeat)
        if attempt is not None:
            attempt.reached_end()
        own = self._context.backend
        if passes and backend is not own and own.status != IDLE:
            passes = False  # a replica knows nothing of the client's transaction
            if backend.failed:
                self._refusal = Refusal(_REPLICA_LOST)
                self._refusal.told = True
            else:
                self._context.frontend.outbox.say(messages.ready_for_query(own.status))
        if passes:
            backend.outbox.send_up_to(end)  # the client need not wait for the bookkeeping
        self._conclude()
        return passes

    def unasked(self, backend: Backend, tag: int, body: bytes) -> bool:
        if backend is not self._context.backend:
            return False
        if self._tenancy.is_restoring() and tag != ERROR:
            if tag == PARAMETER_STATUS:
                self._tenancy.hold_back_parameter(body)
            return False
        if tag == PARAMETER_STATUS:
            self._context.state.parameter_changed(body)
        return tag != ERROR or not backend.canceller.terminating  # the session says why instead

    def lost(self, backend: Backend) -> None:
        context, attempt = self._context, self.attempt
        if backend is context.backend or backend is not self.backend or attempt is None:
            return
        if not backend.outbox.is_passing_part():
            attempt.lost_replica()
            self._switch_to(context.backend)
            if not (attempt.must_repeat or backend.failed):
                self._cut(attempt.verdict or (USER_CANCEL if attempt.cancelled else _REPLICA_LOST))
            elif backend.failed and not attempt.must_repeat:
                self._refusal = self._refusal or Refusal(_REPLICA_LOST)
                self._refusal.told = True
            self._conclude()
        else:  # in the middle of a row, from which no client can carry on
            context.backend.drop()

    def _conclude(self) -> None:
        """The backend that had the batch is ready for another."""
        context, attempt, backend = self._context, self.attempt, self.backend
        now = context.clock()
        if backend is not context.backend:
            self._switch_to(context.backend)
        if attempt is not None:
            way = self._detour
            self._let_go(not (backend.failed or attempt.must_repeat))
            if attempt.must_repeat and self._refusal is None:
                self._repeat(attempt, now)
                return
            attempt.set_down(context.backend.status == IN_TRANSACTION, now)
            if way is not None:
                way.sign_result()
        if self._refusal is None:
            self._end_batch(now)

    def _repeat(self, attempt: Attempt, now: float) -> None:
        attempt.abandon()
        self.backend.begin_batch()
        self._request = attempt.request
        made = self._context.state.prepared.rewind(attempt.parses_before)
        again = self.attempt = Attempt(self._context, attempt.request, attempt.query, now)
        if attempt.verdict is not None or attempt.cancelled:
            self.refuse(attempt.verdict or USER_CANCEL)
        else:
            again.requeue(now)
        self._step = self._wait_again(again, made)

    def _wait_again(self, attempt: Attempt, prepared: list[bytes]) -> Step[None]:
        if prepared:
            closes = b"".join([messages.close_statement(name) for name in prepared])
            yield from ask(self.backend, closes + SYNC_MESSAGE)
        yield from self._wait(attempt)

    def _commit(self, attempt: Attempt) -> Step[None]:
        """End the proxy's transaction around a batch, as the server would have ended its own."""
        backend, outbox = self.backend, self._context.frontend.outbox
        if attempt.state == STOPPING and not backend.failed:
            self._cut(attempt.cut())
        commits = self._refusal is None and backend.status != FAILED_TRANSACTION
        if commits:
            answer = yield from ask(backend, COMMIT + END)
            for remark in answer.remarks:  # a stray cancel may come after the commit
                is_late = remark[0] == ERROR and answer.completed > 0
                if not is_late and attempt.reply(remark[0], remark, 0, len(remark)):
                    outbox.say(remark)
            if answer.completed:
                attempt.release_complete()
        yield from end_own_transaction(backend, ROLLBACK)
        if self._refusal is None:
            outbox.say(messages.ready_for_query(backend.status))
        self._conclude()

    def _let_go(self, answered: bool) -> None:
        way, self._detour, self.attempt = self._detour, None, None
        if way is not None:
            way.close(answered)

    def _end_batch(self, now: float) -> None:
        context, backend, batch = self._context, self.backend, self.reader.batch
        refused = self._refusal is not None
        self._request = self._refusal = None
        self._cleared = self._has_claimed = False
        self._answered_at = now
        context.state.batch_ended(batch, backend.status, backend.failed or refused, now)
        backend.begin_batch()
        self.reader.next_batch()
        if refused:
            self.regulate()
        self._step = self._tenancy.batch_ended(batch, now)
        if batch.effects is not None and batch.effects.signals:
            self._step = self._preflight.signals.follow_up(self._sent_at)


def _sync(backend: Backend) -> Step[None]:
    yield from ask(backend, SYNC_MESSAGE)


def _may_be_work(request: Request, backend: Backend) -> bool:
    """In a failed transaction the server refuses all but its end, at no cost."""
    effects = request.batch.effects
    return backend.status != FAILED_TRANSACTION or (
        effects is not None and effects.ends_transaction
    )


def _needs_labels(request: Request) -> bool:
    return request.work is not None or shown_priority.is_in(request.batch)


def _insist(attempt: Attempt, terminate_after: float) -> None:
    if attempt.is_forwarded():
        attempt.backend.canceller.insist(terminate_after)


def _log_dropped(context: Context, query: Query, verdict: Verdict) -> None:
    outcome = verdict.outcome
    reason = verdict.message if outcome == DISCONNECTED else f"it was {OUTCOMES[outcome]}"
    log.warning(
        "query %d of user %r in queue %r never ran, and its client has left: %s",
        context.manager.journal.number(query),
        query.user,
        query.queue_name,
        reason,
    )
