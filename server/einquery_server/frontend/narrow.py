"""A filter whose mask each run works out is still a slice: the axis is read through a window of the positions kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.frontend.given import Compared
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, content, intern
from einquery_server.graph.inputs import Given
from einquery_server.graph.terms import BOOL, INT64, Read, Term, read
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

    def __init__(
        self, planner: Planner, masks: Sequence[Term], axes: Sequence[Axis], cells: float, roomy: bool = False
    ) -> None:
        """`cells` is the size of the work that has these axes. A `roomy` window serves more lengths."""
        self.slices: dict[Axis, Slice] = {}
        self._onto: dict[Axis, Axis] = {}
        own = {axis: tuple(mask for mask in masks if mask.axes == (axis,) and _is_given(mask)) for axis in axes}
        found = {axis: _kept(masks) for axis, masks in own.items() if masks and not axis.compressed}
        for axis in sorted(found, key=lambda axis: len(planner.env[found[axis]]) / axis.extent):
            window, filled = _window(planner, found[axis], axis, cells / axis.extent, roomy)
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


def _window(
    planner: Planner, kept: Kept, axis: Axis, cells_each: float, roomy: bool
) -> tuple[Window | None, Given | None]:
    """One plan has one window for the same positions, so that its nodes can be shared."""
    if kept not in planner.windows:
        count, cheap = max(len(planner.env[kept]), 1), cheap_positions(cells_each)
        capacity = max(rounded_up(count, roomy), cheap)
        if 2 * capacity > axis.extent:
            if 8 * cheap < axis.extent:  # far fewer would be worth a window
                planner.assume(_Counted(kept, axis.extent // 8, axis.extent))
            return None, None
        counted = _Counted(kept, capacity // (2 + 2 * roomy) if capacity > 2 * cheap else 0, capacity)
        planner.assume(counted)
        own = (Axis(axis.name, capacity),)
        planner.windows[kept] = Window(own, INT64, _Positions(counted, axis.extent)), Given(own, BOOL, _Filled(counted))
    return planner.windows[kept]


def cheap_positions(cells_each: float) -> int:
    return int(_CHEAP / cells_each)


def rounded_up(count: int, roomy: bool) -> int:
    """A window's capacity.

    >>> [rounded_up(count, False) for count in (1, 28, 365)], [rounded_up(count, True) for count in (1, 28, 365)]
    ([1, 28, 384], [2, 40, 512])
    """
    count += (1 + count // 4) * roomy
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step
