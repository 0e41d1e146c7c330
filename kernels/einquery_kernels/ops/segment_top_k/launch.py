"""The best entries of each row on a GPU, in rounds. A long row's pieces each pass their best to the next round."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.segment_top_k.sizes import THREADS
from einquery_kernels.segments import Segments

_SOURCE = "segment_top_k.cute.pick"
KEYS = Variant("segment_top_k_keys", _SOURCE, "i32 i32 i64 i64 i64 i32 i32", {"picks": False})
PICK = Variant("segment_top_k", _SOURCE, "i32 i32" + " i64" * 7 + " i32 i32", {"picks": True})
VARIANTS = (KEYS, PICK)

_LEAST_PIECE = 1024


def segment_top_k(device: CudaDevice, scores: View, tiers: View, segments: Segments, k: int, largest: bool) -> Computed:
    out, keys = device.empty(segments.rows * k, np.int64), device.empty(segments.entries, np.int64)
    if keys.size:
        pointers = address(scores), address(tiers), keys.pointer
        device.launch(KEYS, -(-keys.size // THREADS), 0, *pointers, keys.size, largest)
    if (PICK, k) not in segments.derived:
        segments.derived[PICK, k] = list(segments.levels(max(_LEAST_PIECE, 8 * k), k))
    positions = None
    for number, level in enumerate(segments.derived[PICK, k] if out.size else ()):
        starts = device.table((segments, k, number, "starts"), level.starts.view)
        targets = None if level.targets is None else device.table((segments, k, number, "targets"), level.targets.view)
        passed, pieces = [device.empty(level.unfinished * k, np.int64) for _ in range(2)], starts.size - 1
        buffers = keys, positions, starts, targets, out, *passed
        addresses = (0 if buffer is None else buffer.pointer for buffer in buffers)
        device.launch(PICK, -(-32 * pieces // THREADS), 0, *addresses, pieces, k)
        keys, positions = passed
    return Computed(View(out, row_major((segments.rows, k))), PICK.name)
