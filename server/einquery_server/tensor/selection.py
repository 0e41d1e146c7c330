"""Cells that lie in the chunks of an attached table, and are put together only when a step needs them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from einquery_server import memory
from einquery_server.archives import AttachedTable, ChunkedColumn, Reading
from einquery_server.archives.reading import Chunk, WideIntegers
from einquery_server.tensor.handle import Storage
from einquery_server.tensor.host import Lossy

Line = slice | np.ndarray

UNWANTED = -1  # a position whose cells no result depends on, so that they are not read


class OpenColumn(NamedTuple):
    """A column of an attached table, as one statement reads it."""

    reading: Reading
    title: str
    table: AttachedTable
    column: ChunkedColumn


class Along(NamedTuple):
    """Where some positions along one dimension lie."""

    places: np.ndarray  # the chunks that hold any that is wanted, in order
    numbers: np.ndarray  # for each position, which of those chunks; UNWANTED if none
    within: np.ndarray  # and how far into it


class Selection(Storage):
    """A column's cells at every combination of some positions along each of its dimensions, in row-major order.

    A dimension's positions may be an array of any rank, and the selection has all of their axes. NULL is NaN, or 0 if
    it is `zero_filled`. Nothing is kept here: the chunks are what is cached.
    """

    def __init__(self, source: OpenColumn, positions: Sequence[np.ndarray], dtype: np.dtype, zero_filled: bool) -> None:
        super().__init__(np.empty(0, dtype))
        self.source, self.positions, self.zero_filled = source, positions, zero_filled
        self.shape = tuple(extent for each in positions for extent in each.shape)
        self.size = math.prod(self.shape)

    @cached_property
    def along(self) -> list[Along]:
        found = []
        for dim, positions in enumerate(each.reshape(-1) for each in self.positions):
            places, wanted = self.source.column.places(dim, positions), positions != UNWANTED
            distinct = np.flatnonzero(np.bincount(places[wanted]))
            numbers = np.where(wanted, np.searchsorted(distinct, places), UNWANTED)
            found.append(Along(distinct, numbers, positions - self.source.column.edges[dim][places]))
        return found

    @property
    def chunk_count(self) -> int:
        return math.prod(len(along.places) for along in self.along)

    def note(self) -> dict[str, Any]:
        """Count its chunks in the statement's stats, and give the column's record there."""
        return self.source.reading.choose(self.source.title, self.source.column, [each.places for each in self.along])

    def grains(self) -> tuple[int, ...]:
        """For each axis, the most positions in a row that lie in one chunk."""
        found = []
        for along, positions in zip(self.along, self.positions, strict=True):
            for axis, extent in enumerate(positions.shape):
                lines = np.moveaxis(along.numbers.reshape(positions.shape), axis, -1).reshape(-1, extent)
                starts = np.flatnonzero(np.diff(lines, prepend=UNWANTED - 1))
                lengths = np.diff(starts, append=lines.size)[lines.reshape(-1)[starts] != UNWANTED]
                found.append(int(lengths.max(initial=1)))
        return tuple(found)

    def part(self, box: Sequence[slice]) -> Selection:
        spans = iter(box)
        positions = [np.asarray(each[tuple(itertools.islice(spans, each.ndim))]) for each in self.positions]
        return Selection(self.source, positions, self.dtype, self.zero_filled)

    def chunks(self) -> Iterator[Chunk]:
        """Those that it needs, in row-major order."""
        reading, title, _, column = self.source
        try:
            yield from reading.chunks(title, column, itertools.product(*(a.places.tolist() for a in self.along)), True)
        except WideIntegers as error:
            raise Lossy(str(error)) from None

    def to_host(self) -> np.ndarray:
        return self.source.reading.run(self._gather)

    def _gather(self) -> np.ndarray:
        with memory.reserve(self.size * self.dtype.itemsize, f"reading {self.source.title}"):
            cells = np.zeros([each.size for each in self.positions], self.dtype)
            for pairs, chunk in zip(itertools.product(*map(_by_chunk, self.along)), self.chunks(), strict=True):
                part = chunk.cells[_outer([within for _, within in pairs])]
                cells[_outer([targets for targets, _ in pairs])] = (
                    np.where(part == part, part, 0) if self.zero_filled else part
                )
        return cells.reshape(-1)


def _by_chunk(along: Along) -> list[tuple[Line, Line]]:
    """For each chunk, which positions it holds, and where."""
    order = np.argsort(along.numbers, kind="stable")
    bounds = np.searchsorted(along.numbers[order], np.arange(len(along.places) + 1))
    return [(_line(order[a:b]), _line(along.within[order[a:b]])) for a, b in itertools.pairwise(bounds)]


def _line(positions: np.ndarray) -> Line:
    """A run of positions is a slice, which copies nothing."""
    return slice(positions[0], positions[-1] + 1) if (positions[1:] - positions[:-1] == 1).all() else positions


def _outer(lines: Sequence[Line]) -> tuple[Any, ...]:
    """An index for every combination of these positions."""
    if sum(isinstance(line, np.ndarray) for line in lines) < 2:
        return (*lines, ...)
    return np.ix_(*(np.r_[line] for line in lines))
