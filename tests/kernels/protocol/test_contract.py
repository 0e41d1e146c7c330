import numpy as np
import pytest

from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract import reference as cpu_contract
from einquery_kernels.ops.contract.contraction import Contraction
from support.backend_oracles import FLOATS, INTEGERS, assert_close, plain, random_array, scrambled

F64, I64 = np.dtype(np.float64), np.dtype(np.int64)


def matmul(backend, a, b, dtype=F64, **options):
    contraction = Contraction(plain(backend, a), (0, 2), plain(backend, b), (2, 1), (0, 1), dtype, **options)
    return backend.download(contract(backend, contraction).view)


@pytest.mark.parametrize("packed_cells", [1 << 22, 16])
def test_random_contractions_in_random_layouts(backend, packed_cells, monkeypatch):
    monkeypatch.setattr(cpu_contract, "_PACKED_CELLS", packed_cells)
    for seed in range(150):
        rng = np.random.default_rng(seed)
        roles = rng.choice(["abo", "ao", "bo", "ab"], rng.integers(6))
        extents = rng.choice([0, 1, 2, 3, 4, 6, 18], len(roles), p=[0.02, 0.1, 0.2, 0.2, 0.2, 0.2, 0.08])
        ia, ib, io = (tuple(int(i) for i in rng.permutation(len(roles)) if name in roles[i]) for name in "abo")
        arrays = []
        for indices in (ia, ib, io):
            shape = [int(extents[i]) for i in indices]
            core = random_array(rng, [1 if rng.random() < 0.1 else n for n in shape], rng.choice(["f8", "f8", "f4"]))
            arrays.append(np.broadcast_to(core, shape))
        a, b, c = (scrambled(backend, rng, x) if seed % 2 else plain(backend, x) for x in arrays)
        alpha, beta = (1, 0) if seed % 3 else (-1.5, 0.25)
        result = contract(backend, Contraction(a, ia, b, ib, io, F64, alpha=alpha, beta=beta, c=c if beta else None))
        x, y, z = (array.astype(F64) for array in arrays)
        assert_close(backend.download(result.view), alpha * np.einsum(x, ia, y, ib, io) + beta * z, label=seed)


def test_a_middle_index(backend):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (5, 37, 70)), random_array(rng, (19, 37))
    result = contract(backend, Contraction(plain(backend, a), (0, 1, 2), plain(backend, b), (3, 1), (0, 3, 2), F64))
    assert_close(backend.download(result.view), np.einsum("apb,np->anb", a, b))


def test_overlapping_windows(backend):
    rng = np.random.default_rng(0)
    signal, taps = random_array(rng, 300), random_array(rng, 7)
    windows = View(backend.upload(signal), (Strided((294,), (1,)), Strided((7,), (1,))))
    result = contract(backend, Contraction(windows, (0, 1), plain(backend, taps), (1,), (0,), F64))
    assert_close(backend.download(result.view), np.correlate(signal, taps))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_results(backend, dtype):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (33, 257), dtype), random_array(rng, (257, 17), dtype)
    result = matmul(backend, a, b, dtype)
    tolerance = {8: 1e-12, 4: 1e-4, 2: 1e-2}[dtype.itemsize]
    assert result.dtype == dtype
    assert_close(result, a.astype(F64) @ b.astype(F64), tolerance, tolerance)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_modulo_2_to_the_64(backend, dtype):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (5, 9001), dtype), random_array(rng, (9001, 3), dtype)
    bound = np.iinfo(dtype).max + 1
    np.testing.assert_array_equal(matmul(backend, a, b, I64, magnitudes=(bound, bound)), a.astype(I64) @ b.astype(I64))


@pytest.mark.parametrize("bits", [1, 6, 7, 20, 21, 22, 23, 25])
def test_integers_at_their_bound(backend, bits):
    bound = 2**bits - 1
    a, b = np.full((4, 3001), bound), np.full((3001, 5), -bound)
    result = matmul(backend, a, b, I64, magnitudes=(bound, bound))
    np.testing.assert_array_equal(result, np.full((4, 5), -3001 * bound * bound))


def test_masks_count(backend):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (40, 301), bool), random_array(rng, (301, 9), bool)
    np.testing.assert_array_equal(matmul(backend, a, b, I64, magnitudes=(1, 1)), a.astype(I64) @ b.astype(I64))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (1, 9, 1), (1, 40, 33), (33, 40, 1), (33, 1, 9), (33, 40, 9)])
def test_infinity_times_zero_is_nan(backend, m, k, n):
    a, b = np.zeros((m, k)), np.ones((k, n))
    b[-1, -1] = np.inf
    expected = np.zeros((m, n))
    expected[:, -1] = np.nan
    np.testing.assert_array_equal(matmul(backend, a, b), expected)
    np.testing.assert_array_equal(matmul(backend, b.T, a.T), expected.T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (33, 1, 9), (1, 9, 1), (1, 40, 33), (33, 40, 1), (130, 64, 136)])
def test_a_sum_of_negative_zeros_is_positive(backend, m, k, n, dtype):
    result = matmul(backend, np.full((m, k), -1, dtype), np.zeros((k, n), dtype), dtype).astype(F64)
    assert not result.any() and not np.signbit(result).any()


@pytest.mark.parametrize("out", [(0,), (0, 1)])
def test_batched_sums_of_negative_zeros_are_positive(backend, out):
    a, b = plain(backend, np.full((50, 7), -0.0)), plain(backend, np.ones((50, 7)))
    assert not np.signbit(backend.download(contract(backend, Contraction(a, (0, 1), b, (0, 1), out, F64)).view)).any()
