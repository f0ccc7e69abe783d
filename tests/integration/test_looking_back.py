"""`pgwlm report`, `pgwlm why` and the API behind the console's history view."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.harness import CONTROL_ROLE, run_pgwlm, wait_until
from tests.integration.incidents import POLICY, WITH_TOKEN, block_dashboards


def api(proxy, path):
    status, text = proxy.get(f"/api/{path}", WITH_TOKEN)
    assert status == 200, text
    return json.loads(text)


def command(db, *arguments):
    done = run_pgwlm(*arguments, "--upstream", db.url("dba"), check=True)
    return " ".join(done.stdout.split())


def test_an_idle_direct_transaction_is_named_afterwards(proxy, db):
    db.role("dba", "pg_monitor")
    db.install()
    p = proxy(POLICY)
    pid = block_dashboards(p, db)
    culprit = (
        f"A lock was held by loader (nightly, pid {pid}, idle in transaction, connected directly)."
        " Its last statement was: UPDATE sales SET note = $1"
    )

    found = api(p, "report")
    (spell,) = found["spells"]
    assert (found["source"], spell["queue"], spell["held_up"]) == ("tables", "dashboards", 3)
    assert spell["cause"] == culprit
    shown = command(db, "report")
    assert culprit in shown
    assert re.search(r"no proxy dashboards 3 \d", shown)
    assert api(p, "savings")["savings"]["statements"] == 3

    ran, _, waited = sorted(query for (query,) in db.rows("SELECT query FROM wlm.stl_query"))
    stories = [command(db, "why", str(each)) for each in (ran, waited)]
    assert all(culprit in story for story in stories)
    assert "Ahead of it in the line for the lock was postgres" in stories[0]
    assert "The slots were held by metabase." in stories[1]
    assert culprit in api(p, f"queries/{ran}/story")["story"]

    kept = "SELECT causes::text FROM wlm.cause_log UNION SELECT delays::text FROM wlm.queue_totals"
    assert "hunter2" not in str(db.rows(kept))
    causes = "SELECT holder_user FROM wlm.svv_wlm_query_causes WHERE cause = 'lock'"
    assert set(db.rows(causes)) == {("loader",)}
    for relation in ("svv_wlm_query_causes", "cause_log", "queue_totals", "fingerprint_totals"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.connect("metabase").execute(f"TABLE wlm.{relation}")


def test_a_lock_and_the_full_queue_after_it_are_two_spells(proxy, db):
    db.install()
    p = proxy(POLICY)
    block_dashboards(p, db)
    connections = [p.connect("metabase") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: each.execute("SELECT pg_sleep(1.5)"), connections))

    spells = api(p, "report")["spells"]
    assert [(each["held_up"], each["cause"][:25]) for each in spells] == [
        (3, "A lock was held by loader"),
        (1, "The slots were held by me"),
    ]
    for spell in spells:
        assert spell["cause"] in api(p, f"queries/{spell['example']}/story")["story"]


def test_without_the_schema_memory_tells_the_same(proxy, db):
    p = proxy(POLICY)
    pid = block_dashboards(p, db)
    found = api(p, "report")
    (spell,) = found["spells"]
    assert (found["source"], "pgwlm install" in found["notes"][0]) == ("memory", True)
    assert f"loader (nightly, pid {pid}, idle in transaction" in spell["cause"]
    assert spell["cause"] in api(p, f"queries/{spell['example']}/story")["story"]
    assert [(row["user"], row["statements"]) for row in found["users"]] == [("metabase", 3)]
    assert "hunter2" not in json.dumps(found)

    for path in ("report", "savings", f"queries/{spell['example']}/story"):
        assert p.get(f"/api/{path}")[0] == 401
    for path in ("report?since=x", "report?since=2&until=1", "report?last=nan"):
        assert p.get(f"/api/{path}", WITH_TOKEN)[0] == 400
    assert p.get("/api/queries/1/story", WITH_TOKEN)[0] == 404
    failed = run_pgwlm("why", "1", "--upstream", db.url(CONTROL_ROLE))
    assert (failed.returncode, "pgwlm install" in failed.stderr) == (1, True)


def test_totals_count_the_statements_that_the_history_skips(proxy, db, table):
    db.install()
    p = proxy(POLICY)
    connection, sent = p.connect(), 0
    while not p.metric("pgwlm_history_skipped_total"):
        p.pgbench("-nf-", "-t", "3000", input="SELECT * FROM t WHERE n = 1", check=True)
        sent += 3000
    connection.execute("SELECT pg_sleep(0)")
    counts = wait_until(
        lambda: {row["sql"]: row["statements"] for row in api(p, "report")["fingerprints"]}
    )
    assert counts == {"SELECT * FROM t WHERE n = $1": sent, "SELECT pg_sleep($1)": 1}
    assert db.value("SELECT count(*) FROM wlm.query_log") < sent
