"""What a statement would do and return, found without running it."""

from __future__ import annotations

import duckdb
import pyarrow as pa

from einquery_server import memory
from einquery_server.database import Session
from einquery_server.database.analysis import policy, writes
from einquery_server.database.sql.footprint import running_bytes
from einquery_server.database.sql.parameters import Params, deal, split
from einquery_server.database.sql.statements import Statement
from einquery_server.engine.route import Route, Router
from einquery_server.engine.script import only_statement
from einquery_server.requests import QueryRequest
from einquery_server.stats import Stats

Columns = list[dict[str, str]]
Relation = duckdb.DuckDBPyRelation

_COUNT = [{"name": "Count", "type": "BIGINT"}]


def explain_sql(session: Session, router: Router, request: QueryRequest, stats: Stats) -> Columns:
    """Fills in `stats`, and returns the result's columns."""
    statement = only_statement(session, request.sql, "explain")
    (params,) = deal([statement], request.params)
    session.begin(writable=writes.may_write(session, statement) and not session.context.read_only)
    memory.expect(running_bytes(statement.text, params), "binding the statement and its parameters")
    policy.check(session, statement, params)
    session.attached.start(session.context, stats.chunks, may_narrow=statement.is_select)
    if statement.is_select:
        route = router.select(session, statement.text, params, request.options, stats, explain=True)
        stats.step(*(("sql", "duckdb") if route.answer is None else ("emit", "cpu")))
        return _columns(_bind(session, statement, statement.text, params, route))
    if statement.embedded is not None:
        query, inner = statement.embedded.query, split(statement, params)[0]
        _bind(session, statement, query, inner, router.select(session, query, inner, request.options, stats, True))
    elif statement.mentions.targets and not statement.wrapper and not session.context.read_only:
        session.cursor.execute(f"EXPLAIN {statement.text}", params)  # for its errors
    stats.step("sql", "duckdb")
    counted = statement.embedded is not None or (statement.mentions.targets and statement.definition is None)
    return _COUNT if counted and not statement.wrapper and "returning" not in statement.mentions.names else []


def column_types(session: Session, schema: pa.Schema) -> Columns:
    types = session.cursor.from_arrow(schema.empty_table()).types
    return [{"name": name, "type": str(kind)} for name, kind in zip(schema.names, types, strict=True)]


def _bind(session: Session, statement: Statement, sql: str, params: Params, route: Route) -> Relation:
    if route.sql and statement.mentions.calls & {"einsum", "grad"}:  # DuckDB cannot bind those by itself
        return session.cursor.sql(route.sql())
    return session.cursor.sql(sql, params=params)


def _columns(relation: Relation) -> Columns:
    return [{"name": name, "type": str(kind)} for name, kind in zip(relation.columns, relation.types, strict=True)]
