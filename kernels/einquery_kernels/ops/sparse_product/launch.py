"""A sparse product on a GPU: expand the pairs, sort each row's by column, and reduce the runs of equal columns.

The pairs of one left entry are sorted already, so the sort is a few passes that merge. Each pass has a thread for each
pair, which keeps the work even whatever the rows' lengths are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import on_device
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.nonzero.launch import nonzero
from einquery_kernels.ops.sample.program import COMBINING, Family, launch_over
from einquery_kernels.ops.sample.sizes import CELLS, THREADS
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.ops.sparse_product.sizes import LOG_HINT, LOG_WAYS
from einquery_kernels.segments import Indexed, prefix_sums

_SORT, _TOTALS = "sparse_product.cute.sort", "sparse_product.cute.totals"
EXPAND, MERGE, MARK = (
    Variant(f"sparse_product_{stage}", _SORT, "i32 i32" + " i64" * 9 + " i32 i32", {"stage": stage})
    for stage in ("expand", "merge", "mark")
)
TERMS = Family.of("sparse_product_terms", "sparse_product.cute.terms", "i64 i64 i64 i32")
ROWS, FILL = (
    Variant(name, _TOTALS, "i32 i32" + " i64" * 10 + " i32" * 4, {"fills": name == "sparse_product"})
    for name in ("sparse_product_rows", "sparse_product")
)
VARIANTS = (EXPAND, MERGE, MARK, *TERMS, ROWS, FILL)


@dataclass(frozen=True, eq=False)
class _Tables:
    """The structure's arrays in one table, and the byte position of each."""

    words: np.ndarray
    positions: list[int]
    passes: int

    @classmethod
    def of(cls, pairs: Pairs) -> _Tables:
        left, firsts, slots = pairs.left, pairs.firsts, pairs.slots.starts
        arrays = [
            np.repeat(np.stack([left.starts[:-1], left.starts[1:]], 1), left.lengths, 0).ravel(),
            *(firsts, pairs.right.starts[pairs.keys] - firsts[:-1], _hints(firsts)),
            *(firsts[left.starts], slots, _hints(slots)),
        ]
        positions = 4 * prefix_sums(np.array([len(array) for array in arrays]))
        passes = -(-(left.longest - 1).bit_length() // LOG_WAYS)
        return cls(np.concatenate(arrays, dtype=np.int32), positions[:-1].tolist(), passes)


def _hints(starts: np.ndarray) -> np.ndarray:
    """The row of every so many entries, and then that of the last."""
    entries = np.append(np.arange(0, starts[-1], 1 << LOG_HINT), starts[-1] - 1)
    return starts.searchsorted(entries.astype(starts.dtype), "right") - 1


def sparse_product(
    device: CudaDevice,
    pairs: Pairs,
    columns: View,
    left: Sequence[View],
    right: Sequence[View],
    totals: Sequence[tuple[Reduction, Formula]],
) -> Computed:
    count, slots, rows = pairs.count, pairs.slots.entries, pairs.left.rows
    out = device.empty((2 + len(totals)) * slots, np.float64)
    result = View(out, row_major((2 + len(totals), slots)))
    if not slots:
        return Computed(result, "empty")
    if _Tables not in pairs.derived:
        pairs.derived[_Tables] = _Tables.of(pairs)
    tables = pairs.derived[_Tables]
    words = on_device(device, tables)
    bounds, firsts, shifts, hints, *by_row = (words.pointer + position for position in tables.positions)

    owners, marks = device.empty(count, np.int32), device.empty(count, np.bool_)
    keys, spare = device.empty(count, np.int64), device.empty(count, np.int64)
    sorting = bounds, firsts, shifts, hints, address(columns), *(each.pointer for each in (owners, keys, spare, marks))
    for variant, number in [(EXPAND, 0), *((MERGE, number) for number in range(tables.passes)), (MARK, 0)]:
        device.launch(variant, -(-count // THREADS), 0, *sorting, count, number)

    runs = nonzero(device, View(marks, row_major((count,))), count).view
    row_runs, terms = device.empty(rows + 1, np.int32), spare
    pointers = *by_row, address(runs), row_runs.pointer, keys.pointer
    device.launch(ROWS, rows // THREADS + 1, 0, *pointers, 0, 0, 0, 0, count, rows, slots, 0)
    inputs = [Indexed(view) for view in (*left, *right)]
    for number in range(max(len(totals), 1)):
        labels, values = (0, 0) if number else (out.pointer, out.pointer + 8 * slots), (0, 0)
        if totals:
            arguments = owners.pointer, shifts, terms.pointer, count
            threads = -(-count // (CELLS * THREADS)) * THREADS
            launch_over(device, TERMS, threads, arguments, totals[number][1], inputs, first_cursor=len(left))
            values = terms.pointer, out.pointer + 8 * slots * (2 + number)
        reduction = COMBINING[totals[number][0] if totals else "sum"]
        device.launch(FILL, -(-slots // THREADS), 0, *pointers, *labels, *values, count, rows, slots, reduction)
    return Computed(result, FILL.name)
