"""A filter whose mask each run works out is still a slice: the axis is read through a window of the positions kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.parameters.given import Compared
from einquery_server.graph.axes import Axis, cells, content, intern
from einquery_server.graph.host_terms import Passing, is_host_term, varies
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import Gather
from einquery_server.graph.terms import BOOL, INT64, Read, Term, all_of, map_reads, read
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.graph.windows import Window, narrowed

_CHEAP = 1 << 17  # cells; a window may waste so many, and so serve ranges of many lengths


@dataclass(frozen=True, eq=False)
class Kept(Variable[np.ndarray]):
    """The positions along an axis that pass its masks."""

    masks: tuple[tuple[Variable[np.ndarray], np.ndarray | None], ...]  # each with the table that it is read through

    def evaluate(self, env: Environment) -> np.ndarray:
        match self.masks:
            case [(Compared() as mask, None)] if (found := mask.look_up(env)) is not None:
                return found
        first, *others = (env[mask] if table is None else env[mask][table] for mask, table in self.masks)
        for other in others:
            first = first & other
        return first.nonzero()[0]


@dataclass(frozen=True, eq=False)
class _Counted(Variable[int]):
    """How many are kept. A plan is made for a range of counts."""

    kept: Kept
    least: int
    most: int

    def evaluate(self, env: Environment) -> int:
        count = len(env[self.kept])
        if count > self.most or 0 < count < self.least:
            raise Unmet
        return count


@dataclass(frozen=True, eq=False)
class _Positions(Variable[np.ndarray]):
    counted: _Counted
    extent: int

    def evaluate(self, env: Environment) -> np.ndarray:
        """They run on past the last one kept, so that a range stays contiguous."""
        kept, count = env[self.counted.kept], env[self.counted]
        following = np.arange(self.counted.most - count) + (kept[-1] + 1 if count else 0)
        return np.concatenate([kept, np.minimum(following, self.extent - 1)])


@dataclass(frozen=True, eq=False)
class _Filled(Variable[np.ndarray]):
    counted: _Counted

    def evaluate(self, env: Environment) -> np.ndarray:
        return np.arange(self.counted.most) < env[self.counted]


@dataclass(frozen=True)
class Slice:
    """One axis's masks, and the window that takes their place if that saves enough."""

    masks: tuple[Term, ...]
    kept: Kept
    window: Window | None = None
    filled: Given | None = None  # which of the window's positions are wanted


class Narrowing:
    """Called with a term, it gives that over the shorter axes."""

    def __init__(self, planner: Planner, masks: Sequence[Term], axes: Sequence[Axis], cells: float) -> None:
        """`cells` is the size of the work that has these axes."""
        self.slices: dict[Axis, Slice] = {}
        self._onto: dict[Axis, Axis] = {}
        own = {axis: tuple(mask for mask in masks if mask.axes == (axis,) and _is_given(mask)) for axis in axes}
        found = {axis: _kept(masks) for axis, masks in own.items() if masks}
        for axis in sorted(found, key=lambda axis: len(planner.env[found[axis]]) / axis.extent):
            window, filled = _window(planner, found[axis], axis, cells / axis.extent)
            self.slices[axis] = Slice(own[axis], found[axis], window, filled)
            if window:
                self._onto[axis] = intern((Axis, id(axis), id(window)), Axis(axis.name, window.axes[0].extent))
                cells *= self._onto[axis].extent / axis.extent
        self.axes = tuple(self._onto.get(axis, axis) for axis in axes)
        replaced = {mask for axis in self._onto for mask in own[axis]}
        self.masks = (
            *(self(mask) for mask in masks if mask not in replaced),
            *(read(part.filled, [self._onto[axis]]) for axis, part in self.slices.items() if part.filled),
        )

    def __call__(self, term: Term) -> Term:
        for axis, part in self.slices.items():
            if part.window:
                term = narrowed(term, axis, part.window, self._onto[axis])
        return term

    def shortens(self, axes: Sequence[Axis]) -> bool:
        return any(axis in self._onto for axis in axes)


def _is_given(mask: Term) -> bool:
    return isinstance(mask, Read) and isinstance(mask.node, Given) and mask.node.dtype == BOOL and len(mask.at) == 1


def _kept(masks: Sequence[Term]) -> Kept:
    reads = [mask for mask in masks if isinstance(mask, Read)]
    parts = tuple((getattr(r.node, "value"), None if isinstance(r.at[0], Axis) else r.at[0].table) for r in reads)  # noqa: B009
    key = frozenset((id(mask), None if table is None else content(table)) for mask, table in parts)
    return intern((Kept, key), Kept(parts))


def _window(planner: Planner, kept: Kept, axis: Axis, cells_each: float) -> tuple[Window | None, Given | None]:
    """One plan has one window for the same positions, so that its nodes can be shared."""
    if kept not in planner.windows:
        count, cheap = max(len(planner.env[kept]), 1), int(_CHEAP / cells_each)
        capacity = max(_rounded_up(count), cheap)
        if 2 * capacity > axis.extent:
            if 8 * cheap < axis.extent:  # far fewer would be worth a window
                planner.assume(_Counted(kept, axis.extent // 8, axis.extent))
            return None, None
        counted = _Counted(kept, capacity // 2 if capacity > 2 * cheap else 0, capacity)
        planner.assume(counted)
        own = (Axis(axis.name, capacity),)
        planner.windows[kept] = Window(own, INT64, _Positions(counted, axis.extent)), Given(own, BOOL, _Filled(counted))
    return planner.windows[kept]


def _rounded_up(count: int) -> int:
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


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


def narrow_groups(
    planner: Planner, term: Term, masks: Sequence[Term], kept: Sequence[Axis], summed: Sequence[Axis]
) -> tuple[Term, tuple[Term, ...], tuple[Axis, ...]]:
    """Grouping by `month(time)` splits an axis in two. A filter on it then gives each group a window of its own."""
    for mask in (mask for mask in masks if len(mask.axes) == 2 and is_host_term(mask) and varies(mask)):
        group, member = mask.axes
        own = [other for other in masks if set(other.axes) == {group, member} and is_host_term(other)]
        passing = _passing(all_of(own), (group, member))
        if group not in kept or member not in summed:
            continue
        cheap = _CHEAP * member.extent // cells((*kept, *summed))
        capacity = max(_rounded_up(int(planner.env[passing].sum(1).max())), cheap, 1)
        if 2 * capacity > member.extent:
            continue
        least = capacity // 4 if capacity > 4 * cheap else 0
        planner.assume(members := intern((_Members, id(passing), capacity), _Members(passing, least, capacity)))
        axes = Axis(group.name, group.extent), Axis(member.name, capacity)
        positions = intern((Given, id(members)), Given(axes, INT64, members))
        filled = intern((_MembersPassing, id(members)), Given(axes, BOOL, _MembersPassing(members)))
        onto = intern((Axis, id(member), id(positions)), Axis(member.name, positions.axes[1].extent))
        at, over = read(positions, (group, onto)), tuple(onto if axis is member else axis for axis in summed)
        others = (_at_members(other, member, at) for other in masks if other not in own)
        return _at_members(term, member, at), (*others, read(filled, (group, onto))), over
    return term, tuple(masks), tuple(summed)


def _at_members(term: Term, member: Axis, positions: Read) -> Term:
    def gathered(source: Read) -> Term:
        if member not in source.axes:
            return source
        at = source.axes.index(member)
        axes = tuple(dict.fromkeys((*source.axes[:at], *positions.axes, *source.axes[at + 1 :])))
        node = Gather(axes, source.node.dtype, source, (member,), positions)
        return read(intern((Gather, id(source), id(positions)), node), axes)

    return map_reads(term, gathered)
