"""Any kind of column, read at positions that only a run knows."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from einquery_server.frontend.frame import Column, Labelled, Numeric, Parametric, Vector
from einquery_server.graph.axes import Axis
from einquery_server.graph.positions import positions
from einquery_server.graph.terms import Term, all_of, read


def moved(column: Column, axes: Collection[Axis], move: Callable[[Term], Term]) -> Column:
    """The column with `move` applied to its terms, if it has any of the axes. Labels stay on the host."""
    if isinstance(column, Parametric) or not set(column.axes) & set(axes):
        return column
    if isinstance(column, Vector):
        element = moved(column.element, axes, move)
        assert isinstance(element, Labelled | Numeric)
        return replace(column, element=element, valid=move(column.valid), filled=move(column.filled), identity=None)
    number = as_positions(column) if isinstance(column, Labelled) else column
    return replace(number, value=move(number.value), valid=move(number.valid), origin=None)


def terms_of(column: Column) -> list[Term]:
    """Those that `moved` would move, but for the positions of labels."""
    if isinstance(column, Vector):
        return [*terms_of(column.element), column.valid, column.filled]
    return [column.value, column.valid] if isinstance(column, Numeric) else []


def as_positions(column: Labelled) -> Numeric:
    """Positions among its labels, which are then its `dictionary`."""
    numbers = positions(Axis(column.name, len(column.labels))).node
    return Numeric(column.type, read(numbers, [column.at]), name=column.name, dictionary=column.labels)


def null_unless(column: Labelled | Numeric | Vector, present: Term) -> Numeric | Vector:
    if isinstance(column, Vector):
        return replace(column, valid=all_of([column.valid, present]), identity=None)
    number = as_positions(column) if isinstance(column, Labelled) else column
    return replace(number, valid=all_of([number.valid, present]), origin=None)
