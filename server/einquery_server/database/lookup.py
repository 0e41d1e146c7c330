"""Tables as requests name them, outside SQL."""

from __future__ import annotations

from einquery_server.database.catalog.entries import Entry
from einquery_server.database.failures import forbidden
from einquery_server.database.session import Session
from einquery_server.database.sql.mentions import RESERVED_NAMES, names_reserved
from einquery_server.database.sql.names import PRIVATE_SCHEMA, TableName, fold, quote
from einquery_server.errors import RequestError

# Text is one name, whatever it holds, unless what comes before its first dot is a schema. A tuple gives the parts.
Name = str | tuple[str, ...]


def claims(name: Name) -> frozenset[str]:
    return frozenset(map(fold, [name, name.partition(".")[2] or name] if isinstance(name, str) else name[-1:]))


def target(session: Session, name: Name) -> TableName:
    """The table that a name means, as it is spelt in the catalogue, or as it would be if it were created."""
    if names_reserved(name if isinstance(name, str) else ".".join(name)):
        raise forbidden(f"the schema {PRIVATE_SCHEMA} is einquery's own")
    parts = (name,) if isinstance(name, str) else name
    for part in parts:
        check_name(part, "table")
    catalog, schemas = session.database.catalog, session.part("schemas")
    if isinstance(name, str) and session.resolve(parts) is None:
        schema, _, rest = name.partition(".")
        parts = (schema, rest) if rest and fold(schema) in schemas else parts
    if (existing := session.resolve(parts)) is not None:
        return existing
    schema = fold(parts[-2]) if len(parts) > 1 else "main"
    if schema not in schemas or [*map(fold, parts[:-2])] not in ([], [fold(catalog)]):
        raise RequestError("not_found", f"there is no schema {'.'.join(parts[:-1])!r}", 404)
    return TableName(catalog, schemas[schema], parts[-1])


def stored_target(session: Session, name: Name) -> TableName:
    """As `target`, but never a temporary table that hides it."""
    table = target(session, name)
    return TableName(session.database.catalog, "main", table.name) if table.temporary else table


def ensure_schema(session: Session, schema: str) -> None:
    check_name(schema, "schema")
    if fold(schema) not in session.part("schemas"):
        session.cursor.execute(f"CREATE SCHEMA {quote(session.database.catalog)}.{quote(schema)}")
        session.changed_parts(["schemas"])
        session.changes.rebinds = True


def find(session: Session, name: Name) -> Entry:
    table = target(session, name)
    if (entry := session.entry((table.catalog, table.schema, table.name))) is None:
        raise RequestError("not_found", f"there is no table {str(table)!r}", 404)
    return entry


def check_name(name: str, what: str) -> None:
    if not name or "\0" in name or fold(name) in RESERVED_NAMES:
        raise RequestError("invalid_name", f"{name!r} cannot be the name of a {what}")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise RequestError("invalid_name", f"the name of a {what} must be valid Unicode, not {name!a}") from None
