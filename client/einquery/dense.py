"""The dense form of a table: each value once, each axis's labels once, and no key columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

BATCH_CELLS = 1 << 17
COMPLEX_TYPES = {  # SQL has no complex numbers, so they are structs
    np.dtype(np.complex64): pa.struct({"re": pa.float32(), "im": pa.float32()}),
    np.dtype(np.complex128): pa.struct({"re": pa.float64(), "im": pa.float64()}),
}
_SHORT_RUN = 8  # NumPy is slow over a last axis shorter than this


@dataclass(frozen=True)
class Labels:
    """A key column: one label for each position of an axis."""

    axis: int
    values: pa.Array
    positional: bool = False  # the axis came with no labels, so these are 0 to n-1


@dataclass(frozen=True)
class Cells:
    """A value column: an array of the grid's shape. Where `valid` is false the cell is NULL."""

    values: np.ndarray
    valid: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype


@dataclass(frozen=True)
class Dense:
    """A table with one row for each cell of a grid, in row-major order, less those where `present` is false.

    `schema` is that of the rows. Cells may be of another NumPy type than their field (bfloat16 under FLOAT, say).
    An axis may have several key columns, or none.
    """

    schema: pa.Schema
    shape: tuple[int, ...]
    columns: tuple[Labels | Cells, ...]
    present: np.ndarray | None = None

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape) if self.present is None else int(np.count_nonzero(self.present))

    def to_table(self) -> pa.Table:
        return pa.Table.from_batches(self.batches(), self.schema)

    def batches(self, cells: int = BATCH_CELLS) -> Iterator[pa.RecordBatch]:
        """The rows, made `cells` at a time."""
        size = math.prod(self.shape)
        flat = [
            column if isinstance(column, Labels) else Cells(column.values.reshape(-1), _flatten(column.valid))
            for column in self.columns
        ]
        present = _flatten(self.present)
        cycles: dict[int, pa.Array] = {}  # keys that repeat within a batch are made once, and sliced

        def keys(number: int, column: Labels, span: slice) -> pa.Array:
            period = math.prod(self.shape[column.axis :])
            if period > cells or size < 3 * cells:
                return self.keys(column, span)
            if number not in cycles:
                cycles[number] = self.keys(column, slice(0, period + cells))
            return cycles[number].slice(span.start % period, span.stop - span.start)

        for start in range(0, size, cells):
            span = slice(start, min(start + cells, size))
            arrays = [
                keys(number, column, span) if isinstance(column, Labels) else _values(column, span, field.type)
                for number, (column, field) in enumerate(zip(flat, self.schema, strict=True))
            ]
            batch = pa.RecordBatch.from_arrays(arrays, schema=self.schema)
            yield batch if present is None else batch.filter(pa.array(present[span]))

    def keys(self, column: Labels, span: slice) -> pa.Array:
        """A key column over a span of the grid's cells, present or not."""
        labels, run = column.values, math.prod(self.shape[column.axis + 1 :])
        if run == 1 and span.stop <= len(labels):
            return labels[span]
        plain = pa.types.is_integer(labels.type) and not labels.null_count
        cycle = labels.to_numpy() if plain else np.arange(len(labels))
        first, last = span.start // run, (span.stop - 1) // run
        start, count = first % len(cycle), last - first + 1
        keys = np.tile(cycle, -(-(start + count) // len(cycle))) if start + count > len(cycle) else cycle
        keys = keys[start : start + count]
        keys = _repeated(keys, run, span.start % run, span.stop - span.start)
        return pa.array(keys) if plain else labels.take(keys)


def _repeated(keys: np.ndarray, run: int, skip: int, size: int) -> np.ndarray:
    """`size` cells of the keys repeated `run` times each, after the first `skip`."""
    # Arrow's pool reuses freed pages. Fresh ones cost a fault each, which takes ten times as long as filling them.
    out = np.frombuffer(pa.allocate_buffer(size * keys.itemsize), keys.dtype)
    head = min(size, run - skip)
    whole = (size - head) // run
    middle, inner = out[head : head + whole * run].reshape(whole, run), keys[1 : whole + 1]
    out[:head], out[head + whole * run :] = keys[0], keys[-1]
    if run < _SHORT_RUN:
        for column in middle.T:
            column[:] = inner
    else:
        middle[:] = inner[:, None]
    return out


@functools.cache
def numpy_type(kind: pa.DataType) -> np.dtype:
    """The element type of a column of numbers. `to_pandas_dtype` would need pandas."""
    if holds_complex(kind):
        return np.promote_types(numpy_type(kind[0].type), np.complex64)
    return np.dtype(pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype)


def holds_complex(kind: pa.DataType) -> bool:
    return kind in COMPLEX_TYPES.values()


def complex_column(values: np.ndarray, valid: np.ndarray | None) -> pa.Array:
    fields, mask = list(COMPLEX_TYPES[values.dtype]), None if valid is None else pa.array(~valid)
    return pa.StructArray.from_arrays([pa.array(values.real), pa.array(values.imag)], fields=fields, mask=mask)


def complex_parts(column: pa.Array, null: float) -> np.ndarray:
    """A line (re, im) for each row of a complex column. A part that is NULL becomes `null`."""
    return np.stack([part.fill_null(null).to_numpy() for part in column.flatten()], axis=1)


def _flatten(mask: np.ndarray | None) -> np.ndarray | None:
    return None if mask is None else mask.reshape(-1)


def _values(column: Cells, span: slice, arrow_type: pa.DataType) -> pa.Array:
    values = column.values[span]
    if values.dtype.kind == "c":
        return complex_column(values, None if column.valid is None else column.valid[span])
    is_decimal = pa.types.is_decimal(arrow_type)  # the cells are then its unscaled integers
    array = pa.array(values.astype(np.int64 if is_decimal else numpy_type(arrow_type), copy=False))
    if column.valid is not None:  # many times faster than Arrow's own `mask`
        bitmap = pa.py_buffer(np.packbits(column.valid[span], bitorder="little"))
        array = pa.Array.from_buffers(array.type, len(array), [bitmap, array.buffers()[1]])
    return array.cast(pa.decimal128(38, 0)).view(arrow_type) if is_decimal else array
