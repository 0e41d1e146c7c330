"""How the tiled contraction writes a finished tile."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Float64, Int32, Int64, const_expr, cute

from einquery_kernels.ops.contract.cute.einfold import (
    OUT_TYPES,
    Output,
    choose,
    divide,
    load_global,
    load_shared,
    ptx,
    store_global,
    store_shared,
    write,
)
from einquery_kernels.ops.contract.cute.tiled_config import Config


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
