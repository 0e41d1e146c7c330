"""Reductions over segments in SciPy and NumPy. Every sum is one of SciPy's, which add a row's terms in their order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.formula import EMPTY_REDUCTIONS, Formula, Op, Reduction, formula_of, simplified, subformula
from einquery_kernels.layout import View
from einquery_kernels.ops.copy.reference import as_array
from einquery_kernels.ops.interpreter.reference import COMBINE, Evaluator
from einquery_kernels.ops.sample.reference import EntryReader, entry_readers
from einquery_kernels.segments import Indexed, Segments, runs_within

_FLOAT64 = np.dtype(np.float64)
_PRODUCT_CELLS = 1 << 18  # of a block of a product, which stores no terms


def csr(data: np.ndarray, indices: np.ndarray, starts: np.ndarray, width: int) -> Any:
    """Arrays as a SciPy matrix. They may be unsorted and have repeats."""
    from scipy.sparse import csr_array  # which takes too long to import for every server to wait for it

    return csr_array((data, indices, starts), (len(starts) - 1, width))


def reduce_runs(reduction: Reduction, terms: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Reduce the terms from each start up to the next, along the first axis. The runs cover all the terms."""
    if reduction == "sum":
        count = len(terms)
        return np.asarray(csr(np.ones(count), np.arange(count, dtype=starts.dtype), starts, count) @ terms)
    result, filled = np.full((len(starts) - 1, *terms.shape[1:]), EMPTY_REDUCTIONS[reduction]), np.diff(starts) > 0
    result[filled] = COMBINE[reduction].reduceat(terms, starts[:-1][filled])
    return result


def segment_reduce(
    host: CpuBackend, reduction: Reduction, formula: Formula, inputs: Sequence[Indexed], axis: int, segments: Segments
) -> Computed:
    own = inputs[0].view.shape
    out, result = host.empty((*own[:axis], segments.rows, *own[axis + 1 :]), _FLOAT64)
    if not (out.size and segments.entries):
        out.fill(EMPTY_REDUCTIONS[reduction])
        return Computed(result, "numpy_segments")
    target = out.reshape(-1, segments.rows, math.prod(own[axis + 1 :]))
    formula, readers, starts = simplified(formula), entry_readers(inputs, axis), segments.starts
    product = _as_product(formula, readers) if reduction == "sum" else None
    leading, _, trailing = target.shape
    if product:
        formula, reader = product[0], readers[product[1]]
        dense = _dense(host, inputs[product[1]].view, target.shape)
    runs = runs_within(starts, max(1 << 12, _PRODUCT_CELLS // trailing) if product else -(-BLOCK_CELLS // trailing))

    def work(tasks: range) -> None:
        evaluate = Evaluator(formula, readers)
        for rows in map(runs.__getitem__, tasks):
            entries, local = slice(starts[rows.start], starts[rows.stop]), starts[rows.start : rows.stop + 1]
            count, local = entries.stop - entries.start, local - entries.start
            if product:
                weights = np.broadcast_to(np.asarray(evaluate((entries, slice(0, 1))), _FLOAT64).reshape(-1), count)
                matrix = csr(
                    np.ascontiguousarray(weights), np.asarray(reader.positions)[entries], local, dense.shape[1]
                )
                for plane in range(leading):
                    target[plane, rows] = matrix @ dense[plane]
                continue
            width = max(1, min(trailing, BLOCK_CELLS // max(count, 1)))
            for plane, column in ((n, column) for n in range(leading) for column in range(0, trailing, width)):
                part, first = target[plane, rows, column : column + width], plane * trailing + column
                terms = np.asarray(evaluate((entries, slice(first, first + part.shape[1]))), _FLOAT64)
                part[...] = reduce_runs(reduction, np.broadcast_to(terms, (count, part.shape[1])), local)

    host.workers.run(work, len(runs), segments.entries * leading * trailing)
    return Computed(result, "scipy_product" if product else "numpy_segments")


def _as_product(formula: Formula, readers: Sequence[EntryReader]) -> tuple[Formula, int] | None:
    """A formula that is the same in every column, and the number of the gathered input that it multiplies."""
    op, arguments, _ = formula[-1]
    orders = [(None, -1)] if op == Op.INPUT else [arguments, arguments[::-1]] if op == Op.MUL else []
    for factor, other in orders:
        weights = formula_of(1) if factor is None else subformula(formula, factor)
        is_gathered = formula[other].op == Op.INPUT and readers[int(formula[other].immediate)].positions is not None
        if is_gathered and not any(i.op == Op.INPUT and readers[int(i.immediate)].varying[1] for i in weights):
            return weights, int(formula[other].immediate)
    return None


def _dense(host: CpuBackend, view: View, shape: tuple[int, ...]) -> np.ndarray:
    return as_array(host, view).reshape(shape[0], -1, shape[2]).astype(_FLOAT64, copy=False)
