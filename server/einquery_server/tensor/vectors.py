"""Columns of equal-length vectors: between Arrow's lists and one flat buffer with an inner axis."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery.dense import complex_parts, holds_complex, numpy_type
from einquery_server import memory
from einquery_server.tensor.grid import Grid, Values, vector_modes
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import Raw, storage_type, to_numbers
from einquery_server.tensor.pages import fresh
from einquery_server.tensor.scatter import place
from einquery_server.tensor.source import Source


def as_matrix(lists: pa.Array) -> np.ndarray | None:
    """A line for each list that is not NULL. None if their lengths differ, or one is empty or holds a NULL.

    A complex number is the vector of its two parts, in which NULL counts as 0.
    """
    if holds_complex(lists.type):
        return complex_parts(lists.drop_null(), 0)
    items, count = lists.flatten(), len(lists) - lists.null_count
    if items.null_count or storage_type(items.type) is None or len(items) < count:
        return None
    lengths = pc.min_max(pc.list_value_length(lists)).as_py()
    return to_numbers(items)[0].reshape(count, lengths["min"] or 0) if lengths["min"] == lengths["max"] else None


def read_vectors(source: Source, column: str) -> Raw | None:
    """`data` has a line for each row, of zeros where it is NULL. None unless the other lists make a matrix."""
    data, valid, start = None, np.ones(source.rows, bool), 0
    for piece in source.stream(column):
        matrix, span = as_matrix(piece), slice(start, start := start + len(piece))
        if matrix is None or (data is not None and len(matrix) and matrix.shape[1] != data.shape[1]):
            return None
        if piece.null_count:
            valid[span] = piece.is_valid().to_numpy(zero_copy_only=False)
        if not len(matrix):
            continue
        if data is None:
            memory.expect(source.rows * matrix[0].nbytes + 4 * piece.nbytes, f"loading {source.name}.{column}")
            data = fresh(source.rows * matrix.shape[1], matrix.dtype).reshape(source.rows, -1)
        data[span][valid[span] if piece.null_count else slice(None)] = matrix
    if data is None and holds_complex(piece.type):
        data = fresh(2 * source.rows, numpy_type(piece.type[0].type)).reshape(-1, 2)
    if data is None:
        return None
    data[~valid] = 0
    return Raw(piece.type, data, None if valid.all() else valid)


def vector_values(grid: Grid, label: str, raw: Raw) -> Values:
    """The cells have the grid's modes, and then one for the elements."""
    data, valid, length = raw.data, raw.valid, raw.data.shape[1]
    if (offsets := grid.offsets) is not None:
        memory.expect(grid.cells * data[0].nbytes, f"loading {label}")
        data = np.zeros((grid.cells, length), data.dtype)
        data[offsets] = raw.data
        valid = None if valid is None else place(valid, offsets, grid.cells)
    cells = Tensor(data.reshape(-1), vector_modes(grid.modes, length), label)
    return Values(cells, None if valid is None else Tensor(valid, grid.modes, f"{label} IS NOT NULL"), length=length)


def as_lists(items: pa.Array, lengths: np.ndarray, valid: np.ndarray | None, arrow_type: pa.DataType) -> pa.Array:
    """Lists of so many of the items each, in turn. One that is NULL has its share too."""
    mask = None if valid is None or valid.all() else pa.array(~valid)
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.FixedSizeListArray.from_arrays(items, type=arrow_type, mask=mask)
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, type=arrow_type, mask=mask)
