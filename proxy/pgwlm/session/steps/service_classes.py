"""The step for CREATE SERVICE CLASS and its kin."""

import json
from typing import Final

from pgwlm.policy.class_calls import ClassCalls
from pgwlm.policy.stored import CLASS
from pgwlm.session.request import Request
from pgwlm.session.shared import SystemTables
from pgwlm.session.steps.asking import Context, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.wlm.query import FAILED, Verdict

# In hex, so that the client's encoding has no part in it.
_STORED: Final = """
SELECT target, pg_catalog.encode(pg_catalog.convert_to(value::pg_catalog.text, 'UTF8'), 'hex')
FROM wlm.changes WHERE fleet = {} AND kind = {} AND pg_catalog.json_typeof(value) = 'object'"""
_NOT_READY: Final = "55000"


def translate(
    context: Context, request: Request, store: SystemTables, texts: list[bytes]
) -> Step[Verdict | None]:
    """Rewrites those statements, in `texts` and in the request."""
    manager, state, home = context.manager, context.state, f'database "{store.database}"'
    if state.client.database != store.database:
        message = f"pgwlm keeps its service classes in {home}"
        return Verdict(FAILED, _NOT_READY, message, "", f"Connect to {home}.")
    yield from context.waker.until_called(store.refresh)
    if not store.available:
        message = f"service classes need schema wlm in {home}, and pgwlm can't use it"
        hint = "pgwlm's log says why. If it is not installed, run: pgwlm install"
        return Verdict(FAILED, _NOT_READY, message, "", hint)
    fleet, classes = manager.settings.fleet or "", manager.changes.values_of(CLASS)
    # The client's own view has what its transaction has yet to commit.
    sql = _STORED.format(literal(fleet), literal(CLASS)).encode(state.encoding, "replace")
    rows = yield from question(context, request.batch, statement(sql))
    if rows is not None:
        classes = {
            json.loads(b'"%b"' % key): json.loads(bytes.fromhex(value.decode()))
            for key, value in rows
        }
    calls = ClassCalls(manager.file_policy, classes, fleet)

    def write() -> None:
        texts[:] = [calls.rewrite(text, state.dialect, state.encoding) for text in texts]

    yield from context.waker.until_called(lambda done: store.in_background(write, done))
    request.rewrite(texts)
    return None
