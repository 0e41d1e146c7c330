"""Make a later version's grid from an earlier one's, which stays as it is for whoever is reading it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from einquery_server import memory
from einquery_server.tensor.delta import Delta, DoesNotFit
from einquery_server.tensor.extend import Extension, NotOutermost, extend, followed_by, merged
from einquery_server.tensor.grid import Grid, Key, Labels, Values
from einquery_server.tensor.handle import Storage, Tensor
from einquery_server.tensor.host import one_array, storage_type, to_numbers
from einquery_server.tensor.placement import Placement
from einquery_server.tensor.repack import repacked
from einquery_server.tensor.spare import appended, joined, with_room
from einquery_server.tensor.vectors import as_matrix

_MOST_THINNING = 2  # a grid that has become this many times sparser is laid out afresh
_ROW_BYTES = 96  # of the temporaries that placing one row takes
_LEAST_GAP = 1 << 17  # elements between runs; so many are sent to a device as quickly as another copy starts
_MOST_SEARCHED = 1 << 16  # entries of a dictionary. A longer one takes values that it already has again


class Successor(NamedTuple):
    """`new` differs from `old` only in some runs of its elements, and past its end."""

    old: Storage
    new: Storage
    changed: list[slice]


class Reviser:
    """Applies one delta to the grids of one table."""

    def __init__(self, table: str, delta: Delta, max_cells: int, narrow_columns: Collection[str]) -> None:
        """`narrow_columns` may still be held as 16-bit floats."""
        self._table, self._delta, self._max_cells, self._narrow = table, delta, max_cells, narrow_columns
        self.successors: list[Successor] = []
        self._shared: dict[tuple[int, int], Storage] = {}

    def revise(self, grid: Grid) -> Grid:
        """Raises DoesNotFit."""
        if not grid.modes or (grid.is_compressed and len(grid.modes) > 1):
            raise DoesNotFit
        if grid.placement is None and grid.present is not None:  # as it was uploaded
            memory.expect(8 * grid.rows, f"placing the rows of {self._table}")
            grid = replace(grid, placement=Placement(np.flatnonzero(grid.present.data)))
        memory.expect(_ROW_BYTES * (self._delta.count + len(self._delta.deleted)), f"placing rows of {self._table}")
        try:
            return self._revised(grid)
        except NotOutermost as error:
            outermost = error.axis
        try:
            return self._revised(replace(repacked(grid, outermost), in_row_order=grid.in_row_order and not outermost))
        except NotOutermost:
            raise DoesNotFit from None

    def _revised(self, grid: Grid) -> Grid:
        delta, before = self._delta, grid.placement or Placement(in_place=grid.rows)
        kept, gone = grid.rows - len(delta.deleted), before.cells_of(delta.deleted)
        present = self._mask(grid.present, grid.cells, grid.cells, gone, np.zeros(len(gone), bool))
        thinned = replace(grid, keys=self._updated_keys(grid, before), present=None)
        thinned.present = Tensor(present, grid.modes) if present else None
        modes, keys, cells = extend(thinned, delta) if delta.count else Extension(grid.modes, thinned.keys, gone[:0])
        new = replace(grid, rows=kept + delta.count, modes=modes, keys=keys, values={}, present=None)
        new.fullest = max(grid.fullest, grid.rows / grid.cells)
        if new.cells > self._max_cells or _MOST_THINNING * new.rows < new.fullest * new.cells:
            raise DoesNotFit
        placement = before.without(delta.deleted)
        last = placement.cells_of(np.arange(max(kept - 1, 0), kept))
        new.in_row_order = grid.in_row_order and bool((np.diff(np.concatenate([last, cells])) > 0).all())
        placement = placement.followed_by(cells)
        new.placement = None if placement.is_trivial and new.rows == new.cells else placement
        if new.rows < new.cells:
            present = self._mask(thinned.present, grid.cells, new.cells, cells, np.ones(len(cells), bool), True)
            new.present = Tensor(present, modes, self._table) if present else None
        new.values = {name: self._values(name, own, grid, new, before, cells) for name, own in [*grid.values.items()]}
        return new

    def _updated_keys(self, grid: Grid, placement: Placement) -> dict[str, Key]:
        keys = dict(grid.keys)
        for name, key in keys.items():
            labels = key.labels.values
            rows, values = self._delta.updates(name, labels.type)
            if len(rows):
                if not grid.by_row:
                    raise DoesNotFit
                with memory.reserve(8 * len(labels) + 2 * labels.nbytes, f"updating {self._table}.{name}"):
                    order = np.arange(len(labels))
                    order[placement.cells_of(rows)] = len(labels) + np.arange(len(rows))
                    keys[name] = Key(key.axis, Labels(pa.concat_arrays([labels, values]).take(order)))
        return keys

    def _values(self, name: str, own: Values, old: Grid, new: Grid, placement: Placement, cells: np.ndarray) -> Values:
        delta, dtype = self._delta, own.cells.dtype
        if dtype.kind in "fV" and dtype.itemsize == 2 and name not in self._narrow:
            raise DoesNotFit
        kind = own.dictionary and own.dictionary.values.type
        rows, values = delta.updates(name, kind)
        parts = [part for part in (values, delta.new_values(name, kind)) if len(part)]
        at = np.concatenate([placement.cells_of(rows), cells])
        data, valid, dictionary = np.empty(0, dtype), np.empty(0, bool), own.dictionary
        if parts:
            data, valid, dictionary = _encoded(own, one_array(pa.chunked_array(p.cast(parts[0].type) for p in parts)))
        key = own.cells.data.ctypes.data, new.cells
        if new.placement or key not in self._shared:  # grids that read the rows in place go on sharing them
            storage = self._written(own.cells.storage, old.cells, new.cells, at, data)
            self._shared |= {} if new.placement else {key: storage}
        is_zeroed = not len(delta.deleted) and (old.present is None or old.present in own.cells.zero_outside)
        return replace(own, dictionary=dictionary).with_storage(
            new.modes,
            storage if new.placement else self._shared[key],
            self._mask(own.valid, old.cells, new.cells, at, valid),
            new.present if is_zeroed else None,
        )

    def _mask(
        self, mask: Tensor | None, old_cells: int, cells: int, at: np.ndarray, flags: np.ndarray, needed: bool = False
    ) -> Storage | None:
        """A mask that would pass every cell is made only if it is `needed`."""
        if mask is not None:
            return self._written(mask.storage, old_cells, cells, at, flags)
        if flags.all() and not needed:
            return None
        with memory.reserve(cells, f"a mask for {self._table}"):
            made = with_room(cells, np.dtype(bool))
            made[:old_cells], made[old_cells:] = True, False
            made[at] = flags
        return Storage(made)

    def _written(self, storage: Storage, old_cells: int, cells: int, at: np.ndarray, values: np.ndarray) -> Storage:
        """With these values at these offsets, the last of any that repeat, and zeros in the other new cells."""
        data, width = storage.to_host(), storage.size // old_cells
        values, inside = values.reshape(len(at), width), at < old_cells
        tail = values
        if not np.array_equal(at, np.arange(old_cells, cells)):
            with memory.reserve((cells - old_cells) * width * data.itemsize + values.nbytes, f"growing {self._table}"):
                tail = np.zeros((cells - old_cells, width), data.dtype)
                tail[at[~inside] - old_cells] = values[~inside]
        changed, last = np.unique(at[inside][::-1], return_index=True)
        values = values[inside][::-1][last]
        differs = (data.reshape(-1, width)[changed].view(np.uint8) != values.view(np.uint8)).any(1)
        changed, values = changed[differs], values[differs]
        if not (len(changed) or len(tail)):
            return storage
        data = (joined if len(changed) else appended)(data, tail.reshape(-1))
        if len(changed):
            data.reshape(-1, width)[changed] = values
        new = Storage(data)
        written = np.concatenate([tail, values]) if len(changed) else tail
        _inherit(new, storage, Storage(written.reshape(-1)), bool(len(changed)))
        self.successors.append(Successor(storage, new, _runs(changed, width)))
        return new


def _inherit(new: Storage, old: Storage, written: Storage, overwrites: bool) -> None:
    """What has been worked out of the old cells holds of the new ones, with a look at just those that were written."""
    known = vars(old)
    if "finite" in known and (old.finite or not overwrites):
        new.finite = old.finite and written.finite
    if "bounds" in known and not overwrites:
        new.bounds = min(old.bounds[0], written.bounds[0]), max(old.bounds[1], written.bounds[1])
    if "magnitudes" in known:  # after an overwrite they may be wider than they need be
        least, greatest = zip(old.magnitudes, written.magnitudes, strict=True)
        new.magnitudes = min(least), max(greatest)


def _runs(cells: np.ndarray, width: int) -> list[slice]:
    """A few runs of elements that hold some ascending cells."""
    parts = np.split(cells, np.flatnonzero(np.diff(cells) * width > _LEAST_GAP) + 1) if len(cells) else []
    return [slice(int(part[0]) * width, (int(part[-1]) + 1) * width) for part in parts]


def _encoded(like: Values, values: pa.Array) -> tuple[np.ndarray, np.ndarray, Labels | None]:
    """Values as a column holds its own: their cells, their validity, and its dictionary with them in it."""
    dtype, valid = like.cells.dtype, values.is_valid().to_numpy(zero_copy_only=False)
    if (labels := like.dictionary) is not None:
        if len(labels) > _MOST_SEARCHED and not like.is_key:
            codes, labels = len(labels) + np.arange(len(values)), followed_by(labels, values)
        else:
            codes, labels = merged(labels, values)
        return codes.astype(dtype), np.ones(len(values), bool), labels
    if like.length is not None:
        matrix = as_matrix(values) if valid.any() else np.empty((0, like.length))
        if matrix is None or matrix.shape[1] != like.length:
            raise DoesNotFit
        if valid.all():
            return matrix.astype(dtype, copy=False), valid, None
        data = np.zeros((len(values), like.length), dtype)
        data[valid] = matrix
        return data, valid, None
    if storage_type(values.type) is None:
        raise DoesNotFit
    try:
        numbers = to_numbers(values)[0]
    except OverflowError:
        raise DoesNotFit from None
    with np.errstate(over="ignore"):
        data = numbers.astype(dtype, copy=False)
    if data is not numbers and not np.array_equal(data.astype(numbers.dtype), numbers, equal_nan=True):
        raise DoesNotFit
    return data, valid, None
