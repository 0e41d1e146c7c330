"""The first stage of top-k for a large k: a block sorts the best cells of a segment in shared memory.

If the segment does not fit there, the block first counts its cells by one byte after another of their keys, and then of
their positions, until it has a bound that admits enough cells and no more than fit. No two cells have the same key and
position, so such a bound exists, and the order in which threads gather the cells does not show.

Where k cells do not fit in shared memory, `_thin` writes the admitted cells out unsorted, for a shorter sort.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import tree
from einquery_kernels.cuda.cute.elements import by_size
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    branch,
    entry_of,
    greatest,
    least,
    load,
    loop,
    over_warp,
    ptx,
    repeat,
    select,
    shared_base,
    store,
    when,
)
from einquery_kernels.ops.top_k.cute.rank_keys import WORST, wide_key
from einquery_kernels.ops.top_k.sizes import RADIX_COUNTERS_BYTES, RADIX_THREADS

_BINS = 256  # their counts come first in shared memory, then the number of cells gathered, then the entries
_LOADS = 4  # in flight for each thread

Scan = Callable[[Callable[[Value, Value, Value], None]], None]  # calls back with (is a cell, key, position)


class RadixArguments(NamedTuple):
    words: Value
    row_terms: Value
    x: Value
    keys: Value
    positions: Value
    given: Value  # 0, or the positions of compact rows of keys, which `x` then holds
    segments: Value
    span: Value
    length: Value
    kept: Value
    room: Value  # for entries: at least `kept`, and a power of two if they are to be sorted
    position_shift: Value  # that moves the highest position to just under the sign bit
    log_size: Value
    infinity: Value
    sign_flip: Value
    order_flip: Value


def _select_and_sort(launch: RadixArguments) -> None:
    thread, entries = cute.arch.thread_idx()[0], shared_base() + RADIX_COUNTERS_BYTES

    def write(rank: Value) -> None:
        _write(launch, launch.kept, rank, load("shared", entries + rank * 16, Int64, 2))

    loop(thread, launch.room, RADIX_THREADS, lambda rank: store("shared", entries + rank * 16, [Int64(WORST)] * 2))
    cells = _gather(launch, lambda slot, entry: store("shared", entries + slot * 16, entry))
    _sort(entries, launch.room)
    loop(thread, least(launch.kept, cells), RADIX_THREADS, write)


def _thin(launch: RadixArguments) -> None:
    """Spare slots rank after every cell. Merging needs them to differ, so each has a position of its own."""
    write = partial(_write, launch, launch.room)
    _gather(launch, write)
    spare = WORST - (Int64(cute.arch.block_idx()[0]) + 1) * Int64(launch.room)
    first = load("shared", shared_base() + 4 * _BINS, Int32)[0] + cute.arch.thread_idx()[0]
    loop(first, launch.room, RADIX_THREADS, lambda slot: write(slot, [Int64(WORST), spare + Int64(slot)]))


def _write(launch: RadixArguments, pitch: Value, slot: Value, entry: list[Value]) -> None:
    offset = (Int64(cute.arch.block_idx()[0]) * Int64(pitch) + Int64(slot)) * 8
    for target, value in zip((launch.keys, launch.positions), entry, strict=True):
        store("global", target + offset, [value])


def _gather(launch: RadixArguments, put: Callable[[Value, list[Value]], None]) -> Value:
    """Give `put` a slot and an entry for each admitted cell. Returns the number of cells in the block's segment."""
    thread, block = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0])
    row, first = block // launch.segments, block % launch.segments * launch.span
    cells = Int32(least(launch.span, launch.length - first))
    patterns = launch.infinity, launch.sign_flip, launch.order_flip

    def gather(size: int) -> None:
        flat = (row * launch.length + first) * 8
        (offset,) = branch(
            launch.given != 0,
            lambda: [flat],
            lambda: [offset_of(launch.words, launch.row_terms, row) + first * size],
            [flat],
        )
        start = launch.x + offset

        def scan(visit: Callable[[Value, Value, Value], None]) -> None:
            def batch(base: Value) -> None:
                places = [Int64(least(base + n * RADIX_THREADS, cells - 1)) for n in range(_LOADS)]
                keys = [wide_key(start + place * size, size, *patterns) for place in places]
                positions = own = [first + place for place in places]
                if size == 8:
                    sources = [launch.given + flat + place * 8 for place in places]
                    positions = branch(
                        launch.given != 0, lambda: [load("global.nc", at, Int64)[0] for at in sources], lambda: own, own
                    )
                for n in range(_LOADS):
                    visit(base + n * RADIX_THREADS < cells, keys[n], positions[n])

            loop(thread, cells, _LOADS * RADIX_THREADS, batch)

        none = [Int64(0)] * 4
        key_mask, key_bound, mask, bound = branch(cells > launch.room, lambda: _bound(launch, scan), lambda: none, none)

        def admit(is_cell: Value, key: Value, position: Value) -> None:
            seen, early = key & key_mask, (position << launch.position_shift) & mask <= bound
            admitted = is_cell & ((seen < key_bound) | ((seen == key_bound) & early))
            when(admitted, lambda: put(_count(_BINS), [key, position]))

        scan(admit)

    store("shared", shared_base() + 4 * _BINS, [Int32(0)], only_if=thread == 0)
    cute.arch.sync_threads()
    by_size(launch.log_size, gather)
    cute.arch.sync_threads()
    return cells


def _count(counter: Value) -> Value:
    """Add one to a counter, and give what it held."""
    return ptx("atom.shared.add.u32 $0, [$1], 1;", [Int32], shared_base() + 4 * counter, pure=False)[0]


def _bound(launch: RadixArguments, scan: Scan) -> list[Value]:
    """A mask of leading bytes and their greatest admitted value, for the key and then for the shifted position."""
    thread = cute.arch.thread_idx()[0]

    def narrow(number: Value, ahead: Value, *bound: Value) -> tuple[Value, list[Value]]:
        key_mask, key_bound, mask, position_bound = bound
        in_key, shift = number < 8, Int64(56 - 8 * (number & 7))
        sign = select(shift == 56, Int32(_BINS // 2), 0)

        def tally(is_cell: Value, key: Value, position: Value) -> None:
            position = position << launch.position_shift
            undecided = is_cell & (key & key_mask == key_bound) & (position & mask == position_bound)
            when(undecided, lambda: _count(Int32(select(in_key, key, position) >> shift) & (_BINS - 1) ^ sign))

        store("shared", shared_base() + 4 * thread, [Int32(0)], only_if=thread < _BINS)
        cute.arch.sync_threads()
        scan(tally)
        cute.arch.sync_threads()
        digit, before, through = _crossing(launch.kept - ahead)
        cute.arch.sync_threads()
        added = [Int64(_BINS - 1) << shift, Int64(digit ^ sign) << shift]
        extended = [select(in_key, part, 0) for part in added] + [select(in_key, 0, part) for part in added]
        bounds = [old | new for old, new in zip(bound, extended, strict=True)]
        return ahead + through > launch.room, [number + 1, ahead + before, *bounds]

    return repeat(narrow, [Int32(0), Int32(0), *[Int64(0)] * 4])[2:]


def _crossing(wanted: Value) -> list[Value]:
    """The bin in which the running count reaches `wanted`, and that count before and after it. Every warp finds it."""
    lane = cute.arch.thread_idx()[0] & 31
    own = [count for half in range(2) for count in load("shared", shared_base() + lane * 32 + half * 16, Int32, 4)]
    running = list(accumulate(own))
    total = running[-1]
    for distance in (1, 2, 4, 8, 16):
        (below,) = ptx(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", [Int32], total, pure=False)
        total = total + select(lane >= distance, below, 0)
    running = [count + total - running[-1] for count in running]
    return [
        over_warp("add.s32", tree(lambda a, b: a + b, [select(count < wanted, Int32(1), 0) for count in running])),
        over_warp("max.s32", tree(greatest, [select(count < wanted, count, 0) for count in running])),
        over_warp("min.s32", tree(least, [select(count < wanted, (1 << 31) - 1, count) for count in running])),
    ]


def _sort(entries: Value, count: Value) -> None:
    """A bitonic network over a power of two of entries, and at least two."""

    def stage(run: Value, gap: Value) -> tuple[Value, list[Value]]:
        def exchange(pair: Value) -> None:
            low = pair + (pair & -gap)
            places = [entries + low * 16, entries + (low + gap) * 16]
            first, second = (load("shared", place, Int64, 2) for place in places)
            falls = (second[0] < first[0]) | ((second[0] == first[0]) & (second[1] < first[1]))
            for place, entry in zip(places, (second, first), strict=True):
                store("shared", place, entry, only_if=falls ^ (low & run != 0))

        loop(cute.arch.thread_idx()[0], count >> 1, RADIX_THREADS, exchange)
        cute.arch.sync_threads()
        return (gap > 1) | (run < count), [select(gap > 1, run, 2 * run), select(gap > 1, gap >> 1, run)]

    repeat(stage, [Int32(2), Int32(1)])


def make(stage: str) -> Any:
    run = {"radix": _select_and_sort, "thin": _thin}[stage]
    return entry_of(lambda *given: run(RadixArguments(*given)), RADIX_THREADS, blocks_per_sm=3)
