"""Arrow IPC, as a stream or as a file (Feather)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from einquery.errors import Error


def read(file: IO[bytes]) -> pa.RecordBatchReader:
    magic, size = file.read(6), file.seek(0, 2)
    file.seek(0)
    source = pa.PythonFile(file, "r")  # not a memory map, whose pages would count as memory in use
    if magic == b"ARROW1":
        stored = pa.ipc.open_file(source)
        return pa.RecordBatchReader.from_batches(stored.schema, map(stored.get_batch, range(stored.num_record_batches)))
    stream = pa.ipc.open_stream(source)

    def batches() -> Iterator[pa.RecordBatch]:
        end = file.tell()
        for batch in stream:
            end = file.tell()
            yield batch
        if file.tell() == end:  # a stream that is cut between two batches parses cleanly
            raise Error("the Arrow stream is cut off: it has no end marker", "incomplete_upload")
        if file.tell() < size:
            raise Error(f"{size - file.tell():,} bytes follow the end of the Arrow stream", "invalid_upload")

    return pa.RecordBatchReader.from_batches(stream.schema, batches())
