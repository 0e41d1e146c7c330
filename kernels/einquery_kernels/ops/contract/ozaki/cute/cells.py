"""How a block reads a strip of rows one step at a time, and how a row is scaled."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import Value, branch, greatest, least, load, select
from einquery_kernels.ops.contract.cute.einfold import divide
from einquery_kernels.ops.contract.ozaki.jobs import STEP, STRIP_ROWS, THREADS, Cells, Scaling, Sizes
from einquery_kernels.ops.contract.ozaki.moduli import BIT

PARTS = THREADS // STRIP_ROWS  # threads to a row
CELLS = STEP // PARTS  # of a thread in one step


class Place(NamedTuple):
    """A thread has the terms `part`, `part + PARTS` and so on of one row, which may be past the last."""

    batch: Value
    row: Value
    part: Value
    run: Value  # which run of steps its block takes


def place_of(cells: Cells, runs: Value) -> Place:
    """Threads and blocks that are neighbours read neighbouring memory."""
    thread, along_k = cute.arch.thread_idx()[0], cells.along_k != 0
    strips = (cells.rows + (STRIP_ROWS - 1)) // STRIP_ROWS
    batch, block = divide(cute.arch.block_idx()[0], strips * runs)
    slow, fast = divide(block, select(along_k, runs, strips))
    low, middle = thread & 7, (thread >> 3) & 7
    row = select(along_k, slow, fast) * STRIP_ROWS + select(along_k, thread >> 3, low + (thread >> 6 << 3))
    return Place(batch, row, select(along_k, low, middle), select(along_k, fast, slow))


def entry_at(table: Value, position: Value) -> Value:
    return load("global.nc", table + Int64(position) * 8, Int64)[0]


def row_address(cells: Cells, place: Place) -> Value:
    row = least(place.row, cells.rows - 1)
    return cells.source + entry_at(cells.batch_table, place.batch) + entry_at(cells.row_table, row)


def read_step(cells: Cells, row: Value, part: Value, step: Value) -> list[Value]:
    """Terms past the last are 0. Their table entries repeat the last one."""
    first = step * STEP + part
    table = cells.term_table + Int64(first) * 8
    offsets = [load("global.nc", table + 8 * PARTS * n, Int64)[0] for n in range(CELLS)]
    values = [load("global.L2::128B", row + offset, Float64)[0] for offset in offsets]

    def ragged() -> list[Value]:
        return [select(cells.terms - first > PARTS * n, value, 0.0) for n, value in enumerate(values)]

    return branch((step + 1) * STEP <= cells.terms, lambda: values, ragged, values)


def scaling_of(sizes: Sizes) -> Scaling:
    return Scaling(*load("global", sizes.scaling, Int32, 4))


def exponent_of(sizes: Sizes, scaling: Scaling, batch: Value, row: Value) -> Value:
    (size,) = load("global", sizes.address + Int64(batch) * sizes.batch_bytes + Int64(row) * 4, Int32)
    return (scaling.bits - greatest(size, scaling.least_size)) >> (BIT.bit_length() - 1)
