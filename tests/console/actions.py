"""What a user does in the console, and the data that its tests share."""

import numpy as np
from playwright.sync_api import expect

A = np.arange(12.0).reshape(3, 4)
B = np.arange(20.0).reshape(4, 5)
PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j ORDER BY i, j"
LONG = "SELECT sum(hash(range)) FROM range(100_000_000_000)"


def settle(page):
    page.wait_for_selector("#run[aria-disabled=false]")


def press(page, button, sql=None):
    if sql is not None:
        page.fill("#sql", sql)
    page.click(f"#{button}")
    settle(page)


def run(page, sql):
    """By keyboard, which is quicker than a click."""
    page.fill("#sql", sql)
    page.keyboard.press("Control+Enter")
    settle(page)


def show(page, tab):
    page.get_by_role("tab", name=tab, exact=True).click()
    return page.locator("#view")


def open_table(page, name):
    page.click("#refresh")
    page.locator("#tables .entry", has=page.get_by_text(name, exact=True)).click()
    expect(page.locator("#view h3")).to_have_text(name)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def last_column(page):
    return [float(text) for text in texts(page, ".grid td:last-child")]


def in_cells(page, across, down):
    """The point of the screen at this share of a heat map's width and height."""
    cells = page.locator(".figure image")
    cells.scroll_into_view_if_needed()
    box = cells.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def point_at(page, across, down):
    page.mouse.move(*in_cells(page, across, down))
    return page.locator(".readout")
