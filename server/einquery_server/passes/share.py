"""Nodes that differ only in the names of their axes become one, so equal work is done once and gives equal bits."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Index, cells, content
from einquery_server.graph.inputs import Given, Input
from einquery_server.graph.nodes import Aggregate
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import Apply, Const, Node, Read, Term, read

_COMMUTATIVE = (Op.ADD, Op.MUL, Op.EQ, Op.AND, Op.OR)


def share_nodes(graph: Graph) -> Graph:
    first: dict[Hashable, tuple[Node, list[int]]] = {}

    def rule(_: Node, node: Node) -> Term | None:
        if isinstance(node, Input | Given):
            return None
        key, numbers = signature(node)
        twin, twin_numbers = first.setdefault(key, (node, numbers))
        return None if twin is node else read(twin, (node.axes[numbers.index(number)] for number in twin_numbers))

    return rewrite(graph, rule)


def signature(node: Node) -> tuple[Hashable, list[int]]:
    """A key that is equal for equal nodes, and the number that it gives each of the node's axes."""
    signer = _Signer()
    if isinstance(node, Aggregate):  # which may be read transposed, so its axes are numbered as the term meets them
        term = signer.sign(node.term)
        masks = tuple(map(signer.sign, sorted(node.masks, key=signer.rank)))
        repeats = cells(axis for axis in node.over if axis not in signer.axes)
        numbers = [signer.number(axis) for axis in node.axes]
        key: Hashable = node.op, node.dtype, node.magnitude, node.written, term, masks, repeats, frozenset(numbers)
    else:
        key = type(node), *(signer.sign(getattr(node, field.name)) for field in fields(node))
        numbers = [signer.number(axis) for axis in node.axes]
    return (key, tuple(signer.parts), tuple(axis.extent for axis in signer.axes)), numbers


class _Signer:
    """Numbers axes and terms in the order that it meets them."""

    def __init__(self) -> None:
        self.axes: dict[Axis, int] = {}
        self.parts: list[Hashable] = []
        self._signed: dict[Term, tuple[int]] = {}

    def number(self, axis: Axis) -> int:
        return self.axes.setdefault(axis, len(self.axes))

    def rank(self, term: Term) -> Any:
        """An order for terms that does not depend on what their axes are called."""
        return len(term.parts), sorted(
            (id(source.node), [self.axes.get(axis, -1) for at in source.at for axis in at.axes])
            for source in term.reads
        )

    def sign(self, value: Any) -> Hashable:
        match value:
            case Axis():
                return self.number(value)
            case Index():
                return self.sign(value.axes), content(value.table)
            case Term():
                return self._signed.get(value) or self._term(value)
            case tuple():
                return tuple(map(self.sign, value))
            case np.ndarray():
                return content(value)
        return repr(value)

    def _term(self, term: Term) -> tuple[int]:
        if isinstance(term, Apply):
            args = tuple(sorted(term.args, key=self.rank)) if term.op in _COMMUTATIVE else term.args
            self.parts.append((term.op, self.sign(args)))
        elif isinstance(term, Read):
            self.parts.append((term.node, self.sign(term.at)))
        elif isinstance(term, Const):
            self.parts.append(term.value.hex())
        self._signed[term] = (len(self.parts),)
        return self._signed[term]
