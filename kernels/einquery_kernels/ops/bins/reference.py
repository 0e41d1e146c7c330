"""Reductions into bins in NumPy, a block at a time and in order."""

from __future__ import annotations

import math

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import Tiling, block_shape, readers
from einquery_kernels.formula import EMPTY_REDUCTIONS, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.reference import COMBINE


def reduce_bins(host: CpuBackend, reduction: Reduction, values: View, bins: View, kept: int, count: int) -> Computed:
    rows = math.prod(values.shape[:kept])
    out, result = host.empty((*values.shape[:kept], count), np.dtype(np.float64))
    totals = np.full((rows, count + 1), EMPTY_REDUCTIONS[reduction])  # the last bin takes what is left out
    if 0 not in values.shape:
        outer, inner = (common_axes([values.modes[part], bins.modes[part]]) for part in np.s_[:kept, kept:])
        extents, (cells, chosen) = [axis.extent for axis in outer + inner], readers([values, bins], outer + inner)
        firsts = (np.arange(rows) * (count + 1)).reshape(*extents[: len(outer)], *[1] * len(inner), 1)[..., 0]
        tiling = Tiling(extents, block_shape(outer + inner))
        with np.errstate(all="ignore"):
            for block in map(tiling.block, range(tiling.count)):
                places = firsts[block[: len(outer)]] + np.minimum(chosen.read(block).view(np.uint32), count)
                terms, shape = np.asarray(cells.read(block), np.float64), [part.stop - part.start for part in block]
                flat = np.broadcast_to(places, shape).ravel(), np.broadcast_to(terms, shape).ravel()
                COMBINE[reduction].at(totals.ravel(), *flat)
    out.reshape(rows, count)[...] = totals[:, :count]
    return Computed(result, "numpy_bins")
