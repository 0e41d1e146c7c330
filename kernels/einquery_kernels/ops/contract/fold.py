"""EinFold: see any contraction as a batched matrix product over the same buffers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from einquery_kernels.layout import Mode, Strided, row_major
from einquery_kernels.ops.contract.contraction import Contraction

Tensor = Literal["a", "b", "out"]
Step = int | Mode


class Axis(NamedTuple):
    """Part of an index, with its step in each tensor: 0 where it is absent, and a mode where no stride describes it."""

    extent: int
    a: Step
    b: Step
    out: int

    def mode(self, tensor: Tensor) -> Mode:
        step = getattr(self, tensor)
        return Strided((self.extent,), (step,)) if isinstance(step, int) else step


Group = tuple[Axis, ...]
"""Axes that together make one side of a matrix, fastest first. Any order gives the same product."""


class Fold(NamedTuple):
    """`out[batch, m, n] = sum over k of a[batch, m, k] * b[batch, n, k]`.

    Strided axes of extent 1 are dropped, so a group may be empty, and axes are merged where they can be. `k` is in the
    order of `a`'s strides, and the other groups in that of the output's.
    """

    m: Group
    n: Group
    k: Group
    batch: Group

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return extent(self.m), extent(self.n), extent(self.k), extent(self.batch)

    @property
    def strided(self) -> bool:
        return all(isinstance(axis.a, int) and isinstance(axis.b, int) for group in self for axis in group)

    def swapped(self) -> Fold:
        """The same product with `a` and `b` exchanged."""
        n, m, k, batch = (tuple(Axis(x.extent, x.b, x.a, x.out) for x in group) for group in self)
        return Fold(m, n, k, batch)


def fold(contraction: Contraction) -> Fold:
    """Needs every extent to be at least 1."""
    a = dict(zip(contraction.a_indices, contraction.a.modes, strict=True))
    b = dict(zip(contraction.b_indices, contraction.b.modes, strict=True))
    modes = a | b
    out_shape = [modes[index].extent for index in contraction.out_indices]
    out = {index: mode.stride[0] for index, mode in zip(contraction.out_indices, row_major(out_shape), strict=True)}

    def group(indices: Iterable[int], order: Tensor) -> Group:
        axes = []
        for index in sorted(indices):
            absent = Strided((modes[index].extent,), (0,))
            axes += _refine(a.get(index, absent), b.get(index, absent), out.get(index, 0))
        return ordered(axes, order)

    shared = a.keys() & b.keys()
    return Fold(
        m=group(a.keys() - shared, "out"),
        n=group(b.keys() - shared, "out"),
        k=group(shared - out.keys(), "a"),
        batch=group(shared & out.keys(), "out"),
    )


def extent(group: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in group)


def ordered(axes: Iterable[Axis], tensor: Tensor) -> Group:
    """Sort axes by their step in one tensor, and merge neighbours."""
    return merged(sorted(axes, key=lambda axis: pitch(axis, tensor)))


def pitch(axis: Axis, tensor: Tensor) -> float:
    """How far apart an axis's neighbours typically lie in a tensor. A broadcast axis counts as the slowest."""
    step = getattr(axis, tensor)
    if not isinstance(step, int):
        step = int(np.median(np.abs(np.diff(step.offsets()[:33])))) if axis.extent > 1 else 0
    return abs(step) or math.inf


def merged(axes: Iterable[Axis]) -> Group:
    result: list[Axis] = []
    for axis in axes:
        last = result[-1] if result else None
        if last and all(isinstance(x, int) and x * last.extent == y for x, y in zip(last[1:], axis[1:], strict=True)):
            result[-1] = last._replace(extent=last.extent * axis.extent)
        else:
            result.append(axis)
    return tuple(result)


def offsets(group: Sequence[Axis], tensor: Tensor) -> np.ndarray:
    """The offset in one tensor of each position of a group."""
    table = np.zeros(1, np.int64)
    for axis in group:
        table = np.add.outer(axis.mode(tensor).offsets().astype(np.int64, copy=False), table).ravel()
    return table


def _refine(a: Mode, b: Mode, out: int) -> list[Axis]:
    """Split one index wherever either input does, if the two ways of splitting it nest."""
    if a.extent == 1 and isinstance(a, Strided) and isinstance(b, Strided):
        return []
    a_starts, b_starts = _starts(a), _starts(b)
    if a_starts is not None and b_starts is not None:
        cuts = sorted({*a_starts, *b_starts, a.extent})
        if all(high % low == 0 for low, high in itertools.pairwise(cuts)):
            return [
                Axis(high // low, _stride_at(a_starts, low), _stride_at(b_starts, low), out * low)
                for low, high in itertools.pairwise(cuts)
            ]
    a_step = a_starts[1] if a_starts is not None and len(a_starts) == 1 else a
    b_step = b_starts[1] if b_starts is not None and len(b_starts) == 1 else b
    return [Axis(a.extent, a_step, b_step, out)]


def _starts(mode: Mode) -> dict[int, int] | None:
    """For each level of a strided mode, the position at which it first moves, and its stride."""
    if not isinstance(mode, Strided):
        return None
    starts, position = {}, 1
    levels = zip(mode.shape, mode.stride, strict=True)
    for level in merged(Axis(int(size), int(stride), 0, 0) for size, stride in levels if size > 1):
        starts[position] = level.a
        position *= level.extent
    return starts  # type: ignore[return-value]


def _stride_at(starts: dict[int, int], position: int) -> int:
    start = max(start for start in starts if start <= position)
    return starts[start] * (position // start)
