"""The fixtures of the tests that use a browser."""

import pytest

from tests.harness import require


@pytest.fixture(scope="module")
def playwright():
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    return sync_api


@pytest.fixture(scope="module")
def browser(playwright):
    # One made-up name resolves, to this machine, and no other does.
    hosts = "MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=require("chromium"),
            args=["--disable-gpu", "--disable-quic", f"--host-resolver-rules={hosts}"],
        )


@pytest.fixture
def expect(playwright):
    return playwright.expect


@pytest.fixture
def page(browser):
    with browser.new_context(has_touch=True) as context:
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []
