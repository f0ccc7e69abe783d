"""What the user-written functions of a database could leave on a backend, judged by their words.

A write can reach any of them through a trigger, so the answer is for the database as a whole. It
also covers the built-in functions that views, defaults and the like call.
"""

from typing import Final

from pgwlm.session.request import Batch
from pgwlm.session.steps.asking import Context, question, statement
from pgwlm.session.waiting import Step

UNKNOWN: Final = -1
LEAVE_OBJECTS: Final = 1  # which the server can report
DEFINE_SETTINGS: Final = 2  # custom ones, whose names no reset removes
KEEP_STATE: Final = 4  # which the server can neither report nor reset

_KEY: Final = 0  # it is kept with the purities, since DDL and time expire it in the same way
_MOST_NAMES: Final = 200
_ASK: Final = statement(b"SET LOCAL search_path = pg_catalog, pg_temp") + statement(rb"""
SELECT coalesce(bit_or(
    (body ~* $$execute|temp|listen|advisory|prepare|cursor|set_config|discard|_to_xml$$
        OR body ~* $$(^|;|\m(begin|then|else|loop)|\*/|--[^\n]*)\s*(re)?set\s$$
        OR lanname NOT IN ('sql', 'plpgsql'))::int
    | (body ~* $$set_config|\mset\s+(\w+\s+)?[\w"]+\.$$
        OR coalesce(proconfig::text ~ $$[{,]"?\w+\.$$, false))::int * 2
    | (body ~* $$\m(dblink_connect\w*|setseed)"?\s*\($$
        OR lanname NOT IN ('sql', 'plpgsql') AND body ~ $$\m(GD|SD|_SHARED)\M$$)::int * 4), 0),
    string_agg(DISTINCT (SELECT string_agg(lower(coalesce(found[1], found[2])), ' ')
        FROM regexp_matches(replace(body, '"', ''),
            $$set_config(?:\W|/\*[^*]*\*/|--[^\n]*)*'([a-z_]\w*\.[\w.]+)'$$
            || $$|\mset\s+(?:session\s+)?([a-z_]\w*\.[\w.]+)$$, 'gi') found), ' ')
FROM pg_proc p JOIN pg_language l ON l.oid = prolang,
    coalesce(pg_get_function_sqlbody(p.oid), prosrc) body
WHERE p.oid >= 16384 AND lanname <> 'internal' AND NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')""")
# No dependency on a built-in is recorded. 288_ are the advisory locks, 2078 is set_config and 1599
# setseed. Where there is too much to search quickly, the server is asked after each write instead.
_ASK_OF_EXPRESSIONS: Final = statement(b"""
WITH stored(tree) AS NOT MATERIALIZED (
    SELECT ev_qual FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT ev_action FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT adbin FROM pg_attrdef
    UNION ALL SELECT conbin FROM pg_constraint
    UNION ALL SELECT typdefaultbin FROM pg_type WHERE typtype = 'd'
    UNION ALL SELECT tgqual FROM pg_trigger
    UNION ALL SELECT polqual FROM pg_policy
    UNION ALL SELECT polwithcheck FROM pg_policy)
SELECT CASE WHEN (SELECT sum(pg_column_size(tree)) FROM stored) > 2e6 THEN 1 ELSE (
    SELECT coalesce(bit_or((body LIKE '%:funcid 288_ %')::int
        | (body LIKE '%:funcid 2078 %')::int * 3 | (body LIKE '%:funcid 1599 %')::int * 4), 0)
    FROM (SELECT tree::text || '' AS body FROM stored OFFSET 0) unpacked) END""")


def known(context: Context) -> int:
    return _answers(context).get(_KEY, UNKNOWN)


def setting_names(context: Context) -> list[str]:
    """The custom settings that they spell out. The server can't list those, only look them up."""
    return context.shared.set_by_functions.get(context.state.client.database, [])


def ask(context: Context) -> Step[int]:
    """Without an answer, they are taken to do all but keep state, which would pin for good."""
    answers = _answers(context)
    if _KEY not in answers:
        rows = yield from question(context, Batch(), _ASK + _ASK_OF_EXPRESSIONS)
        if not rows:
            return LEAVE_OBJECTS | DEFINE_SETTINGS
        context.shared.remember_purity(answers, _KEY, int(rows[0][0]) | int(rows[1][0]))
        names = sorted({name.decode() for name in rows[0][1].split() if name.isascii()})
        context.shared.set_by_functions[context.state.client.database] = names[:_MOST_NAMES]
    return answers[_KEY]


def _answers(context: Context) -> dict[int, int]:
    return context.shared.purities(f"functions of {context.state.client.database}", context.clock())
