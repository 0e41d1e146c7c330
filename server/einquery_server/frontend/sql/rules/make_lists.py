"""Aggregates that give lists: `list(x ORDER BY k)`, and `min_by`, `min` and their kin with a count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, Vector
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.keep_best import MOST_KEPT, Best
from einquery_server.frontend.sql.rules.order_rows import order_rows
from einquery_server.frontend.sql.rules.pick_rows import ARG_EXTREMES, ARG_MAX
from einquery_server.frontend.sql.rules.picked_labels import sortable
from einquery_server.frontend.sql.rules.reduce_groups import counted
from einquery_server.frontend.sql.rules.search_vectors import nearest_rows
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import FIRST, Axis, cells, index, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.distances import element_axis
from einquery_server.graph.terms import TRUE, Substitution, all_of

_BY_SCORE = {*(name for name in ARG_EXTREMES if not name.endswith("_null")), "min", "max"}


def makes_list(call: e.AggregateCall) -> bool:
    if isinstance(call, e.WindowCall) or call.distinct or call.filter:
        return False
    if call.name in ("list", "array_agg"):
        return bool(call.order) and call.type.is_vector
    return call.name in _BY_SCORE and not call.order and _count_of(call) is not None and not call.args[0].type.element


def make_list(planner: Planner, frame: Frame, kept: Sequence[Axis], call: e.AggregateCall) -> tuple[Vector, Frame]:
    """The call's column, and the frame with any guards that it needs."""
    summed, evaluator = tuple(axis for axis in frame.axes if axis not in kept), Evaluator(planner, frame)
    item = evaluator.column(call.args[0])
    item = planner.labelled(item) if isinstance(item, Parametric) else item
    outer, inner = Sums(planner, tuple(kept), summed).split(frame.masks)
    if call.order:
        if inner or not summed:
            raise Declined("list(... ORDER BY ...) runs in DuckDB unless every group has the same keys, and several")
        *_, item = (
            ordered := order_rows(planner, replace(frame, axes=summed, columns=(*frame.columns, item)), call.order)
        ).columns
        along = element_axis(cells(ordered.axes))
        parts = unravel(along.table, ordered.axes)
        move = Substitution({axis: index([along], part) for axis, part in zip(ordered.axes, parts, strict=True)})
        return Vector(call.type, _as_element(item.substitute(move)), along, all_of(outer)), evaluator.frame
    count, score = _count(planner, call), sortable(planner, evaluator.column(_score_of(call)))
    if not 0 < count < min(cells(summed), MOST_KEPT):
        raise Declined(f"{call.name} with a count runs in DuckDB unless it keeps 1 to {MOST_KEPT:,} rows, and not all")
    present = all_of([*frame.masks, score.valid, *counted(evaluator, replace(call, args=call.args[:1]))])
    best = Best(kept, summed, replace(score, valid=TRUE), present, _is_largest(call), count)
    along, filled = element_axis(count), best.pick(present)
    move, first = Substitution({best.axes[-1]: along}), Substitution({best.axes[-1]: FIRST})
    vector = Vector(
        call.type, _as_element(best.column(item).substitute(move)), along, first.term(filled), move.term(filled)
    )
    return vector, replace(evaluator.frame, guards=evaluator.frame.guards + best.guards)


def nearest_for(
    planner: Planner, frame: Frame, kept: Sequence[Axis], calls: Sequence[e.AggregateCall]
) -> tuple[Frame, Sequence[e.AggregateCall]] | None:
    """If the calls all pick the best rows by one distance: the rows that they can pick, and the calls over those."""
    picks = [call for call in calls if not _is_constant(frame, call, kept)]
    if not picks or any(call.name not in _BY_SCORE or call.filter or call.order for call in picks):
        return None
    if len({(_score_of(call), _is_largest(call)) for call in picks}) > 1:
        return None
    are_extremes = all(call.name in ("min", "max") and _count_of(call) is None for call in picks)
    if are_extremes and not any(isinstance(column, Vector) for column in frame.columns):
        return None  # as in a softmax, whose other sums need the same scores
    evaluator = Evaluator(planner, frame)
    if not isinstance(score := evaluator.column(_score_of(picks[0])), Numeric):
        return None
    items = [replace(call, args=call.args[:1]) for call in picks if call.name in ARG_EXTREMES]
    usable = all_of([score.valid, *(term for call in items for term in counted(evaluator, call))])
    count = max(1 if _count_of(call) is None else _count(planner, call) + 1 for call in picks)
    exprs = list(dict.fromkeys(arg for call in picks for arg in (call.args[0], _score_of(call))))
    columns = (*frame.columns, *map(evaluator.column, exprs))
    ranked, scored = [axis for axis in frame.axes if axis not in kept], replace(evaluator.frame, columns=columns)
    found = nearest_rows(planner, scored, ranked, (score.value, usable), _is_largest(picks[0]), count, False)
    refs = {expr: e.Ref(expr.type, (), number) for number, expr in enumerate(exprs, len(frame.columns))}
    calls = [replace(call, args=tuple(refs.get(arg, arg) for arg in call.args)) for call in calls]
    return None if found is None else (found.take({found.axes[-1]: np.arange(count)}), calls)


def _as_element(column: Column) -> Labelled | Numeric:
    assert isinstance(column, Labelled | Numeric)
    return replace(column, origin=None) if isinstance(column, Numeric) else column


def _is_constant(frame: Frame, call: e.AggregateCall, kept: Sequence[Axis]) -> bool:
    """Whether it gives the one value that all of a group's rows have."""
    is_pick = call.name in ("min", "max", "any_value", "first") and len(call.args) == 1
    return is_pick and all(set(frame.columns[number].axes) <= set(kept) for number in e.refs(call))


def _is_largest(call: e.AggregateCall) -> bool:
    return call.name in (*ARG_MAX, "max")


def _score_of(call: e.AggregateCall) -> e.Expr:
    return call.args[call.name in ARG_EXTREMES]


def _count_of(call: e.AggregateCall) -> e.Expr | None:
    return next(iter(call.args[1 + (call.name in ARG_EXTREMES) :]), None)


def _count(planner: Planner, call: e.AggregateCall) -> int:
    expr = _count_of(call)
    count = None if expr is None or e.refs(expr) else planner.evaluate(expr, ()).labels.values[0].as_py()
    if not isinstance(count, int) or count < 1:
        raise Declined(f"{call.name} runs in DuckDB unless its count is one positive number")
    return count
