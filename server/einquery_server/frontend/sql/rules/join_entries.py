"""Joins of sparse tables, in time that follows their entries.

A side whose key does not repeat is read through the other's entries. Where both keys repeat, the two axes stay, under
a link, for an aggregate to take as a sparse product. Anything else needs the pairs listed, which has a limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from einquery_kernels.segments import ragged
from einquery_server import memory
from einquery_server.frontend.frame import Frame, Labelled
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.filter_rows import keep
from einquery_server.graph.axes import Axis, cells, index, shared_index
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.links import Link, link, links_in, through
from einquery_server.graph.product_cells import pattern_in
from einquery_server.graph.structure import combined, order_of, segments_of

FEW_PAIRS = 1 << 21  # listing so many while planning costs less than a few runs of a sparse product
MOST_PAIRS = 1 << 24
_PADDING = 4  # repeats on plain axes are padded to the longest, unless that multiplies the cells by this
_SMALL = 1 << 16  # or makes no more cells than this
_CODE_BYTES = 64


def equate_entries(
    planner: Planner, frame: Frame, a: Labelled, b: Labelled, shared_codes: Callable[[], Sequence[np.ndarray]]
) -> Frame | None:
    """None where the join is one of grids. `shared_codes` numbers each side's labels, with -1 for no match."""
    keys = a, b
    is_sparse = any(axis.compressed for key in keys for axis in key.axes)
    if len(a.axes) != 1 or len(b.axes) != 1 or not (is_sparse or _may_be_ragged(a, b)):
        return None
    memory.expect(_CODE_BYTES * (len(a.labels) + len(b.labels)), "planning a join")
    is_merge = a.labels.ascending and b.labels.ascending and a.labels.values.type == b.labels.values.type
    codes = _merged(a.labels.values.to_numpy(), b.labels.values.to_numpy()) if is_merge else shared_codes()
    size = max(int(own.max()) for own in codes) + 1
    is_led = [not key.axes[0].compressed and isinstance(key.at, Axis) and key.labels.ascending for key in keys]
    uses = [None if is_led[1 - side] else _uses(keys[side]) for side in range(2)]  # a look-up needs no counts
    counts = [np.bincount(own + 1, times, size + 1)[1:] for own, times in zip(codes, uses, strict=True)]
    if not (both := (counts[0] > 0) & (counts[1] > 0)).any():
        raise Declined("no row passes its joins and filters")
    longest = [own[both].max() for own in counts]
    for led in sorted(range(2), key=lambda side: keys[side].axes[0].compressed):
        if longest[led] == 1 and keys[1 - led].axes[0].compressed:
            return settled(planner, _look_up(frame, keys[1 - led], codes[1 - led], keys[led], codes[led], size))
    padded, pairs = min(longest[0] * cells(b.axes), longest[1] * cells(a.axes)), counts[0] @ counts[1]
    if min(longest) == 1 or not (is_sparse or padded > max(_PADDING * pairs, _SMALL)):
        return None
    near, far = (through(np.where(codes[side] < 0, size + side, codes[side]), keys[side].at) for side in (0, 1))
    return settled(planner, frame.masked(link(near, far, size + 2).mask, float(pairs) / cells([*a.axes, *b.axes])))


def _merged(a: np.ndarray, b: np.ndarray) -> Sequence[np.ndarray]:
    """As `shared_codes`, for ascending integers."""
    places = np.minimum(a.searchsorted(b), len(a) - 1)
    return np.arange(len(a)), np.where(a[places] == b, places, -1)


def _may_be_ragged(a: Labelled, b: Labelled) -> bool:
    return cells([*a.axes, *b.axes]) > _SMALL and not any(isinstance(k.at, Axis) and k.labels.ascending for k in (a, b))


def _uses(key: Labelled) -> np.ndarray | None:
    """How many positions have each label."""
    return None if isinstance(key.at, Axis) else segments_of(key.at.table, len(key.labels)).lengths


def _look_up(frame: Frame, leader: Labelled, own: np.ndarray, led: Labelled, other: np.ndarray, size: int) -> Frame:
    places = np.full(size + 1, -1)
    places[other[led.at.table]] = np.arange(cells(led.axes))
    places[-1] = -1
    lookup = places[own]
    mapping = {led.axes[0]: through(np.maximum(lookup, 0), leader.at)}
    frame = frame.substitute(mapping, (axis for axis in frame.axes if axis not in mapping))
    return frame if lookup.min() >= 0 else keep(frame, leader.axes, (lookup >= 0)[leader.at.table])


def settled(planner: Planner, frame: Frame) -> Frame:
    """Without links from an axis to itself, or several between the same two."""
    links = links_in(frame.masks)
    for own in links:
        if len(set(own.axes)) == 1:
            passes = own.near.table == own.far.table
            return settled(planner, keep(_relinked(frame, [own], []), own.axes[:1], passes))
    for first, second in combinations(links, 2):
        if set(first.axes) == set(second.axes):
            both = _both(first, second.seen_from(first.axes[0]))
            frame = _relinked(frame, [first, second], [both])
            is_lookup = any(segments_of(side.table, both.size).longest == 1 for side in (both.near, both.far))
            return settled(planner, _listed(frame, both) if is_lookup else frame)
    return frame


def _both(first: Link, second: Link) -> Link:
    memory.expect(16 * sum(axis.extent for axis in first.axes), "planning a join")
    codes, size = combined([(np.concatenate([each.near.table, each.far.table]), each.size) for each in (first, second)])
    halves = zip(first.axes, np.split(codes, [first.axes[0].extent]), strict=True)
    near, far = (shared_index((axis,), half) for axis, half in halves)
    return link(near, far, size)


def _relinked(frame: Frame, old: Sequence[Link], new: Sequence[Link]) -> Frame:
    """Its density is estimated afresh, from the links alone."""
    dropped = {each.mask for each in old}
    masks = (*(mask for mask in frame.masks if mask not in dropped), *(each.mask for each in new))
    shares = (each.pairs / cells(each.axes) for each in links_in(masks) if len(set(each.axes)) > 1)
    return replace(frame, masks=masks, density=math.prod(shares))


def list_one_link(planner: Planner, frame: Frame, most: int = MOST_PAIRS) -> Frame:
    """The same rows, with an axis over the pairs of the link that has the fewest. Raises NoRoom past `most`."""
    count, own = min(((each.pairs, each) for each in links_in(frame.masks)), key=lambda found: found[0])
    if count > min(most, planner.max_host_cells):
        raise NoRoom(f"a join of sparse tables has {count:,} rows, which is too many unless a plain aggregate follows")
    planner.require_room(count, "a join of sparse tables", on_host=True)
    return settled(planner, _listed(frame, own))


def list_links(planner: Planner, frame: Frame, most: int = MOST_PAIRS) -> Frame:
    while links_in(frame.masks):
        frame = list_one_link(planner, frame, most)
    return frame


def listed_rows(planner: Planner, frame: Frame) -> Frame:
    """The same rows, for a rule that visits every cell of its frame."""
    if pattern_in(frame.masks):
        raise Declined(
            "a large sparse product can be filtered, aggregated or ranked; DuckDB does the rest with its rows"
        )
    return list_links(planner, frame)


def _listed(frame: Frame, own: Link) -> Frame:
    rows, order = segments_of(own.far.table, own.size), order_of(own.far.table)
    memory.expect(48 * (count := own.pairs), "planning a join")
    if not count:
        raise Declined("no row passes its joins and filters")
    near, within = ragged(rows.lengths[own.near.table])
    far = rows.starts[own.near.table[near]] + within
    pair = Axis("pairs", count, compressed=True)
    tables = (table.astype(np.int32) for table in (near, far if order is None else order[far]))
    mapping = {axis: index([pair], table) for axis, table in zip(own.axes, tables, strict=True)}
    axes = [pair if axis is own.axes[0] else axis for axis in frame.axes if axis is not own.axes[1]]
    listed = _relinked(frame, [own], []).substitute(mapping, axes)
    listed = _relinked(listed, [], [])
    return listed.take({pair: np.arange(1)}) if count == 1 else listed
