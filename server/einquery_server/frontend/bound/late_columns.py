"""A search's other outputs are computed after it, and so only for the rows that it finds."""

from __future__ import annotations

from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BIGINT, BOOLEAN
from einquery_server.frontend.bound.unparse import ARITHMETIC
from einquery_server.frontend.bound.vector_calls import DISTANCES, distances_in

_BY_SCORE = {"min_by": False, "arg_min": False, "argmin": False, "max_by": True, "arg_max": True, "argmax": True}
_ONE = e.Constant(BIGINT, (), 1)
_SO_FAR = e.WindowFrame("RANGE", (None, "UNBOUNDED PRECEDING"), (None, "CURRENT ROW"))


def with_late_columns(limit: r.Limit) -> r.Relation:
    match limit.inputs:
        case [r.Order(inputs=[r.Project() as project]) as order]:
            sorted_by = {number for key in order.expressions for number in e.refs(key)}
        case _:
            return limit
    keys = [project.outputs[number] for number in sorted_by]
    scores = distances_in(filter(_is_plain, keys))
    early = {expr: None for number, expr in enumerate(project.outputs) if number in sorted_by or _is_plain(expr)}
    if not scores or all(expr in early for expr in project.outputs):
        return limit

    def passed_on(part: e.Expr) -> e.Expr | None:
        return reference(part) if isinstance(part, e.Ref) or part in scores else None

    def reference(expr: e.Expr) -> e.Expr:
        early.setdefault(expr)
        return e.Ref(expr.type, (), list(early).index(expr))

    outputs = tuple(reference(expr) if expr in early else e.transform(expr, passed_on) for expr in project.outputs)
    orderings = tuple(
        replace(each, key=e.renumber(each.key, lambda number: list(early).index(project.outputs[number])))
        for each in order.order
    )
    rows = r.Order((r.Project(project.inputs, tuple(early)),), orderings)
    return r.Project((replace(limit, inputs=(rows,)),), outputs)


def with_late_items(aggregate: r.Aggregate) -> r.Relation:
    """`min_by(struct, distance, k)` and `first(x ORDER BY distance)` need only each group's nearest rows."""
    picks = set(map(_pick, aggregate.calls))
    if len(picks) != 1 or (pick := picks.pop()) is None or not distances_in([pick[0][0].key]):
        return aggregate
    (first, *others), count = pick
    (rows,), width = aggregate.inputs, len(aggregate.inputs[0].types)
    score = e.Ref(first.key.type, (), width)

    def scored(expr: e.Expr) -> e.Expr:
        return e.transform(expr, lambda part: score if part == first.key else None)

    order = (replace(first, key=score), *others)
    rank = e.WindowCall(
        BIGINT, (), "row_number", partition=aggregate.keys, window_order=order, frame=_SO_FAR, ignore_nulls=False
    )
    columns = (*e.columns(rows.types), first.key)
    ranked = r.Window((r.Project((rows,), columns),), (rank,))
    nearest = r.Filter((ranked,), (e.Form(BOOLEAN, (e.Ref(BIGINT, (), width + 1), count), "<="),))
    calls = (replace(call, args=tuple(map(scored, call.args)), order=call.order and order) for call in aggregate.calls)
    return r.Aggregate((nearest,), aggregate.keys, tuple(calls))


def _pick(call: e.AggregateCall) -> tuple[tuple[e.Ordering, ...], e.Expr] | None:
    """The order in which a call takes rows whatever their items are, and how many. A new struct is never NULL."""
    if call.distinct or call.filter:
        return None
    if call.name == "first" and call.order:
        return call.order, _ONE
    if call.name not in _BY_SCORE or call.order or getattr(call.args[0], "name", "") not in ("struct_pack", "row"):
        return None
    count = e.uncast(call.args[2]) if len(call.args) > 2 else _ONE
    is_positive = isinstance(count, e.Constant) and isinstance(count.value, int) and count.value > 0
    ordering = e.Ordering(call.args[1], _BY_SCORE[call.name], False)
    return ((ordering,), e.Cast(BIGINT, (count,))) if is_positive and count.type.is_integer else None


def _is_plain(expr: e.Expr) -> bool:
    """Whether it is a column, a constant, or arithmetic on numbers and distances."""
    if isinstance(expr, e.Ref) or not e.refs(expr) or (isinstance(expr, e.Call) and expr.name in DISTANCES):
        return True
    is_arithmetic = isinstance(expr, e.Cast) or (isinstance(expr, e.Call) and expr.name in ARITHMETIC)
    return is_arithmetic and all(part.type.is_numeric for part in (expr, *expr.args)) and all(map(_is_plain, expr.args))
