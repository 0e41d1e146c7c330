"""A formula at the entries of a sparse tensor, over operands that are read through its keys."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.ops.sample import launch, reference
from einquery_kernels.segments import Indexed

SAMPLE = Operation(reference.sample, launch.sample)


def sample(
    backend: Backend,
    formula: Formula,
    inputs: Sequence[Indexed],
    axis: int,
    dtype: np.dtype,
    reduction: Reduction = "sum",
    reduced: int = 0,
) -> Computed:
    """A formula over inputs of one shape, whose mode `axis` runs along the entries. It has no ROW operation.

    It is reduced over the last `reduced` modes, which follow `axis`. With a product that is summed, this is a dense
    product sampled at the stored cells (SDDMM).
    """
    return backend.run(SAMPLE, formula, inputs, axis, np.dtype(dtype), reduction, reduced)
