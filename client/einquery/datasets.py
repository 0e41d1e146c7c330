"""xarray objects as tables: one for each tuple of dimensions, with its keys first and a column for each variable."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray

from einquery import arrays, calendars, wire
from einquery.dense import Cells, Dense, Labels
from einquery.errors import Error
from einquery.origins import pack_attrs, pack_labels
from einquery.sources import Part, Rows, to_arrow

BLOCK_BYTES = 32 << 20  # how much of a lazy table is in memory at once, unless one of its chunks is larger
MAX_DENSE_BYTES = 256 << 20
MAX_EXTRA_CELLS = 1 << 14  # a larger coordinate that is not a dimension is stored as a column


def tables(data: xarray.Dataset | xarray.DataArray, dims: tuple[str, ...] | None, keep_nan: bool) -> list[Part]:
    unnamed = isinstance(data, xarray.DataArray) and (data.name is None or data.name in data.coords)
    if isinstance(data, xarray.DataArray):
        if dims is not None and not set(dims) & set(data.dims):
            data = data.rename(dict(zip(data.dims, arrays.axis_names(dims, data.ndim), strict=True)))
        data = data.to_dataset(name=arrays.VALUE if unnamed else data.name)
    stacked = [dim for dim in data.dims if dim in data.xindexes and data.xindexes.is_multi(dim)]
    dataset = data.reset_index(stacked)
    if not dataset.data_vars:
        raise Error("the Dataset has no data variables")
    if dims is not None:
        if sorted(dims) != sorted(map(str, dataset.dims)):
            raise Error(f"dims is ({', '.join(dims)}), but the dimensions are ({', '.join(map(str, dataset.dims))})")
        dataset = dataset.transpose(*dims)
    groups: dict[tuple[Hashable, ...], list[Hashable]] = {}
    for name, variable in dataset.data_vars.items():
        groups.setdefault(variable.dims, []).append(name)
    for name, coordinate in dataset.coords.items():
        covered = any(set(coordinate.dims) <= set(group) for group in groups)
        if name in dataset.dims and coordinate.dims == (name,):
            continue
        if not covered or (coordinate.size > MAX_EXTRA_CELLS and len(groups) > 1):
            groups.setdefault(coordinate.dims, []).append(name)
        elif coordinate.size > MAX_EXTRA_CELLS:
            next(iter(groups.values())).append(name)
    members = ["_".join(map(str, group)) or "scalar" for group in groups]
    if len({member.lower() for member in members}) < len(members):
        raise Error(f"two tuples of dimensions would share a table's name ({', '.join(members)}); rename a dimension")
    return [
        Part(_Table(dataset, group, names, keep_nan, unnamed).data(), tuple(map(str, group)), member)
        for member, (group, names) in zip(members if len(groups) > 1 else [None], groups.items(), strict=True)
    ]


def operand(array: xarray.DataArray) -> Dense:
    """An einsum operand with its labels. NaN stays NaN, as in NumPy."""
    dense = arrays.dense_from_array(array.to_numpy())
    columns = list(dense.columns)
    schema = dense.schema
    for axis, dim in enumerate(array.dims):
        if dim in array.coords:
            labels = _column(array[dim].variable)
            columns[axis] = Labels(axis, labels)
            schema = schema.set(axis, pa.field(schema.names[axis], labels.type))
    return Dense(schema, dense.shape, tuple(columns))


class _Table:
    def __init__(
        self, dataset: xarray.Dataset, dims: tuple[Hashable, ...], names: list[Hashable], keep_nan: bool, unnamed: bool
    ) -> None:
        self._dims = dims
        self._shape = tuple(dataset.sizes[dim] for dim in dims)
        self._variables = {name: dataset.variables[name] for name in names}
        self._keep_nan = keep_nan
        arrays.axis_names([str(dim) for dim in dims], len(dims), [str(name) for name in names])
        self._unlabelled = {str(dim): dataset.sizes[dim] for dim in dims if dim not in dataset.coords}
        self._labels = [_column(dataset[dim].variable) for dim in dims]
        fields = [(str(dim), labels.type) for dim, labels in zip(dims, self._labels, strict=True)]
        fields += [(str(name), _column_type(variable)) for name, variable in self._variables.items()]
        notes = json.dumps({"xarray": self._notes(dataset, unnamed)}, allow_nan=False)
        self._schema = pa.schema(fields, {wire.ATTRS: notes, wire.POSITIONAL: json.dumps(self._unlabelled)})
        self._cell_bytes = sum(max(variable.dtype.itemsize, 4) for variable in self._variables.values())

    def data(self) -> Dense | Rows:
        variables = self._variables.values()
        size = math.prod(self._shape)
        numbers = all(isinstance(v.dtype, np.dtype) and arrays.is_number(v.dtype) for v in variables)
        # A variable that is backed by a file has no chunks, yet is not in memory; only xarray's private flag tells.
        loaded = all(getattr(variable, "_in_memory", False) for variable in variables)
        if not (numbers and size * self._cell_bytes <= (MAX_DENSE_BYTES if loaded else BLOCK_BYTES)):
            return Rows(self._schema, self._batches(), size)
        everything = tuple(slice(0, extent) for extent in self._shape)
        keys = [Labels(a, labels, str(self._dims[a]) in self._unlabelled) for a, labels in enumerate(self._labels)]
        cells = [self._cells(self._read(variable, everything)) for variable in variables]
        return Dense(self._schema, self._shape, (*keys, *cells))

    def _cells(self, values: np.ndarray) -> Cells:
        missing = None if self._keep_nan or values.dtype.kind in "biu" else np.isnan(values)
        return Cells(arrays.native(values), np.asarray(~missing) if missing is not None and missing.any() else None)

    def _read(self, variable: xarray.Variable, block: tuple[slice, ...]) -> np.ndarray:
        spans = dict(zip(self._dims, block, strict=True))
        piece = variable.isel({dim: spans[dim] for dim in variable.dims})
        if variable.dims != self._dims:
            piece = piece.set_dims({dim: span.stop - span.start for dim, span in spans.items()})
        return np.asarray(piece.to_numpy())

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Block by block, so that each chunk of a lazy variable is read once."""
        for block in itertools.product(*self._spans()):
            yield from self._block_batches(block)

    def _block_batches(self, block: tuple[slice, ...]) -> Iterator[pa.RecordBatch]:
        """Each batch is a copy. A view, held by whoever sends it, would keep this block while the next one is read."""
        flat = [self._read(variable, block).reshape(-1) for variable in self._variables.values()]
        labels = tuple(Labels(axis, self._labels[axis][span]) for axis, span in enumerate(block))
        key_schema, kinds = pa.schema(list(self._schema)[: len(block)]), self._schema.types[len(block) :]
        grid = Dense(key_schema, tuple(span.stop - span.start for span in block), labels)
        start = 0
        for keys in (batch.columns for batch in grid.batches()) if block else [[]]:
            stop = start + (len(keys[0]) if keys else 1)
            cells = [_flat_column(values[start:stop].copy(), not self._keep_nan) for values in flat]
            cells = [column.cast(kind) for column, kind in zip(cells, kinds, strict=True)]
            yield pa.record_batch([*keys, *cells], schema=self._schema)
            start = stop

    def _spans(self) -> list[list[slice]]:
        """Each axis cut into runs of whole chunks. Inner axes grow first, which keeps the rows near row-major order."""
        steps = [min(self._chunk(dim), max(extent, 1)) for dim, extent in zip(self._dims, self._shape, strict=True)]
        budget = max(1, BLOCK_BYTES // self._cell_bytes)
        for axis in range(len(steps)):  # a chunk too large to hold is read in parts, where its store allows
            if math.prod(steps) > 8 * budget:
                steps[axis] = max(1, 8 * budget // math.prod(steps[:axis] + steps[axis + 1 :]))
        for axis in reversed(range(len(steps))):
            steps[axis] = min(steps[axis] * max(1, budget // math.prod(steps)), max(self._shape[axis], 1))
            if steps[axis] < self._shape[axis]:
                break
        return [
            [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
            for step, extent in zip(steps, self._shape, strict=True)
        ]

    def _chunk(self, dim: Hashable) -> int:
        sizes = [1]
        for variable in self._variables.values():
            if variable.chunks is not None:
                sizes += variable.chunksizes.get(dim, ())
            elif not getattr(variable, "_in_memory", False):
                stored = variable.encoding.get("preferred_chunks", {}).get(dim, 1)
                sizes += stored if isinstance(stored, tuple) else [stored]
        return int(max(sizes))

    def _notes(self, dataset: xarray.Dataset, unnamed: bool) -> dict[str, Any]:
        """What `origins` needs to rebuild the Dataset."""
        dims = {}
        for dim, labels in zip(self._dims, self._labels, strict=True):
            unlabelled = str(dim) in self._unlabelled
            dims[str(dim)] = {"unlabelled": True} if unlabelled else _note(dataset.variables[dim]) | _order(labels)
        variables = {}
        for name, variable in self._variables.items():
            role: dict[str, Any] = {"unnamed": True} if unnamed else {}
            role = {"coordinate": [str(dim) for dim in variable.dims]} if name in dataset.coords else role
            variables[str(name)] = _note(variable) | role
        extras = {}
        for name, coordinate in dataset.coords.items():
            fits = set(coordinate.dims) <= set(self._dims) and coordinate.size <= MAX_EXTRA_CELLS
            if fits and name not in self._dims and name not in self._variables:
                axes = {str(dim): pack_labels(self._labels[self._dims.index(dim)]) for dim in coordinate.dims}
                values = pack_labels(_column(coordinate.variable))
                extras[str(name)] = _note(coordinate.variable) | {"dims": axes, "values": values}
        return {"attrs": pack_attrs(dataset.attrs), "dims": dims, "variables": variables, "extras": extras}


def _note(variable: xarray.Variable) -> dict[str, Any]:
    note: dict[str, Any] = {"attrs": pack_attrs(variable.attrs)}
    if isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "fmMUS":
        note["dtype"] = variable.dtype.newbyteorder("=").str
    if variable.dtype == object and (calendar := calendars.calendar_of(_sample(variable))):
        note["calendar"] = calendar
    return note


def _order(labels: pa.Array) -> dict[str, str]:
    if len(labels) < 2 or pc.all(pc.less(labels[:-1], labels[1:]), skip_nulls=False).as_py():
        return {}
    descends = pc.all(pc.greater(labels[:-1], labels[1:]), skip_nulls=False).as_py()
    return {"order": "descending" if descends else pack_labels(labels)}


def _column(variable: xarray.Variable) -> pa.Array:
    if getattr(variable.dtype, "tz", None) is not None:
        return pa.array(variable.to_index())
    return _flat_column(np.asarray(variable.to_numpy()).reshape(-1), nan_as_null=False)


def _flat_column(values: np.ndarray, nan_as_null: bool) -> pa.Array:
    if calendar := calendars.calendar_of(values):
        values = calendars.encode(values, calendar)
    elif values.dtype.kind == "O" and values.size and hasattr(values[0], "closed"):  # the bins of groupby_bins
        values = values.astype(str)
    elif values.dtype.kind == "m" and (values.astype("m8[us]") != values)[~np.isnat(values)].any():
        raise Error("SQL's intervals are whole microseconds, and these durations are finer; round them first")
    return to_arrow(values, nan_as_null)


def _sample(variable: xarray.Variable) -> np.ndarray:
    corner = {dim: slice(0, 1024 if at == variable.ndim - 1 else 1) for at, dim in enumerate(variable.dims)}
    return np.asarray(variable.isel(corner).to_numpy()).reshape(-1)


def _column_type(variable: xarray.Variable) -> pa.DataType:
    known = isinstance(variable.dtype, np.dtype) and variable.dtype.kind != "O"
    kind = _flat_column(np.empty(0, variable.dtype) if known else _sample(variable), True).type
    return (pa.binary() if variable.dtype.kind == "S" else pa.string()) if pa.types.is_null(kind) else kind
