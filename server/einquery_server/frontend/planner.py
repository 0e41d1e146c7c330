"""What every rule may use while one statement is planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from einquery_kernels.backend import Precision
from einquery_kernels.formula import Reduction
from einquery_server.frontend import terms
from einquery_server.frontend.declined import Declined, LeftToDuckDB, NoRoom
from einquery_server.frontend.frame import Column, Labelled, Numeric
from einquery_server.frontend.scratch import Scratch
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.terms import MAX_HOST_CELLS, TRUE, Axis, Const, Position, Read, Term
from einquery_server.frontend.views import host_cells, is_on_host
from einquery_server.runtime.steps import Load, Step
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import from_numbers


@dataclass(frozen=True)
class Reduced:
    """What a step is the sum or the maximum of, over the cells that pass the masks."""

    reduction: Reduction
    term: Term
    masks: tuple[Term, ...]
    kept: tuple[Axis, ...]  # the step's axes
    over: tuple[Axis, ...]


@dataclass
class Planner:
    scratch: Scratch
    timezone: str
    precision: Precision
    volatile_functions: frozenset[str]
    check: Callable[[], None]  # raises if the request has been cancelled
    max_cells: int  # of any one array
    max_host_cells: int = MAX_HOST_CELLS  # of a table of positions or labels
    evaluated: list[str] = field(default_factory=list)  # the expressions over cell values that DuckDB computed

    inspected: set[Tensor] = field(default_factory=set)  # tensors whose values, not just layouts, shaped the plan
    reductions: dict[Step, Reduced] = field(default_factory=dict)  # for rules that look through several
    corrected: set[Step] = field(default_factory=set)  # the `Fallback` steps that only make a variance of 0 exact

    def require_room(self, cells: int, what: str, on_host: bool = False) -> None:
        if cells > (min(self.max_cells, self.max_host_cells) if on_host else self.max_cells):
            raise NoRoom(
                f"{what} would take a dense array of {cells:,} cells, which is more than memory or time allows"
            )

    def inspect(self, term: Term) -> None:
        self.inspected.update(source.step.source for source in term.reads if isinstance(source.step, Load))

    def note(self, result: Term, reduction: Reduction, term: Term, masks: Sequence[Term], over: Sequence[Axis]) -> None:
        if isinstance(result, Read) and result is not term and result.at == result.axes:
            self.reductions[result.step] = Reduced(reduction, term, tuple(masks), result.axes, tuple(over))

    def numeric(self, column: Column) -> Numeric:
        """A column as kernels read it."""
        if isinstance(column, Numeric):
            if column.dictionary is not None:
                raise LeftToDuckDB
            return column
        if not column.type.is_numeric:
            raise Declined(f"kernels compute on numbers, and {column.name or 'an operand'} is {column.type.sql}")
        try:
            numbers, valid = column.labels.numbers
        except OverflowError:
            raise Declined(f"{column.name or 'an operand'} has values past 64 bits; cast it to DOUBLE") from None
        bounds = numbers.bounds if column.type.is_exact else (0, 0)
        origin = e.Ref(column.type, (), 0), {0: column}
        if not column.axes and (not column.type.is_exact or max(map(abs, bounds)) <= 2**53):
            at = int(column.at.table)
            known = terms.const(valid is None or valid.data[at])
            return Numeric(column.type, terms.const(numbers.data[at]), known, bounds, origin, column.name)
        is_valid = TRUE if valid is None else terms.read_tensor(valid, [column.at])
        return Numeric(column.type, terms.read_tensor(numbers, [column.at]), is_valid, bounds, origin, column.name)

    def labelled(self, column: Column) -> Labelled:
        """A column as planning knows it. It cannot know what kernels have yet to compute."""
        if isinstance(column, Labelled):
            return column
        if column.origin:
            return self.evaluate(*column.origin)
        if not is_known(column):
            raise Declined(
                "a computed value is used as a key, or in a function that kernels lack; store it in a table first"
            )
        axes = column.axes
        self.require_room(terms.cells(axes), f"using {column.name or 'a value'} as a key", on_host=True)
        self.inspect(column.value)
        values, valid = (
            np.broadcast_to(t.value if isinstance(t, Const) else host_cells(t, axes), terms.extents(axes)).ravel()
            for t in (column.value, column.valid)
        )
        arrow_type = self.scratch.arrow_type(column.type, self.timezone)
        labels = from_numbers(values, None if column.valid is TRUE else valid.astype(bool), arrow_type)
        return Labelled(column.type, Labels(labels), every_cell(axes), column.name, is_key=not axes)

    def evaluate(self, expr: e.Expr, columns: Mapping[int, Column] | Sequence[Column]) -> Labelled:
        """Have DuckDB compute an expression once for each combination of the labels that it reads."""
        if isinstance(expr, e.Ref):
            return self.labelled(columns[expr.index])
        if volatile := {part.name for part in e.walk(expr) if isinstance(part, e.Call)} & self.volatile_functions:
            raise Declined(f"{min(volatile)}() is volatile; store the rows that use it in a table first")
        numbers = e.refs(expr)
        if not numbers:
            return Labelled(expr.type, Labels(self.scratch.constant(expr, self.timezone)), terms.FIRST)
        inputs = [self.labelled(columns[number]) for number in numbers]
        first, axes = inputs[0], terms.union(column.axes for column in inputs)
        if len(inputs) == 1 and _only_widens(expr):
            labels = first.labels.values.cast(self.scratch.arrow_type(expr.type, self.timezone))
            return Labelled(expr.type, Labels(labels), first.at, first.name, first.is_key)
        if len(inputs) == 1 and len(first.labels) <= terms.cells(axes):
            at, arrays = first.at, [first.labels.values]
        else:
            self.require_room(terms.cells(axes), "an expression that kernels lack", on_host=True)
            at = every_cell(axes)
            arrays = [column.labels.values.take(terms.table_over(column.at, axes).ravel()) for column in inputs]
        types = [column.type for column in inputs]
        labels = self.scratch.evaluate(e.renumber(expr, numbers.index), arrays, types, self.timezone)
        is_key = all(column.is_key for column in inputs)
        if not is_key:
            self.evaluated.append(f"an expression of {', '.join(c.name or 'a value' for c in inputs)}")
        return Labelled(expr.type, Labels(labels), at, first.name, is_key)


def is_known(column: Column) -> bool:
    """Whether planning can learn the column's values without running a kernel."""
    if isinstance(column, Labelled) or column.origin:
        return True
    if column.dictionary is not None:
        return False
    return all(isinstance(term, Const) or is_on_host(term) for term in (column.value, column.valid))


def every_cell(axes: Sequence[Axis]) -> Position:
    """The position that numbers a grid's cells in row-major order."""
    if len(axes) == 1:
        return axes[0]
    return terms.Index(tuple(axes), np.arange(terms.cells(axes)).reshape(terms.extents(axes)))


def _only_widens(expr: e.Expr) -> bool:
    if not (isinstance(expr, e.Cast) and isinstance(source := expr.args[0], e.Ref)):
        return False
    if not (source.type.is_integer and expr.type.is_integer) or "HUGEINT" in (source.type.id, expr.type.id):
        return False
    return expr.type.range[0] <= source.type.range[0] and source.type.range[1] <= expr.type.range[1]
