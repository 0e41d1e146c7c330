"""A loaded grid is a frame."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from einquery_server.frontend import terms
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.types import BIGINT, SqlType
from einquery_server.frontend.terms import TRUE, Axis
from einquery_server.frontend.views import host_cells
from einquery_server.tensor.grid import Grid, Labels
from einquery_server.tensor.host import from_numbers


def scan_grid(planner: Planner, grid: Grid, names: Sequence[str], types: Sequence[SqlType]) -> Frame:
    axes = tuple(Axis(grid.axis_name(n), extent) for n, extent in enumerate(grid.shape))
    columns = tuple(_column(planner, grid, axes, *column) for column in zip(names, types, strict=True))
    masks = () if grid.present is None else (terms.read_tensor(grid.present, axes),)
    order = RowOrder.GRID if grid.in_row_order else RowOrder.LOST
    return Frame(axes, columns, masks, order, grid.rows / max(grid.cells, 1))


def scan_range(planner: Planner, values: range) -> Frame:
    if not values:
        raise Declined("no row passes its joins and filters")
    planner.require_room(len(values), "range()", on_host=True)
    axis = Axis("range", len(values))
    labels = Labels(pa.array(np.arange(values.start, values.stop, values.step)))
    return Frame((axis,), (Labelled(BIGINT, labels, axis),), order=RowOrder.GRID).take({axis: axis.table})


def _column(planner: Planner, grid: Grid, axes: tuple[Axis, ...], name: str, sql_type: SqlType) -> Column:
    if key := grid.keys.get(name):
        return Labelled(sql_type, key.labels, terms.FIRST if key.axis is None else axes[key.axis], name)
    values = grid.values[name]
    cells = terms.read_tensor(values.cells, axes)
    valid = TRUE if values.valid is None else terms.read_tensor(values.valid, axes)
    if values.dictionary is not None:
        return Labelled(sql_type, values.dictionary, terms.Index(axes, host_cells(cells, axes)), name, is_key=False)
    if sql_type.is_numeric:
        return Numeric(sql_type, cells, valid, values.cells.bounds if sql_type.is_exact else (0, 0), name=name)
    arrow_type = planner.scratch.arrow_type(sql_type, planner.timezone)
    labels = from_numbers(values.cells.data, values.valid.data if values.valid else None, arrow_type)
    offsets = sum(terms.spread(mode.offsets(), [axis], axes) for mode, axis in zip(grid.modes, axes, strict=True))
    return Labelled(sql_type, Labels(labels), terms.Index(axes, np.asarray(offsets)), name, is_key=False)
