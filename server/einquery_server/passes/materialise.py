"""Store what no kernel can compute as it reads: a contraction's operands, say, or part of a long formula."""

from __future__ import annotations

from dataclasses import replace

from einquery_server.graph.nodes import Fallback, Gather, Reduction, Stored, fit, laid_out, store
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import Fused
from einquery_server.graph.terms import INT64, Node, Term, read


def materialise(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if isinstance(node, Stored | Reduction | Fused):
            ready: Node = node.map_terms(fit)
        elif isinstance(node, Fallback):
            fast, careful = (laid_out(fit(term), node.axes, node.dtype) for term in (node.fast, node.careful))
            ready = replace(node, fast=fast, doubt=store(fit(node.doubt)), careful=careful)
        elif isinstance(node, Gather):
            ready = replace(
                node, source=store(fit(node.source), node.dtype), positions=store(fit(node.positions), INT64)
            )
        else:
            ready = node.map_terms(lambda term: store(fit(term)))
        return None if ready is node else read(ready, node.axes)

    return rewrite(graph, rule)
