"""From a formula to the interpreter's instructions."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import EMPTY_REDUCTIONS, ROW_REDUCTIONS, Formula, Op, Reduction
from einquery_kernels.ops.interpreter.opcodes import (
    BY_INPUT_OPS,
    BY_SCALAR_OPS,
    COMMUTING,
    IMMEDIATE,
    OPCODES,
    REVERSED,
    SCRATCH_BYTES,
    Code,
)

COMBINING: dict[Reduction, Op] = {"sum": Op.ADD, "min": Op.MIN, "max": Op.MAX}


class Line(NamedTuple):
    """An instruction. A LOAD's `a` is the input's number, and the code that knows the layouts fills in the rest."""

    code: Code
    form: int = 0
    a: int = 0
    b: int = 0
    target: int = 0
    immediate: int = 0

    def encoded(self) -> tuple[int, int]:
        return OPCODES[self.code, self.form] | self.a << 16 | self.b << 32 | self.target << 48, self.immediate


class Assembler:
    """Keeps a chain of operations in the accumulator, and spills a value only if it is needed again.

    ROW operations run in place, which needs a row's threads to hold all of it. For longer rows the caller first runs
    each with `fold` and `finish_row`.
    """

    def __init__(
        self, formula: Formula, scalar_inputs: Collection[int], dense_inputs: Mapping[int, np.dtype], cells: int
    ) -> None:
        self.lines: list[Line] = []
        self.slot_bytes = SCRATCH_BYTES
        self.row_folds = 0
        self._formula = formula
        self._cells = cells
        self._dense_inputs = dense_inputs
        self._is_scalar: list[bool] = []
        self._depth: list[int] = []
        self._selects: list[bool] = []
        for op, arguments, immediate in formula:
            scalar = immediate in scalar_inputs if op == Op.INPUT else all(self._is_scalar[n] for n in arguments)
            self._is_scalar.append(scalar or op in ROW_REDUCTIONS)
            self._depth.append(1 + max((self._depth[n] for n in arguments), default=0))
            self._selects.append(op == Op.SELECT or any(self._selects[n] for n in arguments))
        self._rows: dict[int, int] = {}
        self._free_vectors: list[int] = []
        self._slots: dict[int, int] = {}
        self._uses: Counter[int] = Counter()
        self._held: int | None = None

    def emit(self, code: Code, form: int = 0, a: int = 0, b: int = 0, target: int = 0, constant: float = 0) -> None:
        self.lines.append(Line(code, form, a, b, target, struct.unpack("<q", struct.pack("<d", constant))[0]))

    def new_scalar(self) -> int:
        self.slot_bytes += 8
        return self.slot_bytes - 8

    def new_vector(self) -> int:
        if self._free_vectors:
            return self._free_vectors.pop()
        start = -(-self.slot_bytes // 16) * 16
        self.slot_bytes = start + 8 * self._cells
        return start

    def evaluate(self, root: int) -> None:
        """Leave the value of an instruction in the accumulator. Only finished ROW results carry over from before."""
        self._slots, self._uses, self._held = dict(self._rows), Counter({root: 1}), None
        for number in reversed(range(root + 1)):
            if self._uses[number] and number not in self._rows:
                self._uses.update(self._formula[number].arguments)
        self._compute(root)
        self._take(root)

    def fold(self, reduction: Reduction, root: int, steps: int) -> int:
        """Reduce a value over every step and over the row's threads. Gives the slot of the result."""
        op, total, empty = COMBINING[reduction], self.new_scalar(), EMPTY_REDUCTIONS[reduction]
        if steps > 1:
            self.emit(Code.SCALAR, Op.CONSTANT, IMMEDIATE, IMMEDIATE, total, empty)
        start = len(self.lines)
        squares = reduction == "sum" and self._is_square(root)
        self.evaluate(self._formula[root].arguments[0] if squares else root)
        self.emit(Code.FOLD, Op.MUL if squares else op, total if steps > 1 else IMMEDIATE, steps == 1, total, empty)
        if steps > 1:
            self.repeat_from(start, steps)
            self.emit(Code.SPREAD, a=IMMEDIATE, constant=empty)
            self.emit(Code.FOLD, op, total, 1, total)
        return total

    def finish_row(self, number: int, slot: int) -> None:
        self._rows[number] = slot

    def repeat_from(self, start: int, steps: int) -> None:
        if steps > 1:
            self.lines.append(Line(Code.NEXT, immediate=16 * start))

    def _compute(self, number: int) -> None:
        op, arguments, immediate = self._formula[number]
        if self._is_ready(number):
            return
        if op in ROW_REDUCTIONS:
            self._slots[number] = self._row_operation(ROW_REDUCTIONS[op], arguments[0])
            return
        if op == Op.SELECT:
            condition, arguments = arguments[0], arguments[1:]
            if any(self._selects[n] for n in arguments):  # they would overwrite the test's result
                self._compute_all(arguments)
            self._test(condition)
        if self._is_scalar[number]:
            self._compute_all(arguments)
            self._slots[number] = self.new_scalar()
            if op == Op.INPUT:
                self.emit(Code.LOAD_SCALAR, a=int(immediate), target=self._slots[number])
            else:
                self._scalar_operation(op, arguments[0], arguments[-1], self._slots[number])
            return
        if op == Op.INPUT:
            self._vacate()
            self.emit(Code.LOAD, a=int(immediate))
        elif len(arguments) == 1 or self._is_square(number):
            self._compute(arguments[0])
            self._uses[arguments[0]] -= len(arguments) - 1
            self._take(arguments[0])
            self.emit(Code.UNARY, op)
        elif not self._by_input(op, *arguments):
            self._compute_all(arguments)
            self._binary(op, *arguments)
        self._held = number

    def _is_ready(self, number: int) -> bool:
        return number in self._slots or number == self._held or self._formula[number].op == Op.CONSTANT

    def _is_square(self, number: int) -> bool:
        op, arguments, _ = self._formula[number]
        return op == Op.MUL and arguments[0] == arguments[1] and not self._is_scalar[number]

    def _is_read_once(self, number: int, *dtypes: type) -> bool:
        """Whether this is a dense input of one of these types, which need not pass through the accumulator."""
        op, _, immediate = self._formula[number]
        unread = op == Op.INPUT and self._uses[number] == 1 and not self._is_ready(number)
        return unread and immediate in self._dense_inputs and self._dense_inputs[int(immediate)].type in dtypes

    def _row_operation(self, reduction: Reduction, operand: int) -> int:
        op = COMBINING[reduction]
        if op == Op.ADD and self._is_square(operand) and self._uses[operand] == 1 and not self._is_ready(operand):
            op, operand = Op.MUL, self._formula[operand].arguments[0]
            self._uses[operand] -= 1
        self._compute(operand)
        self._take(operand, keep=True)
        slot = self.new_scalar()
        self.row_folds += 1
        self.emit(Code.FOLD, op, IMMEDIATE, self.row_folds, slot, EMPTY_REDUCTIONS[reduction])
        return slot

    def _by_input(self, op: Op, first: int, second: int) -> bool:
        for held, other in ((first, second), (second, first))[: 1 + (op in COMMUTING)]:
            if op in BY_INPUT_OPS and not self._is_scalar[held] and self._is_read_once(other, np.float64, np.float32):
                self._compute(held)
                self._take(held)
                number = int(self._formula[other].immediate)
                self.emit(Code.BY_FLOAT64 if self._dense_inputs[number] == np.float64 else Code.BY_FLOAT32, op, number)
                return True
        return False

    def _compute_all(self, numbers: Collection[int]) -> None:
        for number in sorted(numbers, key=lambda n: -self._depth[n]):
            self._compute(number)

    def _test(self, condition: int) -> None:
        if self._is_read_once(condition, np.bool_):
            self.emit(Code.TEST_MASK, a=int(self._formula[condition].immediate))
            return
        self._compute(condition)
        if self._is_scalar[condition]:
            slot, constant = self._scalar(condition)
            self.emit(Code.TEST_SCALAR, a=slot, constant=constant)
        else:
            self._take(condition, keep=True)
            self.emit(Code.TEST)

    def _scalar_operation(self, op: Op, first: int, second: int, target: int) -> None:
        (a, a_constant), (b, b_constant) = self._scalar(first), self._scalar(second)
        if a == b == IMMEDIATE and first != second:
            self.emit(Code.SCALAR, Op.CONSTANT, a, a, target, a_constant)
            a = target
        self.emit(Code.SCALAR, op, a, b, target, b_constant if b == IMMEDIATE else a_constant)

    def _binary(self, op: Op, first: int, second: int) -> None:
        swapped = first != self._held and (second == self._held or self._is_scalar[first])
        held, other = (second, first) if swapped else (first, second)
        swapped = swapped and op not in COMMUTING
        self._take(held)
        if not self._is_scalar[other]:
            self.emit(Code.BINARY, op | REVERSED * swapped, self._slots[other])
            self._release(other)
            return
        slot, constant = self._scalar(other)
        if op in BY_SCALAR_OPS and not swapped:
            self.emit(Code.BY_SCALAR, op, slot, constant=constant)
        else:
            self.emit(Code.BINARY, op | REVERSED * swapped, slot, 1, constant=constant)

    def _scalar(self, number: int) -> tuple[int, float]:
        return self._slots.get(number, IMMEDIATE), self._formula[number].immediate

    def _take(self, number: int, keep: bool = False) -> None:
        """Use a value from the accumulator. Unless the next instruction will `keep` it, it is saved if need be."""
        if self._held != number:
            self._vacate()
            if self._is_scalar[number]:
                slot, constant = self._scalar(number)
                self.emit(Code.SPREAD, a=slot, constant=constant)
                return
            self.emit(Code.FETCH, a=self._slots[number])
            self._held = number
        self._release(number)
        if not keep:
            self._vacate()

    def _release(self, number: int) -> None:
        self._uses[number] -= 1
        if self._uses[number] == 0 and number in self._slots:
            self._free_vectors.append(self._slots.pop(number))

    def _vacate(self) -> None:
        held, self._held = self._held, None
        if held is not None and self._uses[held] > 0 and held not in self._slots:
            self._slots[held] = self.new_vector()
            self.emit(Code.SPILL, target=self._slots[held])
