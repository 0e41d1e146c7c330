"""The kinds of node that work on the entries of sparse tensors.

The first two are logical. Their semiring is their `op` over the outermost operation of their term: a sum of products,
a minimum of sums, a maximum of minima, or a sum of ones. Where no entry passes, they hold the `op`'s identity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import EMPTY_REDUCTIONS
from einquery_kernels.formula import Reduction as Reducer
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.segments import Segments
from einquery_server.graph.axes import Axis, Position, extents, shared_index
from einquery_server.graph.inputs import Cells as Values
from einquery_server.graph.inputs import Input, zero_filled
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.structure import order_of, shared
from einquery_server.graph.terms import Node, Read, Term, all_of, const, read, select
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Sparse(Node):
    """Its structure is fixed when it is planned, so it cannot be narrowed to a window."""


@dataclass(frozen=True, eq=False, repr=False)
class SegmentAggregate(Sparse):
    """As `Aggregate`, where the first axis of `over` has entries, and entry `e` is in the group `codes[e]` alone."""

    op: Reducer
    term: Term  # which does not vary along `group`
    masks: tuple[Term, ...]
    over: tuple[Axis, ...]
    group: Axis
    codes: np.ndarray
    magnitude: int | None = None
    written: bool = True


@dataclass(frozen=True, eq=False)
class Meeting:
    """How the entries of two sparse matrices meet: each side's have a key, and a line of the result."""

    keys: tuple[np.ndarray, np.ndarray]
    key_count: int
    lines: tuple[np.ndarray, np.ndarray]  # the row of each left entry, and the column of each right one
    shape: tuple[int, int]

    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True, eq=False, repr=False)
class SparseProduct(Sparse):
    """A term reduced over each cell's pairs of entries. With no `op`, it says whether the cell has any.

    It is never stored. It is read at the entries of another table, or its cells are listed by `product_cells`.
    """

    op: Reducer | None
    term: Term
    sides: tuple[Axis, Axis]
    meeting: Meeting


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Sparse):
    """Its kernel computes its terms as it reads."""


@dataclass(frozen=True, eq=False, repr=False)
class Sampled(Fused):
    """A term whose reads go through positions along `entries`, reduced over the axes `over`."""

    term: Term
    entries: Axis
    op: Reducer = "sum"
    over: tuple[Axis, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class SegmentReduction(Fused):
    """A term reduced over runs of `entries`, one for each position of `group`."""

    op: Reducer
    term: Term
    entries: Axis
    group: Axis
    segments: Segments


@dataclass(frozen=True, eq=False, repr=False)
class ProductSlots(Fused):
    """Some rows of a sparse product, in the planes of `ops.sparse_product`. Their left entries begin at `first`."""

    ops: tuple[Reducer, ...]
    totals: tuple[Term, ...]
    sides: tuple[Axis, Axis]
    columns: Term
    first: int
    pairs: Pairs


@dataclass(frozen=True, eq=False, repr=False)
class MaskedProduct(Fused):
    op: Reducer
    term: Term
    sides: tuple[Axis, Axis]
    keys: tuple[Term, Term]
    cells: Cells


@dataclass(frozen=True, eq=False, repr=False)
class SegmentTopK(Sparse):
    scores: Term
    tiers: Term
    segments: Segments
    largest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Nonzero(Sparse):
    """The first positions along its one axis at which a mask holds, and then that axis's extent."""

    mask: Term


@dataclass(frozen=True, eq=False, repr=False)
class Concatenation(Sparse):
    parts: tuple[Term, ...]


def concatenated(parts: Sequence[tuple[Term, Axis]], along: Axis, others: Sequence[Axis], dtype: np.dtype) -> Read:
    """Terms one after another, each given with its own axis in the place of `along`."""
    stored, axes = tuple(laid_out(term, (own, *others), dtype) for term, own in parts), (along, *others)
    return read(stored[0].node if len(stored) == 1 else Concatenation(axes, dtype, stored), axes)


def identity_outside(op: Reducer, term: Term, masks: Sequence[Term]) -> Term:
    return zero_filled(term, masks) if op == "sum" else select(all_of(masks), term, const(EMPTY_REDUCTIONS[op]))


def sorted_by(entries: Axis, codes: np.ndarray) -> Position:
    """The entries in the order of their codes, as a position over an axis of their own."""
    order, axis = order_of(codes), Axis(entries.name, entries.extent, compressed=True)
    return axis if order is None else shared_index((axis,), order)


def resident(table: np.ndarray, axes: Sequence[Axis]) -> Read:
    """A read of a long array of `structure`. Plans that have the same array have the same copy on a device."""
    assert table.shape == extents(axes)
    return read(shared(_input, table), axes)


def _input(table: np.ndarray) -> Input:
    tensor = shared(Tensor.of, table)
    return Input.of(Values(tensor), tensor)
