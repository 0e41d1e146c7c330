"""With `codecs=lz4`, Arrow's own reader finds DuckDB's rows in fewer bytes."""

import duckdb
import pyarrow as pa
import pytest

from support.servers import ARROW, query


@pytest.mark.parametrize(
    ("key", "value", "where", "route"),
    [
        ("n", "n + k / 2", "true", "always"),
        ("n", "n + k / 2", "true", "never"),
        ("'row ' || (n + 1000)", "nullif(n + k, 300)::DOUBLE", "true", "always"),
        ("TIMESTAMPTZ '2020-01-01 00:00Z' + INTERVAL (n) HOUR", "(n + k)::INTEGER", "n + k <> 300", "always"),
    ],
)
def test_a_client_that_asks_for_lz4_gets_the_same_rows(http, key, value, where, route):
    cells = f"SELECT {key} AS i, k, {value} AS v FROM range(1100) a(n), range(257) b(k) WHERE {where} ORDER BY n, k"
    sql = "SELECT i, k, v * 2 AS v FROM cells ORDER BY i, k"
    oracle = duckdb.connect()
    oracle.execute("SET TimeZone = 'UTC'")
    for run in (oracle.execute, lambda text: query(http, text)):
        run(f"CREATE OR REPLACE TABLE cells AS {cells}")
    expected, sizes = oracle.sql(sql).to_arrow_table(), []
    for codecs in ("", "; codecs=zstd", "; codecs=lz4"):
        body = {"sql": sql, "options": {"route": route}}
        reply = http.post("/v1/query", json=body, headers={"Accept": ARROW + codecs})
        got = pa.ipc.open_stream(reply.content).read_all()
        assert got.equals(expected) and b"einquery:stats" in got.schema.metadata
        sizes.append(len(reply.content) / expected.nbytes)
    assert min(sizes[:2]) > 0.9
    assert sizes[2] < 0.6
