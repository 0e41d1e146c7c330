"""Reductions into bins on a GPU. Each warp fills bins of its own from a segment of a row, which are then merged."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes, distance
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.encoding import read_as_float
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, Reduction
from einquery_kernels.layout import Mode, View, row_major
from einquery_kernels.ops.reduce.launch import reduce

_WARPS = 8  # in a block
BINS = Variant("bins", "bins.cute.bins", "i32 i32" + " i64" * 9 + " i32" * 7, {"threads": 32 * _WARPS})
VARIANTS = (BINS,)

_WARPS_PER_SM = 128
_SHORTEST_SPAN = 256


@dataclass(frozen=True, eq=False)
class _Terms:
    words: np.ndarray
    terms: tuple[int, ...]  # of a row's values and bins, and then of a position's


def reduce_bins(device: CudaDevice, reduction: Reduction, values: View, bins: View, kept: int, count: int) -> Computed:
    rows, length = math.prod(values.shape[:kept]), math.prod(values.shape[kept:])
    modes = row_major((*values.shape[:kept], count))
    if not rows * length * count:
        return Computed(View(device.upload(np.full(rows * count, EMPTY_REDUCTIONS[reduction])), modes), "empty")
    wanted = max(1, device.sm_count * _WARPS_PER_SM // rows)
    span = -(-max(_SHORTEST_SPAN, 2 * count, -(-length // wanted)) // 32) * 32
    segments, plan = -(-length // span), _plan(values.modes, bins.modes, kept, values.dtype.itemsize)
    out, words = device.empty(segments * rows * count, np.float64), on_device(device, plan)
    pointers = words.pointer, address(values), address(bins), out.pointer
    kinds = [*EMPTY_REDUCTIONS].index(reduction), values.dtype.itemsize.bit_length() - 1, read_as_float(values.dtype)
    sizes = rows * segments, rows, length, span, count
    device.launch(BINS, -(-rows * segments // _WARPS), 0, *pointers, *sizes, *plan.terms, *kinds)
    if segments > 1:
        partials = View(out, row_major((segments, rows * count))[::-1])
        return Computed(View(reduce(device, reduction, IDENTITY, [partials], 1).view.buffer, modes), BINS.name)
    return Computed(View(out, modes), BINS.name)


@cached_plan
def _plan(values: tuple[Mode, ...], bins: tuple[Mode, ...], kept: int, itemsize: int) -> _Terms:
    words, rows = Words(), common_axes([values[:kept], bins[:kept]])[::-1]
    cells = sorted(common_axes([values[kept:], bins[kept:]]), key=lambda axis: distance(axis.steps[1]))
    terms = [
        words.add_terms(((axis.extent, axis.steps[view]) for axis in axes), size)
        for axes in (rows, cells)
        for view, size in enumerate((itemsize, 4))
    ]
    return _Terms(words.array(), tuple(terms))
