"""Work that a queue could wedge: loops through the proxy, locks held elsewhere, lost samples."""

import json

import pytest

from pgwlm.cli.sandbox.proxy import CONTROL_ROLE
from tests.harness import background, wait_until
from tests.harness.database import PASSWORD

TWO_SLOTS = '[[queue]]\nname = "q"\nquery_concurrency = 2\n'
BY_DEFAULT = {"PGWLM_RELIEVE_AFTER": ""}


@pytest.fixture
def row(db):
    db.execute("CREATE TABLE t AS SELECT 0 n")


def test_a_foreign_table_that_loops_back_through_a_full_queue(db, proxy, row):
    p = proxy(TWO_SLOTS)
    db.execute(
        f"""CREATE EXTENSION postgres_fdw;
        CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{p.port}', dbname '{db.name}', keep_connections 'off');
        CREATE USER MAPPING FOR alice SERVER s OPTIONS (user 'alice', password '{PASSWORD}');
        CREATE FOREIGN TABLE looped (n int) SERVER s OPTIONS (table_name 't');
        GRANT SELECT ON looped TO alice"""
    )
    clients = [p.connect("alice") for _ in range(6)]
    runs = [background(client.execute, "TABLE looped") for client in clients]
    assert [run.result(20).fetchall() for run in runs] == [[(0,)]] * 6


def test_a_migration_whose_lock_is_held_on_a_second_connection(proxy, gate, row):
    p = proxy(TWO_SLOTS, env=BY_DEFAULT)
    rivals = [background(p.connect().execute, gate.sql) for _ in range(8)]
    wait_until(gate.held)
    background(p.connect().execute, "UPDATE t SET n = 1").result(20)
    gate.wait(4)
    p.wait_for_sample()
    assert (p.running("q"), p.waiting("q")) == (4, 4)
    gate.open()
    assert [run.result(20).rowcount for run in rivals] == [1] * 8


def test_a_cursor_whose_buffer_pin_holds_up_a_vacuum(db, proxy):
    p = proxy(TWO_SLOTS.replace("2", "1"), env=BY_DEFAULT)
    export = p.connect()
    export.execute("CREATE TABLE t AS SELECT generate_series(1, 100) n")
    export.execute("BEGIN; DECLARE c CURSOR FOR TABLE t")
    export.execute("FETCH c")
    vacuum = background(p.connect().execute, "VACUUM FREEZE t")
    wait_until(lambda: db.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'BufferPin'"))
    assert background(export.execute, "FETCH ALL c").result(20).rowcount == 99
    vacuum.result(20)


@pytest.mark.parametrize("policy", ["", TWO_SLOTS], ids=["automatic", "manual"])
@pytest.mark.parametrize(
    ("taking", "wanting", "giving"),
    [
        (["BEGIN", "UPDATE t SET n = 1"], "UPDATE t SET n = 2", "COMMIT"),
        (["BEGIN", "TABLE t"], "TRUNCATE t", "COMMIT"),
        (["SELECT pg_advisory_lock(1)"], "SELECT pg_advisory_xact_lock(1)", "DISCARD ALL"),
    ],
    ids=["row", "table", "advisory"],
)
def test_a_lock_holder_with_no_control_connection(new_db, proxy, policy, taking, wanting, giving):
    db = new_db()
    db.execute("CREATE TABLE t AS SELECT 0 n")
    p = proxy(policy, db=db, env=BY_DEFAULT)
    db.execute(f"ALTER ROLE {CONTROL_ROLE} NOLOGIN")
    theirs = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s"
    db.execute(theirs, [CONTROL_ROLE])
    holder = p.connect()
    for statement in taking:
        holder.execute(statement)
    rivals = [background(p.connect().execute, wanting) for _ in range(8)]
    wait_until(lambda: len(db.active(wanting)) >= 2)
    assert background(holder.execute, "SELECT count(*) FROM t").result(20).fetchone() == (1,)
    background(holder.execute, giving).result(20)
    for run in rivals:
        run.result(20)


def test_with_pg_monitor_alone_the_cores_are_measured_under_load_and_shown(proxy):
    p = proxy(env={"PGWLM_CORES": ""})
    p.wait_for_log("the server's cores: 8, guessed from max_parallel_workers")
    clients = [p.connect() for _ in range(2)]
    runs = [background(each.execute, "DO $$ BEGIN LOOP END LOOP; END $$") for each in clients]
    p.wait_for_log(r"the server's cores: \d+, measured by timing")
    assert "by timing" in json.loads(p.get("/api/state")[1])["server"]["cores_source"]
    for client, run in zip(clients, runs, strict=True):
        client.cancel_safe()
        assert run.exception().sqlstate == "57014"
