"""One round of a reduction over segments: each piece of a row is reduced in order, by one thread for each column.

With several neighbouring columns, a thread computes its piece's terms itself, and a warp reads whole rows of the dense
operand. Otherwise a warp first computes a tile of entries side by side, which keeps its reads together however short or
uneven the rows are, and leaves the terms in shared memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.search import int32_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    entry_of,
    least,
    load,
    loop,
    select,
    shared_base,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.sample.cute.evaluate import evaluator, folded, identity_of
from einquery_kernels.ops.sample.sizes import CELLS, THREADS
from einquery_kernels.ops.segment_reduce.sizes import LANE_CELLS, TILE_BYTES


class PieceArguments(NamedTuple):
    out: Value
    partials: Value  # of the unfinished pieces, each with all its columns
    starts: Value
    targets: Value  # 0 where each piece is the row of its number
    tiles: Value  # the first piece and the first entry of each
    threads: Value
    columns: Value
    trailing: Value  # those of the columns that follow the rows in the result
    rows: Value
    reduction: Value


def _writer(given: PieceArguments, column: Value) -> Callable[[Value, Value], None]:
    def behind_other_planes() -> list[Value]:
        return [column + column // given.trailing * (given.rows - 1) * given.trailing]

    (start,) = branch(column < given.trailing, lambda: [column], behind_other_planes, [column])

    def write(target: Value, total: Value) -> None:
        finished = given.out + (start + Int64(target) * given.trailing) * 8
        unfinished = given.partials + (column + Int64(-1 - target) * given.columns) * 8
        store("global", select(target < 0, unfinished, finished), [total])

    return write


def _piece(given: PieceArguments, piece: Value) -> list[Value]:
    """Its first entry, the end of its entries, and its target."""
    bounds = [int32_at(given.starts, piece + n) for n in range(2)]
    return [*bounds, *branch(given.targets != 0, lambda: [int32_at(given.targets, piece)], lambda: [piece], [piece])]


def _split(number: Value, columns: Value) -> list[Value]:
    """A number's quotient, as an Int32, and its column."""
    quotient = branch(columns == 1, lambda: [number], lambda: [number // columns], [number])[0]
    return [Int32(quotient), number - quotient * columns]


def _by_columns(given: PieceArguments, plain: bool, cells: int, formula: Values, thread: Value) -> None:
    piece, column = _split(thread, given.columns)
    (start, stop, target), evaluate = _piece(given, piece), evaluator(plain, formula, column)

    def take(first: Value, total: Value) -> list[Value]:
        entries = [least(first + n, stop - 1) for n in range(cells)]
        return [folded(given.reduction, total, evaluate(entries, entries), [first + n < stop for n in range(cells)])]

    _writer(given, column)(target, loop(start, stop, cells, take, [identity_of(given.reduction)])[0])


def _by_tiles(given: PieceArguments, plain: bool, cells: int, formula: Values, thread: Value) -> None:
    (tile, column), lane = _split(thread >> 5, given.columns), Int32(thread) & 31
    (first, start), (end, stop) = (load("global.nc", given.tiles + Int64(tile + n) * 8, Int32, 2) for n in range(2))
    terms = shared_base() + (cute.arch.thread_idx()[0] >> 5) * TILE_BYTES
    evaluate, write = evaluator(plain, formula, column, THREADS // 32 * TILE_BYTES), _writer(given, column)
    own = _piece(given, least(first + lane, end - 1))  # asked for now, so that it is here when the terms are

    def place(entry: Value) -> Value:
        return terms + (entry - start + ((entry - start) >> 4)) * 8

    def compute(base: Value) -> None:
        wanted = [base + lane + 32 * n for n in range(cells)]
        entries = [least(entry, stop - 1) for entry in wanted]
        for entry, value in zip(wanted, evaluate(entries, entries), strict=True):
            store("shared", place(entry), [value])

    def reduce(piece: Value, low: Value, high: Value, target: Value) -> list[Value]:
        def take(at: Value, total: Value) -> list[Value]:
            values = [load("shared", place(least(at + n, high - 1)), Float64)[0] for n in range(CELLS)]
            return [folded(given.reduction, total, values, [at + n < high for n in range(CELLS)])]

        following = branch(piece + 32 < end, lambda: _piece(given, piece + 32), lambda: own, own)
        write(target, loop(low, high, CELLS, take, [identity_of(given.reduction)])[0])
        return following

    assert LANE_CELLS % cells == 0
    loop(start, stop, 32 * cells, compute)
    cute.arch.sync_warp()
    loop(first + lane, end, 32, reduce, own)


def make(plain: bool, tiled: bool) -> Any:
    """The entries in flight for each thread, and the blocks for each multiprocessor, were quickest on an H100."""
    cells, blocks = (CELLS, 6) if not plain else (LANE_CELLS, 6) if tiled else (CELLS, 12)

    def kernel(*arguments: Value) -> None:
        count, thread = len(PieceArguments._fields), thread_number(THREADS)
        given, body = PieceArguments(*arguments[:count]), _by_tiles if tiled else _by_columns
        when(thread < given.threads, lambda: body(given, plain, cells, arguments[count:], thread))

    return entry_of(kernel, THREADS, blocks)
