"""A formula over entries and columns, as the arguments of a kernel. All modes but that of the entries are columns.

A kernel has two cursors, which are the same entry except in a product of two sparse operands. One operation on two
float inputs has a *plain* variant of each kernel. Any other formula is interpreted, from 16-byte instructions:

    int32 operation | a byte each: three operands, the target | int64: a constant, or where an input is described
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.encoding import read_as_float
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.formula import MAX_INPUTS, Formula, Op, Reduction, simplified
from einquery_kernels.layout import Mode
from einquery_kernels.ops.interpreter.launch import signs_of
from einquery_kernels.ops.sample.sizes import CELLS, PLAIN_OPS, PREVIOUS, THREADS
from einquery_kernels.segments import Indexed, flat_stride

COMBINING: dict[Reduction, Op] = {"sum": Op.ADD, "min": Op.MIN, "max": Op.MAX}


class Family(NamedTuple):
    """The two variants of a kernel. Each takes its own arguments, and then those of its formula."""

    plain: Variant
    interpreted: Variant

    @classmethod
    def of(cls, name: str, source: str, signature: str, **options: object) -> Family:
        plain = f"i32 i32 {signature} i64 i32" + " i64 i64 i64 i32 i32" * 2
        interpreted = f"i32 i32 {signature} i64 i32 i32" + " i64" * 2 * MAX_INPUTS
        return cls(
            Variant(f"{name}_plain", source, plain, {**options, "plain": True}),
            Variant(name, source, interpreted, {**options, "plain": False}),
        )


class _Source(NamedTuple):
    stride: int  # along the entries
    columns: tuple[Mode, ...]
    dtype: np.dtype
    cursor: int | None  # None where both are the same


@dataclass(frozen=True, eq=False)
class _Program:
    words: np.ndarray
    head: tuple[int, ...]  # a plain formula's operation, or else where its instructions start and end
    plain: tuple[tuple[int, tuple[int, ...]], ...] = ()  # each input's number, with its stride, terms and width
    slots: int = 0


def launch_over(
    device: CudaDevice,
    family: Family,
    threads: int,
    arguments: Sequence[int],
    formula: Formula,
    inputs: Sequence[Indexed],
    axis: int = 0,
    first_cursor: int | None = None,
    shared: int = 0,
) -> str:
    """Launch a kernel, and give its name. If `first_cursor` is given, so many inputs follow the first cursor.

    The kernel's own `shared` bytes come before those of the formula.
    """
    sources = tuple(
        _Source(
            flat_stride(view.modes[axis]),
            view.modes[:axis] + view.modes[axis + 1 :],
            view.dtype,
            None if first_cursor is None else int(number >= first_cursor),
        )
        for number, (view, _) in enumerate(inputs)
    )
    program = _plan(signs_of(formula), formula, sources)
    pointers = [(address(view), 0 if positions is None else address(positions)) for view, positions in inputs]
    if program.plain:
        variant, rest = family.plain, [word for n, fixed in program.plain for word in (*pointers[n], *fixed)]
    else:
        pointers += [(0, 0)] * (MAX_INPUTS - len(pointers))
        variant, rest = family.interpreted, [pointer for pair in pointers for pointer in pair]
    words, shared = on_device(device, program), shared + program.slots * CELLS * THREADS * 8
    device.launch(variant, -(-threads // THREADS), shared, *arguments, words.pointer, *program.head, *rest)
    return variant.name


@cached_plan
def _plan(signs: Hashable, formula: Formula, sources: tuple[_Source, ...]) -> _Program:
    formula, words = simplified(formula), Words()
    described = []
    for stride, columns, dtype, _ in sources:
        axes = common_axes([columns])[::-1]
        terms = words.add_terms(((axis.extent, axis.steps[0]) for axis in axes), dtype.itemsize)
        described.append((stride * dtype.itemsize, terms, dtype.itemsize))
    if pair := _plain_inputs(formula, sources):
        return _Program(words.array(), (formula[-1].op,), tuple((number, described[number]) for number in pair))
    inputs = []
    for number, ((stride, terms, size), source) in enumerate(zip(described, sources, strict=True)):
        kinds = number | (source.cursor or 0) << 8 | (size.bit_length() - 1) << 16 | read_as_float(source.dtype) << 24
        inputs.append(words.add([stride, terms | kinds << 32]))
    instructions, slots = _assembled(formula, inputs)
    first = words.add(instructions)
    return _Program(words.array(), (first, first + 16 * len(instructions)), slots=slots)


def _plain_inputs(formula: Formula, sources: Sequence[_Source]) -> list[int] | None:
    """The inputs for the first cursor and the second, if the formula is plain."""
    op, arguments, _ = root = formula[-1]
    leaves = [root, root] if op == Op.INPUT else [formula[argument] for argument in arguments]
    if op not in PLAIN_OPS or any(leaf.op != Op.INPUT for leaf in leaves):
        return None
    pair = sorted((int(leaf.immediate) for leaf in leaves), key=lambda number: sources[number].cursor or 0)
    suits = all(
        sources[number].dtype in (np.float32, np.float64) and sources[number].cursor in (None, cursor)
        for cursor, number in enumerate(pair)
    )
    return pair if suits else None


def _assembled(formula: Formula, inputs: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """The instructions, and how many slots they use. A value that only the next instruction reads needs none."""
    last_use = {argument: number for number, step in enumerate(formula) for argument in step.arguments}
    held: dict[int, int] = {}
    instructions, slots = [], 0
    for number, (op, arguments, immediate) in enumerate(formula):
        places = [PREVIOUS if argument == number - 1 else held[argument] for argument in arguments]
        places += [PREVIOUS] * (4 - len(places))
        held = {value: slot for value, slot in held.items() if last_use[value] > number}
        if last_use.get(number, 0) > number + 1:
            places[-1] = held[number] = min(set(range(slots + 1)) - set(held.values()))
            slots = max(slots, held[number] + 1)
        head = int.from_bytes(bytes([op, 0, 0, 0, *places]), "little", signed=True)
        word = inputs[int(immediate)] if op == Op.INPUT else int(np.float64(immediate).view(np.int64))
        instructions.append((head, word))
    return instructions, slots
