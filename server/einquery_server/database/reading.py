"""Start a query that only reads, for rows that leave as Arrow with no copy, which `execute` would make."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, cast

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from einquery_server.database.sql.parameters import Params

BATCH_ROWS = 1 << 16
_LEAST_ROWS = 1 << 11  # DuckDB works on this many at a time, whatever a batch holds
# Guesses, for values whose type does not say how long they are.
_TEXT_BYTES = 1024
_LIST_LENGTH = 512


class Rows(NamedTuple):
    types: list[str]  # DuckDB's name for each column's type
    reader: pa.RecordBatchReader


def start_reading(
    cursor: duckdb.DuckDBPyConnection,
    sql: duckdb.Statement | str,
    batch_bytes: int,
    params: Params = None,
    most_rows: int = BATCH_ROWS,
) -> Rows:
    """Any other use of the cursor ends the stream."""
    relation = cursor.sql(sql, params=params)
    types = relation.types
    return Rows(list(map(str, types)), relation.to_arrow_reader(batch_rows(types, batch_bytes, most_rows)))


def batch_rows(types: Iterable[DuckDBPyType], batch_bytes: int, most_rows: int = BATCH_ROWS) -> int:
    """DuckDB's memory limit leaves out the batches that its threads are filling, so wide rows get short ones."""
    fitting = batch_bytes // max(1, sum(map(_value_bytes, types)))
    return min(most_rows, max(1, fitting // _LEAST_ROWS) * _LEAST_ROWS)


def _value_bytes(kind: DuckDBPyType) -> int:
    match kind.id:
        case "varchar" | "blob" | "bit" | "variant" | "geometry":
            return _TEXT_BYTES
        case "array":
            return _parts_bytes(kind) * cast(int, dict(kind.children)["size"])
        case "list" | "map":
            return _parts_bytes(kind) * _LIST_LENGTH
        case "struct" | "union":
            return _parts_bytes(kind)
    return 8


def _parts_bytes(kind: DuckDBPyType) -> int:
    return sum(_value_bytes(part) for _, part in kind.children if isinstance(part, DuckDBPyType))
