"""Rough times, in seconds, of DuckDB's operators. A statement's own measured times correct them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einquery_kernels.host import CORES
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql.vector_calls import distances_in

ROWS_LOADED_A_SECOND = 30e6 * min(CORES, 6) / 2  # fitted to hosts of 2 and 16 cores
_ELEMENT_S = 2e-9  # to read one of a vector's, and take it into a distance
_ROW_GROUP = 122_880  # DuckDB gives each thread at least this many rows of a table
_SLOW_CALLS = {"exp", "ln", "pow", "power", "tanh", "sin", "cos", "tan", "cot", "log", "log2", "log10", "cbrt"}
_SLOW_CALLS |= {"asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"}


def in_duckdb(relation: r.Relation, inputs: Sequence[float], rows: float, is_sparse: bool) -> float:
    """DuckDB's time for one operator on one thread, given the rows of its inputs and of its result.

    The rows of a sparse input reach their groups in no order, and so miss the processor's caches where those are many.
    """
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


def distances_in_duckdb(exprs: Sequence[e.Expr], inputs: Sequence[float], lengths: Sequence[int]) -> float:
    """Its time on one thread for an operator's distances, among vectors of these lengths."""
    calls = len(distances_in(exprs))
    return math.prod(inputs) * max(lengths, default=0) * calls * _ELEMENT_S


def duckdb_threads(largest_table: int, allowed: int | None) -> float:
    return max(1, min(CORES, allowed or CORES, largest_table / _ROW_GROUP))


def handing_over_seconds(cells: int, columns: int) -> float:
    """The time to turn a dense result into rows."""
    return cells * columns * 2e-9
