"""A repeated small query takes a short cut to DuckDB. It must still run, and see what the usual path would."""

import pytest

from einquery_server.engine import lookups
from support.servers import query, refusal, rows, start


@pytest.fixture(scope="module")
def server():
    with start() as running:
        yield running


@pytest.fixture
def short_cuts(monkeypatch):
    monkeypatch.setattr(lookups, "QUICK_MS", 60_000)
    taken, call = [], lookups.Lookup.__call__
    monkeypatch.setattr(lookups.Lookup, "__call__", lambda *arguments: taken.append(1) or call(*arguments))
    return taken


def test_repeats_equal_the_first_answer_and_see_each_write(http, short_cuts):
    rows(http, "CREATE TABLE t (k INT, h UHUGEINT, moment TIMESTAMPTZ)")
    sql = "SELECT k, h, hour(moment) AS hour FROM t WHERE k >= ? ORDER BY k"
    for k in range(3):
        rows(http, f"INSERT INTO t VALUES ({k}, {2**127 + k}, '2020-01-01 05:00:00+00')")
        for zone, hour, least in (("UTC", 5, 0), ("Asia/Tokyo", 14, 0), ("UTC", 5, 1)):
            body = {"sql": sql, "params": [least], "options": {"timezone": zone}}
            first, *again = (http.post("/v1/query", json=body).json() for _ in range(3))
            assert first["rows"] == [[n, str(2**127 + n), hour] for n in range(least, k + 1)]
            assert all((each["columns"], each["rows"]) == (first["columns"], first["rows"]) for each in again)
    assert len(short_cuts) == 18
    rows(http, "DROP TABLE t")
    refusal(http.post("/v1/query", json=body), 400)


@pytest.mark.parametrize(
    "sql",
    [
        "FROM range(9) WHERE random() < 0.5",
        "FROM lucky",
        "FROM range(9) WHERE range < second(now())",
        "FROM range(140_000)",
        "SELECT 1; SELECT 2",
    ],
)
def test_what_may_be_large_or_do_more_takes_the_usual_path(http, short_cuts, sql):
    rows(http, "CREATE OR REPLACE VIEW lucky AS FROM range(9) WHERE random() < 0.5")
    assert [query(http, sql).status_code for _ in range(2)] == [200, 200]
    assert not short_cuts
