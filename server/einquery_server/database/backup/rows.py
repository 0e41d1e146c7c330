"""Copies the rows of every table, in their order, to tables that already have their constraints."""

from __future__ import annotations

import contextlib
import graphlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import duckdb

from einquery_server.database.backup.listing import dotted, listed, stored_columns
from einquery_server.database.sql.names import fold, quote
from einquery_server.errors import RequestError

_FOREIGN_KEYS = """
SELECT table_oid, schema_oid, referenced_table, constraint_column_names, referenced_column_names
FROM system.main.duckdb_constraints() JOIN paths USING (schema_oid) WHERE constraint_type = 'FOREIGN KEY'"""
_CLOCKS = """
SELECT function_name, any_value(return_type) FROM system.main.duckdb_functions() WHERE parameters = []
GROUP BY function_name HAVING bool_and(internal AND function_type = 'scalar' AND stability <> 'CONSISTENT')"""
_FETCH_ROWS = 1 << 16


@dataclass
class _Table:
    path: list[str]
    columns: list[str] = field(default_factory=list)  # the stored ones, folded
    parents: set[int] = field(default_factory=set)  # the other tables that its foreign keys refer to
    self_references: list[dict[str, str]] = field(default_factory=list)  # each foreign key's columns, and their targets


def copy_rows(cursor: duckdb.DuckDBPyConnection, source: str, target: str) -> None:
    tables = _tables(cursor, source)
    with _clocks_hidden(cursor):
        for oid in graphlib.TopologicalSorter({oid: table.parents for oid, table in tables.items()}).static_order():
            table = tables[oid]
            origin, destination = dotted([source, *table.path]), dotted([target, *table.path])
            try:
                if table.self_references:
                    _insert_parents_first(cursor, table, origin, destination)
                else:
                    cursor.execute(f"INSERT INTO {destination} SELECT {_list(table.columns)} FROM {origin}")
            except (duckdb.ConstraintException, duckdb.CatalogException) as error:
                message = (
                    f"cannot back up {'.'.join(table.path)}, as its stored rows do not meet its constraints; mend the "
                    f"rows, or replace the table by a copy with no constraints. {error}"
                )
                raise RequestError("constraint_violation", message, 409) from None


def _insert_parents_first(cursor: duckdb.DuckDBPyConnection, table: _Table, origin: str, destination: str) -> None:
    """DuckDB lets a row refer only to rows of earlier statements, so cut the rows into runs with no reference inside.

    The statements that first stored the rows were such runs, so this takes no more statements than they did.
    """
    alias = {column: f"c{index}" for index, column in enumerate(table.columns)}
    rows = f"SELECT row_number() OVER (), {_list(table.columns)} FROM {origin}"
    cursor.execute(f"CREATE TEMP TABLE numbered AS FROM ({rows}) AS t(n, {', '.join(alias.values())})")
    references = " UNION ALL ".join(
        "SELECT child.n, parent.n FROM temp.main.numbered child JOIN temp.main.numbered parent ON "
        + " AND ".join(f"child.{alias[column]} = parent.{alias[referenced]}" for column, referenced in key.items())
        for key in table.self_references
    )
    starts = [0]
    cursor.execute(f"FROM ({references}) ORDER BY 1")
    while pairs := cursor.fetchmany(_FETCH_ROWS):
        for child, parent in pairs:
            if starts[-1] <= parent < child:
                starts.append(child)
    cursor.executemany(
        f"INSERT INTO {destination} SELECT * EXCLUDE (n) FROM temp.main.numbered WHERE n >= ? AND n < ?",
        list(itertools.pairwise([*starts, sys.maxsize])),
    )
    cursor.execute("DROP TABLE temp.main.numbered")


@contextlib.contextmanager
def _clocks_hidden(cursor: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """A row that once passed `CHECK (expires > now())` may not today, so such functions give NULL meanwhile."""
    clocks = cursor.execute(_CLOCKS).fetchall()
    for name, returned in clocks:
        cursor.execute(f"CREATE TEMP MACRO {quote(name)}() AS NULL::{returned}")
    yield  # after an error, the rollback removes them
    for name, _ in clocks:
        cursor.execute(f"DROP MACRO temp.main.{quote(name)}")


def _tables(cursor: duckdb.DuckDBPyConnection, catalog: str) -> dict[int, _Table]:
    tables: dict[int, _Table] = {}
    oids: dict[tuple[int, str], int] = {}
    for oid, schema, path, column in stored_columns(cursor, catalog):
        tables.setdefault(oid, _Table(path)).columns.append(fold(column))
        oids[schema, fold(path[-1])] = oid
    for oid, schema, parent_name, columns, referenced in listed(cursor, catalog, _FOREIGN_KEYS):
        parent = oids.get((schema, fold(parent_name)))  # a foreign key cannot leave its schema
        if parent == oid:
            tables[oid].self_references.append(dict(zip(map(fold, columns), map(fold, referenced), strict=True)))
        elif parent is not None:
            tables[oid].parents.add(parent)
    return tables


def _list(columns: list[str]) -> str:
    return ", ".join(map(quote, columns))
