"""What becomes of a client's statements once it has left: they stop only where nothing is lost."""

from typing import Final

from pgwlm.session.attempt import Attempt
from pgwlm.session.backend import COPY_IN, OPEN
from pgwlm.session.frontend import PATIENCE, RESET_SECONDS
from pgwlm.session.gate import GAVE_UP, NOT_WANTED, Gate
from pgwlm.session.steps import purity
from pgwlm.session.steps.asking import Context
from pgwlm.session.waiting import EVENT, Step
from pgwlm.wire.messages import HEADER, IDLE, QUERY_CANCELED
from pgwlm.wlm.query import DISCONNECTED, Verdict

MAX_WAIT: Final = 60.0  # for a statement whose client did not stay for the answer
MAX_UNREAD: Final = 1 << 20  # the server itself fails a statement whose rows it can't deliver
_PACED_BYTES: Final = 64 << 10  # of rows for a client that has gone, between two pauses
_PAUSE: Final = 0.01

_NO_SLOT: Final = Verdict(DISCONNECTED, QUERY_CANCELED, "it got no slot within a minute")


def fail_unfinished(context: Context, gate: Gate) -> bool:
    """The client will send no more. Undo what it left open, as closing the backend would.

    Returns whether there was anything. It takes a call each for a message, a COPY and a batch.
    """
    backend, batch = gate.backend, gate.reader.batch
    if gate.is_cut_short():
        gate.stop_reading()
    elif backend.state == COPY_IN:
        gate.stop_reading()
        backend.fail_copy(b"its client has left")
    elif backend.state == OPEN and batch.started and not (batch.closed or backend.is_busy()):
        gate.stop_reading()
        context.frontend.close()
        gate.reader.close_batch()
        gate.refuse(NOT_WANTED)
    else:
        return False
    return True


def watch(context: Context, gate: Gate) -> Step[None]:
    """While the client's input has ended, or is not being read and so may have."""
    frontend = context.frontend
    while frontend.at_eof or not frontend.reading:
        attempt = gate.attempt
        if attempt is not None and frontend.at_eof:
            yield from _paced(context, gate, attempt, _see_out(context, gate, attempt))
        elif attempt is not None and not attempt.is_forwarded():
            if not frontend.look_for_end() and context.clock() > attempt.began_at + PATIENCE:
                frontend.look()
            yield RESET_SECONDS
        else:
            yield EVENT


def _paced(context: Context, gate: Gate, attempt: Attempt, step: Step[None]) -> Step[None]:
    """Nobody reads its rows, and a flood of them would slow every session, and its own cancel."""
    paused_at = 0
    for seconds in step:
        if context.frontend.gone and attempt.query.run.bytes > paused_at + _PACED_BYTES:
            paused_at = attempt.query.run.bytes
            gate.backend.set_reading(False)
            context.waker.link.call_later(_PAUSE, gate.regulate)
        yield seconds


def _see_out(context: Context, gate: Gate, attempt: Attempt) -> Step[None]:
    frontend, query = context.frontend, attempt.query
    may_cancel = not context.manager.settings.observe
    # Most statements end before it matters whether anyone still listens.
    until = context.clock() + RESET_SECONDS
    while _is_current(gate, attempt) and attempt.is_forwarded() and context.clock() < until:
        yield RESET_SECONDS
    while _is_current(gate, attempt) and not frontend.gone:
        may_stop = _is_undone_anyway(context, gate) or purity.only_reads(attempt.request)
        if not attempt.is_forwarded() or (may_cancel and may_stop):
            frontend.look()
        yield RESET_SECONDS
    if not _is_current(gate, attempt):
        return
    if may_cancel and _is_undone_anyway(context, gate):
        gate.abandon(NOT_WANTED)
    elif not attempt.is_forwarded() and frontend.gave_up_on(attempt.began_at):
        gate.abandon(GAVE_UP)
    elif may_cancel and context.backend.status == IDLE:
        effect_free = yield from purity.is_effect_free(context, attempt.request, query)
        if effect_free and _is_current(gate, attempt) and _fails_nothing_else(gate, attempt):
            gate.stop(NOT_WANTED)
    if _is_current(gate, attempt):
        context.manager.hurry(query, context.clock())
    until, size = context.clock() + MAX_WAIT, query.run.bytes
    while _is_current(gate, attempt):
        if not attempt.is_forwarded() and context.clock() >= until:
            gate.abandon(_NO_SLOT)
        elif query.run.bytes > size + MAX_UNREAD and attempt.verdict is None:
            gate.abandon(NOT_WANTED)
        yield 1.0


def _is_current(gate: Gate, attempt: Attempt) -> bool:
    """A function, as mypyc would trust an earlier test of the attribute even after a yield."""
    return gate.attempt is attempt


def _is_undone_anyway(context: Context, gate: Gate) -> bool:
    """In an open transaction, with nothing sent after it that could be a COMMIT."""
    return gate.reader.inbox.size() <= HEADER and context.will_roll_back(gate.reader.batch)


def _fails_nothing_else(gate: Gate, attempt: Attempt) -> bool:
    """Whether no other statement is in its transaction, or could come to be."""
    batch = attempt.request.batch
    is_last = gate.reader.inbox.size() <= HEADER
    return purity.only_reads(attempt.request) and (is_last or (batch.closed and not batch.effects))
