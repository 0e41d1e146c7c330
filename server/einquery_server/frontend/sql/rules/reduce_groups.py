"""One aggregate call, over a frame in which each group is one cell of the kept axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op, Reduction
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BOOLEAN
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Vector
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.measure_spread import OF_ONE, OF_SHAPE, OF_TWO, measure_shape, measure_spread
from einquery_server.frontend.sql.rules.move_columns import moved, null_unless
from einquery_server.frontend.sql.rules.multiply_rows import multiply_rows
from einquery_server.frontend.sql.rules.pick_rows import ARG_EXTREMES, ARG_MAX, pick_row
from einquery_server.frontend.sql.rules.picked_labels import of_labels, sortable
from einquery_server.frontend.sql.rules.quantiles import QUANTILES, quantile
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import FIRST, Axis, cells, index
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.terms import FALSE, TRUE, Substitution, Term, all_of, apply, conjuncts, const, select
from einquery_server.tensor.grid import Labels

SUMS = {"sum", "sum_no_overflow", "avg", "mean", "count_if", "countif"}
COUNTS = {"count", "count_star", "regr_count"}
EXTREMES = {"min", "max", "bool_and", "bool_or"}
PAIRED = {*OF_TWO, *ARG_EXTREMES, "regr_count"}
PICKS = {"any_value", "first", "last", "arbitrary"}
FROM_SUMS = {*SUMS, *COUNTS, *EXTREMES, *OF_ONE, *OF_TWO, *OF_SHAPE}
AGGREGATES = {*FROM_SUMS, *ARG_EXTREMES, *QUANTILES, *PICKS, "product"}
_MOST_SORTED = 1 << 16  # planning sorts the labels, which costs far more than DuckDB's one pass over them


class Groups:
    def __init__(
        self, planner: Planner, frame: Frame, kept: Sequence[Axis], may_be_empty: bool, sums: Sums | None = None
    ) -> None:
        """`may_be_empty` says that a group has a result even if no row is in it."""
        self.kept = tuple(kept)
        self._planner = planner
        self._evaluator = Evaluator(planner, frame)
        self._summed = tuple(axis for axis in frame.axes if axis not in kept)
        self._sums = sums or Sums(planner, self.kept, self._summed)
        self._masks = frame.masks
        self._may_be_empty = may_be_empty

    @property
    def frame(self) -> Frame:
        return self._evaluator.frame

    @property
    def exists(self) -> Term:
        """Whether any row is in the group."""
        return self._sums.any(self._masks)

    def aggregate(self, call: e.AggregateCall) -> Column:
        masks = [*self._masks, *(conjuncts(self._evaluator.truth(call.filter)) if call.filter else ())]
        if call.name in COUNTS:
            return self._count(call, [*masks, *counted(self._evaluator, call)])
        columns = [self._evaluator.column(arg) for arg in call.args]
        if call.name in ARG_EXTREMES:
            return self._pick(call, columns[0], sortable(self._planner, columns[1]), masks)
        if call.order:
            return self._first_in_order(call, columns[0], masks)
        is_constant = set(columns[0].axes) <= set(self.kept)
        if call.name in (*PICKS, *EXTREMES) and is_constant and self._reached(masks) is TRUE:
            return columns[0]
        if call.name in PICKS and isinstance(columns[0], Vector) and (only := self._only_row(columns[0], masks)):
            return only
        if call.name in PICKS:
            raise Declined(f"{call.name}() picks among different values; use MIN or MAX")
        if call.name in EXTREMES and isinstance(columns[0], Labelled) and not call.type.is_numeric:
            return self._extreme_label(call, columns[0], masks)
        if call.name in QUANTILES or (call.name in EXTREMES and not call.type.is_numeric):
            return self._order_statistic(call, sortable(self._planner, columns[0]), masks)
        numbers = [self._planner.numeric(column) for column in columns]
        masks += conjuncts(all_of(number.valid for number in numbers))
        if call.name in SUMS:
            return self._sum(call, numbers[0], masks)
        if call.name in ("bool_and", "bool_or"):
            return self._quantify(call, numbers[0].value, masks)
        if call.name in EXTREMES:
            reduction: Reduction = "max" if call.name == "max" else "min"
            value = self._sums.extreme(reduction, narrow(numbers[0]).value, masks)
            return Numeric(call.type, value, self._reached(masks), numbers[0].bounds)
        if call.name == "product":
            value = multiply_rows(self._sums, numbers[0].value, masks, self._evaluator.guard)
            return Numeric(call.type, value, self._reached(masks))
        if call.name in OF_SHAPE:
            return measure_shape(self._sums, call, numbers[0].value, masks, self._evaluator.guard)
        values, rows_a_group = [number.value for number in numbers], self.frame.rows / cells(self.kept)
        return measure_spread(self._sums, call, values, masks, self._evaluator.guard, rows_a_group)

    def _reached(self, masks: Sequence[Term]) -> Term:
        """Whether a group that exists has a row that passes these masks."""
        return TRUE if not self._may_be_empty and set(masks) == set(self._masks) else self._sums.any(masks)

    def _only_row(self, vector: Vector, masks: Sequence[Term]) -> Column | None:
        """The vector of a group that has at most one row, as `(SELECT emb FROM docs WHERE id = $1)` has."""
        narrowing = Narrowing(self._planner, self._sums.split(masks)[1], self._summed, np.inf)
        if cells(narrowing.axes) > 1:
            return None
        only = moved(vector, self._summed, narrowing).substitute(Substitution(dict.fromkeys(narrowing.axes, FIRST)))
        assert isinstance(only, Vector)
        return null_unless(only, self._reached(masks))

    def _pick(self, call: e.AggregateCall, picked: Column, score: Numeric, masks: Sequence[Term]) -> Numeric:
        skipped = [] if call.name.endswith("_null") else counted(self._evaluator, replace(call, args=call.args[:1]))
        masks = conjuncts(all_of([*masks, score.valid, *skipped]))
        best = pick_row(self._sums, picked, score.value, masks, call.name in ARG_MAX)
        return replace(best, valid=all_of([self._reached(masks), TRUE if skipped else best.valid]))

    def _first_in_order(self, call: e.AggregateCall, picked: Column, masks: Sequence[Term]) -> Numeric:
        """`first`, `last` or `any_value`, ordered by one key. Rows whose key is NULL count too, at their own end."""
        (ordering,), is_last = call.order, call.name == "last"
        masks = [*masks, *(counted(self._evaluator, call) if call.name == "any_value" else ())]
        key, reached = sortable(self._planner, self._evaluator.column(ordering.key)), self._reached(masks)
        if key.valid is not TRUE:
            leads = apply(Op.NOT, key.valid) if ordering.nulls_first != is_last else key.valid
            masks.append(apply(Op.OR, leads, apply(Op.NOT, self._sums.any([*masks, leads]))))
        score, largest = select(key.valid, key.value, FALSE), ordering.descending != is_last
        best = pick_row(self._sums, picked, score, conjuncts(all_of(masks)), largest)
        return replace(best, valid=all_of([reached, best.valid]))

    def _order_statistic(self, call: e.AggregateCall, number: Numeric, masks: Sequence[Term]) -> Column:
        """A quantile, or the least or greatest of picked labels."""
        masks = conjuncts(all_of([*masks, number.valid]))
        if call.name in QUANTILES:
            return quantile(self._sums, call, number, masks, self._reached(masks))
        place = self._sums.extreme("max" if call.name == "max" else "min", number.value, masks)
        return replace(number, value=select(apply(Op.IS_FINITE, place), place, FALSE), valid=self._reached(masks))

    def _sum(self, call: e.AggregateCall, number: Numeric, masks: Sequence[Term]) -> Numeric:
        if number.type.is_exact:
            terms_summed = self._sums.most
            bounds = min(number.bounds[0], 0) * terms_summed, max(number.bounds[1], 0) * terms_summed
            total = self._sums.exact_sum(number.value, masks, number.magnitude)
        else:
            bounds, total = (0, 0), self._sums.sum(number.value, masks)
        if call.name in ("avg", "mean"):
            divisor = apply(Op.MUL, self._sums.count(masks), const(10**number.type.scale))
            return Numeric(call.type, apply(Op.DIV, total, divisor), self._reached(masks))
        return Numeric(call.type, total, self._reached(masks), bounds)

    def _count(self, call: e.AggregateCall, masks: Sequence[Term]) -> Numeric:
        most = self._sums.most
        if most > call.type.range[1]:
            raise Declined(f"its {call.name} might not fit in {call.type.sql}")
        if not call.distinct:
            return narrow(Numeric(call.type, self._sums.count(masks), TRUE, (0, most)))
        own = self._distinct_along(self._evaluator.column(call.args[0]))
        others = [axis for axis in self._summed if axis not in own]
        occurs = Sums(self._planner, (*self.kept, *own), tuple(others)).any(masks)
        return Numeric(call.type, Sums(self._planner, self.kept, tuple(own)).count([occurs]), TRUE, (0, cells(own)))

    def _distinct_along(self, column: Column) -> list[Axis]:
        """The summed axes that a column varies along, if it has a value of its own for each of their cells."""
        own = [axis for axis in column.axes if axis in self._summed]
        if own and isinstance(column, Labelled) and column.is_key:
            codes = self._planner.scratch.classes(column.labels.values, column.type)[column.at.table]
            if len(np.unique(codes)) == codes.size:
                return own
        if own:
            raise Declined("COUNT(DISTINCT ...) of anything but a key runs in DuckDB; group by it first")
        return own

    def _quantify(self, call: e.AggregateCall, truth: Term, masks: Sequence[Term]) -> Numeric:
        """Whether some row is a witness, or none is a counterexample. Over a join, that is a contraction."""
        if call.name == "bool_or":
            value = self._sums.any([*masks, truth])
        else:
            value = apply(Op.NOT, self._sums.any([*masks, apply(Op.NOT, truth)]))
        return Numeric(call.type, value, self._reached(masks), (0, 1))

    def _extreme_label(self, call: e.AggregateCall, column: Labelled, masks: Sequence[Term]) -> Column:
        """The first label, in an order that has the wanted end first and NULL last."""
        if not column.is_key and len(column.labels) > _MOST_SORTED:
            raise Declined(f"{call.name} of many {column.type.sql} values runs in DuckDB; give it a CTE of its own")
        ranks = self._planner.scratch.ranks(column.labels.values, column.type, descending=call.name == "max")
        ordered = Labels(column.labels.values.take(np.unique(ranks, return_index=True)[1]))
        passing = [mask for mask in masks if set(mask.axes) & set(self._summed)]
        if column.is_key and not passing and self._reached(masks) is TRUE:
            own = [axis for axis in column.axes if axis in self.kept]
            first = ranks[column.at.table].min(tuple(n for n, axis in enumerate(column.axes) if axis not in own))
            return Labelled(call.type, ordered, index(own, first), column.name)
        place = self._sums.extreme("min", constant((ranks), [column.at]), masks)
        reached = self._reached(masks)
        return Numeric(call.type, select(apply(Op.IS_FINITE, place), place, FALSE), reached, dictionary=ordered)


def counted(evaluator: Evaluator, call: e.AggregateCall) -> list[Term]:
    """Where none of a call's arguments is NULL."""
    return [_is_known(evaluator, arg) for arg in call.args]


def _is_known(evaluator: Evaluator, arg: e.Expr) -> Term:
    column = evaluator.column(arg) if isinstance(arg, e.Ref) else None
    if isinstance(column, Numeric) and column.dictionary is not None:
        known = column.dictionary.values.is_valid().to_numpy(zero_copy_only=False)
        return all_of([column.valid, TRUE if known.all() else of_labels(known, column)])
    return evaluator.truth(e.Form(BOOLEAN, (arg,), "IS NOT NULL"))
