"""Which row each bit of the screen's bitmap stands for, and the comparisons that clear bits.

Lane `4 * g + t` of a warp accumulates the rows `8 * i + 2 * t + c` of a tile, for `i` under 32 and `c` under 2. It
fills the tile's words `2 * t` and `2 * t + 1`, one for each half of the rows.
"""

from __future__ import annotations

from functools import partial

from cutlass import Float64, Int32, Int64

from einquery_kernels.cuda.cute.trace import Value, ballot, branch, load, repeat, select
from einquery_kernels.ops.search.cute.warps import lane, lowest_bit
from einquery_kernels.ops.search.jobs import Tests
from einquery_kernels.ops.search.problem import Outcome


def bit_of(i: int, c: int) -> int:
    return 8 * (i % 4) + 2 * (i % 16 // 4) + c


def row_of(word: Value, bit: Value) -> Value:
    """`word` counts from the probe's first."""
    return (word >> 3) * 256 + (word & 1) * 128 + (word & 6) + (bit & 6) * 16 + (bit & 24) + (bit & 1)


def own_words(flags: list[Value]) -> list[Value]:
    """This lane's two words, where `flags[m]` is about the tile's row `32 * m + lane`."""
    words = [Int32(0), Int32(0)]
    for m, flag in enumerate(flags):
        words[m // 4] |= ((ballot(flag) >> 2 * (lane() & 3)) & 0x03030303) << 2 * (m % 4)
    return words


def passing(tests: Tests, probe: Value, number: Value, word: Value, stride: Value) -> Value:
    """A probe's word, less the bits of the rows whose keys fail a comparison."""

    def compared(word: Value, probe_keys: Value, row_keys: Value, passes: Value) -> list[Value]:
        (own,) = load("global.nc", probe_keys + Int64(probe) * 8, Float64)

        def next_bit(rest: Value, kept: Value) -> tuple[Value, list[Value]]:
            (key,) = load("global.nc", row_keys + Int64(row_of(number, lowest_bit(rest))) * stride * 8, Float64)
            outcome = select(key < own, Int32(Outcome.LESS.value), Outcome.EQUAL.value)
            outcome = select(key > own, Outcome.GREATER.value, outcome)
            others = rest & (rest - 1)
            return others != 0, [others, kept | select((outcome & Int32(passes)) != 0, rest ^ others, 0)]

        return repeat(next_bit, [word, Int32(0)])[1:]

    for test in (tests[:3], tests[3:]):
        (word,) = branch((test[2] != 0) & (word != 0), partial(compared, word, *test), partial(list, [word]), [word])
    return word
