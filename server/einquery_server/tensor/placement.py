"""Which cell of a grid each row of its table lies in, as rows come and go."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from einquery_server import memory
from einquery_server.tensor.spare import appended


def _no_rows() -> np.ndarray:
    return np.empty(0, np.int32)


@dataclass(frozen=True)
class Placement:
    """It numbers every row that the grid has ever held, in the table's order, so a change costs only its own size."""

    offsets: np.ndarray = field(default_factory=_no_rows)  # of the cells of those that follow the first `in_place`
    in_place: int = 0  # so many come first, whose offsets are their own numbers
    deleted: np.ndarray = field(default_factory=_no_rows)  # the numbers of those that the table has lost, ascending

    @property
    def is_trivial(self) -> bool:
        return not (len(self.offsets) or len(self.deleted))

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.deleted.nbytes

    def cells_of(self, rows: np.ndarray) -> np.ndarray:
        """The offsets of rows, given their numbers in the table as it is now."""
        cells = skipping(rows, self.deleted)
        moved = cells >= self.in_place
        cells[moved] = self.offsets[cells[moved] - self.in_place]
        return cells

    def all_cells(self) -> np.ndarray:
        if not (self.in_place or len(self.deleted)):
            return self.offsets
        memory.expect(17 * (self.in_place + len(self.offsets)), "placing rows in a grid")
        return np.delete(np.concatenate([np.arange(self.in_place), self.offsets]), self.deleted)

    def without(self, rows: np.ndarray) -> Placement:
        return replace(self, deleted=np.union1d(self.deleted, skipping(rows, self.deleted))) if len(rows) else self

    def followed_by(self, cells: np.ndarray) -> Placement:
        if not len(self.offsets) and np.array_equal(cells, np.arange(self.in_place, self.in_place + len(cells))):
            return replace(self, in_place=self.in_place + len(cells))
        dtype = np.promote_types(self.offsets.dtype, np.int32 if cells.max(initial=0) < 2**31 else np.int64)
        return replace(self, offsets=appended(self.offsets.astype(dtype, copy=False), cells.astype(dtype)))


def skipping(numbers: np.ndarray, deleted: np.ndarray) -> np.ndarray:
    """The numbers that rows had before others were deleted. Those are ascending.

    >>> skipping(np.array([0, 1, 2]), np.array([1, 2, 4])).tolist()
    [0, 3, 5]
    """
    return numbers + np.searchsorted(deleted - np.arange(len(deleted)), numbers, "right")
