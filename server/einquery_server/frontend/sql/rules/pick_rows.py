"""`arg_min`, `arg_max` and their kin: a top-1 of each group, and a read of the other argument where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.frame import Column, Labelled, Numeric, Parametric, Vector
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import FIRST, Axis, cells
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import TopK, fallback, store
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import INT64, TRUE, Term, all_of, apply, const, read, select
from einquery_server.tensor.grid import Labels

ARG_MAX = {"arg_max", "argmax", "max_by", "arg_max_null"}
ARG_EXTREMES = {*ARG_MAX, "arg_min", "argmin", "min_by", "arg_min_null"}


def movable(planner: Planner, column: Column) -> Numeric:
    """A column as numbers that kernels can move, whatever its type: labels become positions in a `dictionary`."""
    if isinstance(column, Numeric):
        return column
    if isinstance(column, Parametric) and column.type.is_numeric:
        return planner.numeric(column)
    column = planner.labelled(column)
    numbers = constant(np.arange(len(column.labels)), [column.at])
    return Numeric(column.type, numbers, name=column.name, dictionary=column.labels)


def sortable(planner: Planner, column: Column) -> Numeric:
    """Numbers in the order of a column's values. Unless it is numeric, they are places in their sorted `dictionary`."""
    if isinstance(column, Parametric | Vector) or column.type.is_numeric:
        return narrow(planner.numeric(column))
    labels = column.labels if isinstance(column, Labelled) else column.dictionary
    assert labels is not None
    ranks = planner.scratch.ranks(labels.values, column.type)
    known = labels.values.is_valid().to_numpy(zero_copy_only=False)
    ordered = Labels(labels.values.take(np.unique(ranks, return_index=True)[1]))
    valid = TRUE if known.all() else of_labels(known, column)
    valid = all_of([valid, column.valid]) if isinstance(column, Numeric) else valid
    return Numeric(column.type, of_labels(ranks, column), valid, name=column.name, dictionary=ordered)


def of_labels(table: np.ndarray, column: Labelled | Numeric) -> Term:
    """At each row, the entry of a table that has one for each of a column's labels."""
    if isinstance(column, Labelled):
        return constant(table, [column.at])
    entry = Axis(column.name, len(table))
    return looked_up(constant(table, [entry]), [entry], column.value)


def pick_row(sums: Sums, picked: Column, score: Term, masks: Sequence[Term], largest: bool) -> Numeric:
    """A column at each group's best row among those that pass the masks. Of equal rows, the grid's first is taken."""
    planner = sums.planner
    number = movable(planner, picked)
    narrowing = Narrowing(planner, sums.split(masks)[1], sums.summed, cells((*sums.kept, *sums.summed)))
    usable, ranked = all_of(narrowing.masks), narrowing.axes
    scores = store(select(usable, narrowing(score), const(-np.inf if largest else np.nan)))
    kept = [axis for axis in sums.kept if axis in scores.axes]

    def first_best(term: Term, largest: bool) -> Term:
        return read(TopK((*kept, Axis("rank", 1)), INT64, term, ranked, largest), (*kept, FIRST))

    place = first_best(scores, largest)
    if usable is not TRUE:  # a row that is left out ties with one that holds the worst value, and may come before it
        found = looked_up(store(usable), ranked, place)
        missed = all_of([sums.any(masks), apply(Op.NOT, found)])
        place = fallback(place, missed, select(found, place, first_best(usable, True)))
    value, valid = (looked_up(narrowing(term), ranked, place) for term in (number.value, number.valid))
    return replace(number, value=value, valid=valid, origin=None)
