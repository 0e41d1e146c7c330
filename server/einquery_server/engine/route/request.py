"""What one request holds while it is routed: its snapshot, and the tensors of the tables in that."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from einquery_server.archives import AttachedTable
from einquery_server.context import Context
from einquery_server.database import Session, TableName
from einquery_server.database.catalog.versions import State
from einquery_server.database.ingest.deferred import deliver
from einquery_server.engine.route.refresh import earlier, refresh
from einquery_server.engine.route.resources import Resources
from einquery_server.engine.route.session_tensors import SessionTensor
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scratch import SCRATCH, InZone
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.variables import Environment, Variable
from einquery_server.requests import Options
from einquery_server.runtime.blocks.choose import NO_BLOCK_OPTIONS, BlockOptions
from einquery_server.runtime.explain import layout_text
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.cache import Key
from einquery_server.tensor.grid import Grid, TooLarge
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import Source, TableSource


class NeedsSession(Exception):
    """The request was tried with no cursor, and needs one after all."""


class Rows(NamedTuple):
    """What DuckDB computed for a block, and the grids made of it."""

    table: pa.Table
    tensors: Tensors


@dataclass
class Request:
    """Its snapshot is a session's or, for a plan that reads only resident tensors, just the versions of one state."""

    resources: Resources
    snapshot: Session | State
    options: Options
    stats: Stats
    context: Context
    explain: bool = False
    in_background: bool = False
    download: bool = True  # if not, a result that kernels make all of stays where it lies until it is read
    computed: dict[r.Block, Rows] = field(default_factory=dict)
    loading_s: float = 0
    planning_s: float = 0
    _tensors: dict[TableName, Tensors] = field(default_factory=dict)

    @property
    def session(self) -> Session:
        if isinstance(self.snapshot, State):
            raise NeedsSession
        return self.snapshot

    @property
    def binding_state(self) -> Hashable | None:
        return (self.snapshot.catalog_version, 0) if isinstance(self.snapshot, State) else self.snapshot.binding_state

    @property
    def in_user_transaction(self) -> bool:
        return not isinstance(self.snapshot, State) and self.snapshot.in_user_transaction

    @property
    def metadata(self) -> object:
        """While this is the same object, no stored table has other dims or attributes."""
        return self.snapshot.parts["meta"].loaded if isinstance(self.snapshot, State) else self.snapshot.part("meta")

    @property
    def block_options(self) -> BlockOptions:
        size, devices = self.options.block_size or self.resources.settings.block_size, self.options.block_devices
        return BlockOptions.of(size, devices) if size or devices else NO_BLOCK_OPTIONS

    def environment(self, given: Mapping[Variable[Any], Any]) -> Environment:
        return Environment({REQUEST: self, SCRATCH: InZone(self.resources.scratch, self.options.timezone), **given})

    def planner(self, env: Environment, generic: bool = True) -> Planner:
        resources, options = self.resources, self.options
        return Planner(
            *(resources.scratch, env, options.timezone, options.precision),
            *(self.session.volatile_functions, self.context.check),
            max_cells=resources.max_bytes // 8,
            max_host_cells=resources.max_host_cells,
            generic=generic,
        )

    def key(self, table: TableName) -> Key | None:
        """The table with its version. None for uncommitted data, which must not be cached."""
        if table.temporary:
            return self.resources.session_tensors.key(self.session, table)
        snapshot = self.snapshot
        version = snapshot.version(table.key) if isinstance(snapshot, State) else snapshot.version(table)
        return None if version is None else (table, version)

    def tensors(self, table: TableName) -> Tensors:
        if table.temporary and isinstance(deferred := self.session.temporaries.deferred(table), SessionTensor):
            return self._tensors.setdefault(table, deferred.tensors)
        if table not in self._tensors:
            self._tensors[table] = self.resources.cache.tensors(key) if (key := self.key(table)) else Tensors()
        return self._tensors[table]

    def attached(self, table: TableName) -> AttachedTable | None:
        attachment = self.session.attachment(table)
        return None if attachment is None else self.session.attached.reading.table(attachment)

    def rows(self, table: TableName) -> int:
        if not isinstance(self.snapshot, State) and (attached := self.attached(table)):
            return attached.rows
        tensors = self.tensors(table)
        if tensors.rows is None:
            tensors.rows = TableSource(self.session, table).rows
        return tensors.rows

    def rows_behind(self, table: TableName) -> int | None:
        """About how many rows a resident earlier version lacks, if this one's tensors are yet to be made from it."""
        key = None if self.tensors(table).grids else self.key(table)
        found = key and earlier(self.resources, self.session, key)
        return max(0, self.rows(table) - (found[2].rows or 0)) if found else None

    def refreshed(self, table: TableName) -> Tensors:
        """A table's tensors, with whatever can be had from those of an earlier version."""
        if self.rows_behind(table) is not None and (key := self.key(table)):
            refresh(self.resources, self.session, key, self.tensors(table), self.stats)
        return self.tensors(table)

    def load_table(self, table: TableName, columns: Mapping[str, Role], every_key: bool = False) -> Grid:
        tensors = self.refreshed(table)
        if grid := tensors.holding(columns, every_key):
            return grid
        source, started = TableSource(self.session, table), time.perf_counter()
        deliver(self.session, [table])
        source.rows = self.rows(table)
        try:
            grid = self.load(tensors, source, columns, every_key)
        finally:
            self.loading_s += time.perf_counter() - started
        if key := self.key(table):
            self.resources.cache.put(key, tensors)
        return grid

    def load(self, tensors: Tensors, source: Source, columns: Mapping[str, Role], every_key: bool = False) -> Grid:
        started, most = time.perf_counter(), self.resources.max_bytes // 8
        if not source.rows:
            raise Declined(f"{source.name} is empty")
        if source.rows > most:
            raise NoRoom(f"{source.name} has {source.rows:,} rows, which is more than memory allows for one tensor")
        try:
            grid = tensors.load(source, columns, most, every_key)
        except TooLarge as error:
            raise NoRoom(f"{error}, which is more than memory allows") from None
        axes = [f"{grid.axis_name(n)}={extent}" for n, extent in enumerate(grid.shape)]
        details = {"tensor": source.name, "axes": axes, "layouts": [layout_text(grid.modes)], "rows": grid.rows}
        self.stats.step("load", "duckdb", **details, cached=False, elapsed_ms=milliseconds_since(started))
        return grid


REQUEST: Variable[Request] = Variable()
