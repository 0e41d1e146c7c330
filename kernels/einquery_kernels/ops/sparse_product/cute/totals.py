"""Reduce each run of sorted pairs into its slot, in the order in which `segment_reduce` would.

A thread reduces a run of one piece. The whole warp takes each longer run of its lanes, a piece to a lane.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.search import first_failing, int32_at, int64_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    ballot,
    branch,
    entry_of,
    halves,
    instruction,
    joined,
    least,
    load,
    loop,
    repeat,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.sample.cute.evaluate import by_reduction
from einquery_kernels.ops.sample.sizes import THREADS
from einquery_kernels.ops.segment_reduce.sizes import PIECE
from einquery_kernels.ops.sparse_product.cute.sort import owner_of

_UPPER_LEVELS = 5  # above the two that a warp takes at once. Together they cover 2^31 pairs


class TotalArguments(NamedTuple):
    row_pairs: Value  # each row's first pair
    row_slots: Value
    hints: Value
    runs: Value  # each one's first pair
    row_runs: Value
    keys: Value
    out_rows: Value  # 0 if they and the columns are written already
    out_columns: Value
    terms: Value  # 0 if there is no total
    out_totals: Value
    count: Value
    rows: Value
    slots: Value
    reduction: Value


def _find_first_run(given: TotalArguments, row: Value) -> None:
    pair = Int64(int32_at(given.row_pairs, row))
    run = first_failing(Int32(0), Int32(pair), lambda run: int64_at(given.runs, run) < pair)
    store("global", given.row_runs + Int64(row) * 4, [run])


def _total(given: TotalArguments, start: Value, stop: Value, combine: Callable[..., Value], empty: Value) -> Value:
    lane = cute.arch.thread_idx()[0] & 31

    def piece(first: Value, end: Value) -> Value:
        def take(at: Value, total: Value) -> list[Value]:
            pair = int32_at(given.keys, Int64(at) * 2)
            return [combine(total, load("global.nc", given.terms + Int64(pair) * 8, Float64)[0])]

        return loop(first, least(first + PIECE, end), 1, take, [empty])[0]

    def long_run(lanes: Value, result: Value) -> tuple[Value, list[Value]]:
        source = 31 - instruction("clz.b32", Int32, lanes)
        low, high = (Int32(cute.arch.shuffle_sync(edge, source)) for edge in (start, stop))

        def stretch(first: Value, *levels: Value) -> list[Value]:
            own = halves(piece(first + lane * PIECE, high))

            def take(other: Value, total: Value) -> list[Value]:
                words = [cute.arch.shuffle_sync(word, other) for word in own]
                return [combine(total, joined(words[0], words[1], Float64))]

            done, carried, updated = (first - low) // (32 * PIECE) + 1, loop(Int32(0), 32, 1, take, [empty])[0], []
            for number, level in enumerate(levels):
                level = combine(level, carried)
                is_full = ((done & (PIECE ** (number + 1) - 1)) == 0) | (high - first <= 32 * PIECE)
                carried = select(is_full, level, empty)
                updated.append(level if number == len(levels) - 1 else select(is_full, empty, level))
            return updated

        total = loop(low, high, 32 * PIECE, stretch, [empty] * _UPPER_LEVELS)[-1]
        lanes = lanes ^ (Int32(1) << source)
        return lanes != 0, [lanes, select(lane == source, total, result)]

    is_long = stop - start > PIECE
    short = piece(start, select(is_long, start, stop))
    state = [ballot(is_long), short]
    return branch(state[0] != 0, lambda: repeat(long_run, state), lambda: state, state)[1]


def _fill(given: TotalArguments, wanted: Value) -> None:
    slot, is_inside = least(wanted, given.slots - 1), wanted < given.slots
    row = owner_of(given.row_slots, given.hints, slot)
    run = int32_at(given.row_runs, row) + (slot - int32_at(given.row_slots, row))
    is_filled = is_inside & (run < int32_at(given.row_runs, row + 1))

    def cell() -> list[Value]:
        start, stop = (Int32(int64_at(given.runs, least(run + n, given.count - 1))) for n in range(2))
        return [start, select(run + 1 < given.count, stop, given.count), int32_at(given.keys + 4, Int64(start) * 2)]

    start, stop, column = branch(is_filled, cell, lambda: [Int32(0), Int32(0), Int32(-1)], [slot] * 3)

    def put(plane: Value, value: Value) -> None:
        store("global", plane + Int64(slot) * 8, [Float64(value)], only_if=is_inside)

    def put_total() -> None:
        (total,) = by_reduction(given.reduction, lambda *how: [_total(given, start, stop, *how)], [Float64(0)])
        put(given.out_totals, select(is_filled, total, 0.0))

    def put_cell() -> None:
        put(given.out_rows, row)
        put(given.out_columns, column)

    when(given.out_rows != 0, put_cell)
    when(given.terms != 0, put_total)


def make(fills: bool) -> Any:
    assert PIECE == 32, "the pieces of a warp's lanes must make one piece of the next level"

    def kernel(*arguments: Value) -> None:
        given, thread = TotalArguments(*arguments), Int32(thread_number(THREADS))
        if fills:
            _fill(given, thread)
        else:
            when(thread <= given.rows, lambda: _find_first_run(given, thread))

    return entry_of(kernel, THREADS)
