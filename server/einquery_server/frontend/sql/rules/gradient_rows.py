"""The rows that a gradient is taken with respect to, and the same rows with that gradient."""

from __future__ import annotations

from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import DOUBLE
from einquery_server.frontend.frame import Frame, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import cells
from einquery_server.graph.declined import Declined
from einquery_server.graph.gradients import Gradient, Tracked
from einquery_server.graph.terms import FALSE, FLOAT64, Read, all_of, apply, const, read, select


def track_columns(planner: Planner, frame: Frame, block: r.Block) -> Frame:
    """A block's frame, with each column that is a gradient's variable behind a node of its own."""
    columns = list(frame.columns)
    for n in block.tracked:
        number = planner.numeric(columns[n])
        dtype = number.value.node.dtype if isinstance(number.value, Read) else FLOAT64
        node = Tracked(frame.axes, dtype, number.value, f"{block.name}.{n}")
        columns[n] = replace(number, value=read(node, frame.axes), origin=None)
    return replace(frame, columns=tuple(columns), computed=True)


def gradient_rows(planner: Planner, rows: Frame, column: int, loss: Frame) -> Frame:
    """The rows, with the derivative of the loss by one of their tracked columns as a last column."""
    if cells(loss.axes) != 1:
        raise Declined("a loss has one row, and this one may have more; sum them")
    loss = loss.take({axis: axis.table for axis in loss.axes})
    number, variable = planner.numeric(loss.columns[0]), planner.numeric(rows.columns[column])
    value = select(all_of([*loss.masks, number.valid]), number.value, FALSE)
    (source,) = variable.value.reads
    slope = read(Gradient(rows.axes, FLOAT64, value, read(source.node, source.node.axes)), source.at)
    unscaled = apply(Op.MUL, slope, const(10.0 ** (variable.type.scale - number.type.scale)))
    order = RowOrder.FREE if rows.order == RowOrder.LOST else rows.order
    columns, guards = (*rows.columns, Numeric(DOUBLE, unscaled)), (*rows.guards, *loss.guards)
    return replace(rows, columns=columns, order=order, guards=guards, computed=True)
