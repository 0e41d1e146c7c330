"""A *link* is a mask that says that two axes agree on a key: `code[p] = code[q]`.

Two sparse tables are joined by a link between their entries, and grouped by a link between the entries and an axis of
groups. A link is an ordinary term, so whatever does not know it still gets the right answer, by visiting every cell of
both axes. The rules that do know it visit only those that pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Position, intern, shared_index
from einquery_server.graph.inputs import Cells, Input
from einquery_server.graph.structure import composed, determined, segments_of
from einquery_server.graph.terms import Read, Term, apply, is_op, map_reads, read
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Codes(Input):
    """The numbers 0, 1, 2 and so on, which a link reads at each side's codes."""


class Link(NamedTuple):
    mask: Term
    near: Position
    far: Position
    size: int  # every code is under it

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.near.axes, *self.far.axes)

    @property
    def pairs(self) -> int:
        """How many cells pass."""
        near, far = (segments_of(side.table, self.size).lengths.astype(np.int64) for side in (self.near, self.far))
        return int(near @ far)

    def seen_from(self, axis: Axis) -> Link:
        return self if axis in self.near.axes else self._replace(near=self.far, far=self.near)

    def carried(self, term: Term) -> Term:
        """The term, with each read along the near axis that the code determines made along the far one instead."""

        def moved(at: Position) -> Position | None:
            if self.near.axes[0] not in at.axes:
                return at
            lookup = determined(at.table, self.near.table, self.size) if len(at.axes) == 1 else None
            return None if lookup is None else through(lookup, self.far)

        def change(source: Read) -> Term:
            positions = list(map(moved, source.at))
            return source if None in positions else read(source.node, filter(None, positions))

        return map_reads(term, change)


def through(lookup: np.ndarray, at: Position) -> Position:
    """The position that a lookup gives for one along a single axis."""
    return shared_index(at.axes, lookup if isinstance(at, Axis) else composed(lookup, at.table))


def link(near: Position, far: Position, size: int) -> Link:
    tensor = Tensor.of(np.arange(size, dtype=np.int32))
    codes = intern((Codes, size), Codes.of(Cells(tensor), tensor))
    return Link(apply(Op.EQ, read(codes, [near]), read(codes, [far])), near, far, size)


def links_in(masks: Iterable[Term]) -> list[Link]:
    """Those with one axis on each side. It may be the same one."""
    found = []
    for mask in masks:
        sides = [arg for arg in mask.args if isinstance(arg, Read) and isinstance(arg.node, Codes)]
        if is_op(mask, Op.EQ) and [len(side.axes) for side in sides] == [1, 1]:
            found.append(Link(mask, sides[0].at[0], sides[1].at[0], sides[0].node.axes[0].extent))
    return found
