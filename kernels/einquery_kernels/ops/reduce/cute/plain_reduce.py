"""Sum, min or max of one array, perhaps under a mask, whose fastest axis has stride 1.

Every load is an aligned 16-byte vector, wherever a run of cells starts; cells outside the run are left out afterwards.
That may read to the end of a buffer's last vector, which allocations include. A mask must be misaligned just as the
array is. Offsets count elements.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int16, Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES, across_lanes, tree
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    entry_of,
    greatest,
    instruction,
    joined,
    least,
    load,
    loop,
    ptx,
    select,
    store,
    switch,
    thread_number,
    when,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.reduce.sizes import REDUCE_THREADS

_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}


class ReduceArguments(NamedTuple):
    words: Value
    x: Value
    mask: Value  # 0 for none
    out: Value
    fill: Value  # stands for a cell that is masked out
    op: Value
    items: Value  # threads, or groups of `lanes`
    lanes: Value
    length: Value  # of a run of cells
    span: Value  # inner: the vectors of a run that one item takes. Outer: the splits of the first reduced axis
    rows: Value  # outer: the fewest positions on that axis that a split has
    longer_splits: Value  # outer: so many have one more
    x_step: Value  # outer: along that axis
    mask_step: Value
    out_step: Value  # outer: along a run
    repeats: Value  # positions on the other reduced axes
    repeat_splits: Value
    # Where terms are, in the words. These are indexed by the item:
    x_terms: Value
    mask_terms: Value
    out_terms: Value
    vector_terms: Value  # its first vector in a run
    split_terms: Value  # outer: its first position on the first reduced axis
    repeat_terms: Value  # its first position on the other reduced axes
    # And these by such a position:
    x_repeat_terms: Value
    mask_repeat_terms: Value


class _Reducer:
    """One element type under one operation, in the narrowest registers that keep it exact."""

    def __init__(self, launch: ReduceArguments, element: str, op: Op, masked: bool) -> None:
        self.launch, self.element, self.masked = launch, element, masked
        self.size = _SIZES[element]
        self.width = 16 // self.size
        self.combine: Callable[[Value, Value], Value]
        if element == "bool":
            self.identity = Int32(op == Op.MIN)
            self.combine = {Op.ADD: operator.add, Op.MIN: operator.and_, Op.MAX: operator.or_}[op]
        elif element == "float64" or op == Op.ADD:
            self.identity, self.combine = Float64(IDENTITIES[op]), BINARY[op]
        else:
            self.identity = Float32(IDENTITIES[op])
            self.combine = partial(instruction, "min.f32" if op == Op.MIN else "max.NaN.f32", Float32)

    def offset(self, terms: Value, index: Value) -> Value:
        return offset_of(self.launch.words, terms, index)

    def starts(self, x_terms: Value, mask_terms: Value, index: Value, x: Value, mask: Value) -> tuple[Value, Value]:
        moved = mask + self.offset(mask_terms, index) if self.masked else mask
        return x + self.offset(x_terms, index) * self.size, moved

    def read(self, x: Value, mask: Value) -> tuple[Values, Values]:
        words = load(f"global.nc.L1::no_allocate.L2::{256 if self.size >= 4 else 128}B", x, Int32, 4)
        if not self.masked:
            return words, ()
        return words, load("global.nc", mask, Int32, max(1, self.width // 4), min(32, 8 * self.width))

    def cells(self, words: Values, flags: Values) -> list[Value]:
        if self.element == "bool":
            return [
                instruction("prmt.b32", Int32, word, Int32(0), Int32(0x4440 + n)) for word in words for n in range(4)
            ]
        if self.element == "float64":
            cells = [joined(words[0], words[1], Float64), joined(words[2], words[3], Float64)]
        elif self.element == "float32":
            cells = [bitcast(word, Float32) for word in words]
        elif self.element == "bfloat16":
            cells = [bitcast(half, Float32) for word in words for half in (word << 16, word & -(1 << 16))]
        else:
            parts = [half for word in words for half in ptx("mov.b32 {$0, $1}, $2;", [Int16, Int16], word)]
            cells = [instruction("cvt.f32.f16", Float32, half) for half in parts]
        if flags:
            fill = type(cells[0])(self.launch.fill)
            cells = [select(((flags[n // 4] >> 8 * (n % 4)) & 0xFF) != 0, cell, fill) for n, cell in enumerate(cells)]
        return [type(self.identity)(cell) for cell in cells]

    def inner(self) -> None:
        """A group of lanes reduces part of each run to one value."""
        launch, width = self.launch, self.width
        thread = thread_number(REDUCE_THREADS)
        lane = Int32(thread) & (launch.lanes - 1)
        number = instruction("shr.u64", Int64, thread, instruction("popc.b32", Int32, launch.lanes - 1))
        item = least(number, launch.items - 1)
        row = self.starts(launch.x_terms, launch.mask_terms, item, launch.x, launch.mask)
        first = self.offset(launch.vector_terms, item)

        def run(repeat: Value, total: Value) -> list[Value]:
            x, mask = self.starts(launch.x_repeat_terms, launch.mask_repeat_terms, repeat, *row)
            skipped = Int64((Int32(x) & 15) >> (self.size.bit_length() - 1))
            x, mask = x + (first * width - skipped) * self.size, mask + first * width - skipped
            begin = Int32(greatest(skipped - first * width, Int64(0)))
            end = Int32(least(launch.length + skipped - first * width, launch.span * width))

            def batch(start: Value, total: Value) -> list[Value]:
                positions = [start + n * width * launch.lanes for n in range(4)]
                clamped = [Int64(least(position, (end - 1) & -width)) for position in positions]
                vectors = [self.read(x + position * self.size, mask + position) for position in clamped]
                for position, vector in zip(positions, vectors, strict=True):
                    total = self.combine(total, self._fold(self.cells(*vector), begin - position, end - position))
                return [total]

            return loop(lane * width, end, 4 * width * launch.lanes, batch, [total])

        (total,) = loop(
            self.offset(launch.repeat_terms, item), launch.repeats, launch.repeat_splits, run, [self.identity]
        )
        total = across_lanes(self.combine, total, launch.lanes)
        target = launch.out + self.offset(launch.out_terms, item) * 8
        store("global", target, [Float64(total)], only_if=(lane == 0) & (number < launch.items))

    def _fold(self, cells: Values, begin: Value, end: Value) -> Value:
        def ragged() -> list[Value]:
            return [
                tree(self.combine, [select((begin <= n) & (end > n), a, self.identity) for n, a in enumerate(cells)])
            ]

        return branch((begin <= 0) & (end >= self.width), lambda: [tree(self.combine, cells)], ragged, cells[:1])[0]

    def outer(self) -> None:
        """A thread reduces one vector's columns. The host picks splits so that all its rows are misaligned alike."""
        launch, width = self.launch, self.width
        item = thread_number(REDUCE_THREADS)

        def work() -> None:
            x, mask = self.starts(launch.x_terms, launch.mask_terms, item, launch.x, launch.mask)
            skipped = Int64((Int32(x) & 15) >> (self.size.bit_length() - 1))
            column = self.offset(launch.vector_terms, item) * width - skipped
            when(column < launch.length, lambda: columns(x + column * self.size, mask + column, column))

        def columns(x_row: Value, mask_row: Value, column: Value) -> None:
            first, depth = self.offset(launch.split_terms, item), 8 if self.size == 8 else 4

            def rows(count: int, _: Value, x: Value, mask: Value, *totals: Value) -> list[Value]:
                vectors = []
                for _ in range(count):
                    vectors.append(self.read(x, mask))
                    x, mask = x + launch.x_step * launch.span * self.size, mask + launch.mask_step * launch.span
                for vector in vectors:
                    totals = tuple(map(self.combine, totals, self.cells(*vector)))
                return [x, mask, *totals]

            count = Int32(launch.rows + Int64(first < launch.longer_splits))

            def run(repeat: Value, *totals: Value) -> list[Value]:
                state = [
                    *self.starts(launch.x_repeat_terms, launch.mask_repeat_terms, repeat, x_row, mask_row),
                    *totals,
                ]
                state = loop(Int32(0), count & -depth, depth, partial(rows, depth), state)
                return loop(count & -depth, count, 1, partial(rows, 1), state)[2:]

            start = self.offset(launch.repeat_terms, item)
            totals = loop(start, launch.repeats, launch.repeat_splits, run, [self.identity] * width)
            self._write(
                launch.out + (self.offset(launch.out_terms, item) + column * launch.out_step) * 8, column, totals
            )

        when(item < launch.items, work)

    def _write(self, target: Value, column: Value, totals: Values) -> None:
        launch, results = self.launch, [Float64(total) for total in totals]

        def pairs() -> None:
            for n in range(0, self.width, 2):
                store("global", target + 8 * n, results[n : n + 2])

        def singles() -> None:
            for n, result in enumerate(results):
                inside = (column + n >= 0) & (column + n < launch.length)
                store("global", target + 8 * n * launch.out_step, [result], only_if=inside)

        whole = (column >= 0) & (column + self.width <= launch.length)
        branch(whole & (launch.out_step == 1) & ((target & 15) == 0), pairs, singles, [])  # type: ignore[arg-type]


def _reduce(launch: ReduceArguments, element: str, inner: bool) -> None:
    def run(op: Op, masked: bool) -> None:
        reducer = _Reducer(launch, element, op, masked)
        return reducer.inner() if inner else reducer.outer()

    masks = (False,) if element == "bool" else (False, True)
    cases = {2 * op + masked: partial(run, op, masked) for op in IDENTITIES for masked in masks}
    switch(2 * launch.op + Int32(launch.mask != 0), cases)


def make(element: str, inner: bool) -> Any:
    return entry_of(
        lambda *arguments: _reduce(ReduceArguments(*arguments), element, inner), REDUCE_THREADS, blocks_per_sm=6
    )
