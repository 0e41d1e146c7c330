"""The best entries of each row of a sparse tensor."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.segment_top_k import launch, reference
from einquery_kernels.segments import Segments

SEGMENT_TOP_K = Operation(reference.segment_top_k, launch.segment_top_k)
MOST_KEPT = 1024  # the time is in proportion to k


def segment_top_k(backend: Backend, scores: View, tiers: View, segments: Segments, k: int, largest: bool) -> Computed:
    """For each row, the int64 positions among all entries of its best `k`, best first, and then -1 for any it lacks.

    Both inputs are compact vectors. An entry's int8 tier is 0 to leave it out, 2 to rank it by its float64 score in
    SQL's total order, and 1 or 3 to put it before or after all those, as NULLs are. The first of equals comes first.
    """
    return backend.run(SEGMENT_TOP_K, scores, tiers, segments, k, largest)
