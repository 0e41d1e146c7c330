"""Take a table's tensors from the dense form that it was just written from, so that it needs no scan."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_kernels.layout import row_major
from einquery_server.database.sql.names import fold
from einquery_server.tensor.grid import Grid, Key, Labels, Values, vector_modes
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import one_array, storage_type

_LONG = 1 << 16


class ComputedCells(wire.Cells):
    """A column that kernels made. Its tensor may lie on a device alone until `values` is first read."""

    def __init__(self, tensor: Tensor, shape: tuple[int, ...], valid: np.ndarray | None) -> None:
        self.tensor, self._shape = tensor, shape
        object.__setattr__(self, "valid", valid)

    @property
    def values(self) -> np.ndarray:
        return self.tensor.array().reshape(self._shape)

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype


class ComputedPairs(ComputedCells):
    """The same for complex numbers, whose tensor has a last axis for their two parts."""

    @property
    def values(self) -> np.ndarray:
        return self.tensor.array().reshape(-1).view(self.dtype).reshape(self._shape)

    @property
    def dtype(self) -> np.dtype:
        return np.promote_types(self.tensor.dtype, np.complex64)


def cell_bytes(dense: wire.Dense) -> int:
    """Of its value columns, with a mask for each."""
    return math.prod(dense.shape) * sum(c.dtype.itemsize + 1 for c in dense.columns if isinstance(c, wire.Cells))


def grid_of(name: str, dense: wire.Dense) -> Grid | None:
    """None where DuckDB may have stored something other than exactly these values, or where the table is sparse."""
    names = dense.schema.names
    if not dense.num_rows or len({fold(n) for n in names}) < len(names) or not all(map(_exact, dense.schema.types)):
        return None
    if any(_lists_entries(dense, axis) for axis, extent in enumerate(dense.shape) if extent > _LONG):
        return None
    dense = _trimmed(dense)
    kept = [axis for axis, extent in enumerate(dense.shape) if extent > 1]
    modes = row_major([dense.shape[axis] for axis in kept])

    def tensor(array: np.ndarray | None, label: str) -> Tensor | None:
        return None if array is None else Tensor(np.require(array, requirements=["C", "A"]).reshape(-1), modes, label)

    grid = Grid(dense.num_rows, modes, {}, None, tensor(dense.present, name), True, frozenset(names))
    for key, kind, column in zip(names, dense.schema.types, dense.columns, strict=True):
        if isinstance(column, wire.Labels):
            axis = kept.index(column.axis) if column.axis in kept else None
            grid.keys[key] = Key(axis, Labels(one_array(column.values)))
            continue
        dtype, stored, label = column.dtype, storage_type(kind), f"{name}.{key}"
        valid = tensor(column.valid, f"{label} IS NOT NULL")
        if dtype.kind == "c":
            grid.values[key] = Values(_pairs(column).viewed(vector_modes(modes, 2), label), valid, length=2)
            continue
        if stored is None or dtype.kind in "mMO":
            return None
        if stored == np.float32 and dtype.itemsize == 2 and dtype.kind in "fV":
            stored = dtype
        if isinstance(column, ComputedCells) and dtype == stored:
            cells: Tensor | None = column.tensor.viewed(modes, label)
        else:
            cells = tensor(column.values.astype(stored, copy=False), label)
        assert cells is not None
        grid.values[key] = Values(cells, valid)
    return grid


def _pairs(column: wire.Cells) -> Tensor:
    if isinstance(column, ComputedPairs):
        return column.tensor
    flat = np.require(column.values, requirements=["C", "A"]).reshape(-1)
    return Tensor.of(flat.view(flat.real.dtype))


def _lists_entries(dense: wire.Dense, axis: int) -> bool:
    """Whether several keys that all repeat lie along an axis. A scan compresses that, and codes each key."""
    keys = [column.values for column in dense.columns if isinstance(column, wire.Labels) and column.axis == axis]
    return len(keys) > 1 and all(len(labels.unique()) < len(labels) for labels in keys)


def _trimmed(dense: wire.Dense) -> wire.Dense:
    """Without the positions that no row has, which a scan of the table would not find either."""
    present, axes = dense.present, range(len(dense.shape))
    if present is None:
        return dense
    kept = [np.flatnonzero(present.any(tuple(other for other in axes if other != axis))) for axis in axes]
    if (shape := tuple(map(len, kept))) == dense.shape:
        return dense
    cells = np.ix_(*kept)
    columns = tuple(
        replace(column, values=column.values.take(kept[column.axis]))
        if isinstance(column, wire.Labels)
        else wire.Cells(column.values[cells], None if column.valid is None else column.valid[cells])
        for column in dense.columns
    )
    return wire.Dense(dense.schema, shape, columns, None if present[cells].all() else present[cells])


def _exact(arrow_type: pa.DataType) -> bool:
    if wire.holds_complex(arrow_type):
        return True
    if pa.types.is_timestamp(arrow_type):
        return arrow_type.tz is None
    return arrow_type == pa.string() or (storage_type(arrow_type) is not None and arrow_type != pa.float16())
