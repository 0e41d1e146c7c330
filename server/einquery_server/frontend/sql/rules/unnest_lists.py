"""`unnest` of lists that the statement itself gives, as a probe vector is. Their elements lie along a new axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.types import BOOLEAN
from einquery_server.graph.axes import Axis
from einquery_server.graph.declined import LeftToDuckDB
from einquery_server.graph.terms import TRUE, read
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.host import one_array

_LENGTHS = {"array_length", "len", "length"}
_IN_DUCKDB = "unnest runs in DuckDB, unless its lists are parameters or constants of one length"


def unnest_lists(planner: Planner, frame: Frame, calls: Sequence[e.Expr]) -> Frame:
    if frame.axes or frame.masks:
        raise LeftToDuckDB(_IN_DUCKDB)
    columns = [_elements(planner, frame, call) for call in calls]
    axis, *others = (column.axes[0] for column in columns)
    if axis.extent < 2 or any(other.extent != axis.extent for other in others):
        raise LeftToDuckDB(_IN_DUCKDB)
    frame = replace(frame, columns=(*frame.columns, *columns), order=RowOrder.GRID)
    return frame.substitute(dict.fromkeys(others, axis), [axis])


def _elements(planner: Planner, frame: Frame, call: e.Expr) -> Column:
    def known_length(part: e.Expr) -> e.Expr | None:
        first_axis = all(isinstance(arg, e.Constant) and arg.value == 1 for arg in map(e.uncast, part.args[1:]))
        is_length = isinstance(part, e.Call) and part.name in _LENGTHS and part.args[0].type.element and first_axis
        found = planner.given(part.args[0]) if is_length else None
        return found and e.Constant(part.type, (), found[0].axes[0].extent)

    listed = Evaluator(planner, frame).column(call.args[0])
    if not (listed.type.element and listed.type.element.is_numeric):
        raise LeftToDuckDB(_IN_DUCKDB)
    if isinstance(listed, Parametric):
        expr = e.transform(listed.expr, known_length)
        if e.parameters(expr) and (found := planner.given(expr)):
            return Numeric(call.type, read(found[0], [Axis("unnest", found[0].axes[0].extent)]), TRUE, found[1])
        listed = Parametric(expr.type, expr)
    known = planner.labelled(listed)
    labels = one_array(known.labels.values.slice(int(known.at.table), 1).flatten())
    return Labelled(call.type, Labels(labels), Axis("unnest", len(labels)), is_key=not call.type.is_float)


def as_membership(relation: r.Relation) -> r.Relation:
    """`x IN (SELECT unnest($list))`, which is also how `x = ANY($list)` binds, as `contains($list, x)`."""
    if not (isinstance(relation, r.Join) and relation.kind == "MARK" and len(relation.conditions) == 1):
        return relation
    (left, right), test = relation.inputs, relation.conditions[0]
    rows = right.block.relation if isinstance(right, r.Input) else right
    match rows:
        case r.Project(
            outputs=[e.Ref(index=1)], inputs=[r.Extend(inputs=[r.Range(values=one)], calls=[e.Form(args=[listed])])]
        ) if len(one) == 1 and isinstance(e.uncast(listed), e.Parameter) and getattr(test, "name", "") == "=":
            key, element = test.args
            if not (isinstance(e.uncast(element), e.Ref) and listed.type.id == "LIST" and key.type == element.type):
                return relation
            listed = e.Cast(key.type.listed(), (listed,))
            passed = (e.Ref(sql_type, (), n) for n, sql_type in enumerate(left.types))
            return r.Project((left,), (*passed, e.Call(BOOLEAN, (listed, key), "contains")))
    return relation
