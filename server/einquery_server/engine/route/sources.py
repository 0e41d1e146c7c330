"""Where a plan's inputs come from on each run: stored tables, and blocks that DuckDB computes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from einquery_server import memory
from einquery_server.database import TableMeta, TableName
from einquery_server.database.failures import batches_of
from einquery_server.database.reading import start_reading
from einquery_server.engine.route.plan import Stage
from einquery_server.engine.route.request import REQUEST, Request, Rows
from einquery_server.frontend.bound import relations as r
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.stats import milliseconds_since
from einquery_server.tensor.cache import Key
from einquery_server.tensor.grid import Grid
from einquery_server.tensor.host import one_array
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import ArrowSource

_BATCH_ROWS = 1 << 20


@dataclass(frozen=True, eq=False)
class TableGrid(Variable[Grid]):
    reads_tables = True
    table: TableName
    roles: Mapping[str, Role]
    every_key: bool = False

    def evaluate(self, env: Environment) -> Grid:
        return env[REQUEST].load_table(self.table, self.roles, self.every_key)


@dataclass(frozen=True, eq=False)
class SameVersions(Variable[None]):
    """The assumption that nothing has written some tables."""

    keys: Mapping[TableName, Key | None]

    @classmethod
    def of(cls, request: Request, tables: Iterable[TableName]) -> SameVersions:
        return cls({table: request.key(table) for table in tables})

    def holds(self, request: Request) -> bool:
        return all(key and request.key(table) == key for table, key in self.keys.items())

    def evaluate(self, env: Environment) -> None:
        if not self.holds(env[REQUEST]):
            raise Unmet


@dataclass(eq=False)
class SameMeta(Variable[None]):
    """The assumption that a table has the dims and the extents that it was uploaded with then."""

    table: TableName
    meta: TableMeta
    checked: object = None

    def evaluate(self, env: Environment) -> None:
        request = env[REQUEST]
        if self.table.temporary or self.checked is None or request.metadata is not self.checked:
            if request.session.meta(self.table) != self.meta:
                raise Unmet
            self.checked = request.metadata


Kept = dict[r.Block, tuple[SameVersions, Rows]]
"""Rows that depend on nothing but some tables, and so serve until one of those is written."""


@dataclass(frozen=True, eq=False)
class QueryRows(Variable[Rows]):
    """A block's rows, computed by DuckDB over whatever kernels can do for it."""

    reads_tables = True
    block: r.Block
    stage: Stage
    kept: Kept | None  # None if they may differ on every run, or kernels have a part in them

    def evaluate(self, env: Environment) -> Rows:
        request, block = env[REQUEST], self.block
        if block in request.computed:
            return request.computed[block]
        if self.kept is not None and (found := self.kept.get(block)) and found[0].holds(request):
            request.stats.step("sql", "duckdb", computes=block.title, cached=True)
            return request.computed.setdefault(block, found[1])
        if request.explain and self.stage.outputs:
            raise Declined(f"it is planned once kernels and DuckDB have computed {block.title}")
        rows = request.computed[block] = Rows(self._compute(env).rename_columns(block.names), Tensors())
        if self.kept is not None:
            self.kept[block] = SameVersions.of(request, {t for read in r.ancestry([block]) for t in read.tables}), rows
        return rows

    def _compute(self, env: Environment) -> pa.Table:
        request, title = env[REQUEST], self.block.title
        cursor, batches, size = request.session.cursor, [], 0
        text = self.stage.run(env, self.block.names, for_rows=True).sql
        assert text is not None
        started = time.perf_counter()
        with start_reading(cursor, text(), request.resources.settings.batch_bytes, None, _BATCH_ROWS).reader as reader:
            for batch in memory.gather(batches_of(reader), f"computing {title}"):
                request.context.check()
                batches.append(batch)
                if (size := size + batch.get_total_buffer_size()) > request.resources.max_bytes:
                    raise NoRoom(f"{title} has more rows than memory allows")
            table = pa.Table.from_batches(batches, reader.schema)
        for column in (column for column in table.columns if pa.types.is_interval(column.type)):
            one_array(column)  # raises if one has wrapped
        request.stats.step("sql", "duckdb", computes=title, rows=len(table), elapsed_ms=milliseconds_since(started))
        return table


@dataclass(frozen=True, eq=False)
class QueryGrid(Variable[Grid]):
    reads_tables = True
    source: QueryRows
    roles: Mapping[str, Role]
    every_key: bool = False

    def evaluate(self, env: Environment) -> Grid:
        table, tensors = env[self.source]
        return tensors.holding(self.roles, self.every_key) or env[REQUEST].load(
            tensors, ArrowSource(self.source.block.title, table), self.roles, self.every_key
        )


@dataclass(frozen=True, eq=False)
class NoRows(Variable[None]):
    """The assumption that a block is empty."""

    reads_tables = True
    source: QueryRows

    def evaluate(self, env: Environment) -> None:
        if env[self.source].table.num_rows:
            raise Unmet
