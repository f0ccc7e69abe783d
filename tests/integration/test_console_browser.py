"""The console in headless Chromium, on a real proxy."""

import http.server
import threading

import pytest

from tests.harness import background

pytestmark = pytest.mark.heavy

TOKEN = "sésame ouvre-toi"
MARKUP = "<img src=x onerror=alert(1)>"
POLICY = f"""
http_token = "{TOKEN}"

[[queue]]
name = "dashboards"
user_group = ["bi"]
query_concurrency = 4

[[queue]]
name = "adhoc"
query_concurrency = 1

[[queue.rules]]
rule_name = "slow"
predicate = ["query_execution_time > 10ms"]
action = "log"
"""


@pytest.fixture
def busy(proxy, db, gate):
    """A proxy with dashboards running all the time, and its ad hoc queue full."""
    p = proxy(POLICY)
    connection, finished = p.connect(db.role("metabase", "bi")), threading.Event()

    def dashboards():
        while not finished.is_set():
            connection.execute("SELECT pg_sleep(0.02)")

    load = background(dashboards)
    gate.hold(p.connect())
    yield p
    finished.set()
    load.result(20)


def unlock(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.get_by_role("button", name="Unlock").click()


def test_an_operator_sees_a_waiter_and_cancels_it(busy, db, page, expect):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(busy.http_url)
    page.get_by_role("button", name="Enter token").click()
    unlock(page, TOKEN)
    expect(page.locator("#policy")).to_contain_text("slow: log if")
    expect(page.locator("#waiting")).to_contain_text("Nothing is waiting.")
    expect(page.locator("#server")).to_contain_text("2 in use, 0 free and 0 pinned")

    user = db.role("<b>eve</b>")
    sql = f"/* note='{MARKUP}' */ SELECT pg_sleep(0), '<script>alert(1)</script>'"
    waiter = background(busy.connect(user, application_name=MARKUP).execute, sql)
    row = page.locator("#waiting tbody tr")
    expect(row.locator(".sql")).to_have_text(sql.partition("*/")[2])
    expect(row.locator(".who")).to_contain_text(user + MARKUP)
    expect(row.locator(".tag")).to_have_text(f"note {MARKUP}")
    expect(page.locator("#findings")).to_contain_text("adhoc has 1 statement waiting")

    row.get_by_role("button", name="Open").click()
    expect(page.locator("#statement pre")).to_have_text(sql)
    assert page.locator("main, dialog").locator("img, script, td b").count() == 0
    page.get_by_label("Priority").select_option("high")
    page.get_by_role("button", name="Set priority").click()
    expect(row).to_contain_text("high priority")
    row.get_by_role("button", name="Open").click()
    page.get_by_role("button", name="Cancel statement").click()
    assert waiter.exception(20).sqlstate == "57014"
    expect(row).to_have_count(0)

    adhoc = page.locator(".queue[data-key=adhoc]")
    adhoc.get_by_role("button", name="Adjust").click()
    page.get_by_label("Slots").fill("3")
    page.get_by_role("button", name="Resize").click()
    expect(adhoc).to_contain_text("of 3 slots")
    adhoc.get_by_role("button", name="Adjust").click()
    page.get_by_role("button", name="Pause queue").click()
    expect(adhoc).to_contain_text("paused")
    page.locator("#running tr", has_text="alice").get_by_role("button", name="Open").click()
    page.get_by_role("button", name="Move").click()
    busy.wait_for_metric("pgwlm_queue_running", 0, queue="adhoc")

    expect(page.locator("#load")).to_contain_text("metabase")
    expect(page.locator("#run-chart .legend")).to_contain_text("dashboards")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert [url for url in requested if not url.startswith(busy.http_url) or "token" in url] == []


def test_the_logged_link_opens_the_console(proxy, page, expect):
    p = proxy("", "--observe")
    page.goto(p.wait_for_log(r"console at (\S+)")[1])
    expect(page.get_by_role("button", name="Forget token")).to_be_visible()
    expect(page.get_by_text("Observe mode.", exact=True)).to_be_visible()
    assert page.url == f"{p.http_url}/"
    p.stop()
    expect(page.locator("#problem")).to_contain_text("does not answer")


def test_without_the_token_there_is_no_sql_and_no_action(busy, page, expect):
    page.goto(f"{busy.http_url}/#token=wrong")
    expect(page.locator("#token-dialog")).to_contain_text("That token is wrong")
    page.keyboard.press("Escape")
    page.locator("#running tr", has_text="alice").get_by_role("button", name="Open").click()
    expect(page.locator("#statement")).to_contain_text("SQL and actions need the token.")
    assert "pg_advisory" not in page.content()
    for name in ("Cancel statement", "Adjust"):
        expect(page.get_by_role("button", name=name)).to_have_count(0)


class BlankPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def test_a_page_from_another_origin_can_neither_act_nor_read(proxy, page, expect, cleanup):
    p = proxy(POLICY.replace(TOKEN, "known"))
    page.goto(f"{p.http_url}/#token=known")
    expect(page.get_by_role("button", name="Forget token")).to_be_visible()

    other = cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage))
    background(other.serve_forever)
    cleanup.callback(other.shutdown)
    page.goto(f"http://127.0.0.1:{other.server_port}/")
    attempt = "([url, options]) => fetch(url, options).then(r => r.status, () => 'blocked')"
    pause = f"{p.http_url}/api/queues/adhoc/pause"
    for request in (
        [f"{p.http_url}/api/state", {}],
        [f"{p.http_url}/metrics", {}],
        [pause, {"method": "POST", "mode": "no-cors", "credentials": "include"}],
        [pause, {"method": "POST", "headers": {"Authorization": "Bearer known"}}],
    ):
        assert page.evaluate(attempt, request) == "blocked"

    # After DNS rebinding, the proxy is the page's own origin.
    page.goto(f"http://rebound.test:{p.http_port}/")
    for path in ("/api/state", "/api/history", "/metrics"):
        assert page.evaluate(attempt, [path, {}]) == 401
    assert page.evaluate(attempt, ["/api/queues/adhoc/pause", {"method": "POST"}]) == 401
    assert p.metric("pgwlm_queue_paused") == 0
