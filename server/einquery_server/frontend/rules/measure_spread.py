"""Variance, covariance, correlation and regression, from sums of products about the mean.

The mean of equal values can be off by a rounding. DuckDB still gives them a variance of exactly 0, and queries test
for that, so each way of summing here gives exactly 0 too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einquery_kernels.formula import Op
from einquery_server.frontend import steps, terms
from einquery_server.frontend.frame import Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rules.sum_products import Summer, spans_join
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.terms import FALSE, TRUE, Apply, Read, Term, all_of, apply, const, select
from einquery_server.runtime.steps import Load

OF_ONE = {"var_pop", "var_samp", "variance", "stddev_pop", "stddev_samp", "stddev"}
OF_TWO = {"covar_pop", "covar_samp", "corr", "regr_slope", "regr_intercept", "regr_r2"}
OF_TWO |= {"regr_avgx", "regr_avgy", "regr_sxx", "regr_syy", "regr_sxy"}
_ROUNDING = 2.0**-30  # no mean of equal values is off by this share of itself
_CANCELLED = 1e-4  # a difference under this share of its terms has lost too many digits
_CROWDED = 32  # in groups of fewer rows, that is too likely


def measure_spread(
    planner: Planner,
    summer: Summer,
    call: e.AggregateCall,
    values: Sequence[Term],
    masks: Sequence[Term],
    guard: Callable[[Term], None],
    rows_a_group: float,
) -> Numeric:
    outer, inner = summer.split(masks)
    parts = [*values, *inner]
    has_gaps = inner and spans_join(all_of(parts)) and not any(map(spans_join, parts))
    moments = (_Expanded if has_gaps and rows_a_group >= _CROWDED else _Moments)(planner, summer, inner, guard)
    y, x = values[0], values[-1]
    sample = call.name in ("var_samp", "variance", "stddev_samp", "stddev", "covar_samp")
    freedom = apply(Op.ADD, moments.count, const(-sample))
    valid = [*outer, apply(Op.LT, FALSE, freedom)]
    match call.name:
        case "var_pop" | "var_samp" | "variance":
            value = apply(Op.DIV, moments.squares(x), freedom)
        case "stddev_pop" | "stddev_samp" | "stddev":
            value = apply(Op.SQRT, apply(Op.DIV, moments.squares(x), freedom))
        case "covar_pop" | "covar_samp":
            value = apply(Op.DIV, moments.products(x, y), freedom)
        case "corr":
            value = moments.correlation(x, y)
        case "regr_avgx" | "regr_avgy":
            value = moments.mean(x if call.name == "regr_avgx" else y)
        case "regr_sxx" | "regr_syy":
            value = moments.squares(x if call.name == "regr_sxx" else y)
        case "regr_sxy":
            value = moments.products(x, y)
        case "regr_slope":
            value = moments.slope(x, y)
        case "regr_intercept":
            value = apply(Op.SUB, moments.mean(y), apply(Op.MUL, moments.slope(x, y), moments.mean(x)))
            valid.append(moments.varies(x))
        case _:
            value = select(moments.varies(y), _square(moments.correlation(x, y)), TRUE)
            valid.append(moments.varies(x))
    return Numeric(call.type, steps.fit(value), steps.fit(all_of(valid)))


def uncorrected(planner: Planner, term: Term) -> Term:
    """A variance or deviation that gets an epsilon needs no exact 0. Without one, a layer norm is one kernel."""
    if isinstance(term, Read) and term.step in planner.corrected:
        return terms.read(term.step.operands[0].step, term.at)
    if isinstance(term, Apply) and term.op in (Op.SQRT, Op.DIV):
        return apply(term.op, uncorrected(planner, term.args[0]), *term.args[1:])
    return term


class _Moments:
    """Two passes over the cells that pass the masks: the means, then the products about them."""

    def __init__(self, planner: Planner, summer: Summer, masks: Sequence[Term], guard: Callable[[Term], None]) -> None:
        self._planner, self._summer, self._masks, self._guard = planner, summer, masks, guard
        self._squared: dict[Term, Term] = {}
        self.count = summer.count(masks)

    def mean(self, value: Term) -> Term:
        return apply(Op.DIV, self._sum(value), self.count)

    def squares(self, value: Term) -> Term:
        if value not in self._squared:
            self._squared[value] = self._squares(value)
        return self._squared[value]

    def varies(self, value: Term) -> Term:
        return apply(Op.LT, FALSE, self.squares(value))

    def products(self, x: Term, y: Term) -> Term:
        return select(all_of([self.varies(x), self.varies(y)]), self._products(x, y), FALSE)

    def slope(self, x: Term, y: Term) -> Term:
        return apply(Op.DIV, self.products(x, y), self.squares(x))

    def correlation(self, x: Term, y: Term) -> Term:
        norms = (apply(Op.SQRT, self.squares(value)) for value in (x, y))
        return apply(Op.DIV, self.products(x, y), apply(Op.MUL, *norms))

    def centred(self, value: Term) -> Term:
        return apply(Op.SUB, value, self.mean(value))

    def _sum(self, term: Term) -> Term:
        return self._summer.sum(term, self._masks)

    def _products(self, x: Term, y: Term) -> Term:
        return self._sum(apply(Op.MUL, self.centred(x), self.centred(y)))

    def _squares(self, value: Term) -> Term:
        """A sum that is small enough to be all rounding is taken again, about a corrected mean."""
        rough = steps.fresh(self._products(value, value))
        self._require_finite(value, rough)
        error = apply(Op.MUL, _square(apply(Op.MUL, self.mean(value), const(_ROUNDING))), self.count)
        doubt = all_of([apply(Op.LT, FALSE, rough), apply(Op.LE, rough, error)])
        exact = steps.either(rough, doubt, lambda: self._sum(_square(self.centred(self.centred(value)))))
        self._planner.corrected.add(exact.step)
        return exact

    def _require_finite(self, value: Term, squares: Term) -> None:
        """DuckDB raises an error for a variance that is not."""
        if isinstance(value, Read) and isinstance(value.step, Load):
            self._planner.inspect(value)
            if value.step.source.finite and value.step.source.magnitudes[1] < 1e100:
                return
        self._guard(all_of([self._summer.any(self._masks), apply(Op.NOT, apply(Op.IS_FINITE, squares))]))


class _Expanded(_Moments):
    """Over a join with gaps, each pair of series has means of its own, so products about those are no contraction.

    Products about each series' overall mean are one, and `sum(x * y) - sum(x) * sum(y) / n` corrects them.
    """

    def _near_centre(self, value: Term) -> Term:
        own = [mask for mask in self._masks if set(mask.axes) <= set(value.axes)]
        series = _Moments(self._planner, self._summer, own, self._guard)
        return steps.store(series.centred(series.centred(value)))

    def _products(self, x: Term, y: Term) -> Term:
        x, y = self._near_centre(x), self._near_centre(y)
        return steps.store(apply(Op.SUB, self._sum(apply(Op.MUL, x, y)), apply(Op.MUL, self._sum(x), self.mean(y))))

    def _squares(self, value: Term) -> Term:
        squares, several = self._products(value, value), apply(Op.LT, TRUE, self.count)
        self._require_finite(value, squares)
        least = apply(Op.MUL, self._sum(_square(self._near_centre(value))), const(_CANCELLED))
        self._guard(all_of([several, apply(Op.LT, squares, least)]))
        return select(several, squares, FALSE)


def _square(term: Term) -> Term:
    return apply(Op.MUL, term, term)
