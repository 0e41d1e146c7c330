"""Complex numbers in einsum, uploads and results, beside NumPy."""

import io

import numpy as np
import pytest
import xarray as xr

import einquery

STRUCT = {"complex64": "STRUCT(re FLOAT, im FLOAT)", "complex128": "STRUCT(re DOUBLE, im DOUBLE)"}
EQUATIONS = [
    *("ij->ji", "ii->", "ij->i", "i,i->", "i,j->ij", "ij,ij->ij", ",ij->ij", "ik,kj->ij", "ki,jk->ji", "ijk,jl->il"),
    *("bik,bkj->bij", "iij,jk->ki", "ij,jk,kl->il", "i,i,i->", "ij,jk,kl,li->", "iz,zj->ij", "iu,uj,u->ij"),
]
EXTENTS = {"i": 3, "j": 5, "k": 18, "l": 2, "b": 4, "z": 0, "u": 1}


def whole(rng, shape, dtype=complex):
    """Small whole numbers, whose sums are exact in any order."""
    real, imaginary = rng.integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_same(result, want):
    np.testing.assert_array_equal(result.to_numpy(), want, strict=True)


@pytest.mark.parametrize("equation", EQUATIONS)
def test_complex_and_real_operands_mix(device_db, equation):
    rng, terms = np.random.default_rng(0), equation.partition("->")[0].split(",")
    for first, other in ["DD", "FF", "FD", "Dd", "dF", "fF", "Fb", "eF"]:
        types = [first, other, first, other]
        arrays = [whole(rng, [EXTENTS[i] for i in term], dtype) for term, dtype in zip(terms, types, strict=False)]
        if np.result_type(*arrays).kind == "c":
            assert_same(device_db.einsum(equation, *arrays), np.asarray(np.einsum(equation, *arrays)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-14), ("complex64", 3e-6)])
@pytest.mark.parametrize("options", [{}, {"block_size": 100}, {"block_size": {"re/im": 1, "re/im'": 1}}], ids=str)
def test_a_large_product_whole_and_in_blocks(device_db, dtype, tolerance, options):
    rng = np.random.default_rng(1)
    for _ in range(4):  # a GPU replays the last
        a, b = (rng.normal(size=(*shape, 2)).view(complex)[..., 0].astype(dtype) for shape in [(260, 200), (200, 190)])
        result, want = device_db.einsum("ik,kj->ij", a, b, **options), a.astype(complex) @ b
        assert result.to_numpy().dtype == dtype
        assert np.linalg.norm(result.to_numpy() - want) < tolerance * np.linalg.norm(want)
    assert any("blocks" in step for step in result.stats["steps"]) == bool(options)


def test_an_infinite_part_spreads_as_in_the_written_out_product(device_db):
    a, b = np.array([1 + 1j, 2, 1j]), np.array([complex(np.inf, 0), 3j, complex(1, np.nan)])
    got = device_db.einsum("i,i->i", a, b).to_numpy()
    np.testing.assert_array_equal(got.view(float), [np.inf, np.inf, 0, 6, np.nan, np.nan])


@pytest.mark.parametrize("dtype", STRUCT)
def test_an_upload_is_a_struct_that_comes_back_complex(device_db, dtype):
    z = whole(np.random.default_rng(2), (4, 3), dtype)
    device_db.upload("z", z, mode="replace")
    assert device_db.describe("z")["columns"][-1] == {"name": "v", "type": STRUCT[dtype]}
    assert_same(device_db.einsum("ij,kj", "z", "z"), z @ z.T)
    for route in "always", "never":
        assert_same(device_db.sql("FROM z", route=route), z)
        assert_same(device_db.sql("SELECT i, sum(v.im) FROM z GROUP BY i", route=route), z.imag.sum(1, dtype=float))
    assert device_db.einsum("ij->", "z").to_arrow().to_pylist() == [{"v": {"re": z.sum().real, "im": z.sum().imag}}]
    assert device_db.explain("ij->", "z")["columns"] == [{"name": "v", "type": STRUCT[dtype]}]


def test_a_table_from_sql_follows_its_writes(device_db):
    device_db.sql(
        f"CREATE OR REPLACE TABLE w (i INT, v {STRUCT['complex128']});"
        "INSERT INTO w VALUES (0, (1, 2)), (1, NULL), (2, (NULL, 5)), (0, (10, 0))"
    )
    device_db.sql("SELECT v, count(*) FROM w GROUP BY v", route="always")
    for write, want in [
        ("SELECT 1", [11 + 2j, 0, 5j]),
        ("INSERT INTO w VALUES (3, (7, -1))", [11 + 2j, 0, 5j, 7 - 1j]),
        ("UPDATE w SET v = (4, 4) WHERE i = 1", [11 + 2j, 4 + 4j, 5j, 7 - 1j]),
        ("DELETE FROM w WHERE i = 0", [4 + 4j, 5j, 7 - 1j]),
        ("CREATE OR REPLACE TABLE w AS SELECT * REPLACE (if(false, v, NULL) AS v) FROM w", [0j, 0, 0]),
        ("DELETE FROM w", np.zeros(0, complex)),
    ]:
        device_db.sql(write)
        assert_same(device_db.einsum("i,i->i", "w", "w"), np.square(want))


def test_an_uploaded_table_follows_its_writes(device_db):
    z = whole(np.random.default_rng(3), (3, 2))
    device_db.upload("z", z, mode="replace")
    device_db.einsum("ij->j", "z")
    device_db.sql("UPDATE z SET v = {re: 9, im: -9} WHERE i = 1 AND j = 0; INSERT INTO z VALUES (3, 1, (1, 1))")
    z[1, 0] = 9 - 9j
    assert_same(device_db.einsum("ij->j", "z"), z.sum(0) + np.array([0, 1 + 1j]))


@pytest.mark.parametrize("temporary", [False, True])
def test_into_adds_complex_to_real_and_real_to_complex(device_db, temporary):
    rng = np.random.default_rng(4)
    a, b, real = whole(rng, (2, 3)), whole(rng, (3, 4)), whole(rng, (2, 4), float)
    with device_db.session() as session:
        session.upload("total", real, mode="replace", temporary=temporary)
        session.einsum("ik,kj->ij", a, b, into="total", alpha=2, beta=3)
        session.einsum("ik,kj->ij", a, b, into="total", beta=-1)
        session.einsum("ij->ij", real, into="total", beta=1)
        assert_same(session.einsum("ij->(ji)", "total"), (-(a @ b) - 2 * real).T.ravel())
        assert_same(session.sql("FROM total"), -(a @ b) - 2 * real)


def test_labels_and_masks(device_db):
    z = xr.DataArray([1 + 1j, 2j, np.nan], {"x": ["a", "b", "c"]})
    device_db.upload("labelled", z, mode="replace")
    xr.testing.assert_identical(device_db.sql("FROM labelled").to_xarray(), z)
    other = xr.DataArray([3j, 5], {"x": ["b", "d"]})
    assert_same(device_db.einsum("x,x->x", "labelled", other, align="outer"), np.array([0j, -6, 0, 0]))
    assert device_db.einsum("i->", np.ma.MaskedArray([1j, 2, 4j], [0, 0, 1])).to_numpy() == 2 + 1j


def test_a_sparse_matrix_times_complex_vectors(device_db):
    from scipy import sparse

    rng = np.random.default_rng(5)
    matrix = sparse.coo_array((whole(rng, (900,), float), rng.integers(0, 3000, (2, 900))), (3000, 3000))
    device_db.upload("links", matrix, mode="replace")
    x = whole(rng, (3000,))
    assert_same(device_db.einsum("ij,j->i", "links", x), matrix @ x)
    assert device_db.einsum("i,ij,j->", x, "links", x).to_numpy() == x @ (matrix @ x)


def test_over_http(http):
    np.save(file := io.BytesIO(), np.array([1j, 2]))
    http.put(
        "/v1/tables/npy", content=file.getvalue(), headers={"Content-Type": "application/x-npy"}
    ).raise_for_status()
    body = {"equation": "i,i->i", "operands": ["npy", {"array": [{"re": 1, "im": 1}, 3]}]}
    assert http.post("/v1/einsum", json=body).json()["rows"] == [[0, {"re": -1, "im": 1}], [1, {"re": 6, "im": 0}]]
    assert http.post("/v1/einsum", json=body, headers={"Accept": "text/csv"}).text.count("re") == 2
    body["operands"][1]["dtype"] = "float64"
    assert "complex values" in http.post("/v1/einsum", json=body).json()["error"]["message"]


def test_what_takes_no_complex_numbers_says_so(db):
    db.upload("z", np.ones(2, complex), mode="replace")
    with pytest.raises(einquery.Error, match="inside SQL takes no complex"):
        db.sql("FROM einsum('i->', z)")
    with pytest.raises(einquery.Error, match="cannot be given as float64"):
        db.einsum("i->", "z", dtype=float)
    with pytest.raises(einquery.Error, match="complex128"):
        db.upload("vectors", np.ones((2, 2), complex), vector="emb")
