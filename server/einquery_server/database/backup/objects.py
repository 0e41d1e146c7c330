"""Copies a database's objects, without their rows, into an empty database.

DuckDB's COPY FROM DATABASE copies definitions exactly, but by kind and not by dependency. It fails on a table that
calls a macro, on a type made of another type, and on an index in a nested schema, and it leaves out triggers. Those are
made from their SQL instead.
"""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass

import duckdb

from einquery_server.database.backup.listing import dotted, listed
from einquery_server.database.sql.names import literal, quote

_OBJECTS = """
SELECT oid, kind, path || [name], sql, comment FROM (
    SELECT type_oid AS oid, schema_oid, 'TYPE' AS kind, type_name AS name, NULL AS sql, comment
    FROM system.main.duckdb_types() WHERE NOT internal
    UNION ALL SELECT table_oid, schema_oid, 'TABLE', table_name, sql, comment FROM system.main.duckdb_tables()
    UNION ALL SELECT index_oid, schema_oid, 'INDEX', index_name, sql, comment FROM system.main.duckdb_indexes()
) JOIN paths USING (schema_oid)"""
_COLUMN_COMMENTS = (
    "SELECT column_name, comment FROM system.main.duckdb_columns() WHERE table_oid = ? AND comment NOTNULL"
)
_LISTINGS = {
    "schema": "schemas",
    "type": "types",
    "sequence": "sequences",
    "table": "tables",
    "index": "indexes",
    "view": "views",
    "trigger": "triggers",
    "function": "functions",
}


@dataclass(frozen=True)
class Definition:
    kind: str  # TYPE, TABLE or INDEX
    name: str  # as SQL, without the catalogue
    sql: str  # makes the object, with its comments


def uncopyable(cursor: duckdb.DuckDBPyConnection, catalog: str) -> list[Definition]:
    """The objects that COPY FROM DATABASE may fail on, and those that depend on them, in an order to make them in.

    The catalogue must be the cursor's default one, since DuckDB lists the dependencies of no other.
    """
    objects = {row[0]: row[1:] for row in listed(cursor, catalog, _OBJECTS)}
    types = {oid for oid, (kind, *_) in objects.items() if kind == "TYPE"}
    query = "SELECT function_oid FROM system.main.duckdb_functions() WHERE database_name = ?"
    macros = {oid for (oid,) in cursor.execute(query, [catalog]).fetchall()}
    needs: dict[int, set[int]] = {oid: set() for oid in objects}
    for needed, oid in cursor.execute("SELECT objid, refobjid FROM system.main.duckdb_dependencies()").fetchall():
        if oid in objects:
            needs[oid].add(needed)

    found: dict[int, Definition] = {}
    for oid in filter(objects.__contains__, graphlib.TopologicalSorter(needs).static_order()):
        kind, path, sql, comment = objects[oid]
        troublesome = (kind == "INDEX" and len(path) > 2) or (kind == "TYPE" and needs[oid] & types)
        if not troublesome and not any(needed in macros or needed in found for needed in needs[oid]):
            continue
        name = dotted(path)
        if kind == "TYPE":
            ((expanded,),) = cursor.execute(f"SELECT system.main.typeof(NULL::{quote(catalog)}.{name})").fetchall()
            sql = f"CREATE TYPE {name} AS {expanded}"
        if comment is not None:
            sql += f"; COMMENT ON {kind} {name} IS {literal(comment)}"
        for column, text in cursor.execute(_COLUMN_COMMENTS, [oid]).fetchall():
            sql += f"; COMMENT ON COLUMN {name}.{quote(column)} IS {literal(text)}"
        found[oid] = Definition(kind, name, sql)
    return list(found.values())


def copy_objects(
    cursor: duckdb.DuckDBPyConnection, source: str, target: str, by_sql: Sequence[Definition] = ()
) -> None:
    """All but triggers. `by_sql` are dropped from the source, and the target is left as the default catalogue."""
    for definition in reversed(by_sql):
        cursor.execute(f"DROP {definition.kind} {quote(source)}.{definition.name} CASCADE")
    cursor.execute(f"USE {quote(target)}.main; COPY FROM DATABASE {quote(source)} TO {quote(target)} (SCHEMA)")
    for definition in by_sql:
        cursor.execute(definition.sql)


def copy_triggers(cursor: duckdb.DuckDBPyConnection, source: str) -> None:
    """Into the cursor's default catalogue. Call it after the rows are copied, or they would set the triggers off."""
    query = "SELECT sql FROM system.main.duckdb_triggers() WHERE database_name = ? ORDER BY trigger_oid"
    for (sql,) in cursor.execute(query, [source]).fetchall():
        cursor.execute(sql)


def missing_objects(cursor: duckdb.DuckDBPyConnection, source: str, target: str) -> list[str]:
    """The kind and name of each object that the source has and the target lacks."""
    objects = " UNION ALL ".join(
        f"SELECT database_name, '{kind}', schema_name, {kind}_name FROM system.main.duckdb_{listing}()"
        for kind, listing in _LISTINGS.items()
    )
    query = f"""WITH objects(catalog, kind, schema, name) AS ({objects})
        SELECT kind, schema, name FROM objects WHERE catalog = ?
        EXCEPT ALL SELECT kind, schema, name FROM objects WHERE catalog = ?"""
    return [f"{kind} {schema}.{name}" for kind, schema, name in cursor.execute(query, [source, target]).fetchall()]
