"""A contraction of any number of operands becomes contractions of two, in the cheapest order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import opt_einsum

from einquery_server.graph.axes import Axis, union
from einquery_server.graph.inputs import ONE, Given, Input
from einquery_server.graph.nodes import Contraction
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import FLOAT32, INT64, Node, Term, read
from einquery_server.passes.products import source_of

_INT64_MAX = 2**63 - 1


def order_contractions(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        return read(_in_pairs(node), node.axes) if isinstance(node, Contraction) else None

    return rewrite(graph, rule)


def _in_pairs(whole: Contraction) -> Contraction:
    out, pending = whole.axes, list(whole.operands) if len(whole.operands) > 1 else [*whole.operands, ONE]
    between = FLOAT32 if whole.dtype.kind != "i" and whole.dtype.itemsize < 4 else whole.dtype

    def pair(a: Term, b: Term, axes: Sequence[Axis], dtype: np.dtype) -> Contraction:
        magnitudes = (_magnitude(a, whole.bound), _magnitude(b, whole.bound)) if dtype == INT64 else None
        return Contraction(tuple(axes), dtype, (a, b), whole.precision, magnitudes=magnitudes)

    def summed_alone(operand: Term, other: Term, needed: set[Axis]) -> Term:
        kept = [axis for axis in operand.axes if axis in needed or axis in other.axes]
        if len(kept) == len(operand.axes) or other is ONE:
            return operand
        return read(replace(pair(operand, ONE, kept, between), precision="full"), kept)

    for numbers in _path(pending, out):
        b, a = (pending.pop(number) for number in sorted(numbers, reverse=True))
        if next((axis in a.axes for axis in reversed(out) if (axis in a.axes) != (axis in b.axes)), False):
            a, b = b, a  # the result's fastest axis is N
        needed = set(out).union(*(operand.axes for operand in pending))
        a, b = summed_alone(a, b, needed), summed_alone(b, a, needed)
        if pending:
            kept = [axis for axis in union([a.axes, b.axes]) if axis in needed]
            pending.append(read(pair(a, b, kept, between), kept))
    return replace(pair(a, b, out, whole.dtype), alpha=whole.alpha, beta=whole.beta, addend=whole.addend)


def _path(operands: Sequence[Term], out: Sequence[Axis]) -> list[tuple[int, ...]]:
    if len(operands) == 2:
        return [(0, 1)]
    axes = union([*(operand.axes for operand in operands), out])
    letters = {axis: opt_einsum.get_symbol(n) for n, axis in enumerate(axes)}
    inputs = [frozenset(letters[axis] for axis in operand.axes) for operand in operands]
    sizes = {letters[axis]: max(axis.extent, 1) for axis in axes}
    find = opt_einsum.paths.optimal if len(operands) <= 5 else opt_einsum.paths.greedy
    if 5 < len(operands) <= 12:
        find = opt_einsum.paths.branch_2 if len(operands) <= 8 else opt_einsum.paths.branch_1
    return [tuple(pair) for pair in find(inputs, frozenset(letters[axis] for axis in out), sizes)]


def _magnitude(operand: Term, bound: int) -> int:
    if operand.is_truth:
        return 1
    if isinstance(source := source_of(operand), Input):
        return max(map(abs, source.cells.bounds()))
    return (source.magnitude if isinstance(source, Given) else 0) or bound or _INT64_MAX
