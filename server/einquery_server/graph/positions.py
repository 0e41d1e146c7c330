"""Positions along an axis as values, and reads at positions that kernels compute."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.graph.axes import Axis, intern, union
from einquery_server.graph.inputs import Cells, Input
from einquery_server.graph.nodes import Gather, memory_order
from einquery_server.graph.terms import Read, Substitution, Term, map_reads, read
from einquery_server.tensor.handle import Tensor

_numbers: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Positions(Input):
    """The numbers 0, 1, 2 and so on."""


def positions(axis: Axis) -> Read:
    tensor = Tensor.of(_counting(axis.extent))
    return read(intern((Positions, axis.extent), Positions.of(Cells(tensor), tensor)), [axis])


def _counting(count: int) -> np.ndarray:
    """Plans for a table that grows share one array, for as long as any of them is kept."""
    step = 1 << max(count.bit_length() - 4, 0)
    room = -(-count // step) * step
    if (numbers := _numbers.get(room)) is None:
        numbers = _numbers[room] = np.arange(room)
    return numbers[:count]


def looked_up(term: Term, over: Sequence[Axis], at: Term) -> Term:
    """The term at the cell of `over` that `at` numbers row-major. A number past either end reads that end."""
    inner = {axis: Axis(axis.name, axis.extent) for axis in over}

    def gathered(source: Read) -> Term:
        if inner.keys().isdisjoint(source.axes):
            return source
        axes = union([memory_order(at, at.axes), (a for a in memory_order(source, source.axes) if a not in inner)])
        if set(axes) == set(source.axes):
            axes = memory_order(source, axes)
        node = Gather(axes, source.node.dtype, Substitution(inner).term(source), tuple(inner.values()), at)
        return read(node, axes)

    return map_reads(term, gathered)
