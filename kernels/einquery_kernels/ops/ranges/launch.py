"""Ranges on a GPU. Each line gets a tree of the summaries of pairs, a level a launch, and each range walks up that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Mode, View, is_compact, row_major
from einquery_kernels.ops.copy.launch import copy
from einquery_kernels.ops.ranges.kinds import EMPTY_RANGES, RUN, THREADS, RangeKind

_LINES = "i32 i32 i64 i32 i64 i64 i64" + " i64 i32" * 3
BUILD = Variant("ranges_build", "ranges.cute.tree", f"{_LINES} i64 i64 i64", {"stage": "build"})
WALK = Variant("ranges", "ranges.cute.tree", f"{_LINES} i64{' i32' * 4}{' i64' * 6}", {"stage": "walk"})
VARIANTS = (BUILD, WALK)

_READ_IN_PLACE = (np.float64, np.float32, np.bool_)
_NEIGHBOURS = 32  # lines whose ranges are taken side by side, so that later ranges find their nodes in the cache


@dataclass(frozen=True, eq=False)
class _Ends:
    words: np.ndarray
    terms: tuple[int, ...]


def reduce_ranges(
    device: CudaDevice, kind: RangeKind, inputs: Sequence[View], first: View, last: View, along: int
) -> Computed:
    shape, length = first.shape, inputs[0].shape[along]
    outer, inner = math.prod(shape[:along]), math.prod(shape[along + 1 :])
    out = device.empty(math.prod(shape), np.float64)
    if not out.size:
        return Computed(View(out, row_major(shape)), "empty")
    leaves = {view: _in_lines(device, view) for view in inputs}
    tree = device.empty(len(EMPTY_RANGES[kind]) * outer * length * inner, np.float64)
    sources = [number for view in [*inputs] * 3 for number in (address(leaves[view]), leaves[view].dtype.itemsize)]
    lines = ([*EMPTY_RANGES].index(kind), tree.pointer, length, inner, *sources[:6])
    below, start, nodes = -1, 0, length // 2
    while nodes:
        threads = outer * -(-nodes // RUN) * inner
        device.launch(BUILD, -(-threads // THREADS), 0, threads, *lines, below, start, nodes)
        below, start, nodes = start, start + nodes, nodes // 2
    plan, width = _plan(along, first.modes, last.modes), min(inner, _NEIGHBOURS)
    words, strips = on_device(device, plan), -(-inner // width)
    threads = outer * strips * -(-shape[along] // RUN) * width
    ends = (words.pointer, *plan.terms, address(first), address(last))
    device.launch(WALK, -(-threads // THREADS), 0, threads, *lines, *ends, out.pointer, shape[along], width, strips)
    return Computed(View(out, row_major(shape)), WALK.name)


def _in_lines(device: CudaDevice, view: View) -> View:
    dtype = view.dtype if view.dtype.type in _READ_IN_PLACE else np.dtype(np.float64)
    return view if is_compact(view) and dtype == view.dtype else copy(device, view, dtype).view


@cached_plan
def _plan(along: int, *ends: tuple[Mode, ...]) -> _Ends:
    """For each end, the terms of a line and those of a range along it."""
    words, parts = (
        Words(),
        (modes for end in ends for modes in (end[:along] + end[along + 1 :], end[along : along + 1])),
    )
    terms = [words.add_terms(((extent, step) for extent, (step,) in common_axes([modes])[::-1]), 8) for modes in parts]
    return _Ends(words.array(), tuple(terms))
