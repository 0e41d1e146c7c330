"""An attached table is a frame, whose labels planning knows and whose values it never reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.archives import AttachedTable
from einquery_server.archives.tables import LARGEST_INTEGER
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import FIRST, Axis, intern
from einquery_server.graph.chunked import ChunkedCells, chunked_input, is_present
from einquery_server.graph.declined import Declined
from einquery_server.graph.host_terms import Passing, is_host_term, varies
from einquery_server.graph.inputs import Input
from einquery_server.graph.terms import FALSE, TRUE, Read, Term, all_of, apply, map_reads, read, select
from einquery_server.graph.variables import Variable
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.selection import OpenColumn


def scan_chunks(
    planner: Planner,
    table: AttachedTable,
    opened: Callable[[str], Variable[OpenColumn]],
    names: Sequence[str],
    types: Sequence[SqlType],
    used: Container[str],
) -> Frame:
    """A value column that is not `used` is NULL, so that its chunks are not read."""
    if not table.rows:
        raise Declined("its attached table is empty")
    axes = tuple(Axis(dim, extent) for dim, extent in zip(table.dims, table.shape, strict=True))

    def column(name: str, sql_type: SqlType) -> Column:
        if name in table.labels:
            labels = planner.scratch.import_labels(table.labels[name], planner.timezone)[1]
            return Labelled(sql_type, Labels(labels), axes[table.dims.index(name)], name)
        if name not in used:
            nothing = pa.nulls(1, planner.scratch.arrow_type(sql_type, planner.timezone))
            return Labelled(sql_type, Labels(nothing), FIRST, name)
        if not table.columns[name].is_number:
            raise Declined(f"kernels read only numbers from an attached table, and {name} is {sql_type.sql}")
        return _values(planner, opened(name), axes, sql_type)

    frame = Frame(axes, tuple(map(column, names, types)), order=RowOrder.GRID)
    return frame.take({axis: axis.table for axis in axes})


def _values(planner: Planner, variable: Variable[OpenColumn], axes: Sequence[Axis], sql_type: SqlType) -> Numeric:
    reading, title, _, column = planner.env[variable]
    own = [axes[number] for number in column.axes]
    cells = ChunkedCells(variable, reading.archives.selection_bytes)
    value = read(planner.inputs.setdefault(column, chunked_input(cells, own, column.float_dtype, title)), own)
    if sql_type.id == "BOOLEAN":
        return Numeric(sql_type, apply(Op.EQ, value, TRUE), is_present(value), (0, 1), name=column.name)
    if sql_type.is_exact:
        bounds = max(sql_type.range[0], -LARGEST_INTEGER), min(sql_type.range[1], LARGEST_INTEGER)
        return Numeric(sql_type, select(is_present(value), value, FALSE), is_present(value), bounds, name=column.name)
    return Numeric(sql_type, value, is_present(value), name=column.name)


def skip_unwanted(frame: Frame) -> Frame:
    """Tell chunked columns of the filters that each run works out, so that it reads no chunk whose rows all fail."""
    masks = [mask for mask in frame.masks if mask.axes and is_host_term(mask)]
    if not any(map(varies, masks)):
        return frame

    def told(source: Read) -> Term:
        node = source.node
        if not (isinstance(node, Input) and isinstance(node.cells, ChunkedCells)):
            return source
        wanted = list(node.cells.wanted)
        for dim, at in enumerate(source.at):
            own = all_of(mask for mask in masks if set(mask.axes) <= set(at.axes))
            passing = intern((Passing, id(own), *map(id, at.axes)), Passing(own, at.axes))
            if varies(own) and (dim, at, passing) not in wanted:
                wanted.append((dim, at, passing))
        if len(wanted) == len(node.cells.wanted):
            return source
        narrower = replace(node, cells=replace(node.cells, wanted=tuple(wanted)))
        key = ChunkedCells, id(node.cells.column), *((dim, id(at), id(passing)) for dim, at, passing in wanted)
        return read(intern(key, narrower), source.at)

    columns = [
        replace(c, value=map_reads(c.value, told), valid=map_reads(c.valid, told)) if isinstance(c, Numeric) else c
        for c in frame.columns
    ]
    return replace(frame, columns=tuple(columns), masks=tuple(map_reads(mask, told) for mask in frame.masks))
