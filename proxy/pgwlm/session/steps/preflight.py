"""What is done on a client's backend after admission, before its request is forwarded.

Usually that is nothing, so each step first says whether it has anything to do. The query is None
for a request that needs no slot of its own.
"""

from typing import Final

from pgwlm.session.request import Request
from pgwlm.session.steps import plan, purity, repreparing, system_tables
from pgwlm.session.steps.asking import BEGIN, END, Context, ask
from pgwlm.session.steps.last_query import LastQueryId
from pgwlm.session.steps.queue_settings import QueueSettings
from pgwlm.session.steps.signals import USER_CANCEL, Signals
from pgwlm.session.waiting import Step
from pgwlm.sql.statement import EFFECT_FREE
from pgwlm.wlm.query import Query, Verdict
from pgwlm.wlm.queues.rule_set import NO_MARK
from pgwlm.wlm.ticket import RUNNING

_RETURN_ROWS: Final = ("select", "copy_to", "execute")
_MAY_RETURN_ROWS: Final = ("insert", "update", "delete", "merge")


class Preflight:
    def __init__(self, context: Context) -> None:
        self.queue_settings = QueueSettings(context)
        self.signals = Signals(context)
        self._last_query_id = LastQueryId(context)
        self._context = context

    def steps(self, request: Request, query: Query | None) -> Step[Verdict | None] | None:
        """They may refuse the request."""
        context, effects = self._context, request.batch.effects
        if request.work is not None and request.work.statement.light:
            self.signals.note_catalog_query(request.work)
        again = repreparing.step(context, request)
        step = None if again is not None else self._next(request, query, 0)
        special = request.reads_system_tables or request.rewritable is not None
        special = special or again is not None or (effects is not None and effects.signals)
        special = special or self._last_query_id.is_read_by(request)
        if step is not None or special or (query and _needs_wrapping(context, request, query)):
            return self._run(request, query, again, step)
        return None

    def _next(
        self, request: Request, query: Query | None, done: int
    ) -> tuple[int, Step[None]] | None:
        context = self._context
        if done < 1 and (step := self.queue_settings.step(request, query)) is not None:
            return 1, step
        if query is None or query.state != RUNNING:
            return None
        asks = done < 2 and _needs_purity(context, query)
        if asks and (step := purity.step(context, request, query)) is not None:
            return 2, step
        if done < 3 and (step := plan.step(context, request, query)) is not None:
            return 3, step
        return None

    def _run(
        self,
        request: Request,
        query: Query | None,
        again: Step[Verdict | None] | None,
        step: tuple[int, Step[None]] | None,
    ) -> Step[Verdict | None]:
        context, effects = self._context, request.batch.effects
        store = context.shared.system_tables
        refusal: Verdict | None = None
        if again is not None:
            refusal = yield from again
            step = self._next(request, query, 0) if refusal is None else None
        while step is not None:
            yield from step[1]
            step = self._next(request, query, step[0])
        system = request.reads_system_tables or request.rewritable is not None
        if refusal is None and request.rewritable is not None:
            yield from self._last_query_id.rewrite(request)
        if refusal is None and store is not None and system:
            refusal = yield from system_tables.prepare(context, request, store)
        if refusal is None and self._last_query_id.is_read_by(request):
            refusal = yield from self._last_query_id.supply(request, query)
        if refusal is None and effects is not None and effects.signals and request.runs:
            refusal = yield from self.signals.prepare(request)
        runs = refusal is None and query is not None and query.state == RUNNING
        if runs and query is not None and _needs_wrapping(context, request, query):
            answer = yield from ask(context.backend, BEGIN + END, True)
            return None if answer.error is None else USER_CANCEL  # nothing else makes a BEGIN fail
        return refusal


def _needs_purity(context: Context, query: Query) -> bool:
    if query.statement.light and context.shared.detours:
        return True  # it is light by its names, and a function of the user's may bear one of them
    may_restart = query.running is not None and query.running.may_restart
    return may_restart or (query.rules.needs_purity and not query.home.observe)


def _needs_wrapping(context: Context, request: Request, query: Query) -> bool:
    """Whether it could commit before a rule on the size of its result had stopped it.

    Such a batch runs in a transaction of the proxy's, which commits only once the result is whole.
    """
    rules, statement, effects = query.rules, query.statement, request.batch.effects
    if not rules.needs_purity or query.purity >= EFFECT_FREE:
        return False
    if query.home.observe or not context.is_autocommit(request.batch):
        return False
    if effects is not None and effects.controls_transaction:
        return False
    returns = statement.kind in _MAY_RETURN_ROWS and b"returning" in query.text.lower()
    # A string of several statements is one transaction already. A pipeline is less strictly so.
    several = statement.count > 1 and request.batch.simple
    lone = request.merged is None and (returns or statement.kind in _RETURN_ROWS)
    may_wrap = several or lone or (request.merged is not None and not request.batch.writes)
    return may_wrap and rules.may_abort_result(NO_MARK, NO_MARK, NO_MARK)
