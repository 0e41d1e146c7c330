"""Large float64 matrix products on Hopper: persistent blocks, TMA loads, and no barrier across a block.

A card running this is held back by its power limit, so what counts is the work around the multiplications. One warp
issues all the loads, and two blocks of a cluster share those of `b`.

A stage holds 16 terms of each operand as swizzled lines of 128 bytes: a line is one row's terms, or one term of 16
rows. Which rows and terms a lane hands to the tensor core is free, and `Side` chooses them to avoid bank conflicts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float64, Int32, Int64, const_expr, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.cute.einfold import divide, load_global
from einquery_kernels.ops.contract.cute.warp_products import mma

TILE, TERMS = 128, 16
STAGES = 7
MATH_WARPS = 8

_LINE = 128
_OPERAND = TILE * _LINE
_FULL = STAGES * 2 * _OPERAND
_EMPTY = _FULL + 64
_SHARED_BYTES = _EMPTY + 64


@dataclass(frozen=True)
class Config:
    along_k: tuple[bool, bool]
    warp_tile: tuple[int, int]
    wide: bool  # read 16 bytes at a time; registers then fall in order only with `a` along m and `b` along k

    def side(self, index: int) -> "Side":
        return Side(self.along_k[index], self.wide)


@dataclass(frozen=True)
class Side:
    """How lane `4 * g + t` reads 16 rows of one operand: four terms in each of two blocks of eight rows."""

    along_k: bool
    wide: bool

    def row(self, block: int, g: Int32) -> Int32:
        """Which of a warp's rows the tensor core sees as row `g` of a block."""
        if self.along_k:
            return 8 * block + ((g >> 1) + 4 * (g & 1) if self.wide else 2 * (g & 3) + (g >> 2))
        if self.wide:
            return 16 * (block // 2) + block % 2 + 2 * g
        return 16 * (block // 2) + 4 * (block % 2) + (g & 1) + 4 * (g & 2) + 2 * (g >> 2)

    def offsets(self, lane: Int32) -> list[Int32]:
        """Of a lane's reads in the first eight lines. The next eight are read at the same places."""
        g, t = lane >> 2, lane & 3
        if self.along_k:
            terms = [2 * t + 8 * j for j in range(2)] if self.wide else [t + 4 * j for j in range(4)]
            places = [(self.row(0, g), term) for term in terms]
        elif self.wide:
            places = [(2 * t + j, self.row(0, g)) for j in range(2)]
        else:
            places = [(t + 4 * j, self.row(block, g)) for j in range(2) for block in range(2)]
        return [line * _LINE + ((cell * 8) ^ (line * 16)) for line, cell in places]

    def read(self, addresses: list[Int32], first: int) -> list[list[Any]]:
        starts = [address + (first + half) * _LINE for half in (0, 8) for address in addresses]
        cells = (
            [cell for start in starts for cell in hw.load("shared", start, Float64, 2)]
            if self.wide
            else [hw.ptx("ld.shared.f64 $0, [$1];", start, returns=[Float64]) for start in starts]
        )
        return [cells[:4], cells[4:]] if self.along_k else [cells[0::2], cells[1::2]]


class Grid(NamedTuple):
    """A unit of work is `cluster` tiles, one below the other."""

    units_m: Int32
    units_n: Int32
    units: Int32
    band: Int32
    cluster: Int32
    steps: Int32


class Result(NamedTuple):
    address: Int64
    offsets: Int64  # in bytes, of the padded rows, the padded columns and then the batches; negative past an edge
    paired: Int32  # whether rows 2i and 2i + 1 are adjacent and aligned


def make(**options: Any) -> Any:
    config = Config(**options)

    @cute.jit
    def entry(
        a: Int64, b: Int64, out: Int64, offsets: Int64, paired: Int32, m: Int64, n: Int64, k: Int64, batches: Int64,
        a_pitch: Int64, a_batch: Int64, b_pitch: Int64, b_batch: Int64,
        units_m: Int32, units_n: Int32, band: Int32, cluster: Int32, blocks: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        a_map = _make_map(a, config.along_k[0], (m, k, batches), (a_pitch, a_batch))
        b_map = _make_map(b, config.along_k[1], (n, k, batches), (b_pitch, b_batch))
        grid = Grid(
            units_m, units_n, units_m * units_n * Int32(batches), band, cluster, Int32((k + TERMS - 1) // TERMS)
        )
        kernel(config, a_map, b_map, grid, Result(out, offsets, paired)).launch(
            grid=(blocks, 1, 1),
            block=(32 * MATH_WARPS + 128, 1, 1),
            cluster=(cluster, 1, 1),
            smem=_SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )

    return entry


def _box_rows(along_k: bool) -> int:
    return TILE // 2 if along_k else 16


def _make_map(address: Int64, along_k: bool, extents: tuple, strides: tuple) -> Any:
    """`strides` count 16 bytes."""
    rows, k, batches = extents
    pitch, batch = strides
    shape = (k, rows) if along_k else (rows, k)
    words = [*shape, Int64(1), Int64(1), batches, pitch, pitch, pitch, batch]
    return hw.make_map(address, words, Float64, _box_rows(True) if along_k else TERMS)


@cute.kernel
def kernel(
    config: Constexpr,
    a_map: cutlass.GridConstant[TensorMap],
    b_map: cutlass.GridConstant[TensorMap],
    grid: Grid,
    result: Result,
) -> None:
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())
    thread = cute.arch.thread_idx()[0]
    warp = cute.arch.make_warp_uniform(thread >> 5)
    maps = hw.map_address(a_map), hw.map_address(b_map)
    if thread < STAGES:
        hw.barrier_init(shared + _FULL + 8 * thread, 1)
        hw.barrier_init(shared + _EMPTY + 8 * thread, MATH_WARPS * grid.cluster)
        cute.arch.mbarrier_init_fence()
    hw.meet_cluster(relaxed=False)
    if warp >= MATH_WARPS:
        cute.arch.setmaxregister_decrease(40)
        if warp == MATH_WARPS:
            _load_tiles(config, shared, maps, grid)
    else:
        cute.arch.setmaxregister_increase(232)
        _compute_tiles(config, shared, warp, grid, result)
    hw.meet_cluster(relaxed=False)  # a block must outlive its peer's arrivals on its barriers


def _corner(grid: Grid, unit: Int32) -> tuple[Int32, Int32, Int32]:
    """The first row and column of this block's tile, and its batch."""
    batch, within = divide(unit, grid.units_m * grid.units_n)
    band, within = divide(within, grid.band * grid.units_n)
    across, down = divide(within, cutlass.min(grid.band, grid.units_m - band * grid.band))
    row = (band * grid.band + down) * grid.cluster + cute.arch.block_idx_in_cluster()
    return row * TILE, across * TILE, batch


def _advance(stage: Int32, parity: Int32) -> tuple[Int32, Int32]:
    wraps = stage == STAGES - 1
    return hw.choose(wraps, Int32(0), stage + 1), hw.choose(wraps, parity ^ 1, parity)


def _load_half(target: Int32, source: Int64, along_k: bool, position: tuple, full: Int32, to_both: bool) -> None:
    row, k, batch = position
    for first in range(0, TILE // 2, _box_rows(along_k)):
        corner = (k, row + first) if along_k else (row + first, k)
        hw.load_box(target + first * _LINE, source, (*corner, 0, 0, batch), full, to_both=to_both)


@cute.jit
def _load_tiles(config: Constexpr, shared: Int32, maps: tuple, grid: Grid) -> None:
    stage, parity = Int32(0), Int32(1)
    own = cute.arch.block_idx_in_cluster() * (TILE // 2)
    for unit in cutlass.range(cute.arch.cluster_idx()[0], grid.units, cute.arch.cluster_dim()[0], unroll=1):
        row, column, batch = _corner(grid, unit)
        for step in cutlass.range(grid.steps, unroll=1):
            hw.barrier_wait(shared + _EMPTY + 8 * stage, parity)
            full, k, sA = shared + _FULL + 8 * stage, step * TERMS, shared + stage * 2 * _OPERAND
            sB = sA + _OPERAND
            with cute.arch.elect_one():
                hw.barrier_expect(full, 2 * _OPERAND)
                for half in cutlass.range_constexpr(0, TILE, TILE // 2):
                    _load_half(sA + half * _LINE, maps[0], config.along_k[0], (row + half, k, batch), full, False)
                if grid.cluster == 1:
                    for half in cutlass.range_constexpr(0, TILE, TILE // 2):
                        _load_half(
                            sB + half * _LINE, maps[1], config.along_k[1], (column + half, k, batch), full, False
                        )
                else:
                    _load_half(sB + own * _LINE, maps[1], config.along_k[1], (column + own, k, batch), full, True)
            stage, parity = _advance(stage, parity)


def _multiply_stage(config: Config, acc: cute.Tensor, sA: list[Int32], sB: list[Int32]) -> None:
    """The warp's shorter side is read whole, and its longer one 16 rows at a time."""
    rows, columns = (range(0, extent, 16) for extent in config.warp_tile)
    if len(rows) < len(columns):
        held = [config.side(0).read(sA, first) for first in rows]
        for j, first in enumerate(columns):
            b = config.side(1).read(sB, first)
            _multiply_blocks(acc, [(i, a, j, b) for i, a in enumerate(held)][:: -1 if j % 2 else 1])
    else:
        held = [config.side(1).read(sB, first) for first in columns]
        for i, first in enumerate(rows):
            a = config.side(0).read(sA, first)
            _multiply_blocks(acc, [(i, a, j, b) for j, b in enumerate(held)])


def _multiply_blocks(acc: cute.Tensor, pairs: list[tuple]) -> None:
    for i, a, j, b in pairs:
        left = [a[block][k] for k in range(4) for block in range(2)]
        for half in range(2):
            cells = [(2 * i + block, 2 * j + half, c) for block in range(2) for c in range(2)]
            sums = mma("m16n8k16.row.col.f64.f64.f64.f64", Float64, left, b[half], [acc[cell] for cell in cells])
            for cell, value in zip(cells, sums, strict=True):
                acc[cell] = value


@cute.jit
def _compute_tiles(config: Constexpr, shared: Int32, warp: Int32, grid: Grid, result: Result) -> None:
    lane = cute.arch.lane_idx()
    warp_n, warp_m = divide(warp, TILE // config.warp_tile[0])
    own_row, own_column = warp_m * config.warp_tile[0], warp_n * config.warp_tile[1]
    sA = [shared + own_row * _LINE + offset for offset in config.side(0).offsets(lane)]
    sB = [shared + _OPERAND + own_column * _LINE + offset for offset in config.side(1).offsets(lane)]
    acc = cute.make_rmem_tensor((config.warp_tile[0] // 8, config.warp_tile[1] // 8, 2), Float64)
    stage, parity = Int32(0), Int32(0)
    for unit in cutlass.range(cute.arch.cluster_idx()[0], grid.units, cute.arch.cluster_dim()[0], unroll=1):
        acc.fill(0)
        for _step in cutlass.range(grid.steps, unroll=1):
            hw.barrier_wait(shared + _FULL + 8 * stage, parity)
            shift = stage * 2 * _OPERAND
            _multiply_stage(config, acc, [at + shift for at in sA], [at + shift for at in sB])
            # Reads can queue behind other warps' stores, and the arrival alone would let TMA overwrite them.
            hw.ptx("fence.proxy.async.shared::cta;")
            cute.arch.sync_warp()
            hw.barrier_arrive_at(shared + _EMPTY + 8 * stage, lane, lane < grid.cluster)
            stage, parity = _advance(stage, parity)
        row, column, batch = _corner(grid, unit)
        columns = grid.units_m * grid.cluster * TILE
        entries = row + own_row, columns + column + own_column, columns + grid.units_n * TILE + batch
        _store(config, acc, result, [result.offsets + Int64(entry) * 8 for entry in entries])


@cute.jit
def _store(config: Constexpr, acc: cute.Tensor, result: Result, tables: list) -> None:
    """`tables` point at the offsets of the warp's first row, of its first column and of its batch."""
    lane = cute.arch.lane_idx()
    base = result.address + load_global(Int64, tables[2])
    rows = [_offset(tables[0], config.side(0).row(i, lane >> 2)) for i in range(acc.shape[0])]
    columns = [
        [_offset(tables[1], config.side(1).row(j, 2 * (lane & 3) + c)) for c in range(2)] for j in range(acc.shape[1])
    ]
    if const_expr(config.wide) and result.paired != 0:
        _store_cells(acc, base, rows, columns, 2)
    else:
        _store_cells(acc, base, rows, columns, 1)


def _offset(table: Int64, index: Int32) -> Int64:
    return load_global(Int64, table + Int64(index * 8))


def _store_cells(acc: cute.Tensor, base: Int64, rows: list, columns: list, width: int) -> None:
    for j, pair in enumerate(columns):
        for c, column in enumerate(pair):
            for i in range(0, len(rows), width):
                values = [acc[i + below, j, c] for below in range(width)]
                hw.store("global", base + column + rows[i], *values, when=(rows[i] | column) >= 0)
