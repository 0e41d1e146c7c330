"""`out = alpha * (the sum of a product's parts, in order) + beta * c`, rounded once."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Float64, Int32, Int64, cute

_RESULTS = {"f16": cutlass.Float16, "bf16": cutlass.BFloat16, "f32": Float32, "f64": Float64, "i64": Int64}
_THREADS = 256
_CELLS = 4  # for each thread


def make(result: str) -> Any:
    kind = _RESULTS[result]
    part_kind, wide = (Int64, Int64) if kind is Int64 else (Float32, Float64)

    @cute.kernel
    def finish(parts: Int64, count: Int32, size: Int64, out: Int64, c: Int64, alpha: Any, beta: Any) -> None:
        first = Int64(cute.arch.block_idx()[0]) * (_THREADS * _CELLS) + cute.arch.thread_idx()[0]
        cells = [cutlass.min(first + i * _THREADS, size - 1) for i in range(_CELLS)]
        sums = cute.make_rmem_tensor(_CELLS, wide)
        sums.fill(0)
        for part in cutlass.range(count, unroll=4):
            for i in cutlass.range_constexpr(_CELLS):
                sums[i] += wide(_cell(parts, part_kind, size * part + cells[i])[0])
        sums.store(sums.load() * alpha)
        if c != 0:
            for i in cutlass.range_constexpr(_CELLS):
                sums[i] += beta * wide(_cell(c, kind, cells[i])[0])
        for i in cutlass.range_constexpr(_CELLS):
            if first + i * _THREADS < size:
                _cell(out, kind, cells[i]).fill(kind(sums[i]))

    @cute.jit
    def entry(
        parts: Int64,
        count: Int32,
        size: Int64,
        out: Int64,
        c: Int64,
        alpha: wide,  # type: ignore[valid-type]
        beta: wide,  # type: ignore[valid-type]
        stream: CUstream,
    ) -> None:
        blocks = Int32((size + _THREADS * _CELLS - 1) // (_THREADS * _CELLS))
        finish(parts, count, size, out, c, alpha, beta).launch(
            grid=(blocks, 1, 1), block=(_THREADS, 1, 1), stream=stream
        )

    return entry


def _cell(array: Any, kind: Any, index: Any) -> Any:
    pointer = cute.make_ptr(kind, array + index * (kind.width // 8), cutlass.AddressSpace.gmem)
    return cute.make_tensor(pointer, cute.make_layout(1))
