"""`reduce over k of f(a[k, i], b[k, j])`, tiled as a matrix product is, for functions that are not products.

Operands are compact, shaped (batch, k, i) and (batch, k, j), and followed by a tile's worth of slack: a tile that
hangs over the edge reads whatever lies there, and does not write those results. A thread makes 8 by 4 results.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda import pair_functions
from einquery_kernels.cuda.blocks import PAIRS_THREADS, PAIRS_TILE
from einquery_kernels.cute.arithmetic import BINARY, IDENTITIES, fma
from einquery_kernels.cute.terms import offset_of
from einquery_kernels.cute.trace import Value, entry_of, least, load, loop, store, switch
from einquery_kernels.formula import Op

_ROWS, _COLUMNS = 8, 4


class Launch(NamedTuple):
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


def _accumulated(function: tuple[Op, ...], total: Value, a: Value, b: Value) -> Value:
    reduction, join, *rest = function
    value = BINARY[join](a, b)
    if rest[-1:] == [Op.MUL]:
        return fma(value, value, total)
    if Op.MUL in rest:
        value = value * value
    return BINARY[reduction](total, Float64(cute.math.abs(value) if Op.ABS in rest else value))


def _pairs(launch: Launch, single: bool) -> None:
    element, size = (Float32, 4) if single else (Float64, 8)
    thread, place = cute.arch.thread_idx()[0], partial(offset_of, launch.words, index=cute.arch.block_idx()[0])
    warp, half = thread >> 5, PAIRS_TILE // 2
    row = place(launch.tile_row_terms) + Int64((warp >> 1) * half + ((thread >> 3) & 3))
    column = place(launch.tile_column_terms) + Int64((warp & 1) * half + (thread & 7))
    first = place(launch.split_terms)
    count = Int32(least(launch.span, launch.depth - first))
    layer = place(launch.batch_terms) * launch.depth + first

    def steps(function: tuple[Op, ...], unrolled: int, _: Value, a: Value, b: Value, *totals: Value) -> list[Value]:
        operands = []
        for _ in range(unrolled):
            left = [load("global.nc", a + 4 * m * size, element)[0] for m in range(_ROWS)]
            right = [load("global.nc", b + 8 * n * size, element)[0] for n in range(_COLUMNS)]
            operands.append([(x, y) for x in left for y in right])
            a, b = a + launch.rows * size, b + launch.columns * size
        for both in operands:
            totals = tuple(_accumulated(function, total, *pair) for total, pair in zip(totals, both, strict=True))
        return [a, b, *totals]

    def run(function: tuple[Op, ...]) -> list[Value]:
        state = [launch.a + (layer * launch.rows + row) * size, launch.b + (layer * launch.columns + column) * size]
        state += [Float64(IDENTITIES[function[0]])] * (_ROWS * _COLUMNS)
        if function[:2] == (Op.ADD, Op.SUB):
            state = loop(Int32(0), count & -2, 2, partial(steps, function, 2), state)
            return loop(count & -2, count, 1, partial(steps, function, 1), state)[2:]
        return loop(Int32(0), count, 1, partial(steps, function, 1), state)[2:]

    functions = pair_functions.SINGLE if single else pair_functions.DOUBLE
    cases = {number: partial(run, function) for number, function in enumerate(functions)}
    totals = switch(launch.function, cases, [Float64(0)] * (_ROWS * _COLUMNS))
    out = launch.out + place(launch.out_terms)
    columns = [column + 8 * n for n in range(_COLUMNS)]
    across = [offset_of(launch.words, launch.column_terms, least(j, launch.columns - 1)) for j in columns]
    for m in range(_ROWS):
        start = out + offset_of(launch.words, launch.row_terms, least(row + 4 * m, launch.rows - 1))
        for n, j in enumerate(columns):
            inside = (row + 4 * m < launch.rows) & (j < launch.columns)
            store("global", start + across[n], [totals[m * _COLUMNS + n]], only_if=inside)


def make(single: bool) -> Any:
    return entry_of(lambda *arguments: _pairs(Launch(*arguments), single), PAIRS_THREADS, blocks_per_sm=3)
