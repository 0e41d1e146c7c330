"""Score the pairs that the screen has left, in float64. A warp has one probe, and one segment of its bitmap.

For a top-k it keeps the best in order. For a threshold it counts the matches and clears the other bits, and a second
launch writes them where those counts say.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import fma, is_nan
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    ballot,
    branch,
    greatest,
    least,
    load,
    loop,
    ptx,
    repeat,
    select,
    store,
    switch,
    when,
)
from einquery_kernels.ops.search.cute import warps
from einquery_kernels.ops.search.cute.bitmap import passing, row_of
from einquery_kernels.ops.search.cute.warps import element, from_lane, is_ahead, lane, lowest_bit, rank_key, warp_sum
from einquery_kernels.ops.search.jobs import Lists, Matches, Refine, Tests, Vectors
from einquery_kernels.ops.search.problem import Metric

_ROWS_AT_ONCE = 4
_LOADS = 4  # in flight for each of those


class _Segment:
    """Neighbouring warps have the same segment, so that its rows stay in the cache."""

    def __init__(self, size: int, warp: Value, rows: Vectors, job: Refine, tests: Tests) -> None:
        self._size, self._rows, self._tests, self.job = size, rows, tests, job
        self.probe, self.number = warp % job.probe_count, warp // job.probe_count
        self.total = (job.words + job.segment_words - 1) // job.segment_words
        self.words = job.bitmap + self.probe * job.words * 4

    def scan(self, visit: Callable[..., Values], state: Values) -> list[Value]:
        """`state = visit(place, score, *state)` for each survivor. Its place is 32 times its word, plus its bit."""
        start = Int32(self.number * self.job.segment_words)
        stop = least(start + Int32(self.job.segment_words), Int32(self.job.words))

        def score_some(number: Value, word: Value, *state: Value) -> tuple[Value, list[Value]]:
            places = []
            for _ in range(_ROWS_AT_ONCE):
                source = lowest_bit(ballot(word != 0))
                places.append(select(source < 32, from_lane(32 * number + lowest_bit(word), source), -1))
                word = select(lane() == source, word & (word - 1), word)
            scores = self._scores([row_at(select(place < 0, places[0], place)) for place in places])
            for place, score in zip(places, scores, strict=True):
                state = tuple(branch(place >= 0, partial(visit, place, score, *state), partial(list, state), state))
            return ballot(word != 0) != 0, [word, *state]

        def batch(first: Value, *state: Value) -> list[Value]:
            number = first + lane()
            (word,) = load("global", self.words + Int64(least(number, stop - 1)) * 4, Int32)
            word = passing(self._tests, self.probe, number, select(number < stop, word, 0), 1)
            return branch(
                ballot(word != 0) != 0,
                lambda: repeat(partial(score_some, number), [word, *state])[1:],
                lambda: state,
                state,
            )

        return loop(start, stop, 32, batch, state)

    def number_at(self, place: Value) -> Value:
        return Float64(load("global.nc", self.job.numbers + Int64(row_at(place)) * 8, Int64)[0])

    def _scores(self, rows: Values) -> list[Value]:
        job, length = self.job, Int32(self._rows.length)
        probe = job.probes + self.probe * self._rows.length * 8
        vectors = [self._rows.cells + Int64(row) * self._rows.pitch for row in rows]
        subtracts = (job.metric == Metric.SQUARED.value) | (job.metric == Metric.DISTANCE.value)

        def add(first: Value, *before: Value) -> list[Value]:
            positions, sums = [first + 32 * n + lane() for n in range(_LOADS)], list(before)
            sources = [(probe, 8), *((vector, self._size) for vector in vectors)]
            loaded = [[element(at, least(p, length - 1), size) for at, size in sources] for p in positions]
            for position, cells in zip(positions, loaded, strict=True):
                y, *xs = (select(position < length, cell, 0.0) for cell in cells)
                for n, x in enumerate(xs):
                    difference = x - select(subtracts, y, 0.0)
                    sums[2 * n], sums[2 * n + 1] = fma(x, y, sums[2 * n]), fma(difference, difference, sums[2 * n + 1])
            return sums

        sums = list(map(warp_sum, loop(Int32(0), length, 32 * _LOADS, add, [Float64(0)] * (2 * len(rows)))))
        product, squared = sums[:2]
        for n in range(1, len(rows)):  # lane n finishes the score of row n
            product, squared = select(lane() == n, sums[2 * n], product), select(lane() == n, sums[2 * n + 1], squared)
        score = self._finished(product, squared)
        return [from_lane(score, n) for n in range(len(rows))]

    def _finished(self, product: Value, squared: Value) -> Value:
        def rounded(value: Value) -> Value:
            return select(self.job.rounded != 0, Float64(Float32(value)), value)

        def cosine() -> Value:
            ratio = product / warps.root(squared * element(self.job.details + self.probe * 32, Int32(2), 8))
            return rounded(select(ratio > 1.0, 1.0, select(ratio < -1.0, -1.0, ratio)))

        cases = {
            Metric.INNER: lambda: [rounded(product)],
            Metric.SQUARED: lambda: [rounded(squared)],
            Metric.DISTANCE: lambda: [rounded(warps.root(rounded(squared)))],
            Metric.COSINE: lambda: [cosine()],
            Metric.COSINE_DISTANCE: lambda: [rounded(1.0 - cosine())],
        }
        return switch(Int32(self.job.metric), cases, [product])[0]


def row_at(place: Value) -> Value:
    return row_of(place >> 5, place & 31)


def _keep(segment: _Segment, warp: Value, lists: Lists) -> None:
    job, k, best = segment.job, Int32(lists.k), warps.own_shared(lists.k * 16)

    def insert(place: Value, score: Value, count: Value) -> list[Value]:
        """The entries that it beats move up by one, 32 at a time, from the end."""
        new = [score, segment.number_at(place)]
        key = rank_key(new, job.largest, job.nan_first)

        def beats(rank: Value) -> tuple[Value, Values]:
            entry = load("shared", best + greatest(rank, Int32(0)) * 16, Float64, 2)
            return (rank >= 0) & is_ahead(key, new[1], rank_key(entry, job.largest, job.nan_first), entry[1]), entry

        def move(last: Value) -> tuple[Value, list[Value]]:
            rank = last - lane()
            changes, (shifts, before) = (rank == count) | beats(rank)[0], beats(rank - 1)
            cute.arch.sync_warp()
            store("shared", best + rank * 16, list(map(partial(select, shifts), before, new)), only_if=changes)
            cute.arch.sync_warp()
            return ballot(shifts) == -1, [last - 32]

        repeat(move, [least(count, k - 1)])
        return [least(count + 1, k)]

    (count,) = segment.scan(insert, [Int32(0)])
    out = lists.entries + (segment.probe * segment.total + segment.number) * lists.k * 16
    loop(lane(), count, 32, lambda n: store("global", out + Int64(n) * 16, load("shared", best + n * 16, Float64, 2)))
    store("global", out + Int64(count) * 16, [Float64(0), Float64(-1)], only_if=(lane() == 0) & (count < k))


def _count(segment: _Segment, warp: Value, matches: Matches) -> None:
    job, limit = segment.job, element(matches.limits, segment.probe, 8)
    (number,) = load("global.nc", matches.probe_numbers + segment.probe * 8, Int64)

    def test(place: Value, score: Value, count: Value) -> list[Value]:
        passes = ((job.largest != 0) & (score >= limit)) | ((job.largest == 0) & (score <= limit))
        passes |= is_nan(limit) | (is_nan(score) & (job.nan_first != 0))
        word, others = segment.words + Int64(place >> 5) * 4, (Int32(1) << (place & 31)) ^ -1
        when(~passes & (lane() == 0), lambda: ptx("red.global.and.b32 [$0], $1;", [], word, others, pure=False))
        return [count + select(passes, Int32(1), 0)]

    none = [Int32(0)]
    count = branch(number >= 0, lambda: segment.scan(test, none), lambda: none, none)
    store("global", matches.counts + warp * 4, count, only_if=lane() == 0)


def _write(segment: _Segment, warp: Value, matches: Matches) -> None:
    (own,) = load("global.nc", matches.counts + warp * 4, Int32)
    is_last = warp == segment.total * segment.job.probe_count - 1

    def add(first: Value, total: Value) -> list[Value]:
        counts = load("global.nc", matches.counts + first * 4, Int32, 4)
        return [sum((Int64(select(first + n < warp, count, 0)) for n, count in enumerate(counts)), total)]

    def put(place: Value, score: Value, written: Value) -> list[Value]:
        (probe,) = load("global.nc", matches.probe_numbers + segment.probe * 8, Int64)
        cell = select(lane() == 0, score, select(lane() == 1, segment.number_at(place), Float64(probe)))
        store(
            "global",
            matches.out + (3 * (written + 1) + Int64(lane())) * 8,
            [cell],
            only_if=(lane() < 3) & (written < matches.room),
        )
        return [written + 1]

    def write() -> None:
        before = (
            warp_sum(loop(Int64(4 * lane()), warp, 128, add, [Int64(0)])[0]) + load("global", matches.totals, Int64)[0]
        )
        store("global", matches.totals + 8, [before + Int64(own)], only_if=is_last & (lane() == 0))
        store("global", matches.out, [Float64(before + Int64(own))], only_if=is_last & (lane() == 0))
        when((own > 0) & (before < matches.room), lambda: segment.scan(put, [before]))

    when((own > 0) | is_last, write)


def make(stage: str, size: int) -> Any:
    stages: dict[str, Callable[..., None]] = {"keep": _keep, "count": _count, "write": _write}

    def refine(warp: Value, rows: Vectors, job: Refine, tests: Tests, own: Lists | Matches) -> None:
        segment = _Segment(size, warp, rows, job, tests)
        when(segment.number < segment.total, lambda: stages[stage](segment, warp, own))

    return warps.entry_for(refine, Vectors, Refine, Tests, Lists if stage == "keep" else Matches, blocks_per_sm=10)
