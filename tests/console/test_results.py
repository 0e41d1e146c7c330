"""Rows and charts."""

import numpy as np
import pytest
from playwright.sync_api import expect

from console.actions import PRODUCT, A, B, last_column, point_at, run, show, texts


@pytest.fixture
def chart(page):
    show(page, "Chart")
    return page


def places(page, selector, attribute):
    found = page.locator(selector).evaluate_all("(all, name) => all.map((one) => one.getAttribute(name))", attribute)
    return np.array(found, float)


def shares(positions):
    return (positions - positions[0]) / (positions[-1] - positions[0])


def read_with(page, *keys):
    page.focus(".figure")
    for key in keys:
        page.keyboard.press(f"Arrow{key}")
    return page.locator(".readout")


def test_sql_as_rows_and_as_a_heat_map(page, matrices):
    run(page, PRODUCT)
    expect(page.locator("#status")).to_contain_text("15 rows")
    assert last_column(page) == (A @ B).ravel().tolist()
    show(page, "Chart")
    expect(point_at(page, 0.7, 0.5)).to_have_text(f"i = 1, j = 3: v = {(A @ B)[1, 3]:g}")


def test_rows_keep_their_digits_and_come_a_page_at_a_time(page):
    run(page, "SELECT 0.1::FLOAT, 0.1::DOUBLE + 0.2, 9007199254740993, NULL, [0.1, 2]::FLOAT[2]")
    assert texts(page, ".grid td") == ["0.1", "0.30000000000000004", "9007199254740993", "NULL", "[0.1,2]"]
    run(page, "FROM range(250)")
    assert last_column(page) == list(range(200))
    page.get_by_role("button", name="Next").click()
    assert last_column(page) == list(range(200, 250))


def test_a_chart_writes_numbers_exactly_or_marks_them(chart):
    run(
        chart,
        """SELECT lat::DOUBLE AS lat, rate::DOUBLE AS rate, (101325.01 + (lat > 0)::INT * 0.01)::DOUBLE AS p
        FROM unnest([78.75, 0, -78.75]) a(lat), unnest([0.0001, 0.001, 0.01, 0.1, 1]) b(rate) ORDER BY lat DESC""",
    )
    assert texts(chart, ".figure .y") == ["78.75", "0", "-78.75"]
    assert texts(chart, ".figure .x") == ["0.0001", "0.001", "0.01", "0.1", "1"]
    expect(chart.locator(".figure")).to_contain_text("rate (log scale)")
    assert set(texts(chart, ".cell")) == set(texts(chart, ".key span")) == {"101325.01", "101325.02"}
    expect(point_at(chart, 0.1, 0.9)).to_have_text("lat = -78.75, rate = 0.0001: p = 101325.01")

    run(chart, "SELECT (range + 1) / 3 AS x, 0.1::FLOAT AS v FROM range(3)")
    assert texts(chart, ".figure .x") == ["≈0.33333", "≈0.66667", "1"]
    expect(read_with(chart, "Right")).to_have_text(f"x = {1 / 3}: v = 0.1")
    run(chart, "SELECT 9007199254740992 + range AS id, 9007199254740993 AS v FROM range(3)")
    assert texts(chart, ".figure .x") == [str(2**53 + n) for n in range(3)]
    expect(read_with(chart, "Right", "Right")).to_have_text("id = 9007199254740993: v = 9007199254740993")


@pytest.mark.parametrize(
    "label",
    [
        "n",
        "DATE '2024-02-25' + n",
        "make_timestamp_ns(1_700_000_000_000_000_000 + n)",
        "TIMESTAMPTZ '2024-01-01' + to_hours(6 * n)",
        "to_days(n // 4) + to_hours(n % 4 * 6)",
    ],
)
def test_labels_are_sorted_and_to_scale_with_null_last(chart, label):
    run(chart, f"SELECT {label} AS x, coalesce(n, 20) AS v FROM unnest([3, NULL, 0, 10, 1]) t(n)")
    xs = places(chart, ".dot", "cx")
    np.testing.assert_allclose(shares(xs[:4]), [0, 0.1, 0.3, 1], atol=1e-3)
    np.testing.assert_allclose(shares(places(chart, ".dot", "cy")), np.array([0, 1, 3, 10, 20]) / 20, atol=1e-3)
    assert xs[4] > xs[3]
    assert texts(chart, ".figure .x")[-1] == "NULL"


def test_a_heat_map_is_to_scale_unless_the_user_spreads_it_evenly(chart):
    run(chart, "SELECT y, x, 1 AS v FROM unnest([2, NULL, 1, 3]) a(y), unnest([0, 10, 1, 3]) b(x)")
    assert texts(chart, ".figure .y") == ["1", "2", "3", "NULL"]
    np.testing.assert_allclose(shares(places(chart, ".figure .x", "x")), [0, 0.1, 0.3, 1], atol=1e-3)
    expect(point_at(chart, 0.6, 0.1)).to_have_text("y = 1, x = 10: v = 1")
    chart.get_by_label("spacing").select_option("even")
    expect(point_at(chart, 0.6, 0.1)).to_have_text("y = 1, x = 3: v = 1")


def test_a_line_breaks_at_a_null_and_keeps_a_spike(chart):
    run(chart, "SELECT n, nullif(n * n, 9) AS v FROM range(7) r(n) ORDER BY hash(n)")
    path = chart.locator(".series").get_attribute("d")
    assert (path.count("M"), path.count("L")) == (2, 4)
    run(chart, "SELECT n, (n = 54321)::INT AS v FROM range(100_000) r(n)")
    height = chart.locator(".series").evaluate("line => line.getBBox().height")
    assert height == pytest.approx(np.ptp(places(chart, ".rule", "y1")), abs=0.01)


def test_absent_null_and_infinite_cells(chart):
    run(chart, "FROM (VALUES (0, 0, 1.5e0), (0, 1, NULL), (0, 2, 'inf'), (1, 0, 2.5), (1, 1, 'nan')) t(i, j, v)")
    expect(chart.locator("#status")).to_contain_text("5 rows")
    assert texts(chart, ".cell") == ["1.5", "NULL", "Infinity", "2.5", "NaN"]
    expect(point_at(chart, 0.9, 0.9)).to_have_text("i = 1, j = 2: no row")
    expect(point_at(chart, 0.5, 0.1)).to_have_text("i = 0, j = 1: v = NULL")


def test_the_user_chooses_the_axes_and_the_slice(chart):
    sql = """SELECT 100 * t + 10 * y + x AS v, t, y, x, -x AS w
        FROM range(3) a(t), range(2) b(y), range(4) c(x) ORDER BY ALL"""
    run(chart, sql)
    chart.get_by_label("across").select_option("x")
    chart.get_by_label("value").select_option("v")
    expect(chart.locator(".scatter")).to_be_visible()
    chart.get_by_label("down", exact=True).select_option("y")
    expect(chart.locator("#view")).to_contain_text("Several rows have the same y and x")

    run(chart, f"SELECT t, y, x, v, w FROM ({sql})")
    expect(point_at(chart, 0.9, 0.9)).to_have_text("y = 1, x = 3: v = 13")
    chart.get_by_role("slider", name="t").press("End")
    expect(point_at(chart, 0.9, 0.8)).to_have_text("y = 1, x = 3: v = 213")
    chart.get_by_label("across").select_option("y")
    expect(point_at(chart, 0.9, 0.3)).to_have_text("x = 1, y = 1: v = 211")
    chart.get_by_label("down", exact=True).select_option("(none)")
    chart.get_by_label("value").select_option("w")
    chart.get_by_role("slider", name="x").press("End")
    expect(read_with(chart, "Right")).to_have_text("y = 0: w = -3")


def test_words_get_bars_from_zero(chart):
    run(chart, "FROM (VALUES ('pears', 101), ('apples', 100)) t(fruit, sold)")
    assert texts(chart, ".figure .x") == ["pears", "apples"]
    assert texts(chart, ".figure .y")[0] == "0"
    assert chart.locator(".bars").get_attribute("d").count("V") == 2


def test_results_with_no_chart_say_why(chart):
    for sql, reason in [
        ("SELECT 'words' FROM range(3)", "a column of numbers"),
        ("FROM range(0)", "at least one row"),
        ("SELECT range, 'nan'::DOUBLE AS v FROM range(3)", "no finite value"),
    ]:
        run(chart, sql)
        expect(chart.locator("#view")).to_contain_text(reason)


def test_a_huge_result_is_cut_short_and_says_so(chart):
    run(chart, "SELECT range // 2048 AS i, range % 2048 AS j, range % 7 AS v FROM range(5_000_000)")
    expect(chart.locator("#remarks")).to_contain_text("only its first 1,048,576 rows")
    expect(read_with(chart, "Right", "Down")).to_have_text(f"i = 1, j = 0: v = {2048 % 7}")
    show(chart, "Rows")
    run(chart, "SELECT repeat('x', 1_000_000) FROM range(100)")
    expect(chart.locator("#remarks")).to_contain_text("too large")
    expect(chart.locator(".grid td").first).to_contain_text("(1,000,000 characters)")
