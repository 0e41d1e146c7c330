"""The true positions of a mask, on a GPU: count each tile's, and then write them behind those of the tiles before."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import View, require_compact, row_major
from einquery_kernels.ops.nonzero.sizes import LOG_GROUP, THREADS, TILE

COUNT, PLACE = (
    Variant(name, "nonzero.cute.nonzero", "i32 i32 i64 i64 i64 i64 i32 i32 i32", {"places": name == "nonzero"})
    for name in ("nonzero_count", "nonzero")
)
VARIANTS = (COUNT, PLACE)


def nonzero(device: CudaDevice, mask: View, capacity: int) -> Computed:
    require_compact(mask)
    out, (size,) = device.empty(capacity, np.int64), mask.shape
    tiles = -(-size // TILE)
    counts, totals = device.empty(tiles, np.int32), device.zeros(-(-tiles >> LOG_GROUP), np.int32)
    pointers = address(mask), counts.pointer, totals.pointer, out.pointer
    for variant in VARIANTS if capacity else ():
        device.launch(variant, -(-32 * tiles // THREADS), 0, *pointers, size, totals.size, capacity)
    return Computed(View(out, row_major((capacity,))), PLACE.name)
