"""Plan metrics for real plans, against what the statements are known to do."""

import pytest
from psycopg.types.string import TextLoader
from pytest import approx

from pgwlm.sql import plan
from tests.integration.monitoring import PARALLEL

TABLES = """
CREATE TABLE big AS SELECT n, n % 100 AS k FROM generate_series(1, 20000) n;
CREATE UNIQUE INDEX ON big (n);
CREATE TABLE "Small One" AS SELECT n AS k FROM generate_series(0, 99) n;
CREATE TABLE parts (n int, k int) PARTITION BY HASH (n);
CREATE TABLE part0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE part1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO parts SELECT * FROM big;
ANALYZE big, "Small One", parts;
CREATE TEMP TABLE unanalysed AS SELECT * FROM big;
"""
LOOPS = "SET enable_hashjoin = off; SET enable_mergejoin = off"
SCAN, JOIN, LOOP = "scan_row_count", "join_row_count", "nested_loop_join_row_count"
FEW = approx(0, abs=50)

CASES = [
    ("", "SELECT * FROM big WHERE k = 7", {SCAN: 20000, JOIN: 0, LOOP: 0}),
    ("", "SELECT * FROM big WHERE n = 7", {SCAN: 1}),
    ("", "SELECT * FROM big LIMIT 5", {SCAN: FEW}),
    ("", "SELECT * FROM big LIMIT 5 OFFSET 10000", {SCAN: 10005}),
    ("", "SELECT * FROM big ORDER BY k LIMIT 5", {SCAN: 20000}),
    ("", "SELECT count(*) FROM big LIMIT 1", {SCAN: 20000}),
    ("", "SELECT * FROM parts WHERE k = 7", {SCAN: 20000}),
    ("", "UPDATE big SET k = 0 WHERE k = 7", {SCAN: 20000}),
    ("", "SELECT * FROM big a, big b", {JOIN: 4e8, LOOP: 4e8, SCAN: 20000}),
    ("", "SELECT * FROM big a, big b LIMIT 5", {JOIN: FEW, LOOP: FEW, SCAN: FEW}),
    ("", "SELECT * FROM big a, big b, big c LIMIT 5", {LOOP: FEW}),
    ("", "SELECT * FROM big a, big b ORDER BY a.k + b.k LIMIT 5", {LOOP: 4e8}),
    ("", "SELECT * FROM big a, big b WHERE a.k + b.k = 1", {LOOP: 4e8}),
    ("", 'SELECT * FROM big JOIN "Small One" USING (k)', {JOIN: 20000, LOOP: 0}),
    (LOOPS, 'SELECT * FROM "Small One" JOIN big ON n = "Small One".k', {JOIN: 100, LOOP: 0}),
    ("", "SELECT * FROM big, generate_series(1, k) g", {LOOP: 0}),
    ("", 'SELECT (SELECT sum(n) FROM big WHERE k = s.k) FROM "Small One" s', {SCAN: 2e6}),
    ("", "SELECT * FROM big a WHERE k NOT IN (SELECT k FROM big)", {SCAN: 20000}),
    (PARALLEL, "SELECT count(*) FROM big WHERE k = 7", {SCAN: 20000}),
    (PARALLEL, "SELECT count(*) FROM parts WHERE k = 7", {SCAN: 20000}),
    (PARALLEL, "SELECT count(*) FROM big a JOIN big b USING (k)", {JOIN: 4e6, SCAN: 20000}),
    (PARALLEL, 'SELECT count(*) FROM big, "Small One"', {LOOP: 2e6}),
]


@pytest.fixture
def estimate(db):
    connection = db.connect("postgres")
    connection.adapters.register_loader("json", TextLoader)
    connection.execute(TABLES)

    def of(sql, settings=""):
        connection.execute(f"RESET ALL; {settings}")
        plans = plan.read_plans(connection.execute(plan.EXPLAIN.decode() + sql).fetchone()[0])
        relations = plan.scanned_relations(plans)
        sizes = connection.execute(plan.sizes_query(relations)).fetchone()[0] if relations else ""
        return plan.estimate(plans, plan.read_sizes(relations, sizes)).metrics

    return of


def test_row_counts_follow_filters_limits_loops_and_workers(estimate):
    for settings, sql, expected in CASES:
        found = estimate(sql, settings)
        for metric, value in expected.items():
            assert found[metric] == (FEW if value is FEW else approx(value, rel=0.1)), (metric, sql)


def test_a_table_without_statistics_is_judged_by_its_size(estimate):
    # From 16 on, a bulk load leaves empty pages at the end.
    assert 18000 < estimate("SELECT * FROM unanalysed WHERE k = 7")[SCAN] < 40000


def test_blocks_read_are_the_part_of_the_table_that_is_scanned(db, estimate):
    size = db.value("SELECT pg_relation_size('big')") / (1 << 20)
    assert estimate("SELECT count(k) FROM big")["query_blocks_read"] == approx(size)
    assert estimate("SELECT count(k) FROM big", PARALLEL)["query_blocks_read"] == approx(size)
    assert estimate("SELECT * FROM big WHERE n = 7")["query_blocks_read"] < size / 20


def test_a_foreign_scan_counts_as_spectrum(db, estimate):
    path = db.cluster.directory / "outside.tsv"
    db.execute(
        f"COPY big TO '{path}'; CREATE EXTENSION file_fdw;"
        " CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;"
        f" CREATE FOREIGN TABLE outside (n int, k int) SERVER files OPTIONS (filename '{path}');"
        " ANALYZE outside"
    )
    found = estimate("SELECT count(*) FROM outside")
    assert (found["spectrum_scan_row_count"], found[SCAN]) == (20000, 0)
    assert found["spectrum_scan_size_mb"] == approx(path.stat().st_size / (1 << 20))


@pytest.mark.parametrize("answer", ["", '["Utility Statement"]', "[" * 100_000], ids=len)
def test_an_answer_with_no_usable_plan_gives_none(answer):
    assert plan.read_plans(answer) == []
