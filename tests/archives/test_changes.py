"""Stores that change, break or point elsewhere after they are attached."""

import os
import shutil
import time

import numpy as np
import pytest
import zarr

import einquery
from einquery import Error
from support.servers import start
from support.stores import reads, weather, write_store

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SUM = "SELECT sum(rain) FROM t"


@pytest.fixture(params=["auto", "never"])
def route(request):
    return request.param


@pytest.fixture
def store(db, tmp_path):
    write_store(tmp_path / "a.zarr", weather(40), time=10)
    time.sleep(0.03)  # a file that was written within a tick of the clock is not cached
    db.attach("t", tmp_path / "a.zarr")
    return tmp_path / "a.zarr"


def test_only_a_chunk_that_changed_is_read_again(db, store, route):
    rain = zarr.open_array(store / "rain")
    assert [reads(db.sql(SUM, route=route).stats, "fetched") for _ in range(2)] == [{"rain": 4}, {"rain": 0}]
    for value in (1.0, 2.0):
        rain[10:20] = value
        result = db.sql(SUM, route=route)
        assert result.to_numpy() == pytest.approx(rain[:].sum())
        assert reads(result.stats, "fetched") == {"rain": 1} and not result.stats["planned"]


def test_rows_that_duckdb_computed_from_it_are_not_kept(db, store):
    sql = "WITH d AS (SELECT time, lat, mad(rain) AS m FROM t GROUP BY ALL) SELECT lat, sum(m) FROM d GROUP BY ALL"
    assert db.sql(sql, route="always").to_numpy().all()
    zarr.open_array(store / "rain")[:] = 1
    assert not db.sql(sql, route="always").to_numpy().any()


def test_a_missing_chunk_is_its_fill_value(db, store, route):
    db.sql("SELECT sum(rain), sum(kind) FROM t", route=route)
    (store / "rain/c/1/0/0").unlink(), (store / "kind/c/1/0/0").unlink()
    sql = "SELECT count(rain) AS rain, count(kind) AS kind, max(abs(kind)) AS most FROM t"
    sql += " WHERE day(time) BETWEEN 11 AND 20"
    assert db.sql(sql, route=route).to_arrow().to_pylist() == [{"rain": 0, "kind": 700, "most": 0}]


@pytest.mark.parametrize("damage", [b"", b"not zstd", None], ids=["empty", "garbage", "pipe"])
def test_a_damaged_chunk_is_an_error_that_names_it(db, store, route, damage):
    db.sql(SUM, route=route)
    (chunk := store / "rain/c/2/0/0").unlink()
    os.mkfifo(chunk) if damage is None else chunk.write_bytes(damage)
    with db.session() as session, pytest.raises(Error) as caught:
        session.sql(SUM, route=route)
    assert caught.value.code == "io_error"
    assert caught.value.message.startswith(f"cannot read the chunk [20:30, 0:7, 0:10] of 'rain' in {chunk}: ")
    assert db.sql(f"{SUM} WHERE time < '2020-01-21'", route=route).to_numpy() > 0


@pytest.mark.parametrize("form", ["NETCDF3_64BIT", "NETCDF4"])
def test_a_netcdf_file_that_is_rewritten_or_cut_off(db, tmp_path, route, form):
    for seed in range(2):
        (data := weather(400, seed=seed)[["rain"]]).to_netcdf(
            tmp_path / "a.nc", format=form, unlimited_dims=["time"] * seed
        )
        db.attach("t", tmp_path / "a.nc") if not seed else None
        assert db.sql(SUM, route=route).to_numpy() == pytest.approx(data.rain.sum().item())
    os.truncate(tmp_path / "a.nc", 100_000)
    with pytest.raises(Error, match=r"cannot read .*a\.nc"):
        db.sql(SUM, route=route)


def test_appended_days_and_new_files_are_seen(db, tmp_path, route):
    data = weather(30)
    data.isel(time=slice(10)).to_zarr(tmp_path / "a.zarr"), data.isel(time=slice(10)).to_netcdf(tmp_path / "0.nc")
    db.attach("t", tmp_path / "a.zarr"), db.attach("u", f"{tmp_path}/*.nc")
    for stop in (20, 30):
        data.isel(time=slice(stop - 10, stop)).to_zarr(tmp_path / "a.zarr", append_dim="time")
        data.isel(time=slice(stop - 10, stop)).to_netcdf(tmp_path / f"{stop}.nc")
        for name in "tu":
            got = db.sql(f"SELECT sum(rain) FROM {name} WHERE day(time) > 5", route=route).to_numpy()
            assert got == pytest.approx(data.rain[5:stop].sum().item())
            assert db.describe(name)["rows"] == stop * 70


def test_a_store_that_is_gone_or_has_other_columns_is_an_error(db, store, route):
    db.sql(SUM, route=route)
    shutil.rmtree(store)
    with pytest.raises(Error, match="no Zarr store or NetCDF file"):
        db.sql(SUM, route=route)
    assert [table["name"] for table in db.tables()] == ["t"]
    write_store(store, weather(40).astype(np.float32))
    with pytest.raises(Error, match="attach it again"):
        db.sql(SUM, route=route)


def test_nothing_outside_the_read_dirs_is_reached(tmp_path, route):
    inside, outside = tmp_path / "data", tmp_path / "data2"
    for folder in (inside, outside):
        write_store(folder / "a.zarr", weather(20), time=10)
        weather(2).to_netcdf(folder / "a.nc")
    (inside / "link.zarr").symlink_to(outside / "a.zarr"), (inside / "b.nc").symlink_to(outside / "a.nc")
    database = inside / "db.duckdb"
    with start(read_dirs=[inside], database=str(database)) as server, einquery.connect(server.flight_url) as db:

        def assert_refused(call, *arguments, **options):
            with pytest.raises(Error, match="--read-dirs") as caught:
                call(*arguments, **options)
            assert caught.value.status == 403

        places = [
            outside / "a.zarr",
            outside / "none",
            f"{inside}/../data2/a.nc",
            inside / "link.zarr",
            f"{inside}/*.nc",
        ]
        for location in (*places, f"{tmp_path}/*/a.nc", database, f"file://{inside}/a.nc"):
            assert_refused(db.attach, "t", location)
        db.attach("t", inside / "a.zarr")
        db.sql(SUM, route=route)
        (inside / "a.zarr/rain/c/1/0/0").unlink()
        (inside / "a.zarr/rain/c/1/0/0").symlink_to(outside / "a.zarr/rain/c/1/0/0")
        assert_refused(db.sql, SUM, route=route)
        (inside / "a.zarr/more").symlink_to(outside / "a.zarr/rain")
        assert_refused(db.attach, "u", inside / "a.zarr")
    with start(database=str(database)) as server, einquery.connect(server.flight_url) as db:
        assert_refused(db.sql, "SELECT sum(heat) FROM t", route=route)
