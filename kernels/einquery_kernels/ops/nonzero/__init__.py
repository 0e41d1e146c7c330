"""The positions at which a mask is true."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.nonzero import launch, reference

NONZERO = Operation(reference.nonzero, launch.nonzero)


def nonzero(backend: Backend, mask: View, capacity: int) -> Computed:
    """The first `capacity` int64 positions, ascending, at which a compact bool vector is true.

    Where there are fewer, the rest hold the vector's length. That is under 2^31, and no less than the capacity.
    """
    return backend.run(NONZERO, mask, capacity)
