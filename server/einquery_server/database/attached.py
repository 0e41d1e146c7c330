"""Attached tables, as DuckDB sees them.

Each is stored as a view of a name that only a request can define, by showing DuckDB the table's rows under it. So a
statement that reached one by a way that nobody foresaw would fail, and not find it empty.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from einquery_server.archives import Archives, AttachedTable, Attachment, Reading
from einquery_server.context import Context
from einquery_server.database import registered
from einquery_server.database.sql.names import TableName, quote
from einquery_server.errors import RequestError

logger = logging.getLogger(__name__)

SCAN_PREFIX = f"{registered.PREFIX}attached_"

Narrowing = Callable[[TableName, AttachedTable], Sequence[Sequence[np.ndarray]]]
"""Gives boxes of labels, outside which a statement needs no row of a table."""


_by_cursor: weakref.WeakValueDictionary[int, AttachedTables] = weakref.WeakValueDictionary()


def as_tables(cursor: duckdb.DuckDBPyConnection) -> AbstractContextManager[dict[str, TableName]]:
    """Wraps `json_serialize_plan` on any cursor. Gives the attached table behind each temporary one in the plan."""
    attached = _by_cursor.get(id(cursor))
    return contextlib.nullcontext({}) if attached is None else attached.standing_in()


def new_scan_name() -> str:
    return f"{SCAN_PREFIX}{uuid.uuid4().hex}"


def every_row(name: TableName, table: AttachedTable) -> list[list[np.ndarray]]:
    return [[np.ones(extent, bool) for extent in table.shape]]


class AttachedTables:
    """Those that a session's current statement may reach."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection, archives: Archives, context: Context) -> None:
        self._cursor, self._archives = cursor, archives
        self.reached: Mapping[TableName, Attachment] = {}
        self._shown: set[str] = set()
        self.start(context, {})

    def start(self, context: Context, records: dict[str, dict[str, Any]], may_narrow: bool = False) -> None:
        """Begin a statement. With `may_narrow`, the query that is routed is all of it that can read these tables."""
        self._context, self._records, self._may_narrow = context, records, may_narrow
        self._narrowing: Narrowing = every_row
        self._reading = Reading(self._archives, context.check, records) if self.reached else None  # on its own thread

    @property
    def reading(self) -> Reading:
        self._reading = self._reading or Reading(self._archives, self._context.check, self._records)
        return self._reading

    def narrow(self, narrowing: Narrowing) -> None:
        if self._may_narrow:
            self._narrowing = narrowing

    def show(self, reached: Mapping[TableName, Attachment]) -> None:
        """Call it in each transaction that may read them. It opens no store."""
        self.reached = reached
        for name, attachment in reached.items():
            from einquery_server.archives.rows import LazyRows  # Arrow's datasets are slow to import

            rows = LazyRows(attachment.schema, functools.partial(self._batches, name, attachment))
            self._cursor.register(attachment.scan, rows)
            self._shown.add(attachment.scan)
            _by_cursor[id(self._cursor)] = self

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[dict[str, TableName]]:
        """DuckDB cannot write out a plan that scans Arrow, so empty tables stand in."""
        scans = {attachment.scan: name for name, attachment in self.reached.items()}
        for scan in scans:
            rows = self._cursor.sql(f"FROM temp.main.{scan}")
            columns = ", ".join(f"{quote(name)} {kind}" for name, kind in zip(rows.columns, rows.types, strict=True))
            self._cursor.unregister(scan)
            self._cursor.execute(f"CREATE TEMP TABLE {scan} ({columns})")
        try:
            yield scans
        finally:  # if this fails, so has the transaction, whose rollback drops them
            for scan in scans:
                self._cursor.execute(f"DROP TABLE temp.main.{scan}")
            self.show(self.reached)

    def clear(self) -> None:
        self.reached = {}
        self.start(self._context, {})
        while self._shown:
            self._cursor.unregister(self._shown.pop())

    def _batches(self, name: TableName, attachment: Attachment, columns: list[str]) -> Iterator[pa.RecordBatch]:
        from einquery_server.archives.rows import scan

        context, reading = self._context, self.reading
        try:
            table = reading.table(attachment)
            for batch in scan(reading, name.name, table, columns, self._narrowing(name, table)):
                context.check()
                yield batch
        except RequestError as error:  # DuckDB would pass on its text alone, with a traceback
            context.fail(error)
            raise
        except Exception:
            logger.exception("a scan of an attached table failed")
            context.fail(RequestError("internal", f"a scan of {name.name} failed; see the server's log", 500))
            raise
