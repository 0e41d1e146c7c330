"""Which entries of two sparse matrices meet in their product, and the room that it can need."""

from __future__ import annotations

from typing import Any

import numpy as np

from einquery_kernels.segments import MOST_ENTRIES, Segments, prefix_sums


class Pairs:
    """Left entry `e` meets each entry in the row `keys[e]` of the right matrix, which has `width` columns.

    A row of the result has a slot for each of its pairs, or for each column if those are fewer.
    """

    def __init__(self, left: Segments, keys: np.ndarray, right: Segments, width: int) -> None:
        self.left, self.keys, self.right, self.width = left, keys, right, width
        firsts = prefix_sums(right.starts[keys + 1] - right.starts[keys])
        if firsts[-1] > MOST_ENTRIES:
            raise ValueError(f"one product takes at most {MOST_ENTRIES:,} pairs")
        self.count = int(firsts[-1])
        self.firsts = firsts.astype(np.int32)  # the number of each left entry's first pair
        self.slots = Segments.of_lengths(np.minimum(np.diff(self.firsts[left.starts]), min(width, MOST_ENTRIES)))
        self.derived: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self.left, self.keys, self.right, self.width)

    def __str__(self) -> str:
        return f"{self.count} pairs"

    @property
    def nbytes(self) -> int:
        """With the tables that a GPU's launch code derives from it."""
        return 24 * self.left.entries + 16 * self.left.rows
