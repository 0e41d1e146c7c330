"""Start a query that only reads, for rows that leave as Arrow with no copy, which `execute` would make."""

from __future__ import annotations

from typing import NamedTuple

import duckdb
import pyarrow as pa

from einquery_server.database.sql.parameters import Params

BATCH_ROWS = 1 << 16


class Rows(NamedTuple):
    types: list[str]  # DuckDB's name for each column's type
    reader: pa.RecordBatchReader


def start_reading(cursor: duckdb.DuckDBPyConnection, sql: duckdb.Statement | str, params: Params = None) -> Rows:
    """Any other use of the cursor ends the stream."""
    relation = cursor.sql(sql, params=params)
    return Rows(list(map(str, relation.types)), relation.to_arrow_reader(BATCH_ROWS))
