"""Top-k on the device: hand DuckDB only the rows that a LIMIT, or a bound on `row_number()`, will keep.

DuckDB still runs the ranking, over those few rows. The kernel breaks ties by position, so the positions are first
put in the order of the remaining sort keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.execute.program import FLOAT64, INT64, Gather, Operand, Step, TopK
from einquery_server.plan import cost, steps, terms
from einquery_server.plan.declined import Declined
from einquery_server.plan.frame import Column, Frame, Labelled, Lowered, Numeric, RowOrder
from einquery_server.plan.planner import Planner
from einquery_server.plan.rules.compute_numbers import narrow
from einquery_server.plan.rules.evaluate_expression import Evaluator
from einquery_server.plan.rules.group_rows import group_rows
from einquery_server.plan.rules.order_rows import order_rows
from einquery_server.plan.sql import expressions as e
from einquery_server.plan.sql import relations as r
from einquery_server.plan.terms import FALSE, TRUE, Apply, Axis, Read, Term, all_of, apply, const, select
from einquery_server.plan.views import folded_view
from einquery_server.tensor.host import HostTensor

Limits = Mapping[int, int]  # for some columns, the greatest value of any row that will be used
_MOST_KEPT = 1 << 14


def rank_limits(blocks: Sequence[r.Block], readers: Mapping[r.Block, int]) -> dict[r.Block, Limits]:
    """The bounds that a block's only reader puts on its columns, as `WHERE rank <= 10` does."""
    found: dict[r.Block, Limits] = {}
    for relation in (part for block in blocks if block.relation for part in block.relation.walk()):
        if isinstance(relation, r.Filter):
            source, start = relation.inputs[0], 0
            for leaf in _inner_leaves(source):
                limits = {
                    n - start: k for n, k in _bounds(relation.conditions).items() if 0 <= n - start < len(leaf.types)
                }
                if isinstance(leaf, r.Input) and readers[leaf.block] == 1 and limits:
                    found[leaf.block] = limits
                start += len(leaf.types)
    return found


def keep_best(
    planner: Planner, relation: r.Relation, limits: Limits | None, save: Callable[[float], None], reasons: list[str]
) -> r.Relation:
    """The operators left for DuckDB, over a pruned frame if they rank one."""
    limits = limits or {}
    child = relation.inputs[0] if len(relation.inputs) == 1 else None
    if child is None:
        return relation
    try:
        if isinstance(relation, r.Limit) and isinstance(child, r.Order) and relation.count:
            pruned = _prune(planner, child.inputs[0], (), child.order, relation.count + relation.offset, save)
            if pruned:
                return replace(relation, inputs=(replace(child, inputs=(pruned,)),))
        if isinstance(relation, r.Window) and len(relation.calls) == 1 and len(child.types) in limits:
            call, count = relation.calls[0], limits[len(child.types)]
            numbers_rows = call.name == "row_number" and not call.order
            if numbers_rows and (pruned := _prune(planner, child, call.partition, call.window_order, count, save)):
                reasons[:] = [reason for reason in reasons if not reason.startswith("row_number")]
                return replace(relation, inputs=(pruned,))
    except Declined as reason:
        reasons.append(str(reason))
    if isinstance(relation, r.Filter):
        limits = {**limits, **_bounds(relation.conditions)}
    elif isinstance(relation, r.Project):
        outputs = [(relation.outputs[n], limit) for n, limit in limits.items()]
        limits = {output.index: limit for output, limit in outputs if isinstance(output, e.Ref)}
    elif not isinstance(relation, r.Order):
        limits = {}
    return replace(relation, inputs=(keep_best(planner, child, limits, save, reasons),))


def _inner_leaves(relation: r.Relation) -> list[r.Relation]:
    if isinstance(relation, r.Join) and relation.kind == "INNER":
        return [leaf for child in relation.inputs for leaf in _inner_leaves(child)]
    return [relation]


def _bounds(conditions: Iterable[e.Expr]) -> dict[int, int]:
    found = {}
    for test in (part for condition in conditions for part in e.conjuncts(condition)):
        if isinstance(test, e.Form) and test.name in ("=", "<", "<=", ">", ">="):
            orders = [test.args, test.args[::-1]] if test.name == "=" else [test.args[:: 1 if "<" in test.name else -1]]
            for column, bound in orders:
                bound = bound.args[0] if isinstance(bound, e.Cast) and bound.type.is_integer else bound
                if (
                    isinstance(column, e.Ref)
                    and isinstance(bound, e.Constant)
                    and bound.type.is_integer
                    and bound.value
                ):
                    found[column.index] = int(bound.value) - (test.name in "<>")
    return found


def _prune(
    planner: Planner,
    source: r.Relation,
    partition: Sequence[e.Expr],
    order: Sequence[e.Ordering],
    count: int,
    save: Callable[[float], None],
) -> Lowered | None:
    if not (isinstance(source, Lowered) and order and 0 < count <= _MOST_KEPT):
        return None
    evaluator = Evaluator(planner, source.frame)
    score, keys = evaluator.column(order[0].key), [evaluator.column(key) for key in partition]
    if not isinstance(score, Numeric) or (order[0].nulls_first and score.valid is not TRUE):
        return None
    frame, _, kept = group_rows(planner, replace(evaluator.frame, columns=(*evaluator.frame.columns, score)), keys)
    ranked = tuple(axis for axis in frame.axes if axis not in kept)
    if terms.cells(ranked) <= count:
        return None
    ties = [o for o in order[1:] if not set(Evaluator(planner, frame).column(o.key).axes) <= set(kept)]
    try:
        inner = order_rows(planner, replace(frame, axes=ranked), ties)
    except Declined:
        raise Declined("top-k breaks ties on keys alone; order by one value, then by key columns") from None
    if set(inner.axes) & set(kept):
        return None
    *columns, last = inner.columns
    best = _Best(kept, inner.axes, narrow(planner.numeric(last)), all_of(inner.masks), order[0].descending, count)
    masks = tuple(terms.conjuncts(best.pick(all_of(inner.masks))))
    picked = Frame(
        best.axes, tuple(map(best.column, columns)), masks, RowOrder.FREE, 1, inner.guards + best.guards, True
    )
    save(cost.ranking(source.frame.rows, windowed=bool(partition)))
    return replace(source, frame=picked, pruned=True)


class _Best:
    """The best few cells of the ranked axes, for each cell of the kept ones."""

    def __init__(
        self, kept: Sequence[Axis], ranked: Sequence[Axis], score: Numeric, present: Term, largest: bool, count: int
    ) -> None:
        self._ranked = ranked
        self._picked: dict[Term, Term] = {}
        self._groups = [*([axis] for axis in kept), ranked]
        self.axes = (*kept, Axis("rank", count))
        usable = all_of([present, score.valid])
        scores = steps.store(select(usable, score.value, const(-np.inf if largest else np.nan)))
        self._positions = TopK(terms.extents(self.axes), INT64, (folded_view(scores, self._groups),), largest)
        self.guards: tuple[Step, ...] = ()
        if usable is not TRUE:
            # A cell that is no row, or is NULL, ranks with the worst. If one was picked, no row may be left over.
            def rows_left() -> Term:
                rows = steps.reduce("sum", present, kept)
                spare = const(terms.cells(axis for axis in ranked if axis not in present.axes))
                taken = self.pick(present)
                taken = (
                    steps.reduce("sum", taken, kept)
                    if self.axes[-1] in taken.axes
                    else select(taken, const(count), FALSE)
                )
                left = apply(Op.LT, taken, apply(Op.MUL, rows, spare))
                return steps.reduce("max", all_of([left, apply(Op.NOT, self.pick(usable))]), ())

            nothing = terms.read(steps.whole(FALSE, (), FLOAT64), ())
            self.guards = (steps.either(nothing, apply(Op.NOT, self.pick(usable)), rows_left).step,)

    def pick(self, term: Term) -> Term:
        if not set(term.axes) & set(self._ranked):
            return term
        if isinstance(term, Apply):
            return apply(term.op, *map(self.pick, term.args))
        assert isinstance(term, Read)
        if term not in self._picked:
            operands = folded_view(term, self._groups), Operand.whole(self._positions)
            self._picked[term] = terms.read(Gather(self._positions.shape, term.step.dtype, operands), self.axes)
        return self._picked[term]

    def column(self, column: Column) -> Column:
        if isinstance(column, Numeric):
            return replace(column, value=self.pick(column.value), valid=self.pick(column.valid), origin=None)
        assert isinstance(column, Labelled)
        if not set(column.axes) & set(self._ranked):
            return column
        positions = terms.read_tensor(HostTensor.of(np.arange(len(column.labels))), [column.at])
        return Numeric(column.type, self.pick(positions), name=column.name, dictionary=column.labels)
