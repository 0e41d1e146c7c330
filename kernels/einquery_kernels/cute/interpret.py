"""One kernel that runs any formula over any views: maps, row formulas, reductions and converting copies.

The space is rows by columns. A block is (threads of a row, rows). A thread takes pairs of neighbouring columns, with
its row's threads interleaved, and at step `s` works on the row numbered `its number + s * rows`. Every thread of a
block runs the same instructions for the same number of steps; one past the end reads row 0 and writes nothing.
`cuda.opcodes` describes the instructions.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.opcodes import (
    CELLS,
    EXCHANGE_BYTES,
    IMMEDIATE,
    MAX_THREADS,
    REVERSED,
    TABLED_COLUMNS,
    Code,
)
from einquery_kernels.cute.arithmetic import (
    BINARY,
    IDENTITIES,
    LONG,
    UNARY,
    across_lanes,
    can_divide_quickly,
    in_turns,
    is_true,
    quotient,
    reciprocal,
    tree,
)
from einquery_kernels.cute.elements import by_size, load_elements, narrowed, store_elements, widened
from einquery_kernels.cute.terms import CONSTANT, offset_of
from einquery_kernels.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    instruction,
    joined,
    least,
    load,
    ptx,
    repeat,
    select,
    shared_base,
    store,
    switch,
    when,
)
from einquery_kernels.formula import Op


class Launch(NamedTuple):
    words: Value  # the program, then what it refers to
    out: Value
    program_bytes: Value
    columns: Value
    rows: Value  # that run at once
    total_rows: Value
    steps: Value
    slot_bytes: Value  # for each thread: an odd multiple of 16, which spreads threads over the banks
    pointers: tuple[Value, ...]


class State(NamedTuple):
    following: Value  # where the next instruction is
    step: Value
    row: Value
    readable: Value  # columns, from this step's first
    writable: Value  # the same, or 0 past the end
    truth: Value  # a bit for each cell
    cells: tuple[Value, ...]

    def flat(self) -> list[Value]:
        return [*self[:-1], *self.cells]

    @classmethod
    def of(cls, values: Values) -> State:
        return cls(*values[:-CELLS], tuple(values[-CELLS:]))  # type: ignore[call-arg]


class _Instruction:
    """Traces each code's effect on the state."""

    def __init__(self, launch: Launch, state: State, words: Values) -> None:
        self.launch, self.state = launch, state
        head, tail, low, high = words
        self.code, self.form, self.a = head & 0xFF, (head >> 8) & 0xFF, (head >> 16) & 0xFFFF
        self.b, self.target = tail & 0xFFFF, (tail >> 16) & 0xFFFF
        self.position, self.constant = low, joined(low, high, Float64)
        self.lane, self.local_row, _ = cute.arch.thread_idx()
        self.lanes, self.block_rows, _ = cute.arch.block_dim()
        self.thread = self.local_row * self.lanes + self.lane
        self.slots = shared_base() + EXCHANGE_BYTES + self.thread * launch.slot_bytes

    def run(self) -> State:
        def case(code: Code) -> list[Value]:
            return self.state._replace(**getattr(self, code.name.lower())() or {}).flat()

        return State.of(switch(self.code, {code: partial(case, code) for code in Code}, self.state.flat()))

    def seek(self) -> dict[str, Any]:
        launch = self.launch
        first = Int64(cute.arch.block_idx()[0]) * Int64(self.block_rows) + Int64(self.local_row)
        row = first + Int64(self.state.step) * launch.rows
        inside = (first < launch.rows) & (row < launch.total_rows)
        row = select(inside, row, 0)
        left = launch.columns - offset_of(launch.words, self.position, row)
        readable = Int32(least(left, Int64(self.lanes * CELLS)))
        return {"row": row, "readable": readable, "writable": select(inside, readable, 0)}

    def next(self) -> dict[str, Any]:
        again = self.state.step + 1 < self.launch.steps
        following = select(again, self.position, self.state.following)
        return {"step": select(again, self.state.step + 1, 0), "following": following}

    def load(self) -> dict[str, Any]:
        start, stride, paired = self._access(self._pointer())
        last = self.state.readable - 1

        def pairs(size: int) -> list[Value]:
            addresses = [_at(start, least(column, last - 1), size) for column in self._columns()[::2]]
            return [cell for address in addresses for cell in load_elements(address, size, 2)]

        def singles() -> list[Value]:
            addresses = self._addresses(start, stride, [least(column, last) for column in self._columns()])
            return by_size(
                self.form & 3, lambda size: [load_elements(address, size, 1)[0] for address in addresses], like
            )

        like = [Int64(0)] * CELLS
        bits = branch(paired, lambda: by_size(self.form & 3, pairs, like), singles, like)
        return {"cells": [bitcast(cell, Float64) for cell in widened(self.b, bits)]}

    def load_scalar(self) -> None:
        address = self._pointer() + offset_of(self.launch.words, self.position + 16, self.state.row)
        bits = by_size(self.form & 3, lambda size: load_elements(address, size, 1), [Int64(0)])
        store("shared", self.slots + self.target, widened(self.b, bits))

    def output(self) -> dict[str, Any]:
        start, stride, paired = self._access(self.launch.out)
        bits = narrowed(self.b, [bitcast(cell, Int64) for cell in self.state.cells])
        columns, limit = self._columns(), self.state.writable

        def pairs(size: int) -> None:
            for n in range(0, CELLS, 2):
                store_elements(_at(start, columns[n], size), bits[n : n + 2], size, columns[n] < limit)

        def singles(size: int, addresses: Values) -> None:
            for address, cell, column in zip(addresses, bits, columns, strict=True):
                store_elements(address, [cell], size, column < limit)

        def scattered() -> list[Value]:
            addresses = self._addresses(start, stride, [least(column, self.state.readable - 1) for column in columns])
            return by_size(self.form & 3, partial(singles, addresses=addresses))

        branch(paired, lambda: by_size(self.form & 3, pairs), scattered, [])
        return {"cells": [bitcast(cell, Float64) for cell in bits]}  # keeping the old ones too would spill

    def output_scalar(self) -> None:
        address = self.launch.out + offset_of(self.launch.words, self.position + 16, self.state.row)
        store("global", address, [self._scalar(self.a)], only_if=(self.lane == 0) & (self.state.writable > 0))

    def fetch(self) -> dict[str, Any]:
        return {"cells": self._vector()}

    def spread(self) -> dict[str, Any]:
        return {"cells": [self._scalar(self.a)] * CELLS}

    def spill(self) -> None:
        for n in range(0, CELLS, 2):
            pair = self.state.cells[n : n + 2]
            store("shared", self.slots + self.target + 8 * n, pair, only_if=self.state.writable > 0)

    def unary(self) -> dict[str, Any]:
        functions = {**UNARY, Op.MUL: lambda a: a * a}

        def apply(op: Op) -> list[Value]:
            return self._by_pairs(op, lambda _, pair: [functions[op](cell) for cell in pair])

        return {"cells": switch(self.form, {op: partial(apply, op) for op in functions}, self.state.cells)}

    def binary(self) -> dict[str, Any]:
        when(self.b != 0, lambda: store("shared", self.slots, [self._scalar(self.a)] * 2))
        start, stride = self.slots + select(self.b != 0, 0, self.a), select(self.b != 0, 0, Int32(8))
        cells, truth = self.state.cells, self.state.truth

        def operands(first: Value, pair: Values, swapped: Value) -> list[tuple[Value, Value]]:
            # The other operand is read a pair at a time, so that it never needs a second set of registers.
            both = zip(pair, load("shared", start + first * stride, Float64, 2), strict=True)
            return [(select(swapped, b, a), select(swapped, a, b)) for a, b in both]

        def every(swapped: bool) -> Iterator[tuple[Value, Value]]:
            return (both for n in range(0, CELLS, 2) for both in operands(n, cells[n : n + 2], swapped))

        def apply(op: Op, swapped: Value) -> list[Value]:
            return self._by_pairs(op, lambda n, pair: [BINARY[op](*both) for both in operands(n, pair, swapped)])

        def choose(swapped: bool) -> list[Value]:
            return [select((truth & (1 << n)) != 0, a, b) for n, (a, b) in enumerate(every(swapped))]

        def divide(swapped: bool) -> list[Value]:
            quick = tree(operator.and_, [can_divide_quickly([a], [b]) for a, b in every(swapped)])
            slowly = partial(apply, Op.DIV, swapped)
            return branch(quick, lambda: [quotient(a, b, reciprocal(b)) for a, b in every(swapped)], slowly, cells)

        cases: dict[int, Callable[[], Values]] = {op: partial(apply, op, False) for op in BINARY if op not in LONG}
        cases.update({op + REVERSED: partial(apply, op, True) for op in (Op.SUB, Op.LT, Op.LE)})
        for op, function in ((Op.SELECT, choose), (Op.DIV, divide)):
            cases.update({op: partial(function, False), op + REVERSED: partial(function, True)})
        rare = {op: partial(apply, op, self.form >= REVERSED) for op in (Op.FMOD, Op.POW)}
        cases[Op.POW] = lambda: switch(self.form & ~REVERSED, rare, cells)
        return {"cells": switch(self.form, cases, cells)}

    def by_scalar(self) -> dict[str, Any]:
        cells, b = self.state.cells, self._scalar(self.a)

        def quickly() -> list[Value]:
            inverse = reciprocal(b)
            return [quotient(a, b, inverse) for a in cells]

        def slowly() -> list[Value]:
            return in_turns(lambda _, pair: [a / b for a in pair], cells)

        cases = {
            Op.ADD: lambda: [a + b for a in cells],
            Op.SUB: lambda: [a - b for a in cells],
            Op.MUL: lambda: [a * b for a in cells],
            Op.DIV: lambda: branch(can_divide_quickly(cells, [b]), quickly, slowly, cells),
        }
        return {"cells": switch(self.form, cases, cells)}

    def scalar(self) -> None:
        a, b = self._scalar(self.a), self._scalar(self.b)
        cases: dict[Op, Callable[[], Values]] = {op: partial(_listed, f, a) for op, f in UNARY.items()}
        cases.update({op: partial(_listed, f, a, b) for op, f in BINARY.items()})
        cases[Op.SELECT] = lambda: [select(self.state.truth != 0, a, b)]
        cases[Op.CONSTANT] = lambda: [a]
        store("shared", self.slots + self.target, switch(self.form, cases, [a]))

    def test(self) -> dict[str, Any]:
        bits = [select(is_true(cell), Int32(1 << n), 0) for n, cell in enumerate(self.state.cells)]
        return {"truth": tree(lambda a, b: a | b, bits)}

    def test_scalar(self) -> dict[str, Any]:
        return {"truth": select(is_true(self._scalar(self.a)), Int32(-1), 0)}

    def fold(self) -> None:
        cells, columns, limit = self.state.cells, self._columns(), self.state.writable

        def folded(op: Op) -> list[Value]:
            def ragged() -> list[Value]:
                kept = [select(column < limit, a, IDENTITIES[op]) for a, column in zip(cells, columns, strict=True)]
                return [tree(BINARY[op], kept)]

            (total,) = branch(columns[-1] < limit, lambda: [tree(BINARY[op], cells)], ragged, cells[:1])
            return [BINARY[op](self._scalar(self.a), total)]

        self._reduce(folded)

    def row(self) -> None:
        def combined(op: Op) -> list[Value]:
            value = across_lanes(BINARY[op], self._scalar(self.a), self.lanes)

            def across_warps() -> list[Value]:
                lane, warps = self.thread & 31, self.lanes >> 5
                store("shared", shared_base() + (self.thread >> 5) * 8, [value], only_if=lane == 0)
                cute.arch.barrier()
                (part,) = load("shared", shared_base() + (self.local_row * warps + least(lane, warps - 1)) * 8, Float64)
                cute.arch.barrier()
                return [across_lanes(BINARY[op], select(lane < warps, part, IDENTITIES[op]), 32)]

            return branch(self.lanes > 32, across_warps, lambda: [value], [value])

        self._reduce(combined)

    def _by_pairs(self, op: Op, function: Callable[[Value, Values], Values]) -> list[Value]:
        cells = self.state.cells
        if op in LONG:
            return in_turns(function, cells)
        return [cell for n in range(0, CELLS, 2) for cell in function(n, cells[n : n + 2])]

    def _reduce(self, body: Callable[[Op], Values]) -> None:
        total = switch(self.form, {op: partial(body, op) for op in IDENTITIES}, [self.constant])
        store("shared", self.slots + self.target, total)

    def _columns(self) -> list[Value]:
        # Opaque, or the compiler would hold all of these in registers for the whole program.
        (lane,) = ptx("mov.b32 $0, $1;", [Int32], self.lane, pure=False)
        (lanes,) = ptx("mov.b32 $0, $1;", [Int32], self.lanes, pure=False)
        return [2 * lane + lanes * (n & ~1) + n % 2 for n in range(CELLS)]

    def _pointer(self) -> Value:
        pointers = self.launch.pointers

        def among(numbers: range) -> list[Value]:
            pointer = pointers[numbers[0]]
            for number in numbers[1:]:
                pointer = select(self.a == number, pointers[number], pointer)
            return [pointer]

        return branch(self.a < 4, lambda: among(range(4)), lambda: among(range(4, len(pointers))), pointers[:1])[0]

    def _access(self, pointer: Value) -> tuple[Value, Value, Value]:
        """The address of this step's first column, the stride, and whether columns can move in aligned pairs."""
        words = self.launch.words
        (stride,) = load(CONSTANT, words + Int64(self.position), Int64)
        start = pointer + offset_of(words, self.position + 16, self.state.row)
        size = Int32(1) << (self.form & 3)
        misfit = (Int32(start) & (2 * size - 1)) | (self.state.readable & 1) | (self.form & TABLED_COLUMNS)
        return start, stride, (misfit == 0) & (stride == Int64(size))

    def _addresses(self, start: Value, stride: Value, columns: Values) -> list[Value]:
        def tabled() -> list[Value]:
            # In place of a stride stands the position of the table, then that of the terms that index it.
            words = self.launch.words
            (terms,) = load(CONSTANT, words + Int64(self.position) + 8, Int32)
            table = words + stride + offset_of(words, terms, self.state.row) * 8
            return [start + load("global.nc", _at(table, column, 8), Int64)[0] for column in columns]

        def strided() -> list[Value]:
            return [start + joined(column, 0, Int64) * stride for column in columns]

        return branch((self.form & TABLED_COLUMNS) != 0, tabled, strided, [start] * CELLS)

    def _scalar(self, slot: Value) -> Value:
        (stored,) = load("shared", self.slots + select(slot == IMMEDIATE, 0, slot), Float64)
        return select(slot == IMMEDIATE, self.constant, stored)

    def _vector(self) -> list[Value]:
        return [cell for n in range(0, CELLS, 2) for cell in load("shared", self.slots + self.a + 8 * n, Float64, 2)]


def _at(start: Value, column: Value, size: int) -> Value:
    return instruction("mad.wide.s32", Int64, column, Int32(size), start)


def _listed(function: Callable[..., Value], *arguments: Value) -> list[Value]:
    return [function(*arguments)]


def _interpret(launch: Launch) -> None:
    def cycle(*values: Value) -> tuple[Value, list[Value]]:
        state = State.of(values)
        words = load(CONSTANT, launch.words + Int64(state.following), Int32, 4)
        state = _Instruction(launch, state._replace(following=state.following + 16), words).run()
        return state.following < launch.program_bytes, state.flat()

    zero = Int32(0)
    repeat(cycle, State(zero, zero, Int64(0), zero, zero, zero, (Float64(0),) * CELLS).flat())


def make() -> Any:
    @cute.kernel
    def kernel(arguments: tuple) -> None:
        _interpret(Launch(*arguments[:8], arguments[8:]))  # type: ignore[call-arg]

    @cute.jit
    def entry(lanes: Int32, block_rows: Int32, blocks: Int32, shared: Int32, *arguments: Any) -> None:
        kernel(arguments[:-1]).launch(
            grid=(blocks, 1, 1),
            block=(lanes, block_rows, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=1,
            smem=shared,
            stream=arguments[-1],
        )

    return entry
