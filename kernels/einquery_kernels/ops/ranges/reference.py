"""Ranges in NumPy. A range is one run of cells for each bit of its length, and runs of each length come by doubling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS, Tiling
from einquery_kernels.layout import Strided, View, is_broadcast
from einquery_kernels.ops.copy.reference import as_array
from einquery_kernels.ops.interpreter.reference import COMBINE
from einquery_kernels.ops.ranges.kinds import EMPTY_RANGES, RangeKind

Summaries = list[np.ndarray]  # each entry is (outer, position, inner)
_UFUNCS: dict[str, np.ufunc] = dict([*COMBINE.items(), ("product", np.multiply)])


def reduce_ranges(
    host: CpuBackend, kind: RangeKind, inputs: Sequence[View], first: View, last: View, along: int
) -> Computed:
    out, result = host.empty(first.shape, np.dtype(np.float64))
    outer, inner, length = math.prod(first.shape[:along]), math.prod(first.shape[along + 1 :]), inputs[0].shape[along]
    if not (out.size and length):
        out.fill(EMPTY_RANGES[kind][-1])
        return Computed(result, "numpy_ranges")
    shared = all(is_broadcast(mode) for end in (first, last) for n, mode in enumerate(end.modes) if n != along)

    def positions(end: View) -> np.ndarray:
        if not shared:
            return as_array(host, end).reshape(outer, -1, inner)
        return as_array(host, View(end.buffer, (Strided((1,), (0,)), end.modes[along]), end.offset))[..., np.newaxis]

    arrays = [as_array(host, view).reshape(outer, length, inner) for view in inputs]
    ends, target = [positions(first), positions(last)], out.reshape(outer, -1, inner)
    width = min(inner, max(16, BLOCK_CELLS // length))
    tiling = Tiling((outer, inner), (max(1, BLOCK_CELLS // (length * width)), width))

    def work(tasks: range) -> None:
        for rows, columns in map(tiling.block, tasks):
            block = rows, slice(None), columns
            low, high = (end if shared else end[block] for end in ends)
            start = np.clip(low, 0, length)
            cells = [np.asarray(array[block], np.float64) for array in arrays]
            target[block] = _reduced(kind, cells, start, np.maximum(np.clip(high, -1, length - 1) + 1 - start, 0))

    host.workers.run(work, tiling.count, arrays[0].size)
    return Computed(result, "numpy_ranges")


def _reduced(kind: RangeKind, runs: Summaries, start: np.ndarray, counts: np.ndarray) -> np.ndarray:
    outer, length, inner = runs[0].shape
    if kind == "comoment":
        runs = [*runs, np.zeros(runs[0].shape)]
    elif not start.any():
        return _from_start(kind, runs[0], counts)
    elif (start + counts == length).all():
        return _from_start(kind, runs[0][:, ::-1], counts)
    totals = [np.full((outer, counts.shape[1], inner), empty) for empty in EMPTY_RANGES[kind]]
    for size in (1 << bit for bit in range(int(counts.max()).bit_length())):
        if size > 1:
            runs = _merged(kind, [run[:, : -size // 2] for run in runs], [run[:, size // 2 :] for run in runs])
        taken = counts & size
        takers = np.flatnonzero(taken.any((0, 2)))
        if not len(takers):
            continue
        some = slice(takers[0], takers[-1] + 1) if len(takers) > takers[-1] - takers[0] else takers
        at, before = np.minimum(start[:, some], length - size), [total[:, some] for total in totals]
        merged = _merged(kind, before, [_take(run, at) for run in runs])
        for total, old, new in zip(totals, before, merged, strict=True):
            total[:, some] = new if taken[:, some].all() else np.where(taken[:, some], new, old)
        start = start + taken
    return totals[-1]


def _from_start(kind: RangeKind, cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    empty = np.full_like(cells[:, :1], EMPTY_RANGES[kind][0])
    return _take(_UFUNCS[kind].accumulate(np.concatenate([empty, cells], axis=1), axis=1), counts)


def _take(cells: np.ndarray, at: np.ndarray) -> np.ndarray:
    return cells.take(at.ravel(), axis=1) if at.size == at.shape[1] else np.take_along_axis(cells, at, axis=1)


def _merged(kind: RangeKind, a: Summaries, b: Summaries) -> Summaries:
    if kind != "comoment":
        return [_UFUNCS[kind](a[0], b[0])]
    count = a[0] + b[0]
    share, dx, dy = b[0] / count, b[1] - a[1], b[2] - a[2]
    both = [a[1] + dx * share, a[2] + dy * share, a[3] + b[3] + dx * dy * (a[0] * share)]
    if not (a[0].all() and b[0].all()):
        both = [np.where(b[0], np.where(a[0], new, y), x) for new, x, y in zip(both, a[1:], b[1:], strict=True)]
    return [count, *both]
