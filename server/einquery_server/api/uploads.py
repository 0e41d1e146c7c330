"""Checks on uploaded data, whichever protocol brought it."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import einquery
from einquery import arrays, sizes, wire
from einquery.dense import Cells, Dense, Labels
from einquery.ipc_sizes import CheckedStream
from einquery.loaders.csv import for_http
from einquery_server import memory
from einquery_server.api.service import too_large
from einquery_server.errors import RequestError
from einquery_server.settings import Settings

_HASHED_LABEL_BYTES = 176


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
    """Holds an upload to its limits: on all of its bytes once decoded, and on those that are in memory at once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._size = self._most_held = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size > self.settings.max_upload_bytes:
            raise too_large("the upload", self.settings, "max_upload_bytes")

    def limit(self, size: int, what: str) -> None:
        if size > self.settings.max_dense_bytes:
            raise too_large(what, self.settings, "max_dense_bytes")

    def hold(self, size: int, what: str) -> None:
        """Every part of an upload that cannot be read in smaller pieces is declared here, before it is decoded."""
        self.limit(size, what)
        if size > self._most_held:
            self._most_held = size
            memory.expect(2 * size, what)  # as it arrived, and as it is decoded

    def foresee(self, total: int, held: int) -> None:
        """For a file's metadata: it will decode to at least `total` bytes, with `held` of them in memory at once."""
        self.hold(held, "one batch of the upload, once decompressed,")
        Meter(self.settings).add(total)

    def rows(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], what: str) -> pa.RecordBatchReader:
        """For batches that the client made."""

        def held() -> Iterator[pa.RecordBatch]:
            for batch in batches:
                self.hold(batch.get_total_buffer_size(), "one batch of the upload, once decompressed,")
                yield batch

        return self.decoded_rows(schema, held(), what)

    def decoded_rows(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], what: str) -> pa.RecordBatchReader:
        """For batches whose own size is already bounded. A dictionary or a run counts for all that it stands for."""

        def counted() -> Iterator[pa.RecordBatch]:
            with parsing(what):
                for batch in batches:
                    batch.validate(full=True)
                    self.add(size := sizes.decoded_bytes(batch))
                    if size > min(self.settings.max_dense_bytes, 8 * sizes.PIECE_BYTES):
                        self.hold(int(sum(map(sizes.longest, batch.columns))), "one row of the upload, once decoded,")
                    yield batch

        with parsing(what):
            _check_names(schema)
        return pa.RecordBatchReader.from_batches(schema, counted())

    def stream(self, read: Callable[[int], bytes]) -> pa.RecordBatchReader:
        """The batches of an IPC stream that is still arriving. None is decompressed until its size is admitted."""
        with parsing("the rows"):
            return pa.ipc.open_stream(pa.PythonFile(CheckedStream(read, self.foresee), "r"))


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


def read_layout(manifest: wire.Manifest, settings: Settings) -> wire.DenseLayout:
    with parsing("the array"):
        layout = wire.DenseLayout(manifest)
    if layout.nbytes > settings.max_dense_bytes:
        raise too_large(f"a dense array of shape {layout.shape}", settings, "max_dense_bytes")
    return layout


def receive_dense(layout: wire.DenseLayout, arriving: Iterator[pa.RecordBatch]) -> Dense:
    """A dense form that is what it claims to be: a key column for each axis, and cells of their columns' types."""
    with parsing("the array"), memory.reserve(layout.nbytes, f"a dense array of shape {layout.shape}"):
        segments = layout.allocate()
        wire.fill(segments, arriving)
        dense = layout.unpack(segments)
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
            memory.expect(_HASHED_LABEL_BYTES * len(labels) + 2 * labels.get_total_buffer_size(), "checking labels")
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
