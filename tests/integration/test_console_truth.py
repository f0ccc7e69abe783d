"""In a browser: each figure, warning and outcome that the console shows is true."""

import http.client
import http.server
import json
import re
import signal
import threading

import psycopg
import pytest

from tests.harness import background, wait_until
from tests.integration.incidents import (
    POLICY,
    TOKEN,
    WITH_TOKEN,
    block_dashboards,
    hold_lock,
    read_behind_alter,
    state,
)

pytestmark = pytest.mark.heavy

PHONE = {"width": 360, "height": 700}
HOP = """
[[queue.rules]]
rule_name = "long"
predicate = ["query_execution_time > 1h"]
action = "hop"
hop_to = "dashboards"
"""
SLEEP = "SELECT pg_sleep(600)"


def queue(name, slots=10, more=""):
    return f'[[queue]]\nname = "{name}"\nquery_concurrency = {slots}\n{more}\n'


def labelled(*names):
    queues = [queue(name, more=f'application_name = ["{name}"]') for name in names]
    return f'http_token = "{TOKEN}"\n' + "".join(queues) + queue("rest")


@pytest.fixture
def visit(page, expect):
    def go(url):
        page.goto(f"{url}/#token={TOKEN}")
        expect(page.locator("#policy")).to_contain_text("slot")

    return go


def click(within, name):
    within.get_by_role("button", name=name, exact=True).first.click()


def start(proxy, sql=SLEEP, user="alice", **options):
    def live():
        seen = state(proxy)
        return seen["running_total"] + seen["waiting_total"]

    before = live()
    future = background(proxy.connect(user, **options).execute, sql)
    wait_until(lambda: live() > before)
    return future


def test_history_names_an_idle_transaction_and_blocks_a_fingerprint(proxy, db, page, expect, visit):
    db.install()
    p = proxy(POLICY)
    pid = block_dashboards(p, db)
    culprit = f"loader (nightly, pid {pid}, idle in transaction, connected directly)"
    visit(p.http_url)
    click(page, "History")
    expect(page.locator("#spells")).to_contain_text(culprit)
    click(page, "Simulate")
    expect(page.locator("#savings tbody")).to_contain_text("dashboards")

    page.set_viewport_size(PHONE)
    page.locator("#past-run-chart svg").tap()
    expect(page.locator("#past-run-chart .legend")).to_contain_text(re.compile(r"\d s.*at \d"))
    page.get_by_role("button", name="Look into").tap()
    expect(page.locator("#ranges [aria-pressed=true]")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    click(page, "Open one")
    expect(page.locator("#statement")).to_contain_text(culprit)
    assert "hunter2" not in page.content()

    click(page, "Block or route")
    selector = page.get_by_label("Selector").input_value()
    click(page, "Copy selector")
    expect(page.locator("#toast")).to_have_text("Copied the selector.")
    assert p.reload(POLICY.replace('user_group = ["bi"]', selector))
    page.get_by_label("Message").fill("Not now.")
    click(page, "Block")
    expect(page.locator("#toast")).to_contain_text("Blocked")
    with pytest.raises(psycopg.errors.QueryCanceled, match="Not now"):
        p.connect().execute("SELECT count(*) FROM sales")
    click(page, "Now")
    click(page.locator("#changes"), "Unblock")
    expect(page.locator("#changes")).to_be_hidden()
    p.connect().execute("SELECT count(*) FROM sales")
    assert p.metric("pgwlm_queries_total", queue="dashboards", outcome="completed") == 4


def test_every_head_of_a_lock_chain_shows_until_nobody_can_tell(
    proxy, db, tcp_relay, page, expect, visit
):
    network = tcp_relay(db.port)
    p = proxy(POLICY, via=network)
    holders = [hold_lock(db, user) for user in ("loader", "auditor")]
    stuck = read_behind_alter(p, db)
    visit(p.http_url)
    rows = page.locator("#blockers tbody tr")
    expect(rows).to_have_count(2)
    for user in ("loader", "auditor"):
        expect(rows.filter(has_text=user)).to_contain_text("nightlyidle in transaction")
    expect(rows.first).to_contain_text("UPDATE sales SET note = $1")

    network.refusing = True
    db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE application_name = 'pgwlm monitor'"
    )
    expect(page.locator("#problem")).to_contain_text("PostgreSQL can't be reached")
    expect(rows).to_have_count(0)
    expect(page.locator("#running tbody tr")).to_have_count(1)
    expect(page.locator("#findings .ok, #vitals .ok")).to_have_count(0)
    for each in holders:
        each.rollback()
    for each in stuck:
        each.result(20)


def test_a_stopped_server_and_a_refused_reload_stay_in_view(proxy, new_db, page, expect, visit):
    own = new_db()
    p = proxy(POLICY, db=own)
    page.set_viewport_size(PHONE)
    visit(p.http_url)
    assert not p.reload(POLICY + "slots = 'many'")
    own.cluster.stop()
    page.locator("#policy").scroll_into_view_if_needed()
    for words in ("A reload was refused", "PostgreSQL can't be reached"):
        expect(page.locator("#problem")).to_contain_text(words)
    expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
    expect(page.locator("#findings .ok, #vitals .ok")).to_have_count(0)


def test_a_hung_proxy_shows_and_forgetting_the_token_needs_no_answer(
    proxy, page, expect, visit, cleanup
):
    p = proxy(POLICY)
    start(p, f"{SLEEP}, 'classified'")
    visit(p.http_url)
    click(page, "Open")
    expect(page.locator("#statement")).to_contain_text("classified")
    page.route("**/cancel", lambda route: route.abort())
    click(page, "Cancel statement")
    expect(page.locator("#statement-dialog .error")).to_contain_text("pgwlm does not answer")
    page.keyboard.press("Escape")

    page.locator("#policy").scroll_into_view_if_needed()
    p.signal(signal.SIGSTOP)
    cleanup.callback(p.signal, signal.SIGCONT)
    try:
        expect(page.locator("#problem")).to_contain_text(re.compile(r"is from \d\d:\d\d:\d\d"))
        expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
        expect(page.locator("#vitals")).to_have_text("no fresh data")
        click(page, "Forget token")
        assert "classified" not in page.content()
    finally:
        p.signal(signal.SIGCONT)


def test_users_are_ranked_across_queues_and_p95_is_true(proxy, db, page, expect, visit):
    p = proxy(labelled(*"abcdefghi"))
    p.connect(application_name="i").execute("SELECT pg_sleep(1.1)")
    db.role("wide"), db.role("deep")
    for name in "aabbcc":
        start(p, user="wide", application_name=name)
    for _ in range(3):
        start(p, user="deep", application_name="d")
    visit(p.http_url)
    expect(page.locator("#findings")).to_contain_text("wide is using the server most")
    expect(page.locator("#load .user").first).to_contain_text("6 running")
    ran = p.metric("pgwlm_execution_seconds_sum", queue="i")
    expect(page.locator(".queue[data-key=i]")).to_contain_text(f"run {round(ran, 1):g} s")
    colours = page.locator(".queue").evaluate_all(
        "cards => cards.map(card => getComputedStyle(card).getPropertyValue('--colour'))"
    )
    assert len(set(colours)) == len(colours) == 10


def test_quick_traffic_has_users_and_a_frequent_rule_hides_no_abort(proxy, page, expect, visit):
    name = "returns_far_too_many_rows_for_us"
    rules = f"""
        [[queue.rules]]
        rule_name = "any"
        predicate = ["return_row_count > 0"]
        action = "log"
        [[queue.rules]]
        rule_name = "{name}"
        predicate = ["return_row_count > 5"]
        action = "abort"
    """
    p = proxy(POLICY + rules)
    connection = p.connect()
    with pytest.raises(psycopg.errors.QueryCanceled):
        connection.execute("SELECT generate_series(1, 1e7)")
    for _ in range(300):
        connection.execute("SELECT generate_series(1, 2)")
    visit(p.http_url)
    expect(page.locator("#load")).to_contain_text("alice")
    row = page.locator("#rule-actions tr", has_text="abort")
    expect(row).to_contain_text("return_row_count = 6 rows")
    assert row.get_by_text(name).evaluate("e => e.scrollWidth <= e.clientWidth")
    click(row, "Open")
    expect(page.locator("#statement")).to_contain_text("It was aborted")


def test_any_of_150_waiters_can_be_reached_and_rows_hold_still(proxy, new_db, page, expect, visit):
    p = proxy(POLICY, db=new_db({"max_connections": 200}))
    start(p)
    waiters = [p.connect() for _ in range(150)]
    for number, each in enumerate(waiters, 1):
        each.pgconn.send_query(f"{SLEEP}, 'waiter {number};'".encode())
        if number < 3:
            p.wait_for_metric("pgwlm_queue_waiting", number, queue="adhoc")
    visit(p.http_url)
    waiting, rows = page.locator("#waiting"), page.locator("#waiting tbody tr")
    expect(waiting).to_contain_text("1 to 50 of 150")

    rows.nth(1).hover()
    place, first = rows.nth(1).bounding_box(), state(p)["waiting"][0]["id"]
    expect(rows.first).to_contain_text(f"id {first}")
    p.get(f"/api/queries/{first}/cancel", WITH_TOKEN, b"")
    expect(rows.first).to_contain_text("left this list")
    assert rows.filter(has_text="waiter 2;").bounding_box()["y"] == pytest.approx(place["y"], abs=1)

    for shown in ("51 to 100", "101 to 149"):
        click(waiting, "Next")
        expect(waiting).to_contain_text(shown)
    expect(rows.last).to_contain_text("number 149 in line")
    page.get_by_label("Search").fill("WAITER 77;")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("waiter 77;")


def test_a_dialog_shows_all_of_a_statement_and_follows_it_to_its_end(
    proxy, gate, table, page, expect, visit
):
    p = proxy(POLICY)
    long = f"{gate.sql}, '{'x' * 4000}' AS the_end"
    gate.hold(p.connect(), long)
    connection = p.connect()

    def pipeline():
        with connection.pipeline():
            connection.execute("SELECT * FROM t")
            connection.execute("UPDATE t SET n = 1")

    piped = background(pipeline)
    visit(p.http_url)
    click(page.locator("#running"), "Open")
    expect(page.locator("#statement pre")).to_have_text(long)
    page.get_by_label("Priority").select_option("critical")
    click(page, "Set priority")
    expect(page.locator("#toast")).to_contain_text("priority critical")
    click(page.locator("#waiting"), "Open")
    expect(page.locator("#statement pre")).to_have_text("SELECT * FROM t; UPDATE t SET n = 1")
    gate.open()
    piped.result(20)
    expect(page.locator("#statement h2")).to_contain_text("completed")
    expect(page.get_by_role("button", name="Cancel statement")).to_have_count(0)


def test_a_double_tap_does_no_more_than_open_a_dialog(proxy, page, expect, visit):
    p = proxy(POLICY)
    start(p)
    page.set_viewport_size(PHONE)
    visit(p.http_url)
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    # Wherever the second tap lands. The clock stands still, so it is never late.
    page.clock.install()
    for opener, danger in (("Open", "Cancel statement"), ("Adjust", "Pause queue")):
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
        page.get_by_role("button", name=opener).first.tap()
        page.get_by_role("button", name=danger).tap(force=True)
        page.clock.resume()
        expect(page.get_by_role("button", name=danger)).to_be_enabled()
        click(page, "Close")
    assert sent == []


def test_moving_a_read_to_a_full_queue_warns_of_the_restart(proxy, db, page, expect, visit):
    p = proxy(POLICY + HOP)  # so that its reads can be restarted
    start(p, user=db.role("metabase", "bi"))
    hold_lock(db).execute("LOCK TABLE sales")
    start(p, "SELECT count(*) FROM sales")
    visit(p.http_url)
    click(page.locator("#running tr", has_text="alice"), "Open")
    expect(page.locator("#cautions")).to_contain_text("start again from the beginning")
    click(page, "Move")
    expect(page.locator("#toast")).to_contain_text("start again from the beginning")
    click(page.locator("#waiting"), "Open")
    expect(page.locator("[name=queue] option")).to_have_text(["superuser"])


def test_cancel_reports_the_true_outcome(proxy, table, page, expect, visit):
    p = proxy(POLICY)
    stubborn = start(
        p,
        "DO $$ BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN"
        " INSERT INTO t VALUES (1); END $$",
    )
    visit(p.http_url)
    click(page, "Open")
    click(page, "Cancel statement")
    expect(page.locator("#toast")).to_contain_text("it completed")
    stubborn.result(20)
    assert table() == 1


def test_a_cursor_can_be_cancelled_between_fetches(proxy, gate, page, expect, visit):
    p = proxy(POLICY)
    connection = p.connect(autocommit=False)
    connection.execute(f"DECLARE c CURSOR FOR SELECT {gate.call} FROM generate_series(1, 9)")
    fetch = gate.hold(connection, "FETCH 1 c")
    visit(p.http_url)
    click(page, "Open")
    gate.open()
    fetch.result(20)
    expect(page.locator("#statement")).to_contain_text("between fetches")
    click(page, "Cancel statement")
    expect(page.locator("#toast")).to_contain_text("next fetch")
    with pytest.raises(psycopg.errors.QueryCanceled, match="WLM operator"):
        connection.execute("FETCH 1 c")


def test_observe_mode_agrees_with_its_banner(proxy, gate, page, expect, visit):
    p = proxy(POLICY, "--observe")
    p.connect().execute("SELECT pg_sleep(0)")
    gate.hold(p.connect()), gate.hold(p.connect())
    visit(p.http_url)
    expect(page.locator("#observing")).to_contain_text("If you cancel a statement by hand")
    card = page.locator(".queue[data-key=adhoc]")
    expect(card).to_contain_text("1would wait")
    expect(card).to_contain_text("none held back")
    expect(card).not_to_contain_text("p95 wait")
    click(page, "Open")
    expect(page.locator("#cautions")).to_contain_text("Cancel really cancels")


def behind_prefix(port, cleanup):
    class ReverseProxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            inner = http.client.HTTPConnection("127.0.0.1", port)
            path = self.path.removeprefix("/ops/wlm") if "/ops/wlm/" in self.path else "/astray"
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            inner.request(self.command, path, body, headers)
            answer = inner.getresponse()
            self.send_response(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            inner.close()

        do_POST = do_GET

    outer = cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), ReverseProxy))
    threading.Thread(target=outer.serve_forever).start()
    cleanup.callback(outer.shutdown)
    return f"http://127.0.0.1:{outer.server_port}/ops/wlm"


def test_actions_in_a_fleet_and_behind_a_path_prefix(proxy, db, page, expect, visit, cleanup):
    db.install()
    near, far = (proxy(POLICY, "--fleet", "f") for _ in range(2))
    doomed = start(near)
    visit(behind_prefix(near.http_port, cleanup))
    click(page.locator("#running"), "Open")
    click(page, "Cancel statement")
    assert doomed.exception(20).sqlstate == "57014"

    card = page.locator(".queue[data-key=adhoc]")
    click(card, "Adjust")
    click(page, "Pause queue")
    far.wait_for_metric("pgwlm_queue_paused", 1, queue="adhoc")
    held = start(far, "SELECT pg_sleep(0), 'elsewhere'")
    click(page.locator("#changes"), "Resume")
    held.result(20)
    wait_until(lambda: len(json.loads(near.get("/api/report", WITH_TOKEN)[1])["statements"]) == 2)
    click(page, "History")
    expect(page.locator("#slowest tbody tr")).to_have_count(2)
