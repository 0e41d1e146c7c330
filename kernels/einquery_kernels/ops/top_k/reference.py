"""The best cells of each row, by partition."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS, Workers
from einquery_kernels.layout import View
from einquery_kernels.ops.copy.reference import as_array


def top_k(host: CpuBackend, view: View, k: int, largest: bool) -> Computed:
    *rows, length = view.shape
    out, result = host.empty((*rows, min(k, length)), np.dtype(np.int64))
    if out.size:
        _top_k_into(out.reshape(-1, min(k, length)), as_array(host, view).reshape(-1, length), largest, host.workers)
    return Computed(result, "numpy_top_k")


def _top_k_into(out: np.ndarray, values: np.ndarray, largest: bool, workers: Workers) -> None:
    """`out` is (rows, k), and `values` (rows, at least k)."""
    (rows, length), k = values.shape, out.shape[1]
    width = max(BLOCK_CELLS, 4 * k)
    height = max(1, width // length)

    def work(tasks: range) -> None:
        for task in tasks:
            part = slice(task * height, (task + 1) * height)
            keys = _keys(values[part, :width], largest)
            if k > 1 and (length <= 16 or k == length):
                out[part] = np.argsort(keys, axis=1, kind="stable")[:, :k]
                continue
            keys, positions = _least(keys, k)
            for start in range(width, length, width):  # such a block is one row
                more = _keys(values[part, start : start + width], largest)
                better = np.flatnonzero(more < keys.max())[np.newaxis]
                keys, chosen = _least(np.hstack([keys, more[0, better]]), k)
                positions = np.hstack([positions, better + start])[0, chosen]
            out[part] = np.take_along_axis(positions, np.argsort(keys, axis=1, kind="stable"), axis=1)

    workers.run(work, -(-rows // height), values.size)


def _keys(values: np.ndarray, largest: bool) -> np.ndarray:
    """Integers that are least for the best cells."""
    if values.dtype.kind not in "iub":
        floats = values.astype(np.promote_types(f"f{values.itemsize}", np.float32), copy=False)
        values = np.abs(floats).view(f"i{floats.itemsize}")
        values *= 1 - 2 * (floats < 0).view(np.int8)
        values[np.isnan(floats)] = np.iinfo(values.dtype).max
    return ~values if largest else values


def _least(keys: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `k` least keys and their positions, in order of position. The earlier of equal keys wins."""
    if k == 1:
        positions = keys.argmin(axis=1, keepdims=True)
    else:
        worst = np.partition(keys, k - 1, axis=1)[:, k - 1 : k]
        taken = keys <= worst
        if np.count_nonzero(taken) > k * len(keys):
            tied = keys == worst
            room = k - np.count_nonzero(keys < worst, axis=1, keepdims=True)
            taken &= ~tied | (np.cumsum(tied, axis=1) <= room)
        positions = np.nonzero(taken)[1].reshape(-1, k)
    return np.take_along_axis(keys, positions, axis=1), positions
