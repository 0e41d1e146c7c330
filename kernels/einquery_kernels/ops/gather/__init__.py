"""Reading cells at positions that another tensor holds."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.gather import launch, reference

GATHER = Operation(reference.gather, launch.gather)


def gather(backend: Backend, source: View, positions: View) -> Computed:
    """`out[c] = source[c, positions[c]]`, in the source's type.

    The int64 `positions` have the result's shape, and `source` has one more mode, last. A position past either end of
    that mode reads that end. If the mode is empty, the result holds zeros.
    """
    return backend.run(GATHER, source, positions)
