import numpy as np
import pytest

from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.ops.reduce import reduce
from support.backend_oracles import (
    DTYPES,
    FLOATS,
    SPECIALS,
    assert_close,
    evaluated,
    plain,
    random_array,
    reduced,
    scrambled,
)

REDUCTIONS = {"sum": 0, "min": np.nan, "max": -np.inf}
SQUARED_DIFFERENCE = formula_of((Op.MUL, (Op.SUB, "0", "1"), (Op.SUB, "0", "1")))


def run(backend, reduction, formula, views, kept):
    result = backend.download(reduce(backend, reduction, formula, views, kept).view)
    assert result.dtype == np.float64
    return result


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_random_layouts(backend, reduction):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, 1, 2, 6, 12, 35], rng.integers(5), p=[0.03, 0.1, 0.27, 0.25, 0.25, 0.1]))
        kept = int(rng.integers(len(shape) + 1))
        arrays = [
            np.broadcast_to(random_array(rng, [n if rng.random() < 0.8 else 1 for n in shape], dtype), shape)
            for dtype in (DTYPES[seed % len(DTYPES)], "f8")
        ]
        formula = (IDENTITY, SQUARED_DIFFERENCE, formula_of((Op.LT, "0", "1")), formula_of(3))[seed % 4]
        values = evaluated(formula, arrays)
        result = run(backend, reduction, formula, [scrambled(backend, rng, array) for array in arrays], kept)
        assert_close(result, reduced(reduction, values, kept), atol=1e-13 * np.abs(values).sum(), label=seed)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 300_007), (3, 70_000), (264, 1000), (257, 601), (40_000, 5), (3000, 64)])
def test_inner_and_outer_with_and_without_a_mask(backend, shape, dtype):
    rng = np.random.default_rng(0)
    array, mask = random_array(rng, shape, dtype), random_array(rng, shape, bool)
    wide = array.astype(np.float64)
    layouts = [((0, 1), 0, 1), ((1, 0), 0, 1), ((0, 1), 1, 1), ((1, 0), 0, 2)]
    views = [[plain(backend, part, *layout) for part in (array, mask)] for layout in layouts]
    for reduction, identity in REDUCTIONS.items():
        masked = formula_of((Op.SELECT, "1", "0", identity))
        for formula, values in ((IDENTITY, wide), (masked, np.where(mask, wide, identity))):
            expected = reduced(reduction, values, 1)
            for layout, inputs in zip(layouts, views, strict=True):
                assert_close(run(backend, reduction, formula, inputs, 1), expected, atol=1e-9, label=layout)
    for inputs in views:
        np.testing.assert_array_equal(run(backend, "sum", IDENTITY, inputs[1:], 1), mask.sum(axis=1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_special_values(backend, reduction, dtype):
    with np.errstate(over="ignore"):
        pairs = np.stack(np.meshgrid(SPECIALS, [*SPECIALS[:-2], -np.nan]), -1).reshape(-1, 2).astype(dtype)
    for array in (pairs, np.tile(pairs, 64)):
        expected = reduced(reduction, array.astype(np.float64), 1)
        for order in ((0, 1), (1, 0)):
            assert_close(run(backend, reduction, IDENTITY, [plain(backend, array, order)], 1), expected)


@pytest.mark.parametrize(("i", "j", "k"), [(70, 131, 45), (3, 300, 128), (257, 64, 3), (20, 9, 1501)])
def test_a_function_of_two_inputs(backend, i, j, k):
    rng = np.random.default_rng(0)
    arrays = np.broadcast_arrays(random_array(rng, (i, 1, k), "f4"), random_array(rng, (1, j, k)))
    single = (Op.TO_FLOAT32, (Op.SUB, "0", (Op.TO_FLOAT32, "1")))
    cases = [
        ("sum", SQUARED_DIFFERENCE),
        ("sum", formula_of((Op.POW, (Op.SUB, "1", "0"), 2))),
        ("sum", formula_of((Op.ABS, (Op.SUB, "0", "1")))),
        ("max", formula_of((Op.ABS, (Op.SUB, "0", "1")))),
        ("min", formula_of((Op.ADD, "0", "1"))),
        ("max", formula_of((Op.ADD, "0", "1"))),
        ("max", formula_of((Op.MUL, "0", "1"))),
        ("sum", formula_of((Op.EQ, (Op.RINT, "0"), (Op.RINT, "1")))),
        ("sum", formula_of((Op.POW, single, 2))),
        ("sum", formula_of((Op.TO_FLOAT32, (Op.MUL, single, single)))),
        ("sum", formula_of((Op.TO_FLOAT32, (Op.ABS, single)))),
        ("sum", formula_of((Op.ABS, (Op.TO_FLOAT32, (Op.SUB, "0", "1"))))),
        ("sum", formula_of((Op.MIN, (Op.TANH, "0"), "1"))),
    ]
    for reduction, formula in cases:
        expected = reduced(reduction, evaluated(formula, arrays), 2)
        for order in ((0, 1, 2), (2, 0, 1)):
            views = [plain(backend, array, order) for array in arrays]
            assert_close(run(backend, reduction, formula, views, 2), expected, atol=1e-11)


@pytest.mark.parametrize(
    "scale", [1, 2.0**-60, 2.0**-61, 2.0**-75, 2.0**-130, 2.0**59, 2.0**61, 2.0**70, 2.0**126, np.inf, np.nan]
)
def test_float32_distances_at_every_magnitude(backend, scale):
    rng = np.random.default_rng(0)
    choices = np.array([0, -0.0, 1, -1, 1 + 2.0**-23, 1.7, -3.9])
    a, b = rng.choice(choices, (70, 1, 19)), rng.choice(choices, (131, 19))
    b[:70:2] = a[::2, 0]  # equal rows, whose distance is exactly zero
    b[1:70:2] = np.where(a[1::2, 0] == 1, 1 + 2.0**-23, a[1::2, 0])  # and rows that differ in the last bit
    difference = (Op.TO_FLOAT32, (Op.SUB, "0", "1"))
    with np.errstate(all="ignore"):
        if np.isfinite(scale):
            a[:67], b[:67] = a[:67] * scale, b[:67] * scale
        else:
            a[5, 0, 18], b[5, 18], b[130, 0] = scale, scale, -scale
        arrays = np.broadcast_arrays(a.astype("f4"), b.astype("f4"))
        single = arrays[0] - arrays[1]
        for term, cells in (
            ((Op.POW, difference, 2), single.astype("f8") ** 2),
            ((Op.TO_FLOAT32, (Op.MUL, difference, difference)), single * single),
            ((Op.ABS, difference), np.abs(single)),
        ):
            result = run(backend, "sum", formula_of(term), [plain(backend, array) for array in arrays], 2)
            assert_close(result, cells.sum(axis=2, dtype="f8"), rtol=1e-14, atol=0, label=term)


def test_distances_in_batches_and_random_layouts(backend):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        order = [*rng.permutation(4), *(4 + rng.permutation(2))]
        parts = random_array(rng, (3, 4, 6, 1, 2, 5)), random_array(rng, (3, 1, 1, 70, 2, 5))
        arrays = [array.transpose(order) for array in np.broadcast_arrays(*parts)]
        result = run(backend, "sum", SQUARED_DIFFERENCE, [scrambled(backend, rng, array) for array in arrays], 4)
        assert_close(result, ((arrays[0] - arrays[1]) ** 2).sum(axis=(4, 5)), label=seed)


def test_the_same_call_gives_the_same_bits(backend):
    view = plain(backend, random_array(np.random.default_rng(0), (700, 1001)))
    for formula in (IDENTITY, formula_of((Op.TANH, "0"))):
        assert len({run(backend, "sum", formula, [view], 0).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("formula", [IDENTITY, formula_of((Op.MUL, "0", 2))], ids=["cells", "formula"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (5, 3), (300, 64), (2, 70_000)])
def test_a_sum_of_negative_zeros_is_positive(backend, formula, shape):
    zeros = np.full(shape, -0.0)
    views = plain(backend, zeros), plain(backend, zeros, (1, 0)), plain(backend, np.broadcast_to(-0.0, shape))
    for view in views:
        for kept in range(3):
            total = backend.download(reduce(backend, "sum", formula, [view], kept).view)
            assert not total.any() and not np.signbit(total).any()
