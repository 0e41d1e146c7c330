"""The tensor-core contractions on a Hopper card. Each case runs every plan that the family offers for it."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest

from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.selection import Selector
from einquery_kernels.ops.contract.wgmma.variants import FINISHES, PACKS, PRODUCTS
from support.backend_oracles import place, plain, scrambled
from support.gpu import contraction_of, open_cuda, require_hopper

pytestmark = pytest.mark.gpu

F16, BF16, F32, F64 = (np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
ORIENTATIONS = {"ik,kj->ij": "kn", "ik,jk->ij": "kk", "ki,kj->ij": "mn", "ki,jk->ij": "mk"}


@pytest.fixture(scope="module")
def backend():
    backend = open_cuda()
    require_hopper(backend)
    yield backend
    backend.close()


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def operands(equation, make, **extents):
    return [make(tuple(extents[index] for index in term)) for term in equation.split("->")[0].split(",")]


def wgmma_plans(backend, contraction):
    names = [
        plan.name for plan in backend.device.part(Selector).choice(contraction).plans if plan.name.startswith("wgmma")
    ]
    assert names and len(set(names)) == len(names)
    return names


@contextlib.contextmanager
def pinned(backend, name):
    backend.device.tuning = name
    backend.device.part(Selector).forget()
    try:
        yield
    finally:
        backend.device.tuning = "off"
        backend.device.part(Selector).forget()


def each_plan(backend, contraction):
    """The result of each wgmma plan, by the name of the plan that then really ran."""
    results = {}
    for name in wgmma_plans(backend, contraction):
        with pinned(backend, name):
            view, kernel = contract(backend, contraction)
        assert kernel == name or not kernel.startswith("wgmma")
        results[kernel] = backend.download(view)
    return results


def exact(equation, a, b):
    return np.einsum(equation, a.astype(F64), b.astype(F64), optimize=True)


def assert_all_equal(results, expected):
    for name, actual in results.items():
        assert name.startswith("wgmma")
        assert actual.dtype == expected.dtype
        if actual.shape != expected.shape or not (actual == expected).all():  # the report is slow to make
            np.testing.assert_array_equal(actual.astype(F64), expected.astype(F64), err_msg=name)


def whole_numbers(rng, dtype):
    """Their sums are exact in float32, so results can be compared for equality."""
    return lambda shape: rng.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=["f16", "bf16"])
@pytest.mark.parametrize("equation", ORIENTATIONS)
def test_each_orientation_is_read_in_place(backend, rng, equation, dtype):
    a, b = operands(equation, whole_numbers(rng, dtype), i=328, j=520, k=392)
    results = each_plan(backend, contraction_of(equation, plain(backend, a), plain(backend, b), dtype))
    assert f"wgmma_{'f16' if dtype == F16 else 'bf16'}_{ORIENTATIONS[equation]}" in results
    assert_all_equal(results, exact(equation, a, b).astype(dtype))


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 16), (1, 257, 17), (131, 1, 67), (127, 263, 521), (7, 13, 4099)], ids=str)
def test_awkward_sizes_and_misaligned_operands(backend, rng, shape, dtype):
    for equation, lead in (("ik,kj->ij", 0), ("ki,jk->ji", 1)):
        a, b = operands(equation, whole_numbers(rng, dtype), **dict(zip("ijk", shape, strict=True)))
        contraction = contraction_of(equation, plain(backend, a, lead=lead), plain(backend, b, lead=3 * lead), dtype)
        assert_all_equal(each_plan(backend, contraction), exact(equation, a, b).astype(dtype))


@pytest.mark.parametrize("dtype", [BF16, F32, np.dtype(np.int8)], ids=str)
def test_blocks_run_many_tiles(backend, rng, dtype):
    equation, result = "bik,bjk->bij", np.int64 if dtype.kind == "i" else dtype
    a, b = operands(equation, whole_numbers(rng, dtype), b=75, i=136, j=264, k=80)
    results = each_plan(backend, contraction_of(equation, plain(backend, a), plain(backend, b), result))
    assert_all_equal(results, exact(equation, a, b).astype(result))


@pytest.mark.parametrize(
    ("equation", "extents"),
    [
        ("apbq,npq->abn", {"a": 3, "b": 72, "p": 5, "q": 80, "n": 136}),
        ("paqb,cpqd->cadb", {"a": 3, "b": 72, "c": 2, "d": 88, "p": 3, "q": 50}),
        ("izk,kzj->izj", {"i": 70, "z": 3, "k": 96, "j": 40}),
        ("akb,kj->baj", {"a": 5, "b": 64, "k": 70, "j": 24}),
    ],
)
def test_nested_layouts_are_read_in_place(backend, rng, equation, extents):
    a, b = operands(equation, whole_numbers(rng, BF16), **extents)
    results = each_plan(backend, contraction_of(equation, plain(backend, a), plain(backend, b), BF16))
    assert any("pack" not in name for name in results)
    assert_all_equal(results, exact(equation, a, b).astype(BF16))


def test_chunked_matrix_is_read_in_place(backend, rng):
    a, b = operands("ik,kj->ij", whole_numbers(rng, F16), i=256, j=72, k=256)
    chunked = place(backend, a, [Strided((64, 4), (32, 16384)), Strided((32, 8), (1, 2048))])
    results = each_plan(backend, contraction_of("ik,kj->ij", chunked, plain(backend, b), F16))
    assert "wgmma_f16_kn" in results
    assert_all_equal(results, exact("ik,kj->ij", a, b).astype(F16))


@pytest.mark.parametrize("dtype", [F16, F32, np.dtype(np.int16)], ids=str)
@pytest.mark.parametrize("equation", ["zlik,jzkl->jzi", "kal,lbkc->cab", "zik,zkj->ijz"])
def test_any_layout(backend, rng, equation, dtype):
    result = np.int64 if dtype.kind == "i" else dtype
    for _ in range(3):
        a, b = operands(equation, whole_numbers(rng, dtype), z=3, i=70, j=45, k=18, l=12, a=66, b=10, c=14)
        views = scrambled(backend, rng, a), scrambled(backend, rng, b)
        results = each_plan(backend, contraction_of(equation, *views, result, magnitudes=(4, 4)))
        assert_all_equal(results, exact(equation, a, b).astype(result))


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.dtype(np.int8)], ids=str)
@pytest.mark.parametrize("depth", [72, 8200])
def test_alpha_and_beta(backend, rng, dtype, depth):
    result = np.int64 if dtype.kind == "i" else dtype
    a, b = operands("ik,kj->ij", whole_numbers(rng, dtype), i=67, j=136, k=depth)
    c = whole_numbers(rng, result)((67, 136))
    scaling = {"alpha": -2, "beta": 3, "c": plain(backend, c)}
    results = each_plan(backend, contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), result, **scaling))
    assert depth < 100 or any("+k" in name for name in results)
    assert_all_equal(results, (-2 * exact("ik,kj->ij", a, b) + 3 * c.astype(F64)).astype(result))


@pytest.mark.parametrize("result", [F32, F64], ids=str)
@pytest.mark.parametrize(("left", "right"), [(F64, F32), (F16, BF16), (BF16, BF16)], ids=str)
def test_bfloat16_precision_rounds_only_the_inputs(backend, rng, left, right, result):
    a, b = rng.standard_normal((150, 200)).astype(left), rng.standard_normal((200, 264)).astype(right)
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), result, precision="bfloat16")
    expected = exact("ik,kj->ij", a.astype(F32).astype(BF16), b.astype(F32).astype(BF16))
    for name, actual in each_plan(backend, contraction).items():
        assert name.startswith("wgmma_bf16") and actual.dtype == result
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("left", "right"), [(F64, F64), (F32, F64), (F16, BF16)], ids=str)
@pytest.mark.parametrize("depth", [40, 3000])
def test_float32_precision_with_a_float64_result(backend, rng, left, right, depth):
    a, b = rng.standard_normal((150, depth)).astype(left), rng.standard_normal((depth, 131)).astype(right)
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), F64, precision="float32")
    for name, actual in each_plan(backend, contraction).items():
        assert name.startswith("wgmma_split") and actual.dtype == F64
        assert (abs(actual - exact("ik,kj->ij", a, b)) <= 2**-22 * exact("ik,kj->ij", abs(a), abs(b))).all()


def ieee_product(a, b):
    """A float32 product summed in order with fused multiply-adds."""
    total = np.zeros((len(a), b.shape[1]), F32)
    for column, row in zip(a.T.astype(F64), b.astype(F64), strict=True):
        total = (total + np.outer(column, row)).astype(F32)
    return total


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("depth", [16, 24, 100, 256, 2048, 16384])
def test_split_is_as_accurate_as_float32(backend, rng, depth, positive):
    draw = rng.random if positive else rng.standard_normal
    a = (draw((64, depth)) * 10 ** rng.uniform(-12, 12, (64, 1))).astype(F32)
    b = (draw((depth, 64)) * 10 ** rng.uniform(-12, 12, (1, 64))).astype(F32)
    expected, size = exact("ik,kj->ij", a, b), exact("ik,kj->ij", abs(a), abs(b))
    allowed = 2 * np.linalg.norm((ieee_product(a, b) - expected) / size)
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), F32)
    for name, actual in each_plan(backend, contraction).items():
        assert name.startswith("wgmma_split")
        assert np.linalg.norm((actual - expected) / size) <= allowed


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e30, 1.2345678e-12, 1e-42])
def test_split_declines_what_it_cannot_hold(backend, rng, value, side):
    """A product with the identity shows each cell alone, however small it is beside the rest of its row."""
    cells, identity = rng.uniform(1, 2, (70, 70)).astype(F32), np.eye(70, dtype=F32)
    cells[69, 3] = value
    a, b = (identity, cells) if side else (cells, identity)
    results = each_plan(backend, contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), F32))
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    for name, actual in results.items():
        assert not name.startswith("wgmma")
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_split_declines_doubles_outside_float32(backend, rng, scale):
    a, b = rng.standard_normal((2, 64, 64)) * scale
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), F64, precision="float32")
    for name, actual in each_plan(backend, contraction).items():
        assert not name.startswith("wgmma")
        np.testing.assert_allclose(actual, a @ b, rtol=0, atol=1e-12 * scale**2)


def test_split_keeps_tiny_cells_that_cannot_matter(backend, rng):
    a, b = np.exp(rng.uniform(-60, 0, (90, 500))).astype(F32), rng.uniform(1, 2, (500, 90)).astype(F32)
    a[5] = 0
    results = each_plan(backend, contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), F32))
    for name, actual in results.items():
        assert name.startswith("wgmma_split")
        np.testing.assert_allclose(actual, exact("ik,kj->ij", a, b), rtol=1e-6)


@pytest.mark.parametrize(("left", "right"), list(itertools.product([np.int8, np.uint8], repeat=2)))
@pytest.mark.parametrize(("equation", "depth"), [("ik,jk->ij", 400), ("ik,kj->ij", 263), ("ki,kj->ij", 1)])
def test_bytes_are_exact(backend, rng, equation, depth, left, right):
    a, b = operands(equation, lambda shape: rng.integers(0, 256, shape, np.uint8), i=131, j=269, k=depth)
    a, b = a.view(left), b.view(right)
    results = each_plan(backend, contraction_of(equation, plain(backend, a), plain(backend, b), np.int64))
    assert_all_equal(results, exact(equation, a, b).astype(np.int64))


@pytest.mark.parametrize(("left", "right"), [(np.int64, np.uint32), (bool, np.int16)])
def test_wide_integers_with_small_values(backend, rng, left, right):
    a = rng.integers(-127, 128, (70, 300)).astype(left)
    b = rng.integers(0, 256 if right is np.uint32 else 128, (300, 90)).astype(right)
    views, magnitudes = (plain(backend, a), plain(backend, b)), (127, int(b.max()))
    results = each_plan(backend, contraction_of("ik,kj->ij", *views, np.int64, magnitudes=magnitudes))
    assert_all_equal(results, exact("ik,kj->ij", a, b).astype(np.int64))


@pytest.mark.parametrize(("value", "dtype"), [(-128, np.int8), (255, np.uint8)])
def test_long_sums_do_not_overflow_int32(backend, value, dtype):
    """There are tiles enough to fill the card, so only the bound on the sums cuts K."""
    depth = 140_000
    a = plain(backend, np.broadcast_to(np.full(depth, value, dtype), (270, 1, depth)))
    results = each_plan(backend, contraction_of("zik,zjk->zij", a, a, np.int64))
    assert_all_equal(results, np.full((270, 1, 1), depth * value * value))


def test_a_product_reads_the_one_launched_just_before_it(backend, rng):
    """These kernels may start before the one ahead has ended."""
    start, shuffle = whole_numbers(rng, BF16)((2048, 2048)), rng.permutation(2048)
    mover = np.eye(2048, dtype=BF16)[:, shuffle]
    backend.device.poison = False  # its fills would come between the kernels
    try:
        for lead in (0, 1):
            view, right, expected = plain(backend, start), plain(backend, mover, lead=lead), start
            for _ in range(20):
                view, kernel = contract(backend, contraction_of("ki,kj->ij", view, right, BF16))
                assert kernel.startswith("wgmma")
            for _ in range(20):
                expected = expected.T[:, shuffle]
            np.testing.assert_array_equal(backend.download(view), expected)
    finally:
        backend.device.poison = True


@pytest.mark.parametrize(("rows", "columns", "depth"), [(46400, 46400, 16), (46401, 46401, 16), (2**20 + 7, 8, 2049)])
def test_more_than_two_billion_cells(backend, rng, rows, columns, depth):
    """The results, and then the packed operand, pass 2**31 cells. Row i of `a` is a window at i of one vector."""
    cells, b = whole_numbers(rng, BF16)(rows + depth), whole_numbers(rng, BF16)((depth, columns))
    a = View(backend.upload(cells), (Strided((rows,), (1,)), Strided((depth,), (1,))))
    contraction = contraction_of("ik,kj->ij", a, plain(backend, b), BF16)
    with pinned(backend, wgmma_plans(backend, contraction)[0]):
        view, kernel = contract(backend, contraction)
    assert kernel.startswith("wgmma")
    for row in (0, rows // 2, rows - 1):
        actual = backend.download(View(view.buffer, view.modes[1:], row * columns))
        np.testing.assert_array_equal(actual, exact("k,kj->j", cells[row : row + depth], b).astype(BF16))


def test_every_variant_once(backend, rng, monkeypatch):
    """Few launches, so that it is quick under compute-sanitizer."""
    launched, launch = set(), backend.device.launch
    monkeypatch.setattr(
        backend.device, "launch", lambda variant, *rest: (launched.add(variant), launch(variant, *rest))
    )
    cases = [(equation, half, half, half, "full", 72, 1) for equation in ORIENTATIONS for half in (F16, BF16)]
    for left, right, result, precision, alpha in [
        *((a, b, np.int64, "full", 1 + (a is b)) for a, b in itertools.product([np.int8, np.uint8], repeat=2)),
        *((half, half, half, "full", 2) for half in (F16, BF16)),
        (F16, F32, F32, "bfloat16", 2),
        (F64, F64, F64, "bfloat16", 1),
        (F16, BF16, F32, "full", 1),
        (F32, F64, F64, "float32", 2),
    ]:
        cases.append(("ik,kj->ij", left, right, result, precision, 67, alpha))
    for equation, left, right, result, precision, size, alpha in cases:
        a, b = operands(equation, lambda shape: rng.integers(0, 4, shape), i=size + 64, j=size, k=size + 256)
        views = plain(backend, a.astype(left)), plain(backend, b.astype(right))
        contraction = contraction_of(equation, *views, result, precision=precision, alpha=alpha)
        with pinned(backend, next(name for name in wgmma_plans(backend, contraction) if "solo" not in name)):
            view, kernel = contract(backend, contraction)
        assert_all_equal({kernel: backend.download(view)}, (alpha * exact(equation, a, b)).astype(result))
    assert launched >= {*PRODUCTS.values(), *PACKS.values(), *FINISHES.values()}
