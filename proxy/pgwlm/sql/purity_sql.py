"""The catalog query behind `purity_query`.

It walks from the objects that a text may name to all that reading them may run or touch, gives
each a level, and returns the lowest. It reads catalogs only, so it waits for no table's lock.
Objects with an OID below 16384 came with the server.
"""

import re
from typing import Final

from pgwlm.sql.lexer import names
from pgwlm.sql.statement import EFFECT_FREE, IMPURE, PLAIN, PORTABLE, USER_FUNCTION

# STABLE only because they follow settings such as TimeZone, DateStyle and lc_monetary.
_FOLLOW_SETTINGS: Final = names(
    """
    array_to_json array_to_string concat concat_ws convert convert_from convert_to date date_add
    date_part date_subtract date_trunc extract format generate_series json_agg json_build_array
    json_build_object json_object_agg json_to_record json_to_recordset jsonb_agg jsonb_build_array
    jsonb_build_object jsonb_object_agg jsonb_to_record jsonb_to_recordset length make_timestamptz
    money numeric overlaps quote_literal quote_nullable row_to_json time timestamp timestamptz
    timezone to_char to_date to_json to_jsonb to_number to_timestamp
    """
)

# VOLATILE, but they change nothing that anyone could miss.
_HARMLESS: Final = names(
    """
    array_sample array_shuffle clock_timestamp current_query currval gen_random_uuid lastval
    pg_blocking_pids pg_current_wal_flush_lsn pg_current_wal_insert_lsn pg_current_wal_lsn
    pg_database_size pg_indexes_size pg_is_in_recovery pg_last_wal_receive_lsn
    pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_lock_status pg_partition_ancestors
    pg_partition_tree pg_relation_size pg_sequence_last_value pg_sleep_until pg_table_size
    pg_tablespace_size pg_total_relation_size random random_normal timeofday uuidv4 uuidv7
    """
)

# Values that are read or written by way of the catalog or today's date: reg*, aclitem and timetz.
_UNPORTABLE_TYPES: Final = "24|1033|1266|220[2-6]|3734|3769|4089|4096|4191"
_DATE_AND_TIME_TYPES: Final = "1082|1083|1114|1115|1182|1183|1184|1185|3908|3910|3912"

_CATALOGS: Final = {"pg_type": 1247, "pg_proc": 1255, "pg_cast": 2605, "pg_opclass": 2616}

# Past this many children, one pass over pg_class costs less than a look at each.
_MANY_CHILDREN: Final = 50


def _in_extension(catalog: str, oid: str) -> str:
    # OFFSET keeps the planner from also planning a hashed scan of all pg_depend.
    return f"""EXISTS (SELECT FROM pg_catalog.pg_depend
      WHERE classid = {_CATALOGS[catalog]} AND objid = {oid} AND deptype = 'e' OFFSET 0)"""


def _may_occur(oid: str) -> str:
    """An extension's type needs no column: its functions and operators make values of it."""
    return f"({oid} < 16384 OR {oid} = ANY (oids) OR {_in_extension('pg_type', oid)})"


_BY_VOLATILITY: Final = (
    f"CASE WHEN provolatile = 'v' THEN {IMPURE} WHEN provolatile = 's' THEN {PLAIN} END"
)

_QUERY: Final = f"""
-- The planner prices the walk so high that JIT would spend seconds compiling it, and one statement
-- cannot turn JIT off. So this first branch promises many rows and gives none, and LIMIT 1 then
-- divides the price by that promise.
SELECT pg_catalog.generate_series(1, 2000000000)::pg_catalog.text
WHERE pg_catalog.pg_backend_pid() = 0
UNION ALL (
WITH RECURSIVE schemas(oids) AS MATERIALIZED (
  -- Not current_schemas(), which can create the temporary schema, or fail to.
  SELECT ARRAY(
    SELECT oid FROM pg_catalog.pg_namespace
    WHERE <any_schema> OR nspname = ANY (<names>) OR nspname = 'pg_catalog'
      OR nspname = CURRENT_USER OR oid = pg_catalog.pg_my_temp_schema()
      OR pg_catalog.strpos(
        pg_catalog.lower(pg_catalog.translate(
          pg_catalog.current_setting('search_path'), '"', '') COLLATE pg_catalog."C"),
        pg_catalog.lower(pg_catalog.translate(nspname, '"', ''))) > 0)
), candidates(oid) AS (
  SELECT oid FROM pg_catalog.pg_proc, schemas
  WHERE proname = ANY (<called>) AND pronamespace = ANY (oids)
  UNION ALL
  SELECT oid FROM pg_catalog.pg_proc, schemas
  WHERE proname = ANY (<fields>) AND pronamespace = ANY (oids)
    AND (pronargs - pronargdefaults) < 2
    AND (provariadic <> 0 OR (
      SELECT typtype = ANY ('{{c,d,p}}') FROM pg_catalog.pg_type t WHERE t.oid = proargtypes[0]))
  UNION ALL
  SELECT oprcode FROM pg_catalog.pg_operator, schemas
  WHERE oid >= 16384 AND oprname = ANY (<operators>) AND oprnamespace = ANY (oids)
), specials(special, ancestor) AS (
  -- The tables that lower a level, each with all that it is part of. Run only for a crowd.
  SELECT oid, oid FROM pg_catalog.pg_class
  WHERE (relpersistence <> 'p' OR relkind = 'f' OR relam >= 16384) AND relkind = ANY ('{{r,f}}')
  UNION
  SELECT special, pg_catalog.unnest(ARRAY(
    SELECT inhparent FROM pg_catalog.pg_inherits WHERE inhrelid = ancestor))
  FROM specials
), reached(kind, id) AS (
  SELECT 'relation', oid FROM pg_catalog.pg_class, schemas
  WHERE relname = ANY (<names>) AND relnamespace = ANY (oids) AND relkind <> ALL ('{{i,I,c}}')
  UNION
  SELECT 'type', oid FROM pg_catalog.pg_type, schemas
  WHERE typname = ANY (<names>) AND typnamespace = ANY (oids)
  UNION
  -- Built-in overloads for timetz matter only where that type is reached, and those for
  -- "internal" cannot be called.
  SELECT 'function', oid FROM candidates c WHERE oid >= 16384 OR (
    SELECT 1266 <> ALL (proargtypes) AND 2281 <> ALL (proargtypes)
    FROM pg_catalog.pg_proc p WHERE p.oid = c.oid)
  UNION
  SELECT next.* FROM reached, LATERAL (
    SELECT CASE WHEN many THEN 'crowd' ELSE 'child' END, CASE WHEN many THEN id ELSE child END
    FROM (
      -- A range, because with = the planner reads all pg_inherits if one parent owns most of it.
      SELECT ARRAY(SELECT inhrelid FROM pg_catalog.pg_inherits
        WHERE inhparent >= id AND id >= inhparent ORDER BY inhparent LIMIT {_MANY_CHILDREN})
      WHERE kind = ANY ('{{relation,child}}') OFFSET 0) found(children),
      LATERAL (SELECT pg_catalog.cardinality(children) = {_MANY_CHILDREN}) size(many),
      pg_catalog.unnest(children) child
    UNION ALL
    SELECT 'child', special FROM specials WHERE kind = 'crowd' AND ancestor = id
    UNION ALL
    SELECT 'type', reltype FROM pg_catalog.pg_class WHERE kind = 'relation' AND oid = id
    UNION ALL
    SELECT 'type', pg_catalog.unnest(ARRAY[typbasetype, typelem, typarray] || ARRAY(
      SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = typrelid AND attnum > 0))
    FROM pg_catalog.pg_type WHERE kind = 'type' AND id >= 16384 AND oid = id
    UNION ALL
    SELECT 'function', pg_catalog.unnest(ARRAY[typinput, typoutput]::pg_catalog.oid[])
    FROM pg_catalog.pg_type
    WHERE kind = 'type' AND id >= 16384 AND oid = id AND typinput::pg_catalog.oid >= 16384
    UNION ALL
    SELECT 'function', oprcode FROM pg_catalog.pg_operator WHERE kind = 'operator' AND oid = id
    UNION ALL
    SELECT 'view', oid FROM pg_catalog.pg_rewrite
    WHERE kind = 'relation' AND ev_class = id AND rulename = '_RETURN'
      AND (SELECT relkind = 'v' FROM pg_catalog.pg_class c WHERE c.oid = id)
    UNION ALL
    SELECT 'check', oid FROM pg_catalog.pg_constraint
    WHERE kind = 'type' AND id >= 16384 AND contypid = id
    UNION ALL
    SELECT 'policy', oid FROM pg_catalog.pg_policy
    WHERE kind = 'relation' AND polrelid = id
      AND (SELECT relrowsecurity FROM pg_catalog.pg_class c WHERE c.oid = id)
    UNION ALL
    -- pg_depend has the user's objects that a view, a domain's check or a policy uses,
    SELECT CASE WHEN refclassid = 1259 THEN 'relation' WHEN refclassid = 1247 THEN 'type'
      WHEN refclassid = 1255 THEN 'function' WHEN refclassid = 2617 THEN 'operator' END, refobjid
    FROM pg_catalog.pg_depend
    WHERE kind = ANY ('{{view,check,policy}}') AND objid = id
      AND classid = CASE WHEN kind = 'view' THEN 2618 WHEN kind = 'check' THEN 2606 ELSE 3256 END
    UNION ALL
    -- and its stored tree has the built-in ones.
    SELECT CASE WHEN found[1] = 'relid' THEN 'relation' ELSE 'function' END,
      found[2]::pg_catalog.oid
    FROM pg_catalog.regexp_matches(<tree>, ' :(relid|funcid) ([0-9]+) ', 'g') found
    WHERE kind = ANY ('{{view,check,policy}}')
  ) next
), types(oids) AS MATERIALIZED (
  SELECT ARRAY(SELECT id FROM reached WHERE kind = 'type')
), levels(level) AS (
  SELECT CASE
    WHEN kind = ANY ('{{relation,child}}') THEN (
      SELECT CASE
        WHEN relkind = 'f' OR relam >= 16384 THEN {IMPURE}
        -- A child's policies do not apply to a read of its parent.
        WHEN relrowsecurity AND kind = 'relation' THEN {EFFECT_FREE}
        WHEN oid < 16384 OR relpersistence <> 'p' OR relkind <> ALL ('{{r,p,v,m}}') THEN {PLAIN} END
      FROM pg_catalog.pg_class WHERE oid = id)
    WHEN kind = 'type' THEN (
      SELECT CASE
        WHEN oid >= 16384 AND typtype <> ALL ('{{c,d,e}}') AND typinput::pg_catalog.oid <> 750
          AND NOT {_in_extension("pg_type", "id")} THEN {IMPURE}  -- 750 is array_in
        WHEN oid::pg_catalog.text ~ '^({_UNPORTABLE_TYPES})$'
          OR typelem::pg_catalog.text ~ '^({_UNPORTABLE_TYPES})$' THEN {PLAIN} END
      FROM pg_catalog.pg_type WHERE oid = id)
    WHEN kind = 'function' THEN (
      SELECT CASE
        WHEN oid >= 16384 THEN CASE
          WHEN NOT {_in_extension("pg_proc", "id")} THEN {USER_FUNCTION}
          -- These STABLE ones run the SQL in their arguments.
          WHEN proname ~ '^(crosstab.?|connectby|xpath_table)$' THEN {USER_FUNCTION}
          ELSE {_BY_VOLATILITY} END
        WHEN proname = ANY ('{{pg_sleep,pg_sleep_for}}') THEN {PORTABLE}
        WHEN proname = ANY ('{{{",".join(sorted(_HARMLESS))}}}') THEN {EFFECT_FREE}
        -- These STABLE ones run the views or the checks that their arguments name.
        WHEN provolatile = 'v' OR proname ~ '_to_xml|^pg_input_|^(array|domain|range|record)_in$'
          THEN {IMPURE}
        WHEN proname ~ '^pg_|^reg[a-z]+$' THEN {PLAIN}
        WHEN provolatile = 's' AND proname <> ALL ('{{{",".join(sorted(_FOLLOW_SETTINGS))}}}')
          THEN {PLAIN} END
      FROM pg_catalog.pg_proc WHERE oid = id)
    WHEN kind = ANY ('{{view,check,policy}}') THEN (
      SELECT CASE
        -- It calls set_config, which the statement's own words don't show.
        WHEN pg_catalog.strpos(tree, ':funcid 2078 ') > 0 THEN {USER_FUNCTION}
        WHEN pg_catalog.strpos(tree, 'ROWMARKCLAUSE') > 0 THEN {IMPURE}
        -- The last is text read as a time at each run, as in 'now'::text::date.
        WHEN tree ~ 'SQLVALUEFUNCTION|TABLESAMPLECLAUSE|type ({_UNPORTABLE_TYPES}) '
          OR tree ~ ':resulttype ({_DATE_AND_TIME_TYPES}) :resultcollid 0 :coerceformat'
          THEN {PLAIN} END
      FROM (SELECT <tree> OFFSET 0) stored(tree))
    END
  FROM reached
  UNION ALL
  -- Casts and sort orders apply without being named.
  SELECT CASE WHEN NOT {_in_extension("pg_cast", "c.oid")} THEN {IMPURE}
    WHEN (castsource < 16384 OR castsource = ANY (oids))
      AND (casttarget < 16384 OR casttarget = ANY (oids))
    THEN (SELECT {_BY_VOLATILITY} FROM pg_catalog.pg_proc WHERE oid = castfunc) END
  FROM pg_catalog.pg_cast c, types
  WHERE oid >= 16384 AND (castfunc <> 0 OR castsource >= 16384 OR casttarget >= 16384)
    AND {_may_occur("castsource")} AND {_may_occur("casttarget")}
  UNION ALL
  SELECT {IMPURE} FROM pg_catalog.pg_opclass c, types
  WHERE oid >= 16384 AND opcdefault AND opcmethod = ANY ('{{403,405}}')  -- btree and hash
    AND NOT {_in_extension("pg_opclass", "c.oid")} AND {_may_occur("opcintype")}
  UNION ALL
  -- What is cast to a time may say 'now', unless every column of that name holds times.
  SELECT {PLAIN} FROM pg_catalog.unnest(<times>) operand
  WHERE (
    SELECT pg_catalog.bool_and(atttypid::pg_catalog.text ~ '^({_DATE_AND_TIME_TYPES}|1186)$')
    FROM reached, pg_catalog.pg_attribute
    WHERE kind = 'relation' AND attrelid = id AND attname = operand) IS NOT TRUE
  UNION ALL
  SELECT {PLAIN} FROM pg_catalog.pg_type
  WHERE typname = ANY (<targets>) AND oid >= 16384 AND typtype <> 'e' AND EXISTS (
    SELECT FROM types, pg_catalog.unnest(oids) held
    WHERE held::pg_catalog.text ~ '^({_DATE_AND_TIME_TYPES})$')
  UNION ALL
  SELECT {IMPURE} FROM pg_catalog.pg_event_trigger WHERE <creates> AND evtenabled <> 'D'
)
SELECT LEAST(pg_catalog.min(level), <ceiling>)::pg_catalog.text FROM levels
) LIMIT 1
"""

_TREE: Final = """CASE WHEN kind = 'view'
  THEN (SELECT ev_action::pg_catalog.text FROM pg_catalog.pg_rewrite WHERE oid = id)
  WHEN kind = 'policy'
  THEN (SELECT polqual::pg_catalog.text FROM pg_catalog.pg_policy WHERE oid = id)
  ELSE (SELECT conbin::pg_catalog.text FROM pg_catalog.pg_constraint WHERE oid = id) END"""


def _template(query: str) -> str:
    """For str.format, with each operator pinned to pg_catalog, whatever the search_path."""
    query = " ".join(re.sub(r"-- .*", "", query.replace("<tree>", _TREE)).split())
    query = re.sub(r" (=|<>|<|>|>=|~|-|\|\|) ", r" OPERATOR(pg_catalog.\1) ", query)
    return re.sub(r"<(\w+)>", r"{\1}", query.replace("{", "{{").replace("}", "}}"))


PURITY_SQL: Final = _template(_QUERY)
