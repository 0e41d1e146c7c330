"""A result as a CSV or Parquet file, in pieces that can be sent while later rows are still being computed."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet

from einquery.text import as_text, csv_chunks
from einquery_server.api.json_rows import row_chunks
from einquery_server.results import Result

MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}

_RAW_TYPES = ("BIT", "UHUGEINT")  # these reach Arrow as their bits, which a reader would take for other values


def file_chunks(result: Result, kind: str) -> Iterator[Any]:
    raw = {at: sql_type for at, sql_type in enumerate(result.types or []) if sql_type in _RAW_TYPES}
    schema = pa.schema(field.with_type(pa.string()) if at in raw else field for at, field in enumerate(result.schema))
    batches = (_spell_out(batch, raw) for batch in result.batches())
    return csv_chunks(schema, batches, spreadsheet_safe=True) if kind == "csv" else _parquet_chunks(schema, batches)


def _spell_out(batch: pa.RecordBatch, raw: dict[int, str]) -> pa.RecordBatch:
    """The batch with these columns as the text that the page shows for them."""
    for at, sql_type in raw.items():
        rows = orjson.loads(b"[%b]" % b"".join(row_chunks([batch.select([at])], [sql_type])))
        texts = pa.array([None if value is None else str(value) for (value,) in rows], pa.string())
        batch = batch.set_column(at, batch.schema.names[at], texts)
    return batch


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
