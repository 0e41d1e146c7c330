"""float64 products on int8 tensor cores, on a GPU, against exact integer arithmetic."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest

from einquery_kernels.backend import Workspace
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.ozaki import panels
from einquery_kernels.ops.contract.ozaki.jobs import SCALING_AT
from einquery_kernels.ops.contract.ozaki.moduli import COUNTS
from einquery_kernels.ops.contract.ozaki.operand import Histories
from support.backend_oracles import plain, scrambled
from support.gpu import contraction_of, open_cuda

pytestmark = pytest.mark.gpu

M, N, K = 70, 67, 300


@pytest.fixture(scope="module", params=["ozaki_wgmma", "ozaki_mma"])
def backend(request):
    """It uses that kernel wherever it can, and notes in `counts` the number of moduli that each attempt took."""
    probe = open_cuda()
    arch = probe.device.arch
    probe.close()
    if request.param == "ozaki_wgmma" and arch != "sm_90a":
        pytest.skip("needs a Hopper card")
    opened = open_cuda(request.param)
    device, opened.counts, is_clear = opened.device, [], opened.device.is_clear

    def noting(verdict):
        opened.counts.append(int(device.download(verdict)[SCALING_AT[0] // 4]))
        return is_clear(verdict)

    device.is_clear = noting
    yield opened
    opened.close()


def product(backend, a, b):
    """`a @ b.T`, and the number of moduli, or 0 for native arithmetic."""
    view, kernel = contract(backend, contraction_of("ik,jk->ij", plain(backend, a), plain(backend, b), np.float64))
    assert (kernel == backend.device.tuning) == (backend.counts[-1] > 0)
    return backend.download(view), backend.counts[-1]


def whole(x):
    """Python integers, and the power of two that they are to be divided by."""
    ratios = [value.as_integer_ratio() for value in x.ravel().tolist()]
    scale = max(denominator for _, denominator in ratios)
    return np.array([top * (scale // bottom) for top, bottom in ratios], object).reshape(x.shape), scale


def exactly(a, b):
    (x, x_scale), (y, y_scale) = whole(a), whole(b)
    return (x @ y.T) * Fraction(1, x_scale * y_scale)


def errors(a, b, result):
    """In units of 2**-53 of each cell's sum of magnitudes. A native product's bound is its number of terms."""
    off = np.abs(np.vectorize(Fraction, [object])(result) - exactly(a, b)).astype(float)
    magnitudes = np.abs(a) @ np.abs(b).T
    assert not off[magnitudes == 0].any()
    return off / np.where(magnitudes == 0, 1, magnitudes) * 2.0**53


def normal(rng, rows):
    return rng.standard_normal((rows, K))


def cancelling(rng):
    a, b = normal(rng, M), normal(rng, N)
    a[:, K // 2 :], b[:, K // 2 :] = a[:, : K // 2], b[:, : K // 2] * (1e-13 * normal(rng, N)[:, : K // 2] - 1)
    return a, b


def scaled_along_k(rng, bits):
    scales = 2.0 ** rng.uniform(-bits, bits, K)
    return normal(rng, M) * scales, normal(rng, N) / scales


def scaled_rows(rng, rows, bits):
    return normal(rng, rows) * 2.0 ** rng.uniform(-bits, bits, (rows, 1))


def with_zero_rows(x):
    x[::7] = 0
    return x


# The operands, and the fewest and most moduli that they may take.
DATA = {
    "normal": (lambda rng: (normal(rng, M), normal(rng, N)), 14, 14),
    "all positive": (lambda rng: (rng.random((M, K)), rng.random((N, K))), 14, 14),
    "constant": (lambda rng: (np.full((M, K), 0.1), np.full((N, K), -1 / 3)), 14, 14),
    "cancelling": (cancelling, 14, 14),
    "rows of any scale": (lambda rng: (scaled_rows(rng, M, 200), scaled_rows(rng, N, 200)), 14, 14),
    "rows of zeros": (lambda rng: (with_zero_rows(normal(rng, M)), with_zero_rows(normal(rng, N))), 14, 14),
    "only zeros": (lambda rng: (np.zeros((M, K)), normal(rng, N)), 2, 10),
    "rectified": (lambda rng: (np.maximum(normal(rng, M), 0), normal(rng, N)), 14, 15),
    "rectified, beside uneven rows": (lambda rng: (np.maximum(normal(rng, M), 0), scaled_rows(rng, N, 6)), 15, 18),
    "from float32": (lambda rng: [normal(rng, n).astype(np.float32).astype(float) for n in (M, N)], 10, 14),
    "log-normal": (lambda rng: (np.exp(2 * normal(rng, M)), np.exp(2 * normal(rng, N))), 15, 18),
    "scaled along the sum": (lambda rng: scaled_along_k(rng, 8), 16, 20),
    "very badly scaled along the sum": (lambda rng: scaled_along_k(rng, 60), 0, 0),
    "triangular": (lambda rng: (np.tril(normal(rng, M)), np.triu(normal(rng, N))), 18, 20),
    "one in twenty": (lambda rng: (normal(rng, M) * (rng.random((M, K)) < 0.05), normal(rng, N)), 18, 20),
    "huge": (lambda rng: (normal(rng, M) * 1e150, normal(rng, N) * 1e-150), 0, 0),
    "some subnormal": (lambda rng: (np.where(normal(rng, M) > 1, 1e-310, normal(rng, M)), normal(rng, N)), 14, 15),
}


@pytest.mark.parametrize("name", DATA)
def test_every_cell_keeps_the_native_bound(backend, name):
    make, fewest, most = DATA[name]
    a, b = make(np.random.default_rng(0))
    result, count = product(backend, a, b)
    terms = (a != 0).astype(int) @ (b != 0).T
    assert (errors(a, b, result) <= terms).all()
    assert fewest <= count <= most


@pytest.mark.parametrize("name", ["normal", "all positive", "cancelling", "rows of any scale", "rectified"])
def test_the_usual_error_is_about_that_of_a_native_sum(backend, name):
    a, b = DATA[name][0](np.random.default_rng(1))
    in_order = np.cumsum(a[:, None] * b, axis=2)[..., -1]
    assert np.linalg.norm(errors(a, b, product(backend, a, b)[0])) < 1.5 * np.linalg.norm(errors(a, b, in_order))


def test_the_identity_changes_nothing(backend):
    a, identity = normal(np.random.default_rng(0), M), np.eye(K)
    for (result, count), expected in (product(backend, a, identity), a), (product(backend, identity, a), a.T):
        assert count and result.tobytes() == expected.tobytes()
    a[3, 5] = 1e-40
    assert product(backend, a, identity)[0].tobytes() == a.tobytes()


def test_sums_that_need_no_rounding_are_correctly_rounded_at_awkward_small_sizes(backend):
    """Each count of moduli is taken in turn. Row 0 meets itself and its negative, which give the largest sums."""
    rng, seen, terms = np.random.default_rng(0), set(), 65
    for bits in 2, 10, 18, 26, 34, 42, 50, 54, 58, 65, 73:
        a = np.rint(rng.uniform(-1, 1, (64, terms)) * 2.0**bits)
        a[0], a[1:, 1], a[2, 2:] = 2.0**bits, 1, 0
        a[:, 0], a[3, 1:] = 0, 1
        a[0, 1], a[4], a[5], a[6] = 1, -a[0], np.eye(terms)[1], 0
        result, count = product(backend, a, a)
        assert result.tobytes() == exactly(a, a).astype(float).tobytes(), bits
        seen.add(count)
    assert seen == set(COUNTS)


def test_whole_numbers_stay_exact_beside_far_larger_ones(backend):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 1000, (rows, K)).astype(float) for rows in (M, N))
    a[:, 0], b[:, 0] = 2.0**62, 0
    result, count = product(backend, a, b)
    assert count and (result == a @ b.T).all()


def test_sums_of_the_same_terms_are_equal(backend):
    rng = np.random.default_rng(0)
    a, b = normal(rng, M), normal(rng, N)
    a[-1] = a[0]
    result, count = product(backend, a, a)
    assert count and (result == result.T).all() and (result[0] == result[-1]).all()
    a[:, :9], b[1] = 0, b[0]
    b[1, :9] = 40
    result, count = product(backend, a, b)
    assert count and (result[:, 0] == result[:, 1]).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_stays_in_its_row(backend, value):
    a, b = np.ones((M, K)), np.ones((N, K))
    a[M - 1, K - 1] = value
    for (result, count), expected in (product(backend, a, b), a @ b.T), (product(backend, b, a), b @ a.T):
        assert not count
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("equation", "extents", "dtype"),
    [
        ("ik,kj->ij", {"i": 129, "j": 257, "k": 129}, np.float64),
        ("ki,jk->ji", {"i": 513, "j": 385, "k": 64}, np.float32),
        ("bki,bkj->ijb", {"b": 3, "i": 65, "j": 71, "k": 67}, np.float64),
        ("pkql,lrks->rpsq", {"p": 9, "q": 10, "r": 6, "s": 13, "k": 11, "l": 12}, np.int16),
    ],
)
def test_layouts_with_alpha_and_beta_at_awkward_small_sizes(backend, equation, extents, dtype):
    rng = np.random.default_rng(0)
    terms = equation.partition("->")[0].split(",")
    arrays = [rng.integers(-999, 999, [extents[index] for index in term]).astype(dtype) for term in terms]
    expected = np.einsum(equation, *(x.astype(float) for x in arrays), optimize=True)
    addend = rng.integers(-9, 9, expected.shape).astype(float)
    for views, c in (
        ([plain(backend, x, lead=1) for x in arrays], None),
        ([scrambled(backend, rng, x) for x in arrays], addend),
    ):
        scaling = {} if c is None else {"alpha": -2, "beta": 3, "c": plain(backend, c)}
        view, kernel = contract(backend, contraction_of(equation, *views, np.float64, **scaling))
        assert kernel == backend.device.tuning
        np.testing.assert_array_equal(backend.download(view), expected if c is None else 3 * c - 2 * expected)


@pytest.mark.parametrize("shape", [(1, 700, 530, 300), (5, 130, 300, 200), (1, 64, 64, 70_001)])
def test_any_workspace_gives_the_same_bits(backend, shape):
    rng, (batches, m, n, k) = np.random.default_rng(0), shape
    a, b = rng.standard_normal((batches, m, k)), rng.standard_normal((batches, k, n))
    contraction = contraction_of("bik,bkj->bij", plain(backend, a), plain(backend, b), np.float64)
    results = []
    for room in None, Workspace(20 << 20), Workspace(0), Workspace(0):  # from the second on, with the residues kept
        for keep in False, True:
            results.append(
                backend.download(contract(backend, dataclasses.replace(contraction, keep=keep, workspace=room)).view)
            )
            assert backend.counts[-1] == 14
    assert np.abs(results[0] - a @ b).max() < 1e-13 * k**0.5
    assert all(result.tobytes() == results[0].tobytes() for result in results)


def test_the_largest_residues_do_not_overflow_a_long_sum(backend):
    ones = -np.ones((64, 100_000))
    ones[:, 0] = 2.0**40
    result, count = product(backend, ones, ones[:, ::-1])
    assert count and (result == 99_998 - 2.0**41).all()


def test_residues_are_kept_while_they_suit_and_go_with_their_buffer(backend):
    rng, pool = np.random.default_rng(0), backend.device.pool
    weights = normal(rng, N)
    partners = [normal(rng, M) for _ in range(3)] + [np.eye(K)[:M], np.full((M, K), np.nan)] + [normal(rng, M)] * 6
    expected = [product(backend, x, weights)[0] for x in partners]
    before, held = pool.used(), []
    view = plain(backend, weights)
    for x, wanted in zip(partners, expected, strict=True):
        result = backend.download(contract(backend, contraction_of("ik,jk->ij", plain(backend, x), view, float)).view)
        assert result.tobytes() == wanted.tobytes()
        held.append(pool.used() - before >= panels.residue_bytes(1, N, K))
    assert held == [False, True, True] + [False] * 6 + [True] * 2
    backend.device.part(Histories).forget()
    assert pool.used() - before < panels.residue_bytes(1, N, K)
    for _ in range(2):
        contract(backend, contraction_of("ik,jk->ij", view, view, float))
    del view
    assert pool.used() - before < panels.residue_bytes(1, N, K)
