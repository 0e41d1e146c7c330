"""What the general contraction kernels share: offsets from a fold's axes, raw memory access, and the final store.

Addresses are plain integers, 64 bits for global memory and 32 for shared, since element types and strides are often
known only at run time.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Float16, Float32, Float64, Int32, Int64, Uint64, const_expr, cute

TYPES = {
    "f64": Float64,
    "f32": Float32,
    "f16": Float16,
    "bf16": BFloat16,
    "i64": Int64,
    "i32": Int32,
    "i8": cutlass.Int8,
}

# These two describe what contract/geometry.py writes.
OUT_TYPES = (Float64, Float32, Float16, BFloat16, Int64)
AXIS_WORDS = 7


class Output(NamedTuple):
    """`alpha` and `beta` are integers for an integer result, and otherwise the bits of a float64."""

    address: Int64
    kind: Int32  # a position in OUT_TYPES
    scaled: Int32
    alpha: Int64
    beta: Int64
    c: Int64  # 0 if there is nothing to add


def ptx(code: str, results: list[Any], *arguments: Any) -> Any:
    return cute.arch.inline_ptx(code, write_only_types=results, read_only_args=list(arguments))


def _at(kind: Any, address: Any, space: Any) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(kind, address, space, assumed_align=kind.width // 8), cute.make_layout(1))


def load_global(kind: Any, address: Int64) -> Any:
    return _at(kind, address, cutlass.AddressSpace.gmem)[0]


def store_global(address: Int64, value: Any) -> None:
    _at(type(value), address, cutlass.AddressSpace.gmem)[0] = value


def load_shared(kind: Any, address: Int32) -> Any:
    return _at(kind, address, cutlass.AddressSpace.smem)[0]


def store_shared(address: Int32, value: Any) -> None:
    _at(type(value), address, cutlass.AddressSpace.smem)[0] = value


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """A select that stays a Python value when the condition is one."""
    if isinstance(condition, bool):
        return yes if condition else no
    yes, no = (Int32(value) if isinstance(value, int) else value for value in (yes, no))
    return type(yes)(cutlass.select_(condition, yes, no))


def divide(dividend: Any, divisor: Any) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative numbers, without the corrections that signed division needs."""
    quotient = Int32(cutlass.Uint32(dividend) // cutlass.Uint32(divisor))
    return quotient, dividend - quotient * divisor


@cute.jit
def locate(geometry: Int64, first: Int32, end: Int32, position: Int64) -> tuple[Int64, Int64, Int64]:
    """The offsets in `a`, `b` and the output of one position in the group made of axes `first` to `end`."""
    a, b, out = Int64(0), Int64(0), Int64(0)
    for axis in cutlass.range(first, end, unroll=1):
        words = geometry + Int64(axis * (8 * AXIS_WORDS))
        extent, reciprocal = load_global(Int64, words), load_global(Uint64, words + 8)
        a_step, b_step = load_global(Int64, words + 16), load_global(Int64, words + 24)
        out_step = load_global(Int64, words + 32)
        a_table, b_table = load_global(Int64, words + 40), load_global(Int64, words + 48)
        quotient = ptx("mul.hi.u64 {$w0}, {$r0}, {$r1};", [Int64], position, reciprocal)  # right, or one short
        digit = position - quotient * extent
        short = digit >= extent
        digit = choose(short, digit - extent, digit)
        position = choose(short, quotient + 1, quotient)
        a, b, out = a + digit * a_step, b + digit * b_step, out + digit * out_step
        if a_table != 0:
            a = a + load_global(Int64, geometry + (a_table + digit) * 8)
        if b_table != 0:
            b = b + load_global(Int64, geometry + (b_table + digit) * 8)
    return a, b, out


@cute.jit
def write(output: Output, offset: Int64, total: Any) -> None:
    """Store `alpha * total + beta * c` in one cell."""
    if const_expr(isinstance(total, Int64)):
        _write_integer(output, offset, total)
    else:
        if output.kind == OUT_TYPES.index(Int64):
            _write_integer(output, offset, Int64(total))
        for kind in cutlass.range_constexpr(OUT_TYPES.index(Int64)):
            if output.kind == kind:
                _write_float(OUT_TYPES[kind], output, offset, total)


@cute.jit
def _write_integer(output: Output, offset: Int64, total: Int64) -> None:
    value = total * output.alpha
    if output.c != 0:
        value = value + output.beta * load_global(Int64, output.c + offset * 8)
    store_global(output.address + offset * 8, value)


@cute.jit
def _write_float(kind: cutlass.Constexpr, output: Output, offset: Int64, total: Any) -> None:
    at = offset * (kind.width // 8)
    value = total
    if output.scaled != 0:
        wide = Float64(total) * _as_float(output.alpha)
        if output.c != 0:
            wide = wide + _as_float(output.beta) * Float64(load_global(kind, output.c + at))
        value = type(total)(wide)
    if const_expr(kind is BFloat16):
        store_global(output.address + at, kind(Float32(value)))  # sm_80 has no direct conversion from float64
    else:
        store_global(output.address + at, kind(value))


def _as_float(bits: Int64) -> Float64:
    return ptx("mov.b64 {$w0}, {$r0};", [Float64], bits)
