"""Arrow tables that a request shows to DuckDB under a name, until the request ends."""

from __future__ import annotations

import itertools
from typing import Any

import duckdb
import pyarrow as pa

PREFIX = "_einquery_rows_"

_ROWS_PER_TASK = 122_880  # DuckDB gives each batch to one thread
_numbers = itertools.count()


class _Releasable:
    """A table that can be freed while DuckDB still refers to it, as it does to a dropped view until COMMIT."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.to_reader(_ROWS_PER_TASK).__arrow_c_stream__(requested_schema)

    def release(self) -> None:
        self._table = self._table.schema.empty_table()


class Registered:
    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._cursor = cursor
        self._tables: dict[str, _Releasable | None] = {}

    def add(self, table: pa.Table, in_long_transaction: bool) -> str:
        name = f"{PREFIX}{next(_numbers)}"
        self._tables[name] = releasable = _Releasable(table) if in_long_transaction else None
        self._cursor.register(name, releasable or table)
        return name

    def clear(self) -> None:
        while self._tables:
            name, releasable = self._tables.popitem()
            if releasable is not None:
                releasable.release()
            self._cursor.unregister(name)
