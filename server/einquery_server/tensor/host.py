"""Columns in host memory: between Arrow arrays and NumPy numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from einquery.dense import numpy_type

BLOCK = 1 << 18  # cells worked on at a time, so that temporaries stay small


class Lossy(Exception):
    """A value has not survived its trip from DuckDB to Arrow."""


def blocks(size: int, step: int = BLOCK) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


@dataclass(eq=False)
class Raw:
    """A column of any type as NumPy arrays: its numbers, or codes into a dictionary. NULL cells hold 0."""

    type: pa.DataType
    data: np.ndarray
    valid: np.ndarray | None = None
    dictionary: pa.Array | None = None  # holds the NULL too, so that `valid` is None

    def to_arrow(self, rows: np.ndarray) -> pa.Array:
        if self.dictionary is not None:
            return self.dictionary.take(self.data[rows])
        return from_numbers(self.data[rows], None if self.valid is None else self.valid[rows], self.type)


def storage_type(arrow_type: pa.DataType) -> np.dtype | None:
    """The NumPy type that holds an Arrow type's values, if any does. Decimals are held unscaled, where they fit."""
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_boolean(arrow_type):
        return numpy_type(arrow_type)
    if pa.types.is_timestamp(arrow_type) or pa.types.is_decimal128(arrow_type):
        return np.dtype(np.int64)
    return np.dtype(np.int32) if pa.types.is_date32(arrow_type) else None


def to_numbers(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """An array's numbers, with 0 for NULL, and its validity. Raises OverflowError for a decimal past 64 bits."""
    dtype = storage_type(array.type)
    valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None
    if pa.types.is_decimal128(array.type):
        try:
            array = array.view(pa.decimal128(38, 0)).cast(pa.int64())
        except pa.ArrowInvalid as error:
            raise OverflowError from error
    array = array.view(pa.from_numpy_dtype(dtype))
    if valid is not None:
        array = array.fill_null(np.zeros((), dtype).item())
    return array.to_numpy(zero_copy_only=False), valid


def from_numbers(data: np.ndarray, valid: np.ndarray | None, arrow_type: pa.DataType) -> pa.Array:
    array = pa.array(data.astype(storage_type(arrow_type), copy=False), mask=None if valid is None else ~valid)
    return (array.cast(pa.decimal128(38, 0)) if pa.types.is_decimal128(arrow_type) else array).view(arrow_type)


def one_array(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """A column in one piece, with an ENUM as its text."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if column.type == pa.month_day_nano_interval() and len(column):
        # DuckDB turns microseconds into nanoseconds unchecked. Those that wrap are no longer whole microseconds.
        held = column.drop_null()
        if len(held) and (np.frombuffer(held.buffers()[1], np.int64)[1::2][held.offset :][: len(held)] % 1000).any():
            raise Lossy("an INTERVAL has over 292 years of hours, which Arrow cannot hold; write it in days")
    return column
