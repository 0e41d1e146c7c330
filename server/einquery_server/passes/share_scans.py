"""Reductions of the same streamed cells become one step, so that a mean's sum and count read each chunk once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from einquery_server.graph.axes import Axis, Index, extents
from einquery_server.graph.inputs import Input
from einquery_server.graph.nodes import Fallback, Reduction, Reductions
from einquery_server.graph.rewrite import Graph, read_by, rewrite
from einquery_server.graph.terms import FLOAT64, Node, Read, Substitution, Term, read


def share_scans(graph: Graph) -> Graph:
    while group := _group(graph):
        graph = _merged(graph, group)
    return graph


def _group(graph: Graph) -> list[Reduction]:
    """Some that every run computes, that have the same shape, and of which none needs another."""
    if not any(map(_is_streamed, graph.nodes)):
        return []
    results = read_by(graph.results)
    certain = set(results)
    for node in reversed(graph.nodes):
        if node in certain:
            certain.update(read_by((node.fast, node.doubt) if isinstance(node, Fallback) else node.terms))
    passes: dict[Node, int] = {}  # over streamed cells, one after another, that it takes to compute each node
    groups: dict[Hashable, list[Reduction]] = defaultdict(list)
    for node in graph.nodes:
        streamed = [source for term in node.terms for source in term.reads if _is_streamed(source.node)]
        passes[node] = max((passes[source] for source in read_by(node.terms)), default=0) + bool(streamed)
        if isinstance(node, Reduction) and streamed and node in certain and node not in results:
            groups[passes[node], extents(node.axes), extents(node.over), _placed(streamed[0], node)].append(node)
    return next((group for group in groups.values() if len(group) > 1), [])


def _is_streamed(node: Node) -> bool:
    most = node.cells.most_bytes if isinstance(node, Input) else None
    return most is not None and isinstance(node, Input) and node.size * node.dtype.itemsize > most


def _placed(source: Read, node: Reduction) -> Hashable:
    axes = (*node.axes, *node.over)
    return source.node, *(tuple(map(axes.index, at.axes)) for at in source.at)


def _merged(graph: Graph, group: list[Reduction]) -> Graph:
    axes = (*group[0].axes, *group[0].over)
    terms = tuple(Substitution(dict(zip((*n.axes, *n.over), axes, strict=True))).term(n.term) for n in group)
    ops = tuple(node.op for node in group)
    merged = Reductions((Axis("part", len(group)), *group[0].axes), FLOAT64, ops, terms, group[0].over)

    def rule(old: Node, _: Node) -> Term | None:
        return read(merged, (Index((), np.array(group.index(old))), *old.axes)) if old in group else None

    return rewrite(graph, rule)
