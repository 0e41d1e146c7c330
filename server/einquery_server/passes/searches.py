"""Searches among vectors: where their scores come from, and which rows they read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Index
from einquery_server.graph.inputs import Input, constant
from einquery_server.graph.nodes import Aggregate, store
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.searches import Rescored, Search, Within
from einquery_server.graph.terms import Node, Read, Substitution, Term, all_of, is_op, read, unrounded
from einquery_server.passes.products import source_of

_LEAST_SHARE = 1 / 8  # of a table's rows; fewer are quicker to copy on each run than to search in place


def choose_scores(graph: Graph) -> Graph:
    """A search's own scores serve, unless sums elsewhere may have the same terms, and so must get the same bits."""
    if not any(isinstance(node, Rescored) for node in graph.nodes):
        return graph
    found = rewrite(graph, lambda _, node: node.found if isinstance(node, Rescored) else None)
    others = {
        _family(node) for node in found.nodes if isinstance(node, Aggregate) and node.op == "sum" and node.written
    }

    def rule(_: Node, node: Node) -> Term | None:
        if not isinstance(node, Rescored):
            return None
        if all(source in found.readers for source in map(source_of, node.looked_up.reads)):
            return node.looked_up
        sums = [source.node for source in node.summed.reads if isinstance(source.node, Aggregate)]
        is_shared = any(kind == own and a & b for own, a in map(_family, sums) for kind, b in others)
        return node.summed if is_shared else node.found

    return rewrite(graph, rule) if others else found


def _family(node: Aggregate) -> tuple[bool, frozenset[Node | None]]:
    """Whether it squares differences, and the tables that it reads."""
    term = unrounded(node.term)
    tables = frozenset(source for source in map(source_of, term.reads) if isinstance(source, Input) and source.name)
    return is_op(term, Op.MUL) and is_op(unrounded(term.args[0]), Op.SUB), tables


def search_in_place(graph: Graph) -> Graph:
    """Rows that were filtered or sorted are searched where they lie, so that all statements share one sketch."""

    def rule(_: Node, node: Node) -> Term | None:
        if not (isinstance(node, Search) and isinstance(node.rows, Read) and isinstance(node.rows.node, Input)):
            return None
        (number, at), *others = ((n, at) for n, at in enumerate(node.rows.at) if node.over in at.axes)
        stored = Axis(node.over.name, node.rows.node.axes[number].extent)
        if others or isinstance(at, Axis) or len(at.axes) > 1 or at.table.size < _LEAST_SHARE * stored.extent:
            return None
        numbers = np.full(stored.extent, -1)
        numbers[at.table] = node.over.table
        if np.count_nonzero(chosen := numbers >= 0) < at.table.size:  # a join has repeated some
            return None
        moved = Substitution({node.over: Index((stored,), np.maximum(numbers, 0))}).term
        present = [] if chosen.all() else [constant(chosen, [stored])]
        node = replace(
            node,
            rows=read(node.rows.node, (stored if own is at else own for own in node.rows.at)),
            over=stored,
            present=store(all_of([*present, moved(node.present)])) if node.present.axes or not present else present[0],
            numbers=constant(numbers, [stored]),
            keys=tuple(map(moved, node.keys)),
        )
        return read(replace(node, reach=None) if isinstance(node, Within) else node, node.axes)

    return rewrite(graph, rule) if any(isinstance(node, Search) for node in graph.nodes) else graph
