"""The tiled contraction's copies from global to shared memory."""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int16, Int32, Int64, const_expr, cute

from einquery_kernels.ops.contract.cute.einfold import (
    choose,
    divide,
    load_global,
    load_shared,
    locate,
    ptx,
    store_shared,
)
from einquery_kernels.ops.contract.cute.tiled_config import ALONG_K, IN_VECTORS


class Sum(NamedTuple):
    """A block's share of the k group."""

    geometry: Int64
    first_axis: Int32
    end_axis: Int32
    start: Int64
    length: Int32


class Reads(NamedTuple):
    """For `a` and for `b`."""

    modes: tuple[Int32, Int32]
    edges: tuple[Int32, Int32]  # how many of the tile's rows exist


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
def fetch(config: Constexpr, shared: Int32, stage: Int32, first: Int32, length: Int32, reads: Reads) -> None:
    """Start to copy both operands' tiles at k = `first` into a stage."""
    left = length - first
    for side in cutlass.range_constexpr(2):
        row_table = shared + side * 8 * config.m
        k_table = shared + config.rings + side * config.ring_bytes + 8 * (first & (2 * config.threads - 1))
        tile = shared + config.tiles + stage + side * config.operand_bytes(False)
        if const_expr(config.reads is not None):
            copy_tile(config, side, config.reads[side], (row_table, k_table, tile), (reads.edges[side], left))
        elif left > 0:
            for read in cutlass.range_constexpr(4):
                if reads.modes[side] == read:
                    copy_tile(config, side, read, (row_table, k_table, tile), (reads.edges[side], left))
    cute.arch.cp_async_commit_group()


@cute.jit
def copy_tile(config: Constexpr, side: Constexpr, read: Constexpr, places: tuple, edges: tuple) -> None:
    """Neighbouring threads copy along the operand's contiguous direction.

    Rows and terms past `edges` become zeros with no read. Were they to read some stand-in cell, all blocks would queue
    for one line of L2.
    """
    rows = (config.m, config.n)[side]
    row_table, k_table, tile = places
    along_k = read & ALONG_K != 0
    width = 16 // config.itemsize if const_expr(read & IN_VECTORS) else 1
    length, lines = (config.k, rows) if const_expr(along_k) else (rows, config.k)
    along_table, line_table = (k_table, row_table) if const_expr(along_k) else (row_table, k_table)
    along_edge, line_edge = edges[::-1] if const_expr(along_k) else edges
    pitch, size = config.pitch(rows, along_k), width * config.itemsize
    cached = const_expr(size < 16 or (side == 1 and config.cache_b))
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
            live = (position < along_edge) & (own[i] < line_edge)
            if const_expr(even) or first_line < min(together, lines - starts[i]):
                copy_piece(size, cached, sources[i], target + starts[i] * pitch, live)


@cute.jit
def copy_piece(size: Constexpr, cached: Constexpr, source: Int64, target: Int32, live: cutlass.Boolean) -> None:
    if const_expr(size >= 4):
        instruction = "cp.async.ca" if const_expr(cached) else "cp.async.cg"
        code = instruction + ".shared.global [{$r0}], [{$r1}], " + str(size) + ", {$r2};"
        ptx(code, [], target, source, choose(live, size, 0))
    else:  # too small for an asynchronous copy
        value = Int16(0)
        if live:
            value = load_global(Int16, source)
        store_shared(target, value)
