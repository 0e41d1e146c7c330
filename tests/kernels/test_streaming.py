"""What only a card can show of the streaming kernels: which variant runs, rounding, and offsets past 32 bits."""

import numpy as np
import pytest

from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import catalogue
from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.layout import Strided, View, row_major
from einquery_kernels.ops.attention import attention
from einquery_kernels.ops.copy import copy
from einquery_kernels.ops.map import map_cells
from einquery_kernels.ops.reduce import reduce
from einquery_kernels.ops.top_k import top_k
from support.backend_oracles import FLOATS, assert_close, evaluated, plain, random_array
from support.gpu import open_cuda

pytestmark = pytest.mark.gpu
F64 = np.dtype(np.float64)


@pytest.fixture(scope="module")
def backend():
    opened = open_cuda()
    yield opened
    opened.close()


def test_common_work_takes_the_fast_variants(backend):
    rng = np.random.default_rng(0)
    for dtype in [*FLOATS, np.dtype(bool)]:
        array = random_array(rng, (96, 144), dtype)
        for order, side in (((0, 1), "inner"), ((1, 0), "outer")):
            view = plain(backend, array, order, lead=1)
            assert reduce(backend, "max", IDENTITY, [view], 1).kernel == f"reduce_{side}_{dtype.name}"
        expected = "interpret" if dtype.itemsize == 8 else f"transpose_{8 * dtype.itemsize}"
        assert copy(backend, plain(backend, array, (1, 0)), dtype).kernel == expected
    pair = np.broadcast_arrays(random_array(rng, (20, 1, 9), "f4"), random_array(rng, (30, 9), "f4"))
    views, difference = [plain(backend, array) for array in pair], (Op.SUB, "0", "1")
    assert reduce(backend, "sum", formula_of((Op.POW, difference, 2)), views, 2).kernel == "pairs_f64"
    assert reduce(backend, "sum", formula_of((Op.POW, (Op.TO_FLOAT32, difference), 2)), views, 2).kernel == "pairs_f32"
    assert map_cells(backend, formula_of((Op.DIV, "0", (Op.ROW_SUM, "1"))), views, F64, 1).kernel == "interpret_lean"


@pytest.mark.parametrize(("rows", "length"), [(4099, 1031), (1025, 4097), (5303, 9001), (131, 140_001)])
def test_many_long_rows_take_one_launch(backend, rows, length):
    rng = np.random.default_rng(0)
    array = rng.standard_normal((rows, length), np.float32)
    weights = (Op.EXP, (Op.SUB, "0", (Op.ROW_MAX, "0")))
    view = View(backend.upload(array.ravel()), row_major(array.shape))
    result = map_cells(backend, formula_of((Op.DIV, weights, (Op.ROW_SUM, weights))), [view], F64, 1)
    wide = backend.device.arch == "sm_90a" and length <= 2**17
    assert result.kernel == ("interpret_wide" if wide else "interpret_lean")
    expected = np.exp(array, dtype=F64)
    expected /= expected.sum(axis=1, keepdims=True)
    expected /= backend.download(result.view)
    assert 1 - 1e-12 < expected.min() <= expected.max() < 1 + 1e-12


def test_division_is_correctly_rounded(backend):
    rng = np.random.default_rng(0)
    near_powers = np.concatenate([2 - np.arange(1, 33) * 2.0**-52, 1 + np.arange(32) * 2.0**-52])
    a, b = (np.concatenate([near_powers, np.arange(1, 449), rng.standard_normal(1536) * 10.0**e]) for e in (9, -30))
    for arrays in (np.meshgrid(a, b), np.broadcast_arrays(a, b[:, None])):
        result = map_cells(backend, formula_of((Op.DIV, "0", "1")), [plain(backend, array) for array in arrays], F64)
        np.testing.assert_array_equal(backend.download(result.view), arrays[0] / arrays[1])


@pytest.mark.parametrize(("op", "ulps"), [(Op.EXP, 2), (Op.TANH, 4)])
def test_functions_are_accurate_over_their_range(backend, op, ulps):
    rng = np.random.default_rng(0)
    array = np.concatenate([rng.uniform(-limit, min(limit, 709.7), 200_000) for limit in (1e-9, 1, 25, 746)])
    result = backend.download(map_cells(backend, formula_of((op, "0")), [plain(backend, array)], F64).view)
    np.testing.assert_array_max_ulp(result, evaluated(formula_of((op, "0")), [array]), ulps)


def test_more_than_2_to_the_32_cells(backend):
    rows, length = 2**16 + 16, 2**16
    starts = np.arange(rows) % 7
    row_starts = View(backend.upload(starts.astype(np.uint8)), (Strided((rows,), (1,)), Strided((length,), (0,))))
    columns = View(
        backend.upload(np.arange(length, dtype=np.int32)), (Strided((rows,), (0,)), Strided((length,), (1,)))
    )
    mask = map_cells(backend, formula_of((Op.LT, "1", "0")), [row_starts, columns], np.dtype(bool)).view
    flat, transposed = View(mask.buffer, row_major([rows * length])), View(mask.buffer, mask.modes[::-1])
    by_column = (np.arange(8)[:, None] < starts).sum(axis=1)

    def fetched(computed):
        return backend.download(computed.view)

    for formula in (IDENTITY, formula_of((Op.ABS, "0"))):
        np.testing.assert_array_equal(fetched(reduce(backend, "sum", formula, [mask], 1)), starts)
        np.testing.assert_array_equal(fetched(reduce(backend, "sum", formula, [transposed], 1))[:8], by_column)
        assert fetched(reduce(backend, "sum", formula, [flat], 0)) == starts.sum()
    np.testing.assert_array_equal(fetched(top_k(backend, mask, 1, False))[:, 0], starts)
    turned = copy(backend, transposed, np.dtype(bool)).view
    np.testing.assert_array_equal(
        fetched(reduce(backend, "sum", IDENTITY, [View(turned.buffer, turned.modes[::-1])], 1)), starts
    )
    del turned
    last = map_cells(
        backend,
        formula_of((Op.EQ, (Op.ADD, (Op.MUL, "0", length), "1"), 6 * length + 5)),
        [row_starts, columns],
        mask.dtype,
    ).view
    expected = np.flatnonzero(starts == 6) * length + 5
    for k in (50, 200, 5000):
        np.testing.assert_array_equal(fetched(top_k(backend, View(last.buffer, flat.modes), k, True)), expected[:k])
    assert fetched(reduce(backend, "sum", IDENTITY, [last], 0)) == len(expected)


def test_every_variant_at_awkward_small_sizes(backend):
    """Small enough for compute-sanitizer's racecheck. The CPU backend, itself checked against NumPy, is the peer."""
    rng, host, ran = np.random.default_rng(0), CpuBackend(), set()

    def check(call, *arrays, order=None):
        ours, theirs = (call(side, *(plain(side, array, order) for array in arrays)) for side in (backend, host))
        assert_close(backend.download(ours.view), host.download(theirs.view), 1e-11, 1e-11, ours.kernel)
        ran.add(ours.kernel)

    for dtype in [*FLOATS, np.dtype(bool)]:
        for order in ((0, 1), (1, 0)):
            check(
                lambda side, x: reduce(side, "sum", IDENTITY, [x], 1), random_array(rng, (67, 1031), dtype), order=order
            )
        check(lambda side, x: copy(side, x, x.dtype), random_array(rng, (16, 48), dtype), order=(1, 0))
    weights = (Op.EXP, (Op.SUB, "0", (Op.ROW_MAX, "0")))
    softmax, wave = formula_of((Op.DIV, weights, (Op.ROW_SUM, weights))), formula_of((Op.SIN, "0"))
    for shape in ((7, 1), (5, 37), (3, 1031), (2, 8209)):
        check(lambda side, x: map_cells(side, softmax, [x], F64, 1), random_array(rng, shape))
        for order in ((0, 1), (1, 0)):
            check(lambda side, x: reduce(side, "max", wave, [x], 1), random_array(rng, shape), order=order)
    check(lambda side, x: map_cells(side, formula_of((Op.ATAN, "0")), [x], F64), random_array(rng, (5, 37)))
    pair = np.broadcast_arrays(random_array(rng, (11, 1, 5), "f4"), random_array(rng, (67, 5), "f4"))
    for difference in ((Op.SUB, "0", "1"), (Op.TO_FLOAT32, (Op.SUB, "0", "1"))):
        check(lambda side, *views, d=difference: reduce(side, "sum", formula_of((Op.ABS, d)), views, 2), *pair)
    for length, k in ((4099, 3), (101, 37), (307, 301), (9311, 257), (17_001, 65), (4501, 4100)):
        check(lambda side, x, k=k: top_k(side, x, k, True), random_array(rng, (1, length), "f4"))
    for width in (5, 37):
        arrays = [random_array(rng, (1, 37, size)) for size in (3, 3, width)]
        check(lambda side, *views: attention(side, *views, 0.5, np.arange(37) + 1), *arrays)
    sources = ("attention.cute.attention", "copy.", "interpreter.", "reduce.")
    names = {variant.name for variant in catalogue.variants(backend.device.arch) if variant.source.startswith(sources)}
    assert names - ran == {"attention_pack"}
