"""The rows of a join or a product of sparse tables, along one axis, as a result needs them."""

from __future__ import annotations

import functools

from einquery_kernels.formula import Op
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Counted, Demand, Room
from einquery_server.frontend.sql.rules import join_entries
from einquery_server.frontend.sql.rules.move_columns import moved, terms_of
from einquery_server.graph.axes import Axis
from einquery_server.graph.declined import Declined, LeftToDuckDB, NoRoom
from einquery_server.graph.nodes import laid_out, reduce
from einquery_server.graph.product_cells import Listing, Piece, pattern_in, pieces_of
from einquery_server.graph.sparse import Nonzero
from einquery_server.graph.terms import BOOL, FLOAT64, INT64, Term, all_of, apply, read

_LEAST_ROOM = 1 << 14  # for each piece
_ROW_CELLS = 8  # the memory that a row of the result takes on its way, in float64 cells


def list_product(planner: Planner, frame: Frame) -> Frame:
    """Under a filter, each piece of a product keeps only the cells that pass, so that it is never stored whole."""
    try:
        frame = join_entries.list_links(planner, frame, join_entries.FEW_PAIRS)
    except NoRoom:
        raise LeftToDuckDB("a large join of sparse tables runs in DuckDB, unless an aggregate follows") from None
    if (pattern := pattern_in(frame.masks)) is None:
        return frame
    if set(frame.axes) != set(pattern.axes):
        raise Declined("a large sparse product is crossed with another table; store it in a table first")
    terms = [*frame.masks, *(term for column in frame.columns for term in terms_of(column))]
    pieces = pieces_of(pattern, terms, frame.axes[0] if len(frame.axes) > 1 else None, planner.max_cells)
    guards: tuple[Term, ...] = ()
    parts = [(piece.listing, piece.slot) for piece in pieces]
    if len(frame.masks) > 1 and max(piece.slot.extent for piece in pieces) > _LEAST_ROOM:
        parts, guard = _passing(planner, pieces, all_of(frame.masks))
        guards = (guard,)
    row = Axis("row", sum(axis.extent for _, axis in parts), compressed=True)
    planner.require_room(_ROW_CELLS * row.extent, "a sparse product's result")
    listing = Listing.joined(parts, row)
    columns = tuple(moved(column, frame.axes, listing) for column in frame.columns)
    masks = (listing.filled,) if guards else tuple(map(listing, frame.masks))
    return Frame((row,), columns, masks, frame.order, 1, (*frame.guards, *guards), True)


def _passing(planner: Planner, pieces: list[Piece], mask: Term) -> tuple[list[tuple[Listing, Axis]], Term]:
    """Each piece's cells that pass, and the guard that gives them more room if they need it."""
    slots = [piece.slot.extent for piece in pieces]
    most = min(max(slots), planner.max_cells // (_ROW_CELLS * len(pieces)))
    planner.assume(room := Room.of(planner.env, Demand(("product", *slots), _LEAST_ROOM, most)))
    parts, counts = [], []
    for piece in pieces:
        passes, kept = laid_out(piece.listing(mask), [piece.slot], BOOL), Axis("row", min(room.size, piece.slot.extent))
        parts.append((piece.listing.at(piece.slot, read(Nonzero((kept,), INT64, passes), [kept])), kept))
        counts.append(reduce("sum", passes, ()))
    return parts, read(Counted((), FLOAT64, functools.reduce(functools.partial(apply, Op.MAX), counts), room=room), ())
