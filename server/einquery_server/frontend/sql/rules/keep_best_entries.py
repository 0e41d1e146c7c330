"""Top-k among the entries of each row of a sparse table, or among the cells of a sparse product as it is computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.ops.segment_top_k import MOST_KEPT
from einquery_kernels.segments import Segments
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.group_entries import carried, group_entries, is_ragged
from einquery_server.frontend.sql.rules.move_columns import moved, terms_of
from einquery_server.frontend.sql.rules.order_rows import order_rows
from einquery_server.graph.axes import FIRST, Axis, Index, cells
from einquery_server.graph.declined import Declined, LeftToDuckDB
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.positions import looked_up
from einquery_server.graph.product_cells import Listing, pattern_in, pieces_of
from einquery_server.graph.sparse import SegmentTopK, resident, sorted_by
from einquery_server.graph.structure import segments_of
from einquery_server.graph.terms import (
    FALSE,
    FLOAT64,
    INT64,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    read,
    select,
)

_INT8 = np.dtype(np.int8)


def keep_best_entries(
    planner: Planner, frame: Frame, keys: Sequence[Column], order: Sequence[e.Ordering], capacity: Callable[[], int]
) -> Frame | None:
    """The best rows of each partition, along a last axis. The frame's last column is the score. None for a grid."""
    is_product = pattern_in(frame.masks) is not None
    if not is_product and not (keys and len(frame.axes) == 1):
        return None
    if not (is_product or frame.axes[0].compressed or any(is_ragged(planner, key) for key in keys)):
        return None
    width = len(frame.columns)
    try:
        frame = _in_order_of_ties(planner, replace(frame, columns=(*frame.columns, *keys)), keys, order[1:], is_product)
    except LeftToDuckDB:
        raise Declined("top-k breaks ties on keys alone; order by one value, then by key columns") from None
    grouped = group_entries(planner, replace(frame, columns=frame.columns[:width]), frame.columns[width:])
    if (count := capacity()) > MOST_KEPT:
        raise LeftToDuckDB(f"a top-k over a sparse table keeps at most {MOST_KEPT:,} rows; DuckDB does any other")
    if grouped is None or bool(grouped.members) == is_product or len(grouped.kept) > 1:
        raise LeftToDuckDB("its top-k keeps every row, or ranks within groups of a sparse product's rows")
    frame, rank = grouped.frame, Axis("rank", count)
    planner.require_room(cells([*grouped.kept, rank]), "its top-k")
    score = narrow(planner.numeric(frame.columns[-1]))
    ranking = _Ranking(score, order[0], rank)
    if is_product:
        return _of_product(planner, frame, grouped.kept, ranking)

    (member,), (group,) = grouped.members, grouped.kept
    entries, at = member.axes[0], sorted_by(member.axes[0], member.near.table)
    inner = [mask for mask in frame.masks if entries in mask.axes and mask is not member.mask]
    segments = segments_of(member.near.table, member.size)
    found = place = ranking.best(Substitution({entries: at}).term, inner, at.axes[0], group, segments)
    if isinstance(at, Index):
        place = laid_out(looked_up(resident(at.table, at.axes), at.axes, found), found.axes, INT64)
    columns = (
        moved(carried(c, member), [entries], lambda t: looked_up(t, [entries], place)) for c in frame.columns[:-1]
    )
    masks = (*(mask for mask in frame.masks if entries not in mask.axes), apply(Op.LE, FALSE, found))
    density = float(np.minimum(segments.lengths, count).mean()) / count
    return Frame((group, rank), tuple(columns), masks, RowOrder.FREE, density, frame.guards, True)


def _in_order_of_ties(
    planner: Planner, frame: Frame, keys: Sequence[Column], ties: Sequence[e.Ordering], is_product: bool
) -> Frame:
    """The kernel takes the first of equal scores."""
    kept = [axis for axis in frame.axes if is_product and any(axis in key.axes for key in keys)]
    ties = [o for o in ties if not all(set(frame.columns[n].axes) <= set(kept) for n in e.refs(o.key))]
    ordered = order_rows(planner, replace(frame, axes=tuple(a for a in frame.axes if a not in kept)), ties)
    return replace(ordered, axes=(*kept, *ordered.axes))


class _Ranking:
    def __init__(self, score: Numeric, ordering: e.Ordering, rank: Axis) -> None:
        self._score, self._ordering, self.rank = score, ordering, rank

    def best(
        self, move: Callable[[Term], Term], masks: Sequence[Term], entries: Axis, rows: Axis, segments: Segments
    ) -> Read:
        """The positions of each row's best entries. `move` brings a term onto the axis of those."""
        tier = select(self._score.valid, const(2), const(1 if self._ordering.nulls_first else 3))
        tiers = laid_out(move(select(all_of(masks), tier, FALSE)), [entries], _INT8)
        scores, axes = laid_out(move(self._score.value), [entries], FLOAT64), (rows, self.rank)
        return read(SegmentTopK(axes, INT64, scores, tiers, segments, self._ordering.descending), axes)

    def best_of_all(self, listing: Listing, masks: Sequence[Term], entries: Axis) -> Listing:
        found = self.best(listing, masks, entries, Axis("all", 1), Segments(np.array([0, entries.extent])))
        return listing.at(entries, read(found.node, (FIRST, self.rank)))


def _of_product(planner: Planner, frame: Frame, kept: Sequence[Axis], ranking: _Ranking) -> Frame:
    pattern, rank = pattern_in(frame.masks), ranking.rank
    if pattern is None or set(frame.axes) != set(pattern.axes) or set(kept) == set(frame.axes):
        raise LeftToDuckDB("its top-k keeps every row, or ranks a sparse product together with other keys")
    ranked = [axis for axis in frame.axes if axis not in kept]
    inner = [mask for mask in frame.masks if set(mask.axes) & set(ranked)]
    is_one_row = len(frame.axes) == 1  # and then the other line of the product is that row
    terms = [*inner, *(term for column in frame.columns for term in terms_of(column))]
    pieces = pieces_of(pattern, terms, None if is_one_row else frame.axes[0], planner.max_cells)
    if kept:
        parts = []
        for piece in pieces:
            rows = Axis(kept[0].name, piece.segments.rows)
            found = ranking.best(piece.listing, inner, piece.slot, rows, piece.segments)
            parts.append((piece.listing.at(piece.slot, found), rows))
        best = Listing.joined(parts, kept[0], [rank])
    else:
        parts = [(ranking.best_of_all(piece.listing, inner, piece.slot), rank) for piece in pieces]
        candidates = Axis("candidate", len(parts) * rank.extent)
        best = (
            parts[0][0]
            if len(parts) == 1
            else ranking.best_of_all(Listing.joined(parts, candidates), inner, candidates)
        )
    columns = tuple(moved(column, ranked, best) for column in frame.columns[:-1])
    masks = (*(mask for mask in frame.masks if mask not in inner), best.filled)
    return Frame((*kept, rank), columns, masks, RowOrder.FREE, 1, frame.guards, True)
