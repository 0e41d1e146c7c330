"""A condition on labels and arguments is a mask that each run works out on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import BOOLEAN
from einquery_server.frontend.frame import Labelled, Numeric
from einquery_server.frontend.given import Compared, Tested, Truth
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, Position, intern
from einquery_server.graph.inputs import Given, constant
from einquery_server.graph.terms import BOOL, TRUE, Term, read
from einquery_server.graph.variables import Unmet, Variable

_MIRRORED = {"=": "=", "<>": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_CONTAINS = {"contains", "list_contains", "array_contains", "list_has", "array_has"}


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


def ask_about_labels(planner: Planner, condition: e.Expr, columns: Mapping[int, Labelled]) -> Numeric | None:
    """Any other condition."""
    numbers = e.refs(condition)
    inputs, own = [columns[number] for number in numbers], e.renumber(condition, numbers.index)
    types = tuple(column.type for column in inputs)
    planner.require_steady(condition)
    planner.scratch.check_round_trip(own, types)
    at, arrays = planner.combinations(inputs)
    tested = Tested(unparse.expression(own), arrays, types)
    try:
        passes, known = (_mask(planner, Truth(tested, validity), at) for validity in (False, True))
    except Unmet:
        return None
    planner.generalised = True
    return Numeric(BOOLEAN, passes, known, (0, 1), (condition, columns))


def _mask(planner: Planner, variable: Variable[np.ndarray], at: Position) -> Term:
    """One that cannot be `Unmet` is worked out only by the runs that read it."""
    is_sure = isinstance(variable, Compared) and not pa.types.is_floating(variable.labels.values.type)
    node = Given((Axis("label", len(planner.env[variable] if is_sure else planner.assume(variable))),), BOOL, variable)
    return read(intern((Given, id(variable)), node), [at])
