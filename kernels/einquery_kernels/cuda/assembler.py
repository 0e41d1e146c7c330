"""From a formula to the interpreter's instructions."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np

from einquery_kernels.cuda.opcodes import CELLS, IMMEDIATE, REVERSED, SCRATCH_BYTES, Code, Read, Write
from einquery_kernels.formula import EMPTY_REDUCTIONS, ROW_REDUCTIONS, Formula, Instruction, Op, Reduction, subformula

COMBINING: dict[Reduction, Op] = {"sum": Op.ADD, "min": Op.MIN, "max": Op.MAX}

_COMMUTING = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.EQ, Op.AND, Op.OR})
_BY_SCALAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV})
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Line(NamedTuple):
    """An instruction. A LOAD's `a` is the input's number, and the code that knows the layouts fills in the rest."""

    code: Code
    form: int = 0
    a: int = 0
    b: int = 0
    target: int = 0
    immediate: int = 0

    def encoded(self) -> tuple[int, int]:
        return self.code | self.form << 8 | self.a << 16 | self.b << 32 | self.target << 48, self.immediate


def read_as_float(dtype: np.dtype) -> Read:
    if dtype == _BFLOAT16:
        return Read.BF16
    if dtype.kind in "ub":
        return Read.U64 if dtype.itemsize == 8 else Read.U32
    return Read.BITS if dtype == np.float64 else Read[f"{dtype.kind.upper()}{8 * dtype.itemsize}"]


def write_from_float(dtype: np.dtype) -> Write:
    if dtype == _BFLOAT16:
        return Write.BF16
    if dtype.kind == "f":
        return Write.BITS if dtype.itemsize == 8 else Write[f"F{8 * dtype.itemsize}"]
    return Write.BOOL if dtype.kind == "b" else Write.U64 if dtype == np.uint64 else Write.INTEGER


def conversion(source: np.dtype, target: np.dtype) -> tuple[Read, Write]:
    """What `astype` does, with no rounding on the way."""
    if source == target:
        return Read.BITS, Write.BITS
    if source.kind in "iub" and target.kind in "iu":
        narrow = source.kind == "i" and source.itemsize < 8
        return Read[f"EXTEND{8 * source.itemsize}"] if narrow else Read.BITS, Write.BITS
    if source.kind in "iu" and source.itemsize == 8 and target == np.float32:
        return Read.BITS, Write.I64_TO_F32 if source.kind == "i" else Write.U64_TO_F32
    return read_as_float(source), write_from_float(target)


def simplified(formula: Formula) -> Formula:
    """Without dead or repeated instructions, and with squares as products."""
    rewritten = list(formula)
    for number, (op, arguments, _) in enumerate(formula):
        if op == Op.POW and formula[arguments[1]] == Instruction(Op.CONSTANT, (), 2):
            rewritten[number] = Instruction(Op.MUL, (arguments[0], arguments[0]))
    return subformula(tuple(rewritten), -1)


class Assembler:
    """Keeps a chain of operations in the accumulator, and spills a value only if it is needed again.

    ROW operations run in place, which needs a row's threads to hold all of it. For longer rows the caller first runs
    each with `fold` and `finish_row`.
    """

    def __init__(self, formula: Formula, scalar_inputs: Collection[int]) -> None:
        self.lines: list[Line] = []
        self.slot_bytes = SCRATCH_BYTES
        self._formula = formula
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
        self.slot_bytes = start + 8 * CELLS
        return start

    def evaluate(self, root: int) -> None:
        """Leave the value of an instruction in the accumulator. Only finished ROW results carry over from before."""
        self._slots, self._uses, self._held = dict(self._rows), Counter({root: 1}), None
        for number in reversed(range(root + 1)):
            if self._uses[number] and number not in self._rows:
                self._uses.update(self._formula[number].arguments)
        self._compute(root)
        self._take(root)

    def fold(self, reduction: Reduction, root: int, seek: Line, steps: int) -> int:
        """Reduce a value over every step and over the row's threads. Gives the slot of the result."""
        op, total, empty = COMBINING[reduction], self.new_scalar(), EMPTY_REDUCTIONS[reduction]
        if steps > 1:
            self.emit(Code.SCALAR, Op.CONSTANT, IMMEDIATE, IMMEDIATE, total, empty)
        start = len(self.lines)
        self.lines.append(seek)
        self.evaluate(root)
        self.emit(Code.FOLD, op, total if steps > 1 else IMMEDIATE, target=total, constant=empty)
        self.repeat_from(start, steps)
        self.emit(Code.ROW, op, total, target=total)
        return total

    def finish_row(self, number: int, slot: int) -> None:
        self._rows[number] = slot

    def repeat_from(self, start: int, steps: int) -> None:
        if steps > 1:
            self.lines.append(Line(Code.NEXT, immediate=16 * start))

    def _compute(self, number: int) -> None:
        op, arguments, immediate = self._formula[number]
        if number in self._slots or number == self._held or op == Op.CONSTANT:
            return
        if op == Op.SELECT:
            condition, *arguments = arguments  # type: ignore[assignment]
            if any(self._selects[n] for n in arguments):  # they would overwrite the test's result
                self._compute_all(arguments)
            self._compute(condition)
            self._test(condition)
        self._compute_all(arguments)
        if op in ROW_REDUCTIONS:
            reduction = ROW_REDUCTIONS[op]
            self._take(arguments[0], keep=True)
            slot = self._slots[number] = self.new_scalar()
            self.emit(Code.FOLD, COMBINING[reduction], IMMEDIATE, target=slot, constant=EMPTY_REDUCTIONS[reduction])
            self.emit(Code.ROW, COMBINING[reduction], slot, target=slot)
        elif self._is_scalar[number]:
            self._slots[number] = self.new_scalar()
            if op == Op.INPUT:
                self.emit(Code.LOAD_SCALAR, a=int(immediate), target=self._slots[number])
            else:
                self._scalar_operation(op, arguments[0], arguments[-1], self._slots[number])
        else:
            if op == Op.INPUT:
                self._vacate()
                self.emit(Code.LOAD, a=int(immediate))
            elif len(arguments) == 1 or (op == Op.MUL and arguments[0] == arguments[1]):
                self._uses[arguments[0]] -= len(arguments) - 1
                self._take(arguments[0])
                self.emit(Code.UNARY, op)
            else:
                self._binary(op, *arguments)
            self._held = number

    def _compute_all(self, numbers: Collection[int]) -> None:
        for number in sorted(numbers, key=lambda n: -self._depth[n]):
            self._compute(number)

    def _test(self, condition: int) -> None:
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
        swapped = swapped and op not in _COMMUTING
        self._take(held)
        if not self._is_scalar[other]:
            self.emit(Code.BINARY, op | REVERSED * swapped, self._slots[other])
            self._release(other)
            return
        slot, constant = self._scalar(other)
        if op in _BY_SCALAR and not swapped:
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
