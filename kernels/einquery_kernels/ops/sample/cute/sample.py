"""A formula at each entry, for each kept column, reduced over `depth` further columns.

A warp has `lanes` lanes side by side in the columns, and the rest along the entries. Those lanes share a reduction if
there is one, and else have a kept column each.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import across_lanes
from einquery_kernels.cuda.cute.elements import by_size, narrowed, store_elements
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    entry_of,
    least,
    loop,
    select,
    thread_number,
    when,
)
from einquery_kernels.ops.sample.cute.evaluate import by_reduction, evaluator, identity_of
from einquery_kernels.ops.sample.sizes import CELLS, THREADS


class SampleArguments(NamedTuple):
    out: Value
    warps: Value
    chunks: Value  # of the kept columns, a warp each
    columns: Value  # kept
    trailing: Value  # those of the kept columns that follow the entries in the result
    depth: Value  # 0 for no reduction
    entries: Value
    log_lanes: Value
    reduction: Value
    write: Value
    log_size: Value


def _sample(given: SampleArguments, plain: bool, formula: Values, thread: Value) -> None:
    warp, lane, lanes = thread >> 5, Int32(thread) & 31, Int32(1) << given.log_lanes
    tile, across, height = warp // given.chunks, Int64(lane & (lanes - 1)), Int32(32) >> given.log_lanes
    chunk, reduces = warp - tile * given.chunks, given.depth > 0
    wanted = [(Int32(tile) * CELLS + n) * height + (lane >> given.log_lanes) for n in range(CELLS)]
    entries = [least(entry, given.entries - 1) for entry in wanted]
    kept = select(reduces, chunk, chunk * Int64(lanes) + across)
    column = least(kept, given.columns - 1)
    first = select(reduces, column * given.depth + across, column)

    def take(at: Value, *totals: Value) -> list[Value]:
        values = evaluator(plain, formula, at)(entries, entries)

        def combined() -> list[Value]:
            return by_reduction(given.reduction, lambda combine, _: list(map(combine, totals, values)), totals)

        return branch(reduces, combined, lambda: values, totals)

    def shared_out(combine: Any, _: Value) -> list[Value]:
        return [across_lanes(combine, total, lanes) for total in totals]

    stop = select(reduces, (column + 1) * given.depth, column + 1)
    totals = loop(first, stop, Int64(lanes), take, [identity_of(given.reduction)] * CELLS)
    results = branch(reduces, lambda: by_reduction(given.reduction, shared_out, totals), lambda: totals, totals)
    bits = narrowed(given.write, [bitcast(result, Int64) for result in results])
    leading = column // given.trailing
    start = column + leading * (Int64(given.entries) - 1) * given.trailing
    writes = (kept < given.columns) & (~reduces | (across == 0))

    def put(size: int) -> None:
        for entry, cell in zip(wanted, bits, strict=True):
            at = given.out + (start + Int64(entry) * given.trailing) * size
            store_elements(at, [cell], size, writes & (entry < given.entries))

    by_size(given.log_size, put)


def make(plain: bool) -> Any:
    def kernel(*arguments: Value) -> None:
        count, thread = len(SampleArguments._fields), thread_number(THREADS)
        given = SampleArguments(*arguments[:count])
        when((thread >> 5) < given.warps, lambda: _sample(given, plain, arguments[count:], thread))

    return entry_of(kernel, THREADS)
