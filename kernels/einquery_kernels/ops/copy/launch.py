"""Repacking and converting a view. The interpreter is bound by cells, not bytes, so narrow elements move in groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import Axis, cell_count, common_axes, is_tabled, with_output
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Buffer, Mode, Strided, View, row_major
from einquery_kernels.ops.copy.sizes import TRANSPOSE_THREADS
from einquery_kernels.ops.interpreter import launch as interpreter
from einquery_kernels.ops.interpreter.linker import Bytecode, Card, Source
from einquery_kernels.ops.interpreter.programs import plan_copy

_TRANSPOSE = {
    size: Variant(f"transpose_{8 * size}", "copy.cute.transpose", "i32 i32" + " i64" * 6 + " i32 i32", {"size": size})
    for size in (2, 4, 1)
}
VARIANTS = tuple(_TRANSPOSE.values())


@dataclass(frozen=True, eq=False)
class _Transposition:
    words: np.ndarray
    arguments: tuple[int, ...]  # the squares first


def copy(device: CudaDevice, view: View, dtype: np.dtype) -> Computed:
    shape = view.shape
    out = device.empty(math.prod(shape), dtype)
    result = View(out, row_major(shape))
    if out.size == 0:
        return Computed(result, "empty")
    plan = _plan(interpreter.card_of(device), view.modes, view.dtype, out.dtype, address(view) % 16)
    if isinstance(plan, Bytecode):
        return Computed(result, interpreter.run(device, plan, [view], out))
    variant, words = _TRANSPOSE[out.dtype.itemsize], on_device(device, plan)
    blocks = -(-plan.arguments[0] // TRANSPOSE_THREADS)
    device.launch(variant, blocks, 0, words.pointer, address(view), out.pointer, *plan.arguments)
    return Computed(result, variant.name)


def stack(device: CudaDevice, buffers: Sequence[Buffer], size: int) -> Computed:
    out = device.empty(len(buffers) * size, buffers[0].dtype)
    row_bytes = size * out.dtype.itemsize
    for row, buffer in enumerate(buffers):
        device.copy_bytes(out.pointer + row * row_bytes, address(View(buffer, ())), min(buffer.nbytes, row_bytes))
    return Computed(View(out, row_major((len(buffers), size))), "memcpy")


@cached_plan
def _plan(
    card: Card, modes: tuple[Mode, ...], source: np.dtype, target: np.dtype, skew: int
) -> Bytecode | _Transposition:
    axes = common_axes([modes])
    if source == target and source.itemsize < 8 and axes and not any(map(is_tabled, axes)):
        size, (*outer, last) = source.itemsize, axes
        run = next((axis for axis in reversed(axes) if axis.steps == (1,)), None)
        grain = math.gcd(16, skew, *(size * int(axis.extent if axis is run else axis.steps[0]) for axis in axes))
        if run is last and grain > size:
            wide = np.dtype(f"u{min(8, grain)}")
            group = wide.itemsize // size
            modes = tuple(Strided((extent,), (int(step) // group,)) for extent, (step,) in outer)
            return plan_copy(card, Source((*modes, Strided((last.extent // group,), (1,))), wide), wide)
        if run is not None and grain == 16 and last.extent * size % 16 == 0:
            return _transposition(with_output(axes), [axis is run for axis in axes].index(True), size)
    return plan_copy(card, Source(modes, source), target)


def _transposition(axes: list[Axis], run: int, size: int) -> _Transposition:
    """`axes[run]` is the source's fastest axis, and the last is the target's."""
    width = 16 // size

    def cut(axis: Axis, first: int) -> list[Axis]:
        """In squares: up to `first` of them, and the rest."""
        first = math.gcd(first, axis.extent // width)
        extents = (first, width), (axis.extent // (width * first), width * first)
        return [Axis(extent, tuple(step * scale for step in axis.steps)) for extent, scale in extents]

    (read_near, read_far), (write_near, write_far) = cut(axes[run], 8), cut(axes[-1], 16)
    order = [read_near, write_near, write_far, read_far, *(axes[:run] + axes[run + 1 : -1])[::-1]]
    words = Words()
    terms = [words.add_terms(((axis.extent, axis.steps[view]) for axis in order), size) for view in range(2)]
    steps = int(axes[-1].steps[0]) * size, int(axes[run].steps[1]) * size
    return _Transposition(words.array(), (cell_count(order), *steps, *terms))
