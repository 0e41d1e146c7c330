"""An attached table's column in a graph. Planning learns nothing of its cells, which lie in the chunks of a store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.layout import row_major
from einquery_server.graph.axes import Axis, Position, extents
from einquery_server.graph.declined import Declined
from einquery_server.graph.host_terms import Passing, host_values
from einquery_server.graph.inputs import Cells, Input
from einquery_server.graph.terms import Term, apply, const
from einquery_server.graph.variables import Environment, Variable
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.selection import UNWANTED, OpenColumn, Selection

Wanted = tuple[tuple[int, Position, Passing], ...]
"""Each is a dimension, the positions along it that some rows have, and which of those rows pass a run's filters."""


@dataclass(eq=False)
class ChunkedCells(Cells):
    """Floats, with NaN for NULL. Until `select_chunks` has said which of them a step reads, they cannot be bound."""

    is_known = False
    column: Variable[OpenColumn]
    most_bytes: int = field()
    wanted: Wanted = ()

    def evaluate(self, env: Environment) -> Tensor:
        raise LookupError("no chunks have been selected")

    def values(self) -> NoReturn:
        raise Declined("it needs an attached table's values as keys; store them in a table first")

    def bounds(self) -> NoReturn:
        self.values()

    def exponent(self) -> float:
        return math.inf

    def finite(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return 0


@dataclass(eq=False, kw_only=True)
class SelectedCells(ChunkedCells):
    positions: Sequence[Position | Term]  # along each of the column's dimensions; a term is a host term
    dtype: np.dtype
    zero_filled: bool

    def evaluate(self, env: Environment) -> Tensor:
        source = env[self.column]
        positions = [
            np.broadcast_to(host_values(at, env, at.axes), extents(at.axes)) if isinstance(at, Term) else at.table
            for at in self.positions
        ]
        for dim, at, passing in self.wanted:
            is_wanted = np.zeros(source.column.shape[dim], bool)
            is_wanted[at.table[env[passing]]] = True
            positions[dim] = np.where(is_wanted[positions[dim]], positions[dim], UNWANTED)
        selection = Selection(source, positions, self.dtype, self.zero_filled)
        selection.note()
        return Tensor(selection, row_major(selection.shape), source.title)


def chunked_input(cells: ChunkedCells, axes: Sequence[Axis], dtype: np.dtype, name: str) -> Input:
    own, shape = tuple(Axis(axis.name, axis.extent) for axis in axes), extents(axes)
    return Input(own, dtype, cells, row_major(shape), math.prod(shape), name)


def is_present(value: Term) -> Term:
    """Whether a chunked cell is not NULL. Kernels compare as SQL does, in which only NaN is above infinity."""
    return apply(Op.LE, value, const(math.inf))
