"""Plans for large float64 products on Hopper, whose inputs are plain matrices or are worth making so."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.ops.contract import operands
from einquery_kernels.ops.contract.fold import Axis, Fold, Group, extent, merged, offsets, ordered, pitch
from einquery_kernels.ops.contract.operands import KernelInput, Side
from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS, Call, ContractionPlan, Problem, Runner

_ARCH = "sm_90a"
_SIGNATURE = "i64 i64 i64 i64 i32 i64 i64 i64 i64 i64 i64 i64 i64 i32 i32 i32 i32 i32"


def _variant(name: str, along_k: tuple[bool, bool], warp_tile: tuple[int, int]) -> Variant:
    options = {"along_k": along_k, "warp_tile": warp_tile, "wide": along_k == (False, True)}
    return Variant(f"dgemm_{name}", "contract.cute.dgemm", _SIGNATURE, options, (_ARCH,))


# Rows along m and columns along k reach the tensor cores in the order they want. The fourth case swaps its inputs.
VARIANTS = (
    _variant("mk", (False, True), (32, 64)),
    _variant("kk", (True, True), (64, 32)),
    _variant("mn", (False, False), (32, 64)),
)

_F64 = np.dtype(np.float64)
_TILE, _TERMS = 128, 16
_BAND_ROWS = 2048
_MOST_ROWS = 1 << 22  # each has an entry in a table
_RATE = 65.5e12
_TILE_SECONDS = 2.5e-6


class Matrix(NamedTuple):
    """An input as TMA sees it. Strides count 16 bytes."""

    along_k: bool
    pitch: int
    batch: int


class DgemmSetup(NamedTuple):
    variant: Variant
    fold: Fold
    inputs: tuple[KernelInput, KernelInput]
    matrices: tuple[Matrix, Matrix]
    swap: bool
    cluster: int


def plans(device: CudaDevice, problem: Problem) -> Iterator[ContractionPlan]:
    m, n, k, batch = problem.fold.extents
    if device.arch != _ARCH or problem.dtype != _F64 or problem.scaled:
        return
    if min(m, n) < _TILE // 2 or k < _TERMS or m + n + batch > _MOST_ROWS or k >= 2**30:
        return
    for swap in False, True:
        fold, a, b = problem.fold, operands.as_given(problem, "a"), operands.as_given(problem, "b")
        if swap:
            fold, a, b = fold.swapped(), b, a
        for packs in (), ("a",), ("b",), ("a", "b"):
            if launches := list(_launches(fold, {"a": a, "b": b}, swap, packs)):
                for launch in launches:
                    label = "+swap" * swap + ("+pack_" + "".join(packs)) * bool(packs) + "+solo" * (launch.cluster == 1)
                    prepare = functools.partial(_runner, device, launch)
                    yield ContractionPlan(launch.variant.name + label, _seconds(device, launch), prepare)
                if not packs:
                    break


def _launches(fold: Fold, inputs: dict[Side, KernelInput], swap: bool, packs: tuple[Side, ...]) -> Iterator[DgemmSetup]:
    for side in sorted(inputs.keys() - packs):
        fold, inputs[side] = operands.converted(fold, side, inputs[side], _F64)
    leader: Side = "b" if "a" in packs else "a"
    fold = Fold(ordered(fold.m, "a"), ordered(fold.n, "b"), ordered(fold.k, leader), ordered(fold.batch, leader))
    for side in packs:
        rows = fold.m if side == "a" else fold.n
        along_k = extent(rows) % 2 or (
            extent(fold.k) % 2 == 0 and _least_pitch(fold.k, side) < _least_pitch(rows, side)
        )
        order = (fold.k + rows if along_k else rows + fold.k) + fold.batch
        fold, inputs[side] = operands.packed(fold, side, inputs[side], _F64, order)
    a, b = _matrix(fold.m, fold, "a", inputs["a"]), _matrix(fold.n, fold, "b", inputs["b"])
    if a is None or b is None:
        return
    for variant in VARIANTS:
        if variant.options["along_k"] == (a.along_k, b.along_k):
            for cluster in 2, 1:
                yield DgemmSetup(variant, fold, (inputs["a"], inputs["b"]), (a, b), swap, cluster)


def _least_pitch(group: Group, side: Side) -> float:
    return min(pitch(axis, side) for axis in group)


def _matrix(rows: Group, fold: Fold, side: Side, operand: KernelInput) -> Matrix | None:
    row, term, batch = (_stride(group, side) for group in (rows, fold.k, fold.batch))
    slow = row if term == 1 else term
    batch = batch if fold.batch else slow
    if operand.alignment < 16 or 1 not in (row, term) or not all(0 < s < 2**37 and s % 2 == 0 for s in (slow, batch)):
        return None
    if slow < extent(fold.k if term == 1 else rows):
        return None  # overlapping lines
    return Matrix(term == 1, slow // 2, batch // 2)


def _stride(group: Group, side: Side) -> int:
    """The one stride with which a whole group moves through an input, or 0."""
    axes = merged(Axis(axis.extent, getattr(axis, side), 0, 0) for axis in group)
    return axes[0].a if len(axes) == 1 and isinstance(axes[0].a, int) else 0


def _units(launch: DgemmSetup) -> tuple[int, int]:
    m, n, _, _ = launch.fold.extents
    return -(-m // (_TILE * launch.cluster)), -(-n // _TILE)


def _paired(launch: DgemmSetup) -> bool:
    first, *others = launch.fold.m + launch.fold.n + launch.fold.batch
    return first.out == 1 and first.extent % 2 == 0 and all(axis.out % 2 == 0 for axis in others)


def _seconds(device: CudaDevice, launch: DgemmSetup) -> float:
    fold = launch.fold
    m, n, k, batch = fold.extents
    units_m, units_n = _units(launch)
    turns = -(-units_m * units_n * batch // (device.sm_count // launch.cluster))
    tile = 2 * _TILE * _TILE * -(-k // _TERMS) * _TERMS * device.sm_count / _RATE * (1.01 if launch.cluster == 1 else 1)
    along_m, along_n = fold.m[0].out == 1, fold.n[0].out == 1
    whole_sectors = (along_n or (along_m and _paired(launch))) if launch.variant.options["wide"] else along_m
    tile += _TILE_SECONDS * (1 if whole_sectors else 2 if along_m or along_n else 6)
    memory = 8 * batch * (m * k + n * k + m * n) / BYTES_PER_SECOND
    return ((turns * tile) ** 3 + memory**3) ** (1 / 3) + LAUNCH_SECONDS + sum(x.seconds for x in launch.inputs)


def _byte_offsets(group: Group, padded: int) -> np.ndarray:
    return np.pad(8 * offsets(group, "out"), (0, padded - extent(group)), constant_values=-1)


def _runner(device: CudaDevice, launch: DgemmSetup) -> Runner:
    variant, fold, inputs, (a_matrix, b_matrix), swap, cluster = launch
    units_m, units_n = _units(launch)
    batches = extent(fold.batch)
    groups = (fold.m, units_m * cluster * _TILE), (fold.n, units_n * _TILE), (fold.batch, batches)
    table = device.upload(np.concatenate([_byte_offsets(*group) for group in groups]))
    band = min(units_m, _BAND_ROWS // (_TILE * cluster))
    units = units_m * units_n * batches
    turns = -(-units // (device.sm_count // cluster))
    blocks = -(-units // turns) * cluster  # no more than are needed to end as soon, so that they stay in step
    arguments = (_paired(launch), *fold.extents, *a_matrix[1:], *b_matrix[1:], units_m, units_n, band, cluster, blocks)

    def run(call: Call) -> bool:
        a, _held_a = inputs[0].resolve(device, call.b if swap else call.a)
        b, _held_b = inputs[1].resolve(device, call.a if swap else call.b)
        device.launch(variant, a, b, call.out.pointer, table.pointer, *arguments)
        return True

    return run
