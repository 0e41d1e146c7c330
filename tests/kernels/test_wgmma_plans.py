"""The maps, tables and schedules of the tensor-core contractions, followed in NumPy. No GPU is needed."""

import ml_dtypes
import numpy as np
import pytest

from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.contract.fold import fold, offsets
from einquery_kernels.ops.contract.plans import Problem
from einquery_kernels.ops.contract.wgmma import arrange
from einquery_kernels.ops.contract.wgmma.geometry import BOX_BYTES, BOX_ROWS, TILE_N
from einquery_kernels.ops.contract.wgmma.offers import products
from support.backend_oracles import plain, scrambled

BF16 = ml_dtypes.bfloat16


class Host:
    """Arrays serve as their own buffers."""

    upload = staticmethod(np.asarray)


def planned(equation, a, b, dtype, precision="full", magnitudes=None):
    left, right, out = (tuple(map(ord, term)) for term in equation.replace("->", ",").split(","))
    folded = fold(Contraction(a, left, b, right, out, np.dtype(dtype)))
    alignments = (np.gcd(view.offset * view.dtype.itemsize, 16) for view in (a, b))
    problem = Problem(folded, a.dtype, b.dtype, np.dtype(dtype), precision, magnitudes, *alignments, False)
    return list(products(problem, 132))


def square(dtype, size=512, depth=512):
    return View(np.zeros(0, dtype), row_major((size, depth)))


def map_offsets(tensor_map, itemsize):
    """As (batch, slow outer, slow inner, fast outer, fast inner)."""
    assert all(stride % 16 == 0 and stride > 0 for stride in tensor_map.strides)
    steps = (1, *(stride // itemsize for stride in tensor_map.strides))
    cells = sum(step * index for step, index in zip(steps, np.indices(tensor_map.extents, sparse=True), strict=True))
    return cells.transpose(4, 3, 1, 2, 0)


def boxed(product, view, tensor):
    """What TMA delivers of an operand, as (batch, row, k) with zeros in the padding."""
    arranged = product.arranged
    operand, memory, start = getattr(arranged, tensor), view.buffer.astype(np.float64), view.offset
    if operand.packed:
        rows, places = arrange.row_tables(arranged.fold, tensor)
        depth = arrange.depth_offsets(arranged)[tensor == "b"]
        packed = np.zeros((len(rows), arranged.padded_depth))
        packed[places, : len(depth)] = memory[start + rows[:, None] + depth]
        memory, start = packed.ravel(), 0
    cells = memory[start + map_offsets(operand.map, arranged.itemsize)]
    cells = cells if operand.along_k else cells.transpose(0, 3, 4, 1, 2)
    padding = [0, 0, -cells.shape[2] % BOX_ROWS, 0, -cells.shape[4] % (BOX_BYTES // arranged.itemsize)]
    cells = np.pad(cells, [(0, after) for after in padding])
    return cells.reshape(len(cells), cells.shape[1] * cells.shape[2], -1)


def followed(product, a, b):
    arranged, g = product.arranged, product.schedule.geometry
    a, b = (b, a) if product.swapped else (a, b)
    left, right = boxed(product, a, "a"), boxed(product, b, "b")
    assert left.shape[2] == g.steps * BOX_BYTES // arranged.itemsize
    sums = left @ right.transpose(0, 2, 1)
    rows = arrange.result_offsets(arranged.fold.m, arranged.m, product.schedule.padded_rows)
    columns = arrange.result_offsets(arranged.fold.n, arranged.n, g.n_tiles * TILE_N[product.arithmetic])
    m, n = np.flatnonzero(rows >= 0), np.flatnonzero(columns >= 0)
    places = offsets(arranged.fold.batch, "out")[:, None, None] + rows[m, None] + columns[n]
    if (out_map := arranged.out_map()) is not None:
        np.testing.assert_array_equal(map_offsets(out_map, 2).ravel(), places.ravel())
    out = np.full(places.size, np.nan)
    out[places] = sums[:, m][:, :, n]
    return out


@pytest.mark.parametrize("dtype", [BF16, np.int8])
@pytest.mark.parametrize(
    "equation",
    ["ik,kj->ij", "ki,jk->ji", "alik,jlk->aij", "zlik,jzkl->jzi", "kal,lbkj->jab", "zik,zkj->ijz", "i,k->ki"],
)
def test_every_plan_gives_the_product(equation, dtype):
    rng = np.random.default_rng(1)
    for trial in range(8):
        extents = {index: int(rng.choice([8, 16, 16, 72] if trial < 4 else [1, 5, 8, 12])) for index in "ijk"}
        extents |= {index: int(rng.integers(1, 5)) for index in "abzl"}
        terms = equation.split("->")[0].split(",")
        arrays = [rng.integers(-4, 5, [extents[index] for index in term]).astype(dtype) for term in terms]
        a, b = (plain(Host, x) if trial % 3 < 2 else scrambled(Host, rng, x) for x in arrays)
        expected = np.einsum(equation, *(x.astype(np.float64) for x in arrays)).ravel()
        found = planned(equation, a, b, BF16 if dtype is BF16 else np.int64)
        assert found
        for product in found:
            np.testing.assert_array_equal(followed(product, a, b), expected)


@pytest.mark.parametrize(
    ("inputs", "result", "precision", "magnitudes", "variant"),
    [
        (np.float64, np.float64, "full", None, None),
        (np.float32, np.float64, "full", None, None),
        (BF16, np.float64, "full", None, None),
        (np.float32, np.float32, "full", None, "wgmma_split"),
        (np.float64, np.float64, "float32", None, "wgmma_split"),
        (np.float64, np.float64, "bfloat16", None, "wgmma_bf16_kk"),
        (np.float16, np.float16, "full", None, "wgmma_f16_kk"),
        (np.int8, np.int64, "full", None, "wgmma_s8s8"),
        (np.int32, np.int64, "full", (127, 127), "wgmma_s8s8"),
        (np.int32, np.int64, "full", (128, 127), None),
        (np.uint16, np.int64, "full", (255, 127), "wgmma_u8s8"),
        (np.uint16, np.int64, "full", (256, 127), None),
        (np.int16, np.int64, "bfloat16", None, None),
    ],
)
def test_arithmetic_meets_the_precision_asked(inputs, result, precision, magnitudes, variant):
    found = planned("ik,jk->ij", square(inputs), square(inputs), result, precision, magnitudes)
    assert {product.variant.name for product in found} == ({variant} if variant else set())


@pytest.mark.parametrize(("dtype", "largest"), [(np.int8, 128), (np.uint8, 255)])
def test_no_part_of_an_integer_sum_can_pass_int32(dtype, largest):
    operand = square(dtype, 8192, 1 << 20)
    found = planned("ik,jk->ij", operand, operand, np.int64)
    assert found
    for product in found:
        g = product.schedule.geometry
        assert g.steps_per_part * BOX_BYTES * largest**2 < 2**31
        assert g.steps_per_part * product.schedule.parts >= g.steps
