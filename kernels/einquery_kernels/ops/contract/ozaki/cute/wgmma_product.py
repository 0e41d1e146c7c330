"""The products of residues on Hopper's tensor cores: the ring of `wgmma_gemm`, with a batch for each modulus."""

from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from einquery_kernels.cuda.cute.trace import unpacked
from einquery_kernels.ops.contract.cute import hopper_ptx as hw
from einquery_kernels.ops.contract.cute import wgmma_gemm as gemm
from einquery_kernels.ops.contract.ozaki.cute.residues import moduli_count, store_sums
from einquery_kernels.ops.contract.ozaki.jobs import STEP, TILE_M, TILE_N, Product, Residues
from einquery_kernels.ops.contract.wgmma.geometry import BOX_ROWS, STORE_ROWS, Geometry

_CONFIG = gemm.Config("int8", "u8", "u8", True, True)


def make() -> Any:
    def residues_map(residues: Residues, rows: Any, g: Geometry) -> Any:
        words = (STEP, rows, g.steps, 1, g.batches, STEP // 16, residues.step // 16, 1, residues.matrix // 16)
        return hw.make_map(residues.address, words, cutlass.Uint8, BOX_ROWS)

    @cute.jit
    def entry(blocks: Int32, *arguments: Any) -> None:
        a, b, product, g = unpacked(arguments[:-1], Residues, Residues, Product, Geometry)
        a_map, b_map = residues_map(a, product.row_tiles * TILE_M, g), residues_map(b, product.column_tiles * TILE_N, g)
        _multiply(a_map, b_map, g, product).launch(**gemm.launch_shape(blocks, g), stream=arguments[-1])

    return entry


def _in_use(g: Geometry, product: Product) -> Geometry:
    return g._replace(units=moduli_count(product) * product.batches * g.m_tiles * g.n_tiles)


@cute.kernel
def _multiply(
    a_map: cutlass.GridConstant[TensorMap], b_map: cutlass.GridConstant[TensorMap], most: Geometry, product: Product
) -> None:
    maps, g = (hw.map_address(a_map), hw.map_address(b_map)), _in_use(most, product)
    shared, warp = gemm.open_ring(_CONFIG, g, *maps)
    if warp >= gemm.MATH_WARPS:
        cute.arch.setmaxregister_decrease(40)
        if warp == gemm.MATH_WARPS:
            gemm.load_tiles(_CONFIG, shared, *maps, g)
    else:
        cute.arch.setmaxregister_increase(232)
        _multiply_tiles(shared, warp, g, product)
    hw.meet_cluster(relaxed=True)  # a block must outlive its peer's arrivals on its barriers


def _store(product: Product, tile: gemm.Tile, warp: Any, total: Any) -> None:
    sums = [total[n] for n in range(cute.size(total))]
    store_sums(product, tile.batch, tile.column, [(tile.row + warp * STORE_ROWS, sums)])


@cute.jit
def _multiply_tiles(shared: Any, warp: Any, g: Geometry, product: Product) -> None:
    operands = gemm.fragments(_CONFIG, shared, warp // 4)
    ring = (Int32(0), Int32(0))
    first_unit, stride = gemm.units(g)
    for unit in cutlass.range(first_unit, g.units, stride, unroll=1):
        total = gemm.accumulator(_CONFIG)
        ring = gemm.start_steps(_CONFIG, shared, g, (total,), operands, (0, g.steps), False, ring)
        tile = gemm.locate(_CONFIG, g, unit)
        gemm.finish_steps(_CONFIG, shared, g, ring)
        _store(product, tile, warp, total)
