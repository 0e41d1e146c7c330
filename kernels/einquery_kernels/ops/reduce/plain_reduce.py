"""Reductions of one array, perhaps under a mask, at the speed of memory. Lists of axes are fastest first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import Axis, Step, cell_count, is_tabled
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import Words, on_device
from einquery_kernels.formula import Formula, Op, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.assembler import COMBINING
from einquery_kernels.ops.interpreter.linker import Card, Source
from einquery_kernels.ops.interpreter.programs import reduction_axes
from einquery_kernels.ops.reduce.sizes import REDUCE_THREADS

_SIGNATURE = "i32 i32 i64 i64 i64 i64 f64 i32 i64 i32" + " i64" * 9 + " i32" * 8
_VARIANTS = {
    (element, inner): Variant(
        f"reduce_{'inner' if inner else 'outer'}_{element}",
        "reduce.cute.plain_reduce",
        _SIGNATURE,
        {"element": element, "inner": inner},
    )
    for element in ("float64", "float32", "float16", "bfloat16", "bool")
    for inner in (True, False)
}
VARIANTS = tuple(_VARIANTS.values())

_X, _MASK, _OUT = 0, -2, -1  # without a mask, the array's steps stand in for it
_WARPS_PER_SM = 256  # several waves, so that the last is a small share
_LEAST_VECTORS = 16  # for each lane, before a run is worth splitting
_LONGEST_SPAN = 1 << 24  # vectors, so that positions in a span fit in 32 bits
_THREADS_PER_SM = 768  # one wave, since each thread of an outer reduction leaves partial results
_LEAST_ROWS = 128  # a thread reads so many in about the time of a launch, which each further level of splits costs


@dataclass(frozen=True, eq=False)
class PlainReducePlan:
    variant: Variant
    words: np.ndarray
    blocks: int
    inputs: tuple[int, ...]  # the array's number, then the mask's
    arguments: tuple[float, ...]
    splits: int
    strides: tuple[int, int]  # between results, and between the partial results of one

    def run(self, device: CudaDevice, inputs: Sequence[View], out: DeviceBuffer) -> None:
        words = on_device(device, self)
        x, mask = address(inputs[self.inputs[0]]), address(inputs[self.inputs[1]]) if len(self.inputs) > 1 else 0
        device.launch(self.variant, self.blocks, 0, words.pointer, x, mask, out.pointer, *self.arguments)


def plan(
    card: Card, reduction: Reduction, formula: Formula, sources: Sequence[Source], kept: int, skews: Sequence[int]
) -> PlainReducePlan | None:
    """`skews` are the inputs' addresses modulo 16. None if the formula or the layout is not plain enough."""
    matched = _match(formula, sources)
    if matched is None:
        return None
    numbers, fill = matched
    dtype = sources[numbers[0]].dtype
    width, skew = 16 // dtype.itemsize, skews[numbers[0]] // dtype.itemsize
    outer, inner, repeats = reduction_axes([sources[number] for number in numbers], kept)
    if repeats > 1 or not inner or (len(numbers) > 1 and (skews[numbers[1]] - skew) % width):
        return None
    if not all(_aligned(axis.steps[_X] - axis.steps[_MASK], width) for axis in outer + inner):
        return None
    aligned = skew == 0 and all(_aligned(axis.steps[_X], width) or _is_run(axis) for axis in outer + inner)
    aligned = aligned and sum(map(_is_run, outer + inner)) == 1
    planner = _Planner(card, dtype, aligned, outer, inner)
    if _is_run(inner[0]):
        planner.along_runs()
    elif not (outer and _is_run(outer[0]) and planner.across_runs()):
        return None
    return planner.finish(numbers, fill, COMBINING[reduction])


def _match(formula: Formula, sources: Sequence[Source]) -> tuple[tuple[int, ...], float] | None:
    """The inputs and the fill of `x` or `SELECT(mask, x, fill)`."""
    op, arguments, immediate = formula[-1]
    if op == Op.INPUT:
        return ((int(immediate),), 0.0) if (sources[int(immediate)].dtype.name, True) in _VARIANTS else None
    if op != Op.SELECT or [formula[n].op for n in arguments] != [Op.INPUT, Op.INPUT, Op.CONSTANT]:
        return None
    mask, x, fill = (formula[n].immediate for n in arguments)
    element = sources[int(x)].dtype.name
    exact = not math.isfinite(fill) or (abs(fill) < 2**24 and fill == int(fill))
    if exact and sources[int(mask)].dtype == np.bool_ and element != "bool" and (element, True) in _VARIANTS:
        return (int(x), int(mask)), fill
    return None


def _aligned(step: Step, width: int) -> bool:
    return not np.any(step % width)


def _is_run(axis: Axis) -> bool:
    return not is_tabled(axis) and axis.steps[_X] == axis.steps[_MASK] == 1


def _by_output(rows: list[Axis]) -> list[Axis]:
    """Bring forward a little of the result's fastest axis, so that its cache lines are filled while they are held."""
    for number, axis in enumerate(rows):
        if number and axis.steps[_OUT] == 1 and not is_tabled(axis):
            near = next((part for part in (16, 8, 12, 10, 4, 6, 5) if axis.extent % part == 0), axis.extent)
            far = Axis(axis.extent // near, tuple(step * near for step in axis.steps))
            return [Axis(near, axis.steps), *rows[:number], far, *rows[number + 1 :]]
    return rows


class _Planner:
    """An item is numbered by its piece of a run, its split of the first reduced axis and of the others, and its row."""

    def __init__(self, card: Card, dtype: np.dtype, aligned: bool, outer: list[Axis], inner: list[Axis]) -> None:
        self.card, self.dtype, self.outer, self.inner = card, dtype, outer, inner
        self.width = 16 // dtype.itemsize
        self.slack = 0 if aligned else self.width - 1
        self.size, self.others = cell_count(outer), inner[1:]
        self.lanes = self.pieces = self.row_splits = self.repeat_splits = 1

    def along_runs(self) -> None:
        self.is_inner, self.run, self.rows = True, self.inner[0], self.outer
        vectors, repeats = self._vectors(), cell_count(self.others)
        self.lanes = min(32, 1 << (max(min(vectors, 8) // 2, vectors // 16, 1).bit_length() - 1))
        wanted = -(-self.card.sm_count * _WARPS_PER_SM * 32 // (self.lanes * self.size))
        wanted = max(1, min(wanted, vectors * repeats // (self.lanes * _LEAST_VECTORS)))
        self.repeat_splits = min(wanted, repeats)
        batch = 4 * self.lanes
        self.span = min(_LONGEST_SPAN, -(-vectors // (wanted // self.repeat_splits * batch)) * batch)
        self.pieces = -(-vectors // self.span)

    def across_runs(self) -> bool:
        self.is_inner, self.run, self.rows = False, self.outer[0], _by_output(self.outer[1:])
        first = self.inner[0]
        if is_tabled(first):
            self.inner = [Axis(1, (0,) * len(first.steps)), *self.inner]
            first, self.others = self.inner[0], self.inner[1:]
        period = self.width // math.gcd(int(first.steps[_X]), self.width)
        if not all(_aligned(axis.steps[_X], self.width) for axis in self.others) or first.extent < 4 * period - 4:
            return False
        self.pieces, repeats = self._vectors(), cell_count(self.others)
        wanted = self.card.sm_count * _THREADS_PER_SM // (self.pieces * cell_count(self.rows))
        wanted = max(1, min(wanted, first.extent * repeats // _LEAST_ROWS))
        self.repeat_splits = min(wanted, repeats)
        self.span = self.row_splits = max(1, wanted // self.repeat_splits // period) * period
        return first.extent // self.row_splits < 2**31

    def finish(self, numbers: tuple[int, ...], fill: float, op: Op) -> PlainReducePlan:
        first = self.inner[0]
        pieces = self.pieces if self.is_inner else 1
        splits = pieces * self.row_splits * self.repeat_splits
        strides = (splits, 1) if self.is_inner else (1, self.size + self.size % 2)  # keeps partial rows aligned
        words = Words()

        def by_item(piece: int = 0, row_split: Step = 0, repeat_split: int = 0, view: int | None = None) -> int:
            scale = strides[0] if view == _OUT else 1
            rows = [(axis.extent, 0 if view is None else axis.steps[view] * scale) for axis in self.rows]
            return words.add_terms(
                [(self.pieces, piece), (self.row_splits, row_split), (self.repeat_splits, repeat_split), *rows]
            )

        terms = (
            by_item(row_split=first.steps[_X], view=_X),
            by_item(row_split=first.steps[_MASK], view=_MASK),
            by_item(int(self.is_inner), strides[1], pieces * self.row_splits * strides[1], _OUT),
            by_item(piece=self.span if self.is_inner else 1),
            by_item(row_split=1),
            by_item(repeat_split=1),
            *(words.add_terms((axis.extent, axis.steps[view]) for axis in self.others) for view in (_X, _MASK)),
        )
        items = self.pieces * self.row_splits * self.repeat_splits * cell_count(self.rows)
        arguments = (
            *(fill, op, items, self.lanes, self.run.extent, self.span, *divmod(first.extent, self.row_splits)),
            *(int(step) for step in (first.steps[_X], first.steps[_MASK], self.run.steps[_OUT])),
            *(cell_count(self.others), self.repeat_splits, *terms),
        )
        blocks = -(-items * self.lanes // REDUCE_THREADS)
        return PlainReducePlan(
            _VARIANTS[self.dtype.name, self.is_inner], words.array(), blocks, numbers, arguments, splits, strides
        )

    def _vectors(self) -> int:
        return -(-(self.run.extent + self.slack) // self.width)
