"""The room that a loop's result has for the rounds that the query reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Demand, Room
from einquery_server.frontend.sql.loops.counters import Rounds
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import conjuncts, either_order
from einquery_server.graph.variables import Environment, Unmet, Variable

HORIZON = 1 << 20  # the rounds that planning looks ahead at
_FIRST_ROOM = 32  # rounds, where the values decide how many there are


@dataclass(frozen=True)
class Kept:
    count: int
    is_full: bool  # the loop is sure to give that many
    rounds: np.ndarray | None = None  # their numbers, if planning knows those
    room: Room | None = None  # if there may be more


def room_for(planner: Planner, name: str, rounds: Rounds, cells: int, is_certain: bool) -> Kept:
    """`cells` is the size of a round. If it `is_certain`, the counters alone end the loop."""
    if _picks_one(rounds) and (rounds.has_parameters or not is_certain):
        return Kept(1, is_full=False)
    last, wanted = rounds.look_ahead(planner.env, HORIZON)
    if not len(wanted):
        raise Declined("the query reads none of its rounds")
    room, most = None, max(1, planner.max_cells // cells)
    if not is_certain:
        planner.assume(offered := Room.of(planner.env, Demand(name, min(most, _FIRST_ROOM), most)))
        room, wanted = offered if offered.size <= len(wanted) else None, wanted[: offered.size]
    planner.require_room(len(wanted) * cells, f"keeping {len(wanted):,} of its rounds")
    if rounds.has_parameters:
        planner.assume(_SameRounds(rounds, wanted, room is None and last is not None, _starts(planner.env, rounds)))
    return Kept(len(wanted), is_certain, wanted, room)


def _picks_one(rounds: Rounds) -> bool:
    values = {counter.value for counter in rounds.counters.values()}
    tests = (sides for part in conjuncts(rounds.wanted) for sides in either_order(part, Op.EQ))
    return any(own in values and values.isdisjoint(other.reads) for own, other in tests)


def _starts(env: Environment, rounds: Rounds) -> list[int]:
    return [int(rounds.values(env, column, np.array(0))) for column in rounds.counters]


@dataclass(frozen=True, eq=False)
class _SameRounds(Variable[None]):
    """The assumption that the first rounds that are read, or all of them, have these numbers and counters."""

    rounds: Rounds
    wanted: np.ndarray
    are_all: bool
    starts: list[int]

    def evaluate(self, env: Environment) -> None:
        last, wanted = self.rounds.look_ahead(env, HORIZON if self.are_all else int(self.wanted[-1]))
        if self.are_all and (last is None or len(wanted) > len(self.wanted)):
            raise Unmet
        if not np.array_equal(wanted[: len(self.wanted)], self.wanted) or _starts(env, self.rounds) != self.starts:
            raise Unmet
