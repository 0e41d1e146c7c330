"""Examples, the editor, its history, and work in progress."""

import os
import re
from pathlib import Path

import duckdb
import numpy as np
import pytest
from playwright.sync_api import expect

from console.actions import LONG, PRODUCT, A, B, last_column, press, run, settle, show, texts
from support.servers import eventually, is_idle, start

EXAMPLES = ["Matrix product", "Vector search", "Image blur", "Correlations"]


def run_example(page, title):
    page.get_by_role("button", name=title, exact=True).click()
    settle(page)


def test_a_first_answer_on_an_empty_server(open_console):
    """With CONSOLE_PICTURE set to a file, this also takes the README's picture."""
    with start() as empty:
        page = open_console(empty)
        expect(page.locator("#tables")).to_contain_text("No tables yet")
        for tab in ("Chart", "Plan", "Table", "Rows"):
            expect(show(page, tab).locator(".empty")).to_be_visible()
        assert texts(page, "#examples button") == EXAMPLES
        run_example(page, "Matrix product")
        expect(page.locator("#status")).to_contain_text("65,536 rows")
        expect(page.locator(".figure image")).to_be_visible()
        if picture := os.environ.get("CONSOLE_PICTURE"):
            page.screenshot(path=picture)
            assert Path(picture).stat().st_size < 200_000


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_runs_on_kernels_and_leaves_tables_alone(page, db, title):
    names = ["a", "b", "items", "probes", "image", "bell", "readings"]
    db.sql("; ".join(f"CREATE OR REPLACE TABLE {name} AS SELECT 'mine' AS own" for name in names))
    before = db.tables()
    page.select_option("#route", "never")
    times = []

    def note_time(answer):
        if answer.url.endswith("/time"):
            times.append(answer)

    page.on("response", note_time)
    run_example(page, title)
    page.remove_listener("response", note_time)

    expect(page.locator("#comparison .kernels")).to_contain_text("on cpu")
    expect(page.locator("#comparison")).to_contain_text("as DuckDB alone")
    expect(page.locator(".figure")).to_be_visible()
    for route, shown in zip(("auto", "never"), texts(page, ".race .number")[1:], strict=True):
        answers = [each.json() for each in times if each.request.post_data_json["request"]["options"]["route"] == route]
        assert all("rows" not in answer for answer in answers)
        ms = float(shown.split()[0]) * (1 if shown.endswith("ms") else 1000)
        assert ms == pytest.approx(min(answer["ms"] for answer in answers), rel=0.02)
    assert db.tables() == before
    show(page, "Rows")
    expected = duckdb.sql(page.input_value("#sql")).limit(200).fetchall()
    np.testing.assert_allclose(last_column(page), [row[-1] for row in expected], atol=1e-9)


def test_a_run_that_auto_spends_on_duckdb_is_not_shown_as_the_warm_time(page):
    slowed = []

    def slow_the_first(route):
        asked = route.request.post_data_json
        if slowed:
            return route.continue_()
        asked["request"]["options"]["route"] = "never"
        slowed.append(route.fetch(post_data=asked).json() | {"ms": 9000})
        return route.fulfill(json=slowed[0])

    page.route("**/console/time", slow_the_first)
    run_example(page, "Matrix product")
    page.unroute("**/console/time")
    expect(page.locator("#comparison .kernels")).to_contain_text("on cpu")


def test_einsum_of_tables_and_arrays(page, matrices):
    show(page, "einsum")
    press(page, "run")
    assert last_column(page) == [19, 22, 43, 50]
    page.fill("#equation", "ik,kj,j->i")
    page.fill("#operands", "a, b, [1, 0, 2, 0, 3]")
    press(page, "run")
    assert last_column(page) == (A @ B @ [1, 0, 2, 0, 3]).tolist()
    page.fill("#equation", "i->i")
    page.fill("#operands", "[9007199254740993]")
    press(page, "run")
    assert texts(page, ".grid td:last-child") == ["9007199254740993"]


def test_the_plan_and_the_time_on_duckdb(page, matrices):
    page.select_option("#route", "always")
    press(page, "explain", "SELECT i, mad(a.v * b.v) FROM a JOIN b USING (k) GROUP BY i")
    expect(page.locator(".declined").first).to_contain_text("mad runs", ignore_case=True)
    run(page, PRODUCT)
    contraction = page.locator(".plan li", has=page.get_by_text("contract", exact=True))
    expect(contraction.locator(".chip")).to_have_text("cpu")
    expect(contraction).to_contain_text(" ms")
    press(page, "compare")
    expect(page.locator("#comparison")).to_contain_text("as DuckDB alone")
    run(page, "SELECT 'plain'")
    press(page, "compare")
    expect(page.locator("#comparison")).to_contain_text("No kernel ran")


def test_timing_does_not_repeat_a_write(page, db):
    db.sql("CREATE TABLE log (n INT); CREATE SEQUENCE ids; CREATE VIEW next_id AS SELECT nextval('ids')")
    for write in (
        "INSERT INTO log VALUES (1); FROM log",
        "WITH w AS (INSERT INTO log VALUES (1) RETURNING n) FROM w",
        "FROM next_id",
    ):
        run(page, write)
        press(page, "compare")
        expect(page.locator("#error")).to_contain_text("would happen twice")
    assert db.sql("SELECT count(*) AS n, nextval('ids') AS id FROM log").to_arrow().to_pylist() == [{"n": 2, "id": 2}]


def test_a_double_click_or_a_held_key_runs_once(page, db):
    db.sql("CREATE TABLE clicks (n INT)")
    page.fill("#sql", "INSERT INTO clicks VALUES (1)")
    page.hover("#run")
    for clicks in (1, 2):  # the first run is over before the second click lands
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        settle(page)
    assert db.sql("FROM clicks").num_rows == 1
    for focus, modifiers in [("#run", []), ("#sql", ["Control"])]:
        page.focus(focus)
        for key in [*modifiers, "Enter", "Enter", "Enter"]:
            page.keyboard.down(key)
            settle(page)
        for key in ["Enter", *modifiers]:
            page.keyboard.up(key)
    assert db.sql("FROM clicks").num_rows == 3


def test_an_error_replaces_the_result_until_the_next_run(page):
    run(page, " ")
    expect(page.locator("#error")).to_contain_text("The editor is empty")
    run(page, "SELECT 1")
    run(page, "SELECT nope")
    expect(page.locator("#error")).to_contain_text("nope")
    expect(page.locator(".grid")).to_have_count(0)
    run(page, "SELECT 1")
    expect(page.locator("#error")).to_be_hidden()


def test_a_failed_script_says_what_was_committed(page):
    run(page, "CREATE TABLE half (n INT); INSERT INTO half VALUES (1); INSERT INTO half VALUES ('x'); DROP TABLE half")
    expect(page.locator("#error")).to_contain_text(re.compile(r"Statements 1\D+2 were already committed"))
    expect(page.locator("#tables .entry", has_text="half")).to_contain_text("1 row")


def test_long_work_shows_the_servers_progress_and_can_be_cancelled(page, server):
    page.fill("#sql", LONG)
    page.click("#run")
    expect(page.locator("#clock")).to_contain_text(re.compile(r"^\d+% · [\d.]+ s$"))
    assert 0 < page.locator("#progress").evaluate("bar => bar.position") < 1
    page.press("#cancel", "Enter")
    expect(page.locator("#status")).to_have_text("Cancelled")
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#run")).to_be_focused()
    eventually(lambda: is_idle(server))


def test_a_cancelled_script_says_what_was_committed(page):
    page.fill("#sql", f"CREATE TABLE begun (n INT); {LONG}")
    page.click("#run")
    expect(page.locator("#clock")).to_contain_text("%")
    press(page, "cancel")
    expect(page.locator("#error")).to_contain_text("Statement 1 was already committed")


def test_the_draft_and_the_history_survive_a_reload(page):
    for sql in ("SELECT 1", "SELECT nope", "SELECT 1"):
        run(page, sql)
    page.select_option("#precision", "float32")
    page.fill("#sql", "SELECT 'half written")
    page.reload()
    expect(page.locator("#sql")).to_have_value("SELECT 'half written")
    expect(page.locator("#precision")).to_have_value("float32")
    expect(page.locator("#history code")).to_have_text(["SELECT 1", "SELECT nope"])

    page.get_by_role("button", name="SELECT nope Failed").click()
    expect(page.locator("#sql")).to_have_value("SELECT nope")
    page.get_by_role("button", name="half written Not run").click()
    expect(page.locator("#sql")).to_have_value("SELECT 'half written")

    page.once("dialog", lambda question: question.accept())
    page.click("#clear-history")
    page.reload()
    expect(page.locator("#history .empty")).to_be_visible()


def test_the_page_works_when_the_browser_stores_nothing(open_console, server):
    page = open_console(server)
    page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') }")
    page.reload()
    run(page, "SELECT 7")
    assert last_column(page) == [7]
    expect(page.locator("#history code")).to_have_text(["SELECT 7"])
