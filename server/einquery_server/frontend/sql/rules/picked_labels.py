"""Labels that kernels pick, as `arg_max(time, t)` does. Such a column holds positions in a `dictionary` of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT
from einquery_server.frontend.frame import Column, Labelled, Numeric, Parametric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.move_columns import as_positions
from einquery_server.graph.axes import Axis
from einquery_server.graph.inputs import constant
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import TRUE, Term, all_of, const, select
from einquery_server.tensor.grid import Labels


def movable(planner: Planner, column: Column) -> Numeric:
    """A column as numbers that kernels can move, whatever its type."""
    if isinstance(column, Numeric):
        return column
    if isinstance(column, Parametric) and column.type.is_numeric:
        return planner.numeric(column)
    return as_positions(planner.labelled(column))


def sortable(planner: Planner, column: Column) -> Numeric:
    """Numbers in the order of a column's values."""
    return narrow(planner.numeric(column)) if column.type.is_numeric else in_order(planner, column)


def in_order(planner: Planner, column: Column) -> Numeric:
    """Labels as positions in a dictionary that is sorted, and has no repeats. If it has NULL, that is last."""
    column = column if isinstance(column, Numeric) and column.dictionary else planner.labelled(column)
    labels = column.labels if isinstance(column, Labelled) else column.dictionary
    assert labels is not None
    ranks = planner.scratch.ranks(labels.values, column.type)
    known = labels.values.is_valid().to_numpy(zero_copy_only=False)
    ordered = Labels(labels.values.take(np.unique(ranks, return_index=True)[1]))
    valid = TRUE if known.all() else of_labels(known, column)
    valid = all_of([valid, column.valid]) if isinstance(column, Numeric) else valid
    return Numeric(column.type, of_labels(ranks, column), valid, name=column.name, dictionary=ordered)


def with_null(picked: Numeric) -> Numeric:
    """The same column, with NULL as one more of its labels."""
    assert picked.dictionary is not None
    if picked.valid is TRUE:
        return picked
    labels = picked.dictionary.values
    if labels[-1].is_valid:
        labels = pa.concat_arrays([labels, pa.nulls(1, labels.type)])
    value = select(picked.valid, picked.value, const(len(labels) - 1))
    return replace(picked, value=value, valid=TRUE, dictionary=Labels(labels))


def of_labels(table: np.ndarray, column: Labelled | Numeric) -> Term:
    """At each row, the entry of a table that has one for each of a column's labels."""
    if isinstance(column, Labelled):
        return constant(table, [column.at])
    if table.dtype.kind == "i" and np.array_equal(table, np.arange(len(table))):
        return column.value
    entry = Axis(column.name, len(table))
    return looked_up(constant(table, [entry]), [entry], column.value)


def function_of_picked(planner: Planner, expr: e.Expr, inputs: Mapping[int, Column]) -> Numeric | None:
    """DuckDB computes an expression of one picked label for every label that might be picked."""
    picked = next(iter(inputs.values()), None)
    if len(inputs) != 1 or not isinstance(picked, Numeric) or picked.dictionary is None:
        return None
    picked = with_null(picked)
    assert picked.dictionary is not None
    entry = Axis(picked.name, len(picked.dictionary))
    found = planner.evaluate(expr, dict.fromkeys(inputs, Labelled(picked.type, picked.dictionary, entry, picked.name)))
    return Numeric(expr.type, picked.value, name=picked.name, dictionary=found.labels)


def chosen_label(planner: Planner, case: e.Expr, compute: Callable[[e.Expr], Numeric]) -> Numeric | None:
    """A CASE that gives constants, such as the names of classes, picks among them."""
    if not (isinstance(case, e.Form) and case.name == "CASE") or any(map(e.refs, (*case.args[1::2], case.args[-1]))):
        return None
    arms, args = [*range(1, len(case.args), 2), len(case.args) - 1], [*case.args]
    labels = pa.concat_arrays([planner.evaluate(args[arm], ()).labels.values for arm in arms])
    for number, arm in enumerate(arms):
        args[arm] = e.Constant(BIGINT, (), number)
    return Numeric(case.type, compute(e.Form(BIGINT, tuple(args), "CASE")).value, dictionary=Labels(labels))
