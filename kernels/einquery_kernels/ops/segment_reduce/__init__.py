"""Sums, minima and maxima over the rows of a sparse tensor. Its product with a dense one is such a sum."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.ops.segment_reduce import launch, reference
from einquery_kernels.segments import Indexed, Segments

SEGMENT_REDUCE = Operation(reference.segment_reduce, launch.segment_reduce)


def segment_reduce(
    backend: Backend, reduction: Reduction, formula: Formula, inputs: Sequence[Indexed], axis: int, segments: Segments
) -> Computed:
    """Reduce a formula over each row's entries, in float64. In the result, the mode `axis` runs along the rows.

    A sum starts from +0, a minimum from NaN and a maximum from -inf. On one backend, rows with the same terms in the
    same order get the same bits: wherever they lie, whatever the other modes are, and in a sparse product too.
    """
    return backend.run(SEGMENT_REDUCE, reduction, formula, inputs, axis, segments)
