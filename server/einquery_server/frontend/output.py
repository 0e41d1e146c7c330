"""Turn a frame into the results of a graph, and their values into rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_server import memory
from einquery_server.frontend.flatten_keys import flatten_keys
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, RowOrder, Vector
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Counted
from einquery_server.frontend.scalars import Scalar
from einquery_server.frontend.sql.rules.list_product import list_product
from einquery_server.frontend.sql.rules.move_columns import as_positions
from einquery_server.frontend.sql.rules.search_vectors import listed_matches
from einquery_server.graph.axes import Axis, cells, extents, table_over
from einquery_server.graph.declined import Declined
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.terms import BOOL, FLOAT64, INT64, TRUE, Const, Read, Term, all_of
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.results import rows_of
from einquery_server.tensor.adopt import ComputedCells
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import from_numbers
from einquery_server.tensor.vectors import as_lists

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


@dataclass(frozen=True)
class _Lists:
    """All but `valid` have one more axis, last."""

    items: _Cells
    length: int
    valid: Origin | None
    filled: Origin | None


class Output:
    """Holds no terms once `take_results` has been called, so a plan does not keep its graph."""

    def __init__(
        self, planner: Planner, frame: Frame, names: Sequence[str], dtypes: Mapping[int, np.dtype] = {}
    ) -> None:
        if frame.order == RowOrder.LOST:
            raise Declined("its rows are not stored in grid order, which DuckDB would keep; add ORDER BY on the keys")
        if not all(column.type.portable for column in frame.columns):
            raise Declined("a column is of a type that does not pass through Arrow unchanged; cast it")
        frame = flatten_keys(planner, listed_matches(planner, list_product(planner, frame)))
        builder = _Builder(planner, frame)
        self.cells = cells(builder.narrowing.axes)
        planner.require_room(self.cells, "its result")
        slices = builder.narrowing.slices
        self._slices = [(frame.axes.index(axis), part.kept, part.window is not None) for axis, part in slices.items()]
        sliced = {mask for part in slices.values() for mask in part.masks}
        self._present = builder.mask(all_of(mask for mask in frame.masks if mask not in sliced))
        self._columns = [builder.column(column, dtypes.get(n)) for n, column in enumerate(frame.columns)]
        guards = {builder.result(laid_out(guard, (), FLOAT64)): getattr(guard, "node", None) for guard in frame.guards}
        self._rooms = {number: node.room for number, node in guards.items() if isinstance(node, Counted)}
        self._guards = [number for number in guards if number not in self._rooms]
        self._extents, self._unit_axes = extents(frame.axes), (1,) * builder.unit_axes
        self._results = list(builder.results)
        self.width = len(self._results)
        types = [planner.scratch.arrow_type(column.type, planner.timezone) for column in frame.columns]
        self.schema = pa.schema(list(zip(names, types, strict=True)))
        self.is_dense = all(isinstance(c, _Keys) or (isinstance(c, _Cells) and not c.needs_rows) for c in self._columns)

    def take_results(self) -> list[Term]:
        results, self._results = self._results, []
        return results

    def dense(self, tensors: Sequence[Tensor], env: Environment, download: bool = True) -> wire.Dense:
        """Raises GuardTripped or Outgrown. `tensors` are the values of its results.

        Without `download`, the columns that are whole tensors stay where they lie until they are read.
        """
        for number, room in self._rooms.items():
            room.note(env, int(tensors[number].data[0]), may_shrink=len(self._rooms) == 1)
        if any(tensors[guard].data[0] > 0 for guard in self._guards):
            raise GuardTripped
        shape, kept = [*self._extents, *self._unit_axes], {axis: env[positions] for axis, positions, _ in self._slices}
        for axis, positions in kept.items():
            shape[axis] = len(positions)

        def mask(source: Origin | None) -> np.ndarray | None:
            return None if source is None or (array := self._filled(source, tensors, env, shape)).all() else array

        schema, columns = self.schema, list[wire.Labels | wire.Cells]()
        for n, column in enumerate(self._columns):
            if isinstance(column, _Keys):
                labels = env[column.labels] if isinstance(column.labels, Variable) else column.labels
                columns.append(
                    wire.Labels(column.axis, labels.take(kept[column.axis]) if column.axis in kept else labels)
                )
                continue
            if isinstance(column, _Lists):  # each row notes its cell, for `table`
                schema = schema.set(n, schema.field(n).with_type(pa.int64()))
                columns.append(wire.Cells(np.arange(math.prod(shape)).reshape(shape)))
                continue
            if isinstance(column.values, int) and column.dictionary is None and not kept:
                columns.append(ComputedCells(tensors[column.values], tuple(shape), mask(column.valid)))
                if download:
                    tensors[column.values].storage.to_host()
                continue
            values = self._filled(column.values, tensors, env, shape)
            if column.needs_rows:
                schema = schema.set(n, schema.field(n).with_type(pa.int64()))
            elif column.dictionary is not None:
                memory.expect(8 * values.size, "the result")
                values = np.asarray(column.dictionary.to_numpy()[values])
            columns.append(wire.Cells(values, mask(column.valid)))
        return wire.Dense(schema, tuple(shape), tuple(columns), mask(self._present))

    def table(self, tensors: Sequence[Tensor], env: Environment) -> pa.Table:
        table = rows_of(dense := self.dense(tensors, env))
        for n, column in enumerate(self._columns):
            if isinstance(column, _Lists):
                read = partial(self._filled, tensors=tensors, env=env, shape=dense.shape)
                lists = _lists(column, read, table.column(n).to_numpy(), self.schema.field(n).type)
                table = table.set_column(n, self.schema.field(n), lists)
            elif isinstance(column, _Cells) and column.dictionary is not None and column.needs_rows:
                row_bytes = 8 + column.dictionary.nbytes // max(1, len(column.dictionary))
                memory.expect(2 * row_bytes * len(table), "handing the kernels' result to DuckDB")
                table = table.set_column(n, self.schema.field(n), column.dictionary.take(table.column(n)))
        return table

    def _filled(
        self,
        source: Origin,
        tensors: Sequence[Tensor],
        env: Environment,
        shape: Sequence[int],
        inner: Sequence[int] = (),
    ) -> np.ndarray:
        """An origin's cells at the positions that this run keeps."""
        computed = isinstance(source, int)
        array = tensors[source].array() if isinstance(source, int) else source
        if not array.ndim:
            return np.broadcast_to(array, (*shape, *inner))
        memory.expect(array.nbytes * (bool(self._slices) or not array.flags.c_contiguous), "the result")
        for axis, kept, is_windowed in self._slices:
            is_first = (computed and is_windowed) or shape[axis] == self._extents[axis]
            array = array[(slice(None),) * axis + (slice(shape[axis]) if is_first else env[kept],)]
        return np.ascontiguousarray(array).reshape((*shape, *inner))

    @property
    def nbytes(self) -> int:
        """Of the labels and cells that it keeps."""
        kept = [
            c.labels if isinstance(c, _Keys) else c.values if c.dictionary is None else c.dictionary
            for c in (column.items if isinstance(column, _Lists) else column for column in self._columns)
        ]
        return sum(getattr(part, "nbytes", 0) for part in kept)


def _lists(column: _Lists, read: Callable[..., np.ndarray], cells: np.ndarray, arrow_type: pa.DataType) -> pa.Array:
    """The lists at some cells of the result. `read` gives an origin's array."""
    memory.expect(24 * len(cells) * column.length, "the result")
    items, length = column.items, column.length
    values, known, filled = (
        None if source is None else read(source, inner=[length]).reshape(-1, length)[cells]
        for source in (items.values, items.valid, column.filled)
    )
    lengths = np.full(len(cells), length) if filled is None else filled.sum(1)
    values, known = (a if a is None else a.reshape(-1) if filled is None else a[filled] for a in (values, known))
    assert values is not None
    flat = from_numbers(values, known, arrow_type.value_type if items.dictionary is None else pa.int64())
    flat = flat if items.dictionary is None else items.dictionary.take(flat)
    return as_lists(flat, lengths, None if column.valid is None else read(column.valid).reshape(-1)[cells], arrow_type)


class _Builder:
    def __init__(self, planner: Planner, frame: Frame) -> None:
        self._planner, self._axes = planner, frame.axes
        self.narrowing = Narrowing(planner, frame.masks, frame.axes, cells(frame.axes))
        self.results: dict[Term, int] = {}
        self.unit_axes = 0  # one more for each key that is the same on every row

    def result(self, term: Term) -> int:
        return self.results.setdefault(term, len(self.results))

    def column(self, column: Column, dtype: np.dtype | None) -> _Keys | _Cells | _Lists:
        planner = self._planner
        if isinstance(column, Vector):
            item, inner = column.element, [column.along]
            items = self._cells(as_positions(item) if isinstance(item, Labelled) else item, None, inner)
            return _Lists(items, column.length, self.mask(column.valid), self.mask(column.filled, inner))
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
            column = planner.numeric(column)
        return self._cells(column, dtype)

    def mask(self, term: Term, inner: Sequence[Axis] = ()) -> Origin | None:
        return None if term is TRUE else self._values(term, BOOL, inner)

    def _cells(self, number: Numeric, dtype: np.dtype | None, inner: Sequence[Axis] = ()) -> _Cells:
        if number.dictionary is not None:
            labels = self._planner.scratch.as_result(number.dictionary.values, number.type, self._planner.timezone)
            return _Cells(self._values(number.value, INT64, inner), self.mask(number.valid, inner), labels)
        if number.is_wide and not isinstance(number.value, Read):
            raise Declined("integers past 2^53 can be multiplied and summed, but no more; cast them to DOUBLE")
        if number.bounds[1] > np.iinfo(np.int64).max and number.type.id != "UBIGINT":
            raise Declined(f"kernels hold a {number.type.sql} in 64 signed bits, and it needs more; cast it to DOUBLE")
        return _Cells(self._values(number.value, dtype or number.type.dtype, inner), self.mask(number.valid, inner))

    def _values(self, term: Term, dtype: np.dtype, inner: Sequence[Axis] = ()) -> Origin:
        if isinstance(term, Const):
            with np.errstate(all="ignore"):
                return np.array(term.value).astype(dtype)
        return self.result(laid_out(self.narrowing(term), (*self.narrowing.axes, *inner), dtype))

    def _unit_axis(self) -> int:
        self.unit_axes += 1
        return len(self._axes) + self.unit_axes - 1


def _fits_64_bits(column: Labelled) -> bool:
    try:
        return column.labels.numbers is not None
    except OverflowError:
        return False
