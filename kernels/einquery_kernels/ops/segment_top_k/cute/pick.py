"""Scores become integer keys, least for the best. A warp then picks a piece's best, each the least after the last."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.search import int32_at, int64_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    branch,
    entry_of,
    halves,
    joined,
    least,
    load,
    loop,
    over_warp,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.segment_top_k.sizes import THREADS

_LEFT_OUT = 2**63 - 1
_INFINITY = 0x7FF << 52


def _keys(scores: Value, tiers: Value, keys: Value, entries: Value, largest: Value) -> None:
    entry = thread_number(THREADS)

    def write() -> None:
        bits, tier = int64_at(scores, entry), Int64(load("global.nc", tiers + entry, Int32, 1, 8)[0])
        size = least(bits & Int64(_LEFT_OUT), Int64(_INFINITY + 1))  # every NaN is the same, and has no sign
        is_negative = (bits < 0) & (size <= Int64(_INFINITY))
        ranked = select(is_negative ^ (largest != 0), -size, size)
        key = select(tier == 2, ranked, select(tier == 0, Int64(_LEFT_OUT), (tier - 2) * Int64(_INFINITY + 2)))
        store("global", keys + entry * 8, [key])

    when(entry < Int64(entries), write)


class PickArguments(NamedTuple):
    keys: Value
    positions: Value  # of the keys; 0 where each is at its own
    starts: Value
    targets: Value
    out: Value
    passed_keys: Value  # for the next round
    passed_positions: Value
    pieces: Value
    k: Value


def _pick(given: PickArguments, piece: Value, lane: Value) -> None:
    start, stop = (int32_at(given.starts, piece + n) for n in range(2))
    (target,) = branch(given.targets != 0, lambda: [int32_at(given.targets, piece)], lambda: [piece], [piece])
    line, rounds = Int64(select(target < 0, -1 - target, target)) * Int64(given.k), least(stop - start, given.k)

    def write(rank: Value, key: Value, position: Value) -> None:
        at = (line + Int64(rank)) * 8
        store("global", select(target < 0, given.passed_positions, given.out) + at, [position])
        store("global", given.passed_keys + at, [key], only_if=target < 0)

    def pick(rank: Value, last_key: Value, last: Value) -> list[Value]:
        def look(entry: Value, best_key: Value, best: Value) -> list[Value]:
            key = int64_at(given.keys, entry)
            is_better = ((key > last_key) | ((key == last_key) & (entry > last))) & (key < best_key)
            return [select(is_better, key, best_key), select(is_better, entry, best)]

        own_key, own = loop(start + lane, stop, 32, look, [Int64(_LEFT_OUT), stop])
        own_low, own_high = halves(own_key)
        high = over_warp("min.s32", own_high)
        key = joined(over_warp("min.u32", select(own_high == high, own_low, -1)), high, Int64)
        entry = over_warp("min.s32", select(own_key == key, own, stop))

        def position() -> list[Value]:
            like = [Int64(entry)]
            return branch(given.positions != 0, lambda: [int64_at(given.positions, entry)], lambda: like, like)

        when(lane == 0, lambda: write(rank, key, *branch(entry < stop, position, lambda: [Int64(-1)], [key])))
        return [key, entry]

    loop(Int32(0), rounds, 1, pick, [Int64(-_LEFT_OUT), start])
    loop(rounds + lane, given.k, 32, lambda rank: write(rank, Int64(_LEFT_OUT), Int64(-1)))


def make(picks: bool) -> Any:
    def kernel(*arguments: Value) -> None:
        given, thread = PickArguments(*arguments), thread_number(THREADS)
        when((thread >> 5) < Int64(given.pieces), lambda: _pick(given, Int32(thread >> 5), Int32(thread) & 31))

    return entry_of(kernel if picks else _keys, THREADS)
