"""Decide how each aggregate is computed: by contractions where it sums a product over a join, else in one pass.

A contraction fills masked cells with zero, and adds and multiplies in another order than SQL does. Neither changes
a finite result by more than rounding. A result that is not finite may have been changed, so it is computed again
with care.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.backend import Precision
from einquery_kernels.formula import EMPTY_REDUCTIONS, Op
from einquery_server.graph.axes import Axis, cells, union
from einquery_server.graph.inputs import constant, zero_filled
from einquery_server.graph.nodes import Aggregate, anywhere, contract, fallback, laid_out, reduce, store
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import (
    BOOL,
    FALSE,
    FLOAT64,
    INT64,
    TRUE,
    Node,
    Read,
    Term,
    all_of,
    apply,
    const,
    is_op,
    product_of,
    select,
    spans_join,
    total,
)
from einquery_server.passes.products import Product, float_range_risks, products_of


def choose_contractions(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if not isinstance(node, Aggregate):
            return None
        if node.op != "sum":
            return reduce(node.op, select(all_of(node.masks), node.term, const(EMPTY_REDUCTIONS[node.op])), node.axes)
        summed = _Sum(node, graph.precision)
        return summed.of_floats() if node.magnitude is None else summed.of_integers(node.magnitude * cells(node.over))

    return rewrite(graph, rule)


class _Sum:
    def __init__(self, node: Aggregate, precision: Precision) -> None:
        self._node, self._precision = node, precision

    def of_integers(self, bound: int) -> Term:
        node = self._node
        if node.dtype == INT64:  # nothing may pass through a float, so each factor is an operand
            operands = [*map(_as_integers, _integer_factors(node.term)), *(store(mask, BOOL) for mask in node.masks)]
            if repeats := [axis for axis in node.over if axis not in union(operand.axes for operand in operands)]:
                operands.append(constant(np.array(cells(repeats)), ()))
            return self._contract(operands, INT64, bound)
        groups = Product(1, tuple(_integer_factors(node.term, only_joins=True)), node.masks).operands()
        if len(groups) < 2:
            return self._in_one_pass()
        return self._repeated(self._contract([*map(_as_integers, self._summed_alone(groups))], INT64, bound), groups)

    def of_floats(self) -> Term:
        node = self._node
        products = [replace(p, masks=(*p.masks, *node.masks)) for p in products_of(node.term)]
        operands = [product.operands() for product in products]
        if all(len(groups) < 2 for groups in operands) and (len(products) == 1 or not spans_join(node.term)):
            return self._in_one_pass()
        risks = [risk for product in products if product.rounded for risk in float_range_risks(product)]
        if TRUE in risks:
            return self._in_one_pass()
        first, result = products[0], total(map(self._contracted, products, operands))
        if first.coefficient <= 0 or first.parameters:  # a sum starts from +0, and so is never -0
            result = apply(Op.ADD, result, FALSE)
        simple = len(products) == 1 and len(first.factors) == len(operands[0]) == 2
        if simple and not first.masks and self._summed_alone(operands[0]) == operands[0]:
            return fallback(result, _any(risks), self._in_one_pass()) if risks else result
        fast = result if isinstance(result, Read) else laid_out(result, result.axes, FLOAT64)
        careful = (
            self._counting_infinities(first) if simple and not (risks or first.parameters) else self._in_one_pass()
        )
        return fallback(fast, _any([apply(Op.NOT, apply(Op.IS_FINITE, fast)), *risks]), careful)

    def _in_one_pass(self) -> Term:
        masked = zero_filled(self._node.term, self._node.masks)
        summed = reduce("sum", masked, self._node.axes)
        return self._repeated(summed if summed is not masked else apply(Op.ADD, masked, FALSE), [masked])

    def _contracted(self, product: Product, groups: list[Term]) -> Term:
        reduced = self._summed_alone(groups)
        result = reduced[0] if len(groups) == 1 else self._contract([store(term) for term in reduced], FLOAT64)
        scale = product_of([const(product.coefficient), *product.parameters])
        return apply(Op.MUL, self._repeated(result, groups), scale)

    def _counting_infinities(self, product: Product) -> Term:
        """A masked product of two factors, exactly as IEEE sums it, from contractions of finite values alone."""

        def summed(first: Term, second: Term) -> Term:
            part = Product(1, (first, second), product.masks)
            return self._contracted(part, part.operands())

        a, b = product.factors
        finite_a, finite_b = (apply(Op.IS_FINITE, x) for x in (a, b))
        # Each sign is 0 for NaN.
        sign_a, sign_b = (apply(Op.SUB, apply(Op.LT, apply(Op.NEG, x), FALSE), apply(Op.LT, x, FALSE)) for x in (a, b))
        ordinary = summed(select(finite_a, a, FALSE), select(finite_b, b, FALSE))
        unusual = total(
            [summed(apply(Op.NOT, finite_a), apply(Op.EQ, b, b)), summed(finite_a, apply(Op.NOT, finite_b))]
        )
        signed = apply(
            Op.ADD,
            summed(select(finite_a, FALSE, sign_a), sign_b),
            summed(select(finite_a, sign_a, FALSE), select(finite_b, FALSE, sign_b)),
        )
        # The terms that are not finite sum to an infinity only if every one of them is that infinity.
        infinite = select(
            apply(Op.EQ, apply(Op.ABS, signed), unusual), apply(Op.MUL, signed, const(np.inf)), const(np.nan)
        )
        result = select(apply(Op.EQ, unusual, FALSE), ordinary, apply(Op.ADD, ordinary, infinite))
        return apply(Op.ADD, apply(Op.MUL, result, const(product.coefficient)), FALSE)

    def _contract(self, operands: Sequence[Term], dtype: np.dtype, bound: int = 0) -> Read:
        present = union(operand.axes for operand in operands)
        return contract(operands, [a for a in self._node.axes if a in present], dtype, self._precision, bound)

    def _repeated(self, result: Term, parts: Sequence[Term]) -> Term:
        """An axis that nothing varies along repeats each term."""
        present = union(part.axes for part in parts)
        return apply(Op.MUL, result, const(cells(axis for axis in self._node.over if axis not in present)))

    def _summed_alone(self, groups: Sequence[Term]) -> list[Term]:
        """Each operand, summed over the axes that no other has."""

        def needed(number: int) -> tuple[Axis, ...]:
            return union([self._node.axes, *(group.axes for n, group in enumerate(groups) if n != number)])

        return [reduce("sum", group, needed(number)) for number, group in enumerate(groups)]


def _any(conditions: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(apply, Op.OR), map(anywhere, conditions))


def _as_integers(term: Term) -> Read:
    return store(term, None if term.is_truth or (isinstance(term, Read) and term.node.dtype.kind in "iu") else INT64)


def _integer_factors(term: Term, only_joins: bool = False) -> list[Term]:
    if is_op(term, Op.MUL) and (spans_join(term) or not only_joins):
        return [factor for arg in term.args for factor in _integer_factors(arg, only_joins)]
    return [] if term is TRUE and only_joins else [term]
