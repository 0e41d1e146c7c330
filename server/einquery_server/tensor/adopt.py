"""Take a table's tensors from the dense form that it was just written from, so that it needs no scan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_kernels.layout import row_major
from einquery_server.database.sql.names import fold
from einquery_server.tensor.grid import Grid, Key, Labels, Values
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import one_array, storage_type


@dataclass(frozen=True)
class ComputedDense(wire.Dense):
    """A dense form that kernels made. `tensors` hold some of its columns, by number, and may still be on a device."""

    tensors: Mapping[int, Tensor] = field(default_factory=dict)


def grid_of(name: str, dense: wire.Dense) -> Grid | None:
    """None where DuckDB may have stored something other than exactly these values."""
    names = dense.schema.names
    if not dense.num_rows or len({fold(n) for n in names}) < len(names) or not all(map(_exact, dense.schema.types)):
        return None
    dense = _trimmed(dense)
    computed = dense.tensors if isinstance(dense, ComputedDense) else {}
    kept = [axis for axis, extent in enumerate(dense.shape) if extent > 1]
    modes = row_major([dense.shape[axis] for axis in kept])

    def tensor(array: np.ndarray | None, label: str) -> Tensor | None:
        return None if array is None else Tensor(np.require(array, requirements=["C", "A"]).reshape(-1), modes, label)

    grid = Grid(dense.num_rows, modes, {}, None, tensor(dense.present, name), True, frozenset(names))
    for number, (key, kind, column) in enumerate(zip(names, dense.schema.types, dense.columns, strict=True)):
        if isinstance(column, wire.Labels):
            axis = kept.index(column.axis) if column.axis in kept else None
            grid.keys[key] = Key(axis, Labels(one_array(column.values)))
            continue
        values, stored = column.values, storage_type(kind)
        if stored is None or values.dtype.kind in "mMO":
            return None
        if not (stored == np.float32 and values.dtype.itemsize == 2 and values.dtype.kind in "fV"):
            values = values.astype(stored, copy=False)
        label, as_computed = f"{name}.{key}", values is column.values and number in computed
        cells = computed[number].viewed(modes, label) if as_computed else tensor(values, label)
        assert cells is not None
        grid.values[key] = Values(cells, tensor(column.valid, f"{label} IS NOT NULL"))
    return grid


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
    if pa.types.is_timestamp(arrow_type):
        return arrow_type.tz is None
    return arrow_type == pa.string() or (storage_type(arrow_type) is not None and arrow_type != pa.float16())
