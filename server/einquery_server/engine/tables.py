"""Tables by name: listing, describing and dropping them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from einquery_server.database import Session, TableName, literal, registered
from einquery_server.database.analysis import policy
from einquery_server.database.catalog.entries import Entry
from einquery_server.database.failures import read_only
from einquery_server.database.ingest.deferred import deliver_reached
from einquery_server.database.lookup import Name, find, target
from einquery_server.engine.route import Router
from einquery_server.errors import RequestError

Counts = dict[tuple[TableName, int | None], int]  # the rows of each table and version, at the last listing


def listing(session: Session, router: Router, counts: Counts) -> list[dict[str, Any]]:
    """No table is scanned, so a view has no row count, and only a resident table has a layout."""
    entries = [
        entry for found in (*session.part("tables").values(), *session.part("views").values()) for entry in found
    ]
    entries = [entry for entry in entries if not (entry.nested or entry.name.name.startswith(registered.PREFIX))]
    entries.sort(key=lambda entry: str(entry.name))
    columns = _all_columns(session)
    keys = {entry: (entry.name, session.version(entry.name)) for entry in entries if not entry.is_view}
    rows = {entry: _count(session, entry.name) if (n := counts.get(key)) is None else n for entry, key in keys.items()}
    counts.clear()
    counts.update((key, rows[entry]) for entry, key in keys.items() if key[1] is not None)
    rows |= {entry: found.rows for entry in entries if entry.is_view and (found := session.attachment(entry.name))}
    return [
        {
            **_summary(session, entry, columns[entry.name], rows.get(entry)),
            **({} if entry.is_view or entry.name.temporary else router.resident(*keys[entry])),
        }
        for entry in entries
    ]


def describe(session: Session, router: Router, name: Name) -> dict[str, Any]:
    entry = find(session, name)
    table = entry.name
    deliver_reached(session, policy.check_table(session, table))
    relation = session.cursor.sql(f"FROM {table.sql}")
    columns = [{"name": name, "type": str(kind)} for name, kind in zip(relation.columns, relation.types, strict=True)]
    meta = session.meta(table)
    rows = session.attached.reading.table(meta.attachment).rows if meta.attachment else _count(session, table)
    return {
        **_summary(session, entry, columns, rows),
        "sql": table.sql,
        "primary_key": list(meta.primary_key),
        "element_types": meta.element_types,
        "attrs": meta.attrs,
        **router.describe(session, table),
    }


def upload_target(session: Session, name: Name, temporary: bool, appends: bool) -> TableName:
    table = target(session, name)
    if temporary and table.schema != "main":
        raise RequestError("invalid_name", f"a temporary table cannot be in the schema {table.schema!r}")
    if table.temporary == temporary or (appends and not temporary):
        return table
    parts = "temp" if temporary else session.database.catalog, "main", name if isinstance(name, str) else name[-1]
    return session.resolve(parts) or TableName(*parts)


def drop_statement(session: Session, name: Name) -> str:
    entry = find(session, name)
    if session.context.read_only and not entry.name.temporary:
        raise read_only()
    return f"DROP {'VIEW' if entry.is_view else 'TABLE'} IF EXISTS {entry.name.sql}"


def _summary(session: Session, entry: Entry, columns: list[dict[str, str]], rows: int | None) -> dict[str, Any]:
    meta = session.stored_meta(entry.name)
    return {
        "name": str(entry.name),
        "schema": entry.name.schema,
        "kind": "view" if entry.is_view and not meta.attachment else "table",
        "temporary": entry.name.temporary,
        "columns": columns,
        "rows": rows,
        "dims": None if meta.dims is None else list(meta.dims),
        **({"location": meta.attachment.source.location} if meta.attachment else {}),
    }


def _count(session: Session, table: TableName) -> int:
    if deferred := session.temporaries.deferred(table):
        return deferred.count
    return int(session.cursor.execute(f"SELECT system.main.count_star() FROM {table.sql}").fetchall()[0][0])


def _all_columns(session: Session) -> dict[TableName, list[dict[str, str]]]:
    columns = defaultdict(list)
    query = f"""SELECT database_name, schema_name, table_name, column_name, data_type FROM system.main.duckdb_columns()
        WHERE database_name IN ({literal(session.database.catalog)}, 'temp') AND NOT internal ORDER BY column_index"""
    for *table, name, kind in session.cursor.execute(query).fetchall():
        columns[TableName(*table)].append({"name": name, "type": kind})
    return columns
