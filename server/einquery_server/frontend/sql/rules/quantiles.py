"""`median`, `quantile_cont` and `quantile_disc`, with DuckDB's own arithmetic for the rank and between two values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Numeric, Vector
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import Axis, cells
from einquery_server.graph.declined import Declined
from einquery_server.graph.distances import element_axis
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import compact, fit
from einquery_server.graph.ordering import nth_least
from einquery_server.graph.rounding import fused_multiply_add
from einquery_server.graph.terms import FALSE, FLOAT32, FLOAT64, TRUE, Read, Term, all_of, apply, const, select

QUANTILES = {"median", "quantile_cont", "quantile_disc"}
_MOST_PLACES = 6  # of a decimal fraction, so that its product with a count is exact


class _Fractions(NamedTuple):
    numerators: list[float]
    denominator: int  # a power of ten for decimals, and otherwise 1
    descending: bool

    @classmethod
    def of(cls, call: e.AggregateCall) -> _Fractions:
        """The binder has worked them out, and has made `ORDER BY ... DESC` and negative fractions into one flag."""
        bound = orjson.loads(call.bound or "{}")
        values = [fraction.get("value") for fraction in bound.get("quantiles", ())]
        kind: Any = bound["quantiles"][0]["type"] if values else {"id": ""}
        places = kind["type_info"].get("scale", 0) if kind["id"] == "DECIMAL" else 0
        is_plain = values and all(isinstance(value, int | float) for value in values)
        if not is_plain or places > (_MOST_PLACES if call.name == "quantile_disc" else 15):
            raise Declined("a quantile's fraction has too many digits; cast it to DOUBLE")
        return cls(np.array(values, "f4" if kind["id"] == "FLOAT" else "f8").tolist(), 10**places, bound["desc"])

    def term(self, divisor: int, along: Axis | None) -> Term:
        quotients = np.array(self.numerators) / divisor
        return constant(quotients, [along]) if along else const(quotients[0])


def check_quantile(call: e.AggregateCall, slides: bool) -> None:
    """Decline what no data would make routable, before any is loaded."""
    _Fractions.of(call)
    source, result = call.args[0].type, call.type.element or call.type
    if source.element or (call.type.element and (slides or not call.type.is_vector)):
        raise Declined(f"this {call.name} gives a list, which DuckDB makes; write a call for each fraction")
    if call.name != "quantile_disc" and not (result.is_float or 0 < result.width <= 18):
        raise Declined(f"{call.name} of {source.sql} runs in DuckDB; cast it to DOUBLE, or use quantile_disc")


def quantile(sums: Sums, call: e.AggregateCall, number: Numeric, masks: Sequence[Term], valid: Term) -> Column:
    """`valid` says where some row passes the masks."""
    fractions = _Fractions.of(call)
    along = element_axis(len(fractions.numerators)) if call.type.element else None
    result = _quantile(sums, replace(call, type=call.type.element or call.type), number, masks, fractions, along)
    return Vector(call.type, result, along, valid) if along else replace(result, valid=valid)


def _quantile(
    sums: Sums, call: e.AggregateCall, number: Numeric, masks: Sequence[Term], fractions: _Fractions, along: Axis | None
) -> Numeric:
    count = sums.count(masks)
    narrowing = Narrowing(sums.planner, sums.split(masks)[1], sums.summed, cells((*sums.kept, *sums.summed)))
    values = select(all_of(narrowing.masks), narrowing(number.value), const(np.nan))  # NaN sorts last
    if not isinstance(values, Read):
        values = compact(values, FLOAT32 if number.type.id == "FLOAT" else FLOAT64)

    def pair_at(rank: Term) -> Sequence[Term]:
        if fractions.descending:
            return nth_least(values, narrowing.axes, apply(Op.SUB, apply(Op.ADD, count, const(-2)), rank))[::-1]
        return nth_least(values, narrowing.axes, rank)

    if call.name == "quantile_disc":
        value = pair_at(_discrete_rank(fractions.term(1, along), fractions.denominator, count))[0]
        value = value if number.dictionary is None else select(apply(Op.IS_FINITE, value), value, FALSE)
        return replace(number, value=value, valid=TRUE, origin=None)
    place = apply(Op.MUL, apply(Op.ADD, count, const(-1)), fractions.term(fractions.denominator, along))
    (low, high), share = pair_at(apply(Op.FLOOR, place)), apply(Op.SUB, place, apply(Op.FLOOR, place))
    if call.type.id == "DOUBLE":
        between = fused_multiply_add(low, apply(Op.SUB, TRUE, share), apply(Op.MUL, high, share))
    else:
        between = fused_multiply_add(share, apply(Op.SUB, high, low), low)
    value = select(apply(Op.EQ, share, FALSE), low, between)
    if call.type.id == "DECIMAL":
        return Numeric(call.type, fit(apply(Op.TRUNC, value)), bounds=number.bounds)
    return Numeric(call.type, fit(apply(Op.TO_FLOAT32, value) if call.type.id == "FLOAT" else value))


def _discrete_rank(numerator: Term, denominator: int, count: Term) -> Term:
    """That of the first value which the fraction of all the values does not pass."""
    whole, part = apply(Op.MUL, count, const(denominator)), apply(Op.MUL, count, numerator)
    above = apply(Op.FLOOR, apply(Op.DIV, apply(Op.SUB, whole, part), const(denominator)))
    return apply(Op.ADD, apply(Op.MAX, apply(Op.SUB, count, above), TRUE), const(-1))
