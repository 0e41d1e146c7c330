"""Blocks of a selection of an attached column: where they are best cut, and which of its cells each needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from einquery_kernels.layout import Mode, Strided, Tabled
from einquery_server.runtime.bindings import Bindings
from einquery_server.runtime.blocks.layouts import Cells
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.space import Space
from einquery_server.runtime.steps import Step
from einquery_server.tensor.selection import Selection

Grains = Mapping[Step, tuple[int, ...]]
"""For each load of chunks, how many positions in a row along each of its axes lie in one chunk."""

NO_GRAINS: Grains = MappingProxyType({})


def load_grains(schedule: Schedule, bound: Bindings) -> Grains:
    stored = {load: bound.tensor(load).storage for load in schedule.chunk_loads}
    return {load: storage.grains() for load, storage in stored.items() if isinstance(storage, Selection)}


def index_grains(space: Space, grains: Grains) -> list[int]:
    """For each index of a step, the size under which two blocks would need the same chunks."""
    found = [1] * len(space.extents)
    for operand, own in zip(space.step.operands, space.operands, strict=True):
        if operand.step in grains:
            shape = operand.step.shape
            for mode, number in zip(operand.modes, own, strict=True):
                axis = next((n for n, whole in enumerate(operand.step.modes) if mode == whole and shape[n] > 1), None)
                found[number] = max(found[number], 1 if axis is None else grains[operand.step][axis])
    return found


def enclosing(cells: Cells, shape: Sequence[int]) -> tuple[list[slice], Cells]:
    """A box of a row-major array that holds all these cells, and where they lie in it.

    >>> enclosing(Cells((Strided((2,), (6,)), Strided((3,), (-1,))), 17), (4, 6))[0]
    [slice(2, 4, None), slice(3, 6, None)]
    """
    for rank in range(len(shape), 0, -1):  # a mode that runs on from one row to the next needs all of each row
        if found := _enclosing(cells, [*shape[: rank - 1], math.prod(shape[rank - 1 :])], math.prod(shape[rank:])):
            return [*found[0], *(slice(0, extent) for extent in shape[rank:])], found[1]
    return [slice(0, extent) for extent in shape], cells


def _enclosing(cells: Cells, shape: list[int], row: int) -> tuple[list[slice], Cells] | None:
    """Its last side is a whole number of rows, and is given in those."""

    def place(offsets: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(offsets, shape), -1)

    first = place(np.array(cells.offset))
    low, high, moves = first.copy(), first.copy(), []
    for mode in cells.modes:
        if isinstance(mode, Tabled):
            move = place(cells.offset + mode.table) - first
            low, high = low + move.min(0), high + move.max(0)
        else:
            last = np.array(mode.shape) - 1
            move = place(cells.offset + np.array(mode.stride) * (last > 0)) - first
            low, high = low + last @ np.minimum(move, 0), high + last @ np.maximum(move, 0)
        moves.append(move)
    if (low < 0).any() or (high >= shape).any():
        return None
    high += 1
    low[-1], high[-1] = low[-1] // row * row, -(-high[-1] // row) * row
    pitches = np.array([math.prod((high - low)[axis + 1 :]) for axis in range(len(shape))])
    modes: list[Mode] = [
        Tabled(move @ pitches) if isinstance(mode, Tabled) else Strided(mode.shape, tuple((move @ pitches).tolist()))
        for mode, move in zip(cells.modes, moves, strict=True)
    ]
    offset = int((first - low) @ pitches)
    low[-1], high[-1] = low[-1] // row, high[-1] // row
    return list(map(slice, low.tolist(), high.tolist())), Cells(tuple(modes), offset)
