"""How a thread of the interpreter finds, reads and writes its cells.

The space is rows by columns. A block is (threads of a row, rows). A thread takes pairs of neighbouring columns, with
its row's threads interleaved, and at step `s` works on the row numbered `its number + s * rows`. A thread past the end
reads row 0 and writes nothing. Reads past the last column are moved back inside it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.elements import by_size, load_elements, store_elements
from einquery_kernels.cuda.cute.terms import CONSTANT, offset_of
from einquery_kernels.cuda.cute.trace import Value, Values, branch, instruction, joined, least, load, ptx, select
from einquery_kernels.ops.interpreter.opcodes import TABLED_COLUMNS


class InterpreterArguments(NamedTuple):
    cells: int  # of a thread
    words: Value  # the program, then what it refers to
    out: Value
    program_bytes: Value
    columns: Value
    rows: Value  # that run at once
    total_rows: Value
    steps: Value
    slot_bytes: Value  # for each thread: an odd multiple of 16, which spreads threads over the banks
    pointers: tuple[Value, ...]


class Place(NamedTuple):
    row: Value
    readable: Value  # columns, from this step's first
    writable: Value  # the same, or 0 past the end


def seek(launch: InterpreterArguments, step: Value) -> Place:
    (lanes, block_rows, _), local_row = cute.arch.block_dim(), cute.arch.thread_idx()[1]
    first = Int64(cute.arch.block_idx()[0]) * Int64(block_rows) + Int64(local_row)
    row = first + Int64(step) * launch.rows
    inside = (first < launch.rows) & (row < launch.total_rows)
    row = select(inside, row, 0)
    left = launch.columns - offset_of(launch.words, launch.program_bytes, row)
    readable = Int32(least(left, Int64(lanes * launch.cells)))
    return Place(row, readable, select(inside, readable, 0))


def lane_and_lanes() -> list[Value]:
    """Opaque, or the compiler would hold everything made from them in registers for the whole program."""
    both = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    return [ptx("mov.b32 $0, $1;", [Int32], value, pure=False)[0] for value in both]


def own_columns(cells: int) -> list[Value]:
    lane, lanes = lane_and_lanes()
    return [2 * lane + lanes * (n & ~1) + n % 2 for n in range(cells)]


class Access:
    """One view at one step. Cells are zero-extended bits. `element` is an element word of `interpreter.opcodes`."""

    def __init__(self, launch: InterpreterArguments, place: Place, pointer: Value, position: Value) -> None:
        self._words, self._cells, self._place, self._position = launch.words, launch.cells, place, position
        self.start = pointer + offset_of(launch.words, position + 16, place.row)

    def read_dense(self, size: int, use: Callable[[Values], Values], like: Values) -> list[Value]:
        """`use(cells)`, which is traced once for each way of reading, so that it can follow the loads closely."""
        last = self._place.readable - 1

        def whole() -> Values:
            return pairs(self._whole_pairs(size))

        def pairs(addresses: Values) -> Values:
            return use([cell for address in addresses for cell in load_elements(address, size, 2)])

        def ragged() -> Values:
            return pairs([_at(self.start, least(column, last - 1), size) for column in own_columns(self._cells)[::2]])

        def singles() -> Values:
            return use(
                [
                    load_elements(_at(self.start, least(column, last), size), size, 1)[0]
                    for column in own_columns(self._cells)
                ]
            )

        return branch(self._is_paired(size), lambda: branch(self._is_whole(), whole, ragged, like), singles, like)

    def write_dense(self, size: int, cells: Values) -> None:
        def write(count: int) -> None:
            for n, column in list(enumerate(own_columns(self._cells)))[::count]:
                store_elements(_at(self.start, column, size), cells[n : n + count], size, column < self._place.writable)

        def whole() -> None:
            for n, address in enumerate(self._whole_pairs(size)):
                store_elements(address, cells[2 * n : 2 * n + 2], size, None)

        pairs = partial(
            branch, self._place.writable == cute.arch.block_dim()[0] * self._cells, whole, partial(write, 2), []
        )
        branch(self._is_paired(size), pairs, partial(write, 1), [])

    def read(self, element: Value) -> list[Value]:
        addresses = self._addresses(element)
        return by_size(element & 3, lambda size: [load_elements(at, size, 1)[0] for at in addresses], addresses)

    def write(self, element: Value, cells: Values) -> None:
        addresses = self._addresses(element)

        def write(size: int) -> None:
            for address, cell, column in zip(addresses, cells, own_columns(self._cells), strict=True):
                store_elements(address, [cell], size, column < self._place.writable)

        by_size(element & 3, write)

    def _whole_pairs(self, size: int) -> list[Value]:
        lane, lanes = lane_and_lanes()
        first = _at(self.start, lane, 2 * size)
        return [_at(first, lanes, n * size) for n in range(0, self._cells, 2)]

    def _is_paired(self, size: int) -> Value:
        return ((Int32(self.start) & (2 * size - 1)) | (self._place.readable & 1)) == 0

    def _is_whole(self) -> Value:
        return self._place.readable == cute.arch.block_dim()[0] * self._cells

    def _addresses(self, element: Value) -> list[Value]:
        columns = [least(column, self._place.readable - 1) for column in own_columns(self._cells)]
        stride, terms = load(CONSTANT, self._words + Int64(self._position), Int64, 2)

        def tabled() -> list[Value]:
            table = self._words + stride + offset_of(self._words, Int32(terms), self._place.row) * 8
            return [self.start + load("global.nc", _at(table, column, 8), Int64)[0] for column in columns]

        def strided() -> list[Value]:
            return [self.start + joined(column, 0, Int64) * stride for column in columns]

        return branch((element & TABLED_COLUMNS) != 0, tabled, strided, [self.start] * self._cells)


def _at(start: Value, column: Value, size: int) -> Value:
    return instruction("mad.wide.s32", Int64, column, Int32(size), start)
