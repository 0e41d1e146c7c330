"""A formula's values at a few entries of one column. `sample.program` describes the arguments and the instructions.

Nothing here needs the other lanes of a warp, so a kernel may call it from any branch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES, LONG, UNARY, is_true
from einquery_kernels.cuda.cute.elements import by_size, load_elements, widened
from einquery_kernels.cuda.cute.terms import CONSTANT, offset_of
from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    halves,
    load,
    loop,
    select,
    shared_base,
    store,
    switch,
    when,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.sample.sizes import CELLS, PLAIN_OPS, PREVIOUS, THREADS

Evaluate = Callable[[Values, Values], list[Value]]
"""Takes the entries of the first cursor and of the second, as Int32."""


def evaluator(plain: bool, arguments: Values, column: Value, shared: int = 0) -> Evaluate:
    """`shared` bytes belong to the kernel itself."""
    return _plain(arguments, column) if plain else partial(_interpret, arguments, column, shared)


def by_reduction(reduction: Value, body: Callable[[Callable[..., Value], Value], Any], like: Values) -> list[Value]:
    """Run `body(combine, identity)` for ADD, MIN or MAX."""
    cases = {op: partial(body, BINARY[op], Float64(IDENTITIES[op])) for op in (Op.MIN, Op.MAX, Op.ADD)}
    return switch(reduction, cases, like)


def identity_of(reduction: Value) -> Value:
    extreme = select(reduction == int(Op.MIN), Float64(IDENTITIES[Op.MIN]), Float64(IDENTITIES[Op.MAX]))
    return select(reduction == int(Op.ADD), Float64(0), extreme)


def folded(reduction: Value, total: Value, values: Values, wanted: Values) -> Value:
    """The total with each wanted value taken in, one after another."""

    def fold(combine: Callable[..., Value], _: Value) -> list[Value]:
        result = total
        for value, is_wanted in zip(values, wanted, strict=True):
            result = select(is_wanted, combine(result, value), result)
        return [result]

    return by_reduction(reduction, fold, [total])[0]


def _looked_up(positions: Value, entries: Values) -> list[Value]:
    def through() -> list[Value]:
        return [load("global.nc", positions + Int64(entry) * 4, Int32)[0] for entry in entries]

    return branch(positions != 0, through, lambda: entries, entries)


def _plain(arguments: Values, column: Value) -> Evaluate:
    words, op, *rest = arguments
    inputs = rest[:5], rest[5:]
    bases = [base + offset_of(words, terms, column) for base, _, _, terms, _ in inputs]

    def evaluate(*cursors: Values) -> list[Value]:
        like = [Float64(0)] * len(cursors[0])
        rows = [_looked_up(own[1], entries) for own, entries in zip(inputs, cursors, strict=True)]

        def cells(number: int) -> list[Value]:
            addresses = [bases[number] + Int64(row) * inputs[number][2] for row in rows[number]]
            return branch(
                inputs[number][4] == 8,
                lambda: [load("global.nc", address, Float64)[0] for address in addresses],
                lambda: [Float64(load("global.nc", address, Float32)[0]) for address in addresses],
                like,
            )

        a, b = branch(op == int(Op.INPUT), lambda: like, partial(cells, 0), like), cells(1)
        cases = {key: partial(_each, BINARY.get(key, lambda _, second: second), a, b) for key in PLAIN_OPS}
        return switch(op, cases, like)

    return evaluate


def _each(function: Callable[..., Value], *operands: Values) -> list[Value]:
    return list(map(function, *operands))


def _in_turns(function: Callable[..., Value], *operands: Values) -> list[Value]:
    """As `_each`, with one copy of the function's code. Registers cannot be indexed, so they rotate."""
    count = len(operands[0])

    def turn(_: Value, *state: Value) -> list[Value]:
        return [*state[1:], function(*state[::count])]

    return loop(Int32(0), count, 1, turn, [cell for operand in operands for cell in operand])[-count:]


def _interpret(arguments: Values, column: Value, shared: int, first: Values, second: Values) -> list[Value]:
    words, start, stop, *pointers = arguments
    slots = shared_base() + shared + cute.arch.thread_idx()[0] * 8

    def places(slot: Value) -> list[Value]:
        return [slots + slot * (CELLS * THREADS * 8) + n * THREADS * 8 for n in range(len(first))]

    def read_input(described: Value) -> list[Value]:
        stride, packed = load(CONSTANT, words + described, Int64, 2)
        terms, kinds = halves(packed)
        pairs: dict[int, Any] = {
            number: partial(list, pointers[2 * number :][:2]) for number in range(len(pointers) // 2)
        }
        base, positions = switch(kinds & 255, pairs, pointers[:2])
        entries = [select((kinds & 256) != 0, b, a) for a, b in zip(first, second, strict=True)]
        base = base + offset_of(words, terms, column)
        addresses = [base + Int64(row) * stride for row in _looked_up(positions, entries)]
        bits = by_size((kinds >> 16) & 255, lambda size: [load_elements(a, size, 1)[0] for a in addresses], addresses)
        return [bitcast(cell, Float64) for cell in widened(kinds >> 24, bits)]

    def step(position: Value, *previous: Value) -> list[Value]:
        head, immediate = load(CONSTANT, words + Int64(position), Int64, 2)
        op, packed = halves(head)

        def operand(number: int) -> list[Value]:
            slot = (packed >> 8 * number) & 255
            return branch(
                slot == PREVIOUS,
                lambda: previous,
                lambda: [load("shared", at, Float64)[0] for at in places(slot)],
                previous,
            )

        a, b = operand(0), operand(1)
        cases: dict[Op, Callable[[], Any]] = {
            Op.INPUT: partial(read_input, immediate),
            Op.CONSTANT: lambda: [bitcast(immediate, Float64)] * len(previous),
            Op.SELECT: lambda: _each(lambda test, x, y: select(is_true(test), x, y), a, b, operand(2)),
        }
        for table, operands in ((UNARY, [a]), (BINARY, [a, b])):
            cases |= {key: partial(_in_turns if key in LONG else _each, own, *operands) for key, own in table.items()}
        result, target = switch(op, cases, previous), (packed >> 24) & 255

        def keep() -> None:
            for at, value in zip(places(target), result, strict=True):
                store("shared", at, [value])

        when(target != PREVIOUS, keep)
        return result

    return loop(start, stop, 16, step, [Float64(0)] * len(first))
