"""A table's generated columns."""

from __future__ import annotations

from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName


def generated_sql(session: Session, table: TableName) -> str:
    """The table's definition from its first generated column's expression on. Empty if it has none."""
    entry = session.entry((table.catalog, table.schema, table.name))
    memo = entry.memo if entry else {}
    if "generated" not in memo:
        query = "SELECT sql FROM system.main.duckdb_tables() WHERE (database_name, schema_name, table_name) = (?, ?, ?)"
        found = session.cursor.execute(query, [table.catalog, table.schema, table.name]).fetchall()
        memo["generated"] = "".join(sql.partition("GENERATED ALWAYS AS")[2] for (sql,) in found)
    return str(memo["generated"])
