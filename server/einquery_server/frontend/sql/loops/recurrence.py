"""Lower a recursive CTE to a recurrence: a first state, and terms that give each state from the one before."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.frame import Frame, Lowered
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.loops.arms import stack_arms
from einquery_server.frontend.sql.loops.keys import Keys, Misaligned, StateGrid
from einquery_server.frontend.sql.loops.state import Round, State
from einquery_server.frontend.sql.lower import Inputs, Lowering
from einquery_server.graph.declined import Declined, LeftToDuckDB
from einquery_server.tensor.load import Role


@dataclass(frozen=True)
class Recurrence:
    state: State
    round: Round
    first: Frame
    duckdb_seconds: tuple[float, float]  # for the first rows, and for each round


def lower_recursion(
    planner: Planner, inputs: Inputs, block: r.Block, recursion: r.Recursion, roles: Sequence[Role]
) -> Recurrence:
    """`roles` are those of its columns."""
    if not any(isinstance(part, r.Scan | r.Input) or _is_a_range(part) for part in recursion.walk()):
        raise LeftToDuckDB("a recursion over one row runs in DuckDB")
    if block.volatile:
        raise Declined("it is volatile or sampled, so each round may differ")
    try:
        return _recurrence(planner, inputs, block, recursion, roles)
    except Declined:
        if not (recursion.distinct and len(recursion.keys) == len(block.names)):
            raise
        with contextlib.suppress(Declined):  # with a counter no round repeats another's rows, so UNION is UNION ALL
            counted = _recurrence(planner, inputs, block, replace(recursion, keys=(), distinct=False), roles)
            if counted.state.counters:
                return counted
        raise


def _recurrence(
    planner: Planner, inputs: Inputs, block: r.Block, recursion: r.Recursion, roles: Sequence[Role]
) -> Recurrence:
    keys = Keys(recursion, block.names)
    base, seconds = _first_rows(planner, inputs, recursion.inputs[0])

    # DuckDB orders a round's joins without knowing how many rows it has, which costs most where they join themselves.
    reads = sum(isinstance(part, r.Named) and part.name == recursion.name for part in recursion.walk()) or 1

    def over(grid: StateGrid, first: Frame) -> Recurrence:
        state = State(planner, recursion, grid, first, list(filter(keys.passes_on, range(len(block.names)))))
        while True:
            named = {recursion.recurring if table else recursion.name: state.frame(table) for table in state.tables}
            try:
                rows, each = _lower(planner, inputs, recursion.inputs[1], named)
                round_ = state.round(rows)
            except Declined:
                if state.tighten():
                    continue
                raise
            if not state.widen(round_):
                return Recurrence(state, round_, first, (seconds, each * reads**2))

    *likely, last = keys.grids(planner, base, roles, lambda leaf: _lower(planner, inputs, leaf, {})[0])
    for grid in likely:
        try:
            return over(*grid())
        except Misaligned:
            continue
    return over(*last())


def _is_a_range(relation: r.Relation) -> bool:
    return isinstance(relation, r.Range) and len(relation.values) > 1


def _first_rows(planner: Planner, inputs: Inputs, relation: r.Relation) -> tuple[Frame, float]:
    """DuckDB computes them if kernels cannot."""
    try:
        return _lower(planner, inputs, relation, {})
    except Declined:
        with contextlib.suppress(Declined):
            return inputs.rows(relation), 0
        raise


def _lower(planner: Planner, inputs: Inputs, relation: r.Relation, named: dict[str, Frame]) -> tuple[Frame, float]:
    """All of a relation, or nothing: DuckDB can have no part in a round."""
    reasons: list[Declined] = []
    lowering = Lowering(planner, inputs, reasons.append, named, stack_arms if named else None)
    if not isinstance(lowered := lowering.lower(relation, {}), Lowered):
        raise Declined(f"in its {'rounds' if named else 'first rows'}, {reasons[0]}")
    return lowered.frame, lowering.duckdb_seconds
