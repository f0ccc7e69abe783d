"""The steps for pg_last_query_id(), which needs no schema and so works in every database.

The id is put in a setting before each batch that reads it. So a prepared statement gets the present
one, on whichever backend it runs.
"""

from typing import Final

from pgwlm.session.request import Request
from pgwlm.session.steps.asking import Context, guarded, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql import last_query
from pgwlm.sql.statement import AFTER_QUERY, BEFORE_QUERY
from pgwlm.wire.messages import FAILED_TRANSACTION, IDLE
from pgwlm.wlm.query import FAILED, Query, Verdict

_USERS_OWN: Final = f"""
SELECT pg_catalog.pg_function_is_visible(oid) FROM pg_catalog.pg_proc
WHERE proname OPERATOR(pg_catalog.=) '{last_query.NAME}'""".encode()
_NOT_NOW: Final = Verdict(
    FAILED,
    "55000",
    "pgwlm cannot answer pg_last_query_id() at this point of a string or pipeline",
    hint="Send the statement that calls it by itself.",
)


class LastQueryId:
    """For one session."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_in_use = False
        self._is_prepared_by_sql = False  # so that any EXECUTE may call it

    def rewrite(self, request: Request) -> Step[None]:
        """Unless a function of the user's has that name, or may have."""
        context, batch = self._context, request.batch
        texts = [each for each in request.rewritable or [] if each[2].statement.last_query_calls]
        if not texts:
            return
        alone = batch.statements <= 1
        store = context.shared.system_tables
        if store is not None and request.reads_system_tables and context.backend.status != IDLE:
            yield from context.waker.until_called(
                store.refresh
            )  # the question may fix the snapshot
        context.expect_snapshot(batch)
        found = yield from question(context, batch, statement(_USERS_OWN))
        # An earlier statement of the batch may change the search path.
        is_ours = found is not None and (not found or (alone and [b"t"] not in found))
        dialect = context.state.dialect
        for index, name, prepared in texts:
            text = last_query.rewrite(prepared.server_text(), dialect) if is_ours else None
            prepared.settle_last_query_calls(text)
            if text is not None:
                request.parts[index] = prepared.message(name, text)
                self._is_in_use = True
                self._is_prepared_by_sql |= bool(prepared.statement.deallocates)

    def is_read_by(self, request: Request) -> bool:
        return self._is_in_use and self._calls(request) != 0

    def supply(self, request: Request, query: Query | None) -> Step[Verdict | None]:
        """A batch is one query, so a call that follows a part of it gets the batch's own id."""
        context, calls, effects = self._context, self._calls(request), request.batch.effects
        backend = context.backend
        may_undo = backend.status != IDLE and effects is not None and effects.ends_transaction
        if backend.status == FAILED_TRANSACTION and not may_undo:
            return None  # for the server to refuse
        if may_undo or not backend.can_ask() or calls == BEFORE_QUERY | AFTER_QUERY:
            return _NOT_NOW
        last = query if calls == AFTER_QUERY else context.state.client.last_query
        number = -1 if last is None else context.manager.journal.number(last)
        context.state.own_setting(last_query.SETTING)
        assignment = f"SET {last_query.SETTING} = '{number}'"
        answer = yield from guarded(backend, statement(assignment.encode()))
        return None if answer.error is None else _NOT_NOW

    def _calls(self, request: Request) -> int:
        first = [] if request.work is None or request.resumes else [request.work]
        calls, follows = 0, False
        for work in first + (request.more_work or []):
            own = work.statement.last_query_calls
            if self._is_prepared_by_sql and b"execute" in work.text.lower():
                own = own or BEFORE_QUERY
            calls |= AFTER_QUERY if own and follows else own
            follows = follows or work.statement.is_query
        return calls
