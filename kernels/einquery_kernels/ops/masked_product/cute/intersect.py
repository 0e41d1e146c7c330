"""A thread walks a piece of one row, and looks each of its keys up in a sorted row of the other side."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.search import first_failing, int32_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    entry_of,
    least,
    load,
    loop,
    repeat,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.sample.cute.evaluate import evaluator, folded, identity_of
from einquery_kernels.ops.sample.sizes import THREADS


class IntersectArguments(NamedTuple):
    out: Value
    partials: Value
    pieces: Value  # the first entry walked; twice their count, plus 1 if they are the right side's; the row searched
    targets: Value
    left_keys: Value
    right_keys: Value
    left_entries: Value
    right_entries: Value
    count: Value
    reduction: Value


def _intersect(given: IntersectArguments, plain: bool, formula: Values, piece: Value) -> None:
    first, packed, start, stop = load("global.nc", given.pieces + Int64(piece) * 16, Int32, 4)
    flipped, evaluate = (packed & 1) != 0, evaluator(plain, formula, Int64(0))
    walked, plane = (
        select(flipped, given.right_keys, given.left_keys),
        4 * select(flipped, given.left_entries, given.right_entries),
    )
    ordered = select(flipped, given.left_keys, given.right_keys) + plane

    def step(entry: Value, total: Value) -> list[Value]:
        key = int32_at(walked, entry)

        def is_match(at: Value) -> Value:
            return (int32_at(ordered, least(at, stop - 1)) == key) & (at < stop)

        def take(at: Value, total: Value) -> tuple[Value, list[Value]]:
            other = int32_at(ordered + plane, at)
            values = evaluate([select(flipped, other, entry)], [select(flipped, entry, other)])
            return is_match(at + 1), [at + 1, folded(given.reduction, total, values, [True])]

        found = first_failing(start, stop, lambda at: int32_at(ordered, at) < key)
        return branch(is_match(found), lambda: repeat(take, [found, total])[1:], lambda: [total], [total])

    total, target = (
        loop(first, first + (packed >> 1), 1, step, [identity_of(given.reduction)]),
        int32_at(given.targets, piece),
    )
    store("global", select(target < 0, given.partials + Int64(-1 - target) * 8, given.out + Int64(target) * 8), total)


def make(plain: bool) -> Any:
    def kernel(*arguments: Value) -> None:
        count, piece = len(IntersectArguments._fields), Int32(thread_number(THREADS))
        given = IntersectArguments(*arguments[:count])
        when(piece < given.count, lambda: _intersect(given, plain, arguments[count:], piece))

    return entry_of(kernel, THREADS)
