"""`unnest` of vectors, and of lists that the statement itself gives. Their elements lie along a new axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BOOLEAN
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, RowOrder, Vector
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_vectors import LENGTHS
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.graph.axes import Axis
from einquery_server.graph.declined import LeftToDuckDB
from einquery_server.graph.distances import element_axis
from einquery_server.graph.terms import TRUE, Substitution, Term, all_of, read
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.host import one_array

_IN_DUCKDB = "unnest runs in DuckDB, unless its lists are vectors, parameters or constants of one length"


def unnest_lists(planner: Planner, frame: Frame, calls: Sequence[e.Expr]) -> Frame:
    evaluator = Evaluator(planner, frame)
    columns, axes, present = zip(
        *(_elements(planner, call, evaluator.column(call.args[0])) for call in calls), strict=True
    )
    axis = Axis("unnest", axes[0].extent)
    move = Substitution(dict.fromkeys(axes, axis))
    if axis.extent < 2 or any(other.extent != axis.extent for other in axes) or len(set(map(move.term, present))) > 1:
        raise LeftToDuckDB(_IN_DUCKDB)
    columns, order = (
        (*frame.columns, *(c.substitute(move) for c in columns)),
        frame.order if frame.axes else RowOrder.GRID,
    )
    frame = replace(evaluator.frame, axes=(*frame.axes, axis), columns=columns, order=order)
    return frame.masked(move.term(present[0]), 1)


def _elements(planner: Planner, call: e.Expr, listed: Column) -> tuple[Column, Axis, Term]:
    """A column of them, the axis that they lie along, and where there is one."""

    def known_length(part: e.Expr) -> e.Expr | None:
        first_axis = all(isinstance(arg, e.Constant) and arg.value == 1 for arg in map(e.uncast, part.args[1:]))
        is_length = isinstance(part, e.Call) and part.name in LENGTHS and part.args[0].type.element and first_axis
        found = planner.given(part.args[0]) if is_length else None
        return found and e.Constant(part.type, (), found[0].axes[0].extent)

    if isinstance(listed, Vector):
        return listed.element, listed.along, all_of([listed.valid, listed.filled])
    if listed.axes or not listed.type.innermost.is_numeric:
        raise LeftToDuckDB(_IN_DUCKDB)
    if isinstance(listed, Parametric):
        expr = e.transform(listed.expr, known_length)
        if e.parameters(expr) and (found := planner.given(expr)):
            axis, inner = Axis("unnest", found[0].axes[0].extent), [element_axis(a.extent) for a in found[0].axes[1:]]
            numbers = Numeric(call.type.innermost, read(found[0], [axis, *inner]), TRUE, found[1])
            return Vector(call.type, numbers, inner[0]) if inner else numbers, axis, TRUE
        listed = Parametric(expr.type, expr)
    known = planner.labelled(listed)
    labels = one_array(known.labels.values.slice(int(known.at.table), 1).flatten())
    axis = Axis("unnest", len(labels))
    return Labelled(call.type, Labels(labels), axis, is_key=call.type.is_exact), axis, TRUE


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
            return r.Project((left,), (*e.columns(left.types), e.Call(BOOLEAN, (listed, key), "contains")))
    return relation
