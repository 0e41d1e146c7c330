"""Make each sparse aggregate one kernel that gathers, computes and reduces, over the entries in the order of its rows.

A sum of products with dense columns is brought to the form that kernels and SciPy are quickest at: a weight for each
entry, times one gathered row. That fills masked cells with zero and multiplies in another order than SQL does, so a
result that is not finite is computed again as it was written.
"""

from __future__ import annotations

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, cells
from einquery_server.graph.declined import NoRoom
from einquery_server.graph.inputs import zero_filled
from einquery_server.graph.nodes import fallback, memory_order, store
from einquery_server.graph.product_cells import is_sampled, sampled_product
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import SegmentAggregate, SegmentReduction, SparseProduct, identity_outside, sorted_by
from einquery_server.graph.structure import segments_of
from einquery_server.graph.terms import (
    FALSE,
    FLOAT64,
    TRUE,
    Apply,
    Node,
    Read,
    Substitution,
    Term,
    apply,
    map_reads,
    product_of,
    read,
)
from einquery_server.passes.gathered import SharedKey, computed_first, operands_of, replace_largest

_WIDE = 4  # with so many columns, it pays to store what is the same in all of them


def fuse_segments(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if not isinstance(node, SegmentAggregate):
            return None
        as_written = identity_outside(node.op, node.term, node.masks)
        if node.op != "sum" or (quick := _as_product(node)) is None:
            return _reduction(node, as_written)
        if node.magnitude is not None:
            return quick
        fast = store(quick)
        return fallback(fast, apply(Op.NOT, apply(Op.IS_FINITE, fast)), _reduction(node, as_written))

    return rewrite(graph, rule) if any(isinstance(node, SegmentAggregate) for node in graph.nodes) else graph


def sample_products(graph: Graph) -> Graph:
    """A sparse product that is read at the entries of another table is computed only there."""
    made: dict[Read, Term] = {}

    def sampled(source: Read) -> Term:
        if not isinstance(source.node, SparseProduct):
            return source
        if not is_sampled(source):
            raise NoRoom("it needs every cell of a large sparse product at once; store that in a table first")
        return made.get(source) or made.setdefault(source, sampled_product(source))

    def rule(_: Node, node: Node) -> Term | None:
        changed = node.map_terms(lambda term: map_reads(term, sampled))
        return None if changed is node else read(changed, node.axes)

    return rewrite(graph, rule) if any(isinstance(node, SparseProduct) for node in graph.nodes) else graph


def _as_product(node: SegmentAggregate) -> Term | None:
    """None if the sum cannot be brought to that form, or has it already."""
    entries, factors = node.over[0], operands_of(node.term)
    outside = [factor for factor in factors if entries not in factor.axes]
    weights, own = ([part for part in parts if part.axes == (entries,)] for parts in (factors, node.masks))
    rows = [factor for factor in factors if factor not in (*outside, *weights)]
    masks = [mask for mask in node.masks if mask not in own]
    if not rows or not (outside or node.masks or len(factors) > 2):
        return None
    dense = zero_filled(product_of(rows), masks)
    if not isinstance(dense, Read) and SharedKey.of([dense], entries) is None:
        return None
    total = _reduction(node, apply(Op.MUL, zero_filled(product_of([TRUE, *weights]), own), dense))
    return apply(Op.ADD, product_of([total, *outside]), FALSE) if outside else total


def _reduction(node: SegmentAggregate, term: Term) -> Term:
    entries, group = node.over[0], node.group
    order = sorted_by(entries, node.codes)
    term = Substitution({entries: order}).term(computed_first(term, entries))
    (entries,) = order.axes
    if cells(axis for axis in term.axes if axis is not entries) >= _WIDE:
        term = replace_largest(term, lambda part: _weight(part, entries))
    laid_out = memory_order(term, term.axes) if entries in term.axes else (entries, *term.axes)
    axes = tuple(group if axis is entries else axis for axis in laid_out)
    return read(
        SegmentReduction(axes, FLOAT64, node.op, term, entries, group, segments_of(node.codes, group.extent)), axes
    )


def _weight(part: Apply, entries: Axis) -> Term | None:
    return store(part) if part.axes == (entries,) else None
