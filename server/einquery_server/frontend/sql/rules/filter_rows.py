"""A filter on the labels of one axis is a slice. Any other is a mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.vector_calls import distances_in
from einquery_server.frontend.frame import Frame, Labelled
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.graph.axes import MAX_HOST_CELLS, Axis, cells
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import Given, Input, constant, host_cells, is_on_host
from einquery_server.graph.terms import FALSE, Read, Term, all_of

_UNKNOWN_SHARE = 0.5


def filter_rows(planner: Planner, frame: Frame, condition: e.Expr) -> Frame:
    evaluator = Evaluator(planner, frame)
    column = evaluator.column(condition)
    if isinstance(column, Labelled):
        passes = column.labels.values.fill_null(False).to_numpy(zero_copy_only=False)
        return keep(frame, column.axes, passes[column.at.table])
    column = planner.numeric(column)
    if (truth := all_of([column.valid, column.value])) is FALSE:
        raise Declined("no row passes its joins and filters")
    computed = frame.computed or bool(distances_in([condition]))
    return replace(evaluator.frame, computed=computed).masked(truth, passing_share(planner, column.value))


def passing_share(planner: Planner, mask: Term) -> float:
    """Of the rows that pass. A mask that arguments give is taken to pass as many as it does now."""
    if isinstance(mask, Read) and isinstance(mask.node, Given):
        passes = planner.env[mask.node.value]
        return max(int(np.count_nonzero(passes)), 1) / passes.size
    return _UNKNOWN_SHARE


def keep(frame: Frame, axes: Sequence[Axis], passes: np.ndarray) -> Frame:
    """Keep the cells that pass: `passes` has one dimension for each axis."""
    if passes.all():
        return frame
    if not passes.any():
        raise Declined("no row passes its joins and filters")
    return _shrink(frame, constant(passes, axes), passes)


def tidy(frame: Frame) -> Frame:
    """Look again at masks whose axes have been sliced or gathered: some now pass everything, or empty whole slices."""
    number = 0
    while number < len(frame.masks):
        mask = frame.masks[number]
        number += 1
        untouched = isinstance(mask, Read) and mask.at == mask.axes
        if is_on_host(mask) and not untouched and cells(mask.axes) <= MAX_HOST_CELLS:
            passes = host_cells(mask, mask.axes)
            if not passes.any():
                raise Declined("no row passes its joins and filters")
            assert isinstance(mask, Read) and isinstance(mask.node, Input)
            before = np.count_nonzero(mask.node.cells.values()) / mask.node.size
            others = frame.masks[: number - 1] + frame.masks[number:]
            frame = replace(frame, masks=others, density=min(1, frame.density / before))
            count = len(others)
            frame = frame if passes.all() else _shrink(frame, mask, passes, first=True)
            number -= len(frame.masks) <= count
    return frame


def _shrink(frame: Frame, mask: Term, passes: np.ndarray, first: bool = False) -> Frame:
    """Add a mask, and drop the positions along each of its axes at which nothing passes."""
    dimensions = range(passes.ndim)
    chosen = [np.flatnonzero(passes.any(tuple(d for d in dimensions if d != n))) for n in dimensions]
    share = np.count_nonzero(passes) / math.prod(map(len, chosen))
    if share < 1:
        masks = (mask, *frame.masks) if first else (*frame.masks, mask)
        frame = replace(frame, masks=masks, density=frame.density * share)
    return frame.take(dict(zip(mask.axes, chosen, strict=True)))
