"""Uploads: an array's time beside DuckDB storing the same rows, and the memory that large and inflating files take.

Both databases are files in a temporary folder. DuckDB starts with the rows already made, as an Arrow table.
"""

from __future__ import annotations

import importlib.util
import io
import multiprocessing
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import einquery
from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import peak_mb, plain_duckdb
from einquery_server.cli.launch import local_server

CHUNK = (8, 720, 1440)  # 33 MB of float32: eight steps of a quarter-degree grid


def run(bench: Bench) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server("--device", bench.device, database=f"{folder}/server.duckdb") as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        if bench.wants("array"):
            yield _array(db, folder, 2048 if bench.quick else 4096)
        if bench.wants("Zarr"):
            yield from _zarr(db, server.flight_url, f"{folder}/store.zarr", 4 if bench.quick else 61)
    if bench.wants("Parquet") and Path("/proc/self/status").exists():
        yield from _inflating(bench)


def _inflating(bench: Bench) -> Iterator[Row]:
    """Tiny files that decode to far more than the server's limits."""
    word = pa.DictionaryArray.from_arrays(np.zeros(1 << 16, "i1"), ["x" * 10_000])
    for name, column in (("one long list", pa.array([np.zeros(1 << 25, "i1")])), ("one word repeated", word)):
        file = io.BytesIO()
        pyarrow.parquet.write_table(pa.table({"c": column}), file, compression="zstd", store_schema=False)
        limits = "--max-upload-bytes", "100MB", "--max-dense-bytes", "100MB"
        with local_server("--device", bench.device, *limits) as server:
            before = peak_mb(server.process.pid)
            response = httpx.put(f"{server.http_url}/v1/tables/t", content=file.getvalue(), timeout=60, trust_env=False)
            if response.status_code != 413:
                raise AssertionError(f"the file was not refused: {response.text}")
            growth = peak_mb(server.process.pid) - before
        yield Row(f"Parquet of {name}, server's growth before refusing", growth, "MB", floor=300)


def _array(db: einquery.Client, folder: str, size: int) -> Row:
    array = np.random.default_rng(0).standard_normal((size, size), np.float32)
    i, j = np.indices(array.shape).reshape(2, -1)
    with plain_duckdb(f"{folder}/plain.duckdb") as plain:
        plain.register("given", pa.table({"i": i, "j": j, "v": array.reshape(-1)}))
        store = "CREATE OR REPLACE TABLE t AS FROM given"
        duckdb_ms = median_ms(lambda: plain.execute(store).fetchall(), repeats=5, budget_s=5)
    ours_ms = median_ms(lambda: db.upload("t", array, mode="replace"), repeats=5, budget_s=5)
    if not np.array_equal(db.sql("FROM t", route="never").to_numpy(), array):
        raise AssertionError("the table differs from the array")
    return Row(f"{size}^2 float32 array", ours_ms, "ms", "1.5x DuckDB's own time", 1.5 * duckdb_ms, floor=1)


def _zarr(db: einquery.Client, url: str, path: str, chunks: int) -> Iterator[Row]:
    work = f"{chunks * np.prod(CHUNK) * 4 / 1e9:.2f} GB Zarr store, client's peak memory"
    if not all(map(importlib.util.find_spec, ("zarr", "xarray"))) or not Path("/proc/self/status").exists():
        yield Row(work, None, "MB", note="needs zarr, xarray and Linux's /proc")
        return
    total = _write_store(path, chunks)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        client_mb = pool.submit(_upload_store, url, path).result()
    if not np.isclose(db.sql("SELECT sum(t) FROM store", route="never").to_numpy(), total, rtol=1e-9):
        raise AssertionError("the table's sum differs from the store's")
    yield Row(work, client_mb, "MB", floor=500, note=f"{db.describe('store')['rows']:,} rows")


def _write_store(path: str, chunks: int) -> float:
    import zarr

    shape, random, total = (chunks * CHUNK[0], *CHUNK[1:]), np.random.default_rng(0), 0.0
    group = zarr.open_group(path, mode="w")
    coordinates = {"time": np.arange(shape[0]), "lat": 90 - np.arange(720) / 4, "lon": np.arange(1440) / 4}
    for name, labels in coordinates.items():
        group.create_array(name, data=labels, dimension_names=[name])
    variable = group.create_array(
        "t", shape=shape, chunks=CHUNK, dtype="f4", dimension_names=list(coordinates), compressors=None
    )
    for start in range(0, shape[0], CHUNK[0]):
        variable[start : start + CHUNK[0]] = block = random.random(CHUNK, np.float32)
        total += block.sum(dtype=np.float64)
    return total


def _upload_store(url: str, path: str) -> float:
    """In a process of its own, whose high-water mark is then the figure."""
    import xarray

    warnings.simplefilter("ignore")
    with einquery.connect(url, progress=False) as db:
        db.upload("store", xarray.open_zarr(path))
    return peak_mb("self")
