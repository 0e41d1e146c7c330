"""ORDER BY on keys costs nothing: it chooses the order of the axes, and of the positions along each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Frame, Labelled, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.graph.axes import Axis
from einquery_server.graph.declined import LeftToDuckDB


def order_rows(planner: Planner, frame: Frame, order: Sequence[e.Ordering]) -> Frame:
    ranks: dict[Axis, np.ndarray] = {}
    for ordering in order:
        if len(ranks) == len(frame.axes) and not any(map(_has_ties, ranks.values())):
            break
        key = Evaluator(planner, frame).column(ordering.key)
        unsettled = [axis for axis in key.axes if axis not in ranks or _has_ties(ranks[axis])]
        if not unsettled:
            continue
        tied = [axis for axis in ranks if _has_ties(ranks[axis])]
        if not isinstance(key, Labelled) or len(key.axes) > 1 or tied not in ([], unsettled):
            raise LeftToDuckDB("ORDER BY runs in DuckDB, unless it orders by keys or has a LIMIT")
        axis = key.axes[0]
        if frame.axes == (key.at,) and not (ranks or ordering.descending) and key.labels.ascending:
            return replace(frame, order=RowOrder.GRID)
        own = planner.scratch.ranks(key.labels.values, key.type, ordering.descending, ordering.nulls_first)
        combined = ranks.get(axis, 0) * len(own) + own[key.at.table]
        ranks[axis] = np.unique(combined, return_inverse=True)[1]
    axes = (*ranks, *(axis for axis in frame.axes if axis not in ranks))
    ordered = replace(frame, axes=axes, order=RowOrder.GRID)
    return ordered.take({axis: np.argsort(own, kind="stable") for axis, own in ranks.items()})


def _has_ties(ranks: np.ndarray) -> bool:
    return bool(ranks.max() + 1 < len(ranks))
