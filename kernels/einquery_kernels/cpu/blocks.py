"""Cutting an index space into blocks, reading a view's part of one, and sharing blocks among threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from einquery_kernels.axes import Axis, Step, distance, varies
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.host import CORES
from einquery_kernels.layout import View

Block = tuple[slice, ...]

BLOCK_CELLS = 1 << 16  # a few float64 temporaries fit in L2, and a NumPy call outlasts a handover of the GIL
_LINE_CELLS = 64
_SHORT_CELLS = 16
_ALL = slice(None)


def part_of(array: np.ndarray, block: Block) -> np.ndarray:
    """A view, even of an array with no axes."""
    return array[block] if block else array


class Reader:
    """Reads blocks of one view. Axes along which the view is constant come back with extent 1."""

    def __init__(self, view: View, extents: Sequence[int], steps: Sequence[Step]) -> None:
        flat = cells_of(view.buffer)
        self.varying = tuple(varies(step) for step in steps)
        self.tables = {number: step for number, step in enumerate(steps) if isinstance(step, np.ndarray)}
        shape = [extent if moves else 1 for extent, moves in zip(extents, self.varying, strict=True)]
        strides = [0 if isinstance(step, np.ndarray) else step * flat.itemsize for step in steps]
        offset = view.offset
        if self.tables:
            # One more axis, in front, spans every sum of the tables' offsets, so one index gathers them all.
            self._low = sum(int(table.min()) for table in self.tables.values())
            high = sum(int(table.max()) for table in self.tables.values())
            shape = [high - self._low + 1, *(n for number, n in enumerate(shape) if number not in self.tables)]
            strides = [flat.itemsize, *(n for number, n in enumerate(strides) if number not in self.tables)]
            offset += self._low
        self.array = np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, strides)

    def read(self, block: Block) -> np.ndarray:
        index = [part if moves else _ALL for part, moves in zip(block, self.varying, strict=True)]
        if not self.tables:
            return part_of(self.array, tuple(index))
        offsets: Any = -self._low
        for number, table in self.tables.items():
            offsets = np.add.outer(offsets, table[block[number]])
        rest = [part for number, part in enumerate(index) if number not in self.tables]
        return np.moveaxis(self.array[(offsets, *rest)], range(len(self.tables)), list(self.tables))


def readers(views: Sequence[View], axes: Sequence[Axis]) -> list[Reader]:
    extents = [axis.extent for axis in axes]
    return [Reader(view, extents, [axis.steps[number] for axis in axes]) for number, view in enumerate(views)]


def block_shape(axes: Sequence[Axis], whole: int = 0) -> list[int]:
    """About BLOCK_CELLS cells that are close in memory, with the last `whole` axes uncut."""
    extents = [axis.extent for axis in axes]
    if math.prod(extents) <= BLOCK_CELLS:
        return extents
    shape = [1] * (len(axes) - whole) + extents[len(axes) - whole :]

    def grow(number: int, limit: int) -> None:
        room = BLOCK_CELLS * shape[number] // math.prod(shape)
        shape[number] = max(shape[number], min(extents[number], limit, room))

    views = sorted(zip(*(axis.steps for axis in axes), strict=True), key=lambda steps: -_cells(extents, steps))
    orders = [sorted(range(len(axes)), key=[distance(step) for step in steps].__getitem__) for steps in views]
    for order in orders:
        grow(order[0], _LINE_CELLS)
    for number in orders[0]:
        grow(number, BLOCK_CELLS)
    return shape


def short_axis(axes: Sequence[Axis]) -> int | None:
    """The axis that is fastest in the largest view, if it is short and the space is not."""
    extents = [axis.extent for axis in axes]
    if min(extents, default=1) > _SHORT_CELLS or math.prod(extents) < 4096:
        return None
    steps = max(zip(*(axis.steps for axis in axes), strict=True), key=lambda steps: _cells(extents, steps))
    fastest = min(range(len(axes)), key=lambda number: distance(steps[number]))
    return fastest if extents[fastest] <= _SHORT_CELLS else None


class Tiling:
    """The blocks of a space in row-major order, made on demand: there may be billions."""

    def __init__(self, extents: Sequence[int], shape: Sequence[int]) -> None:
        self._cuts = [(-(-extent // size), size, extent) for extent, size in zip(extents, shape, strict=True)][::-1]
        self.count = math.prod(cut[0] for cut in self._cuts)

    def block(self, number: int) -> Block:
        parts = []
        for count, size, extent in self._cuts:
            number, position = divmod(number, count)
            parts.append(slice(position * size, min(extent, (position + 1) * size)))
        return tuple(parts[::-1])


class Workers:
    """NumPy releases the GIL inside its loops, so plain threads scale. Results never depend on their number."""

    def __init__(self) -> None:
        self._threads = min(CORES, 8)
        self._pool = ThreadPoolExecutor(self._threads, "einquery-cpu")

    def run(self, work: Callable[[range], None], count: int, cells: int) -> None:
        """Call `work` on runs of tasks that together make `range(count)`, with float warnings off."""

        def quietly(tasks: range) -> None:
            with np.errstate(all="ignore"):
                work(tasks)

        threads = min(self._threads, count, cells // (4 * BLOCK_CELLS))
        if threads < 2:
            return quietly(range(count))
        first, *others = itertools.starmap(range, itertools.pairwise(count * n // threads for n in range(threads + 1)))
        futures = [self._pool.submit(quietly, tasks) for tasks in others]
        try:
            quietly(first)
            for future, tasks in zip(futures, others, strict=True):
                if future.cancel():  # the pool is busy with another request
                    quietly(tasks)
                else:
                    future.result()
        finally:
            wait([future for future in futures if not future.cancel()])

    def close(self) -> None:
        self._pool.shutdown()


def _cells(extents: Sequence[int], steps: Sequence[Step]) -> int:
    return math.prod(extent for extent, step in zip(extents, steps, strict=True) if varies(step))
