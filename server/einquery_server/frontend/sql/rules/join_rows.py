"""The EinFold join: an equality between keys makes the axes of one side a function of the other's.

It hashes labels, never cells. Where both keys label one axis each, the two axes become one. Where one is computed
from several axes, as `2 * y + p` is, the other side is read through it. A key that repeats adds an axis over its
occurrences.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder, Vector
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules.compare_keys import compare_keys
from einquery_server.frontend.sql.rules.extend_taps import drop_implied_masks, extend_taps
from einquery_server.frontend.sql.rules.filter_rows import filter_rows, keep, tidy
from einquery_server.frontend.sql.rules.group_rows import factor_axis, members
from einquery_server.frontend.sql.rules.join_entries import equate_entries
from einquery_server.frontend.sql.rules.look_up import look_up
from einquery_server.frontend.sql.rules.scan_chunks import skip_unwanted
from einquery_server.graph.axes import Axis, Index, cells, extents, index, union, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.terms import Term


def join_rows(planner: Planner, inputs: Sequence[Frame], conditions: Sequence[e.Expr], summed: bool = False) -> Frame:
    """The inner join of any number of inputs. With one input, it is a filter. `summed` says that a sum follows."""
    frame = inputs[0] if len(inputs) == 1 else cross(inputs)
    pending = [part for condition in conditions for part in e.conjuncts(condition)]
    while pending:
        planner.check()
        condition = min(pending, key=lambda condition: _urgency(frame, condition))
        pending.remove(condition)
        if is_tautology(frame, condition):
            continue
        if rows := _identities(frame, condition):
            frame = _equate(planner, frame, rows[0], rows[1], nulls_match=True)
        elif masked := compare_keys(planner, frame, condition):
            frame = masked
        elif looked_up := look_up(planner, frame, condition):
            frame = looked_up
        elif sides := _separate_sides(frame, condition):
            left, right = (extend_taps(frame, planner.evaluate(side, frame.columns)) for side in sides)
            if summed:  # a key such as `d // 32` must become an axis of its own for a contraction to batch over it
                frame = replace(frame, columns=(*frame.columns, left, right))
                for number in (len(frame.columns) - 2, len(frame.columns) - 1):
                    frame = factor_axis(planner, frame, number)
                left, right = map(planner.labelled, frame.columns[-2:])
                frame = replace(frame, columns=frame.columns[:-2])
            frame = _equate(planner, frame, left, right, nulls_match=getattr(condition, "name", "") != "=")
        else:
            frame = filter_rows(planner, frame, condition)
    return skip_unwanted(drop_implied_masks(tidy(frame)))


def cross(inputs: Sequence[Frame]) -> Frame:
    return Frame(
        tuple(axis for frame in inputs for axis in frame.axes),
        tuple(column for frame in inputs for column in frame.columns),
        tuple(dict.fromkeys(mask for frame in inputs for mask in frame.masks)),
        RowOrder.FREE,
        float(np.prod([frame.density for frame in inputs])),
        tuple(dict.fromkeys(guard for frame in inputs for guard in frame.guards)),
        any(frame.computed for frame in inputs),
    )


def _axes(frame: Frame, expr: e.Expr) -> tuple[Axis, ...]:
    return union(frame.columns[number].axes for number in e.refs(expr))


def _separate_sides(frame: Frame, condition: e.Expr) -> tuple[e.Expr, ...] | None:
    """The two sides of an equality, if planning knows both and they have no axis in common."""
    if not (isinstance(condition, e.Form) and condition.name in ("=", "IS NOT DISTINCT FROM")):
        return None
    left, right = (set(_axes(frame, side)) for side in condition.args)
    known = all(is_known(frame.columns[number]) for number in e.refs(condition))
    return condition.args if known and left and right and not left & right else None


def _same_or_null(frame: Frame, condition: e.Expr) -> list[Column]:
    """The two columns of an IS NOT DISTINCT FROM, which is how DuckDB joins a subquery back."""
    if not (isinstance(condition, e.Form) and condition.name == "IS NOT DISTINCT FROM"):
        return []
    columns = [frame.columns[side.index] for side in condition.args if isinstance(side, e.Ref)]
    return columns if len(columns) == 2 else []


def _identities(frame: Frame, condition: e.Expr) -> list[Labelled]:
    """For a condition between two copies of a vector that a subquery refers to: the rows that they come from."""
    rows = [c.identity for c in _same_or_null(frame, condition) if isinstance(c, Vector) and c.identity]
    return rows if len(rows) == 2 and rows[0].labels is rows[1].labels else []


def is_tautology(frame: Frame, condition: e.Expr) -> bool:
    match _identities(frame, condition) or _same_or_null(frame, condition):
        case [Labelled() as a, Labelled() as b]:
            return a.labels is b.labels and a.at is b.at
        case [Numeric() as a, Numeric() as b]:
            return (a.value, a.valid, a.dictionary) == (b.value, b.valid, b.dictionary)
    return False


def _urgency(frame: Frame, condition: e.Expr) -> tuple[int, int]:
    """Slices first, then joins from the simplest up, then masks over what is left."""
    if _identities(frame, condition):
        return -1, 0
    axes = _axes(frame, condition)
    return 0 if len(axes) < 2 else 1 if _separate_sides(frame, condition) else 2, len(axes)


def shared_codes(planner: Planner, a: Labelled, b: Labelled, nulls_match: bool) -> tuple[np.ndarray, np.ndarray]:
    """A number for each label of each side, equal where the labels are, and -1 for one that can match nothing."""
    labels = pa.concat_arrays([a.labels.values, b.labels.values.cast(a.labels.values.type)])
    codes = planner.scratch.classes(labels, a.type)
    if labels.null_count and not nulls_match:
        codes = np.where(labels.is_valid().to_numpy(zero_copy_only=False), codes, -1)
    return codes[: len(a.labels)], codes[len(a.labels) :]


def _equate(planner: Planner, frame: Frame, a: Labelled, b: Labelled, nulls_match: bool) -> Frame:
    if not (a.axes and b.axes):  # one side has turned out not to vary
        a, b = (a, b) if a.axes else (b, a)
        own, other = shared_codes(planner, a, b, nulls_match)
        return keep(frame, a.axes, np.asarray((own[a.at.table] == other[b.at.table]) & (other[b.at.table] >= 0)))
    if (
        isinstance(a.at, Axis)
        and isinstance(b.at, Axis)
        and a.labels.ascending
        and a.labels.values.equals(b.labels.values)
    ):
        return frame.substitute({b.at: a.at}, (axis for axis in frame.axes if axis is not b.at))
    if joined := equate_entries(planner, frame, a, b, lambda: shared_codes(planner, a, b, nulls_match)):
        return joined
    codes = [own[side.at.table] for own, side in zip(shared_codes(planner, a, b, nulls_match), (a, b), strict=True)]
    size = max(int(own.max()) for own in codes) + 2
    counts = [np.bincount(own.ravel() + 1, minlength=size)[1:] for own in codes]
    shared = (counts[0] > 0) & (counts[1] > 0)
    if not shared.any():
        raise Declined("no row passes its joins and filters")
    costs = [
        (int(counts[n][shared].max()) * codes[1 - n].size, len(side.axes), _weight(frame, side.axes))
        for n, side in enumerate((a, b))
    ]
    follower = int(costs[1] <= costs[0])
    repeats = [own[shared].max() > 1 for own in counts]
    if repeats[follower] and not repeats[1 - follower] and _has_vectors(frame, (a, b)[follower].axes):
        follower = 1 - follower  # a search needs the vectors along one axis, so they look the other side up
    (led, led_codes), (leader, leader_codes) = ([(a, codes[0]), (b, codes[1])][n] for n in (follower, 1 - follower))
    planner.require_room(costs[follower][0], f"the join on {leader.name or 'computed keys'}", on_host=True)

    matching = np.flatnonzero(np.append(shared, False)[led_codes.ravel()])
    table, filled = members(led_codes.ravel()[matching], matching, size)  # the last line, for -1, is empty
    occurrence = (Axis(f"{led.name}#", table.shape[1]),) if table.shape[1] > 1 else ()
    axes = (*leader.axes, *occurrence)
    found, flat = (array[leader_codes].reshape(extents(axes)) for array in (filled, table))
    parts = unravel(flat, led.axes)
    mapping = {axis: index(axes, part) for axis, part in zip(led.axes, parts, strict=True)}
    remaining = [new for axis in frame.axes for new in (occurrence if axis is led.axes[0] else (axis,))]
    frame = frame.substitute(mapping, (axis for axis in remaining if axis not in mapping))
    if len(leader.axes) > 1 and not occurrence and not found.all() and (padded := _padding(planner, leader, found)):
        return frame.masked(padded, float(found.mean()))
    return keep(frame, axes, found)


def _padding(planner: Planner, leader: Labelled, found: np.ndarray) -> Term | None:
    """The mask of a lookup that misses now and then, as a function of the key, so that padding stays affine."""
    if not leader.type.is_integer or leader.labels.values.null_count:
        return None
    ranks = planner.scratch.ranks(leader.labels.values, leader.type)[leader.at.table]
    hits = np.zeros(int(ranks.max()) + 1, bool)
    hits[ranks] = found
    return constant((hits), [Index(leader.axes, ranks)])


def _has_vectors(frame: Frame, axes: Sequence[Axis]) -> bool:
    return any(isinstance(column, Vector) and set(column.axes) & set(axes) for column in frame.columns)


def _weight(frame: Frame, axes: Sequence[Axis]) -> int:
    """How many cells are read along these axes. The lighter side is the one to read out of order."""
    return sum(cells(column.axes) for column in frame.columns if set(column.axes) & set(axes))
