"""The bytes that Arrow data takes once it is decoded, found without decoding it.

Dictionaries, runs, views and the null type let a few bytes stand for any number of values, so the size of the buffers
says little. Sizes are floats here, which cannot overflow. The arrays must have been validated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

PIECE_BYTES = 16 << 20  # how much of an upload is decoded at a time

_OFFSET_BYTES = 4.0
_STEP = 1 << 18  # values that are measured one by one are taken this many at a time


def decoded_bytes(batch: pa.RecordBatch) -> int:
    start, stop = np.array([0]), np.array([batch.num_rows])
    return int(sum(span_bytes(column, start, stop)[0] for column in batch.columns))


def pieces(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Slices of up to PIECE_BYTES once decoded, or of a single row, each with that size."""
    size = decoded_bytes(batch)
    if size <= PIECE_BYTES or batch.num_rows == 1:
        yield batch, size
        return
    rows = max(1, batch.num_rows // math.ceil(size / PIECE_BYTES))
    for start in range(0, batch.num_rows, rows):
        yield from pieces(batch.slice(start, rows))


def longest(array: pa.Array) -> float:
    """The decoded size of the largest value."""
    steps = (np.arange(start, min(start + _STEP, len(array))) for start in range(0, len(array), _STEP))
    return max((float(span_bytes(array, places, places + 1).max()) for places in steps), default=0)


def span_bytes(array: pa.Array, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The decoded size of `array[start:stop]`, for each start and stop."""
    kind, counts = array.type, (stops - starts).astype(float)
    if not counts.any():
        return counts
    if isinstance(kind, pa.BaseExtensionType):
        return span_bytes(array.storage, starts, stops)
    if types.is_struct(kind) or (types.is_union(kind) and kind.mode == "sparse"):
        return sum((span_bytes(array.field(at), starts, stops) for at in range(kind.num_fields)), counts)
    if types.is_fixed_size_list(kind):
        first, last = ((edge + array.offset) * kind.list_size for edge in (starts, stops))
        return counts + span_bytes(array.values, first, last)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        offsets = array.offsets.to_numpy()
        return _OFFSET_BYTES * counts + span_bytes(array.values, _wide(offsets[starts]), _wide(offsets[stops]))
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        offsets = own_buffer(array, 1, "i4" if kind in (pa.string(), pa.binary()) else "i8")
        return _OFFSET_BYTES * counts + (offsets[stops] - offsets[starts])
    if types.is_run_end_encoded(kind):
        return _run_bytes(array, starts + array.offset, stops + array.offset)
    if (measure := _measure_of_each(kind)) is not None:
        return _summed(array, measure, starts, stops)
    return counts * (1 if types.is_null(kind) else max(1, kind.bit_width // 8))


def own_buffer(array: pa.Array, number: int, dtype: str) -> np.ndarray:
    """One of an array's buffers, from the array's first value on."""
    buffer, width = array.buffers()[number] or b"", np.dtype(dtype).itemsize
    return np.frombuffer(buffer, dtype, len(buffer) // width)[array.offset :]


def _measure_of_each(kind: pa.DataType) -> Callable[[pa.Array], np.ndarray] | None:
    """For types whose values lie anywhere in their buffers."""
    if types.is_dictionary(kind):
        return _dictionary_bytes
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return _view_bytes
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return _list_view_bytes
    return _dense_union_bytes if types.is_union(kind) else None


def _summed(
    array: pa.Array, measure: Callable[[pa.Array], np.ndarray], starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    totals, end = np.zeros(len(starts)), int(stops.max())
    for first in range(int(starts.min()), end, _STEP):
        part = array[first : min(first + _STEP, end)]
        running = np.concatenate([[0], measure(part).cumsum(dtype=float)])
        totals += running[(stops - first).clip(0, len(part))] - running[(starts - first).clip(0, len(part))]
    return totals


def _dictionary_bytes(array: pa.Array) -> np.ndarray:
    if not len(array.dictionary):
        return np.ones(len(array))
    indices = _wide(array.indices.fill_null(0).to_numpy())
    return span_bytes(array.dictionary, indices, indices + 1)


def _view_bytes(array: pa.Array) -> np.ndarray:
    lengths = own_buffer(array, 1, "(4,)i4")[: len(array), 0]
    return _OFFSET_BYTES + lengths * array.is_valid().to_numpy(zero_copy_only=False)


def _list_view_bytes(array: pa.Array) -> np.ndarray:
    offsets = _wide(array.offsets.to_numpy())
    return _OFFSET_BYTES + span_bytes(array.values, offsets, offsets + array.sizes.to_numpy())


def _dense_union_bytes(array: pa.Array) -> np.ndarray:
    codes, offsets = own_buffer(array, 1, "i1")[: len(array)], _wide(own_buffer(array, 2, "i4")[: len(array)])
    sizes = np.full(len(array), 8.0 * array.type.num_fields)  # decoded, every member has a slot in every row
    for at, code in enumerate(array.type.type_codes):
        own = codes == code
        sizes[own] += span_bytes(array.field(at), offsets[own], offsets[own] + 1)
    return sizes


def _run_bytes(array: pa.Array, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    ends = array.run_ends.to_numpy()
    first, last = np.searchsorted(ends, [starts.min(), stops.max()])
    runs = np.arange(first, last + 1)
    edges = np.concatenate([[ends[first - 1] if first else 0], ends[runs]]).astype(float)
    running = np.concatenate([[0], (span_bytes(array.values, runs, runs + 1) * np.diff(edges)).cumsum()])
    return np.asarray(np.interp(stops, edges, running) - np.interp(starts, edges, running))


def _wide(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.int64, copy=False)
