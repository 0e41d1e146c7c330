"""Aggregates, grouped or as windows over whole partitions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.backend import Reduction
from einquery_kernels.formula import Op
from einquery_server.execute.program import Load
from einquery_server.plan import steps, terms
from einquery_server.plan.declined import Declined
from einquery_server.plan.frame import Column, Frame, Numeric, RowOrder
from einquery_server.plan.planner import Planner
from einquery_server.plan.rules.compute_numbers import narrow
from einquery_server.plan.rules.evaluate_expression import Evaluator
from einquery_server.plan.rules.group_rows import group_rows
from einquery_server.plan.rules.sum_products import Summer
from einquery_server.plan.sql import expressions as e
from einquery_server.plan.sql.types import BOOLEAN
from einquery_server.plan.terms import TRUE, Read, Term, all_of, apply, const, select

_SUMS = {"sum", "sum_no_overflow", "avg", "mean"}
_SPREADS = {"var_pop": 0, "var_samp": 1, "variance": 1, "stddev_pop": 0, "stddev_samp": 1, "stddev": 1}
_PICKS = {"any_value", "first", "last", "arbitrary"}
AGGREGATES = {*_SUMS, *_SPREADS, *_PICKS, "count", "count_star", "count_if", "countif", "min", "max"}


def check_call(call: e.AggregateCall) -> None:
    """Decline what no data would make routable, before any is loaded."""
    if call.name == "row_number":
        raise Declined(
            "row_number runs in DuckDB, unless it is the only window and is bounded, as by QUALIFY ... <= 10"
        )
    if call.name not in AGGREGATES:
        raise Declined(f"{call.name} runs in DuckDB; kernels do SUM, AVG, COUNT, MIN, MAX, variance and deviation")
    if call.distinct and call.name not in ("min", "max"):
        raise Declined(f"{call.name}(DISTINCT ...) runs in DuckDB; drop DISTINCT if the values do not repeat")
    if call.order or len(call.args) > 1:
        raise Declined(f"{call.name} with ORDER BY or a second argument runs in DuckDB")
    if isinstance(call, e.WindowCall) and not call.covers_partition:
        raise Declined(f"a running or moving {call.name} runs in DuckDB; kernels do windows over whole partitions")


def aggregate_rows(planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]) -> Frame:
    groups = _Groups(planner, frame, keys)
    results = tuple(groups.aggregate(call) for call in calls)
    masks = tuple(terms.conjuncts(groups.exists)) if keys else ()
    density = min(1, groups.frame.rows / terms.cells(groups.kept)) if masks else 1
    return Frame(groups.kept, (*groups.keys, *results), masks, RowOrder.FREE, density, groups.frame.guards, True)


def broadcast_windows(planner: Planner, frame: Frame, calls: Sequence[e.WindowCall]) -> Frame:
    for call in calls:
        groups = _Groups(planner, frame, call.partition)
        result = groups.aggregate(call)
        frame = replace(groups.frame, columns=(*groups.frame.columns, result), order=RowOrder.FREE, computed=True)
    return frame


class _Groups:
    def __init__(self, planner: Planner, frame: Frame, keys: Sequence[e.Expr]) -> None:
        evaluator = Evaluator(planner, frame)
        columns = [evaluator.column(key) for key in keys]
        frame, self.keys, self.kept = group_rows(planner, evaluator.frame, columns)
        self._planner = planner
        self._evaluator = Evaluator(planner, frame)
        self._summed = tuple(axis for axis in frame.axes if axis not in self.kept)
        self._summer = Summer(planner, self.kept, self._summed)
        self._masks = frame.masks
        self._grouped = bool(keys)

    @property
    def frame(self) -> Frame:
        return self._evaluator.frame

    @property
    def exists(self) -> Term:
        """Whether any row is in the group."""
        return self._summer.any(self._masks)

    def aggregate(self, call: e.AggregateCall) -> Column:
        masks = [*self._masks, *(terms.conjuncts(self._evaluator.truth(call.filter)) if call.filter else ())]
        if not call.args:
            return self._count(call, masks)
        if call.name == "count":
            return self._count(call, [*masks, self._evaluator.truth(e.Form(BOOLEAN, call.args, "IS NOT NULL"))])
        column = self._evaluator.column(call.args[0])
        if call.name in (*_PICKS, "min", "max") and set(column.axes) <= set(self.kept) and self._reached(masks) is TRUE:
            return column
        if call.name in _PICKS:
            raise Declined(f"{call.name}() picks among different values; use MIN or MAX")
        number = self._planner.numeric(column)
        masks += terms.conjuncts(number.valid)
        if call.name in ("min", "max"):
            return self._extreme(call, narrow(number), masks)
        if call.name in _SPREADS:
            return self._spread(call, number, masks)
        if number.type.is_exact:
            terms_summed = terms.cells(self._summed)
            bounds = min(number.bounds[0], 0) * terms_summed, max(number.bounds[1], 0) * terms_summed
            total = self._summer.exact_sum(number.value, masks, number.magnitude)
        else:
            bounds, total = (0, 0), self._summer.sum(number.value, masks)
        if call.name in ("avg", "mean"):
            divisor = apply(Op.MUL, self._summer.count(masks), const(10**number.type.scale))
            return Numeric(call.type, apply(Op.DIV, total, divisor), self._reached(masks))
        return Numeric(call.type, total, self._reached(masks), bounds)

    def _reached(self, masks: Sequence[Term]) -> Term:
        """Whether a group that exists has a row that passes these masks."""
        return TRUE if self._grouped and set(masks) == set(self._masks) else self._summer.any(masks)

    def _count(self, call: e.AggregateCall, masks: Sequence[Term]) -> Numeric:
        return narrow(Numeric(call.type, self._summer.count(masks), TRUE, (0, terms.cells(self._summed))))

    def _extreme(self, call: e.AggregateCall, number: Numeric, masks: Sequence[Term]) -> Numeric:
        inner = [mask for mask in masks if not set(mask.axes) <= set(self.kept)]
        identity = const(-np.inf if call.name == "max" else np.nan)
        reduction: Reduction = "max" if call.name == "max" else "min"
        value = steps.reduce(reduction, select(all_of(inner), number.value, identity), self.kept)
        self._planner.note(value, reduction, number.value, inner, self._summed)
        return Numeric(call.type, value, self._reached(masks), number.bounds)

    def _is_moderate(self, value: Term) -> bool:
        if not (isinstance(value, Read) and isinstance(value.step, Load)):
            return False
        self._planner.inspect(value)
        return value.step.tensor.finite and value.step.tensor.magnitudes[1] < 1e100

    def _spread(self, call: e.AggregateCall, number: Numeric, masks: Sequence[Term]) -> Numeric:
        """Two passes: the mean, then the squares about it."""
        count = self._summer.count(masks)
        deviation = apply(Op.SUB, number.value, apply(Op.DIV, self._summer.sum(number.value, masks), count))
        squares = self._summer.sum(apply(Op.MUL, deviation, deviation), masks)
        freedom = apply(Op.ADD, count, const(-_SPREADS[call.name]))
        valid, variance = apply(Op.LT, const(0), freedom), apply(Op.DIV, squares, freedom)
        if not self._is_moderate(number.value):  # DuckDB raises an error for a variance that is not finite
            self._evaluator.guard(all_of([self._summer.any(masks), apply(Op.NOT, apply(Op.IS_FINITE, squares))]))
        return Numeric(call.type, apply(Op.SQRT, variance) if call.name.startswith("stddev") else variance, valid)
