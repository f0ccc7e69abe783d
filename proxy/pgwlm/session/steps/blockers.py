"""Finding out who blocks whom with no control connection, on the backend of a client that waits."""

from typing import Final

from pgwlm.session.request import Batch
from pgwlm.session.steps.asking import Context, question, statement
from pgwlm.session.waiting import Step

_BLOCKERS: Final = statement(
    b"SELECT pid, pg_catalog.array_to_string(pg_catalog.pg_blocking_pids(pid), ' ')"
    b" FROM pg_catalog.pg_locks WHERE NOT granted"
)


def report(context: Context, batch: Batch) -> Step[None]:
    rows = yield from question(context, batch, _BLOCKERS)
    if rows is not None:
        found = {int(pid): tuple([int(it) for it in pids.split()]) for pid, pids in rows if pids}
        context.manager.apply_blockers(found, context.clock())
