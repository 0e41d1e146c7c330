"""The console in headless Chromium. Set CONSOLE_SCREENSHOTS to a folder to keep a picture of each test's last state."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from console.actions import A, B

DESKTOP = {"viewport": {"width": 1280, "height": 860}}
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextlib.contextmanager
def watched(page, server, test):
    """Loads a server's console. Any script error, or request to another host, fails the test."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda sent: sent.url.startswith((server.http_url, "data:", "blob:")) or faults.append(sent.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(server.http_url)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, re.sub(r"\W+", "_", test.name) + ".png"))
    page.evaluate("localStorage.clear(); sessionStorage.clear()")
    assert faults == []


@pytest.fixture
def open_console(browser, request):
    """Opens a server's console in a tab of its own."""

    def open_page(server, **device):
        page = stack.enter_context(browser.new_page(**DESKTOP | device))
        return stack.enter_context(watched(page, server, request.node))

    with contextlib.ExitStack() as stack:
        yield open_page


@pytest.fixture(scope="module")
def shared_tab(browser):
    return browser.new_page(**DESKTOP)


@pytest.fixture
def page(shared_tab, server, request):
    """The console, freshly loaded. A new tab for each test would take longer than most tests do."""
    with watched(shared_tab, server, request.node):
        yield shared_tab


@pytest.fixture
def phone(open_console, server):
    return open_console(server, viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)


@pytest.fixture
def matrices(db):
    """The tables a(i, k, v) and b(k, j, v)."""
    db.upload("a", A, dims=("i", "k"), mode="replace")
    db.upload("b", B, dims=("k", "j"), mode="replace")
