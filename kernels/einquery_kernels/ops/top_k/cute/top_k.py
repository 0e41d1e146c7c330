"""Top-k in two stages: a warp keeps the best of a segment in order, then neighbouring lists are merged.

The lists of a row lie `min(k, span)` apart, where `span` is the number of cells that each stands for. Among equal keys
the lowest position comes first.

For a large k the first stage is `radix_select` instead. In a long row, `_pick` finds it fewer cells to work on.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import tree
from einquery_kernels.cuda.cute.elements import by_size
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    ballot,
    branch,
    entry_of,
    greatest,
    instruction,
    least,
    load,
    loop,
    over_warp,
    repeat,
    select,
    shared_base,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.top_k.cute.rank_keys import WORST, keying, top_bits, wide_key, word_of
from einquery_kernels.ops.top_k.sizes import TOP_K_THREADS

_LOADS = 16  # in flight for each lane
_TEETH_AT_ONCE = 4


def _select(
    words: Value,
    row_terms: Value,
    x: Value,
    keys: Value,
    positions: Value,
    items: Value,
    segments: Value,
    span: Value,
    length: Value,
    kept: Value,
    log_size: Value,
    infinity: Value,
    sign_flip: Value,
    order_flip: Value,
) -> None:
    thread = cute.arch.thread_idx()[0]
    item, lane = thread_number(TOP_K_THREADS) >> 5, thread & 31
    best = shared_base() + (thread >> 5) * kept * 16  # pairs of a key and a position

    def scan(size: int) -> None:
        word, key_of = word_of(size), keying(size, infinity, sign_flip, order_flip)
        first = item % segments * span
        start = x + offset_of(words, row_terms, item // segments) + first * size
        cells = Int32(least(span, length - first))

        def read(position: Value) -> Value:
            address = instruction("mad.wide.s32", Int64, least(position, cells - 1), Int32(size), start)
            return top_bits(address, size)

        def offer(base: Value, pending: Value, count: Value, worst: Value) -> tuple[Value, list[Value]]:
            """The 32 cells of the first pending load, in order."""
            position = base + 32 * _lowest_bit(pending)
            key = key_of(read(position + lane))

            def wanted(count: Value, worst: Value) -> Value:
                return ballot(((key < worst) | (count < kept)) & (position + lane < cells))

            def take(lanes: Value, count: Value, worst: Value) -> tuple[Value, list[Value]]:
                source = _lowest_bit(lanes)
                _insert(best, kept, count, Int64(cute.arch.shuffle_sync(key, source)), first + Int64(position + source))
                count = least(count + 1, kept)
                worst = word(load("shared", best + (count - 1) * 16, Int64)[0])
                lanes = lanes & (lanes - 1) & wanted(count, worst)
                return lanes != 0, [lanes, count, worst]

            state = [wanted(count, worst), count, worst]
            _, count, worst = branch(state[0] != 0, lambda: repeat(take, state), lambda: state, state)
            pending = pending & (pending - 1)
            return pending != 0, [pending, count, worst]

        def batch(base: Value, count: Value, worst: Value) -> list[Value]:
            loaded = [read(base + 32 * n + lane) for n in range(_LOADS)]
            hits = tree(
                lambda a, b: a | b, [select(key_of(bits) < worst, Int32(1 << n), 0) for n, bits in enumerate(loaded)]
            )
            pending = over_warp("or.b32", hits)
            state = [select(count < kept, (1 << _LOADS) - 1, pending), count, worst]
            return branch(state[0] != 0, lambda: repeat(partial(offer, base), state), lambda: state, state)[1:]

        count, _ = loop(Int32(0), cells, 32 * _LOADS, batch, [Int32(0), word(0)])

        def write(rank: Value) -> None:
            for target, value in zip((keys, positions), load("shared", best + rank * 16, Int64, 2), strict=True):
                store("global", target + (item * Int64(kept) + Int64(rank)) * 8, [value])

        loop(lane, count, 32, write)

    when(item < items, lambda: by_size(log_size, scan))


def _pick(
    words: Value,
    row_terms: Value,
    x: Value,
    keys: Value,
    positions: Value,
    items: Value,
    per_row: Value,
    combs: Value,
    length: Value,
    chosen: Value,
    teeth: Value,
    log_size: Value,
    *patterns: Value,
) -> None:
    """A comb is the cells of a row that lie `combs` apart. A thread writes the best cell of one comb.

    If `chosen` points to positions, it writes one of the `teeth` cells of such a position's comb instead. A tooth past
    the end of the row ranks after every cell.
    """
    item = thread_number(TOP_K_THREADS)

    def scan(size: int) -> None:
        start = x + offset_of(words, row_terms, item // per_row)

        def tooth() -> list[Value]:
            first = load("global.nc", chosen + item // teeth * 8, Int64)[0] % combs + item % teeth * combs
            return [first, least(first + 1, length)]

        def better(stop: Value, base: Value, key: Value, best: Value) -> list[Value]:
            places = [select(base + n * combs < stop, base + n * combs, base) for n in range(_TEETH_AT_ONCE)]
            rivals = [wide_key(start + place * size, size, *patterns) for place in places]
            for place, rival in zip(places, rivals, strict=True):
                key, best = least(rival, key), select(rival < key, place, best)
            return [key, best]

        comb = [item % per_row, length]
        first, stop = branch(chosen != 0, tooth, lambda: comb, comb)
        found = loop(first, stop, _TEETH_AT_ONCE * combs, partial(better, stop), [Int64(WORST), first])
        for target, value in zip((keys, positions), found, strict=True):
            store("global", target + item * 8, [value])

    when(item < items, lambda: by_size(log_size, scan))


def _lowest_bit(bits: Value) -> Value:
    return instruction("popc.b32", Int32, (bits & -bits) - 1)


def _insert(best: Value, kept: Value, count: Value, key: Value, position: Value) -> None:
    """Into a sorted list of `count`, after its equals. The warp moves 32 entries at a time, from the end."""
    lane = cute.arch.thread_idx()[0] & 31

    def move(top: Value) -> tuple[Value, list[Value]]:
        rank = top - lane
        (here,) = load("shared", best + greatest(rank, Int32(0)) * 16, Int64)
        before = load("shared", best + greatest(rank - 1, Int32(0)) * 16, Int64, 2)
        shifts = (rank > 0) & (key < before[0])
        cute.arch.sync_warp()
        entry = [select(shifts, before[0], key), select(shifts, before[1], position)]
        store("shared", best + rank * 16, entry, only_if=(rank >= 0) & ((rank == count) | (key < here)))
        cute.arch.sync_warp()
        return ballot(shifts) == -1, [top - 32]

    repeat(move, [least(count, kept - 1)])


def _merge(
    keys: Value,
    positions: Value,
    new_keys: Value,
    new_positions: Value,
    entries: Value,
    lists: Value,
    span: Value,
    length: Value,
    k: Value,
    log_ways: Value,
) -> None:
    """A thread finds one entry's place in the merged list by a binary search of each other list in its group."""
    entry, pitch = thread_number(TOP_K_THREADS), least(k, span)
    number, rank = entry // pitch, entry % pitch
    row, own = number // lists, number % lists
    group = own >> log_ways

    def size_of(which: Value) -> Value:
        return least(pitch, length - which * span)

    def place() -> None:
        key, position = (load("global.nc", at + entry * 8, Int64)[0] for at in (keys, positions))
        stop = least((group + 1) << log_ways, lists)

        def count_ahead(other: Value, merged: Value) -> tuple[Value, list[Value]]:
            start = (row * lists + other) * pitch

            def halve(low: Value, high: Value) -> tuple[Value, list[Value]]:
                middle = (low + high) >> 1
                (rival,) = load("global.nc", keys + middle * 8, Int64)
                (rival_position,) = branch(
                    rival == key, lambda: load("global.nc", positions + middle * 8, Int64), lambda: [position], [key]
                )
                ahead = (rival < key) | (rival_position < position)
                low, high = select(ahead, middle + 1, low), select(ahead, high, middle)
                return low < high, [low, high]

            bounds = [start, start + least(size_of(other), k - merged)]
            merged += branch(other != own, lambda: repeat(halve, bounds), lambda: bounds, bounds)[0] - start
            return (other + 1 < stop) & (merged < k), [other + 1, merged]

        _, merged = repeat(count_ahead, [group << log_ways, rank])
        target = ((row * (((lists - 1) >> log_ways) + 1) + group) * least(k, span << log_ways) + merged) * 8
        store("global", new_keys + target, [key], only_if=merged < k)
        store("global", new_positions + target, [position], only_if=merged < k)

    when((entry < entries) & (rank < size_of(own)), place)


def make(stage: str) -> Any:
    stages: dict[str, Callable[..., None]] = {"select": _select, "pick": _pick, "merge": _merge}
    return entry_of(stages[stage], TOP_K_THREADS, blocks_per_sm=8)
