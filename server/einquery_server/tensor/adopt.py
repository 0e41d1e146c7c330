"""Take a table's tensors from the dense form that it was just written from, so that it needs no scan."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_kernels.layout import row_major
from einquery_server.tensor.grid import Grid, Key, Labels, Values
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import one_array, storage_type


def grid_of(name: str, dense: wire.Dense) -> Grid | None:
    """None where DuckDB may have stored something other than exactly these values."""
    names = dense.schema.names
    if not dense.num_rows or len({n.lower() for n in names}) < len(names) or not all(map(_exact, dense.schema.types)):
        return None
    kept = [axis for axis, extent in enumerate(dense.shape) if extent > 1]
    modes = row_major([dense.shape[axis] for axis in kept])

    def tensor(array: np.ndarray | None, label: str) -> Tensor | None:
        return None if array is None else Tensor(np.require(array, requirements=["C", "A"]).reshape(-1), modes, label)

    grid = Grid(dense.num_rows, modes, {}, None, tensor(dense.present, name), True, frozenset(names))
    for field, column in zip(dense.schema, dense.columns, strict=True):
        if isinstance(column, wire.Labels):
            axis = kept.index(column.axis) if column.axis in kept else None
            grid.keys[field.name] = Key(axis, Labels(one_array(column.values)))
            continue
        values, stored = column.values, storage_type(field.type)
        if stored is None or values.dtype.kind in "mMO":
            return None
        if not (stored == np.float32 and values.dtype.itemsize == 2 and values.dtype.kind in "fV"):
            values = values.astype(stored, copy=False)
        cells = tensor(values, f"{name}.{field.name}")
        assert cells is not None
        grid.values[field.name] = Values(cells, tensor(column.valid, f"{name}.{field.name} IS NOT NULL"))
    return grid


def _exact(arrow_type: pa.DataType) -> bool:
    if pa.types.is_timestamp(arrow_type):
        return arrow_type.tz is None
    return arrow_type == pa.string() or (storage_type(arrow_type) is not None and arrow_type != pa.float16())
