"""Rough times, in seconds, for choosing between kernels and DuckDB. Only their ratios matter much."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from einquery_kernels.formula import Op
from einquery_kernels.host import CORES
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql import relations as r
from einquery_server.runtime.steps import Attention, Contract, Either, Gather, Load, Map, Reduce, Step

ROWS_LOADED_A_SECOND = 30e6 * min(CORES, 6) / 2  # fitted to hosts of 2 and 16 cores
_ROW_GROUP = 122_880  # DuckDB gives each thread at least this many rows of a table
_SLOW_OPS = {Op.EXP, Op.LN, Op.POW, Op.TANH, Op.SIN, Op.COS, Op.FMOD}
_SLOW_CALLS = {"exp", "ln", "pow", "power", "tanh", "sin", "cos"}


@dataclass(frozen=True)
class Rates:
    step: float  # to start one
    multiply_add: float
    operation: float  # on one cell
    download: float  # of one byte


CPU = Rates(step=1e-4, multiply_add=8e-11 / CORES, operation=1.2e-9 / math.sqrt(CORES), download=0)
GPU = Rates(step=6e-5, multiply_add=8e-14, operation=3e-12, download=5e-11)


def in_duckdb(relation: r.Relation, inputs: Sequence[float], rows: float) -> float:
    """DuckDB's time for one operator on one thread, given the rows of its inputs and of its result."""
    parts = [part for expr in relation.expressions for part in e.walk(expr)]
    calls = sum(isinstance(part, e.Call | e.Cast) for part in parts)
    slow = sum(isinstance(part, e.Call) and part.name in _SLOW_CALLS for part in parts)
    match relation:
        case r.Scan():
            return 3e-4 + rows * len(relation.types) * 1e-9
        case r.Join() | r.Filter() if len(inputs) > 1:
            return 1e-3 + (sum(inputs) - max(inputs)) * 3e-8 + max(inputs) * 4e-9 + rows * 4e-9
        case r.Aggregate():
            per_row = 1.5e-9 * calls + len(relation.keys) * (2e-9 if rows < 4096 else 6e-9)
            if isinstance(relation, r.Partial):  # only the rows that it takes off the merge count
                return (inputs[0] - rows) * (per_row + 2e-9) - rows * 1e-8
            return 1e-3 + inputs[0] * per_row + rows * 3e-8
        case r.Window():
            return 1e-3 + inputs[0] * sum(8e-8 if call.covers_partition else 3e-7 for call in relation.calls)
        case r.Limit():
            return inputs[0] * 5e-9
        case r.Order():
            return rows * 4e-8
    return sum(inputs) * (calls * 1.5e-9 + slow * 1.5e-8)


def duckdb_threads(largest_table: int, allowed: int | None) -> float:
    return max(1, min(CORES, allowed or CORES, largest_table / _ROW_GROUP))


def on_kernels(steps: Iterable[Step], results: Iterable[Step], rates: Rates) -> float:
    return sum(_step(step, rates) for step in steps) + sum(step.nbytes for step in results) * rates.download


def handing_over(cells: int, columns: int) -> float:
    """The time to turn a dense result into rows."""
    return cells * columns * 2e-9


def _step(step: Step, rates: Rates) -> float:
    if isinstance(step, Load | Either):
        return 0
    cells = math.prod(step.shape if isinstance(step, Gather) else step.operands[0].shape)
    if isinstance(step, Attention):
        (batch, rows, features), (_, keys, outputs) = step.operands[0].shape, step.operands[2].shape
        return rates.step + batch * rows * keys * ((features + outputs) * rates.multiply_add + 8 * rates.operation)
    if isinstance(step, Contract):
        a, b = step.operands[:2]
        extents = dict(zip((*step.a_indices, *step.b_indices), (*a.shape, *b.shape), strict=True))
        moved = cells + math.prod(b.shape) + math.prod(step.shape)
        return rates.step + math.prod(extents.values()) * rates.multiply_add + moved * rates.operation
    operations = 2
    if isinstance(step, Map | Reduce):
        operations = sum(4 if i.op in _SLOW_OPS else i.op != Op.CONSTANT for i in step.formula)
    return rates.step + cells * operations * rates.operation
