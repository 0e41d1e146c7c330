"""A result as N-d arrays, from either its rows or its dense form."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery import keys
from einquery.dense import Cells, Dense, Labels, complex_parts, holds_complex, numpy_type
from einquery.errors import Error
from einquery.text import is_numeric


@dataclass(frozen=True)
class Grid:
    labels: dict[str, pa.Array]  # for each axis, in order
    values: dict[str, np.ndarray]  # a column of vectors has one more axis


def from_rows(
    table: pa.Table, dims: Sequence[str], values: Sequence[str], fill: Any, orders: Mapping[str, keys.Order]
) -> Grid:
    axes = {name: keys.encode(table.column(name).combine_chunks(), orders.get(name)) for name in dims}
    shape = tuple(len(labels) for labels, _ in axes.values())
    size = math.prod(shape)
    if size * 8 * len(values) > _physical_memory():
        raise Error(f"an array of shape {shape} does not fit in memory; use to_arrow() for sparse rows", "too_large")
    offsets = np.zeros(table.num_rows, np.intp)
    for extent, (_, positions) in zip(shape, axes.values(), strict=True):
        offsets *= extent
        offsets += positions
    present = np.zeros(size, bool)
    present[offsets] = True
    if np.count_nonzero(present) < table.num_rows:
        raise Error(
            f"several rows have the same keys ({', '.join(dims) or 'there are none'}); aggregate them, or name more "
            "key columns with dims=",
            "ambiguous",
        )
    arrays = {}
    for name in values:
        column = table.column(name).combine_chunks()
        inner, filled = vector_shape(column), offsets
        if inner:
            column, filled = column.flatten(), offsets[column.is_valid().to_numpy(zero_copy_only=False)]
        cells = to_numpy(column)
        array, valid = np.zeros((size, *inner), cells.dtype), np.zeros((size, *inner), bool)
        array[filled] = cells.reshape(-1, *inner)
        valid[filled] = column.is_valid().to_numpy(zero_copy_only=False).reshape(-1, *inner)
        arrays[name] = _filled(array, valid, fill).reshape(shape + inner)
    return Grid({name: labels for name, (labels, _) in axes.items()}, arrays)


def holds_vectors(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and is_numeric(kind.value_type)


def vector_shape(column: pa.Array) -> tuple[int, ...]:
    """The one length of a column's lists of numbers, if they have one."""
    if not holds_vectors(column.type):
        return ()
    if pa.types.is_fixed_size_list(column.type):
        return (column.type.list_size,)
    shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
    return (longest,) if longest and shortest == longest else ()


def dense_keys(dense: Dense) -> list[str] | None:
    """The key columns, if there is exactly one for each axis."""
    found = {name: c.axis for name, c in zip(dense.schema.names, dense.columns, strict=True) if isinstance(c, Labels)}
    return list(found) if sorted(found.values()) == list(range(len(dense.shape))) else None


def from_dense(
    dense: Dense, dims: Sequence[str], values: Sequence[str], fill: Any, orders: Mapping[str, keys.Order] | None
) -> Grid | None:
    """The same grid that the rows would give, with no copy if the cells are already in order. None if only they can.

    With no `orders` (an einsum) the axes and the element type stay just as they came.
    """
    columns: dict[str, Any] = dict(zip(dense.schema.names, dense.columns, strict=True))
    labels, picks = {}, {}
    for name in dims:
        column = columns[name]
        labels[name] = column.values
        if orders is not None and not _is_in_order(dense, column.values, orders.get(name)):
            reached = _reached(dense, column.axis)
            labels[name], positions = keys.encode(column.values.take(reached), orders.get(name))
            if len(labels[name]) < len(reached):
                return None
            pick = reached[np.argsort(positions)]
            if not np.array_equal(pick, np.arange(dense.shape[column.axis])):
                picks[column.axis] = pick

    def arranged(array: np.ndarray) -> np.ndarray:
        for axis, pick in picks.items():
            array = array.take(pick, axis)
        return array.transpose([columns[name].axis for name in dims])

    arrays = {}
    for name in values:
        cells: Cells = columns[name]
        masks = [mask for mask in (cells.valid, dense.present) if mask is not None]
        array = _typed(cells.values, dense.schema.field(name).type, keep=orders is None)
        valid = arranged(np.asarray(masks[0] & masks[-1])) if masks else None
        arrays[name] = _filled(arranged(array), valid, fill)
    return Grid(labels, arrays)


def _is_in_order(dense: Dense, labels: pa.Array, order: keys.Order) -> bool:
    """A quick test for the usual axis: ascending integers that every row has."""
    if order is not None or dense.present is not None or 0 in dense.shape:
        return False
    if not pa.types.is_integer(labels.type) or labels.null_count:
        return False
    numbers = labels.to_numpy()
    return bool((numbers[1:] > numbers[:-1]).all())


def _reached(dense: Dense, axis: int) -> np.ndarray:
    """The positions on an axis that some row has."""
    if dense.present is None:
        return np.arange(dense.shape[axis] if math.prod(dense.shape) else 0)
    return np.flatnonzero(dense.present.any(tuple(other for other in range(len(dense.shape)) if other != axis)))


def _typed(cells: np.ndarray, kind: pa.DataType, keep: bool) -> np.ndarray:
    if pa.types.is_decimal(kind):  # the cells are its unscaled integers
        return np.asarray(cells / 10.0**kind.scale) if kind.scale else cells.astype(np.int64, copy=False)
    return cells if keep else cells.astype(numpy_type(kind), copy=False)


def to_numpy(column: pa.Array) -> np.ndarray:
    """The values in their own element type, with anything at the NULLs. Whole decimals, as sums are, stay exact."""
    column = keys.plain(column.dictionary_decode() if pa.types.is_dictionary(column.type) else column)
    kind = column.type
    if holds_complex(kind):
        return complex_parts(column, math.nan).view(numpy_type(kind))[:, 0]
    if pa.types.is_decimal(kind):
        try:
            whole = column.view(pa.decimal128(38, 0)).cast(pa.int64()).fill_null(0)
        except pa.ArrowInvalid:
            return np.array([(float if kind.scale else int)(value or 0) for value in column.to_pylist()])
        return _typed(whole.to_numpy(), kind, keep=False)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        column = pc.fill_null(column, pa.scalar(0).cast(kind))
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _filled(array: np.ndarray, valid: np.ndarray | None, fill: Any) -> np.ndarray:
    if valid is None or valid.all():
        return array
    kind = array.dtype.kind
    if fill is None and kind in "iu" and not (np.abs(array[valid].astype(np.float64)) < 2.0**53).all():
        raise Error("some cells are absent or NULL, and NaN would round these integers; give an integer fill=")
    if fill is None:
        fill = np.array("NaT", array.dtype) if kind in "mM" else math.nan
    if kind in "biu" and not (float(fill).is_integer() and np.array(fill).astype(array.dtype) == fill):
        fits = isinstance(fill, int | np.integer) and array.dtype != np.uint64
        array = array.astype(np.int64 if fits else object if isinstance(fill, int) else np.float64)
    elif kind in "biu" and isinstance(fill, float):
        array = array.astype(np.float64)
    else:
        array = array.copy()
    array[~valid] = fill
    return array


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return math.inf
