"""As much of a result as a browser tab can hold, and the recent results that it may ask to save."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from cachetools import TTLCache

from einquery.text import sql_type
from einquery_server import memory
from einquery_server.api.json_rows import dumps, row_chunks
from einquery_server.results import Result
from einquery_server.stats import Stats

MAX_ROWS = 1 << 20  # a global grid of quarter degrees fits
MAX_CELLS = 1 << 22
MAX_BYTES = 32 << 20  # as Arrow

KEPT_BYTES = 128 << 20
KEPT_S = 1800


class Preview(NamedTuple):
    batches: list[pa.RecordBatch]
    complete: bool  # the result has no other rows


def read_preview(result: Result) -> Preview:
    """Stops at the first limit that it meets, so that the rest of a streamed result is never computed."""
    batches: list[pa.RecordBatch] = []
    rows_left, bytes_left = min(MAX_ROWS, MAX_CELLS // max(1, len(result.schema))), MAX_BYTES
    for batch in memory.gather(result.batches(), "the rows to show"):
        if not batch.num_rows:
            continue
        count = min(batch.num_rows, rows_left)
        while count and batch.slice(0, count).nbytes > bytes_left:
            count //= 2
        if count < batch.num_rows:
            return Preview([*batches, batch.slice(0, count)], False)
        batches.append(batch)
        rows_left, bytes_left = rows_left - count, bytes_left - batch.nbytes
    return Preview(batches, True)


def preview_json(result: Result, preview: Preview, facts: dict[str, Any], max_bytes: int) -> Iterator[bytes]:
    """`{"rows", "columns", "complete"}` and `facts`. Rows are spelled as /v1/query spells them."""
    types = [sql_type(kind) for kind in result.schema.types] if result.types is None else result.types
    columns = [{"name": name, "type": kind} for name, kind in zip(result.schema.names, types, strict=True)]
    yield b'{"rows":['
    for piece in row_chunks(preview.batches, types):
        if (max_bytes := max_bytes - len(piece)) < 0:
            break
        yield piece
    yield b"]," + dumps({"columns": columns, "complete": preview.complete and max_bytes >= 0, **facts})[1:]


class _Kept(NamedTuple):
    stream: pa.Buffer  # Arrow IPC
    types: list[str] | None


class RecentResults:
    """Whole results, by unguessable ids. Running a query again could give other rows than those on the screen."""

    def __init__(self) -> None:
        self._kept: TTLCache[str, _Kept] = TTLCache(KEPT_BYTES, KEPT_S, getsizeof=lambda kept: kept.stream.size)
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return int(self._kept.currsize)

    def evict(self) -> bool:
        with self._lock, contextlib.suppress(KeyError):
            return bool(self._kept.popitem())
        return False

    def keep(self, result: Result, batches: list[pa.RecordBatch]) -> str | None:
        """Stores a copy, since a batch may be a slice that keeps a whole tensor in memory. None if it is too large."""
        sink = pa.BufferOutputStream()
        try:
            with (
                memory.reserve(2 * sum(map(pa.ipc.get_record_batch_size, batches)), "keeping the result"),
                pa.ipc.new_stream(sink, result.schema) as writer,
            ):
                for batch in batches:
                    writer.write_batch(batch)
        except memory.NoMemory:
            return None
        if sink.tell() > KEPT_BYTES // 2:
            return None
        result_id = secrets.token_urlsafe()
        with self._lock:
            self._kept[result_id] = _Kept(sink.getvalue(), result.types)
        return result_id

    def find(self, result_id: str | None) -> Result | None:
        with self._lock:
            kept = self._kept.get(result_id or "")
        if kept is None:
            return None
        reader = pa.ipc.open_stream(kept.stream)
        return Result(reader.schema, reader, Stats(), types=kept.types)
