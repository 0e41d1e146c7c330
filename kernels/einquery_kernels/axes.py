"""Index spaces shared by several views, cut into the fewest axes along which every view moves simply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from einquery_kernels.layout import Mode, Strided

Step = int | np.ndarray
"""How one view moves along an axis: a stride, or the offset of each position."""


class Axis(NamedTuple):
    extent: int
    steps: tuple[Step, ...]  # one for each view


def common_axes(modes: Sequence[Sequence[Mode]]) -> list[Axis]:
    """Axes, slowest first, that visit cells in the row-major order of `modes[view][position]`.

    Axes of extent 1 are dropped. The space must not be empty.

    >>> common_axes([[Strided((2, 3), (1, 10))], [Strided((6,), (1,))]])
    [Axis(extent=3, steps=(10, 2)), Axis(extent=2, steps=(1, 1))]
    """
    return coalesce(axis for aligned in zip(*modes, strict=True) for axis in split_mode(aligned))


def split_mode(modes: Sequence[Mode]) -> list[Axis]:
    """Cut one mode wherever any view nests it. Nestings that disagree become tables."""
    strided = [mode for mode in modes if isinstance(mode, Strided)]
    if len(strided) == len(modes):
        if all(len(mode.shape) == 1 for mode in strided):
            return [Axis(int(strided[0].shape[0]), tuple(int(mode.stride[0]) for mode in strided))]
        strided = [_simplify(mode) for mode in strided]
        cuts = sorted({math.prod(mode.shape[:depth]) for mode in strided for depth in range(len(mode.shape) + 1)})
        if all(high % low == 0 for low, high in itertools.pairwise(cuts)):
            return [
                Axis(high // low, tuple(_offset(mode, low) for mode in strided))
                for low, high in itertools.pairwise(cuts)
            ][::-1]
    return [Axis(int(modes[0].extent), tuple(_step(mode) for mode in modes))]


def coalesce(axes: Iterable[Axis]) -> list[Axis]:
    """Join neighbours that every view walks as one."""
    joined: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            if not is_tabled(axis) or not any(np.any(step) for step in axis.steps if isinstance(step, np.ndarray)):
                continue
        elif joined and _continues(joined[-1], axis):
            joined[-1] = Axis(joined[-1].extent * axis.extent, axis.steps)
            continue
        joined.append(axis)
    return joined


def with_output(axes: Sequence[Axis]) -> list[Axis]:
    """Add the steps of a compact row-major array over these axes, as the last view."""
    extended, stride = [], 1
    for extent, steps in reversed(axes):
        extended.append(Axis(extent, (*steps, stride)))
        stride *= extent
    return extended[::-1]


def cell_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def is_tabled(axis: Axis) -> bool:
    return any(isinstance(step, np.ndarray) for step in axis.steps)


def varies(step: Step) -> bool:
    return isinstance(step, np.ndarray) or step != 0


def distance(step: Step) -> float:
    """Roughly how far apart neighbours lie in memory. A broadcast sorts last."""
    if isinstance(step, np.ndarray):
        return max(1.0, float(np.median(np.abs(np.diff(step[:9]))))) if len(step) > 1 else math.inf
    return abs(step) or math.inf


def _continues(outer: Axis, inner: Axis) -> bool:
    return all(
        not isinstance(slow, np.ndarray) and not isinstance(fast, np.ndarray) and slow == fast * inner.extent
        for slow, fast in zip(outer.steps, inner.steps, strict=True)
    )


def _simplify(mode: Strided) -> Strided:
    axes = coalesce(Axis(extent, (stride,)) for extent, stride in zip(mode.shape[::-1], mode.stride[::-1], strict=True))
    return Strided(tuple(int(axis.extent) for axis in axes[::-1]), tuple(int(axis.steps[0]) for axis in axes[::-1]))


def _offset(mode: Strided, position: int) -> int:
    offset = 0
    for extent, stride in zip(mode.shape, mode.stride, strict=True):
        position, digit = divmod(position, extent)
        offset += digit * stride
    return offset


def _step(mode: Mode) -> Step:
    if isinstance(mode, Strided) and len((simple := _simplify(mode)).shape) <= 1:
        return sum(simple.stride)
    return mode.offsets()
