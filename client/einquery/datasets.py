"""Variables as tables: one for each tuple of dimensions, with its keys first and a column for each variable."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery import arrays, calendars, names, variables, wire
from einquery.dense import Cells, Dense, Labels
from einquery.errors import Error
from einquery.names import Note
from einquery.origins import pack_attrs, pack_labels
from einquery.parts import Part, Rows
from einquery.variables import Block, Dataset, Variable

if TYPE_CHECKING:
    import xarray

MAX_DENSE_BYTES = 256 << 20
MAX_EXTRA_CELLS = 1 << 14  # a larger coordinate that is not a dimension is stored as a column

Dims = tuple[str, ...]


def tables(dataset: Dataset, dims: Dims | None, keep_nan: bool, note: Note | None = None) -> list[Part]:
    return [
        Part(table.data(), table.dims, table.member, table.has_calendar)
        for table in arrange(dataset, dims, keep_nan, note)
    ]


def arrange(dataset: Dataset, dims: Dims | None, keep_nan: bool, note: Note | None = None) -> list[Table]:
    """Of data variables, this reads only enough to learn their types."""
    if all(variable.is_coordinate for variable in dataset.variables.values()):
        raise Error("the Dataset has no data variables")
    dataset = _with_distinct_dims(dataset, note)
    sizes = {dim: n for v in dataset.variables.values() for dim, n in zip(v.dims, v.shape, strict=True)}
    if dims is not None and dataset.is_array and not set(dims) & set(sizes):
        (array,) = (variable for variable in dataset.variables.values() if not variable.is_coordinate)
        new = dict(zip(array.dims, arrays.axis_names(dims, len(array.dims)), strict=True))
        dataset, sizes = _renamed(dataset, new), {new[dim]: size for dim, size in sizes.items()}
    if dims is not None and sorted(dims) != sorted(sizes):
        raise Error(f"dims is ({', '.join(dims)}), but the dimensions are ({', '.join(sizes)})")
    groups = _groups(dataset, dims)
    members = names.distinct(["_".join(group) or "scalar" for group in groups], note, "tables")
    columns = {name: Column(variable) for name, variable in dataset.variables.items()}
    return [
        Table(
            dataset,
            columns,
            {dim: sizes[dim] for dim in group},
            held,
            member if len(groups) > 1 else None,
            keep_nan,
            note,
        )
        for member, (group, held) in zip(members, groups.items(), strict=True)
    ]


def operand(array: xarray.DataArray) -> Dense:
    """An einsum operand with its labels. NaN stays NaN, as in NumPy."""
    dense = arrays.dense_from_array(array.to_numpy())
    columns = list(dense.columns)
    schema = dense.schema
    for axis, dim in enumerate(array.dims):
        if dim in array.coords:
            labels = Column(variables.from_variable(array[dim].variable, True)).labels()
            columns[axis] = Labels(axis, labels)
            schema = schema.set(axis, pa.field(schema.names[axis], labels.type))
    return Dense(schema, dense.shape, tuple(columns))


def _is_axis(name: str, variable: Variable) -> bool:
    return variable.dims == (name,)


def _renamed(dataset: Dataset, dims: dict[str, str]) -> Dataset:
    held = {
        dims.get(name, name) if _is_axis(name, v) else name: replace(v, dims=tuple(dims.get(d, d) for d in v.dims))
        for name, v in dataset.variables.items()
    }
    return replace(dataset, variables=held)


def _with_distinct_dims(dataset: Dataset, note: Note | None) -> Dataset:
    """A variable over (band, band), or over (x, X), gets a second dimension with the same labels and a suffix."""
    taken = [*dataset.variables, *(dim for variable in dataset.variables.values() for dim in variable.dims)]
    twins: dict[tuple[str, int], str] = {}  # by a dimension, and how many like it come before it
    held = dict(dataset.variables)
    for name, variable in dataset.variables.items():
        dims, folded = list(variable.dims), [names.folded(dim) for dim in variable.dims]
        for axis, dim in enumerate(variable.dims):
            if before := folded[:axis].count(folded[axis]):
                if (dim, before) not in twins:
                    taken.append(twin := names.distinct([*{names.folded(n): n for n in taken}.values(), dim], note)[-1])
                    twins[dim, before] = twin
                    if dim in held and _is_axis(dim, held[dim]):
                        held[twin] = replace(held[dim], dims=(twin,))
                dims[axis] = twins[dim, before]
        held[name] = replace(variable, dims=tuple(dims))
    return replace(dataset, variables=held)


def _groups(dataset: Dataset, order: Dims | None) -> dict[Dims, list[str]]:
    """The value columns of each table, by its dimensions."""

    def arranged(variable: Variable) -> Dims:
        return variable.dims if order is None else tuple(sorted(variable.dims, key=order.index))

    groups: dict[Dims, list[str]] = {}
    for name, variable in dataset.variables.items():
        if not variable.is_coordinate:
            groups.setdefault(arranged(variable), []).append(name)
    for name, variable in dataset.variables.items():
        if not variable.is_coordinate or _is_axis(name, variable):
            continue
        covered = any(set(variable.dims) <= set(group) for group in groups)
        is_column = variable.size > MAX_EXTRA_CELLS or name in variable.dims
        if not covered or (is_column and len(groups) > 1):
            groups.setdefault(arranged(variable), []).append(name)
        elif is_column:
            next(iter(groups.values())).append(name)
    return groups


class Column:
    """A variable's values as Arrow holds them."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self._is_counted = variable.calendar is not None and (
            variable.calendar not in calendars.TIMESTAMP_CALENDARS
            or any(calendars.to_timestamps(dates[_is_date(dates)]) is None for dates in variable.scan())
        )

    def labels(self) -> pa.Array:
        return self.convert(self.variable.whole().reshape(-1), nan_as_null=False)

    def type(self) -> pa.DataType:
        variable = self.variable
        is_known = variable.dtype.kind != "O"
        sample = np.empty(0, variable.dtype) if is_known else variable.read(variables.corner(variable.shape))
        kind = self.convert(sample.reshape(-1), True).type
        return (pa.binary() if variable.dtype.kind == "S" else pa.string()) if pa.types.is_null(kind) else kind

    def convert(self, values: np.ndarray, nan_as_null: bool) -> pa.Array:
        if self.variable.lookup is not None:
            return self.variable.lookup.take(values)
        if (calendar := self.variable.calendar) is not None:
            present = _is_date(np.ma.filled(values, np.nan))
            dates = np.asarray(values)[present]
            found = calendars.to_counts(dates, calendar) if self._is_counted else calendars.to_timestamps(dates)
            return pa.array(found).take(pa.array(present.cumsum() - 1, mask=~present))
        if values.dtype.kind == "O" and values.size and hasattr(values[0], "closed"):  # the bins of groupby_bins
            values = values.astype(str)
        return arrays.to_arrow(values, nan_as_null)

    def note(self) -> dict[str, Any]:
        variable = self.variable
        note: dict[str, Any] = {"attrs": pack_attrs(variable.attrs)}
        if variable.dtype.kind in "fmMUS":
            note["dtype"] = variable.dtype.newbyteorder("=").str
        if variable.calendar is not None:
            note["calendar"] = variable.calendar
        if self._is_counted and variable.calendar in calendars.TIMESTAMP_CALENDARS:
            note["counted"] = True
        return note


def _is_date(values: np.ndarray) -> np.ndarray:
    return np.array([hasattr(value, "calendar") for value in values], bool)


class Table:
    """The variables over one tuple of dimensions. With a `member`, that is its name in a schema of several."""

    def __init__(
        self,
        dataset: Dataset,
        columns: dict[str, Column],
        sizes: dict[str, int],
        held: list[str],
        member: str | None,
        keep_nan: bool,
        note: Note | None,
    ) -> None:
        self.dims, self.shape, self._keep_nan = tuple(sizes), tuple(sizes.values()), keep_nan
        self.member, self.has_calendar = (
            member,
            any(columns[n].variable.calendar for n in (*sizes, *held) if n in columns),
        )
        named = names.distinct([*sizes, *held], note)[len(sizes) :]
        self.values = {name: columns[given] for name, given in zip(named, held, strict=True)}
        self._axes = {dim: columns[dim] for dim in sizes if dim in columns and _is_axis(dim, columns[dim].variable)}
        self.labels = [self._axes[d].labels() if d in self._axes else pa.array(np.arange(n)) for d, n in sizes.items()]
        fields = [(dim, labels.type) for dim, labels in zip(sizes, self.labels, strict=True)]
        fields += [(name, column.type()) for name, column in self.values.items()]
        extras = {name: column for name, column in columns.items() if name not in (*sizes, *held)}
        notes = json.dumps({"xarray": self._notes(dataset, extras)}, allow_nan=False)
        unlabelled = json.dumps({dim: size for dim, size in sizes.items() if dim not in self._axes})
        self.schema = pa.schema(fields, {wire.ATTRS: notes, wire.POSITIONAL: unlabelled})
        self._variables = [column.variable for column in self.values.values()]
        self._cell_bytes = sum(max(variable.dtype.itemsize, 4) for variable in self._variables)

    def data(self) -> Dense | Rows:
        size = math.prod(self.shape)
        numbers = all(arrays.is_number(each.dtype) or arrays.is_complex(each.dtype) for each in self._variables)
        in_memory = all(variable.chunks is None for variable in self._variables)
        if not (numbers and size * self._cell_bytes <= (MAX_DENSE_BYTES if in_memory else variables.BLOCK_BYTES)):
            return Rows(self.schema, self._batches(), size)
        everything = tuple(slice(0, extent) for extent in self.shape)
        keys = [Labels(axis, labels, self.dims[axis] not in self._axes) for axis, labels in enumerate(self.labels)]
        cells = [self._cells(self._read(variable, everything)) for variable in self._variables]
        return Dense(self.schema, self.shape, (*keys, *cells))

    def _cells(self, read: np.ndarray) -> Cells:
        values, missing = np.asarray(read), np.ma.getmask(read)
        if not self._keep_nan and values.dtype.kind not in "biu":
            missing = missing | np.isnan(values)
        return Cells(arrays.native(values), np.asarray(~missing) if missing.any() else None)

    def _read(self, variable: Variable, block: Block) -> np.ndarray:
        """With the table's axes, along which a variable that lacks some is repeated."""
        spans = dict(zip(self.dims, block, strict=True))
        values = variable.read(tuple(spans[dim] for dim in variable.dims))
        if variable.dims == self.dims:
            return values
        values = values.transpose([variable.dims.index(dim) for dim in self.dims if dim in variable.dims])
        for axis, (dim, span) in enumerate(spans.items()):
            if dim not in variable.dims:
                values = np.expand_dims(values, axis).repeat(span.stop - span.start, axis)
        return values

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Block by block, so that each chunk of a lazy variable is read once."""
        stored = [dict(zip(v.dims, v.chunks, strict=True)) for v in self._variables if v.chunks is not None]
        chunks = [max((each.get(dim, 1) for each in stored), default=1) for dim in self.dims]
        for block in variables.blocks(self.shape, chunks, self._cell_bytes):
            yield from self._block_batches(block)

    def _block_batches(self, block: Block) -> Iterator[pa.RecordBatch]:
        """Each batch is a copy. A view, held by whoever sends it, would keep this block while the next one is read."""
        flat = [self._read(variable, block).reshape(-1) for variable in self._variables]
        labels = tuple(Labels(axis, self.labels[axis][span]) for axis, span in enumerate(block))
        key_schema, kinds = pa.schema(list(self.schema)[: len(block)]), self.schema.types[len(block) :]
        grid = Dense(key_schema, tuple(span.stop - span.start for span in block), labels)
        start = 0
        for keys in (batch.columns for batch in grid.batches()) if block else [[]]:
            stop = start + (len(keys[0]) if keys else 1)
            cells = [
                column.convert(values[start:stop].copy(), not self._keep_nan).cast(kind)
                for column, values, kind in zip(self.values.values(), flat, kinds, strict=True)
            ]
            yield pa.record_batch([*keys, *cells], schema=self.schema)
            start = stop

    def _notes(self, dataset: Dataset, others: dict[str, Column]) -> dict[str, Any]:
        """What `origins` needs to rebuild the Dataset."""
        labels = dict(zip(self.dims, self.labels, strict=True))
        dims = {
            dim: self._axes[dim].note() | _order(labels[dim]) if dim in self._axes else {"unlabelled": True}
            for dim in self.dims
        }
        values = {}
        for name, column in self.values.items():
            role: dict[str, Any] = {"unnamed": True} if dataset.unnamed else {}
            role = {"coordinate": list(column.variable.dims)} if column.variable.is_coordinate else role
            values[name] = column.note() | role
        extras = {}
        for name, column in others.items():
            variable = column.variable
            if variable.is_coordinate and set(variable.dims) <= set(labels) and variable.size <= MAX_EXTRA_CELLS:
                axes = {dim: pack_labels(labels[dim]) for dim in variable.dims}
                extras[name] = column.note() | {"dims": axes, "values": pack_labels(column.labels())}
        return {"attrs": pack_attrs(dataset.attrs), "dims": dims, "variables": values, "extras": extras}


def _order(labels: pa.Array) -> dict[str, str]:
    if pa.types.is_dictionary(labels.type):
        return {"order": pack_labels(labels.dictionary_decode())}
    if len(labels) < 2 or pc.all(pc.less(labels[:-1], labels[1:]), skip_nulls=False).as_py():
        return {}
    descends = pc.all(pc.greater(labels[:-1], labels[1:]), skip_nulls=False).as_py()
    return {"order": "descending" if descends else pack_labels(labels)}
