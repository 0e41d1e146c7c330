"""A formula at entries in NumPy, a block of entries and columns at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.axes import Step, common_axes
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS, Block, Reader
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.formula import EMPTY_REDUCTIONS, Formula, Reduction, simplified
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.reference import COMBINE, Evaluator
from einquery_kernels.segments import Indexed, flat_stride


class EntryReader(Reader):
    """Reads blocks of (entries, columns). All modes of the view but `axis` count as its columns, row-major."""

    def __init__(self, view: View, axis: int, positions: np.ndarray | None) -> None:
        columns = view.modes[:axis] + view.modes[axis + 1 :]
        axes = common_axes([columns])
        step: Step = axes[0].steps[0] if axes else 0
        if len(axes) > 1:
            step = np.ravel(sum(np.ix_(*(mode.offsets() for mode in columns))))
        extents = view.shape[axis], math.prod(mode.extent for mode in columns)
        super().__init__(view, extents, (flat_stride(view.modes[axis]), step))
        self.positions = positions if self.varying[0] else None

    def read(self, block: Block) -> np.ndarray:
        if self.positions is None:
            return super().read(block)
        rows = self.positions[block[0]]
        if self.tables:
            return self.array[self.tables[1][block[1]] - self._low, rows[:, np.newaxis]]
        cells = self.array[:, block[1]] if self.varying[1] else self.array
        return cells.take(rows, 0) if cells.flags.c_contiguous else cells[rows]  # `take` would copy all the cells


def entry_readers(inputs: Sequence[Indexed], axis: int) -> list[EntryReader]:
    return [EntryReader(view, axis, None if positions is None else vector(positions)) for view, positions in inputs]


def vector(view: View) -> np.ndarray:
    """The cells of a compact view, flat."""
    return cells_of(view.buffer)[view.offset :][: math.prod(view.shape)]


def at_pairs(formula: Formula, sides: Sequence[Sequence[View]], entries: Sequence[np.ndarray]) -> np.ndarray:
    """A formula over the left inputs at some entries, and then the right ones at as many."""
    readers = [EntryReader(view, 0, own) for views, own in zip(sides, entries, strict=True) for view in views]
    values = Evaluator(simplified(formula), readers)((slice(0, len(entries[0])), slice(0, 1)))
    return np.broadcast_to(np.asarray(values, np.float64).reshape(-1), len(entries[0]))


def sample(
    host: CpuBackend,
    formula: Formula,
    inputs: Sequence[Indexed],
    axis: int,
    dtype: np.dtype,
    reduction: Reduction,
    reduced: int,
) -> Computed:
    whole = inputs[0].shape(axis)
    shape = whole[: len(whole) - reduced]
    out, result = host.empty(shape, dtype)
    if 0 in whole:
        out[:] = np.full(out.size, EMPTY_REDUCTIONS[reduction])
        return Computed(result, "numpy_sample")
    formula, readers = simplified(formula), entry_readers(inputs, axis)
    target = out.reshape(-1, shape[axis], math.prod(shape[axis + 1 :]))
    depth, (leading, entries, trailing) = math.prod(whole[len(shape) :]), target.shape
    width = max(1, min(trailing, BLOCK_CELLS // depth))
    height = max(1, BLOCK_CELLS // (width * depth))
    counts = leading, -(-entries // height), -(-trailing // width)

    def work(tasks: range) -> None:
        evaluate = Evaluator(formula, readers)
        for task in tasks:
            plane, row, column = map(int, np.unravel_index(task, counts))
            part = target[plane, row * height :, column * width :][:height, :width]
            first = (plane * trailing + column * width) * depth
            block = slice(row * height, row * height + len(part)), slice(first, first + part.shape[1] * depth)
            values = np.broadcast_to(evaluate(block), (len(part), part.shape[1] * depth))
            if reduced:
                lines, start = values.reshape(*part.shape, depth), EMPTY_REDUCTIONS[reduction]
                values = COMBINE[reduction].reduce(lines, 2, np.float64, initial=start)
            np.copyto(part, values, casting="unsafe")

    host.workers.run(work, math.prod(counts), math.prod(whole))
    return Computed(result, "numpy_sample")
