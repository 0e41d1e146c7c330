"""A result as a CSV or Parquet file, in pieces that can be sent while later rows are still being computed."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from einquery.text import as_text, csv_chunks
from einquery_server.api.encodings import spelled_out
from einquery_server.results import Result

MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


def file_chunks(result: Result, kind: str) -> Iterator[Any]:
    schema, batches = spelled_out(result)
    return csv_chunks(schema, batches, spreadsheet_safe=True) if kind == "csv" else _parquet_chunks(schema, batches)


class _Sink(io.RawIOBase):
    """A file that collects what is written to it."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(bytes(data))
        return len(data)


def _parquet_chunks(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Intervals and unions, which pyarrow cannot write, become text. A repeated column name gets a suffix."""
    native = [_is_writable(field) for field in schema]
    types = [field.type if kept else pa.large_string() for field, kept in zip(schema, native, strict=True)]
    stored, sink = pa.schema(zip(_distinct(schema.names), types, strict=True)), _Sink()
    with pyarrow.parquet.ParquetWriter(sink, stored) as writer:
        for batch in batches:
            columns = [column if kept else as_text(column) for column, kept in zip(batch.columns, native, strict=True)]
            writer.write_batch(pa.record_batch(columns, schema=stored))
            yield from sink.pieces
            sink.pieces.clear()
    yield from sink.pieces


def _is_writable(field: pa.Field) -> bool:
    try:
        pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


def _distinct(names: list[str]) -> list[str]:
    """`v, v` gives `v, v_1`. Readers refuse a file in which two columns have one name."""
    taken, distinct = set(names), dict[str, None]()
    for name in names:
        chosen, suffix = name, 0
        while chosen in distinct or (suffix and chosen in taken):
            suffix += 1
            chosen = f"{name}_{suffix}"
        distinct[chosen] = None
    return list(distinct)
