"""A formula's value over one block. Truth values stay bool arrays until arithmetic needs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from einquery_kernels.cpu.blocks import Block, Reader
from einquery_kernels.formula import ROW_REDUCTIONS, Formula, Op, Reduction

# fmin skips NaN and maximum keeps it, which makes NaN the greatest value.
COMBINE: dict[Reduction, np.ufunc] = {"sum": np.add, "min": np.fmin, "max": np.maximum}


def _float(value: np.ndarray) -> np.ndarray:
    return np.asarray(value, np.float64)


def _truth(value: np.ndarray) -> np.ndarray:
    return value if value.dtype == np.bool_ else value != 0


def _is_number(value: np.ndarray) -> bool:
    return value.size == 1 and not math.isnan(value.item())


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a == b if _is_number(a) or _is_number(b) else (a == b) | ((a != a) & (b != b))


def _less(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a < b if _is_number(b) else ~(a >= b) & (a == a)


def _less_or_equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a <= b if _is_number(b) else (a <= b) | (b != b)


_ARITHMETIC = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FMOD: np.fmod,
    Op.MIN: np.fmin,
    Op.MAX: np.maximum,
    Op.NEG: np.negative,
    Op.ABS: np.absolute,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LN: np.log,
    Op.TANH: np.tanh,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
}


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if b.size == 1 and b.item() == 2:
        return np.multiply(a, a, dtype=np.float64)
    return np.float_power(a, b)  # `power` takes a square root for 0.5, which is wrong at -0.0 and -inf


_FUNCTIONS: dict[Op, Callable[..., np.ndarray]] = {
    **{op: partial(ufunc, dtype=np.float64) for op, ufunc in _ARITHMETIC.items()},
    Op.POW: _power,
    Op.EQ: _equal,
    Op.LT: _less,
    Op.LE: _less_or_equal,
    Op.AND: lambda a, b: _truth(a) & _truth(b),
    Op.OR: lambda a, b: _truth(a) | _truth(b),
    Op.NOT: lambda a: ~_truth(a),
    Op.SELECT: lambda condition, a, b: np.where(_truth(condition), a, b),
    Op.IS_FINITE: np.isfinite,
    Op.TO_FLOAT32: lambda a: _float(a.astype(np.float32)),
}


def reduce_axes(reduction: Reduction, value: np.ndarray, block: Block, first: int) -> np.ndarray:
    """Reduce the axes from `first` on to extent 1. `value` may be constant along any of them."""
    if value.ndim < len(block):
        value = value.reshape((1,) * len(block))
    axes = tuple(range(first, len(block)))
    result = COMBINE[reduction].reduce(value, axis=axes, dtype=np.float64, keepdims=True)
    repeats = math.prod(block[axis].stop - block[axis].start for axis in axes if value.shape[axis] == 1)
    return result * float(repeats) if reduction == "sum" and repeats > 1 else result


class Evaluator:
    """For one thread. A subformula is computed again only when the block moves along an axis that it varies on."""

    def __init__(self, formula: Formula, readers: Sequence[Reader], row_axes: int = 0) -> None:
        self._formula = formula
        self._readers = readers
        self._row_axes = row_axes
        self._axes: list[int] = []  # for each instruction, a bit for each axis that it varies on
        self._last_use = {argument: number for number, step in enumerate(formula) for argument in step.arguments}
        for op, arguments, immediate in formula:
            varying = readers[int(immediate)].varying if op == Op.INPUT else ()
            bits = sum(moves << axis for axis, moves in enumerate(varying))
            for argument in arguments:
                bits |= self._axes[argument]
            self._axes.append(bits)
        self._values: dict[int, np.ndarray] = {}
        self._block: Block | None = None

    def __call__(self, block: Block) -> np.ndarray:
        values, previous = self._values, self._block
        moved = sum((part != previous[axis]) << axis for axis, part in enumerate(block)) if previous else 0
        self._block = block
        for number, (op, arguments, immediate) in enumerate(self._formula):
            if previous is not None and not moved & self._axes[number] and number in values:
                continue
            if op == Op.INPUT:
                cells = self._readers[int(immediate)].read(block)
                values[number] = cells if cells.dtype == np.bool_ else _float(cells)
            elif op == Op.CONSTANT:
                values[number] = np.array(immediate, np.float64)
            elif op in ROW_REDUCTIONS:
                values[number] = reduce_axes(
                    ROW_REDUCTIONS[op], values[arguments[0]], block, len(block) - self._row_axes
                )
            else:
                values[number] = _FUNCTIONS[op](*[values[argument] for argument in arguments])
            for argument in arguments:
                if self._last_use[argument] == number and self._axes[argument] == self._axes[-1]:
                    values.pop(argument, None)
        return values[len(self._formula) - 1]
