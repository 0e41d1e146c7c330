"""`out[c] = source[c, positions[c]]` for elements of any size. Offsets and steps count bytes.

A row has `lanes` threads, and a thread's columns lie `lanes` apart, so that a warp reads and writes neighbours.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Int64

from einquery_kernels.cuda.cute.elements import by_size, load_elements, store_elements
from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import Value, branch, entry_of, greatest, least, load, thread_number, when
from einquery_kernels.ops.gather.sizes import CELLS, THREADS


class GatherArguments(NamedTuple):
    words: Value
    source: Value
    positions: Value
    out: Value
    threads: Value
    lanes: Value
    columns: Value
    source_step: Value  # from one column to the next
    position_step: Value
    last_position: Value
    log_size: Value
    # Where terms are, in the words. These are indexed by the thread, and the last three give its row:
    lane_terms: Value
    source_terms: Value
    position_terms: Value
    out_terms: Value
    picked_terms: Value  # indexed by a position


def _gather(given: GatherArguments, thread: Value) -> None:
    lane = offset_of(given.words, given.lane_terms, thread)
    source = given.source + offset_of(given.words, given.source_terms, thread)
    positions = given.positions + offset_of(given.words, given.position_terms, thread)
    out = given.out + offset_of(given.words, given.out_terms, thread)
    wanted = [lane + n * given.lanes for n in range(CELLS)]
    columns = [least(column, given.columns - 1) for column in wanted]  # a read past the row moves back inside it

    def offsets_for(some: list[Value]) -> list[Value]:
        loaded = [load("global.nc", positions + column * given.position_step, Int64)[0] for column in some]
        clamped = [least(greatest(position, Int64(0)), given.last_position) for position in loaded]
        return [offset_of(given.words, given.picked_terms, position) for position in clamped]

    offsets = branch(
        given.position_step == 0, lambda: offsets_for(columns[:1]) * CELLS, lambda: offsets_for(columns), columns
    )
    addresses = [source + column * given.source_step + offset for column, offset in zip(columns, offsets, strict=True)]

    def move(size: int) -> None:
        cells = [load_elements(address, size, 1) for address in addresses]
        for column, cell in zip(wanted, cells, strict=True):
            store_elements(out + column * size, cell, size, column < given.columns)

    by_size(given.log_size, move)


def make() -> Any:
    def kernel(*arguments: Value) -> None:
        given, thread = GatherArguments(*arguments), thread_number(THREADS)
        when(thread < given.threads, lambda: _gather(given, thread))

    return entry_of(kernel, THREADS)
