"""A DOUBLE matrix product from a separate client process, beside DuckDB, NumPy and PyTorch.

Cold is the first query after the upload. Warm has its inputs resident and its plan cached. Every time runs from
the request until the client holds the whole result. The peers run in this process, on data that they already hold.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._server import Http, kernel_steps, plain_duckdb, ran_on, stats_of
from einquery_server.cli.launch import local_server

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"


def run(bench: Bench) -> Iterator[Row]:
    torch = bench.torch()
    sql_size, sql_floor = (1024, 100) if bench.on_gpu else (512, 30)
    large_size = 4096 if bench.on_gpu else 2048
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        for size in (sql_size,) if bench.quick else (sql_size, large_size):
            if not bench.wants(f"{size}^3"):
                continue
            a, b = np.random.default_rng(size).standard_normal((2, size, size))
            db.upload("a", a, dims=("i", "k"), mode="replace")
            db.upload("b", b, dims=("k", "j"), mode="replace")
            if size == sql_size:
                yield from _over_http(Http(server), a, b, sql_floor)
            yield from _over_flight(db, a, b, bench, torch)


def _over_http(http: Http, a: np.ndarray, b: np.ndarray, floor: float) -> Iterator[Row]:
    start = time.perf_counter()
    answer = http.query(PRODUCT)
    cold_ms = (time.perf_counter() - start) * 1e3
    _check(_matrix(answer, len(a)), a @ b)
    warm_ms = median_ms(lambda: http.query(PRODUCT))
    json_ms = median_ms(lambda: http.query_json(PRODUCT), repeats=3, budget_s=0.5, warmups=0)

    with plain_duckdb() as plain:
        for name, keys, matrix in (("a", "ik", a), ("b", "kj", b)):
            columns = dict(zip(keys, np.indices(matrix.shape).reshape(2, -1), strict=True))
            plain.from_arrow(pa.table({**columns, "v": matrix.reshape(-1)})).create(name)
        duckdb_ms = median_ms(lambda: plain.sql(PRODUCT).to_arrow_table(), repeats=3, budget_s=2, warmups=0)

    work, where = f"{len(a)}^3 SQL over HTTP", f"on {ran_on(stats_of(answer))}"
    yield Row(f"{work}, Arrow, cold", cold_ms, "ms", "DuckDB", duckdb_ms, note=where)
    yield Row(f"{work}, Arrow, warm", warm_ms, "ms", "DuckDB", duckdb_ms, floor=floor, note=where)
    yield Row(f"{work}, JSON parsed in Python, warm", json_ms, "ms", "DuckDB", duckdb_ms, note=where)


def _over_flight(
    db: einquery.Client, a: np.ndarray, b: np.ndarray, bench: Bench, torch: ModuleType | None
) -> Iterator[Row]:
    size, expected = len(a), a @ b
    numpy_ms = median_ms(lambda: a @ b, repeats=5, budget_s=0.5, warmups=0)
    db.upload("a", a, dims=("i", "k"), mode="replace")
    db.upload("b", b, dims=("k", "j"), mode="replace")
    cold_ms = once_ms(lambda: db.sql(PRODUCT).to_numpy())
    _check(db.sql(PRODUCT).to_numpy(), expected)
    _check(db.einsum("ik,kj->ij", "a", "b").to_numpy(), expected)

    kernel_ms = []

    def product() -> None:
        result = db.sql(PRODUCT)
        result.to_numpy()
        kernel_ms.append(sum(step["elapsed_ms"] for step in kernel_steps(result.stats)))

    sql_ms = median_ms(product, budget_s=0.7, warmups=0)
    einsum_ms = median_ms(lambda: db.einsum("ik,kj->ij", "a", "b").to_numpy(), budget_s=0.7, warmups=0)
    work = f"{size}^3 SQL over Flight, to an array"
    yield Row(f"{work}, cold", cold_ms, "ms", "NumPy a @ b", numpy_ms)
    yield Row(f"{work}, warm", sql_ms, "ms", "NumPy a @ b", numpy_ms)
    yield Row(f"{size}^3 einsum over Flight, to an array, warm", einsum_ms, "ms", "NumPy a @ b", numpy_ms)
    if torch is None:
        return
    x, y = (torch.from_numpy(matrix).to(bench.device) for matrix in (a, b))
    yield Row(f"{work}, warm", sql_ms, "ms", "PyTorch (a @ b).cpu()", median_ms(lambda: (x @ y).cpu(), budget_s=0.5))
    if bench.on_gpu:
        cublas_ms = median_ms(lambda: (x @ y, torch.cuda.synchronize()))
        floor = 0.7 if size == 4096 else None
        yield Row(f"{size}^3 SQL, its kernel step", float(np.median(kernel_ms)), "ms", "cuBLAS", cublas_ms, floor=floor)


def _matrix(table: pa.Table, size: int) -> np.ndarray:
    matrix = np.full((size, size), np.nan)
    matrix[table["i"].to_numpy(), table["j"].to_numpy()] = table["v"].to_numpy()
    return matrix


def _check(got: np.ndarray, expected: np.ndarray) -> None:
    if got.shape != expected.shape or not np.abs(got - expected).max() < 1e-10:
        raise AssertionError("the product differs from NumPy's")
