"""Radix selection in long rows. Each of a row's two searches learns one more byte of its key from a pass of counting.

Here a key is unsigned, and fills the top of 64 bits. Counts are integers, so the order of atomics does not show.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    entry_of,
    least,
    load,
    loop,
    ptx,
    select,
    shared_base,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.nth_least.cute.rows import Rows, key_at, value_of
from einquery_kernels.ops.nth_least.sizes import DIGITS, THREADS

_SIGN = -(1 << 63)
_LOADS = 8  # in flight for each thread


class Searches(NamedTuple):
    states: Value  # for each search: the bytes of its key that are known, and how many cells lie below those
    counts: Value  # for each search and digit
    known_bytes: Value
    segments: Value  # of a row, one for each block
    span: Value

    @property
    def shift(self) -> Value:
        """Of the digit that this pass counts."""
        return Int64(56 - 8 * self.known_bytes)


def _count(rows: Rows, searches: Searches, word: Any) -> None:
    thread, block, size = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0]), word.width // 8
    row, first = block // searches.segments, block % searches.segments * searches.span
    start, cells = rows.start(row) + first * size, Int32(least(searches.span, rows.length - first))
    prefixes = [load("global.nc", searches.states + (2 * row + n) * 16, Int64)[0] for n in range(2)]
    known, differ = Int64(-DIGITS) << searches.shift, prefixes[0] != prefixes[1]

    def tally(counter: Value) -> None:
        ptx("red.shared.add.u32 [$0], 1;", [], shared_base() + 4 * counter, pure=False)

    def batch(base: Value) -> None:
        places = [base + n * THREADS for n in range(_LOADS)]
        keys = [key_at(start + Int64(least(place, cells - 1)) * size, word) for place in places]
        for place, signed in zip(places, keys, strict=True):
            key = (Int64(signed) << 64 - word.width) ^ _SIGN
            ours, other = (key & known == prefix for prefix in prefixes)
            digit = Int32(key >> searches.shift) & (DIGITS - 1)
            when((place < cells) & (ours | other), partial(tally, digit + select(ours, Int32(0), DIGITS)))

    def publish(search: int) -> None:
        (count,) = load("shared", shared_base() + 4 * (thread + select(differ, Int32(search * DIGITS), 0)), Int32)
        total = searches.counts + ((2 * row + search) * DIGITS + Int64(thread)) * 8
        when(count != 0, lambda: ptx("red.global.add.u64 [$0], $1;", [], total, Int64(count), pure=False))

    store("shared", shared_base() + 8 * thread, [Int64(0)])
    cute.arch.sync_threads()
    loop(thread, cells, _LOADS * THREADS, batch)
    cute.arch.sync_threads()
    for search in range(2):
        publish(search)


def _choose(rows: Rows, searches: Searches, search: Value) -> None:
    """One thread finds the digit at which a search's running count passes its rank, and clears the counts."""
    state, counts = searches.states + search * 16, searches.counts + search * (8 * DIGITS)
    prefix, below = load("global", state, Int64, 2)
    rank = rows.rank(search >> 1, search & 1)

    def some(first: Value, running: Value, digit: Value, below: Value) -> Values:
        addresses = [counts + Int64(first) * 8 + 16 * n for n in range(_LOADS)]
        for count in [count for address in addresses for count in load("global", address, Int64, 2)]:
            running = running + count
            digit, below = select(running <= rank, digit + 1, digit), select(running <= rank, running, below)
        for address in addresses:
            store("global", address, [Int64(0)] * 2)
        return running, digit, below

    _, digit, below = loop(Int32(0), DIGITS, 2 * _LOADS, some, [below, Int64(0), below])
    prefix = prefix | (digit << searches.shift)
    store("global", state, [prefix, below])

    def finish(word: Any) -> None:
        store("global", rows.out + search * 8, [value_of(word((prefix ^ _SIGN) >> 64 - word.width))])

    when(searches.known_bytes + 1 == rows.size, lambda: rows.by_word(finish))


def make(stage: str) -> Any:
    def kernel(*arguments: Value) -> None:
        rows, searches = Rows(*arguments[:-5]), Searches(*arguments[-5:])
        if stage == "count":
            rows.by_word(partial(_count, rows, searches))
        else:
            search = thread_number(THREADS)
            when(search < 2 * rows.count, lambda: _choose(rows, searches, search))

    return entry_of(kernel, THREADS, blocks_per_sm=4)
