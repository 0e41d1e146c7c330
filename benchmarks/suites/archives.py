"""Monthly means of a Zarr store that is queried in place, beside a bare read of its chunks and xarray in memory."""

from __future__ import annotations

import datetime
import json
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, Skip, once_ms
from benchmarks.suites._server import peak_mb, ran_on
from einquery_kernels.host import CORES
from einquery_server.cli.launch import local_server

DAYS, CHUNK_DAYS, FIRST_DAY = 1460, 10, datetime.datetime(2020, 1, 1)
RANGE_DAYS = 1095
MEANS = "SELECT month(time) AS month, lat, lon, avg(heat) AS heat FROM era WHERE time BETWEEN ? AND ? GROUP BY ALL"
FIRST, WARM = "monthly means, first query", "monthly means over a new range of dates, warm"
STREAMED = "peak memory, reducing a store of ten times --memory"


def run(bench: Bench) -> Iterator[Row]:
    try:
        import tensorstore
        import xarray
    except ImportError as error:
        raise Skip(f"needs {error.name}") from None
    shape = (DAYS, 90, 180) if bench.quick else (DAYS, 360, 720)
    with tempfile.TemporaryDirectory() as folder:
        heat = _write_store(tensorstore, Path(folder), shape)
        days = np.datetime64(FIRST_DAY, "ns") + np.arange(DAYS).astype("m8[D]")
        cube = xarray.DataArray(heat, {"time": days}, ("time", "lat", "lon"))
        if bench.wants(FIRST) or bench.wants(WARM):
            yield from _monthly_means(bench, tensorstore, folder, cube)
        if bench.wants(STREAMED) and not bench.quick:
            yield _streamed(bench, tensorstore, Path(folder), heat)


def _monthly_means(bench: Bench, tensorstore: Any, folder: str, cube: Any) -> Iterator[Row]:
    """The first query is a new server's first, and reads every chunk. The files are in the page cache."""
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/heat"}}
    bare = min(once_ms(lambda: tensorstore.open(spec).result().read().result()) for _ in range(2))
    results = []

    def ask(first: int, count: int) -> float:
        dates = [FIRST_DAY + datetime.timedelta(day) for day in (first, first + count - 1)]
        return once_ms(lambda: results.append((result := db.sql(MEANS, dates), result.to_numpy(), dates)))

    with (
        local_server("--device", bench.device, "--read-dirs", folder) as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.attach("era", folder)
        cold = ask(0, DAYS)
        note = f"on {ran_on(results[0][0].stats)}, {cube.nbytes / cold / 1e6:.1f} GB/s"
        targets = {"floor": 0.5, "aim": 0.9} if bench.on_gpu else {}
        yield Row(FIRST, cold, "ms", "a bare read by TensorStore", bare, **targets, note=note)
        first_means = results.pop()[1]
        warm = []
        for first in range(5, DAYS - RANGE_DAYS, 33 if bench.on_gpu else 150):
            results.clear()
            warm.append(ask(first, RANGE_DAYS))
    ((result, means, dates),), expected = results, []
    peer = once_ms(lambda: expected.append(cube.sel(time=slice(*dates)).groupby("time.month").mean()))
    np.testing.assert_allclose(means, expected[0], rtol=1e-5)
    np.testing.assert_allclose(first_means[:, ::37], cube[:, ::37].groupby("time.month").mean(), rtol=1e-5)
    if result.stats["planned"]:
        raise AssertionError("a new range of dates was planned again")
    targets = {"floor": 40, "aim": 200} if bench.on_gpu else {}
    note = f"{RANGE_DAYS:,} days; {result.stats['elapsed_ms']:.1f} ms in the server"
    yield Row(WARM, statistics.median(warm), "ms", "xarray in memory", peer, **targets, note=note)


def _streamed(bench: Bench, tensorstore: Any, folder: Path, heat: np.ndarray) -> Row:
    """The store is the first one ten times over, with links for chunks. The card's budget is a tenth of it too."""
    longer, count = folder / "longer", DAYS // CHUNK_DAYS
    _create(tensorstore, longer, ("time", "lat", "lon"), (10 * DAYS, *heat.shape[1:]), heat.dtype, CHUNK_DAYS)
    for number in range(10 * count):
        (longer / f"c/{number}/0").mkdir(parents=True)
        (longer / f"c/{number}/0/0").hardlink_to(folder / f"heat/c/{number % count}/0/0")
    budgets = "--memory", str(heat.nbytes), "--device-memory", str(heat.nbytes)
    with (
        local_server("--device", bench.device, "--read-dirs", str(folder), *budgets) as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.attach("era", longer)
        result = db.sql("SELECT lat, lon, avg(v) FROM era GROUP BY ALL")
        peak = peak_mb(server.process.pid)
    np.testing.assert_allclose(result.to_numpy()[::37], heat[:, ::37].mean(0, np.float64))
    note = f"{heat.nbytes / 1e8:.1f} GB in {result.stats['elapsed_ms'] / 1e3:.1f} s on {ran_on(result.stats)}"
    return Row(STREAMED, peak, "MB", "--memory", heat.nbytes / 1e6, floor=1, note=note)


def _write_store(tensorstore: Any, folder: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Returns its temperatures, which are noise to a hundredth of a kelvin."""
    heat = np.empty(shape, np.float32)

    def fill(first: int) -> None:
        part = np.random.default_rng(first).standard_normal(dtype=np.float32, out=heat[first : first + CHUNK_DAYS])
        part[...] = np.round(280 + 10 * part, 2)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(fill, range(0, DAYS, CHUNK_DAYS)))
    (folder / "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "group"}))
    _create(tensorstore, folder / "heat", ("time", "lat", "lon"), shape, heat.dtype, CHUNK_DAYS).write(heat).result()
    axes = {"time": np.arange(DAYS), "lat": np.linspace(-90, 90, shape[1]), "lon": np.arange(shape[2]) * 360 / shape[2]}
    for dim, labels in axes.items():
        attrs = {"units": f"days since {FIRST_DAY}"} if dim == "time" else {}
        _create(tensorstore, folder / dim, (dim,), labels.shape, labels.dtype, len(labels), **attrs).write(
            labels
        ).result()
    return heat


def _create(
    tensorstore: Any,
    path: Path,
    dims: tuple[str, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    rows: int,
    **attrs: str,
) -> Any:
    """An array in zstd, cut along its first dimension."""
    metadata = {
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": (rows, *shape[1:])}},
        "codecs": [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": 1}},
        ],
        "dimension_names": dims,
        "attributes": attrs,
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    return tensorstore.open(spec, create=True, context=tensorstore.Context({"file_io_sync": False})).result()
