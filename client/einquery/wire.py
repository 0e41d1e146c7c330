"""The dense form on the wire: a JSON manifest, then raw bytes in a stream of one-column batches.

The bytes are the segments that the manifest implies, end to end: for each column its labels (raw integers, or Arrow
IPC) or its cells and their validity (row-major), then the presence mask. A large result comes over several
streams, in pieces. Each stream takes the next piece when it is free, and gives its number as the batch's metadata.
"""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from einquery import ipc_sizes
from einquery.arrays import BFLOAT16, native
from einquery.dense import Cells, Dense, Labels, numpy_type

VERSION = 1
SCHEMA = pa.schema([pa.field("bytes", pa.uint8(), nullable=False)])
BATCH_BYTES = 1 << 20
STREAM_BYTES = 2 << 20  # of the dense form in one batch; fewer, larger batches cost the receiver fewer page faults
MOST_INLINE_BYTES = 64 << 10  # of the numbers inside a command, which gRPC copies several times
MAX_RANK = 64
VECTOR_RANK = 2  # of a parameter that is sent as raw numbers

# Schema metadata keys, and the messages that are not data.
STATS = b"einquery:stats"
ATTRS = b"einquery:attrs"
POSITIONAL = b"einquery:positional"
COMMIT = b"einquery:commit"
SHARE = b"\0einquery:share:"

_TYPE_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_DTYPES = {dtype.name: dtype for dtype in (*map(np.dtype, _TYPE_CODES), BFLOAT16)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}  # NumPy spells a name out anew each time

_ALIGNMENT = 16  # of each run of small arrays

Manifest = dict[str, Any]
SmallForm = tuple[Sequence[int], str, Sequence[int]]  # the numbers of some small arrays, their type and their shape


class WireError(ValueError):
    """The bytes or their manifest are not a dense form."""


def pack(dense: Dense) -> tuple[Manifest, list[np.ndarray]]:
    """The manifest and the segments. Cells that are already row-major are not copied."""
    columns: list[dict[str, Any]] = []
    segments = []
    for column in dense.columns:
        if isinstance(column, Cells):
            columns.append(
                {"dtype": _NAMES[column.values.dtype.newbyteorder("=")], "nullable": column.valid is not None}
            )
            segments += [_bytes(array) for array in (column.values, column.valid) if array is not None]
        elif column.positional:
            columns.append({"axis": column.axis, "bytes": None})
        elif pa.types.is_integer(column.values.type) and not column.values.null_count:
            segments.append(_bytes(column.values.to_numpy()))
            columns.append({"axis": column.axis, "bytes": segments[-1].size, "raw": True})
        else:
            segments.append(np.frombuffer(serialize(column.values), np.uint8))
            columns.append({"axis": column.axis, "bytes": segments[-1].size})
    if dense.present is not None:
        segments.append(_bytes(dense.present))
    manifest = {
        "schema": base64.b64encode(dense.schema.serialize()).decode(),
        "shape": [int(extent) for extent in dense.shape],
        "columns": columns,
        "holes": dense.present is not None,
    }
    return manifest, segments


class DenseLayout:
    """The segments that a manifest describes. It checks the manifest, and knows their size before allocating any."""

    def __init__(self, manifest: Manifest) -> None:
        try:
            self._schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(manifest["schema"], validate=True)))
            self.shape = tuple(_count(extent, "an extent") for extent in manifest["shape"])
            if len(self.shape) > MAX_RANK:
                raise ValueError(f"it has more than {MAX_RANK} axes")
            self.cells = math.prod(self.shape)
            self._columns = list(manifest["columns"])
            self._holes = bool(manifest["holes"])
            self._implied_bytes = 0
            pairs = zip(self._columns, self._schema, strict=True)
            self._sizes = [size for column, field in pairs for size in self._measure(column, field)]
            self._sizes += [self.cells] * self._holes
        except (ValueError, TypeError, KeyError, OSError, pa.ArrowException) as error:
            raise WireError(f"the dense form's manifest is not valid: {error!r}") from None
        self.nbytes = max(sum(self._sizes) + self._implied_bytes, self.cells)

    def _measure(self, column: dict[str, Any], field: pa.Field) -> list[int]:
        if "dtype" in column:
            dtype = _DTYPES[column["dtype"]]
            return [self.cells * dtype.itemsize] + [self.cells] * bool(column["nullable"])
        if _count(column["axis"], "an axis") >= len(self.shape):
            raise ValueError(f"column {field.name} is on an axis that does not exist")
        if column["bytes"] is not None:
            return [_count(column["bytes"], "a length")]
        if not pa.types.is_integer(field.type):
            raise ValueError(f"column {field.name} has no labels, so it must be an integer")
        self._implied_bytes += 8 * self.shape[column["axis"]]
        return []

    def allocate(self) -> list[np.ndarray]:
        # Arrow's pool reuses freed pages. Fresh ones cost a fault each, which takes longer than the transfer.
        return [
            np.empty(size, np.uint8) if size < BATCH_BYTES else np.frombuffer(pa.allocate_buffer(size), np.uint8)
            for size in self._sizes
        ]

    def unpack(self, segments: Sequence[np.ndarray]) -> Dense:
        """The table, over the filled segments themselves."""
        rest = iter(segments)
        try:
            columns = tuple(self._column(c, f, rest) for c, f in zip(self._columns, self._schema, strict=True))
            return Dense(self._schema, self.shape, columns, self._mask(next(rest)) if self._holes else None)
        except (ValueError, OSError, struct.error, pa.ArrowException) as error:
            raise WireError(f"the dense form is not valid: {error}") from None

    def _column(self, column: dict[str, Any], field: pa.Field, rest: Iterator[np.ndarray]) -> Labels | Cells:
        if "dtype" in column:
            dtype, raw = _DTYPES[column["dtype"]], next(rest)
            values = self._mask(raw) if dtype.kind == "b" else raw.view(dtype).reshape(self.shape)
            return Cells(values, self._mask(next(rest)) if column["nullable"] else None)
        extent = self.shape[column["axis"]]
        if column["bytes"] is None:
            positions = pa.Array.from_buffers(
                pa.int64(), extent, [None, pa.py_buffer(np.arange(extent, dtype=np.int64))]
            )
            return Labels(column["axis"], positions if field.type == pa.int64() else positions.cast(field.type), True)
        if column.get("raw") and pa.types.is_integer(field.type):
            raw = next(rest).view(numpy_type(field.type))
            labels = pa.Array.from_buffers(field.type, raw.size, [None, pa.py_buffer(raw)])
        else:
            labels = deserialize(next(rest))
        if len(labels) != extent or labels.type != field.type:
            raise ValueError(f"{field.name} needs {extent} labels of {field.type}, not {len(labels)} of {labels.type}")
        return Labels(column["axis"], labels)

    def _mask(self, raw: np.ndarray) -> np.ndarray:
        if raw.max(initial=0) > 1:
            raise ValueError("a boolean is neither 0 nor 1")
        return raw.view(bool).reshape(self.shape)


def plain_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are set, as JSON can hold them."""
    return {name: v.item() if isinstance(v, np.generic) else v for name, v in fields.items() if v is not None}


def can_pack(dtype: np.dtype) -> bool:
    return dtype in _NAMES


def pack_small(arrays: Mapping[int, np.ndarray]) -> tuple[list[SmallForm], np.ndarray]:
    """Numbered arrays as one segment, with none of the cost that the dense form has for each."""
    alike: dict[tuple[np.dtype, tuple[int, ...]], list[int]] = {}
    for number, array in arrays.items():
        alike.setdefault((array.dtype, array.shape), []).append(number)
    runs = [b"".join([arrays[number].tobytes() for number in numbers]) for numbers in alike.values()]
    forms: list[SmallForm] = [(numbers, _NAMES[dtype], shape) for (dtype, shape), numbers in alike.items()]
    return forms, np.frombuffer(b"".join([run + bytes(-len(run) % _ALIGNMENT) for run in runs]), np.uint8)


class SmallLayout:
    """The segment that `pack_small` makes. It knows the size before any of it is allocated."""

    def __init__(self, forms: Sequence[SmallForm]) -> None:
        self._forms, self._starts = forms, list[int]()
        self.cells = self.nbytes = 0
        for numbers, name, shape in forms:
            if name not in _DTYPES:
                raise WireError(f"an array has the unknown type {name[:60]!r}")
            self._starts.append(self.nbytes)
            self.cells += len(numbers) * max((math.prod(shape), *shape))
            self.nbytes += -(-len(numbers) * math.prod(shape) * _DTYPES[name].itemsize // _ALIGNMENT) * _ALIGNMENT

    def unpack(self, segment: np.ndarray) -> dict[int, np.ndarray]:
        if segment.size != self.nbytes:
            raise WireError("the bytes do not fit the arrays' shapes")
        arrays: dict[int, np.ndarray] = {}
        for (numbers, name, shape), start in zip(self._forms, self._starts, strict=True):
            rows = np.ndarray((len(numbers), math.prod(shape)), _DTYPES[name], segment, start)
            rows = rows.view(np.uint8) != 0 if name == "bool" else rows
            arrays.update(zip(numbers, [row.reshape(shape) for row in rows], strict=True))
        return arrays


def pieces(segments: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
    """Views of up to `size` bytes that cover the segments in order, one batch each."""
    return [segment[at : at + size] for segment in segments for at in range(0, segment.size, size)]


def place(missing: dict[bytes, np.ndarray], number: bytes, batch: pa.RecordBatch) -> None:
    """Copy a batch into its piece, which leaves `missing`."""
    piece, data = missing.pop(number, None), bytes_of(batch)
    if piece is None or piece.size != data.size:
        raise WireError("a batch does not fit the dense form's manifest")
    piece[:] = data


def batch_of(piece: np.ndarray) -> pa.RecordBatch:
    """The bytes as a batch, with no copy."""
    column = pa.Array.from_buffers(pa.uint8(), piece.size, [None, pa.py_buffer(piece)])
    return pa.RecordBatch.from_arrays([column], schema=SCHEMA)


def batches(segments: Sequence[np.ndarray]) -> Iterator[pa.RecordBatch]:
    return map(batch_of, pieces(segments, STREAM_BYTES))


def fill(segments: Sequence[np.ndarray], arriving: Iterator[pa.RecordBatch]) -> None:
    """Copy batches into the segments until those are full. No batch spans two segments."""
    for segment in segments:
        done = 0
        while done < segment.size:
            batch = next(arriving, None)
            if batch is None:
                raise WireError("the stream ended before all the bytes of the dense form had arrived")
            data = bytes_of(batch)
            if data.size > segment.size - done:
                raise WireError("a batch does not fit the dense form's manifest")
            segment[done : done + data.size] = data
            done += data.size


def fill_from(segments: Sequence[np.ndarray], data: bytes) -> None:
    if len(data) != sum(segment.size for segment in segments):
        raise WireError("the bytes do not fit the dense form's manifest")
    start = 0
    for segment in segments:
        segment[:] = np.frombuffer(data, np.uint8, segment.size, start)
        start += segment.size


def bytes_of(batch: pa.RecordBatch) -> np.ndarray:
    if batch.num_columns != 1 or (column := batch.column(0)).type != pa.uint8():
        raise WireError("the data must arrive as one column of bytes")
    return np.frombuffer(column.buffers()[1] or b"", np.uint8, len(column), column.offset)  # checks the bounds


def slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Rows in batches that gRPC moves quickly, and that every Flight client accepts."""
    if batch.num_rows <= 1 or batch.get_total_buffer_size() <= 4 * BATCH_BYTES:
        yield batch
        return
    size = _row_bytes(batch)
    if size <= 4 * BATCH_BYTES:
        yield batch
        return
    rows = max(1, batch.num_rows * 2 * BATCH_BYTES // size)
    for start in range(0, batch.num_rows, rows):
        piece = batch.slice(start, rows)
        yield from slices(piece) if 4 * BATCH_BYTES < _row_bytes(piece) < size else [piece]  # rows of uneven size


def _row_bytes(batch: pa.RecordBatch) -> int:
    return max(1, pa.ipc.get_record_batch_size(batch))


class _Sink:
    """A file that keeps what is written to it, uncopied."""

    closed = False

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def write(self, data: Any) -> None:
        self._buffers.append(data)

    def take(self) -> list[Any]:
        taken, self._buffers = self._buffers, []
        return taken


def ipc_stream(
    schema: pa.Schema, rows: Iterable[pa.RecordBatch], compression: str | None = None
) -> Iterator[tuple[list[Any], int]]:
    """An Arrow IPC stream: the buffers of each batch, with its row count. If `rows` raises, it has no end marker."""
    sink = _Sink()
    writer = pa.ipc.new_stream(sink, schema, options=pa.ipc.IpcWriteOptions(compression=compression))
    for batch in rows:
        writer.write_batch(batch)
        yield sink.take(), batch.num_rows
    writer.close()
    yield sink.take(), 0


def serialize(array: pa.Array) -> pa.Buffer:
    batch = pa.record_batch({"": array})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialize(data: Any) -> pa.Array:
    """The inverse of `serialize`, which never compresses."""
    buffer = pa.py_buffer(data)

    def admit(total: int, _: int) -> None:
        if total > buffer.size:
            raise ValueError("a serialized array may not be compressed")

    ipc_sizes.check(buffer, admit)
    table = pa.ipc.open_stream(buffer).read_all()
    if table.num_columns != 1:
        raise ValueError("an array must be serialized as one column")
    table.validate(full=True)
    return table.column(0).combine_chunks()


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(native(np.asarray(array))).reshape(-1).view(np.uint8)


def _count(value: Any, what: str) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{what} must be a whole number, not {value!r}")
    return value
