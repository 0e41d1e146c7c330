"""Flight SQL's listings of the catalogue, in the schemas that the protocol fixes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import pyarrow as pa

from einquery_server.api.admission import Job
from einquery_server.api.flight import jdbc_types, server_info
from einquery_server.api.flight.calls import Call
from einquery_server.database import quote
from einquery_server.database.attached import SCAN_PREFIX
from einquery_server.errors import RequestError
from einquery_server.requests import Options, QueryRequest

Rows = list[list[Any]]

_TEXT = pa.string()


def _required(name: str, kind: pa.DataType = _TEXT) -> pa.Field:
    return pa.field(name, kind, nullable=False)


def _place(prefix: str = "") -> list[pa.Field]:
    optional = [pa.field(f"{prefix}{name}", _TEXT) for name in ("catalog_name", "db_schema_name")]
    return [*optional, _required(f"{prefix}table_name")]


_FOREIGN_KEY = pa.schema(
    [
        *(field for side in ("pk_", "fk_") for field in (*_place(side), _required(f"{side}column_name"))),
        _required("key_sequence", pa.int32()),
        pa.field("fk_key_name", _TEXT),
        pa.field("pk_key_name", _TEXT),
        _required("update_rule", pa.uint8()),
        _required("delete_rule", pa.uint8()),
    ]
)
SCHEMAS = {
    "CommandGetSqlInfo": server_info.SCHEMA,
    "CommandGetCatalogs": pa.schema([_required("catalog_name")]),
    "CommandGetDbSchemas": pa.schema([_place()[0], _required("db_schema_name")]),
    "CommandGetTables": pa.schema([*_place(), _required("table_type")]),
    "CommandGetTableTypes": pa.schema([_required("table_type")]),
    "CommandGetPrimaryKeys": pa.schema(
        [*_place(), _required("column_name"), pa.field("key_name", _TEXT), _required("key_sequence", pa.int32())]
    ),
    "CommandGetImportedKeys": _FOREIGN_KEY,
    "CommandGetExportedKeys": _FOREIGN_KEY,
    "CommandGetCrossReference": _FOREIGN_KEY,
}

_DATABASES = "SELECT current_database() AS name UNION SELECT database_name FROM duckdb_tables() WHERE temporary"
_VISIBLE = f"""database_name IN ({_DATABASES}) AND schema_name <> '_einquery'
    AND database_name = coalesce($catalog::VARCHAR, database_name)"""
_IN_SCHEMAS = f"{_VISIBLE} AND schema_name LIKE coalesce($schema::VARCHAR, '%') ESCAPE '\\'"
_IN_TABLES = f"{_IN_SCHEMAS} AND table_name LIKE coalesce($table::VARCHAR, '%') ESCAPE '\\'"
_SCHEMAS = f"SELECT database_name, schema_name FROM duckdb_schemas() WHERE {_IN_SCHEMAS} ORDER BY ALL"
_TABLES = f"""
    SELECT * FROM (
        SELECT database_name, schema_name, table_name, 'TABLE' FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, view_name, if(contains(sql, '{SCAN_PREFIX}'), 'TABLE', 'VIEW')
        FROM duckdb_views() WHERE NOT internal
    )
    WHERE {_IN_TABLES} ORDER BY ALL"""
_COLUMNS = f"""SELECT database_name, schema_name, table_name, column_name, data_type, is_nullable
    FROM duckdb_columns() WHERE {_IN_TABLES} AND NOT internal"""
_CONSTRAINTS = f"duckdb_constraints() WHERE {_VISIBLE} AND schema_name = coalesce($schema::VARCHAR, schema_name)"
_POSITIONS = "unnest(range(1, len(constraint_column_names) + 1))"
_PRIMARY_KEYS = f"""
    SELECT database_name, schema_name, table_name, unnest(constraint_column_names), constraint_name, {_POSITIONS}
    FROM {_CONSTRAINTS} AND table_name = $table AND constraint_type = 'PRIMARY KEY'
    ORDER BY 1, 2, 3, 6"""
# DuckDB's foreign keys stay within one schema, and their one rule is NO ACTION, which the protocol numbers 3.
_FOREIGN_KEYS = f"""
    SELECT database_name, schema_name, referenced_table, unnest(referenced_column_names),
        database_name, schema_name, table_name, unnest(constraint_column_names), {_POSITIONS},
        constraint_name, NULL, 3, 3
    FROM {_CONSTRAINTS} AND constraint_type = 'FOREIGN KEY' AND table_name = coalesce($child::VARCHAR, table_name)
        AND lower(referenced_table) = lower(coalesce($parent::VARCHAR, referenced_table))
    ORDER BY 1, 2, 3, 7, 10, 9"""
_KEYWORDS = "SELECT upper(keyword_name) FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"


def schema_of(name: str, command: Any) -> pa.Schema:
    extra = [_required("table_schema", pa.binary())] if getattr(command, "include_schema", False) else []
    return pa.schema([*SCHEMAS[name], *extra])


class Catalogue:
    """Answers one call."""

    def __init__(self, call: Call, job: Job) -> None:
        self._call, self._job, self._engine = call, job, call.service.engine

    def listing(self, name: str, command: Any) -> pa.Table:
        call, schema = self._call, schema_of(name, command)
        if name == "CommandGetSqlInfo":
            facts = list(command.info), call.service.settings, call.record.read_only, not call.is_adbc
            return server_info.server_info(*facts, lambda: [word for (word,) in self._select(_KEYWORDS)])
        rows = self._rows(name, command)
        return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)

    def database(self) -> str:
        return str(self._select("SELECT current_database()")[0][0])

    def _rows(self, name: str, command: Any) -> Rows:
        def given(*fields: str) -> str | None:
            return next(filter(None, (getattr(command, field, None) for field in fields)), None)

        catalog = given("catalog", "pk_catalog", "fk_catalog")
        schema = given("db_schema", "db_schema_filter_pattern", "pk_db_schema", "fk_db_schema")
        if name == "CommandGetTableTypes":
            return [[self._kind("TABLE")], [self._kind("VIEW")]]
        if name == "CommandGetCatalogs":
            return self._select(f"{_DATABASES} ORDER BY ALL")
        if name == "CommandGetDbSchemas":
            return self._select(_SCHEMAS, catalog=catalog, schema=schema)
        if name == "CommandGetTables":
            return self._tables(command, catalog=catalog, schema=schema, table=given("table_name_filter_pattern"))
        if name == "CommandGetPrimaryKeys":
            return self._select(_PRIMARY_KEYS, catalog=catalog, schema=schema, table=command.table)
        parent = command.table if name == "CommandGetExportedKeys" else given("pk_table")
        child = command.table if name == "CommandGetImportedKeys" else given("fk_table")
        return self._select(_FOREIGN_KEYS, catalog=catalog, schema=schema, parent=parent, child=child)

    def _tables(self, command: Any, **patterns: str | None) -> Rows:
        kinds = {str(kind).upper().removeprefix("BASE ") for kind in command.table_types}
        found = [row for row in self._select(_TABLES, **patterns) if not kinds or row[3] in kinds]
        rows = [[*place, self._kind(kind)] for *place, kind in found]
        if not command.include_schema:
            return rows
        columns: dict[tuple[str, ...], dict[str, tuple[str, bool]]] = defaultdict(dict)
        for *place, column, sql_type, nullable in self._select(_COLUMNS, **patterns):
            columns[tuple(place)][column] = sql_type, nullable
        return [[*row, self._table_schema(row[:3], columns[tuple(row[:3])])] for row in rows]

    def _kind(self, kind: str) -> str:
        """JDBC's tools look for TABLE. ADBC's other drivers say table, and what is built on them looks for that."""
        return kind.lower() if self._call.is_adbc else kind

    def _table_schema(self, place: list[str], columns: dict[str, tuple[str, bool]]) -> bytes:
        schema = None
        with contextlib.suppress(RequestError):  # a view over a table that is gone must not spoil the listing
            schema = self._engine.prepare(f"FROM {'.'.join(map(quote, place))}", self._job.context).schema
        self._job.check()
        fields = [_described(field, *columns[field.name]) if field.name in columns else field for field in schema or ()]
        schema = pa.schema(fields)
        return bytes((schema if self._call.is_adbc else jdbc_types.result_schema(schema)).serialize())

    def _select(self, sql: str, **params: str | None) -> Rows:
        request = QueryRequest(sql=sql, params=params or None, options=Options(route="never", timeout_s=None))
        table = self._engine.query(request, self._job.context).to_table()
        return [list(row) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]


def _described(field: pa.Field, sql_type: str, nullable: bool) -> pa.Field:
    facts = {"TYPE_NAME": sql_type}
    if pa.types.is_decimal(field.type):
        facts |= {"PRECISION": str(field.type.precision), "SCALE": str(field.type.scale)}
    return pa.field(field.name, field.type, nullable, {f"ARROW:FLIGHT:SQL:{key}": text for key, text in facts.items()})
