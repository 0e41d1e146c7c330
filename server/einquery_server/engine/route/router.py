"""The engine's one way to kernels."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from einquery.dense import Dense
from einquery_kernels.backend import OutOfMemory
from einquery_server import memory
from einquery_server.context import Context
from einquery_server.database import Session, TableName
from einquery_server.database.analysis.edits import Resident
from einquery_server.database.catalog.versions import State
from einquery_server.database.sql.parameters import Params
from einquery_server.database.sql.statements import Statement
from einquery_server.database.temporaries import DeferredRows
from einquery_server.engine.route.describe import describe_table, summarise
from einquery_server.engine.route.einsum import run_einsum
from einquery_server.engine.route.plan import Route
from einquery_server.engine.route.request import NeedsSession, Request
from einquery_server.engine.route.resources import Resources
from einquery_server.engine.route.select import Select, Sources, select_resident
from einquery_server.engine.route.statements import Statements
from einquery_server.errors import RequestError
from einquery_server.frontend.parameters.template import Template
from einquery_server.requests import EinsumRequest, Options, QueryRequest
from einquery_server.results import Result
from einquery_server.settings import Settings
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.adopt import cell_bytes, grid_of
from einquery_server.tensor.load import Tensors

_STATEMENT_SHARE = 4  # prepared statements may hold this many times less than the tensors' budget


class Router:
    def __init__(self, settings: Settings, budget: memory.Budget) -> None:
        self._resources = Resources(settings, budget)
        self._statements = Statements(max(self._resources.host_memory // _STATEMENT_SHARE, 16 << 20))
        budget.add_cache(self._statements)
        self._counts: Counter[str] = Counter(routed=0, declined=0, tensor_hits=0, tensor_misses=0)
        self._lock = threading.Lock()

    def parse(self, sql: str, parse: Callable[[], tuple[Statement, ...]]) -> tuple[Statement, ...]:
        """What `parse` gives, or gave for the same text."""
        if len(sql) > self._resources.settings.max_sql_bytes // 16:
            return parse()
        template = Template.of(sql)
        prepared = self._statements.prepare(template.shape, len(sql), template.tokens)
        if (script := prepared.script) is None or script[0] != sql:
            script = prepared.script = sql, parse()
            self._statements.update(prepared)
        return script[1]

    def select(
        self,
        session: Session,
        sql: str,
        params: Params,
        options: Options,
        stats: Stats,
        explain: bool = False,
        sources: Sources | None = None,
        download: bool = True,
    ) -> Route:
        """Run on kernels what they should do of a SELECT. With `sources`, `from_resident` may serve it next time."""
        request = Request(self._resources, session, options, stats, session.context, explain, download=download)
        steps, declined, started = len(stats.steps), len(stats.declined), time.perf_counter()
        route = Select(self._statements, request, sql, params).route(sources)
        memory.settle()
        self._note(stats, steps, started, "routed" if route.sql else "declined" * (len(stats.declined) > declined))
        return route

    def einsum(
        self, session: Session, einsum: EinsumRequest, stats: Stats, explain: bool = False, download: bool = True
    ) -> Result:
        """With `into`, the result includes beta times that table. With `explain`, only its schema counts."""
        request = Request(self._resources, session, einsum.options, stats, session.context, explain, download=download)
        return self._einsum(request, einsum)

    def from_resident(self, state: State, asked: QueryRequest | EinsumRequest, context: Context) -> Result | None:
        """The answer, if a plan can give it from tensors that are resident, with no cursor and no snapshot.

        Opening those takes longer than a small program does. The state says which tensors are the newest.
        """
        stats, started = Stats(), time.perf_counter()
        request = Request(self._resources, state, asked.options, stats, context)
        if isinstance(asked, EinsumRequest):
            with contextlib.suppress(NeedsSession):
                return self._einsum(request, asked) if asked.into is None else None
            return None
        if asked.options.route == "never" or 4 * len(asked.sql) > self._resources.settings.max_sql_bytes:
            return None
        if (found := select_resident(self._statements, request, asked.sql, asked.params)) is None:
            return None
        self._note(stats, 0, started, "routed")
        stats.step("emit", "cpu", rows=found[0].num_rows)
        result = Result.of_answer(found[0], stats)
        result.sources = found[1]
        return result

    def invalidate(self, tables: Iterable[TableName] | None) -> None:
        """Drop the tensors of tables that have been written; of all tables, if None."""
        self._resources.cache.invalidate(tables)

    def stored(self, table: TableName, version: int, dense: Dense) -> None:
        """Note that a table holds exactly these rows, so that it needs no scan."""
        try:
            with memory.reserve(0 if dense.present is None else cell_bytes(dense), f"caching {table.name}"):
                grid = grid_of(table.name, dense)
        except memory.NoMemory:
            return
        if grid is not None:
            tensors = Tensors()
            tensors.grids, tensors.rows = [grid], grid.rows
            self._resources.cache.put((table, version), tensors)

    def session_tensor(self, table: TableName, dense: Dense, columns: Hashable = None) -> DeferredRows | None:
        """An array as the only copy of a temporary table, unless DuckDB must have its rows at once."""
        return self._resources.session_tensors.of(table, dense, columns)

    def describe(self, session: Session, table: TableName) -> dict[str, Any]:
        return describe_table(
            Request(self._resources, session, Options(route="always"), Stats(), session.context), table
        )

    def resident(self, table: TableName, version: int | None) -> dict[str, Any]:
        """What `describe` gives, if that needs no scan."""
        tensors = None if version is None else self._resources.cache.resident(table).get(version)
        return summarise(self._resources, tensors.grids[0], tensors) if tensors and tensors.grids else {}

    def cached(self, table: TableName) -> Resident | None:
        """What of a stored table would have to follow a write to it."""
        versions = self._resources.cache.resident(table)
        columns = {name for tensors in versions.values() for name in tensors.columns}
        return Resident(min(versions), columns) if versions else None

    def devices(self) -> list[dict[str, Any]]:
        return self._resources.devices.describe()

    def readiness(self) -> dict[str, Any]:
        return self._resources.devices.readiness()

    def counters(self) -> dict[str, float]:
        cache, devices = self._resources.cache, self._resources.devices.all
        return {
            **{f"{name}_total": count for name, count in self._counts.items()},
            "host_cache_bytes": cache.nbytes,
            "session_tensor_bytes": self._resources.session_tensors.nbytes,
            "host_cache_evictions_total": cache.evictions,
            "device_evictions_total": sum(device.evictions for device in devices),
        }

    def close(self) -> None:
        self._resources.close()

    def _einsum(self, request: Request, einsum: EinsumRequest) -> Result:
        started = time.perf_counter()
        try:
            answer = run_einsum(self._statements, request, einsum)
        except OutOfMemory as error:
            raise RequestError("too_large", f"this einsum needs more than host_memory allows: {error}", 413) from None
        memory.settle()
        self._note(request.stats, 0, started, "routed")
        return Result.of_dense(answer, request.stats)

    def _note(self, stats: Stats, first_step: int, started: float, outcome: str) -> None:
        """Whatever time no step accounts for was spent on planning and binding."""
        steps = stats.steps[first_step:]
        stats.planning_ms += max(milliseconds_since(started) - sum(step.get("elapsed_ms", 0) for step in steps), 0)
        if outcome:
            with self._lock:
                self._counts[outcome] += 1
                for step in steps:
                    if step["op"] == "load":
                        self._counts["tensor_hits" if step["cached"] else "tensor_misses"] += 1
