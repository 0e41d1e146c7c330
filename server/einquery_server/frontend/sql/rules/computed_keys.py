"""Group by a key that kernels compute: `floor(t)`, a rank, or a label that `arg_min` has picked.

The key gets an axis with a bin for each value that it may have, and a mask puts each row in its own bin. A number's
bins come from an estimate of its range, so every run checks that no row falls outside them. If one does, the
statement is planned again without them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.ops.interpreter.reference import ARITHMETIC
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.rooms import Counted, Demand, Room
from einquery_server.frontend.sql.rules.float_functions import is_nan
from einquery_server.frontend.sql.rules.group_rows import group_rows
from einquery_server.frontend.sql.rules.move_columns import moved
from einquery_server.frontend.sql.rules.picked_labels import in_order, with_null
from einquery_server.graph.axes import Axis, cells
from einquery_server.graph.bins import INT32, bin_choice, in_bin
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import anywhere, fit, store
from einquery_server.graph.positions import looked_up
from einquery_server.graph.spans import Span, Spans
from einquery_server.graph.terms import (
    FALSE,
    FLOAT64,
    TRUE,
    Apply,
    Const,
    Read,
    Term,
    all_of,
    apply,
    const,
    is_op,
    read,
    select,
    total,
)
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.host import from_numbers

_MOST_BINS = 1 << 20
_FEW_CELLS = 1 << 20  # a result may always have so many, however few its rows
_GUESSED_BINS = 64, 4096  # the fewest and the most, about zero, for a key whose range is not known
_MOST_FANNED = 16  # bins, where every row is visited for each
_STRAYS = Demand("rows outside the bins", 0, 2)  # once a run has met one, no plan of the statement estimates again
_SPECIALS = -math.inf, math.inf, math.nan


class _TooManyBins(Exception):
    """A key must be grouped by its labels, if planning can learn those."""


class Grouping(NamedTuple):
    frame: Frame
    keys: list[Column]
    kept: tuple[Axis, ...]  # the axes that tell the groups apart
    bins: tuple[Axis, ...] = ()  # those among them that computed keys have added


def reads_values(column: Column) -> bool:
    """Whether a column depends on the values of cells, and not just on keys and arguments."""
    return isinstance(column, Numeric) and (not column.origin or any(map(reads_values, column.origin[1].values())))


def group_by(planner: Planner, frame: Frame, keys: Sequence[Column], in_one_pass: bool) -> Grouping:
    """`in_one_pass` says that the aggregates are sums and extremes, whose work does not grow with the bins."""
    computed = [key for key in keys if reads_values(key)]
    if computed:
        with contextlib.suppress(_TooManyBins):
            return _with_bins(planner, frame, keys, computed, in_one_pass)
    return Grouping(*group_rows(planner, frame, keys))


def without_bins(frame: Frame, bins: Sequence[Axis]) -> Frame:
    """A window's rows, each read from its own bin."""
    for mask in frame.masks if bins else ():
        if (choice := bin_choice(mask)) and (axis := choice[0]) in bins:
            columns = (moved(c, [axis], partial(looked_up, over=[axis], at=choice[1])) for c in frame.columns)
            axes = tuple(other for other in frame.axes if other is not axis)
            masks = tuple(other for other in frame.masks if other is not mask)
            frame = replace(frame, axes=axes, columns=tuple(columns), masks=masks, density=frame.density * axis.extent)
    return frame


def _with_bins(
    planner: Planner, frame: Frame, keys: Sequence[Column], computed: Sequence[Column], in_one_pass: bool
) -> Grouping:
    width, plain = len(frame.columns), [key for key in keys if key not in computed]
    frame, columns, kept = group_rows(planner, replace(frame, columns=(*frame.columns, *computed)), plain)
    frame, pending, bins = replace(frame, columns=frame.columns[:width]), frame.columns[width:], list[Axis]()
    most = max(_FEW_CELLS, int(2 * frame.rows)) // cells(kept)
    most = min(most, _MOST_BINS if in_one_pass else max(_MOST_FANNED, _FEW_CELLS // cells(frame.axes)))
    for number, key in enumerate(pending):
        assert isinstance(key, Numeric)
        if set(key.axes) <= set(kept):
            columns.append(key)
            continue
        room = most // cells(bins)
        frame, code, labels = _coded(planner, frame, key, room, int(room ** (1 / (len(pending) - number))))
        bins.append(Axis(key.name or "bin", len(labels)))
        frame = replace(frame, axes=(*frame.axes, bins[-1])).masked(in_bin(code, bins[-1]), 1 / len(labels))
        columns.append(Labelled(key.type, labels, bins[-1], key.name))
    found = dict(zip([*plain, *computed], columns, strict=True))
    return Grouping(frame, [found[key] for key in keys], (*kept, *bins), tuple(bins))


def _coded(planner: Planner, frame: Frame, key: Numeric, room: int, share: int) -> tuple[Frame, Term, Labels]:
    """The frame with any guard, each row's bin, and the bins' labels. A guess takes a `share` of the `room`."""
    if key.dictionary is not None:
        key = with_null(in_order(planner, key))
        assert key.dictionary is not None
        if len(key.dictionary) > room:
            raise _TooManyBins
        return frame, store(fit(key.value), INT32), key.dictionary
    strays = None
    if key.type.is_exact and key.bounds[1] - key.bounds[0] < min(room, _GUESSED_BINS[0]) and not key.is_wide:
        values = np.arange(key.bounds[0], key.bounds[1] + 1)
        code = apply(Op.ADD, key.value, const(-key.bounds[0]))
    else:
        planner.assume(strays := Room.of(planner.env, _STRAYS))
        if strays.size:
            raise _TooManyBins
        code, values = _estimated(planner, key, room, share)
    if key.valid is not TRUE:
        code, values = select(key.valid, code, const(len(values))), np.append(values, values[0])
    stored = store(fit(code), INT32)
    if strays:
        masks = (mask for mask in frame.masks if set(mask.axes) <= set(stored.axes))
        count = Counted((), FLOAT64, anywhere(all_of([apply(Op.LT, stored, FALSE), *masks])), room=strays)
        frame = replace(frame, guards=(*frame.guards, read(count, ())))
    valid = None if key.valid is TRUE else np.arange(len(values)) < len(values) - 1
    arrow_type = planner.scratch.arrow_type(key.type, planner.timezone)
    return frame, stored, Labels(from_numbers(values.astype(key.type.dtype), valid, arrow_type))


class _Lattice(NamedTuple):
    """A key as a function of a term whose values are whole numbers."""

    whole: Term
    span: Span
    steps: tuple[tuple[Op, float], ...]  # from that term to the key: operations with a constant on their right

    def values(self) -> np.ndarray:
        values = np.arange(self.span.low, self.span.high + 1, dtype=np.float64)
        with np.errstate(all="ignore"):
            for op, operand in self.steps:
                values = values.astype("f4").astype("f8") if op == Op.TO_FLOAT32 else ARITHMETIC[op](values, operand)
        return values + 0.0


def _estimated(planner: Planner, key: Numeric, room: int, share: int) -> tuple[Term, np.ndarray]:
    """Each row's bin, which is -1 if it has none, and the value of each bin."""
    spans = Spans(planner.assume, planner.generic)
    lattices = [] if key.is_wide else [*_lattices(spans, key)]
    if not lattices:
        raise _TooManyBins
    lattice = min(reversed(lattices), key=lambda each: each.span.high - each.span.low)
    low, high, _ = lattice.span
    if is_guess := not high - low < room:
        count = min(share, _GUESSED_BINS[1])
        if count < _GUESSED_BINS[0] or (is_known(key) and math.isfinite(high - low)):
            raise _TooManyBins
        low = max(low, min(-count // 2, high - count))
        lattice = lattice._replace(span=Span(low, min(high, low + count)))
    values = lattice.values()
    fits = key.type.range[0] <= values.min() and values.max() <= key.type.range[1] if key.type.is_exact else True
    is_whole = key.type.is_float or (values == np.rint(values)).all()
    if not (fits and is_whole and np.isfinite(values).all() and len(np.unique(values)) == len(values)):
        raise _TooManyBins
    offset, outside = apply(Op.ADD, lattice.whole, const(-lattice.span.low)), const(-1)
    inside = all_of([apply(Op.LE, FALSE, offset), apply(Op.LT, offset, const(len(values)))])
    if key.type.is_float and (is_guess or not spans.finite):
        special = total([const(len(values)), apply(Op.LT, FALSE, key.value), is_nan(key.value)])
        code = select(inside, offset, select(apply(Op.IS_FINITE, key.value), outside, special))
        return code, np.append(values, _SPECIALS)
    return select(inside, offset, outside), values


def _lattices(spans: Spans, key: Numeric) -> Iterator[_Lattice]:
    """From the key inwards, through arithmetic with constants: `floor(t / 5) * 5` is best counted by fives."""
    term, steps = key.value, list[tuple[Op, float]]()
    while True:
        low, high, whole = spans.of(term)
        if key.type.is_exact and not steps:
            low, high, whole = max(low, key.bounds[0]), min(high, key.bounds[1]), True
        if whole and low <= high and low < 2**48 and high > -(2**48):
            yield _Lattice(term, Span(float(np.floor(low)), float(np.ceil(high))), tuple(reversed(steps)))
        if is_op(term, Op.SELECT) and term.args[0] is apply(Op.IS_FINITE, term.args[1]):  # as `round(x, 1)` ends
            term = term.args[1]
        elif is_op(term, Op.TO_FLOAT32):
            term, steps = term.args[0], [*steps, (Op.TO_FLOAT32, 0)]
        elif found := _with_constant(spans, term):
            term, steps = found[0], [*steps, found[1]]
        else:
            return


def _with_constant(spans: Spans, term: Term) -> tuple[Term, tuple[Op, float]] | None:
    if isinstance(term, Apply) and term.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        for inner, other in (term.args, term.args[::-1])[: 1 + (term.op in (Op.ADD, Op.MUL))]:
            if isinstance(other, Const) or (isinstance(other, Read) and isinstance(other.node, Given) and not other.at):
                return inner, (term.op, spans.of(other).low)
    return None
