"""Variance, covariance, correlation, regression, skewness and kurtosis, from sums of products about the mean.

The mean of equal values can be off by a rounding. DuckDB still gives them a variance of exactly 0, and queries test
for that, so each way of summing here gives exactly 0 too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Numeric
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.frontend.sql.rules.window_frames import FrameSums
from einquery_server.graph.gradients import is_tracked
from einquery_server.graph.inputs import cells_of
from einquery_server.graph.nodes import fallback, fit, store
from einquery_server.graph.terms import FALSE, TRUE, Term, all_of, apply, const, select, spans_join

OF_ONE = {"var_pop", "var_samp", "variance", "stddev_pop", "stddev_samp", "stddev"}
OF_TWO = {"covar_pop", "covar_samp", "corr", "regr_slope", "regr_intercept", "regr_r2"}
OF_TWO |= {"regr_avgx", "regr_avgy", "regr_sxx", "regr_syy", "regr_sxy"}
OF_SHAPE = {"skewness": 3, "kurtosis": 4, "kurtosis_pop": 2}  # with the fewest rows that each needs
Guard = Callable[[Term, Term | None], None]
_ROUNDING = 2.0**-30  # no mean of equal values is off by this share of itself
_CANCELLED = 1e-4  # a difference under this share of its terms has lost too many digits
_TINY = 2.0**-900  # in a sum of squares under this, some may have underflowed
_SAFE_EXPONENT = 300  # differences of values within 2 to the plus or minus this have ordinary squares
_FOURTH_POWERS = 2.0**400  # values whose squares are within this, or its inverse, have ordinary ones
_CROWDED = 32  # in groups of fewer rows, that is too likely


def measure_spread(
    sums: Sums,
    call: e.AggregateCall,
    values: Sequence[Term],
    masks: Sequence[Term],
    guard: Guard,
    rows_a_group: float,
) -> Numeric:
    outer, inner = sums.split(masks)
    parts = [*values, *inner]
    has_gaps = inner and spans_join(all_of(parts)) and not any(map(spans_join, parts))
    kind = _Framed if isinstance(sums, FrameSums) else _Expanded if has_gaps and rows_a_group >= _CROWDED else _Moments
    moments = kind(sums, inner, guard)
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
    return Numeric(call.type, fit(value), fit(all_of(valid)))


def measure_shape(sums: Sums, call: e.AggregateCall, value: Term, masks: Sequence[Term], guard: Guard) -> Numeric:
    outer, inner = sums.split(masks)
    moments = _Moments(sums, inner, guard)
    count, centred, variance = (
        moments.count,
        moments.centred(value),
        apply(Op.DIV, moments.squares(value), moments.count),
    )

    def less(number: int) -> Term:
        return apply(Op.ADD, count, const(-number))

    def standardised(factor: Term, scale: Term) -> Term:
        powers = sums.sum(apply(Op.MUL, _square(centred), factor), inner, written=False)
        return apply(Op.DIV, apply(Op.DIV, powers, count), apply(Op.MUL, variance, scale))

    if call.name == "skewness":
        correction = apply(Op.DIV, apply(Op.SQRT, apply(Op.MUL, count, less(1))), less(2))
        result = apply(Op.MUL, standardised(centred, apply(Op.SQRT, variance)), correction)
    else:
        result = apply(Op.ADD, standardised(_square(centred), variance), const(-3))
    if call.name == "kurtosis":
        excess = apply(Op.ADD, apply(Op.MUL, result, less(-1)), const(6))
        result = apply(Op.DIV, apply(Op.MUL, excess, less(1)), apply(Op.MUL, less(2), less(3)))
    enough = all_of([*outer, apply(Op.LE, const(OF_SHAPE[call.name]), count)])
    size = apply(Op.ADD, variance, _square(moments.mean(value)))
    is_faint = all_of([moments.varies(value), apply(Op.LT, variance, const(1 / _FOURTH_POWERS))])
    guard(all_of([enough, apply(Op.OR, is_faint, apply(Op.LT, const(_FOURTH_POWERS), size))]), None)
    return Numeric(call.type, fit(result), fit(all_of([enough, moments.varies(value)])))


class _Moments:
    """Two passes over the cells that pass the masks: the means, then the products about them."""

    _SHARES_MEANS = True  # with the query's own AVG

    def __init__(self, sums: Sums, masks: Sequence[Term], guard: Guard) -> None:
        self._sums, self._masks, self._guard = sums, masks, guard
        self._squared: dict[Term, Term] = {}
        self.count = sums.count(masks)

    def mean(self, value: Term) -> Term:
        return apply(Op.DIV, self._sums.sum(value, self._masks, written=self._SHARES_MEANS), self.count)

    def squares(self, value: Term) -> Term:
        if value not in self._squared:
            self._squared[value] = self._squares(value)
        return self._squared[value]

    def varies(self, value: Term) -> Term:
        return apply(Op.LT, FALSE, self.squares(value))

    def products(self, x: Term, y: Term) -> Term:
        vary, rough = all_of([self.varies(x), self.varies(y)]), self._products(x, y)
        exact = select(vary, rough, FALSE)
        return fallback(rough, apply(Op.NOT, vary), exact) if is_tracked(rough) else exact  # a 0 here has a slope

    def slope(self, x: Term, y: Term) -> Term:
        return apply(Op.DIV, self.products(x, y), self.squares(x))

    def correlation(self, x: Term, y: Term) -> Term:
        norms = (apply(Op.SQRT, self.squares(value)) for value in (x, y))
        return apply(Op.DIV, self.products(x, y), apply(Op.MUL, *norms))

    def centred(self, value: Term) -> Term:
        return apply(Op.SUB, value, self.mean(value))

    def _sum(self, term: Term) -> Term:
        return self._sums.sum(term, self._masks, written=False)

    def _products(self, x: Term, y: Term) -> Term:
        return self._sum(apply(Op.MUL, self.centred(x), self.centred(y)))

    def _squares(self, value: Term) -> Term:
        """A sum that is small enough to be all rounding is taken again, about a corrected mean."""
        rough = self._products(value, value)
        self._require_in_range(value, rough)
        error = apply(Op.MUL, _square(apply(Op.MUL, self.mean(value), const(_ROUNDING))), self.count)
        doubt = all_of([apply(Op.LT, FALSE, rough), apply(Op.LE, rough, error)])
        return fallback(rough, doubt, self._sum(_square(self.centred(self.centred(value)))))

    def _require_in_range(self, value: Term, squares: Term) -> None:
        """DuckDB raises an error for a variance that is not finite, and has its own way with one that underflows."""
        if (known := cells_of(value)) and known.finite() and known.exponent() < _SAFE_EXPONENT:
            return
        exists, overflows = self._sums.any(self._masks), apply(Op.NOT, apply(Op.IS_FINITE, squares))
        unusual = all_of([exists, apply(Op.OR, overflows, apply(Op.LT, squares, const(_TINY)))])
        differ = self._sums.any([*self._masks, apply(Op.NOT, apply(Op.EQ, self.centred(value), FALSE))])
        self._guard(all_of([unusual, apply(Op.OR, overflows, differ)]), unusual)


class _Expanded(_Moments):
    """Over a join with gaps, each pair of series has means of its own, so products about those are no contraction.

    Products about each series' overall mean are one, and `sum(x * y) - sum(x) * sum(y) / n` corrects them.
    """

    _SHARES_MEANS = False

    def _near_centre(self, value: Term) -> Term:
        own = [mask for mask in self._masks if set(mask.axes) <= set(value.axes)]
        series = _Moments(self._sums, own, self._guard)
        series._SHARES_MEANS = False
        return store(series.centred(series.centred(value)))

    def _products(self, x: Term, y: Term) -> Term:
        x, y = self._near_centre(x), self._near_centre(y)
        return store(apply(Op.SUB, self._sum(apply(Op.MUL, x, y)), apply(Op.MUL, self._sum(x), self.mean(y))))

    def _squares(self, value: Term) -> Term:
        squares, several = self._products(value, value), apply(Op.LT, TRUE, self.count)
        self._require_in_range(value, squares)
        least = apply(Op.MUL, self._sum(_square(self._near_centre(value))), const(_CANCELLED))
        self._guard(all_of([several, apply(Op.LT, squares, least)]), None)
        return select(several, squares, FALSE)


class _Framed(_Moments):
    """Each row's frame has means of its own, and kernels merge the moments of the frame's parts."""

    _sums: FrameSums

    def _products(self, x: Term, y: Term) -> Term:
        return self._sums.comoment(x, y, self._masks)

    def _squares(self, value: Term) -> Term:
        if not ((known := cells_of(value)) and known.finite() and known.exponent() < _SAFE_EXPONENT):
            size, limit = apply(Op.ABS, value), 2.0**_SAFE_EXPONENT
            is_faint = all_of([apply(Op.LT, FALSE, size), apply(Op.LT, size, const(1 / limit))])
            self._guard(all_of([*self._masks, apply(Op.OR, is_faint, apply(Op.LT, const(limit), size))]), None)
        return self._products(value, value)


def _square(term: Term) -> Term:
    return apply(Op.MUL, term, term)
