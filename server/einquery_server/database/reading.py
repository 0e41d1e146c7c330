"""Start a query that only reads, for rows that leave as Arrow with no copy, which `execute` would make.

`cursor.sql` binds the query twice: for its relation, and again to run it. That is a third of a small query's time. The
method beneath it binds once, but is private, so it serves only the releases of DuckDB that the tests have run on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from einquery_server.database.sql.parameters import Params

BATCH_ROWS = 1 << 16
BINDS_ONCE = duckdb.__version__ in ("2.0.1",)


class Rows(NamedTuple):
    types: list[str]  # DuckDB's name for each column's type
    reader: pa.RecordBatchReader


def start_reading(cursor: duckdb.DuckDBPyConnection, sql: duckdb.Statement | str, params: Params = None) -> Rows:
    """Any other use of the cursor ends the stream."""
    if BINDS_ONCE and not params:
        text = sql if isinstance(sql, str) else sql.query
        result: Any = cursor._submit(text, None, "stream", BATCH_ROWS)  # type: ignore[attr-defined]
        return Rows([str(column[1]) for column in result.description], result.arrow_reader())
    relation = cursor.sql(sql, params=params)
    return Rows(list(map(str, relation.types)), relation.to_arrow_reader(BATCH_ROWS))
