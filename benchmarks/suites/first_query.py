"""Inferring the layout of a stored table and loading it: time beside DuckDB's own scan, and extra memory.

The table is 4096 x 4096 DOUBLE cells, then ten times as many, in a DuckDB file that a new server opens. Loading is
the first matrix-vector query's time less the second's. Extra memory is the peak growth of the server's resident
memory during the first, DuckDB's own buffers included.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Row, once_ms
from benchmarks.suites._server import Http, MemoryWatch, kernel_steps, plain_duckdb, stats_of
from einquery_server.cli.launch import local_server

SIDE = 4096
QUERY = "SELECT i, SUM({a}.v * x.v) AS v FROM {a} JOIN x USING (k) GROUP BY i ORDER BY i"


def run(bench: Bench) -> Iterator[Row]:
    costs = []
    for rows in (SIDE,) if bench.quick else (SIDE, 10 * SIDE):
        work = f"{rows} x {SIDE}"
        if not bench.wants(work):
            continue
        with tempfile.TemporaryDirectory() as folder:
            database = str(Path(folder, "stored.duckdb"))
            expected = _store(database, rows)
            scan_ms, sum_ms = _scan_times(database)
            load_ms, extra_mb = _first_query(bench, database, expected)
        costs.append((load_ms, extra_mb))
        yield Row(f"{work}: inference and loading", load_ms, "ms", "3 x DuckDB scan to Arrow", 3 * scan_ms, aim=1)
        yield Row(f"{work}: inference and loading", load_ms, "ms", "3 x DuckDB column sums", 3 * sum_ms)
        yield Row(f"{work}: extra memory", extra_mb, "MB", "3 x the tensor", 3 * rows * SIDE * 8 / 1e6, floor=1)
    if len(costs) == 2:
        for name, unit, small, large in zip(("time", "memory"), ("ms", "MB"), *costs, strict=True):
            yield Row(f"{name} at ten times the cells", large, unit, "10 x the smaller table's", 10 * small)


def _store(database: str, rows: int) -> np.ndarray:
    with plain_duckdb(database) as plain:
        cells = f"SELECT n // {SIDE} AS i, n % {SIDE} AS k, hash(n) / 2e19 AS v FROM range({rows * SIDE}) r(n)"
        plain.execute(f"CREATE TABLE a AS {cells}")
        plain.execute(f"CREATE TABLE small AS FROM a LIMIT {64 * SIDE}")
        plain.execute(f"CREATE TABLE x AS SELECT k, sin(k) AS v FROM range({SIDE}) r(k)")
        return plain.sql(QUERY.format(a="a")).fetchnumpy()["v"]


def _scan_times(database: str) -> tuple[float, float]:
    """Streaming every row out as Arrow, and summing every column inside DuckDB; each on a newly opened file."""
    with plain_duckdb(database) as plain:
        scan_ms = once_ms(lambda: sum(batch.num_rows for batch in plain.sql("FROM a").to_arrow_reader()))
    with plain_duckdb(database) as plain:
        return scan_ms, once_ms(lambda: plain.sql("SELECT SUM(COLUMNS(*)) FROM a").fetchall())


def _first_query(bench: Bench, database: str, expected: np.ndarray) -> tuple[float, float]:
    with local_server("--device", bench.device, database=database) as server:
        http = Http(server)
        http.query(QUERY.format(a="small"), route="always")  # what a server pays once is not this table's cost
        query = QUERY.format(a="a")
        with MemoryWatch(server) as memory:
            first_ms = once_ms(lambda: http.query(query, route="always"))
        second_ms = once_ms(lambda: http.query(query, route="always"))
        answer = http.query(query, route="always")
    if not kernel_steps(stats_of(answer)):
        raise AssertionError(f"no kernel ran: {stats_of(answer)['declined']}")
    np.testing.assert_allclose(answer["v"].to_numpy(), expected, rtol=0, atol=1e-9)
    return first_ms - second_ms, memory.peak_mb - memory.start_mb
