"""Running and moving aggregates, `lag` and `lead`, where each partition is one line of the grid.

DuckDB says from the line's labels where each row's frame starts and ends. A short frame is then read through strides,
as a convolution is. A long one is a contraction with a band of ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql.rules.compute_numbers import hull, narrow
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.reduce_groups import COUNTS, SUMS, Groups, counted
from einquery_server.graph.axes import Axis, Index, index, spread, table_over, tabulable, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import compact, fit
from einquery_server.graph.terms import Substitution, Term, conjuncts, select
from einquery_server.tensor.grid import Labels

SHIFTS = {"lag": -1, "lead": 1}
_LONGEST_LINE = 1 << 16  # past this, working out the frames costs about as much as DuckDB's window
_MOST_TAPS = 32
_WIDEST_BAND = 2048


def check_sliding(call: e.WindowCall) -> None:
    """Decline what no data would make routable, before any is loaded."""
    offsets = call.args[1:2] if call.name in SHIFTS else [edge for edge, _ in (call.frame.start, call.frame.end)]
    if not call.window_order:
        raise _declined(call, "it has an ORDER BY on a key")
    if call.frame.exclude or call.ignore_nulls or any(e.refs(offset) for offset in offsets if offset):
        raise _declined(call, "its offsets are constants, with no EXCLUDE or IGNORE NULLS")


def slide_window(planner: Planner, frame: Frame, kept: Sequence[Axis], call: e.WindowCall) -> tuple[Frame, Column]:
    """The same rows, with the line in the window's order, and the call's column. `kept` tells the partitions apart."""
    frame, line, keys = _along_line(planner, frame, kept, call)
    evaluator = Evaluator(planner, frame)
    if call.name in SHIFTS:
        column = _shift(planner, evaluator, line, call)
        return evaluator.frame, column
    masks = [mask for mask in frame.masks if line in mask.axes]
    masks += conjuncts(evaluator.truth(call.filter)) if call.filter else []
    if call.name in COUNTS:
        masks, numbers = masks + counted(evaluator, call), []
    else:
        numbers = [narrow(evaluator.numeric(arg)) for arg in call.args]
    first, last = planner.scratch.frames(_with_values(planner, call.frame), keys, planner.timezone)
    member, move, inside = _members(call, line, first, last)
    columns = tuple(Numeric(n.type, move(n.value), move(n.valid), n.bounds) for n in numbers)
    moved = Frame((*frame.axes, member), columns, (*map(move, masks), inside))
    groups = Groups(planner, moved, frame.axes, may_be_empty=True)
    args = tuple(e.Ref(column.type, (), n) for n, column in enumerate(columns))
    result = groups.aggregate(replace(call, args=args, filter=None))
    return replace(evaluator.frame, guards=evaluator.frame.guards + groups.frame.guards), result


def _along_line(
    planner: Planner, frame: Frame, kept: Sequence[Axis], call: e.WindowCall
) -> tuple[Frame, Axis, list[tuple[e.Ordering, pa.Array]]]:
    """The frame with its one other axis sorted, that axis, and the labels along it of each key that sorts it."""
    lines = [axis for axis in frame.axes if axis not in kept]
    evaluator = Evaluator(planner, frame)
    columns = [(ordering, evaluator.column(ordering.key)) for ordering in call.window_order]
    columns = [(ordering, key) for ordering, key in columns if not set(key.axes) <= set(kept)]
    keys = [
        (ordering, key.labels.values.take(key.at.table))
        for ordering, key in columns
        if isinstance(key, Labelled) and [*key.axes] == lines[:1]
    ]
    if len(lines) != 1 or lines[0].extent < 2 or not keys or len(keys) < len(columns):
        raise _declined(call, "it is ordered by one axis of the grid, and partitioned by all the others")
    if lines[0].extent > _LONGEST_LINE:
        raise _declined(call, f"a partition has at most {_LONGEST_LINE:,} rows")
    ranks = np.stack([planner.scratch.ranks(own, o.key.type, o.descending, o.nulls_first) for o, own in keys])
    counts_rows = call.name in SHIFTS or call.frame.unit != "RANGE"
    has_ties = np.unique(ranks, axis=1).shape[1] < lines[0].extent
    if counts_rows and (has_ties or any(lines[0] in mask.axes for mask in frame.masks)):
        raise _declined(call, "its order has no ties and its rows no gaps, or it is an aggregate over a RANGE")
    order = np.lexsort(ranks[::-1])
    frame = evaluator.frame.take({lines[0]: order})
    (line,) = (axis for axis in frame.axes if axis not in kept)
    return frame, line, [(ordering, own.take(order)) for ordering, own in keys]


def _with_values(planner: Planner, frame: e.WindowFrame) -> e.WindowFrame:
    start, end = ((offset and planner.with_values(offset), edge) for offset, edge in (frame.start, frame.end))
    return replace(frame, start=start, end=end)


def _shift(planner: Planner, evaluator: Evaluator, line: Axis, call: e.WindowCall) -> Column:
    column, offset, default = (evaluator.column(arg) for arg in call.args)
    distance = planner.labelled(offset).labels.values[0].as_py()
    if distance is None:
        raise _declined(call, "its offset is a number")
    source = line.table + SHIFTS[call.name] * max(-line.extent, min(distance, line.extent))
    found = (source >= 0) & (source < line.extent)
    moved = column.substitute(Substitution({line: index([line], np.clip(source, 0, line.extent - 1))}))
    if isinstance(moved, Labelled) and isinstance(default, Labelled) and moved.is_key and not default.axes:
        axes = tabulable(union([moved.axes, [line]]))
        places = np.where(spread(found, [line], axes), table_over(moved.at, axes), len(moved.labels))
        filler = default.labels.values.take([int(default.at.table)]).cast(moved.labels.values.type)
        labels = Labels(pa.concat_arrays([moved.labels.values, filler]))
        return Labelled(call.type, labels, index(axes, places), moved.name, default.is_key)
    inside = constant((found), [line])
    near, far = (narrow(planner.numeric(each)) for each in (moved, default))
    value, valid = select(inside, near.value, far.value), select(inside, near.valid, far.valid)
    return Numeric(call.type, fit(value), fit(valid), hull([near, far]))


def _members(
    call: e.WindowCall, line: Axis, first: np.ndarray, last: np.ndarray
) -> tuple[Axis, Callable[[Term], Term], Term]:
    """An axis over the rows near each row, what moves a term onto it, and which of those rows are in the frame."""
    filled = first <= last
    if not filled.any():
        raise _declined(call, "some frame has a row")
    low, high = int((first - line.table)[filled].min()), int((last - line.table)[filled].max())
    if high - low < _MOST_TAPS:
        member, padded = Axis("frame", high - low + 1), Axis(line.name, line.extent + high - low)
        places = line.table[:, None] + member.table + low
        pad = Substitution({line: Index((padded,), np.clip(padded.table + low, 0, line.extent - 1))})
        unroll = Substitution({padded: Index((line, member), places - low)})

        def move(term: Term) -> Term:
            """By way of a copy: the repeated ends would otherwise be gathered once for each tap."""
            return unroll.term(compact(pad.term(term))) if line in term.axes else term

    elif call.name in (*SUMS, *COUNTS) and line.extent <= _WIDEST_BAND:
        member = Axis("frame", line.extent)
        places, move = member.table[None, :], Substitution({line: member}).term
    else:
        sums = f", or it is a sum, mean or count over at most {_WIDEST_BAND:,}"
        raise _declined(call, f"its frame has at most {_MOST_TAPS} rows{sums}")
    inside = (first[:, None] <= places) & (places <= last[:, None])
    return member, move, constant((inside), [line, member])


def _declined(call: e.WindowCall, unless: str) -> Declined:
    what = call.name if call.name in SHIFTS else f"a running or moving {call.name}"
    return Declined(f"{what} runs in DuckDB unless {unless}")
