"""The arguments that `db.einsum` shares with `numpy.einsum`."""

import numpy as np
import opt_einsum
import pytest

import einquery

A, B, C = (np.arange(n * m, dtype=float).reshape(n, m) % 7 for n, m in [(2, 30), (30, 4), (4, 50)])


@pytest.mark.parametrize(
    "arguments",
    [
        (A, [0, 1], B, [1, 2]),
        (A, [26, 1], B, [1, 25]),
        (A, [0, 1], B, np.array([1, 2]), (2, 0)),
        (A, [..., 1], B.T[0], [1], [...]),
        (A, [0, 1], []),
        (3.0, [], A, [5, 4]),
        (b"ij,jk", A, B),
    ],
)
def test_the_interleaved_form(db, arguments):
    np.testing.assert_array_equal(db.einsum(*arguments).to_numpy(), np.einsum(*arguments), strict=True)


def test_the_interleaved_form_takes_tables_and_large_numbers(db):
    db.upload("a", A, mode="replace")
    np.testing.assert_array_equal(db.einsum({"table": "a"}, [70_000, 52], B, [52, 51]), (A @ B).T)
    assert db.explain(A, [0, 1], "a", [0, 1], optimize=True)["columns"] == [{"name": "v", "type": "DOUBLE"}]


@pytest.mark.parametrize("first", [52, 75, 0x1680 - 140, 0x2000 - 140, 0x2028 - 140, 0xD7FF - 140, 55_295, 70_000])
def test_every_symbol_of_opt_einsum_is_an_index(db, first):
    i, j, k = map(opt_einsum.get_symbol, range(first, first + 3))
    np.testing.assert_array_equal(db.einsum(f"{i}{j}, {j}{k} -> {k}{i}", A, B), (A @ B).T)


def test_a_digit_is_an_index(db):
    assert db.einsum("01,1a", A, B).to_arrow().column_names == ["0", "a", "v"]


def test_a_path_is_followed(db):
    def first_product(optimize):
        result = db.einsum("ij,jk,kl->il", A, B, C, optimize=optimize)
        np.testing.assert_array_equal(result, A @ B @ C)
        return sorted(next(step["shape"] for step in result.stats["steps"] if step["op"] == "contract"))

    for optimize in True, False, "greedy", "optimal", ("greedy", 100), ["einsum_path", (0, 1), (0, 1)], [(0, 1, 2)]:
        assert first_product(optimize) == [2, 4]
    assert first_product([(1, 2), (0, 1)]) == first_product([(0,), (0, 1), (0, 1)]) == [30, 50]


@pytest.mark.parametrize(
    ("source", "dtype"),
    [*("fd", "ef", "df", "de", "bf", "qd", "qi", "Bh", "BQ", "??", "?q", "dq", "d?", "dD", "fF", "qD")],
)
def test_dtype_is_that_of_the_result(device_db, source, dtype):
    a, b = (A[:, :5] / 2).astype(source), (B[:5] / 2).astype(source)
    for arguments in ("ij,jk", a, b), ("ij->j", a), ("ij->ji", a):
        want = np.einsum(*arguments[:1], *(x.astype(dtype) for x in arguments[1:]))
        got = device_db.einsum(*arguments, dtype=dtype, casting="unsafe").to_numpy()
        np.testing.assert_array_equal(got, want, strict=True)


def test_out_is_filled_and_widens_the_sum(device_db):
    a, out = np.array([[1, 2.0**-30]], np.float32), np.zeros((2, 1))
    assert device_db.einsum("ij,j->i", a, np.ones(2, np.float32), out=(row := out[1])) is row
    assert out.tolist() == [[0], [1 + 2.0**-30]]
    assert device_db.einsum("i,i", *np.ones((2, 3), np.int32), out=np.zeros((), np.int32)) == 3


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((A,), {}, "list of its indices"),
        ((A, [0, -1]), {}, "index -1 is not"),
        ((A, [0, 1.5]), {}, "integer"),
        (("ij", A), {"dtype": "float32"}, "operand 0 cannot be cast from float64 to float32"),
        (("ij", A), {"dtype": "U3", "casting": "unsafe"}, "U3"),
        (("ij", A), {"casting": "gently"}, "casting"),
        (("ij", A), {"order": "Z"}, "order"),
        (("ij", A), {"out": np.zeros((2, 30), int)}, "the result cannot be cast"),
        (("ij", A), {"out": np.zeros(30)}, r"shape \(30,\)"),
        (("ij", A), {"out": np.zeros((2, 30)), "into": "t"}, "into"),
        (("ij", A), {"optimize": "fastest"}, "optimize"),
        (("ij,jk,kl", A, B, C), {"optimize": [(0, 1)]}, "leaves 2 tensors"),
        (("ij,jk,kl", A, B, C), {"optimize": [(0, 1), (1, 2)]}, r"step \(1, 2\)"),
        (("i,i", *np.full((2, 2), 100, np.int8)), {"dtype": "int8"}, "does not fit in int8"),
        ([part for n in range(65) for part in (np.ones(1), [n])], {}, "at most 64"),
    ],
)
def test_bad_arguments_name_their_cause(db, arguments, keywords, message):
    with pytest.raises(einquery.Error, match=message):
        db.einsum(*arguments, **keywords)
