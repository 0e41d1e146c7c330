"""What einquery adds to a database, in its own schema: the format version, and what uploads said of their tables."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb

from einquery_server.archives import Attachment
from einquery_server.database.sql.names import PRIVATE_SCHEMA, Key, TableName, fold, literal, quote
from einquery_server.errors import StartupError

FORMAT_VERSION = 2  # 2 added attachments


@dataclass(frozen=True)
class TableMeta:
    dims: tuple[str, ...] | None = None  # declared at upload; None for a table made by SQL
    positional: dict[str, int] = field(default_factory=dict)  # the extent of each axis that came with no labels
    element_types: dict[str, str] = field(default_factory=dict)  # "float16" or "bfloat16", for a FLOAT column
    primary_key: tuple[str, ...] = ()
    attrs: Any = None
    attachment: Attachment | None = None  # if the table is a store that is read in place

    def after_write(self) -> TableMeta:
        """What still holds once SQL has changed the rows in any way."""
        return replace(self, positional={}, element_types={})

    def after_delete(self) -> TableMeta:
        return replace(self, positional={})

    def after_update(self, assigned: frozenset[str]) -> TableMeta:
        return replace(
            self,
            positional={dim: extent for dim, extent in self.positional.items() if fold(dim) not in assigned},
            element_types={name: kind for name, kind in self.element_types.items() if fold(name) not in assigned},
        )

    def with_columns(self, columns: Iterable[str], renamed: tuple[str, str] | None = None) -> TableMeta:
        """What still holds of a table that now has these columns."""
        now = {fold(column): column for column in columns}
        if renamed is not None and fold(renamed[1]) in now:
            now.setdefault(fold(renamed[0]), now[fold(renamed[1])])
        whole = self.dims is not None and all(fold(dim) in now for dim in self.dims)
        return replace(
            self,
            dims=tuple(now[fold(dim)] for dim in self.dims or ()) if whole else None,
            positional={now[fold(dim)]: extent for dim, extent in self.positional.items() if whole},
            element_types={now[fold(name)]: kind for name, kind in self.element_types.items() if fold(name) in now},
        )


NO_META = TableMeta()


def prepare_database(cursor: duckdb.DuckDBPyConnection, catalog: str, path: str) -> None:
    """Add einquery's schema to a database that lacks it. Refuse a format that this release does not know."""
    schema = f"{quote(catalog)}.{PRIVATE_SCHEMA}"
    query = "SELECT count(*) FROM duckdb_tables() WHERE schema_name = ? AND table_name = 'format'"
    if cursor.execute(query, [PRIVATE_SCHEMA]).fetchall() == [(0,)]:
        cursor.execute(
            f"""BEGIN;
            CREATE SCHEMA IF NOT EXISTS {schema};
            CREATE TABLE {schema}.format AS SELECT {FORMAT_VERSION} AS version;
            CREATE TABLE {schema}.tables (schema_name VARCHAR, table_name VARCHAR, meta VARCHAR);
            COMMIT"""
        )
    ((version,),) = cursor.execute(f"SELECT max(version) FROM {schema}.format").fetchall()
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise StartupError(
            f"{path} has format version {version}, from a newer einquery; this one reads up to version "
            f"{FORMAT_VERSION}. Upgrade einquery to open it."
        )
    if version < FORMAT_VERSION:  # an older release would not know what its attached tables are
        cursor.execute(f"UPDATE {schema}.format SET version = {FORMAT_VERSION}")
    _forget_what_changed_offline(cursor, catalog)


def _forget_what_changed_offline(cursor: duckdb.DuckDBPyConnection, catalog: str) -> None:
    """The file is an ordinary DuckDB file, so other programs may have dropped or altered its tables."""
    query = (
        "SELECT schema_name, table_name, list(column_name) FROM duckdb_columns() WHERE database_name = ? GROUP BY ALL"
    )
    tables = {
        (fold(schema), fold(name)): columns for schema, name, columns in cursor.execute(query, [catalog]).fetchall()
    }
    query = "SELECT schema_name, view_name, sql FROM duckdb_views() WHERE database_name = ?"
    views = {(fold(schema), fold(name)): sql for schema, name, sql in cursor.execute(query, [catalog]).fetchall()}
    for key, meta in read_meta(cursor, catalog).items():
        if meta.attachment is not None:
            checked = meta if meta.attachment.scan in views.get(key, "") else NO_META
        else:
            checked = meta.with_columns(tables[key]) if key in tables else NO_META
        if checked != meta:
            write_meta(cursor, TableName(catalog, *key), checked, exists=True)


def read_meta(cursor: duckdb.DuckDBPyConnection, catalog: str) -> dict[Key, TableMeta]:
    rows = cursor.execute(f"SELECT schema_name, table_name, meta FROM {_table(catalog)}").fetchall()
    return {(schema, name): _decode(json.loads(text)) for schema, name, text in rows}


def write_meta(cursor: duckdb.DuckDBPyConnection, table: TableName, meta: TableMeta, exists: bool) -> None:
    schema, name = map(literal, table.key)
    if exists:
        cursor.execute(f"DELETE FROM {_table(table.catalog)} WHERE schema_name = {schema} AND table_name = {name}")
    if meta != NO_META:
        stored = {"dims": meta.dims, "positional": meta.positional, "types": meta.element_types, "attrs": meta.attrs}
        stored |= {"attachment": meta.attachment.to_json()} if meta.attachment else {}
        cursor.execute(f"INSERT INTO {_table(table.catalog)} VALUES ({schema}, {name}, ?)", [json.dumps(stored)])


def _decode(stored: dict[str, Any]) -> TableMeta:
    dims = None if stored["dims"] is None else tuple(stored["dims"])
    attachment = Attachment.from_json(stored["attachment"]) if "attachment" in stored else None
    return TableMeta(dims, stored["positional"], stored["types"], attrs=stored["attrs"], attachment=attachment)


def _table(catalog: str) -> str:
    return TableName(catalog, PRIVATE_SCHEMA, "tables").sql
