"""The batches that a Flight client sends."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Any

import pyarrow as pa
from pyarrow import flight

from einquery import wire
from einquery_server.api.admission import WATCH_INTERVAL_S, Job, stalled
from einquery_server.api.flight.calls import Call
from einquery_server.api.uploads import Meter, cut_off
from einquery_server.errors import RequestError

_READ_AHEAD_BYTES = 16 << 20  # after a larger batch, the next is not read until it is asked for


class Incoming:
    """An upload's batches, read on a thread of their own.

    A server cannot interrupt a Flight read. If the engine made that read, a client that stalled would keep its worker
    and its transaction for ever.
    """

    def __init__(self, call: Call, job: Job, reader: flight.MetadataRecordBatchReader, needs_commit: bool) -> None:
        self._call, self._job, self._reader, self._needs_commit = call, job, reader, needs_commit
        self._arrived: queue.Queue[Any] = queue.Queue(2)
        self._stopped, self._wanted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._read, name="einquery-upload", daemon=True)
        self._schema: pa.Schema | None = None
        self._ended = False

    def __enter__(self) -> Incoming:
        self._thread.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._job.close()
        self._stopped.set()
        with contextlib.suppress(queue.Empty):
            while True:
                self._arrived.get_nowait()
        self._thread.join()  # the reader dies with the call, so the call must outlast the read

    @property
    def schema(self) -> pa.Schema:
        if self._schema is None:
            self._schema = self._take()
        return self._schema

    def __iter__(self) -> Incoming:
        return self

    def __next__(self) -> pa.RecordBatch:
        _ = self.schema
        batch = None if self._ended else self._take()
        if batch is None:
            self._ended = True
            raise StopIteration
        return batch

    def _take(self) -> Any:
        patience = self._call.service.settings.idle_timeout_s
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            self._job.check()
            if self._arrived.empty():
                self._wanted.set()
            with contextlib.suppress(queue.Empty):
                item = self._arrived.get(timeout=WATCH_INTERVAL_S)
                if isinstance(item, RequestError):
                    raise item
                return item
        raise stalled(patience)

    def _read(self) -> None:
        try:
            self._arrived.put(self._reader.schema)
            while not self._stopped.is_set() and (size := self._pass_on_chunk()) is not None:
                if size > _READ_AHEAD_BYTES:
                    self._wanted.clear()
                    while not (self._stopped.is_set() or self._wanted.wait(WATCH_INTERVAL_S)):
                        pass
        except RequestError as error:
            self._arrived.put(RequestError(error.code, error.message, error.status))  # its traceback holds the batch
        except Exception as error:
            self._arrived.put(RequestError("invalid_upload", f"cannot read the upload: {error}"))

    def _pass_on_chunk(self) -> int | None:
        """Returns its size, or None at the end. Arrow has decompressed a batch before its size can be known."""
        try:
            batch, note = self._reader.read_chunk()
        except StopIteration:  # a call that the client aborted ends this way too
            whole = not self._needs_commit and not self._call.context.is_cancelled()
            self._arrived.put(None if whole else cut_off("the client did not finish it"))
            return None
        if batch is None:
            if self._needs_commit and note is not None and note.to_pybytes() == wire.COMMIT:
                self._arrived.put(None)
                return None
            return 0
        size: int = batch.get_total_buffer_size()
        if size > _READ_AHEAD_BYTES or not self._needs_commit:  # the client's own small pieces are not batches of rows
            Meter(self._call.service.settings).foresee(size, size)
        # gRPC's buffers are not aligned, which only a stream of bytes can bear. Decompressed ones are.
        if not self._needs_commit:
            batch = pa.RecordBatch.from_arrays(list(map(_aligned, batch.columns)), schema=batch.schema)
        self._arrived.put(batch)
        return size


def _aligned(column: pa.Array) -> pa.Array:
    return column if _is_aligned(column) else column.copy_to(pa.default_cpu_memory_manager())


def _is_aligned(array: pa.Array) -> bool:
    """False wherever a dictionary is nested, since `buffers` leaves its values out."""
    if isinstance(array, pa.DictionaryArray):
        return _is_aligned(array.indices) and _is_aligned(array.dictionary)
    aligned = all(buffer is None or not buffer.size or buffer.address % 16 == 0 for buffer in array.buffers())
    return aligned and not _has_dictionary(array.type)


def _has_dictionary(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return pa.types.is_dictionary(kind) or any(_has_dictionary(kind.field(at).type) for at in range(kind.num_fields))
