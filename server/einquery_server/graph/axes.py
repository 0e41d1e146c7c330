"""Named axes, and positions that are functions of them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from einquery_server import memory
from einquery_server.graph.declined import NoRoom

T = TypeVar("T")
_interned: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()


def intern(key: Hashable, made: T) -> T:
    """The living object that was made for this key before, or else this one."""
    return _interned.setdefault(key, made)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    extent: int
    compressed: bool = False  # it runs along the entries of a sparse table, whose keys are positions over it

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self,)

    @property
    def table(self) -> np.ndarray:
        memory.expect(_LINE_CELL_BYTES * self.extent, "planning")
        return np.arange(self.extent)


@dataclass(frozen=True, eq=False)
class Index:
    """A position that is a function of some axes: `table` has one dimension for each."""

    axes: tuple[Axis, ...]
    table: np.ndarray


Position = Axis | Index
MAX_HOST_CELLS = 1 << 26
HOST_CELL_BYTES = 144  # of all the temporaries that a rule makes for one cell of a table of positions
_LINE_CELL_BYTES = 40  # and of those that a mask or an offset is computed with
LONGEST_COMPARED = 1 << 17
FIRST = Index((), np.zeros((), np.int64))


def extents(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def cells(axes: Iterable[Axis]) -> int:
    return math.prod(extents(axes))


def tabulable(axes: Sequence[Axis]) -> Sequence[Axis]:
    """The same axes, if planning can afford a position for each of their cells."""
    if cells(axes) > MAX_HOST_CELLS and not (len(axes) == 1 and axes[0].compressed):
        raise NoRoom(f"its keys would take a table of {cells(axes):,} positions; store an input in a table first")
    memory.expect(_LINE_CELL_BYTES * cells(axes), "planning")
    return axes


def unravel(numbers: np.ndarray, axes: Iterable[Axis]) -> list[np.ndarray]:
    """Each axis's position in the cells with these row-major numbers.

    Given a long array whose last extent is 1, `np.unravel_index` of NumPy 2.4 is wrong past its first 8,193 entries.
    """
    return [part.reshape(numbers.shape) for part in np.unravel_index(numbers.ravel(), extents(axes))]


def union(groups: Iterable[Iterable[Axis]]) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def tied(items: Iterable[tuple[Sequence[Axis], T]]) -> list[tuple[tuple[Axis, ...], list[T]]]:
    """Items, each given with its axes, grouped so that no two groups have an axis in common."""
    groups: list[tuple[tuple[Axis, ...], list[T]]] = []
    for axes, item in items:
        touching = [group for group in groups if set(group[0]) & set(axes)]
        groups = [group for group in groups if not set(group[0]) & set(axes)]
        earlier = [other for _, others in touching for other in others]
        groups.append((union([*(own for own, _ in touching), axes]), [*earlier, item]))
    return groups


def spread(table: np.ndarray, own: Sequence[Axis], axes: Sequence[Axis]) -> np.ndarray:
    """An array over its `own` axes, arranged to broadcast over `axes`."""
    ordered = np.transpose(table, sorted(range(len(own)), key=lambda n: axes.index(own[n])))
    return ordered.reshape([axis.extent if axis in own else 1 for axis in axes])


def table_over(position: Position, axes: Sequence[Axis]) -> np.ndarray:
    return np.broadcast_to(spread(position.table, position.axes, axes), extents(axes))


def index(axes: Sequence[Axis], table: np.ndarray) -> Index:
    """The position that a table gives, less the axes that it does not vary along."""
    table, kept = np.asarray(table), list(axes)
    for n in reversed(range(len(kept))):
        if table.size and (table == (first := table.take([0], n))).all():
            table = first.squeeze(n)
            del kept[n]
    return shared_index(tuple(kept), table)


def shared_index(axes: tuple[Axis, ...], table: np.ndarray) -> Index:
    """Interned, so that terms which reach equal positions by different routes are still the same term."""
    return intern((Index, *map(id, axes), content(table)), Index(axes, table))


def content(array: np.ndarray) -> Hashable:
    """A key that is equal for equal arrays. One that is too long to compare is known by its identity."""
    if array.size > LONGEST_COMPARED:
        return id(array)
    return array.shape, array.dtype.str, array.tobytes()
