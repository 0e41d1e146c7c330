"""Attention, a strip of rows at a time."""

from __future__ import annotations

import numpy as np

_SCORE_CELLS = 1 << 19


def attention_into(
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
