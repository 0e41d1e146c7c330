"""Conversions between stored elements and 64-bit registers, chosen at run time. Registers are typed Int64."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cutlass import Float32, Float64, Int16, Int32, Int64

from einquery_kernels.cuda.cute.trace import (
    Value,
    Values,
    bitcast,
    branch,
    instruction,
    joined,
    load,
    select,
    store,
    switch,
)
from einquery_kernels.cuda.encoding import Read, Write


def _low_word(value: Value) -> Value:
    return Int64(bitcast(value, Int32))


def _signed(bits: Value, width: int) -> Value:
    return (Int32(bits) << (32 - width)) >> (32 - width)


def _to_bfloat16(bits: Value) -> Value:
    return Int64(instruction("cvt.rn.bf16.f32", Int16, Float32(bitcast(bits, Float64))))


_READS: dict[Read, Callable[[Value], Value]] = {
    Read.F32: lambda bits: Float64(bitcast(Int32(bits), Float32)),
    Read.F16: lambda bits: instruction("cvt.f64.f16", Float64, Int16(bits)),
    Read.BF16: lambda bits: Float64(bitcast(Int32(bits) << 16, Float32)),
    Read.I8: lambda bits: Float64(_signed(bits, 8)),
    Read.I16: lambda bits: Float64(_signed(bits, 16)),
    Read.I32: lambda bits: Float64(Int32(bits)),
    Read.I64: Float64,
    Read.U32: lambda bits: instruction("cvt.rn.f64.u32", Float64, Int32(bits)),
    Read.U64: lambda bits: instruction("cvt.rn.f64.u64", Float64, bits),
    Read.EXTEND8: lambda bits: Int64(_signed(bits, 8)),
    Read.EXTEND16: lambda bits: Int64(_signed(bits, 16)),
    Read.EXTEND32: lambda bits: Int64(Int32(bits)),
}

_WRITES: dict[Write, Callable[[Value], Value]] = {
    Write.F32: lambda bits: _low_word(Float32(bitcast(bits, Float64))),
    Write.F16: lambda bits: Int64(instruction("cvt.rn.f16.f64", Int16, bitcast(bits, Float64))),
    Write.BF16: _to_bfloat16,
    Write.INTEGER: lambda bits: instruction("cvt.rzi.s64.f64", Int64, bitcast(bits, Float64)),
    Write.U64: lambda bits: instruction("cvt.rzi.u64.f64", Int64, bitcast(bits, Float64)),
    Write.BOOL: lambda bits: select((bits << 1) == 0, Int64(0), 1),
    Write.I64_TO_F32: lambda bits: _low_word(instruction("cvt.rn.f32.s64", Float32, bits)),
    Write.U64_TO_F32: lambda bits: _low_word(instruction("cvt.rn.f32.u64", Float32, bits)),
}


def _convert(table: Mapping[Any, Callable[[Value], Value]], kind: Value, cells: Values) -> list[Value]:
    def each(function: Callable[[Value], Value]) -> list[Value]:
        return [bitcast(function(cell), Int64) for cell in cells]

    if isinstance(kind, int):
        return each(table[kind]) if kind else list(cells)
    cases = {key: partial(each, function) for key, function in table.items()}
    return branch(kind == 0, lambda: cells, lambda: switch(kind, cases, cells), cells)


def widened(read: Value, cells: Values) -> list[Value]:
    """`cells` hold zero-extended elements."""
    return _convert(_READS, read, cells)


def narrowed(write: Value, cells: Values) -> list[Value]:
    return _convert(_WRITES, write, cells)


def by_size(log_size: Value, body: Callable[[int], Any], like: Values = ()) -> list[Value]:
    """Run `body(bytes in an element)`."""
    return switch(log_size, {log: partial(body, 1 << log) for log in range(4)}, like)


def load_elements(address: Value, size: int, count: int) -> list[Value]:
    if size == 8:
        return load("global.nc", address, Int64, count)
    return [joined(word, 0, Int64) for word in load("global.nc", address, Int32, count, 8 * size)]


def store_elements(address: Value, bits: Values, size: int, only_if: Value) -> None:
    store("global", address, bits if size == 8 else [Int32(cell) for cell in bits], 8 * size, only_if)
