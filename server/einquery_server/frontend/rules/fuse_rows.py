"""A map that reads back a reduction of its own rows does that reduction itself: softmax and the norms in one pass."""

from __future__ import annotations

from einquery_kernels.formula import MAX_INPUTS, MAX_INSTRUCTIONS, Formula, Instruction, Op
from einquery_kernels.layout import Strided
from einquery_server.runtime.steps import Map, Operand, Reduce

_ROW_OPS = {"sum": Op.ROW_SUM, "min": Op.ROW_MIN, "max": Op.ROW_MAX}
_LONGEST_ROW = 1 << 16  # past this, too few rows are in flight, and separate passes are faster


def fuse_rows(step: Map) -> Map:
    for kept in range(1, len(step.shape)):
        if any(_is_row_reduction(operand, step, kept) for operand in step.operands):
            fused = _Fusion(step, kept)
            fused.inline(step.formula, step.operands)
            if len(fused.formula) <= MAX_INSTRUCTIONS and len(fused.operands) <= MAX_INPUTS:
                return Map(step.shape, step.dtype, tuple(fused.operands), tuple(fused.formula), len(step.shape) - kept)
    return step


def _is_row_reduction(operand: Operand, step: Map, kept: int) -> bool:
    reduction = operand.step
    if not isinstance(reduction, Reduce) or reduction.operands[0].shape != step.shape or len(reduction.shape) != kept:
        return False
    broadcast = tuple(Strided((extent,), (0,)) for extent in step.shape[kept:])
    row = 1
    for extent in step.shape[kept:]:
        row *= extent
    shares_input = {_key(own) for own in reduction.operands} & {_key(own) for own in step.operands}
    return (
        operand.modes == reduction.modes + broadcast
        and not operand.offset
        and row <= _LONGEST_ROW
        and bool(shares_input)
    )


def _key(operand: Operand) -> tuple[object, ...]:
    return operand.step, operand.modes, operand.offset


class _Fusion:
    def __init__(self, step: Map, kept: int) -> None:
        self._step, self._kept = step, kept
        self._inputs: dict[tuple[object, ...], int] = {}
        self.operands: list[Operand] = []
        self.formula: dict[Instruction, int] = {}

    def inline(self, formula: Formula, operands: tuple[Operand, ...]) -> int:
        numbers: list[int] = []
        for op, arguments, immediate in formula:
            if op == Op.INPUT:
                numbers.append(self._input(operands[int(immediate)]))
            else:
                numbers.append(self._add(Instruction(op, tuple(numbers[n] for n in arguments), immediate)))
        return numbers[-1]

    def _input(self, operand: Operand) -> int:
        if _key(operand) not in self._inputs:
            reduction = operand.step
            small = len(self.formula) <= MAX_INSTRUCTIONS
            if small and isinstance(reduction, Reduce) and _is_row_reduction(operand, self._step, self._kept):
                inner = self.inline(reduction.formula, reduction.operands)
                number = self._add(Instruction(_ROW_OPS[reduction.reduction], (inner,)))
            else:
                number = self._add(Instruction(Op.INPUT, (), len(self.operands)))
                self.operands.append(operand)
            self._inputs[_key(operand)] = number
        return self._inputs[_key(operand)]

    def _add(self, instruction: Instruction) -> int:
        return self.formula.setdefault(instruction, len(self.formula))
