import csv
import io
import json

import duckdb
import httpx
import numpy as np
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers import ARROW, eventually, is_idle, query, refusal, rows

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


@pytest.fixture(scope="module", autouse=True)
def matrices(db):
    db.upload("a", A, dims=("i", "k"))
    db.upload("b", B, dims=("k", "j"))


def fetch(http, sql, accept, path="/v1/query", **options):
    response = http.post(path, json={"sql": sql, "options": options}, headers={"Accept": accept})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith(accept)
    return response.content


def test_json_has_columns_rows_and_stats(http):
    body = query(http, "SELECT $n + 1 AS n, $s AS s", {"n": 41, "s": "é"}).json()
    assert body["columns"] == [{"name": "n", "type": "INTEGER"}, {"name": "s", "type": "VARCHAR"}]
    assert body["rows"] == [[42, "é"]]
    assert sorted(body["stats"]) == ["declined", "elapsed_ms", "planned", "planning_ms", "steps"]
    assert [(step["op"], step["device"]) for step in body["stats"]["steps"]] == [("sql", "duckdb")]


JSON_VALUES = [
    ("'nan'::DOUBLE", "NaN"),
    ("'inf'::FLOAT", "Infinity"),
    ("'-inf'::DOUBLE", "-Infinity"),
    ("0.1::FLOAT", float(np.float32(0.1))),
    ("9007199254740992", 2**53),
    ("9007199254740993", "9007199254740993"),
    ("(-9223372036854775808)::BIGINT", "-9223372036854775808"),
    ("18446744073709551615::UBIGINT", "18446744073709551615"),
    ("(-128)::TINYINT", -128),
    ("7::HUGEINT", 7),
    (f"{2**127 - 1}::HUGEINT", str(2**127 - 1)),
    (f"{2**128 - 1}::UHUGEINT", str(2**128 - 1)),
    ("0.1", 0.1),
    ("-12.50::DECIMAL(38, 20)", -12.5),
    ("0.30000000000000004", 0.30000000000000004),
    ("0.1234567890123456789", "0.1234567890123456789"),
    ("0.00000000001234567890123456789", "0.00000000001234567890123456789"),
    ("true", True),
    ("NULL", None),
    ("DATE '2024-02-29'", "2024-02-29"),
    ("'infinity'::DATE", "infinity"),
    ("TIMESTAMP_NS '2024-01-02 03:04:05.123456789'", "2024-01-02 03:04:05.123456789"),
    ("TIME '24:00:00'", "24:00:00"),
    ("INTERVAL 14 MONTH + INTERVAL 3 SECOND", "1 year 2 months 00:00:03"),
    ("'\\xFFa'::BLOB", "\\xFFa"),
    ("'0110'::BIT", "0110"),
    ("'b'::ENUM('a', 'b')", "b"),
    ("'00000000-0000-0000-0000-00000000000a'::UUID", "00000000-0000-0000-0000-00000000000a"),
    ("[[1.5, NULL], NULL, ['nan'::DOUBLE]]", [[1.5, None], None, ["NaN"]]),
    ("[1, 2]::INT[2]", [1, 2]),
    ("{'a': 9007199254740993, 'b': [DATE '2020-01-01']}", {"a": "9007199254740993", "b": ["2020-01-01"]}),
    ("MAP {1: 'x', 2: NULL}", [[1, "x"], [2, None]]),
    ("'s'::UNION(n INT, s VARCHAR)", "s"),
]


def test_json_spells_what_a_double_cannot_hold(http):
    columns = ", ".join(f"({sql}) AS c{at}" for at, (sql, _) in enumerate(JSON_VALUES))
    got = rows(http, f"SELECT v.* FROM range(3) r LEFT JOIN (SELECT {columns}) v ON r.range <> 1 ORDER BY r.range")
    for at, (sql, expected) in enumerate(JSON_VALUES):
        assert [row[at] for row in got] == [expected, None, expected], sql
        assert type(got[0][at]) is type(expected), sql


def test_every_type_of_duckdb_can_be_sent_in_every_format(http):
    sql = "FROM test_all_types()"
    expected = duckdb.sql(sql)
    body = json.loads(fetch(http, sql, "application/json"))
    assert [column["type"] for column in body["columns"]] == [str(kind) for kind in expected.types]
    assert [len(row) for row in body["rows"]] == [len(expected.columns)] * 3
    assert body["rows"][2] == [None] * len(expected.columns)
    lines = list(csv.reader(io.StringIO(fetch(http, sql, "text/csv").decode().replace("\0", ""))))
    assert [len(line) for line in lines] == [len(expected.columns)] * 4
    assert pa.ipc.open_stream(fetch(http, sql, ARROW)).read_all().schema.names == expected.columns


def test_a_value_that_duckdb_cannot_print_spoils_no_other_answer(http):
    least = -(2**127)
    assert str(least) in fetch(http, f"SELECT ['{least}'::HUGEINT] AS l", "text/csv").decode()
    assert fetch(http, "SELECT 1.0::DOUBLE AS x", "text/csv") == b"x\n1.0\n"


def test_large_parameters_stay_exact(http):
    assert rows(http, "SELECT ?::VARCHAR", [2**100 + 1]) == [[str(2**100 + 1)]]


def test_timestamps_are_shown_in_the_zone_asked_for(http):
    sql = "SELECT TIMESTAMPTZ '2024-06-01 12:00:00+00'"
    assert rows(http, sql, timezone="Asia/Tokyo") == [["2024-06-01 21:00:00+09"]]
    assert rows(http, sql) == [["2024-06-01 12:00:00+00"]]


def test_arrow_has_duckdbs_schema_and_the_stats(http):
    sql = "SELECT range AS n, n::VARCHAR AS s, 'b'::ENUM('a', 'b') AS e FROM range(300000)"
    table = pa.ipc.open_stream(fetch(http, sql, ARROW)).read_all()
    assert table.equals(duckdb.sql(sql).to_arrow_table())
    assert json.loads(table.schema.metadata[b"einquery:stats"])["steps"][0]["op"] == "sql"


@pytest.mark.parametrize("route", ["always", "never"])
def test_a_product_is_the_same_in_each_format_and_on_each_engine(http, route):
    expected = [[i, j, (A @ B)[i, j]] for i in range(2) for j in range(4)]
    body = json.loads(fetch(http, PRODUCT, "application/json", route=route))
    assert sorted(body["rows"]) == expected
    assert [column["type"] for column in body["columns"]] == ["BIGINT", "BIGINT", "DOUBLE"]
    table = pa.ipc.open_stream(fetch(http, PRODUCT, ARROW, route=route)).read_all()
    assert sorted(list(row.values()) for row in table.to_pylist()) == expected
    header, *lines = fetch(http, PRODUCT, "text/csv", route=route).decode().splitlines()
    assert (header, sorted(json.loads(f"[{line}]") for line in lines)) == ("i,j,v", expected)


def test_a_large_dense_einsum_result_arrives_whole(http):
    x = np.arange(600.0)
    body = {"equation": "i,j", "operands": [{"array": x.tolist()}] * 2}
    response = http.post("/v1/einsum", json=body, headers={"Accept": ARROW})
    i, j, v = (column.to_numpy() for column in pa.ipc.open_stream(response.content).read_all().columns)
    assert len(v) == 600 * 600 and np.array_equal(v, i * j)


def test_csv_spells_out_the_types_that_arrow_holds_as_bits(http):
    sql = f"SELECT '{2**128 - 1}'::UHUGEINT AS u, '101'::BIT AS b"
    assert fetch(http, sql, "text/csv").decode().split() == ["u,b", f"{2**128 - 1},101"]


def test_csv_is_what_duckdb_writes(http, tmp_path):
    sql = """SELECT * FROM (VALUES (1, 1.0::DOUBLE, 'a,b', DATE '2020-01-02', [1, 2], true, 1.50),
        (NULL, 'nan', '', NULL, NULL, false, NULL), (-3, 1e300, 'say "hi"' || chr(10), NULL, [], NULL, -0.01),
        (4, NULL, NULL, NULL, [3], NULL, 0)) t(n, "x,y", s, d, l, b, m)"""
    duckdb.sql(sql).write_csv(str(tmp_path / "expected.csv"))
    assert fetch(http, sql, "text/csv") == (tmp_path / "expected.csv").read_bytes()


def test_csv_can_be_made_safe_for_spreadsheets(http):
    sql = """SELECT -1 AS "=h", unnest(['=1+1', '+a', '-a', '@a', ' =a', chr(9) || 'a', 'a;=b', 'a=b']) AS s"""

    def read(path):
        return list(csv.reader(io.StringIO(fetch(http, sql, "text/csv", path).decode())))

    header, *lines = read("/v1/query?spreadsheet_safe=true")
    assert header == ["'=h", "s"]
    assert [line[1] for line in lines] == ["'=1+1", "'+a", "'-a", "'@a", "' =a", "'\ta", "a;'=b", "a=b"]
    assert {line[0] for line in lines} == {"-1"}
    assert read("/v1/query")[1] == ["-1", "=1+1"]


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("text/html, */*;q=0.8", "application/json"),
        ("application/json;q=0.5, text/csv", "text/csv"),
        (f"*/*, {ARROW}", ARROW),
        ("", "application/json"),
        (f'text/csv;q=0.5, {ARROW}; codecs="zstd, lz4"', f"{ARROW}; codecs=lz4"),
        (f'{ARROW}; codecs="zstd, lz4"; q=0.1, text/csv', "text/csv"),
    ],
)
def test_accept_picks_the_format(http, accept, chosen):
    response = http.post("/v1/query", json={"sql": "SELECT 1"}, headers={"Accept": accept})
    assert response.headers["content-type"].startswith(chosen)


def test_a_write_is_not_run_if_its_answer_cannot_be_given(http):
    response = http.post("/v1/query", json={"sql": "CREATE TABLE unseen (x INT)"}, headers={"Accept": "image/png"})
    assert "Accept" in refusal(response, 406)
    refusal(http.get("/v1/tables/unseen"), 404)


def test_a_write_gives_a_count_and_a_definition_gives_nothing(http):
    assert query(http, "CREATE TABLE counted (x INT)").json()["rows"] == []
    assert rows(http, "INSERT INTO counted VALUES (1), (2)") == [[2]]
    assert pa.ipc.open_stream(fetch(http, "DROP TABLE counted", ARROW)).read_all().num_rows == 0


def test_einsum_takes_tables_and_inline_arrays(http):
    body = {"equation": "ik,k->i", "operands": ["a", {"array": [1, 0, 2], "dtype": "float64"}]}
    answer = http.post("/v1/einsum", json=body).json()
    assert [column["name"] for column in answer["columns"]] == ["i", "v"]
    assert answer["rows"] == [[0, 4.0], [1, 13.0]]


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64"])
def test_a_dense_result_is_spelled_as_its_rows_are(http, dtype):
    special = 2**60 if dtype == "int64" else float("inf")
    cube = [[[1, special], [3, 4], [5, 6]], [[7, 8], [9, 10], [11, -special]]]
    body = {"equation": "ijk->kij", "operands": [{"array": cube, "dtype": dtype}]}
    assert http.post("/v1/einsum", content=json.dumps(body | {"into": "cube"})).status_code == 200
    assert http.post("/v1/einsum", content=json.dumps(body)).json()["rows"] == rows(http, "FROM cube", route="never")
    http.delete("/v1/tables/cube")


def test_explain_takes_either_body_and_runs_nothing(http):
    plan = http.post("/v1/explain", json={"equation": "ik,kj->ij", "operands": ["a", "b"]}).json()
    assert "contract" in [step["op"] for step in plan["steps"]]
    assert http.post("/v1/explain", json={"sql": "DELETE FROM a"}).json()["steps"]
    assert rows(http, "SELECT count(*) FROM a") == [[6]]


def test_tables_are_listed_described_and_dropped(http):
    query(http, 'CREATE TABLE "x/y z" AS SELECT 1 AS n')
    assert [table["name"] for table in http.get("/v1/tables").json()["tables"]] == ["a", "b", "x/y z"]
    assert http.get("/v1/tables/x%2Fy%20z").json()["rows"] == 1
    assert http.delete("/v1/tables/x%2Fy%20z").status_code == 200
    assert "x/y z" in refusal(http.delete("/v1/tables/x%2Fy%20z"), 404)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not JSON"),
        (b'{"sql": "\\ud800"}', "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b"[]", "dictionary"),
        (b"{}", "sql"),
        (b'{"sql": "SELECT 1", "sqll": 1}', "sqll"),
        (b'{"sql": "SELECT 1", "options": {"route": "fast"}}', "options.route"),
        (b'{"sql": "SELEC 1"}', "SELEC"),
    ],
)
def test_a_bad_request_is_told_why(http, body, named):
    assert named in refusal(http.post("/v1/query", content=body), 400)


def test_unknown_routes_have_the_same_errors(http):
    refusal(http.get("/v2/query"), 404)
    refusal(http.get("/v1/query"), 405)
    assert "mode" in refusal(http.put("/v1/tables/t?mode=merge", content=b""), 400)


def test_a_late_failure_is_never_a_short_answer(http, server):
    sql = "SELECT CASE WHEN range = 3_000_000 THEN error('late') ELSE range END FROM range(4_000_000)"
    for accept in (ARROW, "text/csv"):
        with pytest.raises(httpx.RemoteProtocolError):
            http.post("/v1/query", json={"sql": sql}, headers={"Accept": accept})
    assert "late" in refusal(query(http, sql.replace("000_000", "00_000")), 400)
    eventually(lambda: is_idle(server))


def test_a_timeout_holds_while_a_dense_result_is_encoded(http):
    body = {"equation": "i,j", "operands": [{"array": [0.5] * 3000}] * 2, "options": {"timeout_s": 0.2}}
    assert "timeout_s" in refusal(http.post("/v1/einsum", json=body), 408)


def test_a_fault_in_the_server_shows_only_in_its_log(http, server, monkeypatch, caplog):
    monkeypatch.setattr(server.engine, "tables", lambda context: {}["a secret path"])
    response = http.get("/v1/tables")
    assert response.headers["x-request-id"] in refusal(response, 500)
    assert "secret" not in response.text
    assert "a secret path" in caplog.text


def test_a_request_keeps_its_own_id_if_that_is_plain(http):
    assert http.get("/healthz", headers={"X-Request-ID": "job-7"}).headers["x-request-id"] == "job-7"
    assert " " not in http.get("/healthz", headers={"X-Request-ID": "a status=200"}).headers["x-request-id"]


def test_metrics_count_requests_and_routing(http):
    def sample():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = sample()
    query(http, PRODUCT, route="always")
    query(http, "SELECT i, mad(a.v * b.v) FROM a JOIN b USING (k) GROUP BY i", route="always")
    query(http, "SELEC")
    after = sample()
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["einquery_requests_total", "200", "http", "query"] == 2
    assert grown["einquery_requests_total", "400", "http", "query"] == 1
    assert grown["einquery_request_seconds_count", "http", "query"] == 3
    assert (grown["einquery_routed_total",], grown["einquery_declined_total",]) == (1, 1)
    assert after["einquery_requests_queued",] == 0
    assert any("cache" in key[0] for key in after)
    assert any(key[0].startswith("einquery_device_memory") for key in after)


def test_probes_devices_and_the_console(http):
    assert http.get("/healthz").status_code == 200
    assert http.get("/readyz").json()["ready"] is True
    assert [device["name"] for device in http.get("/v1/devices").json()["devices"]] == ["cpu"]
    assert "frame-ancestors 'none'" in http.get("/").headers["content-security-policy"]
    assert http.get("/console/app.js").headers["content-type"].startswith("text/javascript")
    refusal(http.get("/console/..%2Fsettings.py"), 404)


def test_a_backup_is_a_duckdb_file(http, tmp_path):
    (tmp_path / "copy.duckdb").write_bytes(http.get("/v1/backup").content)
    with duckdb.connect(tmp_path / "copy.duckdb") as copy:
        assert copy.sql("SELECT sum(v) FROM b").fetchall() == [(B.sum(),)]


@pytest.mark.parametrize("height", [512, 1021])
@pytest.mark.parametrize(
    ("key", "value", "where"),
    [
        ("n::SMALLINT", "k::FLOAT", "true"),
        ("DATE '2000-01-01' + n::INT", "k::DOUBLE", "true"),
        ("'label ' || n", "k::DOUBLE", "true"),
        ("nullif(n, 900)", "k::DOUBLE", "true"),
        ("n", "nullif(n + k, 1100)::DOUBLE", "true"),
        ("n", "k::DOUBLE", "n + k <> 1100"),
        ("n", "nullif(n + k, 300)::DOUBLE", "n + k <> 1100"),
        ("n", "nullif(n + k, 1100)::DOUBLE", "n < 3 OR n % 7 = k % 7"),
    ],
)
def test_a_large_dense_result_has_duckdbs_rows(http, height, key, value, where):
    cells = f"SELECT {key} AS i, k, {value} AS v FROM range({height}) a(n), range(257) b(k) WHERE {where} ORDER BY n, k"
    sql = "SELECT i, k, v * 2 AS v, v > 9 AS large FROM cells ORDER BY i, k"
    oracle = duckdb.connect()
    for run in (oracle.execute, lambda text: query(http, text)):
        run(f"CREATE OR REPLACE TABLE cells AS {cells}")
    body = {"sql": sql, "options": {"route": "always"}}
    reply = http.post("/v1/query", json=body, headers={"Accept": "application/vnd.apache.arrow.stream"})
    assert pa.ipc.open_stream(reply.content).read_all().equals(oracle.sql(sql).to_arrow_table())
