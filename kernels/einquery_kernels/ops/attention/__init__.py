"""Softmax attention, fused."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Backend, Computed, Operation, Precision
from einquery_kernels.layout import View
from einquery_kernels.ops.attention import launch, reference

ATTENTION = Operation(reference.attention, launch.attention)


def attention(
    backend: Backend,
    q: View,
    k: View,
    v: View,
    scale: float,
    limits: np.ndarray | None = None,
    precision: Precision = "full",
) -> Computed:
    """`softmax(scale * q @ k.T) @ v` as float64, shaped (batch, i, e), without storing the scores.

    `q`, `k` and `v` are (batch, i, d), (batch, j, d) and (batch, j, e), of any type. Row `i` sees only those `j`
    under `limits[i]`; nothing at another `j` reaches it, not even a NaN. The softmax subtracts the row's maximum,
    so a row is NaN if that is not finite, or if it sees no `j`.
    """
    return backend.run(ATTENTION, q, k, v, scale, limits, precision)
