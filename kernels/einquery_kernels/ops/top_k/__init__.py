"""The best cells of each row."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.top_k import launch, reference

TOP_K = Operation(reference.top_k, launch.top_k)


def top_k(backend: Backend, view: View, k: int, largest: bool) -> Computed:
    """The int64 positions of the `k` best cells along the last mode, or of all if it has fewer, best first.

    The order is SQL's total order, exact for every type. Of equal cells, the lowest position comes first.
    """
    return backend.run(TOP_K, view, k, largest)
