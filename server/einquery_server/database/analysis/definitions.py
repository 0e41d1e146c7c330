"""What CREATE, DROP and ALTER change in the catalogue, the versions and the tables' metadata."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from einquery_server.database.analysis import read_only
from einquery_server.database.catalog.entries import PART_NAMES, Entry, PartName
from einquery_server.database.catalog.meta import NO_META
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName, fold, literal, words
from einquery_server.database.sql.statements import Definition

_PARTS: dict[str, tuple[PartName, ...]] = {
    "view": ("views",),
    "macro": ("macros",),
    "trigger": ("triggers",),
    "schema": ("schemas",),
    "type": ("schemas",),
    "sequence": ("schemas",),
    "index": ("schemas",),
}
_PLAIN_TYPES = words(
    "BOOLEAN TINYINT SMALLINT INTEGER BIGINT HUGEINT UTINYINT FLOAT DOUBLE DATE TIMESTAMP TIMESTAMP_NS"
)


@contextlib.contextmanager
def defining_table(
    session: Session, verb: str, definition: Definition, from_query: bool, keep_meta: bool = False
) -> Iterator[None]:
    """Wraps CREATE, DROP or ALTER TABLE. With `keep_meta`, the caller sets the table's metadata itself."""
    created = _created_name(session, definition) if verb == "create" else None
    name = definition.name if created is None else (created.catalog, created.schema, created.name)
    old = session.entry(name) if name else None
    if verb == "alter" or (verb == "create" and created is None) or (old is None and _is_nested(session, name)):
        with _redefining(session, verb, definition, old):
            yield
        return
    keyed = old is not None and old.name in session.part("keys")
    triggered = bool(session.part("triggers"))
    comparable = old is not None and definition.replace and not old.is_view
    if old is not None and comparable and "plan" not in old.memo:
        old.memo["plan"] = _plan(session, old.name)
    yield
    new = None if created is None else Entry(created)
    if (old is None) == (new is None) and not definition.replace:
        return  # IF EXISTS, or IF NOT EXISTS
    table = created if created is not None or old is None else old.name
    assert table is not None
    same = old is not None and comparable and _binds_alike(session, old, table, from_query)
    if not same:
        session.edit_tables(old, new, table.temporary)
    stale: list[PartName] = ["keys"] if keyed or definition.keyed else []
    session.changed_parts([*stale, "triggers"] if triggered else stale, table.temporary)
    if not table.temporary:
        session.changes.rebinds |= not same or bool(stale)
    session.wrote(table, dropped=new is None)
    session.temporaries.forget(table)
    if not keep_meta:
        session.set_meta(table, NO_META)


def _created_name(session: Session, definition: Definition) -> TableName | None:
    """Where CREATE TABLE puts its table; None if nested schemas could be meant."""
    catalog, schemas, qualifiers = session.database.catalog, session.part("schemas"), definition.name[:-1]
    if definition.temporary or qualifiers in (("temp",), ("temp", "main")):
        return TableName("temp", "main", definition.spelling)
    if qualifiers[:1] == (fold(catalog),):
        if qualifiers[0] in schemas:
            return None
        qualifiers = qualifiers[1:]
    if not definition.name or len(qualifiers) > 1 or (schema := schemas.get((*qualifiers, "main")[0])) is None:
        return None
    return None if _is_nested(session, definition.name) else TableName(catalog, schema, definition.spelling)


def _is_nested(session: Session, name: tuple[str, ...]) -> bool:
    return not name or any(entry.nested for entry in session.part("tables").get(fold(name[-1]), ()))


def _binds_alike(session: Session, old: Entry, table: TableName, from_query: bool) -> bool:
    """Whether no query could tell the new table from the one that it replaced, but for its rows."""
    columns = _plain_columns(session, table) if from_query else None
    if "columns" in old.memo and columns == old.memo["columns"]:
        return True
    alike = old.memo["plan"] is not None and old.memo["plan"] == _plan(session, table)
    if alike and columns is not None:
        old.memo["columns"] = columns  # quicker to compare, the next time
    return alike


def _plan(session: Session, table: TableName) -> str | None:
    """It shows the names, types and collations of the columns, and which are generated."""
    query = f"SELECT system.main.json_serialize_plan({literal(f'FROM {table.sql}')}, optimize := false)"
    ((plan,),) = session.cursor.execute(query).fetchall()
    return plan if plan.startswith('{"error":false') else None


def _plain_columns(session: Session, table: TableName) -> tuple[object, ...] | None:
    """As good as the plan, for a table that a query made and that has no text to collate."""
    relation = session.cursor.sql(f"FROM {table.sql}")
    types = [str(kind) for kind in relation.types]
    return (table, relation.columns, types) if _PLAIN_TYPES.issuperset(types) else None


@contextlib.contextmanager
def _redefining(session: Session, verb: str, definition: Definition, old: Entry | None) -> Iterator[None]:
    """ALTER, or a change whose table is in doubt: the catalogue is read again."""
    meta = NO_META if old is None else session.stored_meta(old.name)
    yield
    temporary = definition.temporary or "temp" in definition.name[:-1] or (old is not None and old.name.temporary)
    session.changed_parts(("tables", "keys", "views", "triggers"), temporary)
    session.changes.rebinds |= not temporary
    if old is None or verb != "alter":
        session.temporaries.wrote(None)
        if temporary:
            return
        names = {*definition.name[-1:], fold(definition.new_name or "")}
        if not definition.name:
            session.changes.everything = True
        for name in names:  # a namesake in a plain schema may be the one that changed, or went
            for schema in session.part("schemas").values():
                table = TableName(session.database.catalog, schema, name)
                session.changes.wrote(table)
                session.set_meta(table, session.stored_meta(table).after_write())
        return
    new = TableName(old.name.catalog, old.name.schema, definition.new_name or old.name.name)
    session.wrote(old.name, dropped=new.key != old.name.key)
    session.wrote(new)
    if new.key != old.name.key:
        session.set_meta(old.name, NO_META)
    if meta != NO_META:
        meta = meta.with_columns(session.cursor.sql(f"FROM {new.sql}").columns, definition.renamed_column)
    session.set_meta(new, meta if definition.new_name or definition.renamed_column else meta.after_write())


@contextlib.contextmanager
def defining_other(session: Session, definition: Definition) -> Iterator[None]:
    sweeping = definition.cascade or (definition.replace and definition.kind in ("schema", "type"))
    before = _all_tables(session) if sweeping else set()
    yield
    parts = PART_NAMES - {"meta"} if sweeping else _PARTS.get(definition.kind, ())
    if definition.temporary or definition.name[:-1] in (("temp",), ("temp", "main")):
        session.changed_parts(parts, temporary=True)
    elif parts:
        session.changes.rebinds = True
        session.changed_parts(parts)
    if definition.kind == "trigger" and session.temporaries.parts:  # it is as temporary as its table
        session.changed_parts(parts, temporary=True)
    if sweeping or definition.kind == "view":
        read_only.follow_views(session, definition)
    for entry in before - _all_tables(session) if sweeping else ():
        session.wrote(entry.name)
        session.set_meta(entry.name, NO_META)


def _all_tables(session: Session) -> set[Entry]:
    return {entry for entries in session.part("tables").values() for entry in entries}
