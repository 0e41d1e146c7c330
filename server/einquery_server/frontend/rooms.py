"""Room for a result whose size only a run can tell, as that of a join on a threshold.

A plan has a fixed room. A run that needs more notes how much, and the statement is planned and run again.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from einquery_server.graph.declined import NoRoom
from einquery_server.graph.nodes import Stored
from einquery_server.graph.variables import Environment, Unmet, Variable

ROOMS: Variable[dict[Hashable, int]] = Variable()  # those that a statement's runs have shown to be needed

_WASTEFUL = 64  # a room this many times its result is given up


class Outgrown(Exception):
    """A result needs more room than its plan has. The next plan will have enough."""


class Demand(NamedTuple):
    """A result, as the plans of one statement know it."""

    name: Hashable
    least: int
    most: int


@dataclass(frozen=True, eq=False)
class Room(Variable[None]):
    """The assumption that a result should have this much room."""

    demand: Demand
    size: int

    @classmethod
    def of(cls, env: Environment, demand: Demand) -> Room:
        return cls(demand, min(env[ROOMS].get(demand.name, demand.least), demand.most))

    def evaluate(self, env: Environment) -> None:
        if Room.of(env, self.demand).size != self.size:
            raise Unmet

    def note(self, env: Environment, count: int, may_shrink: bool) -> None:
        """Raises Outgrown, or NoRoom if no plan could hold so many."""
        if count > self.demand.most:
            raise NoRoom(f"{count:,} pairs pass its threshold, which is more than memory allows")
        if count > self.size or (may_shrink and _WASTEFUL * count < self.size):
            env[ROOMS][self.demand.name] = max(self.demand.least, 1 << (count + count // 4).bit_length())
        if count > self.size:
            raise Outgrown


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Counted(Stored):
    """As a frame's guard: the size of a result, which trips only if it is more than the room."""

    room: Room
