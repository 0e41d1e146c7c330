"""A warp takes 32 cells at a time. Lanes that chose one bin combine their values, and the first of them updates it.

No other warp has those bins, so there are no atomics, and the order of every sum is fixed.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES
from einquery_kernels.cuda.cute.elements import by_size, load_elements, widened
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    ballot,
    bitcast,
    entry_of,
    halves,
    instruction,
    joined,
    least,
    load,
    loop,
    ptx,
    repeat,
    select,
    store,
    switch,
    thread_number,
    when,
)
from einquery_kernels.formula import Op


class BinArguments(NamedTuple):
    words: Value
    values: Value
    bins: Value
    out: Value  # (segment, row, bin)
    warps: Value
    rows: Value
    length: Value
    span: Value  # of a segment
    count: Value
    value_row_terms: Value
    bin_row_terms: Value
    value_terms: Value
    bin_terms: Value
    reduction: Value
    log_size: Value
    read: Value


def _from_lane(word: Value, lane: Value) -> Value:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [Int32], word, lane & 31, pure=False)[0]


def _over_peers(op: Op, value: Value, peers: Value, lane: Value) -> Value:
    """Each lane's value, combined with those of the later lanes among its `peers`, by pointer jumping."""
    later = peers & (Int32(-2) << lane)

    def jump(value: Value, link: Value) -> tuple[Value, Values]:
        low, high = (_from_lane(half, link) for half in halves(value))
        value = select(link >= 0, BINARY[op](value, joined(low, high, Float64)), value)
        link = select(link >= 0, _from_lane(link, link), -1)
        return ballot(link >= 0) != 0, [value, link]

    return repeat(jump, [value, instruction("bfind.u32", Int32, later & -later)])[0]


def _fill(given: BinArguments, warp: Value, op: Op) -> None:
    lane, row, first = cute.arch.thread_idx()[0] & 31, warp % given.rows, warp // given.rows * given.span
    values = given.values + offset_of(given.words, given.value_row_terms, row)
    bins = given.bins + offset_of(given.words, given.bin_row_terms, row)
    out, stop = given.out + warp * given.count * 8, least(first + given.span, given.length)

    def step(base: Value) -> None:
        place = least(base + Int64(lane), stop - 1)
        address = values + offset_of(given.words, given.value_terms, place)
        (chosen,) = load("global.nc", bins + offset_of(given.words, given.bin_terms, place), Int32)
        (bits,) = widened(given.read, by_size(given.log_size, lambda size: load_elements(address, size, 1), [address]))
        counts = (base + Int64(lane) < stop) & (chosen >= 0) & (Int64(chosen) < given.count)
        (peers,) = ptx("match.any.sync.b32 $0, $1, -1;", [Int32], select(counts, chosen, -1), pure=False)
        total, target = _over_peers(op, bitcast(bits, Float64), peers, lane), out + Int64(chosen) * 8
        cute.arch.sync_warp()
        leads = counts & (peers & ~(Int32(-1) << lane) == 0)
        when(leads, lambda: store("global", target, [BINARY[op](load("global", target, Float64)[0], total)]))

    loop(Int64(lane), given.count, 32, lambda number: store("global", out + number * 8, [Float64(IDENTITIES[op])]))
    loop(first, stop, 32, step)


def make(threads: int) -> Any:
    def kernel(*arguments: Value) -> None:
        given, warp = BinArguments(*arguments), thread_number(threads) >> 5
        cases = {number: partial(_fill, given, warp, op) for number, op in enumerate((Op.ADD, Op.MIN, Op.MAX))}
        when(warp < given.warps, lambda: switch(given.reduction, cases))

    return entry_of(kernel, threads, blocks_per_sm=4)
