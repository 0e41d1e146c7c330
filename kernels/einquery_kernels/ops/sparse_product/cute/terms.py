"""A formula's value for each pair, in the order of their numbers."""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.search import int32_at
from einquery_kernels.cuda.cute.trace import Value, entry_of, least, store
from einquery_kernels.ops.sample.cute.evaluate import evaluator
from einquery_kernels.ops.sample.sizes import CELLS, THREADS


def make(plain: bool) -> Any:
    def kernel(owners: Value, shifts: Value, terms: Value, count: Value, *formula: Value) -> None:
        first = Int32(cute.arch.block_idx()[0]) * (CELLS * THREADS) + cute.arch.thread_idx()[0]
        wanted = [first + n * THREADS for n in range(CELLS)]
        pairs = [least(pair, count - 1) for pair in wanted]
        left = [int32_at(owners, pair) for pair in pairs]
        right = [pair + int32_at(shifts, owner) for pair, owner in zip(pairs, left, strict=True)]
        for pair, value in zip(wanted, evaluator(plain, formula, Int64(0))(left, right), strict=True):
            store("global", terms + Int64(pair) * 8, [value], only_if=pair < count)

    return entry_of(kernel, THREADS)
