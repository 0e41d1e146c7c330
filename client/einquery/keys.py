"""Which columns of a result are its axes, and the order of each axis's labels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery.arrays import VALUE
from einquery.errors import Error
from einquery.text import is_numeric

Order: TypeAlias = pa.Array | Literal["descending"] | None  # the labels in order; by default they ascend

_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])


def plain(column: pa.Array) -> pa.Array:
    """The column in a type that Arrow can sort and NumPy can hold: an interval with no months is a duration."""
    if pa.types.is_interval(column.type) and len(column):
        parts = np.frombuffer(column.buffers()[1], _INTERVAL, len(column), column.offset * _INTERVAL.itemsize)
        null = column.is_null().to_numpy(zero_copy_only=False)
        if not parts["months"][~null].any():
            microseconds = parts["days"].astype(np.int64) * 86_400_000_000 + parts["nanoseconds"] // 1000
            return pa.array(microseconds, pa.duration("us"), mask=null)
    return column


def encode(column: pa.Array, order: Order = None) -> tuple[pa.Array, np.ndarray]:
    """The distinct labels in order, NULL last, and the position of each row's label among them."""
    if pa.types.is_dictionary(column.type):  # an ENUM ascends in the order that its values were declared
        order, column = column.dictionary if order is None else order, column.dictionary_decode()
    column = plain(column)
    if pa.types.is_null(column.type):
        return column.slice(0, 1), np.zeros(len(column), np.intp)
    if pa.types.is_floating(column.type):  # -0.0 is 0.0, and every NaN is the same NaN
        zero = pa.scalar(0.0, column.type)
        column = pc.if_else(pc.is_nan(column), pa.scalar(math.nan, column.type), pc.add(column, zero))
    encoded = column.dictionary_encode(null_encoding="encode")
    labels = encoded.dictionary
    descending = isinstance(order, str)
    ranks = pc.array_sort_indices(labels, order="descending" if descending else "ascending").to_numpy()
    if isinstance(order, pa.Array) and (known := _cast(order, labels.type)) is not None:
        places = pc.index_in(labels.take(ranks), known).fill_null(len(known)).to_numpy()
        ranks = ranks[np.argsort(places, kind="stable")]
    positions = np.empty(len(ranks), np.intp)
    positions[ranks] = np.arange(len(ranks))
    return labels.take(ranks), positions[encoded.indices.to_numpy()]


def _cast(labels: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        return labels.cast(kind)
    except pa.ArrowException:
        return None


def infer(table: pa.Table, known_keys: Collection[str], known_values: Collection[str]) -> list[str]:
    """The key columns, where the names, types and rows leave no doubt. The rest are values."""
    names = table.schema.names
    kinds = dict(zip(names, table.schema.types, strict=True))
    if len(names) == 1:
        return []
    unsure = [n for n in names if n not in known_keys and n not in known_values and is_numeric(kinds[n])]
    values = [n for n in names if n not in known_keys and (n in known_values or (n in unsure and "(" in n))]
    if not values and not unsure and names[-1] not in known_keys:  # booleans, text or dates, after their keys
        values = names[-1:]
    unsure = [n for n in unsure if n not in values]
    inexact = [n for n in unsure if not pa.types.is_integer(kinds[n])]
    if not values and unsure:
        sole_float = len(inexact) == 1 and len(names) > 2 and not _is_grid(table, [n for n in names if n != unsure[-1]])
        values = [VALUE if VALUE in unsure else inexact[0] if sole_float else unsure[-1]]
    keys = [n for n in names if n not in values]
    doubtful = [n for n in unsure if n not in values]
    if values == [VALUE] and not set(inexact) & set(doubtful):
        return keys
    if values and table.num_rows <= 1 and not set(inexact) & set(doubtful):
        return keys
    # A number is a key only if the rows need it to tell them apart.
    while doubtful and _is_unique(table, [n for n in keys if n != doubtful[-1]]):
        last = doubtful.pop()
        if last not in inexact:
            if not known_keys and _is_grid(table, keys):  # an axis of extent 1
                break
            values = values if known_keys and set(keys) - {last, *doubtful} else []
        keys.remove(last)
    if not values or not _is_unique(table, keys):
        raise Error(
            f"cannot tell which of the columns ({', '.join(names)}) are keys; name them with dims=, and the value "
            "with value=",
            "ambiguous",
        )
    return keys


def _is_unique(table: pa.Table, names: Sequence[str]) -> bool:
    codes, size = np.zeros(table.num_rows, np.int64), 1
    for name in names:
        labels, positions = encode(table.column(name).combine_chunks())
        codes, size = codes * len(labels) + positions, size * len(labels)
        if size > 8 * table.num_rows:  # renumber, so that the codes cannot overflow
            renumbered = pa.array(codes).dictionary_encode()
            codes, size = renumbered.indices.to_numpy().astype(np.int64), len(renumbered.dictionary)
    if size < table.num_rows:
        return False
    seen = np.zeros(size, bool)
    seen[codes] = True
    return bool(np.count_nonzero(seen) == table.num_rows)


def _is_grid(table: pa.Table, names: Sequence[str]) -> bool:
    cells = math.prod(len(table.column(name).unique()) for name in names)
    return cells == table.num_rows and _is_unique(table, names)
