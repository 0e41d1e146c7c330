"""Find a centre for some vectors, and pack each as the screen reads it. `bounds.py` names the quantities."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from cutlass import Float32, Float64, Int16, Int32, Int64

from einquery_kernels.cuda.cute.arithmetic import fma
from einquery_kernels.cuda.cute.trace import Value, branch, greatest, instruction, least, loop, select, store, when
from einquery_kernels.ops.search import bounds
from einquery_kernels.ops.search.cute.warps import element, entry_for, lane, root, warp_sum
from einquery_kernels.ops.search.jobs import CENTRE_GROUP_ROWS, CENTRE_GROUPS, Pack, Vectors
from einquery_kernels.ops.search.problem import Metric


def _measured(size: int, vector: Value, length: Value, base: Value) -> tuple[Value, Value, Value]:
    """A vector's squared length, the factor that it is scaled by, and whether it is regular.

    The sum is in the order of `refine`'s, so that a vector's cosine with itself is 1.
    """

    def add(position: Value, total: Value) -> list[Value]:
        x = element(vector, position, size)
        return [fma(x, x, total)]

    squared = warp_sum(loop(lane(), Int32(length), 32, add, [Float64(0)])[0])
    is_cosine = base == Metric.COSINE.value
    longest = select(is_cosine, Float64(bounds.LONGEST_SQUARED_FOR_COSINE), bounds.LONGEST_SQUARED)
    regular = (squared <= longest) & (squared >= select(is_cosine, Float64(bounds.SHORTEST_SQUARED_FOR_COSINE), 0.0))
    return squared, select(is_cosine, 1.0 / root(squared), 1.0), regular


def _centre(size: int, warp: Value, vectors: Vectors, job: Pack) -> None:
    """For each element, the median of three means of sampled rows, which one outlier does not move."""
    position = Int32(warp) * 32 + lane()

    def add(group: int, number: Value, total: Value, count: Value) -> list[Value]:
        row = Int64(number * CENTRE_GROUPS + group) * vectors.total // (CENTRE_GROUPS * CENTRE_GROUP_ROWS)
        vector = vectors.cells + row * vectors.pitch
        squared, factor, regular = _measured(size, vector, vectors.length, job.base)
        x, counts = element(vector, least(position, Int32(vectors.length) - 1), size), regular & (squared > 0.0)
        return [total + select(counts, x * factor, 0.0), count + select(counts, Float64(1), 0.0)]

    sums = (loop(Int32(0), CENTRE_GROUP_ROWS, 1, partial(add, n), [Float64(0)] * 2) for n in range(CENTRE_GROUPS))
    a, b, c = (total / greatest(count, Float64(1)) for total, count in sums)
    median = greatest(least(a, b), least(greatest(a, b), c))
    store("global", job.centre + Int64(position) * 8, [median], only_if=position < Int32(vectors.length))


def _pack(size: int, warp: Value, vectors: Vectors, job: Pack) -> None:
    vector, length, is_probe = vectors.cells + warp * vectors.pitch, Int32(vectors.length), job.exact != 0
    squared, factor, regular = _measured(size, vector, length, job.base)

    def centred(position: Value) -> tuple[Value, Value, Value]:
        x, c = element(vector, position, size), element(job.centre, position, 8)
        return x, c, select(regular, fma(x, factor, -c), 0.0)

    def add(position: Value, uu: Value, uc: Value, cc: Value) -> list[Value]:
        x, c, u = centred(position)
        store("global", job.exact + (warp * vectors.length + Int64(position)) * 8, [x], only_if=is_probe)
        return [fma(u, u, uu), fma(u, c, uc), fma(c, c, cc)]

    uu, uc, cc = map(warp_sum, loop(lane(), length, 32, add, [Float64(0)] * 3))
    is_inner = job.base == Metric.INNER.value
    bias, reach = select(is_inner, uc, uu * -0.5), select(is_inner & is_probe, root(cc), 0.0)
    norm = greatest(root(uu), greatest(reach * bounds.CENTRE_SHARE, Float64(bounds.LEAST_LENGTH)))
    norm = Float64(instruction("cvt.rp.f32.f64", Float32, norm))
    scale = Float64(job.sign) / norm

    def write(position: Value) -> None:
        u = select(position < length, centred(least(position, length - 1))[2], 0.0)
        half = Int32(instruction("cvt.rn.f16.f64", Int16, u * scale))
        store("global", job.halves + (warp * job.width + Int64(position)) * 2, [half], bits=16)

    loop(lane(), Int32(job.width), 32, write)

    def finish_probe() -> list[Value]:
        offset = bias + select(is_inner, cc, select(job.base == Metric.COSINE.value, Float64(1), 0.0))
        margin = (norm + reach) * (norm + reach) * bounds.FLOAT64_MARGIN + bounds.LEAST_MARGIN
        store("global", job.details + warp * 32, [norm, offset * Float64(job.sign)])
        store("global", job.details + warp * 32 + 16, [squared, margin])
        return [select(regular, 1.0 / norm, math.nan), Float64(0)]

    def finish() -> None:
        of_row = [norm, select(regular, bias, math.nan)]
        terms = branch(is_probe, finish_probe, lambda: of_row, of_row)
        store("global", job.terms + warp * 8, [Float32(term) for term in terms])

    when(lane() == 0, finish)


def make(stage: str, size: int) -> Any:
    def pack(warp: Value, vectors: Vectors, job: Pack) -> None:
        when(warp < vectors.total, lambda: _pack(size, warp, vectors, job))

    return entry_for(pack if stage == "pack" else partial(_centre, size), Vectors, Pack, blocks_per_sm=16)
