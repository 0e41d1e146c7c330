"""Einsum beside NumPy."""

import random
import string

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

import einquery

DTYPES = [np.float64] * 4 + [np.float32, np.float32, np.float16, np.int8, np.uint16, np.int64, np.bool_]
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3}


def random_equation(rng):
    letters = rng.sample(string.ascii_letters, rng.randint(1, 5))
    extents = {letter: rng.choice([1, 2, 3, 4, 5] * 4 + [0]) for letter in letters}
    dots = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
    subscripts, shapes = [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4])):
        own = rng.choices(letters, k=rng.randint(0, 3))
        stretched = {letter for letter in own if rng.random() < 0.1}
        shape = [1 if letter in stretched else extents[letter] for letter in own]
        if dots and rng.random() < 0.7:
            at, spare = rng.randint(0, len(own)), dots[rng.randint(0, len(dots)) :]
            own.insert(at, "...")
            shape[at:at] = [rng.choice([extent, extent, 1]) for extent in spare]
        subscripts.append("".join(own))
        shapes.append(shape)
    equation = rng.choice([",", ", "]).join(subscripts)
    if rng.random() < 0.75:
        output = [letter for letter in letters if letter in equation and rng.random() < 0.5]
        output.insert(rng.randint(0, len(output)), "..." * ("..." in equation))
        equation += "->" + "".join(output)
    return equation, shapes


@pytest.mark.parametrize("seed", range(6))
def test_random_equations(device_db, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(40):
        equation, shapes = random_equation(rng)
        common = rng.choice(DTYPES)
        arrays = [
            np.asarray(numbers.uniform(0, 3, shape) - (dtype not in (np.uint16, np.bool_))).astype(dtype)
            for shape in shapes
            for dtype in [rng.choice([common] * 5 + DTYPES[:8])]
        ]
        operands = list(arrays)
        for number, array in enumerate(arrays):
            if array.ndim and rng.random() < 0.2:
                device_db.upload(f"operand{number}", array, mode="replace")
                operands[number] = f"operand{number}"
        got = device_db.einsum(equation, *operands).to_numpy()
        want = np.einsum(equation, *(array.astype(np.float64) for array in arrays))
        dtype = np.result_type(*arrays)
        assert got.dtype == (dtype if dtype.kind == "f" else np.int64), equation
        assert got.shape == want.shape, equation
        scale = np.einsum(equation, *(np.abs(array.astype(np.float64)) for array in arrays))
        assert (np.abs(got - want) <= TOLERANCE.get(dtype.name, 0) * scale + 1e-7 * (dtype == np.float16)).all(), (
            equation
        )


def test_parentheses_fold_output_axes(device_db):
    x, w = np.random.default_rng(0).normal(size=(2, 3, 4)), np.random.default_rng(1).normal(size=(3, 4, 5))
    result = device_db.einsum("bhd,hde->(bh)e", x, w)
    assert result.to_arrow().column_names == ["bh", "e", "v"]
    np.testing.assert_allclose(result.to_numpy(), np.einsum("bhd,hde->bhe", x, w).reshape(6, 5))
    np.testing.assert_array_equal(device_db.einsum("bhd->(db)h", x).to_numpy(), x.transpose(2, 0, 1).reshape(8, 3))


def test_bfloat16_accumulates_in_float32(device_db):
    ones = np.ones((2, 1024), ml_dtypes.bfloat16)
    assert device_db.einsum("ik,jk->ij", ones, ones).to_numpy().astype(float).tolist() == [[1024, 1024]] * 2


def test_integers_are_exact_or_refused(device_db):
    big = np.array([2**62 + 1, 2**62 + 3, -(2**62)])
    assert device_db.einsum("i->", big).to_numpy() == 2**62 + 4
    assert device_db.einsum("i,i->", big, np.array([1, -1, 0], np.int8)).to_numpy() == -2
    for equation, operands in [("i,i->i", (big, big)), ("i->", (big[:2],)), ("i->i", (np.array([2**63], np.uint64),))]:
        with pytest.raises(einquery.Error, match="int64"):
            device_db.einsum(equation, *operands)


def cells(result):
    return [tuple(row.values()) for row in result.to_arrow().to_pylist()]


@pytest.fixture(scope="module")
def labelled(device_db):
    prices = pa.table({"item": ["pear", "fig", "apple"], "v": [2.0, 3.0, 5.0]})
    device_db.upload("prices", prices, dims=["item"], mode="replace")
    device_db.sql(
        "CREATE OR REPLACE TABLE orders AS FROM (VALUES ('zoe', 'fig', 1e0), ('al', 'apple', 2), ('al', 'apple', 4),"
        " ('al', 'pear', NULL), ('zoe', 'pear', 10)) t(buyer, item, amount);"
        "CREATE OR REPLACE TABLE stock AS FROM (VALUES ('fig', 7e0), ('kiwi', 9)) t(item, v)"
    )
    return device_db


def test_labels_align_and_duplicates_add(labelled):
    assert cells(labelled.einsum("bi,i->b", "orders", "prices")) == [("al", 30), ("zoe", 23)]
    assert cells(labelled.einsum("i->i", "prices")) == [("pear", 2), ("fig", 3), ("apple", 5)]
    by_item = {"table": "orders", "dims": ["item"], "value": "amount"}
    assert cells(labelled.einsum("i->i", by_item)) == [("apple", 6), ("fig", 1), ("pear", 10)]


def test_labels_that_differ_need_align(labelled):
    with pytest.raises(einquery.Error, match=r"index 'i'.*align"):
        labelled.einsum("i,i->i", "prices", "stock")
    assert cells(labelled.einsum("i,i->i", "prices", "stock", align="inner")) == [("fig", 21)]
    outer = cells(labelled.einsum("i,i->i", "prices", "stock", align="outer"))
    assert dict(outer) == {"pear": 0, "fig": 21, "apple": 0, "kiwi": 0}


def test_only_an_axis_without_labels_broadcasts(labelled):
    labelled.sql("CREATE OR REPLACE TABLE one AS SELECT 0 AS i, 2e0 AS v")
    assert labelled.einsum("i,i->", np.array([2.0]), "prices").to_numpy() == 20
    with pytest.raises(einquery.Error, match="disagree"):
        labelled.einsum("i,i->", "one", np.ones(3))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_into_scales_and_adds(device_db, dtype):
    a, b = np.arange(6, dtype=dtype).reshape(2, 3), np.arange(12, dtype=dtype).reshape(3, 4)
    device_db.einsum("ik,kj->ij", a, b, into="total")
    device_db.einsum("ik,kj->ij", a, b, into="total", alpha=2, beta=-3)
    device_db.einsum("ji->ij", (a @ b).T, into="total", alpha=5, beta=1)
    np.testing.assert_array_equal(device_db.sql("FROM total").to_numpy(), 4 * (a @ b))


def test_into_keeps_integers_exact(device_db):
    device_db.einsum("i->i", np.array([2**60 + 1, 3]), into="total")
    device_db.einsum("i->i", np.array([1, 1]), into="total", beta=3)
    assert device_db.sql("FROM total").to_numpy().tolist() == [3 * 2**60 + 4, 10]
    with pytest.raises(einquery.Error, match="int64"):
        device_db.einsum("i->i", np.array([1, 1]), into="total", beta=3)


@pytest.mark.parametrize("route", ["auto", "always", "never"])
def test_einsum_inside_sql(device_db, route):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    device_db.upload("a", a, dims=("x", "y"), mode="replace")
    device_db.upload("b", b, dims=("y", "z"), mode="replace")

    def ask(sql):
        return device_db.sql(sql, route=route).to_numpy()

    np.testing.assert_array_equal(ask("FROM einsum('ik,kj->ij', a, b)"), a @ b)
    np.testing.assert_array_equal(ask("SELECT j, median(v) FROM einsum('ik,kj', a, b) GROUP BY j"), (a @ b).mean(0))
    doubled = (
        "WITH d AS (SELECT x, y, 2 * v AS v FROM a) SELECT p, SUM(w) FROM einsum('ik,kj', d, b) t(p, q, w) GROUP BY p"
    )
    np.testing.assert_array_equal(ask(doubled), 2 * (a @ b).sum(1))
    np.testing.assert_array_equal(ask("CREATE OR REPLACE TABLE c AS FROM einsum('ij->(ji)', a); FROM c"), a.T.ravel())


@pytest.mark.parametrize(
    ("equation", "operands", "message"),
    [
        ("ik,kj->ij", [np.ones((2, 3)), np.ones((4, 5))], "'k' disagree: 4 in operand 1 and 3 in operand 0"),
        ("ij,j", [np.ones((2, 3))], "2 operands, but 1"),
        ("ijk", [np.ones((2, 3))], "has 2 axes"),
        ("i%", [np.ones((2, 3))], "must be letters"),
        ("ij->ik", [np.ones((2, 3))], "'k' is in no operand"),
        ("ij->ii", [np.ones((2, 3))], "'i' is repeated"),
        ("i...->i", [np.ones((2, 3))], "needs '...'"),
        ("ii", [np.ones((1, 3))], "different extents"),
        ("ij->(i", [np.ones((2, 3))], "parentheses"),
        ("i", [np.array(["a", "b"])], "must hold booleans"),
        ("i", ["nowhere"], "no table 'nowhere'"),
        ("a,b,c,d,e", [np.ones(1000)] * 5, "more than memory"),
    ],
)
def test_bad_requests_name_their_cause(db, equation, operands, message):
    with pytest.raises(einquery.Error, match=message):
        db.einsum(equation, *operands)
