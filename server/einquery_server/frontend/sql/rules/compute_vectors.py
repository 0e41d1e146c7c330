"""Expressions over vectors: distances, subscripts, slices, casts and lengths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_kernels.ops.search.problem import Metric
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT
from einquery_server.frontend.bound.vector_calls import DISTANCES
from einquery_server.frontend.frame import Column, Labelled, Numeric, Parametric, Vector
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules import compute_numbers
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import index
from einquery_server.graph.declined import Declined
from einquery_server.graph.distances import distance, element_axis
from einquery_server.graph.inputs import cells_of, constant
from einquery_server.graph.terms import (
    FALSE,
    FLOAT32,
    TRUE,
    Const,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    read,
    select,
    unrounded,
)
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.vectors import as_matrix

LENGTHS = {"array_length", "len", "length"}
_SUBSCRIPTS = {"array_extract", "list_extract", "list_element"}
_LONGEST_STACK = 16
_COSINE_EXPONENTS = 200  # values within 2 to the plus or minus this have norms whose product is an ordinary float64


@dataclass(frozen=True)
class VectorFunctions:
    planner: Planner
    column: Callable[[e.Expr], Column]  # evaluates an argument
    guard: Callable[[Term], None]

    def compute(self, expr: e.Expr) -> Column | None:
        """None if the expression's outermost operation is none of these."""
        name, args = getattr(expr, "name", ""), expr.args
        if isinstance(expr, e.Call) and name in DISTANCES:
            return self._distance(expr)
        if name in ("generate_series", "range") and expr.type.element == BIGINT and len(args) < 3:
            return self._subscripts(expr, name == "generate_series")
        if name == "CASE" and expr.type.is_vector and len(args) == 3 and _raises(args[1]):  # as a scalar subquery has
            condition = self.planner.numeric(self.column(args[0]))
            self.guard(all_of([condition.valid, condition.value]))
            return self.column(args[2])
        if not (args and args[0].type.is_vector and isinstance(vector := self.column(args[0]), Vector)):
            return None
        if isinstance(expr, e.Cast) and expr.type.is_vector and not expr.lenient:
            return self._cast(vector, expr)
        if name in ("IS NULL", "IS NOT NULL"):
            return Numeric(expr.type, apply(Op.NOT, vector.valid) if name == "IS NULL" else vector.valid, TRUE, (0, 1))
        if name in _SUBSCRIPTS:
            return self._element(vector, self.planner.labelled(self.column(args[1])))
        if vector.filled is not TRUE:
            return None
        if name in LENGTHS and all(self._integer(arg) == 1 for arg in args[1:]):
            return Numeric(expr.type, const(vector.length), vector.valid, (vector.length, vector.length))
        if name in ("array_slice", "list_slice") and len(args) == 3:
            return self._slice(vector, expr)
        return None

    def element_of_argument(self, expr: e.Expr) -> Numeric | None:
        """As in `$1[k]`, which reads a probe by a key."""
        if getattr(expr, "name", "") not in _SUBSCRIPTS or not expr.args[0].type.is_vector:
            return None
        probe, subscript = expr.args
        if e.refs(probe) or e.parameters(subscript) or not self.planner.given(probe):
            return None
        return self._element(self.vector(probe), self.planner.labelled(self.column(subscript)))

    def vector(self, expr: e.Expr) -> Vector:
        """Any list of numbers as a vector, if it can be one."""
        element = expr.type.element
        assert element is not None
        source = expr.args[0].type.element if isinstance(expr, e.Cast) and not expr.lenient and e.refs(expr) else None
        if isinstance(expr, e.Cast) and source and not (source.scale and element.id == "FLOAT"):  # DuckDB rounds those
            return self._cast(self.vector(expr.args[0]), expr)
        if isinstance(expr, e.Call) and expr.name in ("list_value", "array_value") and e.refs(expr):
            return self._stacked(expr)
        column = self.column(expr)
        if isinstance(column, Vector):
            return column
        if isinstance(column, Parametric) and (found := self.planner.given(column.expr)):
            along = element_axis(found[0].axes[0].extent)
            return Vector(expr.type, Numeric(element, read(found[0], [along]), TRUE, found[1]), along)
        known = self.planner.labelled(column)
        lists = known.labels.values
        if not element.is_numeric or (matrix := as_matrix(lists)) is None or not len(matrix):
            what = known.name or "an argument"
            raise Declined(
                f"the vectors of {what} are of unequal lengths, are all NULL or hold a NULL; mend those rows"
            )
        valid, along = lists.is_valid().to_numpy(zero_copy_only=False), element_axis(matrix.shape[1])
        cells = np.zeros((len(lists), along.extent), matrix.dtype)
        cells[valid] = matrix
        bounds = (int(cells.min()), int(cells.max())) if element.is_exact else (0, 0)
        numbers = Numeric(element, constant(cells, [known.at, along]), TRUE, bounds)
        return Vector(expr.type, numbers, along, TRUE if valid.all() else constant(valid, [known.at]))

    def _distance(self, call: e.Call) -> Numeric:
        first, second = map(self.vector, call.args)
        if first.length != second.length or first.filled is not TRUE or second.filled is not TRUE:
            raise Declined(f"{call.name} is given vectors of unequal lengths")
        metric, rounded, along = DISTANCES[call.name], call.type.id == "FLOAT", first.along
        a, b = (self.planner.numeric(vector.element) for vector in (first, second))
        for arg, vector, element in zip(call.args, (first, second), (a, b), strict=True):
            self.guard(all_of([vector.valid, apply(Op.NOT, element.valid)]))
            if arg.type.length is None and e.uncast(arg).type.length is not None:
                self.guard(apply(Op.NOT, vector.valid))  # as a list, a NULL array keeps NULL elements, which raise
            if metric.base == Metric.COSINE and not rounded:
                self._require_moderate(element.value)

        def summed(term: Term) -> Term:
            """Rounding to FLOAT hides the order of a sum, unless it can cancel to nothing."""
            sums = Sums(self.planner, tuple(axis for axis in term.axes if axis is not along), (along,))
            return sums.sum(term, (), written=not rounded or metric == Metric.INNER)

        value = distance(metric, rounded, a.value, b.value, summed)
        value = apply(Op.NEG, value) if "negative" in call.name else value
        return Numeric(call.type, value, all_of([first.valid, second.valid]))

    def _require_moderate(self, elements: Term) -> None:
        """DuckDB rescales a vector whose norm would overflow or underflow."""
        if unrounded(elements) is not elements or (isinstance(elements, Read) and elements.node.dtype == FLOAT32):
            return
        if (cells := cells_of(elements)) and cells.exponent() < _COSINE_EXPONENTS:
            return
        size, limit = apply(Op.ABS, elements), 2.0**_COSINE_EXPONENTS
        far = apply(Op.OR, apply(Op.LT, const(limit), size), apply(Op.LT, size, const(1 / limit)))
        self.guard(all_of([far, apply(Op.LT, FALSE, size), apply(Op.IS_FINITE, size)]))

    def _cast(self, vector: Vector, cast: e.Cast) -> Vector:
        target, element = cast.type.element, vector.element
        assert target is not None
        if cast.type.length is not None and (cast.type.length != vector.length or vector.filled is not TRUE):
            raise Declined(f"a vector of {vector.length} elements is cast to {cast.type.sql}")
        if target != element.type:

            def guard(failure: Term) -> None:
                self.guard(all_of([vector.valid, vector.filled, failure]))

            element = replace(
                compute_numbers.cast(self.planner.numeric(element), e.Cast(target, ()), guard), origin=None
            )
        return replace(vector, type=cast.type, element=element, identity=None)

    def _stacked(self, call: e.Call) -> Vector:
        """A vector of some columns, such as `[x, y, z]`."""
        if len(call.args) > _LONGEST_STACK:
            raise Declined(f"a vector of over {_LONGEST_STACK} columns runs in DuckDB; store it as an ARRAY column")
        numbers = [compute_numbers.narrow(self.planner.numeric(self.column(arg))) for arg in call.args]
        along, value, valid = element_axis(len(numbers)), numbers[0].value, numbers[0].valid
        places = constant(along.table, [along])
        for place, number in enumerate(numbers[1:], 1):
            here = apply(Op.EQ, places, const(place))
            value, valid = select(here, number.value, value), select(here, number.valid, valid)
        return Vector(call.type, Numeric(numbers[0].type, value, valid, compute_numbers.hull(numbers)), along)

    def _subscripts(self, call: e.Expr, inclusive: bool) -> Vector | None:
        """A series whose ends follow from vectors' lengths."""
        ends = [self.planner.numeric(self.column(arg)) for arg in call.args]
        values = [int(end.value.value) for end in ends if isinstance(end.value, Const)]
        if len(values) < len(ends) or not (series := range(sum(values[:-1]), values[-1] + inclusive)):
            return None
        self.planner.require_room(len(series), "a series", on_host=True)
        along = element_axis(len(series))
        labels = Labelled(BIGINT, Labels(pa.array(np.arange(series.start, series.stop))), along, "subscript")
        return Vector(call.type, labels, along, all_of(end.valid for end in ends))

    def _element(self, vector: Vector, subscript: Labelled) -> Numeric | None:
        """SQL counts from 1, or back from -1. Any other subscript gives NULL."""
        numbers = subscript.labels.numbers[0].data[subscript.at.table]
        if not isinstance(vector.element, Numeric) or (vector.filled is not TRUE and (numbers < 0).any()):
            return None
        places = np.where(numbers < 0, numbers + vector.length, numbers - 1)
        inside = np.asarray((places >= 0) & (places < vector.length))
        move = Substitution({vector.along: index(subscript.axes, np.where(inside, places, 0))})
        element, found = vector.element.substitute(move), TRUE if inside.all() else constant(inside, subscript.axes)
        return replace(
            element, valid=all_of([vector.valid, found, move.term(vector.filled), element.valid]), origin=None
        )

    def _slice(self, vector: Vector, call: e.Expr) -> Vector | None:
        first, last = (end + vector.length + 1 if end < 0 else end for end in map(self._integer, call.args[1:]))
        if not len(places := np.arange(max(first, 1) - 1, min(max(last, 0), vector.length))):
            return None
        along = element_axis(len(places))
        element = vector.element.substitute(Substitution({vector.along: index([along], places)}))
        return Vector(call.type, element, along, vector.valid)

    def _integer(self, expr: e.Expr) -> int:
        known = self.planner.labelled(self.column(expr))
        value = None if known.axes else known.labels.values[int(known.at.table)].as_py()
        if not isinstance(value, int):
            raise Declined("a slice of a vector runs in DuckDB unless its ends are constants")
        return value


def _raises(expr: e.Expr) -> bool:
    return isinstance(call := e.uncast(expr), e.Call) and call.name == "error"
