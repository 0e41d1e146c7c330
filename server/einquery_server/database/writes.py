"""What a statement changes: claimed before it runs, and recorded after."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from .catalog import PART_NAMES, Entry, PartName, body_mentions
from .meta import NO_META, TableMeta
from .names import TableName, fold, literal
from .policy import Reach
from .session import Session
from .statements import Definition, Statement

Keep = Callable[[TableMeta], TableMeta]  # what of a table's metadata outlives a write

_PARTS: dict[str, tuple[PartName, ...]] = {
    "view": ("views",),
    "macro": ("macros",),
    "trigger": ("triggers",),
    "schema": ("schemas",),
    "type": ("schemas",),
    "sequence": ("schemas",),
    "index": ("schemas",),
}
_SEQUENCE_WRITERS = frozenset({"nextval", "setval"})
_DML = frozenset({"insert", "update", "delete", "merge", "truncate", "copy"})
_CHECKPOINTS = frozenset({"checkpoint", "force_checkpoint"})


def may_write(session: Session, statement: Statement) -> bool:
    """From the text alone. A view or a macro can still advance a sequence: see `advances_sequence`."""
    statement = _executed(session, statement)
    if statement.verb in _DML or statement.mentions.targets or statement.mentions.calls & _SEQUENCE_WRITERS:
        return True
    return statement.definition is not None or statement.verb in ("vacuum", "analyze", "analyse")


def _executed(session: Session, statement: Statement) -> Statement:
    return session.prepared.get(statement.prepared_name, statement) if statement.verb == "execute" else statement


def advances_sequence(reach: Reach) -> bool:
    return bool(reach.calls & _SEQUENCE_WRITERS)


def checkpoints(statement: Statement) -> bool:
    return statement.verb in ("checkpoint", "force") or bool(statement.mentions.calls & _CHECKPOINTS)


def claimed_names(session: Session, statements: Iterable[Statement]) -> frozenset[str] | None:
    """The names that these statements may write, themselves or through triggers; None if that could be any."""
    names: set[str] = set()
    for statement in (_executed(session, each) for each in statements):
        names.update(target[-1] for target in statement.mentions.targets)
        if (definition := statement.definition) is not None and not definition.temporary:
            if definition.cascade:
                return None
            names.update(definition.name[-1:], [fold(definition.new_name)] if definition.new_name else [])
            if definition.kind in ("index", "trigger", "column"):  # its table is named further on
                names.update(statement.mentions.names)
    triggers = session.database.versions.state.parts.get("triggers")
    bodies = (triggers and triggers.loaded) or {}
    pending = list(names & bodies.keys())
    while pending:
        fired = {target[-1] for sql in bodies.get(pending.pop(), ()) for target in body_mentions(sql).targets}
        pending += fired - names
        names |= fired
    return frozenset(names)


@contextlib.contextmanager
def recording(session: Session, statement: Statement, reach: Reach) -> Iterator[None]:
    """Wraps the running of a statement, to note in its transaction what it changed."""
    if statement.wrapper in ("explain", "prepare"):
        yield
        if statement.wrapper == "prepare":
            session.prepared[statement.prepared_name] = statement
        return
    statement = _executed(session, statement)
    definition = statement.definition
    if definition is not None and definition.kind == "table" and statement.verb != "comment":
        with defining_table(session, statement.verb, definition):
            yield
    elif definition is not None and statement.verb != "comment":
        with _defining_other(session, definition):
            yield
    else:
        yield
    session.has_variables |= statement.verb in ("set", "reset")
    if definition is None or definition.kind == "table":
        _note_rows(session, statement, reach)


def _note_rows(session: Session, statement: Statement, reach: Reach) -> None:
    keep: Keep = TableMeta.after_write
    if len(statement.mentions.targets) == 1 and not session.part("triggers"):
        if statement.assigned is not None:
            keep = functools.partial(TableMeta.after_update, assigned=statement.assigned)
        elif statement.verb in ("delete", "truncate"):
            keep = TableMeta.after_delete
    found = [wrote_rows(session, target, keep) for target in reach.targets]
    if statement.verb in _DML and not any(found):  # DuckDB found a table to write where we found none
        session.changes.everything = True
        _wrote_namesakes(session, set(session.part("tables")))


@contextlib.contextmanager
def defining_table(session: Session, verb: str, definition: Definition, keep_meta: bool = False) -> Iterator[None]:
    """Wraps CREATE, DROP or ALTER TABLE. With `keep_meta`, the caller sets the table's metadata itself."""
    temporary = definition.temporary or (verb == "create" and definition.name[:-1] in (("temp",), ("temp", "main")))
    old = _existing(session, definition.name, verb == "create") if definition.name and not temporary else None
    had_triggers = bool(session.part("triggers"))
    yield
    parts: list[PartName] = ["tables", "keys", "triggers"] if had_triggers else ["tables", "keys"]
    parts += ["views"] if old is not None and old.is_view else []
    if temporary or (old is not None and old.name.temporary):
        session.changed_parts(parts, temporary=True)
        return
    if old is not None and verb == "create" and not definition.replace:
        return  # IF NOT EXISTS
    if old is not None and verb == "create" and not had_triggers and _table_sql(session, old.name) == [(old.sql,)]:
        session.changes.wrote(old.name)
        if not keep_meta:
            session.set_meta(old.name, NO_META)
        return
    if old is None and verb != "create" and not _is_in_doubt(session, definition.name):
        return  # IF EXISTS
    session.changed_parts(parts)
    session.changes.rebinds = True
    name = definition.name if definition.new_name is None else (*definition.name[:-1], definition.new_name)
    new = None if verb == "drop" else _existing(session, name, True)
    if old is None and new is None:
        _wrote_namesakes(session, {definition.name[-1], fold(name[-1])})
    meta = NO_META if old is None else session.stored_meta(old.name)
    if old is not None:
        session.changes.wrote(old.name)
        if new is None or new.name.key != old.name.key:
            session.changes.dropped.add(old.name.key)
            session.set_meta(old.name, NO_META)
    if new is not None:
        session.changes.wrote(new.name)
        if verb == "alter" and meta != NO_META:
            meta = meta.with_columns(session.cursor.sql(f"FROM {new.name.sql}").columns, definition.renamed_column)
            session.set_meta(new.name, meta if definition.new_name or definition.renamed_column else meta.after_write())
        elif not keep_meta:
            session.set_meta(new.name, NO_META)


def _existing(session: Session, name: tuple[str, ...], persistent: bool) -> Entry | None:
    """CREATE TABLE passes over a temporary table of its name, where other statements would find it."""
    entry = session.entry(name)
    if persistent and entry is not None and entry.name.temporary:
        return session.entry((session.database.catalog, "main", name[-1]))
    return entry


def _is_in_doubt(session: Session, name: tuple[str, ...]) -> bool:
    return not name or any(entry.nested for entry in session.part("tables").get(name[-1], ()))


def _table_sql(session: Session, table: TableName) -> list[tuple[str]]:
    return session.cursor.execute(
        f"""SELECT sql FROM system.main.duckdb_tables() WHERE table_name = {literal(table.name)}
        AND schema_name = {literal(table.schema)} AND database_name = {literal(table.catalog)}"""
    ).fetchall()


@contextlib.contextmanager
def _defining_other(session: Session, definition: Definition) -> Iterator[None]:
    sweeping = definition.cascade or (definition.replace and definition.kind in ("schema", "type"))
    before = _all_tables(session) if sweeping else set()
    yield
    parts = PART_NAMES - {"meta"} if sweeping else _PARTS.get(definition.kind, ())
    if definition.temporary or definition.name[:-1] in (("temp",), ("temp", "main")):
        session.changed_parts(parts, temporary=True)
    elif parts:
        session.changes.rebinds = True
        session.changed_parts(parts)
    if definition.kind == "trigger" and session.has_temporary_objects:  # it is as temporary as its table
        session.changed_parts(parts, temporary=True)
    for entry in before - _all_tables(session) if sweeping else ():
        if not entry.name.temporary:
            session.changes.wrote(entry.name)
            session.set_meta(entry.name, NO_META)


def _all_tables(session: Session) -> set[Entry]:
    return {entry for entries in session.part("tables").values() for entry in entries}


def wrote_rows(session: Session, target: tuple[str, ...], keep: Keep = TableMeta.after_write) -> bool:
    """Returns whether there is a table of that name."""
    entry = session.entry(target)
    if entry is None or session.part("triggers"):  # a trigger's names are looked up from its own schema
        _wrote_namesakes(session, {target[-1]})
    elif not entry.name.temporary:
        session.changes.wrote(entry.name)
        session.set_meta(entry.name, keep(session.stored_meta(entry.name)))
    return target[-1] in session.part("tables")


def _wrote_namesakes(session: Session, names: set[str]) -> None:
    for name in names:
        for entry in session.part("tables").get(name, ()):
            if not entry.name.temporary:
                session.changes.wrote(entry.name)
                session.set_meta(entry.name, session.stored_meta(entry.name).after_write())
