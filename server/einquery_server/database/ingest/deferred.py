"""Give DuckDB the rows of temporary tables that have so far been tensors alone, just before it needs them."""

from __future__ import annotations

from collections.abc import Iterable

from einquery_server.database.analysis.policy import Reach
from einquery_server.database.catalog.entries import body_mentions
from einquery_server.database.ingest.uploads import insert_rows
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName, fold
from einquery_server.database.sql.statements import Statement

_SHOW_STORAGE = frozenset({"duckdb_tables", "pg_class", "pragma_storage_info", "storage_info"})


def deliver(session: Session, tables: Iterable[TableName] | None) -> None:
    """None stands for all of them. A rollback takes the rows back, and leaves the tensors as they were."""
    temporaries = session.temporaries
    for table in [rows.table for rows in temporaries.all_deferred] if tables is None else tables:
        if rows := temporaries.deferred(table):
            insert_rows(session, table, rows.dense())
            temporaries.delivered(table)
            rows.on_delivery(session)


def needed_committed(session: Session, reach: Reach) -> list[TableName]:
    """The deferred tables whose sizes or `rowid` a statement may read. Those are right only for committed rows."""
    tables = [rows.table for rows in session.temporaries.all_deferred]
    if reach.names & _SHOW_STORAGE:
        return tables
    return [table for table in tables if "rowid" in reach.names and (reach.opaque or fold(table.name) in reach.names)]


def deliver_reached(session: Session, reach: Reach, spared: TableName | None = None) -> None:
    """Those that a statement may read or write, going by the names in it and in its views, macros and triggers."""
    tables = [rows.table for rows in session.temporaries.all_deferred if rows.table != spared]
    deliver(session, [table for table in tables if reach.opaque or fold(table.name) in reach.names])


def deliver_for(session: Session, statement: Statement, reach: Reach, is_routed: bool = False) -> None:
    """Before DuckDB runs a statement. If the query inside it `is_routed`, its route looks after what that reads."""
    if not session.temporaries.all_deferred:
        return
    embedded = statement.embedded
    if is_routed and embedded and not embedded.tail.strip() and not session.part("triggers"):
        reach = Reach(names=set() if statement.verb == "create" else set(body_mentions(embedded.head).names))
    deliver_reached(session, reach, _discarded(session, statement, reach))


def _discarded(session: Session, statement: Statement, reach: Reach) -> TableName | None:
    """The table that a statement drops or replaces without reading it."""
    definition, embedded = statement.definition, statement.embedded
    if definition is None or definition.kind != "table" or statement.verb not in ("create", "drop"):
        return None
    if statement.verb == "create":
        indirect = statement.mentions.arguments or reach.names & {*session.part("views"), *session.user_macros}
        if indirect or not embedded or body_mentions(embedded.query).names & {*definition.name[-1:]}:
            return None
    return session.resolve(definition.name)
