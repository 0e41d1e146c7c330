"""Sums, minima and maxima of a formula."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.reduce import launch, reference

REDUCE = Operation(reference.reduce, launch.reduce)


def reduce(backend: Backend, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
    """Reduce a formula over all but the first `kept` modes, in float64, without storing its values.

    The formula has no ROW operation. A sum starts from +0, a minimum from NaN and a maximum from -inf.
    """
    return backend.run(REDUCE, reduction, formula, inputs, kept)
