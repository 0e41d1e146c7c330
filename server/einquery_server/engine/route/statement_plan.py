"""A planned statement: programs for kernels, and the SQL that DuckDB finishes with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from einquery.dense import Dense
from einquery_server.database import quote
from einquery_server.engine.route.resources import Request, Resources
from einquery_server.frontend.output import Arrays, Output
from einquery_server.frontend.sql import unparse
from einquery_server.frontend.sql.types import SqlType
from einquery_server.requests import Options
from einquery_server.results import Answer, Rerun, Result
from einquery_server.runtime.run import Program
from einquery_server.stats import Stats


@dataclass(frozen=True)
class Routed:
    """What is left of a statement once its kernels have run."""

    answer: Answer | None  # where kernels made it all
    sql: Callable[[], str]  # shows DuckDB the kernels' results, and gives the SELECT that finishes the statement
    rerun: Rerun | None = None


@dataclass(frozen=True)
class Part:
    """Rows that the finishing SQL reads by name."""

    name: str
    types: tuple[SqlType, ...]
    rows: Output | pa.Table


@dataclass
class StatementPlan:
    parts: Sequence[Part] = ()
    ctes: Sequence[str] = ()
    select: str = ""  # empty if the statement is left to DuckDB
    whole: Output | None = None
    declined: Sequence[str] = ()
    evaluated: Sequence[str] = ()  # what DuckDB computed while planning, and the plan has kept
    program: Program = field(init=False)  # may be swapped for one with the same results over other tensors

    def __post_init__(self) -> None:
        outputs = [part.rows for part in self.parts if isinstance(part.rows, Output)]
        self._results = list(dict.fromkeys(step for output in outputs for step in output.steps))
        self.program = Program(self._results)

    def run(self, request: Request) -> Routed:
        if request.explain:
            request.explain_steps(self.program)
            tables = [part.rows.schema.empty_table() for part in self.parts]
            empty = Answer(Dense(self.whole.schema, (0,), ())) if self.whole and self.whole.is_dense else None
            return Routed(empty, lambda: self._text(request, tables))
        how = request.resources, request.options, request.stats, request.session.context.check
        if self.whole and self.whole.is_dense:
            answer = self.answer(*how)
            return Routed(answer, lambda: self._text(request, [answer.whole().to_table()]))
        arrays = self._compute(*how)
        tables = [part.rows.table(arrays) if isinstance(part.rows, Output) else part.rows for part in self.parts]
        return Routed(None, lambda: self._text(request, tables))

    def answer(self, resources: Resources, options: Options, stats: Stats, check: Callable[[], None]) -> Answer:
        assert self.whole is not None
        return Answer(self.whole.dense(self._compute(resources, options, stats, check)))

    def rerun(self, resources: Resources, options: Options, stats: Stats, check: Callable[[], None]) -> Result | None:
        if self.whole is None or not self.whole.is_dense or self.evaluated:
            return None
        answer = self.answer(resources, options, stats, check)
        for reason in self.declined:
            stats.decline(reason)
        stats.step("emit", "cpu", rows=answer.early.num_rows)
        return Result.of_answer(answer, stats)

    def _compute(self, resources: Resources, options: Options, stats: Stats, check: Callable[[], None]) -> Arrays:
        program = self.program
        arrays = resources.run(program, options, stats, check)
        return {planned: arrays[step] for planned, step in zip(self._results, program.results, strict=True)}

    def _text(self, request: Request, tables: Sequence[pa.Table]) -> str:
        parts = [
            f"{quote(part.name)} AS NOT MATERIALIZED ({unparse.typed_select(request.register(table), part.types)})"
            for part, table in zip(self.parts, tables, strict=True)
        ]
        return f"WITH {', '.join([*parts, *self.ctes])} {self.select}" if parts or self.ctes else self.select
