"""Bring a contraction's inputs to the type, and if it pays the layout, that a general kernel reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import Mode, Strided, View
from einquery_kernels.ops.contract.fold import Axis, Fold, extent, merged, pitch
from einquery_kernels.ops.contract.geometry import ELEMENTS
from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS, Problem
from einquery_kernels.ops.copy.launch import copy

Side = Literal["a", "b"]


class KernelInput(NamedTuple):
    """An input as the kernel will see it. With `modes`, that is a copy of those cells, made on each call."""

    dtype: np.dtype
    alignment: int
    modes: tuple[Mode, ...] | None = None
    shift: int = 0  # of the copy's first cell from the view's offset
    seconds: float = 0

    def resolve(self, device: CudaDevice, view: View) -> tuple[int, object]:
        """The address to pass, and what to hold until the launch."""
        if self.modes is None:
            return address(view), None
        made = copy(device, View(view.buffer, self.modes, view.offset + self.shift), self.dtype).view
        return address(made) - self.shift * self.dtype.itemsize, made


def as_given(problem: Problem, side: Side) -> KernelInput:
    return KernelInput(getattr(problem, f"{side}_dtype"), getattr(problem, f"{side}_alignment"))


def converted(fold: Fold, side: Side, given: KernelInput, dtype: np.dtype) -> tuple[Fold, KernelInput]:
    """The cheapest way to have an input in another type. It keeps the order in which the cells lie."""
    if given.dtype == dtype:
        return fold, given
    axes = moving_axes(fold, side)
    ranges = [_range(axis, side) for axis in axes]
    low = sum(low for low, _ in ranges)
    span = sum(high for _, high in ranges) - low + 1
    if span > extent(axes):
        return packed(fold, side, given, dtype, sorted(axes, key=lambda axis: pitch(axis, side)))
    modes = (Strided((span,), (1,)),)
    return fold, KernelInput(
        dtype, math.gcd(low * dtype.itemsize, 16), modes, low, copy_seconds(span, given.dtype, dtype)
    )


def packed(
    fold: Fold, side: Side, given: KernelInput, dtype: np.dtype, order: Sequence[Axis]
) -> tuple[Fold, KernelInput]:
    """A compact copy of an input. `order` holds the fold's own axis objects, fastest first."""
    order = [axis for axis in order if getattr(axis, side) != 0]
    strides = {id(axis): extent(order[:position]) for position, axis in enumerate(order)}
    groups = (merged(axis._replace(**{side: strides.get(id(axis), 0)}) for axis in group) for group in fold)
    modes = tuple(axis.mode(side) for axis in reversed(order))
    return Fold(*groups), KernelInput(dtype, 16, modes, 0, copy_seconds(extent(order), given.dtype, dtype))


def moving_axes(fold: Fold, side: Side) -> list[Axis]:
    return [axis for group in fold for axis in group if getattr(axis, side) != 0]


def copy_seconds(cells: int, source: np.dtype, target: np.dtype) -> float:
    return cells * (source.itemsize + target.itemsize) / (0.8 * BYTES_PER_SECOND) + LAUNCH_SECONDS


def fits_float32(dtype: np.dtype) -> bool:
    return dtype == ELEMENTS["f32"] or dtype.itemsize <= 2


def magnitudes(problem: Problem) -> tuple[int, int]:
    """Bounds on the absolute values of integer inputs."""
    a, b = (1 if dtype.kind == "b" else _limit(dtype) for dtype in (problem.a_dtype, problem.b_dtype))
    stated = problem.magnitudes or (a, b)
    return min(a, stated[0]), min(b, stated[1])


def fit_int32(problem: Problem) -> bool:
    dtypes = problem.a_dtype, problem.b_dtype
    bounds = zip(dtypes, magnitudes(problem), strict=True)
    return all(dtype == ELEMENTS["i32"] or bound < 2**31 for dtype, bound in bounds)


def _limit(dtype: np.dtype) -> int:
    return max(int(np.iinfo(dtype).max), -int(np.iinfo(dtype).min))


def _range(axis: Axis, side: Side) -> tuple[int, int]:
    step = getattr(axis, side)
    if isinstance(step, int):
        return min(0, step * (axis.extent - 1)), max(0, step * (axis.extent - 1))
    offsets = step.offsets()
    return int(offsets.min()), int(offsets.max())
