"""Turn a frame into the results of a graph, and their values into rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_server import memory
from einquery_server.frontend.flatten_keys import flatten_keys
from einquery_server.frontend.frame import Column, Frame, Labelled, Parametric, RowOrder
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.parameters.scalars import Scalar
from einquery_server.graph.axes import Axis, cells, extents, table_over
from einquery_server.graph.declined import Declined
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.terms import BOOL, FLOAT64, INT64, TRUE, Const, Read, Term, all_of
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.results import rows_of
from einquery_server.tensor.adopt import ComputedDense
from einquery_server.tensor.handle import Tensor

Origin = int | np.ndarray  # the number of a result, or cells that planning knows


class GuardTripped(Declined):
    def __init__(self) -> None:
        super().__init__(
            "some rows need DuckDB's judgement: a cast or a variance is out of range, or a top-k meets NULLs"
        )


@dataclass(frozen=True)
class _Keys:
    axis: int
    labels: pa.Array | Variable[pa.Array]


@dataclass(frozen=True)
class _Cells:
    values: Origin
    valid: Origin | None = None
    dictionary: pa.Array | None = None  # if set, the values are positions in it

    @property
    def needs_rows(self) -> bool:
        """Whether its values are of a kind that the dense form cannot hold as cells."""
        labels = self.dictionary
        return labels is not None and not (pa.types.is_integer(labels.type) and not labels.null_count)


class Output:
    """Holds no terms once `take_results` has been called, so a plan does not keep its graph."""

    def __init__(
        self, planner: Planner, frame: Frame, names: Sequence[str], dtypes: Mapping[int, np.dtype] = {}
    ) -> None:
        if frame.order == RowOrder.LOST:
            raise Declined("its rows are not stored in grid order, which DuckDB would keep; add ORDER BY on the keys")
        if not all(column.type.portable for column in frame.columns):
            raise Declined("a column is of a type that does not pass through Arrow unchanged; cast it")
        frame = flatten_keys(planner, frame)
        builder = _Builder(planner, frame)
        self.cells = cells(builder.narrowing.axes)
        planner.require_room(self.cells, "its result")
        slices = builder.narrowing.slices
        self._slices = [(frame.axes.index(axis), part.kept, part.window is not None) for axis, part in slices.items()]
        sliced = {mask for part in slices.values() for mask in part.masks}
        self._present = builder.mask(all_of(mask for mask in frame.masks if mask not in sliced))
        self._columns = [builder.column(column, dtypes.get(n)) for n, column in enumerate(frame.columns)]
        self._guards = [builder.result(laid_out(guard, (), FLOAT64)) for guard in frame.guards]
        self._extents, self._unit_axes = extents(frame.axes), (1,) * builder.unit_axes
        self._results = list(builder.results)
        self.width = len(self._results)
        types = [planner.scratch.arrow_type(column.type, planner.timezone) for column in frame.columns]
        self.schema = pa.schema(list(zip(names, types, strict=True)))
        self.is_dense = not any(isinstance(c, _Cells) and c.needs_rows for c in self._columns)

    def take_results(self) -> list[Term]:
        results, self._results = self._results, []
        return results

    def dense(self, tensors: Sequence[Tensor], env: Environment) -> wire.Dense:
        """Raises GuardTripped. `tensors` are the values of its results."""
        if any(tensors[guard].data[0] > 0 for guard in self._guards):
            raise GuardTripped
        shape, kept = [*self._extents, *self._unit_axes], {}
        for axis, positions, _ in self._slices:
            kept[axis] = env[positions]
            shape[axis] = len(kept[axis])

        def filled(source: Origin) -> np.ndarray:
            computed = isinstance(source, int)
            array = tensors[source].array() if isinstance(source, int) else source
            if not array.ndim:
                return np.broadcast_to(array, shape)
            memory.expect(array.nbytes * (bool(self._slices) or not array.flags.c_contiguous), "the result")
            for axis, _, is_windowed in self._slices:
                array = array[(slice(None),) * axis + (slice(shape[axis]) if computed and is_windowed else kept[axis],)]
            return np.ascontiguousarray(array).reshape(shape)

        def mask(source: Origin | None) -> np.ndarray | None:
            return None if source is None or (array := filled(source)).all() else array

        schema, columns, resident = self.schema, list[wire.Labels | wire.Cells](), {}
        for n, column in enumerate(self._columns):
            if isinstance(column, _Keys):
                labels = env[column.labels] if isinstance(column.labels, Variable) else column.labels
                columns.append(
                    wire.Labels(column.axis, labels.take(kept[column.axis]) if column.axis in kept else labels)
                )
                continue
            values = filled(column.values)
            if column.needs_rows:
                schema = schema.set(n, schema.field(n).with_type(pa.int64()))
            elif column.dictionary is not None:
                memory.expect(8 * values.size, "the result")
                values = np.asarray(column.dictionary.to_numpy()[values])
            elif isinstance(column.values, int) and not kept:
                resident[n] = tensors[column.values]
            columns.append(wire.Cells(values, mask(column.valid)))
        return ComputedDense(schema, tuple(shape), tuple(columns), mask(self._present), resident)

    def table(self, tensors: Sequence[Tensor], env: Environment) -> pa.Table:
        table = rows_of(self.dense(tensors, env))
        for n, column in enumerate(self._columns):
            if isinstance(column, _Cells) and column.dictionary is not None and column.needs_rows:
                row_bytes = 8 + column.dictionary.nbytes // max(1, len(column.dictionary))
                memory.expect(2 * row_bytes * len(table), "handing the kernels' result to DuckDB")
                table = table.set_column(n, self.schema.field(n), column.dictionary.take(table.column(n)))
        return table

    @property
    def nbytes(self) -> int:
        """Of the labels and cells that it keeps."""
        kept = [
            c.labels if isinstance(c, _Keys) else c.values if c.dictionary is None else c.dictionary
            for c in self._columns
        ]
        return sum(getattr(part, "nbytes", 0) for part in kept)


class _Builder:
    def __init__(self, planner: Planner, frame: Frame) -> None:
        self._planner, self._axes = planner, frame.axes
        self.narrowing = Narrowing(planner, frame.masks, frame.axes, cells(frame.axes))
        self.results: dict[Term, int] = {}
        self.unit_axes = 0  # one more for each key that is the same on every row

    def result(self, term: Term) -> int:
        return self.results.setdefault(term, len(self.results))

    def column(self, column: Column, dtype: np.dtype | None) -> _Keys | _Cells:
        planner = self._planner
        if isinstance(column, Parametric):
            planner.scratch.check_round_trip(column.expr, ())
            try:
                planner.assume(written := Scalar.of(column.expr).written)
                return _Keys(self._unit_axis(), written)
            except Unmet:
                column = planner.labelled(column)
        if isinstance(column, Labelled):
            is_number = column.type.is_numeric and _fits_64_bits(column)
            if len(column.axes) < 2 and (column.is_key or not is_number):
                labels = column.labels.values
                labels = labels if isinstance(column.at, Axis) else labels.take(column.at.table.reshape(-1))
                axis = self._axes.index(column.axes[0]) if column.axes else self._unit_axis()
                return _Keys(axis, planner.scratch.as_result(labels, column.type, planner.timezone))
            if not is_number:
                dictionary = planner.scratch.as_result(column.labels.values, column.type, planner.timezone)
                return _Cells(table_over(column.at, self._axes), None, dictionary)
        elif column.dictionary is not None:
            dictionary = planner.scratch.as_result(column.dictionary.values, column.type, planner.timezone)
            return _Cells(self._values(column.value, INT64), self.mask(column.valid), dictionary)
        number = planner.numeric(column)
        if number.is_wide and not isinstance(number.value, Read):
            raise Declined("integers past 2^53 can be multiplied and summed, but no more; cast them to DOUBLE")
        if number.bounds[1] > np.iinfo(np.int64).max and number.type.id != "UBIGINT":
            raise Declined(f"kernels hold a {number.type.sql} in 64 signed bits, and it needs more; cast it to DOUBLE")
        return _Cells(self._values(number.value, dtype or number.type.dtype), self.mask(number.valid))

    def mask(self, term: Term) -> Origin | None:
        return None if term is TRUE else self._values(term, BOOL)

    def _values(self, term: Term, dtype: np.dtype) -> Origin:
        if isinstance(term, Const):
            with np.errstate(all="ignore"):
                return np.array(term.value).astype(dtype)
        return self.result(laid_out(self.narrowing(term), self.narrowing.axes, dtype))

    def _unit_axis(self) -> int:
        self.unit_axes += 1
        return len(self._axes) + self.unit_axes - 1


def _fits_64_bits(column: Labelled) -> bool:
    try:
        return column.labels.numbers is not None
    except OverflowError:
        return False
