"""Sums, counts and extremes over the summed axes of a frame, for each cell of the kept ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import EMPTY_REDUCTIONS, Op, Reduction
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.narrow_groups import PassingGroups, any_passing, narrow_members, reads_chunks
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, cells, intern, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant, host_cells, is_on_host, prefix_lengths
from einquery_server.graph.nodes import Aggregate
from einquery_server.graph.terms import (
    EXACT_IN_FLOAT64,
    FALSE,
    FLOAT64,
    INT64,
    TRUE,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    read,
    select,
)

_MASKS_ON_HOST = 1 << 22  # up to this many cells, planning works out which groups exist


@dataclass(frozen=True)
class Sums:
    planner: Planner
    kept: tuple[Axis, ...]
    summed: tuple[Axis, ...]

    @property
    def most(self) -> int:
        """No group has more rows."""
        return cells(self.summed)

    def count(self, masks: Sequence[Term]) -> Term:
        """How many cells pass the masks."""
        return select(all_of(self.split(masks)[0]), self.exact_sum(TRUE, masks, 1), FALSE)

    def any(self, masks: Sequence[Term]) -> Term:
        """Whether any cell passes the masks."""
        outer, inner = self.split(masks)
        axes = union(mask.axes for mask in inner)
        if not inner:
            return all_of(outer)
        along = [axis for axis in axes if axis in self.summed]
        if (
            len(inner) == len(along) == 1
            and not is_on_host(inner[0])
            and (prefix := prefix_lengths(inner[0], along[0]))
        ):
            return all_of([*outer, _known(prefix[1] > 0, prefix[0])])
        if all(map(is_on_host, inner)) and (len(inner) == 1 or cells(axes) <= _MASKS_ON_HOST):
            passes = functools.reduce(np.logical_and, (host_cells(mask, axes) for mask in inner))
            found = np.asarray(passes.any(tuple(n for n, axis in enumerate(axes) if axis in self.summed)))
            return all_of([*outer, _known(found, [axis for axis in axes if axis in self.kept])])
        if exists := any_passing(inner, self.kept):
            return all_of([*outer, exists])
        return all_of([*outer, apply(Op.LT, FALSE, self.count(masks if reads_chunks(inner) else inner))])

    def sum(self, term: Term, masks: Sequence[Term], written: bool = True) -> Term:
        """The float64 sum over the cells that pass. Where none does, it may be anything."""
        return self._aggregate("sum", term, masks, None, written)

    def exact_sum(self, term: Term, masks: Sequence[Term], magnitude: int) -> Term:
        """The sum of integers that are at most `magnitude` in size."""
        if magnitude * cells(self.summed) >= 2**63:
            raise Declined("its sum of integers might not fit in 64 bits; cast the values to DOUBLE")
        return self._aggregate("sum", term, masks, magnitude)

    def extreme(self, op: Reduction, term: Term, masks: Sequence[Term]) -> Term:
        return self._aggregate(op, term, masks)

    def split(self, masks: Sequence[Term]) -> tuple[list[Term], list[Term]]:
        """The masks that hold or fail for a whole group, and the rest."""
        parts = conjuncts(all_of(masks))
        outer = [mask for mask in parts if set(mask.axes) <= set(self.kept)]
        return outer, [mask for mask in parts if mask not in outer]

    def _aggregate(
        self, op: Reduction, term: Term, masks: Sequence[Term], magnitude: int | None = None, written: bool = True
    ) -> Term:
        is_wide = (magnitude or 0) * cells(self.summed) > EXACT_IN_FLOAT64
        in_chunks = reads_chunks([term, *masks])
        groups = PassingGroups(self.planner, masks if in_chunks and not is_wide else (), self.kept, self.summed)
        kept, term, masks = groups.axes, groups(term), list(map(groups, self.split(masks)[1]))
        narrowing = Narrowing(self.planner, masks, self.summed, cells((*kept, *self.summed)), roomy=in_chunks)
        term, masks, over = narrow_members(self.planner, narrowing(term), narrowing.masks, kept, narrowing.axes)
        return groups.restored(
            _reduced(op, term, masks, kept, over, magnitude, written, is_wide), const(EMPTY_REDUCTIONS[op])
        )


def _reduced(
    op: Reduction,
    term: Term,
    masks: tuple[Term, ...],
    kept: Sequence[Axis],
    over: tuple[Axis, ...],
    magnitude: int | None,
    written: bool,
    is_wide: bool,
) -> Term:
    if not (masks or is_wide or set(term.axes) & set(over)):
        repeated = apply(Op.MUL, term, const(cells(over)))
        return term if op != "sum" else repeated if magnitude is not None else apply(Op.ADD, repeated, FALSE)
    used = union(part.axes for part in (term, *masks))
    own = tuple(axis for axis in kept if axis in used)
    node = Aggregate(own, INT64 if is_wide else FLOAT64, op, term, masks, over, magnitude, written)
    key = Aggregate, op, id(term), frozenset(map(id, masks)), *map(id, (*own, *over)), len(own), magnitude, written
    return read(intern(key, node), own)


def _known(passes: np.ndarray, axes: Sequence[Axis]) -> Term:
    return TRUE if passes.all() else constant(passes, axes)
