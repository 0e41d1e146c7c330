"""Attention at bfloat16 precision on a Hopper card."""

import ml_dtypes
import numpy as np
import pytest

from einquery_kernels.ops.attention import attention, wgmma
from support.backend_oracles import FLOATS, plain, scrambled
from support.gpu import open_cuda, require_hopper

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def backend():
    backend = open_cuda()
    require_hopper(backend)
    yield backend
    backend.close()


def inputs(rng, batch, i, j, d, e):
    """They are exact in every float type, so only the kernel's own rounding shows."""
    return [rng.integers(-127, 128, shape) / 64 for shape in ((batch, i, d), (batch, j, d), (batch, j, e))]


def assert_attended(actual, q, k, v, scale, limits):
    for row in range(q.shape[1]):
        seen = k.shape[1] if limits is None else min(limits[row], k.shape[1])
        if seen <= 0:
            assert np.isnan(actual[:, row]).all()
            continue
        with np.errstate(all="ignore"):
            scores = q[:, row, None] @ k[:, :seen].mT * scale
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            expected = (weights / weights.sum(axis=2, keepdims=True) @ v[:, :seen])[:, 0]
        np.testing.assert_allclose(actual[:, row], expected, rtol=0, atol=2 * 2**-8)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1), (3, 17, 33, 5, 7), (2, 401, 907, 64, 64), (2, 263, 773, 128, 128), (1, 35, 601, 40, 99)]
)
def test_sizes_layouts_and_limits(backend, sizes):
    rng, (_, i, j, _, _) = np.random.default_rng(0), sizes
    all_limits = [None, np.arange(i), np.arange(i) + j - i + 1, rng.integers(-2, j + 3, i)]
    for limits, dtype in zip(all_limits, FLOATS, strict=True):
        arrays = inputs(rng, *sizes)
        scattered = [scrambled(backend, rng, array.astype(dtype)) for array in arrays]
        compact = [plain(backend, array.astype(ml_dtypes.bfloat16)) for array in arrays]
        for views in (scattered, compact):
            result = attention(backend, *views, 0.3, limits, "bfloat16")
            assert result.kernel.startswith("wgmma_attention")
            assert_attended(backend.download(result.view), *arrays, 0.3, limits)


@pytest.mark.parametrize("width", [64, 128])
def test_batches_that_run_in_several_sets(backend, monkeypatch, width):
    arrays, limits = inputs(np.random.default_rng(0), 7, 401, 300, width, width), np.arange(401) + 1
    for together in (1, 3):
        monkeypatch.setattr(wgmma, "_CACHED_BYTES", together * 4 * 300 * width)
        result = attention(backend, *(plain(backend, array) for array in arrays), 0.3, limits, "bfloat16")
        assert_attended(backend.download(result.view), *arrays, 0.3, limits)


@pytest.mark.parametrize("special", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("operand", range(3))
def test_what_bfloat16_cannot_hold_goes_to_the_exact_kernel(backend, operand, special):
    arrays, limits = inputs(np.random.default_rng(0), 2, 70, 70, 40, 40), np.arange(70) + 1
    arrays[operand][1, 43, 37] = special
    views = [plain(backend, array) for array in arrays]
    result, exact = (attention(backend, *views, 0.2, limits, precision) for precision in ("bfloat16", "full"))
    assert result.kernel == exact.kernel
    np.testing.assert_array_equal(backend.download(result.view), backend.download(exact.view))


@pytest.mark.parametrize(("scale", "depth"), [(-0.3, 8), (0.0, 8), (0.1, 129)])
def test_other_scales_and_widths_are_still_answered(backend, scale, depth):
    arrays = inputs(np.random.default_rng(0), 1, 20, 30, depth, 8)
    result = attention(backend, *(plain(backend, array) for array in arrays), scale, None, "bfloat16")
    assert_attended(backend.download(result.view), *arrays, scale, None)
