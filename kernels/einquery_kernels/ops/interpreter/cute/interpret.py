"""One kernel that runs any formula over any views: maps, row formulas, reductions and converting copies.

Every thread of a block runs the same instructions, for the same number of steps. `interpreter.opcodes` describes them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute import arithmetic
from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES, LONG, UNARY, in_turns, tree
from einquery_kernels.cuda.cute.elements import by_size, load_elements, narrowed, widened
from einquery_kernels.cuda.cute.terms import CONSTANT
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    joined,
    load,
    repeat,
    select,
    shared_base,
    store,
    switch,
    when,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.interpreter import opcodes
from einquery_kernels.ops.interpreter.cute import cluster
from einquery_kernels.ops.interpreter.cute.cells import Access, InterpreterArguments, Place, own_columns, seek
from einquery_kernels.ops.interpreter.opcodes import CONVERSION_SHIFT, EXCHANGE_BYTES, IMMEDIATE, REVERSED, Code, Read

Changes = dict[str, Any]


class State(NamedTuple):
    following: Value  # where the next instruction is
    step: Value
    truth: Value  # a bit for each cell
    place: Place
    cells: Values

    def flat(self) -> list[Value]:
        return [self.following, self.step, self.truth, *self.place, *self.cells]

    @classmethod
    def of(cls, values: Values) -> State:
        return cls(values[0], values[1], values[2], Place(*values[3:6]), values[6:])


class _Instruction:
    """Traces one case of the dispatch. Each code has a method, which takes the form and gives changes to the state."""

    def __init__(self, launch: InterpreterArguments, state: State, words: Values) -> None:
        self.wide = launch.cells == opcodes.WIDE_CELLS
        self.launch, self.state, self.cells = launch, state, state.cells
        head, tail, low, high = words
        self.a, self.b, self.target = (head >> 16) & 0xFFFF, tail & 0xFFFF, (tail >> 16) & 0xFFFF
        self.position, self.constant = low, joined(low, high, Float64)
        self.lane, self.local_row, _ = cute.arch.thread_idx()
        self.lanes = cute.arch.block_dim()[0]
        self.thread = self.local_row * self.lanes + self.lane
        self.slots = shared_base() + EXCHANGE_BYTES + self.thread * launch.slot_bytes

    def run(self, code: Code, form: int) -> list[Value]:
        return self.state._replace(**getattr(self, code.name.lower())(form) or {}).flat()

    def next(self, _: int) -> Changes:
        again = self.state.step + 1 < self.launch.steps
        step, following = select(again, self.state.step + 1, 0), select(again, self.position, self.state.following)
        return {"step": step, "following": following, "place": seek(self.launch, step)}

    def load(self, _: int) -> Changes:
        return {"cells": _floats(self.b >> CONVERSION_SHIFT, self._input().read(self.b))}

    def load_dense(self, form: int) -> Changes:
        read, size = opcodes.DENSE_READS[form]
        return {"cells": self._input().read_dense(size, partial(_floats, read), self.cells)}

    def load_scalar(self, _: int) -> None:
        address = self._input().start
        bits = by_size(self.b & 3, lambda size: load_elements(address, size, 1), [address])
        store("shared", self.slots + self.target, widened(self.b >> CONVERSION_SHIFT, bits))

    def output(self, _: int) -> Changes:
        bits = narrowed(self.b >> CONVERSION_SHIFT, [bitcast(cell, Int64) for cell in self.cells])
        self._output().write(self.b, bits)
        return {"cells": [bitcast(cell, Float64) for cell in bits]}  # keeping the old ones too would spill

    def output_dense(self, form: int) -> None:
        write, size = opcodes.DENSE_WRITES[form]
        bits = narrowed(write, [bitcast(cell, Int64) for cell in self.cells])
        self._output().write_dense(size, bits)

    def output_scalar(self, _: int) -> None:
        first = (self.lane == 0) & (self.state.place.writable > 0)
        store("global", self._output().start, [self._scalar(self.a)], only_if=first)

    def fetch(self, _: int) -> Changes:
        return {
            "cells": [
                a
                for n in range(0, self.launch.cells, 2)
                for a in load("shared", self.slots + self.a + 8 * n, Float64, 2)
            ]
        }

    def spread(self, _: int) -> Changes:
        return {"cells": [self._scalar(self.a)] * self.launch.cells}

    def spill(self, _: int) -> None:
        for n in range(0, self.launch.cells, 2):
            store("shared", self.slots + self.target + 8 * n, self.cells[n : n + 2])

    def accumulate(self, op: Op) -> None:
        for n in range(0, self.launch.cells, 2):
            address = self.slots + self.target + 8 * n
            totals = list(map(BINARY[op], load("shared", address, Float64, 2), self.cells[n : n + 2]))
            store("shared", address, totals, only_if=self.state.place.writable > 0)

    def unary(self, op: Op) -> Changes:
        function = UNARY.get(op, lambda a: a * a)
        plainly, cells = partial(self._by_pairs, op, lambda _, pair: [function(cell) for cell in pair]), self.cells
        if op == Op.EXP:
            mild = arithmetic.are_mild(cells)
            return {"cells": branch(mild, lambda: list(map(arithmetic.mild_exp, cells)), plainly, cells)}
        return {"cells": plainly()}

    def binary(self, form: int) -> Changes:
        when(self.b != 0, lambda: store("shared", self.slots, [self._scalar(self.a)] * 2))
        start, stride = self.slots + select(self.b != 0, 0, self.a), select(self.b != 0, 0, Int32(8))
        op, cells = Op(form % REVERSED), self.cells

        def operands(first: Value, pair: Values) -> list[Values]:
            # The other operand is read a pair at a time, so that it never needs a second set of registers.
            both = zip(pair, load("shared", start + first * stride, Float64, 2), strict=True)
            return [(b, a) if form >= REVERSED else (a, b) for a, b in both]

        def every() -> Iterator[Values]:
            return (both for n in range(0, self.launch.cells, 2) for both in operands(n, cells[n : n + 2]))

        def plainly() -> list[Value]:
            return self._by_pairs(op, lambda n, pair: [BINARY[op](*both) for both in operands(n, pair)])

        def quickly() -> list[Value]:
            return [arithmetic.quotient(a, b, arithmetic.reciprocal(b)) for a, b in every()]

        if op == Op.SELECT:
            return {"cells": [select((self.state.truth & _bit(n)) != 0, a, b) for n, (a, b) in enumerate(every())]}
        if op == Op.DIV:
            quick = tree(operator.and_, [arithmetic.can_divide_quickly([a], [b]) for a, b in every()])
            return {"cells": branch(quick, quickly, plainly, cells)}
        return {"cells": plainly()}

    def by_scalar(self, op: Op) -> Changes:
        b = self._scalar(self.a)
        return {"cells": arithmetic.divided(self.cells, b) if op == Op.DIV else [BINARY[op](a, b) for a in self.cells]}

    def by_float64(self, op: Op, read: Read = Read.BITS, size: int = 8) -> Changes:
        def use(bits: Values) -> Values:
            return list(map(BINARY[op], self.cells, _floats(read, bits)))

        return {"cells": self._input().read_dense(size, use, self.cells)}

    def by_float32(self, op: Op) -> Changes:
        return self.by_float64(op, Read.F32, 4)

    def scalar(self, op: Op) -> None:
        value = self._scalar(self.a)
        if op == Op.SELECT:
            value = select(self.state.truth != 0, value, self._scalar(self.b))
        elif op != Op.CONSTANT:
            value = UNARY[op](value) if op in UNARY else BINARY[op](value, self._scalar(self.b))
        store("shared", self.slots + self.target, [value])

    def test(self, _: int) -> Changes:
        return {"truth": _packed([arithmetic.is_true(cell) for cell in self.cells])}

    def test_scalar(self, _: int) -> Changes:
        return {"truth": select(arithmetic.is_true(self._scalar(self.a)), Int32(-1), 0)}

    def test_mask(self, _: int) -> Changes:
        (truth,) = self._input().read_dense(1, lambda bits: [_packed([Int32(a) != 0 for a in bits])], [Int32(0)])
        return {"truth": truth}

    def fold(self, form: Op) -> None:
        cells, limit, op = self.cells, self.state.place.writable, Op.ADD if form == Op.MUL else form

        def ragged() -> list[Value]:
            inside = [
                select(column < limit, a, IDENTITIES[op])
                for column, a in zip(own_columns(len(cells)), cells, strict=True)
            ]
            return [arithmetic.fold(form, inside)]

        (own,) = branch(
            limit == self.lanes * self.launch.cells, lambda: [arithmetic.fold(form, cells)], ragged, cells[:1]
        )
        own = BINARY[op](self._scalar(self.a), own)
        store(
            "shared",
            self.slots + self.target,
            branch(self.b != 0, lambda: self._over_row(op, own), lambda: [own], [own]),
        )

    def _over_row(self, op: Op, own: Value) -> list[Value]:
        def across_blocks() -> list[Value]:
            return [cluster.across_cluster(op, own, _cluster_area(self.launch), self.b - 1, self.state.step)]

        def within_block() -> list[Value]:
            return [cluster.across_block(op, own)]

        return (
            branch(cluster.blocks_in_cluster() > 1, across_blocks, within_block, [own]) if self.wide else within_block()
        )

    def _by_pairs(self, op: Op, function: Callable[[Value, Values], Values]) -> list[Value]:
        if op in LONG:
            return in_turns(function, self.cells)
        return [cell for n in range(0, self.launch.cells, 2) for cell in function(n, self.cells[n : n + 2])]

    def _input(self) -> Access:
        pointers = self.launch.pointers

        def among(numbers: range) -> list[Value]:
            pointer = pointers[numbers[0]]
            for number in numbers[1:]:
                pointer = select(self.a == number, pointers[number], pointer)
            return [pointer]

        (pointer,) = branch(self.a < 3, lambda: among(range(3)), lambda: among(range(3, len(pointers))), pointers[:1])
        return Access(self.launch, self.state.place, pointer, self.position)

    def _output(self) -> Access:
        return Access(self.launch, self.state.place, self.launch.out, self.position)

    def _scalar(self, slot: Value) -> Value:
        (stored,) = load("shared", self.slots + select(slot == IMMEDIATE, 0, slot), Float64)
        return select(slot == IMMEDIATE, self.constant, stored)


def _cluster_area(launch: InterpreterArguments) -> Value:
    return shared_base() + EXCHANGE_BYTES + cute.arch.block_dim()[0] * launch.slot_bytes


def _floats(read: Value, bits: Values) -> list[Value]:
    return [bitcast(cell, Float64) for cell in widened(read, bits)]


def _bit(number: int) -> Value:
    return Int32(1 << number if number < 31 else -(1 << 31))


def _packed(truths: Values) -> Value:
    return tree(operator.or_, [select(truth, _bit(n), 0) for n, truth in enumerate(truths)])


def _interpret(launch: InterpreterArguments, tier: opcodes.Tier) -> None:
    known = [key for key in opcodes.OPCODES if opcodes.tier_of(*key) <= tier]

    def cycle(*values: Value) -> tuple[Value, list[Value]]:
        state = State.of(values)
        words = load(CONSTANT, launch.words + Int64(state.following), Int32, 4)
        instruction = _Instruction(launch, state._replace(following=state.following + 16), words)
        cases = {opcode: partial(instruction.run, *key) for opcode, key in enumerate(known)}
        updated = switch(words[0] & 0xFFFF, cases, values)
        return State.of(updated).following < launch.program_bytes, updated

    if launch.cells == opcodes.WIDE_CELLS:
        when(cluster.blocks_in_cluster() > 1, lambda: cluster.prepare(_cluster_area(launch)))
    zero = Int32(0)
    repeat(cycle, State(zero, zero, zero, seek(launch, zero), [Float64(0)] * launch.cells).flat())


def make(tier: str, wide: bool = False) -> Any:
    cells = opcodes.WIDE_CELLS if wide else opcodes.CELLS

    def run(*arguments: Value) -> None:
        _interpret(InterpreterArguments(cells, *arguments[:8], arguments[8:]), opcodes.Tier[tier])  # type: ignore[call-arg]

    threads = opcodes.LEAN_THREADS if tier == "LEAN" and not wide else opcodes.MAX_THREADS
    return cluster.entry_of_rows(run, threads, clustered=wide, jump_tables=True)
