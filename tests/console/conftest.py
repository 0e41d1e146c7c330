"""The console in headless Chromium. Set CONSOLE_SCREENSHOTS to a folder to keep a picture of each test's last state."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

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


@pytest.fixture
def open_console(browser, request):
    """Opens a server's console. Any script error, or request to another host, fails the test."""
    faults = []

    def open_page(server):
        page = stack.enter_context(browser.new_page(viewport={"width": 1280, "height": 860}))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith((server.http_url, "data:")) or faults.append(sent.url))
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            stack.callback(page.screenshot, path=Path(folder, f"{request.node.name}.png"))
        page.goto(server.http_url)
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
    assert faults == []
