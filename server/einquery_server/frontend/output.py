"""Turn a frame into the steps that compute it, and their results into rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from einquery import dense as wire
from einquery_server.frontend import steps, terms
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.frame import Column, Frame, Labelled, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rules.flatten_keys import flatten_keys
from einquery_server.frontend.terms import TRUE, Const, Read, Term
from einquery_server.runtime.steps import BOOL, INT64, Step

Arrays = Mapping[Step, np.ndarray]


@dataclass(frozen=True)
class _Cells:
    values: Step | np.ndarray
    valid: Step | np.ndarray | None = None
    dictionary: pa.Array | None = None  # if set, the values are positions in it

    @property
    def needs_rows(self) -> bool:
        """Whether its values are of a kind that the dense form cannot hold as cells."""
        labels = self.dictionary
        return labels is not None and not (pa.types.is_integer(labels.type) and not labels.null_count)


class Output:
    def __init__(
        self, planner: Planner, frame: Frame, names: Sequence[str], dtypes: Mapping[int, np.dtype] = {}
    ) -> None:
        if frame.order == RowOrder.LOST:
            raise Declined("its rows are not stored in grid order, which DuckDB would keep; add ORDER BY on the keys")
        if not all(column.type.portable for column in frame.columns):
            raise Declined("a column is of a type that does not pass through Arrow unchanged; cast it")
        planner.require_room(terms.cells(frame.axes), "its result")
        frame = flatten_keys(frame)
        self._planner, self._axes = planner, frame.axes
        self._shape = list(terms.extents(frame.axes))
        self._stored: dict[tuple[Term, np.dtype], Step] = {}
        self._guards = frame.guards
        self._present = self._mask(terms.all_of(frame.masks))
        self._columns = [self._column(column, dtypes.get(n)) for n, column in enumerate(frame.columns)]
        types = [planner.scratch.arrow_type(column.type, planner.timezone) for column in frame.columns]
        self.schema = pa.schema(list(zip(names, types, strict=True)))
        self.steps = (*self._stored.values(), *frame.guards)
        self.cells = terms.cells(frame.axes)
        self.is_dense = not any(isinstance(c, _Cells) and c.needs_rows for c in self._columns)
        self.passed_on = frozenset(
            step for step in self._stored.values() if step.dtype.kind == "f" and math.prod(step.shape) == self.cells
        ) - set(frame.guards)
        """The steps whose results `dense` neither reads nor copies."""
        del self._planner

    def dense(self, arrays: Arrays) -> wire.Dense:
        """Raises Declined if a guard has tripped."""
        if any(arrays[guard] > 0 for guard in self._guards):
            raise Declined(
                "some rows need DuckDB's judgement: a cast or a variance is out of range, or a top-k meets NULLs"
            )
        shape = tuple(self._shape)

        def filled(source: Step | np.ndarray) -> np.ndarray:
            array = arrays[source] if isinstance(source, Step) else source
            if array.size != self.cells:
                array = np.broadcast_to(array, terms.extents(self._axes))
            return array.reshape(shape)

        def mask(source: Step | np.ndarray | None) -> np.ndarray | None:
            return None if source is None or (array := filled(source)).all() else array

        columns = [
            c if isinstance(c, wire.Labels) else wire.Cells(filled(c.values), mask(c.valid)) for c in self._columns
        ]
        schema = self.schema
        for n, column in enumerate(self._columns):
            if isinstance(column, _Cells) and column.needs_rows:
                schema = schema.set(n, schema.field(n).with_type(pa.int64()))
            elif isinstance(column, _Cells) and column.dictionary is not None:
                columns[n] = wire.Cells(column.dictionary.to_numpy()[filled(column.values)], mask(column.valid))
        return wire.Dense(schema, shape, tuple(columns), mask(self._present))

    def table(self, arrays: Arrays) -> pa.Table:
        table = self.dense(arrays).to_table()
        for n, column in enumerate(self._columns):
            if isinstance(column, _Cells) and column.dictionary is not None and column.needs_rows:
                table = table.set_column(n, self.schema.field(n), column.dictionary.take(table.column(n)))
        return table

    def _column(self, column: Column, dtype: np.dtype | None) -> wire.Labels | _Cells:
        planner = self._planner
        if isinstance(column, Labelled):
            if len(column.axes) < 2 and (column.is_key or not column.type.is_numeric or not _fits_64_bits(column)):
                labels = column.labels.values
                labels = labels if isinstance(column.at, terms.Axis) else labels.take(column.at.table.reshape(-1))
                if not column.axes:
                    self._shape.append(1)
                axis = self._axes.index(column.axes[0]) if column.axes else len(self._shape) - 1
                return wire.Labels(axis, planner.scratch.as_result(labels, column.type, planner.timezone))
            if not column.type.is_numeric or not _fits_64_bits(column):
                dictionary = planner.scratch.as_result(column.labels.values, column.type, planner.timezone)
                return _Cells(terms.table_over(column.at, self._axes), None, dictionary)
        elif column.dictionary is not None:
            dictionary = planner.scratch.as_result(column.dictionary.values, column.type, planner.timezone)
            return _Cells(self._values(column.value, INT64), self._mask(column.valid), dictionary)
        number = planner.numeric(column)
        if number.is_wide and not isinstance(number.value, Read):
            raise Declined("integers past 2^53 can be multiplied and summed, but no more; cast them to DOUBLE")
        if number.bounds[1] > np.iinfo(np.int64).max and number.type.id != "UBIGINT":
            raise Declined(f"kernels hold a {number.type.sql} in 64 signed bits, and it needs more; cast it to DOUBLE")
        return _Cells(self._values(number.value, dtype or number.type.dtype), self._mask(number.valid))

    def _mask(self, term: Term) -> Step | np.ndarray | None:
        return None if term is TRUE else self._values(term, BOOL)

    def _values(self, term: Term, dtype: np.dtype) -> Step | np.ndarray:
        if isinstance(term, Const):
            with np.errstate(all="ignore"):
                return np.array(term.value).astype(dtype)
        if (term, dtype) not in self._stored:
            self._stored[term, dtype] = steps.whole(term, self._axes, dtype)
        return self._stored[term, dtype]


def _fits_64_bits(column: Labelled) -> bool:
    try:
        return column.labels.numbers is not None
    except OverflowError:
        return False
