"""The rewriting of statements over the system tables. The integration tests run the results."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgwlm.sql.redshift import MAX_RESULT_BYTES, Catalog, Reading


def rewrite(sql, own=(), columns=()):
    catalog = Catalog()
    catalog.own_names = set(own)
    catalog.columns = set(columns)
    reading = Reading(sql.encode(), 0, set())
    return reading.rewrite(catalog).decode() if reading.statements else sql


# Each @ is where the schema belongs.
@pytest.mark.parametrize(
    "marked",
    [
        "SELECT * FROM @STL_Query",
        'SELECT * FROM @"stl_query" q, @stv_recents r JOIN @stv_inflight USING (pid)',
        "SELECT stl_query.pid FROM (@stl_query LEFT JOIN t ON true), ONLY @stv_recents",
        "TABLE @stl_query",
        "COPY (SELECT 1 FROM @stl_query) TO STDOUT",
        "GRANT SELECT ON @stv_wlm_qmr_config, @stl_query TO service_classes",
        "DELETE FROM t USING @stl_query",
        "UPDATE t SET service_classes = 1, stl_query = 2 FROM @stl_query",
        "SELECT @change_user_priority('bob', 'low'), public.change_user_priority(1)",
        "SELECT service_classes, 1 AS stl_query, 'from stl_query' FROM t service_classes",
        "SELECT 1 FROM t WHERE a IS DISTINCT FROM service_classes ORDER BY a, service_classes",
        "SELECT extract(hour FROM service_classes) FROM t, unnest(ARRAY[a, service_classes])",
        "SELECT * FROM public.stl_query, wlm.stl_query",
        "DROP TABLE service_classes",
        "INSERT INTO service_classes SELECT * FROM @stl_query",
        "WITH stl_query AS (SELECT * FROM @stl_query) SELECT * FROM stl_query",
        "WITH RECURSIVE stl_query(n) AS (SELECT n FROM stl_query) TABLE stl_query",
        "SELECT * FROM (WITH stl_query AS (SELECT 1) TABLE stl_query) a, @stl_query",
        "CREATE TEMP TABLE stl_query AS TABLE @stl_query; SELECT * FROM stl_query",
        "CREATE VIEW v AS SELECT stl_query.pid FROM @stl_query; TABLE @stl_query",
        "/* é */ SELECT $1,$2, E'\\'', $x$ from stl_query $x$ FROM @stl_query -- stl_query",
    ],
)
def test_only_names_of_system_objects_are_qualified(marked):
    assert rewrite(marked.replace("@", "")) == marked.replace("@", "wlm.")


def test_redshifts_own_schema_is_accepted():
    assert rewrite("TABLE pg_catalog.stl_query") == "TABLE wlm.stl_query"


def test_only_statements_over_system_tables_are_translated():
    other = "SELECT nvl(a, 1), sysdate FROM t"
    assert rewrite(f"{other}; SELECT nvl(a, 1) FROM stl_query") == (
        f"{other}; SELECT coalesce(a, 1) FROM wlm.stl_query"
    )
    own = "SELECT nvl(a, 1) FROM stl_query"
    assert rewrite(own, own=["stl_query"]) == own
    assert rewrite(own, own=["nvl"]) == "SELECT nvl(a, 1) FROM wlm.stl_query"


def test_a_column_wins_over_an_alias():
    sql = "SELECT 1 AS pid, pid + $1,$2 FROM wlm.stl_query"
    assert rewrite(sql, columns=[("stl_query", "pid")]) == sql
    assert rewrite(sql) == "SELECT 1 AS pid, (1) + $1,$2 FROM wlm.stl_query"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 AS a0, " + ", ".join(f"a{n} + a{n} AS a{n + 1}" for n in range(60)),
        "SELECT " + "decode(" * 20 + "1" + ", 1, 2, 3, 4, 5, 6)" * 20,
        "SELECT " + "nvl(" * 200 + "sysdate" + ")" * 200,
        "SELECT nvl(1, 2), '" + "x" * (2 * MAX_RESULT_BYTES) + "'",
    ],
    ids=["aliases", "decodes", "depth", "size"],
)
def test_past_a_limit_names_are_still_qualified(sql):
    assert rewrite(sql + " FROM stl_query") == sql + " FROM wlm.stl_query"


def test_the_parser_logs_nothing(caplog):
    with caplog.at_level(logging.DEBUG):
        rewrite("CREATE RULE r AS ON INSERT TO t DO SELECT 'secret' AS x, x FROM stl_query")
    assert caplog.records == []


_PIECES = [
    *["select", "top 1", "from", "stl_query", "as", "x", "with", "union", "order by", "table"],
    *["dateadd(", "datediff(day,", "decode(", "listagg(", "within group (", "over (", "distinct"],
    *["date_part(h,", "sysdate", "nvl2(", "(", ")", ")", ",", ",", ";", "'a'", "$1", ".", "on"],
    *["where", "and", "=", "+", "true", "name", "case", "when", "::", "percentile_cont(", "like"],
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(_PIECES), max_size=14))
def test_wrong_sql_is_left_for_the_server_to_refuse(pieces):
    depth = sum(piece.count("(") - piece.count(")") for piece in pieces)
    sql = f"select {' '.join(pieces)}{')' * depth} from stl_query"
    assert "stl_query" in rewrite(sql)
