"""IN, EXISTS, semi and anti joins whose right side has rows that only a run can tell, as a loop's state has.

The right side is grouped by its keys, and each left row looks its group up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT, BOOLEAN
from einquery_server.frontend.frame import Frame, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.aggregate_rows import aggregate_rows
from einquery_server.frontend.sql.rules.match_rows import outer_rows
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import FALSE, TRUE, apply

_COUNT = e.AggregateCall(BIGINT, (), "count_star")


def look_up_matches(planner: Planner, kind: str, left: Frame, right: Frame, conditions: Sequence[e.Expr]) -> Frame:
    width, tests = len(left.columns), [part for condition in conditions for part in e.conjuncts(condition)]
    for test in tests if kind == "MARK" else ():
        sides = (planner.evaluate(side, (*left.columns, *right.columns)) for side in test.args)
        if getattr(test, "name", "") == "=" and any(side.labels.values.null_count for side in sides):
            raise Declined("a NULL key meets an IN; write it as a SEMI JOIN or an ANTI JOIN")
    groups = aggregate_rows(planner, right, [e.renumber(test.args[1], lambda n: n - width) for test in tests], [_COUNT])
    keys = [e.Ref(test.args[1].type, (), width + number) for number, test in enumerate(tests)]
    own = [replace(test, args=(test.args[0], key)) for test, key in zip(tests, keys, strict=True)]
    joined = outer_rows(planner, "LEFT", left, groups, own)
    found, frame = planner.numeric(joined.columns[-1]).valid, replace(joined, columns=joined.columns[:width])
    if kind == "MARK":
        return replace(frame, columns=(*frame.columns, Numeric(BOOLEAN, found, TRUE, (0, 1))))
    if (passes := found if kind == "SEMI" else apply(Op.NOT, found)) is FALSE:
        raise Declined("no row passes its joins and filters")
    return frame.masked(passes, 0.5)
