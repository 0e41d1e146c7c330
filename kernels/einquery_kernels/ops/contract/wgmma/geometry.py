"""Sizes and records on which the launch code and the wgmma kernels must agree."""

from __future__ import annotations

from typing import Any, NamedTuple

BOX_ROWS = 64  # every TMA load is a box of this many rows
BOX_BYTES = 128  # of this many bytes, which is also one step along K
STORE_ROWS = 16  # a TMA store is one warp's rows
TILE_M = 128
TILE_N = {"f16": 256, "bf16": 256, "int8": 256, "split": 128}
PACK_TILE = 64

# A split row is runs of SPLIT_RUN high parts, each followed by its low parts, which are scaled up by 2**LOW_SHIFT.
SPLIT_RUN = 32
LOW_SHIFT = 11

# How a tile is written. All but the first go through offset tables.
STORE_TMA, STORE_16, STORE_32, STORE_64 = range(4)

MAP_WORDS = 9  # a tensor map is five extents, then the last four dimensions' strides in units of 16 bytes


class Geometry(NamedTuple):
    """How a product is cut into tiles. The fields are ints on the host, and the DSL's integers in a kernel.

    M, N and K each have an inner and an outer level. The inner one is padded to whole boxes, which TMA fills with
    zeros, so that no box straddles two outer positions.
    """

    m_boxes: Any  # in the inner level
    n_boxes: Any
    k_boxes: Any
    m_outer: Any
    n_outer: Any
    steps: Any  # along all of K
    steps_per_part: Any  # K is cut into parts, each summed into a result of its own
    steps_per_flush: Any  # split only: how long the tensor core may sum before its total is added in float32
    cluster: Any  # 1, or 2 blocks that lie along M and share their loads of B
    m_tiles: Any  # counted in clusters
    n_tiles: Any
    band: Any  # tiles run down this many clusters of M before moving along N, which keeps their operands in L2
    batches: Any
    units: Any  # parts * batches * m_tiles * n_tiles
    rows: Any
    columns: Any
    store: Any
