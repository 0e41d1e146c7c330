"""Attention, a strip of rows at a time."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed, Precision
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.layout import View
from einquery_kernels.ops.copy.reference import as_array

_SCORE_CELLS = 1 << 19


def attention(
    host: CpuBackend, q: View, k: View, v: View, scale: float, limits: np.ndarray | None, precision: Precision
) -> Computed:
    shape = (*q.shape[:2], v.shape[2])
    out, result = host.empty(shape, np.dtype(np.float64))
    if out.size:
        queries, keys, values = (as_array(host, view).astype(np.float64, copy=False) for view in (q, k, v))
        _attend_into(out.reshape(shape), queries, keys, values, scale, row_limits(limits, shape[1], k.shape[1]))
    return Computed(result, "numpy_attention")


def row_limits(limits: np.ndarray | None, rows: int, keys: int) -> np.ndarray:
    """How many keys each row of an attention sees."""
    return np.full(rows, keys, np.int64) if limits is None else np.clip(limits, 0, keys).astype(np.int64)


def _attend_into(
    out: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, limits: np.ndarray
) -> None:
    batches, rows, _ = out.shape
    keys = max(1, k.shape[1])
    height = min(rows, max(16, min(128, _SCORE_CELLS // keys)))
    depth = max(1, _SCORE_CELLS // (height * keys))
    with np.errstate(all="ignore"):
        for first in range(0, batches, depth):
            some = slice(first, first + depth)
            for start in range(0, rows, height):
                strip = slice(start, start + height)
                out[some, strip] = _attend(q[some, strip], k[some], v[some], scale, limits[strip])


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, limits: np.ndarray) -> np.ndarray:
    low, high = int(limits.min()), int(limits.max())
    weights = q @ k[:, :high].mT
    weights *= scale
    np.copyto(weights[..., low:], -np.inf, where=np.arange(low, high) >= limits[:, np.newaxis])
    weights -= weights.max(axis=2, keepdims=True, initial=-np.inf)
    np.exp(weights, out=weights)
    if np.isfinite(v[:, low:high]).all():
        totals = weights @ v[:, :high]
    else:  # a weight of 0 would not keep these values out
        totals = np.hstack([weights[:, row : row + 1, :limit] @ v[:, :limit] for row, limit in enumerate(limits)])
    return totals / weights.sum(axis=2, keepdims=True)
