import datetime

import ml_dtypes
import numpy as np
import pandas
import pyarrow as pa
import pytest
import scipy.sparse

import einquery
from einquery import sources
from support.servers import eventually, is_idle

ARRAY = np.arange(24).reshape(2, 3, 4)
COLUMNS = {"i": [1, 0], "s": ["a", None], "v": [0.5, 1.5]}


def stored(db, data, **options):
    db.upload("t", data, mode="replace", **options)
    return db.sql("FROM t")


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1", "u8", ">i4", "?", "f2", ml_dtypes.bfloat16])
def test_an_array_comes_back_as_it_went(db, dtype):
    array = ARRAY.astype(dtype)
    back = stored(db, array).to_numpy()
    is_half = array.dtype.itemsize == 2
    assert back.dtype == (np.float32 if is_half else array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(back, array.astype(back.dtype))
    assert db.describe("t")["element_types"] == ({"v": array.dtype.name} if is_half else {})


@pytest.mark.parametrize(
    "array",
    [ARRAY.T, ARRAY[::-1, :, ::2], np.broadcast_to(ARRAY[0, 0], (3, 4)), np.float64(2.5), [[1, 2]], np.ones((1, 1))],
    ids=["transposed", "strided", "broadcast", "scalar", "list", "one cell"],
)
def test_any_layout_and_rank(db, array):
    np.testing.assert_array_equal(stored(db, array).to_numpy(), array, strict=True)


def test_an_empty_array_keeps_its_shape(db):
    assert db.upload("t", np.ones((0, 3)), mode="replace") == 0
    assert db.einsum("ij->ij", "t").to_numpy().shape == (0, 3)


def test_masked_cells_are_null_and_nan_is_nan(db):
    table = stored(db, np.ma.array([1, np.nan, 3], mask=[True, False, False]), dims="x").to_arrow()
    np.testing.assert_equal(table.to_pydict(), {"x": [0, 1, 2], "v": [None, np.nan, 3]})


def test_arrays_of_text_and_dates(db):
    assert stored(db, np.array([["a", "bc"]])).to_arrow()["v"].to_pylist() == ["a", "bc"]
    assert stored(db, np.array(["2020-01-02", "NaT"], "M8[D]")).to_arrow()["v"].to_pylist() == [
        datetime.date(2020, 1, 2),
        None,
    ]


def test_a_very_large_array_is_streamed_to_the_same_table(db, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DENSE_BYTES", 8)
    monkeypatch.setattr(sources, "BATCH_ROWS", 5)
    for array in (ARRAY, ARRAY.T):
        np.testing.assert_array_equal(stored(db, array).to_numpy(), array)
        np.testing.assert_array_equal(db.einsum("ijk,k", "t", [2]).to_numpy(), 2 * array.sum(2))


@pytest.mark.parametrize(
    "make",
    [
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(1),
        pandas.DataFrame,
        lambda columns: pandas.DataFrame(columns).set_index("i"),
        lambda columns: pytest.importorskip("polars").DataFrame(columns),
        lambda columns: pytest.importorskip("polars").LazyFrame(columns),
        dict,
    ],
)
def test_tables_of_each_library(db, make):
    assert stored(db, make(COLUMNS), dims=["i"]).to_arrow().to_pydict() == COLUMNS
    assert db.describe("t")["dims"] == ["i"]


def test_dictionaries_that_change_between_batches(db):
    column = pa.chunked_array([pa.array(texts).dictionary_encode() for texts in (["a", "b"], ["c", "a"])])
    assert stored(db, pa.table({"s": column})).to_arrow()["s"].to_pylist() == ["a", "b", "c", "a"]


def test_a_table_larger_than_one_message(db):
    table = pa.table({"n": np.arange(700_000), "s": pa.array(np.arange(700_000)).cast(pa.string())})
    assert stored(db, table).to_arrow().equals(table)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_keeps_its_empty_rows(db, kind):
    matrix = kind(([1.0, 2.0, 4.0], ([0, 2, 2], [1, 0, 0])), shape=(4, 3))
    assert db.upload("t", matrix, mode="replace") == 2
    x = np.array([1.0, 10, 100])
    np.testing.assert_array_equal(db.einsum("ij,j", "t", x).to_numpy(), matrix @ x)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_arrow_tensors(db, axes):
    array = np.arange(120.0).reshape(5, 2, 3, 4).transpose(axes)  # as Arrow's specification defines a permutation
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[axis - 1 for axis in axes[1:]])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(np.arange(120.0), 24))
    for data in (column[1:], pa.table({"v": column[1:]})):
        np.testing.assert_array_equal(stored(db, data).to_numpy(), array[1:])
    labelled = stored(db, pa.table({"name": list("abcde"), "pixel": column}), dims=("name", "x", "y", "z")).to_xarray()
    assert (labelled.dims, labelled.name) == (("name", "x", "y", "z"), "pixel")
    np.testing.assert_array_equal(labelled, array)
    np.testing.assert_array_equal(stored(db, pa.Tensor.from_numpy(array)).to_numpy(), array)


def test_a_null_tensor_is_null_cells(db):
    storage = pa.array([[1, 2], None, [None, 4]], pa.list_(pa.float32(), 2))
    column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), storage)
    assert stored(db, column).to_arrow()["v"].to_pylist() == [1, 2, None, None, None, 4]


def test_pytorch_tensors(db):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3).requires_grad_().T
    for data in (tensor, tensor.bfloat16(), tensor.to("cuda" if torch.cuda.is_available() else "cpu")):
        assert stored(db, data).to_numpy().tolist() == tensor.tolist()
    db.upload("t", tensor.detach().to_sparse_csr(), mode="replace")
    assert db.einsum("ij,j", "t", torch.ones(2)).to_numpy().tolist() == tensor.sum(1).tolist()


def test_modes(db):
    assert db.upload("m", pa.table(COLUMNS)) == 2
    with pytest.raises(einquery.Error, match="already exists") as raised:
        db.upload("m", pa.table({"n": np.arange(3_000_000)}))
    assert (raised.value.code, raised.value.status) == ("already_exists", 409)
    assert db.upload("m", pa.table(COLUMNS), mode="append") == 2
    assert db.describe("m")["rows"] == 4
    db.drop("m")
    assert "m" not in [table["name"] for table in db.tables()]


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_an_upload_whose_source_fails_changes_nothing(db, server, mode):
    table = pa.table(COLUMNS)

    def batches():
        yield from table.to_batches()
        eventually(lambda: not is_idle(server))
        raise OSError("the disk went away")

    db.upload("t", table, mode="replace")
    with pytest.raises(einquery.Error, match="the disk went away"):
        db.upload("t", pa.RecordBatchReader.from_batches(table.schema, batches()), mode=mode)
    eventually(lambda: is_idle(server))
    assert db.sql("FROM t").to_arrow().equals(table)


@pytest.mark.parametrize(
    ("data", "options", "named"),
    [
        (ARRAY, {"dims": ("i", "j")}, "has 3"),
        (ARRAY, {"dims": ("i", "j", "I")}, "'I'"),
        (ARRAY, {"dims": ("i", "j", "v")}, "'v'"),
        (ARRAY, {"mode": "merge"}, "mode"),
        (ARRAY * 1j, {"vector": "emb"}, "complex"),
        ([[1], [1, 2]], {}, "inhomogeneous"),
        ("file.csv", {}, "cannot upload a str"),
        (pa.table(COLUMNS), {"dims": ["nope"]}, "nope"),
    ],
)
def test_what_cannot_be_stored_says_why(db, data, options, named):
    with pytest.raises(einquery.Error, match=named):
        db.upload("never", data, **options)
