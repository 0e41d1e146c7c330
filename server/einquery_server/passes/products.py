"""A term seen as a sum of products. This is no pass: several passes use it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, cells
from einquery_server.graph.inputs import Given, Input, zero_filled
from einquery_server.graph.nodes import Gather
from einquery_server.graph.terms import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Node,
    Read,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    is_op,
    spans_join,
)

_MOST_ADDENDS = 8
_FLOAT_EXPONENTS = 120  # a FLOAT product within 2 to the plus or minus this neither overflows nor underflows


@dataclass(frozen=True)
class Product:
    coefficient: float = 1
    factors: tuple[Term, ...] = ()
    masks: tuple[Term, ...] = ()
    rounded: bool = False  # DuckDB rounds it to FLOAT on the way
    parameters: tuple[Term, ...] = ()  # finite scalars, which can multiply the sum instead of its terms

    def times(self, other: Product) -> Product:
        return Product(
            self.coefficient * other.coefficient,
            self.factors + other.factors,
            self.masks + other.masks,
            self.rounded or other.rounded,
            self.parameters + other.parameters,
        )

    def operands(self) -> list[Term]:
        """The factors and masks, multiplied into as few tensors as need no more cells than they have already."""
        spans: list[frozenset[Axis]] = []
        for span in sorted((frozenset(part.axes) for part in (*self.factors, *self.masks)), key=len, reverse=True):
            if not any(span <= other for other in spans):
                spans.append(span)
        factors: dict[frozenset[Axis], Term] = dict.fromkeys(spans, TRUE)
        for factor in self.factors:
            home = min((span for span in spans if span >= set(factor.axes)), key=cells)
            factors[home] = apply(Op.MUL, factors[home], factor)
        return [zero_filled(factors[span], [m for m in self.masks if span >= set(m.axes)]) for span in spans] or [TRUE]


def is_factor(term: Term) -> bool:
    """Whether it is a parameter's number, which is always finite."""
    return isinstance(term, Read) and isinstance(term.node, Given) and not term.node.axes


def products_of(term: Term) -> list[Product]:
    """Sums are spread only where they hold a product, which has been rounded anyway."""
    if isinstance(term, Const) and math.isfinite(term.value) and term.value:
        return [Product(term.value)]
    if is_factor(term):
        return [Product(parameters=(term,))]
    if isinstance(term, Apply) and spans_join(term):
        first, last = term.args[0], term.args[-1]
        if term.op == Op.TO_FLOAT32 and is_op(first, Op.MUL, Op.ADD, Op.SUB):
            return [replace(product, rounded=True) for product in products_of(first)]
        if term.op == Op.NEG:
            return [product.times(Product(-1)) for product in products_of(first)]
        if term.op == Op.SELECT and last is FALSE:
            return [p.times(Product(masks=tuple(conjuncts(first)))) for p in products_of(term.args[1])]
        if term.op in (Op.MUL, Op.DIV):
            left, right = products_of(first), products_of(last) if term.op == Op.MUL else [_reciprocal(last)]
            if len(left) > 1 and any(p.factors for p in right):
                left = [Product(1, (first,))]
            if len(right) > 1 and any(p.factors for p in left):
                right = [Product(1, (last,))]
            whole = term.op == Op.DIV and spans_join(last)  # its reciprocal would be as large as the join
            return [Product(1, (term,))] if whole else [a.times(b) for a in left for b in right]
        if term.op in (Op.ADD, Op.SUB):
            sign = Product(1 if term.op == Op.ADD else -1)
            addends = products_of(first) + ([] if last is FALSE else [p.times(sign) for p in products_of(last)])
            if len(addends) <= _MOST_ADDENDS and any(len(product.factors) > 1 for product in addends):
                return addends
    return [Product(1, (term,))]


def _reciprocal(term: Term) -> Product:
    if isinstance(term, Const) and term.value and math.isfinite(term.value) and math.isfinite(1 / term.value):
        return Product(1 / term.value)
    return Product(1, (apply(Op.DIV, TRUE, term),))


def source_of(term: Term) -> Node | None:
    """The node that a read's cells come from, through any gathers."""
    while isinstance(term, Read) and isinstance(term.node, Gather):
        term = term.node.source
    return term.node if isinstance(term, Read) else None


def float_range_risks(product: Product) -> list[Term]:
    """Conditions under which a FLOAT product might overflow or underflow, and so differ from the unrounded one."""
    spare = _FLOAT_EXPONENTS - abs(math.log2(abs(product.coefficient) or 2.0**-1000))
    unknown = []
    for factor in (*product.factors, *product.parameters):
        if isinstance(source := source_of(factor), Input) and source.cells.is_known:
            spare -= source.cells.exponent()
        else:
            unknown.append(factor)
    if spare <= 0:
        return [TRUE]
    limit = 2 ** (spare / max(len(unknown), 1))
    sizes = [apply(Op.ABS, factor) for factor in unknown]
    outside = [apply(Op.OR, apply(Op.LT, const(limit), size), apply(Op.LT, size, const(1 / limit))) for size in sizes]
    return [all_of([far, apply(Op.LT, FALSE, size)]) for far, size in zip(outside, sizes, strict=True)]
