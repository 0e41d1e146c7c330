"""The list of tables, a table's view, uploads and downloads."""

import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from playwright.sync_api import expect

from console.actions import A, last_column, open_table, point_at, run, settle, show, texts

MARKUP = '<img src=x id="injected"><b>bold</b>'


def upload(page, file, data, **fields):
    if not page.is_visible("#upload-dialog"):
        page.click("#upload")
    page.set_input_files("#upload-file", {"name": file, "mimeType": "application/octet-stream", "buffer": data})
    for field, value in fields.items():
        (page.select_option if field == "mode" else page.fill)(f"#upload-{field}", value)
    page.press("#upload-name", "Enter")
    page.wait_for_selector("#upload-send[aria-disabled=false]", state="attached")


def download(page, kind):
    with page.expect_download() as started:
        page.click(f"[data-download={kind}]")
    assert started.value.suggested_filename == f"result.{kind}"
    return started.value.path()


def csv_rows(page):
    with download(page, "csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_list_names_only_real_axes(page, db):
    db.sql("""CREATE TABLE cube AS SELECT month, lat, lon, random() AS v
        FROM range(12) a(month), range(8) b(lat), range(12) c(lon) ORDER BY ALL""")
    db.sql("SELECT lat, avg(v) FROM cube GROUP BY lat", route="always")
    page.click("#refresh")
    entry = page.locator("#tables .entry", has_text="cube")
    expect(entry).to_contain_text("month")
    expect(entry).not_to_contain_text("#")


def test_a_table_shows_its_values_and_its_layout_only_on_request(page, db):
    db.sql("""CREATE TABLE tiles AS SELECT y, x, sin(y + x) AS v FROM range(8) a(y), range(12) b(x)
        ORDER BY y // 4, x // 4, y, x""")
    stored = db.sql("FROM tiles").to_arrow()
    open_table(page, "tiles")
    assert last_column(page) == stored["v"].to_pylist()[:8]
    expect(page.locator(".figure")).to_have_count(0)
    expect(page.locator(".entry[aria-current=true]")).to_contain_text("y 8 × x 12")  # noqa: RUF001
    page.click("summary")
    row = stored.select(["y", "x"]).to_pylist().index({"y": 5, "x": 6})
    expect(point_at(page, 6.5 / 12, 5.5 / 8)).to_have_text(f"y = 5, x = 6: offset = @{row}")
    expect(page.locator(".layout")).to_contain_text("not the table's values")


def test_show_rows_leaves_the_editor_alone(page, matrices):
    page.fill("#sql", "SELECT 'half written")
    open_table(page, "a")
    page.get_by_role("button", name="Show rows").click()
    settle(page)
    assert last_column(page) == A.ravel().tolist()
    expect(page.locator("#sql")).to_have_value("SELECT 'half written")


def test_the_view_follows_a_table_that_is_replaced_or_dropped(page, db):
    db.sql("CREATE TABLE fickle AS SELECT 1 AS before")
    open_table(page, "fickle")
    run(page, "CREATE OR REPLACE TABLE fickle AS SELECT 2 AS after")
    expect(show(page, "Table").locator("th")).to_contain_text("after")
    db.sql("DROP TABLE fickle")
    page.click("#refresh")
    expect(page.locator("#view")).to_contain_text("fickle no longer exists")
    expect(page.locator("#tables")).not_to_contain_text("fickle")


def test_each_format_uploads(page, db):
    table, parquet, npy = pa.table({"i": [0, 1], "v": [1.5, 2.5]}), io.BytesIO(), io.BytesIO()
    pq.write_table(table, parquet)
    np.save(npy, table["v"].to_numpy())
    pyarrow.feather.write_feather(table, arrow := io.BytesIO())
    for file, name, data in [
        ("2024 sales.CSV", "t_2024_sales", "i,v\r\n0,1.5\r\n1,2.5\r\n".encode("utf-8-sig")),
        ("größe.tsv.gz", "größe", gzip.compress(b"i\tv\n0\t1.5\n1\t2.5\n")),
        ("columns.parquet", "columns", parquet.getvalue()),
        ("cells.npy", "cells", npy.getvalue()),
        ("batches.arrow", "batches", arrow.getvalue()),
    ]:
        upload(page, file, data)
        expect(page.locator("#view h3")).to_have_text(name)
        assert db.sql(f'FROM "{name}"').to_arrow().to_pylist() == table.to_pylist()


def test_a_refused_upload_says_why_in_the_dialog_and_can_be_mended(page, db):
    db.sql("CREATE TABLE days AS SELECT 'mine' AS own")
    days, problem = b"day,v\n01/02/2024,1\n03/04/2024,2\n", page.locator("#upload-error")
    upload(page, "days.nc", b"CDF\x01 and so on")
    expect(problem).to_contain_text("einquery load")
    upload(page, "days.csv", days, options="date_order=dmy")
    expect(problem).to_contain_text("exists")
    assert db.sql("FROM days").schema.names == ["own"]
    upload(page, "days.csv", days, mode="replace", dims="day")
    expect(page.locator(".grid td").first).to_have_text("2024-02-01")
    assert db.describe("days")["dims"] == ["day"]


def test_a_dropped_file_opens_the_dialog(page):
    files = page.evaluate_handle(
        "() => { const held = new DataTransfer(); held.items.add(new File(['n\\n7'], 'dropped.csv')); return held }"
    )
    page.dispatch_event("main", "drop", {"dataTransfer": files})
    page.click("#upload-send")
    expect(page.locator(".grid td")).to_have_text(["7"])


def test_csv_is_safe_in_a_spreadsheet_and_numbers_stay_numbers(page):
    run(page, """SELECT '=1+1' AS "@name", '-2' AS text, -2 AS n, -1.5e0 AS x, -0.25 AS d, 'é,"' AS q, NULL AS none""")
    assert csv_rows(page) == [
        ["'@name", "text", "n", "x", "d", "q", "none"],
        ["'=1+1", "'-2", "-2", "-1.5", "-0.25", 'é,"', ""],
    ]


def test_a_download_has_the_rows_shown_and_repeats_no_write(page, db):
    db.sql("CREATE TABLE drawn (v DOUBLE)")
    run(page, "INSERT INTO drawn SELECT random() FROM range(3) RETURNING v")
    page.fill("#sql", "SELECT 'something else'")
    assert pq.read_table(download(page, "parquet"))["v"].to_pylist() == last_column(page)
    assert [float(v) for (v,) in csv_rows(page)[1:]] == last_column(page)
    assert db.sql("FROM drawn").num_rows == 3


def test_a_download_has_the_rows_that_the_page_left_out(page):
    run(page, "SELECT range AS n, repeat('x', 1_000_000) AS text FROM range(40)")
    expect(page.locator("#remarks")).to_contain_text("too large")
    assert pq.read_table(download(page, "parquet"))["n"].to_pylist() == list(range(40))


def test_data_is_text_in_every_view(page):
    def assert_shown_as_text(where):
        expect(page.locator(where)).to_contain_text(MARKUP)
        expect(page.locator("#injected")).to_have_count(0)

    file = io.BytesIO()
    pq.write_table(pa.table({MARKUP: [MARKUP, "plain"], "v": [1.0, 2.0]}), file)
    upload(page, "markup.parquet", file.getvalue(), name=MARKUP)
    for where in ("#tables", "#view h3", "#status"):
        assert_shown_as_text(where)
    page.get_by_role("button", name="Show rows").click()
    settle(page)
    assert texts(page, ".grid td")[0] == MARKUP
    show(page, "Chart")
    assert_shown_as_text(".figure")
    run(page, f"SELECT error('{MARKUP}')")
    for where in ("#error", "#history"):
        assert_shown_as_text(where)
