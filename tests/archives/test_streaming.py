"""Stores that are larger than memory, on one device and on a cluster."""

import numpy as np
import pytest
import xarray as xr

from einquery_kernels.layout import Strided, Tabled, View, row_major
from einquery_server.archives import Archives, Reading, Source
from einquery_server.runtime.assemble import from_chunks
from einquery_server.runtime.blocks.chunks import enclosing
from einquery_server.runtime.blocks.layouts import Cells, divide
from einquery_server.runtime.opening import open_devices
from einquery_server.tensor.selection import UNWANTED, OpenColumn, Selection
from generate.attached import run_worlds
from support.blocks import serving, steps
from support.servers import eventually, settings
from support.stores import on_kernels, reads, weather, write_store

BUDGET = 4 << 20
WEATHER = weather(days=1460, lats=60, lons=120)[["heat"]]
HEAT = WEATHER.heat.astype(np.float64)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    assert WEATHER.heat.nbytes > 10 * BUDGET
    return write_store(tmp_path_factory.mktemp("large") / "a.zarr", WEATHER, time=10, lat=30)


@pytest.fixture(scope="module")
def small(device, store):
    with serving(device=device, read_dirs=[store], host_memory=BUDGET, device_memory=BUDGET) as (server, db):
        db.attach("t", store)
        yield server, db


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT lat, lon, avg(heat) AS v FROM t GROUP BY ALL", lambda: HEAT.mean("time")),
        (
            "SELECT time, max(heat) - min(heat) AS v FROM t GROUP BY ALL",
            lambda: HEAT.max(["lat", "lon"]) - HEAT.min(["lat", "lon"]),
        ),
        (
            "SELECT year(time) AS year, lon, sum(heat) AS v FROM t GROUP BY ALL",
            lambda: HEAT.sum("lat").groupby("time.year").sum(),
        ),
    ],
    ids=["mean", "range", "yearly"],
)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_ten_times_the_budgets_is_reduced_within_them_in_one_pass(small, device, sql, expected):
    server, db = small
    result = db.sql(sql)
    xr.testing.assert_allclose(result.to_xarray().reset_coords(drop=True), expected())
    assert on_kernels(result.stats) and {step["device"] for step in steps(result.stats, "reduce")} == {device}
    assert reads(result.stats) == {"heat": 292} and reads(result.stats, "fetched")["heat"] < 1.1 * 292
    assert server.engine._database.archives.nbytes <= BUDGET


def test_einsum_and_duckdb_stream_it_too(small):
    _, db = small
    weights = np.cos(np.radians(WEATHER.lat))
    result = db.einsum("tyx,y->t", "t", weights)
    np.testing.assert_allclose(result.to_numpy(), (HEAT * weights).sum(["lat", "lon"]), rtol=1e-9)
    assert db.sql("SELECT avg(heat) FROM t", route="never").to_numpy() == pytest.approx(HEAT.mean().item())
    assert reads(db.sql("FROM t LIMIT 5").stats, "fetched")["heat"] < 50


@pytest.mark.parametrize(
    ("key", "route"),
    [
        ("month(time)", "never"),
        ("month(time)", "auto"),
        ("date_trunc('month', time)", "auto"),
        ("time", "auto"),
        ("dayofweek(time)", "auto"),
        ("lat", "auto"),
    ],
)
def test_one_month_of_it_reads_only_that_months_chunks(small, key, route):
    _, db = small
    sql = f"SELECT {key} AS k, sum(heat) AS v FROM t WHERE time >= ?::DATE AND time < ?::DATE GROUP BY ALL"
    for run, (month, following) in enumerate([("2020-03", "2020-04"), ("2022-07", "2022-08"), ("2023-02", "2023-03")]):
        result = db.sql(sql, [f"{month}-01", f"{following}-01"], route=route)
        assert result.to_numpy().sum() == pytest.approx(HEAT.sel(time=month).sum().item())
        days = np.flatnonzero(WEATHER.time.dt.strftime("%Y-%m") == month)
        assert reads(result.stats) == {"heat": 2 * len(set(days // 10))} and not (run and result.stats["planned"])


def test_workers_read_their_own_chunks(store):
    with serving(cluster="local", read_dirs=[store], host_memory=8 * BUDGET) as (server, db):
        eventually(lambda: server.engine.readiness()["workers"] == 2, 60)
        db.attach("t", store)
        result = db.sql("SELECT lat, lon, avg(heat) AS mean, max(heat) AS most FROM t GROUP BY ALL")
        got = result.to_xarray(value=["mean", "most"])
        np.testing.assert_allclose([got["mean"], got["most"]], [HEAT.mean("time"), HEAT.max("time")])
        assert on_kernels(result.stats) and len({step["worker"] for step in steps(result.stats, "reduce")}) == 2
        assert (reads(result.stats), reads(result.stats, "fetched")) == ({"heat": 292}, {"heat": 0})


def test_a_selection_is_the_same_whether_the_host_or_a_device_puts_it_together(device, tmp_path):
    data, rng = weather(days=23)[["heat"]], np.random.default_rng(0)
    given = settings(read_dirs=[tmp_path])
    reading = Reading(Archives(given), lambda: None, {})
    (table,) = reading.archive(Source(write_store(tmp_path, data, time=5, lat=3, lon=4))).tables
    (own, *_), _ = open_devices(device, given.kernel_dir, None, None, "off")
    for trial in range(40):
        lines = [
            np.arange(extent)[rng.integers(3) :: rng.integers(1, 4)]
            if rng.random() < 0.5
            else rng.integers(0, extent, 6)
            for extent in data.heat.shape
        ]
        cells, wanted = data.heat.values[np.ix_(*lines)], np.arange(len(lines[0])) % 3 != trial % 5
        positions = [np.where(wanted, lines[0], UNWANTED), *lines[1:]]
        dtype = np.dtype("i4" if trial % 2 else "f4")
        selection = Selection(OpenColumn(reading, "t", table, table.columns["heat"]), positions, dtype, trial % 2)
        on_device = own.backend.download(View(from_chunks(own, selection), row_major(cells.shape)))
        for got in (selection.to_host().reshape(cells.shape), on_device):
            np.testing.assert_array_equal(
                got[wanted], (np.nan_to_num(cells) if trial % 2 else cells).astype(dtype)[wanted]
            )


def test_a_block_finds_its_cells_in_the_box_around_them():
    rng, shape = np.random.default_rng(0), (5, 4, 6)
    whole, (a, b, c) = np.arange(120).reshape(shape), row_major(shape)
    views = [
        Cells((c, a, b), 0),
        Cells((a, Strided((6, 4), (1, 6))), 0),
        Cells((Strided((120,), (1,)),), 0),
        Cells((Strided((3,), (24,)), Strided((3,), (24,)), Strided((6,), (-1,))), 11),
        Cells((Tabled(np.array([0, -30, 43, 1])), Strided((2,), (0,))), 56),
    ]
    for view in views * 40:
        parts = [
            (blocks := divide(mode, int(rng.integers(1, mode.extent + 1))))[rng.integers(len(blocks))]
            for mode in view.modes
        ]
        block = Cells(tuple(mode for mode, _ in parts), view.offset + sum(offset for _, offset in parts))
        box, local = enclosing(block, shape)
        wanted, found = (each.offset + sum(np.ix_(*(m.offsets() for m in each.modes))) for each in (block, local))
        np.testing.assert_array_equal(whole[tuple(box)].ravel()[found], wanted)


def test_generated_queries(device):
    counts = run_worlds([20, 31], device)
    assert not counts["differences"] and counts["routed"] > 10
