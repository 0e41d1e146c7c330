import math

import numpy as np
import pytest

from einquery_kernels.ops.top_k import top_k
from support.backend_oracles import DTYPES, SPECIALS, plain, random_array, scrambled


def ranked(array, k, largest):
    values = array if array.dtype.kind in "iub" else array.astype(np.float64)
    ranks = np.unique(values, return_inverse=True)[1].reshape(array.shape)
    return np.argsort(-ranks if largest else ranks, axis=-1, kind="stable")[..., :k]


def check(backend, view, array, k):
    for largest in (False, True):
        result = backend.download(top_k(backend, view, k, largest).view)
        np.testing.assert_array_equal(result, ranked(array, k, largest), f"{k=} {largest=}", strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_type_with_ties_and_extremes(backend, dtype):
    rng = np.random.default_rng(0)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        extremes = np.array([low, low + 1, 0, high - 1, high], dtype)
    else:
        with np.errstate(over="ignore"):
            extremes = np.append(SPECIALS, -np.nan).astype(dtype)
    array = np.where(rng.random((3, 4, 90)) < 0.5, rng.choice(extremes, (3, 4, 90)), random_array(rng, 90, dtype))
    for k in (1, 7, 70, 90):
        check(backend, scrambled(backend, rng, array), array, k)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1,), (5, 31), (40, 12), (1001, 33), (2, 4097), (150_001,)])
def test_sizes(backend, shape):
    array = np.round(random_array(np.random.default_rng(0), shape, "f4") * 40)
    view = plain(backend, array, lead=1)
    for k in (0, 1, 10, 33, 64, 65, 257, 10**6):
        check(backend, view, array, k)


@pytest.mark.parametrize("array", [np.arange(70_001.0), np.full(70_001, np.nan)], ids=["sorted", "equal"])
def test_rows_in_order(backend, array):
    for k in (5, 60, 100, 300):
        check(backend, plain(backend, array), array, k)


@pytest.mark.parametrize(("length", "ks"), [(10_007, (257, 512, 4096)), (80_007, (257, 277, 1024)), (150_001, (4099,))])
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "i8", "u8"])
def test_a_large_k_from_long_rows(backend, dtype, length, ks):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    array = random_array(rng, (2, 3, length), dtype)
    low, high = (-np.inf, np.nan) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    array[0, 0], array[0, 1] = low, high  # every cell ties with the padding, in one order or the other
    array[0, 2, -3:], array[1, 0, -3:] = low, high
    for k in ks:
        combs = -(-length // math.isqrt(length // k))
        array[1, 1, np.arange(length) % combs < 45] = high  # the best cells crowd into a few combs
        check(backend, scrambled(backend, rng, array), array, k)


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8", "i8"])
def test_a_large_k_from_many_rows_of_close_values(backend, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    steps = rng.integers(-(2 ** (np.arange(45) % 12))[:, None], 2, (45, 3001))
    array = (1 + steps * np.finfo(dtype).eps if dtype.kind == "f" else steps).astype(dtype)
    for k in (300, 512, 1025):
        check(backend, plain(backend, array, lead=1), array, k)


@pytest.mark.parametrize("shape", [(17, 20_011), (6, 110_003)], ids=["whole rows", "segments"])
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "i8"])
def test_more_than_shared_memory_holds_from_many_rows(backend, dtype, shape):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    array = random_array(rng, shape, dtype)
    low, high = (-np.inf, np.nan) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    array[0], array[1], array[2] = low, high, np.sort(array[2])
    array[3, 100:], array[4, :-100] = low, high  # all but a few of the best cells tie with the spare slots
    for k in (4097, 6144):
        check(backend, plain(backend, array, lead=1), array, k)
