"""Plans for the general tiled contraction, which takes any layout and any type."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda import catalogue
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.ops.contract import direct, geometry, operands, tiling
from einquery_kernels.ops.contract.fold import Fold, extent
from einquery_kernels.ops.contract.geometry import ELEMENTS
from einquery_kernels.ops.contract.operands import KernelInput, Side
from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS, ContractionPlan, Problem, Runner
from einquery_kernels.ops.contract.tiles import KERNELS, TiledKernel
from einquery_kernels.ops.contract.tiling import IN_VECTORS, Access

VARIANTS = tuple(kernel.variant for kernel in KERNELS)

_BAND_ROWS = 2048
_LEAST_SPLIT = 64
_MOST_TERMS = 2**30
_MOST_FLOAT32_TERMS = 2**14
_MOST_PARTIALS = 2**26
_CACHED_BYTES = 16 << 20


class Layout(NamedTuple):
    """A problem made ready for one element type: which input gives the rows, what is copied, and the axes' order."""

    fold: Fold
    inputs: tuple[KernelInput, KernelInput]
    swap: bool
    cut: int
    label: str
    terms: Hashable  # equal in layouts that add a sum's terms in the same order


class TiledSetup(NamedTuple):
    layout: Layout
    kernel: TiledKernel
    reads: tuple[Access, Access]
    store: Access
    splits: int
    split_length: int


def plans(device: CudaDevice, problem: Problem) -> Iterator[ContractionPlan]:
    usable = [kernel for kernel in KERNELS if catalogue.builds_for(kernel.variant, device.arch)]
    for product, element in _arithmetic(problem, device.slow_float64):
        for layout in _layouts(problem, ELEMENTS[element]):
            for kernel in (kernel for kernel in usable if kernel.arithmetic == (product, element)):
                for launch in _launches(device, problem, layout, kernel):
                    name = kernel.variant.name + layout.label + (f"+split{launch.splits}" if launch.splits > 1 else "")
                    prepare = functools.partial(_runner, device, launch, problem.dtype)
                    rounding = (product, layout.terms, launch.split_length if launch.splits > 1 else 0)
                    yield ContractionPlan(name, _seconds(device, launch, problem.dtype), prepare, rounding)


def _arithmetic(problem: Problem, slow_float64: bool) -> list[tuple[str, str]]:
    """The kinds of product, with the element type they read, that are accurate enough."""
    if problem.dtype.kind == "i":
        if not operands.fit_int32(problem):
            return [("scalar", "i64")]
        a, b = operands.magnitudes(problem)
        exact_in_float64 = a * b * extent(problem.fold.k) <= 2**53
        return [("scalar", "i32"), *[("dmma", "i32")] * (exact_in_float64 and not slow_float64)]
    if not (operands.fits_float32(problem.a_dtype) and operands.fits_float32(problem.b_dtype)):
        return [("dmma", "f64")]
    narrow = problem.dtype != ELEMENTS["f64"]
    for half in "f16", "bf16":
        if narrow and problem.a_dtype == problem.b_dtype == ELEMENTS[half]:
            return [("hmma", half)]
    if slow_float64 and (narrow or problem.precision != "full"):
        return [("scalar", "f32")]
    # Widening first pays only when each cell is used many times.
    return [("dmma", "f32"), *[("dmma", "f64")] * (min(problem.fold.extents[:3]) >= 256)]


def _layouts(problem: Problem, dtype: np.dtype) -> Iterator[Layout]:
    for swap in False, True:
        fold, a, b = problem.fold, operands.as_given(problem, "a"), operands.as_given(problem, "b")
        if swap:
            fold, a, b = fold.swapped(), b, a
        m, n, k, _ = fold.extents
        if m < 64 <= n // 4:
            continue  # every tile has at least as many rows as columns
        given: dict[Side, KernelInput] = {"a": a, "b": b}
        plain = _layout(fold, given, dtype, swap, (), 16)
        yield plain
        if plain.cut > 1:
            for piece in 8, 32:
                if (other := _layout(fold, given, dtype, swap, (), piece)).cut not in (1, plain.cut):
                    yield other._replace(label=f"{other.label}+piece{piece}")
        # An input that is used many times is worth a copy, if it then reads in vectors and frees the order of axes.
        reused: list[Side] = [side for side, uses in (("a", n), ("b", m)) if uses >= 256]  # type: ignore[misc]
        free, _ = tiling.arrange(fold, reused, 16)
        awkward = [side for side in reused if not _reads_well(free, side, given[side]._replace(dtype=dtype))]
        if awkward and m * n * k >= 2**26:
            yield _layout(fold, given, dtype, swap, tuple(awkward), 16)


def _reads_well(fold: Fold, side: Side, operand: KernelInput) -> bool:
    access = tiling.read_access(fold.m if side == "a" else fold.n, fold, side, operand, (64, 16))
    return access.run >= 32 and bool(access.mode & IN_VECTORS)


def _layout(
    fold: Fold, given: dict[Side, KernelInput], dtype: np.dtype, swap: bool, packs: tuple[Side, ...], piece: int
) -> Layout:
    inputs, original = dict(given), fold
    for side in sorted(given.keys() - packs):
        fold, inputs[side] = operands.converted(fold, side, given[side], dtype)
    repacked = fold is not original
    fold, cut = tiling.arrange(fold, packs, piece)
    terms = object() if repacked else (fold.swapped() if swap else fold).k
    for side in packs:
        rows = fold.m if side == "a" else fold.n
        along_k = extent(fold.k) % (16 // dtype.itemsize) == 0
        order = (fold.k + rows if along_k else rows + fold.k) + fold.batch
        fold, inputs[side] = operands.packed(fold, side, given[side], dtype, order)
    label = "+swap" * swap + ("+pack_" + "".join(packs)) * bool(packs)
    return Layout(fold, (inputs["a"], inputs["b"]), swap, cut, label, terms)


def _launches(device: CudaDevice, problem: Problem, layout: Layout, kernel: TiledKernel) -> Iterator[TiledSetup]:
    fold, options = layout.fold, kernel.variant.options
    tile_m, tile_n, tile_k = options["tile"]
    reads = (
        tiling.read_access(fold.m, fold, "a", layout.inputs[0], (tile_m, tile_k)),
        tiling.read_access(fold.n, fold, "b", layout.inputs[1], (tile_n, tile_k)),
    )
    if fixed := options["reads"]:
        # Cells that could be read in vectors can also be read one by one.
        if any(mode not in (read.mode, read.mode & ~IN_VECTORS) for mode, read in zip(fixed, reads, strict=True)):
            return
        reads = reads[0]._replace(mode=fixed[0]), reads[1]._replace(mode=fixed[1])
    m, n, k, batch = fold.extents
    tiles = -(-m // tile_m) * -(-n // tile_n) * batch
    slots = device.sm_count * options["blocks"]
    wanted = {1, *(min(waves * slots // tiles, k // _LEAST_SPLIT) for waves in (1, 2, 3, 4))}
    longest = _MOST_TERMS
    if _partial_dtype(kernel, problem.dtype) == ELEMENTS["f32"]:
        # A float32 accumulator drifts over a long sum, so such sums are split while the parts fit a little memory.
        longest = min(longest, max(_MOST_FLOAT32_TERMS, k * m * n * batch // _MOST_PARTIALS))
    lengths = {-(-min(-(-k // splits), longest) // tile_k) * tile_k for splits in wanted if splits}
    for splits, length in sorted({-(-k // length): length for length in sorted(lengths, reverse=True)}.items()):
        stored = problem.dtype if splits == 1 else _partial_dtype(kernel, problem.dtype)
        plain = stored.kind == "f" and stored.itemsize >= 4 and (splits > 1 or not problem.scaled)
        store = tiling.store_access(fold, stored.itemsize, plain, (tile_m, tile_n), layout.cut)
        if tiles * splits < 2**31:
            yield TiledSetup(layout, kernel, reads, store, splits, length)


def _partial_dtype(kernel: TiledKernel, dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "i" else ELEMENTS["f64" if kernel.arithmetic[0] == "dmma" else "f32"]


def _seconds(device: CudaDevice, launch: TiledSetup, dtype: np.dtype) -> float:
    """A smooth maximum of the times spent on arithmetic, on memory and on L2. The constants are fitted to an H100."""
    layout, options, splits = launch.layout, launch.kernel.variant.options, launch.splits
    m, n, k, batch = layout.fold.extents
    tile_m, tile_n, tile_k = options["tile"]
    blocks = -(-m // tile_m) * -(-n // tile_n) * batch * splits
    size = layout.inputs[0].dtype.itemsize
    terms = min(k, launch.split_length)
    staged = launch.store.mode != tiling.STORE_PAIRS

    turns = -(-blocks // device.sm_count)
    unit = tile_k // 2 if options.get("trim") else tile_k
    busy = turns * device.sm_count * 2 * tile_m * tile_n * (-(-terms // unit) * unit + 16) / launch.kernel.rate
    if not options["reads"]:
        busy *= 1 + 0.08 * sum(not read.mode & IN_VECTORS for read in launch.reads)
    ends = -(-turns // options["blocks"]) * (1.85e-6 + staged * tile_m * tile_n * 5e-11)
    # Blocks that share a multiprocessor hide each other's start and finish, and one meant to share is slow alone.
    arithmetic = busy + ends if options["blocks"] == 1 else _smooth_max(1.5, busy, ends) * (1.25 if turns == 1 else 1)

    memory: float = batch * m * n * (dtype.itemsize if splits == 1 else 8 * splits)
    memory *= (1 + 34 / launch.store.run) * (1.33 if staged else 1)
    cache = 0.0
    for rows, tile_rows, read in (m, tile_m, launch.reads[0]), (n, tile_n, launch.reads[1]):
        nbytes = batch * rows * k * size
        memory += nbytes * (1 if nbytes < _CACHED_BYTES else 1 + 41 / read.run)
        scatter = (1 + 57 / read.run + (17 / read.run) ** 2) * (1 if read.mode & IN_VECTORS else 1.35)
        cache += blocks * min(rows, tile_rows) * terms * size * scatter
    if turns == 1 and options["blocks"] > 1:
        memory *= 1.2  # alone, such a block keeps too few loads in flight

    seconds = _smooth_max(3, arithmetic, memory / 3.47e12, cache / 12.4e12) + LAUNCH_SECONDS
    if splits > 1:
        seconds += batch * m * n * (8 * splits + dtype.itemsize) / BYTES_PER_SECOND + LAUNCH_SECONDS
    return seconds + sum(operand.seconds for operand in layout.inputs)


def _smooth_max(power: float, *times: float) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def _runner(device: CudaDevice, launch: TiledSetup, dtype: np.dtype) -> Runner:
    layout, variant, splits = launch.layout, launch.kernel.variant, launch.splits
    fold = layout.fold
    m, n, k, batch = fold.extents
    tile_m, tile_n, _ = variant.options["tile"]
    tiles_m, tiles_n = -(-m // tile_m), -(-n // tile_n)
    axes = fold.m + fold.n + fold.k + fold.batch
    order = tiling.row_order(tile_m, layout.cut) if layout.cut > 1 else []
    arguments = (
        *(len(fold.m), len(fold.m + fold.n), len(axes) - len(fold.batch), len(axes)),
        *(m, n, k, tiles_m, tiles_n, min(tiles_m, _BAND_ROWS // tile_m if k > 64 else 1)),
        *(splits, launch.split_length, m * n * batch),
        *(launch.reads[0].mode, launch.reads[1].mode, launch.store.mode),
        *(geometry.appendix_start(axes) if order else 0, tiles_m * tiles_n * splits * batch),
    )
    wide = _partial_dtype(launch.kernel, dtype)
    finish = direct.partial_sums(device, m * n * batch, splits, wide) if splits > 1 else None
    encoded = device.upload(geometry.encode(axes, order))
    return direct.launcher(device, variant, layout.inputs, layout.swap, encoded, arguments, (finish, splits, wide))
