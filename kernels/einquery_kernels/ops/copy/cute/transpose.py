"""A transposing copy of narrow elements. A thread turns a square of 16-byte vectors in its registers."""

from __future__ import annotations

from typing import Any

from cutlass import Int32

from einquery_kernels.cuda.cute.terms import offset_of
from einquery_kernels.cuda.cute.trace import Value, Values, entry_of, instruction, load, store, thread_number, when
from einquery_kernels.ops.copy.sizes import TRANSPOSE_THREADS


def _gathered(words: Values, part: int) -> Value:
    """One word from element `part` of each of 1, 2 or 4 words."""

    def permuted(a: Value, b: Value, selector: int) -> Value:
        return instruction("prmt.b32", Int32, a, b, Int32(selector))

    if len(words) == 4:
        low, high = (permuted(words[n], words[n + 1], 0x7362 if part & 2 else 0x5140) for n in (0, 2))
        return _gathered([low, high], part & 1)
    return words[0] if len(words) == 1 else permuted(words[0], words[1], 0x7632 if part else 0x5410)


def make(size: int) -> Any:
    width, per_word = 16 // size, 4 // size

    def transpose(
        words: Value,
        x: Value,
        out: Value,
        squares: Value,
        x_step: Value,
        out_step: Value,
        x_terms: Value,
        out_terms: Value,
    ) -> None:
        square = thread_number(TRANSPOSE_THREADS)

        def turn() -> None:
            source, target = x + offset_of(words, x_terms, square), out + offset_of(words, out_terms, square)
            rows = [load("global.nc.L1::no_allocate", source + n * x_step, Int32, 4) for n in range(width)]
            for n in range(width):
                column = [row[n // per_word] for row in rows]
                vector = [_gathered(column[m : m + per_word], n % per_word) for m in range(0, width, per_word)]
                store("global", target + n * out_step, vector)

        when(square < squares, turn)

    return entry_of(transpose, TRANSPOSE_THREADS)
