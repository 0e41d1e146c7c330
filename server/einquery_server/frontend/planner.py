"""What every rule may use while one statement is planned, and the record of what the plan takes for granted."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from einquery_kernels.backend import Precision
from einquery_server import memory
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.frame import Column, Labelled, Numeric, Parametric, Vector
from einquery_server.frontend.given import Fixed, Numbers
from einquery_server.frontend.parameters.arguments import ARGUMENTS
from einquery_server.frontend.scalars import Scalar
from einquery_server.frontend.scratch import Scratch
from einquery_server.graph.axes import (
    FIRST,
    HOST_CELL_BYTES,
    MAX_HOST_CELLS,
    Axis,
    Index,
    Position,
    cells,
    extents,
    table_over,
    union,
)
from einquery_server.graph.declined import Declined, NeedsLabels, NoRoom
from einquery_server.graph.inputs import Given, Input, constant, host_cells, is_on_host, widened
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import (
    BOOL,
    EXACT_IN_FLOAT64,
    FLOAT32,
    FLOAT64,
    INT64,
    TRUE,
    Const,
    Term,
    all_of,
    const,
    read,
)
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.graph.windows import Window
from einquery_server.stats import milliseconds_since
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.host import from_numbers
from einquery_server.tensor.vectors import as_lists

T = TypeVar("T")
_FEW_LABELS = 1 << 16
_MOST_KNOWN_ELEMENTS = 1 << 20
_CLOCKS = {"now", "today", "current_date", "get_current_timestamp", "transaction_timestamp", "current_localtimestamp"}


@dataclass
class Planner:
    scratch: Scratch
    env: Environment  # of the request that is being planned for
    timezone: str
    precision: Precision
    volatile_functions: frozenset[str]
    check: Callable[[], None]  # raises if the request has been cancelled
    max_cells: int  # of any one array
    max_host_cells: int = MAX_HOST_CELLS  # of a table of positions or labels
    generic: bool = True  # whether to plan for other arguments and values too, or to make the most of these

    assumptions: dict[Variable[Any], None] = field(default_factory=dict)  # in the order in which a run checks them
    evaluated: list[dict[str, Any]] = field(default_factory=list)  # what DuckDB computed from values, as steps
    generalised: bool = False  # whether `generic` has made a difference
    inputs: dict[Hashable, Input] = field(default_factory=dict)
    windows: dict[Variable[Any], tuple[Window, Given]] = field(default_factory=dict)
    _numbers: dict[tuple[Scalar, bool], tuple[Given, tuple[int, int]]] = field(default_factory=dict)

    def assume(self, variable: Variable[T]) -> T:
        """A variable's value in this request. The plan serves only runs in which it evaluates too."""
        value = self.env[variable]
        self.assumptions[variable] = None
        return value

    def require_room(self, count: int, what: str, on_host: bool = False) -> None:
        """`on_host` says that planning itself is about to make arrays of `count` cells, for which it takes memory."""
        if count > (min(self.max_cells, self.max_host_cells) if on_host else self.max_cells):
            raise NoRoom(
                f"{what} would take a dense array of {count:,} cells, which is more than memory or time allows"
            )
        if on_host:
            memory.expect(HOST_CELL_BYTES * count, f"planning {what}")

    def scalar(self, expr: e.Expr) -> tuple[Scalar, Any] | None:
        """An expression that reads no column, and its value, unless that is unusual, as NULL is."""
        self.scratch.check_round_trip(expr, ())
        try:
            value = self.assume(scalar := Scalar.of(expr))
        except Unmet:
            return None
        self.generalised = True
        return scalar, value

    def given(self, expr: e.Expr, compared: bool = False) -> tuple[Given, tuple[int, int]] | None:
        """A number, a vector or a matrix that the arguments give, with the bounds that its integers keep.

        One that is only `compared` cannot overflow, so its bounds are as wide as they can be.
        """
        element = expr.type.innermost
        if not (element.is_numeric and (found := self.scalar(expr))) or not np.size(found[1]):
            return None
        scalar, value = found
        if (scalar, compared) not in self._numbers:
            dtype = BOOL if element.id == "BOOLEAN" else INT64 if element.is_exact else FLOAT64
            dtype = FLOAT32 if element.id == "FLOAT" and np.ndim(value) else dtype
            bounds = (int(np.min(value)), int(np.max(value))) if element.is_exact else (0, 0)
            if max(map(abs, bounds)) >= EXACT_IN_FLOAT64 or (not np.ndim(value) and not np.isfinite(value)):
                return None
            if element.is_exact:
                least, greatest = (-EXACT_IN_FLOAT64, EXACT_IN_FLOAT64) if compared else widened(bounds, dtype)
                bounds = max(least, element.range[0]), min(greatest, element.range[1])
            self.assume(numbers := Numbers(scalar, np.shape(value), dtype, bounds if element.is_exact else None))
            axes = tuple(Axis("element", extent) for extent in numbers.shape)
            self._numbers[scalar, compared] = Given(axes, dtype, numbers, magnitude=max(map(abs, bounds))), bounds
        return self._numbers[scalar, compared]

    def numeric(self, column: Column, compared: bool = False) -> Numeric:
        """A column as kernels read it."""
        if isinstance(column, Numeric):
            return column if column.dictionary is None else self._picked_number(column, column.dictionary)
        if isinstance(column, Vector) or not column.type.is_numeric:
            raise Declined(f"kernels compute on numbers, and {column.name or 'an operand'} is {column.type.sql}")
        if isinstance(column, Parametric):
            if found := self.given(column.expr, compared):
                return Numeric(column.type, read(found[0], ()), TRUE, found[1], (column.expr, {}))
            column = self.labelled(column)
        try:
            numbers, valid = column.labels.numbers
        except OverflowError:
            raise Declined(f"{column.name or 'an operand'} has values past 64 bits; cast it to DOUBLE") from None
        bounds = numbers.bounds if column.type.is_exact else (0, 0)
        origin = e.Ref(column.type, (), 0), {0: column}
        if not column.axes and (not column.type.is_exact or max(map(abs, bounds)) <= EXACT_IN_FLOAT64):
            at = int(column.at.table)
            known = const(valid is None or valid.data[at])
            return Numeric(column.type, const(numbers.data[at]), known, bounds, origin, column.name)
        is_valid = TRUE if valid is None else constant(valid, [column.at])
        return Numeric(column.type, constant(numbers, [column.at]), is_valid, bounds, origin, column.name)

    def labelled(self, column: Column) -> Labelled:
        """A column as planning knows it. It cannot know what kernels have yet to compute."""
        if isinstance(column, Labelled):
            return column
        if isinstance(column, Parametric):
            return self.evaluate(column.expr, {})
        if isinstance(column, Vector):
            return self._as_labels(column)
        if column.origin:
            return self.evaluate(*column.origin)
        if not is_known(column):
            raise NeedsLabels(
                "a computed value is used as a key, or in a function that kernels lack; store it in a table first"
            )
        axes = column.axes
        self.require_room(cells(axes), f"using {column.name or 'a value'} as a key", on_host=True)
        values, valid = _known_cells(column.value, axes), _known_cells(column.valid, axes)
        arrow_type = self.scratch.arrow_type(column.type, self.timezone)
        labels = from_numbers(values, None if column.valid is TRUE else valid.astype(bool), arrow_type)
        return Labelled(column.type, Labels(labels), every_cell(axes), column.name, is_key=not axes)

    def evaluate(self, expr: e.Expr, columns: Mapping[int, Column] | Sequence[Column]) -> Labelled:
        """Have DuckDB compute an expression once for each combination of the labels that it reads.

        The plan then holds only for the present values of any arguments in it.
        """
        if isinstance(expr, e.Ref):
            return self.labelled(columns[expr.index])
        expr = self.with_values(expr)
        self.require_steady(expr)
        numbers = e.refs(expr)
        if not numbers:
            return Labelled(expr.type, Labels(self.scratch.constant(expr, self.timezone)), FIRST)
        inputs = [self.labelled(columns[number]) for number in numbers]
        first, started = inputs[0], time.perf_counter()
        if len(inputs) == 1 and _only_widens(expr):
            labels = first.labels.values.cast(self.scratch.arrow_type(expr.type, self.timezone))
            return Labelled(expr.type, Labels(labels), first.at, first.name, first.is_key)
        at, arrays = self.combinations(inputs)
        labels = self.scratch.evaluate(e.renumber(expr, numbers.index), arrays, [c.type for c in inputs], self.timezone)
        is_key = all(column.is_key and not pa.types.is_nested(column.labels.values.type) for column in inputs)
        if not is_key or (len(inputs) > 1 and len(labels) > _FEW_LABELS):
            what = f"an expression of {', '.join(column.name or 'a value' for column in inputs)}"
            self.evaluated.append({"computes": what, "rows": len(labels), "elapsed_ms": milliseconds_since(started)})
        return Labelled(expr.type, Labels(labels), at, first.name, is_key)

    def with_values(self, expr: e.Expr) -> e.Expr:
        """An expression with this request's arguments written in. The plan then holds only for those."""
        return e.transform(expr, self._fixed)

    def combinations(self, columns: Sequence[Labelled]) -> tuple[Position, list[pa.Array]]:
        """Rows that hold every combination of the columns' labels, and which row each cell has."""
        axes = union(column.axes for column in columns)
        if len(columns) == 1 and len(columns[0].labels) <= cells(axes):
            return columns[0].at, [columns[0].labels.values]
        width = sum(max(1, column.labels.values.nbytes // (8 * len(column.labels))) for column in columns)
        self.require_room(cells(axes) * max(1, width - len(columns)), "an expression that kernels lack", on_host=True)
        return every_cell(axes), [column.labels.values.take(table_over(column.at, axes).ravel()) for column in columns]

    def require_steady(self, expr: e.Expr) -> None:
        if volatile := {part.name for part in e.walk(expr) if isinstance(part, e.Call)} & self.volatile_functions:
            raise Declined(f"{min(volatile)}() is volatile; store the rows that use it in a table first")

    def _as_labels(self, vector: Vector) -> Labelled:
        if not is_known(vector):
            raise Declined(f"{vector.name or 'a vector'} is used as a key, or in a function that kernels lack")
        axes, element = vector.axes, self.labelled(vector.element)
        items = element.labels.values.take(table_over(element.at, (*axes, vector.along)).ravel())
        lengths, valid = np.full(cells(axes), vector.length), _known_cells(vector.valid, axes).astype(bool)
        lists = as_lists(items, lengths, valid, self.scratch.arrow_type(vector.type, self.timezone))
        return Labelled(vector.type, Labels(lists), every_cell(axes), vector.name, is_key=False)

    def _picked_number(self, column: Numeric, labels: Labels) -> Numeric:
        if not column.type.is_numeric:
            raise NeedsLabels(f"kernels pick a {column.type.sql}, and DuckDB computes with it")
        entry = Axis(column.name, len(labels))
        number = self.numeric(Labelled(column.type, labels, entry, column.name))
        value, valid = (looked_up(term, [entry], column.value) for term in (number.value, number.valid))
        return replace(number, value=value, valid=all_of([column.valid, valid]), origin=column.origin)

    def _fixed(self, expr: e.Expr) -> e.Expr | None:
        if isinstance(expr, e.Parameter):
            sql = self.env[ARGUMENTS][expr.name].sql
            self.assume(Fixed(expr.name, sql))
            return e.Verbatim(expr.type, (), sql)
        if isinstance(expr, e.Call) and expr.name in _CLOCKS:  # from a macro, so this plan is not kept
            return e.Verbatim(expr.type, (), self.env[ARGUMENTS].computed(unparse.expression(expr)))
        return None


def is_known(column: Column) -> bool:
    """Whether planning can learn the column's values without running a kernel."""
    if isinstance(column, Vector):
        is_small = cells(column.axes) * column.length <= _MOST_KNOWN_ELEMENTS and column.filled is TRUE
        return is_small and is_known(column.element) and (column.valid is TRUE or is_on_host(column.valid))
    if not isinstance(column, Numeric) or column.origin:
        return True
    if column.dictionary is not None:
        return False
    return all(isinstance(term, Const) or is_on_host(term) for term in (column.value, column.valid))


def _known_cells(term: Term, axes: Sequence[Axis]) -> np.ndarray:
    return np.broadcast_to(term.value if isinstance(term, Const) else host_cells(term, axes), extents(axes)).ravel()


def every_cell(axes: Sequence[Axis]) -> Position:
    """The position that numbers a grid's cells in row-major order."""
    if len(axes) == 1:
        return axes[0]
    return Index(tuple(axes), np.arange(cells(axes)).reshape(extents(axes)))


def _only_widens(expr: e.Expr) -> bool:
    if not (isinstance(expr, e.Cast) and isinstance(source := expr.args[0], e.Ref)):
        return False
    if not (source.type.is_integer and expr.type.is_integer) or "HUGEINT" in (source.type.id, expr.type.id):
        return False
    return expr.type.range[0] <= source.type.range[0] and source.type.range[1] <= expr.type.range[1]
