"""Top-k on the device, for ORDER BY with LIMIT and for a bounded `row_number()`.

The kernel breaks ties by position, so the positions are first put in the order of the remaining sort keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.given import Page
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scalars import Scalar
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.group_rows import group_rows
from einquery_server.frontend.sql.rules.join_entries import list_links, listed_rows
from einquery_server.frontend.sql.rules.keep_best_entries import keep_best_entries
from einquery_server.frontend.sql.rules.move_columns import moved
from einquery_server.frontend.sql.rules.order_rows import order_rows
from einquery_server.frontend.sql.rules.search_vectors import nearest_rows
from einquery_server.graph.axes import Axis, cells, intern, union
from einquery_server.graph.declined import Declined, LeftToDuckDB
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import Gather, TopK, anywhere, fallback, reduce, store
from einquery_server.graph.terms import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    Read,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    map_reads,
    read,
    select,
)
from einquery_server.tensor.grid import Labels

MOST_KEPT = 1 << 14
_LEAST_CAPACITY = 16
_NONE = e.Constant(BIGINT, (), 0)


def keep_best(
    planner: Planner, frame: Frame, partition: Sequence[e.Expr], order: Sequence[e.Ordering], counts: Sequence[e.Expr]
) -> Frame:
    """The first rows of each partition, with their row numbers as a last column, on a last axis.

    There are at least as many as the sum of the `counts`, and more if those may differ on the next run.
    """
    count = sum(_count(planner, expr) for expr in counts)
    if not (order and 0 < count <= MOST_KEPT):
        raise LeftToDuckDB(f"a top-k keeps 1 to {MOST_KEPT:,} rows by a value; DuckDB does any other")
    frame = list_links(planner, frame)
    evaluator = Evaluator(planner, frame)
    score, keys = evaluator.column(order[0].key), [evaluator.column(key) for key in partition]

    def capacity(most: int = MOST_KEPT) -> int:
        if not (planner.generic and any(map(e.parameters, counts))):
            return count
        room = min(max(_LEAST_CAPACITY, 1 << (count - 1).bit_length()), most)
        planner.assume(_page(counts, room))
        return room

    scored = replace(evaluator.frame, columns=(*frame.columns, score))
    if isinstance(score, Numeric) and (found := keep_best_entries(planner, scored, keys, order, capacity)):
        return replace(found, columns=(*found.columns, _ranks(found.axes[-1])))
    if not isinstance(score, Numeric) or (order[0].nulls_first and score.valid is not TRUE):
        raise LeftToDuckDB("a top-k by a key, or with NULLs first, runs in DuckDB")
    frame, _, kept = group_rows(planner, listed_rows(planner, scored), keys)
    ranked = tuple(axis for axis in frame.axes if axis not in kept)
    if cells(ranked) <= count:
        raise LeftToDuckDB("its top-k keeps every row")
    count = capacity(cells(ranked) - 1)
    ties = [o for o in order[1:] if not set(Evaluator(planner, frame).column(o.key).axes) <= set(kept)]
    try:
        inner = order_rows(planner, replace(frame, axes=ranked), ties)
    except LeftToDuckDB:
        raise Declined("top-k breaks ties on keys alone; order by one value, then by key columns") from None
    score = narrow(planner.numeric(inner.columns[-1]))
    room = count + (len(inner.axes) > 1)  # one more leaves a top-k over the other axes something to choose from
    whole = replace(inner, axes=(*kept, *inner.axes))
    if found := nearest_rows(
        planner, whole, inner.axes, (score.value, score.valid), order[0].descending, room, bool(ties)
    ):
        if room == count:
            return replace(found, columns=(*found.columns[:-1], _ranks(found.axes[-1])))
        inner = replace(found, axes=found.axes[len(kept) :])
    inner = _narrowed(planner, inner, kept, count)
    *columns, last = inner.columns
    present = all_of(inner.masks)
    best = Best(kept, inner.axes, narrow(planner.numeric(last)), present, order[0].descending, count)
    picked = (*map(best.column, columns), _ranks(best.axes[-1]))
    masks = tuple(conjuncts(best.pick(present)))
    return Frame(best.axes, picked, masks, RowOrder.FREE, 1, inner.guards + best.guards, True)


def limit_rows(planner: Planner, frame: Frame, order: Sequence[e.Ordering], count: e.Expr, offset: e.Expr) -> Frame:
    best = keep_best(planner, frame, (), order, (count, offset))
    rank, best = best.axes[-1], replace(best, columns=best.columns[:-1], order=RowOrder.GRID)
    if planner.generic and (e.parameters(count) or e.parameters(offset)):
        return best.masked(read(Given((rank,), BOOL, _page((count, offset), rank.extent)), [rank]), 1)
    return best.take({rank: rank.table[_count(planner, offset) :]})


def _ranks(axis: Axis) -> Labelled:
    return Labelled(BIGINT, Labels(pa.array(axis.table + 1)), axis, "rank")


def _count(planner: Planner, expr: e.Expr) -> int:
    if planner.generic and e.parameters(expr) and (found := planner.scalar(expr)):
        count = found[1]
    else:
        count = expr.value if isinstance(expr, e.Constant) else planner.evaluate(expr, ()).labels.values[0].as_py()
    if not isinstance(count, int) or count < 0:
        raise LeftToDuckDB("its LIMIT or OFFSET is NULL or negative")
    return count


def _page(counts: Sequence[e.Expr], capacity: int) -> Page:
    count, offset = map(Scalar.of, (*counts, _NONE)[:2])
    return intern((Page, id(count), id(offset), capacity), Page(count, offset, capacity))


def _narrowed(planner: Planner, frame: Frame, kept: Sequence[Axis], count: int) -> Frame:
    """Rank only the positions that the arguments' filters pass. Labels along those are then picked, as the best are."""
    narrowing = Narrowing(planner, frame.masks, frame.axes, cells((*kept, *frame.axes)))
    if cells(narrowing.axes) <= count:
        return frame

    shortened = [axis for axis in frame.axes if narrowing.shortens([axis])]
    columns = tuple(moved(column, shortened, narrowing) for column in frame.columns)
    return replace(frame, axes=narrowing.axes, columns=columns, masks=narrowing.masks)


class Best:
    """The best few cells of the ranked axes, for each cell of the kept ones."""

    def __init__(
        self, kept: Sequence[Axis], ranked: Sequence[Axis], score: Numeric, present: Term, largest: bool, count: int
    ) -> None:
        self._ranked = tuple(ranked)
        self._picked: dict[Read, Term] = {}
        self.axes = (*kept, Axis("rank", count))
        usable, worst = all_of([present, score.valid]), const(-np.inf if largest else np.nan)
        scores = store(select(usable, score.value, worst))
        self._positions = read(TopK(self.axes, INT64, scores, self._ranked, largest), self.axes)
        self.guards: tuple[Term, ...] = ()
        if usable is not TRUE:
            # An absent or NULL cell ties with the worst value. Picking one is harmless unless a real row ties too.
            reached = reduce("max", apply(Op.EQ, self.pick(scores), worst), kept)
            self.guards = (fallback(FALSE, reached, anywhere(all_of([reached, present, apply(Op.EQ, scores, worst)]))),)

    def pick(self, term: Term) -> Term:
        return map_reads(term, self._gathered)

    def column(self, column: Column) -> Column:
        if isinstance(column, Labelled) and (column.at,) == self._ranked:
            return Numeric(column.type, self._positions, name=column.name, dictionary=column.labels)
        return moved(column, self._ranked, self.pick)

    def _gathered(self, source: Read) -> Term:
        if not set(source.axes) & set(self._ranked):
            return source
        if source not in self._picked:
            axes = union([self.axes, (axis for axis in source.axes if axis not in self._ranked)])
            self._picked[source] = read(Gather(axes, source.node.dtype, source, self._ranked, self._positions), axes)
        return self._picked[source]
