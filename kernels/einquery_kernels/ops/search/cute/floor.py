"""Each probe's floor: the least upper bound, in the screen's units, that a pair needs to survive."""

from __future__ import annotations

import math
from typing import Any

from cutlass import Float32, Float64, Int32, Int64

from einquery_kernels.cuda.cute.trace import (
    Value,
    bitcast,
    branch,
    greatest,
    instruction,
    load,
    loop,
    over_warp,
    select,
    store,
    when,
)
from einquery_kernels.ops.search import bounds
from einquery_kernels.ops.search.cute.warps import element, entry_for, lane, own_shared, size_of
from einquery_kernels.ops.search.jobs import BUCKET_STEP, Floor
from einquery_kernels.ops.search.problem import Metric


def _in_order(bits: Value) -> Value:
    """Turns a float32's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _kth_best(probe: Value, job: Floor) -> Value:
    """Of the best lower bounds in each bucket of the sample. Buckets share no rows, so at least k rows reach it.

    A lane reads only the buckets that it has written.
    """
    buckets, own, sample = Int32(job.buckets), own_shared(job.buckets * 4), job.sample + probe * job.words * 4

    def fill(bucket: Value) -> None:
        def better(word: Value, *best: Value) -> list[Value]:
            return list(map(greatest, load("global.nc", sample + Int64(word) * 4, Float32, 4), best))

        best = loop(bucket, Int32(job.words), buckets, better, [Float32(-math.inf)] * 4)
        store("shared", own + bucket * 4, [_in_order(bitcast(value, Int32)) for value in best])

    def narrow(step: Value, found: Value) -> list[Value]:
        trial = found ^ (Int32(1) << (31 - step))

        def add(bucket: Value, count: Value) -> list[Value]:
            keys = load("shared", own + bucket * 4, Int32, 4)
            return [sum((select(key >= trial, Int32(1), 0) for key in keys), count)]

        (count,) = loop(4 * lane(), buckets, BUCKET_STEP, add, [Int32(0)])
        return [select(over_warp("add.s32", count) >= Int32(job.k), trial, found)]

    loop(4 * lane(), buckets, BUCKET_STEP, fill)
    (found,) = loop(Int32(0), 32, 1, narrow, [Int32(-(1 << 31))])
    return Float64(bitcast(_in_order(found), Float32))


def _floor(probe: Value, job: Floor) -> None:
    norm, offset, _, margin = (element(job.details + probe * 32, Int32(n), 8) for n in range(4))

    def of_limit() -> list[Value]:
        factor = select(job.base == Metric.SQUARED.value, Float64(-0.5), 1.0) * Float64(job.sign)
        return [element(job.limits, probe, 8) * factor - offset]

    (reached,) = branch(job.limits != 0, of_limit, lambda: [_kth_best(probe, job) * norm], [norm])
    rounding = select(job.base == Metric.COSINE.value, 1.0, size_of(reached + offset)) * bounds.ROUNDING_MARGIN
    floor = instruction("cvt.rm.f32.f64", Float32, (reached - rounding - margin) / norm)
    store("global", job.terms + probe * 8 + 4, [floor], only_if=lane() == 0)


def make() -> Any:
    return entry_for(lambda probe, job: when(probe < job.probe_count, lambda: _floor(probe, job)), Floor)
