"""Some cells of the product of two sparse matrices, in any semiring, with no work on the others."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.masked_product import launch, reference
from einquery_kernels.ops.masked_product.cells import Cells

MASKED_PRODUCT = Operation(reference.masked_product, launch.masked_product)


def masked_product(
    backend: Backend,
    cells: Cells,
    keys: tuple[View, View],
    left: Sequence[View],
    right: Sequence[View],
    reduction: Reduction,
    formula: Formula,
) -> Computed:
    """For each cell, a formula reduced in float64 over the pairs of its two rows' entries that have equal keys.

    Each side's keys are compact int32 of the shape (3, entries): the entries' keys, none negative; the same, sorted
    within each row; and the entry that each of those came from. The inputs are vectors with one stride, along each
    side's entries, and the formula numbers the left ones first.
    """
    return backend.run(MASKED_PRODUCT, cells, keys, left, right, reduction, formula)
