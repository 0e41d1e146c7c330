"""Find cells for appended rows: free ones, or new ones at the end of one axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery_kernels.layout import Strided
from einquery_server.tensor.delta import Delta, DoesNotFit
from einquery_server.tensor.grid import Grid, Key, Labels
from einquery_server.tensor.scatter import occurrences
from einquery_server.tensor.source import as_bits, encode
from einquery_server.tensor.spare import appended_values

_MOST_SEARCHED = 1 << 22  # cells, for a free one, beyond a few for each row


class Extension(NamedTuple):
    modes: tuple[Strided, ...]
    keys: dict[str, Key]
    cells: np.ndarray  # of each new row


class NotOutermost(Exception):
    """An axis must grow whose new cells would not lie at the end of the buffers."""

    def __init__(self, axis: int) -> None:
        self.axis = axis


def extend(grid: Grid, delta: Delta) -> Extension:
    keys, positions = _labelled(grid, delta)
    bare = [axis for axis in range(len(grid.modes)) if axis not in positions]
    grown = {key.axis: len(key.labels) for key in keys.values() if key.axis is not None and key.axis in positions}
    grown = {axis: extent for axis, extent in grown.items() if extent > grid.shape[axis]}
    if len(grown) > 1:
        raise DoesNotFit
    modes = _with_extent(grid, *next(iter(grown.items()))) if grown else grid.modes
    keyed = sum((modes[axis].offsets_at(at) for axis, at in positions.items()), np.zeros(delta.count, np.int64))
    ranks = np.zeros(delta.count, np.int64) if (keyed[1:] > keyed[:-1]).all() else occurrences(keyed)
    outer = next((axis for axis in bare if _is_outermost(grid, axis) and not grown), None)
    if outer is not None:  # filling free cells would take a copy of every buffer
        inner = [modes[axis] for axis in bare if axis != outer]
        slabs, ranks = np.divmod(ranks, math.prod(mode.extent for mode in inner))
        cells = grid.cells + slabs * modes[outer].stride[0] + keyed + _offsets(inner)[ranks]
        return Extension(_with_extent(grid, outer, grid.shape[outer] + int(slabs.max()) + 1), keys, cells)
    if (cells := _free_cells(grid, keyed, ranks, _offsets([modes[axis] for axis in bare]))) is None:
        raise NotOutermost(bare[0]) if bare and not grown else DoesNotFit
    return Extension(modes, keys, cells)


def merged(labels: Labels, values: pa.Array) -> tuple[np.ndarray, Labels]:
    """The position of each value among the labels, once those that they lack have been added. Bits are compared."""
    codes, distinct = encode(values)
    places = np.full(len(distinct), -1)
    if len(distinct) and not pa.types.is_nested(values.type):
        found = pc.index_in(as_bits(labels.values), value_set=as_bits(distinct)).fill_null(-1).to_numpy()
        places[found[found >= 0]] = np.flatnonzero(found >= 0)
    fresh = np.flatnonzero(places < 0)
    places[fresh] = len(labels) + np.arange(len(fresh))
    return places[codes], followed_by(labels, distinct.take(fresh))


def followed_by(labels: Labels, values: pa.Array) -> Labels:
    return Labels(appended_values(labels.values, values)) if len(values) else labels


def _labelled(grid: Grid, delta: Delta) -> tuple[dict[str, Key], dict[int, np.ndarray]]:
    """The keys with the new rows' labels, and those rows' positions along each axis that a key decides."""
    keys, positions = dict[str, Key](), dict[int, np.ndarray]()
    for name, key in grid.keys.items():
        labels, values = key.labels, delta.new_values(name, key.labels.values.type)
        if grid.by_row:
            labels = followed_by(labels, values)
        elif pa.types.is_nested(values.type):
            raise DoesNotFit
        elif key.axis is not None and key.axis not in positions:
            positions[key.axis], labels = merged(labels, values)
        else:  # an earlier key has decided, and this one must agree
            at = np.zeros(delta.count, np.int64) if key.axis is None else positions[key.axis]
            new, rows = np.unique(at, return_index=True)
            labels = followed_by(labels, values.take(rows[new >= len(labels)]))
            if not Labels(labels.values.take(at)).equals(Labels(values)):
                raise DoesNotFit
        keys[name] = Key(key.axis, labels)
    return keys, positions


def _is_outermost(grid: Grid, axis: int) -> bool:
    mode = grid.modes[axis]
    return len(mode.shape) == 1 and mode.stride[0] * mode.extent == grid.cells


def _with_extent(grid: Grid, axis: int, extent: int) -> tuple[Strided, ...]:
    if not _is_outermost(grid, axis):
        raise NotOutermost(axis)
    return *grid.modes[:axis], Strided((extent,), grid.modes[axis].stride), *grid.modes[axis + 1 :]


def _offsets(modes: list[Strided]) -> np.ndarray:
    """Of the cells of some axes, in row-major order."""
    return np.ravel(sum(np.ix_(*(mode.offsets() for mode in modes))))


def _free_cells(grid: Grid, keyed: np.ndarray, ranks: np.ndarray, spread: np.ndarray) -> np.ndarray | None:
    """For each row, the rank-th cell that no row has, of those at `spread` from the offset that its keys give."""
    if ranks.max() >= len(spread):
        return None
    cells, old = keyed + spread[ranks], np.flatnonzero(keyed < grid.cells)
    if not len(old):
        return np.asarray(cells)
    groups, group = np.unique(keyed[old], return_inverse=True)
    if grid.present is None or len(groups) * len(spread) > 4 * len(old) + _MOST_SEARCHED:
        return None
    candidates = np.add.outer(groups, spread)
    counts = (free := ~grid.present.data[candidates]).sum(1)
    if (ranks[old] >= counts[group]).any():
        return None
    cells[old] = candidates[free][(np.cumsum(counts) - counts)[group] + ranks[old]]
    return np.asarray(cells)
