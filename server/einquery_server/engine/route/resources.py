"""What the requests of one server share, and what one request holds while it is routed."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from einquery_kernels.host import MEMORY
from einquery_kernels.layout import Tabled
from einquery_server.database import Session, TableName
from einquery_server.engine.route.preload import Preloader
from einquery_server.frontend.declined import NoRoom
from einquery_server.frontend.output import Arrays
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scratch import Scratch
from einquery_server.requests import Options
from einquery_server.runtime.blocks.choose import NO_BLOCK_OPTIONS, BlockOptions
from einquery_server.runtime.cost import Rates
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.explain import layout_text
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import Load, Step
from einquery_server.settings import Settings
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.cache import Cache
from einquery_server.tensor.grid import Grid, TooLarge
from einquery_server.tensor.load import Role, Tensors
from einquery_server.tensor.source import Source, TableSource

_SPARSEST = 200  # no grid has more cells than this for each row
_SMALL_GRID = 1 << 24  # but under `always`, any grid may have this many
_SPARSEST_LARGE = 16  # under `auto`, a sparser grid that is not small must spare DuckDB a join twice its size
_names = itertools.count()


class Resources:
    def __init__(self, settings: Settings) -> None:
        host_memory = settings.host_memory or MEMORY // 3
        self.settings = settings
        self.devices = Devices.open(
            settings.device, settings.kernel_dir, settings.device_memory, host_memory, settings.tuning
        )
        if settings.cluster:
            self.devices.join_cluster(settings)
        self.cache = Cache(host_memory)
        self.scratch = Scratch()
        self.preloader = Preloader()
        self.max_bytes = min(settings.max_dense_bytes, host_memory)

    @property
    def rates(self) -> Rates:
        return self.devices.working[0].rates

    def wishes(self, options: Options) -> BlockOptions:
        size, devices = options.block_size or self.settings.block_size, options.block_devices
        return BlockOptions.of(size, devices) if size or devices else NO_BLOCK_OPTIONS

    def run(self, program: Program, options: Options, stats: Stats, check: Callable[[], None]) -> Arrays:
        arrays = [t.array() for t in program.run(_source, self.devices, stats, check, self.wishes(options))]
        return dict(zip(program.results, arrays, strict=True))

    def close(self) -> None:
        self.preloader.close()
        self.cache.invalidate(None)
        self.scratch.close()
        self.devices.close()


class Loaded(NamedTuple):
    table: TableName
    columns: Mapping[str, Role]
    grid: Grid


@dataclass
class Request:
    resources: Resources
    session: Session
    options: Options
    stats: Stats
    explain: bool = False
    in_background: bool = False
    plan_keys: tuple[Hashable, ...] = ()  # in the cache: of its plan, then of that plan's tensors
    largest_join: Callable[[], int] | None = None  # DuckDB's estimate of its rows, where loads are weighed
    loads: list[Loaded] = field(default_factory=list)
    _private: dict[TableName, Tensors] = field(default_factory=dict)  # of tables that must not enter the cache

    def planner(self) -> Planner:
        resources, session = self.resources, self.session
        return Planner(
            resources.scratch,
            session.timezone,
            self.options.precision,
            session.volatile_functions,
            session.context.check,
            max_cells=resources.max_bytes // 8,
        )

    def tensors(self, table: TableName) -> Tensors:
        if table not in self._private:
            version = self.session.version(table)
            self._private[table] = Tensors() if version is None else self.resources.cache.tensors(table, version)
        return self._private[table]

    def rows(self, table: TableName) -> int:
        tensors = self.tensors(table)
        if tensors.rows is None:
            tensors.rows = TableSource(self.session, table).rows
        return tensors.rows

    def load_table(self, table: TableName, columns: Mapping[str, Role], every_key: bool = False) -> Grid:
        tensors, source = self.tensors(table), TableSource(self.session, table)
        source.rows = self.rows(table)
        if tensors.holds(columns, every_key):
            grid = tensors.load(source, columns, 0, every_key)
        else:
            grid = self.load(tensors, source, columns, every_key)
            if (version := self.session.version(table)) is not None:
                self.resources.cache.put((table, version), tensors, [table], tensors.nbytes)
        self.loads.append(Loaded(table, columns, grid))
        return grid

    def load(self, tensors: Tensors, source: Source, columns: Mapping[str, Role], every_key: bool = False) -> Grid:
        started, cells = time.perf_counter(), self.resources.max_bytes // 8
        if source.rows > cells:
            raise NoRoom(f"{source.name} has {source.rows:,} rows, which is more than memory allows for one tensor")
        if not every_key:  # einsum has no DuckDB to fall back on
            cells = min(cells, max(_SPARSEST * source.rows, 0 if self.options.route == "auto" else _SMALL_GRID))
            if self.largest_join and cells > (plain := max(_SMALL_GRID, _SPARSEST_LARGE * source.rows)):
                cells = min(cells, max(plain, self.largest_join() // 2))
        try:
            grid = tensors.load(source, columns, cells, every_key)
        except TooLarge as error:
            raise NoRoom(f"{error}: too sparse for kernels") from None
        axes = [f"{grid.axis_name(n)}={extent}" for n, extent in enumerate(grid.shape)]
        details = {"tensor": source.name, "axes": axes, "layouts": [layout_text(grid.modes)], "rows": grid.rows}
        self.stats.step("load", "duckdb", **details, cached=False, elapsed_ms=milliseconds_since(started))
        return grid

    def run(self, program: Program) -> Arrays:
        return self.resources.run(program, self.options, self.stats, self.session.context.check)

    def explain_steps(self, program: Program) -> None:
        program.explain(_source, self.resources.devices, self.stats, self.resources.wishes(self.options))

    def register(self, table: pa.Table) -> str:
        """Show DuckDB some rows, with the columns c0, c1, ..."""
        name = f"_einquery_rows_{next(_names)}"
        self.session.cursor.register(name, table.rename_columns([f"c{n}" for n in range(table.num_columns)]))
        return name


def _source(load: Load) -> object:
    return load.source


def planned_bytes(steps: Sequence[Step]) -> int:
    """The host memory that a plan holds beyond the tensors of its tables."""
    tables = sum(m.table.nbytes for s in steps for o in s.operands for m in o.modes if isinstance(m, Tabled))
    own = sum(s.nbytes for s in steps if isinstance(s, Load) and not s.name)
    return 4096 + 1024 * len(steps) + tables + own
