"""A node over entries that depends on one of their keys alone is computed for each value of the key, and gathered."""

from __future__ import annotations

from dataclasses import replace

from einquery_server.graph.nodes import Aggregate, Reduction, Stored
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import SegmentAggregate
from einquery_server.graph.terms import Node, Read, Term, read
from einquery_server.passes.gathered import SharedKey

_READS_ANY_LAYOUT = Aggregate | Reduction | Stored | SegmentAggregate


def compute_before_gathers(graph: Graph) -> Graph:
    def rule(old: Node, node: Node) -> Term | None:
        if not isinstance(node, Aggregate | Reduction | Stored):
            return None
        if isinstance(node, Stored) and (
            isinstance(node.term, Read) or not all(isinstance(each, _READS_ANY_LAYOUT) for each in graph.readers[old])
        ):
            return None
        for entries in (axis for axis in node.axes if axis.compressed):
            if key := SharedKey.of(node.terms, entries):
                axes = tuple(key.axis if axis is entries else axis for axis in node.axes)
                return key.after(read(replace(node.map_terms(key.before), axes=axes), axes))
        return None

    return rewrite(graph, rule) if any(axis.compressed for node in graph.nodes for axis in node.axes) else graph
