"""Reductions of ranges along one mode: the frames of running and moving windows."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.ranges import launch, reference
from einquery_kernels.ops.ranges.kinds import RangeKind

RANGES = Operation(reference.reduce_ranges, launch.reduce_ranges)


def reduce_ranges(
    backend: Backend, kind: RangeKind, inputs: Sequence[View], first: View, last: View, along: int
) -> Computed:
    """For each cell of the int64 `first` and `last`, reduce the positions from one to the other of the mode `along`.

    The inputs have those views' other modes. A range is cut to the positions that there are, and may be empty. Nothing
    is ever subtracted, so no cell outside a range affects its float64 result.

    A "comoment" has the inputs `(counted, x, y)`, of which the first is 0 or 1. It is the sum of `(x - mean of x) *
    (y - mean of y)` over the cells that are counted, and is exactly 0 if either is constant. The rest have one input.
    """
    return backend.run(RANGES, kind, inputs, first, last, along)
