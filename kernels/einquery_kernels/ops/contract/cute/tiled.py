"""The general EinFold contraction: a pipelined, tiled matrix product that finds every cell through offset tables.

A block works out the addresses of its rows, its columns and the next run of k once, and keeps them in shared memory.
After that a cell's address is one addition, whatever the layout.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Float64, Int32, Int64, const_expr, cute

from einquery_kernels.ops.contract.cute.einfold import OUT_TYPES, Output, choose, divide, locate, store_shared
from einquery_kernels.ops.contract.cute.tiled_config import ALONG_K, STORE_ALONG_M, STORE_PAIRS, Config
from einquery_kernels.ops.contract.cute.tiled_fetch import Reads, Sum, fetch, fill_ring
from einquery_kernels.ops.contract.cute.tiled_store import stage_result, store_pairs, store_staged
from einquery_kernels.ops.contract.cute.warp_products import DoubleMma, HalfMma, Scalar, Strides


def make(
    product: str,
    element: str,
    tile: tuple[int, int, int],
    warps: tuple[int, int],
    stages: int,
    blocks: int,
    step: int = 4,
    reads: tuple[int, int] | None = None,
    trim: bool = False,
    cache_b: bool = False,
) -> Any:
    products = {
        "dmma": DoubleMma(element, step, 16),
        "dmma8": DoubleMma(element, 4, 8),
        "hmma": HalfMma(element),
        "scalar": Scalar(element),
    }
    config = Config(products[product], *tile, *warps, stages, reads, trim, cache_b)
    if config.threads & (config.threads - 1):
        raise ValueError("the ring of k offsets needs a power of two of threads")
    if max(config.m, config.n, (stages - 1) * config.k) > config.threads:
        raise ValueError("a block needs a thread for each row, each column and each term in flight")

    @cute.jit
    def entry(
        a: Int64, b: Int64, out: Int64, kind: Int32, scaled: Int32, alpha: Int64, beta: Int64, c: Int64,
        geometry: Int64, n_axis: Int32, k_axis: Int32, batch_axis: Int32, end_axis: Int32,
        m: Int64, n: Int64, k: Int64, tiles_m: Int32, tiles_n: Int32, band: Int32,
        splits: Int32, split_length: Int32, split_stride: Int64,
        a_read: Int32, b_read: Int32, store: Int32, row_order: Int32, grid: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        kernel(
            config, (a, b), Output(out, kind, scaled, alpha, beta, c),
            geometry, (n_axis, k_axis, batch_axis, end_axis), (m, n, k), (tiles_m, tiles_n, band),
            (splits, split_length, split_stride), (a_read, b_read, store, row_order),
        ).launch(
            grid=[grid, 1, 1], block=[config.threads, 1, 1], smem=config.shared_bytes, min_blocks_per_mp=blocks,
            stream=stream,
        )  # fmt: skip

    return entry


@cute.kernel
def kernel(
    config: Constexpr,
    inputs: tuple,
    output: Output,
    geometry: Int64,
    axes: tuple,
    extents: tuple,
    tiling: tuple,
    splitting: tuple,
    access: tuple,
) -> None:
    n_axis, k_axis, batch_axis, end_axis = axes
    m, n, k = extents
    tiles_m, tiles_n, band = tiling
    splits, split_length, split_stride = splitting
    a_read, b_read, store, row_order = access
    thread = cute.arch.thread_idx()[0]
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=128).toint())

    # Blocks go down a band of tile rows and then across, so that those running together share their inputs in L2.
    rest, tile = divide(cute.arch.block_idx()[0], tiles_m * tiles_n)
    batch, split = divide(rest, splits)
    band_index, in_band = divide(tile, band * tiles_n)
    tile_n, down = divide(in_band, cutlass.min(band, tiles_m - band_index * band))
    first_row, first_column = Int64(band_index * band + down) * config.m, Int64(tile_n) * config.n
    rows = Int32(cutlass.min(m - first_row, Int64(config.m)))
    columns = Int32(cutlass.min(n - first_column, Int64(config.n)))

    a_batch, b_batch, out_batch = locate(geometry, batch_axis, end_axis, Int64(batch))
    for line in cutlass.range(thread, config.m + config.n, config.threads, unroll=1):
        is_row = line < config.m
        inside = choose(is_row, line < rows, line - config.m < columns)
        position = choose(inside, choose(is_row, first_row, first_column - config.m) + line, Int64(0))
        a, b, out = locate(geometry, choose(is_row, 0, n_axis), choose(is_row, n_axis, k_axis), position)
        offset = choose(is_row, a + a_batch, b + b_batch) * config.itemsize
        store_shared(shared + 8 * line, choose(is_row, inputs[0], inputs[1]) + offset)
        out = choose(is_row, out + out_batch + split_stride * split, out)
        store_shared(shared + config.out_table + 8 * line, out)

    start = Int64(split) * split_length
    terms = Sum(geometry, k_axis, batch_axis, start, Int32(cutlass.min(k - start, Int64(split_length))))
    shape = (config.m // config.warps_m // 8, config.n // config.warps_n // 8, 2)
    acc = cute.make_rmem_tensor(shape, config.product.accumulator)
    acc.fill(0)
    warp_n, warp_m = divide(thread >> 5, config.warps_m)
    corner = (warp_m * (8 * shape[0]), warp_n * (8 * shape[1]))
    accumulate(config, acc, shared, corner, terms, Reads((a_read, b_read), (rows, columns)))

    cell = (corner[0] + ((thread & 31) >> 2), corner[1] + 2 * (thread & 3))
    if store == STORE_PAIRS:
        if output.kind == OUT_TYPES.index(Float32):
            store_pairs(config, Float32, acc, shared, cell, (rows, columns), output)
        else:
            store_pairs(config, Float64, acc, shared, cell, (rows, columns), output)
    else:
        cute.arch.sync_threads()
        stage_result(config, acc, shared, cell)
        cute.arch.sync_threads()
        order = choose(row_order != 0, geometry + Int64(row_order) * 8, Int64(0))
        store_staged(config, shared, (rows, columns), store == STORE_ALONG_M, order, output)


@cute.jit
def accumulate(config: Constexpr, acc: cute.Tensor, shared: Int32, corner: tuple, terms: Sum, chosen: Reads) -> None:
    product = config.product
    steps = config.k // product.step
    reads = config.reads or chosen.modes
    lane = cute.arch.thread_idx()[0] & 31
    a_strides, b_strides = strides_of(config, config.m, reads[0]), strides_of(config, config.n, reads[1])
    sA = shared + config.tiles + corner[0] * a_strides.row + product.lane_offset(lane, a_strides, False)
    sB = shared + config.tiles + corner[1] * b_strides.row + product.lane_offset(lane, b_strides, True)
    sB = sB + config.operand_bytes(False)
    rA = (product.fragment(acc.shape[0], False), product.fragment(acc.shape[0], False))
    rB = (product.fragment(acc.shape[1], True), product.fragment(acc.shape[1], True))

    fill_ring(config, shared, terms, Int32(0))
    fill_ring(config, shared, terms, Int32(config.threads))
    cute.arch.sync_threads()
    for stage in cutlass.range(config.stages - 1, unroll=1):
        fetch(config, shared, stage * config.stage_bytes, stage * config.k, terms.length, chosen)
    cute.arch.cp_async_wait_group(config.stages - 2)
    cute.arch.sync_threads()
    config.product.load(rA[0], sA, a_strides)
    config.product.load(rB[0], sB, b_strides)

    # Each step loads the next one's fragments before it multiplies. So at the last step's barrier every warp is done
    # with this stage, and the next iteration may fetch into it.
    reading, free = Int32(0), Int32((config.stages - 1) * config.stage_bytes)
    for done in cutlass.range(0, terms.length, config.k, unroll=1):
        ahead = done + (config.stages - 1) * config.k
        if ahead & (config.threads - 1) == 0:
            fill_ring(config, shared, terms, ahead + config.threads)
        for step in cutlass.range_constexpr(steps):
            if const_expr(step == steps - 1):
                cute.arch.cp_async_wait_group(config.stages - 2)
                cute.arch.sync_threads()
                free = reading
                reading = reading + config.stage_bytes
                reading = choose(reading == config.stages * config.stage_bytes, 0, reading)
            following = (step + 1) % steps * config.product.step
            config.product.load(rA[(step + 1) % 2], sA + reading + following * a_strides.k, a_strides)
            config.product.load(rB[(step + 1) % 2], sB + reading + following * b_strides.k, b_strides)
            if const_expr(not config.trim or 2 * step < steps) or done + step * config.product.step < terms.length:
                config.product.multiply(acc, rA[step % 2], rB[step % 2])
            if const_expr(step == 0):
                fetch(config, shared, free, ahead, terms.length, chosen)
    cute.arch.cp_async_wait_group(0)


def strides_of(config: Config, rows: int, read: Any) -> Strides:
    along_k = read & ALONG_K != 0
    row = choose(along_k, config.pitch(rows, True), config.itemsize)
    return Strides(row, choose(along_k, config.itemsize, config.pitch(rows, False)), along_k)
