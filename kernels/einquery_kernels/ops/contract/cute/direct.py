"""Contractions with nothing to reuse: each output cell is one dot product, read straight from global memory.

That suits a matrix times a vector, dot products, very small batched products, and adding up split-K's partial sums.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, cute

from einquery_kernels.ops.contract.cute.einfold import TYPES, Output, load_global, locate, write

THREADS = 256
UNROLL = 8


def make(a_element: str, b_element: str, accumulator: str) -> Any:
    types = TYPES[a_element], TYPES[b_element], TYPES[accumulator]

    @cute.jit
    def entry(
        a: Int64, b: Int64, out: Int64, kind: Int32, scaled: Int32, alpha: Int64, beta: Int64, c: Int64,
        geometry: Int64, run_axis: Int32, end_axis: Int32, cells: Int64,
        run: Int64, a_step: Int64, b_step: Int64, piece: Int32, runs: Int64, runs_per_split: Int32,
        inner_bits: Int32, lane_bits: Int32, pieces: Int32, run_splits: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        grid = [Int32(((cells << Int64(lane_bits)) + (THREADS - 1)) // THREADS), pieces, run_splits]
        kernel(
            types, (a, b), Output(out, kind, scaled, alpha, beta, c), (geometry, run_axis, end_axis), cells,
            (run, a_step, b_step, piece), (runs, runs_per_split), (inner_bits, lane_bits),
        ).launch(grid=grid, block=[THREADS, 1, 1], min_blocks_per_mp=4, stream=stream)  # fmt: skip

    return entry


@cute.kernel
def kernel(
    types: Constexpr, inputs: tuple, output: Output, axes: tuple, cells: Int64, inner: tuple, outer: tuple, lanes: tuple
) -> None:
    """A sum's terms are `runs` runs of evenly spaced cells. The grid's y cuts each run in pieces; z deals out runs.

    `2**lane_bits` threads share a cell, and `2**inner_bits` of them share a run.
    """
    geometry, run_axis, end_axis = axes
    run, a_step, b_step, piece = inner
    runs, runs_per_split = outer
    inner_bits, lane_bits = lanes
    thread = cute.arch.thread_idx()[0]
    block, piece_index, split = cute.arch.block_idx()
    cell = (Int64(block) * THREADS + thread) >> Int64(lane_bits)
    lane = thread & ((Int32(1) << lane_bits) - 1)
    spacing = Int32(1) << inner_bits
    total, out = types[2](0), Int64(0)
    if cell < cells:
        a_cell, b_cell, out = locate(geometry, Int32(0), run_axis, cell)
        first = Int64(piece_index) * piece + (lane & (spacing - 1))
        length = cutlass.min(run, Int64(piece_index + 1) * piece) - first
        count = (Int32(length) + spacing - 1) >> inner_bits
        first_run = Int64(split) * runs_per_split
        own_runs = Int32(cutlass.min(runs - first_run, Int64(runs_per_split)))
        a_size, b_size = types[0].width // 8, types[1].width // 8
        steps = (a_step * spacing * a_size, b_step * spacing * b_size)
        for index in cutlass.range(lane >> inner_bits, own_runs, Int32(1) << (lane_bits - inner_bits), unroll=1):
            a_run, b_run, _out = locate(geometry, run_axis, end_axis, first_run + index)
            a = inputs[0] + (a_cell + a_run + first * a_step) * a_size
            b = inputs[1] + (b_cell + b_run + first * b_step) * b_size
            total = total + dot(types, a, b, steps, count)
    for bit in cutlass.range(lane_bits, unroll=1):
        total = total + cute.arch.shuffle_sync_bfly(total, Int32(1) << bit)
    if (cell < cells) & (lane == 0):
        write(output, out + cells * (Int64(split) * cute.arch.grid_dim()[1] + piece_index), total)


@cute.jit
def dot(types: Constexpr, a: Int64, b: Int64, steps: tuple, count: Int32) -> Any:
    total = types[2](0)
    for _group in cutlass.range(count >> (UNROLL.bit_length() - 1), unroll=1):
        total = total + products(types, a, b, steps, UNROLL)
        a, b = a + steps[0] * UNROLL, b + steps[1] * UNROLL
    for bit in cutlass.range_constexpr(UNROLL.bit_length() - 1):
        if count & (1 << bit) != 0:
            total = total + products(types, a, b, steps, 1 << bit)
            a, b = a + steps[0] * (1 << bit), b + steps[1] * (1 << bit)
    return total


def products(types: tuple, a: Int64, b: Int64, steps: tuple, count: int) -> Any:
    """All the loads come first, so that they are in flight together."""
    a_type, b_type, wide = types
    pairs = [(load_global(a_type, a + steps[0] * i), load_global(b_type, b + steps[1] * i)) for i in range(count)]
    terms = [wide(x) * wide(y) for x, y in pairs]
    return sum(terms[1:], terms[0])
