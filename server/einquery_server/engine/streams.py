"""Rows that are read from a session's cursor, and move to a file when another request needs that cursor."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa

from einquery_server.errors import RequestError

_WAIT_S = 0.05


class SessionStream:
    """`release` is called once, when the cursor is no longer needed, and is told whether the query failed."""

    def __init__(self, batches: Iterable[pa.RecordBatch], release: Callable[[bool], None]) -> None:
        self._source: Iterator[pa.RecordBatch] | None = iter(batches)
        self._release = release
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._spilled: deque[tuple[int, int]] = deque()  # the offset and size of each unread batch in the file
        self._failure: Exception | None = None  # follows the batches in the file

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        while True:
            with self._lock:
                batch = self._read_back() if self._spilled else self._fetch()
            if batch is None:
                break
            yield batch
        if self._failure is not None:
            raise self._failure

    def spill_batch(self) -> None:
        """Move one more batch to the file, unless the reader is busy with the cursor."""
        if not self._lock.acquire(timeout=_WAIT_S):
            return
        try:
            if (batch := self._fetch()) is not None:
                self._write(batch)
        except OSError as error:
            self._failure = RequestError("disk_error", f"cannot set the rest of the result aside: {error}", 507)
            self._end()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._end()
            self._spilled.clear()
            if self._file is not None:
                with contextlib.suppress(OSError):  # it flushes, and the disk may be full
                    self._file.close()

    def _fetch(self) -> pa.RecordBatch | None:
        batch = None
        try:
            batch = None if self._source is None else next(self._source, None)
        except Exception as error:
            self._failure = error
        if batch is None:
            self._end()
        return batch

    def _end(self) -> None:
        if self._source is not None:
            self._source = None
            cancelled = isinstance(self._failure, RequestError) and self._failure.code == "cancelled"
            self._release(self._failure is not None and not cancelled)

    def _write(self, batch: pa.RecordBatch) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = self._file.seek(0, os.SEEK_END)
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        self._file.flush()
        self._spilled.append((start, self._file.tell() - start))

    def _read_back(self) -> pa.RecordBatch:
        assert self._file is not None
        start, size = self._spilled.popleft()
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_next_batch()
