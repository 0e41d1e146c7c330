"""A sparse product, a block of rows at a time: by SciPy for sums of products, and else by sorting the pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.formula import Formula, Op, Reduction, formula_of, simplified, subformula
from einquery_kernels.layout import View
from einquery_kernels.ops.sample.reference import at_pairs, vector
from einquery_kernels.ops.segment_reduce.reference import csr, reduce_runs
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.segments import ragged, runs_within

_BLOCK_PAIRS = 1 << 18
Found = tuple[np.ndarray, np.ndarray, list[np.ndarray]]  # each row's number of cells, their columns, and their totals


def sparse_product(
    host: CpuBackend,
    pairs: Pairs,
    columns: View,
    left: Sequence[View],
    right: Sequence[View],
    totals: Sequence[tuple[Reduction, Formula]],
) -> Computed:
    out, result = host.empty((2 + len(totals), pairs.slots.entries), np.dtype(np.float64))
    if not out.size:
        return Computed(result, "numpy_sparse_product")
    planes, product = out.reshape(result.shape), _Product(pairs, vector(columns), (left, right), totals)
    planes[0], planes[1], planes[2:] = pairs.slots.owners(), -1, 0
    # SciPy clears an accumulator as wide as the matrix for each block.
    most = max(_BLOCK_PAIRS, pairs.width if product.factors is not None else 0)
    runs = runs_within(pairs.firsts[pairs.left.starts], most)

    def work(tasks: range) -> None:
        for rows in map(runs.__getitem__, tasks):
            counts, found, values = product.by_sorting(rows) if product.factors is None else product.by_scipy(rows)
            owners, within = ragged(counts)
            slots = pairs.slots.starts[rows][owners] + within
            for plane, cells in zip(planes[1:], [found, *values], strict=True):
                plane[slots] = cells

    host.workers.run(work, len(runs), 8 * pairs.count)
    return Computed(result, "numpy_sparse_product" if product.factors is None else "scipy_sparse_product")


class _Product:
    def __init__(
        self,
        pairs: Pairs,
        columns: np.ndarray,
        sides: tuple[Sequence[View], Sequence[View]],
        totals: Sequence[tuple[Reduction, Formula]],
    ) -> None:
        self._pairs, self._columns, self._sides, self._totals = pairs, columns, sides, totals
        self.factors: list[tuple[np.ndarray, Any]] | None = None  # for the pattern, and then for each total
        halves = [_factors(simplified(f), len(sides[0])) if reduction == "sum" else None for reduction, f in totals]
        if None not in halves:
            pattern = np.ones(pairs.left.entries, bool), np.ones(pairs.right.entries, bool)
            values = [[self._on_side(half, n) for n, half in enumerate(both)] for both in halves if both]
            self.factors = [(a, csr(b, columns, pairs.right.starts, pairs.width)) for a, b in [pattern, *values]]

    def by_scipy(self, rows: slice) -> Found:
        pairs, products = self._pairs, []
        starts = pairs.left.starts[rows.start : rows.stop + 1]
        entries = slice(starts[0], starts[-1])
        for weights, matrix in self.factors or ():
            products.append(csr(weights[entries], pairs.keys[entries], starts - starts[0], pairs.right.rows) @ matrix)
            products[-1].sort_indices()
        pattern, *sums = products

        def cells(matrix: Any) -> np.ndarray:
            return np.asarray(np.repeat(np.arange(len(starts) - 1), np.diff(matrix.indptr)) << 32 | matrix.indices)

        def with_zeros(matrix: Any) -> np.ndarray:
            """SciPy leaves out the cells that sum to 0."""
            values = np.zeros(pattern.nnz)
            values[slice(None) if matrix.nnz == pattern.nnz else cells(pattern).searchsorted(cells(matrix))] = (
                matrix.data
            )
            return values

        return np.diff(pattern.indptr), pattern.indices, list(map(with_zeros, sums))

    def by_sorting(self, rows: slice) -> Found:
        pairs, part = self._pairs, self._pairs.left.starts[rows.start : rows.stop + 1]
        owners, within = ragged(np.diff(pairs.firsts[part[0] : part[-1] + 1]))
        left = owners + part[0]
        right = pairs.right.starts[pairs.keys[left]] + within
        cells = np.repeat(np.arange(len(part) - 1), np.diff(pairs.firsts[part])) << 32 | self._columns[right]
        order = np.argsort(cells, kind="stable")  # which merges the sorted runs that it finds
        cells, entries = cells[order], (left[order], right[order])
        starts = np.append(np.flatnonzero(np.diff(cells, prepend=-1)), len(cells))
        values = [reduce_runs(op, at_pairs(formula, self._sides, entries), starts) for op, formula in self._totals]
        cells = cells[starts[:-1]]
        return np.bincount(cells >> 32, minlength=len(part) - 1), cells & 0xFFFFFFFF, values

    def _on_side(self, formula: Formula, side: int) -> np.ndarray:
        entries = np.arange((self._pairs.left, self._pairs.right)[side].entries)
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(at_pairs(formula, self._sides, (entries, entries)))


def _factors(formula: Formula, left_inputs: int) -> tuple[Formula, Formula] | None:
    """A formula of the left inputs and one of the right, if this one is their product."""
    op, arguments, _ = formula[-1]
    splits = [(formula, formula_of(1))]
    if op == Op.MUL:
        splits.append((subformula(formula, arguments[0]), subformula(formula, arguments[1])))
    for halves in (*splits, *(split[::-1] for split in splits)):
        sides = [{i.immediate >= left_inputs for i in half if i.op == Op.INPUT} for half in halves]
        if True not in sides[0] and False not in sides[1]:
            return halves[0], halves[1]
    return None
