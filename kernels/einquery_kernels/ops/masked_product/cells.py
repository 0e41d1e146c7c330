"""The cells that are wanted of a sparse product, and the work that each takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from einquery_kernels.segments import Segments


class Cells:
    """Cell `n` joins the entries of the left row `rows[n]` with those of the right row `columns[n]`, on their keys.

    It takes a step for each entry of the shorter one, which is looked up in the other.
    """

    def __init__(self, left: Segments, right: Segments, rows: np.ndarray, columns: np.ndarray) -> None:
        self.left, self.right, self.rows, self.columns = left, right, rows, columns
        lengths = left.starts[rows + 1] - left.starts[rows], right.starts[columns + 1] - right.starts[columns]
        self.walks_right = lengths[1] < lengths[0]
        self.steps = Segments.of_lengths(np.minimum(*lengths))
        self.derived: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cells, (self.left, self.right, self.rows, self.columns)

    def __str__(self) -> str:
        return f"{len(self.rows)} cells"

    def part(self, cells: slice) -> Cells:
        """The same cells give the same object."""
        if (key := cells.indices(len(self.rows))) not in self.derived:
            self.derived[key] = Cells(self.left, self.right, self.rows[cells], self.columns[cells])
        return self.derived[key]  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        """With the tables that a GPU's launch code derives from it."""
        return 36 * len(self.rows) + self.steps.entries
