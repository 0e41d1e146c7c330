"""`reduce over k of f(a[k, i], b[k, j])`, tiled as a matrix product is, for functions that are not products.

Operands are compact, shaped (batch, k, i) and (batch, k, j). Each thread carries one row or column of the tile into
shared memory, a chunk of k ahead of the arithmetic, and makes 8 by 4 results. A tile that hangs over the edge repeats
the last row or column, and does not write those results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES, fma
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    entry_of,
    instruction,
    least,
    load,
    loop,
    ptx,
    select,
    shared_base,
    store,
    switch,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.reduce import pair_functions
from einquery_kernels.ops.reduce.cute import widening
from einquery_kernels.ops.reduce.sizes import PAIRS_CHUNK, PAIRS_THREADS, PAIRS_TILE

_ROWS, _COLUMNS = 8, 4
_CELLS = _ROWS * _COLUMNS
_HALF = PAIRS_TILE // 2  # a warp's rows, and its columns

Function = tuple[Op, ...]
Step = Callable[[Value, Value, Value], Value]  # from a total and two operands to the new total


class PairsArguments(NamedTuple):
    words: Value
    a: Value
    b: Value
    out: Value
    function: Value
    rows: Value
    columns: Value
    depth: Value
    span: Value  # of k, for one block
    # Where terms are, in the words. These are indexed by the block:
    tile_row_terms: Value
    tile_column_terms: Value
    split_terms: Value
    batch_terms: Value
    out_terms: Value
    # And these give the output's bytes for a row, and for a column:
    row_terms: Value
    column_terms: Value


def _accumulated(function: Function, total: Value, a: Value, b: Value) -> Value:
    reduction, join, *rest = function
    value = BINARY[join](a, b)
    if rest[-1:] == [Op.MUL]:
        return fma(value, value, total)
    if Op.MUL in rest:
        value = value * value
    return BINARY[reduction](total, Float64(cute.math.abs(value) if Op.ABS in rest else value))


def _in_any_thread(flag: Value) -> Value:
    """Also a barrier for the block."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, 0, p; selp.b32 $0, 1, 0, p; }"
    return ptx(text, [Int32], flag, pure=False)[0] != 0


class _Tile:
    """One thread's part in a block."""

    def __init__(self, launch: PairsArguments, element: Any) -> None:
        self.launch, self.element, self.size = launch, element, element.width // 8
        self.place = partial(offset_of, launch.words, index=cute.arch.block_idx()[0])
        thread = cute.arch.thread_idx()[0]
        first_row, first_column = Int32(self.place(launch.tile_row_terms)), Int32(self.place(launch.tile_column_terms))
        down, across = (thread >> 6) * _HALF, (thread >> 5 & 1) * _HALF
        self.row, self.column = first_row + down + (thread >> 3 & 3), first_column + across + (thread & 7)
        self.left = shared_base() + down * self.size + (thread >> 3 & 3) * 16
        self.right = shared_base() + (PAIRS_TILE + across) * self.size + (thread & 7) * 16

        first = self.place(launch.split_terms)
        self.count = Int32(least(launch.span, launch.depth - first))
        is_column, own = thread >= PAIRS_TILE, thread & (PAIRS_TILE - 1)
        self.pitch = Int32(select(is_column, launch.columns, launch.rows))
        line = least(select(is_column, first_column, first_row) + own, self.pitch - 1)
        cell = (self.place(launch.batch_terms) * launch.depth + first) * Int64(self.pitch) + Int64(line)
        self.source = select(is_column, launch.b, launch.a) + cell * self.size
        # A thread's rows are 4 apart and its columns 8. In shared memory they are neighbours, 16 bytes at a time.
        lanes, run = select(is_column, Int32(8), 4), 16 // self.size
        number = select(is_column, (own & (_HALF - 1)) >> 3, (own & (_HALF - 1)) >> 2)
        slot = (thread & -_HALF) + (number // run * lanes + (own & (lanes - 1))) * run + number % run
        self.target = shared_base() + slot * self.size

    def sweep(self, steps: Sequence[Step], identity: float) -> list[Value]:
        """Whether this thread carried a float32 that `widening` cannot take, and then its totals. Each has a step."""
        line_bytes = PAIRS_THREADS * self.size

        def line(at: Value, *totals: Value) -> Values:
            operands = product(self._read(self.left + at, _ROWS, 4), self._read(self.right + at, _COLUMNS, 8))
            return [step(total, *pair) for step, total, pair in zip(steps, totals, operands, strict=True)]

        def chunk(start: Value, unfit: Value, *state: Value) -> Values:
            stage = (start & PAIRS_CHUNK) * line_bytes  # one of two
            for k, value in enumerate(state[_CELLS:]):
                store("shared", self.target + stage + k * line_bytes, [value])
                if self.element is Float32:
                    unfit = select(widening.is_unfit(value), 1, unfit)
            cute.arch.sync_threads()
            coming, count = self._fetch(start + PAIRS_CHUNK), least(self.count - start, Int32(PAIRS_CHUNK))
            totals = loop(stage, stage + count * line_bytes, line_bytes, line, state[:_CELLS])
            return [unfit, *totals, *coming]

        state = [Int32(0), *[Float64(identity)] * _CELLS, *self._fetch(Int32(0))]
        return loop(Int32(0), self.count, PAIRS_CHUNK, chunk, state)[: 1 + _CELLS]

    def write(self, totals: Values) -> None:
        launch, out = self.launch, self.launch.out + self.place(self.launch.out_terms)
        columns = [Int64(self.column + 8 * n) for n in range(_COLUMNS)]
        across = [offset_of(launch.words, launch.column_terms, least(j, launch.columns - 1)) for j in columns]
        for m in range(_ROWS):
            row = Int64(self.row + 4 * m)
            start = out + offset_of(launch.words, launch.row_terms, least(row, launch.rows - 1))
            for n, j in enumerate(columns):
                inside = (row < launch.rows) & (j < launch.columns)
                store("global", start + across[n], [totals[m * _COLUMNS + n]], only_if=inside)

    def _fetch(self, start: Value) -> list[Value]:
        """A chunk of this thread's row or column. Past the block's end it repeats the last cell."""
        cells = [least(start + k, self.count - 1) * self.pitch for k in range(PAIRS_CHUNK)]
        addresses = [instruction("mad.wide.s32", Int64, cell, Int32(self.size), self.source) for cell in cells]
        return [load("global.nc", address, self.element)[0] for address in addresses]

    def _read(self, address: Value, count: int, lanes: int) -> list[Value]:
        run = 16 // self.size
        return [x for n in range(count // run) for x in load("shared", address + n * lanes * 16, self.element, run)]


def _pairs(launch: PairsArguments, single: bool) -> None:
    tile = _Tile(launch, Float32 if single else Float64)

    def plainly(function: Function) -> Values:
        return tile.sweep([partial(_accumulated, function)] * _CELLS, IDENTITIES[function[0]])[1:]

    def shared_out(function: Function) -> Values:
        """Half of the results are converted and half widened by shifts, which keeps both kinds of unit busy."""
        steps = [partial(_accumulated, function), partial(widening.accumulated, function)]
        unfit, *totals = tile.sweep(steps * (_CELLS // 2), 0.0)
        totals[1::2] = [widening.restored(function, total) for total in totals[1::2]]
        return branch(_in_any_thread(unfit), partial(plainly, function), lambda: totals, totals)

    functions, run = (pair_functions.SINGLE, shared_out) if single else (pair_functions.DOUBLE, plainly)
    cases = {number: partial(run, function) for number, function in enumerate(functions)}
    tile.write(switch(launch.function, cases, [Float64(0)] * _CELLS))


def make(single: bool) -> Any:
    return entry_of(
        lambda *given: _pairs(PairsArguments(*given), single), PAIRS_THREADS, blocks_per_sm=3 if single else 4
    )
