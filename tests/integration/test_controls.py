"""An operator's controls, through real clients: refusals, blocks, budgets, schedules, webhook."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.sql.classify import classify
from tests.harness import CONTROL_ROLE, PASSWORD, background, wait_until, wire
from tests.harness.policy import rule
from tests.harness.programs import run_pgwlm
from tests.integration.monitoring import firings, watched

TOKEN = {"PGWLM_HTTP_TOKEN": "secret"}
CHART = "SELECT count(*) FROM t WHERE n > 1"
FINGERPRINT = str(classify(CHART.encode()).fingerprint)
HOURLY = 'window = "1h"\nmessage = "Ask in #data."'


def refused(connection, sql):
    with pytest.raises(psycopg.errors.QueryCanceled) as error:
        connection.execute(sql)
    return error.value.diag


def post(p, path, **body):
    status, text = p.get(path, {"Authorization": "Bearer secret"}, json.dumps(body).encode())
    return status, json.loads(text)


def command(p, *arguments):
    return run_pgwlm(*arguments, "--http", f"{p.http_url}/#token=secret")


def is_blocked(connection):
    try:
        connection.execute(CHART)
    except psycopg.errors.QueryCanceled:
        return True
    return False


def test_a_block_stops_what_runs_and_refuses_the_rest_until_it_is_lifted(db, proxy, table):
    p = proxy(watched(), env=TOKEN)
    alice, locker = p.connect(), db.connect("postgres", autocommit=False)
    locker.execute("LOCK t")
    running = background(refused, p.connect(), CHART)
    wait_until(lambda: db.active(CHART))

    done = command(p, "block", FINGERPRINT, "--for", "1h", "--message", "Being fixed.")
    assert f"Blocked fingerprint {FINGERPRINT} for 1 h" in done.stdout
    assert "only this process knows" in done.stdout
    assert "an operator has blocked" in running.result(20).message_primary
    locker.rollback()
    error = refused(alice, "/* chart 7 */ select COUNT(*) from t where n > 99")
    assert error.message_hint == "Being fixed." and FINGERPRINT in error.message_detail
    insert, chart = wire.extended("INSERT INTO t VALUES (1)"), wire.extended(CHART)
    for pipeline in (insert + chart, chart + insert, chart * 3):
        assert FINGERPRINT in p.wire().exchange(pipeline + wire.SYNC).error["D"]
    assert alice.execute("SELECT count(*) FROM t").fetchone() == (0,)
    assert p.reload(watched() + "user_concurrency = 3") and is_blocked(alice)

    assert command(p, "unblock", FINGERPRINT).returncode == 0 and not is_blocked(alice)
    assert "is not blocked" in command(p, "unblock", FINGERPRINT).stderr
    assert "expected a fingerprint" in command(p, "block", "1e18").stderr
    assert "for: expected seconds" in command(p, "block", FINGERPRINT, "--for", "soon").stderr
    assert p.get(f"/api/blocks/{FINGERPRINT}/block", data=b"{}")[0] == 401


@pytest.mark.parametrize("arguments", [["status"], ["block", "7"], ["unblock", "7"]])
def test_the_commands_find_the_proxy_alike(tmp_path, arguments):
    assert "the console link" in " ".join(run_pgwlm(*arguments, "--help").stdout.split())
    assert "gone.toml" in run_pgwlm(*arguments, "--config", tmp_path / "gone.toml").stderr


def test_renaming_a_paused_queue_is_warned_of(proxy):
    p = proxy(watched(), env=TOKEN)
    assert post(p, "/api/queues/q/pause")[0] == 200
    assert p.reload(watched() + "user_concurrency = 3") and "no effect" not in p.log()
    assert p.reload(watched().replace('"q"', '"new"'))
    assert 'WARNING Queue "q" is paused, which now has no effect' in p.log()


def test_changes_reach_the_fleet_and_outlast_reloads_and_restarts(db, proxy, table):
    db.install()
    first, second = (proxy(watched(), "--fleet", "f", env=TOKEN) for _ in range(2))
    first.connect().execute(CHART)
    history = "SELECT fingerprint::text FROM svv_wlm_query_history WHERE querytxt LIKE '%FROM t W%'"
    assert first.connect().execute(history).fetchone() == (FINGERPRINT,)
    assert post(first, f"/api/blocks/{FINGERPRINT}/block")[1]["stored"]
    assert post(first, "/api/queues/q/resize", slots=3)[0] == 200
    assert post(first, "/api/queues/q/pause")[0] == 200
    second.wait_for_metric("pgwlm_queue_paused", 1, queue="q")
    assert is_blocked(second.connect())
    assert second.reload(watched() + "max_waiting = 9")
    assert second.metric("pgwlm_queue_paused", queue="q") == 1
    first.config_path.write_text('fleet = "f"\n' + watched())
    upstream = connection_url(db.port, CONTROL_ROLE, db.name, PASSWORD)
    checked = run_pgwlm("check", first.config_path, "--upstream", upstream)
    assert 'Queue "q" is paused (by operator at 127.0.0.1, ' in checked.stdout
    first.stop(), second.stop()

    third = proxy(watched(), "--fleet", "f", env=TOKEN)
    third.wait_for_metric("pgwlm_queue_slots", 3, queue="q")
    assert is_blocked(third.connect())
    waiter = background(third.connect().execute, "SELECT * FROM t")
    wait_until(lambda: third.waiting("q"))
    post(third, "/api/queues/q/resume"), post(third, "/api/queues/q/restore")
    assert waiter.result(20) and third.metric("pgwlm_queue_slots", queue="q") == 10
    assert db.rows("SELECT kind FROM wlm.changes") == [("block",)]


def test_a_fingerprint_selects_a_queue_and_an_unlimited_queue_never_waits(proxy, table, gate):
    p = proxy(f"""
        [[queue]]
        name = "throttled"
        fingerprint = [{FINGERPRINT}]
        query_concurrency = 1
        max_waiting = 0
        [[queue]]
        name = "migrations"
        query_concurrency = "unlimited"
    """)
    held = [gate.hold(p.connect()) for _ in range(8)]
    p.connect().execute(CHART)
    assert p.running("migrations") == 8
    assert p.metric("pgwlm_queries_total", queue="throttled") == 1
    gate.open()
    assert all(each.result(20) for each in held)


def test_a_running_statement_counts_against_its_users_budget(db, proxy, table):
    db.role("bob")
    p = proxy(watched(rule("hourly", "abort", "user_execution_time > 0.5", extra=HOURLY)))
    alice = p.connect()
    error = refused(alice, "SELECT pg_sleep(60)")
    assert "in the last 1 h. The limit is 500 ms." in error.message_detail
    assert error.message_hint == "Ask in #data."
    refused(alice, "INSERT INTO t VALUES (1)")
    assert table() == 0 and alice.execute("SELECT 1").fetchone()
    assert p.connect("bob").execute(CHART).fetchone()


def test_each_tenants_budget_adds_up_over_a_fleet_and_a_restart(db, proxy, table):
    db.install()
    db.role("bob")
    policy = watched(
        'fair_by = "tenant"\n', rule("n", "refuse", "user_query_count > 3", extra=HOURLY)
    )
    first, second = (proxy(policy, "--fleet", "f") for _ in range(2))
    left = "SELECT tenant, used, remaining FROM svv_wlm_budgets WHERE used > 0 ORDER BY 1"
    acme, other = (f"/* tenant='{name}' */ {CHART}" for name in ("acme", "other"))
    for p, sql in ((first, acme), (first, other), (second, acme), (second, acme)):
        p.connect().execute(sql)
    totals, alice = [("acme", 3, 0), ("other", 1, 2)], first.connect()
    wait_until(lambda: alice.execute(left).fetchall() == totals, "the totals")
    alice.execute(left)  # which has this proxy read the other's part
    assert "make 4 statements" in refused(alice, acme).message_detail
    assert first.connect("bob").execute(left).fetchall() == []
    first.disconnect_all(), second.disconnect_all()
    first.stop(), second.stop()

    alice = proxy(policy, "--fleet", "f").connect()
    wait_until(lambda: alice.execute(left).fetchall() == totals, "the totals")
    refused(alice, acme)
    assert alice.execute(other).fetchone()


def test_a_schedule_sets_the_slots_by_the_clock_of_its_time_zone(proxy, gate):
    there = datetime.now(UTC) + timedelta(hours=9)
    start, end = (f"{there + timedelta(hours=hours):%H:%M}" for hours in (-1, 1))
    policy = '[[queue]]\nname = "q"\nquery_concurrency = 1\n[[queue.schedule]]\n'
    policy += f'from = "{start}"\nto = "{end}"\nquery_concurrency = 2\n'
    p = proxy('timezone = "UTC"\n' + policy)
    gate.hold(p.connect())
    background(p.connect().execute, gate.sql)
    wait_until(lambda: p.waiting("q"))
    assert p.reload('timezone = "asia/tokyo"\n' + policy)
    gate.wait(2)
    gate.open()


def test_in_observe_mode_the_controls_only_say_what_they_would_do(proxy, table):
    rules = rule("n", "refuse", "user_query_count > 0", extra=HOURLY)
    p = proxy(watched(rules), "--observe", env=TOKEN)
    assert "only observed" in post(p, f"/api/blocks/{FINGERPRINT}/block")[1]["done"]
    assert p.connect().execute(CHART).fetchone() == (0,)
    said = [line for line in p.settled_log().splitlines() if "would have acted" in line]
    assert len(said) == 2 and all('action="refuse"' in line for line in said)
    assert firings(p, "block") == firings(p, "n") == 1


@pytest.mark.parametrize("limit", ["tenant", "schedule", "resize"])
def test_in_observe_mode_a_limit_on_slots_only_marks_who_would_wait(proxy, gate, limit):
    start, end = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}" for hours in (-1, 1))
    keys = {
        "tenant": 'fair_by = "tenant"\nuser_concurrency = 1',
        "schedule": f'[[queue.schedule]]\nfrom = "{start}"\nto = "{end}"\nquery_concurrency = 2',
    }
    queue = 'timezone = "UTC"\n[[queue]]\nname = "q"\nquery_concurrency = 9\n'
    p = proxy(queue + keys.get(limit, ""), "--observe", env=TOKEN)
    if limit == "resize":
        assert post(p, "/api/queues/q/resize", slots=2)[0] == 200
    for name in "aba":
        gate.hold(p.connect(), f"/* tenant='{name}' */ {gate.sql}")
    shown = {each["name"]: each for each in json.loads(p.get("/api/state")[1])["queues"]}
    assert shown["q"]["would_wait"] == 1
    assert "only observed" in str(post(p, "/api/queues/q/pause"))
    gate.open()


@pytest.fixture
def hook(cleanup):
    """A webhook that answers with `status`, once `answer` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.answer.wait()
            self.send_response(server.status)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.answer, server.status = [], threading.Event(), 200
    server.env = {"PGWLM_WEBHOOK": f"http://127.0.0.1:{server.server_port}/T0/hush"}
    background(server.serve_forever, 0.05)
    for step in (server.server_close, server.shutdown, server.answer.set):
        cleanup.callback(step)
    return server


def test_a_stuck_webhook_holds_nobody_up_loses_nothing_and_pings_nobody(db, proxy, table, hook):
    name = "<!channel> @here `x`"
    db.role(name)
    rules = rule("closed", "refuse", "user_query_count > 0", extra=HOURLY)
    p = proxy(watched(rules), env=hook.env)
    client = p.connect(name)
    refused(client, CHART)
    wait_until(lambda: hook.posts)
    for _ in range(49):
        refused(client, CHART)
    hook.status = 500
    hook.answer.set()
    p.wait_for_metric("pgwlm_webhook_failures_total", 1)
    hook.status = 200
    p.disconnect_all()
    p.stop()
    _, last = hook.posts
    assert last["text"].startswith("pgwlm refused 50 statements in queue `q`, by rule `closed`")
    assert "`&lt;!channel&gt; @\u200bhere 'x'`" in last["text"] and "FROM t" not in last["text"]
    assert "status 500" in p.log() and "hush" not in p.log()


def test_the_webhook_hears_of_aborts_full_queues_and_rules_that_ask(proxy, table, gate, hook):
    hook.answer.set()
    p = proxy(
        '[[queue]]\nname = "q"\nquery_concurrency = 1\nmax_waiting = 0\n'
        + rule("told", "log", "return_row_count > 1", extra="notify = true")
        + rule("untold", "log", "return_row_count > 1")
        + rule("trial", "abort", "return_row_count > 2", extra="observe = true")
        + rule("big", "abort", "return_row_count > 5"),
        env=hook.env,
    )
    held = gate.hold(p.connect())
    with pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
        p.connect().execute(CHART)
    gate.open()
    held.result(20)
    refused(p.connect(), "SELECT generate_series(1, 9)")
    p.disconnect_all()
    p.stop()
    lines = [line for each in hook.posts for line in each["text"].splitlines()]
    assert {line.partition(" (")[0] for line in lines} == {
        "pgwlm refused 1 statement in queue `q`, by its limits",
        "pgwlm logged 1 statement in queue `q`, by rule `told`",
        "pgwlm would have aborted 1 statement in queue `q`, by rule `trial`",
        "pgwlm aborted 1 statement in queue `q`, by rule `big`",
    }


def test_tenants_of_one_login_take_turns_and_have_caps_of_their_own(db, proxy, gate):
    db.execute("CREATE TABLE t (id serial, who text)")
    db.execute("GRANT ALL ON t_id_seq TO PUBLIC")
    keys = 'fair_by = "Tenant"\nuser_concurrency = 1\n'
    p = proxy(watched(keys))
    held = [gate.hold(p.connect(), f"/* tenant='{name}' */ {gate.sql}") for name in "ab"]
    held.append(background(p.connect().execute, f"/* tenant='a' */ {gate.sql}"))
    wait_until(lambda: p.waiting("q") == 1)
    assert p.reload(watched(keys).replace("= 10", "= 1").replace("user_concurrency = 1", ""))
    for count, name in enumerate("cccd", 2):
        sql = f"/* tenant='{name}' */ INSERT INTO t (who) VALUES ('{name}')"
        held.append(background(p.connect().execute, sql))
        p.wait_for_metric("pgwlm_queue_waiting", count, queue="q")
    gate.open()
    assert all(each.result(20) for each in held)
    assert db.value("SELECT string_agg(who, '' ORDER BY id) FROM t") == "cdcc"


@pytest.mark.parametrize("passes", [True, False])
def test_one_queue_can_keep_its_reads_out_of_the_short_lane(proxy, table, gate, passes):
    queue = f'[[queue]]\nname = "q"\nquery_concurrency = 1\nshort_query_queue = {passes:d}'
    p = proxy(f"short_query_queue = true\n{queue}\nmax_queue_time = '1s'")
    client = p.connect()
    for _ in range(5):
        client.execute(CHART)
    gate.hold(p.connect())
    assert client.execute("SELECT 1").fetchone() and is_blocked(client) != passes
    gate.open()
