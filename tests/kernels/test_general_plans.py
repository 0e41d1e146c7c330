"""The host's half of the general contraction: folding, ordering and what it promises the kernels. No GPU is needed."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import catalogue, transfer, tuning
from einquery_kernels.layout import Strided, View, row_major
from einquery_kernels.ops.contract import dgemm, direct, geometry, tiled, tiling
from einquery_kernels.ops.contract.fold import Axis, extent, fold, offsets
from einquery_kernels.ops.contract.operands import KernelInput
from einquery_kernels.ops.contract.plans import Call, ContractionPlan, Problem
from einquery_kernels.ops.contract.selection import Choice
from einquery_kernels.ops.copy.reference import as_array
from support.backend_oracles import plain, scrambled
from support.contraction_cases import CASES, TYPES
from support.gpu import contraction_of

FAMILIES = (tiled, direct, dgemm)
CPU = CpuBackend()
F64 = np.dtype(np.float64)


def card(arch="sm_90a", slow_float64=False):
    return SimpleNamespace(arch=arch, sm_count=132, slow_float64=slow_float64)


def problem_of(equation, extents, dtype="float64", out=None, magnitudes=None):
    buffer = SimpleNamespace(dtype=np.dtype(dtype))
    a, b = (View(buffer, row_major([extents[i] for i in term])) for term in equation.partition("->")[0].split(","))
    folded = fold(contraction_of(equation, a, b, dtype))
    return Problem(folded, a.dtype, b.dtype, np.dtype(out or dtype), "full", magnitudes, 16, 16, False)


def best(problem, device=None):
    plans = [plan for family in FAMILIES for plan in family.plans(device or card(), problem)]
    assert len({plan.name for plan in plans}) == len(plans)
    return min(plans, key=lambda plan: plan.seconds).name


def random_case(seed):
    rng = np.random.default_rng(seed)
    m, n, k, batch = (letters[: rng.integers(3)] for letters in ("pq", "rs", "uv", "xy"))
    extents = {index: int(rng.choice([1, 2, 4, 6, 7, 8])) for index in m + n + k + batch}
    terms = ["".join(rng.permutation(list(term + batch))) for term in (m + k, n + k, m + n)]
    arrays = [np.asarray(rng.integers(-9, 9, [extents[i] for i in term]), np.float32) for term in terms[:2]]
    views = [scrambled(CPU, rng, x) if rng.random() < 0.5 else plain(CPU, x) for x in arrays]
    equation = "{},{}->{}".format(*terms)
    return contraction_of(equation, *views, F64), np.einsum(equation, *arrays)


def located(axes, tensor):
    """A group's offsets, decoded from the device's array as the kernels do."""
    words = geometry.encode(axes).tolist()
    column, table = {"a": (2, 5), "b": (3, 6), "out": (4, None)}[tensor], []
    for position in range(extent(axes)):
        offset = 0
        for record in (words[7 * i : 7 * i + 7] for i in range(len(axes))):
            quotient = position * (record[1] % 2**64) >> 64
            quotient += position - quotient * record[0] >= record[0]
            digit, position = position - quotient * record[0], quotient
            offset += digit * record[column[0]] + (
                words[record[column[1]] + digit] if column[1] and record[column[1]] else 0
            )
        table.append(offset)
    return np.array(table)


def cells_of(view, operand):
    """The flat array that a kernel is given, and the position in it that its address points to."""
    if operand.modes is None:
        return CPU.download(View(view.buffer, row_major([view.buffer.size]))), view.offset
    return as_array(CPU, View(view.buffer, operand.modes, view.offset + operand.shift)).ravel(), -operand.shift


@pytest.mark.parametrize("seed", range(120))
def test_every_arrangement_is_the_same_contraction_and_its_vectors_are_aligned(seed):
    contraction, expected = random_case(seed)
    swap, dtype = bool(seed % 2), np.dtype(["float32", "float64"][seed // 2 % 2])
    packs = [(), ("a",), ("a", "b")][seed % 3]
    views = (contraction.b, contraction.a) if swap else (contraction.a, contraction.b)
    given = {side: KernelInput(v.dtype, math.gcd(v.offset * 4, 16)) for side, v in zip("ab", views, strict=True)}
    layout = tiled._layout(fold(contraction).swapped() if swap else fold(contraction), given, dtype, swap, packs, 4)
    folded, matrices = layout.fold, []
    for side, rows, view, operand in zip("ab", (folded.m, folded.n), views, layout.inputs, strict=True):
        flat, start = cells_of(view, operand)
        at = start + sum(np.ix_(*(located(group, side) for group in (folded.batch, rows, folded.k))))
        matrices.append(flat[at])
        mode, width = tiling.read_access(rows, folded, side, operand, (64, 16)).mode, 16 // dtype.itemsize
        if mode & tiling.IN_VECTORS:
            lines = at if mode & tiling.ALONG_K else at.swapaxes(1, 2)
            vectors = lines.reshape(*lines.shape[:2], -1, width)
            assert (vectors == vectors[..., :1] // width * width + np.arange(width)).all()
    out_at = sum(np.ix_(*(located(group, "out") for group in (folded.batch, folded.m, folded.n))))
    result = np.full(expected.size, np.nan)
    result[out_at] = matrices[0] @ matrices[1].swapaxes(1, 2)
    np.testing.assert_array_equal(result, expected.ravel())
    if tiling.store_access(folded, 8, True, (64, 64), layout.cut).mode == tiling.STORE_PAIRS:
        assert (out_at[..., 0::2] % 2 == 0).all() and (out_at[..., 1::2] == out_at[..., 0::2] + 1).all()


def test_nestings_that_do_not_refine_each_other_fall_back_to_tables():
    buffer = SimpleNamespace(dtype=F64)
    a, b = Strided((2, 3), (1, 10)), Strided((3, 2), (1, 10))
    folded = fold(contraction_of("k,k->", View(buffer, (a,)), View(buffer, (b,)), F64))
    assert not folded.strided
    assert offsets(folded.k, "a").tolist() == a.offsets().tolist()
    assert offsets(folded.k, "b").tolist() == b.offsets().tolist()


def test_contiguous_indices_merge_into_one_axis():
    folded = problem_of("abkl,klc->abc", {"a": 2, "b": 3, "c": 5, "k": 7, "l": 11}).fold
    assert (folded.m, folded.n, folded.k) == ((Axis(6, 77, 0, 5),), (Axis(5, 0, 1, 1),), (Axis(77, 1, 5, 0),))


@pytest.mark.parametrize(
    ("equation", "extents", "wanted"),
    [
        ("ik,kj->ij", {"i": 4096, "j": 4096, "k": 4096}, "dgemm_mk"),
        ("ik,kj->ij", {"i": 4095, "j": 4095, "k": 4095}, "unaligned"),
        ("njmi,kmln->lkji", dict.fromkeys("ijklmn", 72), "128x128"),
        ("ik,kj->ij", {"i": 64, "j": 64, "k": 2**22}, "+split"),
        ("ik,k->i", {"i": 16384, "k": 16384}, "direct"),
        ("k,k->", {"k": 2**33}, "direct_f64_f64+split"),
        ("bi,bi->bi", {"b": 2**20, "i": 2**12}, "direct"),
        ("akb,jk->jba", {"a": 312, "b": 312, "j": 24, "k": 312}, "128x24"),
    ],
)
def test_the_heuristic(equation, extents, wanted):
    assert wanted in best(problem_of(equation, extents))


@pytest.mark.parametrize("arch", catalogue.ARCHITECTURES)
def test_the_cases_that_run_on_a_gpu_reach_every_variant(arch):
    offered = set()
    for (a, b, out), slow_float64 in [*((dtypes, False) for dtypes in TYPES), (TYPES[1], True)]:
        for equation, extents in CASES[:6]:
            problem = problem_of(equation, extents, a, out, (3, 3) if a == "int32" else None)
            problem, device = problem._replace(b_dtype=np.dtype(b)), card(arch, slow_float64)
            offered |= {p.name.partition("+")[0] for family in FAMILIES for p in family.plans(device, problem)}
    assert offered == {v.name for v in catalogue.variants(arch) if v.name.startswith(("tiled", "direct", "dgemm"))}


def test_arithmetic_suits_the_card_and_the_precision():
    cube = "ik,kj->ij", dict.fromkeys("ijk", 512)
    assert "dmma8" in best(problem_of(*cube), card("sm_80"))
    assert "scalar_f32" in best(problem_of(*cube, "float32"), card("sm_120a", True))
    assert "dmma" in best(problem_of(*cube, "float32", "float64"), card("sm_120a", True))
    assert "dmma_i32" in best(problem_of(*cube, "int64", magnitudes=(2**22, 2**22)))
    assert "scalar_i32" in best(problem_of(*cube, "int64", magnitudes=(2**22, 2**23 - 1)))
    assert "scalar_i64" in best(problem_of(*cube, "uint32", "int64"))


def test_a_tuned_choice_changes_no_bits_until_the_next_start():
    problem = problem_of("i,j->ij", {"i": 2, "j": 2})
    plans = [
        ContractionPlan(name, 1, lambda: lambda call: True, rounding)
        for name, rounding in (("x", 1), ("y", 1), ("z", 2))
    ]
    live, restarted = Choice(problem, (2, 2), plans), Choice(problem, (2, 2), plans)
    live.prefer(["z", "y", "x"], keep_bits=True)
    restarted.prefer(["gone", "z", "y", "x"])
    call = Call(None, None, None, 1, 0, 0)
    assert (live.run(call), restarted.run(call)) == ("y", "z")


def test_a_plan_that_declines_gives_way():
    plans = [
        ContractionPlan("fussy", 1, lambda: lambda call: False),
        ContractionPlan("general", 2, lambda: lambda call: True),
    ]
    assert Choice(problem_of("i,i->", {"i": 2}), (), plans).run(Call(None, None, None, 1, 0, 0)) == "general"


def test_tuning_records_survive_a_restart_and_a_spoilt_file(tmp_path):
    tuning.Records(tmp_path, "Some GPU/80GB", "v1").add("problem", ["b", "a"])
    assert tuning.Records(tmp_path, "Some GPU/80GB", "v1").at_start == {"problem": ["b", "a"]}
    assert tuning.Records(tmp_path, "Other GPU", "v1").at_start == {}
    assert tuning.Records(tmp_path, "Some GPU/80GB", "v2").at_start == {}
    next(tmp_path.iterdir()).write_text("[1")
    assert tuning.Records(tmp_path, "Some GPU/80GB", "v1").at_start == {}


@pytest.mark.parametrize("limit", [8, 24, 100, 10_000])
def test_transfer_chunks_cover_an_array_in_order(limit):
    base = np.arange(4 * 6 * 10.0).reshape(4, 6, 10)
    for array in base, base.T, base[::-1, 1:4, ::3], base[1, 2, 3, ...], base[:, :0]:
        flat = np.full(array.size, np.nan)
        for start, part in transfer.chunks(array, limit):
            assert part.nbytes <= limit and np.shares_memory(part, base)
            flat[start // 8 : start // 8 + part.size] = part.ravel()
        np.testing.assert_array_equal(flat, array.ravel())


def test_short_accumulators_never_take_a_very_long_sum():
    problem = problem_of("ik,kj->ij", {"i": 64, "j": 64, "k": 2**26}, "float16")
    assert all(int(plan.name.partition("+split")[2]) >= 2**12 for plan in tiled.plans(card(), problem))
