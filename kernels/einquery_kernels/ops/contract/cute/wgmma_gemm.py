"""A persistent matrix product on Hopper's tensor cores.

One warp loads boxes with TMA into a ring of stages, and two warpgroups multiply 64 rows of the tile each. The tensor
maps are made at each launch, so one variant reads any layout of two levels in M, N and K.

With "split" arithmetic a stage holds the float16 high and low parts of float32 values, as `wgmma_pack` writes them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda.tensor_map import TensorMap

from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.cute.wgmma_store import (
    STAGING_BYTES,
    read_line,
    round_to_pairs,
    store_by_table,
    store_by_tma,
)
from einquery_kernels.ops.contract.wgmma.geometry import (
    BOX_BYTES,
    BOX_ROWS,
    LOW_SHIFT,
    MAP_WORDS,
    STORE_ROWS,
    STORE_TMA,
    TILE_M,
    TILE_N,
    Geometry,
)

_ELEMENTS = {"f16": cutlass.Float16, "bf16": cutlass.BFloat16, "s8": cutlass.Int8, "u8": cutlass.Uint8}
_BOX = BOX_ROWS * BOX_BYTES
MATH_WARPS = TILE_M // STORE_ROWS
THREADS = 32 * MATH_WARPS + 128

# Shared memory: the ring of A's stages and B's, each warp's staging, then the "full" and the "empty" barriers.
_RING_BYTES = 192 * 1024
_FULL = _RING_BYTES + MATH_WARPS * STAGING_BYTES
_EMPTY = _FULL + 64
SHARED_BYTES = _EMPTY + 64


@dataclass(frozen=True)
class Config:
    arithmetic: str
    a: str
    b: str
    a_along_k: bool
    b_along_k: bool

    @property
    def tile_n(self) -> int:
        return TILE_N[self.arithmetic]

    @property
    def tile_k(self) -> int:
        return BOX_BYTES * 8 // _ELEMENTS[self.a].width

    @property
    def stage_bytes(self) -> int:
        return (TILE_M + self.tile_n) * BOX_BYTES

    @property
    def stages(self) -> int:
        return _RING_BYTES // self.stage_bytes

    @property
    def b_ring(self) -> int:
        return self.stages * TILE_M * BOX_BYTES


class Result(NamedTuple):
    """Global addresses, but for `part_size`."""

    out: Any
    part_size: Any
    offsets: Any  # of the padded rows, then the padded columns, then the batches
    ranges: Any  # split only: a word that is set if the result cannot be trusted, then the rows of A, then of B


class Source(NamedTuple):
    map: Any
    along_k: bool
    outer: Any  # the extent of its rows' outer level


class Tile(NamedTuple):
    row: Any
    column: Any
    batch: Any
    part: Any
    first: Any  # steps along K
    last: Any


def make(**options: Any) -> Any:
    config = Config(**options)
    unit = cutlass.Uint8 if config.arithmetic == "int8" else cutlass.Uint16

    @cute.jit
    def entry(a: Int64, b: Int64, out: Int64, offsets: Int64, ranges: Int64, plan: Int64, stream: CUstream) -> None:
        """`plan` is in host memory: the maps of `a`, `b` and `out`, a `Geometry`, a part's size and the grid's."""
        maps, g, part_size, blocks = _read_plan(plan)
        a_map, b_map = hw.make_map(a, maps[0], unit, BOX_ROWS), hw.make_map(b, maps[1], unit, BOX_ROWS)
        out_map = hw.make_map(out, maps[2], cutlass.Uint16, STORE_ROWS)
        _product(config, a_map, b_map, out_map, g, Result(out, part_size, offsets, ranges)).launch(
            **launch_shape(blocks, g), use_pdl=True, stream=stream
        )

    return entry


def launch_shape(blocks: Any, g: Geometry) -> dict[str, Any]:
    """The options with which any kernel on this ring is launched."""
    return {
        "grid": (blocks, 1, 1),
        "block": (THREADS, 1, 1),
        "cluster": (g.cluster, 1, 1),
        "smem": SHARED_BYTES,
        "min_blocks_per_mp": 1,
    }


def _read_plan(plan: Any) -> tuple[list[list[Any]], Geometry, Any, Any]:
    count = 3 * MAP_WORDS + len(Geometry._fields) + 2
    array = cute.make_tensor(cute.make_ptr(Int64, plan, assumed_align=8), cute.make_layout(count))
    words = [array[i] for i in range(count)]
    maps = [words[i * MAP_WORDS : (i + 1) * MAP_WORDS] for i in range(3)]
    return maps, Geometry(*map(Int32, words[3 * MAP_WORDS : -2])), words[-2], Int32(words[-1])


@cute.kernel
def _product(
    config: cutlass.Constexpr,
    a_map: cutlass.GridConstant[TensorMap],
    b_map: cutlass.GridConstant[TensorMap],
    out_map: cutlass.GridConstant[TensorMap],
    g: Geometry,
    result: Result,
) -> None:
    a_address, b_address, out_address = hw.map_address(a_map), hw.map_address(b_map), hw.map_address(out_map)
    shared, warp = open_ring(config, g, a_address, b_address)
    hw.await_earlier_kernels()
    if warp >= MATH_WARPS:
        cute.arch.setmaxregister_decrease(40)
        if warp == MATH_WARPS:
            load_tiles(config, shared, a_address, b_address, g)
    else:
        cute.arch.setmaxregister_increase(232)
        if cutlass.const_expr(config.arithmetic in ("split", "int8")):
            _compute_for_tables(config, shared, warp, g, result)
        elif g.store == STORE_TMA:
            _compute_for_tma(config, shared, warp, g, out_address)
        else:
            _compute_for_tables(config, shared, warp, g, result)
    hw.meet_cluster(relaxed=True)  # a block must outlive its peer's arrivals on its barriers


@cute.jit
def open_ring(config: cutlass.Constexpr, g: Geometry, a_address: Any, b_address: Any) -> tuple[Any, Any]:
    """Set up the cluster's barriers. Gives the address of shared memory, and this warp's number."""
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())
    thread = cute.arch.thread_idx()[0]
    warp = cute.arch.make_warp_uniform(thread // 32)
    if thread < config.stages:
        hw.barrier_init(shared + _FULL + 8 * thread, 1)
        hw.barrier_init(shared + _EMPTY + 8 * thread, MATH_WARPS * g.cluster)
        cute.arch.mbarrier_init_fence()
    if thread == 32:
        hw.ptx("prefetch.tensormap [$0]; prefetch.tensormap [$1];", a_address, b_address)
    hw.meet_cluster(relaxed=True)
    return shared, warp


def staging_of(shared: Any, warp: Any) -> Any:
    return shared + _RING_BYTES + warp * STAGING_BYTES


def units(g: Geometry) -> tuple[Any, Any]:
    """This cluster's first unit of work, and the distance to its next."""
    return cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0]


def locate(config: Config, g: Geometry, unit: Any) -> Tile:
    tiles, band_tiles = g.m_tiles * g.n_tiles, g.band * g.n_tiles
    matrix, tile = unit // tiles, unit % tiles
    band, within = tile // band_tiles, tile % band_tiles
    height = cutlass.min(g.band, g.m_tiles - band * g.band)
    m, n = band * g.band + within % height, within // height
    n = hw.choose(band % 2 == 0, n, g.n_tiles - 1 - n)  # each band starts where the last one ended
    part = matrix // g.batches
    first = part * g.steps_per_part
    row = (m * g.cluster + cute.arch.block_idx_in_cluster()) * TILE_M
    return Tile(row, n * config.tile_n, matrix % g.batches, part, first, cutlass.min(first + g.steps_per_part, g.steps))


def _advance(config: Config, stage: Any, parity: Any) -> tuple[Any, Any]:
    wraps = stage == config.stages - 1
    return hw.choose(wraps, Int32(0), stage + 1), hw.choose(wraps, parity ^ 1, parity)


def _box_rows(first_row: Any, count: int, inner_boxes: Any) -> list[tuple[Any, Any]]:
    """The inner and outer coordinate of some consecutive boxes."""
    boxes = [first_row // BOX_ROWS + i for i in range(count)]
    return [(box % inner_boxes * BOX_ROWS, box // inner_boxes) for box in boxes]


def _boxes_inside(first_row: Any, count: int, total: Any) -> Any:
    return cutlass.max(cutlass.min(total - first_row // BOX_ROWS, count), 0)


def _load_boxes(target: Any, source: Source, rows: Any, k: Any, batch: Any, full: Any, to_both: bool = False) -> None:
    """A box wholly past the end is skipped, since TMA is slow to fill one. What it feeds is never written."""
    for i, row in enumerate(rows):
        fast, slow = (k, row) if source.along_k else (row, k)
        position = (fast[0], slow[0], fast[1], slow[1], batch)
        hw.load_box(target + i * _BOX, source.map, position, full, row[1] < source.outer, to_both)


@cute.jit
def load_tiles(config: cutlass.Constexpr, shared: Any, a_map: Any, b_map: Any, g: Geometry) -> None:
    half = config.tile_n // BOX_ROWS // 2
    rank = cute.arch.block_idx_in_cluster()
    a, b = Source(a_map, config.a_along_k, g.m_outer), Source(b_map, config.b_along_k, g.n_outer)
    stage, parity = Int32(0), Int32(1)
    first_unit, stride = units(g)
    for unit in cutlass.range(first_unit, g.units, stride, unroll=1):
        tile = locate(config, g, unit)
        a_rows = _box_rows(tile.row, TILE_M // BOX_ROWS, g.m_boxes)
        b_rows = _box_rows(tile.column + rank * half * BOX_ROWS, 2 * half, g.n_boxes)
        a_boxes = _boxes_inside(tile.row, len(a_rows), g.m_boxes * g.m_outer)
        nbytes = (a_boxes + _boxes_inside(tile.column, len(b_rows), g.n_boxes * g.n_outer)) * _BOX
        k_inner, k_outer = tile.first % g.k_boxes, tile.first // g.k_boxes
        for _ in cutlass.range(tile.first, tile.last, unroll=1):
            hw.barrier_wait(shared + _EMPTY + 8 * stage, parity)
            full, k = shared + _FULL + 8 * stage, (k_inner * config.tile_k, k_outer)
            a_stage = shared + stage * TILE_M * BOX_BYTES
            b_stage = shared + config.b_ring + (stage * 2 + rank) * half * _BOX
            with cute.arch.elect_one():
                hw.barrier_expect(full, nbytes)
                _load_boxes(a_stage, a, a_rows, k, tile.batch, full)
                if g.cluster == 1:
                    _load_boxes(b_stage, b, b_rows, k, tile.batch, full)
                else:
                    _load_boxes(b_stage, b, b_rows[:half], k, tile.batch, full, True)
            wraps = k_inner == g.k_boxes - 1
            k_inner, k_outer = hw.choose(wraps, Int32(0), k_inner + 1), hw.choose(wraps, k_outer + 1, k_outer)
            stage, parity = _advance(config, stage, parity)


def _operation(config: Config) -> Any:
    a, b = _ELEMENTS[config.a], _ELEMENTS[config.b]
    shape = (BOX_ROWS, config.tile_n, config.tile_k // 4)
    sources = (warpgroup.OperandSource.SMEM, hw.major_mode(config.a_along_k), hw.major_mode(config.b_along_k))
    if config.arithmetic == "int8":
        return warpgroup.MmaI8Op(a, b, Int32, shape, *sources)
    return warpgroup.MmaF16BF16Op(a, Float32, shape, *sources)


def fragments(config: Config, shared: Any, group: Any) -> tuple[Any, Any]:
    """A warpgroup's operands, as (instruction, 1, quarter of a step, stage)."""
    mma = cute.make_tiled_mma(_operation(config), (TILE_M // BOX_ROWS, 1, 1))
    mine, depth = mma.get_slice(group * 128), (config.tile_k, config.stages)
    sA = hw.staged_tiles(shared, _ELEMENTS[config.a], (TILE_M, *depth), config.a_along_k)
    sB = hw.staged_tiles(shared + config.b_ring, _ELEMENTS[config.b], (config.tile_n, *depth), config.b_along_k)
    return mma.make_fragment_A(mine.partition_A(sA)), mma.make_fragment_B(mine.partition_B(sB))


def accumulator(config: Config) -> Any:
    shape = cute.make_tiled_mma(_operation(config)).partition_shape_C((BOX_ROWS, config.tile_n))
    return cute.make_rmem_tensor(shape, Int32 if config.arithmetic == "int8" else Float32)


def _issue_step(config: Config, sums: Any, operands: Any, stage: Any, continues: Any) -> None:
    """Start one stage's products. `continues` says, for each sum, whether it already holds something."""
    if config.arithmetic == "split":  # quarters 0 and 1 are high parts, 2 and 3 low ones
        products = [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 3), (1, 2, 0), (1, 3, 1)]
    else:
        products = [(0, quarter, quarter) for quarter in range(4)]
    continues = list(continues)
    warpgroup.fence()
    for which, a_quarter, b_quarter in products:
        a, b = operands[0][None, None, a_quarter, stage], operands[1][None, None, b_quarter, stage]
        hw.multiply(_operation(config), sums[which], a, b, continues[which])
        continues[which] = True
    warpgroup.commit_group()


def _release(shared: Any, g: Geometry, stages: int, stage: Any, when: Any) -> None:
    """Tell each loader in the cluster that this warp is done with the stage before `stage`."""
    lane, previous = cute.arch.lane_idx(), hw.choose(stage == 0, Int32(stages - 1), stage - 1)
    hw.barrier_arrive_at(shared + _EMPTY + 8 * previous, lane, (lane < g.cluster) & when)


@cute.jit
def start_steps(
    config: cutlass.Constexpr, shared: Any, g: Geometry, sums: Any, operands: Any, span: Any, resumed: Any, ring: Any
) -> Any:
    """Multiply a span of steps, leaving the last in flight. Step 0 clears the sums, but for `sums[1]` if `resumed`."""
    stage, parity = ring
    for step in cutlass.range(span[0], span[1], unroll=1):
        hw.barrier_wait(shared + _FULL + 8 * stage, parity)
        _issue_step(config, sums, operands, stage, (step > 0, (step > 0) | resumed))
        warpgroup.wait_group(1)
        _release(shared, g, config.stages, stage, step > 0)
        stage, parity = _advance(config, stage, parity)
    return stage, parity


def finish_steps(config: Config, shared: Any, g: Geometry, ring: Any) -> None:
    warpgroup.wait_group(0)
    _release(shared, g, config.stages, ring[0], True)


def _lines(config: Config, g: Geometry, result: Result, tile: Tile, warp: Any) -> tuple[Any, Any, Any]:
    """The base offset of a tile's matrix, and this lane's row and columns."""
    lane = cute.arch.lane_idx()
    padded_rows, padded_columns = g.m_tiles * g.cluster * TILE_M, g.n_tiles * config.tile_n
    ranges = result.ranges + 8 if config.arithmetic == "split" else None
    batch = Int64(tile.batch)
    m = tile.row + warp * STORE_ROWS + lane % STORE_ROWS
    row = read_line(result.offsets, m, ranges, batch * g.rows + cutlass.min(m, g.rows - 1))
    first = Int64(g.batches) * g.rows + batch * g.columns
    ns = [tile.column + run + lane for run in range(0, config.tile_n, 32)]
    columns = [read_line(result.offsets, padded_rows + n, ranges, first + cutlass.min(n, g.columns - 1)) for n in ns]
    base = read_line(result.offsets, padded_rows + padded_columns + tile.batch).offset
    return base + result.part_size * tile.part, row, columns


@cute.jit
def _compute_for_tables(config: cutlass.Constexpr, shared: Any, warp: Any, g: Geometry, result: Result) -> None:
    operands = fragments(config, shared, warp // 4)
    staging = staging_of(shared, warp)
    ring = (Int32(0), Int32(0))
    first_unit, stride = units(g)
    for unit in cutlass.range(first_unit, g.units, stride, unroll=1):
        tile = locate(config, g, unit)
        total = accumulator(config)
        if cutlass.const_expr(config.arithmetic == "split"):
            # The tensor core truncates as it adds, so the large terms are taken out of it every few steps.
            high, low = accumulator(config), accumulator(config)
            total.fill(0.0)
            for start in cutlass.range(tile.first, tile.last, g.steps_per_flush, unroll=1):
                span = (0, cutlass.min(g.steps_per_flush, tile.last - start))
                ring = start_steps(config, shared, g, (high, low), operands, span, start > tile.first, ring)
                finish_steps(config, shared, g, ring)
                total.store(total.load() + high.load())
            total.store(total.load() + low.load() * 2.0**-LOW_SHIFT)
        else:
            ring = start_steps(config, shared, g, (total,), operands, (0, tile.last - tile.first), False, ring)
            finish_steps(config, shared, g, ring)
        lines = _lines(config, g, result, tile, warp)
        trusted = store_by_table(total, config.arithmetic, staging, result.out, *lines, g.store)
        if cutlass.const_expr(config.arithmetic == "split"):
            hw.store("global", result.ranges, Int32(1), when=~trusted)


@cute.jit
def _compute_for_tma(config: cutlass.Constexpr, shared: Any, warp: Any, g: Geometry, out_map: Any) -> None:
    """A finished tile waits in registers as 16-bit pairs, and is written a box a step while the next one starts."""
    operands = fragments(config, shared, warp // 4)
    staging = staging_of(shared, warp)
    boxes = config.tile_n // BOX_ROWS
    pairs = cute.make_rmem_tensor(config.tile_n // 4, Int32)
    ring = (Int32(0), Int32(0))
    first_unit, stride = units(g)
    waiting = locate(config, g, first_unit)
    for unit in cutlass.range(first_unit, g.units, stride, unroll=1):
        total = accumulator(config)
        ring = start_steps(config, shared, g, (total,), operands, (0, 1), False, ring)
        tile = locate(config, g, unit)
        for box in cutlass.range_constexpr(boxes):
            span = (box + 1, g.steps if box == boxes - 1 else cutlass.min(box + 2, g.steps))
            if unit != first_unit:
                store_by_tma(pairs, box, staging, out_map, _box_position(g, waiting, warp, box))
            ring = start_steps(config, shared, g, (total,), operands, span, False, ring)
        finish_steps(config, shared, g, ring)
        round_to_pairs(total, config.arithmetic, pairs)
        waiting = tile
    for box in cutlass.range_constexpr(boxes):
        store_by_tma(pairs, box, staging, out_map, _box_position(g, waiting, warp, box))
    cute.arch.cp_async_bulk_wait_group(0, read=True)


def _box_position(g: Geometry, tile: Tile, warp: Any, box: int) -> tuple[Any, ...]:
    ((m_inner, m_outer),) = _box_rows(tile.row + warp * STORE_ROWS, 1, g.m_boxes)
    ((n_inner, n_outer),) = _box_rows(tile.column + box * BOX_ROWS, 1, g.n_boxes)
    return n_inner, m_inner + warp * STORE_ROWS % BOX_ROWS, n_outer, m_outer, tile.batch
