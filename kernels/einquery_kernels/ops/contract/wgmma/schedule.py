"""Cut an arranged product into units of work, and estimate how long they take."""

from __future__ import annotations

import math
from typing import NamedTuple

from einquery_kernels.ops.contract.plans import BYTES_PER_SECOND, LAUNCH_SECONDS
from einquery_kernels.ops.contract.wgmma.arrange import Arrangement, ceil_div
from einquery_kernels.ops.contract.wgmma.geometry import BOX_ROWS, SPLIT_RUN, STORE_32, TILE_M, TILE_N, Geometry

_STEP_SECONDS = 0.62e-6  # one stage of one tile, which is much the same work in every arithmetic
_TILE_SECONDS = 1.5e-6
_UNSHARED = 1.03  # how much slower a step is if each block loads all of its own B
_EXPOSED = 0.4  # of the shorter of computing and writing, the share that the longer does not hide
_MIN_STEPS_PER_PART = 8


class TileSchedule(NamedTuple):
    geometry: Geometry  # but for `store`
    parts: int
    blocks: int
    seconds: float

    @property
    def padded_rows(self) -> int:
        return int(self.geometry.m_tiles * self.geometry.cluster * TILE_M)


def schedule(
    arranged: Arrangement, arithmetic: str, cluster: int, sm_count: int, itemsize: int, max_steps: int | None = None
) -> TileSchedule:
    """`itemsize` is the result's. No part of K is longer than `max_steps`."""
    m, n, k, batches = arranged.fold.extents
    tile_m, tile_n, clusters = TILE_M * cluster, TILE_N[arithmetic], sm_count // cluster
    m_tiles = ceil_div(arranged.m.boxes() * arranged.m.outer * BOX_ROWS, tile_m)
    n_tiles = ceil_div(arranged.n.boxes() * arranged.n.outer * BOX_ROWS, tile_n)
    tiles, steps = batches * m_tiles * n_tiles, arranged.k_boxes * arranged.k.outer
    part_itemsize = 8 if arithmetic == "int8" else 4

    def seconds(length: int) -> float:
        parts = ceil_div(steps, length)
        step = _STEP_SECONDS * (_UNSHARED if cluster == 1 else 1)
        written = batches * m * n * (itemsize + (2 * parts * part_itemsize if parts > 1 else 0))
        waves = ceil_div(tiles * parts, clusters)
        shorter, longer = sorted((waves * (length * step + _TILE_SECONDS), written / BYTES_PER_SECOND))
        return longer + shorter * _EXPOSED + min(parts, 2) * LAUNCH_SECONDS

    longest = min(steps, max_steps or steps)
    counts = range(1, max(1, min(steps // _MIN_STEPS_PER_PART, 4 * clusters // tiles)) + 1)
    length = min((min(longest, ceil_div(steps, count)) for count in counts), key=seconds)
    parts = ceil_div(steps, length)
    geometry = Geometry(
        m_boxes=arranged.m.boxes(),
        n_boxes=arranged.n.boxes(),
        k_boxes=arranged.k_boxes,
        m_outer=arranged.m.outer,
        n_outer=arranged.n.outer,
        steps=steps,
        steps_per_part=length,
        steps_per_flush=_steps_per_flush(k, parts),
        cluster=cluster,
        m_tiles=m_tiles,
        n_tiles=n_tiles,
        band=max(1, round(math.sqrt(clusters * tile_n / tile_m))),  # the tiles in flight make a square
        batches=batches,
        units=tiles * parts,
        rows=m,
        columns=n,
        store=STORE_32,
    )
    return TileSchedule(geometry, parts, min(geometry.units, clusters) * cluster, seconds(length))


def _steps_per_flush(depth: int, parts: int) -> int:
    """Keep the tensor core's bias, which grows with the length of its run, near a float32 GEMM's rounding error.

    That error grows with the root of K, and shrinks where a GEMM would cut K into parts.
    """
    least = 2 if depth >= 256 and parts == 1 else 1
    return max(least, min(int(2 * math.sqrt(depth) / parts) // SPLIT_RUN, 8))
