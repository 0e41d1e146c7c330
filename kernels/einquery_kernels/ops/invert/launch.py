"""Inverses of permutations on a GPU."""

from __future__ import annotations

import math

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import View, is_compact, row_major
from einquery_kernels.ops.copy.launch import copy

_THREADS = 256
INVERT = Variant("invert", "invert.cute.invert", "i32 i32" + " i64" * 5, {"threads": _THREADS})
VARIANTS = (INVERT,)


def invert(device: CudaDevice, permutations: View, along: int) -> Computed:
    shape = permutations.shape
    out = device.empty(math.prod(shape), np.int64)
    if not out.size:
        return Computed(View(out, row_major(shape)), "empty")
    source = permutations if is_compact(permutations) else copy(device, permutations, out.dtype).view
    sizes = out.size, shape[along], math.prod(shape[along + 1 :])
    device.launch(INVERT, -(-out.size // _THREADS), 0, address(source), out.pointer, *sizes)
    return Computed(View(out, row_major(shape)), INVERT.name)
