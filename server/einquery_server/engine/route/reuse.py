"""Reuse a plan over tables that have new values in the same grid, as each round of a training loop leaves them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery_server.database import TableName
from einquery_server.engine.route.resources import Loaded, Request
from einquery_server.engine.route.statement_plan import StatementPlan
from einquery_server.frontend.declined import Declined
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import Fallback, Load, Step, in_order
from einquery_server.tensor.grid import Grid, Key, Values
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import to_numbers

Versions = Mapping[TableName, int | None]
MAX_STALE_BYTES = (
    32 << 20
)  # a template keeps its tables' old values alive; past this, planning costs little beside them


@dataclass(frozen=True)
class Template:
    plan: StatementPlan
    versions: Versions
    loads: Sequence[Loaded]
    inspected: Collection[Tensor]  # those whose values the plan depends on

    def stale_bytes(self, changing: Collection[TableName]) -> int:
        grids = {load.grid for load in self.loads if load.table in changing}
        return sum(values.nbytes for grid in grids for values in list(grid.values.values()))

    def reuse(self, request: Request, versions: Versions) -> StatementPlan | None:
        swaps: dict[Tensor, Tensor] = {}
        for table, columns, old in self.loads:
            if versions[table] == self.versions[table]:
                continue
            if request.rows(table) != old.rows:
                return None
            try:
                new = request.load_table(table, columns)
            except Declined:
                return None
            if not _same_grid(old, new, columns):
                return None
            for name in (name for name in columns if name not in old.keys):
                if not self._can_swap(old.values[name], new.values[name]):
                    return None
                swaps[old.values[name].cells] = new.values[name].cells
        plan = copy.copy(self.plan)
        plan.program = Program(_rebound(self.plan.program.results, swaps))
        return plan

    def _can_swap(self, old: Values, new: Values) -> bool:
        plain = all(v.valid is None and v.dictionary is None and v.cells.data.dtype == np.float64 for v in (old, new))
        return plain and old.cells not in self.inspected


def _same_grid(old: Grid, new: Grid, columns: Collection[str]) -> bool:
    if (old.modes, old.in_row_order) != (new.modes, new.in_row_order) or old.present or new.present:
        return False
    return all(_same_key(old.keys.get(name), new.keys.get(name)) for name in columns)


def _same_key(old: Key | None, new: Key | None) -> bool:
    if old is None or new is None:
        return old is new
    first, second = old.labels.values, new.labels.values
    if old.axis != new.axis or not first.equals(second):
        return False
    return (
        str(first.type) not in ("float", "double") or to_numbers(first)[0].tobytes() == to_numbers(second)[0].tobytes()
    )


def _rebound(results: Sequence[Step], swaps: Mapping[Tensor, Tensor]) -> list[Step]:
    steps: dict[Step, Step] = {}
    for step in in_order(results):
        if isinstance(step, Load):
            steps[step] = Load.like(swaps[step.source], swaps[step.source]) if step.source in swaps else step
            continue
        steps[step] = replace(step, operands=tuple(replace(o, step=steps[o.step]) for o in step.operands))
        if isinstance(step, Fallback):
            steps[step] = replace(steps[step], plan_fallback=lambda step=step: _rebound([step.fallback], swaps)[0])  # type: ignore[call-arg, misc]
    return [steps[step] for step in results]
