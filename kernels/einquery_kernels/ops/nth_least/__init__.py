"""Order statistics of each row, from which quantiles are made."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.nth_least import launch, reference

NTH_LEAST = Operation(reference.nth_least, launch.nth_least)


def nth_least(backend: Backend, values: View, ranks: View) -> Computed:
    """The cells that would be at `rank` and at `rank + 1` if each row were sorted, as float64 along a last mode.

    The `values` have the int64 `ranks`' modes and then the row, which must not be empty. Ranks
    count from 0, and one past either end of the row reads that end. NaN is the greatest value.
    """
    return backend.run(NTH_LEAST, values, ranks)
