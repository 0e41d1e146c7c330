"""The structure of sparse operands: entries that are grouped in rows, and views that are read through positions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.layout import Mode, Strided, View

MOST_ENTRIES = 2**31 - 2**16  # kernels count entries in 32 bits, and may look a little past the last


class Indexed(NamedTuple):
    """An input with one flat, strided mode along the entries. Entry `e` reads it at `positions[e]`, or else at `e`.

    The positions are compact int32, and each lies inside that mode.
    """

    view: View
    positions: View | None = None

    def shape(self, axis: int) -> tuple[int, ...]:
        own = self.view.shape
        return own if self.positions is None else (*own[:axis], *self.positions.shape, *own[axis + 1 :])


def flat_stride(mode: Mode) -> int:
    if not (isinstance(mode, Strided) and len(mode.stride) == 1):
        raise ValueError(f"the mode along the entries must have one stride, and {mode} does not")
    return mode.stride[0]


class Level(NamedTuple):
    """One round of a reduction in pieces. What its unfinished pieces give are the entries of the next round."""

    starts: np.ndarray  # of each piece, and then the end of the last
    targets: np.ndarray | None  # the row that each finishes, or else ~n for the n-th unfinished. None if piece = row
    unfinished: int


class Segments:
    """Row `r` holds the entries from `starts[r]` up to `starts[r + 1]`, as in the CSR format.

    It is hashed by identity, so a backend may keep what it derives from it.
    """

    def __init__(self, starts: np.ndarray) -> None:
        if starts[0] or starts[-1] > MOST_ENTRIES:
            raise ValueError(f"segments must start at 0, and hold at most {MOST_ENTRIES:,} entries")
        self.starts = starts.astype(np.int32, copy=False)
        self.rows, self.entries = len(starts) - 1, int(starts[-1])
        self.derived: dict[Any, Any] = {}  # whatever is worked out from it once, by a key

    def __reduce__(self) -> tuple[Any, ...]:
        return Segments, (self.starts,)

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.entries} entries"

    @classmethod
    def of_lengths(cls, lengths: np.ndarray) -> Segments:
        return cls(prefix_sums(lengths))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @functools.cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def most_entries(self, rows: int) -> int:
        """In any block, if the rows are cut into blocks of so many."""
        if (key := ("most", rows)) not in self.derived:
            self.derived[key] = int(np.diff(self.starts[: -1 : max(rows, 1)], append=self.entries).max(initial=0))
        return self.derived[key]  # type: ignore[no-any-return]

    def owners(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.rows, dtype=np.int32), self.lengths)

    def part(self, rows: slice) -> Segments:
        """Some neighbouring rows, with their entries counted from 0. The same rows give the same object."""
        first, stop, _ = rows.indices(self.rows)
        if stop - first == self.rows:
            return self
        if (key := ("part", first, stop)) not in self.derived:
            self.derived[key] = Segments(self.starts[first : stop + 1] - self.starts[first])
        return self.derived[key]  # type: ignore[no-any-return]

    def levels(self, piece: int, yields: int = 1) -> Iterator[Level]:
        """Cut each row into pieces from its start, so that how a row is reduced depends on its length alone.

        A piece has at most `piece` entries, and `yields` so many for the next round.

        >>> [level.starts.tolist() for level in Segments(np.array([0, 1, 6])).levels(2)]
        [[0, 1, 3, 5, 6], [0, 2, 3], [0, 2]]
        """
        starts, rows = self.starts, None
        while True:
            counts = np.maximum(-(-np.diff(starts) // piece), 1)
            if not (is_long := counts > 1).any():
                yield Level(starts, rows, 0)
                return
            owners, within = ragged(counts)
            unfinished = is_long[owners]
            targets = np.where(unfinished, -np.cumsum(unfinished), owners if rows is None else rows[owners])
            cut = np.append(starts[owners] + within * piece, starts[-1])
            yield Level(cut.astype(np.int32), targets.astype(np.int32), int(counts[is_long].sum()))
            rows = np.flatnonzero(is_long).astype(np.int32) if rows is None else rows[is_long]
            starts = prefix_sums(counts[is_long] * yields).astype(np.int32)


def prefix_sums(counts: np.ndarray) -> np.ndarray:
    """0, and then each running total."""
    sums = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=sums[1:])
    return sums


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With `counts[n]` items for each `n`: the `n` of each item, and its place among those.

    >>> [part.tolist() for part in ragged(np.array([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - np.repeat(prefix_sums(counts)[:-1], counts)


def runs_within(starts: np.ndarray, most: int) -> list[slice]:
    """Runs of rows that each hold at most so many entries, or else are one row.

    >>> runs_within(np.array([0, 2, 3, 9, 10]), 3)
    [slice(0, 2, None), slice(2, 3, None), slice(3, 4, None)]
    """
    cuts = [0]
    while (first := cuts[-1]) < len(starts) - 1:
        limit = starts.dtype.type(min(int(starts[first]) + most, int(starts[-1])))
        cuts.append(max(first + 1, int(starts.searchsorted(limit, "right")) - 1))
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))
