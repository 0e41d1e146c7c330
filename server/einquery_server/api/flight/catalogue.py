"""Flight SQL's listings of the server and of its catalogue, in the schemas that the protocol fixes."""

from __future__ import annotations

import contextlib
from typing import Any

import pyarrow as pa

from einquery_server.api.admission import Job
from einquery_server.api.service import Service, version
from einquery_server.database import quote
from einquery_server.errors import RequestError
from einquery_server.requests import Options, QueryRequest

_TEXT = pa.string()
_INFO_VALUE = pa.dense_union(
    [
        pa.field("string_value", _TEXT),
        pa.field("bool_value", pa.bool_()),
        pa.field("bigint_value", pa.int64()),
        pa.field("int32_bitmask", pa.int32()),
        pa.field("string_list", pa.list_(_TEXT)),
        pa.field("int32_to_int32_list_map", pa.map_(pa.int32(), pa.list_(pa.int32()))),
    ]
)


def _required(name: str, kind: pa.DataType = _TEXT) -> pa.Field:
    return pa.field(name, kind, nullable=False)


_PLACE = [pa.field("catalog_name", _TEXT), pa.field("db_schema_name", _TEXT), _required("table_name")]
SCHEMAS = {
    "CommandGetSqlInfo": pa.schema([_required("info_name", pa.uint32()), _required("value", _INFO_VALUE)]),
    "CommandGetCatalogs": pa.schema([_required("catalog_name")]),
    "CommandGetDbSchemas": pa.schema([_PLACE[0], _required("db_schema_name")]),
    "CommandGetTables": pa.schema([*_PLACE, _required("table_type")]),
    "CommandGetTableTypes": pa.schema([_required("table_type")]),
    "CommandGetPrimaryKeys": pa.schema(
        [*_PLACE, _required("column_name"), pa.field("key_name", _TEXT), _required("key_sequence", pa.int32())]
    ),
}

_VISIBLE = """database_name = current_database() AND schema_name <> '_einquery'
    AND ($catalog::VARCHAR IS NULL OR database_name = $catalog)"""
_IN_SCHEMAS = f"{_VISIBLE} AND schema_name LIKE coalesce($schema::VARCHAR, '%') ESCAPE '\\'"
_SCHEMAS = f"SELECT database_name, schema_name FROM duckdb_schemas() WHERE {_IN_SCHEMAS} ORDER BY ALL"
_TABLES = f"""
    SELECT * FROM (
        SELECT database_name, schema_name, table_name, 'TABLE' FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, view_name, 'VIEW' FROM duckdb_views() WHERE NOT internal
    )
    WHERE {_IN_SCHEMAS} AND table_name LIKE coalesce($table::VARCHAR, '%') ESCAPE '\\' ORDER BY ALL"""
_PRIMARY_KEYS = f"""
    SELECT database_name, schema_name, table_name, unnest(constraint_column_names), constraint_name,
        unnest(range(1, len(constraint_column_names) + 1))
    FROM duckdb_constraints()
    WHERE {_VISIBLE} AND schema_name = coalesce($schema::VARCHAR, schema_name) AND table_name = $table
        AND constraint_type = 'PRIMARY KEY'
    ORDER BY 1, 2, 3, 6"""


def schema_of(name: str, command: Any) -> pa.Schema:
    extra = [_required("table_schema", pa.binary())] if getattr(command, "include_schema", False) else []
    return pa.schema([*SCHEMAS[name], *extra])


def listing(service: Service, job: Job, name: str, command: Any) -> pa.Table:
    def given(field: str) -> str | None:
        return str(getattr(command, field)) or None if command.HasField(field) else None

    def select(sql: str, **params: str | None) -> list[list[Any]]:
        request = QueryRequest(sql=sql, params=params or None, options=Options(route="never", timeout_s=None))
        with service.engine.query(request, job.context) as result:
            table = pa.Table.from_batches(result.batches(), result.schema)
        return [list(row) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]

    schema = schema_of(name, command)
    rows: list[list[Any]]
    if name == "CommandGetSqlInfo":
        return _server_info(list(command.info), job.context.read_only)
    if name == "CommandGetTableTypes":
        rows = [["TABLE"], ["VIEW"]]
    elif name == "CommandGetCatalogs":
        rows = select("SELECT current_database()")
    elif name == "CommandGetDbSchemas":
        rows = select(_SCHEMAS, catalog=given("catalog"), schema=given("db_schema_filter_pattern"))
    elif name == "CommandGetPrimaryKeys":
        rows = select(_PRIMARY_KEYS, catalog=given("catalog"), schema=given("db_schema"), table=command.table)
    else:
        patterns = {"schema": given("db_schema_filter_pattern"), "table": given("table_name_filter_pattern")}
        kinds = {str(kind).upper().removeprefix("BASE ") for kind in command.table_types}
        rows = [row for row in select(_TABLES, catalog=given("catalog"), **patterns) if not kinds or row[3] in kinds]
        if command.include_schema:
            rows = [[*row, _table_schema(service, job, row[:3])] for row in rows]
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def _table_schema(service: Service, job: Job, parts: list[str]) -> bytes:
    schema = None
    with contextlib.suppress(RequestError):  # a view over a table that is gone must not spoil the listing
        schema = service.engine.prepare(f"FROM {'.'.join(map(quote, parts))}", job.context).schema
    job.check()
    return bytes((schema or pa.schema([])).serialize())


def _server_info(wanted: list[int], read_only: bool) -> pa.Table:
    info: dict[int, str | bool | int] = {
        0: "einquery",  # the server's name,
        1: version(),  # its version,
        2: pa.__version__,  # and that of Arrow
        3: read_only,
        4: True,  # runs SQL
        5: False,  # runs Substrait
        8: 0,  # transactions that span calls: none
        9: False,  # the CancelFlightInfo action
        10: True,  # bulk ingest
        11: False,  # bulk ingest inside a transaction
        500: False,  # DDL on catalogues,
        501: True,  # on schemas,
        502: True,  # and on tables
        504: '"',  # quotes identifiers
    }
    chosen = {code: value for code, value in info.items() if not wanted or code in wanted}
    members: list[list[Any]] = [[] for _ in _INFO_VALUE]
    codes, offsets = [], []
    for value in chosen.values():
        codes.append({str: 0, bool: 1, int: 3}[type(value)])
        offsets.append(len(members[codes[-1]]))
        members[codes[-1]].append(value)
    children = [pa.array(values, field.type) for values, field in zip(members, _INFO_VALUE, strict=True)]
    names = [field.name for field in _INFO_VALUE]
    values = pa.UnionArray.from_dense(pa.array(codes, pa.int8()), pa.array(offsets, pa.int32()), children, names)
    return pa.table([pa.array(list(chosen), pa.uint32()), values], schema=SCHEMAS["CommandGetSqlInfo"])
