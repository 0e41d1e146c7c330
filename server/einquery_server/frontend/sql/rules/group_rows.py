"""Arrange a frame so that each group is one cell of some of its axes.

A key with distinct labels keeps its axis. One that repeats, such as `hour(time)` or `y - p`, splits the axes that it
reads in two: one over its values, and one over the positions that share a value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einquery_server.frontend.frame import Column, Frame, Labelled, Vector
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules.extend_taps import affine_fill, drop_implied_masks, extend_taps
from einquery_server.frontend.sql.rules.filter_rows import tidy
from einquery_server.graph.axes import Axis, Index, cells, extents, index, table_over, union, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant, host_cells, is_on_host
from einquery_server.graph.terms import Term
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.scatter import occurrences
from einquery_server.tensor.source import encode


def group_rows(planner: Planner, frame: Frame, keys: Sequence[Column]) -> tuple[Frame, list[Column], tuple[Axis, ...]]:
    """The same rows, the keys over them, and the axes that tell the groups apart."""
    width = len(frame.columns)
    identities = [key.identity for key in keys if isinstance(key, Vector) and key.identity]
    frame = replace(frame, columns=(*frame.columns, *keys, *identities))
    settled: set[int] = set()

    def kept() -> tuple[Axis, ...]:
        return union(frame.columns[n].axes for n in range(width, len(frame.columns)) if n in settled)

    while pending := [n for n in range(width, len(frame.columns)) if n not in settled]:
        axes = set(kept())
        number = min(pending, key=lambda n: _difficulty(frame.columns[n], axes))
        if not set(frame.columns[number].axes) <= axes:
            frame = _separate(planner, frame, number, axes)
        settled.add(number)
    frame = drop_implied_masks(tidy(frame))
    return replace(frame, columns=frame.columns[:width]), list(frame.columns[width : width + len(keys)]), kept()


def _difficulty(key: Column, kept: set[Axis]) -> tuple[bool, bool, bool, int]:
    is_key = isinstance(key, Labelled) and key.is_key
    return not set(key.axes) <= kept, not is_known(key), not is_key, len(key.axes)


def _separate(planner: Planner, frame: Frame, number: int, kept: set[Axis]) -> Frame:
    """Make a key's axes such that no two cells of them are in the same group."""
    key = extend_taps(frame, planner.labelled(frame.columns[number]))
    columns = [*frame.columns[:number], key, *frame.columns[number + 1 :]]
    if isinstance(key.at, Axis) and key.labels.ascending:
        return replace(frame, columns=tuple(columns))
    ascending = len(key.axes) > 1 and key.type.is_integer  # so that the groups of `y - p` follow one another evenly
    codes = (planner.scratch.ranks if ascending else planner.scratch.classes)(key.labels.values, key.type)[key.at.table]
    for axis in (axis for axis in key.axes if axis in kept):
        codes = codes * axis.extent + table_over(axis, key.axes)
    flat = positions_of(planner, frame, key.axes)
    _, first, groups = np.unique(codes.ravel()[flat], return_index=True, return_inverse=True)
    if len(first) == codes.size or not key.axes:
        return replace(frame, columns=tuple(columns))
    order = np.arange(len(first)) if ascending else np.argsort(first)
    depth = int(np.bincount(groups).max())
    planner.require_room(len(first) * depth, f"grouping by {key.name or 'a computed key'}", on_host=True)
    groups = np.argsort(order)[groups]
    table, filled = members(groups, flat, len(first))
    made = Axis(key.name or "group", len(first)), Axis(f"{key.name}#", depth)
    parts = unravel(table, key.axes)
    mask: Term = constant((filled), made)
    if not filled.all() and not kept & set(key.axes):
        parts, mask = _as_padding(key.axes, made, groups, flat) or (parts, mask)
    mapping = {axis: index(made, part) for axis, part in zip(key.axes, parts, strict=True)}
    labels = Labels(key.labels.values.take(key.at.table.ravel()[table[:, 0]]))
    columns[number] = replace(key, labels=labels, at=made[0], is_key=True)
    axes = [new for axis in frame.axes for new in (made if axis is key.axes[0] else (axis,)) if new not in mapping]
    frame = replace(frame, columns=tuple(columns)).substitute(mapping, axes)
    frame = replace(frame, columns=tuple(map(_by_value, frame.columns)))
    if not filled.all():
        frame = frame.masked(mask, float(filled.mean()))
    return frame.take({axis: axis.table for axis in made})


def _as_padding(
    axes: Sequence[Axis], made: Sequence[Axis], groups: np.ndarray, flat: np.ndarray
) -> tuple[list[np.ndarray], Term] | None:
    """Groups such as those of `y - p` are short at the edges. Read them as whole ones that run off the long axis."""
    if len(axes) != 2 or min(extents(axes)) != made[1].extent:
        return None
    long = int(axes[1].extent > axes[0].extent)
    where = unravel(flat, axes)
    table, present = np.zeros(extents(made), np.int64), np.zeros(extents(made), bool)
    table[groups, where[1 - long]], present[groups, where[1 - long]] = where[long], True
    line = affine_fill(table, present) if np.count_nonzero(present) == len(flat) else None
    if line is None or (present != ((line >= 0) & (line < axes[long].extent))).any():
        return None
    inside = np.arange(line.min(), line.max() + 1)
    mask = (inside >= 0) & (inside < axes[long].extent)
    parts = [np.clip(line, 0, axes[long].extent - 1), np.indices(line.shape)[1]]
    return parts[:: 1 - 2 * long], constant(mask, [Index(tuple(made), line - line.min())])


def factor_axis(planner: Planner, frame: Frame, number: int) -> Frame:
    """Split a key's one axis in two, if each of the key's values has the same number of its positions."""
    key = planner.labelled(frame.columns[number])
    if len(key.axes) != 1 or key.axes[0].compressed or not key.is_key:
        return frame
    if isinstance(key.at, Axis) and key.labels.ascending:
        return frame
    counts = np.unique(planner.scratch.classes(key.labels.values, key.type)[key.at.table], return_counts=True)[1]
    if len(counts) == 1 or counts[0] == 1 or (counts != counts[0]).any():
        return frame
    return tidy(_separate(planner, frame, number, set()))


def _by_value(column: Column) -> Column:
    """A key over just the axes that its values vary along: once `d` is split by `d // 32`, `d % 32` needs only one."""
    if not (isinstance(column, Labelled) and column.is_key and len(column.axes) > 1):
        return column
    codes, distinct = encode(column.labels.values)
    at = index(column.axes, codes[column.at.table])
    return replace(column, labels=Labels(distinct), at=at) if len(at.axes) < len(column.axes) else column


def positions_of(planner: Planner, frame: Frame, axes: Sequence[Axis]) -> np.ndarray:
    """The cells of some axes, numbered row-major, that the masks on those axes which planning knows let through."""
    planner.require_room(cells(axes), "a computed key", on_host=True)
    passes = np.ones(extents(axes), bool)
    for mask in frame.masks:
        if is_on_host(mask) and set(mask.axes) <= set(axes):
            passes &= host_cells(mask, axes)
    if not passes.any():
        raise Declined("no row passes its joins and filters")
    return np.flatnonzero(passes)


def members(groups: np.ndarray, positions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """One line of positions for each group, and which entries are real. Short lines repeat their first entry.

    >>> members(np.array([0, 1, 0]), np.array([7, 8, 9]), 2)[0].tolist()
    [[7, 9], [8, 8]]
    """
    ranks = occurrences(groups)
    table = np.zeros((count, int(ranks.max()) + 1), np.int64)
    filled = np.zeros(table.shape, bool)
    table[groups, ranks], filled[groups, ranks] = positions, True
    return np.where(filled, table, table[:, :1]), filled
