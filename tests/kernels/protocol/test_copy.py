import numpy as np
import pytest

from einquery_kernels.layout import Tabled, View
from einquery_kernels.ops.copy import copy, stack
from support.backend_oracles import DTYPES, plain, random_array, scrambled


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions(backend, source):
    rng = np.random.default_rng(0)
    for target in DTYPES:
        array = random_array(rng, (7, 45), source)
        if source.kind not in "iub" and target.kind in "iu":
            array = np.abs(array * 20).astype(source)
        with np.errstate(over="ignore"):
            expected = array.astype(target)
        for order in ((0, 1), (1, 0)):
            result = backend.download(copy(backend, plain(backend, array, order), target).view)
            assert result.dtype == target
            np.testing.assert_array_equal(result, expected, err_msg=str(target))


def test_random_layouts(backend):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        shape = rng.choice([0, 1, 2, 6, 12, 37], rng.integers(5), p=[0.02, 0.13, 0.25, 0.25, 0.2, 0.15])
        array = random_array(rng, shape, DTYPES[seed % len(DTYPES)])
        view = scrambled(backend, rng, array)
        result = backend.download(copy(backend, view, array.dtype).view)
        assert result.flags.c_contiguous
        np.testing.assert_array_equal(result, array, err_msg=str(seed), strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "u1"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1021, 523), (1, 0)),
        ((256, 512), (1, 0)),
        ((3, 48, 5, 112), (3, 0, 2, 1)),
        ((3, 67, 5, 129), (3, 0, 2, 1)),
        ((40, 33, 64), (1, 0, 2)),
    ],
)
def test_large_transposes(backend, shape, order, dtype):
    array = random_array(np.random.default_rng(0), shape, dtype)
    np.testing.assert_array_equal(
        backend.download(copy(backend, plain(backend, array, order), array.dtype).view), array
    )


@pytest.mark.parametrize("dtype", ["f8", "f2"])
def test_buffers_are_stacked_in_rows(backend, dtype):
    rows = [np.arange(size, dtype=dtype) + size for size in (5, 3, 7)]
    stacked = backend.download(stack(backend, list(map(backend.upload, rows)), 5).view)
    assert stacked.shape == (3, 5)
    for got, row in zip(stacked, rows, strict=True):
        np.testing.assert_array_equal(got[: len(row)], row[:5])


def test_a_table_of_one_position_moves_the_view(backend):
    view = View(backend.upload(np.arange(9.0)), (Tabled(np.array([4])), Tabled(np.array([2, -1, 2]))), 1)
    np.testing.assert_array_equal(backend.download(copy(backend, view, view.dtype).view), [[7, 4, 7]])
