"""Where each row's frame lies in its line, and sums over those frames."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from einquery_kernels.formula import Op, Reduction
from einquery_kernels.ops.ranges.kinds import EMPTY_RANGES, RangeKind
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.lines import Line, plus
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import Axis, cells
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.ordering import ranges
from einquery_server.graph.positions import positions
from einquery_server.graph.terms import (
    EXACT_IN_FLOAT64,
    FALSE,
    TRUE,
    Const,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    select,
)

_COMBINING = {"sum": Op.ADD, "min": Op.MIN, "max": Op.MAX, "product": Op.MUL}


class Frames(NamedTuple):
    pieces: tuple[tuple[Term, Term], ...]  # first and last positions, which may lie off the line. EXCLUDE makes several
    has_own_row: bool
    reach: tuple[int, int] | None  # if planning knows them, the least and the greatest distance from a row to a member

    def hold(self, position: Term) -> Term:
        inside = (all_of([apply(Op.LE, first, position), apply(Op.LE, position, last)]) for first, last in self.pieces)
        return functools.reduce(functools.partial(apply, Op.OR), inside)


def frames_of(evaluator: Evaluator, planner: Planner, line: Line, frame: e.WindowFrame) -> Frames:
    own, reach = positions(line.axis), None
    if frame.unit == "RANGE" and (frame.start[0] or frame.end[0]):
        first, last, reach = _by_labels(planner, line, frame)
    else:
        before, after = (_distance(evaluator, line, *edge) for edge in (frame.start, frame.end))
        tally = line.rows if frame.unit == "ROWS" else line.groups

        def edge(distance: Term | None, unbounded: Term, peer: Term, following: bool) -> Term:
            if distance is None or distance is FALSE:
                return unbounded if distance is None else own if frame.unit == "ROWS" else peer
            number = apply(Op.ADD, plus(tally.through, following - 1), distance)
            return plus(tally.position(number), -following)

        first = edge(before, FALSE, line.first_peer, False)
        last = edge(after, const(line.axis.extent - 1), line.last_peer, True)
        if tally.mask is TRUE and isinstance(before, Const) and isinstance(after, Const):
            reach = int(before.value), int(after.value)
    has_own_row = frame.start[1] != "FOLLOWING" and frame.end[1] != "PRECEDING"
    if not frame.exclude:
        return Frames(((first, last),), has_own_row, reach)
    low, high = (own, own) if frame.exclude == "EXCLUDE CURRENT ROW" else (line.first_peer, line.last_peer)
    pieces = [(first, apply(Op.MIN, last, plus(low, -1))), (apply(Op.MAX, first, plus(high, 1)), last)]
    if keeps_own := frame.exclude == "EXCLUDE TIES":
        pieces.append((apply(Op.MAX, first, own), apply(Op.MIN, last, own)))
    return Frames(tuple(pieces), has_own_row and keeps_own, reach)


def _distance(evaluator: Evaluator, line: Line, offset: e.Expr | None, edge: str) -> Term | None:
    """From a row to one end of its frame, in rows or in groups. None if that end is unbounded."""
    if offset is None:
        return FALSE if edge == "CURRENT ROW" else None
    number = narrow(evaluator.numeric(offset))
    if number.valid is not TRUE or number.bounds[0] < 0:
        raise Declined("a window runs in DuckDB if an offset of its frame may be NULL or negative")
    return line.sorted(apply(Op.MUL, number.value, const(-1 if edge == "PRECEDING" else 1)))


def _by_labels(planner: Planner, line: Line, frame: e.WindowFrame) -> tuple[Term, Term, tuple[int, int] | None]:
    """DuckDB says from the line's labels where a RANGE starts and ends."""
    if not line.keys or any(e.refs(offset) for offset, _ in (frame.start, frame.end) if offset):
        raise Declined("a RANGE frame runs in DuckDB unless its offsets are constants, along a key of the grid")
    start, end = ((offset and planner.with_values(offset), edge) for offset, edge in (frame.start, frame.end))
    first, last = planner.scratch.frames(replace(frame, start=start, end=end, exclude=""), line.keys, planner.timezone)
    filled, own = first <= last, line.axis.table
    reach = (int((first - own)[filled].min()), int((last - own)[filled].max())) if filled.any() else None
    return constant(first, [line.axis]), constant(last, [line.axis]), reach


@dataclass(frozen=True)
class FrameSums(Sums):
    """Over each row's frame. The one summed axis is a second copy of the line."""

    line: Axis
    frames: Frames
    present: Sequence[Term]  # the masks that say which members are rows

    def any(self, masks: Sequence[Term]) -> Term:
        if self.frames.has_own_row and set(conjuncts(all_of(masks))) <= set(self.present):
            return TRUE
        return apply(Op.LT, FALSE, self.count(masks))

    def split(self, masks: Sequence[Term]) -> tuple[list[Term], list[Term]]:
        return [], conjuncts(all_of(masks))

    def product(self, term: Term, masks: Sequence[Term]) -> Term:
        return self._reduced("product", term, masks)

    def comoment(self, x: Term, y: Term, masks: Sequence[Term]) -> Term:
        """The sum of products about the frame's own means."""
        (piece,) = self.frames.pieces
        return ranges("comoment", (all_of(masks), x, y), self.summed[0], self.line, *piece)

    def _aggregate(
        self, op: Reduction, term: Term, masks: Sequence[Term], magnitude: int | None = None, written: bool = True
    ) -> Term:
        if (magnitude or 0) * cells(self.summed) > EXACT_IN_FLOAT64:
            raise Declined("its running or moving sum of integers might pass 2^53; cast the values to DOUBLE")
        return self._reduced(op, term, masks)

    def _reduced(self, kind: RangeKind, term: Term, masks: Sequence[Term]) -> Term:
        passes = all_of(masks)
        filled = passes if term is TRUE and kind == "sum" else select(passes, term, const(EMPTY_RANGES[kind][0]))
        parts: list[Term] = [ranges(kind, [filled], self.summed[0], self.line, *piece) for piece in self.frames.pieces]
        return functools.reduce(functools.partial(apply, _COMBINING[kind]), parts)
