"""Checks on uploaded data, whichever protocol brought it."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import einquery
from einquery import arrays, wire
from einquery.dense import Cells, Dense, Labels
from einquery.loaders.csv import for_http
from einquery_server.api.service import too_large
from einquery_server.errors import RequestError
from einquery_server.settings import Settings


def cut_off(detail: str) -> RequestError:
    return RequestError("incomplete_upload", f"the upload was cut off, and nothing was stored: {detail}")


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame the client for data that a reader cannot make sense of."""
    try:
        yield
    except einquery.Error as error:
        raise RequestError(error.code, for_http(error.message)) from None
    except (pa.ArrowException, OSError, ValueError, EOFError, struct.error) as error:
        raise RequestError("invalid_upload", f"cannot read {what}: {error}") from None


class Meter:
    """Counts an upload's bytes, once decompressed, against the limit."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size > self.settings.max_upload_bytes:
            raise too_large("the upload", self.settings, "max_upload_bytes")

    def rows(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], what: str) -> pa.RecordBatchReader:
        def counted() -> Iterator[pa.RecordBatch]:
            with parsing(what):
                for batch in batches:
                    batch.validate(full=True)
                    self.add(max(batch.nbytes, batch.num_rows * batch.num_columns))  # NULLs and runs take no bytes
                    yield batch

        with parsing(what):
            _check_names(schema)
        return pa.RecordBatchReader.from_batches(schema, counted())


def _check_names(schema: pa.Schema) -> None:
    """Arrow's readers take any bytes for a name or a time zone; they fail only when Python first decodes them."""
    fields = list(schema)
    while fields:
        field = fields.pop()
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        kind = getattr(kind, "storage_type", kind)
        try:
            _ = field.name, getattr(kind, "tz", None)
        except UnicodeDecodeError as error:
            raise ValueError(f"the name {error.object[:50]!r} is not UTF-8") from None
        fields += map(kind.field, range(kind.num_fields))


def check_ipc(stream: pa.Buffer, settings: Settings) -> None:
    """Refuse an IPC stream that has no end marker, or that would decompress to too much, before any of it is read."""
    source, meter = pa.BufferReader(stream), Meter(settings)
    messages = pa.ipc.MessageReader.open_stream(source)
    end = 0
    for message in messages:
        end = source.tell()
        size = _decompressed_size(message)
        if size > settings.max_dense_bytes:
            raise too_large("one batch, once decompressed,", settings, "max_dense_bytes")
        meter.add(size)
    if source.tell() == end:  # a stream that is cut between two batches parses cleanly
        raise cut_off("the Arrow stream has no end marker")


def _decompressed_size(message: pa.ipc.Message) -> int:
    """Each buffer of a compressed batch starts with its true length. pyarrow does not expose where the buffers are."""
    if message.type not in ("record batch", "dictionary"):
        return 0
    # Not a memoryview: some Pythons crash when they collect one that is still exported, as it is in a traceback.
    flat, body = message.metadata.to_pybytes(), message.body or b""

    def follow(at: int) -> int:
        return at + int(struct.unpack_from("<I", flat, at)[0])

    def child(table: int, slot: int) -> int | None:
        vtable = table - struct.unpack_from("<i", flat, table)[0]
        listed = 4 + 2 * slot < struct.unpack_from("<H", flat, vtable)[0]
        offset = struct.unpack_from("<H", flat, vtable + 4 + 2 * slot)[0] if listed else 0
        return follow(table + offset) if offset else None

    batch = child(follow(0), 2)  # Message.header
    if batch is not None and message.type == "dictionary":
        batch = child(batch, 1)  # DictionaryBatch.data
    if batch is None or child(batch, 3) is None or (buffers := child(batch, 2)) is None:  # compression, buffers
        return len(body)
    spans = struct.iter_unpack("<qq", flat[buffers + 4 :][: 16 * struct.unpack_from("<I", flat, buffers)[0]])
    return sum(max(struct.unpack_from("<q", body, start)[0], length) for start, length in spans if length >= 8)


def open_parcel(manifest: wire.Manifest, settings: Settings) -> wire.Parcel:
    with parsing("the array"):
        parcel = wire.Parcel(manifest)
    if parcel.nbytes > settings.max_dense_bytes:
        raise too_large(f"a dense array of shape {parcel.shape}", settings, "max_dense_bytes")
    return parcel


def receive_dense(parcel: wire.Parcel, arriving: Iterator[pa.RecordBatch]) -> Dense:
    """A dense form that is what it claims to be: a key column for each axis, and cells of their columns' types."""
    with parsing("the array"):
        segments = parcel.allocate()
        wire.fill(segments, arriving)
        dense = parcel.unpack(segments)
        _check_names(dense.schema)
        axes = [column.axis for column in dense.columns if isinstance(column, Labels)]
        if sorted(axes) != list(range(len(dense.shape))) or len(axes) == len(dense.columns):
            raise ValueError("it needs one key column for each axis, and at least one value column")
        for field, column in zip(dense.schema, dense.columns, strict=True):
            if isinstance(column, Cells) and arrays.arrow_type(column.values.dtype) != field.type:
                raise ValueError(f"column {field.name} is {field.type}, but its cells are {column.values.dtype}")
    return dense


def has_distinct_labels(dense: Dense) -> bool:
    """If not, several cells share their keys, and the table is no grid."""
    for column in dense.columns:
        if isinstance(column, Labels) and not column.positional:
            labels: Any = column.values
            try:
                labels = labels.dictionary_decode() if pa.types.is_dictionary(labels.type) else labels
                if pa.types.is_floating(labels.type):
                    if pc.any(pc.is_nan(labels)).as_py():
                        return False
                    labels = pc.add(labels.cast(pa.float64()), 0.0)  # -0.0 becomes 0.0
                if labels.null_count or len(labels.unique()) < len(labels):
                    return False
            except pa.ArrowNotImplementedError:
                return False
    return True
