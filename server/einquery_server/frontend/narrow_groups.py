"""Run-time filters on an aggregate's groups, and on the members of each.

Grouping by `month(time)` splits an axis in two, so a filter on `time` is a mask over both. Each run still works out
which groups have a row, and which members of each pass, and the aggregate reads through windows of those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.frontend import narrow
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, cells, intern
from einquery_server.graph.host_terms import Passing, is_host_term, varies
from einquery_server.graph.inputs import Given, Input
from einquery_server.graph.nodes import Gather
from einquery_server.graph.terms import BOOL, INT64, Read, Term, all_of, map_reads, read, select
from einquery_server.graph.variables import Environment, Unmet, Variable


def any_passing(masks: Sequence[Term], kept: Sequence[Axis]) -> Term | None:
    """Which groups have a row, if each run can work that out on the host. The groups can then be a slice too."""
    condition = all_of(masks)
    own = tuple(axis for axis in kept if axis in condition.axes)
    if not (own and is_host_term(condition) and varies(condition)):
        return None
    passing = _passing(condition, own)
    return read(intern((Given, id(passing)), Given(tuple(Axis(a.name, a.extent) for a in own), BOOL, passing)), own)


def _passing(condition: Term, axes: tuple[Axis, ...]) -> Passing:
    return intern((Passing, id(condition), *map(id, axes)), Passing(condition, axes))


def reads_chunks(terms: Sequence[Term]) -> bool:
    return any(isinstance(r.node, Input) and not r.node.cells.is_known for term in terms for r in term.reads)


@dataclass(frozen=True, eq=False)
class _Places(Variable[np.ndarray]):
    """For each position of an axis that is kept, which of the window's it is."""

    kept: narrow.Kept
    extent: int

    def evaluate(self, env: Environment) -> np.ndarray:
        places = np.zeros(self.extent, np.int64)
        places[env[self.kept]] = np.arange(len(env[self.kept]))
        return places


class PassingGroups(narrow.Narrowing):
    """A window of the groups that have a row. A result's own window would not do: a small result gets none."""

    def __init__(self, planner: Planner, masks: Sequence[Term], kept: Sequence[Axis], summed: Sequence[Axis]) -> None:
        given = [mask for mask in masks if is_host_term(mask)]
        own = [mask for mask in given if set(mask.axes) <= set(kept)]
        exists = any_passing([mask for mask in given if mask not in own and set(mask.axes) & set(kept)], kept)
        super().__init__(planner, [*own, exists] if exists else own, kept, cells((*kept, *summed)), roomy=True)

    def restored(self, result: Term, otherwise: Term) -> Term:
        """A result over the windows, for every group."""
        for axis, onto in self._onto.items():
            part = self.slices[axis]
            places = intern(
                (_Places, id(part.kept)), Given((Axis(axis.name, axis.extent),), INT64, _Places(part.kept, axis.extent))
            )
            result = select(all_of(part.masks), _gathered(result, onto, read(places, [axis])), otherwise)
        return result


@dataclass(frozen=True, eq=False)
class _Members(Variable[np.ndarray]):
    """For each group, the positions of the members that pass, and then of others."""

    passing: Passing
    least: int  # the range that the largest group's count must lie in
    most: int

    def evaluate(self, env: Environment) -> np.ndarray:
        count = env[self.passing].sum(1).max()
        if count > self.most or 0 < count < self.least:
            raise Unmet
        return np.argsort(~env[self.passing], axis=1, kind="stable")[:, : self.most]


@dataclass(frozen=True, eq=False)
class _MembersPassing(Variable[np.ndarray]):
    members: _Members

    def evaluate(self, env: Environment) -> np.ndarray:
        return np.take_along_axis(env[self.members.passing], env[self.members], 1)


def narrow_members(
    planner: Planner, term: Term, masks: Sequence[Term], kept: Sequence[Axis], summed: Sequence[Axis]
) -> tuple[Term, tuple[Term, ...], tuple[Axis, ...]]:
    """The term, its masks and the summed axes, with a window of its own for each group if that saves enough."""
    for mask in (mask for mask in masks if len(mask.axes) == 2 and is_host_term(mask) and varies(mask)):
        group, member = mask.axes
        own = [other for other in masks if set(other.axes) == {group, member} and is_host_term(other)]
        passing = _passing(all_of(own), (group, member))
        if group not in kept or member not in summed:
            continue
        cheap = narrow.cheap_positions(cells((*kept, *summed)) / member.extent)
        capacity = max(narrow.rounded_up(int(planner.env[passing].sum(1).max()), roomy=True), cheap, 1)
        if 2 * capacity > member.extent:
            continue
        least = capacity // 4 if capacity > 4 * cheap else 0
        planner.assume(members := intern((_Members, id(passing), capacity), _Members(passing, least, capacity)))
        axes = Axis(group.name, group.extent), Axis(member.name, capacity)
        positions = intern((Given, id(members)), Given(axes, INT64, members))
        filled = intern((_MembersPassing, id(members)), Given(axes, BOOL, _MembersPassing(members)))
        onto = intern((Axis, id(member), id(positions)), Axis(member.name, positions.axes[1].extent))
        at, over = read(positions, (group, onto)), tuple(onto if axis is member else axis for axis in summed)
        others = (_gathered(other, member, at) for other in masks if other not in own)
        return _gathered(term, member, at), (*others, read(filled, (group, onto))), over
    return term, tuple(masks), tuple(summed)


def _gathered(term: Term, member: Axis, positions: Read) -> Term:
    def gathered(source: Read) -> Term:
        if member not in source.axes:
            return source
        at = source.axes.index(member)
        axes = tuple(dict.fromkeys((*source.axes[:at], *positions.axes, *source.axes[at + 1 :])))
        node = Gather(axes, source.node.dtype, source, (member,), positions)
        return read(intern((Gather, id(source), id(positions)), node), axes)

    return map_reads(term, gathered)
