"""Asking the catalog what a read may do. `sql/purity.py` has the question and its answers."""

from pgwlm.session.request import Batch, Prepared, Request
from pgwlm.session.steps.asking import Context, question, reads_committed, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.purity import purity_query
from pgwlm.sql.statement import EFFECT_FREE, IMPURE, UNRESOLVED, Statement
from pgwlm.wlm.query import Query


def only_reads(request: Request) -> bool:
    """By its words. Its one text may hold several statements, transaction control too."""
    batch, work, effects = request.batch, request.work, request.batch.effects
    if work is None or batch.writes or batch.statements != work.statement.count or request.resumes:
        return False
    if effects is not None and (effects.sets or work.statement.cursor is not None):
        return False
    return not work.statement.system_names


def step(context: Context, request: Request, query: Query) -> Step[None] | None:
    """Settle the query's purity. In a transaction, only while that has done nothing but read."""
    lone = query.statement.read and request.batch.statements == 1
    if query.purity != UNRESOLVED:
        return None
    if not (context.is_autocommit(request.batch) or context.has_only_read(request.batch)):
        return None
    if not (lone or only_reads(request)):
        return None
    known = context.shared.purities(context.state.name_scope(), context.clock())
    query.set_purity(known.get(query.statement.fingerprint, UNRESOLVED))
    return _ask(context, request, query, known, lone) if query.purity == UNRESOLVED else None


def _ask(
    context: Context, request: Request, query: Query, known: dict[int, int], lone: bool
) -> Step[None]:
    if not (yield from reads_committed(context, request.batch)):
        return  # the answer is shared, so it must not come from an old snapshot
    level = IMPURE
    sql = None if query.statement.system_names else purity_query(query.text, context.state.dialect)
    if sql is not None:
        rows = yield from question(context, request.batch, statement(sql))
        level = int(rows[0][0]) if rows else IMPURE
    query.set_purity(level if lone else min(level, EFFECT_FREE))
    context.shared.remember_purity(known, query.statement.fingerprint, query.purity)


def is_effect_free(context: Context, request: Request, query: Query) -> Step[bool]:
    """For a statement that may be running, so that its own backend can't be asked."""
    shared, state, fingerprint = context.shared, context.state, query.statement.fingerprint
    if not only_reads(request):
        return False
    if query.purity >= EFFECT_FREE:
        return True
    known = _known_anywhere(context)
    sql = None if fingerprint in known else purity_query(query.text, state.dialect, True)
    if sql is not None:
        answers: list[str | None] = []

        def answered(value: str | None) -> None:
            answers.append(value)
            context.waker.soon()

        context.waker.link.ask_catalog(context.decode(sql), answered)
        while not answers:
            yield 0.0
        shared.remember_purity(known, fingerprint, int(answers[0] or IMPURE))
    return known.get(fingerprint, IMPURE) >= EFFECT_FREE


def known_anywhere(context: Context, read: Statement) -> int:
    """Whatever the search path was when it ran. UNRESOLVED unless the answer is remembered."""
    return _known_anywhere(context).get(read.fingerprint, UNRESOLVED)


def anywhere(context: Context, work: Prepared) -> Step[int]:
    known, fingerprint = _known_anywhere(context), work.statement.fingerprint
    sql = None if fingerprint in known else purity_query(work.text, context.state.dialect, True)
    rows = None if sql is None else (yield from question(context, Batch(), statement(sql)))
    if rows:
        context.shared.remember_purity(known, fingerprint, int(rows[0][0]))
    return known.get(fingerprint, IMPURE)


def _known_anywhere(context: Context) -> dict[int, int]:
    return context.shared.purities(context.state.client.database, context.clock())
