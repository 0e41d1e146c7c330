"""A product of many operands: its order, and its slices if an intermediate would not fit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from einquery_kernels.backend import Precision
from einquery_server.frontend.einsum.equation import invalid
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, cells, union
from einquery_server.graph.complex_numbers import PART
from einquery_server.graph.declined import NoRoom
from einquery_server.graph.inputs import Given
from einquery_server.graph.nodes import Contraction, Gather
from einquery_server.graph.terms import FLOAT32, FLOAT64, INT64, Read, read
from einquery_server.graph.variables import Variable
from einquery_server.passes.paths import FEW_OPERANDS, Path, find_path, numbered, products

Optimize = Literal["auto", "greedy", "optimal"] | list[list[int]]

MOST_SLICES = 1 << 20


@dataclass(frozen=True, eq=False)
class Cut(Variable[np.ndarray]):
    """An axis that is summed in `count` equal parts. As a variable, it is the positions of the part in hand."""

    axis: Axis
    count: int

    @property
    def width(self) -> int:
        return self.axis.extent // self.count


class Slicing(NamedTuple):
    """What it takes to run a network in slices."""

    most_bytes: int  # of an intermediate
    summed: Callable[[Read, Sequence[Cut]], Variable[np.ndarray]]  # over every choice of a part for each cut


class Network:
    """The shapes of a product. It contracts any operands that have them, all in one order."""

    def __init__(
        self, planner: Planner, reads: Sequence[Read], out: Sequence[Axis], optimize: Optimize, slicing: Slicing | None
    ) -> None:
        self._out, self._slicing = tuple(out), slicing
        inputs = [[axis for axis in each.axes if axis.extent > 1 and axis is not PART] for each in reads]
        kept = [axis for axis in out if axis is not PART]
        self._path: Path = ()
        # Inside SQL, a filter may yet narrow an axis, so the order of a few operands is left to the pass.
        if len(reads) > (2 if slicing or optimize != "auto" else FEW_OPERANDS):
            given = _given_path(optimize, len(reads))
            self._path = given or find_path(inputs, kept, planner.check, quick=optimize == "greedy")
        self._steps = [_within_reach(step) for step in products(inputs, kept, self._path)]
        self._largest_end = max(map(cells, (*inputs, kept)))
        self._summed_cells = 0 if self._path else cells(axis for axis in union(inputs) if axis not in kept)
        self._check = planner.check

    @property
    def additions(self) -> int:
        """The most that any one term goes through, which bounds the rounding."""
        return self._summed_cells + sum(cells(every) // cells(kept) for every, kept in self._steps)

    def contract(self, reads: Sequence[Read], dtype: np.dtype, precision: Precision, bound: int = 0) -> Read:
        is_complex = PART in self._out

        def product(operands: Sequence[Read], dtype: np.dtype) -> Read:
            node = Contraction(
                self._out, dtype, tuple(operands), precision, bound, path=self._path, is_complex=is_complex
            )
            return read(node, self._out)

        between = FLOAT32 if dtype.itemsize < 4 else dtype
        if not (self._slicing and (cuts := self._cuts(self._slicing.most_bytes // between.itemsize >> is_complex))):
            return product(reads, dtype)
        for cut in cuts:
            part = Axis(cut.axis.name, cut.width)
            positions = read(Given((part,), INT64, cut), [part])
            reads = [_part_of(each, cut.axis, positions) if cut.axis in each.axes else each for each in reads]
        total = self._slicing.summed(product(reads, between), cuts)
        return read(Given(self._out, INT64 if dtype == INT64 else FLOAT64, total, magnitude=bound), self._out)

    def _cuts(self, most_cells: int) -> list[Cut]:
        """Cut the largest intermediate until it fits, each time along the axis that repeats the least work.

        One that is no larger than an operand or the result is left to blocks.
        """
        counts: dict[Axis, int] = {}

        def size(axes: Sequence[Axis]) -> int:
            return math.prod([axis.extent // counts.get(axis, 1) for axis in axes])

        most_cells = max(most_cells, self._largest_end)
        while size(largest := max((kept for _, kept in self._steps), key=size, default=[])) > most_cells:
            self._check()
            total, through = 0, defaultdict[Axis, int](int)
            for every, _ in self._steps:
                total += (work := size(every))
                for axis in every:
                    through[axis] += work
            factors = {a: _least_factor(size([a])) for a in largest if a not in self._out and size([a]) > 1}
            repeats = {axis: math.log(f - (f - 1) * through[axis] / total, f) for axis, f in factors.items()}
            axis = min(repeats, key=repeats.__getitem__)
            counts[axis] = counts.get(axis, 1) * factors[axis]
            if math.prod(counts.values()) > MOST_SLICES:
                raise NoRoom(f"its intermediates would need over {MOST_SLICES:,} slices to fit in memory")
        return [Cut(axis, count) for axis, count in counts.items()]


def check_path(optimize: Optimize, count: int) -> None:
    try:
        numbered(optimize if isinstance(optimize, list) else [range(count)], count)
    except ValueError as error:
        raise invalid(f"the path is not one for {count} operands: {error}") from None


def _given_path(optimize: Optimize, count: int) -> Path | None:
    """None unless the request settles the order: a step of three or more operands leaves it open."""
    if isinstance(optimize, str) or sum(len(step) - 1 for step in optimize) != count - 1:
        return None
    steps = numbered(optimize, count)
    return tuple((left, right) for left, right in steps) if len(steps) == count - 1 else None


def _within_reach(step: tuple[list[Axis], list[Axis]]) -> tuple[list[Axis], list[Axis]]:
    if cells(step[1]) >> 80:
        raise NoRoom("its order makes an intermediate far larger than any memory")
    return step


def _part_of(source: Read, axis: Axis, positions: Read) -> Read:
    axes = tuple(positions.axes[0] if own is axis else own for own in source.axes)
    return read(Gather(axes, source.node.dtype, source, (axis,), positions), axes)


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if not number % factor), number)
