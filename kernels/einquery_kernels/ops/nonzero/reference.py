"""The true positions of a mask, in NumPy."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.layout import View


def nonzero(host: CpuBackend, mask: View, capacity: int) -> Computed:
    out, result = host.empty((capacity,), np.dtype(np.int64))
    found = np.flatnonzero(host.download(mask))[:capacity]
    out[: len(found)], out[len(found) :] = found, mask.shape[0]
    return Computed(result, "numpy_nonzero")
