"""An attached store gives the tables that loading it gives."""

import pathlib
import warnings

import h5py
import iris_sample_data
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import numcodecs

from einquery import Error, loaders
from generate.compare import assert_same
from support.stores import on_kernels, reads, weather

pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr", "ignore:Consolidated metadata", "ignore:WARNING.*not used")
SAMPLES = sorted(pathlib.Path(iris_sample_data.path).rglob("*.nc"))
NUMBERS = ("FLOAT", "DOUBLE", "TINYINT", "SMALLINT", "INTEGER", "UTINYINT", "USMALLINT")


def attach_and_load(db, path, **options):
    """Returns the attached tables, having compared their descriptions, rows and aggregates with the loaded ones."""
    notes = []
    loaded = loaders.load(db, path, "loaded", note=notes.append, **options)
    attached = db.attach("attached", path, **options)
    assert [name.replace("attached", "loaded", 1) for name in attached["tables"]] == list(loaded.tables)
    assert (attached["rows"], attached["notes"]) == (loaded.rows, list(dict.fromkeys(notes)))
    for names in zip(attached["tables"], loaded.tables, strict=True):
        ours, theirs = map(db.describe, names)
        for field in ("kind", "columns", "rows", "dims", "attrs", "element_types"):
            assert ours[field] == theirs[field]
        assert_same(*(db.sql(f"FROM {each['sql']}").to_arrow() for each in (ours, theirs)), tolerance=0)
        values = [f'"{c["name"]}"' for c in ours["columns"][len(ours["dims"]) :] if c["type"] in NUMBERS]
        if values and ours["dims"] and ours["rows"]:
            calls = ", ".join(f"{call}({value})" for value in values for call in ("avg", "count", "min", "max"))
            sql = f'SELECT "{ours["dims"][0]}", {calls} FROM {{}} GROUP BY 1'
            got = db.sql(sql.format(ours["sql"]))
            assert not got.stats["declined"]
            assert_same(got.to_arrow(), db.sql(sql.format(theirs["sql"]), route="never").to_arrow())
    return attached["tables"]


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_sample_files_equal_their_loaded_tables_and_xarray(db, path):
    tables = {tuple(db.describe(name)["dims"]): db.describe(name)["sql"] for name in attach_and_load(db, path)}
    with warnings.catch_warnings(action="ignore"), xr.open_dataset(path) as expected:
        for name, variable in expected.data_vars.items():
            if variable.ndim and variable.dims in tables:  # a scalar only carries attributes, and is never written
                columns = ", ".join(f'"{column}"' for column in (*variable.dims, name))
                got = db.sql(f"SELECT {columns} FROM {tables[variable.dims]}").to_xarray(dims=variable.dims, value=name)
                xr.testing.assert_equal(got.reset_coords(drop=True), variable.reset_coords(drop=True))
            else:
                assert not variable.ndim or len(set(variable.dims)) < variable.ndim


def varied():
    """With packing, text, times, truth values, a scalar, a large 2-d coordinate and several tuples of dimensions."""
    data = weather(days=5, lats=130, lons=130)
    data["heat"].encoding = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    data["kind"].encoding = {"_FillValue": np.int16(2)}
    data["wet"] = data.rain > 0.5
    data["seen"] = ("time", data.time.values + np.timedelta64(90, "m"))
    data["who"] = ("time", np.array(["a", "", "Tromsø", "d", "e"], object))
    data["lag"] = ("time", np.arange(5).astype("m8[h]").astype("m8[ns]"))
    data["total"] = 3.5
    return data.assign_coords(depth=(("lon", "lat"), np.arange(130.0 * 130).reshape(130, 130)), height=2)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_netcdf_of_each_kind(db, tmp_path, form, unlimited):
    varied().to_netcdf(tmp_path / "a.nc", format=form, engine="netcdf4", unlimited_dims=unlimited)
    assert len(attach_and_load(db, tmp_path / "a.nc")) == 4


@pytest.mark.parametrize(
    "filters", [{"zlib": True, "fletcher32": True}, {"compression": "zstd"}, {"compression": "szip"}]
)
def test_compressed_netcdf_is_read_by_the_chunk(db, tmp_path, filters):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("x", 50)
        file.createVariable("t", "i4", "t")[:] = np.arange(30)
        heat = file.createVariable("heat", ">f4", ("t", "x"), chunksizes=(4, 32), endian="big", **filters)
        heat[:10], heat[25:] = np.random.default_rng(0).random((10, 50)), 7
        file.createVariable("x", "i2", ("t", "x"), chunksizes=(8, 8))[:3] = 5  # shorter than its dimension
    attach_and_load(db, tmp_path / "a.nc")
    assert reads(db.sql("SELECT sum(heat) FROM attached WHERE t BETWEEN 4 AND 9").stats) == {"heat": 4}


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_as_xarray_writes_it(db, tmp_path, version):
    data = varied().assign_coords(lat=[f"row {n}" for n in range(130)])
    data["half"] = data.rain.astype(np.float16)
    data.chunk(time=2, lat=100).to_zarr(tmp_path / "a.zarr", group="x/y", zarr_format=version)
    weather(3).to_zarr(tmp_path / "a.zarr", group="z", zarr_format=version)
    with pytest.raises(Error, match="--group: /x/y, /z"):
        db.attach("t", tmp_path / "a.zarr")
    attach_and_load(db, tmp_path / "a.zarr", group="x/y", fill_as="data")
    stats = db.sql("SELECT count(*) FILTER (wet), sum(kind) FROM attached.time_lat_lon WHERE lat = 'row 7'").stats
    assert on_kernels(stats) and reads(stats) == {"wet": 3, "kind": 3}


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (4, 3), "shards": (8, 6)},
        {
            "chunks": (4, 3),
            "chunk_key_encoding": {"name": "v2", "separator": "."},
            "compressors": zarr.codecs.BloscCodec(),
        },
        {"chunks": (4, 3), "filters": [numcodecs.Delta(dtype="int32")], "compressors": numcodecs.LZ4()},
        {"chunks": (4, 3), "zarr_format": 2, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
    ids=["sharded", "blosc", "numcodecs", "column-major"],
)
def test_a_bare_array_with_chunks_that_were_never_written(db, tmp_path, layout):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(19, 10), dtype="int32", fill_value=-7, **layout)
    array[2:9, 1:] = np.arange(63).reshape(7, 9)
    attach_and_load(db, tmp_path / "a.zarr")
    np.testing.assert_array_equal(db.einsum("ij->ji", "attached").to_numpy(), array[:].T)
    assert reads(db.sql("SELECT max(v) FROM attached WHERE i = 5").stats) == {"v": 4}


def test_integers_that_a_float_would_round_stay_exact(db, tmp_path):
    xr.Dataset({"n": ("x", [1, 2**62 + 1, -(2**63) + 9])}).to_netcdf(tmp_path / "a.nc")
    db.attach("t", tmp_path / "a.nc")
    result = db.sql("SELECT max(n) AS most, min(n) AS least FROM t")
    assert result.to_arrow().to_pylist() == [{"most": 2**62 + 1, "least": -(2**63) + 9}]
    assert "past 2^53" in result.stats["declined"][0]


def test_a_calendar_filters_by_its_own_months(db, tmp_path):
    days = xr.date_range("2000-01-01", periods=720, calendar="360_day", use_cftime=True)
    xr.Dataset({"v": ("time", np.arange(720.0))}, {"time": days}).chunk(time=30).to_zarr(tmp_path / "a.zarr")
    db.attach("t", tmp_path / "a.zarr")
    for route in ("auto", "never"):
        result = db.sql("SELECT sum(v) FROM t WHERE cf_month(time, '360_day') = 2", route=route)
        assert result.to_numpy() == sum(range(30, 60)) + sum(range(390, 420)) and reads(result.stats) == {"v": 2}


def write_months(folder, data):
    """A file for each variable and month, named out of order, each with its own packing and units of time."""
    for number, (_, month) in enumerate(data.groupby("time.month")):
        packing = {"dtype": "int16", "scale_factor": 0.5 ** (number + 1), "_FillValue": -1}
        for name in ("heat", "rain"):
            month[[name]].to_netcdf(folder / f"{9 - number}_{name}.nc", encoding={name: packing})


def test_a_glob_joins_files_end_to_end_and_side_by_side(db, tmp_path):
    write_months(tmp_path, weather(days=100))
    db.attach("t", f"{tmp_path}/*.nc")
    with xr.open_mfdataset(f"{tmp_path}/*.nc") as expected:
        for route in ("auto", "never"):
            got = db.sql("SELECT time, lat, lon, heat + 0 AS heat, rain FROM t", route=route).to_xarray(
                value=["heat", "rain"]
            )
            xr.testing.assert_equal(got, expected.load())
            assert reads(db.sql("SELECT avg(rain) FROM t WHERE month(time) = 2", route=route).stats) == {"rain": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data, "their axes are all the same"),
        (lambda data: data.isel(time=slice(2, None)), "overlap along 'time'"),
        (lambda data: data.isel(time=[0], lat=[1]), "differ along 'time', 'lat'"),
        (lambda data: data[["heat"]].isel(time=[0]), "have other variables"),
        (
            lambda data: weather(9).isel(time=[8]).assign(heat=lambda d: d.heat.assign_attrs(units="C")),
            "other dimensions or units",
        ),
    ],
)
def test_files_that_do_not_fit_together_are_refused(db, tmp_path, change, message):
    weather(4).to_netcdf(tmp_path / "a.nc")
    change(weather(4)).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(Error, match=message):
        db.attach("t", f"{tmp_path}/?.nc")
    assert not db.tables()


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_a_reference_to_another_file_is_refused(db, tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(tmp_path / "a.nc", "w") as file:
        other["v"] = np.arange(4.0)
        if kind == "link":
            file["v"] = h5py.ExternalLink(other.filename, "v")
        elif kind == "storage":
            file.create_dataset("v", (4,), "u1", external=[(other.filename, 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource(other["v"])
            file.create_virtual_dataset("v", layout)
    with pytest.raises(Error, match="refers to another file") as caught:
        db.attach("t", tmp_path / "a.nc")
    assert caught.value.status == 403
