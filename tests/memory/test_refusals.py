"""A real server on a small machine: what does not fit goes to DuckDB or is refused by name, and nothing is lost."""

import io
import json

import httpx
import numpy as np
import pytest

import einquery
from einquery_server.cli.launch import local_server
from support.servers import query, refusal, rows

LIMIT = r"server's 640 MiB \(--memory\)"


@pytest.fixture(scope="module")
def small():
    with local_server("--device", "cpu", "--memory", "640MiB", "--host-memory", "4GB") as server:
        yield server


@pytest.fixture(scope="module")
def db(small):
    with einquery.connect(small.flight_url, progress=False) as client:
        yield client


@pytest.fixture(scope="module")
def http(small):
    with httpx.Client(base_url=small.http_url, timeout=60, trust_env=False) as client:
        yield client


def test_an_array_that_cannot_fit_is_refused_and_the_old_table_stays(db):
    db.upload("t", np.arange(3), mode="replace")
    with pytest.raises(einquery.Error, match=LIMIT) as refused:
        db.upload("t", np.zeros((8000, 8000)), mode="replace")
    assert (refused.value.code, refused.value.status) == ("too_large", 413)
    assert db.sql("FROM t").to_numpy().tolist() == [0, 1, 2]


def test_an_einsum_whose_result_cannot_fit_is_refused(db):
    with pytest.raises(einquery.Error, match=LIMIT):
        db.einsum("i,j->ij", np.ones(8000), np.ones(8000))
    assert db.einsum("i,j->ij", np.ones(2000), np.ones(2000)).to_numpy().sum() == 2000**2


def test_a_query_that_cannot_be_planned_in_memory_runs_in_duckdb(db):
    db.upload("x", np.ones(3000), mode="replace")
    result = db.sql("SELECT (a.i * b.i) % 7, sum(a.v * b.v) FROM x a, x b GROUP BY 1 ORDER BY 1", route="always")
    assert result.to_arrow()[1].to_pylist() == np.bincount(np.outer(range(3000), range(3000)).ravel() % 7).tolist()
    assert "--memory" in result.stats["declined"][0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/einsum", '{"equation": "ij->", "operands": [{"array": [' + "[1]," * 3_000_000 + "[1]]}]}"),
        ("/v1/query", json.dumps({"sql": "SELECT 1 IN (" + "1," * 400_000 + "1)"})),
    ],
    ids=["an inline array", "a list of literals"],
)
def test_a_request_that_would_take_too_much_to_parse_is_refused(http, path, body):
    assert "--memory" in refusal(http.post(path, content=body), 413)


def test_a_large_body_keeps_its_options_and_its_errors(http):
    padding = " " * 300_000
    assert rows(http, f"SELECT {padding} current_setting('TimeZone')", timezone="Asia/Tokyo") == [["Asia/Tokyo"]]
    assert "not JSON" in refusal(http.post("/v1/query", content="{" + padding), 400)


def test_an_array_in_fortran_order_is_stored_as_it_reads(http, db):
    file, array = io.BytesIO(), np.arange(400_000.0).reshape(500, 800).T
    np.save(file, array)
    assert http.put("/v1/tables/f", content=file.getvalue()).status_code == 200
    assert np.array_equal(db.sql("FROM f", route="never").to_numpy(), array)


def test_duckdbs_refusal_names_the_limit(http):
    assert "--memory" in refusal(query(http, "SELECT len(list(range)) FROM range(100_000_000)"), 422)
    assert "einquery_memory_reserved_bytes 0.0" in http.get("/metrics").text


def test_a_statement_that_cannot_spill_gets_the_memory_of_cached_tensors():
    with (
        local_server("--device", "cpu", "--memory", "900MiB") as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.upload("a", np.ones((5500, 5500)))
        assert db.sql("SELECT len(list(range)) FROM range(18_000_000)", route="never").to_numpy() == 18_000_000
