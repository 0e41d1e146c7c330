"""Fit a folded contraction to TMA: which operands it can read where they lie, and through what maps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from einquery_kernels.ops.contract.fold import Axis, Fold, Group, Tensor, extent, merged, offsets, ordered, pitch
from einquery_kernels.ops.contract.wgmma.geometry import BOX_BYTES, BOX_ROWS, SPLIT_RUN

_ALIGNMENT = 16
_MAX_STRIDE = 1 << 40
_SECTOR_CELLS = 8


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


class Nest(NamedTuple):
    """M, N or K as two levels."""

    inner: int
    outer: int

    def boxes(self, size: int = BOX_ROWS) -> int:
        """How many boxes cover the inner level."""
        return ceil_div(self.inner, size)


class TensorMap(NamedTuple):
    """The dimensions are two inner levels, the contiguous one first, then their outer levels, then the batch."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second dimension on

    def words(self) -> tuple[int, ...]:
        return (*self.extents, *(stride // _ALIGNMENT for stride in self.strides))


class TmaOperand(NamedTuple):
    map: TensorMap
    along_k: bool
    packed: bool


class Arrangement(NamedTuple):
    """The groups of `fold` are in the order in which the kernel counts them."""

    fold: Fold
    m: Nest
    n: Nest
    k: Nest  # in the elements that the kernel reads, so a split cell counts twice
    a: TmaOperand
    b: TmaOperand
    itemsize: int
    padded_depth: int  # the cells in a packed row

    @property
    def k_boxes(self) -> int:
        return self.k.boxes(BOX_BYTES // self.itemsize)

    def out_map(self) -> TensorMap | None:
        """The map of a 16-bit result, if TMA can write it."""
        if self.n.inner * 2 % _ALIGNMENT:  # a store is clipped only to whole units of 16 bytes
            return None
        fold = self.fold
        n_strides, m_strides = _strides(fold.n, "out", self.n), _strides(fold.m, "out", self.m)
        batch_stride = _batch_stride(fold.batch, "out")
        return _tensor_map(self.n, n_strides, self.m, m_strides, extent(fold.batch), batch_stride, 2)


def arrangements(fold: Fold, arithmetic: str, readable: tuple[bool, bool]) -> Iterator[Arrangement]:
    """Every way to run a product. `readable` says which operands have the right type and alignment for TMA."""
    for a_in_place, b_in_place in itertools.product(*([True, False] if ok else [False] for ok in readable)):
        m = ordered(fold.m, "a") if a_in_place else fold.m
        k = ordered(fold.k, "b" if b_in_place and not a_in_place else "a")
        found = _arrange(fold._replace(m=m, k=k), arithmetic, a_in_place, b_in_place)
        if found is not None:
            yield found


def _arrange(fold: Fold, arithmetic: str, a_in_place: bool, b_in_place: bool) -> Arrangement | None:
    itemsize = 1 if arithmetic == "int8" else 2
    depth, batches = extent(fold.k), extent(fold.batch)
    unit = SPLIT_RUN if arithmetic == "split" or depth < 512 else BOX_BYTES // itemsize
    padded_depth = ceil_div(depth, unit) * unit
    row_length = 2 * padded_depth if arithmetic == "split" else padded_depth
    sides: tuple[tuple[Tensor, Group, bool], ...] = (("a", fold.m, a_in_place), ("b", fold.n, b_in_place))
    inner = min((_nest(fold.k, tensor).inner for tensor, _, in_place in sides if in_place), default=depth)
    k = Nest(row_length, 1) if arithmetic == "split" else Nest(inner, depth // inner)

    nests, operands = [], []
    for tensor, group, in_place in sides:
        if in_place:
            rows = _nest(group, tensor)
            row_strides, k_strides = _strides(group, tensor, rows), _strides(fold.k, tensor, k)
            batch_stride = _batch_stride(fold.batch, tensor)
        else:
            rows = Nest(extent(group), 1)
            row_strides, k_strides, batch_stride = (row_length, 0), (1, k.inner), rows.inner * row_length
        found = _tensor_map(k, k_strides, rows, row_strides, batches, batch_stride, itemsize)
        along_k = found is not None
        if not along_k and itemsize == 2:  # wgmma transposes only 16-bit operands
            found = _tensor_map(rows, row_strides, k, k_strides, batches, batch_stride, itemsize)
        if found is None:
            return None
        nests.append(rows)
        operands.append(TmaOperand(found, along_k, not in_place))
    return Arrangement(fold, nests[0], nests[1], k, operands[0], operands[1], itemsize, padded_depth)


def _levels(group: Group, tensor: Tensor) -> Group:
    """A group's axes as one tensor alone sees them, with its steps in `a`."""
    return merged(Axis(axis.extent, getattr(axis, tensor), 0, 0) for axis in group) or (Axis(1, 1, 0, 0),)


def _nest(group: Group, tensor: Tensor) -> Nest:
    inner = _levels(group, tensor)[0].extent
    return Nest(inner, extent(group) // inner)


def _strides(group: Group, tensor: Tensor, nest: Nest) -> tuple[int, int] | None:
    match _levels(group, tensor):
        case [Axis(_, int(stride), _, _)]:
            return stride, stride * nest.inner
        case [Axis(nest.inner, int(inner), _, _), Axis(_, int(outer), _, _)]:
            return inner, outer
    return None


def _batch_stride(group: Group, tensor: Tensor) -> int | None:
    strides = _strides(group, tensor, Nest(extent(group), 1))
    return strides[0] if strides else None


def _tensor_map(
    fast: Nest,
    fast_strides: tuple[int, int] | None,
    slow: Nest,
    slow_strides: tuple[int, int] | None,
    batches: int,
    batch_stride: int | None,
    itemsize: int,
) -> TensorMap | None:
    if fast_strides is None or slow_strides is None or batch_stride is None or fast_strides[0] != 1:
        return None
    extents = (fast.inner, slow.inner, fast.outer, slow.outer, batches)
    steps = (slow_strides[0], fast_strides[1], slow_strides[1], batch_stride)
    strides = tuple(step * itemsize if size > 1 else _ALIGNMENT for size, step in zip(extents[1:], steps, strict=True))
    if all(0 < stride < _MAX_STRIDE and stride % _ALIGNMENT == 0 for stride in strides):
        return TensorMap(extents, strides)
    return None


def result_offsets(group: Group, nest: Nest, length: int) -> np.ndarray:
    """The offset in the result of each row or column as the kernel counts them, and -1 for padding."""
    table = np.full(length, -1, np.int64)
    boxed = table[: nest.outer * nest.boxes() * BOX_ROWS].reshape(nest.outer, -1)
    boxed[:, : nest.inner] = offsets(group, "out").reshape(nest.outer, nest.inner)
    return table


def runs_along_k(fold: Fold, tensor: Tensor) -> bool:
    """Whether an operand's nearest neighbours lie along K."""
    rows = (fold.m if tensor == "a" else fold.n) + fold.batch
    k_pitch, row_pitch = (min((pitch(axis, tensor) for axis in group), default=np.inf) for group in (fold.k, rows))
    return k_pitch <= row_pitch


def depth_offsets(arranged: Arrangement) -> tuple[np.ndarray, np.ndarray]:
    """The offsets along K in `a` and in `b`, in the order in which they are packed.

    If both are packed, any order gives the product. Where each is contiguous along a different axis of K, small
    squares of those two axes come together, so that neither is read a cell at a time.
    """
    fold = arranged.fold
    k, order = fold.k, slice(None)
    if arranged.a.packed and arranged.b.packed and k and runs_along_k(fold, "b"):
        nearest = min(range(len(k)), key=lambda i: pitch(fold.k[i], "b"))
        if not runs_along_k(fold, "a"):
            k = ordered(k, "b")
        elif nearest != 0:
            k = (k[0], k[nearest], *k[1:nearest], *k[nearest + 1 :])
            rest, y, x = np.unravel_index(np.arange(extent(k)), (extent(k[2:]), k[1].extent, k[0].extent))
            order = np.lexsort((x, y, x // _SECTOR_CELLS, y // _SECTOR_CELLS, rest))  # type: ignore[assignment]
    return offsets(k, "a")[order], offsets(k, "b")[order]


def row_tables(fold: Fold, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """An operand's rows over all batches, in the order of its memory: each one's offset, and its place when packed."""
    axes, step = [], 1
    for axis in (fold.m if tensor == "a" else fold.n) + fold.batch:
        axes.append(axis._replace(out=step))
        step *= axis.extent
    axes.sort(key=lambda axis: pitch(axis, tensor))
    return offsets(axes, tensor), offsets(axes, "out")
