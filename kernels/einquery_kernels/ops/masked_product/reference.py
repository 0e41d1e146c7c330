"""A masked product in NumPy, a block of cells at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.formula import EMPTY_REDUCTIONS, Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.sample.reference import at_pairs
from einquery_kernels.ops.segment_reduce.reference import reduce_runs
from einquery_kernels.segments import prefix_sums, ragged, runs_within


def masked_product(
    host: CpuBackend,
    cells: Cells,
    keys: tuple[View, View],
    left: Sequence[View],
    right: Sequence[View],
    reduction: Reduction,
    formula: Formula,
) -> Computed:
    out, result = host.empty((cells.steps.rows,), np.dtype(np.float64))
    out.fill(EMPTY_REDUCTIONS[reduction])
    tables, sides = [host.download(view) for view in keys], ((cells.left, cells.rows), (cells.right, cells.columns))
    runs, steps = runs_within(cells.steps.starts, BLOCK_CELLS), cells.steps.lengths

    def reduce(chosen: np.ndarray, walked: int) -> None:
        (own, own_rows), (other, other_rows) = sides[walked], sides[1 - walked]
        owners, within = ragged(steps[chosen])
        entries, rows = own.starts[own_rows[chosen]][owners] + within, other_rows[chosen][owners]
        wanted, ends, (_, ordered, origins) = tables[walked][0][entries], other.starts[rows + 1], tables[1 - walked]
        first = _lower_bounds(ordered, other.starts[rows], ends, wanted)
        hits = np.flatnonzero((first < ends) & (ordered.take(first, mode="clip") == wanted))
        matches, repeat = ragged(_lower_bounds(ordered, first[hits], ends[hits], wanted[hits] + 1) - first[hits])
        if len(matches := hits[matches]):
            pair = [entries[matches], origins[first[matches] + repeat]][:: 1 - 2 * walked]
            starts = prefix_sums(np.bincount(owners[matches], minlength=len(chosen)))
            out[chosen] = reduce_runs(reduction, at_pairs(formula, (left, right), pair), starts)

    def work(tasks: range) -> None:
        for run in map(runs.__getitem__, tasks):
            for walked in range(2):
                reduce(np.flatnonzero(cells.walks_right[run] == walked) + run.start, walked)

    host.workers.run(work, len(runs), 8 * cells.steps.entries)
    return Computed(result, "numpy_masked_product")


def _lower_bounds(ordered: np.ndarray, low: np.ndarray, high: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Many binary searches at once, each in a range of its own. Those in short ranges leave early."""
    found, active = low.astype(np.int64), np.flatnonzero(low < high)
    low, high, wanted = found[active], high[active], wanted[active]
    while len(active):
        middle = (low + high) >> 1
        is_before = ordered[middle] < wanted
        low, high = np.where(is_before, middle + 1, low), np.where(is_before, high, middle)
        if not (is_open := low < high).all():
            found[active] = low
            active, low, high, wanted = (array[is_open] for array in (active, low, high, wanted))
    return found
