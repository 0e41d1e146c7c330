"""The cells of a sparse product, as entries that kernels can visit: all of them in pieces of rows, or chosen ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.formula import Reduction as Reducer
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.segments import MOST_ENTRIES, Segments, prefix_sums, ragged, runs_within
from einquery_server import memory
from einquery_server.graph.axes import Axis, Index, Position, index, shared_index
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.nodes import Stored, reduce, store
from einquery_server.graph.positions import Positions, looked_up
from einquery_server.graph.sparse import (
    MaskedProduct,
    Meeting,
    ProductSlots,
    SegmentReduction,
    SparseProduct,
    concatenated,
    resident,
)
from einquery_server.graph.structure import composed, counting, order_of, segments_of, shared
from einquery_server.graph.terms import (
    FALSE,
    FLOAT64,
    INT64,
    TRUE,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    map_reads,
    opened,
    read,
    select,
)

PIECE_PAIRS = 1 << 24
_MOST_PIECES = 1024
_PAIR_CELLS = 16  # the room that one pair takes while its piece runs, in float64 cells
_WHAT = "planning a sparse product"


def pattern_in(masks: Iterable[Term]) -> Read | None:
    """The mask that says which cells a sparse product has, if those are still to be listed."""
    return next((mask for mask in masks if isinstance(mask, Read) and _is_unlisted(mask)), None)


def _is_unlisted(source: Read) -> bool:
    return isinstance(source.node, SparseProduct) and not is_sampled(source)


def is_sampled(source: Read) -> bool:
    """Whether a product is read at one cell for each position of at most one axis, and not along its own lines."""
    return not source.axes or (len(source.axes) == 1 and all(at.axes for at in source.at))


@dataclass(frozen=True)
class Listing:
    """Some cells of a product along axes of their own. A call gives a term over the product's axes at those."""

    lines: tuple[Axis | None, Axis | None]  # the product's axes, unless it is read at one row or one column
    row: Term
    column: Term  # -1 where there is no cell
    totals: dict[Read, Term]

    @property
    def filled(self) -> Term:
        return apply(Op.LE, FALSE, self.column)

    def __call__(self, term: Term) -> Term:
        def at_cells(source: Read) -> Term:
            if _is_unlisted(source):
                return self.filled if source.is_truth else self.totals[source]
            rows, columns = (axis if axis in source.axes else None for axis in self.lines)
            if rows and columns:
                place = apply(Op.ADD, apply(Op.MUL, self.row, const(columns.extent)), self.column)
                return looked_up(source, [rows, columns], store(place, INT64))
            if (axis := rows or columns) is None:
                return source
            place = self.row if rows else self.column
            if isinstance(source.node, Positions) and source.at == (axis,):
                return apply(Op.MAX, place, FALSE)
            return looked_up(source, [axis], store(place, INT64))

        return map_reads(_reopened(term), at_cells)

    def at(self, axis: Axis, places: Term) -> Listing:
        """The cells at some positions along its axis. There is none at a position past either end."""
        row, column, *totals = (looked_up(term, [axis], places) for term in self._terms)
        is_inside = all_of([apply(Op.LE, FALSE, places), apply(Op.LT, places, const(axis.extent))])
        return Listing(
            self.lines, row, select(is_inside, column, const(-1)), dict(zip(self.totals, totals, strict=True))
        )

    @classmethod
    def joined(cls, parts: Sequence[tuple[Listing, Axis]], along: Axis, others: Sequence[Axis] = ()) -> Listing:
        """Listings one after another, each given with its own axis in the place of `along`."""
        first, planes = parts[0][0], zip(*([(term, axis) for term in part._terms] for part, axis in parts), strict=True)
        row, column, *totals = (concatenated(plane, along, others, FLOAT64) for plane in planes)
        return Listing(first.lines, row, column, dict(zip(first.totals, totals, strict=True)))

    @property
    def _terms(self) -> list[Term]:
        return [self.row, self.column, *self.totals.values()]


@dataclass(frozen=True)
class Piece:
    """Some neighbouring rows of a product. Each has a run of slots, of which its cells fill the first."""

    listing: Listing
    slot: Axis
    segments: Segments


def reduced_cells(
    op: Reducer, term: Term, pattern: Read, kept: Axis | None, read_too: Iterable[Term], max_cells: int
) -> Term:
    """A term reduced over a product's cells, but for one of its axes. It is the `op`'s identity where there is none."""
    pieces = pieces_of(pattern, [term, *read_too], kept, max_cells)
    others, parts = [axis for axis in term.axes if axis not in pattern.axes], []
    for piece in pieces:
        rows, listed = Axis(kept.name if kept else "row", piece.segments.rows), piece.listing(term)
        axes = (rows, *others)
        parts.append((read(SegmentReduction(axes, FLOAT64, op, listed, piece.slot, rows, piece.segments), axes), rows))
    along = kept or Axis("row", sum(rows.extent for _, rows in parts))
    return reduce(op, concatenated(parts, along, others, FLOAT64), [*filter(None, [kept]), *others])


def pieces_of(pattern: Read, terms: Iterable[Term], outer: Axis | None, max_cells: int) -> list[Piece]:
    """Every cell that a pattern passes, with the axis `outer` as the rows. `terms` are all that will be read there."""
    assert isinstance(pattern.node, SparseProduct)
    is_transposed = outer in pattern.at[1].axes if outer else not pattern.at[1].axes
    meeting, numbers = pattern.node.meeting, (1, 0) if is_transposed else (0, 1)
    products = {
        source: source.node
        for term in terms
        for source in _reopened(term).reads
        if isinstance(source.node, SparseProduct) and _is_unlisted(source)
    }
    is_one = all(source.at == pattern.at and node.meeting is meeting for source, node in products.items())
    if not is_one or any(len(at.axes) > 1 for at in pattern.at):
        raise Declined("a large sparse product is joined to another, or regrouped; store it in a table first")
    row_at, column_at = (pattern.at[number] for number in numbers)
    (left, rows), (right, columns) = (_lines(meeting, number, pattern.at[number]) for number in numbers)
    keys, right_keys = composed(meeting.keys[numbers[0]], left), composed(meeting.keys[numbers[1]], right)
    inner, owners = segments_of(right_keys, meeting.key_count), shared(Segments.owners, columns)
    if (by_key := order_of(right_keys)) is not None:
        right, owners = composed(right, by_key), composed(owners, by_key)

    sides = Axis("left", len(left), compressed=True), Axis("right", len(right), compressed=True)
    positions = shared_index(sides[:1], left), shared_index(sides[1:], right)
    wanted = {source: node for source, node in products.items() if node.op}
    ops = tuple(node.op for node in wanted.values() if node.op)
    totals = tuple(
        Substitution({node.sides[number]: at for number, at in zip(numbers, positions, strict=True)}).term(node.term)
        for node in wanted.values()
    )
    lines = (*row_at.axes, None)[0], (*column_at.axes, None)[0]
    pieces = []
    for run in _runs(rows, keys, inner, max_cells):
        first = int(rows.starts[run.start])
        pairs = shared(_pairs, rows, keys, inner, columns.rows, run.start, run.stop)
        axes = Axis("plane", 2 + len(ops)), Axis("cell", pairs.slots.entries, compressed=True)
        node = ProductSlots(axes, FLOAT64, ops, totals, sides, resident(owners, sides[1:]), first, pairs)
        row, column, *planes = (read(node, [index((), np.array(number)), axes[1]]) for number in range(2 + len(ops)))
        whole_row = apply(Op.ADD, row, const(run.start)) if run.start else row
        listing = Listing(lines, whole_row, column, dict(zip(wanted, planes, strict=True)))
        pieces.append(Piece(listing, axes[1], pairs.slots))
    return pieces


def _reopened(term: Term) -> Term:
    """With the terms in the place of buffers that would have held every cell of a product."""

    def inline(source: Read) -> Term:
        if isinstance(source.node, Stored) and len(source.node.axes) > 1:
            inner = _reopened(source.node.term)
            if any(map(_is_unlisted, inner.reads)):
                return opened(source, inner)
        return source

    return map_reads(term, inline)


def _lines(meeting: Meeting, side: int, at: Position) -> tuple[np.ndarray, Segments]:
    """A side's entries, in the order of the rows or the columns that are read, and each one's run of them."""
    codes, count = meeting.lines[side], meeting.shape[side]
    segments, order = segments_of(codes, count), order_of(codes)
    order = shared(counting, len(codes)) if order is None else order
    if isinstance(at, Axis):
        return order, segments
    lengths = segments.lengths[chosen := at.table.reshape(-1)]
    if not 0 < (total := int(lengths.sum())) <= MOST_ENTRIES:
        raise NoRoom("a sparse product is read too many times over") if total else Declined("no row passes its filters")
    memory.expect(48 * total, _WHAT)
    owners, within = ragged(lengths)
    return order[segments.starts[chosen][owners] + within], Segments.of_lengths(lengths)


def _runs(rows: Segments, keys: np.ndarray, inner: Segments, max_cells: int) -> list[slice]:
    """The rows of each piece. Each has some pairs."""
    memory.expect(64 * len(keys), _WHAT)
    starts, most = prefix_sums(inner.lengths[keys])[rows.starts], min(PIECE_PAIRS, max_cells // _PAIR_CELLS)
    if not starts[-1]:
        raise Declined("no row passes its joins and filters")
    if starts[-1] > _MOST_PIECES * most or np.diff(starts).max() > min(MOST_ENTRIES, max_cells // _PAIR_CELLS):
        raise NoRoom(f"a sparse product of {starts[-1]:,} pairs is more than memory or time allows")
    cuts = [run.start for run in runs_within(starts, most) if starts[run.stop] > starts[run.start]]
    return list(map(slice, [0, *cuts[1:]], [*cuts[1:], rows.rows]))


def _pairs(rows: Segments, keys: np.ndarray, inner: Segments, width: int, first: int, stop: int) -> Pairs:
    return Pairs(rows.part(slice(first, stop)), keys[rows.starts[first] : rows.starts[stop]], inner, width)


def sampled_product(source: Read) -> Term:
    """A read for which `is_sampled` holds, as a masked product."""
    node = source.node
    assert isinstance(node, SparseProduct)
    meeting, axis = node.meeting, source.axes[0] if source.axes else Axis("cell", 1)
    (left, rows), (right, columns) = (_lines(meeting, side, node.axes[side]) for side in range(2))
    chosen = [at.table.reshape(-1) if isinstance(at, Index) and not at.axes else at.table for at in source.at]
    memory.expect(96 * axis.extent, _WHAT)
    steps = np.minimum(rows.lengths[chosen[0]], columns.lengths[chosen[1]]).sum(dtype=np.int64)
    if steps > MOST_ENTRIES:
        raise NoRoom(f"a masked sparse product of {steps:,} steps is more than time allows")
    sides = Axis("left", len(left), compressed=True), Axis("right", len(right), compressed=True)
    orders: Sequence[tuple[Axis, np.ndarray, Segments]] = (sides[0], left, rows), (sides[1], right, columns)
    keys = [
        resident(shared(_searchable, composed(own, order), segments), (Axis("form", 3), side))
        for own, (side, order, segments) in zip(meeting.keys, orders, strict=True)
    ]
    mapping = {old: shared_index((side,), order) for old, (side, order, _) in zip(node.sides, orders, strict=True)}
    term, cells = Substitution(mapping).term(node.term) if node.op else TRUE, shared(Cells, rows, columns, *chosen)
    masked = MaskedProduct((axis,), FLOAT64, node.op or "sum", term, sides, (keys[0], keys[1]), cells)
    total = read(masked, source.axes or [index((), np.array(0))])
    return total if node.op else apply(Op.LT, FALSE, total)


def _searchable(keys: np.ndarray, segments: Segments) -> np.ndarray:
    """The keys, the same sorted within each row, and where each of those came from."""
    order = order_of(keys)
    order = counting(len(keys)) if order is None else order
    if (by_row := order_of(composed(segments.owners(), order))) is not None:
        order = composed(order, by_row)
    memory.expect(32 * len(keys), _WHAT)
    return np.stack([keys, keys[order], order], dtype=np.int32)
