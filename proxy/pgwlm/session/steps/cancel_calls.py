"""Making `pg_cancel_backend` reach a statement that waits, or runs on a replica.

Such a statement's backend is idle, and drops the signal. So each call is rewritten to note its
argument in a setting, which is read once the caller's batch has ended. Anyone can write to that
setting, so the proxy repeats the call on the caller's connection and lets the server decide.
"""

import re
from collections.abc import Callable
from typing import Final

from pgwlm.session.request import Batch
from pgwlm.session.steps.asking import Context, guarded, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.statement import CANCELLED_PIDS

_TAKE: Final = b"".join(
    [statement(f"{verb} {CANCELLED_PIDS}".encode()) for verb in ("SHOW", "RESET")]
)
_CALL: Final = re.compile(rb" (\d{1,9}\.\d{1,9}):(\d{1,10})")  # seconds into the batch, and the pid


def follow_up(context: Context, sent_at: float) -> Step[None]:
    if not context.backend.can_ask():
        return
    answer = yield from guarded(context.backend, _TAKE)
    calls: list[tuple[bytes, bytes]] = _CALL.findall(answer.rows[0][0]) if answer.rows else []
    targets: dict[int, Callable[[], None]] = {}
    for seconds, pid in calls:
        missed = context.shared.cancel_missed.get(int(pid))
        cancel = None if missed is None else missed(sent_at + float(seconds))
        if cancel is not None:
            targets[int(pid)] = cancel
    for target, cancel in targets.items():
        call = statement(b"SELECT pg_catalog.pg_cancel_backend(%d)" % target)
        if (yield from question(context, Batch(), call)) == [[b"t"]]:
            cancel()
