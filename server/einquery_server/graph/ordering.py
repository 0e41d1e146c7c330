"""Nodes that depend on the order of cells, by value or along an axis, and the functions that make them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.ops.ranges.kinds import RangeKind
from einquery_server.graph.axes import Axis, cells, index, union
from einquery_server.graph.nodes import TopK, compact, memory_order
from einquery_server.graph.terms import FLOAT64, INT64, Node, Read, Substitution, Term, read


@dataclass(frozen=True, eq=False, repr=False)
class NthLeast(Node):
    """Along its last axis, the values that would be at `rank` and just after it if the cells of `over` were sorted."""

    values: Term
    over: tuple[Axis, ...]
    rank: Term


@dataclass(frozen=True, eq=False, repr=False)
class Ranges(Node):
    """A reduction of the inputs from position `first` to `last` of `over`, which stands where axis `along` does."""

    kind: RangeKind
    inputs: tuple[Term, ...]
    over: Axis
    along: int
    first: Term
    last: Term


@dataclass(frozen=True, eq=False, repr=False)
class Inverse(Node):
    """For each position of the axis numbered `along`, the position of `over` at which the permutation holds it."""

    permutation: Term
    over: Axis
    along: int


def nth_least(values: Term, over: Sequence[Axis], rank: Term) -> tuple[Term, Term]:
    rows = memory_order(values, (axis for axis in union([values.axes, rank.axes]) if axis not in over))
    node = NthLeast((*rows, Axis("next", 2)), FLOAT64, values, memory_order(values, over), compact(rank, INT64))
    return read(node, (*rows, index((), np.array(0)))), read(node, (*rows, index((), np.array(1))))


def ranges(kind: RangeKind, inputs: Sequence[Term], over: Axis, line: Axis, first: Term, last: Term) -> Read:
    """The result has `line` in the place of `over`. The inputs must not vary along `line`."""
    every = union([*(term.axes for term in (*inputs, first, last)), [over]])
    order = memory_order(max(inputs, key=lambda term: cells(term.axes)), (axis for axis in every if axis is not line))
    axes = tuple(line if axis is over else axis for axis in order)
    ends = compact(first, INT64), compact(last, INT64)
    return read(Ranges(axes, FLOAT64, kind, tuple(inputs), over, order.index(over), *ends), axes)


def inverse(permutation: Term, line: Axis) -> Read:
    over, axes = Axis(line.name, line.extent), memory_order(permutation, permutation.axes)
    stored = Substitution({line: over}).term(compact(permutation, INT64))
    return read(Inverse(axes, INT64, stored, over, axes.index(line)), axes)


def sorting(scores: Term, line: Axis, descending: bool) -> Read:
    """The positions of a line in the order of their scores. Equal ones keep their order."""
    rows = memory_order(scores, (axis for axis in scores.axes if axis is not line))
    return read(TopK((*rows, Axis("rank", line.extent)), INT64, scores, (line,), descending), (*rows, line))
