"""What SQL may do to an attached table: read it, rename it, comment on it and drop it."""

from __future__ import annotations

from collections.abc import Iterable

from einquery_server.database.catalog.meta import NO_META
from einquery_server.database.failures import forbidden
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName
from einquery_server.database.sql.statements import Definition, Statement
from einquery_server.database.sql.tokens import Tokens
from einquery_server.errors import RequestError


def refusal(table: TableName) -> RequestError:
    return forbidden(f"{str(table)!r} is attached, and so read-only; copy it with CREATE TABLE AS, or drop it")


def check_writes(session: Session, statement: Statement, targets: Iterable[tuple[str, ...]]) -> None:
    names, definition = list(targets), statement.definition
    if definition is not None and definition.kind in ("table", "view") and not definition.temporary:
        names += [definition.name] * (definition.replace or (statement.verb == "alter" and not definition.new_name))
    for name in names:
        if table := _attached(session, name):
            raise refusal(table)


def as_stored(session: Session, statement: Statement) -> Statement:
    """DROP, ALTER or COMMENT ON TABLE for an attached table, said of the view that DuckDB has in its place."""
    definition = statement.definition
    if definition is None or definition.kind != "table" or statement.verb == "create":
        return statement
    if not _attached(session, definition.name):
        return statement
    tokens = Tokens(statement.text)
    at = tokens.find(0, "table")
    text = f"{tokens.source(0, at)} VIEW {tokens.source(at + 1, len(tokens.items))}"
    return session.database.parser.parse(session.cursor, text)[0]


def follow_views(session: Session, definition: Definition) -> None:
    """After a definition, move or forget the attachments whose views it has renamed or dropped."""
    for key, meta in list(session.part("meta").items()):
        table = TableName(session.database.catalog, *key)
        if meta.attachment is not None and not _is_view_of(session, table, meta.attachment.scan):
            session.set_meta(table, NO_META)
            renamed = TableName(table.catalog, table.schema, definition.new_name or "")
            if _is_view_of(session, renamed, meta.attachment.scan):
                session.set_meta(renamed, meta)


def _attached(session: Session, name: tuple[str, ...]) -> TableName | None:
    table = session.resolve(name) if name and name[-1] in session.part("views") else None
    return table if table and session.attachment(table) else None


def _is_view_of(session: Session, table: TableName, scan: str) -> bool:
    views = session.part("views").get(table.key[1], ())
    return any(view.name.key == table.key and scan in view.view_sql for view in views)
