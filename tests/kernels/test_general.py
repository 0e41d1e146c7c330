"""Every plan of the general contraction kernels, on a GPU, against NumPy."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from einquery_kernels.cuda.device import address
from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.plans import Call
from einquery_kernels.ops.contract.selection import Selector
from support.backend_oracles import INTEGERS, plain, random_array, scrambled
from support.contraction_cases import CASES, TYPES
from support.gpu import contraction_of, open_cuda, require_hopper

pytestmark = pytest.mark.gpu

FAMILIES = ("tiled", "direct", "dgemm")


@pytest.fixture(scope="module")
def backend():
    backend = open_cuda()
    yield backend
    backend.close()


def results_by_plan(backend, contraction, c=None, wanted=lambda plan: True):
    """Each general plan's result. The cells after it must keep their poison."""
    with backend.device as device:
        choice = backend.device.part(Selector).choice(contraction)
        plans = [plan for plan in choice.plans if plan.name.startswith(FAMILIES) and wanted(plan)]
        pitch = choice.size // 8 * 8 + 16
        outputs = device.empty(len(plans) * pitch, contraction.dtype)
        for number, plan in enumerate(plans):
            pointer = outputs.pointer + number * pitch * outputs.dtype.itemsize
            out = SimpleNamespace(pointer=pointer, size=choice.size, dtype=outputs.dtype)
            scaling = contraction.alpha, contraction.beta, address(c) if c else 0
            assert plan.prepare()(Call(contraction.a, contraction.b, out, *scaling))
        results = device.download(outputs).reshape(len(plans), pitch)
    for plan, cells in zip(plans, results, strict=True):
        assert (cells[choice.size :].view(np.uint8) == 255).all(), plan.name
        yield plan, cells[: choice.size].reshape([mode.extent for mode in choice.modes])


def small_integers(rng, equation, extents, dtypes):
    """Every type holds their products and sums exactly, so any difference is an error."""
    terms = equation.partition("->")[0].split(",")
    arrays = [rng.integers(-3, 4, [extents[index] for index in term]) for term in terms]
    return [np.asarray(x).astype(dtype) for x, dtype in zip(arrays, dtypes, strict=False)], np.einsum(equation, *arrays)


@pytest.mark.parametrize("sample", [True, False], ids=["sample", "all"])
@pytest.mark.parametrize(
    ("family", "dtypes", "slow_float64"),
    [
        *((family, dtypes, False) for family in ("tiled", "direct") for dtypes in TYPES),
        ("tiled", TYPES[1], True),
        ("dgemm", TYPES[0], False),
    ],
)
def test_every_variant_at_awkward_sizes(backend, monkeypatch, family, dtypes, slow_float64, sample):
    """The sample is for compute-sanitizer, under which each launch is slow."""
    if family == "dgemm":
        require_hopper(backend)
    monkeypatch.setattr(backend.device, "slow_float64", slow_float64)
    backend.device.part(Selector).forget()
    rng, ran = np.random.default_rng(0), defaultdict(set)

    def wanted(number, plan):
        if not plan.name.startswith(family):
            return False
        cases = ran[plan.name.partition("+")[0]]
        if sample and (number in cases or len(cases) == 6):
            return False
        cases.add(number)
        return True

    for number, (equation, extents) in enumerate(CASES):
        arrays, expected = small_integers(rng, equation, extents, dtypes)
        magnitudes = (3, 3) if dtypes[0] == "int32" else None
        for lead in 0, 1:
            a, b = (plain(backend, array, lead=lead) for array in arrays)
            contraction = contraction_of(equation, a, b, dtypes[2], magnitudes=magnitudes)
            for plan, result in results_by_plan(backend, contraction, wanted=partial(wanted, number)):
                np.testing.assert_array_equal(result, expected.astype(dtypes[2]), f"{plan.name} {equation} {lead}")
    assert ran
    backend.device.part(Selector).forget()


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts_with_alpha_and_beta(backend, seed):
    rng = np.random.default_rng(seed)
    groups = {"ab": "mn", "a": "pq", "b": "rs", "k": "uv"}
    used = {name: letters[: rng.integers(name in "ak", 3)] for name, letters in groups.items()}
    extents = {index: int(rng.choice([1, 2, 3, 4, 6, 7, 12])) for index in "".join(used.values())}
    extents[rng.choice(list(extents))] = int(rng.choice([16, 40, 67, 144]))
    terms = used["a"] + used["k"], used["b"] + used["k"], used["a"] + used["b"]
    equation = "{},{}->{}".format(*("".join(rng.permutation(list(term + used["ab"]))) for term in terms))
    dtypes = TYPES[seed % len(TYPES)]
    arrays, product = small_integers(rng, equation, extents, dtypes)
    addend = np.asarray(rng.integers(-9, 9, product.shape))
    a, b = (scrambled(backend, rng, array) for array in arrays)
    c = plain(backend, addend.astype(dtypes[2])) if seed % 3 else None
    contraction = contraction_of(equation, a, b, dtypes[2], alpha=-2, beta=3, c=c)
    expected = (-2 * product + (3 * addend if c else 0)).astype(dtypes[2])
    for plan, result in results_by_plan(backend, contraction, c):
        np.testing.assert_array_equal(result, expected, f"{plan.name} {equation}")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("ik,kj->ij", [(1030, 130), (130, 1040)]), ("amji,cbkm->kjicba", [(24, 24, 6, 8), (8, 8, 40, 24)])],
)
def test_plans_that_copy_are_accurate_and_those_that_round_alike_agree(backend, dtype, equation, shapes):
    rng = np.random.default_rng(1)
    a, b = (random_array(rng, shape, dtype) for shape in shapes)
    expected = np.einsum(equation, a.astype(np.float64), b.astype(np.float64), optimize=True)
    contraction = contraction_of(equation, plain(backend, a, lead=1), plain(backend, b), dtype)
    bits = {}
    for plan, result in results_by_plan(backend, contraction):
        assert np.linalg.norm(result - expected) < 4 * np.finfo(dtype).eps * np.linalg.norm(expected), plan.name
        assert bits.setdefault(plan.rounding or plan.name, result.tobytes()) == result.tobytes(), plan.name


@pytest.mark.parametrize(
    ("equation", "extents"),
    [
        ("ki,jk->ji", {"i": 1302, "j": 2701, "k": 150}),
        ("bki,bkj->bij", {"b": 150, "i": 130, "j": 70, "k": 37}),
        ("ibk,bjk->jbi", {"b": 3, "i": 131, "j": 71, "k": 18}),
        ("pkql,lrks->rpsq", {"p": 9, "q": 10, "r": 6, "s": 13, "k": 5, "l": 6}),
    ],
)
def test_persistent_blocks_over_many_ragged_tiles(backend, equation, extents):
    require_hopper(backend)
    rng = np.random.default_rng(3)
    a, b = (random_array(rng, [extents[index] for index in term]) for term in equation.partition("->")[0].split(","))
    contraction = contraction_of(equation, plain(backend, a), plain(backend, b), np.float64)
    results = list(results_by_plan(backend, contraction, wanted=lambda plan: plan.name.startswith("dgemm")))
    expected = np.einsum(equation, a, b, optimize=True)
    assert results
    for plan, result in results:
        assert np.abs(result - expected).max() < 1e-12, plan.name


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_over_their_whole_range(backend, dtype):
    rng = np.random.default_rng(2)
    a, b = random_array(rng, (67, 300), dtype), random_array(rng, (300, 45), dtype)
    a[0], b[:, 0], a[1], b[:, 1] = np.iinfo(dtype).min, np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), np.int64)
    for plan, result in results_by_plan(backend, contraction):
        np.testing.assert_array_equal(result, a.astype(np.int64) @ b.astype(np.int64), plan.name)


def test_infinity_stays_in_its_own_row_and_column(backend):
    a, b = np.ones((70, 19)), np.ones((19, 35))
    a[0, 0], b[18, 34], a[5, 18] = np.inf, -np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    contraction = contraction_of("ik,kj->ij", plain(backend, a), plain(backend, b), np.float64)
    for plan, result in results_by_plan(backend, contraction):
        np.testing.assert_array_equal(result, expected, plan.name)


@pytest.mark.parametrize("family", ["tiled", "direct"])
def test_more_than_2_to_the_31_elements(backend, family):
    """An outer product makes the large array, which is then an input, with its sum running past 2**31 too."""
    rows, columns = 2**16 + 3, 2**15 + 8
    u, v = np.arange(rows) % 7 - 2, np.arange(columns) % 5 - 1
    u[-1] = 100

    def run(equation, a, b, dtype):
        contraction = contraction_of(equation, a, b, dtype)
        with backend.device as device:
            choice = backend.device.part(Selector).choice(contraction)
            out = device.empty(choice.size, dtype)
            next(plan for plan in choice.plans if plan.name.startswith(family)).prepare()(Call(a, b, out, 1, 0, 0))
        return View(out, choice.modes)

    u_view, v_view = (plain(backend, vector.astype(np.float16)) for vector in (u, v))
    large = run("i,j->ij", u_view, v_view, np.float16)
    assert large.buffer.size > 2**31
    np.testing.assert_array_equal(backend.download(run("ij,j->i", large, v_view, np.float32)), u * (v @ v))
    np.testing.assert_array_equal(backend.download(run("ij,i->j", large, u_view, np.float32)), v * (u @ u))
    flat = View(large.buffer, (Strided((rows * columns,), (1,)),))
    total = backend.download(run("k,k->", flat, flat, np.float32))
    np.testing.assert_allclose(total, (u @ u) * (v @ v), rtol=1e-4)


def test_more_than_2_to_the_31_doubles(backend):
    """The large array is first a result of the TMA kernel, and then each kind of input to it."""
    require_hopper(backend)
    rng = np.random.default_rng(0)
    u, v = (rng.integers(-2, 3, (rows, 64)).astype(np.float64) for rows in (2**16 + 6, 2**15 + 10))
    u_view, v_view = plain(backend, u), plain(backend, v)

    def run(equation, a, b):
        contraction = contraction_of(equation, a, b, np.float64)
        choice = backend.device.part(Selector).choice(contraction)
        choice.prefer([plan.name for plan in choice.plans if plan.name.startswith("dgemm") and "pack" not in plan.name])
        view, kernel = contract(backend, contraction)
        assert kernel.startswith("dgemm")
        return view

    large = run("ik,jk->ij", u_view, v_view)
    assert large.buffer.size > 2**31
    np.testing.assert_array_equal(backend.download(run("ij,jk->ik", large, v_view)), u @ (v.T @ v))
    np.testing.assert_array_equal(backend.download(run("ij,ik->jk", large, u_view)), v @ (u.T @ u))
