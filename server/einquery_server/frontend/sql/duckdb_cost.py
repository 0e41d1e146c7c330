"""Rough times, in seconds, of DuckDB's operators. A statement's own measured times correct them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einquery_kernels.host import CORES
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.bound.vector_calls import distances_in

ROWS_LOADED_A_SECOND = 30e6 * min(CORES, 6) / 2  # fitted to hosts of 2 and 16 cores
_ELEMENT_S = 2e-9  # to read one of a vector's, and take it into a distance
_USUAL_LENGTH = 128  # of a LIST
_ROW_GROUP = 122_880  # DuckDB gives each thread at least this many rows of a table
_SLOW_CALLS = {"exp", "ln", "pow", "power", "tanh", "sin", "cos", "tan", "cot", "log", "log2", "log10", "cbrt"}
_SLOW_CALLS |= {"asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"}
_SLOW_AGGREGATES = dict.fromkeys(("median", "quantile_cont", "quantile_disc"), 3.5e-8)  # for each row


def in_duckdb(relation: r.Relation, inputs: Sequence[float], rows: float, is_sparse: bool) -> float:
    """DuckDB's time for one operator on one thread, given the rows of its inputs and of its result.

    The rows of a sparse input reach their groups in no order, and so miss the processor's caches where those are many.
    """
    distances = math.prod(inputs) * _in_distances(relation) * _ELEMENT_S
    return distances + _without_distances(relation, inputs, rows, is_sparse)


def _without_distances(relation: r.Relation, inputs: Sequence[float], rows: float, is_sparse: bool) -> float:
    parts = [part for expr in relation.expressions for part in e.walk(expr)]
    calls = sum(isinstance(part, e.Call | e.Cast) for part in parts)
    slow = sum(isinstance(part, e.Call) and part.name in _SLOW_CALLS for part in parts)
    match relation:
        case r.Scan():
            return 3e-4 + rows * len(relation.types) * 1e-9
        case r.Join() | r.Filter() if len(inputs) > 1:
            return 1e-3 + (sum(inputs) - max(inputs)) * 3e-8 + max(inputs) * 4e-9 + rows * 4e-9
        case r.Aggregate():
            per_row = sum(_SLOW_AGGREGATES.get(call.name, 0) for call in relation.calls)
            per_row += 1.5e-9 * calls + len(relation.keys) * (2e-9 if rows < 4096 else 6e-9)
            per_row += is_sparse * 8e-8 * rows / (rows + 250_000)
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


def _in_distances(relation: r.Relation) -> int:
    """The elements that it takes into distances, for each row. Joins and filters on one another count as one."""
    sides = ([e.uncast(arg).type for arg in call.args] for call in distances_in(relation.expressions))
    below = [part for part in relation.inputs if all(isinstance(each, r.Join | r.Filter) for each in (relation, part))]
    return sum(a.length or likely_length(b) for a, b in sides) + sum(map(_in_distances, below))


def likely_length(vector: SqlType) -> int:
    return vector.length or _USUAL_LENGTH


def duckdb_threads(largest_table: int, allowed: int | None) -> float:
    return max(1, min(CORES, allowed or CORES, largest_table / _ROW_GROUP))


def handing_over_seconds(cells: int, columns: int) -> float:
    """The time to turn a dense result into rows."""
    return cells * columns * 2e-9
