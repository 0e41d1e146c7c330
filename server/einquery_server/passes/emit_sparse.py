"""Give each sparse node to its step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Formula
from einquery_kernels.layout import Mode, Strided
from einquery_server import memory
from einquery_server.graph import sparse
from einquery_server.graph.axes import FIRST, Axis, Index, extents
from einquery_server.graph.declined import NoRoom
from einquery_server.graph.inputs import Cells
from einquery_server.graph.structure import shared
from einquery_server.graph.terms import Node, Read, Term
from einquery_server.passes.formulas import formula_of
from einquery_server.passes.views import view
from einquery_server.runtime import steps
from einquery_server.runtime.steps import Operand, Step
from einquery_server.tensor.handle import Tensor


def sparse_step(node: sparse.Sparse, done: Mapping[Node, Step]) -> Step:
    shape, dtype = extents(node.axes), node.dtype

    def whole(source: Term) -> Operand:
        assert isinstance(source, Read)
        return view(done[source.node], source.at, source.axes)

    match node:
        case sparse.Sampled():
            axes = (*node.axes, *node.over)
            return steps.Sample(shape, dtype, *_over_entries(node.term, axes, node.entries, done), node.op)
        case sparse.SegmentReduction():
            axes = tuple(node.entries if axis is node.group else axis for axis in node.axes)
            parts = _over_entries(node.term, axes, node.entries, done, node.group.name)
            return steps.SegmentReduce(shape, dtype, *parts, node.op, node.segments)
        case sparse.ProductSlots():
            formulas, left, right = _over_pairs(node.totals, node.sides, done)
            left = [_some(operand, node.first, node.pairs.left.entries) for operand in left]
            totals = tuple(zip(node.ops, formulas, strict=True))
            return steps.SparseProduct(
                shape, dtype, (whole(node.columns), *left, *right), node.pairs, len(left), totals
            )
        case sparse.MaskedProduct():
            (formula,), left, right = _over_pairs([node.term], node.sides, done)
            operands = (*map(whole, node.keys), *left, *right)
            return steps.MaskedProduct(shape, dtype, operands, node.cells, len(left), node.op, formula)
        case sparse.SegmentTopK():
            return steps.SegmentTopK(shape, dtype, (whole(node.scores), whole(node.tiers)), node.segments, node.largest)
        case sparse.Nonzero():
            return steps.Nonzero(shape, dtype, (whole(node.mask),))
        case sparse.Concatenation():
            return steps.Concatenate(shape, dtype, tuple(map(whole, node.parts)))
    raise TypeError(f"no step computes a {type(node).__name__}")


def _over_entries(
    term: Term, axes: Sequence[Axis], entries: Axis, done: Mapping[Node, Step], name: str = ""
) -> tuple[tuple[Operand, ...], Formula, int, tuple[int | None, ...]]:
    """A step's operands, its formula, its mode along the entries, and where each input's positions are."""
    (formula, reads), place = formula_of(term), axes.index(entries)
    inputs, tables, through = [], dict[Tensor, int](), []
    for source in reads:
        operand, table = _indexed(done[source.node], source, axes, entries)
        inputs.append(operand)
        tensor = None if table is None else shared(Tensor.of, table)
        through.append(None if tensor is None else tables.setdefault(tensor, len(reads) + len(tables)))
    loads = (steps.Load.like(tensor, Cells(tensor)) for tensor in tables)
    positions = [Operand(load, load.modes, 0, (name or entries.name,)) for load in loads]
    if name:  # which is what a request calls the rows, in its block options
        inputs = [replace(each, names=(*each.names[:place], name, *each.names[place + 1 :])) for each in inputs]
    return (*inputs, *positions), formula, place, tuple(through)


def _indexed(step: Step, source: Read, axes: Sequence[Axis], entries: Axis) -> tuple[Operand, np.ndarray | None]:
    """A view with one stride along the entries, and the positions along that, unless they count up from 0."""
    gathered = [n for n, at in enumerate(source.at) if isinstance(at, Index) and at.axes == (entries,)]
    if any(entries in at.axes for n, at in enumerate(source.at) if n not in gathered):
        gathered = []
    operand = view(step, [FIRST if n in gathered else at for n, at in enumerate(source.at)], axes)
    if gathered and operand.step is not step:  # the other positions needed a copy, which has other modes
        gathered, operand = [], view(step, source.at, axes)
    place = axes.index(entries)
    mode = step.modes[gathered[0]] if gathered else operand.modes[place]
    if len(gathered) < 2 and isinstance(mode, Strided) and len(mode.stride) == 1:
        if not gathered:
            return operand, None
        table, first = shared(_narrowed, source.at[gathered[0]].table), 0
    else:
        dims = [part for n in gathered for part in (step.modes[n], source.at[n].table)] or [mode, entries.table]
        flat = shared(_Offsets, *dims)
        table, first, mode = shared(_Offsets.positions, flat), flat.first, flat.mode
    assert table.view(np.uint32).max() < mode.extent  # kernels and SciPy do not check their positions
    modes = (*operand.modes[:place], mode, *operand.modes[place + 1 :])
    return replace(operand, modes=modes, offset=operand.offset + first), table


def _narrowed(table: np.ndarray) -> np.ndarray:
    memory.expect(4 * len(table) * (table.dtype != np.int32), "planning over a sparse table")
    return np.ascontiguousarray(table, np.int32)


class _Offsets:
    """Positions in several modes, each given after its mode, as positions in one mode with one stride."""

    def __init__(self, *dims: Mode | np.ndarray) -> None:
        modes, tables = (
            [d for d in dims if not isinstance(d, np.ndarray)],
            [d for d in dims if isinstance(d, np.ndarray)],
        )
        memory.expect(32 * len(tables[0]), "planning over a sparse table")
        offsets = np.asarray(sum(mode.offsets_at(table) for mode, table in zip(modes, tables, strict=True)))
        self.first = int(offsets.min())
        offsets = offsets - self.first
        stride = max(int(np.gcd.reduce(offsets)), 1)
        self.mode = Strided((int(offsets.max()) // stride + 1,), (stride,))
        if self.mode.extent >= 2**31:
            raise NoRoom("a sparse table's keys pick among more cells than 32 bits can count")
        self._positions = (offsets // stride).astype(np.int32)

    def positions(self) -> np.ndarray:
        """A view of its own, which keeps this object for other plans while it is in use."""
        return self._positions.view()


def _over_pairs(
    terms: Sequence[Term], sides: tuple[Axis, Axis], done: Mapping[Node, Step]
) -> tuple[list[Formula], list[Operand], list[Operand]]:
    """Each term's formula, and the left and the right inputs that they share."""
    reads = list(dict.fromkeys(source for term in terms for source in formula_of(term)[1]))
    left, right = ([source for source in reads if (sides[1] in source.axes) == side] for side in (False, True))
    views = [[view(done[s.node], s.at, [side]) for s in own] for own, side in zip((left, right), sides, strict=True)]
    return [formula_of(term, [*left, *right])[0] for term in terms], views[0], views[1]


def _some(operand: Operand, first: int, count: int) -> Operand:
    (mode,) = operand.modes
    assert isinstance(mode, Strided)
    return replace(operand, modes=(Strided((count,), mode.stride),), offset=operand.offset + first * mode.stride[0])
