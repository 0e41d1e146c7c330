"""Inverses of permutations in NumPy."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.layout import View
from einquery_kernels.ops.copy.reference import as_array


def invert(host: CpuBackend, permutations: View, along: int) -> Computed:
    shape = permutations.shape
    out, result = host.empty(shape, np.dtype(np.int64))
    positions = np.arange(shape[along]).reshape(-1, *[1] * len(shape[along + 1 :]))
    np.put_along_axis(out.reshape(shape), as_array(host, permutations), positions, along)
    return Computed(result, "numpy_invert")
