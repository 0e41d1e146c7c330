"""A loaded grid is a frame."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound.types import BIGINT, SqlType
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder, Vector
from einquery_server.frontend.grids import PRESENT, SameGrid, grid_input
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import FIRST, Axis, Index, shared_index, spread
from einquery_server.graph.declined import Declined
from einquery_server.graph.distances import element_axis
from einquery_server.graph.inputs import host_cells
from einquery_server.graph.terms import TRUE, read
from einquery_server.graph.variables import Variable
from einquery_server.tensor.grid import Grid, Labels
from einquery_server.tensor.host import from_numbers


def scan_grid(planner: Planner, source: Variable[Grid], names: Sequence[str], types: Sequence[SqlType]) -> Frame:
    """The plan holds for any grid from this source that has the same keys in the same layout."""
    if any(sql_type.is_complex for sql_type in types):
        raise Declined("kernels read complex numbers only for an einsum request")
    grid = planner.assume(source)
    planner.assume(SameGrid.of(source, grid, names))
    axes = tuple(Axis(grid.axis_name(n), extent, grid.is_compressed and not n) for n, extent in enumerate(grid.shape))
    columns = tuple(_column(planner, source, axes, *column) for column in zip(names, types, strict=True))
    masks = () if grid.present is None else (read(grid_input(planner, source, PRESENT), axes),)
    order = RowOrder.GRID if grid.in_row_order else RowOrder.LOST
    return Frame(axes, columns, masks, order, grid.rows / max(grid.cells, 1))


def scan_range(planner: Planner, values: range) -> Frame:
    if not values:
        raise Declined("no row passes its joins and filters")
    planner.require_room(len(values), "range()", on_host=True)
    axis = Axis("range", len(values))
    labels = Labels(pa.array(np.arange(values.start, values.stop, values.step)))
    return Frame((axis,), (Labelled(BIGINT, labels, axis),), order=RowOrder.GRID).take({axis: axis.table})


def _column(planner: Planner, source: Variable[Grid], axes: tuple[Axis, ...], name: str, sql_type: SqlType) -> Column:
    grid = planner.env[source]
    if key := grid.keys.get(name):
        return Labelled(sql_type, key.labels, FIRST if key.axis is None else axes[key.axis], name)
    values, numbers = grid.values[name], grid_input(planner, source, (name, "cells"))
    valid = None if values.valid is None else grid_input(planner, source, (name, "valid"))
    if values.dictionary is not None and values.is_key:
        codes = shared_index(axes[:1], numbers.cells.values()) if len(values.dictionary) > 1 else FIRST
        return Labelled(sql_type, values.dictionary, codes, name)
    if values.dictionary is not None:
        return Labelled(sql_type, values.dictionary, Index(axes, host_cells(read(numbers, axes), axes)), name, False)
    if (element := sql_type.element or sql_type).is_numeric:
        bounds, known = numbers.cells.bounds() if element.is_exact else (0, 0), read(valid, axes) if valid else TRUE
        planner.generalised |= element.is_exact and bounds != values.cells.bounds
        if values.length is None:
            return Numeric(sql_type, read(numbers, axes), known, bounds, name=name)
        along = element_axis(values.length)
        return Vector(sql_type, Numeric(element, read(numbers, (*axes, along)), TRUE, bounds), along, known, name=name)
    arrow_type = planner.scratch.arrow_type(sql_type, planner.timezone)
    labels = from_numbers(numbers.cells.values(), valid.cells.values() if valid else None, arrow_type)
    at = sum(spread(mode.offsets(), [axis], axes) for mode, axis in zip(grid.modes, axes, strict=True))
    return Labelled(sql_type, Labels(labels), Index(axes, np.asarray(at)), name, is_key=False)
