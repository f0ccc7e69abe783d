"""The console's JSON API and `pgwlm status`, on a real proxy."""

import json
import signal
import socket
import subprocess

from rich.console import Console

from pgwlm.cli.sandbox.proxy import DIRECT_HTTP, PGWLM
from pgwlm.cli.status_view import fitted_picture
from tests.harness import background, run_pgwlm, wait_until

TOKEN = "open-sesame"
WITH_TOKEN = {"Authorization": f"Bearer {TOKEN}"}
POLICY = f"""
http_token = "{TOKEN}"
sample_interval = "50ms"

[[queue]]
name = "spare {{a/b}}"
query_group = ["spare"]
query_concurrency = 2

[[queue]]
name = "adhoc"
query_concurrency = 1

[[queue.rules]]
rule_name = "slow"
predicate = ["query_execution_time > 10ms"]
action = "log"
"""


def state(proxy, query="", headers=WITH_TOKEN):
    status, text = proxy.get(f"/api/state{query}", headers)
    assert status == 200, text
    return json.loads(text)


def act(proxy, path, headers=WITH_TOKEN, **body):
    status, text = proxy.get(f"/api/{path}", headers, json.dumps(body).encode())
    return status, json.loads(text)


def wait_in_line(proxy, sql, **options):
    before = state(proxy)["waiting_total"]
    future = background(proxy.connect(**options).execute, sql)
    wait_until(lambda: state(proxy)["waiting_total"] > before)
    return future


def test_the_picture_and_what_the_token_guards(proxy, gate):
    p = proxy(POLICY)
    gate.hold(p.connect(), f"/* team='classified' */ {gate.sql}")
    sql = "/* user='classified' */ ALTER ROLE alice PASSWORD 'hunter2' -- classified"
    wait_in_line(p, sql, application_name="classified")
    seen = wait_until(lambda: (now := state(p))["rule_actions"] and now["blockers"] and now)

    (running,), (waiting,) = seen["running"], seen["waiting"]
    assert (running["pid"], running["tags"]["team"]) == (gate.held()[0], "classified")
    assert (waiting["user"], waiting["position"]) == ("alice", 1)
    assert waiting["reason"] == "no other queue matches"
    assert "ALTER ROLE alice PASSWORD" in waiting["sql"]
    assert "hunter2" not in json.dumps(seen)
    assert [(each["rule"], each["id"]) for each in seen["rule_actions"]] == [
        ("slow", running["id"])
    ]
    adhoc = seen["queues"][1]
    assert [adhoc[key] for key in ("slots", "running", "waiting")] == [1, 1, 1]
    assert state(p, "?user=bob")["running"] == state(p, "?queue=other")["waiting"] == []
    policy = json.loads(p.get("/api/policy", WITH_TOKEN)[1])
    assert [queue["query_concurrency"] for queue in policy["queues"]] == [2, 1]
    assert "adhoc: 1 slot" in policy["summary"]

    anonymous = state(p, f"?token={TOKEN}", headers={})
    assert (anonymous["authorized"], anonymous["waiting_total"]) == (False, 1)
    for text in (json.dumps(anonymous), p.get("/metrics")[1], p.get("/api/history")[1]):
        assert "classified" not in text
        assert "ALTER ROLE" not in text
    assert "alice" not in p.get("/metrics")[1]
    assert p.get("/api/policy")[0] == 401

    refusals = [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer \xe9"}, 401),
        ({"Cookie": f"token={TOKEN}"}, 401),
        ({**WITH_TOKEN, "Origin": "http://elsewhere.example"}, 403),
        ({**WITH_TOKEN, "Origin": "null"}, 403),
        ({**WITH_TOKEN, "Sec-Fetch-Site": "same-site"}, 403),
    ]
    for headers, status in refusals:
        assert act(p, f"queries/{waiting['id']}/cancel", headers)[0] == status, headers
        assert act(p, "queues/adhoc/pause", headers)[0] == status, headers
    assert (p.waiting("adhoc"), p.metric("pgwlm_queue_paused")) == (1, 0)

    rebound = {"Host": "rebound.example:9439", "Accept-Language": ""}
    for path in ("/api/state", "/api/history", "/metrics"):
        assert p.get(path, rebound)[0] == 401
        assert p.get(path, rebound | WITH_TOKEN)[0] == 200
    assert p.get("/metrics", {"Host": "pgwlm.internal:9439"})[0] == 200
    for host in ("localhost:1", "[::1]:9439", "127.0.0.1"):
        assert p.get("/api/state", {"Host": host})[0] == 200
    with DIRECT_HTTP.open(p.http_url) as page:
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert b"static/console.js" in page.read()
    assert [p.get(f"/static/{name}")[0] for name in ("console.js", "..%2Faccess.py")] == [200, 404]
    assert TOKEN not in p.log()


def test_cancel_reprioritise_and_move(proxy, gate):
    p = proxy(POLICY)
    holder = gate.hold(p.connect())
    doomed, moved = (wait_in_line(p, f"SELECT pg_sleep(0), {n}") for n in (1, 2))
    first, second = (row["id"] for row in state(p)["waiting"])

    assert act(p, f"queries/{second}/priority", priority="Highest")[0] == 200
    assert [row["id"] for row in state(p)["waiting"]] == [second, first]
    assert act(p, f"queries/{second}/hop", queue="spare {a/b}")[0] == 200
    assert moved.result(20).fetchone()[1] == 2

    mistakes = [
        (f"queries/{first}/hop", {"queue": "nowhere"}, 400, "there is no queue"),
        (f"queries/{first}/hop", {}, 400, '"queue"'),
        (f"queries/{first}/priority", {"priority": "nan"}, 400, "lowest"),
        (f"queries/{second}/cancel", {}, 404, "not running or waiting"),
        ("queues/adhoc/resize", {"slots": 0}, 400, "from 1 to"),
        ("queues/adhoc/resize", {"slots": 1.5}, 400, "whole number"),
        ("queues/nowhere/pause", {}, 404, "adhoc"),
    ]
    for path, body, status, words in mistakes:
        answer = act(p, path, **body)
        assert (answer[0], words in answer[1]["error"]) == (status, True), answer
    assert p.get("/api/queues/adhoc/resize", WITH_TOKEN, b"\xff[")[0] == 400

    for future, query_id in ((doomed, first), (holder, state(p)["running"][0]["id"])):
        assert act(p, f"queries/{query_id}/cancel")[0] == 200
        assert future.exception(20).sqlstate == "57014"
        assert f"operator at 127.0.0.1 cancelled query {query_id} " in p.log()
    assert p.log().count("operator at 127.0.0.1") == 4


def test_pause_and_resize_last_until_they_are_cleared(proxy, gate):
    p = proxy(POLICY)
    assert act(p, "queues/adhoc/pause")[0] == 200
    held = wait_in_line(p, "SELECT pg_sleep(0)")
    assert state(p)["findings"][0]["text"] == "adhoc is paused, with 1 statement waiting."
    assert act(p, "queues/adhoc/resume")[0] == 200
    held.result(20)

    gate.hold(p.connect())
    held = wait_in_line(p, "SELECT pg_sleep(0)")
    assert act(p, "queues/adhoc/resize", slots="2")[0] == 200
    held.result(20)
    assert act(p, "queues/spare%20%7Ba%2Fb%7D/pause")[0] == 200
    spare, adhoc, *_ = state(p)["queues"]
    assert (spare["paused"], adhoc["resized"]) == (True, True)
    assert p.reload()
    spare, adhoc, *_ = state(p)["queues"]
    assert (spare["paused"], adhoc["resized"]) == (True, True)
    act(p, "queues/spare%20%7Ba%2Fb%7D/resume"), act(p, "queues/adhoc/restore")
    spare, adhoc, *_ = state(p)["queues"]
    assert (spare["paused"], adhoc["resized"], adhoc["slots"]) == (False, False, 1)


def test_an_idle_transaction_is_named_as_the_cause(proxy, db):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(POLICY)
    holder = p.connect(db.role("loader"), autocommit=False)
    holder.execute("LOCK TABLE t")
    reader = background(p.connect().execute, "SELECT * FROM t")
    seen = wait_until(lambda: (now := state(p))["blockers"] and now)
    pid = holder.info.backend_pid
    assert seen["findings"][0]["text"] == (
        f"loader (pid {pid}, idle in transaction) holds a lock that blocks 1 statement in adhoc."
    )
    assert (seen["blockers"][0]["sql"], seen["running"][0]["blocked_by"]) == ("LOCK TABLE t", [pid])
    holder.rollback()
    reader.result(20)


def test_observe_mode_says_what_would_have_happened(proxy, gate):
    p = proxy(POLICY.replace('"log"', '"abort"'), "--observe")
    gate.hold(p.connect())
    gate.hold(p.connect())
    seen = wait_until(lambda: len((now := state(p))["rule_actions"]) == 2 and now)
    assert (seen["observe"], seen["queues"][1]["would_wait"]) == (True, 1)
    assert {(row["action"], row["observed"]) for row in seen["rule_actions"]} == {("abort", True)}
    assert act(p, "queues/adhoc/pause")[0] == 400
    shown = run_pgwlm("status", "--http", p.http_url, env={"COLUMNS": "150"}, check=True).stdout
    for words in ("OBSERVE MODE", "1 statement now running would have waited", "would abort"):
        assert words in shown


def test_a_tag_is_guarded_wherever_it_is_quoted(proxy, gate):
    p = proxy(POLICY, "--observe")
    gate.hold(
        p.connect(), f"/* wlm_query_slot_count='classified', user='password=hunter2' */ {gate.sql}"
    )
    seen = json.dumps(state(p))
    assert 'wlm_query_slot_count \\"classified\\" is not a number' in seen
    assert "hunter2" not in seen
    assert "classified" not in json.dumps(state(p, headers={}))


def test_watching_in_a_small_terminal_shows_every_list(proxy, gate):
    p = proxy(POLICY)
    gate.hold(p.connect())
    for _ in range(6):
        wait_in_line(p, "SELECT pg_sleep(0)")
    seen = wait_until(lambda: (now := state(p))["rule_actions"] and now)
    for height, waiters in ((24, "Waiting ("), (60, "Waiting (6)")):
        terminal = Console(width=80, height=height, color_system=None)
        with terminal.capture() as shown:
            terminal.print(fitted_picture(seen, terminal))
        assert len(shown.get().splitlines()) <= height
        for words in ("Running (1)", waiters, "Recent rule actions"):
            assert words in shown.get()
    gate.open()


def test_a_generated_token_is_logged_once_and_settings_reload(proxy):
    p = proxy(POLICY.replace("http_token", "#"))
    link, token = p.wait_for_log(r"console at (\S+#token=(\S+))").groups()
    assert p.reload()
    assert p.log().count(token) == 1
    assert json.loads(run_pgwlm("status", "--json", "--http", link, check=True).stdout)[
        "authorized"
    ]

    assert p.reload(POLICY)
    assert state(p)["authorized"]
    assert p.get("/api/state", {"Authorization": f"Bearer {token}"})[0] == 401


def test_status(proxy, gate, cleanup):
    p = proxy(POLICY)
    gate.hold(p.connect())
    waiter = wait_in_line(p, "SELECT pg_sleep(0), '[bold]\x1b[2J'")
    env = {"PGWLM_HTTP": f"127.0.0.1:{p.http_port}", "COLUMNS": "120"}

    shown = run_pgwlm("status", "--config", p.config_path, env=env, check=True).stdout
    assert "Waiting (1)" in shown
    assert "SELECT pg_sleep(0), '[bold]?[2J'" in shown
    anonymous = run_pgwlm("status", env=env, check=True).stdout
    assert ("Waiting (1)" in anonymous, "pg_sleep" in anonymous) == (True, False)

    # A run in a shell's background ignores SIGINT, and the child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    cleanup.callback(signal.signal, signal.SIGINT, before)
    command = [*PGWLM, "status", "--watch", "--json"]
    watch = cleanup.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
    cleanup.callback(watch.kill)
    assert json.loads(watch.stdout.readline())["waiting_total"] == 1
    gate.open()
    waiter.result(20)
    wait_until(lambda: json.loads(watch.stdout.readline())["waiting_total"] == 0)
    watch.send_signal(signal.SIGINT)
    assert watch.wait(20) == 0

    unused = cleanup.enter_context(socket.socket())
    unused.bind(("127.0.0.1", 0))
    for mistake, words in (
        ({"PGWLM_HTTP_TOKEN": "wrong"}, "The token is wrong"),
        ({"PGWLM_HTTP": str(unused.getsockname()[1])}, "Is `pgwlm serve` running?"),
    ):
        failed = run_pgwlm("status", env=env | mistake)
        assert (failed.returncode, words in failed.stderr) == (1, True), failed.stderr
    misspelt = run_pgwlm("status", "--queue", "ad-hoc", env=env)
    assert (misspelt.returncode, "adhoc" in misspelt.stderr) == (1, True)
