"""Load a relation's columns as tensors, inferring a grid unless one already serves."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import ml_dtypes
import numpy as np
import pyarrow as pa

from einquery_kernels.layout import row_major
from einquery_server import memory
from einquery_server.tensor.compressed import cheaper_grid
from einquery_server.tensor.grid import Grid, Key, Labels, Values
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import Raw, blocks, from_numbers
from einquery_server.tensor.regular import Pattern, find_pattern, regular_grid
from einquery_server.tensor.scatter import Coded, code, place, scattered_grid
from einquery_server.tensor.source import Source, read
from einquery_server.tensor.vectors import read_vectors, vector_values

_NARROW_FLOATS = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


class Role(IntEnum):
    """How a query uses a column. The greatest of its uses counts."""

    OTHER = 0  # filtered on, or passed through
    SORT = 1  # ordered by
    VALUE = 2  # aggregated, or computed with
    KEY = 3  # joined or grouped on
    VECTOR = 4  # a list of numbers, however it is used


@dataclass(frozen=True)
class _Traits:
    pattern: Pattern | None
    measured: bool  # floats that seldom repeat, and so are unlikely to be coordinates

    @classmethod
    def of(cls, raw: Raw) -> _Traits:
        pattern, sample = find_pattern(raw), raw.data[:32768]
        return cls(pattern, not pattern and pa.types.is_floating(raw.type) and 4 * len(np.unique(sample)) > len(sample))


class Tensors:
    """The grids found so far for one version of one relation."""

    def __init__(self) -> None:
        self.grids: list[Grid] = []
        self.rows: int | None = None
        self.requests = 0  # how many queries would have used it
        self.next_id = 0  # a guess at the `rowid` of the next row to be appended
        self._traits: dict[str, _Traits] = {}
        self._stored: dict[str, Raw] = {}  # value columns in row order, shared by the grids that read them in place
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        arrays: dict[int, int] = {}
        for grid in list(self.grids):
            arrays.update((id(v.cells.data), v.nbytes) for v in list(grid.values.values()))
            arrays.update((id(key.labels), key.labels.values.nbytes) for key in grid.keys.values())
            arrays[id(grid)] = (grid.placement.nbytes if grid.placement else 0) + bool(grid.present) * grid.cells
        return sum(arrays.values())

    @property
    def loading(self) -> bool:
        return self._lock.locked()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for grid in list(self.grids) for name in [*grid.keys, *grid.values]))

    def find(self, columns: Mapping[str, Role], every_key: bool = False) -> Grid | None:
        """A grid that can serve these columns, perhaps once more of them are loaded into it."""
        keys = [name for name, role in columns.items() if role == Role.KEY]
        candidates = {name for name, role in columns.items() if role != Role.VALUE}
        by_row = _is_by_row(columns, every_key)
        for grid in (grid for grid in self.grids if grid.by_row == by_row):
            if by_row:
                return grid
            is_settled = (grid.fully_keyed or candidates <= grid.tried) and not _lists_pairs(grid, keys)
            if _has_own_axes(grid, keys) if every_key else is_settled:
                return grid
        return None

    def holding(self, columns: Mapping[str, Role], every_key: bool = False) -> Grid | None:
        """A grid that has all of these columns already."""
        grid = self.find(columns, every_key)
        return grid if grid is not None and all(name in grid.keys or name in grid.values for name in columns) else None

    def load(self, source: Source, columns: Mapping[str, Role], max_cells: int, every_key: bool = False) -> Grid:
        """A grid with every one of the columns. With `every_key`, no two keys share an axis."""
        if grid := self.holding(columns, every_key):
            return grid
        with self._lock:
            fresh: dict[str, Raw] = {}
            grid = self.find(columns, every_key)
            if grid is None:
                if _is_by_row(columns, every_key):
                    modes = row_major([source.rows] if source.rows > 1 else [])
                    grid = Grid(source.rows, modes, {}, in_row_order=True, by_row=True)
                else:
                    plain = {name: role for name, role in columns.items() if role != Role.VECTOR}
                    grid = self._infer(source, plain, max_cells, every_key, fresh)
                self.grids.append(grid)
            self._share_values(grid, columns)
            missing = [name for name in columns if name not in grid.keys and name not in grid.values]
            source.expect([name for name in missing if name not in self._stored and columns[name] != Role.VECTOR])
            for name in missing:
                raw = self._stored.get(name) or fresh.pop(name, None)
                raw = (
                    raw or (read_vectors(source, name) if columns[name] == Role.VECTOR else None) or read(source, name)
                )
                if grid.by_row and not grid.placement and (labels := _row_labels(raw)):
                    grid.keys[name] = Key(0 if grid.modes else None, labels)
                else:
                    grid.values[name] = self._values(source, grid, name, raw)
            memory.settle()
            return grid

    def _share_values(self, grid: Grid, columns: Mapping[str, Role]) -> None:
        """Grids that read the rows in place and alike have the same tensors, which a device then holds once."""
        for other in self.grids:
            if not (grid.placement or other.placement) and other.modes == grid.modes:
                for name in (columns.keys() & other.values.keys()) - grid.keys.keys():
                    if not other.values[name].is_key and (not grid.by_row or other.values[name].length):
                        grid.values.setdefault(name, other.values[name])

    def _infer(
        self, source: Source, columns: Mapping[str, Role], max_cells: int, every_key: bool, fresh: dict[str, Raw]
    ) -> Grid:
        """`fresh` gains the columns that were read and turned out to be values."""
        used = [name for name, role in columns.items() if role == Role.KEY]
        is_unused_id = len(source.dims) == 1 and len(used) > 1 and source.dims[0] not in used
        ignores_dims = every_key or is_unused_id or any(_lists_pairs(grid, used) for grid in self.grids)
        roles = {**columns, **dict.fromkeys(() if ignores_dims else source.dims, Role.KEY)}
        candidates = sorted((name for name in roles if roles[name] != Role.VALUE), key=lambda name: -roles[name])
        keys = [name for name in candidates if roles[name] == Role.KEY]
        source.expect(list(roles))
        coded = self._sparse_keys()
        for name in (name for name in candidates if name not in self._traits):
            raw = self._stored.get(name) or read(source, name, as_key=True)
            self._traits[name] = traits = _Traits.of(raw)
            if traits.measured:
                fresh[name] = raw
            elif traits.pattern is None:
                coded[name] = code(raw)
            del raw
        grid = regular_grid(source.rows, {name: p for name in candidates if (p := self._traits[name].pattern)})
        asked = {name for name in candidates if roles[name] != Role.OTHER}
        if not (_has_own_axes(grid, keys) if every_key else grid.fully_keyed or grid.keys.keys() >= asked):
            grouped_floats = {name for name in keys if self._traits[name].measured}
            optional = [name for name in candidates if name not in keys and not self._traits[name].measured]
            if not every_key and len(keys) > 1:  # a float that is grouped on is as often a bias as a key
                optional = [name for name in keys if self._traits[name].measured] + optional
            for name in keys + optional:
                coded[name] = coded.get(name) or code(fresh.pop(name) if name in fresh else read(source, name))
            wanted = {name: coded[name] for name in keys if name not in optional}
            others = {name: coded[name] for name in optional}
            if every_key:
                grid = scattered_grid(source.name, source.rows, wanted, others, max_cells, True, max_cells)
            else:
                grid = cheaper_grid(source.name, source.rows, wanted, others, max_cells, grouped_floats)
        grid.tried = frozenset(candidates)
        return grid

    def _sparse_keys(self) -> dict[str, Coded]:
        """Those that are coded for each row already. Grids that share their codes share what plans make of them."""
        grids = (grid for grid in self.grids if grid.is_compressed and len(grid.modes) == 1 and not grid.placement)
        found = ((name, values) for grid in grids for name, values in grid.values.items() if values.is_key)
        return {name: Coded(values.cells.data, values.dictionary) for name, values in found if values.dictionary}

    def _values(self, source: Source, grid: Grid, name: str, raw: Raw) -> Values:
        if raw.data.ndim > 1:
            self._stored |= {} if grid.placement else {name: raw}
            return vector_values(grid, f"{source.name}.{name}", raw)
        if (narrow := _NARROW_FLOATS.get(source.element_type(name) or "")) is not None:
            memory.expect(2 * len(raw.data), f"loading {source.name}.{name}")
            with np.errstate(over="ignore"):
                narrowed = raw.data.astype(narrow, copy=False)
            if all(
                np.array_equal(narrowed[b].astype(np.float32), raw.data[b].astype(np.float32), True)
                for b in blocks(len(narrowed))
            ):
                raw.data = narrowed
        data, valid = raw.data, raw.valid
        if (offsets := grid.offsets) is None:
            self._stored[name] = raw
        else:
            data = place(data, offsets, grid.cells)
            valid = None if valid is None else place(valid, offsets, grid.cells)
        label = f"{source.name}.{name}"
        validity = None if valid is None else Tensor(valid, grid.modes, f"{label} IS NOT NULL")
        masks = tuple(mask for mask in (grid.present, validity) if mask is not None)
        dictionary = None if raw.dictionary is None else Labels(raw.dictionary)
        return Values(Tensor(data, grid.modes, label, masks), validity, dictionary)


def _is_by_row(columns: Mapping[str, Role], every_key: bool) -> bool:
    """Vectors stay in the order of their rows whatever the keys are, so that all statements share one copy of them."""
    return not every_key and Role.VECTOR in columns.values()


def _row_labels(raw: Raw) -> Labels | None:
    """A label for each row, unless the column holds floats or vectors, or values of a dictionary that repeat."""
    if pa.types.is_floating(raw.type) or pa.types.is_nested(raw.type):
        return None
    if raw.dictionary is None:
        return Labels(from_numbers(raw.data, raw.valid, raw.type))
    return Labels(raw.dictionary) if len(raw.dictionary) == len(raw.data) else None


def _has_own_axes(grid: Grid, keys: list[str]) -> bool:
    if not grid.keys.keys() >= set(keys) or grid.has_unused_labels:
        return False
    axes = [grid.keys[name].axis for name in keys if grid.keys[name].axis is not None]
    return len(set(axes)) == len(axes)


def _lists_pairs(grid: Grid, keys: list[str]) -> bool:
    """Whether a grid's one axis only numbers the rows, as an edge's id does, and several keys repeat along it."""
    if len(keys) < 2 or len(grid.modes) != 1 or grid.is_compressed:
        return False
    along = [key.labels for name, key in grid.keys.items() if name in keys and key.axis == 0]
    others = (grid.values.get(name) for name in keys if name not in grid.keys)
    count = len(along) + sum(values is None or values.cells.dtype.kind in "iu" for values in others)
    return count > 1 and not any(labels.distinct for labels in along)
