"""Asking for a statement's plan: its cost for the scheduler, and its estimates for rules.

The statement is prepared and then explained by name, with its values passed in a setting. An
EXPLAIN of the text itself would leave the client's constants in pg_stat_statements.
"""

import re
from typing import Final

from pgwlm.session.request import Request
from pgwlm.session.steps.asking import PLANNED, Context, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql import plan
from pgwlm.wire import messages
from pgwlm.wire.messages import IDLE
from pgwlm.wlm.auto.predictor import TINY_SECONDS
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query

PROVEN_QUICK_AFTER: Final = 50  # runs
MAX_PARAMETERS: Final = 1000  # passing them takes time that grows with the square

_EXECUTE: Final = re.compile(rb"\bexecute\b", re.IGNORECASE)
_TOTAL_COST: Final = re.compile(rb"\(cost=[\d.]+\.\.(\d{1,30})(\.\d+) rows=")
_TYPES: Final = statement(
    b"""
SELECT t.oid, pg_catalog.format('%%s.%%I', typnamespace::pg_catalog.regnamespace, typname)
FROM pg_catalog.pg_prepared_statements,
    pg_catalog.unnest(parameter_types) WITH ORDINALITY AS wanted(id, place), pg_catalog.pg_type t
WHERE name OPERATOR(pg_catalog.=) '%b' AND t.oid OPERATOR(pg_catalog.=) id::pg_catalog.oid
ORDER BY place"""
    % PLANNED
)
_KEEP: Final = b"SELECT pg_catalog.set_config('wlm.arguments', ARRAY[%b]::pg_catalog.text, true)"
_ARGUMENT: Final = b"(pg_catalog.current_setting('wlm.arguments')::pg_catalog.text[])[%d]::%b"


def explain(context: Context, request: Request, command: bytes = b"EXPLAIN ") -> Step[bytes | None]:
    """The first row of the plan. An error is dropped, so that the statement raises its own."""
    work, parameters = request.work, request.parameters()
    if work is None or parameters is None or not _is_plannable(context, request):
        return None
    prepare = messages.close_statement(PLANNED) + work.message(PLANNED, work.server_text())
    sql = command + b"EXECUTE " + PLANNED
    count = 0 if request.batch.simple else len(messages.bind_offsets(request.bind)) - 2
    if count > MAX_PARAMETERS:
        return None
    if count:
        types = yield from question(context, request.batch, prepare + _TYPES)
        if types is None or len(types) != count:
            return None
        oids = count.to_bytes(2, "big") + b"".join(
            [int(row[0]).to_bytes(4, "big") for row in types]
        )
        values = b",".join([b"$%d::pg_catalog.text" % (at + 1) for at in range(count)])
        prepare += statement(_KEEP % values, oids, parameters)
        sql += b"(%b)" % b",".join([_ARGUMENT % (at + 1, row[1]) for at, row in enumerate(types)])
    rows = yield from question(context, request.batch, prepare + statement(sql))
    return rows[int(count > 0)][0] if rows else None


def cost(context: Context, request: Request) -> Step[float]:
    """0 if it can't be had."""
    first_line = yield from explain(context, request)
    found = _TOTAL_COST.search(first_line or b"")
    return 0.0 if found is None else float(found[1] + found[2])


def step(context: Context, request: Request, query: Query) -> Step[None] | None:
    """Give the query its estimates, if a rule needs them."""
    work = request.work
    if work is None or query.estimated is not None or not _is_needed(context.manager, query):
        return None
    known = context.shared.estimates(context.clock())
    key = hash((context.state.name_scope(), work.text, work.types, request.parameters()))
    estimated = known.get(key) if _is_plannable(context, request) else None
    query.set_estimates(estimated)
    return _estimate(context, request, query, known, key) if estimated is None else None


def _estimate(
    context: Context, request: Request, query: Query, known: dict[int, dict[str, float]], key: int
) -> Step[None]:
    text = yield from explain(context, request, plan.EXPLAIN)
    plans = plan.read_plans(context.decode(text or b""))
    relations = plan.scanned_relations(plans)
    sizes: dict[plan.Relation, plan.Size] = {}
    if relations:
        sql = plan.sizes_query(relations).encode(context.state.encoding, "replace")
        rows = yield from question(context, request.batch, statement(sql))
        if not rows:
            return
        sizes = plan.read_sizes(relations, context.decode(rows[0][0]))
    try:
        if plans:
            known[key] = plan.estimate(plans, sizes)
            query.set_estimates(known[key])
    except (LookupError, TypeError, ValueError):
        return  # an extension's plan of some other shape: the statement runs unmeasured


def _is_needed(manager: WorkloadManager, query: Query) -> bool:
    rules, statement = query.rules, query.statement
    if not rules.watches or statement.light or not statement.explainable:
        return False
    # Once a statement has hopped, its connection is busy and it is too late to ask.
    if not (manager.has_plan_rules if rules.hops else rules.needs_plan):
        metrics = manager.metrics_in_use() if rules.hops else rules.metrics
        if manager.reads_are_measured or "query_blocks_read" not in metrics:
            return False
    profile = manager.scheduler.predictor.profile(query)
    return profile.runs < PROVEN_QUICK_AFTER or profile.high >= TINY_SECONDS


def _is_plannable(context: Context, request: Request) -> bool:
    work, effects = request.work, request.batch.effects
    if work is None or request.resumes or not work.statement.explainable:
        return False
    # Another statement in the batch could change what this one means.
    opens = effects is not None and effects.begins and context.backend.status == IDLE
    if request.batch.statements > 1 + int(opens) or (effects is not None and effects.sets):
        return False
    # EXPLAIN evaluates the arguments of an EXECUTE, so a function in them would run twice.
    if work.statement.kind in ("execute", "create_table_as"):
        found = _EXECUTE.search(work.text)
        return found is None or work.text.count(b"(", found.end()) <= 1
    return not work.statement.system_names
