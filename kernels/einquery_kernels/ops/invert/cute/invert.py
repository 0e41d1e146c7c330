"""Each thread writes its position where its cell of a compact (outer, position, inner) array points."""

from __future__ import annotations

from typing import Any

from cutlass import Int64

from einquery_kernels.cuda.cute.trace import Value, entry_of, load, store, thread_number, when


def make(threads: int) -> Any:
    def kernel(source: Value, out: Value, cells: Value, length: Value, inner: Value) -> None:
        cell = thread_number(threads)

        def scatter() -> None:
            position, (target,) = cell // inner % length, load("global.nc", source + cell * 8, Int64)
            inside = (target >= 0) & (target < length)
            store("global", out + (cell + (target - position) * inner) * 8, [position], only_if=inside)

        when(cell < cells, scatter)

    return entry_of(kernel, threads)
