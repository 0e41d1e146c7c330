"""Group the entries of a sparse table, with no padding: a link ties each entry to a position on an axis of groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules.group_rows import group_rows
from einquery_server.graph.axes import Axis, Position, cells, extents, index, shared_index, union
from einquery_server.graph.inputs import constant
from einquery_server.graph.links import Link, link, links_in, through
from einquery_server.graph.product_cells import pattern_in
from einquery_server.graph.structure import combined, determined, order_of, segments_of, without_gaps
from einquery_server.graph.terms import Term
from einquery_server.tensor.grid import Labels

_LONG = 4096  # groups along a shorter plain axis are always padded to the longest
_PADDING = 4  # and so are those for which that does not multiply the cells by this


@dataclass(frozen=True)
class Grouped:
    """The frame has the axes of the groups too, and the mask of each of the `members`."""

    frame: Frame
    keys: list[Column]
    kept: tuple[Axis, ...]
    members: list[Link]  # each from its entries to its groups


def sparse_axes(frame: Frame) -> set[Axis]:
    pattern = pattern_in(frame.masks)
    linked = (axis for each in links_in(frame.masks) for axis in each.axes)
    return {*(axis for axis in frame.axes if axis.compressed), *linked, *(pattern.axes if pattern else ())}


def is_ragged(planner: Planner, key: Column) -> bool:
    """Whether a key along a plain axis has groups so uneven that the axis is better taken as entries."""
    if not (isinstance(key, Labelled) and len(key.axes) == 1 and cells(key.axes) >= _LONG):
        return False
    if isinstance(key.at, Axis) and key.labels.ascending:
        return False
    groups = segments_of(*without_gaps(*_codes(planner, key)))
    return groups.rows * groups.longest > _PADDING * groups.entries


def group_entries(planner: Planner, frame: Frame, keys: Sequence[Column]) -> Grouped | None:
    """None if a key mixes entries with other axes, or is computed by kernels, and the other keys do not decide it."""
    entries = sparse_axes(frame) | {key.axes[0] for key in keys if is_ragged(planner, key)}
    is_sparse = [not entries.isdisjoint(key.axes) for key in keys]
    width, plain = len(frame.columns), [key for key, sparse in zip(keys, is_sparse, strict=True) if not sparse]
    frame, made, kept = group_rows(planner, replace(frame, columns=(*frame.columns, *keys)), plain)
    others = iter(made)
    keys = [key if sparse else next(others) for key, sparse in zip(frame.columns[width:], is_sparse, strict=True)]
    frame, members = replace(frame, columns=frame.columns[:width]), []
    for axis in union(key.axes for key in keys if len(key.axes) == 1 and key.axes[0] not in kept):
        if (found := _along(planner, axis, keys)) is None:
            return None
        member, keys = found
        kept = (member.axes[1] if member else axis, *kept)
        members += [member] if member else []
    if not all(set(key.axes) <= set(kept) for key in keys):
        return None
    masks = (*(_for_groups(mask, members, frame) for mask in frame.masks), *(member.mask for member in members))
    groups = [member.axes[1] for member in members]
    frame = replace(frame, axes=(*frame.axes, *groups), masks=masks, density=frame.density / cells(groups))
    return Grouped(frame, keys, union([*(key.axes for key in keys), kept]), members)


def _along(planner: Planner, axis: Axis, keys: list[Column]) -> tuple[Link | None, list[Column]] | None:
    """The link to one axis's groups, unless each has one entry, and the keys over those."""
    own = [key for key in keys if isinstance(key, Labelled) and key.axes == (axis,)]
    values = [n for n, key in enumerate(keys) if isinstance(key, Numeric) and key.axes == (axis,) and is_known(key)]
    if own:
        codes, count = combined([_codes(planner, key) for key in own])
        if count == axis.extent:
            return None, keys
        group = Axis(", ".join(key.name or "group" for key in own), count, compressed=len(own) > 1)
        member, order = link(shared_index((axis,), codes), group, count), order_of(codes)
        firsts = segments_of(codes, count).starts[:-1]
        firsts = firsts if order is None else order[firsts]
        moved = [_of_group(key, group, firsts) if key in own else carried(key, member) for key in keys]
        if not any(axis in key.axes for key in moved):
            return member, moved
        values = [number for number in values if axis in moved[number].axes]
    if not values:
        return None
    return _along(planner, axis, [planner.labelled(key) if n in values else key for n, key in enumerate(keys)])


def _codes(planner: Planner, key: Labelled) -> tuple[np.ndarray, int]:
    count = len(key.labels)
    classes = np.arange(count) if key.labels.ascending else planner.scratch.classes(key.labels.values, key.type)
    return through(classes, key.at).table, count


def _of_group(key: Column, group: Axis, firsts: np.ndarray) -> Labelled:
    assert isinstance(key, Labelled)
    places = firsts if isinstance(key.at, Axis) else key.at.table[firsts]
    if group.compressed:
        return replace(key, at=shared_index((group,), places), is_key=True)
    return replace(key, labels=Labels(key.labels.values.take(places)), at=group, is_key=True)


def carried(column: Column, member: Link) -> Column:
    """The column over the groups, if it is the same for all the entries of each."""
    entries = member.axes[0]
    if isinstance(column, Labelled) and column.axes == (entries,):
        lookup = determined(column.at.table, member.near.table, member.size)
        return column if lookup is None else replace(column, at=through(lookup, member.far))
    if isinstance(column, Numeric) and entries in column.axes:
        moved = replace(column, value=member.carried(column.value), valid=member.carried(column.valid), origin=None)
        return column if entries in moved.axes else moved
    return column


def _for_groups(mask: Term, members: Sequence[Link], frame: Frame) -> Term:
    """A mask that holds or fails for whole groups is applied to those, which leaves their sums plain."""
    moved = mask
    if not (links_in([mask]) or pattern_in([mask])):
        for member in members:
            moved = member.carried(moved)
    return mask if sparse_axes(frame) & set(moved.axes) or any(m.axes[0] in moved.axes for m in members) else moved


def as_grid(frame: Frame, group: Axis, keys: int) -> Frame:
    """Groups that fill most of the grid of their keys, which are the first columns, get an axis for each key."""
    own = {n: key for n, key in enumerate(frame.columns[:keys]) if isinstance(key, Labelled) and key.axes == (group,)}
    coded = [without_gaps(key.at.table, len(key.labels)) for key in own.values()]
    axes = [Axis(key.name, count) for key, (_, count) in zip(own.values(), coded, strict=True)]
    if len(axes) < 2 or min(extents(axes)) < 2 or cells(axes) > 2 * group.extent:
        return frame
    table = np.full(extents(axes), -1)
    table[tuple(codes for codes, _ in coded)] = group.table
    if np.count_nonzero(table >= 0) < group.extent:
        return frame
    columns = list(frame.columns)
    for (number, key), (codes, count), axis in zip(own.items(), coded, axes, strict=True):
        places = np.zeros(count, np.int64)
        places[codes] = key.at.table
        columns[number] = replace(key, labels=Labels(key.labels.values.take(places)), at=axis)
    position: Position = index(axes, np.maximum(table, 0))
    spread = [new for axis in frame.axes for new in (axes if axis is group else [axis])]
    frame = replace(frame, columns=tuple(columns)).substitute({group: position}, spread)
    return frame if table.min() >= 0 else frame.masked(constant(table >= 0, axes), group.extent / cells(axes))
