"""A node that is read only through one window is computed only there, so `WHERE i = $1` costs one row of a product."""

from __future__ import annotations

from dataclasses import replace

from einquery_server.graph.axes import Axis
from einquery_server.graph.inputs import Given, Input
from einquery_server.graph.nodes import Gather
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import Node, Read, Term, read
from einquery_server.graph.windows import Window, narrowed, window_of

Push = tuple[int, Window]  # which of a node's axes, and the positions wanted along it


def push_windows(graph: Graph) -> Graph:
    while pushes := _pushes(graph):
        graph = _pushed(graph, pushes)
    return graph


def _pushes(graph: Graph) -> dict[Node, Push]:
    pushes = {}
    for node in graph.nodes if any(map(window_of, graph.nodes)) else ():
        if not (isinstance(node, Input | Given) or window_of(node)):
            first, *others = {_wanted(reader) for reader in graph.readers[node]}
            if first and not others and any(node.axes[first[0]] in term.axes for term in node.terms):
                pushes[node] = first
    return pushes


def _wanted(reader: Node | None) -> Push | None:
    if not (isinstance(reader, Gather) and isinstance(reader.source, Read) and (window := window_of(reader))):
        return None
    (number, at), *others = ((n, at) for n, at in enumerate(reader.source.at) if reader.over[0] in at.axes)
    if others or len(at.axes) > 1:
        return None
    return number, window if isinstance(at, Axis) else window.through(at.table)


def _pushed(graph: Graph, pushes: dict[Node, Push]) -> Graph:
    shortened: dict[Node, Node] = {}

    def rule(old: Node, new: Node) -> Term | None:
        if not (isinstance(old, Gather) and isinstance(old.source, Read) and old.source.node in pushes):
            return None
        assert isinstance(new, Gather) and isinstance(new.source, Read)
        (number, window), whole, at = pushes[old.source.node], new.source.node, new.source.at
        if whole not in shortened:
            axis = whole.axes[number]
            onto = Axis(axis.name, window.axes[0].extent)
            node = whole.map_terms(lambda term: narrowed(term, axis, window, onto))
            shortened[whole] = replace(node, axes=(*whole.axes[:number], onto, *whole.axes[number + 1 :]))
        return read(shortened[whole], (*at[:number], *new.positions.axes, *at[number + 1 :]))

    return rewrite(graph, rule)
