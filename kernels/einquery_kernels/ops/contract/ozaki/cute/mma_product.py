"""The products of residues with warp-level instructions, for any card.

A block takes one tile of one modulus, and each of its eight warps a square of 64. One step's residues arrive in shared
memory while those of the last are multiplied. There, a row's eight vectors are permuted by the row's low bits, so that
`ldmatrix` meets no bank twice.
"""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Int64, cute

from einquery_kernels.cuda.cute.trace import Value, Values, entry_of, least, loop, ptx, shared_base, unpacked, when
from einquery_kernels.ops.contract.cute.einfold import divide
from einquery_kernels.ops.contract.cute.warp_products import mma
from einquery_kernels.ops.contract.ozaki.cute.residues import moduli_count, store_sums
from einquery_kernels.ops.contract.ozaki.jobs import STEP, THREADS, TILE_M, TILE_N, Product, Residues

_SIDE = 64
_BAND = 8  # tiles run down so many of M before moving along N, which keeps their operands in L2
_STAGE_BYTES = (TILE_M + TILE_N) * STEP


def _fetch(stage: Value, a: Value, b: Value) -> None:
    thread = cute.arch.thread_idx()[0]
    own = stage + ((thread ^ ((thread >> 3) & 7)) << 4)
    for source, first, rows in (a, 0, TILE_M), (b, TILE_M, TILE_N):
        for at in range(0, rows * STEP, THREADS * 16):
            target = own + (first * STEP + at)
            ptx("cp.async.cg.shared.global [$0], [$1], 16;", [], target, source + Int64(thread * 16) + at, pure=False)


def _fragments(stage: Value, first_row: Value, row: Value, vector: Value) -> list[list[Value]]:
    """Four matrices of each 16 rows of the square's side. This lane gives the address of one vector."""
    address = stage + (first_row + row) * STEP + ((vector ^ (row & 7)) << 4)
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return [ptx(text, [Int32] * 4, address + n * STEP, pure=False) for n in range(0, _SIDE, 16)]


def _multiply_step(stage: Value, row: Value, column: Value, totals: Values) -> list[Value]:
    lane, sums = cute.arch.lane_idx(), list(totals)
    for vector in range(0, STEP // 16, 2):
        a = _fragments(stage, row, lane & 15, (lane >> 4) + vector)
        b = _fragments(stage, column + TILE_M, (lane & 7) + (lane >> 4 << 3), ((lane >> 3) & 1) + vector)
        for i, left in enumerate(a):
            for j in range(_SIDE // 8):
                own = slice(32 * i + 4 * j, 32 * i + 4 * j + 4)
                sums[own] = mma("m16n8k32.row.col.s32.u8.u8.s32", Int32, left, b[j // 2][j % 2 * 2 :][:2], sums[own])
    return sums


def _multiply(*arguments: Value) -> None:
    a, b, product, steps = unpacked(arguments, Residues, Residues, Product)
    matrix, tile = divide(cute.arch.block_idx()[0], product.row_tiles * product.column_tiles)
    band, within = divide(tile, product.column_tiles * _BAND)
    across, down = divide(within, least(product.row_tiles - band * _BAND, Int32(_BAND)))
    first_row, first_column = (band * _BAND + down) * TILE_M, across * TILE_N
    warp, shared = cute.arch.thread_idx()[0] >> 5, shared_base()
    row, column = (warp & 1) * _SIDE, (warp >> 1) * _SIDE

    def fetch(step: Value) -> None:
        a_tile, b_tile = (
            x.address + x.matrix * Int64(matrix) + x.step * Int64(step) + Int64(first) * STEP
            for x, first in ((a, first_row), (b, first_column))
        )
        _fetch(shared + (step & 1) * _STAGE_BYTES, a_tile, b_tile)

    def one(step: Value, *sums: Value) -> list[Value]:
        ptx("cp.async.wait_all;", [], pure=False)
        cute.arch.barrier()
        when(step + 1 < steps, lambda: fetch(step + 1))
        return _multiply_step(shared + (step & 1) * _STAGE_BYTES, row, column, sums)

    def work() -> None:
        fetch(Int32(0))
        sums = loop(Int32(0), steps, 1, one, [Int32(0)] * (_SIDE * _SIDE // 32))
        strips = [(first_row + row + 16 * i, sums[32 * i : 32 * i + 32]) for i in range(_SIDE // 16)]
        store_sums(product, matrix, first_column + column, strips)

    when(matrix < moduli_count(product) * product.batches, work)


def make() -> Any:
    return entry_of(_multiply, THREADS)
