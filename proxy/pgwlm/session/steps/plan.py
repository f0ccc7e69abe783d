"""Asking for a statement's plan: its cost for the scheduler, and its estimates for rules.

A fixed DO block prepares the statement and explains it by name, with its text and values passed in
settings. A plain EXPLAIN would leave the client's constants in pg_stat_statements, and in the
server's log whenever it failed.
"""

import re
from typing import Final

from pgwlm.session.request import Batch, Prepared, Request
from pgwlm.session.steps.asking import PLANNED, Context, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql import plan
from pgwlm.sql.classify import classify
from pgwlm.sql.plannable import plannable_parts, runs_nothing
from pgwlm.wire import messages
from pgwlm.wire.messages import IDLE, NO_TYPES
from pgwlm.wlm.auto.predictor import TINY_SECONDS
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import DONE

PROVEN_QUICK_AFTER: Final = 50  # runs
MAX_PARAMETERS: Final = 1000  # passing them takes time that grows with the square

_EXECUTE: Final = re.compile(rb"\bexecute\b", re.IGNORECASE)
_COSTS: Final = re.compile(rb'"Startup Cost": (\d{1,30}\.\d+),\s*"Total Cost": (\d{1,30}\.\d+)')
_QUICKLY_READ: Final = 64 << 10  # bytes of a plan
_COST_OF_PLANNING: Final = 2.0  # above that of a plan that only calls functions, which says nothing
_PREPARABLE: Final = ("select", "insert", "update", "delete", "merge")
_UNKNOWN_TYPE: Final = 705
_GIVE: Final = (
    b"""
SELECT pg_catalog.set_config('wlm.prepare', CASE WHEN $1::pg_catalog.bool THEN pg_catalog.format(
    'PREPARE %b%%s AS ', NULLIF(pg_catalog.format('(%%s)', pg_catalog.array_to_string(
        $2::pg_catalog.oid[]::pg_catalog.regtype[], ',')), '()'))
    OPERATOR(pg_catalog.||) $3::pg_catalog.text
    ELSE '' END, true) IS NULL, pg_catalog.set_config('wlm.query', $4, true) IS NULL"""
    % PLANNED
)
# A plan that is too long to read still has its cost at the start.
_RUN: Final = statement(
    b"""
DO $$DECLARE line pg_catalog.text; BEGIN
    BEGIN
        EXECUTE pg_catalog.current_setting('wlm.prepare');
        EXECUTE pg_catalog.current_setting('wlm.query') INTO line;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
    END;
    PERFORM pg_catalog.set_config('wlm.query', pg_catalog.left(COALESCE(line, ''), %d), true);
END$$"""
    % (plan.MAX_PLAN_BYTES + 1)
) + statement(b"SHOW wlm.query")
_TYPES: Final = (
    b"""
SELECT pg_catalog.string_agg(pg_catalog.format('%%s %%s.%%I', t.oid,
    typnamespace::pg_catalog.regnamespace, typname), pg_catalog.chr(10) ORDER BY place)
FROM pg_catalog.pg_prepared_statements,
    pg_catalog.unnest(parameter_types) WITH ORDINALITY AS wanted(id, place), pg_catalog.pg_type t
WHERE name OPERATOR(pg_catalog.=) '%b' AND t.oid OPERATOR(pg_catalog.=) id::pg_catalog.oid"""
    % PLANNED
)
_KEEP: Final = (
    b"SELECT pg_catalog.set_config('wlm.arguments', ARRAY[%b]::pg_catalog.text, true) IS NULL"
)
_ARGUMENT: Final = b"(pg_catalog.current_setting('wlm.arguments')::pg_catalog.text[])[%d]::%b"


def explain(context: Context, request: Request, command: bytes = b"EXPLAIN ") -> Step[bytes | None]:
    """The first row of the plan. An error is dropped, so that the statement raises its own."""
    if request.work is None or not _is_plannable(context, request):
        return None
    return (yield from _explain(context, request, request.work, b"", command))


def _explain(
    context: Context, request: Request, work: Prepared, settings: bytes, command: bytes
) -> Step[bytes | None]:
    parameters, batch = request.parameters(), _as_it_matters(request)
    if parameters is None:
        return None
    count = 0 if request.batch.simple else len(messages.bind_offsets(request.bind)) - 2
    preparable = work.statement.kind in _PREPARABLE
    if count > (MAX_PARAMETERS if preparable else 0):
        return None
    sql, keep = command + (b"EXECUTE " + PLANNED if preparable else work.server_text()), b""
    if count:
        listing = yield from _in_block(context, batch, work, settings, _TYPES)
        types = [line.partition(b" ") for line in (listing or b"").splitlines()]
        if len(types) != count or not all(each[0].isdigit() for each in types):
            return None
        oids = b"".join([int(each[0]).to_bytes(4, "big") for each in types])
        values = b",".join([b"$%d::pg_catalog.text" % (at + 1) for at in range(count)])
        keep = statement(_KEEP % values, count.to_bytes(2, "big") + oids, parameters)
        sql += b"(%b)" % b",".join([_ARGUMENT % (at + 1, each[2]) for at, each in enumerate(types)])
    return (yield from _in_block(context, batch, work, settings + keep, sql))


def _as_it_matters(request: Request) -> Batch:
    """Of the SETs in a string, only those about the transaction rule out an earlier snapshot."""
    work, effects = request.work, request.batch.effects
    if work is None or effects is None or effects.controls_transaction:
        return request.batch
    return request.batch if b"transaction" in work.text.lower() else Batch()


def _in_block(
    context: Context, batch: Batch, work: Prepared, before: bytes, sql: bytes
) -> Step[bytes | None]:
    """The first value that `sql` gives, once the statement has been prepared."""
    given = [messages.int32_at(work.types, at) for at in range(2, len(work.types) - 3, 4)]
    types = b"{%b}" % b",".join([b"%d" % (oid or _UNKNOWN_TYPE) for oid in given])
    prepares = b"t" if work.statement.kind in _PREPARABLE else b"f"
    values = messages.text_parameters([prepares, types, work.server_text(), sql])
    asking = messages.close_statement(PLANNED) + before + statement(_GIVE, NO_TYPES, values) + _RUN
    rows = yield from question(context, batch, asking)
    return rows[-1][0] or None if rows else None


def cost(context: Context, request: Request, query: Query) -> Step[float]:
    """0 if it can't be had. A cursor needs no more than its first rows for now.

    The plan also gives history its estimates, unless a rule will want fresh ones at the start.
    That takes another question, which is spared a statement that is about to pass the line.
    """
    work = request.work
    if work is not None and _runs_nothing(context, work):
        return _COST_OF_PLANNING
    text = (yield from explain(context, request, plan.EXPLAIN)) or b""
    found = _COSTS.search(text)
    if found is None or work is None:
        return 0.0
    passes = query.home.auto and context.manager.scheduler.predictor.is_cheap(float(found[2]))
    is_wanted = context.manager.journal.recording and query.estimated is None and not passes
    if is_wanted and len(text) <= _QUICKLY_READ and not _is_needed(context.manager, query):
        estimate = yield from _read(context, request, text)
        estimate.metrics.pop("query_blocks_read", None)  # rules would take it for a measurement
        query.set_estimates(estimate.metrics or None, estimate.table)
    sent = messages.split(request.data())
    is_limited = any(each[0] == messages.EXECUTE and any(each[-4:]) for each in sent)
    runs_whole = work.statement.with_hold or work.statement.writes
    is_partial = (is_limited or work.statement.cursor is not None) and not runs_whole
    return float(found[1 if is_partial else 2])


def _runs_nothing(context: Context, work: Prepared) -> bool:
    return work.statement.count == 1 and runs_nothing(work.text, context.state.dialect)


def step(context: Context, request: Request, query: Query) -> Step[None] | None:
    """Give the query its estimates, if a rule needs them."""
    work = request.work
    if work is None or query.estimated is not None or not _is_needed(context.manager, query):
        return None
    plannable = _is_plannable(context, request) or _has_parts(context, request)
    is_wanted = plannable and not _runs_nothing(context, work)
    return _estimate(context, request, work, query) if is_wanted else None


def _estimate(context: Context, request: Request, work: Prepared, query: Query) -> Step[None]:
    """Where there are several queries, each metric is the highest of theirs."""
    known, dialect = context.shared.estimates(context.clock()), context.state.dialect
    key = hash((context.state.name_scope(), work.text, work.types, request.parameters()))
    estimate = known.get(key, plan.Estimate({}))
    parts = [] if estimate.metrics else [(work, b"")]
    if parts and not work.statement.explainable:
        parts = [
            (
                Prepared(classify(part.text, dialect), part.text, work.types),
                b"".join([statement(each) for each in part.settings]),
            )
            for part in plannable_parts(work.server_text(), dialect)
        ]
    for prepared, settings in parts:
        if query.state != DONE and not prepared.statement.light:
            text = yield from _explain(context, request, prepared, settings, plan.EXPLAIN)
            estimate = estimate.with_highest((yield from _read(context, request, text)))
    if estimate.metrics:
        known[key] = estimate
        query.set_estimates(estimate.metrics, estimate.table)
        context.manager.estimated(query, context.clock())


def _read(context: Context, request: Request, text: bytes | None) -> Step[plan.Estimate]:
    plans = plan.read_plans(context.decode(text or b""))
    relations = plan.scanned_relations(plans)
    sizes: dict[plan.Relation, plan.Size] = {}
    if relations:
        sql = plan.sizes_query(relations).encode(context.state.encoding, "replace")
        rows = yield from question(context, request.batch, statement(sql))
        if not rows:
            return plan.Estimate({})
        sizes = plan.read_sizes(relations, context.decode(rows[0][0]))
    try:
        return plan.estimate(plans, sizes) if plans else plan.Estimate({})
    except (LookupError, TypeError, ValueError):
        return plan.Estimate({})  # an extension's plan of some other shape: it runs unmeasured


def _is_needed(manager: WorkloadManager, query: Query) -> bool:
    rules, statement = query.rules, query.statement
    if statement.light or not (rules.watches or rules.refuses_by_plan):
        return False
    if rules.refuses_by_plan:
        return True  # however quick its like has been, as it can't be stopped later
    # Once a statement has hopped, its connection is busy and it is too late to ask.
    if not (manager.has_plan_rules if rules.hops else rules.needs_plan):
        metrics = manager.metrics_in_use() if rules.hops else rules.metrics
        if manager.reads_are_measured or "query_blocks_read" not in metrics:
            return False
    profile = manager.scheduler.predictor.profile(query)
    return profile.runs < PROVEN_QUICK_AFTER or profile.high >= TINY_SECONDS


def _has_parts(context: Context, request: Request) -> bool:
    """Whether it is one text that EXPLAIN won't take whole, but that may have queries in it."""
    work, effects = request.work, request.batch.effects
    if work is None or request.resumes or work.statement.explainable or work.statement.system_names:
        return False
    if work.statement.count == 1 and work.statement.kind not in ("copy_to", "explain"):
        return False
    opens = effects is not None and effects.begins and context.backend.status == IDLE
    return request.batch.simple or request.batch.statements == 1 + int(opens)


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
