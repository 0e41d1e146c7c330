"""Lay a grid's cells out again with one axis outermost, so that from then on it can grow along that axis."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from einquery_kernels.layout import Strided, row_major
from einquery_server import memory
from einquery_server.tensor.grid import Grid
from einquery_server.tensor.handle import Storage, Tensor
from einquery_server.tensor.placement import Placement
from einquery_server.tensor.spare import with_room


def repacked(grid: Grid, outermost: int) -> Grid:
    """The same axes in the same order, under other strides."""
    order = [outermost, *(axis for axis in range(len(grid.modes)) if axis != outermost)]
    compact = row_major([grid.shape[axis] for axis in order])
    modes = tuple(compact[order.index(axis)] for axis in range(len(order)))
    old_modes = [grid.modes[axis] for axis in order]

    def moved(storage: Storage) -> Storage:
        with memory.reserve(storage.size * storage.dtype.itemsize, "repacking a tensor"):
            cells, copy = _by_digit(storage.to_host(), old_modes, grid.cells), with_room(storage.size, storage.dtype)
            copy.reshape(cells.shape)[...] = cells
        return Storage(copy)

    dtype = np.dtype(np.int32 if grid.cells < 2**31 else np.int64)
    with memory.reserve(2 * grid.cells * dtype.itemsize, "repacking a tensor"):
        offsets = with_room(grid.cells, dtype)
        target = _by_digit(offsets, old_modes, grid.cells)
        target[...] = np.arange(grid.cells, dtype=dtype).reshape(target.shape)
        placement = Placement(offsets if grid.placement is None else offsets[grid.placement.all_cells()])
    present = grid.present and Tensor(moved(grid.present.storage), modes, grid.present.name)
    values = {
        name: own.with_storage(
            modes,
            moved(own.cells.storage),
            moved(own.valid.storage) if own.valid else None,
            present if grid.present in own.cells.zero_outside else None,
        )
        for name, own in list(grid.values.items())
    }
    return replace(grid, modes=modes, placement=placement, present=present, values=values)


def _by_digit(data: np.ndarray, modes: list[Strided], cells: int) -> np.ndarray:
    """A view with a dimension for each entry of each mode, slowest first, and a last one for a vector's elements."""
    width = len(data) // cells
    digits = [digit for mode in modes for digit in zip(mode.shape[::-1], mode.stride[::-1], strict=True)]
    strides = [stride * width * data.itemsize for _, stride in digits]
    return np.ndarray((*(extent for extent, _ in digits), width), data.dtype, data, 0, (*strides, data.itemsize))
