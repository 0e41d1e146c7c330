"""A cursor, its transaction, and the catalogue and versions that its snapshot sees."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import duckdb
import pyarrow as pa

from einquery_server.archives import Attachment
from einquery_server.context import Context
from einquery_server.database.attached import SCAN_PREFIX, AttachedTables
from einquery_server.database.catalog.entries import Entry, Part, PartName, edited
from einquery_server.database.catalog.foreign_keys import Ties, known_ties, read_ties
from einquery_server.database.catalog.meta import NO_META, TableMeta, write_meta
from einquery_server.database.catalog.versions import Changes, State
from einquery_server.database.failures import read_only
from einquery_server.database.registered import Registered
from einquery_server.database.sql.names import TableName, fold, literal
from einquery_server.database.sql.statements import Statement
from einquery_server.database.storage.checkpoints import checkpoint
from einquery_server.database.storage.connection import Database
from einquery_server.database.storage.locks import Claim, Names
from einquery_server.database.temporaries import Temporaries
from einquery_server.errors import RequestError

OnCommit = Callable[[Changes, State], None]


class Session:
    """Serves the request that it is made for. One that a client opened serves more, one at a time."""

    def __init__(
        self, database: Database, context: Context, timezone: str = "UTC", on_commit: OnCommit | None = None
    ) -> None:
        context.check()
        database.check()
        self.database = database
        self.context = context
        self.timezone = "UTC"
        self.cursor = database.cursor()
        self.lock_timeout_s: float | None = None  # set only on a session that outlasts its request
        self.in_user_transaction = False
        self.spans_requests = False  # the user's transaction may outlast the request
        self.writable = False  # of the latest transaction
        self.aborted: str | None = None  # why the user's transaction was rolled back, until the user ends it too
        self.changes = Changes()
        self.temporaries = Temporaries()
        self.attached = AttachedTables(self.cursor, database.archives, context)
        self.prepared: dict[str, Statement] = {}
        self.stream: pa.RecordBatchReader | None = None  # a result that is still being read from the cursor
        self.on_close: list[Callable[[], None]] = []
        self._on_commit = on_commit
        self._state: State | None = None
        self._pinned_at = 0.0
        self._claim: Claim | None = None
        self._own_parts: dict[PartName, tuple[Part | None, Part]] = {}  # the shared part, and ours in its place
        self._registered = Registered(self.cursor)
        self._tracks_progress = self._closed = False
        try:
            self.start_request(context, timezone)
        except BaseException:
            self.close()
            raise

    # Requests

    def start_request(self, context: Context, timezone: str) -> None:
        self.context = context
        self.attached.start(context, {})
        context.attach(self.cursor)
        if context.track_progress and not self._tracks_progress:
            self.cursor.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
            self._tracks_progress = True
        if timezone != self.timezone:
            try:
                self.cursor.execute(f"SET SESSION TimeZone = {literal(timezone)}")
            except (duckdb.Error, TypeError, RuntimeError):
                context.check()
                message = f"unknown timezone {timezone[:100]!r}; give a zone's name, such as 'Europe/Paris'"
                raise RequestError("invalid_timezone", message) from None
            self.timezone = timezone

    def end_request(self, failed: bool = False) -> None:
        """Let go of all that the request held. Only a transaction that spans requests stays open."""
        self.context.attach(None)
        self.end_stream()
        if not self.spans_requests:
            if not failed:
                self._keep_delivered_rows()
            self.rollback()
        elif self.aborted is None and (failed or not self._is_usable()):
            self.abort("one of its statements failed or was cancelled")
        self._registered.clear()
        self.attached.clear()

    def register(self, table: pa.Table) -> str:
        """Show DuckDB some rows under the name that is returned, until the request's result is closed."""
        return self._registered.add(table, self.spans_requests)

    def end_stream(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()

    @property
    def is_blank(self) -> bool:
        """Whether the session holds nothing that a later request could miss."""
        return not (self.in_user_transaction or self.temporaries.binding or self.prepared or self.stream is not None)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for release in self.on_close:
                release()
            self.context.attach(None)
            try:
                self.end_stream()
                # Closing rolls back too, and sooner, but only once nothing refers to the cursor's last result.
                if self.in_transaction and self.writable:
                    with contextlib.suppress(duckdb.Error):
                        self._undo()
                self.cursor.close()
                self.attached.start(self.context, {})
            finally:
                self.temporaries = Temporaries()  # which frees their tensors
                self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Transactions

    @property
    def in_transaction(self) -> bool:
        """Whether a snapshot is pinned."""
        return self._state is not None

    def begin(self, writable: bool = False, claims: Names = frozenset()) -> None:
        """Pin a snapshot, once the writers of these names (of any name, if None) have finished.

        Inside a transaction that spans requests, add the names to those that it has claimed, and keep its snapshot.
        """
        self.context.check()
        self.check_not_aborted()
        if writable and self.context.read_only:
            raise read_only()
        if not self.spans_requests:
            self.writable = writable
        if self.writable and not self.in_transaction:
            self.database.checkpointer.run_if_overdue()
        if writable and self.writable and self._claim is None:
            timeout_s = self.lock_timeout_s if self.spans_requests else None
            self._claim = self.database.locks.acquire(claims, self.context, timeout_s)
        elif writable and self._claim is not None:
            self.database.locks.extend(self._claim, claims, self.context)
        if not self.in_transaction:
            self._pin(self.writable)

    def begin_spanning(self, writable: bool) -> None:
        """Start a transaction that a later request will end. It holds nothing until its first statement."""
        self.in_user_transaction = self.spans_requests = True
        self.writable = writable and not self.context.read_only

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """For a look at the catalogue: the transaction's snapshot, or a brief one if it has none yet."""
        if self.in_transaction:
            yield
            return
        self._pin(writable=False)
        try:
            yield
        finally:
            self._undo()
            self._unpin()

    def checkpoint(self, statement: duckdb.Statement | str) -> None:
        self.writable = True
        checkpoint(self.cursor, statement, self.context)

    def commit(self) -> None:
        self.context.check()
        self.database.check()
        changes, commit = self.changes, functools.partial(self.cursor.execute, self.database.commit)
        with self.context.shielded():
            try:
                self.check_not_aborted("nothing was committed")
                if self._claim is not None:
                    state = self.database.versions.commit(changes, commit, self.context)
                    if self._on_commit is not None:
                        self._on_commit(changes, state)
                elif self.in_transaction:
                    commit()
                self.temporaries.commit()
            except BaseException:
                self._undo()
                raise
            finally:
                self._end()

    def autocommit(self) -> None:
        """Commit a statement's own transaction. The user's stays open."""
        if not self.in_user_transaction:
            self.commit()

    def rollback(self) -> None:
        try:
            if self.in_transaction:
                self._undo()
        finally:
            self._end()

    def abort(self, reason: str) -> None:
        """Roll back a transaction that spans requests. Its later statements are refused, or they would commit alone."""
        try:
            self.rollback()
        finally:
            self.in_user_transaction = self.spans_requests = True
            self.aborted = reason

    def check_not_aborted(self, upshot: str = "send ROLLBACK, then start it again") -> None:
        if self.aborted is not None:
            message = f"the transaction was rolled back, because {self.aborted}; {upshot}"
            raise RequestError("transaction_aborted", message, 409)

    def recover(self) -> None:
        """After a failed statement outside a user's transaction, roll back and pin a new snapshot."""
        self.context.check()
        self._undo()
        self._pin(self.writable)
        self.attached.show(self.attached.reached)

    @property
    def snapshot_age_s(self) -> float:
        return time.monotonic() - self._pinned_at if self.in_transaction else 0

    def is_in_the_way(self) -> bool:
        """Whether a writer waits for this transaction's tables, or a checkpoint for its outdated snapshot."""
        locks = self.database.locks
        if self._claim is not None and locks.is_awaited(self._claim):
            return True
        return self.in_transaction and self._state is not self.database.versions.state and locks.checkpointing

    # What the snapshot sees

    @property
    def catalog_version(self) -> int | None:
        """Changes when any name may bind differently. None while this session has state of its own that binds."""
        private = self.temporaries.binding or self.changes.rebinds
        return None if private or self._state is None else self._state.catalog_version

    @property
    def binding_state(self) -> Hashable | None:
        """While this stays equal, every name binds as it did, temporary objects and variables included.

        Sessions with no names of their own share it, and no others ever do. It is None, and no plan may be kept, while
        this transaction or a commit in flight is changing the stored catalogue.
        """
        if self._state is None or self._state.catalog_version is None or self.changes.rebinds:
            return None
        return self._state.catalog_version, self.temporaries.binding

    def temporary_version(self, table: TableName) -> int:
        """Changes with each write to this temporary table, and is never that of another session's table."""
        return self.temporaries.version(table)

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
        """None for an attached table, although DuckDB holds it as a view."""
        sql = next((entry.view_sql for entry in self.part("views").get(table.key[1], ()) if entry.name == table), None)
        return None if sql is None or self.attachment(table) else sql

    def attachment(self, table: TableName) -> Attachment | None:
        return self.stored_meta(table).attachment

    def is_scan(self, view: TableName) -> bool:
        """Whether `reach_attached` would put an attached table's rows in this view's place."""
        attachments = (meta.attachment for meta in self.part("meta").values()) if view.temporary else ()
        return any(attachment and attachment.scan == view.name for attachment in attachments)

    def reach_attached(self, names: Iterable[str] | None) -> None:
        """Let DuckDB read the attached tables whose views hold any of these names; all of them, if None."""
        scans = None if names is None else {name for name in names if name.startswith(SCAN_PREFIX)}
        reached: dict[TableName, Attachment] = {}
        for key, meta in self.part("meta").items() if scans is None or scans else ():
            if meta.attachment and (scans is None or meta.attachment.scan in scans):
                views = self.part("views").get(key[1], ())
                reached |= {
                    view.name: meta.attachment for view in views if view.name.key == key and not view.name.temporary
                }
        self.attached.show(reached)

    def meta(self, table: TableName) -> TableMeta:
        key = self.part("keys").get(table)
        return replace(self.stored_meta(table), primary_key=key) if key else self.stored_meta(table)

    def stored_meta(self, table: TableName) -> TableMeta:
        return self.temporaries.meta(table) if table.temporary else self.part("meta").get(table.key, NO_META)

    @property
    def volatile_functions(self) -> frozenset[str]:
        return self.database.builtins.volatile

    @property
    def user_macros(self) -> frozenset[str]:
        return frozenset(self.part("macros"))

    def foreign_key_ties(self) -> Ties:
        """It needs no snapshot. Of an open transaction's own changes it may know nothing."""
        if (ties := known_ties(self.database.versions.state.parts.get("triggers"))) is not None:
            return ties
        with self.database.cursor() as cursor:
            begin, rollback = self.database.begin_read_only, self.database.rollback
            state = self.database.versions.pin(lambda: cursor.execute(begin), lambda: cursor.execute(rollback))
            return read_ties(cursor, state.parts.get("triggers"))

    def part(self, name: PartName) -> Any:
        assert self._state is not None, "no snapshot is pinned"
        part = shared = self._state.parts.get(name)
        changed = name in self.changes.parts or (name == "tables" and self.changes.edits)
        if part is None or changed or name in self.temporaries.parts:
            if name not in self._own_parts or self._own_parts[name][0] is not shared:
                self._own_parts[name] = (shared, Part(name))
            part = self._own_parts[name][1]
        return part.get(self.cursor, self.database.catalog, name in self.temporaries.parts)

    # What this session changes

    def wrote(self, table: TableName, dropped: bool = False) -> None:
        if table.temporary:
            self.temporaries.wrote(table)
            return
        self.changes.wrote(table)
        if dropped:
            self.changes.dropped.add(table.key)

    def changed_parts(self, names: Iterable[PartName], temporary: bool = False) -> None:
        for name in names:
            (self.temporaries.parts if temporary else self.changes.parts).add(name)
            if name in self.temporaries.parts:  # DROP VIEW does not say whether its view is temporary
                self.temporaries.rebind()
            self._own_parts.pop(name, None)

    def edit_tables(self, old: Entry | None, new: Entry | None, temporary: bool) -> None:
        """Note that a table went or came. The part must have been read before it did."""
        assert self._state is not None
        self._own_parts["tables"] = (self._state.parts.get("tables"), edited(self.part("tables"), [(old, new)]))
        if temporary:
            self.temporaries.parts.add("tables")
            self.temporaries.rebind()
        else:
            self.changes.edits.append((old, new))

    def set_meta(self, table: TableName, meta: TableMeta) -> None:
        old = self.stored_meta(table)
        if meta != old and table.temporary:
            self.temporaries.set_meta(table, meta)
        elif meta != old:
            write_meta(self.cursor, table, meta, exists=old != NO_META)
            self.changed_parts(["meta"])

    def _pin(self, writable: bool) -> None:
        begin = self.database.begin if writable else self.database.begin_read_only
        self._state = self.database.versions.pin(lambda: self.cursor.execute(begin), self._undo)
        self._pinned_at = time.monotonic()

    def _is_usable(self) -> bool:
        """DuckDB gives a transaction up after any error, even one in a look-up that the server recovered from."""
        try:
            if self.in_transaction:
                self.cursor.execute("SELECT 1").fetchall()
        except duckdb.Error:
            return False
        return True

    def _keep_delivered_rows(self) -> None:
        """Commit a query that gave DuckDB a temporary table's rows, so that the next need not do so again."""
        if self.temporaries.has_delivered and not (self.writable or self.in_user_transaction) and self._is_usable():
            with contextlib.suppress(duckdb.Error):
                self.cursor.execute(self.database.commit)
                self.temporaries.commit()

    def _undo(self) -> None:
        with self.context.shielded(), contextlib.suppress(duckdb.TransactionException):  # it may have ended already
            self.cursor.execute(self.database.rollback)
        if self.changes != Changes() or self.temporaries.uncommitted:
            self._own_parts.clear()
        self.changes = Changes()
        self.temporaries.rollback()

    def _unpin(self) -> None:
        self._state, self.changes = None, Changes()
        self._own_parts = {name: parts for name, parts in self._own_parts.items() if parts[0] is not None}

    def _end(self) -> None:
        self._unpin()
        self.in_user_transaction = self.spans_requests = False
        self.aborted = None
        if self._claim is not None:
            self.database.locks.release(self._claim)
            self._claim = None


def _qualifies(qualifiers: list[str], table: TableName) -> bool:
    catalog, schema = fold(table.catalog), fold(table.schema)
    if qualifiers in ([schema], [catalog, schema]):
        return True
    return schema == "main" and qualifiers in ([], [catalog])
