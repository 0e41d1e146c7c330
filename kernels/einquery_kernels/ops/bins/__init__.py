"""Reductions into bins that another tensor chooses: histograms, and groups by a computed key."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.bins import launch, reference

BINS = Operation(reference.reduce_bins, launch.reduce_bins)


def reduce_bins(backend: Backend, reduction: Reduction, values: View, bins: View, kept: int, count: int) -> Computed:
    """Reduce over all but the first `kept` modes, in float64, into a last mode of `count` bins.

    The int32 `bins` have the shape of `values`. A cell whose bin is negative, or past the last, is left out.
    """
    return backend.run(BINS, reduction, values, bins, kept, count)
