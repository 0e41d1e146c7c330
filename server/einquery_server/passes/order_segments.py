"""An aggregate over segments and dense axes becomes one over segments and a dense one, in the cheapest order.

For `SUM(edge * x[source, f] * weight[f, o])` there are three: the dense sum at every entry; the segments first, `f`
wide; or `x * weight` first, and then the segments, `o` wide. The last two move factors across a sum, so a result that
is not finite is computed again in the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.graph.axes import cells, union
from einquery_server.graph.nodes import Aggregate, fallback, store
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import SegmentAggregate, identity_outside
from einquery_server.graph.terms import FLOAT64, TRUE, Node, Term, apply, const, product_of, read
from einquery_server.passes.gathered import SharedKey, operands_of

_DENSE_SHARE = 1 / 16  # the cost of a multiply-add in a contraction, beside one that gathers
_STORING = 2  # and that of writing a cell and reading it back


def order_segment_sums(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if not isinstance(node, SegmentAggregate) or len(node.over) < 2:
            return None
        orders = [_at_every_entry(node), _segments_first(node, [node.term], [])]
        plain = min(orders, key=lambda order: order[0])
        if node.op == "sum":
            factors = operands_of(node.term)
            outer = [factor for factor in factors if node.over[0] not in factor.axes]
            if any(factor.axes for factor in outer):
                orders.append(_segments_first(node, [f for f in factors if f not in outer], outer))
            orders += _dense_first(node, factors)
        cost, best = min(orders, key=lambda order: order[0])
        if cost == plain[0] or node.magnitude is not None:
            return best
        return fallback(stored := store(best), apply(Op.NOT, apply(Op.IS_FINITE, stored)), plain[1])

    return rewrite(graph, rule) if any(isinstance(node, SegmentAggregate) for node in graph.nodes) else graph


def _dense(node: SegmentAggregate, term: Term, masks: Sequence[Term]) -> Term:
    """The aggregate over the dense axes alone, with the identity where no cell passes."""
    summed = node.over[1:]
    if node.op != "sum":
        term, masks = identity_outside(node.op, term, masks), ()
    kept = tuple(axis for axis in union(part.axes for part in (term, *masks)) if axis not in summed)
    if not set(summed) & set(union(part.axes for part in (term, *masks))):
        repeated = apply(Op.MUL, term, const(cells(summed))) if node.op == "sum" else term
        return identity_outside(node.op, repeated, masks)
    return read(Aggregate(kept, FLOAT64, node.op, term, tuple(masks), summed, None, node.written), kept)


def _segments(node: SegmentAggregate, term: Term, masks: Sequence[Term]) -> Term:
    others = (axis for axis in union(part.axes for part in (term, *masks)) if axis is not node.over[0])
    axes = (node.group, *others)
    return read(replace(node, axes=axes, term=term, masks=tuple(masks), over=node.over[:1]), axes)


def _width(node: SegmentAggregate, terms: Sequence[Term]) -> int:
    return cells(axis for axis in union(term.axes for term in terms) if axis is not node.over[0])


def _at_every_entry(node: SegmentAggregate) -> tuple[float, Term]:
    inner = _dense(node, node.term, node.masks)
    cost = node.over[0].extent * (_width(node, [node.term, *node.masks]) + _STORING * _width(node, [inner]))
    return cost, _segments(node, inner, ())


def _segments_first(node: SegmentAggregate, inner: Sequence[Term], outer: Sequence[Term]) -> tuple[float, Term]:
    own = [mask for mask in node.masks if node.over[0] in mask.axes or not outer]
    rows = _segments(node, product_of([TRUE, *inner]), own)
    term, masks = product_of([rows, *outer]), [mask for mask in node.masks if mask not in own]
    cost = node.over[0].extent * _width(node, [*inner, *own]) + _STORING * cells(rows.axes)
    return cost + _DENSE_SHARE * cells(term.axes), _dense(node, term, masks)


def _dense_first(node: SegmentAggregate, factors: Sequence[Term]) -> list[tuple[float, Term]]:
    """Where one key of the entries picks all that varies along the dense axes that are summed."""
    entries, summed = node.over[0], set(node.over[1:])
    inner, masks = ([part for part in parts if summed & set(part.axes)] for parts in (factors, node.masks))
    if (key := SharedKey.of([*inner, *masks], entries)) is None:
        return []
    term = key.before(product_of([TRUE, *inner]))
    dense = _dense(node, term, list(map(key.before, masks)))
    rest = [key.after(dense), *(factor for factor in factors if factor not in inner)]
    others = [mask for mask in node.masks if mask not in masks]
    cost = (_DENSE_SHARE if len(inner) > 1 else 1) * cells(term.axes) + _STORING * cells(dense.axes)
    return [(cost + entries.extent * _width(node, [*rest, *others]), _segments(node, product_of(rest), others))]
