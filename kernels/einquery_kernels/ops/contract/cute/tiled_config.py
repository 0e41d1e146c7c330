"""The shape of a tiled contraction kernel, and its map of shared memory."""

from dataclasses import dataclass
from typing import Any

from einquery_kernels.ops.contract.cute.einfold import TYPES

# How an operand is read, and how the result is written. contract/tiling.py chooses.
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
    trim: bool  # skip a last tile's steps that hold no term, which pays for short sums
    cache_b: bool  # read `b` through L1, for tiles so narrow that every block reads the same cells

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
