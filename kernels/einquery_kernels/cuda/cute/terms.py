"""From a linear index to an offset, through the terms that `cuda.words` writes."""

from __future__ import annotations

from cutlass import Int32, Int64

from einquery_kernels.cuda.cute.trace import Value, branch, instruction, load, repeat
from einquery_kernels.cuda.encoding import TERM_DIVIDES, TERM_HAS_NEXT, TERM_IS_TABLE

CONSTANT = "global.nc.L1::evict_last"


def offset_of(words: Value, terms: Value, index: Value) -> Value:
    """`words` is the address of a plan's words, and `terms` the byte position of a list in them."""

    def term(position: Value, rest: Value, offset: Value) -> tuple[Value, list[Value]]:
        step, wide_flags = load(CONSTANT, words + Int64(position), Int64, 2)
        flags = Int32(wide_flags)

        def divided() -> list[Value]:
            extent, magic = load(CONSTANT, words + Int64(position) + 16, Int64, 2)
            quotient = instruction("shr.u64", Int64, instruction("mul.hi.u64", Int64, rest << 1, magic), flags & 0xFF)
            return [quotient, rest - quotient * extent]

        quotient, digit = branch((flags & TERM_DIVIDES) != 0, divided, lambda: [rest, rest], [rest, rest])
        (moved,) = branch(
            (flags & TERM_IS_TABLE) != 0,
            lambda: load("global.nc", words + step + digit * 8, Int64),
            lambda: [digit * step],
            [digit],
        )
        return (flags & TERM_HAS_NEXT) != 0, [position + 32, quotient, offset + moved]

    def general() -> list[Value]:
        return repeat(term, [Int32(terms), Int64(index), Int64(0)])[2:]

    stride, first_flags = load(CONSTANT, words + Int64(terms), Int64, 2)
    return branch(Int32(first_flags) < TERM_IS_TABLE, lambda: [Int64(index) * stride], general, [stride])[0]
