"""A rank that is wanted only up to a bound needs a top-k, and no sort of whole partitions."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT
from einquery_server.frontend.frame import Frame, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Counted, Demand, Room
from einquery_server.frontend.sql.rules.aggregate_rows import window_rows
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.keep_best import keep_best
from einquery_server.graph.axes import cells, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import reduce
from einquery_server.graph.terms import FALSE, FLOAT64, TRUE, all_of, apply, const, read, select

BOUNDED = {"row_number", "rank", "dense_rank"}
_SPARE = 4  # rows beyond the bound, for ties
_GROWTH = 16  # of a room that ties have filled
_WORTH_A_TOP_K = 8  # times as many rows as it keeps


def bounded_ranks(planner: Planner, frame: Frame, call: e.WindowCall, bound: e.Expr) -> Frame:
    """At least the rows whose rank is within the bound, with that rank as a last column."""
    with contextlib.suppress(Declined):
        if call.name == "row_number":
            return keep_best(planner, frame, call.partition, call.window_order, [bound])
        if found := _with_ties(planner, frame, call, bound):
            return found
    return window_rows(planner, frame, [call])


def _with_ties(planner: Planner, frame: Frame, call: e.WindowCall, bound: e.Expr) -> Frame | None:
    """Rank the best few rows. If the last of those is within the bound too, the next plan has room for more."""
    evaluator = Evaluator(planner, frame)
    most = planner.evaluate(bound, ()).labels.values[0].as_py()
    kept = union(evaluator.column(key).axes for key in call.partition)
    score = evaluator.column(call.window_order[0].key) if call.window_order else None
    if not (most and isinstance(score, Numeric) and score.valid is TRUE):
        return None
    room = Room.of(planner.env, Demand(("ties", call, most), most + _SPARE, 1 << 62))
    planner.assume(room)
    if cells(axis for axis in frame.axes if axis not in kept) < _WORTH_A_TOP_K * room.size:
        return None
    best = keep_best(planner, frame, call.partition, call.window_order, [e.Constant(BIGINT, (), room.size)])
    line = best.axes[-1]
    ranked = window_rows(planner, replace(best, columns=best.columns[:-1]), [call])
    if line not in ranked.axes:
        return None
    within = all_of([*ranked.masks, apply(Op.LE, planner.numeric(ranked.columns[-1]).value, const(most))])
    rows = constant(np.append(line.table[1:], _GROWTH * room.size), [line])
    needed = reduce("max", select(within, rows, FALSE), ())
    return replace(ranked, guards=(*ranked.guards, read(Counted((), FLOAT64, needed, room=room), ())))
