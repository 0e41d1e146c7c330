"""einsum over sparse operands. An index that one of them has is read through its entries, and never spelled out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound.types import BIGINT, DOUBLE
from einquery_server.frontend.einsum.align import Aligned
from einquery_server.frontend.einsum.operands import ABSENT, Dimension, Operand, of_frame
from einquery_server.frontend.frame import Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner, every_cell
from einquery_server.frontend.sql.rules.filter_rows import keep, tidy
from einquery_server.frontend.sql.rules.group_rows import positions_of
from einquery_server.frontend.sql.rules.join_entries import list_links, list_one_link, settled
from einquery_server.frontend.sql.rules.linked_sums import Entangled, LinkedSums
from einquery_server.graph.axes import Axis, Position, cells, extents, index, shared_index, union, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import host_cells, is_on_host
from einquery_server.graph.links import Link, link, links_in, through
from einquery_server.graph.terms import Substitution, Term, product_of
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.source import encode

_NO_LABELS = Labels(pa.array([], pa.int64()))


def of_entries(planner: Planner, name: str, frame: Frame, positional: Mapping[str, int], uploaded: bool) -> Operand:
    """As `of_frame`, for a table that is too sparse for a grid over its dimensions."""
    if not any(axis.compressed for axis in frame.axes) and frame.axes:
        numbers = positions_of(planner, frame, frame.axes)
        entries = Axis("entries", len(numbers), compressed=True)
        parts = zip(frame.axes, unravel(numbers, frame.axes), strict=True)
        frame = tidy(frame.substitute({axis: index([entries], part) for axis, part in parts}, [entries]))
    keys, places = [], list[Position | None]()
    for key in map(planner.labelled, frame.columns[:-1]):
        is_sparse = any(axis.compressed for axis in key.axes)
        if is_sparse and len(key.axes) > 1:
            raise Declined(f"the dimension {key.name} of {name} holds values")
        codes, labels = _used_labels(frame, key) if is_sparse else (None, None)
        places.append(None if codes is None else through(codes, key.at))
        if not key.axes:
            key = replace(key, labels=Labels(key.labels.values.slice(int(key.at.table), 1)))
        keys.append(key if labels is None else replace(key, labels=Labels(labels), at=Axis(key.name, len(labels))))
    operand = of_frame(planner, name, replace(frame, columns=(*keys, frame.columns[-1])), positional, uploaded)
    dimensions = (replace(own, entries=at) for own, at in zip(operand.dimensions, places, strict=True))
    return replace(operand, dimensions=tuple(dimensions))


def _used_labels(frame: Frame, key: Labelled) -> tuple[np.ndarray, pa.Array]:
    """A code for each of a key's labels, among those that some row has. Any that a write has left over gets 0."""
    used, codes = np.zeros(len(key.labels), bool), np.zeros(len(key.labels), np.int32)
    masks = [host_cells(mask, key.axes) for mask in frame.masks if mask.axes == key.axes and is_on_host(mask)]
    used[key.at.table[np.all(masks, 0)] if masks else key.at.table] = True
    codes[used], labels = encode(key.labels.values.filter(used))
    return codes, labels


def along_entries(dimension: Dimension, aligned: Aligned, number: int) -> Position | None:
    """Each entry's position on an aligned axis, or -1. None if the dimension is stretched along that."""
    assert dimension.entries is not None and dimension.axis is not None
    if (lookup := aligned.lookups[number]) is None:
        return dimension.entries
    table, filled = lookup
    if dimension.extent == 1 and len(table) > 1 and filled.all():
        return None
    real = filled & (table != ABSENT)
    inverse = np.full(dimension.axis.extent, -1)
    inverse[table[real]] = np.nonzero(real)[0]
    return through(inverse, dimension.entries)


def sparse_contraction(
    planner: Planner,
    reads: Sequence[Term],
    positions: Sequence[tuple[Axis, Position]],
    out: Sequence[Axis],
    summed: Sequence[Axis],
    magnitudes: Sequence[int] | None,
) -> tuple[Term, int]:
    """The sum and its bound, given each aligned axis that a sparse operand has, and its entries' positions on that.

    `magnitudes` are those of integer operands.
    """
    first = dict(reversed(positions))
    columns = [Labelled(BIGINT, _NO_LABELS, at) for _, at in positions]
    term = product_of(reads)
    axes = union([term.axes, *(at.axes for _, at in positions), summed, out])
    frame = Frame(axes, (*columns, Numeric(DOUBLE, term)))
    for number in range(len(positions)):
        if (at := _position(frame, number)).table.min() < 0:
            frame = keep(frame, at.axes, at.table >= 0)
    numbers = {axis: next(n for n, (own, _) in enumerate(positions) if own is axis) for axis in first}
    found = {axis: _position(frame, number) for axis, number in numbers.items()}
    pairs = [(axis, _position(frame, n)) for n, (axis, _) in enumerate(positions) if n != numbers[axis]]
    masks = tuple(link(found[axis], at, axis.extent).mask for axis, at in pairs)
    frame = settled(planner, replace(frame, masks=masks).substitute(found, (a for a in frame.axes if a not in found)))

    kept = {axis: number for axis, number in numbers.items() if axis in out}
    joined = {axis for each in links_in(frame.masks) for axis in each.axes}
    if len(joined & set(union(_position(frame, number).axes for number in kept.values()))) > 1:
        frame = list_links(planner, frame)
    while True:
        with contextlib.suppress(Entangled):
            return _summed(planner, frame, kept, [axis for axis in out if axis not in kept], magnitudes)
        frame = list_one_link(planner, frame)


def _position(frame: Frame, number: int) -> Position:
    column = frame.columns[number]
    assert isinstance(column, Labelled)
    return column.at


def _summed(
    planner: Planner, frame: Frame, kept: Mapping[Axis, int], dense: Sequence[Axis], magnitudes: Sequence[int] | None
) -> tuple[Term, int]:
    places = {axis: _position(frame, number) for axis, number in kept.items()}
    if not all(at.axes for at in places.values()):
        raise Declined("all the entries of a sparse operand lie on one line")
    members, spread = list[Link](), dict[Axis, Position]()
    for entries in union(at.axes for at in places.values()):
        axes = [axis for axis, at in places.items() if at.axes == (entries,)]
        group, at = axes[0], places[axes[0]]
        if len(axes) > 1:
            planner.require_room(cells(axes), "the result", on_host=True)
            group = Axis("".join(axis.name for axis in axes), cells(axes))
            at = shared_index((entries,), np.ravel_multi_index([places[axis].table for axis in axes], extents(axes)))
            spread[group] = every_cell(axes)
        members.append(link(at, group, group.extent))
    masks, number = (*frame.masks, *(member.mask for member in members)), frame.columns[-1]
    assert isinstance(number, Numeric)
    summed = tuple(axis for axis in frame.axes if axis not in dense)
    sums = LinkedSums(planner, (*(member.axes[1] for member in members), *dense), summed, members, masks, guards=None)
    if magnitudes is None:
        return Substitution(spread).term(sums.sum(number.value, masks, written=False)), 0
    total = sums.exact_sum(number.value, masks, math.prod(magnitudes))
    return Substitution(spread).term(total), math.prod(magnitudes) * sums.most
