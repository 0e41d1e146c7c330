"""A map that reads back a reduction of its own rows does that reduction itself: softmax and the norms in one pass."""

from __future__ import annotations

from dataclasses import replace

from einquery_kernels.formula import ROW_REDUCTIONS
from einquery_server.graph.axes import cells, extents
from einquery_server.graph.nodes import Reduction, Stored, fits
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import Node, Read, Term, apply, map_reads, opened, read

_ROW_OPS = {reduction: op for op, reduction in ROW_REDUCTIONS.items()}
_LONGEST_ROW = 1 << 16  # past this, too few rows are in flight, and separate passes are faster


def fuse_rows(graph: Graph) -> Graph:
    was: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Term | None:
        was[node] = old
        if not isinstance(node, Stored):
            return None
        for kept in range(1, len(node.axes)):
            apart: set[Node] = set()
            while True:
                term, inside = _inlined(node, kept, apart)
                # A sum that is computed here and elsewhere too could be added in two orders, and differ from itself.
                fused = {old, *(was[each] for each in inside)}
                shared = {each for each in inside if each.op == "sum" and not fused >= set(graph.readers[was[each]])}
                if not shared:
                    break
                apart |= shared
            if inside and fits(term):
                return read(replace(node, term=term, row_axes=len(node.axes) - kept), node.axes)
        return None

    return rewrite(graph, rule)


def _inlined(node: Stored, kept: int, apart: set[Node]) -> tuple[Term, set[Reduction]]:
    """The node's term with ROW operations for its reductions over the axes after the first `kept`, and those."""
    outer, row = node.axes[:kept], node.axes[kept:]
    own, inside = set(node.term.reads), set[Reduction]()

    def inline(source: Read) -> Term:
        reduction = source.node
        if not isinstance(reduction, Reduction) or reduction in apart or len(inside) > 8:
            return source
        if len(source.at) != kept or set(source.at) != set(outer) or extents(reduction.over) != extents(row):
            return source
        inner = opened(source, reduction.term, dict(zip(reduction.over, row, strict=True)))
        if own.isdisjoint(inner.reads):
            return source
        inside.add(reduction)
        return apply(_ROW_OPS[reduction.op], map_reads(inner, inline))

    return (map_reads(node.term, inline) if cells(row) <= _LONGEST_ROW else node.term), inside
