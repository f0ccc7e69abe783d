"""JDBC, ODBC, node-postgres and dbt through a queue of one slot."""

import shutil
from pathlib import Path

import pytest

from tests.harness import PASSWORD, require
from tests.harness.programs import REPOSITORY, missing, run
from tests.integration.contention import ONE_SLOT, contended, full, one_slot

pytestmark = pytest.mark.heavy

SOURCES = REPOSITORY / "tests/clients"
INSTALLED = REPOSITORY / ".tools/clients"  # by `make test-clients`
JDBC_DRIVER = Path("/usr/share/java/postgresql.jar")
SCHEMA = """
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TABLE items (id int PRIMARY KEY, name text, mood mood);
CREATE TABLE parts (id serial PRIMARY KEY, item int REFERENCES items);
CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql AS 'SELECT 2 * n';
"""


@pytest.fixture(params=["own backends", "pooled"])
def p(request, db, proxy):
    db.connect().execute(SCHEMA)
    with one_slot(proxy, request.param == "pooled") as running:
        yield running


def present(path):
    return path if path.exists() else missing(path)


def jdbc():
    return require("java"), "-cp", present(JDBC_DRIVER), SOURCES / "Jdbc.java"


def odbc():
    return present(INSTALLED / "bin/python"), SOURCES / "odbc.py"


def node():
    present(INSTALLED / "node_modules")
    return require("node"), SOURCES / "node.cjs"


def output(endpoint, *command, **options):
    env = {
        "PGHOST": endpoint.host,
        "PGPORT": str(endpoint.port),
        "PGDATABASE": "test",
        "PGUSER": "alice",
        "PGPASSWORD": PASSWORD,
        "NODE_PATH": str(INSTALLED / "node_modules"),
    }
    return run(*command, env=env, check=True, timeout=110, **options).stdout.splitlines()


@pytest.mark.parametrize(
    ("client", "expected", "rows"),
    [
        (
            jdbc,
            "batch 3000, failed batch 23505, fetched 3000 10, copied 2, object large, "
            "autosaved 23505",
            3102,
        ),
        (odbc, "failed 23505, fetched 201, fetched 201", 201),
        (node, "inserted 40, failed 23505, ROLLBACK, copied 80, fetched 5640, fetched 105", 80),
    ],
    ids=["jdbc", "odbc", "node"],
)
def test_batches_cursors_and_errors(db, p, client, expected, rows):
    with contended(db, p):
        assert ", ".join(output(p, *client(), "work")) == expected
    assert db.value("SELECT count(*) FROM items") == rows


@pytest.mark.parametrize("client", [jdbc, odbc, node])
def test_metadata_comes_while_the_queue_is_full(db, p, client):
    with full(db, p):
        seen = output(p, *client(), "browse")
    assert any("items|mood|" in line for line in seen)
    assert seen == output(db, *client(), "browse")


@pytest.mark.parametrize("client", [jdbc, odbc])
def test_a_client_gives_up_on_a_waiting_statement(db, p, client):
    with full(db, p):
        assert output(p, *client(), "timeout") == ["57014 valid true"]
    assert p.metric("pgwlm_queries_total", outcome="cancelled") == 1
    assert db.value("SELECT count(*) FROM items") == 0


@pytest.mark.timeout(240)
def test_dbt_builds_and_rebuilds_with_four_threads(db, p, tmp_path):
    project = shutil.copytree(SOURCES / "dbt", tmp_path / "dbt")
    with contended(db, p):
        for first, last in ((1, 100), (101, 200)):
            db.execute("UPDATE items SET name = 'renamed' WHERE id = 1")
            db.execute(f"INSERT INTO items SELECT generate_series({first}, {last}), 'new'")
            log = output(p, present(INSTALLED / "bin/dbt"), "build", cwd=project)
            assert "PASS=11 WARN=0 ERROR=0 SKIP=0" in "".join(log)
    assert db.rows("SELECT * FROM marts.totals ORDER BY 1") == [("even", 10100), ("odd", 10000)]
    assert db.rows("SELECT count(*), sum(id) FROM marts.history") == [(200, 20100)]
    assert db.value("SELECT id FROM marts.largest") == 200
    assert db.value("SELECT count(*) FROM marts.names") == 201


@pytest.mark.timeout(240)
def test_dbt_redshift_builds_in_the_queue_of_its_query_group(db, proxy, tmp_path):
    db.connect().execute(SCHEMA + "INSERT INTO items SELECT generate_series(1, 100)")
    p = proxy(ONE_SLOT + "[[queue]]\nquery_group = ['models']\nquery_concurrency = 4")
    project = shutil.copytree(SOURCES / "dbt", tmp_path / "dbt")
    build = present(INSTALLED / "bin/dbt"), "build", "--target", "redshift", "--select", "+totals"
    with full(db, p):
        for _ in range(2):
            assert "PASS=3 WARN=0 ERROR=0 SKIP=0" in "".join(output(p, *build, cwd=project))
    assert db.rows("SELECT * FROM marts.totals ORDER BY 1") == [("even", 2550), ("odd", 2500)]
