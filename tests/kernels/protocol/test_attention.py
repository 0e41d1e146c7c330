import numpy as np
import pytest

from einquery_kernels.ops.attention import attention
from support.backend_oracles import FLOATS, assert_close, plain, random_array, scrambled


def attended(q, k, v, scale, limits):
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    out = np.full((*q.shape[:2], v.shape[2]), np.nan)
    with np.errstate(all="ignore"):
        for row in range(q.shape[1]):
            seen = slice(None if limits is None else max(0, limits[row]))
            scores = np.einsum("bd,bjd->bj", q[:, row], k[:, seen]) * scale
            if scores.shape[1]:
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                out[:, row] = np.einsum("bj,bje->be", weights / weights.sum(axis=1, keepdims=True), v[:, seen])
    return out


@pytest.mark.parametrize(
    "sizes",
    [
        *[(1, 1, 1, 1, 1), (3, 17, 33, 5, 7), (2, 300, 300, 64, 64), (1, 35, 601, 131, 70), (40, 16, 32, 8, 32)],
        *[(0, 3, 3, 3, 3), (2, 0, 3, 3, 3), (2, 3, 0, 3, 3), (2, 3, 3, 0, 3), (2, 3, 3, 3, 0)],
    ],
    ids=str,
)
def test_sizes_layouts_and_limits(backend, sizes):
    batch, i, j, d, e = sizes
    rng = np.random.default_rng(0)
    for number, limits in enumerate([None, np.arange(i) + 1, np.arange(i) + j - i, rng.integers(-2, j + 3, i)]):
        arrays = [random_array(rng, shape, FLOATS[number]) for shape in ((batch, i, d), (batch, j, d), (batch, j, e))]
        result = attention(backend, *(scrambled(backend, rng, array) for array in arrays), -0.3, limits, "full")
        assert_close(backend.download(result.view), attended(*arrays, -0.3, limits), label=number)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e5])
@pytest.mark.parametrize("operand", range(3))
def test_a_special_value_reaches_only_the_rows_that_see_it(backend, operand, special):
    rng = np.random.default_rng(0)
    arrays, limits = [random_array(rng, (2, 70, 40)) for _ in range(3)], np.arange(70) + 1
    arrays[operand][1, 43, 37] = special
    result = backend.download(attention(backend, *(plain(backend, array) for array in arrays), 0.2, limits).view)
    assert np.isfinite(result[0]).all() and np.isfinite(result[1, :43]).all()
    assert_close(result, attended(*arrays, 0.2, limits), 1e-10, 1e-10)


def test_limits_that_change_between_calls_are_read_afresh(backend):
    rng = np.random.default_rng(0)
    arrays, limits = [random_array(rng, (1, 300, 8)) for _ in range(3)], np.arange(300) + 1
    views, window = [plain(backend, array) for array in arrays], limits[:]
    window.flags.writeable = False
    for row in (1, 2, 3):
        limits[row] = 200
        fixed = limits.copy()
        fixed.flags.writeable = False
        for given in (limits, window, fixed, fixed):
            assert_close(backend.download(attention(backend, *views, 0.2, given).view), attended(*arrays, 0.2, limits))
