"""Inverses of permutations, which take values from sorted order back to their rows."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.invert import launch, reference

INVERT = Operation(reference.invert, launch.invert)


def invert(backend: Backend, permutations: View, along: int) -> Computed:
    """`out[..., permutations[..., p, ...], ...] = p`. Each int64 line of the mode `along` has every position."""
    return backend.run(INVERT, permutations, along)
