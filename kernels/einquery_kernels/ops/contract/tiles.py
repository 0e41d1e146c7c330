"""The variants of the tiled contraction, with the figures from which their times are estimated."""

from __future__ import annotations

from typing import Any, NamedTuple

from einquery_kernels.cuda.catalogue import ARCHITECTURES, Variant
from einquery_kernels.ops.contract import geometry
from einquery_kernels.ops.contract.tiling import ALONG_K, IN_VECTORS

_SIGNATURE = (
    f"{geometry.OPERANDS_SIGNATURE} i64 i32 i32 i32 i32 i64 i64 i64 i32 i32 i32 i32 i32 i64 i32 i32 i32 i32 i32"
)
_HOPPER, _AMPERE = ("sm_90a",), ("sm_80",)
_NEWER = tuple(arch for arch in ARCHITECTURES if arch not in _AMPERE)


class TiledKernel(NamedTuple):
    variant: Variant
    rate: float  # operations a second while a main loop runs unhindered

    @property
    def arithmetic(self) -> tuple[str, str]:
        return self.variant.options["product"].removesuffix("8"), self.variant.options["element"]


def _kernel(
    arithmetic: str,
    tile: tuple[int, int, int],
    warps: tuple[int, int],
    teraops: float,
    cards: tuple[str, ...] | None = None,
    **options: Any,
) -> TiledKernel:
    product, element = arithmetic.split("_")
    name = f"tiled_{arithmetic}_{tile[0]}x{tile[1]}"
    if reads := options.get("reads"):
        name += "_" + "".join("k" if read & ALONG_K else side for read, side in zip(reads, "mn", strict=True))
        name += "" if reads[0] & IN_VECTORS else "_unaligned"
    options = {"product": product, "element": element, "tile": tile, "warps": warps, "reads": None, **options}
    return TiledKernel(Variant(name, "contract.cute.tiled", _SIGNATURE, options, cards), teraops * 1e12)


def _fixed_reads() -> list[TiledKernel]:
    """Large float64 products, one variant for each way that the operands can lie."""
    kernels = []
    for a, b in (ALONG_K, 0), (ALONG_K, ALONG_K), (0, 0), (0, ALONG_K):
        vectors = a | IN_VECTORS, b | IN_VECTORS
        kernels += [
            _kernel("dmma_f64", (128, 128, 16), (4, 2), 65, _HOPPER, stages=5, blocks=1, step=8, reads=vectors),
            _kernel("dmma_f64", (128, 64, 16), (2, 2), 62.5, _HOPPER, stages=3, blocks=2, step=8, reads=vectors),
            _kernel("dmma_f64", (64, 64, 16), (2, 2), 65, _HOPPER, stages=3, blocks=3, step=8, reads=vectors),
            _kernel("dmma_f64", (128, 128, 16), (4, 2), 52, _HOPPER, stages=4, blocks=1, step=8, reads=(a, b)),
        ]
    return kernels


def _any_reads(dmma: str, cards: tuple[str, ...]) -> list[TiledKernel]:
    return [
        _kernel(f"{dmma}_f64", (128, 64, 16), (2, 2), 52, cards, stages=3, blocks=2),
        _kernel(f"{dmma}_f64", (64, 72, 16), (4, 1), 46, cards, stages=3, blocks=3, trim=True),
        _kernel(f"{dmma}_f64", (64, 64, 16), (2, 2), 50, cards, stages=2, blocks=4, trim=True),
        _kernel(f"{dmma}_f64", (128, 24, 16), (4, 1), 40, cards, stages=2, blocks=4, trim=True, cache_b=True),
        _kernel(f"{dmma}_f64", (128, 8, 16), (4, 1), 20, cards, stages=3, blocks=3, cache_b=True),
        _kernel(f"{dmma}_f64", (32, 32, 16), (2, 1), 38, cards, stages=2, blocks=8, trim=True),
        _kernel(f"{dmma}_f32", (64, 96, 32), (2, 2), 54, cards, stages=2, blocks=3, trim=True),
        _kernel(f"{dmma}_f32", (64, 64, 32), (2, 2), 54.5, cards, stages=2, blocks=4, trim=True),
        _kernel(f"{dmma}_f32", (128, 24, 32), (4, 1), 48, cards, stages=2, blocks=4, trim=True, cache_b=True),
        _kernel(f"{dmma}_f32", (128, 8, 32), (4, 1), 25, cards, stages=2, blocks=5, trim=True, cache_b=True),
        _kernel(f"{dmma}_f32", (32, 32, 16), (2, 1), 43, cards, stages=2, blocks=8, trim=True),
        _kernel(f"{dmma}_i32", (64, 64, 16), (2, 2), 46, cards, stages=3, blocks=4),
    ]


KERNELS = [
    *_fixed_reads(),
    *_any_reads("dmma", _NEWER),
    *_any_reads("dmma8", _AMPERE),
    _kernel("hmma_f16", (128, 128, 32), (2, 2), 250, stages=3, blocks=2),
    _kernel("hmma_bf16", (128, 128, 32), (2, 2), 250, stages=3, blocks=2),
    _kernel("scalar_f32", (128, 64, 16), (2, 2), 30, stages=3, blocks=3),
    _kernel("scalar_i32", (64, 64, 16), (2, 2), 12, stages=3, blocks=3),
    _kernel("scalar_i64", (64, 64, 16), (2, 2), 6, stages=2, blocks=3),
]
