"""Concatenation in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.layout import View


def concatenate(host: CpuBackend, parts: Sequence[View]) -> Computed:
    out, result = host.empty((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), parts[0].dtype)
    np.concatenate([host.download(part).reshape(-1) for part in parts], out=out)
    return Computed(result, "numpy_concatenate")
