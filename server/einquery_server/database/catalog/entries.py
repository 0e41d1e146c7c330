"""DuckDB's catalogue, read in parts that are each kept until a statement changes that part."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import duckdb

from einquery_server.database.catalog.meta import read_meta
from einquery_server.database.sql.mentions import Mentions, find_mentions
from einquery_server.database.sql.names import PRIVATE_SCHEMA, TableName, fold, literal
from einquery_server.database.sql.tokens import Tokens, with_plain_spaces

PartName = Literal["schemas", "tables", "keys", "views", "macros", "triggers", "meta"]
Cursor = duckdb.DuckDBPyConnection


@dataclass(frozen=True)
class Entry:
    """A table or a view."""

    name: TableName
    view_sql: str | None = None
    nested: bool = False  # in a schema within a schema, which a TableName cannot spell
    memo: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_view(self) -> bool:
        return self.view_sql is not None


Entries = dict[str, list[Entry]]  # by folded name
Edit = tuple[Entry | None, Entry | None]  # a table that went, and one that came
Bodies = dict[str, list[str]]  # SQL that runs when a folded name is used


class Part:
    """One part of the catalogue. Any session whose snapshot holds this object may read it in, for them all."""

    def __init__(self, name: PartName, loaded: Any = None) -> None:
        self._name = name
        self.loaded = loaded

    def get(self, cursor: Cursor, catalog: str, with_temporary: bool) -> Any:
        if self.loaded is None:
            catalogs = literal(catalog) + (", 'temp'" if with_temporary else "")
            where = f"database_name IN ({catalogs}) AND schema_name <> '{PRIVATE_SCHEMA}'"
            self.loaded = read_meta(cursor, catalog) if self._name == "meta" else _READERS[self._name](cursor, where)
        return self.loaded


def edited(tables: Entries, edits: Iterable[Edit]) -> Part:
    """The tables after some were created or dropped. Reading them all again takes time in proportion to them."""
    tables = dict(tables)
    for old, new in edits:
        if old is not None and (others := [entry for entry in tables.pop(old.name.key[1], ()) if entry != old]):
            tables[old.name.key[1]] = others
        if new is not None:
            tables[new.name.key[1]] = [*tables.get(new.name.key[1], ()), new]
    return Part("tables", tables)


@functools.lru_cache(maxsize=4096)
def body_mentions(sql: str) -> Mentions:
    return find_mentions(Tokens(with_plain_spaces(sql)))


def _rows(cursor: Cursor, query: str) -> list[Any]:
    return cursor.execute(query).fetchall()


def _read_schemas(cursor: Cursor, where: str) -> dict[str, str]:
    rows = _rows(
        cursor, f"SELECT schema_name FROM system.main.duckdb_schemas() WHERE {where} AND parent_schema IS NULL"
    )
    return {fold(name): name for (name,) in rows}


def _read_entries(cursor: Cursor, where: str, kind: str) -> Entries:
    rows = _rows(
        cursor,
        f"""SELECT database_name, schema_name, {kind}_name, {"sql" if kind == "view" else "NULL"},
                schema_oid IN (SELECT oid FROM system.main.duckdb_schemas() WHERE parent_schema IS NOT NULL)
            FROM system.main.duckdb_{kind}s() WHERE {where} AND NOT internal""",
    )
    entries: Entries = defaultdict(list)
    for catalog, schema, name, sql, nested in rows:
        entries[fold(name)].append(Entry(TableName(catalog, schema, name), sql, nested))
    return dict(entries)


def _read_keys(cursor: Cursor, where: str) -> dict[TableName, tuple[str, ...]]:
    query = f"""SELECT database_name, schema_name, table_name, constraint_column_names
        FROM system.main.duckdb_constraints() WHERE {where} AND constraint_type = 'PRIMARY KEY'"""
    return {TableName(*name): tuple(columns) for *name, columns in _rows(cursor, query)}


def _read_macros(cursor: Cursor, where: str) -> Bodies:
    query = f"SELECT function_name, macro_definition FROM system.main.duckdb_functions() WHERE {where} AND NOT internal"
    return _bodies(_rows(cursor, query))


def _read_triggers(cursor: Cursor, where: str) -> Bodies:
    return _bodies(_rows(cursor, f"SELECT table_name, sql FROM system.main.duckdb_triggers() WHERE {where}"))


def _bodies(rows: list[Any]) -> Bodies:
    bodies: Bodies = defaultdict(list)
    for name, sql in rows:
        bodies[fold(name)].append(sql or "")
    return dict(bodies)


_READERS: dict[PartName, Callable[[Cursor, str], Any]] = {
    "schemas": _read_schemas,
    "tables": functools.partial(_read_entries, kind="table"),
    "keys": _read_keys,
    "views": functools.partial(_read_entries, kind="view"),
    "macros": _read_macros,
    "triggers": _read_triggers,
}
PART_NAMES: frozenset[PartName] = frozenset({*_READERS, "meta"})


@dataclass(frozen=True)
class Builtins:
    """What DuckDB says of its own functions."""

    volatile: frozenset[str]
    table_functions: frozenset[str]
    pragmas: frozenset[str]


def read_builtins(cursor: Cursor) -> Builtins:
    # `+` and `hour` have overloads for TIMESTAMPTZ that are marked as consistent only within a query, because they
    # depend on the time zone. That does not make them volatile. `age` is the one such name that also reads the clock.
    # `error` is marked as volatile only so that it is never folded.
    rows = _rows(
        cursor,
        """SELECT function_name,
            function_name <> 'error' AND (
                bool_or(stability = 'VOLATILE') OR NOT bool_or(stability = 'CONSISTENT') OR function_name = 'age'
                OR bool_or(contains(macro_definition, 'current_timestamp'))
            ),
            bool_or(function_type = 'table'), bool_or(function_type = 'pragma')
        FROM duckdb_functions() WHERE internal GROUP BY function_name""",
    )
    return Builtins(*(frozenset(row[0] for row in rows if row[column]) for column in (1, 2, 3)))
