"""Distances between vectors as terms over ordinary sums, and finding them again in any term."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from einquery_kernels.formula import Op
from einquery_kernels.ops.search.problem import LONGEST_VECTOR, Metric
from einquery_server.graph.axes import Axis, intern
from einquery_server.graph.inputs import Given, cells_of
from einquery_server.graph.nodes import Aggregate, Stored
from einquery_server.graph.terms import (
    FLOAT64,
    TRUE,
    Apply,
    Const,
    Read,
    Term,
    apply,
    const,
    is_op,
    map_reads,
    opened,
    unrounded,
)

_FLOAT_EXPONENTS = 38  # FLOAT values within 2 to the plus or minus this have differences with ordinary squares
_SLACK = 2.0**-21, 2.0**-140  # relative and absolute: more than one operation can round by


def element_axis(length: int) -> Axis:
    """The inner axis of every vector of this length, so that a distance that is written twice is one term."""
    return intern((Axis, "element", length), Axis("element", length))


def distance(metric: Metric, rounded: bool, a: Term, b: Term, summed: Callable[[Term], Term]) -> Term:
    """`summed` adds up a term along the vectors."""
    if metric.base == Metric.SQUARED:
        a = b = apply(Op.SUB, a, b)
    base = summed(apply(Op.MUL, a, b))
    if metric.base == Metric.COSINE:
        base = _cosine(base, *(summed(apply(Op.MUL, x, x)) for x in (a, b)))
    return _finished(metric, rounded, base)


def _cosine(product: Term, first: Term, second: Term) -> Term:
    """Kept between -1 and 1 by two maxima, since a minimum would lose a NaN."""
    ratio = apply(Op.DIV, product, apply(Op.SQRT, apply(Op.MUL, first, second)))
    return apply(Op.NEG, apply(Op.MAX, apply(Op.NEG, apply(Op.MAX, ratio, const(-1))), const(-1)))


def _finished(metric: Metric, rounded: bool, base: Term) -> Term:
    def as_typed(term: Term) -> Term:
        return apply(Op.TO_FLOAT32, term) if rounded else term

    if metric == metric.base:
        return as_typed(base)
    return as_typed(
        apply(Op.SQRT, as_typed(base)) if metric == Metric.DISTANCE else apply(Op.SUB, TRUE, as_typed(base))
    )


class Measure(NamedTuple):
    """A term that is a monotonic function of one `Metric` of two vectors. It is NaN where that is."""

    metric: Metric
    rounded: bool
    score: Term  # the part of the term that is just that metric
    sides: tuple[Term, Term]
    along: Axis
    written: bool  # whether its sums must equal others of the same terms to the last bit
    steps: tuple[Apply, ...]  # from the term down to its score

    @property
    def rises(self) -> bool:
        """Whether the term rises with its score."""
        return sum(map(_falls, self.steps)) % 2 == 0

    def exact(self) -> Measure | None:
        """The same, with a score that has just the term's ties, if it has one."""
        signs = 0
        while signs < len(self.steps) and self.steps[signs].op == Op.NEG:
            signs += 1
        score = (*self.steps, self.score)[signs]
        forms = ((metric, rounded) for metric in Metric if metric.base == self.metric for rounded in (False, True))
        found = next((form for form in forms if _finished(*form, self.score) is score), None)
        return found and self._replace(metric=found[0], rounded=found[1], score=score, steps=self.steps[:signs])

    def limit(self, bound: Term, at_least: bool) -> Term:
        """A limit that the score reaches wherever the term is at least, or else at most, a bound. It may be NaN."""
        for step in self.steps:
            other = next((arg for arg in step.args if is_fixed(arg)), TRUE)
            slack = apply(Op.ADD, apply(Op.MUL, apply(Op.ABS, bound), const(_SLACK[0])), const(_SLACK[1]))
            bound = apply(Op.SUB if at_least else Op.ADD, bound, slack)
            match step.op:
                case Op.NEG:
                    bound = apply(Op.NEG, bound)
                case Op.SQRT:
                    bound = apply(Op.MUL, bound, apply(Op.ABS, bound))
                case Op.SUB:
                    bound = apply(Op.SUB, other, bound) if _falls(step) else apply(Op.ADD, bound, other)
                case Op.ADD | Op.MUL | Op.DIV:
                    bound = apply({Op.ADD: Op.SUB, Op.MUL: Op.DIV, Op.DIV: Op.MUL}[step.op], bound, other)
            at_least ^= _falls(step)
        return bound


def unstored(term: Term) -> Term:
    """The term, with the formulas of stored functions of sums in place of their reads."""

    def inlined(source: Read) -> Term:
        node = source.node
        if (
            type(node) is Stored
            and node.dtype == FLOAT64
            and any(isinstance(r.node, Aggregate) for r in node.term.reads)
        ):
            return opened(source, node.term)
        return source

    return map_reads(term, inlined)


def measured(term: Term) -> Measure | None:
    """For a term that is `unstored`."""
    steps: list[Apply] = []
    while (found := _base(term)) is None:
        varying = [arg for arg in term.args if not is_fixed(arg)]
        if not (isinstance(term, Apply) and len(varying) == 1 and _is_monotonic(term, varying[0])):
            return None
        steps.append(term)
        term = varying[0]
    return found._replace(steps=tuple(steps))


def is_fixed(term: Term) -> bool:
    """Whether it is one finite number."""
    if isinstance(term, Const):
        return math.isfinite(term.value)
    return isinstance(term, Read) and isinstance(term.node, Given) and not term.node.axes


def _is_monotonic(term: Apply, varying: Term) -> bool:
    if term.op == Op.SQRT:
        return (found := _base(unrounded(varying))) is not None and found.metric == Metric.SQUARED
    factor = term.args[-1] if varying is term.args[0] else term.args[0]
    scales = term.op == Op.MUL or (term.op == Op.DIV and varying is term.args[0])
    return term.op in (Op.NEG, Op.TO_FLOAT32, Op.ADD, Op.SUB) or (
        scales and isinstance(factor, Const) and factor.value != 0
    )


def _falls(step: Apply) -> bool:
    if step.op in (Op.MUL, Op.DIV):
        return any(isinstance(arg, Const) and arg.value < 0 for arg in step.args)
    return step.op == Op.NEG or (step.op == Op.SUB and is_fixed(step.args[0]))


def _base(term: Term) -> Measure | None:
    """For an inner product, a squared distance or a cosine."""
    if isinstance(term, Read):
        return _of_sum(term)
    reads = term.reads
    if len(reads) != 3 or not is_op(term, Op.NEG) or _cosine(*reads) is not term:
        return None
    product, *norms = map(_of_sum, reads)
    if product is None or any(not found or found.metric != Metric.INNER for found in (product, *norms)):
        return None
    squares = [(side, side) for side in product.sides]
    return product._replace(metric=Metric.COSINE, score=term) if [n and n.sides for n in norms] == squares else None


def _of_sum(source: Read) -> Measure | None:
    node = source.node
    if not (isinstance(node, Aggregate) and node.op == "sum" and node.magnitude is None and len(node.over) == 1):
        return None
    if node.masks or node.over[0].extent > LONGEST_VECTOR or not is_op(unrounded(node.term), Op.MUL):
        return None
    along = element_axis(node.over[0].extent)
    term = opened(source, node.term, {node.over[0]: along})
    (a, b), metric, rounds = unrounded(term).args, Metric.INNER, term is not unrounded(term)
    if a is b and is_op(unrounded(a), Op.SUB):
        (a, b), metric, rounds = unrounded(a).args, Metric.SQUARED, rounds or a is not unrounded(a)
    if rounds and not all((cells := cells_of(side)) and cells.exponent() <= _FLOAT_EXPONENTS for side in (a, b)):
        return None
    return (
        Measure(metric, False, source, (a, b), along, node.written, ()) if along in a.axes and along in b.axes else None
    )
