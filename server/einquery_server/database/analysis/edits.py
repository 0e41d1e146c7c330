"""Record which rows a statement changes, where that is plain. Any other write leaves its table to be read again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from einquery_server.database.analysis.generated import generated_sql
from einquery_server.database.analysis.writes import executed
from einquery_server.database.catalog.lineage import MOST_BYTES, Edit, Edits
from einquery_server.database.failures import batches_of
from einquery_server.database.reading import start_reading
from einquery_server.database.row_numbers import has_row_ids, numbers_of
from einquery_server.database.session import Session
from einquery_server.database.sql.mentions import find_mentions
from einquery_server.database.sql.names import TableName, fold, quote, words
from einquery_server.database.sql.parameters import Params, pick
from einquery_server.database.sql.statements import Statement
from einquery_server.database.sql.tokens import Tokens

_MOST_ROWS = 1 << 20  # of one edit
_CLOCKS = words("now today")  # they stand still during a transaction
# A subquery gives the same rows twice if it has none of the first words, and only the second before a bracket.
_ARBITRARY = words("limit offset fetch sample tablesample distinct positional asof nearest")
_PLAIN_CALLS = words("where in any all exists and or not from join on using select values unnest min max cast")


class Resident(NamedTuple):
    """What is cached of a table."""

    version: int  # the oldest
    columns: Collection[str]


def recording_rows(
    session: Session, statement: Statement, params: Params, resident: Callable[[TableName], Resident | None]
) -> contextlib.AbstractContextManager[None]:
    """Wraps the running of a statement, and `writes.recording` with it."""
    inner = executed(session, statement)
    entry = session.entry(inner.mentions.targets[0]) if len(inner.mentions.targets) == 1 else None
    if entry is not None and not entry.is_view and not statement.wrapper and session.writable:
        if _only_appends(inner):
            return appending(session, entry.name)
        if statement.verb in ("delete", "update") and (source := _rows_written(session, statement, params)):
            if held := resident(entry.name):
                return _editing(session, entry.name, statement, source, held)
            return _unrecorded(session, entry.name)
    return contextlib.nullcontext()


@contextlib.contextmanager
def appending(session: Session, table: TableName) -> Iterator[None]:
    """Wraps a write that only adds rows."""
    before = _so_far(session, table)
    yield
    if before is not None:
        session.changes.row_edits[table.key] = before


def _so_far(session: Session, table: TableName) -> Edits | None:
    """None if the transaction has changed the table in ways that are not known, or this write might."""
    if table.key[1] in session.part("triggers"):
        return None
    version = session.version(table)
    return session.changes.row_edits.get(table.key) if version is None else Edits(version)


def _only_appends(statement: Statement) -> bool:
    names = statement.mentions.names
    replaces = "replace" in (names if statement.verb == "with" else statement.words[2:3])
    changes = replaces or not names.isdisjoint(("update", "delete", "merge", "truncate"))
    return statement.verb in ("insert", "with", "copy") and not changes


def _rows_written(session: Session, statement: Statement, params: Params) -> tuple[str, Params] | None:
    """A FROM and a WHERE clause that are sure to give the rows of a DELETE or an UPDATE, and their parameters."""
    tokens, deletes = Tokens(statement.text), statement.verb == "delete"
    where, first = tokens.find(0, "where"), 1 + deletes
    end = min(tokens.find(where, "returning"), tokens.find(where, ";"))
    if where == len(tokens) or tokens.find(first, "using" if deletes else "from") < where:
        return None
    condition = tokens.source(where, end)
    if not _is_repeatable(session, Tokens(condition)):
        return None
    sql = f"FROM {tokens.source(first, where if deletes else tokens.find(0, 'set'))}\n{condition}\n"
    if not statement.anonymous_parameters:
        names = session.cursor.extract_statements(sql)[0].named_parameters if params else ()
        return sql, pick(params, names)
    marks = [at for at in range(len(tokens)) if tokens.is_anonymous_parameter(at)]
    if not isinstance(params, list) or len(params) != len(marks) or any(token.mark == "$" for token in tokens.items):
        return None
    return sql, [value for at, value in zip(marks, params, strict=True) if where < at < end] or None


def _is_repeatable(session: Session, condition: Tokens) -> bool:
    mentions = find_mentions(condition)
    if mentions.calls & (session.volatile_functions - _CLOCKS | session.user_macros):
        return False
    if not any(token.depth and token.mark in ("select", "from", "table", "values") for token in condition.items):
        return True
    return mentions.calls <= _PLAIN_CALLS | _CLOCKS and mentions.names.isdisjoint([*_ARBITRARY, *session.part("views")])


@contextlib.contextmanager
def _unrecorded(session: Session, table: TableName) -> Iterator[None]:
    """Nothing needs the edit. That it could have been followed tells `auto` that loading the table would last."""
    before = _so_far(session, table)
    yield
    if before is not None:
        session.changes.row_edits[table.key] = replace(before, needed_from=None)


@contextlib.contextmanager
def _editing(
    session: Session, table: TableName, statement: Statement, source: tuple[str, Params], resident: Resident
) -> Iterator[None]:
    before = _so_far(session, table)
    if before is None or not before.takes_more or (ids := _find_ids(session, table, statement, source)) is None:
        yield
        return
    if not len(ids):
        yield
        session.changes.row_edits[table.key] = before
        return
    edit: Edit | None = Edit(rows := numbers_of(session, table, ids))
    yield
    if statement.assigned:
        edit = _update(session, table, ids, rows, statement.assigned, resident.columns)
    if edit is not None:
        session.changes.row_edits[table.key] = Edits(before.version, (*before.edits, edit), resident.version)


def _find_ids(
    session: Session, table: TableName, statement: Statement, source: tuple[str, Params]
) -> np.ndarray | None:
    """Of the rows that a statement is about to change, if they are few."""
    if not has_row_ids(session, table) or (statement.verb == "update" and generated_sql(session, table)):
        return None
    try:
        # Once a transaction has deleted, even nothing, no checkpoint moves its rows' ids.
        session.cursor.execute(f"DELETE FROM {table.sql} WHERE false")
        found = session.cursor.sql(f"SELECT rowid {source[0]} LIMIT {_MOST_ROWS}", params=source[1]).to_arrow_table()
    except duckdb.Error:
        if session.in_user_transaction:  # which the error has ended. The statement has the same condition
            raise
        session.recover()
        return None
    return np.sort(found[0].to_numpy()) if len(found) < _MOST_ROWS else None


def _update(
    session: Session,
    table: TableName,
    ids: np.ndarray,
    rows: np.ndarray,
    assigned: frozenset[str],
    held: Collection[str],
) -> Edit | None:
    """DuckDB updates a list or an indexed column by deleting the rows and appending them."""
    columns, listed = [name for name in held if fold(name) in assigned], session.register(pa.table({"id": ids}))
    query = f"""SELECT {", ".join(["rowid", *map(quote, columns)])} FROM {table.sql}
        WHERE rowid BETWEEN {ids[0]} AND {ids[-1]} AND rowid IN (SELECT id FROM temp.main.{listed})"""
    batches, size = [], 0
    with start_reading(session.cursor, query, session.database.batch_bytes).reader as reader:
        for batch in batches_of(reader):
            batches.append(batch)
            if (size := size + batch.get_total_buffer_size()) > MOST_BYTES:
                return None
        values = pa.Table.from_batches(batches, reader.schema)
    if not len(values):
        return Edit(rows)
    return Edit(rows, assigned, values.sort_by("rowid").remove_column(0)) if len(values) == len(ids) else None
