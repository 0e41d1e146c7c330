"""A function of labels and arguments is a mask, or an array of weights, that each run works out on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import BOOLEAN, SqlType
from einquery_server.frontend.frame import Labelled, Numeric
from einquery_server.frontend.given import Compared, Tested, Truth, Weights
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, Position, cells, intern, union
from einquery_server.graph.inputs import Given, constant, widened
from einquery_server.graph.terms import BOOL, EXACT_IN_FLOAT64, FLOAT32, FLOAT64, INT64, TRUE, Term, read
from einquery_server.graph.variables import Unmet, Variable

_MIRRORED = {"=": "=", "<>": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_CONTAINS = {"contains", "list_contains", "array_contains", "list_has", "array_has"}
_WEIGHT_TYPES = {"DOUBLE": FLOAT64, "FLOAT": FLOAT32, "BIGINT": INT64, "INTEGER": INT64}
_MOST_WEIGHTS = 1 << 16


def compare_labels(planner: Planner, condition: e.Expr, columns: Mapping[int, Labelled]) -> Numeric | None:
    """A comparison, an IN or a `contains`, with labels on one side and arguments on the other. It needs no DuckDB."""
    name, args = getattr(condition, "name", ""), condition.args
    if isinstance(condition, e.Call) and name in _CONTAINS and args[0].type.element == args[1].type:
        name, args = "IN", args[::-1]
    elif not (isinstance(condition, e.Form) and name in (*_MIRRORED, "IN", "NOT IN")) or args[0].type.element:
        return None
    elif name in _MIRRORED and e.parameters(args[0]):
        name, args = _MIRRORED[name], args[::-1]
    if e.parameters(args[0]) or any(map(e.refs, args[1:])):
        return None
    if args[0].type.id == "ENUM" and name in ("<", "<=", ">", ">="):  # its labels are text, which has another order
        return None
    key = planner.evaluate(args[0], columns)
    scalars = [found[0] for arg in args[1:] if Compared.takes(key.labels) and (found := planner.scalar(arg))]
    if len(scalars) < len(args) - 1:
        return None
    compared = intern((Compared, id(key.labels), name, *map(id, scalars)), Compared(key.labels, name, tuple(scalars)))
    known = key.labels.values.is_valid().to_numpy(zero_copy_only=False)
    try:
        passes = _mask(planner, compared, key.at)
    except Unmet:
        return None
    return Numeric(BOOLEAN, passes, TRUE if known.all() else constant(known, [key.at]), (0, 1), (condition, columns))


def ask_about_labels(planner: Planner, expr: e.Expr, columns: Mapping[int, Labelled]) -> Numeric | None:
    """Any other condition, or a number that depends on a few keys, such as the days from each date until now."""
    numbers = e.refs(expr)
    inputs, own = [columns[number] for number in numbers], e.renumber(expr, numbers.index)
    types = tuple(column.type for column in inputs)
    is_few = all(column.is_key for column in inputs) and cells(union(column.axes for column in inputs)) <= _MOST_WEIGHTS
    if not (expr.type == BOOLEAN or (is_few and expr.type.id in _WEIGHT_TYPES)):
        return None
    planner.require_steady(expr)
    planner.scratch.check_round_trip(own, types)
    at, arrays = planner.combinations(inputs)
    tested = Tested(unparse.expression(own), arrays, types)
    try:
        if expr.type == BOOLEAN:
            value, known = (_mask(planner, Truth(tested, validity), at) for validity in (False, True))
            bounds = 0, 1
        else:
            (value, bounds), known = _weights(planner, tested, expr.type, at), TRUE
    except Unmet:
        return None
    planner.generalised = True
    return Numeric(expr.type, value, known, bounds, (expr, columns))


def _weights(planner: Planner, tested: Tested, sql_type: SqlType, at: Position) -> tuple[Term, tuple[int, int]]:
    dtype = _WEIGHT_TYPES[sql_type.id]
    present, bounds = planner.env[Weights(tested, dtype, None)], (0, 0)
    if sql_type.is_integer:
        least, greatest = widened((int(present.min()), int(present.max())), dtype)
        bounds = max(least, -EXACT_IN_FLOAT64, sql_type.range[0]), min(greatest, EXACT_IN_FLOAT64, sql_type.range[1])
    planner.assume(weights := Weights(tested, dtype, bounds if sql_type.is_integer else None))
    return read(Given((Axis("label", len(present)),), dtype, weights, magnitude=max(map(abs, bounds))), [at]), bounds


def _mask(planner: Planner, variable: Variable[np.ndarray], at: Position) -> Term:
    """One that cannot be `Unmet` is worked out only by the runs that read it."""
    is_sure = isinstance(variable, Compared) and not pa.types.is_floating(variable.labels.values.type)
    node = Given((Axis("label", len(planner.env[variable] if is_sure else planner.assume(variable))),), BOOL, variable)
    return read(intern((Given, id(variable)), node), [at])
