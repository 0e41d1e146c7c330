"""Attention in one kernel: a softmax of one product, multiplied into another, with the scores never stored.

SQL writes it as `SUM(p * v)` with `p = w / SUM(w)`, or as `SUM(w * v) / SUM(w)`. In both, `w = exp(s - MAX(s))` and
`s` is a scaled sum of `q * k`. It does not matter whether those were windows or joins, nor how many CTEs lie between.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import Precision
from einquery_kernels.formula import Op, Reduction
from einquery_server.graph.axes import Axis, extents, spread
from einquery_server.graph.inputs import prefix_lengths
from einquery_server.graph.nodes import Aggregate, Attention
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import (
    FLOAT64,
    Apply,
    Const,
    Node,
    Read,
    Term,
    either_order,
    is_op,
    opened,
    product_of,
    read,
    spans_join,
    unrounded,
)
from einquery_server.passes.products import Product, float_range_risks, is_factor


class _Reduced(NamedTuple):
    """An aggregate's parts, over its reader's axes."""

    term: Term
    masks: tuple[Term, ...]
    over: tuple[Axis, ...]


def fuse_attention(graph: Graph) -> Graph:
    def normalised_first(_: Node, node: Node) -> Term | None:
        if isinstance(node, Aggregate) and node.op == "sum" and node.magnitude is None:
            for share, value in either_order(node.term):
                weights = _Reduced(share.args[0], node.masks, node.over) if is_op(share, Op.DIV) else None
                if weights and _reduces(share.args[1], "sum", weights):
                    return _attention(weights, value, graph.precision)
        return None

    def normalised_last(term: Apply) -> Term | None:
        if term.op == Op.DIV and (summed := _open(term.args[0], "sum")):
            for weight, value in either_order(summed.term):
                if _reduces(term.args[1], "sum", weights := summed._replace(term=weight)):
                    return _attention(weights, value, graph.precision)
        return None

    has_maximum = any(isinstance(node, Aggregate) and node.op == "max" for node in graph.nodes)
    return rewrite(graph, normalised_first, normalised_last) if has_maximum else graph


def _attention(weights: _Reduced, value: Term, precision: Precision) -> Term | None:
    weight, masks, over = weights
    if not (is_op(weight, Op.EXP) and is_op(weight.args[0], Op.SUB)):
        return None
    score, peak = weight.args[0].args
    scale, factors, product = _unscaled(score)
    dots = _open(product, "sum")
    if not (_reduces(peak, "max", weights._replace(term=score)) and dots and math.isfinite(scale)) or dots.masks:
        return None
    dot, _, features = dots
    for query, key in either_order(unrounded(dot)):
        if set(over) & set(query.axes) or not set(over) <= set(key.axes) or spans_join(query) or spans_join(key):
            continue
        if dot is not unrounded(dot) and float_range_risks(Product(1, (query, key))):
            return None
        rows = tuple(axis for axis in query.axes if axis not in (*key.axes, *value.axes, *features))
        outputs = [axis for axis in value.axes if axis not in (*score.axes, *over)]
        batch = tuple(axis for axis in score.axes if axis not in (*rows, *over))
        limits = _limits(masks, over, rows) if masks else None
        if not (rows and outputs and set(features) <= set(query.axes) & set(key.axes)) or (masks and limits is None):
            return None
        query, axes = product_of([query, *factors]), (*batch, *rows, *outputs)
        return read(
            Attention(axes, FLOAT64, query, key, value, batch, rows, over, features, scale, limits, precision), axes
        )
    return None


def _limits(masks: Sequence[Term], over: Sequence[Axis], rows: Sequence[Axis]) -> np.ndarray | None:
    """How many keys each row sees, if those are always the first few."""
    prefix = prefix_lengths(masks[0], over[0]) if len(masks) == len(over) == 1 else None
    if not prefix or not set(prefix[0]) <= set(rows):
        return None
    limits = np.broadcast_to(spread(prefix[1], prefix[0], rows), extents(rows)).flatten()
    limits.flags.writeable = False  # so that a device knows it again at a glance
    return limits


def _unscaled(term: Term) -> tuple[float, list[Term], Term]:
    """A constant, the parameters that multiply it, and the term that they scale."""
    for factor, rest in either_order(term):
        if isinstance(factor, Const) or is_factor(factor):
            scale, factors, inner = _unscaled(rest)
            return (
                (scale * factor.value, factors, inner)
                if isinstance(factor, Const)
                else (scale, [*factors, factor], inner)
            )
    if is_op(term, Op.DIV) and isinstance(divisor := term.args[1], Const) and divisor.value:
        scale, factors, inner = _unscaled(term.args[0])
        return scale / divisor.value, factors, inner
    return 1, [], term


def _open(term: Term, op: Reduction, over: tuple[Axis, ...] | None = None) -> _Reduced | None:
    """What a read of a float aggregate reduces. `over` names the axes that it reduces over."""
    if not (isinstance(term, Read) and isinstance(node := term.node, Aggregate)):
        return None
    axes = tuple(Axis(axis.name, axis.extent) for axis in node.over) if over is None else over
    if node.op != op or node.magnitude is not None or extents(axes) != extents(node.over):
        return None
    inner = dict(zip(node.over, axes, strict=True))
    return _Reduced(opened(term, node.term, inner), tuple(opened(term, mask, inner) for mask in node.masks), axes)


def _reduces(term: Term, op: Reduction, what: _Reduced) -> bool:
    """Whether a term is that aggregate of just this term, under just these masks."""
    found = _open(term, op, what.over)
    same = found is not None and found.term is what.term and set(found.masks) == set(what.masks)
    return same and not set(term.axes) & set(what.over)
