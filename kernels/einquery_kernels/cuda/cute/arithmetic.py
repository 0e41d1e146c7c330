"""The operations of a formula on float64 registers.

The DSL takes a bare Python float as a float32, so any constant that is not one is wrapped in Float64.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import arith

from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    exchange,
    greatest,
    halves,
    instruction,
    joined,
    loop,
    over_warp,
    ptx,
    select,
)
from einquery_kernels.formula import RARE_FUNCTIONS, Op

_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low word
_LN2 = math.log(2)
_LN2_REST = 2.3190468138462996e-17
_LOG10_2 = 0.3010299956639812, -2.8037281277851704e-18
_SAFE_EXPONENT = 500


def fma(a: Value, b: Value, c: Value) -> Value:
    return cute.math.fma(Float64(a), Float64(b), Float64(c))


def is_nan(a: Value) -> Value:
    return ~(a == a)


def is_true(a: Value) -> Value:
    return ~(a == 0.0)


def minimum(a: Value, b: Value) -> Value:
    return select((a < b) | is_nan(b), a, b)


def maximum(a: Value, b: Value) -> Value:
    return select((a > b) | is_nan(a), a, b)


def _number(truth: Value) -> Value:
    return select(truth, Float64(1), 0.0)


@functools.cache
def _exp_series() -> list[float]:
    """`(exp(r) - 1) / r` for `|r| <= ln(2) / 2` within 2**-55: the Taylor series, economised to degree 10."""
    radius, series = Fraction(347, 1000), [Fraction(1, math.factorial(power + 1)) for power in range(16)]
    while len(series) > 11:
        degree = len(series) - 1
        chebyshev = np.polynomial.chebyshev.cheb2poly([0] * degree + [1])
        monic = [Fraction(int(c), int(chebyshev[-1])) * radius ** (degree - n) for n, c in enumerate(chebyshev)]
        series = [term - series[-1] * c for term, c in zip(series, monic, strict=True)][:-1]
    return [float(term) for term in series]


def _split_exp(x: Value) -> tuple[Value, Value, Value]:
    """`(k, r, s)` such that `exp(x) = 2**k * (1 + r * s)`."""
    shifted = fma(x, 1 / _LN2, _ROUNDER)
    whole = shifted - Float64(_ROUNDER)
    rest = fma(whole, -_LN2_REST, fma(whole, -_LN2, x))
    series = functools.reduce(lambda total, term: fma(total, rest, term), reversed(_exp_series()))
    return halves(shifted)[0], rest, series


def power_of_two(exponent: Value) -> Value:
    return joined(0, (exponent + 1023) << 20, Float64)


def exp(x: Value) -> Value:
    """Within an ulp, and free of branches, so that a thread's cells overlap in the pipeline."""
    low, high = halves(x)
    saturated = (high & -(1 << 31)) | 0x40877000  # 750 with the sign of x, where the result is 0 or infinity
    exponent, rest, series = _split_exp(joined(low, select(cute.math.abs(x) > 750.0, saturated, high), Float64))
    # Two factors, since 2**exponent itself may be out of range where the result is not.
    return fma(series, rest, 1) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def mild_exp(x: Value) -> Value:
    """The same bits in fewer steps, where `are_mild`."""
    exponent, rest, series = _split_exp(x)
    low, high = halves(fma(series, rest, 1))
    return joined(low, high + (exponent << 20), Float64)


def are_mild(values: Values) -> Value:
    """Whether every magnitude is under 320, so that its exponential is within the safe range."""
    return tree(greatest, [(halves(value)[1] << 1).to(Uint32) for value in values]) < Uint32(0x40740000 << 1)


def tanh(x: Value) -> Value:
    """As `m / (m + 2)` with `m = exp(2|x|) - 1`, which has no cancellation near 0."""
    size = cute.math.abs(x)
    exponent, rest, series = _split_exp(select(size > 20.0, 40.0, size + size))
    scale = power_of_two(exponent)
    m = fma(series * rest, scale, scale - 1.0)
    return cute.math.copysign(quotient(m, m + 2.0, reciprocal(m + 2.0)), x)


def logarithm(of_two: tuple[float, float], of_e: float, x: Value) -> Value:
    """To the base in which 2, as a sum of two parts, and e have these logarithms.

    The exponent is taken apart so that a power of the base gives a whole number, which `floor` must see.
    """
    is_tiny = x < Float64(2.0**-1000)
    scaled = select(is_tiny, x * Float64(2.0**100), x)
    low, high = halves(scaled)
    exponent = (high - 0x3FE6A09E) >> 20  # that leaves a factor between the square roots of 1/2 and 2
    exponent = select((x > 0.0) & (x < math.inf), exponent, 0)
    whole = Float64(exponent - select(is_tiny, Int32(100), 0))
    rest = cute.math.log(joined(low, high - (exponent << 20), Float64))
    return fma(whole, of_two[0], fma(rest, of_e, whole * Float64(of_two[1])))


def _from_libdevice(name: str, x: Value) -> Value:
    """One of CUDA's own functions that the DSL has no name for."""
    return Float64(cute.ffi(name=f"__nv_{name}", params_types=[Float64], return_type=Float64)(x))


def are_moderate(values: Values) -> Value:
    """Whether every magnitude is within the safe range. It looks at exponents alone, and spares the float64 unit."""
    above = [((halves(value)[1] << 1) - ((1023 - _SAFE_EXPONENT) << 21)).to(Uint32) for value in values]
    return tree(greatest, above) < Uint32(2 * _SAFE_EXPONENT << 21)


def can_divide_quickly(dividends: Values, divisors: Values) -> Value:
    """Whether no step of `reciprocal` or `quotient` can overflow or underflow."""
    return are_moderate([*divisors, *(select(a == 0.0, 1.0, a) for a in dividends)])


def reciprocal(b: Value) -> Value:
    """Newton's method. The seed's last bit is set so that a divisor of all ones does not end on a tie."""
    guess = joined(1, halves(instruction("rcp.approx.ftz.f64", Float64, b))[1], Float64)
    error = fma(-b, guess, 1)
    guess = fma(guess, fma(error, error, error), guess)
    return fma(guess, fma(-b, guess, 1), guess)


def quotient(a: Value, b: Value, inverse: Value, zeros: bool = True) -> Value:
    """Correctly rounded, by Markstein's correction. Unlike `/`, it has no branch, and cells can share `inverse`."""
    guess = a * inverse
    corrected = fma(fma(-b, guess, a), inverse, guess)
    return cute.math.copysign(corrected, guess) if zeros else corrected  # the correction can lose a zero's sign


def divided(cells: Values, b: Value) -> list[Value]:
    """Each cell over one divisor, correctly rounded."""

    def plainly() -> list[Value]:
        return in_turns(lambda _, pair: [a / b for a in pair], cells)

    def quickly(zeros: bool) -> list[Value]:
        inverse = reciprocal(b)
        return [quotient(a, b, inverse, zeros) for a in cells]

    def with_zeros() -> list[Value]:
        return branch(can_divide_quickly(cells, [b]), functools.partial(quickly, True), plainly, cells)

    return branch(are_moderate([*cells, b]), functools.partial(quickly, False), with_zeros, cells)


def in_turns(function: Callable[[Value, Values], Values], cells: Values) -> list[Value]:
    """Replace each pair by `function(its position, pair)`, in a loop that rotates registers as it cannot index them."""
    return loop(Int32(0), len(cells), 2, lambda n, *state: [*state[2:], *function(n, state[:2])], cells)


def tree(combine: Callable[[Value, Value], Value], values: Values) -> Value:
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def across_lanes(combine: Callable[[Value, Value], Value], value: Value, lanes: Value) -> Value:
    """Combine over each aligned group of `lanes` lanes, a power of two or at least 32. Every lane gets the result."""
    for mask in (1, 2, 4, 8, 16):
        combined = combine(value, exchange(value, mask))
        value = combined if isinstance(lanes, int) else select(lanes > mask, combined, value)
        if isinstance(lanes, int) and 2 * mask >= lanes:
            break
    return value


def tile_product(a: Values, b: Values, total: Values) -> Values:
    """`total + a @ b.T` on tensor cores. Lane `4 * g + t` holds row `g`, and its share of the columns, of each."""
    for left, right in zip(a, b, strict=True):
        text = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {$0, $1}, {$2}, {$3}, {$4, $5};"
        total = ptx(text, [Float64, Float64], left, right, *total, pure=False)
    return total


def fold(op: Op, values: Values) -> Value:
    """ADD, MIN or MAX of many values, or for MUL the sum of their squares. MAX looks for NaN apart."""
    if op == Op.MUL:
        return operator.add(*(functools.reduce(lambda total, a: fma(a, a, total), values[n::2], 0) for n in range(2)))
    if op != Op.MAX:
        return tree(BINARY[op], values)
    unordered = tree(
        operator.or_,
        [
            Boolean(arith.cmpf(arith.CmpFPredicate.UNO, a.ir_value(), b.ir_value()))
            for a, b in zip(values[::2], values[1::2], strict=True)
        ],
    )
    return select(unordered, math.nan, tree(greatest, values))


def across_warp(op: Op, value: Value) -> Value:
    """ADD, MIN or MAX in two steps, where shuffles take five."""
    if op == Op.ADD:
        one, zeros = [Float64(1)], [Float64(0)] * 2
        return tile_product([operator.add(*tile_product(one, [value], zeros))], one, zeros)[0]

    def reordered(low: Value, high: Value) -> tuple[Value, Value]:
        """Turns floats into integers of the same order, and back."""
        return low ^ (high >> 31), high ^ ((high >> 31) & 0x7FFFFFFF)

    low, high = halves(value)
    low, high = reordered(low, select(is_nan(value), 0x7FFFFFFF, high))
    name, loser = ("max", 0) if op == Op.MAX else ("min", -1)
    best = over_warp(f"{name}.s32", high)
    return joined(*reordered(over_warp(f"{name}.u32", select(high == best, low, loser)), best), Float64)


UNARY: dict[Op, Callable[[Value], Value]] = {
    Op.NOT: lambda a: _number(a == 0.0),
    Op.NEG: lambda a: bitcast(bitcast(a, Int64) ^ -(1 << 63), Float64),
    Op.ABS: lambda a: cute.math.abs(a),
    Op.SQRT: lambda a: cute.math.sqrt(a),
    Op.EXP: exp,
    Op.LN: lambda a: cute.math.log(a),
    Op.TANH: tanh,
    Op.SIN: lambda a: cute.math.sin(a),
    Op.COS: lambda a: cute.math.cos(a),
    Op.TAN: lambda a: cute.math.tan(a),
    Op.ASIN: lambda a: cute.math.asin(a),
    Op.ACOS: lambda a: cute.math.acos(a),
    Op.ATAN: lambda a: cute.math.atan(a),
    Op.SINH: lambda a: cute.math.sinh(a),
    Op.COSH: lambda a: cute.math.cosh(a),
    Op.ASINH: lambda a: cute.math.asinh(a),
    Op.ACOSH: lambda a: cute.math.acosh(a),
    Op.ATANH: lambda a: cute.math.atanh(a),
    Op.CBRT: lambda a: cute.math.cbrt(a),
    Op.GAMMA: functools.partial(_from_libdevice, "tgamma"),
    Op.LGAMMA: functools.partial(_from_libdevice, "lgamma"),
    Op.LOG2: functools.partial(logarithm, (1.0, 0.0), 1 / _LN2),
    Op.LOG10: functools.partial(logarithm, _LOG10_2, 1 / math.log(10)),
    Op.FLOOR: lambda a: instruction("cvt.rmi.f64.f64", Float64, a),
    Op.CEIL: lambda a: instruction("cvt.rpi.f64.f64", Float64, a),
    Op.TRUNC: lambda a: instruction("cvt.rzi.f64.f64", Float64, a),
    Op.RINT: lambda a: instruction("cvt.rni.f64.f64", Float64, a),
    Op.IS_FINITE: lambda a: _number(cute.math.abs(a) < math.inf),
    Op.TO_FLOAT32: lambda a: Float64(Float32(a)),
}

BINARY: dict[Op, Callable[[Value, Value], Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FMOD: lambda a, b: cute.math.rem(a, b),
    Op.POW: lambda a, b: cute.math.pow(a, b),
    Op.ATAN2: lambda a, b: cute.math.atan2(a, b),
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.EQ: lambda a, b: _number((a == b) | (is_nan(a) & is_nan(b))),
    Op.LT: lambda a, b: _number(~(a >= b) & (a == a)),
    Op.LE: lambda a, b: _number((a <= b) | is_nan(b)),
    Op.AND: lambda a, b: _number(is_true(a) & is_true(b)),
    Op.OR: lambda a, b: _number(is_true(a) | is_true(b)),
}

LONG = frozenset({Op.DIV, Op.FMOD, Op.POW, Op.SQRT, Op.LN, Op.SIN, Op.COS, *RARE_FUNCTIONS})
"""Too much code to repeat for each of a thread's cells."""

IDENTITIES = {Op.ADD: 0.0, Op.MIN: math.nan, Op.MAX: -math.inf}
