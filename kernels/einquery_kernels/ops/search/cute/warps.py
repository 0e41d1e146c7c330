"""What the search kernels share: each warp works alone, on one item."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import across_lanes, is_nan
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    entry_of,
    halves,
    instruction,
    joined,
    load,
    ptx,
    select,
    shared_base,
    thread_number,
    unpacked,
)
from einquery_kernels.ops.search.jobs import THREADS

LAST_KEY = (1 << 63) - 1


def entry_for(body: Callable[..., None], *records: Any, blocks_per_sm: int = 8) -> Any:
    """`body` takes its warp's number, and then one of each record."""

    def kernel(*arguments: Value) -> None:
        body(thread_number(THREADS) >> 5, *unpacked(arguments, *records))

    return entry_of(kernel, THREADS, blocks_per_sm)


def lane() -> Value:
    return cute.arch.thread_idx()[0] & 31


def own_shared(nbytes: Value) -> Value:
    """The address of this warp's shared memory."""
    return shared_base() + (cute.arch.thread_idx()[0] >> 5) * Int32(nbytes)


def from_lane(value: Value, source: Value) -> Value:
    if type(value).width == 64:
        low, high = (from_lane(half, source) for half in halves(value))
        return joined(low, high, type(value))
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [type(value)], value, Int32(source), pure=False)[0]


def warp_sum(value: Value) -> Value:
    return across_lanes(operator.add, value, 32)


def lowest_bit(bits: Value) -> Value:
    """32 if none is set."""
    return instruction("clz.b32", Int32, instruction("brev.b32", Int32, bits))


def element(vector: Value, position: Value, size: int) -> Value:
    """As a float64."""
    return Float64(load("global.nc", vector + Int64(position) * size, Float32 if size == 4 else Float64)[0])


def root(value: Value) -> Value:
    return instruction("sqrt.rn.f64", Float64, value)


def size_of(value: Value) -> Value:
    return instruction(f"abs.f{type(value).width}", type(value), value)


def rank_key(entry: Values, largest: Value, nan_first: Value) -> Value:
    """For a (score, number): an integer that is least for the best score, and greatest where there is no entry."""
    score, number = entry
    size = bitcast(score, Int64) & LAST_KEY
    key = select((score < 0.0) ^ (largest != 0), -size, size)
    key = select(is_nan(score), select(nan_first != 0, Int64(-LAST_KEY), LAST_KEY - 1), key)
    return select(number < 0.0, LAST_KEY, key)


def is_ahead(key: Value, number: Value, other_key: Value, other_number: Value) -> Value:
    return (key < other_key) | ((key == other_key) & (number < other_number))
