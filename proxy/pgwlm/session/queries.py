"""The query that stands for a request in workload management, if it needs one."""

from typing import Final

from pgwlm.session.request import Prepared, Request
from pgwlm.session.steps import shown_priority
from pgwlm.session.steps.asking import Context
from pgwlm.sql.classify import classify
from pgwlm.wire.messages import IDLE, IN_TRANSACTION
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import PARKED

_SYNC: Final = Prepared(classify(b"COMMIT"), b"COMMIT")


def query_for(context: Context, request: Request, now: float) -> Query | None:
    state, batch, work = context.state, request.batch, request.work
    if work is None:
        shown_priority.announce(context, batch)
        return _for_commit(context, request, now)
    if state.cursors.parked and request.cursor is not None:
        parked = state.cursors.parked.get(request.cursor)
        # A cursor may outlive its query, which ends if a fetch is refused.
        if request.resumes and not request.merged and parked is not None and parked.state == PARKED:
            return parked
        state.cursors.close(request.cursor, now)
    statement = request.merged or work.statement
    tags = batch.tags or state.transaction_tags
    if tags is not None and not statement.tags:
        statement = statement.copy()
        statement.tags = tags
    settings = state.client.settings
    if batch.effects is not None and (batch.effects.labels or statement.using):
        labels = {**settings, **batch.effects.labels, **statement.using}
        settings = {name: value for name, value in labels.items() if value}
    return Query(state.client, statement, work.text, now, state.encoding, settings)


def _for_commit(context: Context, request: Request, now: float) -> Query | None:
    """A commit is work where it fills a WITH HOLD cursor, and rules watch its deferred triggers."""
    backend, state, batch = context.backend, context.state, request.batch
    commit = request.commit if backend.status == IN_TRANSACTION else None
    name = state.cursors.to_fill() if commit is not None and commit.statement.commits else None
    if name is not None:
        parked = state.cursors.parked[name]
        request.fill_cursor(name, Prepared(parked.statement, parked.text))
        return query_for(context, request, now)
    if backend.status == IDLE and backend.executed and batch.closed and batch.writes:
        commit = _SYNC  # of a pipeline whose statements have ended
    if commit is None or not context.manager.has_rules_for(state.client):
        return None
    return Query(state.client, commit.statement, commit.text, now, state.encoding)
