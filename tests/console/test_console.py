import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from support.servers import start

A = np.arange(12.0).reshape(3, 4)
B = np.arange(20.0).reshape(4, 5)
PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j ORDER BY i, j"
MARKUP = '<img src=x id="injected"><b>bold</b>'


@pytest.fixture
def page(open_console, server, db):
    db.upload("a", A, dims=("i", "k"), mode="replace")
    db.upload("b", B, dims=("k", "j"), mode="replace")
    page = open_console(server)
    page.select_option("#route", "always")
    return page


def press(page, button, sql=None):
    if sql is not None:
        page.fill("#sql", sql)
    page.click(f"#{button}")
    expect(page.locator("#run")).to_be_enabled()


def show(page, tab):
    page.get_by_role("tab", name=tab, exact=True).click()
    return page.locator("#view")


def last_column(page):
    return [float(text) for text in page.locator(".grid td:last-child").all_text_contents()]


def point_at(page, across, down):
    """The readout when the pointer is at this share of a cell map's width and height."""
    cells = page.locator(".figure image").first
    box = cells.bounding_box()
    cells.hover(position={"x": across * box["width"], "y": down * box["height"]}, force=True)
    return page.locator(".readout")


def test_an_empty_server_with_a_token(open_console):
    with start(token="sesame") as guarded:
        page = open_console(guarded)
        for token in ("wrong", "sesame"):
            expect(page.locator("#token-dialog")).to_be_visible()
            page.fill("#token", token)
            page.press("#token", "Enter")
        expect(page.locator("#tables")).to_contain_text("No tables yet")
        expect(page.locator("#error")).to_be_hidden()
        expect(page.locator("#devices")).to_contain_text("cpu")
        for tab in ("Chart", "Plan", "Table layout", "Rows"):
            expect(show(page, tab).locator(".empty")).to_be_visible()
        page.reload()
        press(page, "run", "CREATE TABLE made AS SELECT 1 AS one")
        expect(page.locator("#tables")).to_contain_text("made")


def test_sql_as_rows_and_as_a_heat_map(page):
    page.fill("#sql", PRODUCT)
    page.press("#sql", "Control+Enter")
    expect(page.locator("#status")).to_contain_text("15 rows")
    assert last_column(page) == (A @ B).ravel().tolist()
    show(page, "Chart")
    expect(point_at(page, 0.7, 0.5)).to_have_text(f"i = 1, j = 3: v = {(A @ B)[1, 3]:g}")


def test_einsum_of_tables_and_an_array(page):
    show(page, "einsum")
    page.fill("#equation", "ik,kj,j->i")
    page.fill("#operands", "a, b, [1, 0, 2, 0, 3]")
    press(page, "run")
    assert last_column(page) == (A @ B @ [1, 0, 2, 0, 3]).tolist()


def test_a_line_is_sorted_and_broken_at_a_null(page):
    press(
        page,
        "run",
        "SELECT DATE '2024-01-01' + n::INT AS day, nullif(n * n, 9) AS v FROM range(7) r(n) ORDER BY hash(n)",
    )
    path = show(page, "Chart").locator(".series").get_attribute("d")
    assert (path.count("M"), path.count("L")) == (2, 4)
    xs = [float(dot.get_attribute("cx")) for dot in page.locator(".dot").all()]
    assert xs == sorted(xs)
    expect(page.locator(".figure")).to_contain_text("2024-01-07")


def test_results_with_no_chart_say_why(page):
    show(page, "Chart")
    for sql, reason in [
        ("SELECT *, 1.5 AS v FROM range(2) x, range(2) y, range(2) z", "two axes"),
        ("FROM range(0)", "two rows"),
        ("SELECT range, 'nan'::DOUBLE AS v FROM range(3)", "no finite value"),
    ]:
        press(page, "run", sql)
        expect(page.locator("#view")).to_contain_text(reason)


def test_rows_come_a_page_at_a_time(page):
    press(page, "run", "FROM range(250)")
    assert last_column(page) == list(range(200))
    page.get_by_role("button", name="Next").click()
    assert last_column(page) == list(range(200, 250))


def test_cells_keep_their_digits(page):
    press(page, "run", "SELECT 0.1::FLOAT, 0.1::DOUBLE + 0.2, 9007199254740993, NULL, [1, 2]")
    assert page.locator(".grid td").all_text_contents() == [
        "0.1",
        "0.30000000000000004",
        "9007199254740993",
        "NULL",
        "[1,2]",
    ]


def test_the_plan_and_the_time_on_duckdb(page):
    press(page, "explain", "SELECT i, median(a.v * b.v) FROM a JOIN b USING (k) GROUP BY i")
    expect(page.locator(".declined").first).to_contain_text("median", ignore_case=True)
    press(page, "run", PRODUCT)
    contraction = page.locator(".plan tr", has=page.get_by_text("contract", exact=True))
    expect(contraction.locator(".chip")).to_have_text("cpu")
    expect(contraction).to_contain_text(" ms")
    with page.expect_request(lambda sent: '"route":"never"' in (sent.post_data or "")):
        press(page, "compare")
    expect(page.locator("#comparison")).to_contain_text("as DuckDB alone")


def test_timing_does_not_repeat_a_write(page, db):
    db.sql("CREATE TABLE log (n INT)")
    for write in ("INSERT INTO log VALUES (1); FROM log", "WITH w AS (INSERT INTO log VALUES (1) RETURNING n) FROM w"):
        press(page, "run", write)
        press(page, "compare")
        expect(page.locator("#error")).to_contain_text("Only a SELECT")
    assert db.sql("FROM log").num_rows == 2


def test_a_chunked_layout_is_drawn_where_its_rows_lie(page, db):
    db.sql("""CREATE TABLE tiles AS SELECT y, x, sin(y + x) AS v FROM range(8) a(y), range(12) b(x)
        ORDER BY y // 4, x // 4, y, x""")
    page.click("#refresh")
    page.get_by_role("button", name="tiles").click()
    row = db.sql("SELECT y, x FROM tiles").to_arrow().to_pylist().index({"y": 5, "x": 6})
    expect(point_at(page, 6.5 / 12, 5.5 / 8)).to_have_text(f"y = 5, x = 6: offset = {row}")
    expect(page.locator(".entry[aria-current=true]")).to_contain_text("y 8 × x 12")  # noqa: RUF001


def test_an_error_replaces_the_result_until_the_next_run(page):
    press(page, "run", "SELECT 1")
    press(page, "run", "SELECT nope FROM a")
    expect(page.locator("#error")).to_contain_text("nope")
    expect(page.locator(".grid")).to_have_count(0)
    press(page, "run", "SELECT 1")
    expect(page.locator("#error")).to_be_hidden()


def test_cancel(page):
    page.fill("#sql", "SELECT count(*) FROM range(10_000_000_000_000) WHERE sin(range) > 2")
    page.click("#run")
    press(page, "cancel")
    expect(page.locator("#status")).to_have_text("Cancelled")


def test_data_is_text_in_every_view(page, db):
    db.upload(MARKUP, pa.table({MARKUP: [MARKUP, "plain"], "v": [1.0, 2.0]}))

    def assert_shown_as_text(where):
        expect(page.locator(where)).to_contain_text(MARKUP)
        expect(page.locator("#injected")).to_have_count(0)

    page.click("#refresh")
    assert_shown_as_text("#tables")
    page.get_by_role("button", name="injected").click()
    assert_shown_as_text("#view h3")
    page.get_by_role("button", name="Show rows").click()
    assert_shown_as_text(".grid tbody")
    show(page, "Chart")
    assert_shown_as_text(".figure")
    press(page, "run", f"SELECT error('{MARKUP}')")
    assert_shown_as_text("#error")
