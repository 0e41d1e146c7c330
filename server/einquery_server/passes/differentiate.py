"""Reverse-mode differentiation. One sweep from a loss back to its variables gives all of that loss's gradients.

The sweep writes ordinary aggregates and terms, so the later passes make contractions of them as of any others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, cells, shared_index
from einquery_server.graph.declined import Declined
from einquery_server.graph.gradients import Gradient, Tracked
from einquery_server.graph.nodes import Aggregate, Fallback, Gather, Stored, TopK
from einquery_server.graph.ordering import NthLeast, Ranges
from einquery_server.graph.positions import positions
from einquery_server.graph.rewrite import Graph, read_by, rewrite
from einquery_server.graph.searches import Search
from einquery_server.graph.sparse import SegmentAggregate, SegmentTopK
from einquery_server.graph.terms import FALSE, TRUE, Apply, Node, Read, Substitution, Term, apply, const, read
from einquery_server.passes.adjoints import Adjoint, added, binned, scattered
from einquery_server.passes.slopes import carriers, chained

_PLACES = TopK, SegmentTopK  # they give positions, which have no slope
_NAMES = {
    NthLeast: "a median or a quantile",
    Ranges: "a product aggregate, or a running or moving extreme or variance",
    Search: "a search for the nearest vectors",
}


def differentiate(graph: Graph) -> Graph:
    if not any(isinstance(node, Tracked) for node in graph.nodes):
        return graph
    wanted: dict[Term, set[str]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node, Gradient):
            wanted[node.loss].add(_variable(node).name)
    sweeps: dict[Term, _Sweep] = {}

    def expanded(old: Node, node: Node) -> Term | None:
        if not (isinstance(old, Gradient) and isinstance(node, Gradient)):
            return None
        if old.loss not in sweeps:
            sweeps[old.loss] = _Sweep(node.loss, wanted[old.loss])
        adjoint = sweeps[old.loss].adjoints.get(_variable(node), Adjoint(FALSE))
        return adjoint.substitute(dict(zip(_variable(node).axes, node.axes, strict=True))).filled

    return rewrite(rewrite(graph, expanded), lambda _, node: node.term if isinstance(node, Tracked) else None)


def _variable(gradient: Gradient) -> Tracked:
    (node,) = read_by([gradient.variable])
    assert isinstance(node, Tracked)
    return node


class _Sweep:
    """The adjoint of each node between a loss and the variables with these names."""

    def __init__(self, loss: Term, names: Collection[str]) -> None:
        self.adjoints: dict[Node, Adjoint] = {}
        self._received: dict[Node, list[Adjoint]] = defaultdict(list)
        self._active: set[Node | Term] = set()  # what has a slope by some variable
        nodes = Graph((loss,)).nodes
        for node in nodes:
            varies = [self._note_active(term) for term in node.terms]
            if (isinstance(node, Tracked) and node.name in names) or (any(varies) and not isinstance(node, _PLACES)):
                self._active.add(node)
        self._note_active(loss)
        self._through_term(loss, Adjoint(TRUE), ())
        for node in reversed(nodes):
            if node in self._received:
                self.adjoints[node] = added(self._received[node])
                self._through_node(node, self.adjoints[node])

    def _note_active(self, term: Term) -> bool:
        for part in (*term.parts, term):
            sources = [part.node] if isinstance(part, Read) else carriers(part) if isinstance(part, Apply) else ()
            if not self._active.isdisjoint(sources):
                self._active.add(part)
        return term in self._active

    def _through_node(self, node: Node, adjoint: Adjoint) -> None:
        match node:
            case Tracked() | Stored():
                self._through_term(node.term, adjoint, node.axes)
            case Fallback():  # its careful form differs by rounding alone
                self._through_term(node.fast, adjoint, node.axes)
            case Aggregate(op="sum"):
                self._through_term(node.term, adjoint.where(*node.masks), (*node.axes, *node.over))
            case Aggregate():  # the cells that tie for an extreme have equal shares of it
                best = *node.masks, apply(Op.EQ, node.term, read(node, node.axes))
                share = apply(Op.DIV, TRUE, Adjoint(TRUE).where(*best).summed(node.over).value)
                self._through_term(node.term, adjoint.times(share).where(*best), (*node.axes, *node.over))
            case SegmentAggregate():
                masks = node.masks
                at_entries = {node.group: shared_index(node.over[:1], node.codes)}
                if node.op != "sum":
                    masks = *masks, apply(Op.EQ, node.term, Substitution(at_entries).term(read(node, node.axes)))
                    ties = Adjoint(TRUE).where(*masks).summed_by(node.codes, node.group, node.over)
                    adjoint = adjoint.times(apply(Op.DIV, TRUE, ties.value))
                others = (axis for axis in node.axes if axis is not node.group)
                self._through_term(node.term, adjoint.substitute(at_entries).where(*masks), (*others, *node.over))
            case Gather():
                place = apply(Op.MIN, apply(Op.MAX, node.positions, FALSE), const(cells(node.over) - 1))
                kept = [axis for axis in node.axes if axis in node.source.axes]
                taken = binned(adjoint, place, (axis for axis in node.axes if axis not in kept), node.over)
                self._through_term(node.source, taken, (*kept, *node.over))
            case Ranges(kind="sum"):
                place = positions(node.over)
                inside = apply(Op.LE, node.first, place), apply(Op.LE, place, node.last)
                self._through_term(node.inputs[0], adjoint.where(*inside), (*node.axes, node.over))
            case _:
                what = _NAMES.get(type(node)) or f"a {type(node).__name__} step"
                raise Declined(f"its loss goes through {what}, which cannot be differentiated")

    def _through_term(self, term: Term, adjoint: Adjoint, axes: Iterable[Axis]) -> None:
        """Hand an adjoint over these axes down to the nodes that a term reads."""
        received: dict[Term, list[Adjoint]] = defaultdict(list)

        def give(part: Term, share: Adjoint, over: Iterable[Axis]) -> None:
            if part in self._active:
                received[part].append(share.summed(axis for axis in over if axis not in part.axes))

        give(term, adjoint, axes)
        for part in (term, *reversed(term.parts)):
            if part in received and isinstance(part, Read):
                self._received[part.node].append(scattered(added(received[part]), part))
            elif part in received and isinstance(part, Apply):
                for arg, share in chained(part, added(received[part])):
                    give(arg, share, part.axes)
