"""Recognise softmax and the norms in a formula, in the forms that have kernels of their own."""

from __future__ import annotations

from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import Formula, Op


class Flag(IntFlag):
    CENTRED = auto()
    ROUNDS_INNER = auto()  # a softmax's differences, or a norm's squares, are rounded to float32
    GAIN_FIRST = auto()  # before the division
    ROUNDS_GAINED = auto()
    GAIN_LAST = auto()
    BIASED = auto()
    NARROW_GAIN = auto()  # these three are float32, and otherwise float64
    NARROW_BIAS = auto()
    NARROW_RESULT = auto()


class Form(NamedTuple):
    kind: str  # "softmax" or "norm"
    flags: Flag
    x: int  # the numbers of inputs
    gain: int | None = None
    bias: int | None = None
    constants: tuple[float, float, float] = (1, 1, 0)  # the divisors of the mean and of the squares, and epsilon


def recognise(formula: Formula, dtype: np.dtype) -> Form | None:
    """`formula` must be simplified, so that equal values are one instruction. `dtype` is the result's."""
    reader = _Reader(formula)
    root = len(formula) - 1
    root = reader.unrounded(root) if dtype == np.float32 else root
    return reader.softmax(root) or reader.norm(root)


class _Reader:
    """Each method takes the number of an instruction."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula

    def softmax(self, root: int) -> Form | None:
        """`e / sum(e)`, where `e = exp(x - max(x))`."""
        for weight, total in self._as(Op.DIV, root):
            for (exponent,) in self._as(Op.EXP, weight) if self._as(Op.ROW_SUM, total) == [(weight,)] else ():
                for x, peak in self._as(Op.SUB, self.unrounded(exponent)):
                    if self._is(Op.INPUT, x) and self._as(Op.ROW_MAX, peak) == [(x,)]:
                        return Form("softmax", self._if_rounded(exponent, Flag.ROUNDS_INNER), self._input(x))
        return None

    def norm(self, root: int) -> Form | None:
        """`c / sqrt(sum(c * c) / n + epsilon)`, perhaps with a gain and a bias. `c` is `x`, perhaps less its mean."""
        for rest, bias in self._with(Op.ADD, Op.INPUT, root):
            if (form := self.norm(rest)) and form.bias is None:
                return form._replace(flags=form.flags | Flag.BIASED, bias=self._input(bias))
        for rest, gain in self._with(Op.MUL, Op.INPUT, root):
            if (form := self.norm(rest)) and form.bias is None and form.gain is None:
                return form._replace(flags=form.flags | Flag.GAIN_LAST, gain=self._input(gain))
        for top, scale in self._as(Op.DIV, root):
            if found := self._scale(scale):
                form, cells = found
                if top == cells:
                    return form
                for rest, gain in self._with(Op.MUL, Op.INPUT, self.unrounded(top)):
                    if rest == cells:
                        flags = form.flags | Flag.GAIN_FIRST | self._if_rounded(top, Flag.ROUNDS_GAINED)
                        return form._replace(flags=flags, gain=self._input(gain))
        return None

    def unrounded(self, number: int) -> int:
        return self._formula[number].arguments[0] if self._is(Op.TO_FLOAT32, number) else number

    def _scale(self, root: int) -> tuple[Form, int] | None:
        """A norm's divisor, and the cells that it measures."""
        for (inside,) in self._as(Op.SQRT, root):
            rest, constant = next(iter(self._with(Op.ADD, Op.CONSTANT, inside)), (inside, None))
            epsilon = 0.0 if constant is None else self._formula[constant].immediate
            squares, count = self._mean(rest) or (root, 0)
            for cells, same in self._as(Op.MUL, self.unrounded(squares)):
                flags = self._if_rounded(squares, Flag.ROUNDS_INNER)
                if cells == same and self._is(Op.INPUT, cells):
                    return Form("norm", flags, self._input(cells), constants=(1, count, epsilon)), cells
                for x, centre in self._as(Op.SUB, cells) if cells == same else ():
                    if self._is(Op.INPUT, x) and (mean := self._mean(centre)) and mean[0] == x:
                        constants = mean[1], count, epsilon
                        return Form("norm", flags | Flag.CENTRED, self._input(x), constants=constants), cells
        return None

    def _mean(self, root: int) -> tuple[int, float] | None:
        """What is summed over the row, and the constant that the sum is divided by."""
        for total, count in self._with(Op.DIV, Op.CONSTANT, root):
            for (summed,) in self._as(Op.ROW_SUM, total):
                return summed, self._formula[count].immediate
        return None

    def _as(self, op: Op, number: int) -> list[tuple[int, ...]]:
        """The arguments, if the instruction is that operation: in both orders, if it commutes."""
        own, arguments, _ = self._formula[number]
        return [] if own != op else [arguments, arguments[::-1]] if op in (Op.ADD, Op.MUL) else [arguments]

    def _with(self, op: Op, second: Op, number: int) -> list[tuple[int, ...]]:
        return [arguments for arguments in self._as(op, number) if self._is(second, arguments[1])]

    def _is(self, op: Op, number: int) -> bool:
        return self._formula[number].op == op

    def _if_rounded(self, number: int, flag: Flag) -> Flag:
        return flag if self._is(Op.TO_FLOAT32, number) else Flag(0)

    def _input(self, number: int) -> int:
        return int(self._formula[number].immediate)
