"""Float sums of the same terms get the same bits, as they do in DuckDB, which adds them in the same order.

Sums that are written alike are one node by now. Two more kinds are left:

- Sums that may have the same terms, such as `SUM(v)` and `SUM(abs(v))`, one sum over two overlapping slices, or one
  sum over two tables that are laid out differently. They are made *reproducible*: each term is split so that its parts
  add without rounding, and so in any order alike.
- A norm `SUM(x * x)` beside a product `SUM(x * y)`, which is the norm wherever the two rows are equal. The norm is
  made reproducible. The product stays a contraction, and takes the norm's value where it is within rounding of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from einquery_kernels.formula import Op, Reduction
from einquery_server.graph.axes import Axis, cells, extents, shared_index
from einquery_server.graph.inputs import Input, zero_filled
from einquery_server.graph.nodes import Aggregate, Gather, Stored, reduce, store
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import SegmentAggregate
from einquery_server.graph.terms import (
    FALSE,
    Apply,
    Const,
    Node,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    is_op,
    read,
    select,
    spans_join,
    total,
    unrounded,
)

Sum = Aggregate | SegmentAggregate
_COUNT_BITS = (16, 26, 40)  # a sum is split as if it had 2 to one of these terms, so that its slices are split alike
_KEPT_BITS = 64  # of each term, counted down from the largest


def keep_sums_equal(graph: Graph) -> Graph:
    every = [n for n in graph.nodes if isinstance(n, Sum) and n.op == "sum" and n.magnitude is None and n.written]
    sums = [node for node in every if isinstance(node, Aggregate)]
    if len(every) < 2 or graph.precision != "full":
        return graph
    factors = {node: [_lineage(f, node.over) for f in _factors(node)] for node in sums}
    norms = {factors[node][0]: node for node in sums if _is_norm(node)}
    products = {node for node in sums if not _is_norm(node) and norms.keys() & set(factors[node])}
    products = {node for node in products if spans_join(node.term) or any(a.compressed for a in node.axes)}
    multiplied = {factor for node in products for factor in factors[node]}
    squares = {node for node in sums if _is_norm(node) and factors[node][0] in multiplied}
    families = defaultdict(list)
    for each in set(every) - squares:
        families[_lineage(_unselected(each.term), each.over)].append(each)
    twins = {
        node for family in families.values() for pair in combinations(family, 2) if _overlap(*pair) for node in pair
    }
    twins |= _over_unlike_tables(sums)

    def rule(old: Node, node: Node) -> Term | None:
        if not isinstance(node, Sum):
            return None
        if old in twins or (old in squares and not spans_join(all_of([node.term, *node.masks]))):
            return _reproducible(node.term, node.masks, node)
        if isinstance(node, Aggregate) and isinstance(old, Aggregate) and (old in products or old in squares):
            return _snapped(node, [f for f, own in zip(_factors(node), factors[old], strict=True) if own in norms])
        return None

    return rewrite(graph, rule) if twins or products else graph


def _factors(node: Sum) -> tuple[Term, ...]:
    product = unrounded(node.term)
    return product.args if is_op(product, Op.MUL) else ()


def _is_norm(node: Aggregate) -> bool:
    return len(set(_factors(node))) == 1


def _unselected(term: Term) -> Term:
    """What a term is on some rows, or is but for its sign."""
    if is_op(term, Op.ABS, Op.NEG):
        return _unselected(term.args[0])
    if is_op(term, Op.SELECT, Op.MIN, Op.MAX):
        varying = [arg for arg in term.args[-2:] if not isinstance(arg, Const)]
        return _unselected(varying[0]) if len(varying) == 1 else term
    return term


def _lineage(term: Term, over: Iterable[Axis]) -> Hashable:
    """Equal for terms that are the same function of the same columns, summed along the same axes of those."""
    found: dict[Term, Hashable] = {}
    summed = set(over)
    for part in (*term.parts, term):
        if isinstance(part, Apply):
            args = [found[arg] for arg in part.args]
            found[part] = hash((part.op, *(sorted(args, key=hash) if part.op in (Op.ADD, Op.MUL) else args)))
        elif isinstance(part, Read):
            node = part.node
            along = [axis for axis, at in zip(node.axes, part.at, strict=True) if summed & set(at.axes)]
            if isinstance(node, Gather):
                found[part] = _lineage(
                    node.source, [*along, *(node.over if set(node.positions.axes) & set(along) else ())]
                )
            elif isinstance(node, Input) and node.name:
                found[part] = node.name, frozenset(axis.name for axis in along)
            elif isinstance(node, Stored) and len(node.term.reads) == 1:
                found[part] = _lineage(node.term, along)
            else:
                found[part] = node, frozenset(along)
        else:
            found[part] = part
    return found[term]


def _over_unlike_tables(sums: Sequence[Aggregate]) -> set[Aggregate]:
    """Sums of one formula and length over different columns, which may hold the same rows in other orders."""
    kinds: dict[Hashable, dict[Aggregate, Hashable]] = defaultdict(dict)
    for node in sums:
        term = _unselected(node.term)
        if len(term.reads) == 1 and isinstance(source := term.reads[0].node, Input) and source.name:
            formula = tuple(
                part.op if isinstance(part, Apply) else part if isinstance(part, Const) else 0
                for part in (*term.parts, term)
            )
            order = (
                source.modes,
                source.dtype,
                extents(node.axes),
                bool(node.masks),
                tuple(at in node.over for at in term.reads[0].at),
            )
            kinds[formula, cells(node.over)][node] = order
    return {
        node
        for kind in kinds.values()
        if len(set(kind.values())) > 1 and len({n.term.reads[0].node for n in kind}) > 1
        for node in kind
    }


def _overlap(a: Sum, b: Sum) -> bool:
    """Whether a cell of one sum might have the same terms as a cell of the other, and add them in another order."""
    segmented = [node for node in (a, b) if isinstance(node, SegmentAggregate)]
    if any(len({source.node for factor in _factors(node) for source in factor.reads}) == 1 for node in segmented):
        return False  # a norm is added in the order of a sparse product, and must stay so
    if len(segmented) == 2 and not any(node.masks or _unselected(node.term) is not node.term for node in segmented):
        return False
    if a.over == b.over and _unselected(a.term) is _unselected(b.term) and spans_join(a.term):
        return False  # contractions of one shape
    first, second = ([r for r in _unselected(node.term).reads if r.node.axes] for node in (a, b))
    for x in first:
        others = [y for y in second if y.node is x.node]
        if others and not any(_meet(x, a, y, b) for y in others):
            return False
    return True


def _meet(x: Read, a: Sum, y: Read, b: Sum) -> bool:
    for p, q in zip(x.at, y.at, strict=True):
        whole = isinstance(p, Axis) and isinstance(q, Axis)
        if not whole and not len(np.intersect1d(p.table, q.table)):
            return False
        summed = set(p.axes) <= set(a.over) and set(q.axes) <= set(b.over) and not (a.masks or b.masks)
        if summed and spans_join(a.term) and not np.array_equal(np.unique(p.table), np.unique(q.table)):
            return False
    return True


def _reproducible(term: Term, masks: Sequence[Term], node: Sum) -> Term:
    """By extraction: adding and then subtracting a large power of two leaves a term's leading bits."""
    rest = zero_filled(term, masks)
    repeats = cells(axis for axis in node.over if axis not in rest.axes and isinstance(node, Aggregate))
    bits = next((bits for bits in _COUNT_BITS if cells(node.over) <= 1 << bits), _COUNT_BITS[-1])
    stretched = apply(Op.MUL, _reduced("max", apply(Op.ABS, rest), node), const(2.0**52 + 1))
    leading_bit = apply(Op.SUB, stretched, apply(Op.MUL, stretched, const(1 - 2.0**-53)))
    pivot: Term = store(
        select(apply(Op.IS_FINITE, stretched), apply(Op.MUL, leading_bit, const(2.0 ** (bits + 2))), FALSE)
    )
    if isinstance(node, SegmentAggregate):
        pivot = Substitution({node.group: shared_index(node.over, node.codes)}).term(pivot)
    parts = []
    for _ in range(math.ceil(_KEPT_BITS / (52 - bits))):
        head = apply(Op.SUB, apply(Op.ADD, pivot, rest), pivot)
        parts.append(_reduced("sum", head, node))
        rest, pivot = apply(Op.SUB, rest, head), apply(Op.MUL, pivot, const(2.0 ** (bits - 52)))
    # With no pivot, the first part is the plain sum. If that is not finite, the others mean nothing.
    result = select(apply(Op.IS_FINITE, parts[0]), apply(Op.ADD, parts[0], total(reversed(parts[1:]))), parts[0])
    return store(apply(Op.MUL, apply(Op.ADD, result, FALSE), const(repeats)))


def _reduced(op: Reduction, term: Term, like: Sum) -> Term:
    if isinstance(like, Aggregate):
        return reduce(op, term, like.axes)
    return read(replace(like, op=op, term=term, masks=(), written=False), like.axes)


def _snapped(node: Aggregate, factors: Sequence[Term]) -> Term:
    """A sum of products that is its factors' norm wherever those norms are equal and it is within rounding of them."""
    rounds = unrounded(node.term) is not node.term
    norms = []
    for factor in dict.fromkeys(factors):
        square = apply(Op.MUL, factor, factor)
        own = [mask for mask in node.masks if set(mask.axes) <= set(factor.axes)]
        norms.append(_reproducible(apply(Op.TO_FLOAT32, square) if rounds else square, own, node))
    product = read(node, node.axes)
    rounding = apply(Op.MUL, norms[0], const((cells(node.over) + 2) * 2.0**-52 + rounds * 2.0**-23))
    near = apply(Op.LT, apply(Op.ABS, apply(Op.SUB, product, norms[0])), rounding)
    same = all_of([near, apply(Op.IS_FINITE, norms[0]), *(apply(Op.EQ, norms[0], other) for other in norms[1:])])
    return select(same, norms[0], product)
