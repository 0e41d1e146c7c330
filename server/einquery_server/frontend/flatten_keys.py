"""A key computed from several axes, such as `y * 28 + x`, becomes one axis of a result, with the key as its labels."""

from __future__ import annotations

import numpy as np

from einquery_server.frontend.frame import Frame, Labelled, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.filter_rows import tidy
from einquery_server.frontend.sql.rules.group_rows import positions_of
from einquery_server.graph.axes import Axis, index, table_over, unravel


def flatten_keys(planner: Planner, frame: Frame) -> Frame:
    for number in range(len(frame.columns)):
        key = frame.columns[number]
        if not (isinstance(key, Labelled) and key.is_key and len(key.axes) > 1):
            continue
        keys = [column for column in frame.columns if isinstance(column, Labelled) and column.is_key]
        if any(len(other.axes) == 1 and other.axes[0] in key.axes for other in keys):
            continue
        places = sorted(map(frame.axes.index, key.axes))
        axes = [frame.axes[place] for place in places]
        numbers = positions_of(planner, frame, axes)  # without the padding that grouping gave short groups
        if frame.order == RowOrder.FREE:
            numbers = numbers[np.argsort(table_over(key.at, axes).ravel()[numbers], kind="stable")]
        elif places[-1] - places[0] >= len(places):
            continue
        flat = Axis(key.name, len(numbers))
        parts = unravel(numbers, axes)
        mapping = {axis: index([flat], part) for axis, part in zip(axes, parts, strict=True)}
        frame = frame.substitute(
            mapping, (flat if axis is axes[0] else axis for axis in frame.axes if axis not in axes[1:])
        )
        frame = tidy(frame)
    return frame
