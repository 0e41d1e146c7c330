"""One pass over an operand, which leaves a `Survey` of each row for each run of steps."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import fma, tree
from einquery_kernels.cuda.cute.trace import (
    Value,
    entry_of,
    halves,
    instruction,
    least,
    load,
    loop,
    select,
    shared_base,
    store,
    unpacked,
    when,
)
from einquery_kernels.ops.contract.ozaki.cute.cells import PARTS, place_of, read_step, row_address
from einquery_kernels.ops.contract.ozaki.jobs import STEP, STRIP_ROWS, SURVEY_BYTES, THREADS, Cells

LOG_BITS = 14  # after the point
NO_BIT = 1 << 12
BIT_BIAS = 1075


class Survey(NamedTuple):
    """A subnormal cell counts as a zero in `logs` and `count`."""

    squares: Value
    logs: Value  # at most the sum of 1023 + log2|cell|
    count: Value  # of cells other than zeros
    lowest: Value  # at most BIT_BIAS plus the exponent of any bit that is set, or NO_BIT

    @classmethod
    def empty(cls) -> Survey:
        return cls(Float64(0), Int64(0), Int32(0), Int32(NO_BIT))

    @classmethod
    def read(cls, space: str, address: Value) -> Survey:
        (squares,), (logs,) = load(space, address, Float64), load(space, address + 8, Int64)
        return cls(squares, logs, *load(space, address + 16, Int32, 2))

    def write(self, space: str, address: Value) -> None:
        for n, values in enumerate([self[:1], self[1:2], self[2:]]):
            store(space, address + 8 * n, values)

    def plus(self, other: Survey) -> Survey:
        sums = (mine + theirs for mine, theirs in zip(self[:3], other[:3], strict=True))
        return Survey(*sums, least(self.lowest, other.lowest))  # type: ignore[call-arg]


def _of_cells(values: list[Value]) -> Survey:
    squares, logs, count, lowest = Float64(0), Int32(0), Int32(0), Int32(NO_BIT)
    for value in values:
        low, signed = halves(value)
        high = signed & 0x7FFFFFFF
        exponent = high >> 20
        word = select(low != 0, low, high | 1 << 20)
        trailing = instruction("bfind.shiftamt.u32", Int32, instruction("brev.b32", Int32, word))
        position = exponent + trailing + select(low != 0, Int32(0), 32)
        lowest = least(lowest, select((low | high) != 0, position, NO_BIT))
        # A float's high word rises in straight lines between the logarithms of powers of two, so never above it.
        logs += select(exponent != 0, high >> 20 - LOG_BITS, 0)
        squares, count = fma(value, value, squares), count + least(exponent, Int32(1))
    return Survey(squares, Int64(logs), count, lowest)


def _survey(*arguments: Value) -> None:
    cells, records, run_steps = unpacked(arguments, Cells)
    steps = (cells.terms + (STEP - 1)) // STEP
    place = place_of(cells, (steps + run_steps - 1) // run_steps)
    row, first = row_address(cells, place), place.run * run_steps

    def add(step: Value, *so_far: Value) -> Survey:
        return Survey(*so_far).plus(_of_cells(read_step(cells, row, place.part, step)))

    own = Survey(*loop(first, least(first + run_steps, steps), 1, add, Survey.empty()))
    shared = shared_base() + (place.row & STRIP_ROWS - 1) * SURVEY_BYTES
    own.write("shared", shared + place.part * (STRIP_ROWS * SURVEY_BYTES))
    cute.arch.barrier()

    def write() -> None:
        total = tree(Survey.plus, [Survey.read("shared", shared + n * STRIP_ROWS * SURVEY_BYTES) for n in range(PARTS)])
        number = (Int64(place.run) * cells.batches + place.batch) * cells.rows + place.row
        total.write("global", records + number * SURVEY_BYTES)

    when((place.part == 0) & (place.row < cells.rows), write)


def make() -> Any:
    return entry_of(_survey, THREADS, 4)
