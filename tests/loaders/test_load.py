"""Files of each format, written by their own libraries and loaded into a real server."""

import gzip
import json
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy
import scipy.sparse
import xarray as xr
import zarr

from einquery import Error, loaders
from einquery_server.cli import main

ROWS = pa.table({"k": ["a", "b", None], "v": [1.5, None, 3.0]})
ARRAY = np.arange(6.0).reshape(2, 3)
DATASET = xr.Dataset(
    {"air": (("time", "lat"), [[1.5, np.nan, 2.5], [3.0, 4.0, 5.0]], {"units": "K"})},
    {"time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"), "lat": [50.0, 40.0, 30.0]},
)


@pytest.fixture
def load(db):
    def load_file(path, table="t", **options):
        return loaders.load(db, path, table, mode="replace", **options)

    return load_file


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pyarrow.parquet.write_table),
        ("misnamed.csv", pyarrow.parquet.write_table),
        ("a.feather", pyarrow.feather.write_feather),
        ("a.arrows", write_stream),
        ("a.TSV", lambda _, path: path.write_text("k\tv\na\t1.5\nb\t\n\t3\n")),
        ("a.csv.gz", lambda _, path: path.write_bytes(gzip.compress(b"k,v\na,1.5\nb,\n,3\n"))),
    ],
)
def test_rows(db, load, tmp_path, name, write):
    write(ROWS, tmp_path / name)
    assert load(tmp_path / name) == loaders.Loaded(("t",), 3)
    assert db.sql("FROM t").to_arrow().equals(ROWS)


@pytest.mark.parametrize(
    "array", [ARRAY, np.asfortranarray(ARRAY), ARRAY.astype(">f4"), np.asfortranarray(ARRAY, ">i2")]
)
def test_npy_in_any_order(db, load, tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    load(tmp_path / "a.npy", dims=["y", "x"])
    expected = [{"y": y, "x": x, "v": ARRAY[y, x]} for y, x in np.ndindex(2, 3)]
    assert db.sql("FROM t ORDER BY ALL").to_arrow().to_pylist() == expected


def test_several_arrays_become_a_schema(db, load, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=ARRAY, b=ARRAY[0], n=7)
    assert load(tmp_path / "a.npz", "net") == loaders.Loaded(("net.w", "net.b", "net.n"), 10)
    assert np.array_equal(db.einsum("ij,j,->i", "net.w", "net.b", "net.n").to_numpy(), 7 * ARRAY @ ARRAY[0])
    assert load(tmp_path / "a.npz", select=["b"], dims=["j"]).tables == ("t",)
    with pytest.raises(Error, match=r"'b'.*--select"):
        load(tmp_path / "a.npz", dims=["i", "j"])
    with pytest.raises(Error, match="no array 'x'; it has w, b, n"):
        load(tmp_path / "a.npz", select=["x"])


def test_a_sparse_matrix(db, load, tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(ARRAY))
    assert load(tmp_path / "a.npz").rows == 5
    assert np.array_equal(db.einsum("ij->ij", "t").to_numpy(), ARRAY)


def test_safetensors(db, load, tmp_path):
    tensors = {"layer.0.weight": ARRAY.astype(ml_dtypes.bfloat16), "bias": ARRAY[1].astype(np.float16)}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    load(tmp_path / "a.safetensors", "model")
    assert db.describe("model.layer.0.weight")["element_types"] == {"v": "bfloat16"}
    assert np.array_equal(db.sql('FROM model."layer.0.weight"').to_numpy(), ARRAY)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.nc", lambda path: DATASET.to_netcdf(path)),
        ("classic.nc", lambda path: DATASET.to_netcdf(path, format="NETCDF3_CLASSIC")),
        ("packed.nc", lambda path: DATASET.to_netcdf(path, encoding={"air": PACKED})),
        ("group.nc", lambda path: DATASET.to_netcdf(path, group="run/1")),
        ("a.zarr", lambda path: DATASET.to_zarr(path)),
        ("old", lambda path: DATASET.to_zarr(path, zarr_format=2, encoding={"air": {"chunks": (1, 2)}})),
        ("group.zarr", lambda path: DATASET.to_zarr(path, group="run")),
    ],
)
def test_a_dataset_comes_back_as_it_was_saved(db, load, tmp_path, name, write):
    write(tmp_path / name)
    load(tmp_path / name)
    back = db.sql("FROM t").to_xarray()
    xr.testing.assert_identical(back if isinstance(back, xr.DataArray) else back["air"], DATASET["air"])
    assert db.sql("FROM t WHERE air IS NULL").to_arrow().num_rows == 1


PACKED = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -99}


def test_a_plain_zarr_array(db, load, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=ARRAY, chunks=(1, 2))
    load(tmp_path / "a.zarr", dims=["y", "x"])
    assert np.array_equal(db.sql("SELECT y, x, v FROM t").to_numpy(), ARRAY)


def test_groups_and_odd_times_need_an_option(db, load, tmp_path):
    path = tmp_path / "a.nc"
    DATASET.to_netcdf(path)
    xr.Dataset({"x": ("t", [5.0])}, {"t": ("t", [2], {"units": "months since 2000-01-01"})}).to_netcdf(
        path, "a", group="g"
    )
    with pytest.raises(Error, match="--group: /, /g"):
        load(path)
    with pytest.raises(Error, match="--raw-times"):
        load(path, group="g", select=["x"])
    load(path, group="g", select=["x"], raw_times=True)
    assert db.sql("FROM t").to_arrow().to_pylist() == [{"t": 2, "x": 5.0}]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: np.save(path, np.ones(1000))),
        ("a.npz", lambda path: np.savez(path, np.ones(1000))),
        ("a.parquet", lambda path: pyarrow.parquet.write_table(ROWS, path)),
        ("a.feather", lambda path: pyarrow.feather.write_feather(ROWS, path)),
        ("a.arrows", lambda path: write_stream(ROWS, path)),
        ("a.safetensors", lambda path: safetensors.numpy.save_file({"a": ARRAY}, path)),
        ("a.csv.gz", lambda path: path.write_bytes(gzip.compress(b"k\n1\n"))),
        ("a.nc", lambda path: DATASET.to_netcdf(path)),
        ("classic.nc", lambda path: DATASET.to_netcdf(path, format="NETCDF3_CLASSIC")),
        ("records.nc", lambda path: DATASET.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims=["time"])),
    ],
)
def test_a_file_that_is_cut_off_stores_nothing(db, load, tmp_path, name, write):
    path = tmp_path / name
    write(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(Error):
        load(path, "cut")
    assert "cut" not in [table["name"] for table in db.tables()]


def test_pickle_is_never_loaded(load, tmp_path):
    objects = np.array([{"a": 1}], object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=objects)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(objects))
    for name in ("a.npy", "a.npz", "a.pkl"):
        with pytest.raises(Error, match="pickle"):
            load(tmp_path / name)
    zarr.create_array(tmp_path / "a.zarr", data=ARRAY, zarr_format=2)
    metadata = tmp_path / "a.zarr" / ".zarray"
    plain = json.loads(metadata.read_text())
    for codec in ({"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}):
        metadata.write_text(json.dumps(plain | codec))
        with pytest.raises(Error, match=r"holds pickled objects|'pickle'"):
            load(tmp_path / "a.zarr")


def test_the_command(db, server, tmp_path, capsys):
    path = tmp_path / "2024 rain (1).csv"
    path.write_bytes("Rain\r\n\r\nday;mm\r\n01/02/2024;1,5\r\n".encode("utf-8-sig"))
    command = ["load", str(path), "--url", server.flight_url]
    assert main(command) == 1
    assert "--date-order dmy" in capsys.readouterr().err
    assert main([*command, "--date-order", "dmy", "--dims", "day"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "Loaded 1 row into t_2024_rain_1\n"
    assert "note: skipped line 1" in printed.err
    assert db.sql("SELECT month(day) AS m, mm FROM t_2024_rain_1").to_arrow().to_pylist() == [{"m": 2, "mm": 1.5}]
    for more, cause in (([], "already exists"), (["--group", "g"], "only to netcdf")):
        assert main([*command, "--date-order", "dmy", *more]) == 1
        assert cause in capsys.readouterr().err
    assert main(["load", str(tmp_path / "absent.csv"), "--url", server.flight_url]) == 1
    assert "there is no file" in capsys.readouterr().err
