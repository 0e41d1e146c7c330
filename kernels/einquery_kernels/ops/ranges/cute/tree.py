"""A segment tree for each line of a compact (outer, position, inner) array, and the reduction of ranges through it.

The inputs are the leaves. The levels above lie one after another along the positions of a second such array, whose
cells are summaries. A level leaves out the odd node at the end of the one below, which no range needs from it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import maximum, minimum
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    branch,
    entry_of,
    greatest,
    least,
    load,
    loop,
    repeat,
    select,
    store,
    switch,
    thread_number,
    when,
)
from einquery_kernels.ops.ranges.kinds import EMPTY_RANGES, RUN, THREADS

_COMBINE = {"sum": operator.add, "min": minimum, "max": maximum, "product": operator.mul}


class Lines(NamedTuple):
    kind: str
    tree: Value
    length: Value
    inner: Value
    inputs: Values  # the address and the bytes in an element, of each

    @property
    def empty(self) -> list[Value]:
        return [Float64(entry) for entry in EMPTY_RANGES[self.kind]]

    def origin(self, outer: Value, column: Value) -> Value:
        """The number of a line's first cell."""
        return outer * self.length * self.inner + column

    def leaf(self, origin: Value, position: Value) -> list[Value]:
        cell = origin + position * self.inner
        if self.kind != "comoment":
            return [_element(self.inputs[0], self.inputs[1], cell)]
        return [*(_element(self.inputs[n], self.inputs[n + 1], cell) for n in (0, 2, 4)), Float64(0)]

    def addresses(self, origin: Value, position: Value) -> list[Value]:
        entries = len(EMPTY_RANGES[self.kind])
        return [self.tree + (origin + position * self.inner) * (8 * entries) + 8 * n for n in range(entries)]

    def node(self, origin: Value, position: Value) -> list[Value]:
        return [load("global", address, Float64)[0] for address in self.addresses(origin, position)]

    def merged(self, a: Values, b: Values) -> list[Value]:
        if self.kind != "comoment":
            return [_COMBINE[self.kind](a[0], b[0])]
        count = a[0] + b[0]
        share, dx, dy = b[0] / count, b[1] - a[1], b[2] - a[2]
        both = [a[1] + dx * share, a[2] + dy * share, a[3] + b[3] + dx * dy * (a[0] * share)]
        sides = zip(both, a[1:], b[1:], strict=True)
        return [count, *(select(b[0] == 0.0, x, select(a[0] == 0.0, y, new)) for new, x, y in sides)]


def _element(address: Value, size: Value, cell: Value) -> Value:
    cases = {
        1: lambda: [Float64(load("global.nc", address + cell, Int32, bits=8)[0])],
        4: lambda: [Float64(load("global.nc", address + cell * 4, Float32)[0])],
        8: lambda: load("global.nc", address + cell * 8, Float64),
    }
    return switch(size, cases, [Float64(0)])[0]


def _build(lines: Lines, thread: Value, below: Value, start: Value, nodes: Value) -> None:
    """Nodes of the level that starts at `start`. The level under it starts at `below`, or is the leaves if -1."""
    row, runs = thread // lines.inner, (nodes + RUN - 1) // RUN
    origin, first = lines.origin(row // runs, thread % lines.inner), row % runs * RUN

    def build(read: Callable[[Value, Value], Values], source: Value) -> None:
        def pair(number: Value) -> None:
            summary = lines.merged(*(read(origin, source + 2 * number + n) for n in range(2)))
            for address, entry in zip(lines.addresses(origin, start + number), summary, strict=True):
                store("global", address, [entry])

        loop(first, least(first + RUN, nodes), 1, pair)

    branch(below < 0, partial(build, lines.leaf, 0), partial(build, lines.node, below), ())


class Ranges(NamedTuple):
    words: Value
    first_line_terms: Value
    first_terms: Value
    last_line_terms: Value
    last_terms: Value
    first: Value
    last: Value
    out: Value
    count: Value  # for each line
    width: Value  # of a strip of neighbouring lines
    strips: Value


def _walk(lines: Lines, thread: Value, *arguments: Value) -> None:
    ranges = Ranges(*arguments)
    row, runs = thread // ranges.width, (ranges.count + RUN - 1) // RUN
    strip, first_range = row // runs, row % runs * RUN
    outer, column = strip // ranges.strips, strip % ranges.strips * ranges.width + thread % ranges.width
    origin, line = lines.origin(outer, column), outer * lines.inner + column

    def ends(read: Callable[[Value], Values], low: Value, high: Value, total: Values) -> Values:
        """Take the nodes at the ends of `[low, high)` whose parents reach outside it."""

        def added(total: Values, is_odd: Value, position: Value) -> Values:
            return branch(is_odd & (low < high), lambda: lines.merged(total, read(position)), lambda: total, total)

        return added(added(total, low & 1 != 0, low), high & 1 != 0, high - 1)

    def climb(low: Value, high: Value, start: Value, nodes: Value, *total: Value) -> tuple[Value, Values]:
        low, high = (low + 1) >> 1, high >> 1
        summary = ends(lambda position: lines.node(origin, start + position), low, high, total)
        return low + 1 < high, [low, high, start + nodes, nodes >> 1, *summary]

    def reduce(firsts: Value, lasts: Value, number: Value) -> None:
        (first,) = load("global.nc", firsts + offset_of(ranges.words, ranges.first_terms, number), Int64)
        (last,) = load("global.nc", lasts + offset_of(ranges.words, ranges.last_terms, number), Int64)
        low, high = least(greatest(first, Int64(0)), lines.length), least(last, lines.length - 1) + 1
        total = ends(partial(lines.leaf, origin), low, high, lines.empty)
        result = repeat(climb, [low, high, Int64(0), lines.length >> 1, *total])[-1]
        store("global", ranges.out + ((outer * ranges.count + number) * lines.inner + column) * 8, [result])

    def reduce_run() -> None:
        firsts = ranges.first + offset_of(ranges.words, ranges.first_line_terms, line)
        lasts = ranges.last + offset_of(ranges.words, ranges.last_line_terms, line)
        loop(first_range, least(first_range + RUN, ranges.count), 1, partial(reduce, firsts, lasts))

    when(column < lines.inner, reduce_run)


def make(stage: str) -> Any:
    run: Callable[..., None] = _build if stage == "build" else _walk

    def kernel(threads: Value, kind: Value, tree: Value, length: Value, inner: Value, *rest: Value) -> None:
        thread = thread_number(THREADS)
        kinds = (Lines(name, tree, length, inner, rest[:6]) for name in EMPTY_RANGES)
        cases = {number: partial(run, lines, thread, *rest[6:]) for number, lines in enumerate(kinds)}
        when(thread < threads, lambda: switch(kind, cases))

    return entry_of(kernel, THREADS, blocks_per_sm=4)
