"""The engine's one way to kernels."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from einquery.dense import Dense
from einquery_kernels.backend import OutOfMemory
from einquery_server.context import Context
from einquery_server.database import Session, TableName
from einquery_server.engine.route.describe import describe_table, summarise
from einquery_server.engine.route.einsum import run_einsum
from einquery_server.engine.route.resources import Request, Resources
from einquery_server.engine.route.select import Params, Selects
from einquery_server.engine.route.statement_plan import Routed
from einquery_server.errors import RequestError
from einquery_server.frontend.declined import Declined
from einquery_server.requests import EinsumRequest, Options
from einquery_server.results import Result
from einquery_server.settings import Settings
from einquery_server.stats import Stats
from einquery_server.tensor.adopt import grid_of
from einquery_server.tensor.load import Tensors


class Router:
    def __init__(self, settings: Settings) -> None:
        self._resources = Resources(settings)
        self._selects = Selects()
        self._counts: Counter[str] = Counter(routed=0, declined=0, tensor_hits=0, tensor_misses=0)
        self._lock = threading.Lock()

    def select(
        self, session: Session, sql: str, params: Params, options: Options, stats: Stats, explain: bool = False
    ) -> Routed | None:
        """Run on kernels what they should do of a SELECT. None leaves all of it to DuckDB."""
        steps, declined = len(stats.steps), len(stats.declined)
        request = Request(self._resources, session, options, stats, explain)
        routed = self._selects.route(request, sql, params)
        if routed and routed.answer and request.plan_keys:
            routed = replace(routed, rerun=partial(self._rerun, request.plan_keys, options))
        if routed or len(stats.declined) > declined:
            self._count(routed is not None, stats.steps[steps:])
        return routed

    def streamed(self, session: Session, sql: str, params: Params, options: Options, rows: int, seconds: float) -> None:
        """Note that DuckDB alone has given a long result, which kernels might give sooner next time."""
        if options.route == "auto" and session.catalog_version is not None:
            self._selects.streamed(Request(self._resources, session, options, Stats()), sql, params, rows, seconds)

    def einsum(self, session: Session, einsum: EinsumRequest, stats: Stats, explain: bool = False) -> Result:
        """With `into`, the result includes beta times that table. With `explain`, only its schema counts."""
        request = Request(self._resources, session, einsum.options, stats, explain)
        try:
            answer = run_einsum(request, einsum)
        except OutOfMemory as error:
            raise RequestError("too_large", f"this einsum needs more than host_memory allows: {error}", 413) from None
        self._count(True, stats.steps)
        rerun = partial(self._rerun, request.plan_keys, einsum.options) if request.plan_keys else None
        return Result.of_answer(answer, stats, rerun)

    def invalidate(self, tables: Iterable[TableName] | None) -> None:
        """Drop the tensors of tables that have been written; of all tables, if None."""
        self._resources.cache.invalidate(tables)

    def stored(self, table: TableName, version: int, dense: Dense) -> None:
        """Note that a table holds exactly these rows, so that it needs no scan."""
        if (grid := grid_of(table.name, dense)) is not None:
            tensors = Tensors()
            tensors.grids, tensors.rows = [grid], grid.rows
            self._resources.cache.put((table, version), tensors, [table], tensors.nbytes)

    def describe(self, session: Session, table: TableName) -> dict[str, Any]:
        return describe_table(Request(self._resources, session, Options(route="always"), Stats()), table)

    def resident(self, table: TableName) -> dict[str, Any]:
        """What `describe` gives, if that needs no scan."""
        tensors = self._resources.cache.resident(table)
        return summarise(self._resources, tensors.grids[0], tensors) if tensors else {}

    def devices(self) -> list[dict[str, Any]]:
        return self._resources.devices.describe()

    def readiness(self) -> dict[str, Any]:
        return self._resources.devices.readiness()

    def stamp(self) -> tuple[object, ...]:
        """Changes when a tensor or a plan comes or goes, or a device fails."""
        cache, devices = self._resources.cache, self._resources.devices.all
        return cache.nbytes, cache.evictions, [(device.evictions, device.failure) for device in devices]

    def counters(self) -> dict[str, float]:
        cache, devices = self._resources.cache, self._resources.devices.all
        return {
            **{f"{name}_total": count for name, count in self._counts.items()},
            "host_cache_bytes": cache.nbytes,
            "host_cache_evictions_total": cache.evictions,
            "device_evictions_total": sum(device.evictions for device in devices),
        }

    def close(self) -> None:
        self._resources.close()

    def _rerun(self, keys: tuple[Hashable, ...], options: Options, stats: Stats, context: Context) -> Result | None:
        plan = self._resources.cache.get(*keys)
        try:
            result: Result | None = plan and plan.rerun(self._resources, options, stats, context.check)
        except (Declined, OutOfMemory):
            stats.steps.clear()
            return None
        if result is not None:
            self._count(True, stats.steps)
        return result

    def _count(self, routed: bool, steps: list[dict[str, Any]]) -> None:
        with self._lock:
            self._counts["routed" if routed else "declined"] += 1
            for step in steps:
                if step["op"] == "load":
                    self._counts["tensor_hits" if step["cached"] else "tensor_misses"] += 1
