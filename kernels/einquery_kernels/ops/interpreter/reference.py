"""A formula's value over one block. Truth values stay bool arrays until arithmetic needs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from einquery_kernels.cpu.blocks import Block, Reader
from einquery_kernels.formula import EMPTY_REDUCTIONS, ROW_REDUCTIONS, Formula, Op, Reduction

# fmin skips NaN and maximum keeps it, which makes NaN the greatest value.
COMBINE: dict[Reduction, np.ufunc] = {"sum": np.add, "min": np.fmin, "max": np.maximum}


def _float(value: np.ndarray) -> np.ndarray:
    return np.asarray(value, np.float64)


def _truth(value: np.ndarray) -> np.ndarray:
    return value if value.dtype == np.bool_ else value != 0


def _is_number(value: np.ndarray) -> bool:
    return value.size == 1 and not math.isnan(value.item())


def _select(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(_truth(condition), a, b)


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a == b if _is_number(a) or _is_number(b) else (a == b) | ((a != a) & (b != b))


def _less(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a < b if _is_number(b) else ~(a >= b) & (a == a)


def _less_or_equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a <= b if _is_number(b) else (a <= b) | (b != b)


def _gamma(a: np.ndarray) -> np.ndarray:
    from scipy.special import gamma  # which takes too long to import for every server to wait for it

    is_pole = (a < 0) & (_float(a) == np.floor(_float(a)))
    return np.where(is_pole, np.nan, gamma(_float(a)))


def _log_gamma(a: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln

    x = _float(a)
    return np.where(np.isinf(x), np.inf, np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), gammaln(x)))


ARITHMETIC = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FMOD: np.fmod,
    Op.POW: np.float_power,  # `power` takes a square root for 0.5, which is wrong at -0.0 and -inf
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
    Op.TAN: np.tan,
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.ATAN: np.arctan,
    Op.ATAN2: np.arctan2,
    Op.SINH: np.sinh,
    Op.COSH: np.cosh,
    Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh,
    Op.ATANH: np.arctanh,
    Op.LOG2: np.log2,
    Op.LOG10: np.log10,
    Op.CBRT: np.cbrt,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
}

_FUNCTIONS: dict[Op, Callable[..., np.ndarray]] = {
    Op.EQ: _equal,
    Op.LT: _less,
    Op.LE: _less_or_equal,
    Op.AND: lambda a, b: _truth(a) & _truth(b),
    Op.OR: lambda a, b: _truth(a) | _truth(b),
    Op.NOT: lambda a: ~_truth(a),
    Op.SELECT: _select,
    Op.GAMMA: _gamma,
    Op.LGAMMA: _log_gamma,
    Op.IS_FINITE: np.isfinite,
    Op.TO_FLOAT32: lambda a: _float(a.astype(np.float32)),
}


def reduce_axes(reduction: Reduction, value: np.ndarray, block: Block, first: int) -> np.ndarray:
    """Reduce the axes from `first` on to extent 1. `value` may be constant along any of them."""
    if value.ndim < len(block):
        value = value.reshape((1,) * len(block))
    axes = tuple(range(first, len(block)))
    start = EMPTY_REDUCTIONS[reduction]
    result = COMBINE[reduction].reduce(value, axis=axes, dtype=np.float64, keepdims=True, initial=start)
    repeats = math.prod(block[axis].stop - block[axis].start for axis in axes if value.shape[axis] == 1)
    return result * float(repeats) if reduction == "sum" and repeats > 1 else result


class Evaluator:
    """For one thread. A subformula is computed again only when the block moves along an axis that it varies on.

    NumPy is slow over a short innermost axis. If the views have one, `short_axis`, temporaries have it outermost.
    """

    def __init__(
        self, formula: Formula, readers: Sequence[Reader], row_axes: int = 0, short_axis: int | None = None
    ) -> None:
        self._formula = formula
        self._readers = readers
        self._short_axis = short_axis
        self._kept = len(readers[0].varying) - row_axes
        self._every_axis = (1 << len(readers[0].varying)) - 1
        self._axes: list[int] = []  # for each instruction, a bit for each axis that it varies on
        self._last_use = {argument: number for number, step in enumerate(formula) for argument in step.arguments}
        for op, arguments, immediate in formula:
            varying = readers[int(immediate)].varying if op == Op.INPUT else ()
            bits = sum(moves << axis for axis, moves in enumerate(varying))
            for argument in arguments:
                bits |= self._axes[argument]
            self._axes.append(bits & (1 << self._kept) - 1 if op in ROW_REDUCTIONS else bits)
        self._values: dict[int, np.ndarray] = {}
        self._block: Block | None = None
        self._spare: list[np.ndarray] = []  # dead temporaries. Fresh ones would each cost page faults

    def __call__(self, block: Block, out: np.ndarray | None = None) -> np.ndarray:
        """The result lasts until the next call. It is also left in `out`, if that is given."""
        values, previous, last = self._values, self._block, len(self._formula) - 1
        moved = sum((part != previous[axis]) << axis for axis, part in enumerate(block)) if previous else 0
        self._block, shape = block, tuple(part.stop - part.start for part in block)
        spare = self._spare = [array for array in self._spare if array.shape == shape]
        direct = out is not None and out.dtype == np.float64 and self._short_axis is None
        for number, (op, arguments, immediate) in enumerate(self._formula):
            full = self._axes[number] == self._every_axis
            if not full and not moved & self._axes[number] and number in values:
                continue
            operands = [values[argument] for argument in arguments]
            for argument in set(arguments):
                if self._last_use[argument] == number and self._axes[argument] == self._every_axis:
                    dead = values.pop(argument)
                    if block and self._formula[argument].op in ARITHMETIC:
                        spare.append(dead)
            if op == Op.INPUT:
                values[number] = self._read(self._readers[int(immediate)], block)
            elif op == Op.CONSTANT:
                values[number] = np.array(immediate, np.float64)
            elif op in ROW_REDUCTIONS:
                values[number] = reduce_axes(ROW_REDUCTIONS[op], operands[0], block, self._kept)
            elif op in ARITHMETIC:
                target = None if not full else out if direct and number == last else spare.pop() if spare else None
                values[number] = ARITHMETIC[op](*operands, out=target, dtype=np.float64)
            else:
                values[number] = _FUNCTIONS[op](*operands)
        result = values[last]
        if result is not out:
            if out is not None:
                np.copyto(out, result, casting="unsafe")  # assignment raises for a scalar NaN bound for an integer
            if block and self._axes[last] == self._every_axis and self._formula[last].op in ARITHMETIC:
                spare.append(result)
        return result

    def _read(self, reader: Reader, block: Block) -> np.ndarray:
        cells = reader.read(block)
        dtype = np.bool_ if cells.dtype == np.bool_ else np.float64
        if self._short_axis is None:
            return np.asarray(cells, dtype)
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(cells, self._short_axis, 0), dtype), 0, self._short_axis)
