"""The screen: a float16 product whose accumulators become bits, or for a sample lower bounds, and are never stored.

A warp has 16 probes and a tile of 256 rows. This file has what it does around the product, and a product that runs on
any card. Bounds are in units of the probe's `|v|`, and leave out its offset.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import Value, Values, instruction, least, load, loop, ptx, select, store, when
from einquery_kernels.ops.search import bounds
from einquery_kernels.ops.search.cute.bitmap import bit_of, own_words, passing
from einquery_kernels.ops.search.cute.warps import entry_for, lane, own_shared, size_of
from einquery_kernels.ops.search.jobs import STAGED_BYTES, TILE_ROWS, WARP_PROBES, WORDS, Screen, Tests

_BLOCKS = TILE_ROWS // 8  # of eight rows, which is one instruction's
_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)


class Terms(NamedTuple):
    """What a lane has loaded for a tile. It does so before the product, which hides the wait."""

    probes: list[Value]  # the lane's two
    probe_terms: list[Values]
    first_row: Value
    row_terms: list[Values]  # of the rows 32 apart from its own
    present: list[Value]


def load_terms(job: Screen, first_probe: Value, first_row: Value) -> Terms:
    probes = [first_probe + (lane() >> 2) + 8 * half for half in range(2)]
    rows = [Int64(least(first_row + 32 * m + lane(), Int32(job.row_count) - 1)) * job.stride for m in range(WORDS)]
    return Terms(
        probes,
        [load("global.nc", job.probe_terms + _inside(job, probe) * 8, Float32, 2) for probe in probes],
        first_row,
        [load("global.nc", job.row_terms + row * 8, Float32, 2) for row in rows],
        [load("global.nc", job.present + row * job.present_step, Int32, bits=8)[0] for row in rows],
    )


def finish_tile(samples: bool, job: Screen, tests: Tests, terms: Terms, sums: Values, staging: Value) -> None:
    """`sums[4 * i + 2 * half + c]` is for the lane's probe `half`, and the row that `bitmap.py` calls (i, c).

    The sums of rows and probes past the end may be anything. An irregular vector makes a bound NaN, which sets its bit
    and is no sample's best.
    """
    side, t = -1.0 if samples else 1.0, lane() & 3
    error = (Float32(Int32(job.width)) * bounds.HALF_ERROR_PER_ELEMENT + bounds.HALF_ERROR) * side
    cute.arch.sync_warp()
    for m, (norm, bias) in enumerate(terms.row_terms):
        bias = bias * Float32(Int32(job.sign)) + size_of(bias) * (side * bounds.BIAS_ERROR)
        store("shared", staging + (32 * m + lane()) * 8, [norm, bias])
    cute.arch.sync_warp()
    rest = Int32(job.row_count) - terms.first_row - lane()
    present = own_words([(flag != 0) & (rest > 32 * m) for m, flag in enumerate(terms.present)])
    number = terms.first_row // 32 + 2 * t
    if samples:
        counted = [
            [passing(tests, _inside(job, probe), number + n, word, job.stride) for n, word in enumerate(present)]
            for probe in terms.probes
        ]
    results = [[Float32(-math.inf) if samples else Int32(0)] * 2 for _ in range(2)]
    for i in range(_BLOCKS):
        staged = load("shared", staging + (8 * i + 2 * t) * 8, Float32, 4)
        for half, (inverse, floor) in enumerate(terms.probe_terms):
            for c in range(2):
                norm, bias, bit = *staged[2 * c : 2 * c + 2], Int32(1) << bit_of(i, c)
                bound = instruction("fma.rn.f32", Float32, sums[4 * i + 2 * half + c] + error, norm, bias * inverse)
                if samples:
                    bound = select((counted[half][i // 16] & bit) != 0, bound, -math.inf)
                    results[half][c] = instruction("max.f32", Float32, results[half][c], bound)
                else:
                    results[half][i // 16] = _set_unless_less(results[half][i // 16], bit, bound, floor)
    words = (job.row_count + TILE_ROWS - 1) // TILE_ROWS * WORDS
    for probe, own in zip(terms.probes, results, strict=True):
        own = own if samples else [word & flags for word, flags in zip(own, present, strict=True)]
        store(
            "global", job.out + (Int64(probe) * words + Int64(number)) * 4, own, only_if=probe < Int32(job.probe_count)
        )


def _inside(job: Screen, probe: Value) -> Value:
    return least(Int64(probe), job.probe_count - 1)


def _set_unless_less(word: Value, bit: Value, a: Value, b: Value) -> Value:
    text = "{ .reg .pred p; setp.geu.f32 p, $3, $4; mov.b32 $0, $1; @p or.b32 $0, $1, $2; }"
    return ptx(text, [Int32], word, bit, a, b)[0]


def _screen(samples: bool, warp: Value, job: Screen, tests: Tests) -> None:
    """A lane reads eight neighbouring elements of each vector at a time. A sum does not mind their order."""
    groups = (job.probe_count + WARP_PROBES - 1) // WARP_PROBES
    first_probe, first_row = Int32(warp % groups) * WARP_PROBES, Int32(warp // groups) * TILE_ROWS

    def step(position: Value, *sums: Value) -> list[Value]:
        def fragment(cells: Value, vector: Value) -> list[Value]:
            return load("global.nc", cells + (vector * job.width + Int64(position + 8 * (lane() & 3))) * 2, Int32, 4)

        upper, lower = (fragment(job.probes, _inside(job, first_probe + (lane() >> 2) + 8 * n)) for n in range(2))
        added: list[Value] = []
        for i in range(_BLOCKS):
            row = Int64(least(first_row + 8 * i + (lane() >> 2), Int32(job.row_count) - 1)) * job.stride
            b, own = fragment(job.rows, row), list(sums[4 * i : 4 * i + 4])
            for n in (0, 2):
                a = upper[n], lower[n], upper[n + 1], lower[n + 1]
                own = ptx(_MMA, [Float32] * 4, *a, b[n], b[n + 1], *own, pure=False)
            added += own
        return added

    def tile() -> None:
        sums = loop(Int32(0), Int32(job.width), 32, step, [Float32(0)] * (4 * _BLOCKS))
        finish_tile(samples, job, tests, load_terms(job, first_probe, first_row), sums, own_shared(STAGED_BYTES))

    when(Int64(first_row) < job.row_count, tile)


def make(samples: bool) -> Any:
    return entry_for(partial(_screen, samples), Screen, Tests, blocks_per_sm=4)
