"""Aggregates and windows over sparse tables. Their calls are those of grids, over sums that follow links."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Frame, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules import join_entries
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.group_entries import (
    Grouped,
    as_grid,
    carried,
    group_entries,
    is_ragged,
    sparse_axes,
)
from einquery_server.frontend.sql.rules.linked_sums import Entangled, LinkedSums
from einquery_server.frontend.sql.rules.measure_spread import OF_ONE, OF_TWO
from einquery_server.frontend.sql.rules.move_columns import terms_of
from einquery_server.frontend.sql.rules.reduce_groups import COUNTS, EXTREMES, PICKS, SUMS, Groups
from einquery_server.graph.axes import cells, union
from einquery_server.graph.declined import NoRoom
from einquery_server.graph.links import links_in
from einquery_server.graph.product_cells import pattern_in
from einquery_server.graph.terms import conjuncts

_IN_ONE_PASS = {*SUMS, *COUNTS, *EXTREMES, *PICKS}
_OVER_SEGMENTS = {*_IN_ONE_PASS, *OF_ONE, *OF_TWO}


def aggregate_entries(
    planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]
) -> Frame | None:
    """None where the frame is a grid, or where the calls or the keys need its groups padded to one length."""
    if not _suits(planner, frame, keys, calls):
        return None
    if not all(call.name in _IN_ONE_PASS for call in calls):
        frame = join_entries.listed_rows(planner, frame)
    joined = {axis for each in links_in(frame.masks) for axis in each.axes}
    if len(joined & set(union(frame.columns[n].axes for key in keys for n in e.refs(key)))) > 1:
        with contextlib.suppress(NoRoom):  # planning then knows the product's cells, and any rule can take them
            frame = join_entries.list_links(planner, frame, join_entries.FEW_PAIRS)
    while True:
        with contextlib.suppress(Entangled):
            if (grouped := _grouped(planner, frame, keys, calls)) is not None:
                return _aggregated(planner, grouped, calls)
        if not links_in(frame.masks):
            return None
        frame = join_entries.list_one_link(planner, frame)


def window_entries(planner: Planner, frame: Frame, call: e.WindowCall) -> Frame | None:
    """The frame with a call's column, whose frame is its whole partition."""
    grouped = _grouped(planner, frame, call.partition, []) if _suits(planner, frame, call.partition, [call]) else None
    if grouped is None or not grouped.members:
        return None
    groups = _groups(planner, grouped)[0]
    column, frame, linked = groups.aggregate(call), groups.frame, {member.mask for member in grouped.members}
    masks = tuple(mask for mask in frame.masks if mask not in linked)
    mapping = {member.axes[1]: member.near for member in grouped.members}
    frame = replace(frame, columns=(*frame.columns, column), masks=masks, density=frame.density * cells(mapping))
    return frame.substitute(mapping, (axis for axis in frame.axes if axis not in mapping))


def _suits(planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]) -> bool:
    if any(c.name not in _OVER_SEGMENTS or c.order or (c.distinct and c.name not in EXTREMES) for c in calls):
        return False
    return bool(sparse_axes(frame)) or any(
        is_ragged(planner, frame.columns[k.index]) for k in keys if isinstance(k, e.Ref)
    )


def _grouped(
    planner: Planner, frame: Frame, keys: Sequence[e.Expr], calls: Sequence[e.AggregateCall]
) -> Grouped | None:
    evaluator = Evaluator(planner, frame)
    columns = [evaluator.column(key) for key in keys]
    grouped = group_entries(planner, evaluator.frame, columns)
    if grouped is None:
        return None
    columns = list(grouped.frame.columns)
    for number in {number for call in calls if call.name in PICKS for number in e.refs(call)}:
        for member in grouped.members:
            columns[number] = carried(columns[number], member)
    return replace(grouped, frame=replace(grouped.frame, columns=tuple(columns)))


def _groups(planner: Planner, grouped: Grouped) -> tuple[Groups, LinkedSums]:
    frame, kept = grouped.frame, grouped.kept
    terms = [term for column in frame.columns for term in terms_of(column)]
    summed = tuple(axis for axis in frame.axes if axis not in kept)
    sums = LinkedSums(planner, kept, summed, grouped.members, frame.masks, [*terms, *frame.masks])
    is_linked = bool(links_in(frame.masks) or pattern_in(frame.masks))
    return Groups(planner, frame, kept, may_be_empty=not grouped.keys, sums=sums if is_linked else None), sums


def _aggregated(planner: Planner, grouped: Grouped, calls: Sequence[e.AggregateCall]) -> Frame:
    (groups, sums), kept = _groups(planner, grouped), grouped.kept
    results = tuple(groups.aggregate(call) for call in calls)
    masks = tuple(conjuncts(groups.exists)) if grouped.keys else ()
    density = min(1, grouped.frame.rows / cells(kept)) if masks else 1
    guards = tuple(dict.fromkeys([*groups.frame.guards, *(sums.guards or ())]))
    frame = Frame(kept, (*grouped.keys, *results), masks, RowOrder.FREE, density, guards, True)
    if pattern_in(masks):
        return frame
    for group in (member.axes[1] for member in grouped.members):
        frame = frame.take({group: group.table}) if group.extent == 1 else as_grid(frame, group, len(grouped.keys))
    return frame
