"""A warp for each tile of a mask. The first kernel counts true cells, and the second writes their positions.

In the second, each false cell writes one of the marks that follow the last position.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import tree
from einquery_kernels.cuda.cute.search import int32_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    ballot,
    entry_of,
    instruction,
    least,
    load,
    loop,
    over_warp,
    ptx,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.nonzero.sizes import LOG_GROUP, THREADS, TILE


class NonzeroArguments(NamedTuple):
    mask: Value
    counts: Value  # of each tile
    totals: Value  # of each group of tiles
    out: Value
    size: Value
    groups: Value
    capacity: Value


def _truths(given: NonzeroArguments, tile: Value, lane: Value) -> list[tuple[Value, Value]]:
    """This lane's positions in the tile, each with whether the mask is true there."""
    positions = [tile * TILE + 32 * n + lane for n in range(TILE // 32)]
    cells = [load("global.nc", given.mask + Int64(least(at, given.size - 1)), Int32, 1, 8)[0] for at in positions]
    return [(at, (cell != 0) & (at < given.size)) for at, cell in zip(positions, cells, strict=True)]


def _count(given: NonzeroArguments, tile: Value, lane: Value) -> None:
    own = tree(operator.add, [select(is_true, Int32(1), 0) for _, is_true in _truths(given, tile, lane)])
    count = over_warp("add.s32", own)

    def note() -> None:
        store("global", given.counts + Int64(tile) * 4, [count])
        ptx("red.global.add.s32 [$0], $1;", [], given.totals + Int64(tile >> LOG_GROUP) * 4, count, pure=False)

    when(lane == 0, note)


def _place(given: NonzeroArguments, tile: Value, lane: Value) -> None:
    def summed(array: Value, start: Value, stop: Value) -> Value:
        own = loop(start + lane, stop, 32, lambda at, total: [total + int32_at(array, at)], [Int32(0)])
        return over_warp("add.s32", own[0])

    group = tile >> LOG_GROUP
    before = summed(given.totals, Int32(0), group) + summed(given.counts, group << LOG_GROUP, tile)
    total, lower_lanes = summed(given.totals, Int32(0), given.groups), (Int32(1) << lane) - 1
    for position, is_true in _truths(given, tile, lane):
        lanes = ballot(is_true)
        rank = before + instruction("popc.b32", Int32, lanes & lower_lanes)
        place, value = select(is_true, rank, total + (position - rank)), select(is_true, position, given.size)
        is_inside = (position < given.size) & (place < given.capacity)
        store("global", given.out + Int64(place) * 8, [Int64(value)], only_if=is_inside)
        before = before + instruction("popc.b32", Int32, lanes)


def make(places: bool) -> Any:
    def kernel(*arguments: Value) -> None:
        given, thread = NonzeroArguments(*arguments), thread_number(THREADS)
        tile, lane = Int32(thread >> 5), Int32(thread) & 31
        when(tile * TILE < given.size, lambda: (_place if places else _count)(given, tile, lane))

    return entry_of(kernel, THREADS)
