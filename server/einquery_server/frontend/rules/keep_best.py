"""Top-k on the device, for ORDER BY with LIMIT and for a bounded `row_number()`.

The kernel breaks ties by position, so the positions are first put in the order of the remaining sort keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_kernels.layout import Strided
from einquery_server.frontend import steps, terms
from einquery_server.frontend.declined import Declined, LeftToDuckDB
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rules.compute_numbers import narrow
from einquery_server.frontend.rules.evaluate_expression import Evaluator
from einquery_server.frontend.rules.group_rows import group_rows
from einquery_server.frontend.rules.order_rows import order_rows
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql.types import BIGINT
from einquery_server.frontend.terms import FALSE, TRUE, Apply, Axis, Read, Term, all_of, apply, const, select
from einquery_server.frontend.views import folded_view
from einquery_server.runtime.steps import FLOAT64, INT64, Gather, Operand, Step, TopK
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.handle import Tensor

_MOST_KEPT = 1 << 14


def keep_best(
    planner: Planner, frame: Frame, partition: Sequence[e.Expr], order: Sequence[e.Ordering], count: int
) -> Frame:
    """The first `count` rows of each partition, with their row numbers as a last column, on a last axis."""
    if not (order and 0 < count <= _MOST_KEPT):
        raise LeftToDuckDB
    evaluator = Evaluator(planner, frame)
    score, keys = evaluator.column(order[0].key), [evaluator.column(key) for key in partition]
    if not isinstance(score, Numeric) or (order[0].nulls_first and score.valid is not TRUE):
        raise LeftToDuckDB
    frame, _, kept = group_rows(planner, replace(evaluator.frame, columns=(*frame.columns, score)), keys)
    ranked = tuple(axis for axis in frame.axes if axis not in kept)
    if terms.cells(ranked) <= count:
        raise LeftToDuckDB
    ties = [o for o in order[1:] if not set(Evaluator(planner, frame).column(o.key).axes) <= set(kept)]
    try:
        inner = order_rows(planner, replace(frame, axes=ranked), ties)
    except LeftToDuckDB:
        raise Declined("top-k breaks ties on keys alone; order by one value, then by key columns") from None
    *columns, last = inner.columns
    present = all_of(inner.masks)
    best = _Best(kept, inner.axes, narrow(planner.numeric(last)), present, order[0].descending, count)
    numbers = Labelled(BIGINT, Labels(pa.array(np.arange(1, count + 1))), best.axes[-1], "rank")
    picked = (*map(best.column, columns), numbers)
    masks = tuple(terms.conjuncts(best.pick(present)))
    return Frame(best.axes, picked, masks, RowOrder.FREE, 1, inner.guards + best.guards, True)


def limit_rows(planner: Planner, frame: Frame, order: Sequence[e.Ordering], count: int, offset: int) -> Frame:
    best = keep_best(planner, frame, (), order, count + offset)
    rank = best.axes[-1]
    return replace(best, columns=best.columns[:-1], order=RowOrder.GRID).take({rank: rank.table[offset:]})


class _Best:
    """The best few cells of the ranked axes, for each cell of the kept ones."""

    def __init__(
        self, kept: Sequence[Axis], ranked: Sequence[Axis], score: Numeric, present: Term, largest: bool, count: int
    ) -> None:
        self._ranked = ranked
        self._picked: dict[Term, Term] = {}
        self._groups = [*([axis] for axis in kept), ranked]
        self.axes = (*kept, Axis("rank", count))
        usable, worst = all_of([present, score.valid]), const(-np.inf if largest else np.nan)
        scores = steps.store(select(usable, score.value, worst))
        self._positions = TopK(terms.extents(self.axes), INT64, (folded_view(scores, self._groups),), largest)
        self.guards: tuple[Step, ...] = ()
        if usable is not TRUE:
            # An absent or NULL cell ties with the worst value. Picking one is harmless unless a real row ties too.
            reached = steps.reduce("max", apply(Op.EQ, self.pick(scores), worst), kept)
            tied = all_of([reached, present, apply(Op.EQ, scores, worst)])
            nothing = terms.read(steps.whole(FALSE, (), FLOAT64), ())
            self.guards = (steps.either(nothing, reached, lambda: steps.reduce("max", tied, ())).step,)

    def pick(self, term: Term) -> Term:
        if not set(term.axes) & set(self._ranked):
            return term
        if isinstance(term, Apply):
            return apply(term.op, *map(self.pick, term.args))
        assert isinstance(term, Read)
        if term not in self._picked:
            view = folded_view(term, self._groups)
            modes = *view.modes[:-1], Strided((self.axes[-1].extent,), (0,)), view.modes[-1]
            source = replace(view, modes=modes, names=(*view.names[:-1], "rank", view.names[-1]))
            operands = source, Operand.whole(self._positions)
            self._picked[term] = terms.read(Gather(self._positions.shape, term.step.dtype, operands), self.axes)
        return self._picked[term]

    def column(self, column: Column) -> Column:
        if isinstance(column, Numeric):
            return replace(column, value=self.pick(column.value), valid=self.pick(column.valid), origin=None)
        assert isinstance(column, Labelled)
        if not set(column.axes) & set(self._ranked):
            return column
        positions: Term = terms.read(self._positions, self.axes)
        if (column.at,) != tuple(self._ranked):
            positions = self.pick(terms.read_tensor(Tensor.of(np.arange(len(column.labels))), [column.at]))
        return Numeric(column.type, positions, name=column.name, dictionary=column.labels)
