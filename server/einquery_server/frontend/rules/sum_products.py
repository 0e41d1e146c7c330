"""Sum a term over some axes: as contractions where it is a product over a join, else in one fused pass.

A contraction fills masked cells with zero, and adds and multiplies in another order than SQL does. Neither changes
a finite result by more than rounding. A result that is not finite may have been changed, so it is computed again
with care.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend import steps, terms
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.frame import EXACT_IN_FLOAT64
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rules.fuse_attention import attend, prefix_lengths
from einquery_server.frontend.rules.order_pairs import contract_all
from einquery_server.frontend.terms import (
    FALSE,
    TRUE,
    Apply,
    Axis,
    Const,
    Read,
    Term,
    all_of,
    apply,
    const,
    is_op,
    select,
)
from einquery_server.frontend.views import host_cells, is_on_host
from einquery_server.runtime.steps import BOOL, FLOAT64, INT64, Load
from einquery_server.tensor.handle import Tensor

_MASKS_ON_HOST = 1 << 22  # up to this many cells, planning works out which groups exist
_MOST_ADDENDS = 8
_FLOAT_EXPONENTS = 120  # a FLOAT product within 2 to the plus or minus this neither overflows nor underflows


@dataclass(frozen=True)
class Product:
    coefficient: float = 1
    factors: tuple[Term, ...] = ()
    masks: tuple[Term, ...] = ()
    rounded: bool = False  # DuckDB rounds it to FLOAT on the way

    def times(self, other: Product) -> Product:
        factors, masks = self.factors + other.factors, self.masks + other.masks
        return Product(self.coefficient * other.coefficient, factors, masks, self.rounded or other.rounded)


class Summer:
    """Sums over the `summed` axes, for each cell of the `kept` ones."""

    def __init__(self, planner: Planner, kept: Sequence[Axis], summed: Sequence[Axis]) -> None:
        self._planner = planner
        self._kept, self._summed = tuple(kept), tuple(summed)
        self._counts: dict[frozenset[Term], Term] = {}
        self._sums: dict[tuple[Term, frozenset[Term]], Term] = {}

    def count(self, masks: Sequence[Term]) -> Term:
        """How many cells pass the masks."""
        outer, inner = self.split(masks)
        if frozenset(inner) not in self._counts:
            self._counts[frozenset(inner)] = self.exact_sum(TRUE, inner, 1)
        return select(all_of(outer), self._counts[frozenset(inner)], FALSE)

    def any(self, masks: Sequence[Term]) -> Term:
        """Whether any cell passes the masks."""
        outer, inner = self.split(masks)
        axes = terms.union(mask.axes for mask in inner)
        if not inner:
            return all_of(outer)
        along = [axis for axis in axes if axis in self._summed]
        if (
            len(inner) == len(along) == 1
            and not is_on_host(inner[0])
            and (prefix := prefix_lengths(self._planner, inner[0], along[0]))
        ):
            return all_of([*outer, _known(prefix[1] > 0, prefix[0])])
        if all(map(is_on_host, inner)) and (len(inner) == 1 or terms.cells(axes) <= _MASKS_ON_HOST):
            passes = reduce(np.logical_and, (host_cells(mask, axes) for mask in inner))
            found = np.asarray(passes.any(tuple(n for n, axis in enumerate(axes) if axis in self._summed)))
            own = [axis for axis in axes if axis in self._kept]
            return all_of([*outer, _known(found, own)])
        return all_of([*outer, apply(Op.LT, FALSE, self.count(inner))])

    def sum(self, term: Term, masks: Sequence[Term]) -> Term:
        """The float64 sum over the cells that pass. Where none does, it may be anything."""
        _, inner = self.split(masks)
        if (key := (term, frozenset(inner))) not in self._sums:
            fused = attend(self._planner, term, inner, self._summed)
            self._sums[key] = fused or self._float_sum(term, inner)
            self._planner.note(self._sums[key], "sum", term, inner, self._summed)
        return self._sums[key]

    def exact_sum(self, term: Term, masks: Sequence[Term], magnitude: int) -> Term:
        """The sum of integers that are at most `magnitude` in size."""
        _, masks = self.split(masks)
        bound = magnitude * terms.cells(self._summed)
        if bound >= 2**63:
            raise Declined("its sum of integers might not fit in 64 bits; cast the values to DOUBLE")
        if bound > EXACT_IN_FLOAT64:  # nothing may pass through a float, so each factor is an operand
            operands = [steps.store(f, None if isinstance(f, Read) else INT64) for f in _integer_factors(term)]
            operands += [steps.store(mask, BOOL) for mask in masks]
            return self._contract(operands, INT64, bound, self._summed)
        product = Product(1, tuple(_integer_factors(term, only_joins=True)), tuple(masks))
        groups = _operands(product)
        if len(groups) < 2:
            return self._fused(term, masks)
        reduced = [steps.reduce("sum", group, self._needed(n, groups)) for n, group in enumerate(groups)]
        stored = [
            steps.store(t, None if t.is_truth or (isinstance(t, Read) and t.step.dtype.kind in "iu") else INT64)
            for t in reduced
        ]
        return self._repeated(self._contract(stored, INT64, bound), groups)

    def _float_sum(self, term: Term, masks: list[Term]) -> Term:
        products = [replace(p, masks=(*p.masks, *masks)) for p in _products(term)]
        operands = [_operands(product) for product in products]
        if all(len(groups) < 2 for groups in operands) and (len(products) == 1 or not spans_join(term)):
            return self._fused(term, masks)
        risks = [risk for product in products if product.rounded for risk in _float_range_risks(product)]
        if TRUE in risks:
            return self._fused(term, masks)
        total = reduce(lambda a, b: apply(Op.ADD, a, b), map(self._contracted, products, operands))
        first = products[0]
        simple = len(products) == 1 and len(first.factors) == len(operands[0]) == 2 and not risks
        if simple and not first.masks and all(self._needs_every_axis(n, operands[0]) for n in range(2)):
            return total
        fast = steps.fresh(total)
        doubts = [apply(Op.NOT, apply(Op.IS_FINITE, fast)), *risks]
        unless = reduce(lambda a, b: apply(Op.OR, a, b), (steps.reduce("max", doubt, ()) for doubt in doubts))
        if simple:
            return steps.either(fast, unless, lambda: self._counting_infinities(first))
        return steps.either(fast, unless, lambda: self._fused(term, masks))

    def _fused(self, term: Term, masks: Sequence[Term]) -> Term:
        masked = zero_filled(term, masks)
        return self._repeated(steps.reduce("sum", masked, self._kept), [masked])

    def _contracted(self, product: Product, groups: list[Term]) -> Term:
        reduced = [steps.reduce("sum", group, self._needed(n, groups)) for n, group in enumerate(groups)]
        total = reduced[0] if len(groups) == 1 else self._contract([steps.store(t) for t in reduced], FLOAT64)
        return apply(Op.MUL, self._repeated(total, groups), const(product.coefficient))

    def _counting_infinities(self, product: Product) -> Term:
        """A masked product of two factors, exactly as IEEE sums it, from contractions of finite values alone."""

        def total(first: Term, second: Term) -> Term:
            part = Product(1, (first, second), product.masks)
            return self._contracted(part, _operands(part))

        a, b = product.factors
        finite_a, finite_b = (apply(Op.IS_FINITE, x) for x in (a, b))
        sign_a, sign_b = (
            apply(Op.SUB, apply(Op.LT, apply(Op.NEG, x), FALSE), apply(Op.LT, x, FALSE)) for x in (a, b)
        )  # 0 for NaN
        ordinary = total(select(finite_a, a, FALSE), select(finite_b, b, FALSE))
        unusual = apply(
            Op.ADD,
            total(apply(Op.NOT, finite_a), apply(Op.EQ, b, b)),
            total(finite_a, apply(Op.NOT, finite_b)),
        )
        signed = apply(
            Op.ADD,
            total(select(finite_a, FALSE, sign_a), sign_b),
            total(select(finite_a, sign_a, FALSE), select(finite_b, FALSE, sign_b)),
        )
        # The terms that are not finite sum to an infinity only if every one of them is that infinity.
        infinite = select(
            apply(Op.EQ, apply(Op.ABS, signed), unusual), apply(Op.MUL, signed, const(np.inf)), const(np.nan)
        )
        result = select(apply(Op.EQ, unusual, FALSE), ordinary, apply(Op.ADD, ordinary, infinite))
        return apply(Op.MUL, result, const(product.coefficient))

    def _contract(self, operands: list[Read], dtype: np.dtype, bound: int = 0, summed: Sequence[Axis] = ()) -> Read:
        present = terms.union(operand.axes for operand in operands)
        if missing := [axis for axis in summed if axis not in present]:
            operands = [*operands, terms.read_tensor(Tensor.of(np.array(terms.cells(missing))), ())]
        out = [axis for axis in self._kept if axis in present]
        return contract_all(operands, out, dtype, self._planner.precision, bound)

    def _repeated(self, total: Term, parts: Sequence[Term]) -> Term:
        """An axis that nothing varies along repeats each term."""
        present = terms.union(part.axes for part in parts)
        return apply(Op.MUL, total, const(terms.cells(axis for axis in self._summed if axis not in present)))

    def _needed(self, number: int, groups: Sequence[Term]) -> tuple[Axis, ...]:
        return terms.union([self._kept, *(group.axes for n, group in enumerate(groups) if n != number)])

    def _needs_every_axis(self, number: int, groups: Sequence[Term]) -> bool:
        return set(groups[number].axes) <= set(self._needed(number, groups))

    def split(self, masks: Sequence[Term]) -> tuple[list[Term], list[Term]]:
        """The masks that hold or fail for a whole group, and the rest."""
        parts = terms.conjuncts(all_of(masks))
        outer = [mask for mask in parts if set(mask.axes) <= set(self._kept)]
        return outer, [mask for mask in parts if mask not in outer]


def _known(passes: np.ndarray, axes: Sequence[Axis]) -> Term:
    return TRUE if passes.all() else terms.read_tensor(Tensor.of(passes), axes)


def spans_join(term: Term) -> bool:
    """Whether a term has more cells than anything that it reads."""
    return isinstance(term, Apply) and not any(set(source.axes) >= set(term.axes) for source in term.reads)


def _products(term: Term) -> list[Product]:
    """A term as a sum of products. Sums are spread only where they hold a product, which has been rounded anyway."""
    if isinstance(term, Const) and math.isfinite(term.value) and term.value:
        return [Product(term.value)]
    if isinstance(term, Apply) and spans_join(term):
        first, last = term.args[0], term.args[-1]
        if term.op == Op.TO_FLOAT32 and is_op(first, Op.MUL, Op.ADD, Op.SUB):
            return [replace(product, rounded=True) for product in _products(first)]
        if term.op == Op.NEG:
            return [product.times(Product(-1)) for product in _products(first)]
        if term.op == Op.SELECT and last is FALSE:
            return [p.times(Product(masks=tuple(terms.conjuncts(first)))) for p in _products(term.args[1])]
        if term.op in (Op.MUL, Op.DIV):
            left = _products(first)
            right = _products(last) if term.op == Op.MUL else _products(_reciprocal(last))
            if len(left) > 1 and any(p.factors for p in right):
                left = [Product(1, (first,))]
            if len(right) > 1 and any(p.factors for p in left):
                right = [Product(1, (last,))]
            return [a.times(b) for a in left for b in right]
        if term.op in (Op.ADD, Op.SUB):
            sign = Product(1 if term.op == Op.ADD else -1)
            addends = _products(first) + ([] if last is FALSE else [p.times(sign) for p in _products(last)])
            if len(addends) <= _MOST_ADDENDS and any(len(product.factors) > 1 for product in addends):
                return addends
    return [Product(1, (term,))]


def _reciprocal(term: Term) -> Term:
    return const(1 / term.value) if isinstance(term, Const) and term.value else apply(Op.DIV, TRUE, term)


def _integer_factors(term: Term, only_joins: bool = False) -> list[Term]:
    if is_op(term, Op.MUL) and (spans_join(term) or not only_joins):
        return [factor for arg in term.args for factor in _integer_factors(arg, only_joins)]
    return [] if term is TRUE and only_joins else [term]


def _operands(product: Product) -> list[Term]:
    """The factors and masks, multiplied into as few tensors as need no more cells than they have already."""
    parts = (*product.factors, *product.masks)
    spans: list[frozenset[Axis]] = []
    for span in sorted((frozenset(part.axes) for part in parts), key=len, reverse=True):
        if not any(span <= other for other in spans):
            spans.append(span)
    factors: dict[frozenset[Axis], Term] = dict.fromkeys(spans, TRUE)
    for factor in product.factors:
        home = min((span for span in spans if span >= set(factor.axes)), key=terms.cells)
        factors[home] = apply(Op.MUL, factors[home], factor)
    return [zero_filled(factors[span], [m for m in product.masks if span >= set(m.axes)]) for span in spans] or [TRUE]


def zero_filled(term: Term, masks: Sequence[Term]) -> Term:
    """The term where the masks pass, and 0 elsewhere."""
    if term is TRUE:
        return all_of(masks)
    if isinstance(term, Read) and isinstance(term.step, Load):
        already = [terms.read_tensor(mask, term.at) for mask in term.step.source.zero_outside]
        masks = [mask for mask in masks if mask not in already]
    return select(all_of(masks), term, FALSE)


def _float_range_risks(product: Product) -> list[Term]:
    """Conditions under which a FLOAT product might overflow or underflow, and so differ from the unrounded one."""
    spare = _FLOAT_EXPONENTS - abs(math.log2(abs(product.coefficient) or 2.0**-1000))
    unknown = []
    for factor in product.factors:
        if isinstance(factor, Read) and isinstance(factor.step, Load):
            spare -= max(abs(math.log2(size)) for size in factor.step.source.magnitudes)
        else:
            unknown.append(factor)
    if spare <= 0:
        return [TRUE]
    limit = 2 ** (spare / max(len(unknown), 1))
    sizes = [apply(Op.ABS, factor) for factor in unknown]
    outside = [apply(Op.OR, apply(Op.LT, const(limit), size), apply(Op.LT, size, const(1 / limit))) for size in sizes]
    return [all_of([far, apply(Op.LT, FALSE, size)]) for far, size in zip(outside, sizes, strict=True)]
