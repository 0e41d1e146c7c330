"""Concatenation on a GPU, by the driver's own copies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import View, require_compact, row_major

VARIANTS = ()


def concatenate(device: CudaDevice, parts: Sequence[View]) -> Computed:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    out = device.empty(math.prod(shape), parts[0].dtype)
    target = out.pointer
    for part in parts:
        require_compact(part)
        device.copy_bytes(target, address(part), nbytes := math.prod(part.shape) * out.dtype.itemsize)
        target += nbytes
    return Computed(View(out, row_major(shape)), "copies")
