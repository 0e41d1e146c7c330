"""A masked product on a GPU. A thread takes one piece of a cell's steps, and `segment_reduce` joins the pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import on_device
from einquery_kernels.formula import IDENTITY, Formula, Reduction
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.sample.program import COMBINING, Family, launch_over
from einquery_kernels.ops.segment_reduce.launch import Round, run_rounds
from einquery_kernels.ops.segment_reduce.sizes import PIECE
from einquery_kernels.segments import Indexed, ragged

INTERSECT = Family.of("masked_product", "masked_product.cute.intersect", "i64 " * 8 + "i32 i32")
VARIANTS = tuple(INTERSECT)


@dataclass(frozen=True, eq=False)
class _Pieces:
    """Four words for each piece, as the kernel describes them, and then the pieces' targets."""

    words: np.ndarray
    count: int
    unfinished: int
    rounds: list[Round]

    @classmethod
    def of(cls, cells: Cells) -> _Pieces:
        first, *others = cells.steps.levels(PIECE)
        owners, within = ragged(np.maximum(-(-cells.steps.lengths // PIECE), 1))
        flipped, rows, columns = cells.walks_right[owners], cells.rows[owners], cells.columns[owners]
        left, right = cells.left.starts, cells.right.starts
        described = [
            np.where(flipped, right[columns], left[rows]) + within * PIECE,
            2 * np.diff(first.starts) + flipped,
            *(np.where(flipped, left[rows + n], right[columns + n]) for n in range(2)),
        ]
        targets = owners if first.targets is None else first.targets
        words = np.concatenate([np.stack(described, 1, dtype=np.int32).ravel(), targets], dtype=np.int32)
        return cls(words, len(owners), first.unfinished, list(map(Round.of, others)))


def masked_product(
    device: CudaDevice,
    cells: Cells,
    keys: tuple[View, View],
    left: Sequence[View],
    right: Sequence[View],
    reduction: Reduction,
    formula: Formula,
) -> Computed:
    shape = (cells.steps.rows,)
    out = device.empty(shape[0], np.float64)
    if not out.size:
        return Computed(View(out, row_major(shape)), "empty")
    if _Pieces not in cells.derived:
        cells.derived[_Pieces] = _Pieces.of(cells)
    pieces = cells.derived[_Pieces]
    words, partials = on_device(device, pieces), device.empty(pieces.unfinished, np.float64)
    pointers = out.pointer, partials.pointer, words.pointer, words.pointer + 16 * pieces.count, *map(address, keys)
    arguments = *pointers, cells.left.entries, cells.right.entries, pieces.count, COMBINING[reduction]
    inputs = [Indexed(view) for view in (*left, *right)]
    kernel = launch_over(device, INTERSECT, pieces.count, arguments, formula, inputs, first_cursor=len(left))
    run_rounds(
        device, pieces.rounds, reduction, IDENTITY, [Indexed(View(partials, row_major([partials.size])))], 0, out, shape
    )
    return Computed(View(out, row_major(shape)), kernel)
