"""Contractions on Hopper's tensor cores: 16-bit floats, float32 split into 16-bit parts, and 8-bit integers."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator

import numpy as np

from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS, ContractionPlan, Problem
from einquery_kernels.ops.contract.wgmma.arrange import arrangements
from einquery_kernels.ops.contract.wgmma.geometry import BOX_BYTES
from einquery_kernels.ops.contract.wgmma.launch import Launcher, Product
from einquery_kernels.ops.contract.wgmma.packing import CELL_BYTES, MAX_TABLE
from einquery_kernels.ops.contract.wgmma.schedule import schedule
from einquery_kernels.ops.contract.wgmma.variants import ARCH, FLOAT_NAMES, PRODUCTS

_MAX_EXTENT = 1 << 30  # the kernels count rows, steps and tiles in 32 bits
_MIN_SPLIT_DEPTH = 16  # in a shorter sum, float32 rounds too little to hide the bits that the split drops
_VERDICT_SECONDS = 70e-6  # the host waits to learn whether the split held, and the card then waits for the host


def plans(device: CudaDevice, problem: Problem) -> Iterator[ContractionPlan]:
    if device.arch != ARCH:
        return
    for product in products(problem, device.sm_count):
        packed = "a" * product.arranged.a.packed + "b" * product.arranged.b.packed
        name = product.variant.name + (f"+pack_{packed}" if packed and product.arithmetic != "split" else "")
        name += f"+k{product.schedule.parts}" * (product.schedule.parts > 1)
        name += "+solo" * (product.schedule.geometry.cluster == 1)
        yield ContractionPlan(name, _seconds(product), functools.partial(Launcher, device, product), _rounding(product))


def products(problem: Problem, sm_count: int) -> Iterator[Product]:
    """The ways in which the tensor cores can meet the precision asked, if there are any."""
    swapped = any(axis.out == 1 for axis in problem.fold.m)  # the kernel writes along N
    if swapped:
        problem = _swapped(problem)
    elements = _elements(problem)
    if elements is None or max(problem.fold.extents) >= _MAX_EXTENT:
        return
    arithmetic = "int8" if problem.dtype == np.int64 else elements[0]
    readable = (
        _is_stored_as(problem.a_dtype, arithmetic) and problem.a_alignment == 16,
        _is_stored_as(problem.b_dtype, arithmetic) and problem.b_alignment == 16,
    )
    max_steps = None
    if arithmetic == "int8":  # each part's sums must fit the tensor core's int32
        a_bound, b_bound = _bounds(problem)
        max_steps = (2**31 - 1) // max(1, a_bound * b_bound) // BOX_BYTES
    m, n, k, batches = problem.fold.extents
    for arranged in arrangements(problem.fold, arithmetic, readable):
        tables = [rows * batches + k for rows, operand in ((m, arranged.a), (n, arranged.b)) if operand.packed]
        if problem.dtype.itemsize != 2 or problem.scaled or arranged.out_map() is None:
            tables.append(m + n + batches)
        if sum(tables) > MAX_TABLE:
            continue
        variant = PRODUCTS[*elements, arranged.a.along_k, arranged.b.along_k]
        for cluster in (2, 1):
            cut = schedule(arranged, arithmetic, cluster, sm_count, problem.dtype.itemsize, max_steps)
            if max(cut.geometry.units, cut.padded_rows, cut.geometry.n_tiles << 8, cut.geometry.steps) < _MAX_EXTENT:
                types = (problem.a_dtype, problem.b_dtype, problem.dtype)
                yield Product(variant, arithmetic, arranged, cut, swapped, *types, problem.scaled)


def _swapped(problem: Problem) -> Problem:
    return problem._replace(
        fold=problem.fold.swapped(),
        a_dtype=problem.b_dtype,
        b_dtype=problem.a_dtype,
        a_alignment=problem.b_alignment,
        b_alignment=problem.a_alignment,
        magnitudes=problem.magnitudes and (problem.magnitudes[1], problem.magnitudes[0]),
    )


def _elements(problem: Problem) -> tuple[str, str] | None:
    """The cheapest form of the two operands that meets the precision asked."""
    if problem.dtype == np.int64:
        a_bound, b_bound = _bounds(problem)
        a, b = _byte_element(problem.a_dtype, a_bound), _byte_element(problem.b_dtype, b_bound)
        return (a, b) if a and b else None
    a, b, result = (FLOAT_NAMES.get(dtype) for dtype in (problem.a_dtype, problem.b_dtype, problem.dtype))
    if a is None or b is None or result is None:
        return None
    if problem.dtype.itemsize == 2:
        return (a, b) if a == b == result else None
    if problem.precision == "bfloat16":
        return ("f16", "f16") if a == b == "f16" else ("bf16", "bf16")
    if (result == "f32" or problem.precision == "float32") and problem.fold.extents[2] >= _MIN_SPLIT_DEPTH:
        return "split", "split"
    return None


def _bounds(problem: Problem) -> tuple[int, int]:
    """The largest magnitudes that two integer operands can hold."""
    a, b = (1 if t.kind == "b" else 256**t.itemsize - 1 if t.kind == "u" else 256**t.itemsize // 2
            for t in (problem.a_dtype, problem.b_dtype))  # fmt: skip
    return (min(a, problem.magnitudes[0]), min(b, problem.magnitudes[1])) if problem.magnitudes else (a, b)


def _byte_element(dtype: np.dtype, bound: int) -> str | None:
    if dtype.kind not in "biu":
        return None
    if bound <= 127 or dtype == np.int8:
        return "s8"
    return "u8" if dtype.kind == "u" and bound <= 255 else None


def _is_stored_as(dtype: np.dtype, arithmetic: str) -> bool:
    return dtype.itemsize == 1 if arithmetic == "int8" else FLOAT_NAMES.get(dtype) == arithmetic


def _rounding(product: Product) -> Hashable:
    """The bits of a sum depend on the order of its terms, and on where it is cut."""
    if product.arithmetic == "int8":
        return "exact"
    arranged, length = product.arranged, product.schedule.geometry.steps_per_part
    return product.variant.name, arranged.a.packed, arranged.b.packed, length


def _seconds(product: Product) -> float:
    arranged, split = product.arranged, product.arithmetic == "split"
    m, n, k, batches = arranged.fold.extents
    passes, itemsize = 2 if split else 1, CELL_BYTES[product.arithmetic]
    seconds = max(product.schedule.seconds, batches * (m + n) * k * itemsize / BYTES_PER_SECOND)
    for rows, operand, dtype in ((m, arranged.a, product.a_dtype), (n, arranged.b, product.b_dtype)):
        if operand.packed:
            moved = batches * rows * (k * passes * max(dtype.itemsize, 2) + arranged.padded_depth * itemsize)
            seconds += moved / BYTES_PER_SECOND + passes * LAUNCH_SECONDS
    if product.scaled and product.schedule.parts == 1:
        seconds += batches * m * n * (8 + product.dtype.itemsize) / BYTES_PER_SECOND + LAUNCH_SECONDS
    if not any(axis.out == 1 for axis in arranged.fold.n):  # each cell is written to a sector of its own
        seconds += batches * m * n * 32 / BYTES_PER_SECOND
    return seconds + _VERDICT_SECONDS * split
