"""Attaching a store: its tables are made as an upload's would be, but hold no rows."""

from __future__ import annotations

import json
from typing import Any

from einquery import calendars, wire
from einquery.loaders import cf
from einquery_server.archives import AttachedTable, Attachment, Source
from einquery_server.archives.reading import normal_location
from einquery_server.database import Session, TableMeta, TableName, lookup
from einquery_server.database.attached import new_scan_name
from einquery_server.database.failures import read_only
from einquery_server.database.sql.names import fold
from einquery_server.errors import RequestError
from einquery_server.requests import AttachRequest


def attach(session: Session, request: AttachRequest) -> dict[str, Any]:
    """All of its tables, or none. The store is opened first, so that a slow one holds up no writer."""
    if session.context.read_only:
        raise read_only()
    options = cf.Options(request.fill_as, request.ignore_valid_range, request.raw_times)
    source = Source(normal_location(request.location), request.group, options)
    archive = session.attached.reading.run(session.database.archives.current, source, True)
    members = [table.member for table in archive.tables if table.member is not None]
    has_calendar = any(table.has_calendar for table in archive.tables)
    claims = lookup.claims(request.name) | set(map(fold, members)) | ({"cf_year"} if has_calendar else set())
    session.begin(writable=True, claims=claims)
    if members:
        lookup.ensure_schema(session, request.name)
    if has_calendar:
        session.cursor.execute(calendars.macros())
        session.changed_parts(["macros"])
    names = []
    for table in archive.tables:
        names.append(
            lookup.stored_target(session, request.name if table.member is None else (request.name, table.member))
        )
        _create(session, names[-1], table)
    session.autocommit()
    return {
        "tables": list(map(str, names)),
        "rows": sum(table.rows for table in archive.tables),
        "notes": archive.notes,
    }


def _create(session: Session, name: TableName, table: AttachedTable) -> None:
    if session.entry((name.catalog, name.schema, name.name)) is not None:
        raise RequestError("already_exists", f"the table {str(name)!r} already exists; drop it first", 409)
    for column in table.schema.names:
        lookup.check_name(column, "column")
    schema = table.schema.remove_metadata()
    attachment = Attachment(table.source, table.dims, schema, table.rows, table.member, new_scan_name())
    session.attached.show({name: attachment})
    session.cursor.execute(f"CREATE VIEW {name.sql} AS FROM temp.main.{attachment.scan}")
    session.changed_parts(["views"])
    session.changes.rebinds = True
    halves = {own: "float16" for own, column in table.columns.items() if column.dtype.name == "float16"}
    attrs = json.loads(table.schema.metadata[wire.ATTRS])
    session.set_meta(name, TableMeta(table.dims, element_types=halves, attrs=attrs, attachment=attachment))
