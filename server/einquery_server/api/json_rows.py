"""Results as JSON. Columns are converted whole; only values that JSON cannot hold are touched one by one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from einquery.dense import Dense, Labels, numpy_type
from einquery.text import as_text, is_text

RAW_TYPES = ("BIT", "UHUGEINT")  # these reach Arrow as their bits
EXACT = 2**53  # a double holds every integer up to here
CELLS_AT_ONCE = 1 << 14  # few enough that other threads are not kept from the interpreter
_SPECIAL = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS, default=str)


def row_chunks(batches: Iterable[pa.RecordBatch], types: list[str]) -> Iterator[bytes]:
    """The inside of the "rows" array, in pieces. `types` are the columns' SQL types."""
    first = True
    for batch in batches:
        step = max(1, CELLS_AT_ONCE // max(1, batch.num_columns))
        for start in range(0, batch.num_rows if batch.num_columns else 0, step):
            pairs = zip((batch if batch.num_rows <= step else batch.slice(start, step)).columns, types, strict=True)
            rows = orjson.dumps(list(zip(*(column_values(column, kind) for column, kind in pairs), strict=True)))
            yield rows[1:-1] if first else b"," + rows[1:-1]
            first = False


def small_grid(dense: Dense, types: list[str]) -> bytes | None:
    """The same for a small, whole grid of numbers, or else None. Making Arrow rows first would take twice as long."""
    size = math.prod(dense.shape)
    if not 0 < size * len(types) <= CELLS_AT_ONCE or dense.present is not None:
        return None
    columns = []
    for column, kind, sql_type in zip(dense.columns, dense.schema.types, types, strict=True):
        if isinstance(column, Labels):
            run = math.prod(dense.shape[column.axis + 1 :])
            cycle = [label for label in column_values(column.values, sql_type) for _ in range(run)]
            columns.append(cycle * (size // len(cycle)))
        elif column.valid is None and (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            columns.append(_numbers(column.values.astype(numpy_type(kind), copy=False).reshape(-1)))
        else:
            return None
    return orjson.dumps(list(zip(*columns, strict=True)))[1:-1]


def column_values(column: pa.Array, sql_type: str) -> list[Any]:
    if sql_type == "UHUGEINT" and pa.types.is_decimal(column.type):
        return [None if value is None else _whole(int(value) % 2**128) for value in column.to_pylist()]
    if sql_type == "BIT" and pa.types.is_binary(column.type):  # the first byte counts the bits of padding
        return [raw and "".join(f"{byte:08b}" for byte in raw[1:])[raw[0] :] for raw in column.to_pylist()]
    return values(column)


def values(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return values(column.dictionary_decode())
    if pa.types.is_null(kind):
        return [None] * len(column)
    if column.null_count:
        cells = np.full(len(column), None)
        valid = column.is_valid()
        cells[valid.to_numpy(zero_copy_only=False)] = np.fromiter(values(column.filter(valid)), object)
        return list(cells.tolist())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return _numbers(column.to_numpy())
    if pa.types.is_decimal(kind):
        return _decimals(column)
    if pa.types.is_boolean(kind) or is_text(kind):
        return list(column.to_numpy(zero_copy_only=False).tolist())
    return _nested(column) if pa.types.is_nested(kind) else values(as_text(column))


def _numbers(numbers: np.ndarray) -> list[Any]:
    unfit = ~np.isfinite(numbers) if numbers.dtype.kind == "f" else (numbers > EXACT) | (numbers < -EXACT)
    cells = list(numbers.tolist())
    for at in unfit.nonzero()[0].tolist():
        cells[at] = _SPECIAL.get(str(cells[at]), str(cells[at]))
    return cells


def _whole(number: int) -> int | str:
    return number if abs(number) <= EXACT else str(number)


def _decimals(column: pa.Array) -> list[Any]:
    """A number where the nearest double prints as the same value, which it does for any 15 digits."""
    if not column.type.scale:
        try:
            return values(column.cast(pa.int64()))
        except pa.ArrowInvalid:
            return [_whole(int(value)) for value in column.to_pylist()]
    texts = column.cast(pa.string())
    cells = list(texts.cast(pa.float64()).to_numpy().tolist())
    long = pc.greater(pc.binary_length(pc.utf8_trim(texts, "-0.")), 15)
    for at in np.flatnonzero(long.to_numpy(zero_copy_only=False)).tolist():
        exact = Decimal(texts[at].as_py())
        if Decimal(repr(cells[at])) != exact:
            cells[at] = format(exact, "f")
    return cells


def _nested(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_map(kind):  # keys need not be text, so a map is a list of [key, value] pairs
        column = column.view(pa.list_(kind.field(0)))
        entries = zip(*map(values, column.flatten().flatten()), strict=True)
        return _split(entries, column)
    if isinstance(kind, _LISTS):
        return _split(iter(values(column.flatten())), column)
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        rows = zip(*map(values, column.flatten()), strict=True) if names else [()] * len(column)
        return [dict(zip(names, row, strict=True)) for row in rows] if len(set(names)) == len(names) else list(rows)
    if pa.types.is_union(kind) and kind.mode == "sparse":
        members = {code: values(column.field(at)) for at, code in enumerate(kind.type_codes)}
        codes = np.frombuffer(column.buffers()[1], np.int8, len(column), column.offset)
        return [members[code][at] for at, code in enumerate(codes.tolist())]
    return values(as_text(column))


def _split(items: Iterator[Any], lists: pa.Array) -> list[Any]:
    return [list(itertools.islice(items, length)) for length in pc.list_value_length(lists).to_numpy().tolist()]
