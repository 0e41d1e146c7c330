"""Reads through the keys of a sparse table go to the kernels that take 32-bit positions.

A column that is read in another order than its table has is put in that order once, for each version of the table.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from einquery_kernels.layout import row_major
from einquery_kernels.segments import Segments
from einquery_server.graph.axes import Axis, Index, intern
from einquery_server.graph.inputs import Cells, Input
from einquery_server.graph.nodes import Gather, Reduction, Stored, fit, laid_out, memory_order, reduce
from einquery_server.graph.positions import looked_up
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.sparse import Fused, MaskedProduct, ProductSlots, Sampled, SegmentReduction, resident
from einquery_server.graph.structure import shared, taken
from einquery_server.graph.terms import FLOAT64, INT64, Apply, Node, Read, Term, map_reads, read
from einquery_server.graph.variables import Environment
from einquery_server.passes.gathered import replace_largest
from einquery_server.tensor.handle import Storage, Tensor

_CHUNK = 1024  # entries that are reduced together where all of them are


def read_through_positions(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if isinstance(node, Gather):
            return _picked_in_two_steps(node)
        if not isinstance(node, Stored | Reduction | Fused):
            return None
        ready = _ready(node)
        return ready if isinstance(ready, Term) else None if ready is node else read(ready, node.axes)

    is_sparse = any(axis.compressed for node in graph.nodes for term in node.terms for axis in term.axes)
    return rewrite(graph, rule) if is_sparse else graph


def _ready(node: Node) -> Node | Term:
    node = node.map_terms(lambda term: map_reads(term, _in_its_order))
    if isinstance(node, ProductSlots | MaskedProduct):
        return node.map_terms(_by_sides(node.sides))
    if not isinstance(node, Stored | Reduction) or (entries := _gathered_along(node.term)) is None:
        return node
    if isinstance(node, Stored):
        is_exact = not (isinstance(node.term, Read) and _may_pass_53_bits(node.term.node))
        return Sampled(node.axes, node.dtype, node.term, entries) if is_exact else node
    if entries in node.axes:
        return Sampled(node.axes, node.dtype, node.term, entries, node.op, node.over)
    chunks = shared(_chunks, entries.extent)
    group = Axis("chunk", chunks.rows)
    axes = tuple(group if axis is entries else axis for axis in memory_order(node.term, node.term.axes))
    partial = read(SegmentReduction(axes, FLOAT64, node.op, node.term, entries, group, chunks), axes)
    return reduce(node.op, partial, node.axes)


def _chunks(entries: int) -> Segments:
    return Segments(np.append(np.arange(0, entries, _CHUNK), entries))


def _may_pass_53_bits(node: Node) -> bool:
    if node.dtype.kind not in "iu" or node.dtype.itemsize < 8:
        return False
    return not isinstance(node, Input) or max(map(abs, node.cells.bounds())) > 2**53


def _gathered_along(term: Term) -> Axis | None:
    indices = (at for source in term.reads for at in source.at if isinstance(at, Index) and len(at.axes) == 1)
    return next((at.axes[0] for at in indices if at.axes[0].compressed), None)


def _by_sides(sides: tuple[Axis, Axis]) -> Callable[[Term], Term]:
    """A product's kernel reads each side's inputs as they lie, and what depends on one side is computed before it."""

    def stored(term: Term) -> Term:
        ready = _ready(laid_out(fit(term), term.axes, FLOAT64).node)
        assert isinstance(ready, Node)
        return read(ready, term.axes)

    def one_sided(part: Apply) -> Term | None:
        return stored(part) if len(part.axes) == 1 else None

    def as_it_lies(source: Read) -> Term:
        return source if source.axes in ((), source.at) or set(source.axes) - set(sides) else stored(source)

    return lambda term: map_reads(replace_largest(term, one_sided), as_it_lies)


def _picked_in_two_steps(node: Gather) -> Term | None:
    """The position at each entry picked, and then the cell there."""
    source, entries = node.source, node.over[0]
    if not (isinstance(source, Read) and len(node.over) == 1 and entries.compressed):
        return None
    along = [number for number, at in enumerate(source.at) if entries in at.axes]
    if len(along) != 1 or not isinstance(at := source.at[along[0]], Index) or len(at.axes) > 1:
        return None
    inner = source.node.axes[along[0]]
    inner = Axis(inner.name, inner.extent)
    places = laid_out(looked_up(resident(at.table, [entries]), [entries], node.positions), node.positions.axes, INT64)
    return read(
        replace(
            node,
            source=read(source.node, (inner if each is at else each for each in source.at)),
            over=(inner,),
            positions=places,
        ),
        node.axes,
    )


def _in_its_order(source: Read) -> Term:
    node = source.node
    if not (isinstance(node, Input) and node.name and len(node.axes) == 1 and node.axes[0].compressed):
        return source
    (at,) = source.at
    if not (isinstance(at, Index) and len(at.axes) == 1 and at.axes[0].compressed and len(at.table) <= node.size):
        return source
    cells, size = _Reordered(node.cells, shared(_Copies, at.table), node.dtype), len(at.table)
    made = Input((Axis(node.axes[0].name, size),), node.dtype, cells, row_major([size]), size, node.name)
    return read(intern((_Reordered, id(node.cells), id(at.table)), made), at.axes)


def is_reordered(cells: Cells) -> bool:
    """Whether a plan keeps a copy of a column alive through it."""
    return isinstance(cells, _Reordered)


class _Copies:
    """The columns that have been put in one order. Each lasts as long as its original."""

    def __init__(self, positions: np.ndarray) -> None:
        self._positions = positions
        self._made: weakref.WeakKeyDictionary[Storage, Tensor] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._positions)

    def of(self, tensor: Tensor) -> Tensor:
        if (copy := self._made.get(tensor.storage)) is None:
            copy = self._made.setdefault(tensor.storage, Tensor.of(taken(tensor.data, self._positions), tensor.name))
        return copy


class _Reordered(Cells):
    def __init__(self, original: Cells, copies: _Copies, dtype: np.dtype) -> None:
        self._original, self._copies, self._itemsize = original, copies, dtype.itemsize

    def evaluate(self, env: Environment) -> Tensor:
        return self._copies.of(env[self._original])

    def bounds(self) -> tuple[int, int]:
        return self._original.bounds()

    @property
    def nbytes(self) -> int:
        return len(self._copies) * (self._itemsize + 4)
