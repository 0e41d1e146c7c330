"""Each read of an attached column becomes an input of just the cells that it reads, in the order that it reads them.

Slices, groupings and run-time windows all go into the choice of cells, so no step ever holds the whole column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Index, Position, cells
from einquery_server.graph.chunked import ChunkedCells, SelectedCells, chunked_input, is_present
from einquery_server.graph.host_terms import is_host_term
from einquery_server.graph.inputs import Input, constant
from einquery_server.graph.nodes import Gather, Stored
from einquery_server.graph.positions import looked_up
from einquery_server.graph.rewrite import Graph, read_by, rewrite
from einquery_server.graph.terms import FALSE, Node, Read, Substitution, Term, is_op, map_reads, read

_MOST_REPEATS = 4  # of the average position, in a selection that follows its reader's order


class _View(NamedTuple):
    """Some cells of an attached column."""

    column: Input
    positions: tuple[Position | Term, ...]  # along each of the column's dimensions
    zero_filled: bool = False

    def at(self, source: Read) -> _View:
        """The view that is `source`'s node, over the reader's axes."""
        moved = Substitution(dict(zip(source.node.axes, source.at, strict=True)))
        return self._replace(
            positions=tuple(moved.term(p) if isinstance(p, Term) else moved.position(p) for p in self.positions)
        )


def select_chunks(graph: Graph) -> Graph:
    views: dict[Node, _View] = {}
    for node in graph.nodes:
        if view := _view(node, views):
            views[node] = view
    if not views:
        return graph
    results = read_by(graph.results)
    plain_axes: dict[tuple[int, int], Axis] = {}
    selections: dict[Term, Term] = {}

    def selected(source: Read) -> Term:
        """Reads that differ only in the names of their axes share an input."""
        if source.node not in views:
            return source
        plain = {
            axis: plain_axes.setdefault((n, axis.extent), Axis(axis.name, axis.extent))
            for n, axis in enumerate(source.axes)
        }
        key = Substitution(plain).term(source)
        assert isinstance(key, Read)
        if key not in selections:
            selections[key] = _selection(views[source.node].at(key), source.node.dtype)
        return Substitution({new: old for old, new in plain.items()}).term(selections[key])

    def rule(old: Node, node: Node) -> Term | None:
        changed = node if old in views else node.map_terms(lambda term: map_reads(term, selected))
        return None if changed is node else read(changed, node.axes)

    graph = rewrite(graph, rule)
    stored = {node: Stored(node.axes, node.dtype, selected(read(node, node.axes))) for node in results if node in views}
    return Graph(
        tuple(map_reads(each, lambda r: read(stored.get(r.node, r.node), r.at)) for each in graph.results),
        graph.precision,
    )


def _view(node: Node, views: dict[Node, _View]) -> _View | None:
    if isinstance(node, Input) and isinstance(node.cells, ChunkedCells):
        return _View(node, node.axes)
    if isinstance(node, Stored) and (source := _zero_filled(node.term)) and source.node in views:
        return views[source.node].at(source)._replace(zero_filled=True)
    if not (isinstance(node, Gather) and isinstance(node.source, Read) and node.source.node in views):
        return None
    if not is_host_term(node.positions):
        return None
    view = views[node.source.node].at(node.source)
    positions = tuple(
        at
        if set(at.axes).isdisjoint(node.over)
        else looked_up(at if isinstance(at, Term) else constant(at.table, at.axes), node.over, node.positions)
        for at in view.positions
    )
    return view._replace(positions=positions)


def _zero_filled(term: Term) -> Read | None:
    """The read that a term is, if it is one with 0 for NULL."""
    if not (is_op(term, Op.SELECT) and term.args[2] is FALSE):
        return None
    source = term.args[1] if isinstance(term.args[1], Read) else _zero_filled(term.args[1])
    return source if source and term.args[0] is is_present(source) else None


def _selection(view: _View, dtype: np.dtype) -> Read:
    """Positions that repeat much, as a moving window's do, are selected once each and read through a table."""
    held: list[Position | Term] = []
    at: list[Position] = []
    for number, own in enumerate(view.positions):
        others = _axes_of([*view.positions[:number], *view.positions[number + 1 :]])
        if isinstance(own, Index) and own.axes:
            distinct, places = np.unique(own.table, return_inverse=True)
            if cells(own.axes) > _MOST_REPEATS * len(distinct) or not set(own.axes).isdisjoint(others):
                held.append(Index((Axis(view.column.axes[number].name, len(distinct)),), distinct))
                at.append(Index(own.axes, places.reshape(own.table.shape)))
                continue
        held.append(own)
        at += own.axes
    whole = view.column.cells
    assert isinstance(whole, ChunkedCells)
    selected = SelectedCells(
        whole.column, whole.most_bytes, whole.wanted, positions=held, dtype=dtype, zero_filled=view.zero_filled
    )
    return read(chunked_input(selected, _axes_of(held), dtype, view.column.name), at)


def _axes_of(positions: Sequence[Position | Term]) -> list[Axis]:
    return [axis for each in positions for axis in each.axes]
