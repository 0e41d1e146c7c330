"""What the server knows of one session's temporary objects, beyond what DuckDB's catalogue says."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, Protocol

from einquery.dense import Dense
from einquery_server.database.catalog.entries import PartName
from einquery_server.database.catalog.meta import NO_META, TableMeta
from einquery_server.database.sql.names import TableName, fold

_stamps = itertools.count(1)  # shared by every session, so that no two ever hold the same one


class DeferredRows(Protocol):
    """The rows of a temporary table that lives as a tensor. DuckDB's table has its columns, and is empty."""

    @property
    def table(self) -> TableName: ...

    @property
    def columns(self) -> Hashable:
        """Equal only for tables with the same names and types."""

    @property
    def count(self) -> int: ...

    def dense(self) -> Dense: ...

    def on_delivery(self, session: Any) -> None:
        """DuckDB has been given the rows."""


class Temporaries:
    def __init__(self) -> None:
        self.parts: set[PartName] = set()  # the parts of the catalogue in which the session has made objects
        self.binding = 0  # changes when a name may bind differently; 0 until the session has names of its own
        self._meta: dict[str, TableMeta] = {}
        self._versions: dict[str, int] = {}
        self._deferred: dict[str, DeferredRows] = {}
        self.has_delivered = False  # whether the open transaction has given DuckDB any deferred rows
        # Saved by a transaction's first change.
        self._committed: tuple[int, dict[str, TableMeta], dict[str, DeferredRows]] | None = None

    @property
    def uncommitted(self) -> bool:
        return self._committed is not None

    def version(self, table: TableName) -> int:
        return self._versions.setdefault(fold(table.name), next(_stamps))

    def meta(self, table: TableName) -> TableMeta:
        return self._meta.get(fold(table.name), NO_META)

    def set_meta(self, table: TableName, meta: TableMeta) -> None:
        self._save()
        self._meta.pop(fold(table.name), None)
        if meta != NO_META:
            self._meta[fold(table.name)] = meta

    def wrote(self, table: TableName | None) -> None:
        """The rows of this table have changed. None stands for any of the tables."""
        self._save()
        if table is None:
            self._versions.clear()
        else:
            self._versions.pop(fold(table.name), None)

    def deferred(self, table: TableName) -> DeferredRows | None:
        return self._deferred.get(fold(table.name)) if table.temporary else None

    @property
    def all_deferred(self) -> list[DeferredRows]:
        return list(self._deferred.values())

    def defer(self, rows: DeferredRows) -> None:
        self.wrote(rows.table)
        self._deferred[fold(rows.table.name)] = rows

    def delivered(self, table: TableName) -> None:
        self.forget(table)
        self.has_delivered = True

    def forget(self, table: TableName) -> None:
        """From now on, this table's rows are those that DuckDB has."""
        if self.deferred(table):
            self._save()
            del self._deferred[fold(table.name)]

    def rebind(self) -> None:
        self._save()
        self.binding = next(_stamps)

    def commit(self) -> None:
        self._committed, self.has_delivered = None, False

    def rollback(self) -> None:
        if self._committed is not None:
            binding, self._meta, self._deferred = self._committed
            self._committed, self.has_delivered = None, False
            self._versions.clear()
            if binding != self.binding:  # not back to the old one: a rollback leaves variables as they are
                self.binding = next(_stamps)

    def _save(self) -> None:
        if self._committed is None:
            self._committed = self.binding, dict(self._meta), dict(self._deferred)
