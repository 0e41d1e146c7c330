"""What a real server's caches and DuckDB do when a request wants their memory."""

import contextlib

import duckdb
import numpy as np
import pytest

from einquery_server import memory
from einquery_server.context import Context
from einquery_server.database.reading import batch_rows
from support.servers import eventually, http_client, rows

LIMIT = "SELECT parse_formatted_bytes(current_setting('memory_limit'))::BIGINT"


@contextlib.contextmanager
def wanting(server, nbytes):
    """Another request reserves memory, which it never touches."""
    with memory.Account(server.engine.memory, Context()), memory.reserve(nbytes, "another request"):
        yield


def test_every_cache_gives_way_and_the_answers_stay_the_same(device_server, device_db):
    a = np.random.default_rng(0).integers(0, 9, (600, 600)).astype(float)
    device_db.upload("a", a, mode="replace")
    assert np.array_equal(device_db.einsum("ik,kj->ij", "a", "a").to_numpy(), a @ a)
    with http_client(device_server) as http:
        assert http.post("/v1/console/run", json={"request": {"sql": "FROM range(1000)"}}).json()["result_id"]
    assert device_server.engine.counters()["host_cache_bytes"] >= a.nbytes
    with contextlib.suppress(memory.NoMemory), wanting(device_server, device_server.engine.memory.largest):
        pass
    assert device_server.engine.counters()["host_cache_bytes"] == 0
    again = device_db.einsum("ik,kj->ij", "a", "a")
    assert again.stats["planned"]
    assert np.array_equal(again.to_numpy(), a @ a)


def test_duckdb_lends_its_unspent_limit_and_gets_it_back(server, http):
    [[before]] = rows(http, LIMIT)
    with wanting(server, server.engine.memory.largest // 2):
        assert rows(http, LIMIT)[0][0] < 0.75 * before
    eventually(lambda: rows(http, LIMIT)[0][0] > 0.9 * before)


@pytest.mark.parametrize(
    ("values", "count"),
    [("1, 2.0", 65536), ("'text'", 8192), ("{'v': range(64)::DOUBLE[64]}", 16384), ("range(4096)::FLOAT[4096]", 2048)],
)
def test_wider_rows_leave_duckdb_in_shorter_batches(values, count):
    assert batch_rows(duckdb.sql(f"SELECT {values}").types, 8 << 20) == count
