"""Reading and searching int32 and int64 arrays in global memory."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.trace import Value, branch, load, repeat, select


def int32_at(array: Value, index: Value) -> Value:
    return load("global.nc", array + Int64(index) * 4, Int32)[0]


def int64_at(array: Value, index: Value) -> Value:
    return load("global.nc", array + Int64(index) * 8, Int64)[0]


def first_failing(start: Value, stop: Value, holds: Callable[[Value], Value]) -> Value:
    """Binary search: the first Int32 index in a range at which a condition fails, as it does from there on."""

    def halve(low: Value, high: Value) -> tuple[Value, list[Value]]:
        middle = low + ((high - low) >> 1)
        is_before = holds(middle)
        low, high = select(is_before, middle + 1, low), select(is_before, high, middle)
        return low < high, [low, high]

    return branch(start < stop, lambda: repeat(halve, [start, stop])[:1], lambda: [start], [start])[0]
