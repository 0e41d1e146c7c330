"""The screen on Hopper's tensor cores: the ring of `wgmma_gemm`, with probes along M and rows along N."""

from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from einquery_kernels.cuda.cute.trace import unpacked
from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.cute import wgmma_gemm as gemm
from einquery_kernels.ops.contract.wgmma.geometry import BOX_ROWS, Geometry
from einquery_kernels.ops.search.cute.screen import finish_tile, load_terms
from einquery_kernels.ops.search.jobs import WARP_PROBES, Screen, Tests

_CONFIG = gemm.Config("f16", "f16", "f16", True, True)


def make(samples: bool) -> Any:
    def vectors_map(address: Any, count: Any, width: Any, stride: Any) -> Any:
        words = (width, count, 1, 1, 1, width * stride // 8, 1, 1, 1)
        return hw.make_map(address, words, cutlass.Uint16, BOX_ROWS)

    def records(arguments: Any) -> tuple[Screen, Tests, Geometry]:
        job, tests, g = unpacked(arguments, Screen, Tests, Geometry)
        return job, tests, Geometry(*map(Int32, g))

    @cute.jit
    def entry(blocks: Int32, *arguments: Any) -> None:
        job, tests, g = records(arguments[:-1])
        probes = vectors_map(job.probes, cutlass.Int64(g.m_boxes) * BOX_ROWS, job.width, 1)
        rows = vectors_map(job.rows, job.row_count, job.width, job.stride)
        _screen(samples, probes, rows, g, job, tests).launch(**gemm.launch_shape(blocks, g), stream=arguments[-1])

    return entry


@cute.kernel
def _screen(
    samples: cutlass.Constexpr,
    probes: cutlass.GridConstant[TensorMap],
    rows: cutlass.GridConstant[TensorMap],
    g: Geometry,
    job: Screen,
    tests: Tests,
) -> None:
    maps = hw.map_address(probes), hw.map_address(rows)
    shared, warp = gemm.open_ring(_CONFIG, g, *maps)
    if warp >= gemm.MATH_WARPS:
        cute.arch.setmaxregister_decrease(40)
        if warp == gemm.MATH_WARPS:
            gemm.load_tiles(_CONFIG, shared, *maps, g)
    else:
        cute.arch.setmaxregister_increase(232)
        _screen_tiles(samples, shared, warp, g, job, tests)
    hw.meet_cluster(relaxed=True)  # a block must outlive its peer's arrivals on its barriers


def _cells(total: Any) -> list[Any]:
    return [total[n] for n in range(cute.size(total))]


@cute.jit
def _screen_tiles(samples: cutlass.Constexpr, shared: Any, warp: Any, g: Geometry, job: Screen, tests: Tests) -> None:
    operands = gemm.fragments(_CONFIG, shared, warp // 4)
    ring = (Int32(0), Int32(0))
    first_unit, stride = gemm.units(g)
    for unit in cutlass.range(first_unit, g.units, stride, unroll=1):
        tile = gemm.locate(_CONFIG, g, unit)
        terms = load_terms(job, tile.row + warp * WARP_PROBES, tile.column)
        total = gemm.accumulator(_CONFIG)
        ring = gemm.start_steps(_CONFIG, shared, g, (total,), operands, (0, g.steps), False, ring)
        gemm.finish_steps(_CONFIG, shared, g, ring)
        finish_tile(samples, job, tests, terms, _cells(total), gemm.staging_of(shared, warp))
