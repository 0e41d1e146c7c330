"""A contraction of any number of operands becomes real contractions of two, in a cheap order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_server.graph.axes import Axis, cells, union
from einquery_server.graph.complex_numbers import PART, real_factors
from einquery_server.graph.inputs import ONE, Given, Input
from einquery_server.graph.nodes import Contraction
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import FLOAT32, INT64, Node, Read, Term, read
from einquery_server.passes.paths import FEW_OPERANDS, find_path
from einquery_server.passes.products import source_of

_INT64_MAX = 2**63 - 1


def order_contractions(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        return read(_in_pairs(node), node.axes) if isinstance(node, Contraction) else None

    return rewrite(graph, rule)


def _in_pairs(whole: Contraction) -> Contraction:
    out, operands = whole.axes, whole.operands if len(whole.operands) > 1 else (*whole.operands, ONE)
    between = FLOAT32 if whole.dtype.kind != "i" and whole.dtype.itemsize < 4 else whole.dtype
    path = whole.path or find_path([operand.axes for operand in operands], out)
    tensors = dict(enumerate(operands))
    uses = Counter(axis for axes in (out, *(operand.axes for operand in operands)) for axis in axes)
    is_network = len(operands) > FEW_OPERANDS

    def pair(a: Term, b: Term, axes: Sequence[Axis], dtype: np.dtype) -> Contraction:
        if whole.is_complex and PART in a.axes and PART in b.axes:
            a, b = (b, a) if cells(a.axes) < cells(b.axes) else (a, b)
            summed = [axis for axis in a.axes if axis not in axes]
            a, b = real_factors(a, b, summed, b.node.dtype if isinstance(b, Read) else between)
        magnitudes = (_magnitude(a, whole.bound), _magnitude(b, whole.bound)) if dtype == INT64 else None
        return Contraction(tuple(axes), dtype, (a, b), whole.precision, magnitudes=magnitudes)

    def stored(axes: Sequence[Axis]) -> list[Axis]:
        """An intermediate's axes. In a network, those of one cell would pile up."""
        return sorted((axis for axis in axes if axis.extent > 1 or not is_network), key=lambda axis: axis is PART)

    def summed_alone(operand: Term, other: Term) -> Term:
        kept = stored([axis for axis in operand.axes if uses[axis] or axis in other.axes])
        if len(kept) == len(stored(operand.axes)) or other is ONE:
            return operand
        return read(replace(pair(operand, ONE, kept, between), precision="full"), kept)

    for number, (left, right) in enumerate(path, len(operands)):
        a, b = tensors.pop(left), tensors.pop(right)
        uses.subtract([*a.axes, *b.axes])
        if is_network and tensors:
            a, b = (b, a) if cells(a.axes) < cells(b.axes) else (a, b)  # the larger's axes keep their order
        elif next((axis in a.axes for axis in reversed(out) if (axis in a.axes) != (axis in b.axes)), False):
            a, b = b, a  # the result's fastest axis is N
        a, b = summed_alone(a, b), summed_alone(b, a)
        if tensors:
            uses.update(kept := stored([axis for axis in union([a.axes, b.axes]) if uses[axis]]))
            tensors[number] = read(pair(a, b, kept, between), kept)
    return replace(pair(a, b, out, whole.dtype), alpha=whole.alpha, beta=whole.beta, addend=whole.addend)


def _magnitude(operand: Term, bound: int) -> int:
    if operand.is_truth:
        return 1
    if isinstance(source := source_of(operand), Input):
        return max(map(abs, source.cells.bounds()))
    return (source.magnitude if isinstance(source, Given) else 0) or bound or _INT64_MAX
