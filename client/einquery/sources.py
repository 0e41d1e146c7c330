"""What users upload, as the dense form or as a stream of rows.

Libraries are recognised without importing them: an object can only come from one that is already loaded.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from einquery import arrays, datasets, variables, wire
from einquery.dense import Dense, numpy_type
from einquery.errors import Error
from einquery.names import Note
from einquery.parts import Part, Rows

MAX_DENSE_BYTES = 1 << 30  # a larger array is streamed as rows, so that neither side needs a second copy of it
BATCH_ROWS = 1 << 17
_BATCH_ELEMENTS = 1 << 20


def tables(data: Any, dims: tuple[str, ...] | None, keep_nan: bool, note: Note | None = None) -> list[Part]:
    if _is(data, "xarray", "Dataset") or _is(data, "xarray", "DataArray"):
        data = variables.from_xarray(data)
    if isinstance(data, variables.Dataset):
        return datasets.tables(data, dims, keep_nan, note)
    if isinstance(data, Dense):
        return [Part(data, dims)]
    if _is_sparse(data):
        return [_sparse(data, dims)]
    array = _as_array(data)
    return [_tabular(data, dims) if array is None else _array(array, dims)]


def vectors(data: Any, dims: tuple[str, ...] | None, column: str) -> Part:
    """An array whose last axis becomes an ARRAY column. The other axes are its keys."""
    array = None if _is(data, "xarray", "DataArray") or _is_sparse(data) else _as_array(data)
    if array is None or not array.ndim or not array.shape[-1]:
        raise Error("vector= needs a dense array with no labels, whose last axis has at least one element")
    if not arrays.is_number(array.dtype):
        raise Error(f"vector= needs booleans, integers or floats, not {array.dtype}", "unsupported_type")
    *shape, length = array.shape
    names, count = arrays.axis_names(dims, len(shape), (column,)), math.prod(shape)
    kind = pa.list_(arrays.arrow_type(array.dtype), length)
    schema = _keyed_schema(names, tuple(shape), kind, column)

    def batches() -> Iterator[pa.RecordBatch]:
        step = max(1, _BATCH_ELEMENTS // length)
        for start in range(0, count, step):
            keys = np.unravel_index(np.arange(start, min(start + step, count)), shape) if shape else ()
            cells = arrays.to_arrow((array[start : start + step] if len(shape) == 1 else array[keys]).reshape(-1))
            yield pa.record_batch([*keys, pa.FixedSizeListArray.from_arrays(cells, type=kind)], schema=schema)

    return Part(Rows(schema, batches(), count), names)


def operand(data: Any) -> Dense:
    """An array that is sent with an einsum."""
    if _is(data, "xarray", "DataArray"):
        return datasets.operand(data)
    if _is_sparse(data):
        raise Error("a sparse matrix cannot be sent with an einsum; upload it, and give its table's name")
    array = _as_array(data)
    if array is None:
        raise Error(f"an operand must be a table's name or an array, not {type(data).__name__}")
    return arrays.dense_from_array(array)


def _is(data: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def _is_sparse(data: Any) -> bool:
    if _is(data, "torch", "Tensor"):
        return bool(data.layout != sys.modules["torch"].strided)
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(data))


def _as_array(data: Any) -> np.ndarray | None:
    if isinstance(data, np.ndarray):
        return None if data.dtype.names else data
    if _is(data, "torch", "Tensor"):
        return _from_torch(data)
    if isinstance(data, pa.Tensor):
        return np.asarray(data.to_numpy())
    if isinstance(data, pa.Array | pa.ChunkedArray):
        column = data.combine_chunks() if isinstance(data, pa.ChunkedArray) else data
        return _from_tensors(column) if isinstance(column.type, pa.FixedShapeTensorType) else _from_column(column)
    if isinstance(data, list | tuple | int | float | complex | np.generic):
        return np.asarray(data)
    tabular = (
        hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__") or hasattr(type(data), "columns")
    )
    return np.asarray(data) if hasattr(data, "__array__") and not tabular else None


def _from_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().cpu().view(torch.int16).numpy().view(arrays.BFLOAT16))
    return np.asarray(tensor.numpy(force=True))


def _from_column(column: pa.Array) -> np.ndarray:
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        zero = pa.array(np.zeros(1, numpy_type(column.type)))[0]
        return np.ma.MaskedArray(column.fill_null(zero).to_numpy(), column.is_null().to_numpy(zero_copy_only=False))
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _from_tensors(column: pa.Array) -> np.ndarray:
    """A column of fixed-shape tensors as one array, whose first axis is the rows. A NULL tensor is all NULL cells."""
    kind, storage = column.type, column.storage
    size = math.prod(kind.shape)
    cells = _from_column(storage.values.slice(storage.offset * size, len(storage) * size))
    if storage.null_count:
        absent = np.repeat(storage.is_null().to_numpy(zero_copy_only=False), size)
        cells = np.ma.MaskedArray(cells, np.ma.getmaskarray(cells) | absent)
    order = kind.permutation or range(len(kind.shape))
    return cells.reshape(len(storage), *kind.shape).transpose(0, *(axis + 1 for axis in order))


def _array(array: np.ndarray, dims: tuple[str, ...] | None) -> Part:
    names = arrays.axis_names(dims, array.ndim)
    is_numeric = arrays.is_number(array.dtype) or arrays.is_complex(array.dtype)
    if is_numeric and (array.nbytes <= MAX_DENSE_BYTES or arrays.is_half(array.dtype)):
        return Part(arrays.dense_from_array(array, names), names)

    def values(start: int) -> pa.Array:
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        return arrays.to_arrow(flat[start : start + BATCH_ROWS])

    kind = values(0).type
    schema = _keyed_schema(names, array.shape, pa.string() if pa.types.is_null(kind) else kind)

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, array.size, BATCH_ROWS):
            cells = values(start).cast(schema.types[-1])
            keys = np.unravel_index(np.arange(start, start + len(cells)), array.shape) if array.ndim else ()
            yield pa.record_batch([*keys, cells], schema=schema)

    return Part(Rows(schema, batches(), array.size), names)


def _keyed_schema(
    dims: tuple[str, ...], shape: tuple[int, ...], value: pa.DataType, column: str = arrays.VALUE
) -> pa.Schema:
    extents = json.dumps({name: int(extent) for name, extent in zip(dims, shape, strict=True)})
    return pa.schema([*((name, pa.int64()) for name in dims), (column, value)], {wire.POSITIONAL: extents})


def _sparse(matrix: Any, dims: tuple[str, ...] | None) -> Part:
    """One row for each stored cell. The shape goes too, so that empty rows and columns are not lost."""
    if _is(matrix, "torch", "Tensor"):
        matrix = matrix.detach().cpu().to_sparse_coo().coalesce()
        if matrix.dense_dim():
            raise Error("a hybrid sparse tensor cannot be uploaded; make it dense, or wholly sparse")
        keys, values = list(matrix.indices().numpy()), _from_torch(matrix.values())
    else:
        matrix = matrix.tocoo(copy=True)
        matrix.sum_duplicates()
        keys, values = list(matrix.coords), matrix.data
    names = arrays.axis_names(dims, len(keys))
    cells = arrays.to_arrow(values)
    schema = _keyed_schema(names, tuple(matrix.shape), cells.type)
    batch = pa.record_batch([*(key.astype(np.int64) for key in keys), cells], schema=schema)
    return Part(Rows(schema, [batch], len(cells)), names)


def _tabular(data: Any, dims: tuple[str, ...] | None) -> Part:
    if _is(data, "polars", "LazyFrame"):
        data = data.collect()
    if _is(data, "pandas", "Series"):
        data = data.to_frame(arrays.VALUE if data.name is None else data.name)
    if _is(data, "pandas", "DataFrame"):
        index = tuple(name for name in data.index.names if name is not None and name not in data.columns)
        data = pa.Table.from_pandas(data.reset_index(list(index)) if index else data, preserve_index=False)
        data = data.replace_schema_metadata(None)
    elif _is(data, "polars", "DataFrame"):
        data = data.to_arrow()
    elif isinstance(data, np.ndarray):
        data = pa.table({name: arrays.to_arrow(data[name].reshape(-1)) for name in data.dtype.names or ()})
    elif isinstance(data, Mapping | pa.RecordBatch):
        data = pa.table(dict(data) if isinstance(data, Mapping) else data)
    elif hasattr(data, "scanner") and hasattr(data, "schema"):  # an Arrow dataset
        data = data.scanner().to_reader()
    if not hasattr(data, "__arrow_c_stream__"):
        raise Error(
            f"cannot upload a {type(data).__name__}: give an array, an xarray object, or an Arrow, pandas or "
            "Polars table",
            "unsupported_type",
        )
    count = data.num_rows if isinstance(data, pa.Table) else None
    if count == 0:  # an empty batch still carries its categories
        empty = pa.record_batch(
            [c.chunk(0) if c.num_chunks else pa.nulls(0, c.type) for c in data.columns], data.schema
        )
        data = pa.RecordBatchReader.from_batches(data.schema, [empty])
    reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
    if any(isinstance(kind, pa.FixedShapeTensorType) for kind in reader.schema.types):
        return _tensor_table(reader, dims)
    return Part(Rows(reader.schema, reader, count), dims)


def _tensor_table(reader: pa.RecordBatchReader, dims: tuple[str, ...] | None) -> Part:
    """A row for each cell of each tensor: the other columns, then the tensor's axes, then the tensor columns.

    With no other column, the row's position stands in as the first key.
    """
    fields = list(reader.schema)
    tensors = [field for field in fields if isinstance(field.type, pa.FixedShapeTensorType)]
    others = [field for field in fields if not isinstance(field.type, pa.FixedShapeTensorType)]
    samples = [_from_tensors(pa.nulls(0, field.type)) for field in tensors]
    shape, kind = samples[0].shape[1:], tensors[0].type
    if any(sample.shape[1:] != shape for sample in samples):
        raise Error("the tensor columns differ in shape; upload them as separate tables")
    taken = reader.schema.names
    given = None if dims is None else [name for name in dims if name not in taken]
    if not given and kind.dim_names:
        given = ["row"] * (not others) + [kind.dim_names[axis] for axis in kind.permutation or range(len(shape))]
    rank = len(shape) + (not others)
    axes = arrays.axis_names(given or [n for n in arrays.axis_names(None, 13) if n not in taken][:rank], rank, taken)
    extents = json.dumps(dict(zip(axes[-len(shape) :], shape, strict=False)))
    values = [(f.name, arrays.to_arrow(sample.reshape(-1)).type) for f, sample in zip(tensors, samples, strict=True)]
    schema = pa.schema([*others, *((name, pa.int64()) for name in axes), *values], {wire.POSITIONAL: extents})

    def batches() -> Iterator[pa.RecordBatch]:
        step, seen = max(1, BATCH_ROWS // max(1, math.prod(shape))), 0
        for whole in reader:
            for start in range(0, whole.num_rows, step):
                batch = whole.slice(start, step)
                row, *keys = np.indices((batch.num_rows, *shape)).reshape(len(shape) + 1, -1)
                leading = [batch.column(field.name).take(row) for field in others] or [row + seen]
                cells = [arrays.to_arrow(_from_tensors(batch.column(field.name)).reshape(-1)) for field in tensors]
                seen += batch.num_rows
                yield pa.record_batch([*leading, *keys, *cells], schema=schema)

    declared = axes if not others else dims if dims and set(axes) <= set(dims) else None
    return Part(Rows(schema, batches()), declared)
