"""Adjoints, which are the derivatives of a loss by the cells of a term or a node. `differentiate` moves them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import (
    Axis,
    Index,
    Position,
    cells,
    extents,
    index,
    table_over,
    tabulable,
    tied,
    union,
    unravel,
)
from einquery_server.graph.bins import in_bin
from einquery_server.graph.inputs import constant, host_cells, is_on_host
from einquery_server.graph.nodes import Aggregate, fit
from einquery_server.graph.sparse import SegmentAggregate
from einquery_server.graph.terms import (
    FALSE,
    FLOAT64,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    read,
    select,
    spans_join,
    total,
)
from einquery_server.tensor.scatter import occurrences

_MOST_PADDING = 4  # a table of each cell's readers may be this many times as large as they and the cells together


@dataclass(frozen=True)
class Adjoint:
    """`value` where the masks pass, and 0 elsewhere.

    A cell that the loss does not read is masked, not multiplied by 0, since its own slope may be infinite or NaN.
    """

    value: Term
    masks: tuple[Term, ...] = ()

    @property
    def filled(self) -> Term:
        return select(all_of(self.masks), self.value, FALSE)

    def times(self, factor: Term) -> Adjoint:
        return Adjoint(apply(Op.MUL, self.value, factor), self.masks)

    def where(self, *conditions: Term) -> Adjoint:
        return Adjoint(self.value, tuple(conjuncts(all_of([*self.masks, *conditions]))))

    def substitute(self, mapping: Mapping[Axis, Position]) -> Adjoint:
        substitution = Substitution(mapping)
        return Adjoint(substitution.term(self.value), tuple(map(substitution.term, self.masks)))

    def summed(self, axes: Iterable[Axis]) -> Adjoint:
        """A sum that no cell passes is computed as 0, and any sum of 0 is then masked in its turn."""
        over = tuple(axes)
        inner = tuple(mask for mask in self.masks if set(mask.axes) & set(over))
        if not inner and set(self.value.axes).isdisjoint(over):
            return self.times(const(cells(over)))
        kept = tuple(axis for axis in union(term.axes for term in (self.value, *inner)) if axis not in over)
        value = read(Aggregate(kept, FLOAT64, "sum", self.value, inner, over, written=False), kept)
        outer = Adjoint(value, tuple(mask for mask in self.masks if mask not in inner))
        return outer.where(nonzero(value)) if inner else outer

    def summed_by(self, codes: np.ndarray, group: Axis, over: Sequence[Axis]) -> Adjoint:
        """Sum over some axes, each position of the first into the position of `group` that its code gives."""
        kept = (group, *(a for a in union(term.axes for term in (self.value, *self.masks)) if a not in over))
        node = SegmentAggregate(kept, FLOAT64, "sum", self.value, self.masks, tuple(over), group, codes, written=False)
        return Adjoint(read(node, kept)).where(nonzero(read(node, kept)))


def nonzero(term: Term) -> Term:
    return apply(Op.NOT, apply(Op.EQ, term, FALSE))


def added(adjoints: Sequence[Adjoint]) -> Adjoint:
    """What several readers of the same cells give together."""
    common = tuple(mask for mask in adjoints[0].masks if all(mask in other.masks for other in adjoints))
    rests = [Adjoint(each.value, tuple(mask for mask in each.masks if mask not in common)) for each in adjoints]
    value = total(rest.filled for rest in rests)
    result = Adjoint(value if spans_join(value) else fit(value), common)
    return result.where(nonzero(result.value)) if all(rest.masks for rest in rests) else result


def binned(adjoint: Adjoint, cell: Term, over: Iterable[Axis], targets: Sequence[Axis]) -> Adjoint:
    """Sum over some axes, each cell into the one of `targets` that `cell` numbers row-major."""
    flat = Axis("cell", cells(targets))
    return adjoint.where(in_bin(cell, flat)).summed(over).substitute({flat: _numbered(targets)})


def _numbered(axes: Sequence[Axis]) -> Position:
    return Index(tuple(axes), np.arange(cells(tabulable(axes))).reshape(extents(axes)))


def scattered(adjoint: Adjoint, source: Read) -> Adjoint:
    """From the adjoint of a read, that of its node: each cell gets the sum over the places that read it."""
    fresh = {axis: replace(axis) for axis in source.node.axes}  # the reader may have the node's own
    named: dict[Axis, Position] = {new: axis for axis, new in fresh.items()}
    for axes, dims in tied((at.axes, (own, at)) for own, at in zip(source.node.axes, source.at, strict=True)):
        if len(dims) == 1 and isinstance(dims[0][1], Axis):
            named[dims[0][1]] = dims[0][0]
            continue
        targets = [fresh[own] for own, _ in dims]
        strides = [math.prod(extents(targets[n + 1 :])) for n in range(len(targets))]
        cell = np.zeros(extents(tabulable(axes)), np.int64)
        for (_, at), stride in zip(dims, strides, strict=True):
            cell += table_over(at, axes).astype(np.int64) * stride
        adjoint = _inverted(adjoint, cell, axes, targets)
    return adjoint.substitute(named)


def _inverted(adjoint: Adjoint, cell: np.ndarray, axes: Sequence[Axis], targets: Sequence[Axis]) -> Adjoint:
    """Sum over `axes` into `targets`. Each target gathers from the places that read it, unless some have very many."""
    known = [mask for mask in adjoint.masks if is_on_host(mask) and set(mask.axes) <= set(axes)]
    passes = np.ones(extents(axes), bool)
    for mask in known:
        passes &= host_cells(mask, axes)
    if not len(places := np.flatnonzero(passes)):
        return adjoint.where(FALSE).summed(axes)
    wanted = cell.ravel()[places]
    ranks = occurrences(wanted)
    reader = Axis("reader", int(ranks.max()) + 1)
    is_uneven = cells([*targets, reader]) > _MOST_PADDING * (len(places) + cells(targets))
    if len(axes) == 1 and (is_uneven or (axes[0].compressed and reader.extent > 1)):
        flat = Axis("cell", cells(targets))
        return adjoint.summed_by(cell, flat, axes).substitute({flat: _numbered(targets)})
    if is_uneven:
        return binned(adjoint, constant(cell, axes), axes, targets)
    made = tabulable([*targets, reader] if reader.extent > 1 else targets)
    table = np.full((cells(targets), reader.extent), -1)
    table[wanted, ranks] = places
    table = table.reshape(extents(made))
    parts = unravel(np.maximum(table, 0), axes) if axes else []
    moved = Adjoint(adjoint.value, tuple(mask for mask in adjoint.masks if mask not in known))
    moved = moved.substitute({axis: index(made, part) for axis, part in zip(axes, parts, strict=True)})
    return (moved if table.min() >= 0 else moved.where(constant(table >= 0, made))).summed(made[len(targets) :])
