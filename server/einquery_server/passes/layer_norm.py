"""Drop the correction of a variance in `(x - mean) / sqrt(variance + epsilon)`, so that a layer norm is one kernel.

The correction removes the square of the mean's rounding error. Here that error is in the numerator as well, where it
counts for far more.
"""

from __future__ import annotations

from einquery_kernels.formula import Op
from einquery_server.graph.nodes import Aggregate, Fallback
from einquery_server.graph.rewrite import Graph, read_by, rewrite
from einquery_server.graph.terms import Apply, Const, Read, Term, apply, either_order, is_op, opened, unrounded


def simplify_layer_norms(graph: Graph) -> Graph:
    return rewrite(graph, term_rule=_quotient) if any(isinstance(node, Fallback) for node in graph.nodes) else graph


def _quotient(term: Apply) -> Term | None:
    scale = _uncorrected(term.args[1], term.args[0], False) if term.op == Op.DIV else None
    return scale and apply(Op.DIV, term.args[0], scale)


def _uncorrected(scale: Term, numerator: Term, has_epsilon: bool) -> Term | None:
    if isinstance(scale, Apply) and scale.op in (Op.SQRT, Op.DIV):
        inner = _uncorrected(scale.args[0], numerator, has_epsilon)
        return inner and apply(scale.op, inner, *scale.args[1:])
    for spread, epsilon in either_order(scale, Op.ADD):
        if isinstance(epsilon, Const) and epsilon.value > 0 and (inner := _uncorrected(spread, numerator, True)):
            return apply(Op.ADD, inner, epsilon)
    if not (has_epsilon and isinstance(scale, Read) and isinstance(scale.node, Fallback)):
        return None
    squares = scale.node.fast
    if not (isinstance(squares, Read) and isinstance(squares.node, Aggregate) and is_op(squares.node.term, Op.MUL)):
        return None
    return opened(scale, squares) if _has_factor(numerator, squares.node.term.args[0]) else None


def _has_factor(term: Term, centred: Term) -> bool:
    term = unrounded(term)
    if is_op(term, Op.MUL):
        return any(_has_factor(arg, centred) for arg in term.args)
    return is_op(term, Op.SUB) and [read_by([a]) for a in term.args] == [read_by([a]) for a in centred.args]
