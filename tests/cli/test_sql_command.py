"""`einquery sql` against a real server."""

import csv
import io
import json
import sys

import duckdb
import pyarrow.parquet as pq
import pytest

from einquery_server.cli import main
from support.servers import start

MIXED = """SELECT * FROM (VALUES (1, 'a,"b"', 0.5::DOUBLE, DATE '2024-02-29'), (2, NULL, 'nan'::DOUBLE, NULL))
    t(id, text, v, day) ORDER BY id"""


@pytest.fixture
def sql(server, capsys):
    def run(*arguments):
        status = main(["sql", "--url", server.flight_url, *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_table_has_every_row_unless_limited(sql):
    assert sql("SELECT 12 AS n, 'é' AS s, NULL AS z")[1].split("\n")[2].split() == ["12", "é", "NULL"]
    assert sql("FROM range(100)")[1].split()[2:-2] == [str(n) for n in range(100)]
    assert sql("FROM range(100)", "--max-rows", 2)[1].splitlines()[-1].startswith("(100 rows, the first 2 shown")


def test_table_does_not_pass_control_characters_to_the_terminal(sql):
    assert "\x1b" not in sql("SELECT chr(27) || '[2J' AS s")[1]


def test_csv(sql):
    assert list(csv.reader(io.StringIO(sql(MIXED, "--format", "csv")[1]))) == [
        ["id", "text", "v", "day"],
        ["1", 'a,"b"', "0.5", "2024-02-29"],
        ["2", "", "nan", ""],
    ]
    assert "'=1+1" in sql("SELECT '=1+1' AS s", "--format", "csv", "--spreadsheet-safe")[1]


def test_json(sql):
    assert json.loads(sql(MIXED, "--format", "json")[1]) == [
        {"id": 1, "text": 'a,"b"', "v": 0.5, "day": "2024-02-29"},
        {"id": 2, "text": None, "v": "NaN", "day": None},
    ]
    assert json.loads(sql("FROM range(0)", "--format", "json")[1]) == []


def test_parquet_is_chosen_by_the_suffix(sql, tmp_path):
    query = "SELECT range AS i, to_days(range::INT) AS span, [range, 1] AS pair, 1.25 AS d FROM range(5)"
    query = f"SELECT *, ['b', 'a', 'b']::ENUM('a', 'b')[] AS labels FROM ({query})"
    assert sql(query, "-o", tmp_path / "out.parquet")[0] == 0
    assert pq.read_metadata(tmp_path / "out.parquet").num_rows == 5
    assert duckdb.read_parquet(str(tmp_path / "out.parquet")).fetchall() == duckdb.sql(query).fetchall()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_one_script(sql, tmp_path, encoding):
    script = tmp_path / "script.sql"
    script.write_bytes("CREATE TEMP TABLE t AS SELECT 'ü' AS s;\r\n-- a comment\r\nFROM t;\r\n".encode(encoding))
    assert sql("-f", script, "--format", "csv") == (0, "s\nü\n", "")


def test_standard_input(sql, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"SELECT 6 * 7 AS n")))
    assert sql("--format", "csv") == (0, "n\n42\n", "")


def test_options_reach_the_server(sql):
    query = "SELECT hour(TIMESTAMPTZ '2024-01-01 00:00:00+00') AS h"
    _, out, plan = sql(query, "--timezone", "Asia/Tokyo", "--format", "csv", "--plan")
    assert out == "h\n9\n"
    assert "duckdb" in plan


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["FROM nowhere"], "nowhere"),
        (["-f", "missing.sql"], "cannot read missing.sql"),
        (["SELECT 1", "-o", "out.xlsx"], "--format"),
        (["SELECT 1", "-o", "no/folder.csv"], "cannot write"),
        (["SELECT 1 AS a, 2 AS a", "--format", "json"], "different names"),
    ],
)
def test_a_failure_names_its_cause(sql, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = sql(*arguments)
    assert (status, out) == (1, "")
    assert cause in error


def test_a_failed_query_leaves_the_output_file_alone(sql, tmp_path):
    (tmp_path / "out.csv").write_text("old")
    assert sql("FROM nowhere", "-o", tmp_path / "out.csv")[0] == 1
    assert (tmp_path / "out.csv").read_text() == "old"


def test_token(capsys, monkeypatch):
    monkeypatch.delenv("EINQUERY_TOKEN", raising=False)
    with start(token="sesame") as guarded:
        assert main(["sql", "SELECT 1", "--url", guarded.flight_url]) == 1
        assert "token" in capsys.readouterr().err
        monkeypatch.setenv("EINQUERY_TOKEN", "sesame")
        assert main(["sql", "SELECT 1", "--url", guarded.http_url]) == 0
