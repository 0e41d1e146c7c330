"""Add up each row's surveys, and write its size and its share of the operand's `Summary`."""

from __future__ import annotations

import math
from typing import Any

from cutlass import Float64, Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import (
    Value,
    entry_of,
    instruction,
    least,
    loop,
    over_warp,
    ptx,
    select,
    store,
    thread_number,
    when,
)
from einquery_kernels.ops.contract.ozaki.cute.survey import BIT_BIAS, LOG_BITS, NO_BIT, Survey
from einquery_kernels.ops.contract.ozaki.jobs import SIZE_BIAS, SURVEY_BYTES, THREADS, Summary
from einquery_kernels.ops.contract.ozaki.moduli import BIT

_MOST_SQUARES = 2.0**600  # with norms within the root of this, no scale and no result overflows or underflows
_SLACK = 2.0**-12  # in bits: more than any rounding on the way


def log2(value: Value) -> Value:
    return cute.math.log(Float64(value)) * Float64(1 / math.log(2))


def rounded_up(bits: Value) -> Value:
    return instruction("cvt.rpi.s32.f64", Int32, (bits + Float64(_SLACK)) * Float64(BIT))


def _summarise(records: Value, runs: Value, rows: Value, terms: Value, sizes: Value, summary: Value) -> None:
    row = least(thread_number(THREADS), Int64(rows) - 1)

    def add(run: Value, *so_far: Value) -> Survey:
        return Survey(*so_far).plus(Survey.read("global", records + (Int64(run) * rows + row) * SURVEY_BYTES))

    total = Survey(*loop(Int32(0), runs, 1, add, Survey.empty()))
    is_fit = (total.squares < Float64(_MOST_SQUARES)) & (total.squares > Float64(1 / _MOST_SQUARES))
    size = select(is_fit, rounded_up(log2(total.squares) * 0.5), 0)
    store("global", sizes + row * 4, [size], only_if=thread_number(THREADS) < Int64(rows))
    typical = Float64(size) / Float64(BIT) - log2(terms) * 0.5 + 1023.0
    deficit = (Float64(total.count) * typical - Float64(total.logs) * Float64(2.0**-LOG_BITS)) / Float64(terms)
    own = Summary(
        unfit=select(is_fit, Int32(0), 1),
        exact_bits=size - (total.lowest - BIT_BIAS) * BIT,
        zeros=terms - total.count,
        deficit=rounded_up(deficit),
        largest=size + SIZE_BIAS,
        smallest=SIZE_BIAS - size,
    )
    maxima = [over_warp("max.s32", select(total.lowest < NO_BIT, value, 0)) for value in own]

    def publish() -> None:
        for n, value in enumerate(maxima):
            ptx("red.global.max.s32 [$0], $1;", [], summary + 4 * n, value, pure=False)

    when((cute.arch.thread_idx()[0] & 31) == 0, publish)


def make() -> Any:
    return entry_of(_summarise, THREADS)
