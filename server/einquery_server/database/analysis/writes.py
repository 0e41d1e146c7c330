"""What a statement changes: claimed before it runs, and recorded after."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from einquery_server.database.analysis.definitions import defining_other, defining_table
from einquery_server.database.analysis.policy import Reach
from einquery_server.database.catalog.entries import body_mentions
from einquery_server.database.catalog.meta import TableMeta
from einquery_server.database.session import Session
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.statements import Statement

Keep = Callable[[TableMeta], TableMeta]  # what of a table's metadata outlives a write

BEGIN_VERBS, COMMIT_VERBS, ROLLBACK_VERBS = ("begin", "start"), ("commit", "end"), ("rollback", "abort")
TRANSACTION_VERBS = BEGIN_VERBS + COMMIT_VERBS + ROLLBACK_VERBS

_SEQUENCE_WRITERS = frozenset({"nextval", "setval"})
_DML = frozenset({"insert", "update", "delete", "merge", "truncate", "copy"})
_CHECKPOINTS = frozenset({"checkpoint", "force_checkpoint"})


def may_write(session: Session, statement: Statement) -> bool:
    """From the text alone. A view or a macro can still advance a sequence: see `advances_sequence`."""
    statement = executed(session, statement)
    if statement.verb in _DML or statement.mentions.targets or statement.mentions.calls & _SEQUENCE_WRITERS:
        return True
    return statement.definition is not None or statement.verb in ("vacuum", "analyze", "analyse")


def executed(session: Session, statement: Statement) -> Statement:
    return session.prepared.get(statement.prepared_name, statement) if statement.verb == "execute" else statement


def returns_rows(session: Session, statement: Statement) -> bool:
    if statement.wrapper or statement.verb != "execute":
        return statement.wrapper != "prepare" and statement.returns_rows
    return executed(session, statement).returns_rows


def advances_sequence(reach: Reach) -> bool:
    return bool(reach.calls & _SEQUENCE_WRITERS)


def checkpoints(statement: Statement) -> bool:
    return statement.verb in ("checkpoint", "force") or bool(statement.mentions.calls & _CHECKPOINTS)


def claimed_names(session: Session, statements: Iterable[Statement]) -> frozenset[str] | None:
    """The names that these statements may write, themselves or through triggers; None if that could be any."""
    names: set[str] = set()
    for statement in (executed(session, each) for each in statements):
        names.update(target[-1] for target in statement.mentions.targets if not is_private(session, target))
        if (definition := statement.definition) is not None and not definition.temporary:
            if definition.cascade:
                return None
            if statement.verb != "create" and definition.kind == "table" and is_private(session, definition.name):
                continue
            names.update(definition.name[-1:], [fold(definition.new_name)] if definition.new_name else [])
            if definition.kind in ("index", "trigger", "column") or _may_tie(statement):
                names.update(statement.mentions.names)  # its table is named further on
    return with_triggered(session, names)


def is_private(session: Session, name: tuple[str, ...]) -> bool:
    """Whether a write to this name stays inside the session: it is a temporary table, with no trigger."""
    if not name or "tables" not in session.temporaries.parts:
        return False
    with session.snapshot():
        table = session.resolve(name)
        return table is not None and table.temporary and table.key[1] not in session.part("triggers")


def with_triggered(session: Session, written: Iterable[str]) -> frozenset[str]:
    """These names, those that their triggers write, and the tables tied to any of them by a foreign key."""
    names = set(written)
    part = session.database.versions.state.parts.get("triggers")
    own_view = session.in_transaction or "triggers" in session.temporaries.parts
    if own_view or part is None or (bodies := part.loaded) is None:
        with session.snapshot():
            bodies = session.part("triggers")
    pending = list(names & bodies.keys())
    while pending:
        fired = {target[-1] for sql in bodies.get(pending.pop(), ()) for target in body_mentions(sql).targets}
        pending += fired - names
        names |= fired
    ties = session.foreign_key_ties() if names else {}
    return frozenset(names).union(*(ties.get(name, ()) for name in names))


@contextlib.contextmanager
def recording(session: Session, statement: Statement, reach: Reach) -> Iterator[None]:
    """Wraps the running of a statement, to note in its transaction what it changed."""
    if statement.wrapper in ("explain", "prepare"):
        yield
        if statement.wrapper == "prepare":
            session.prepared[statement.prepared_name] = statement
        return
    statement = executed(session, statement)
    definition = statement.definition
    if definition is not None and definition.kind == "table" and statement.verb != "comment":
        with defining_table(session, statement.verb, definition, from_query=statement.embedded is not None):
            yield
    elif definition is not None and statement.verb != "comment":
        with defining_other(session, definition):
            yield
    else:
        yield
    if definition is not None and not definition.temporary and _may_tie(statement):
        session.changed_parts(["triggers"])  # the foreign keys are read again with them
    if statement.verb in ("set", "reset"):
        session.temporaries.rebind()
    if definition is None or definition.kind == "table":
        _note_rows(session, statement, reach)


def _may_tie(statement: Statement) -> bool:
    return "references" in statement.mentions.names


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


def wrote_rows(session: Session, target: tuple[str, ...], keep: Keep = TableMeta.after_write) -> bool:
    """Returns whether there is a table of that name."""
    entry = session.entry(target)
    if entry is None or session.part("triggers"):  # a trigger's names are looked up from its own schema
        _wrote_namesakes(session, {target[-1]})
    else:
        session.wrote(entry.name)
        session.set_meta(entry.name, keep(session.stored_meta(entry.name)))
    return target[-1] in session.part("tables")


def _wrote_namesakes(session: Session, names: set[str]) -> None:
    for name in names:
        for entry in session.part("tables").get(name, ()):
            session.wrote(entry.name)
            session.set_meta(entry.name, session.stored_meta(entry.name).after_write())
