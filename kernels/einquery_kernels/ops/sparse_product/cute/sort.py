"""Sort each row's pairs by column. A pair's key has its column in the high word and its number in the low one.

The keys move between two buffers. A row starts in whichever leaves it in `keys` after the passes that it needs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.search import first_failing, int32_at
from einquery_kernels.cuda.cute.trace import (
    Value,
    branch,
    entry_of,
    greatest,
    instruction,
    joined,
    least,
    load,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.sample.sizes import THREADS
from einquery_kernels.ops.sparse_product.sizes import LOG_HINT, LOG_WAYS


class SortArguments(NamedTuple):
    bounds: Value  # for each left entry, the first entry of its row and the end of those
    firsts: Value  # its first pair
    shifts: Value  # and how far its pairs' right entries are from their numbers
    hints: Value
    columns: Value
    owners: Value  # the left entry of each pair
    keys: Value
    spare: Value
    marks: Value  # whether a sorted pair is the first of its cell
    count: Value
    number: Value  # of the pass


def owner_of(starts: Value, hints: Value, entry: Value) -> Value:
    """The row that holds an entry."""
    low, high = (int32_at(hints, (entry >> LOG_HINT) + n) for n in range(2))
    return first_failing(low, high, lambda row: int32_at(starts, row + 1) <= entry)


def _row(given: SortArguments, owner: Value) -> list[Value]:
    """The first of the row's entries, the end of those, and how many passes sort its pairs."""
    start, stop = load("global.nc", given.bounds + Int64(owner) * 8, Int32, 2)
    return [start, stop, (32 - instruction("clz.b32", Int32, stop - start - 1) + LOG_WAYS - 1) // LOG_WAYS]


def _buffer(given: SortArguments, passes_left: Value) -> Value:
    return select((passes_left & 1) == 0, given.keys, given.spare)


def _expand(given: SortArguments, pair: Value) -> None:
    owner = owner_of(given.firsts, given.hints, pair)
    column = int32_at(given.columns, pair + int32_at(given.shifts, owner))
    store("global", given.owners + Int64(pair) * 4, [owner])
    store("global", _buffer(given, _row(given, owner)[2]) + Int64(pair) * 8, [joined(pair, column, Int64)])


def _merge(given: SortArguments, pair: Value) -> None:
    """A key's new place is its place in its own run, plus the number of smaller keys in the others of its group."""
    owner = int32_at(given.owners, pair)
    start, stop, passes = _row(given, owner)

    def move() -> None:
        # Other rows' keys are written to this buffer meanwhile, so it must not be read as constant memory.
        source, log_span = _buffer(given, passes - given.number), given.number * LOG_WAYS
        key = load("global", source + Int64(pair) * 8, Int64)[0]
        run = (owner - start) >> log_span
        first_run, last_run = run & -(1 << LOG_WAYS), (stop - start - 1) >> log_span
        runs = [first_run + way for way in range((1 << LOG_WAYS) + 1)]
        edges = [
            int32_at(given.firsts, select(n > last_run, stop, start + (least(n, last_run) << log_span))) for n in runs
        ]
        place = edges[0]
        for other, low, high in zip(runs, edges, edges[1:], strict=False):
            found = first_failing(
                select(other == run, pair, low),
                select(other == run, pair, high),
                lambda at: load("global", source + Int64(at) * 8, Int64)[0] < key,
            )
            place = place + found - low
        store("global", _buffer(given, passes - given.number - 1) + Int64(place) * 8, [key])

    when(given.number < passes, move)


def _mark(given: SortArguments, pair: Value) -> None:
    own, before = (int32_at(given.keys + 4, Int64(at) * 2) for at in (pair, greatest(pair - 1, Int32(0))))

    def opens_row() -> list[Value]:
        start = _row(given, int32_at(given.owners, pair))[0]
        return [select(int32_at(given.firsts, start) == pair, Int32(1), 0)]

    store("global", given.marks + Int64(pair), branch(own == before, opens_row, lambda: [Int32(1)], [own]), 8)


def make(stage: str) -> Any:
    body = {"expand": _expand, "merge": _merge, "mark": _mark}[stage]

    def kernel(*arguments: Value) -> None:
        given, pair = SortArguments(*arguments), Int32(thread_number(THREADS))
        when(pair < given.count, lambda: body(given, pair))

    return entry_of(kernel, THREADS)
