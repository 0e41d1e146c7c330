"""Queries of the catalogue that name each object by its path, since schemas can nest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import duckdb

from einquery_server.database.sql.names import quote

_PATHS = """
WITH RECURSIVE paths(schema_oid, path) AS (
    SELECT oid, [schema_name] FROM system.main.duckdb_schemas() WHERE database_name = ? AND parent_schema_oid IS NULL
    UNION ALL
    SELECT oid, path || [schema_name] FROM system.main.duckdb_schemas() JOIN paths ON parent_schema_oid = schema_oid
)"""


def listed(cursor: duckdb.DuckDBPyConnection, catalog: str, query: str) -> list[tuple[Any, ...]]:
    """The rows of a query that joins `paths(schema_oid, path)`, which lists the schemas of this catalogue alone."""
    return cursor.execute(f"{_PATHS} {query}", [catalog]).fetchall()


def stored_columns(cursor: duckdb.DuckDBPyConnection, catalog: str) -> list[tuple[int, int, list[str], str]]:
    """Each column that is not generated, in order: its table's oid, schema's oid and path, and its name."""
    query = """SELECT table_oid, schema_oid, path || [table_name], column_name FROM system.main.duckdb_columns()
        JOIN paths USING (schema_oid) SEMI JOIN system.main.duckdb_tables() USING (table_oid)
        WHERE NOT is_generated ORDER BY table_oid, column_index"""
    return listed(cursor, catalog, query)


def dotted(path: Iterable[str]) -> str:
    return ".".join(map(quote, path))
