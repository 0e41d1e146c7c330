"""Windows that depend on the order of their rows: running and moving aggregates, ranks, and values of other rows.

Sums, extremes, products and variances reduce ranges of the line, whatever their length. Any other aggregate reads the
few rows near each row through strides, as a convolution does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import hull, narrow
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.lines import Line, Tally, line_up, plus
from einquery_server.frontend.sql.rules.measure_spread import OF_ONE, OF_TWO
from einquery_server.frontend.sql.rules.picked_labels import movable
from einquery_server.frontend.sql.rules.rank_rows import RANKS, rank_rows
from einquery_server.frontend.sql.rules.reduce_groups import COUNTS, EXTREMES, SUMS, Groups, counted
from einquery_server.frontend.sql.rules.window_frames import Frames, FrameSums, frames_of
from einquery_server.graph.axes import Axis, Index, index, spread, table_over, tabulable, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import compact, fit, store
from einquery_server.graph.positions import looked_up, positions
from einquery_server.graph.terms import FALSE, TRUE, Substitution, Term, all_of, apply, conjuncts, const, select
from einquery_server.tensor.grid import Labels

_SHIFTS = {"lag": -1, "lead": 1}
_PICKS = {"first_value", "last_value", "nth_value"}
ORDERED = {*_SHIFTS, *_PICKS, *RANKS}
_MOST_TAPS = 512


def check_sliding(call: e.WindowCall) -> None:
    """Decline what no data would make routable, before any is loaded."""
    if not call.window_order:
        raise Declined(f"this {call.name} depends on the order of rows, and runs in DuckDB unless it has an ORDER BY")
    counts = call.args[:1] if call.name == "ntile" else call.args[1:2]
    if call.name in ORDERED and any(map(e.refs, counts)):
        raise Declined(f"{call.name} runs in DuckDB unless its count is a constant")


def slide_window(planner: Planner, frame: Frame, kept: Sequence[Axis], call: e.WindowCall) -> tuple[Frame, Column]:
    """The same rows, in the window's order if that is free, and the call's column. `kept` tells partitions apart."""
    line, back = line_up(planner, frame, kept, call.window_order)
    counts_rows = call.name in (*_SHIFTS, *_PICKS, "row_number", "ntile")
    if line.keys and line.sorted_by and (counts_rows or (call.name not in RANKS and call.frame.unit == "ROWS")):
        raise Declined(f"{call.name} runs in DuckDB where its ORDER BY has ties; add keys, or aggregate over a RANGE")
    evaluator = Evaluator(planner, line.frame)
    guards: tuple[Term, ...] = ()
    if call.name in RANKS:
        column = line.unsorted(rank_rows(planner, line, call))
    elif call.name in _SHIFTS:
        column = _shift(planner, evaluator, line, call)
    elif call.name in _PICKS:
        column = line.unsorted(_pick(planner, evaluator, line, call))
    else:
        column, guards = _aggregate(planner, evaluator, line, call)
    rows = replace(frame if back else line.frame, guards=evaluator.frame.guards + guards)
    return rows, column.substitute(Substitution(back))


def _aggregate(
    planner: Planner, evaluator: Evaluator, line: Line, call: e.WindowCall
) -> tuple[Column, tuple[Term, ...]]:
    frames = frames_of(evaluator, planner, line, call.frame)
    tests = [evaluator.truth(call.filter)] if call.filter else []
    if call.name in COUNTS:
        tests, numbers = tests + counted(evaluator, call), []
    else:
        numbers = [_sorted(planner, line, evaluator.column(arg)) for arg in call.args]
    axes, spreads = line.frame.axes, call.name in (*OF_ONE, *OF_TWO) and not call.frame.exclude
    if spreads or call.name in (*SUMS, *COUNTS, *EXTREMES, "product"):
        sums, move = _frame_sums(planner, line, frames)
        member, inside = sums.summed[0], TRUE
    else:
        member, place, move = _taps(call, line.axis, frames)
        sums, inside = None, frames.hold(place)
    columns = tuple(replace(number, value=move(number.value), valid=move(number.valid)) for number in numbers)
    masks = (move(line.rows.mask), move(line.sorted(all_of(tests))), inside)
    members = Frame((*axes, member), columns, tuple(conjuncts(all_of(masks))))
    groups = Groups(planner, members, axes, may_be_empty=True, sums=sums)
    args = e.columns(column.type for column in columns)
    return line.unsorted(groups.aggregate(replace(call, args=args, filter=None))), groups.frame.guards


def _sorted(planner: Planner, line: Line, column: Column) -> Numeric:
    number = narrow(planner.numeric(column)) if column.type.is_numeric else movable(planner, column)
    return replace(number, value=line.sorted(number.value), valid=line.sorted(number.valid), origin=None)


def _frame_sums(planner: Planner, line: Line, frames: Frames) -> tuple[FrameSums, Callable[[Term], Term]]:
    """Sums over a second copy of the line, and what moves a term onto that."""
    member = Axis(line.axis.name, line.axis.extent)
    move = Substitution({line.axis: member}).term
    return FrameSums(planner, line.frame.axes, (member,), line.axis, frames, conjuncts(move(line.rows.mask))), move


def _taps(call: e.WindowCall, line: Axis, frames: Frames) -> tuple[Axis, Term, Callable[[Term], Term]]:
    """An axis over the cells near each cell, their positions or NaN if off the line, and what moves a term onto it."""
    low, high = np.clip(frames.reach or (1, 0), -line.extent, line.extent).tolist()
    if not 0 <= high - low < _MOST_TAPS:
        raise Declined(f"a moving {call.name} runs in DuckDB unless its frame is at most {_MOST_TAPS} adjacent cells")
    member, padded = Axis("frame", high - low + 1), Axis(line.name, line.extent + high - low)
    tabulable([line, member])
    pad = Substitution({line: Index((padded,), np.clip(padded.table + low, 0, line.extent - 1))})
    unroll = Substitution({padded: Index((line, member), line.table[:, None] + member.table)})

    def move(term: Term) -> Term:
        """By way of a copy: the repeated ends would otherwise be gathered once for each tap."""
        return unroll.term(compact(pad.term(term))) if line in term.axes else term

    places = padded.table + low
    return (
        member,
        unroll.term(constant(np.where((places >= 0) & (places < line.extent), places, np.nan), [padded])),
        move,
    )


def _count(planner: Planner, call: e.WindowCall, line: Line) -> int:
    count = planner.evaluate(call.args[1], ()).labels.values[0].as_py()
    if count is None or (call.name == "nth_value" and count < 1):
        raise Declined(f"{call.name} runs in DuckDB with this count")
    return int(max(-line.axis.extent - 1, min(count, line.axis.extent + 1)))


def _candidates(evaluator: Evaluator, line: Line, call: e.WindowCall) -> Tally:
    """The rows whose value a call may give."""
    known = counted(evaluator, replace(call, args=call.args[:1])) if call.ignore_nulls else []
    mask = all_of([line.rows.mask, *map(line.sorted, known)])
    return line.rows if mask is line.rows.mask else Tally(line.axis, mask)


def _read_at(number: Numeric, line: Line, position: Term) -> Numeric:
    value, valid = (
        looked_up(store(term), [line.axis], position) if line.axis in term.axes else term
        for term in (number.value, number.valid)
    )
    return replace(number, value=value, valid=valid)


def _pick(planner: Planner, evaluator: Evaluator, line: Line, call: e.WindowCall) -> Numeric:
    frames, candidates = frames_of(evaluator, planner, line, call.frame), _candidates(evaluator, line, call)
    if call.name == "nth_value":
        if call.frame.exclude:
            raise Declined("nth_value with EXCLUDE runs in DuckDB")
        ((first, last),) = frames.pieces
        position = candidates.position(plus(candidates.under(first), _count(planner, call, line) - 1))
        found = apply(Op.LE, position, apply(Op.MIN, last, const(line.axis.extent - 1)))
    else:
        sums, move = _frame_sums(planner, line, frames)
        masks = conjuncts(move(candidates.mask))
        position = sums.extreme("min" if call.name == "first_value" else "max", positions(*sums.summed), masks)
        found = TRUE if sums.any(masks) is TRUE else apply(Op.IS_FINITE, position)
    number = _read_at(_sorted(planner, line, evaluator.column(call.args[0])), line, position)
    return replace(number, valid=fit(found if call.ignore_nulls else all_of([found, number.valid])))


def _shift(planner: Planner, evaluator: Evaluator, line: Line, call: e.WindowCall) -> Column:
    column, default = evaluator.column(call.args[0]), evaluator.column(call.args[2])
    distance, axis = _SHIFTS[call.name] * _count(planner, call, line), line.axis
    candidates = _candidates(evaluator, line, call) if distance else Tally(axis, TRUE)
    source = axis.table + distance
    inside = (source >= 0) & (source < axis.extent)
    move = Substitution({axis: index([axis], np.clip(source, 0, axis.extent - 1))})
    is_key = isinstance(column, Labelled) and column.is_key and isinstance(default, Labelled) and not default.axes
    if candidates.mask is TRUE and line.order is None and is_key:
        return _shifted_key(call, column.substitute(move), default, inside, axis)
    near = _sorted(planner, line, column)
    if candidates.mask is TRUE:
        near, found = near.substitute(move), all_of([constant(inside, [axis])])
    else:
        number = plus(candidates.through, distance - 1) if distance > 0 else plus(candidates.before, distance)
        near = _read_at(near, line, candidates.position(number))
        found = all_of([apply(Op.LE, FALSE, number), apply(Op.LT, number, candidates.total)])
    if near.dictionary is not None:
        if not (isinstance(default, Labelled) and default.labels.values.null_count == len(default.labels)):
            raise Declined(f"{call.name} of {call.type.sql} values with a default runs in DuckDB; use coalesce")
        return line.unsorted(replace(near, valid=all_of([found, near.valid])))
    far = _sorted(planner, line, default)
    value, valid = select(found, near.value, far.value), select(found, near.valid, far.valid)
    return line.unsorted(Numeric(call.type, fit(value), fit(valid), hull([near, far])))


def _shifted_key(call: e.WindowCall, moved: Column, default: Column, inside: np.ndarray, line: Axis) -> Labelled:
    assert isinstance(moved, Labelled) and isinstance(default, Labelled)
    axes = tabulable(union([moved.axes, [line]]))
    places = np.where(spread(inside, [line], axes), table_over(moved.at, axes), len(moved.labels))
    filler = default.labels.values.take([int(default.at.table)]).cast(moved.labels.values.type)
    labels = Labels(pa.concat_arrays([moved.labels.values, filler]))
    return Labelled(call.type, labels, index(axes, places), moved.name, default.is_key)
