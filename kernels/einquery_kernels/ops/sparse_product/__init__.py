"""The product of two sparse matrices (SpGEMM), in any semiring."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.sparse_product import launch, reference
from einquery_kernels.ops.sparse_product.pairs import Pairs

SPARSE_PRODUCT = Operation(reference.sparse_product, launch.sparse_product)


def sparse_product(
    backend: Backend,
    pairs: Pairs,
    columns: View,
    left: Sequence[View],
    right: Sequence[View],
    totals: Sequence[tuple[Reduction, Formula]],
) -> Computed:
    """A float64 plane over the slots for the rows, one for the columns, and one for each of the totals.

    `columns` holds the right entries' columns, as compact int32 that ascend or repeat within each row. The inputs
    are vectors with one stride, along each side's entries, and formulas number the left ones first.

    A row's cells fill its first slots, by ascending column. A cell is there if any pair reaches it, even if it sums to
    0. Its pairs are reduced in the order of their left entries. A spare slot has the column -1, and totals of 0.
    """
    return backend.run(SPARSE_PRODUCT, pairs, columns, left, right, totals)
