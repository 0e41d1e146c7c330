"""The sums of `pair_functions.SINGLE` in float64, with no conversion, which has a quarter of an addition's rate.

A float32's bits, moved three places down, are a float64 that is smaller by a fixed power of two. Totals are kept at
that scale, where they round just as they would at their own, and `restored` scales them back.
"""

from __future__ import annotations

from cutlass import Float64, Int32

from einquery_kernels.cuda.cute.arithmetic import fma
from einquery_kernels.cuda.cute.trace import Value, bitcast, instruction, joined, ptx, select
from einquery_kernels.formula import Op

_SHRINKING = 1023 - 127
_LIFT = 768  # added to the exponent of a value that is to be squared, or its square would underflow
_UNSIGNED = 0x0FFFFFFF  # of the high word

# Between these powers of two no difference or square is infinite, and no difference is under 2**-83 unless it is zero.
_FIT = (-60, 62)
_ONLY_ZEROS = 2.0**-200  # a lifted zero stands for 2**-127, so a sum of squares under this had nothing else


def is_unfit(operand: Value) -> Value:
    """Whether sums over this operand need real conversions."""
    low, high = ((127 + power) << 23 for power in _FIT)
    magnitude = bitcast(operand, Int32) & 0x7FFFFFFF
    return (magnitude != 0) & ((magnitude < low) | (magnitude >= high))


def accumulated(function: tuple[Op, ...], total: Value, a: Value, b: Value) -> Value:
    last, value = function[-1], a - b
    bits = bitcast(value * value if last == Op.TO_FLOAT32 else value, Int32)
    low, high = bits << 29, instruction("shr.u32", Int32, bits, Int32(3))
    if last == Op.MUL:
        (lifted,) = ptx(f"lop3.b32 $0, $1, {_UNSIGNED}, {_LIFT << 20}, 0xEA;", [Int32], high)  # a & b | c
        wide = joined(low, lifted, Float64)
        return fma(wide, wide, total)
    return total + joined(low, high & _UNSIGNED if last == Op.ABS else high, Float64)


def restored(function: tuple[Op, ...], total: Value) -> Value:
    if function[-1] != Op.MUL:
        return total * Float64(2.0**_SHRINKING)
    total = total * Float64(4.0 ** (_SHRINKING - _LIFT))
    return select(total < Float64(_ONLY_ZEROS), 0.0, total)
