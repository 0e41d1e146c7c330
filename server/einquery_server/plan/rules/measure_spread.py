"""Variance, covariance, correlation and regression, in two passes: the means, then the products about them.

The mean of equal values can be off by a rounding. DuckDB still gives them a variance of exactly 0, and queries test
for that. So a sum of squares that is small enough to be all rounding is computed again, about a corrected mean.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einquery_kernels.formula import Op
from einquery_server.execute.program import Load
from einquery_server.plan import steps, terms
from einquery_server.plan.frame import Numeric
from einquery_server.plan.planner import Planner
from einquery_server.plan.rules.sum_products import Summer
from einquery_server.plan.sql import expressions as e
from einquery_server.plan.terms import FALSE, TRUE, Read, Term, all_of, apply, const, is_op, select

OF_ONE = {"var_pop", "var_samp", "variance", "stddev_pop", "stddev_samp", "stddev"}
OF_TWO = {"covar_pop", "covar_samp", "corr", "regr_slope", "regr_intercept", "regr_r2"}
OF_TWO |= {"regr_avgx", "regr_avgy", "regr_sxx", "regr_syy", "regr_sxy"}
_ROUNDING = 2.0**-30  # no mean of equal values is off by this share of itself


class Spread:
    """Statistics of the cells that pass some masks."""

    def __init__(self, planner: Planner, summer: Summer, masks: Sequence[Term], guard: Callable[[Term], None]) -> None:
        self._planner, self._summer, self._masks, self._guard = planner, summer, masks, guard
        self._outer, inner = summer.split(masks)
        self._count = summer.count(inner)  # so that a mean varies along no more axes than it must
        self._squared: dict[Term, Term] = {}

    def measure(self, call: e.AggregateCall, values: Sequence[Term]) -> Numeric:
        y, x = values[0], values[-1]
        sample = call.name in ("var_samp", "variance", "stddev_samp", "stddev", "covar_samp")
        freedom = apply(Op.ADD, self._count, const(-sample))
        valid = all_of([*self._outer, apply(Op.LT, FALSE, freedom)])
        match call.name:
            case "var_pop" | "var_samp" | "variance":
                value = apply(Op.DIV, self._squares(x), freedom)
            case "stddev_pop" | "stddev_samp" | "stddev":
                value = apply(Op.SQRT, apply(Op.DIV, self._squares(x), freedom))
            case "covar_pop" | "covar_samp":
                value = apply(Op.DIV, self._products(x, y), freedom)
            case "corr":
                value = self._correlation(x, y)
            case "regr_avgx" | "regr_avgy":
                value = self._mean(x if call.name == "regr_avgx" else y)
            case "regr_sxx" | "regr_syy":
                value = self._squares(x if call.name == "regr_sxx" else y)
            case "regr_sxy":
                value = self._products(x, y)
            case "regr_slope":
                value = self._slope(x, y)
            case "regr_intercept":
                value = apply(Op.SUB, self._mean(y), apply(Op.MUL, self._slope(x, y), self._mean(x)))
                valid = all_of([valid, self._varies(x)])
            case _:
                value = select(self._varies(y), apply(Op.POW, self._correlation(x, y), const(2)), TRUE)
                valid = all_of([valid, self._varies(x)])
        return Numeric(call.type, steps.fit(value), valid)

    def _mean(self, value: Term) -> Term:
        return apply(Op.DIV, self._summer.sum(value, self._masks), self._count)

    def _deviation(self, value: Term) -> Term:
        return apply(Op.SUB, value, self._mean(value))

    def _sum_of_squares(self, value: Term) -> Term:
        return self._summer.sum(apply(Op.MUL, value, value), self._masks)

    def _squares(self, value: Term) -> Term:
        if value not in self._squared:
            deviation = self._deviation(value)
            rough = steps.fresh(self._sum_of_squares(deviation))
            if not self._is_moderate(value):  # DuckDB raises an error for a variance that is not finite
                self._guard(all_of([self._summer.any(self._masks), apply(Op.NOT, apply(Op.IS_FINITE, rough))]))
            error = apply(Op.POW, apply(Op.MUL, self._mean(value), const(_ROUNDING)), const(2))
            doubt = all_of([apply(Op.LT, FALSE, rough), apply(Op.LE, rough, apply(Op.MUL, error, self._count))])
            exact = steps.either(rough, doubt, lambda: self._sum_of_squares(self._deviation(deviation)))
            self._planner.corrected.add(exact.step)
            self._squared[value] = exact
        return self._squared[value]

    def _varies(self, value: Term) -> Term:
        return apply(Op.LT, FALSE, self._squares(value))

    def _products(self, x: Term, y: Term) -> Term:
        total = self._summer.sum(apply(Op.MUL, self._deviation(x), self._deviation(y)), self._masks)
        return select(all_of([self._varies(x), self._varies(y)]), total, FALSE)

    def _slope(self, x: Term, y: Term) -> Term:
        return apply(Op.DIV, self._products(x, y), self._squares(x))

    def _correlation(self, x: Term, y: Term) -> Term:
        norms = (apply(Op.SQRT, self._squares(value)) for value in (x, y))
        return apply(Op.DIV, self._products(x, y), apply(Op.MUL, *norms))

    def _is_moderate(self, value: Term) -> bool:
        if not (isinstance(value, Read) and isinstance(value.step, Load)):
            return False
        self._planner.inspect(value)
        return value.step.tensor.finite and value.step.tensor.magnitudes[1] < 1e100


def uncorrected(planner: Planner, term: Term) -> Term:
    """A variance or deviation that gets an epsilon needs no exact 0. Without one, a layer norm is one kernel."""
    if isinstance(term, Read) and term.step in planner.corrected:
        return terms.read(term.step.operands[0].step, term.at)
    if isinstance(term, terms.Apply) and is_op(term, Op.SQRT, Op.DIV):
        return apply(term.op, uncorrected(planner, term.args[0]), *term.args[1:])
    return term
