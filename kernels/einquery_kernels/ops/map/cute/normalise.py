"""Softmax, and RMS and layer norms, over rows that stay in registers. Each rounds just as its formula would.

A block is (threads of a row, rows), and in a cluster each block has a run of the row's columns. A thread takes pairs of
neighbouring columns, with its row's threads interleaved. Past the end it reads the last row or pair, and writes none.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute import arithmetic
from einquery_kernels.cuda.cute.arithmetic import tree
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    instruction,
    least,
    load,
    ptx,
    select,
    shared_base,
    store,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.interpreter.cute import cluster
from einquery_kernels.ops.interpreter.opcodes import EXCHANGE_BYTES
from einquery_kernels.ops.map.normal_forms import Flag

_ONCE = "global.nc.L1::no_allocate"  # leaves the cache to the gains and the biases
_PREFETCH_CELLS = 16


class NormArguments(NamedTuple):
    words: Value  # the terms of a row's offset in `x`
    x: Value
    gain: Value
    bias: Value
    out: Value
    rows: Value
    columns: Value
    ahead: Value  # the distance to the row that is fetched into L2 meanwhile
    flags: Value
    mean_divisor: Value
    square_divisor: Value
    epsilon: Value


class _Row:
    """A thread's share of one row."""

    def __init__(self, launch: NormArguments, element: Any, cells: int, clustered: bool) -> None:
        self.launch, self.element, self.clustered = launch, element, clustered
        (lane, local_row, _), (lanes, block_rows, _) = cute.arch.thread_idx(), cute.arch.block_dim()
        team, first = cute.arch.block_idx()[0], Int32(0)
        if clustered:
            team, first = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster() * lanes * cells
        self.number = Int64(team) * Int64(block_rows) + Int64(local_row)
        self.pairs = [first + 2 * lane + lanes * n for n in range(0, cells, 2)]
        self.own_run = first + lane * cells
        self.is_whole = first + lanes * cells <= launch.columns

    def has(self, flag: Flag) -> Value:
        return (self.launch.flags & int(flag)) != 0

    def maybe(self, flag: Flag, change: Callable[[], Values], cells: Values) -> list[Value]:
        return branch(self.has(flag), change, lambda: cells, cells)

    def read(self, space: str, start: Value, element: Any) -> list[Value]:
        columns = [least(column, self.launch.columns - 2) for column in self.pairs]
        return [cell for column in columns for cell in load(space, _at(start, column, element), element, 2)]

    def inputs(self) -> list[Value]:
        launch = self.launch

        def start(number: Value) -> Value:
            return launch.x + offset_of(launch.words, Int32(0), least(number, launch.rows - 1))

        cells = self.read(_ONCE, start(self.number), self.element)
        # float32 has so much arithmetic to a byte that memory would stand idle. With fewer cells it does not pay.
        if self.element is Float32 and len(cells) >= _PREFETCH_CELLS:
            later = start(self.number + Int64(launch.ahead))
            for first in range(0, len(cells), _PREFETCH_CELLS):
                column = least(self.own_run + first, launch.columns - 1)
                ptx("prefetch.global.L2 [$0];", [], _at(later, column, self.element), pure=False)
        return cells

    def combined(self, op: Op, own: Value, fold: int) -> Value:
        if self.clustered:
            return cluster.across_cluster(op, own, _cluster_area(), Int32(fold), Int32(0))
        return cluster.across_block(op, own)

    def total(self, op: Op, cells: Values, fold: int) -> Value:
        """Of the cells or, for MUL, of their squares."""

        def ragged() -> list[Value]:
            inside = [select(self.pairs[n // 2] < self.launch.columns, cell, 0.0) for n, cell in enumerate(cells)]
            return [arithmetic.fold(op, inside)]

        (own,) = branch(self.is_whole, lambda: [arithmetic.fold(op, cells)], ragged, cells[:1])
        return self.combined(Op.ADD, own, fold)

    def softmax(self) -> list[Value]:
        x = self.inputs()
        if self.element is Float64:
            peak = self.combined(Op.MAX, arithmetic.fold(Op.MAX, x), 0)
            cells = [a - peak for a in x]
        else:
            peak = self.combined(Op.MAX, Float64(tree(partial(_binary, "max.NaN.f32"), x)), 0)
            cells = branch(
                self.has(Flag.ROUNDS_INNER),
                lambda: [Float64(a - Float32(peak)) for a in x],
                lambda: [Float64(a) - peak for a in x],
                [peak] * len(x),
            )
        mild = arithmetic.are_mild(cells)
        weights = branch(
            mild, lambda: list(map(arithmetic.mild_exp, cells)), lambda: list(map(arithmetic.exp, cells)), cells
        )
        total = self.total(Op.ADD, weights, 1)  # NaN, or from 1 to the number of columns

        def quickly() -> list[Value]:
            inverse = arithmetic.reciprocal(total)
            return [arithmetic.quotient(weight, total, inverse, zeros=False) for weight in weights]

        return branch(mild, quickly, lambda: arithmetic.divided(weights, total), weights)

    def norm(self) -> list[Value]:
        launch, x = self.launch, list(map(Float64, self.inputs()))

        def centred() -> list[Value]:
            mean = self.total(Op.ADD, x, 0) / launch.mean_divisor
            return [a - mean for a in x]

        cells = self.maybe(Flag.CENTRED, centred, x)
        (squares,) = branch(
            self.has(Flag.ROUNDS_INNER),
            lambda: [self.total(Op.ADD, [_rounded(a * a) for a in cells], 1)],
            lambda: [self.total(Op.MUL, cells, 1)],
            cells[:1],
        )
        scale = cute.math.sqrt(squares / launch.square_divisor + launch.epsilon)
        gained = partial(self.with_vector, partial(_binary, "mul.rn.f64"), launch.gain, Flag.NARROW_GAIN)
        cells = self.maybe(Flag.GAIN_FIRST, partial(gained, cells), cells)
        cells = self.maybe(Flag.ROUNDS_GAINED, lambda: list(map(_rounded, cells)), cells)
        cells = arithmetic.divided(cells, scale)
        cells = self.maybe(Flag.GAIN_LAST, partial(gained, cells), cells)
        return self.maybe(
            Flag.BIASED, partial(self.with_vector, operator.add, launch.bias, Flag.NARROW_BIAS, cells), cells
        )

    def with_vector(self, combine: Callable[..., Value], start: Value, narrow: Flag, cells: Values) -> list[Value]:
        def of(element: Any) -> list[Value]:
            return [combine(a, Float64(b)) for a, b in zip(cells, self.read("global.nc", start, element), strict=True)]

        return branch(self.has(narrow), partial(of, Float32), partial(of, Float64), cells)

    def write(self, cells: Values) -> None:
        launch = self.launch
        end = select(self.number < launch.rows, launch.columns, 0)

        def of(element: Any) -> None:
            start = launch.out + self.number * Int64(launch.columns) * (element.width // 8)
            for n, column in enumerate(self.pairs):
                pair = list(map(element, cells[2 * n : 2 * n + 2]))
                store("global", _at(start, column, element), pair, only_if=column < end)

        branch(self.has(Flag.NARROW_RESULT), partial(of, Float32), partial(of, Float64), [])


def _binary(name: str, a: Value, b: Value) -> Value:
    return instruction(name, type(a), a, b)


def _rounded(a: Value) -> Value:
    return Float64(Float32(a))


def _at(start: Value, column: Value, element: Any) -> Value:
    return instruction("mad.wide.s32", Int64, column, Int32(element.width // 8), start)


def _cluster_area() -> Value:
    return shared_base() + EXCHANGE_BYTES


def make(kind: str, element: str, cells: int, clustered: bool, threads: int) -> Any:
    """`threads` run on each multiprocessor, which sets the limit on registers."""

    def run(*arguments: Value) -> None:
        row = _Row(NormArguments(*arguments), Float32 if element == "float32" else Float64, cells, clustered)
        if clustered:
            cluster.prepare(_cluster_area())
        row.write(getattr(row, kind)())

    return cluster.entry_of_rows(run, threads, clustered)
