"""Order a fold's axes so that the tiled kernel reads and writes whole runs of memory.

The order within a group is free. Each tensor wants its own contiguous axis to come first, and where two of them
disagree the group starts with a short piece of one's axis and goes on along the other's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from einquery_kernels.ops.contract.fold import Axis, Fold, Group, Tensor, extent, merged, ordered, pitch
from einquery_kernels.ops.contract.operands import KernelInput, Side

# These mirror cute/tiled.py.
ALONG_K, IN_VECTORS = 1, 2
STORE_ALONG_M, STORE_ALONG_N, STORE_PAIRS = range(3)

_LONG_SUM = 1024  # past this, the time to store a tile is lost in the time to compute it


class Access(NamedTuple):
    mode: int
    run: int  # the bytes that lie together, within one tile


def arrange(fold: Fold, free: Sequence[Side], piece: int) -> tuple[Fold, int]:
    """The fold reordered, and the length of the piece of an input's axis that `m` starts with, or 1.

    An input in `free` is about to be packed to suit, so it has no say.
    """
    m, n, k, _ = fold.extents
    a, b = (None if side in free else _fastest(fold, side) for side in ("a", "b"))
    out = _fastest(fold, "out")
    rows, cut = _outer(fold.m, "a", a, out, n > k or a is None, piece if k <= _LONG_SUM else 1)
    if cut == 1 and k <= n // 4:
        rows = ordered(fold.m, "out")
    columns, _ = _outer(fold.n, "b", b, out, m > k or b is None, 1)
    if _has(fold.n, out) and k <= m // 4 and k < 64:
        columns = ordered(fold.n, "out")
    return Fold(rows, columns, _inner(fold.k, a, b, "a" if m >= n and a else "b"), fold.batch), cut


def read_access(rows: Group, fold: Fold, side: Side, operand: KernelInput, tile: tuple[int, int]) -> Access:
    """How to read an input whose tile has `tile` = (rows, terms)."""
    nearest = [pitch(group[0], side) if group else math.inf for group in (rows, fold.k)]
    along_k = nearest[1] <= nearest[0]
    group, others = (fold.k, rows + fold.batch) if along_k else (rows, fold.k + fold.batch)
    size = operand.dtype.itemsize
    vectors = operand.alignment == 16 and _in_vectors(group, others, side, 16 // size)
    run = max(_run(rows, side, tile[0]), _run(fold.k, side, tile[1]))
    return Access(ALONG_K * along_k + IN_VECTORS * vectors, run * size)


def store_access(fold: Fold, itemsize: int, plain: bool, tile: tuple[int, int], cut: int) -> Access:
    """`plain` says that the result is an unscaled float32 or float64."""
    rows = fold.m[1:] if cut > 1 else fold.m
    runs = _run(rows, "out", tile[0] // cut), _run(fold.n, "out", tile[1])
    run = max(runs) * itemsize
    if plain and runs[1] >= 8 and _in_vectors(fold.n, fold.m + fold.batch, "out", 2):
        return Access(STORE_PAIRS, run)
    along_m = cut > 1 or (runs[0], extent(fold.m)) > (runs[1], extent(fold.n))
    return Access(STORE_ALONG_M if along_m else STORE_ALONG_N, run)


def row_order(rows: int, cut: int) -> list[int]:
    """A tile's rows as they lie in the output, when `m` starts with a piece of `cut` along an input."""
    return sorted(range(rows), key=lambda row: (row % cut, row))


def _fastest(fold: Fold, tensor: Tensor) -> Axis | None:
    axes = (axis for group in fold for axis in group if getattr(axis, tensor) != 0)
    return min(axes, key=lambda axis: pitch(axis, tensor), default=None)


def _has(group: Group, axis: Axis | None) -> bool:
    return any(axis is member for member in group)


def _outer(
    group: Group, side: Side, own: Axis | None, out: Axis | None, by_output: bool, piece: int
) -> tuple[Group, int]:
    if own is None or not _has(group, own):
        return ordered(group, "out" if by_output or _has(group, out) else side), 1
    rest = [axis for axis in group if axis is not own]
    if _has(group, out) and own is not out and (cut := _divisor(own, piece)) > 1:
        low, high = _split(own, cut)
        return (low, *ordered([*rest, *high], "out")), cut
    return merged([own, *ordered(rest, "out" if by_output else side)]), 1


def _inner(group: Group, a: Axis | None, b: Axis | None, larger: Side) -> Group:
    if a is None or b is None or not (_has(group, a) and _has(group, b)):
        return ordered(group, "a" if _has(group, a) else "b" if _has(group, b) else larger)
    first, other = (a, "b") if larger == "a" else (b, "a")
    if a is b or (cut := _divisor(first, 4)) == 1:
        return ordered(group, larger)
    low, high = _split(first, cut)
    return (low, *ordered([*high, *(axis for axis in group if axis is not first)], other))  # type: ignore[arg-type]


def _divisor(axis: Axis, limit: int) -> int:
    """The longest piece, up to a limit, that an axis can be cut into evenly. Even ones keep vectors whole."""
    if not (isinstance(axis.a, int) and isinstance(axis.b, int)):
        return 1
    divisors = [size for size in range(1, limit + 1) if axis.extent % size == 0]
    return max(divisors, key=lambda size: (math.gcd(size, 4), size))


def _split(axis: Axis, size: int) -> tuple[Axis, list[Axis]]:
    high = Axis(axis.extent // size, *(step * size for step in axis[1:]))  # type: ignore[operator, arg-type]
    return axis._replace(extent=size), [high] if high.extent > 1 else []


def _in_vectors(group: Group, others: Group, tensor: Tensor, width: int) -> bool:
    """Whether every `width` positions of a group are adjacent cells, at an offset that is a multiple of `width`."""
    if not group or getattr(group[0], tensor) != 1 or group[0].extent % width:
        return False
    steps = (getattr(axis, tensor) for axis in group[1:] + others)
    return all(step % width == 0 if isinstance(step, int) else not (step.offsets() % width).any() for step in steps)


def _run(group: Group, tensor: Tensor, length: int) -> int:
    """How many adjacent cells lie among the first `length` positions of a group."""
    run, spanned = 1, 1
    for axis in group:
        if spanned >= length:
            break
        if pitch(axis, tensor) == run:
            run *= min(axis.extent, -(-length // spanned))
        spanned *= axis.extent
    return run
