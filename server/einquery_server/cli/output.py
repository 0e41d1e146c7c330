"""Writes a result as a table, CSV, JSON or Parquet."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import duckdb
import pyarrow as pa

import einquery
from einquery.display import Sheet
from einquery.plain import plain_batch, plain_schema
from einquery.text import as_text, csv_chunks, is_numeric
from einquery_server.api import json_rows
from einquery_server.cli import CommandError

FORMATS = ("table", "csv", "json", "parquet")
TERMINAL_ROWS = 40


@dataclass(frozen=True)
class Output:
    format: str
    path: Path | None = None  # None is standard output
    max_rows: int | None = None
    spreadsheet_safe: bool = False

    def write(self, result: einquery.Result) -> None:
        names = result.schema.names
        if self.format in ("json", "parquet") and len(set(names)) < len(names):
            raise CommandError(f"{self.format} needs columns with different names, not ({', '.join(names)}); use AS")
        if self.format == "parquet" and not names:
            raise CommandError("the statement ran, but it has no result to write as Parquet")
        try:
            with self.path.open("wb") if self.path else contextlib.nullcontext(sys.stdout.buffer) as file:
                self._write(result, file)
                file.flush()
        except BrokenPipeError:
            raise
        except (OSError, duckdb.Error) as error:
            raise CommandError(f"cannot write {self.path or 'the result'}: {error}") from None

    def _write(self, result: einquery.Result, file: IO[bytes]) -> None:
        if self.format == "csv":
            for chunk in csv_chunks(result.schema, pa.RecordBatchReader.from_stream(result), self.spreadsheet_safe):
                file.write(chunk)
        elif self.format == "json":
            _write_json(result, file)
        elif self.format == "parquet":
            _write_parquet(result, file)
        elif result.schema.names:
            default_rows = TERMINAL_ROWS if file.isatty() else None
            file.write(f"{_table(result, default_rows if self.max_rows is None else self.max_rows)}\n".encode())


def _table(result: einquery.Result, max_rows: int | None) -> str:
    shown = result.to_arrow().slice(0, max_rows)
    columns = [as_text(column.combine_chunks()).fill_null("NULL").to_pylist() for column in shown.columns]
    rows: list[tuple[str, ...]] = []
    for row in zip(*columns, strict=True):  # text of several lines, such as EXPLAIN's, keeps them
        rows += itertools.zip_longest(*(cell.split("\n") for cell in row), fillvalue="")
    size = f"{result.num_rows:,} row{'s' * (result.num_rows != 1)}"
    if shown.num_rows < result.num_rows:
        size += f", the first {shown.num_rows:,} shown; --max-rows shows more"
    return Sheet(
        shown.schema.names, rows, [is_numeric(kind) for kind in shown.schema.types], below=[f"({size})"]
    ).as_text()


def _write_json(result: einquery.Result, file: IO[bytes]) -> None:
    """An array of objects, one on each line. Values are spelled as the HTTP routes spell them."""
    names, separator = result.schema.names, b"\n"
    file.write(b"[")
    for batch in pa.RecordBatchReader.from_stream(result):
        for row in zip(*map(json_rows.values, batch.columns), strict=True):
            file.write(separator + json_rows.dumps(dict(zip(names, row, strict=True))))
            separator = b",\n"
    file.write(b"\n]\n")


def _write_parquet(result: einquery.Result, file: IO[bytes]) -> None:
    """Through DuckDB, as pyarrow's writer refuses intervals and unions."""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as local:
        path = Path(folder, "result.parquet")
        table = result.to_arrow()
        schema = plain_schema(table.schema)  # DuckDB misreads a dictionary inside a list or a struct
        rows = pa.Table.from_batches([plain_batch(batch, schema) for batch in table.to_batches()], schema)
        local.from_arrow(rows).write_parquet(str(path))
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)
