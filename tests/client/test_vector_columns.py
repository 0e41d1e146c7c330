"""An array's last axis is uploaded as an ARRAY column, and a column of vectors comes back as a last axis."""

import numpy as np
import pytest
import xarray as xr

import einquery

MATRIX = np.arange(24, dtype=np.float32).reshape(6, 4)


@pytest.mark.parametrize(
    ("array", "kind"),
    [
        (MATRIX, "FLOAT[4]"),
        (MATRIX.T.astype(">f8"), "DOUBLE[6]"),
        (MATRIX.reshape(2, 3, 4).astype(np.int8), "TINYINT[4]"),
        (MATRIX.astype(np.float16), "FLOAT[4]"),
        (MATRIX[:1], "FLOAT[4]"),
        (MATRIX[0], "FLOAT[4]"),
        (np.random.default_rng(0).random((3000, 500)), "DOUBLE[500]"),
    ],
)
def test_there_and_back(db, array, kind):
    dims = ("id", "part")[: array.ndim - 1]
    assert db.upload("vectors", array, dims, "replace", vector="emb") == array.size // array.shape[-1]
    assert set(db.sql("SELECT typeof(emb) AS t FROM vectors").to_arrow()["t"].to_pylist()) == {kind}
    np.testing.assert_array_equal(db.sql("FROM vectors ORDER BY ALL DESC").to_numpy(), array)


def test_nulls_are_filled(db):
    db.upload("vectors", np.ma.masked_equal(MATRIX, 5), mode="replace", vector="emb")
    result = db.sql("SELECT i, CASE WHEN i > 0 THEN emb::INTEGER[] END AS emb FROM vectors")
    np.testing.assert_array_equal(result.to_numpy(fill=-1), np.where((MATRIX < 4) | (MATRIX == 5), -1, MATRIX))


def test_a_lone_column_and_ragged_lists(db):
    assert db.sql("SELECT [i, 2 * i] FROM range(3) t(i)").to_numpy().tolist() == [[0, 0], [1, 2], [2, 4]]
    ragged = db.sql("SELECT i, range(i + 1) FROM range(3) t(i)").to_numpy()
    assert [each.tolist() for each in ragged] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("data", "dims"),
    [(MATRIX, ("i", "k")), (MATRIX, ("EMB",)), (MATRIX[:, :0], None), ({"a": [1]}, None), (xr.DataArray(MATRIX), None)],
)
def test_what_cannot_be_a_vector_column_is_refused(db, data, dims):
    with pytest.raises(einquery.Error, match=r"dims|vector="):
        db.upload("refused", data, dims, vector="emb")


def test_xarray_names_the_last_axis_after_its_column(db):
    db.upload("vectors", MATRIX, ("id",), "replace", vector="emb")
    xr.testing.assert_identical(
        db.sql("SELECT id, emb, emb[1] AS head FROM vectors").to_xarray(dims="id"),
        xr.Dataset({"emb": (("id", "emb_element"), MATRIX), "head": ("id", MATRIX[:, 0])}, {"id": np.arange(6)}),
    )
