"""The general EinFold contraction: a pipelined, tiled matrix product that finds every cell through offset tables.

A block works out the addresses of its rows, its columns and the next run of k once, and keeps them in shared memory.
After that a cell's address is one addition, whatever the layout.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Float64, Int16, Int32, Int64, const_expr, cute

from einquery_kernels.cute.einfold import (
    OUT_TYPES,
    TYPES,
    Output,
    choose,
    divide,
    load_global,
    load_shared,
    locate,
    ptx,
    store_global,
    store_shared,
    write,
)
from einquery_kernels.cute.warp_products import DoubleMma, HalfMma, Scalar, Strides

# How an operand is read, and how the result is written. cuda/tiling.py chooses.
ALONG_K, IN_VECTORS = 1, 2
STORE_ALONG_M, STORE_ALONG_N, STORE_PAIRS = range(3)


@dataclass(frozen=True)
class Config:
    product: Any
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    reads: tuple[int, int] | None  # fixed at compile time, which leaves the main loop without a branch

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def itemsize(self) -> int:
        return TYPES[self.product.element].width // 8

    def pitch(self, rows: int, along_k: bool) -> int:
        """The bytes between lines of an operand's tile, padded so that fragment loads meet no bank conflict."""
        if along_k:
            return self.k * self.itemsize + (32 if self.itemsize == 8 else 16)
        return rows * self.itemsize + (16 if self.itemsize == 2 else (32 - rows * self.itemsize) % 64)

    def operand_bytes(self, is_b: bool) -> int:
        rows = self.n if is_b else self.m
        sizes = self.k * self.pitch(rows, False), rows * self.pitch(rows, True)
        return sizes[self.reads[is_b] & ALONG_K] if self.reads else max(sizes)

    @property
    def stage_bytes(self) -> int:
        return self.operand_bytes(False) + self.operand_bytes(True)

    # Shared memory holds 8-byte tables of input addresses and output offsets for the rows and then the columns, a ring
    # of k offsets for each operand, and then the stages. The result's tile later takes the stages' place.
    @property
    def out_table(self) -> int:
        return 8 * (self.m + self.n)

    @property
    def rings(self) -> int:
        return 2 * self.out_table

    @property
    def ring_bytes(self) -> int:
        return 16 * self.threads

    @property
    def tiles(self) -> int:
        return self.rings + 2 * self.ring_bytes

    @property
    def shared_bytes(self) -> int:
        result = (self.m * (self.n + 1) + self.m // 16) * self.product.accumulator.width // 8
        return self.tiles + max(self.stages * self.stage_bytes, result)


class Sum(NamedTuple):
    """A block's share of the k group."""

    geometry: Int64
    first_axis: Int32
    end_axis: Int32
    start: Int64
    length: Int32


def make(
    product: str,
    element: str,
    tile: tuple[int, int, int],
    warps: tuple[int, int],
    stages: int,
    blocks: int,
    step: int = 4,
    reads: tuple[int, int] | None = None,
) -> Any:
    products = {
        "dmma": DoubleMma(element, step, 16),
        "dmma8": DoubleMma(element, 4, 8),
        "hmma": HalfMma(element),
        "scalar": Scalar(element),
    }
    config = Config(products[product], *tile, *warps, stages, reads)

    @cute.jit
    def entry(  # fmt: skip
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
        # A row or column past the edge reads the first one. Its results are never stored.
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
    accumulate(config, acc, shared, corner, terms, (a_read, b_read))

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
def accumulate(config: Constexpr, acc: cute.Tensor, shared: Int32, corner: tuple, terms: Sum, chosen: tuple) -> None:
    product = config.product
    steps = config.k // product.step
    reads = config.reads or chosen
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
            if const_expr(config.reads is not None or step == 0 or not isinstance(config.product, DoubleMma)) or done + step * config.product.step < terms.length:
                config.product.multiply(acc, rA[step % 2], rB[step % 2])
            if const_expr(step == 0):
                fetch(config, shared, free, ahead, terms.length, chosen)
    cute.arch.cp_async_wait_group(0)


def strides_of(config: Config, rows: int, read: Any) -> Strides:
    along_k = read & ALONG_K != 0
    row = choose(along_k, config.pitch(rows, True), config.itemsize)
    return Strides(row, choose(along_k, config.itemsize, config.pitch(rows, False)), along_k)


@cute.jit
def fill_ring(config: Constexpr, shared: Int32, terms: Sum, first: Int32) -> None:
    """Each thread finds one k's byte offsets. They go in the half of the ring that is not being read."""
    index = first + cute.arch.thread_idx()[0]
    a, b = Int64(0), Int64(0)
    if index < terms.length:
        a, b, _out = locate(terms.geometry, terms.first_axis, terms.end_axis, terms.start + index)
    slot = shared + config.rings + 8 * (index & (2 * config.threads - 1))
    store_shared(slot, a * config.itemsize)
    store_shared(slot + config.ring_bytes, b * config.itemsize)


@cute.jit
def fetch(config: Constexpr, shared: Int32, stage: Int32, first: Int32, length: Int32, reads: tuple) -> None:
    """Start to copy both operands' tiles at k = `first` into a stage."""
    left = length - first
    for side in cutlass.range_constexpr(2):
        rows = (config.m, config.n)[side]
        row_table = shared + side * 8 * config.m
        k_table = shared + config.rings + side * config.ring_bytes + 8 * (first & (2 * config.threads - 1))
        tile = shared + config.tiles + stage + side * config.operand_bytes(False)
        if const_expr(config.reads is not None):
            copy_tile(config, rows, config.reads[side], (row_table, k_table, tile), left)
        elif left > 0:
            for read in cutlass.range_constexpr(4):
                if reads[side] == read:
                    copy_tile(config, rows, read, (row_table, k_table, tile), left)
    cute.arch.cp_async_commit_group()


@cute.jit
def copy_tile(config: Constexpr, rows: Constexpr, read: Constexpr, places: tuple, left: Int32) -> None:
    """Neighbouring threads copy along the operand's contiguous direction. Terms past the last become zeros."""
    row_table, k_table, tile = places
    along_k = read & ALONG_K != 0
    width = 16 // config.itemsize if const_expr(read & IN_VECTORS) else 1
    length, lines = (config.k, rows) if const_expr(along_k) else (rows, config.k)
    along_table, line_table = (k_table, row_table) if const_expr(along_k) else (row_table, k_table)
    pitch = config.pitch(rows, along_k)
    together = config.threads // (length // width)  # lines that the block copies at once
    first_line, piece = divide(cute.arch.thread_idx()[0], length // width)
    position = piece * width
    source = load_shared(Int64, along_table + 8 * position)
    target = tile + first_line * pitch + position * config.itemsize
    even = const_expr(together * (length // width) == config.threads and lines % together == 0)
    for batch in cutlass.range_constexpr(0, lines, 8 * together):
        # A read of shared memory waits for any copy issued before it, so eight table entries are read at a time.
        starts = range(batch, min(batch + 8 * together, lines), together)
        own = [first_line + line if const_expr(even) else cutlass.min(first_line + line, lines - 1) for line in starts]
        sources = [source + load_shared(Int64, line_table + 8 * line) for line in own]
        for i in cutlass.range_constexpr(len(starts)):
            live = (position if const_expr(along_k) else own[i]) < left
            if const_expr(even) or first_line < min(together, lines - starts[i]):
                copy_piece(width * config.itemsize, sources[i], target + starts[i] * pitch, live)


@cute.jit
def copy_piece(size: Constexpr, source: Int64, target: Int32, live: cutlass.Boolean) -> None:
    if const_expr(size >= 4):
        instruction = "cp.async.cg" if const_expr(size == 16) else "cp.async.ca"
        code = instruction + ".shared.global [{$r0}], [{$r1}], " + str(size) + ", {$r2};"
        ptx(code, [], target, source, choose(live, size, 0))
    else:  # too small for an asynchronous copy
        value = Int16(0)
        if live:
            value = load_global(Int16, source)
        store_shared(target, value)


@cute.jit
def store_pairs(
    config: Constexpr, kind: Constexpr, acc: cute.Tensor, shared: Int32, cell: tuple, edges: tuple, output: Output
) -> None:
    """Straight from registers, for an unscaled result whose columns come in aligned, adjacent pairs."""
    if const_expr(config.product.accumulator is not Int64):
        size, table = kind.width // 8, shared + config.out_table
        code = "st.global.v2.f" + str(kind.width) + " [{$r0}], {{$r1}, {$r2}};"
        columns = [load_shared(Int64, table + 8 * (config.m + cell[1] + 8 * j)) * size for j in range(acc.shape[1])]
        for i in cutlass.range_constexpr(acc.shape[0]):
            row = output.address + load_shared(Int64, table + 8 * (cell[0] + 8 * i)) * size
            for j in cutlass.range_constexpr(acc.shape[1]):
                if (cell[0] + 8 * i < edges[0]) & (cell[1] + 8 * j < edges[1]):
                    ptx(code, [], row + columns[j], kind(acc[i, j, 0]), kind(acc[i, j, 1]))


def staged_row(config: Config, row: Int32) -> Int32:
    """The odd pitch spreads adjacent rows over the banks, and the skew does so for every 8th or 16th row."""
    return row * (config.n + 1) + (row >> 4)


def stage_result(config: Config, acc: cute.Tensor, shared: Int32, cell: tuple) -> None:
    size = acc.element_type.width // 8
    for i in range(acc.shape[0]):
        row = shared + config.tiles + (staged_row(config, cell[0] + 8 * i) + cell[1]) * size
        for j in range(acc.shape[1]):
            for c in range(2):
                store_shared(row + (8 * j + c) * size, acc[i, j, c])


@cute.jit
def store_staged(
    config: Constexpr, shared: Int32, edges: tuple, along_m: cutlass.Boolean, order: Int64, output: Output
) -> None:
    """Each thread keeps one row or one column, so that a warp writes along the output's contiguous direction.

    `order`, if not 0, is the address of a permutation that lists a tile's rows as they lie in the output.
    """
    kind = config.product.accumulator
    width = choose(along_m, config.m, config.n)
    together = choose(along_m, config.threads // config.m, config.threads // config.n)
    first, mine = divide(cute.arch.thread_idx()[0], width)
    if order != 0:
        mine = Int32(load_global(Int64, order + Int64(8 * mine)))
    if (mine < choose(along_m, edges[0], edges[1])) & (first < together):
        table = shared + config.out_table
        base = load_shared(Int64, table + 8 * choose(along_m, mine, config.m + mine))
        table = table + choose(along_m, 8 * config.m, 0)
        walk = (shared + config.tiles, table, mine, along_m, base)
        end = choose(along_m, edges[1], edges[0])
        plain = (output.scaled == 0) & (kind is not Int64)
        if plain & (output.kind == OUT_TYPES.index(Float64)):
            for other in cutlass.range(first, end, together, unroll=4):
                offset, total = staged_cell(config, walk, other)
                store_global(output.address + offset * 8, Float64(total))
        elif plain & (output.kind == OUT_TYPES.index(Float32)):
            for other in cutlass.range(first, end, together, unroll=4):
                offset, total = staged_cell(config, walk, other)
                store_global(output.address + offset * 4, Float32(total))
        else:
            for other in cutlass.range(first, end, together, unroll=1):
                offset, total = staged_cell(config, walk, other)
                write(output, offset, total)


def staged_cell(config: Config, walk: tuple, other: Int32) -> tuple[Int64, Any]:
    tile, table, mine, along_m, base = walk
    kind = config.product.accumulator
    index = choose(along_m, staged_row(config, mine) + other, staged_row(config, other) + mine)
    return base + load_shared(Int64, table + 8 * other), load_shared(kind, tile + index * (kind.width // 8))
