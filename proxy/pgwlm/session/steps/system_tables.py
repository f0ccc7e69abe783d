"""The step for statements that name a system table or a priority function.

It finds out whether the names are taken by objects of the user's, rewrites the texts, and has the
store bring the tables up to date.
"""

from collections.abc import Callable, Iterable
from typing import Final

from pgwlm.session.request import Request
from pgwlm.session.shared import SystemTables
from pgwlm.session.steps import service_classes
from pgwlm.session.steps.asking import Context, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.ocient_ddl import PROCEDURE
from pgwlm.sql.quoting import literal
from pgwlm.sql.redshift import Catalog, Reading
from pgwlm.sql.redshift_names import Mention
from pgwlm.sql.system_names import SCHEMA, SYSTEM_FUNCTIONS
from pgwlm.wlm.query import FAILED, Verdict

_LOOKUP: Final = """
SELECT CASE nspname WHEN 'wlm' THEN 'installed' ELSE 'own' END, name, ''
FROM (
    SELECT relname, relnamespace, pg_catalog.pg_table_is_visible(oid)
    FROM pg_catalog.pg_class WHERE relname IN ({tables})
    UNION ALL
    SELECT proname, pronamespace, pg_catalog.pg_function_is_visible(oid)
    FROM pg_catalog.pg_proc WHERE proname IN ({functions})
) found (name, namespace, visible)
JOIN pg_catalog.pg_namespace ON oid = namespace
WHERE nspname <> 'pg_catalog' AND (nspname = 'wlm' OR visible OR {any_schema})
UNION
SELECT 'own', 'sys.' || relname, ''
FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE nspname = 'sys' AND relname IN ({tables})
UNION
SELECT 'column', relname, attname
FROM pg_catalog.pg_class JOIN pg_catalog.pg_attribute ON attrelid = oid
WHERE relname IN ({relations}) AND (attname IN ({columns}) OR {any_column})
"""


def prepare(context: Context, request: Request, store: SystemTables) -> Step[Verdict | None]:
    held = [prepared for _, _, prepared in request.rewritable or []]
    batch, dialect = request.batch, context.state.dialect
    connected = context.state.client.database == store.database
    refreshes = connected and request.reads_system_tables
    readings: list[Reading] = []
    catalog = Catalog()
    texts: list[bytes] = []
    sources = [each.server_text() for each in held]
    if any(PROCEDURE in each.statement.system_names for each in held):
        refusal = yield from service_classes.translate(context, request, store, sources)
        if refusal is not None:
            return refusal

    def read() -> None:
        created: set[str] = set()
        readings.extend([Reading(each, dialect, created) for each in sources])

    def write() -> None:
        texts.extend([reading.rewrite(catalog) for reading in readings])

    if held:
        yield from _in_background(context, store, read)
    mentioned = {mention.name for reading in readings for mention in reading.mentions()}
    installed: set[str] | None = None
    if mentioned:
        # An earlier statement of the batch may change the search path, even inside a function.
        sql = _lookup_sql(readings, mentioned, batch.statements > 1)
        rows = yield from question(context, batch, statement(sql.encode()))
        if rows is not None:
            found = [[value.decode("latin-1") for value in row] for row in rows]
            installed = {name for kind, name, _ in found if kind == "installed"}
            catalog.own_names = {name for kind, name, _ in found if kind == "own"}
            catalog.columns = {(name, column) for kind, name, column in found if kind == "column"}
        else:  # as in mid-pipeline: then only names that nobody has are ours
            catalog.own_names = mentioned
            changes = batch.effects is not None and batch.effects.changes_schema
            if connected and store.available and not (changes or context.state.has_changed_schema):
                yield from context.waker.until_called(store.refresh)
                catalog.own_names, refreshes = set(store.taken_names), False
    uses_ours = False
    for prepared, reading in zip(held, readings, strict=False):
        mentions = reading.system_mentions(catalog)
        for mention in mentions if installed is not None else []:
            if mention.name not in (installed or ()) or not (connected or mention.schema == SCHEMA):
                return _not_here(mention, store.database, connected)
        uses_ours = uses_ours or bool(mentions)
        if not (mentions or PROCEDURE in prepared.statement.system_names):
            prepared.names_no_system_table()
    if uses_ours:
        yield from _in_background(context, store, write)
        if len(texts) == len(held):
            request.rewrite(texts)
    # Something else in the batch may have been prepared earlier.
    others = not held or batch.statements > sum([each.statement.count for each in held])
    if refreshes and (uses_ours or others):
        yield from context.waker.until_called(store.refresh)
    return None


def _in_background(context: Context, store: SystemTables, work: Callable[[], None]) -> Step[None]:
    return context.waker.until_called(lambda done: store.in_background(work, done))


def _lookup_sql(readings: list[Reading], mentioned: set[str], any_schema: bool) -> str:
    calls = {name for reading in readings for name in reading.calls.values()}
    uses = [use for reading in readings for use in reading.uses.values()]
    return _LOOKUP.format(
        tables=_literals(mentioned - SYSTEM_FUNCTIONS),
        functions=_literals(mentioned & SYSTEM_FUNCTIONS | calls),
        any_schema=any_schema,
        relations=_literals({relation for use in uses for relation in use.relations}),
        columns=_literals({use.name for use in uses if use.name.isascii()}),
        any_column=not all(use.name.isascii() for use in uses),
    )


def _not_here(mention: Mention, home: str, connected: bool) -> Verdict:
    is_function = mention.name in SYSTEM_FUNCTIONS
    what = f'{"function" if is_function else "relation"} "{mention.name}" does not exist'
    database = f'database "{home}"'
    if connected:
        message = f"{what}: pgwlm's system tables are not installed"
        hint = f"As an administrator of {database}, run: pgwlm install --upstream URL"
        hint += " --control-role ROLE"
    else:
        message = f"{what} here: pgwlm keeps its system tables in {database}"
        hint = f"Connect to {database}."
    return Verdict(FAILED, "42883" if is_function else "42P01", message, "", hint)


def _literals(names: Iterable[str]) -> str:
    return ", ".join([literal(name) for name in sorted(names)]) or "NULL"
