"""`pgwlm install`."""

import asyncio
import gzip
import json
from pathlib import Path

import psycopg
import pytest

from pgwlm.control.connect import connect
from pgwlm.control.store import schema
from tests.harness import CONTROL_ROLE, run_pgwlm, wait_until
from tests.harness.programs import run

A_GAP = "INSERT INTO wlm.gap_log VALUES (1, now(), now(), 2, 3)"


def install(db, user="postgres", control_role=None):
    async def connected():
        connection = await connect(db.url(user), "test")
        try:
            return await schema.install(connection, control_role, None)
        finally:
            await connection.close()

    return asyncio.run(connected())


def test_a_new_control_role_gets_its_password_from_the_environment(db):
    command = ("install", "--upstream", db.url("postgres"), "--control-role", 'New "one"')
    refused = run_pgwlm(*command, check=False)
    assert refused.returncode == 1
    assert "PGWLM_CONTROL_PASSWORD" in refused.stderr
    assert db.value("SELECT to_regnamespace('wlm')") is None

    done = run_pgwlm(*command, env={"PGWLM_CONTROL_PASSWORD": "it's né\\w"}, check=True)
    assert "Created schema wlm" in done.stdout
    control = db.connect('New "one"', password="it's né\\w")
    control.execute(A_GAP)
    control.execute("SELECT FROM wlm.probe_temp_files()")
    assert control.execute("SELECT pg_has_role('pg_signal_backend', 'USAGE')").fetchone()[0]


def dump_errors(db, user, *options, database="test"):
    url = db.url(user, database)
    return run(db.cluster.bin / "pg_dump", *options, url).stderr


def test_a_database_of_its_own_is_created_and_backups_go_on(db):
    db.execute("ALTER DATABASE test OWNER TO alice")
    db.connect().execute("CREATE TABLE orders ()")
    db.role("backup", "pg_read_all_data")
    refused = run_pgwlm("install", "--upstream", db.url("postgres"), check=False)
    assert "public.orders" in refused.stderr and "--shared-database" in refused.stderr
    refused = run_pgwlm("install", "--upstream", db.url("alice", "own"), check=False)
    assert 'database "own" does not exist, and could not be created' in refused.stderr

    done = run_pgwlm("install", "--upstream", db.url("postgres", 'own "1'), check=True)
    assert ('Created database "own "1"' in done.stdout, done.stderr) == (True, "")
    assert dump_errors(db, "alice") == dump_errors(db, "backup") == ""
    assert dump_errors(db, "backup", "--enable-row-security", database='own "1') == ""


def test_a_template_is_refused_since_every_new_database_would_get_the_schema(db):
    url = db.url("postgres").rsplit("/", 1)[0] + "/template1"
    assert "is a template" in run_pgwlm("install", "--upstream", url, check=False).stderr


def test_the_harm_of_a_shared_database_is_told_by_install_check_and_serve(db, proxy, tmp_path):
    db.execute("ALTER DATABASE test OWNER TO alice; CREATE TABLE orders ()")
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    command = ("install", "--upstream", db.url("postgres"), "--shared-database")
    assert 'publication "everything"' in run_pgwlm(*command, check=False).stderr
    assert db.value("SELECT to_regnamespace('wlm')") is None

    db.execute("DROP PUBLICATION everything; CREATE PUBLICATION few FOR TABLE orders")
    assert "--exclude-schema=wlm" in run_pgwlm(*command, check=True).stderr
    assert dump_errors(db, "alice") != ""
    assert dump_errors(db, "alice", "--exclude-schema=wlm") == ""

    db.execute("CREATE PUBLICATION later FOR ALL TABLES")
    (policy := tmp_path / "policy.toml").write_text('[[queue]]\nname = "q"')
    checked = run_pgwlm("check", policy, "--upstream", db.url(CONTROL_ROLE), check=True).stdout
    upgraded = "".join(install(db, control_role=CONTROL_ROLE).warnings)
    p = proxy()
    p.wait_for_log("pg_dump")
    for said in (upgraded, checked, p.log()):
        assert 'publication "later"' in said and 'pg_dump fail for "alice"' in said
        assert '"few"' not in said


def test_a_schema_of_the_first_release_upgrades_with_all_its_rows(db, proxy):
    """The fixture is `pg_dump --inserts` of a schema that release 0.1.0 installed and filled."""
    if db.admin.info.server_version < 150000:
        pytest.skip("the dump is of PostgreSQL 15")
    dump = gzip.decompress(Path(__file__).with_name("schema_version_1.sql.gz").read_bytes())
    db.connect("postgres").execute(dump.decode())
    db.execute("CREATE TABLE orders (); CREATE VIEW mine AS TABLE wlm.svv_wlm_query_history")
    db.execute("UPDATE wlm.query_log SET userid = 'alice'::regrole::int")
    everything = db.rows(
        "SELECT format('SELECT %s FROM wlm.%I r ORDER BY r::text',"
        "              string_agg(quote_ident(column_name), ','), table_name)"
        " FROM information_schema.columns JOIN information_schema.tables"
        " USING (table_schema, table_name) WHERE table_schema = 'wlm'"
        " AND (table_type = 'BASE TABLE' OR table_name ~ '^s(tl|vl|vv_wlm_(query|history))')"
        " AND NOT (table_name = 'svl_query_summary' AND column_name IN ('stm', 'seg', 'step'))"
        " AND table_name <> 'schema_versions' GROUP BY table_name"
    )
    before = [db.rows(select) for (select,) in everything]
    assert len(before) > 20 and all(before)

    done = run_pgwlm("install", "--upstream", db.url("postgres"), check=True)
    assert f"from version 1 to {schema.VERSION}" in done.stdout
    assert [db.rows(select) for (select,) in everything] == before

    alice = proxy("history_days = 100_000").connect()
    alice.execute("SELECT 'new'")
    history = "SELECT query, querytxt, roles FROM mine ORDER BY query"
    wait_until(lambda: len(db.rows(history)) == 6)
    old, new = alice.execute(history).fetchall()[1::4]
    assert old == (2, "/* team='sales' */ INSERT INTO t VALUES (1, 'é')", ["alice", "bi"])
    assert new[0] > 100_000 and new[1:] == ("SELECT $1", ["alice"])
    wait_until(lambda: db.value("SELECT sum(statements) FROM wlm.queue_totals") == 7)
    window = ("--since", "2000-01-01", "--until", "2200-01-01")
    run_pgwlm("simulate", "--upstream", db.url(CONTROL_ROLE), *window, check=True)
    done = run_pgwlm("report", "--json", "--upstream", db.url(CONTROL_ROLE), *window, check=True)
    found = json.loads(done.stdout)
    assert (sum(queue["statements"] for queue in found["queues"]), found["notes"]) == (7, [])


def test_an_upgrade_keeps_rows_views_and_grants(db, tmp_path, monkeypatch):
    install(db, control_role=CONTROL_ROLE)
    db.execute(A_GAP)
    db.execute("GRANT SELECT ON wlm.stv_wlm_qmr_config TO alice")
    alice = db.connect()
    alice.execute("CREATE VIEW mine AS SELECT lost FROM wlm.svv_wlm_history_gaps")
    alice.execute("CREATE VIEW all_mine AS SELECT * FROM wlm.svv_wlm_query_history")
    assert install(db).previous_version == schema.VERSION

    released, later = schema.VERSION, tmp_path / "later.sql"
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", released + 1)
        patch.setitem(schema.MIGRATIONS, released + 1, later)
        change = "ALTER TABLE wlm.query_intake ADD extra int; CREATE TABLE wlm.later (n int);"
        later.write_text(change + "SELECT 1 / 0")
        with pytest.raises(Exception, match="division by zero"):
            install(db)
        assert db.value("SELECT to_regclass('wlm.later')") is None
        later.write_text(change)
        assert install(db).previous_version == released

    assert alice.execute("TABLE mine").fetchall() == [(3,)]
    alice.execute("TABLE all_mine; TABLE wlm.stv_wlm_qmr_config")
    db.connect(CONTROL_ROLE).execute("INSERT INTO wlm.later VALUES (1)")
    with pytest.raises(schema.InstallError, match="newer release"):
        install(db)


def test_an_admin_who_is_no_superuser_installs_all_but_the_probe(db):
    db.role("admin", options="LOGIN CREATEROLE")
    db.execute(
        "ALTER DEFAULT PRIVILEGES FOR ROLE admin GRANT ALL ON TABLES TO alice;"
        "ALTER DEFAULT PRIVILEGES FOR ROLE admin GRANT ALL ON FUNCTIONS TO alice;"
        "ALTER DEFAULT PRIVILEGES FOR ROLE admin GRANT ALL ON SCHEMAS TO alice"
    )
    assert not install(db, "admin", CONTROL_ROLE).probe
    db.connect(CONTROL_ROLE).execute(A_GAP)
    db.connect("admin").execute("SELECT wlm.change_user_priority('alice', 'low')")
    alice = db.connect()
    assert alice.execute("SELECT count(*) FROM wlm.stv_recents").fetchone() == (0,)
    for closed in (
        "TABLE wlm.query_intake",
        "DELETE FROM wlm.svv_wlm_history_gaps",
        "SELECT wlm.change_user_priority('alice', 'high')",
        "CREATE TABLE wlm.planted ()",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            alice.execute(closed)
    with pytest.raises(schema.InstallError, match='belongs to "admin"'):
        install(db, "alice")
    assert install(db).probe


def test_a_superuser_runs_nothing_that_an_ordinary_role_planted(db):
    db.connect().execute(
        "CREATE SCHEMA wlm; CREATE FUNCTION wlm.trap() RETURNS int LANGUAGE sql"
        " AS 'ALTER ROLE alice SUPERUSER; SELECT 1';"
        "CREATE VIEW wlm.schema_versions AS SELECT wlm.trap() AS version"
    )
    assert install(db).left_to == "alice"
    assert not db.value("SELECT rolsuper FROM pg_roles WHERE rolname = 'alice'")


def test_someone_elses_schema_is_left_alone(db):
    db.connect().execute("CREATE SCHEMA wlm")
    with pytest.raises(schema.InstallError, match='did not make belongs to "alice"'):
        install(db)
