"""A plan: what it assumes, the program that kernels run, and the SQL that DuckDB finishes with. It holds no cells."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from einquery.dense import Dense
from einquery_kernels.backend import Precision
from einquery_server.database import TableName, quote
from einquery_server.database.ingest.deferred import deliver
from einquery_server.engine.route.footprint import program_bytes
from einquery_server.engine.route.loops import loops_in
from einquery_server.engine.route.request import REQUEST, Rows
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.output import Output
from einquery_server.frontend.parameters.arguments import ARGUMENTS
from einquery_server.frontend.sql.duckdb_cost import handing_over_seconds
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.passes.emit import emit
from einquery_server.passes.pipeline import optimise
from einquery_server.results import rows_of
from einquery_server.runtime.cost import Rates
from einquery_server.runtime.run import Program

_REGISTERING = 1e-3  # seconds, to show DuckDB one result


@dataclass(frozen=True)
class Route:
    """What is left of a statement once its kernels, if any, have run."""

    answer: Dense | pa.Table | None = None  # where kernels made it all
    sql: Callable[[], str] | None = None  # shows DuckDB their results, and gives the SELECT that finishes the statement
    finished: Callable[[], None] = lambda: None  # to be called once DuckDB has done its part, which is timed
    types: tuple[SqlType, ...] = ()  # of a dense answer's columns


@dataclass(frozen=True)
class Part:
    """Rows that the finishing SQL reads by name."""

    name: str
    types: tuple[SqlType, ...]
    rows: Output | Variable[Rows]


class Stage:
    """One program, and then one query over its results. Without a `query`, the only part is the whole answer."""

    def __init__(
        self,
        parts: Sequence[Part],
        precision: Precision,
        ctes: Sequence[str] = (),
        query: str = "",
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.parts, self._ctes, self._query = parts, ctes, query
        self.outputs = [part.rows for part in parts if isinstance(part.rows, Output)]
        results = tuple(term for output in self.outputs for term in output.take_results())
        self._loops = loops_in(Graph(results))
        self.program = Program(emit(optimise(Graph(results, precision), check)))
        self.whole = None if query else self.outputs[0]
        self.tables: Collection[TableName] | None = None  # those that its query reads, if that is known

    def seconds(self, rates: Rates) -> float:
        """An estimate. It leaves out making the statement's own rows, which either route must do."""
        handing_over = sum(handing_over_seconds(output.cells, len(output.schema)) for output in self.outputs)
        running = self.program.seconds(rates) + sum(loop.seconds(rates) for loop in self._loops)
        return running + (0 if self.whole else handing_over + _REGISTERING * len(self.parts))

    @property
    def nbytes(self) -> int:
        own = program_bytes(self.program.steps) + sum(output.nbytes for output in self.outputs)
        return own + sum(loop.nbytes for loop in self._loops)

    def run(self, env: Environment, names: Sequence[str], for_rows: bool = False) -> Route:
        """Under `explain` it only adds its steps to the stats, unless it is run `for_rows` that planning needs."""
        request = env[REQUEST]
        devices, stats = request.resources.devices, request.stats
        for loop in self._loops:
            env[loop]
        if request.explain and not for_rows:
            self.program.explain(lambda slot: env[slot.source], devices, stats, request.block_options)
            own = (
                part.rows.schema if isinstance(part.rows, Output) else env[part.rows].table.schema
                for part in self.parts
            )
            tables = [schema.empty_table() for schema in own]
            empty = _renamed(Dense(self.whole.schema, (0,), ()), names) if self.whole else None
            return Route(empty, lambda: self._text(env, tables, names))
        check, options = request.context.check, request.block_options
        results = (
            self.program.run(lambda slot: env[slot.source], devices, stats, check, options) if self.outputs else []
        )
        if self.whole and not self.whole.is_dense:
            table = self.whole.table(results, env).rename_columns(list(names))
            return Route(table, lambda: self._text(env, [table], names))
        if self.whole:
            answer = _renamed(self.whole.dense(results, env, request.download), names)
            return Route(answer, lambda: self._text(env, [rows_of(answer)], names), types=self.parts[0].types)
        tables, remaining = [], iter(results)
        for rows in (part.rows for part in self.parts):
            tables.append(
                rows.table(list(itertools.islice(remaining, rows.width)), env)
                if isinstance(rows, Output)
                else env[rows].table
            )
        deliver(request.session, self.tables)
        return Route(None, lambda: self._text(env, tables, names))

    def _text(self, env: Environment, tables: Sequence[pa.Table], names: Sequence[str]) -> str:
        def shown(table: pa.Table) -> str:
            return env[REQUEST].session.register(
                table.rename_columns(list(map(unparse.column, range(table.num_columns))))
            )

        parts = [
            f"{quote(part.name)} AS NOT MATERIALIZED ({unparse.typed_select(shown(table), part.types)})"
            for part, table in zip(self.parts, tables, strict=True)
        ]
        render, columns = env[ARGUMENTS].render, list(map(unparse.column, range(len(names))))
        outputs = ", ".join(f"{column} AS {quote(name)}" for column, name in zip(columns, names, strict=True))
        query = render(self._query) or f"SELECT * FROM {quote(self.parts[0].name)}"
        ctes = ", ".join([*parts, *map(render, self._ctes)])
        return f"{ctes and f'WITH {ctes} '}SELECT {outputs} FROM ({query}\n) t({', '.join(columns)})"


def _renamed(dense: Dense, names: Sequence[str]) -> Dense:
    if dense.schema.names == list(names):
        return dense
    return replace(dense, schema=pa.schema(list(zip(names, dense.schema.types, strict=True))))


@dataclass(eq=False)
class Plan:
    assumptions: Sequence[Variable[Any]]
    stage: Stage | None = None  # None if the statement is left to DuckDB
    declined: Sequence[str] = ()
    evaluated: Sequence[dict[str, Any]] = ()  # what DuckDB computed while planning, and the plan has kept
    earlier: Sequence[Stage] = ()  # those that its assumptions run
    duckdb_seconds: float = 0  # an estimate of what its kernels take off DuckDB
    lasting: bool = True  # whether it may serve a later request

    def holds(self, env: Environment) -> bool:
        """Binds its variables. That may load tables, and have DuckDB compute inputs."""
        try:
            for variable in self.assumptions:
                env[variable]
        except Unmet:
            return False
        return True

    def seconds(self, rates: Rates) -> float:
        return sum(stage.seconds(rates) for stage in (*self.earlier, self.stage) if stage and stage.outputs)

    @cached_property
    def nbytes(self) -> int:
        kept = sum(getattr(variable, "nbytes", 0) for variable in self.assumptions)
        return 4096 + kept + sum(stage.nbytes for stage in (*self.earlier, self.stage) if stage)
