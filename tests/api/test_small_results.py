"""A small result is sent in one piece, and reads back as the table that DuckDB gives."""

import duckdb
import pyarrow as pa
import pytest

import einquery
from einquery_server.api.encodings import ARROW
from support.servers import start

NOT_COMPARABLE = {"float", "double", "double_array"}  # they hold NaN
COLUMNS = [name for name in duckdb.sql("FROM test_all_types()").columns if name not in NOT_COMPARABLE]
SELECTS = [
    *(f'SELECT "{name}" FROM test_all_types()' for name in COLUMNS),
    "SELECT [{'e': 'b'::ENUM('a', 'b')}] AS deep",
    "SELECT 1 AS n, 'a'::ENUM('a') AS e WHERE false",
    "SELECT 1 AS n WHERE false",
]


@pytest.fixture(scope="module")
def server():
    with start() as running:
        yield running


def test_every_type_arrives_over_both_protocols(server, http):
    with duckdb.connect() as plain, einquery.connect(server.flight_url) as db:
        plain.execute("SET TimeZone = 'UTC'")
        for sql in SELECTS:
            want = plain.sql(sql).to_arrow_table()
            reply = http.post("/v1/query", json={"sql": sql}, headers={"Accept": ARROW})
            assert pa.ipc.open_stream(reply.content).read_all().equals(want), sql
            assert db.sql(sql).to_arrow().equals(want), sql
