"""A block copies a few rows' keys to shared memory. Each warp then halves an interval of keys until it has its rank."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import across_lanes, tree
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    entry_of,
    greatest,
    least,
    load,
    loop,
    over_warp,
    repeat,
    select,
    shared_base,
    store,
    when,
)
from einquery_kernels.ops.nth_least.cute.rows import Rows, key_at, nan_key, value_of
from einquery_kernels.ops.nth_least.sizes import HELD_ROWS, THREADS, WARP_BYTES

_LOADS = 8  # in flight for each thread


def _hold_and_select(rows: Rows, step: Value, pitch: Value, interleaved: Value, word: Any) -> None:
    thread, first_row = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0]) * HELD_ROWS
    size, length, held_bytes = word.width // 8, Int32(rows.length), pitch & -WARP_BYTES
    own = select(interleaved != 0, thread & (HELD_ROWS - 1), thread >> 5)
    source, target = rows.start(least(first_row + Int64(own), rows.count - 1)), shared_base() + own * pitch

    def copy(first: Value) -> None:
        places = [first + 32 * n for n in range(_LOADS)]
        keys = [key_at(source + Int64(least(place, length - 1)) * step, word) for place in places]
        for place, key in zip(places, keys, strict=True):
            padded = select(place < length, key, nan_key(word))
            store("shared", target + place * size, [padded], only_if=place * size < held_bytes)

    loop(select(interleaved != 0, thread // HELD_ROWS, thread & 31), held_bytes // size, 32 * _LOADS, copy)
    cute.arch.sync_threads()
    row, start = first_row + Int64(thread >> 5), shared_base() + (thread >> 5) * pitch

    def scan(visit: Callable[..., Values], state: Values) -> list[Value]:
        def some(address: Value, *state: Value) -> Values:
            return visit(load("shared", address, word, 16 // size), *state)

        return loop(start + (thread & 31) * 16, start + held_bytes, WARP_BYTES, some, state)

    when(row < rows.count, lambda: _select(rows, row, scan, word))


def _count(truths: Values) -> Value:
    return tree(operator.add, [select(truth, Int32(1), 0) for truth in truths])


def _select(rows: Rows, row: Value, scan: Callable[..., list[Value]], word: Any) -> None:
    """The wanted key lies in `[low, high]`. The keys under it number `below`, and with those in it, `through`."""
    nan, bottom = word(nan_key(word)), word(~nan_key(word))
    rank, next_rank = Int32(rows.rank(row, 0)), Int32(rows.rank(row, 1))

    def survey(keys: Values, low: Value, high: Value, numbers: Value) -> Values:
        highest = tree(greatest, [high, *(select(key < nan, key, bottom) for key in keys)])
        return tree(least, [low, *keys]), highest, numbers + _count([key < nan for key in keys])

    def halve(low: Value, high: Value, below: Value, through: Value) -> tuple[Value, Values]:
        middle = (low & high) + ((low ^ high) >> 1)
        (own,) = scan(lambda keys, total: [total + _count([key <= middle for key in keys])], [Int32(0)])
        count = over_warp("add.s32", own)
        falls = rank < count
        low, below = select(falls, low, middle + 1), select(falls, below, count)
        high, through = select(falls, middle, high), select(falls, count, through)
        return (low < high) & (through - below > 1), [low, high, below, through]

    low, high, numbers = scan(survey, [nan, bottom, Int32(0)])
    is_nan = rank >= (numbers := over_warp("add.s32", numbers))
    low, high = (select(is_nan, nan, across_lanes(*pair, 32)) for pair in ((least, low), (greatest, high)))
    low, high, _, through = repeat(halve, [low, high, Int32(0), numbers])

    def bracket(keys: Values, first: Value, second: Value) -> Values:
        inside = tree(least, [first, *(select(key >= low, key, nan) for key in keys)])
        return inside, tree(least, [second, *(select(key > high, key, nan) for key in keys)])

    first, second = (across_lanes(least, key, 32) for key in scan(bracket, [nan, nan]))
    pair = [value_of(first), value_of(select(next_rank < through, first, second))]
    store("global", rows.out + row * 16, pair, only_if=cute.arch.thread_idx()[0] & 31 == 0)


def make() -> Any:
    def kernel(*arguments: Value) -> None:
        rows = Rows(*arguments[:-3])
        rows.by_word(partial(_hold_and_select, rows, *arguments[-3:]))

    return entry_of(kernel, THREADS, blocks_per_sm=4)
