"""CREATE TEMP TABLE AS, where kernels have made the whole result: it stays a tensor, and DuckDB gets no rows."""

from __future__ import annotations

from einquery.dense import Dense
from einquery_server.database import Session, TableName
from einquery_server.database.analysis import writes
from einquery_server.database.analysis.policy import Reach
from einquery_server.database.catalog.meta import NO_META
from einquery_server.database.sql.statements import Statement
from einquery_server.engine.route import Route, Router
from einquery_server.frontend.bound.unparse import null_row


def made_by(statement: Statement) -> TableName | None:
    """The temporary table that a statement makes of exactly its query's columns and rows."""
    definition, embedded = statement.definition, statement.embedded
    if not (definition and embedded and embedded.fills_new_table and definition.temporary) or definition.if_clause:
        return None
    is_plain = definition.name[:-1] in ((), ("temp",), ("temp", "main"))
    return TableName("temp", "main", definition.spelling) if is_plain else None


def keep(session: Session, router: Router, statement: Statement, reach: Reach, route: Route) -> int:
    """Returns the number of rows, or 0 if it has done nothing, and DuckDB must store them."""
    if not (isinstance(route.answer, Dense) and (table := made_by(statement))):
        return 0
    columns = tuple(route.answer.schema.names), route.types
    if (rows := router.session_tensor(table, route.answer, columns)) is None:
        return 0
    assert statement.definition and statement.embedded
    old = session.temporaries.deferred(table)
    if old and statement.definition.replace and (old.table, old.columns) == (table, columns):
        session.set_meta(table, NO_META)  # DuckDB's empty table will do as it is
    else:
        with writes.recording(session, statement, reach):
            session.cursor.execute(statement.embedded.around(f"{null_row(*columns)} LIMIT 0")).fetchall()
    session.temporaries.defer(rows)
    return rows.count
