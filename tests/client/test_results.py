"""Results as arrays: the same whichever engine ran the query."""

import datetime
import decimal
import io
import uuid

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import einquery

NAN = np.nan
PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
A, B = (np.random.default_rng(0).standard_normal(shape) for shape in ((5, 4), (4, 3)))


@pytest.fixture(scope="module", autouse=True)
def tables(db):
    db.upload("a", A, dims=("i", "k"))
    db.upload("b", B, dims=("k", "j"))
    db.sql("""
        CREATE TABLE p AS FROM (VALUES ('z', 1, 2.0::DOUBLE), ('m', 2, 3), ('a', 2, NULL), ('lone', 9, 1)) t(i, k, v);
        CREATE TABLE q AS FROM (VALUES (1, 30, 10.0::DOUBLE), (2, 10, 100), (8, 20, 1)) t(k, j, v);
        CREATE TABLE n AS FROM (VALUES (1, 0, 3000000000), (0, 0, 2000000001)) t(i, k, v);
    """)


@pytest.fixture(params=["always", "never"])
def sql(db, request):
    def run(text):
        result = db.sql(text, route=request.param)
        on_kernels = any(step["op"] != "sql" for step in result.stats["steps"])
        assert on_kernels == (request.param == "always"), result.stats
        return result

    return run


def test_a_product(sql):
    result = sql(PRODUCT)
    np.testing.assert_allclose(result.to_numpy(), A @ B)
    np.testing.assert_allclose(result.to_numpy(dims=("j", "i")), (A @ B).T)
    np.testing.assert_allclose(np.asarray(result), A @ B)
    assert result.to_xarray().dims == ("i", "j")
    assert result.to_pandas().shape == pa.table(result).shape == (15, 3)
    assert result.to_arrow().schema == pa.schema({"i": pa.int64(), "j": pa.int64(), "v": pa.float64()})
    result.to_numpy()[0, 0] = 0


@pytest.mark.parametrize(
    ("select", "transposed"),
    [
        ("j, i, SUM(a.v * b.v)", True),
        ("SUM(a.v * b.v) AS total, i, j", False),
        ("i AS r, SUM(a.v * b.v) AS total, j AS c", False),
    ],
)
def test_axes_follow_the_select_list(sql, select, transposed):
    result = sql(f"SELECT {select} FROM a JOIN b USING (k) GROUP BY ALL")
    np.testing.assert_allclose(result.to_numpy(), (A @ B).T if transposed else A @ B)


def test_labels_ascend_and_absent_or_null_cells_are_filled(sql):
    result = sql(PRODUCT.replace("a JOIN b", "p a JOIN q b"))
    array = result.to_xarray()
    assert (array.i.values.tolist(), array.j.values.tolist()) == (["a", "m", "z"], [10, 30])
    np.testing.assert_array_equal(array, [[NAN, NAN], [300, NAN], [NAN, 20]])
    np.testing.assert_array_equal(result.to_numpy(fill=0), [[0, 0], [300, 0], [0, 20]])
    assert result.num_rows == 3


def test_polars_gets_intervals_as_durations(db):
    pytest.importorskip("polars")
    assert db.sql("SELECT 1 AS n, INTERVAL 2 DAY AS d").to_polars().rows() == [(1, datetime.timedelta(2))]


def test_a_scalar(sql):
    array = sql("SELECT SUM(a.v * b.v) FROM a JOIN b USING (k)").to_numpy()
    assert (array.shape, float(array)) == ((), pytest.approx((A @ B).sum()))


def test_integer_sums_stay_exact(db):
    for route in ("always", "never"):
        text = "SELECT a.i, b.i AS j, SUM(a.v * b.v) AS v FROM n a JOIN n b USING (k) GROUP BY ALL"
        array = db.sql(text, route=route).to_numpy()
        assert array.dtype == np.int64
        assert array.tolist() == np.outer(*[[2000000001, 3000000000]] * 2).tolist()


def values(db, columns, *rows):
    return db.sql(f"FROM (VALUES {', '.join(rows)}) t({columns})")


def test_filling_integers_never_rounds_them(db):
    small = values(db, "i, j, v", "(0, 0, 1)", "(1, 1, 2)")
    np.testing.assert_array_equal(small.to_numpy(), [[1, NAN], [NAN, 2]])
    assert small.to_numpy(fill=-1).dtype == np.int32
    assert small.to_numpy(fill=2**40).tolist() == [[1, 2**40], [2**40, 2]]
    assert small.to_numpy(fill=0.5).tolist() == [[1, 0.5], [0.5, 2]]
    large = values(db, "i, j, v", f"(0, 0, {2**60 + 1})", "(1, 1, 2)")
    assert large.to_numpy(fill=0)[0, 0] == 2**60 + 1
    with pytest.raises(einquery.Error, match="fill="):
        large.to_numpy()
    assert values(db, "i, v", f"(0, {2**100 + 1})", "(1, 2)").to_numpy().tolist() == [2**100 + 1, 2]
    assert values(db, "i, v", "(0, 1.25)", "(1, -2.5)").to_numpy().tolist() == [1.25, -2.5]


def test_keys_of_any_type(db):
    keys = {
        "DOUBLE": ["'nan'", "2", "-1"],
        "DECIMAL(4, 1)": ["NULL", "2.5", "-1"],
        "DATE": ["NULL", "'2021-01-01'", "'2020-01-01'"],
        "TIMESTAMPTZ": ["'2022-01-01'", "'2021-01-01'", "'2020-01-01'"],
        "INTERVAL": ["'2 days'", "'25 hours'", "'1 second'"],
        "ENUM('low', 'mid', 'high')": ["'high'", "'mid'", "'low'"],
        "BOOLEAN": ["NULL", "true", "false"],
    }
    for kind, labels in keys.items():
        result = values(db, "key, total", *(f"({label}::{kind}, {at})" for at, label in enumerate(labels)))
        assert result.to_numpy().tolist() == result.to_xarray().values.tolist() == [2, 1, 0], kind


def test_float_keys_are_inferred_when_the_rows_need_them(db):
    result = db.sql("SELECT x / 2 AS lat, y / 4 AS lon, x + y / 10 AS t FROM range(2) p(x), range(3) q(y)")
    np.testing.assert_allclose(result.to_numpy(), [[0, 0.1, 0.2], [1, 1.1, 1.2]])


def test_what_is_ambiguous_is_asked_about(db):
    two = db.sql("SELECT i, min(v) AS low, max(v) AS high FROM a GROUP BY i")
    with pytest.raises(einquery.Error, match="value="):
        two.to_numpy()
    np.testing.assert_array_equal(two.to_numpy(value="low"), A.min(1))
    np.testing.assert_array_equal(two.to_numpy(dims="i", value="high"), A.max(1))
    assert list(two.to_xarray().data_vars) == ["low", "high"]
    counted = db.sql("SELECT i, count(*) AS n, sum(v) AS total FROM a GROUP BY i")
    assert counted.to_numpy(value="total").shape == (5,)
    for failing, named in [
        (counted.to_numpy, "value="),
        (values(db, "i, n, x", "(0, 5, 0.5)", "(1, 6, 0.25)").to_numpy, "dims="),
        (values(db, "i, v", "(0, 1)", "(0, 2)").to_numpy, "same keys"),
        (lambda: two.to_numpy(dims=["nope"]), "nope"),
        (db.sql("SELECT 1 AS x, 2 AS x").to_numpy, "different names"),
        (db.sql("SELECT range i, range j, range k, 1.0 v FROM range(50000)").to_numpy, "memory"),
    ]:
        with pytest.raises(einquery.Error, match=named):
            failing()


def test_a_lone_column_and_no_rows(db):
    assert db.sql("SELECT v FROM a WHERE k = 0 ORDER BY i").to_numpy().tolist() == A[:, 0].tolist()
    assert db.sql("FROM a WHERE false").to_numpy().shape == (0, 0)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ml_dtypes.bfloat16, ">f8"])
def test_einsum_gives_numpys_float_types(db, dtype):
    x = np.arange(6).reshape(3, 2).astype(dtype).T
    array = db.einsum("ik,jk", x, x).to_numpy()
    assert array.dtype == np.dtype(dtype).newbyteorder("=") or array.dtype == dtype
    assert array.tolist() == [[20, 26], [26, 35]]


def test_einsum_operands_and_shapes(db):
    np.testing.assert_allclose(db.einsum("ik,kj->ji", "a", B).to_numpy(), (A @ B).T)
    np.testing.assert_allclose(db.einsum("ki,->i", {"table": "a", "dims": ["k", "i"]}, 2).to_numpy(), 2 * A.sum(1))
    assert db.einsum("i,i", [1, 2], {"array": [3, 4], "dtype": "int8"}).to_numpy() == 11
    assert db.einsum("ij->ji", np.ones((0, 3))).to_numpy().shape == (3, 0)
    assert db.einsum("i->", np.ma.array([1.0, 5.0], mask=[False, True])).to_numpy() == 1
    db.einsum("ik,kj->ij", "a", "b", into="c", alpha=np.float32(2))
    np.testing.assert_allclose(db.sql("FROM c").to_numpy(), 2 * A @ B)
    with pytest.raises(einquery.Error, match="must hold"):
        db.einsum("i", np.array(["a"]))


@pytest.mark.parametrize("streams", [1, 3, 7])
def test_a_large_result_arrives_whole_over_any_number_of_streams(server, streams):
    x, y = np.arange(1001.0), np.arange(997.0) + 0.5
    with einquery.connect(server.flight_url, streams=streams) as db:
        np.testing.assert_array_equal(db.einsum("i,j", x, y).to_numpy(), np.outer(x, y))


def test_a_large_result_with_labels_and_masks_is_cut_and_joined_correctly(server, db):
    db.sql("""
        CREATE TABLE l AS SELECT 'n' || range AS i, range % 3 AS k, nullif(range % 7, 0)::DOUBLE AS v FROM range(600);
        CREATE TABLE r AS SELECT range % 3 AS k, -range AS j, range::DOUBLE AS v FROM range(701)""")
    text = PRODUCT.replace("a JOIN b", "l a JOIN r b")
    with einquery.connect(server.flight_url, streams=3) as parallel:
        assert parallel.sql(text, route="always").to_xarray().identical(db.sql(text, route="never").to_xarray())


def test_parameters_keep_their_types(db):
    given = [2**70, NAN, "é", None, b"\0", decimal.Decimal("1.50"), datetime.date(2020, 1, 2), [1, 2]]
    given += [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), np.float32(0.5), np.int8(3), np.datetime64("2020-01-02")]
    row = db.sql("SELECT " + ", ".join("?" * len(given)), given).to_arrow().to_pylist()[0]
    np.testing.assert_equal(list(row.values()), [*given[:-1], datetime.date(2020, 1, 2)])
    key = uuid.uuid4()
    assert db.sql("SELECT typeof($id) AS t, $id::TEXT AS s", {"id": key}).to_arrow().to_pylist() == [
        {"t": "UUID", "s": str(key)}
    ]


def test_csv_goes_to_a_path_or_a_file(db, tmp_path):
    result = db.sql("SELECT '=1' AS s, -2 AS n")
    result.to_csv(tmp_path / "out.csv")
    text = io.StringIO()
    result.to_csv(text, spreadsheet_safe=True)
    assert ((tmp_path / "out.csv").read_text(), text.getvalue()) == ("s,n\n=1,-2\n", "s,n\n'=1,-2\n")
