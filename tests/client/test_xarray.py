import numpy as np
import pandas
import pyarrow as pa
import pytest
import xarray

import einquery
from einquery import datasets, variables
from support.servers import eventually, is_idle


def weather():
    random = np.random.default_rng(0)
    temperature = random.standard_normal((4, 3, 5)).astype(np.float32)
    temperature[0, 1, 2] = np.nan
    dims = ("time", "lat", "station")
    attrs = {"units": "K", "range": np.array([0.1, np.inf], np.float32), "scale": np.int16(3), "pair": (1, None)}
    return xarray.Dataset(
        {"temperature": (dims, temperature, attrs), "visits": (dims, random.integers(0, 9, (4, 3, 5)))},
        {
            "time": pandas.date_range("2020-01-01", periods=4, freq="6h", unit="ns"),
            "lat": ("lat", [60.5, 0.25, -30.0], {"units": "degrees_north"}),
            "station": ["oslo", "bern", "rome", "kiel", "graz"],
            "height": ("station", [23, 540, 21, 5, 353], {"units": "m"}),
            "run": np.datetime64("2019-12-31T12", "ns"),
        },
        {"title": "made up", "missing": np.nan, "least": -np.inf},
    )


def round_trip(db, data, **options):
    db.upload("t", data, mode="replace", **options)
    return db.sql("FROM t").to_xarray()


@pytest.fixture(params=["dense", "streamed"])
def either_form(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(datasets, "MAX_DENSE_BYTES", 0)
        monkeypatch.setattr(variables, "BLOCK_BYTES", 100)


def test_coordinates_their_order_and_attributes_survive(db, either_form):
    back = round_trip(db, weather())
    xarray.testing.assert_identical(back, weather())
    assert {name: v.dtype for name, v in back.variables.items()} == {n: v.dtype for n, v in weather().variables.items()}
    assert type(back.temperature.attrs["scale"]) is np.int16
    assert db.sql("FROM t").schema.names == ["time", "lat", "station", "temperature", "visits"]


def test_nan_is_null_unless_kept(db, either_form):
    for keep_nan, nulls in ((False, 1), (True, 0)):
        db.upload("t", weather(), mode="replace", keep_nan=keep_nan)
        assert db.sql("FROM t").to_arrow()["temperature"].null_count == nulls


@pytest.mark.parametrize("route", ["always", "never"])
def test_a_computed_result_keeps_the_order_of_its_coordinates(db, route):
    data = weather()
    db.upload("t", data, mode="replace")
    sql = "SELECT station, lat, avg(temperature) AS mean FROM t WHERE station <> 'rome' GROUP BY ALL"
    expected = data.temperature.drop_sel(station="rome").mean("time").T
    xarray.testing.assert_allclose(db.sql(sql, route=route).to_xarray(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "array",
    [
        xarray.DataArray(np.arange(6.0).reshape(2, 3), dims=("y", "x"), attrs={"a": 1}),
        xarray.DataArray(np.arange(2, dtype="f2"), {"lead": np.array([6, 0], "m8[h]").astype("m8[ns]")}, name="n"),
        xarray.DataArray(["a", "bb"], {"x": [2, 1]}, name="text"),
        xarray.DataArray(np.array(["2020", "NaT"], "M8[ns]"), {"x": [0.5, 1]}, name="when"),
        xarray.DataArray([True, False], {"t": pandas.date_range("2020", periods=2, tz="UTC", unit="us")}, name="b"),
        xarray.DataArray(2.5, name="scalar"),
    ],
    ids=["bare", "durations", "text", "dates", "zoned", "scalar"],
)
def test_a_data_array_comes_back_as_it_went(db, either_form, array):
    back = round_trip(db, array)
    xarray.testing.assert_identical(back, array)
    assert back.dtype == array.dtype


def test_an_ordered_categorical_keeps_its_order(db, either_form):
    levels = pandas.CategoricalIndex(["high", "low"], ["low", "high"], ordered=True)
    back = round_trip(db, xarray.DataArray([1.0, 2.0], {"level": levels}, name="x"))
    assert (back.level.values.tolist(), back.values.tolist()) == (["high", "low"], [1, 2])
    assert db.sql("FROM t ORDER BY level").to_arrow()["x"].to_pylist() == [2, 1]


def test_a_large_coordinate_is_a_column(db, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_EXTRA_CELLS", 4)
    xarray.testing.assert_identical(round_trip(db, weather()), weather())
    assert "height" in db.sql("FROM t").schema.names


def mixed():
    return weather().assign(weight=("lat", [1.0, 2, 3]), total=7)


def test_mixed_dimensions_become_a_schema_of_tables(db):
    assert db.upload("era", mixed()) == 60 + 3 + 1
    names = [table["name"] for table in db.tables() if table["schema"] == "era"]
    assert names == ["era.lat", "era.scalar", "era.time_lat_station"]
    parts = [db.sql(f"FROM {name}").to_xarray() for name in names]
    xarray.testing.assert_equal(xarray.merge(parts, compat="equals", join="exact"), mixed())


def test_a_dataset_is_stored_whole_or_not_at_all(db, server):
    broken = pytest.importorskip("dask.array").ones(3).map_blocks(lambda block: 1 / 0, meta=np.ones(0))
    with pytest.raises(einquery.Error, match="division"):
        db.upload("whole", weather().assign(weight=("lat", broken)))
    eventually(lambda: is_idle(server))
    assert not [table for table in db.tables() if table["schema"] == "whole"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("chunks", [None, {}], ids=["no dask", "dask"])
def test_a_zarr_store_is_read_a_few_chunks_at_a_time_and_each_chunk_once(db, tmp_path, monkeypatch, chunks):
    zarr = pytest.importorskip("zarr")
    data = xarray.Dataset({"x": (("t", "y"), np.arange(99.0).reshape(9, 11))}, {"y": np.arange(11.0)[::-1]})
    data.to_zarr(tmp_path / "store", encoding={"x": {"chunks": (4, 3)}})
    lazy = xarray.open_zarr(tmp_path / "store", chunks=chunks)
    sizes, read = [], zarr.Array.__getitem__

    def counted(array, key):
        sizes.append((block := read(array, key)).size)
        return block

    monkeypatch.setattr(zarr.Array, "__getitem__", counted)
    monkeypatch.setattr(variables, "BLOCK_BYTES", 8 * 24)
    xarray.testing.assert_identical(round_trip(db, lazy), data.x)
    assert (sum(sizes), max(sizes)) == (99, 12 if chunks == {} else 24)


def test_einsum_aligns_a_data_array_by_its_labels(db):
    data = weather().temperature.fillna(0).astype(float)
    db.upload("t", data, mode="replace")
    weights = xarray.DataArray([1.0, 10, 100], {"lat": [-30.0, 60.5, 0.25]})
    got = db.einsum("tls,l->s", "t", weights).to_xarray()
    assert got.s.values.tolist() == data.station.values.tolist()
    np.testing.assert_allclose(got, (data * weights).sum(("time", "lat")))


QUERIES = [
    "SELECT time, lat, station, temperature, visits FROM {}",
    "SELECT lat, station, count(temperature) AS n, avg(temperature) AS mean FROM {} GROUP BY ALL",
    """SELECT a.station, b.station AS other, sum(a.temperature::DOUBLE * b.temperature) AS v
        FROM {0} a JOIN {0} b USING (time, lat) GROUP BY ALL""",
]


def test_tables_from_xarray_sql_give_the_same_answers(db):
    xarray_sql = pytest.importorskip("xarray_sql")
    data = weather().reset_coords(drop=True).assign_coords(station=weather().station.astype(object).values)
    db.upload("ours", data, mode="replace")
    db.upload("theirs", xarray_sql.read_xarray(data, chunks={"time": 3, "lat": 2}), mode="replace")
    assert db.describe("ours")["columns"] == db.describe("theirs")["columns"]
    for sql in QUERIES:
        ours, theirs = (db.sql(sql.format(t) + " ORDER BY ALL", route="always").to_pandas() for t in ("ours", "theirs"))
        pandas.testing.assert_frame_equal(ours, theirs, rtol=1e-12)


def test_mixed_tables_are_named_and_filled_as_xarray_sql_does(db):
    xarray_sql = pytest.importorskip("xarray_sql")
    context = xarray_sql.XarrayContext().from_dataset("same", mixed(), chunks={"time": 2})
    db.upload("same", mixed())
    sql = """SELECT lat, sum(weight * visits) AS v FROM same.time_lat_station JOIN same.lat USING (lat)
        GROUP BY lat ORDER BY lat"""
    assert db.sql(sql).to_arrow().to_pydict() == pa.table(context.sql(sql)).to_pydict()
