"""Plans for contractions with nothing to reuse: matrix times vector, dot products and very small batched products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.contract import geometry, operands
from einquery_kernels.ops.contract.fold import Axis, Fold, Group, Tensor, extent, ordered, pitch
from einquery_kernels.ops.contract.geometry import ELEMENTS
from einquery_kernels.ops.contract.operands import KernelInput
from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS, Call, ContractionPlan, Problem, Runner

_SIGNATURE = f"{geometry.OPERANDS_SIGNATURE} i64 i32 i32 i64 i64 i64 i64 i32 i64 i32 i32 i32 i32 i32"
_ACCUMULATORS = {
    ("f64", "f64"): "f64",
    ("f32", "f32"): "f64",
    ("f32", "f64"): "f64",
    ("f16", "f16"): "f32",
    ("bf16", "bf16"): "f32",
    ("i8", "i8"): "i64",
    ("i32", "i32"): "i64",
    ("i64", "i64"): "i64",
}
_BY_ELEMENTS = {
    (a, b): Variant(
        f"direct_{a}_{b}", "contract.cute.direct", _SIGNATURE, {"a_element": a, "b_element": b, "accumulator": wide}
    )
    for (a, b), wide in _ACCUMULATORS.items()
}
VARIANTS = tuple(_BY_ELEMENTS.values())

_NAMES = {dtype: name for name, dtype in ELEMENTS.items()}
_THREADS_PER_BLOCK = 256
_THREADS_PER_SM = 2048
_LEAST_TERMS = 32  # for one thread, when a sum is split
_MOST_TERMS = 2**30
_MAX_GRID = 65535
_TERMS_PER_SECOND = 1.2e12
_AXES_PER_SECOND = 4e11
_L2_BYTES_PER_SECOND = 6e12


class DirectSchedule(NamedTuple):
    """How threads share the sums. The kernel's docstring says what runs and pieces are."""

    cells: Group
    run: Axis
    runs: Group
    inner_bits: int
    lane_bits: int
    pieces: int
    run_splits: int

    @property
    def splits(self) -> int:
        return self.pieces * self.run_splits


def plans(device: CudaDevice, problem: Problem) -> Iterator[ContractionPlan]:
    fold, a, b = problem.fold, operands.as_given(problem, "a"), operands.as_given(problem, "b")
    elements = _elements(problem)
    swap = elements not in _BY_ELEMENTS
    if swap:
        fold, a, b, elements = fold.swapped(), b, a, elements[::-1]
    fold, a = operands.converted(fold, "a", a, ELEMENTS[elements[0]])
    fold, b = operands.converted(fold, "b", b, ELEMENTS[elements[1]])
    variant = _BY_ELEMENTS[elements]
    schedules = (_schedule(fold, a, b, waves * device.sm_count * _THREADS_PER_SM) for waves in (1, 4))
    for splits, schedule in {schedule.splits: schedule for schedule in schedules}.items():
        name = f"{variant.name}+split{splits}" if splits > 1 else variant.name
        prepare = functools.partial(_runner, device, variant, schedule, (a, b), swap)
        yield ContractionPlan(name, _seconds(fold, schedule, a, b, problem.dtype), prepare)


def partial_sums(device: CudaDevice, size: int, splits: int, dtype: np.dtype) -> Callable[[DeviceBuffer, Call], None]:
    """A function that adds up `splits` whole outputs in a fixed order, and stores the call's result."""
    fold = Fold((Axis(size, 1, 0, 1),), (), (Axis(splits, size, 0, 0),), ())
    given = KernelInput(dtype, 16)
    schedule = _schedule(fold, given, given, 0)
    # Few cells leave the card idle, and then latency counts for more than coalescing.
    bits = min(_bits_for(splits // 8), _bits_for(device.sm_count * _THREADS_PER_BLOCK // size))
    schedule = schedule._replace(inner_bits=bits, lane_bits=bits)
    if splits >> bits > 4 * _LEAST_TERMS and size << bits < device.sm_count * _THREADS_PER_BLOCK:
        schedule = schedule._replace(pieces=min(-(-splits // (_LEAST_TERMS << bits)), _MAX_GRID))
    runner = _runner(device, _BY_ELEMENTS[_NAMES[dtype], _NAMES[dtype]], schedule, (given, given), False)
    one = View(device.table(("one", dtype), lambda: np.ones(1, dtype)), ())

    def finish(partials: DeviceBuffer, call: Call) -> None:
        runner(call._replace(a=View(partials, ()), b=one))

    return finish


def _elements(problem: Problem) -> tuple[str, str]:
    same = _NAMES.get(problem.a_dtype, "") if problem.a_dtype == problem.b_dtype else ""
    if problem.dtype.kind == "i":
        name = same or ("i32" if operands.fit_int32(problem) else "i64")
        return name, name
    if same in ("f16", "bf16") and problem.dtype != ELEMENTS["f64"]:
        return same, same
    a, b = ("f32" if operands.fits_float32(dtype) else "f64" for dtype in (problem.a_dtype, problem.b_dtype))
    return a, b


def _schedule(fold: Fold, a: KernelInput, b: KernelInput, threads: int) -> DirectSchedule:
    """Let a warp run along the larger input's contiguous direction, and split sums until there are enough threads."""
    m, n, k, _ = fold.extents
    larger: Tensor = "a" if m * a.dtype.itemsize >= n * b.dtype.itemsize else "b"
    cells = ordered(fold.m + fold.n + fold.batch, larger if k > min(m, n) else "out")
    terms = ordered(fold.k, larger)
    lane_bits = 0
    nearest_cell = pitch(cells[0], larger) if cells and extent(cells) >= 16 else float("inf")
    if terms and pitch(terms[0], larger) <= nearest_cell:
        lane_bits = _bits_for(k // 8)
    lane_bits = max(lane_bits, min(_bits_for(k // 8), _bits_for(_THREADS_PER_BLOCK // extent(cells))))
    strided = [axis for axis in terms if isinstance(axis.a, int) and isinstance(axis.b, int)]
    if lane_bits and strided and strided[0] is terms[0] and terms[0].extent >= 8:
        run = terms[0]
    else:
        run = max(strided, key=lambda axis: axis.extent, default=Axis(1, 0, 0, 0))
    runs = tuple(axis for axis in terms if axis is not run)
    if terms and run is terms[0]:
        inner_bits = min(lane_bits, _bits_for(run.extent))
    else:
        inner_bits = lane_bits - min(lane_bits, _bits_for(extent(runs)))

    wanted = max(1, min(threads // (extent(cells) << lane_bits), (k >> lane_bits) // _LEAST_TERMS))
    if wanted < 4:
        wanted = 1
    run_splits = max(min(wanted, extent(runs) >> (lane_bits - inner_bits), _MAX_GRID), -(-extent(runs) // _MOST_TERMS))
    pieces = max(min(wanted // run_splits, _MAX_GRID), -(-run.extent // _MOST_TERMS))
    run_splits = -(-extent(runs) // -(-extent(runs) // run_splits))
    pieces = -(-run.extent // _piece(run, pieces, inner_bits))
    return DirectSchedule(cells, run, runs, inner_bits, lane_bits, pieces, run_splits)


def _bits_for(lanes: int) -> int:
    return min(5, max(lanes, 1).bit_length() - 1)


def _piece(run: Axis, pieces: int, inner_bits: int) -> int:
    whole = 8 << inner_bits
    return -(-run.extent // (pieces * whole)) * whole


def _seconds(fold: Fold, schedule: DirectSchedule, a: KernelInput, b: KernelInput, dtype: np.dtype) -> float:
    m, n, k, batch = fold.extents
    cells, threads = m * n * batch, (m * n * batch << schedule.lane_bits) * schedule.splits
    sizes = a.dtype.itemsize, b.dtype.itemsize
    stored = cells * (dtype.itemsize + (16 * schedule.splits if schedule.splits > 1 else 0))
    memory = (batch * k * (m * sizes[0] + n * sizes[1]) + stored) / BYTES_PER_SECOND
    reread = cells * k * max(sizes) / _L2_BYTES_PER_SECOND
    located = threads * (len(schedule.cells) + 2) + cells * extent(schedule.runs) * (len(schedule.runs) + 1)
    work = cells * k / _TERMS_PER_SECOND + located / _AXES_PER_SECOND
    latency = cells * k / threads * 5e-8
    launches = LAUNCH_SECONDS * (2 if schedule.splits > 1 else 1)
    return max(memory, reread, work, latency) + launches + a.seconds + b.seconds


def _runner(
    device: CudaDevice, variant: Variant, schedule: DirectSchedule, inputs: tuple[KernelInput, KernelInput], swap: bool
) -> Runner:
    cells, run, runs, inner_bits, lane_bits, pieces, run_splits = schedule
    axes = device.upload(geometry.encode(cells + runs))
    size, splits = extent(cells), schedule.splits
    arguments = (
        *(len(cells), len(cells) + len(runs), size),
        *(run.extent, run.a, run.b, _piece(run, pieces, inner_bits), extent(runs), -(-extent(runs) // run_splits)),
        *(inner_bits, lane_bits, pieces, run_splits),
    )
    wide = ELEMENTS[variant.options["accumulator"]]
    finish = partial_sums(device, size, splits, wide) if splits > 1 else None
    return launcher(device, variant, inputs, swap, axes, arguments, (finish, splits, wide))


def launcher(
    device: CudaDevice,
    variant: Variant,
    inputs: tuple[KernelInput, KernelInput],
    swap: bool,
    axes: DeviceBuffer,
    arguments: tuple,
    splitting: tuple[Callable[[DeviceBuffer, Call], None] | None, int, np.dtype],
) -> Runner:
    finish, splits, wide = splitting

    def run(call: Call) -> bool:
        a, _held_a = inputs[0].resolve(device, call.b if swap else call.a)
        b, _held_b = inputs[1].resolve(device, call.a if swap else call.b)
        if finish is None:
            device.launch(variant, a, b, *geometry.output(call), axes.pointer, *arguments)
        else:
            partials = device.empty(call.out.size * splits, wide)
            device.launch(variant, a, b, *geometry.plain_output(partials), axes.pointer, *arguments)
            finish(partials, call)
        return True

    return run
