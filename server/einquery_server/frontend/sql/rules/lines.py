"""Each partition of a window as one line of cells in the window's order. A line may have cells that are no rows.

Planning sorts by keys that are the same in every partition. Kernels sort by any others, the last one first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op, Reduction
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.picked_labels import sortable
from einquery_server.graph.axes import Axis, Position, cells, extents, index, table_over, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import compact, fit, store
from einquery_server.graph.ordering import inverse, ranges, sorting
from einquery_server.graph.positions import looked_up, positions
from einquery_server.graph.terms import (
    FALSE,
    FLOAT32,
    TRUE,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    select,
)


def plus(term: Term, number: float) -> Term:
    return apply(Op.ADD, term, const(number)) if number else term


@dataclass(frozen=True)
class Tally:
    """Counts the cells of a line that a mask marks, and finds them by their number."""

    axis: Axis
    mask: Term

    @cached_property
    def through(self) -> Term:
        """How many are marked up to each cell, itself included."""
        if self.mask is TRUE:
            return plus(positions(self.axis), 1)
        return _along(self.axis, "sum", self.mask, FALSE, positions(self.axis))

    @property
    def before(self) -> Term:
        return positions(self.axis) if self.mask is TRUE else apply(Op.SUB, self.through, self.mask)

    @property
    def total(self) -> Term:
        last = Substitution({self.axis: index((), np.array(self.axis.extent - 1))})
        return const(self.axis.extent) if self.mask is TRUE else last.term(self.through)

    @cached_property
    def marked_first(self) -> Term:
        """The positions of the marked cells, and then those of the others."""
        unmarked = apply(Op.ADD, self.total, apply(Op.SUB, positions(self.axis), self.through))
        return inverse(select(self.mask, self.before, unmarked), self.axis)

    def under(self, position: Term) -> Term:
        """How many marked cells come before a position, which may lie off the line."""
        if self.mask is TRUE:
            return apply(Op.MIN, apply(Op.MAX, position, FALSE), self.total)
        return select(apply(Op.LT, FALSE, position), looked_up(self.through, [self.axis], plus(position, -1)), FALSE)

    def position(self, number: Term) -> Term:
        """Of the marked cell with this number from 0. If there is none, it lies off that end of the line."""
        if self.mask is TRUE:
            return number
        found = looked_up(self.marked_first, [self.axis], number)
        beyond = select(apply(Op.LT, number, self.total), found, const(self.axis.extent))
        return select(apply(Op.LT, number, FALSE), const(-1), beyond)


@dataclass(frozen=True)
class Line:
    frame: Frame  # with the line as one axis, in the order that planning gives it
    axis: Axis
    order: Term | None  # if kernels sort it further: for each sorted position, the one in `frame`
    sorted_by: tuple[Term, ...]  # cells are peers where all of these are equal. Empty if no two are
    keys: tuple[tuple[e.Ordering, pa.Array], ...]  # the labels along the line, unless kernels sort it

    def sorted(self, term: Term) -> Term:
        return _at(term, self.axis, self.order)

    def unsorted(self, column: Column) -> Column:
        if self.order is None or not isinstance(column, Numeric):
            return column
        value, valid = (_at(term, self.axis, self._places) for term in (column.value, column.valid))
        return replace(column, value=value, valid=valid)

    @cached_property
    def _places(self) -> Term:
        assert self.order is not None
        return inverse(self.order, self.axis)

    @cached_property
    def rows(self) -> Tally:
        return Tally(self.axis, self.sorted(all_of(mask for mask in self.frame.masks if self.axis in mask.axes)))

    @cached_property
    def groups(self) -> Tally:
        """Marks the first row among each set of peers."""
        if not self.sorted_by:
            return self.rows
        is_first = apply(Op.EQ, self.rows.before, self.rows.under(self.first_peer))
        return Tally(self.axis, self._leads if self.rows.mask is TRUE else store(all_of([self.rows.mask, is_first])))

    @cached_property
    def first_peer(self) -> Term:
        own = positions(self.axis)
        return _along(self.axis, "max", select(self._leads, own, FALSE), FALSE, own) if self.sorted_by else own

    @cached_property
    def last_peer(self) -> Term:
        own, end = positions(self.axis), const(self.axis.extent)
        if not self.sorted_by:
            return own
        return plus(apply(Op.MIN, _along(self.axis, "min", select(self._leads, own, end), plus(own, 1), end), end), -1)

    @cached_property
    def _leads(self) -> Term:
        """Whether a cell is no peer of the one before."""
        previous = Substitution({self.axis: index([self.axis], np.maximum(self.axis.table - 1, 0))})
        same = [apply(Op.EQ, key, previous.term(key)) for key in map(self.sorted, self.sorted_by)]
        return store(fit(apply(Op.NOT, all_of([apply(Op.LT, FALSE, positions(self.axis)), *same]))))


def line_up(
    planner: Planner, frame: Frame, kept: Sequence[Axis], order: Sequence[e.Ordering]
) -> tuple[Line, dict[Axis, Position]]:
    """The line, and how to read it over the frame's own axes if it joins several. `kept` tells the partitions apart."""
    evaluator, axes = Evaluator(planner, frame), [axis for axis in frame.axes if axis not in kept]
    keys = [(ordering, evaluator.column(ordering.key)) for ordering in order]
    keys = [(ordering, key) for ordering, key in keys if not set(key.axes) <= set(kept)]
    if not keys or cells(axes) < 2:
        raise Declined("a window runs in DuckDB unless it has an ORDER BY that varies within a partition")
    planner.require_room(cells(axes), "the order of a window", on_host=True)
    known: list[tuple[e.Ordering, pa.Array]] = []
    while keys and isinstance(key := keys[-1][1], Labelled) and key.is_key and set(key.axes) <= set(axes):
        known.insert(0, (keys.pop()[0], key.labels.values.take(table_over(key.at, axes).ravel())))
    ranks = [planner.scratch.ranks(own, o.key.type, o.descending, o.nulls_first) for o, own in known]
    places = np.lexsort(ranks[::-1]) if ranks else np.arange(cells(axes))
    width, frame = len(frame.columns), replace(evaluator.frame, columns=(*frame.columns, *(key for _, key in keys)))
    frame, axis, back = _joined(frame, axes, places)
    differs = np.any([np.diff(own[places]) != 0 for own in ranks] or [np.zeros(len(places) - 1, bool)], axis=0)
    numbers = [sortable(planner, key) for key in frame.columns[width:]]
    scores = [_scores(number) for number in numbers]
    by_kernels = None
    for (ordering, _), number, score in reversed([*zip(keys, numbers, scores, strict=True)]):
        by_kernels = _then(by_kernels, sorting(_at(score, axis, by_kernels), axis, ordering.descending), axis)
        if axis in number.valid.axes:
            first = _at(apply(Op.NOT, number.valid) if ordering.nulls_first else number.valid, axis, by_kernels)
            by_kernels = _then(by_kernels, Tally(axis, first).marked_first, axis)
    classes = [constant(np.append(0, differs).cumsum(), [axis])] if differs.any() or not keys else []
    sorted_by = () if differs.all() else (*scores, *(number.valid for number in numbers), *classes)
    labels = () if keys else tuple((ordering, own.take(places)) for ordering, own in known)
    return Line(replace(frame, columns=frame.columns[:width]), axis, by_kernels, sorted_by, labels), back


def _joined(frame: Frame, axes: Sequence[Axis], places: np.ndarray) -> tuple[Frame, Axis, dict[Axis, Position]]:
    """The frame with one axis that visits these cells of some of its own."""
    if len(axes) == 1:
        taken = frame.take({axes[0]: places})
        return taken, taken.axes[frame.axes.index(axes[0])], {}
    line = Axis("*".join(axis.name for axis in axes), len(places))
    mapping = {axis: index([line], part) for axis, part in zip(axes, unravel(places, axes), strict=True)}
    joined = frame.substitute(mapping, (*(axis for axis in frame.axes if axis not in mapping), line))
    return joined, line, {line: index(axes, np.argsort(places).reshape(extents(axes)))}


def _scores(key: Numeric) -> Term:
    """Equal for all NULLs, so that sorting leaves them in their order."""
    scores = select(key.valid, key.value, FALSE)
    return scores if isinstance(scores, Read) else compact(scores, FLOAT32 if key.type.id == "FLOAT" else None)


def _at(term: Term, axis: Axis, order: Term | None) -> Term:
    return term if order is None or axis not in term.axes else looked_up(store(term), [axis], order)


def _then(order: Term | None, step: Term, axis: Axis) -> Term:
    return step if order is None else looked_up(order, [axis], step)


def _along(axis: Axis, kind: Reduction, term: Term, first: Term, last: Term) -> Term:
    member = Axis(axis.name, axis.extent)
    return ranges(kind, [Substitution({axis: member}).term(term)], member, axis, first, last)
