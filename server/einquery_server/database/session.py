"""One request's cursor, its transaction, and the catalogue and versions that its snapshot sees."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import duckdb

from einquery_server.context import Context
from einquery_server.database.catalog.entries import Entry, Part, PartName, edited
from einquery_server.database.catalog.meta import NO_META, TableMeta, write_meta
from einquery_server.database.catalog.versions import Changes, State
from einquery_server.database.failures import read_only
from einquery_server.database.sql.names import TableName, fold, literal
from einquery_server.database.sql.statements import Statement
from einquery_server.database.storage.checkpoints import checkpoint
from einquery_server.database.storage.connection import Database
from einquery_server.database.storage.locks import Claim
from einquery_server.errors import RequestError

OnCommit = Callable[[Changes, State], None]


class Session:
    def __init__(
        self, database: Database, context: Context, timezone: str = "UTC", on_commit: OnCommit | None = None
    ) -> None:
        context.check()
        database.check()
        self.database = database
        self.context = context
        self.timezone = timezone
        self.cursor = database.cursor()
        self.in_user_transaction = False
        self.changes = Changes()
        self.prepared: dict[str, Statement] = {}
        self.has_variables = False
        self.streaming = False  # a result is still being read from the cursor
        self._on_commit = on_commit
        self._state: State | None = None
        self.writable = False  # of the latest transaction
        self._claim: Claim | None = None
        self._temporary_parts: set[PartName] = set()  # those in which this session has made temporary objects
        self._own_parts: dict[PartName, tuple[Part | None, Part]] = {}  # the shared part, and ours in its place
        self._closed = False
        context.attach(self.cursor)
        try:
            self._configure()
        except BaseException:
            self.close()
            raise

    # Transactions

    @property
    def in_transaction(self) -> bool:
        return self._state is not None

    def begin(self, writable: bool = False, claims: frozenset[str] | None = frozenset()) -> None:
        """Pin a snapshot, once the writers of these names (of any name, if None) have finished."""
        self.context.check()
        if writable and self.context.read_only:
            raise read_only()
        self.writable = writable
        if writable:
            self.database.checkpointer.run_if_overdue()
            self._claim = self.database.locks.acquire(claims, self.context)
        self._pin()

    def checkpoint(self, statement: duckdb.Statement | str) -> None:
        self.writable = True
        checkpoint(self.cursor, statement, self.context)

    def commit(self) -> None:
        self.context.check()
        self.database.check()
        changes, commit = self.changes, functools.partial(self.cursor.execute, self.database.commit)
        with self.context.shielded():
            try:
                if not self.writable:
                    commit()
                    return
                state = self.database.versions.commit(changes, commit, self.context)
                if self._on_commit is not None:
                    self._on_commit(changes, state)
            except BaseException:
                self._undo()
                raise
            finally:
                self._end()

    def rollback(self) -> None:
        try:
            self._undo()
        finally:
            self._end()

    def recover(self) -> None:
        """After a failed statement outside a user's transaction, roll back and pin a new snapshot."""
        self.context.check()
        self._undo()
        self._pin()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.context.attach(None)
            try:
                # Closing rolls back too, and sooner, but only once nothing refers to the cursor's last result.
                if self.in_transaction and (self.writable or self.streaming):
                    with contextlib.suppress(duckdb.Error):
                        self._undo()
                self.cursor.close()
            finally:
                self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # What the snapshot sees

    @property
    def catalog_version(self) -> int | None:
        """Changes when any name may bind differently. None while this session has state of its own that binds."""
        private = self._temporary_parts or self.has_variables or self.changes.rebinds
        return None if private or self._state is None else self._state.catalog_version

    def version(self, table: TableName) -> int | None:
        """That of the pinned snapshot. None for temporary or uncommitted data, which must not be cached."""
        if self._state is None or table.catalog != self.database.catalog:
            return None
        if self.changes.everything or table.key in self.changes.tables:
            return None
        if any(entry.nested for entry in self.part("tables").get(table.key[1], ())):
            return None
        return self._state.version(table.key)

    def resolve(self, parts: tuple[str, ...]) -> TableName | None:
        entry = self.entry(parts)
        return None if entry is None else entry.name

    def entry(self, parts: tuple[str, ...]) -> Entry | None:
        """The table or view that a dotted name means. None if there is none, or nested schemas leave a doubt."""
        *qualifiers, name = map(fold, parts)
        entries: list[Entry] = [*self.part("tables").get(name, ()), *self.part("views").get(name, ())]
        if qualifiers and any(entry.nested for entry in entries):
            return None
        found = [entry for entry in entries if not entry.nested and _qualifies(qualifiers, entry.name)]
        return max(found, key=lambda entry: entry.name.temporary, default=None)

    def view_sql(self, table: TableName) -> str | None:
        return next((entry.view_sql for entry in self.part("views").get(table.key[1], ()) if entry.name == table), None)

    def meta(self, table: TableName) -> TableMeta:
        key = self.part("keys").get(table)
        return replace(self.stored_meta(table), primary_key=key) if key else self.stored_meta(table)

    def stored_meta(self, table: TableName) -> TableMeta:
        return NO_META if table.temporary else self.part("meta").get(table.key, NO_META)

    @property
    def volatile_functions(self) -> frozenset[str]:
        return self.database.builtins.volatile

    @property
    def user_macros(self) -> frozenset[str]:
        return frozenset(self.part("macros"))

    def part(self, name: PartName) -> Any:
        assert self._state is not None, "no snapshot is pinned"
        part = shared = self._state.parts.get(name)
        changed = name in self.changes.parts or (name == "tables" and self.changes.edits)
        if part is None or changed or name in self._temporary_parts:
            if name not in self._own_parts or self._own_parts[name][0] is not shared:
                self._own_parts[name] = (shared, Part(name))
            part = self._own_parts[name][1]
        return part.get(self.cursor, self.database.catalog, name in self._temporary_parts)

    # What this session changes

    @property
    def has_temporary_objects(self) -> bool:
        return bool(self._temporary_parts)

    def changed_parts(self, names: Iterable[PartName], temporary: bool = False) -> None:
        for name in names:
            (self._temporary_parts if temporary else self.changes.parts).add(name)
            self._own_parts.pop(name, None)

    def edit_tables(self, old: Entry | None, new: Entry | None, temporary: bool) -> None:
        """Note that a table went or came. The part must have been read before it did."""
        assert self._state is not None
        self._own_parts["tables"] = (self._state.parts.get("tables"), edited(self.part("tables"), [(old, new)]))
        if temporary:
            self._temporary_parts.add("tables")
        else:
            self.changes.edits.append((old, new))

    def set_meta(self, table: TableName, meta: TableMeta) -> None:
        old = self.stored_meta(table)
        if meta != old and not table.temporary:
            write_meta(self.cursor, table, meta, exists=old != NO_META)
            self.changed_parts(["meta"])

    def _configure(self) -> None:
        if self.context.track_progress:
            self.cursor.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
        if self.timezone != "UTC":
            try:
                self.cursor.execute(f"SET SESSION TimeZone = {literal(self.timezone)}")
            except (duckdb.Error, TypeError, RuntimeError):
                self.context.check()
                message = f"unknown timezone {self.timezone[:100]!r}; give a zone's name, such as 'Europe/Paris'"
                raise RequestError("invalid_timezone", message) from None

    def _pin(self) -> None:
        begin = self.database.begin if self.writable else self.database.begin_read_only
        self._state = self.database.versions.pin(lambda: self.cursor.execute(begin), self._undo)

    def _undo(self) -> None:
        with self.context.shielded(), contextlib.suppress(duckdb.TransactionException):  # it may have ended already
            self.cursor.execute(self.database.rollback)
        self.changes = Changes()
        self._own_parts.clear()

    def _end(self) -> None:
        self._state, self.in_user_transaction, self.changes = None, False, Changes()
        self._own_parts = {name: parts for name, parts in self._own_parts.items() if parts[0] is not None}
        if self._claim is not None:
            self.database.locks.release(self._claim)
            self._claim = None


def _qualifies(qualifiers: list[str], table: TableName) -> bool:
    catalog, schema = fold(table.catalog), fold(table.schema)
    if qualifiers in ([schema], [catalog, schema]):
        return True
    return schema == "main" and qualifiers in ([], [catalog])
